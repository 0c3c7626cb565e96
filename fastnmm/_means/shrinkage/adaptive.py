"""James–Stein shrinkage: by a factor that is estimated from the vector itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.operands import Operand, as_operand
from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
from fastnmm._inputs.labels import labelled
from fastnmm._kernels.formulas.shrinkage import blend, deviation, james_stein_factor
from fastnmm._means.squares import safe_unit, squares_in_noise_units, times_variance
from fastnmm._types import Axis, Estimate, PerVector

# A Poisson expectation is summed over this many counts either side of the mean, at most a quarter of a standard
# deviation apart. That reaches past 12 of them, and loses nothing for a smooth function.
POISSON_REACH = 100
POISSON_STEPS_A_DEVIATION = 4
LARGEST_POISSON_MEAN = 1e30  # beyond it the risk is nσ² to rounding


class _Spread(NamedTuple):
    """All that James–Stein needs to know of each vector."""

    sigma: Operand
    centre: Operand
    n: int
    fitted: int  # 1 if the centre is the vector's own mean
    distance: Any  # from the centre, squared, in noise units

    @property
    def pull(self) -> int:
        """Return n − 2, or n − 3 toward the mean. With fewer values nothing can be gained, and it is 0."""
        return max(self.n - 2 - self.fitted, 0)


def _mean(vectors: Vectors, sigma: Operand) -> Operand:
    unit = safe_unit(sigma)
    total = vectors.total(deviation, 0.0, as_operand(unit))
    return as_operand(total / max(vectors.length, 1) / unit)


def _spread(vectors: Vectors, sigma: ArrayLike, target: ArrayLike | str) -> _Spread:
    sigma = checks.parameter(sigma, "sigma", vectors.array)
    user = "James–Stein, unlike empirical_bayes and posterior_mean,"
    sigma = checks.per_vector(sigma, "sigma", vectors.axis, user, vectors.workers)

    fitted = isinstance(target, str)
    if fitted:
        checks.choice(target, "target", ["mean"])
        centre = _mean(vectors, sigma)
    else:
        centre = checks.parameter(target, "target", vectors.array, signed=True)
    return _Spread(sigma, centre, vectors.length, int(fitted), squares_in_noise_units(vectors, centre, sigma))


@labelled("estimate")
def james_stein(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    target: ArrayLike | str = 0.0,
    positive: bool = True,
    axis: Axis = None,
    out: ArrayLike | None = None,
    workers: int | None = None,
) -> Estimate:
    """Shrink each vector toward a target, by a factor that makes it beat the raw data whatever the means.

    Parameters
    ----------
    z : array_like
        The noisy values, which must be finite.
    sigma : float or array_like
        The standard deviation of the noise: one number, or one for each vector, with as many dimensions as the data.
    target : float, array_like or "mean", default 0
        What to shrink toward. "mean" is each vector's own mean.
    positive : bool, default True
        Whether the factor is cut off at 0, which always lowers the risk.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    out : ndarray, optional
        Where to write the result. It may be `z` itself.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    ndarray
        The estimate of the means, in z's shape. A vector that is too short to gain comes back unchanged.

    See Also
    --------
    posterior_mean : For unequal sigmas, and for means that are sparse or far from normal.

    Notes
    -----
    The estimate is t + (1 − cσ²/‖z − t‖²)(z − t) for the target t, where c is n − 2, or n − 3 toward the mean [1]_.

    References
    ----------
    .. [1] W. James and C. Stein, "Estimation with quadratic loss", Proceedings of the Fourth Berkeley Symposium on
       Mathematical Statistics and Probability 1 (1961), 361–379.

    Examples
    --------
    >>> import fastnmm as nm
    >>> nm.james_stein([2.0, -2.0, 0.0, 0.0], sigma=1)
    array([ 1.5, -1.5,  0. ,  0. ])
    """
    vectors = checks.vectors(z, axis, workers)
    vectors.check_out(out)
    spread = _spread(vectors, sigma, target)

    factor = james_stein_factor(spread.distance, spread.pull, positive)
    at_target = (spread.distance == 0) & (spread.pull > 0)  # where a huge factor would only magnify rounding
    return vectors.map(blend, as_operand(np.where(at_target, 0.0, factor)), spread.centre, out=out)


@labelled("reduction")
def james_stein_sure(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    target: ArrayLike | str = 0.0,
    positive: bool = True,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Estimate the total squared error of `james_stein`, without bias and without the means.

    Parameters
    ----------
    z : array_like
        The noisy values, which must be finite.
    sigma : float or array_like
        The standard deviation of the noise: one number, or one for each vector, with as many dimensions as the data.
    target : float, array_like or "mean", default 0
        What to shrink toward. "mean" is each vector's own mean.
    positive : bool, default True
        Whether the factor is cut off at 0, which always lowers the risk.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    float64 or ndarray
        SURE for each vector.

    Notes
    -----
    With S = ‖z − t‖²/σ² and c as in `james_stein`, it is σ²(n − c²/S). Where the factor is cut off it is σ²(S − n), and
    2σ² more toward the mean.

    Examples
    --------
    >>> import fastnmm as nm
    >>> float(nm.james_stein_sure([2.0, -2.0, 0.0, 0.0], sigma=1))
    3.5
    """
    vectors = checks.vectors(z, axis, workers)
    spread = _spread(vectors, sigma, target)

    with np.errstate(divide="ignore"):
        sure: Any = spread.n - (spread.pull**2 / spread.distance if spread.pull else 0)
    if positive:
        sure = np.where(spread.distance < spread.pull, spread.distance - spread.n + 2 * spread.fitted, sure)
    return vectors.shaped(times_variance(sure, spread.sigma), keepdims)


