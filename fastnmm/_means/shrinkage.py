"""Linear shrinkage by a given factor, and James–Stein shrinkage by an estimated one, with their SURE and risk."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.operands import Operand, as_operand
from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
from fastnmm._inputs.public import public
from fastnmm._kernels.formulas import shrinkage as formulas
from fastnmm._means import squares
from fastnmm._types import Axis, Estimate, PerVector

# A Poisson expectation is summed over this many counts either side of the mean, at most a quarter of a standard
# deviation apart. That reaches past 12 of them, and loses nothing for a smooth function.
POISSON_REACH = 100
POISSON_STEPS_A_DEVIATION = 4
LARGEST_POISSON_MEAN = 1e30  # beyond it the risk is nσ² to rounding


class OracleFactor(NamedTuple):
    """What `oracle_factor` returns.

    Attributes
    ----------
    factor : float64 or ndarray
        The best factor for each vector, between 0 and 1.
    risk : float64 or ndarray
        The risk of shrinking by it.

    Examples
    --------
    >>> oracle_factor([1.0, -1.0], sigma=1)
    OracleFactor(factor=np.float64(0.5), risk=np.float64(1.0))
    """

    factor: PerVector
    risk: PerVector


def _in_doubles(value: ArrayLike, name: str, vectors: Vectors, signed: bool = False) -> Operand:
    checked = checks.parameter(value, name, vectors.array, signed=signed)
    return checked if isinstance(checked, float) else checked.astype(float, copy=False)


def _add_up(terms: Operand, vectors: Vectors) -> Any:
    """Return the sum over each vector of an operand, as if it had the data's shape."""
    if isinstance(terms, float):
        return np.float64(terms * vectors.length)
    own_length = terms.size if vectors.axis is None else terms.shape[vectors.axis]
    own_sums = terms.sum(axis=vectors.axis, keepdims=vectors.axis is not None)
    return vectors.computed(own_sums) * (vectors.length / max(own_length, 1))


def _linear_error(vectors: Vectors, factor: ArrayLike, sigma: ArrayLike, is_risk: bool) -> Any:
    """Return Σ(1 − factor)²z² + share·σ², which is the form of both SURE and the risk."""
    kept = _in_doubles(factor, "factor", vectors, signed=True)
    noise = _in_doubles(sigma, "sigma", vectors)
    share = kept * kept if is_risk else 2 * kept - 1

    @np.errstate(over="ignore", invalid="ignore")
    def in_units(unit: float) -> Any:
        removed = vectors.total(formulas.squared_deviation, 0.0, (1 - kept) * unit)
        return removed + _add_up(share * (noise * unit) * (noise * unit), vectors)

    return squares.without_overflow(in_units)


