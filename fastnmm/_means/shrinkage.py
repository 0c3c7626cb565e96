"""Linear and James–Stein shrinkage, with their SURE and their exact risk."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine import drivers
from fastnmm._inputs import checks
from fastnmm._inputs.labels import labelled
from fastnmm._kernels.means import maps, sums


class OracleFactor(NamedTuple):
    factor: Any
    risk: Any


class _Spread(NamedTuple):
    """All that James–Stein needs to know of each vector."""

    values: checks.Data
    axis: int | None
    sigma: checks.Parameter
    centre: checks.Parameter
    n: int
    fitted: int  # 1 if the centre is the vector's own mean
    distance: Any  # from the centre, squared, in noise units

    @property
    def pull(self) -> int:
        """n − 2, or n − 3 toward the mean. With fewer values nothing can be gained, and it is 0."""
        return max(self.n - 2 - self.fitted, 0)


def _spread(z: ArrayLike, sigma: ArrayLike, target: Any, axis: Any, workers: int | None, name: str = "z") -> _Spread:
    values = checks.data(z, name)
    along = checks.axis(axis, values.ndim)
    noise = checks.per_vector(checks.parameter(sigma, "sigma", values), "sigma", along, "James–Stein")
    n, fitted = drivers.vector_length(values, along), isinstance(target, str)
    if fitted:
        checks.choice(target, "target", ["mean"])
        total = drivers.total(sums.powers, values, 0.0, 1.0, 0.0, axis=along, workers=workers, name=name)
        centre = drivers.as_parameter(total / max(n, 1))
    else:
        centre = checks.parameter(target, "target", values, signed=True)
    distance = drivers.squares_in_noise_units(values, centre, noise, along, workers, name)
    return _Spread(values, along, noise, centre, n, int(fitted), distance)


@labelled("estimate")
def james_stein(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    target: ArrayLike | str = 0.0,
    positive: bool = True,
    axis: int | str | None = None,
    out: Any = None,
    workers: int | None = None,
) -> Any:
    """Shrink each vector toward `target` by the factor 1 − (n − 2)σ²/‖z − target‖², cut off at 0 if `positive`.

    `target` is a number, an array, or "mean" for the vector's own mean, which makes that n − 3. A vector that is too
    short to gain comes back unchanged.

    >>> james_stein([2.0, -2.0, 0.0, 0.0], sigma=1)
    array([ 1.5, -1.5,  0. ,  0. ])
    """
    s = _spread(z, sigma, target, axis, workers)
    factor = 1 - s.pull / np.maximum(s.distance, s.pull if positive and s.pull else 1e-280)
    factor = drivers.as_parameter(np.where((s.distance > 0) | (s.pull == 0), factor, 0.0))
    return drivers.transform(maps.blend, s.values, factor, s.centre, out=out, workers=workers)


@labelled("reduction")
def james_stein_sure(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    target: ArrayLike | str = 0.0,
    positive: bool = True,
    axis: int | str | None = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> Any:
    """SURE for `james_stein` with the same arguments.

    >>> float(james_stein_sure([2.0, -2.0, 0.0, 0.0], sigma=1))
    3.5
    """
    s = _spread(z, sigma, target, axis, workers)
    with np.errstate(divide="ignore"):
        sure: Any = s.n - (s.pull**2 / s.distance if s.pull else 0)
    if positive:
        sure = np.where(s.distance < s.pull, s.distance - s.n + 2 * s.fitted, sure)
    return drivers.reduced(np.square(s.sigma, dtype=float) * sure, s.values, s.axis, keepdims)


def _poisson_nodes(mean: Any) -> tuple[Any, Any]:
    """Counts and weights, along a new last axis, for the expectation of a smooth function of a Poisson variable."""
    from scipy.special import gammaln, xlogy

    mean = np.minimum(mean, 1e30)[..., None]
    stride = np.maximum(np.sqrt(mean) // 4, 1)
    counts = np.maximum(np.floor(mean) - 100 * stride, 0) + stride * np.arange(201)
    logs = xlogy(counts, mean) - gammaln(counts + 1)
    weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return counts, weights / weights.sum(axis=-1, keepdims=True)


@labelled("reduction")
def james_stein_risk(
    mu: ArrayLike,
    sigma: ArrayLike,
    *,
    target: ArrayLike | str = 0.0,
    positive: bool = True,
    axis: int | str | None = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> Any:
    """The exact risk of `james_stein` when the means are `mu`.

    >>> round(float(james_stein_risk(np.zeros(100), sigma=1, positive=False)), 9)
    2.0
    """
    from scipy.special import chdtr, chdtrc

    s = _spread(mu, sigma, target, axis, workers, "mu")
    risk: Any = s.n
    if c := s.pull:
        # The expectation of SURE, whose only random part is a noncentral χ²: a Poisson mixture of central ones.
        counts, weights = _poisson_nodes(s.distance / 2)
        df, cut = s.n - s.fitted + 2 * counts, c if positive else 0
        shrunk = s.n * chdtrc(df, cut) - c * c * chdtrc(df - 2, cut) / (df - 2)
        at_target = df * chdtr(df + 2, cut) + (2 * s.fitted - s.n) * chdtr(df, cut)
        risk = np.sum(weights * (shrunk + at_target), axis=-1)
    return drivers.reduced(np.square(s.sigma, dtype=float) * risk, s.values, s.axis, keepdims)


def _linear(
    z: ArrayLike, factor: ArrayLike, sigma: ArrayLike, axis: Any, workers: int | None, name: str
) -> tuple[Any, ...]:
    """The checked arguments, and Σ(1 − b)²z²."""
    values = checks.data(z, name)
    along = checks.axis(axis, values.ndim)
    b, noise = checks.parameter(factor, "factor", values, signed=True), checks.parameter(sigma, "sigma", values)
    b, noise = (value if type(value) is float else value.astype(float) for value in (b, noise))
    return (
        values,
        along,
        b,
        noise,
        drivers.total(sums.powers, values, 0.0, 1 - b, 1.0, axis=along, workers=workers, name=name),
    )


@labelled("reduction")
def linear_sure(
    z: ArrayLike,
    factor: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: int | str | None = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> Any:
    """SURE for the estimate `factor * z`.

    >>> float(linear_sure([2.0, -2.0], 0.5, sigma=1))
    2.0
    """
    values, along, b, noise, squares = _linear(z, factor, sigma, axis, workers, "z")
    return drivers.reduced(
        squares + drivers.broadcast_sum((2 * b - 1) * noise * noise, values, along), values, along, keepdims
    )


@labelled("reduction")
def linear_risk(
    mu: ArrayLike,
    factor: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: int | str | None = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> Any:
    """The exact risk of the estimate `factor * z` when the means are `mu`.

    >>> float(linear_risk([2.0, -2.0], 0.5, sigma=1))
    2.5
    """
    values, along, b, noise, bias = _linear(mu, factor, sigma, axis, workers, "mu")
    return drivers.reduced(bias + drivers.broadcast_sum(b * b * noise * noise, values, along), values, along, keepdims)


@labelled("reduction")
def oracle_factor(
    mu: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: int | str | None = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> OracleFactor:
    """The one factor for each vector that minimises `linear_risk`, and that risk. It needs the true means.

    >>> factor, risk = oracle_factor([2.0, -2.0], sigma=1)
    >>> float(factor), float(risk)
    (0.8, 1.6)
    """
    values, along, _, noise, signal = _linear(mu, 0.0, sigma, axis, workers, "mu")
    variance = drivers.broadcast_sum(noise * noise, values, along)
    with np.errstate(divide="ignore", invalid="ignore"):
        factor = np.where(variance > 0, 1 / (1 + variance / signal), 1.0)
    return OracleFactor(*(drivers.reduced(result, values, along, keepdims) for result in (factor, factor * variance)))