def _poisson_nodes(mean: Any) -> tuple[Any, Any]:
    """Return counts and weights, along a new last axis, for the mean of a smooth function of a Poisson variable."""
    from scipy.special import gammaln, xlogy

    mean = np.minimum(mean, LARGEST_POISSON_MEAN)[..., None]
    step = np.maximum(np.sqrt(mean) // POISSON_STEPS_A_DEVIATION, 1)
    first = np.maximum(np.floor(mean) - POISSON_REACH * step, 0)
    counts = first + step * np.arange(2 * POISSON_REACH + 1)

    logs = xlogy(counts, mean) - gammaln(counts + 1)
    weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return counts, weights / weights.sum(axis=-1, keepdims=True)


def _expected_sure(spread: _Spread, positive: bool) -> Any:
    """Return the risk in units of σ².

    SURE's only random part is a noncentral χ², which is a Poisson mixture of central ones.
    """
    from scipy.special import chdtr, chdtrc

    counts, weights = _poisson_nodes(spread.distance / 2)
    freedom = spread.n - spread.fitted + 2 * counts
    cut_off = spread.pull if positive else 0
    shrunk = spread.n * chdtrc(freedom, cut_off) - spread.pull**2 * chdtrc(freedom - 2, cut_off) / (freedom - 2)
    at_target = freedom * chdtr(freedom + 2, cut_off) + (2 * spread.fitted - spread.n) * chdtr(freedom, cut_off)
    return np.sum(weights * (shrunk + at_target), axis=-1)


@labelled("reduction")
def james_stein_risk(
    mu: ArrayLike,
    sigma: ArrayLike,
    *,
    target: ArrayLike | str = 0.0,
    positive: bool = True,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Compute the exact expected total squared error of `james_stein`, when the means are `mu`.

    Parameters
    ----------
    mu : array_like
        The true means.
    sigma : float or array_like
        The standard deviation of the noise: one number, or one for each vector, with as many dimensions as the data.
    target : float, array_like or "mean", default 0
        What to shrink toward. "mean" is each vector's own mean.
    positive : bool, default True
        Whether the factor is cut off at 0, which always lowers the risk.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    float64 or ndarray
        For each vector, the expectation of `james_stein_sure`. It is never above nσ².

    Examples
    --------
    >>> import fastnmm as nm
    >>> round(float(nm.james_stein_risk([0.0] * 100, sigma=1, positive=False)), 9)
    2.0
    """
    means = checks.vectors(mu, axis, workers, "mu")
    spread = _spread(means, sigma, target)
    risk = _expected_sure(spread, positive) if spread.pull else spread.n
    return means.shaped(times_variance(risk, spread.sigma), keepdims)