@public("reduction")
def linear_sure(
    z: ArrayLike,
    factor: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Estimate the total squared error of `factor * z`, without bias and without the means.

    Parameters
    ----------
    {z}
    factor : float or array_like
        What each value is multiplied by. An array must have as many dimensions as the data.
    {sigma, axis, keepdims, workers}

    Returns
    -------
    float64 or ndarray
        For each vector, Σ(1 − b)²z² + (2b − 1)σ², where b is the factor.

    Examples
    --------
    >>> float(linear_sure([2.0, -2.0], 0.5, sigma=1))
    2.0
    """
    vectors = checks.vectors(z, axis, workers)
    return vectors.shaped(_linear_error(vectors, factor, sigma, is_risk=False), keepdims)


@public("reduction")
def linear_risk(
    mu: ArrayLike,
    factor: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Compute the exact expected total squared error of `factor * z`, when the means are `mu`.

    Parameters
    ----------
    {mu}
    factor : float or array_like
        What each value is multiplied by. An array must have as many dimensions as the data.
    {sigma, axis, keepdims, workers}

    Returns
    -------
    float64 or ndarray
        For each vector, Σ(1 − b)²μ² + b²σ², where b is the factor.

    Examples
    --------
    >>> float(linear_risk([2.0, -2.0], 0.5, sigma=1))
    2.5
    """
    means = checks.vectors(mu, axis, workers, "mu")
    return means.shaped(_linear_error(means, factor, sigma, is_risk=True), keepdims)


@public("reduction")
def oracle_factor(
    mu: ArrayLike, sigma: ArrayLike, *, axis: Axis = None, keepdims: bool = False, workers: int | None = None
) -> OracleFactor:
    """Find the one factor for each vector that minimises `linear_risk`. It needs the true means.

    Parameters
    ----------
    {mu, sigma, axis, keepdims, workers}

    Returns
    -------
    OracleFactor
        The `factor` ‖μ‖²/(‖μ‖² + Σσ²), and its `risk`, which is that times Σσ².

    Examples
    --------
    >>> factor, risk = oracle_factor([2.0, -2.0], sigma=1)
    >>> float(factor), float(risk)
    (0.8, 1.6)
    """
    means = checks.vectors(mu, axis, workers, "mu")
    noise = _in_doubles(sigma, "sigma", means)
    unit = 1 / squares.unit_near(np.maximum(squares.largest_in_each(means, noise), squares.LEAST_NORMAL, dtype=float))

    signal = means.total(formulas.squared_deviation, 0.0, unit)
    scaled = noise * means.beside(unit)
    variance = _add_up(scaled * scaled, means)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        factor = np.where(variance > 0, 1 / (1 + variance / signal), 1.0)
    risk = squares.in_data_units(factor * variance, unit)
    return OracleFactor(means.shaped(factor, keepdims), means.shaped(risk, keepdims))


class _Spread(NamedTuple):
    """How far each vector lies from its target, which is all that James–Stein needs."""

    sigma: Operand
    centre: Operand
    n: int
    fitted: int  # 1 if the centre is the vector's own mean
    pull: float
    distance: Any  # from the centre, squared, in noise units


def _spread(vectors: Vectors, sigma: ArrayLike, target: ArrayLike | str) -> _Spread:
    sigma = checks.parameter(sigma, "sigma", vectors.array)
    user = "James–Stein, unlike empirical_bayes and posterior_mean,"
    sigma = checks.per_vector(sigma, "sigma", vectors.axis, user, vectors.workers)

    fitted = isinstance(target, str)
    if fitted:
        checks.choice(target, "target", ["mean"])
        unit = squares.safe_unit(sigma)
        centre = as_operand(vectors.total(formulas.deviation, 0.0, as_operand(unit)) / max(vectors.length, 1) / unit)
    else:
        centre = checks.parameter(target, "target", vectors.array, signed=True)
    pull = formulas.james_stein_pull(vectors.length, fitted)
    distance = squares.squares_in_noise_units(vectors, centre, sigma)
    return _Spread(sigma, centre, vectors.length, int(fitted), pull, distance)


@public("estimate")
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
    {z, sigma_per_vector, target, positive, axis, out, workers}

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
    >>> james_stein([2.0, -2.0, 0.0, 0.0], sigma=1)
    array([ 1.5, -1.5,  0. ,  0. ])
    """
    vectors = checks.vectors(z, axis, workers)
    vectors.check_out(out)
    spread = _spread(vectors, sigma, target)

    factor = formulas.james_stein_factor(spread.distance, spread.pull, bool(positive))
    return vectors.map(formulas.blend, as_operand(factor), spread.centre, out=out)


@public("reduction")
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
    {z, sigma_per_vector, target, positive, axis, keepdims, workers}

    Returns
    -------
    float64 or ndarray
        SURE for each vector. Unless the factor is cut off, it is σ²(n − c²σ²/‖z − t‖²), in `james_stein`'s terms.

    Examples
    --------
    >>> float(james_stein_sure([2.0, -2.0, 0.0, 0.0], sigma=1))
    3.5
    """
    vectors = checks.vectors(z, axis, workers)
    spread = _spread(vectors, sigma, target)

    with np.errstate(divide="ignore"):
        sure: Any = spread.n - (spread.pull**2 / spread.distance if spread.pull else 0)
    if positive:
        sure = np.where(spread.distance < spread.pull, spread.distance - spread.n + 2 * spread.fitted, sure)
    return vectors.shaped(squares.times_variance(sure, spread.sigma), keepdims)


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


@public("reduction")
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
    {mu, sigma_per_vector, target, positive, axis, keepdims, workers}

    Returns
    -------
    float64 or ndarray
        For each vector, the expectation of `james_stein_sure`. It is never above nσ².

    Examples
    --------
    >>> round(float(james_stein_risk([0.0] * 100, sigma=1, positive=False)), 9)
    2.0
    """
    means = checks.vectors(mu, axis, workers, "mu")
    spread = _spread(means, sigma, target)
    risk = _expected_sure(spread, positive) if spread.pull else spread.n
    return means.shaped(squares.times_variance(risk, spread.sigma), keepdims)
