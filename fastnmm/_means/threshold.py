"""Soft and hard thresholds: the estimates, SURE and its exact minimum, the other rules, and the exact risks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnmm._engine.operands import Operand, as_operand
from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
from fastnmm._inputs.labels import unmatched
from fastnmm._inputs.public import public
from fastnmm._kernels.formulas import thresholds as formulas
from fastnmm._means.searches import curve, ranks
from fastnmm._means.searches.threshold import WITH_A_SIGMA_EACH, WITH_ONE_SIGMA
from fastnmm._means.squares import largest_in_each, squares_in_noise_units, without_overflow
from fastnmm._types import Axis, Estimate, PerVector

NORMAL_QUARTILE = 0.6744897501960817  # Φ⁻¹(¾), the median magnitude of a standard normal


def _thresholded(z: ArrayLike, threshold: ArrayLike, soft: bool, out: Any, workers: int | None) -> NDArray[Any]:
    vectors = checks.vectors(z, None, workers, complex_ok=True)
    threshold = checks.parameter(threshold, "threshold", vectors.array, infinite=True)
    if vectors.array.dtype.kind == "c":
        return vectors.map(formulas.complex_threshold, threshold, constants=(soft,), out=out)
    return vectors.map(formulas.soft_threshold if soft else formulas.hard_threshold, threshold, out=out)


@public("estimate")
def soft_threshold(
    z: ArrayLike, threshold: ArrayLike, *, out: ArrayLike | None = None, workers: int | None = None
) -> NDArray[np.inexact[Any]]:
    """Move each value toward zero by `threshold`, stopping there.

    Parameters
    ----------
    z : array_like
        Real or complex values. NaN and infinities come back as they are.
    {threshold, out, workers}

    Returns
    -------
    ndarray
        sign(z)·max(|z| − threshold, 0), in z's shape. Complex values keep their phase. `sure_shrink` chooses the
        threshold for you.

    Examples
    --------
    >>> soft_threshold([-3.0, 0.5, 2.0], 1)
    array([-2.,  0.,  1.])
    """
    return _thresholded(z, threshold, soft=True, out=out, workers=workers)


@public("estimate")
def hard_threshold(
    z: ArrayLike, threshold: ArrayLike, *, out: ArrayLike | None = None, workers: int | None = None
) -> NDArray[np.inexact[Any]]:
    """Keep the values whose magnitude exceeds `threshold`, and zero the rest.

    Parameters
    ----------
    z : array_like
        Real or complex values. NaN and infinities come back as they are.
    {threshold, out, workers}

    Returns
    -------
    ndarray
        z·1(|z| > threshold), in z's shape. `fdr_threshold` gives a threshold that suits this rule.

    Examples
    --------
    >>> hard_threshold([-3.0, 1.0, 2.0], 1)
    array([-3.,  0.,  2.])
    """
    return _thresholded(z, threshold, soft=False, out=out, workers=workers)


def _hybrid_threshold(vectors: Vectors, sigma: Operand) -> Any:
    vectors.require_values()
    sigma = checks.per_vector(sigma, "sigma", vectors.axis, "hybrid=True", vectors.workers)
    n = vectors.length
    universal = universal_threshold(n, sigma)
    searched, _ = _best_threshold(vectors, sigma, as_operand(universal))

    signal_power = squares_in_noise_units(vectors, 0.0, sigma) / n - 1
    looks_like_noise = signal_power <= math.log2(n) ** 1.5 / math.sqrt(n)
    return np.where(looks_like_noise, universal, searched)


@public("estimate")
def sure_shrink(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    hybrid: bool = False,
    out: ArrayLike | None = None,
    workers: int | None = None,
) -> Estimate:
    """Soft-threshold each vector at the threshold that minimises SURE.

    Parameters
    ----------
    {z, sigma, axis}
    hybrid : bool, default False
        Whether to follow SureShrink [1]_: a vector that looks like pure noise gets the universal threshold, which also
        caps the search for the others. It needs one sigma for each vector.
    {out, workers}

    Returns
    -------
    ndarray
        The estimate of the means, in z's shape. Small values become exactly zero.

    See Also
    --------
    sure_threshold : The threshold that is used.
    posterior_mean : Usually a lower error, above all with unequal sigmas, but without the zeros.

    References
    ----------
    .. [1] D. L. Donoho and I. M. Johnstone, "Adapting to unknown smoothness via wavelet shrinkage", Journal of the
       American Statistical Association 90 (1995), 1200–1224.

    Examples
    --------
    >>> sure_shrink([0.25, -0.5, 4.0, 0.125], sigma=1)
    array([0. , 0. , 3.5, 0. ])
    """
    vectors = checks.vectors(z, axis, workers)
    sigma = checks.parameter(sigma, "sigma", vectors.array, workers=workers)
    vectors.check_out(out)

    threshold = _hybrid_threshold(vectors, sigma) if hybrid else _best_threshold(vectors, sigma, math.inf)[0]
    return vectors.map(formulas.soft_threshold, as_operand(threshold), out=out)


class SureThreshold(NamedTuple):
    """What `sure_threshold` returns.

    Attributes
    ----------
    threshold : float64 or ndarray
        The best threshold of each vector.
    sure : float64 or ndarray
        SURE at that threshold.

    Examples
    --------
    >>> sure_threshold([0.5, 4.0], sigma=1)
    SureThreshold(threshold=np.float64(0.5), sure=np.float64(0.5))
    """

    threshold: PerVector
    sure: PerVector


class SureCurve(NamedTuple):
    """What `sure_curve` returns.

    Attributes
    ----------
    thresholds : ndarray
        Where SURE was evaluated.
    sure : ndarray
        SURE at each.

    Examples
    --------
    >>> sure_curve([0.5, 4.0], sigma=1, thresholds=[0, 1])
    SureCurve(thresholds=array([0., 1.]), sure=array([2.  , 1.25]))
    """

    thresholds: NDArray[np.float64]
    sure: NDArray[np.float64]


@public("reduction")
def soft_sure(
    z: ArrayLike,
    threshold: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Estimate the total squared error of `soft_threshold`, without bias and without the means.

    Parameters
    ----------
    {z, threshold, sigma, axis, keepdims, workers}

    Returns
    -------
    float64 or ndarray
        For each vector, Σ σ² − 2σ²·1(|z| ≤ threshold) + min(z², threshold²). It can be negative.

    Examples
    --------
    >>> float(soft_sure([-3.0, 0.5, 2.0], 1, sigma=1))
    3.25
    """
    vectors = checks.vectors(z, axis, workers)
    threshold = checks.parameter(threshold, "threshold", vectors.array, infinite=True)
    sigma = checks.parameter(sigma, "sigma", vectors.array, workers=workers)

    def in_units(unit: float) -> Operand:
        if unit == 1:
            return vectors.total(formulas.plain_sure_term, threshold, sigma)
        return vectors.total(formulas.sure_term, threshold, sigma, constants=(unit,))

    return vectors.shaped(without_overflow(in_units), keepdims)


def _best_threshold(vectors: Vectors, sigma: Operand, max_threshold: Operand) -> list[Operand]:
    """Return the best threshold of each vector and its SURE, in the engine's shape."""
    if not checks.varies_along(sigma, vectors.axis):
        return vectors.search(WITH_ONE_SIGMA, sigma, max_threshold)

    largest = largest_in_each(vectors, sigma)
    return vectors.search(WITH_A_SIGMA_EACH, largest, max_threshold, alongside=(sigma,))


@public("reduction")
def sure_threshold(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    max_threshold: ArrayLike = math.inf,
    keepdims: bool = False,
    workers: int | None = None,
) -> SureThreshold:
    """Find the soft threshold that minimises SURE, exactly.

    Parameters
    ----------
    {z, sigma, axis}
    max_threshold : float or array_like, default inf
        The greatest threshold allowed: one number, or one for each vector.
    {keepdims, workers}

    Returns
    -------
    SureThreshold
        The `threshold` of each vector, and its `sure`. Being a minimum, that SURE tends to understate the error.

    Notes
    -----
    The threshold is 0 or one of the magnitudes. Its SURE is within 10⁻¹²·Σσ² of the minimum, and an exact tie goes to
    the smallest. The data is usually read twice, and is not sorted. `sure_shrink` gives the reference.

    Examples
    --------
    >>> threshold, sure = sure_threshold([0.25, -0.5, 4.0, 0.125], sigma=1)
    >>> float(threshold), float(sure)
    (0.5, -1.421875)
    """
    vectors = checks.vectors(z, axis, workers)
    sigma = checks.parameter(sigma, "sigma", vectors.array, workers=workers)
    max_threshold = checks.parameter(max_threshold, "max_threshold", vectors.array, infinite=True)
    max_threshold = checks.per_vector(max_threshold, "max_threshold", vectors.axis, "sure_threshold", workers)

    threshold, sure = _best_threshold(vectors, sigma, max_threshold)
    return SureThreshold(vectors.shaped(threshold, keepdims), vectors.shaped(sure, keepdims))


@public("other", thresholds=unmatched)
def sure_curve(
    z: ArrayLike, sigma: ArrayLike, thresholds: ArrayLike | None = None, *, workers: int | None = None
) -> SureCurve:
    """Evaluate `soft_sure` at many thresholds.

    Parameters
    ----------
    z : array_like
        The noisy values, which must be finite, as one vector.
    sigma : float or array_like
        The standard deviation of the noise: one number, or one for each element.
    thresholds : array_like, optional
        By default, 0 and each distinct magnitude, which sorts a copy of the data. Given thresholds take one pass
        in bounded memory.
    {workers}

    Returns
    -------
    SureCurve
        The `thresholds`, and `sure` at each.

    Examples
    --------
    >>> sure_curve([1.0, -2.0, 1.0], sigma=1)
    SureCurve(thresholds=array([0., 1., 2.]), sure=array([3., 2., 3.]))
    """
    vector = checks.vectors(z, None, workers)
    noise = checks.parameter(sigma, "sigma", vector.array)
    vector.require_values()

    grid = None if thresholds is None else checks.values(thresholds, "thresholds", infinite=True).astype(np.float64)
    return SureCurve(*curve.sure_curve(vector, noise, grid))


@public("reduction")
def estimate_sigma(z: ArrayLike, *, axis: Axis = None, keepdims: bool = False, workers: int | None = None) -> PerVector:
    """Estimate sigma from the median magnitude, when most of the means are near zero.

    Parameters
    ----------
    {z, axis, keepdims, workers}

    Returns
    -------
    float64 or ndarray
        For each vector, the exact median of |z| over Φ⁻¹(¾). Means that are not near zero make it too high.

    Examples
    --------
    >>> round(float(estimate_sigma([0.2, -0.6745, 9.0])), 3)
    1.0
    """
    vectors = checks.vectors(z, axis, workers)
    (median,) = vectors.search(ranks.MEDIAN)
    return vectors.shaped(median / NORMAL_QUARTILE, keepdims)


def _times_sigma(multiple: float, sigma: ArrayLike) -> PerVector:
    return np.multiply(multiple, checks.values(sigma, "sigma"), dtype=np.float64)


@public("estimate", data="sigma")
def universal_threshold(n: float, sigma: ArrayLike) -> PerVector:
    """Give the threshold that n values of pure noise are unlikely to exceed.

    Parameters
    ----------
    n : int
        How many values there are.
    sigma : float or array_like
        The standard deviation of the noise.

    Returns
    -------
    float64 or ndarray
        σ√(2 log n), in sigma's shape.

    References
    ----------
    .. [1] D. L. Donoho and I. M. Johnstone, "Ideal spatial adaptation by wavelet shrinkage", Biometrika 81 (1994),
       425–455.

    Examples
    --------
    >>> round(float(universal_threshold(1000, sigma=1)), 3)
    3.717
    """
    count = checks.count(n, "n", 1)
    return _times_sigma(math.sqrt(2 * math.log(count)), sigma)


@public("reduction")
def fdr_threshold(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    q: float = 0.05,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Find the threshold at which the step-up rule holds the false discovery rate to `q`.

    Parameters
    ----------
    {z, sigma_per_vector}
    q : float, default 0.05
        The expected share of zero means among the values that reach the threshold. Above 0, and at most 1.
    {axis, keepdims, workers}

    Returns
    -------
    float64 or ndarray
        For each vector, tₖ = σΦ⁻¹(1 − qk/2n) for the largest k with k magnitudes of at least tₖ, or else t₁.

    See Also
    --------
    empirical_bayes : False sign rates for each value, with unequal sigmas too.

    References
    ----------
    .. [1] Y. Benjamini and Y. Hochberg, "Controlling the false discovery rate: a practical and powerful approach to
       multiple testing", Journal of the Royal Statistical Society B 57 (1995), 289–300.

    Examples
    --------
    >>> round(float(fdr_threshold([0.1, -0.4, 5.0, 6.0], sigma=1)), 3)
    2.241
    """
    vectors = checks.vectors(z, axis, workers)
    sigma = checks.parameter(sigma, "sigma", vectors.array, workers=workers)
    sigma = checks.per_vector(sigma, "sigma", vectors.axis, "fdr_threshold", workers)
    rate = checks.number(q, "q")
    if not 0 < rate <= 1:
        raise ValueError(f"q must be above 0 and at most 1, not {q}")

    (threshold,) = vectors.search(ranks.STEP_UP, sigma, rate)
    return vectors.shaped(threshold, keepdims)


def _risk(means: Vectors, threshold: ArrayLike, sigma: ArrayLike, soft: bool) -> Any:
    threshold = checks.parameter(threshold, "threshold", means.array, infinite=True)
    sigma = checks.parameter(sigma, "sigma", means.array)
    return without_overflow(lambda unit: means.total(formulas.threshold_risk, threshold, sigma, constants=(soft, unit)))


@public("reduction")
def soft_risk(
    mu: ArrayLike,
    threshold: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Compute the exact expected total squared error of `soft_threshold`, when the means are `mu`.

    Parameters
    ----------
    {mu, threshold, sigma, axis, keepdims, workers}

    Returns
    -------
    float64 or ndarray
        The risk of each vector.

    Examples
    --------
    >>> round(float(soft_risk([0.0, 100.0], 2, sigma=1)), 4)
    5.0115
    """
    means = checks.vectors(mu, axis, workers, "mu")
    return means.shaped(_risk(means, threshold, sigma, soft=True), keepdims)


@public("reduction")
def hard_risk(
    mu: ArrayLike,
    threshold: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Compute the exact expected total squared error of `hard_threshold`, when the means are `mu`.

    Parameters
    ----------
    {mu, threshold, sigma, axis, keepdims, workers}

    Returns
    -------
    float64 or ndarray
        The risk of each vector.

    Examples
    --------
    >>> round(float(hard_risk([0.0, 100.0], 2, sigma=1)), 4)
    1.2615
    """
    means = checks.vectors(mu, axis, workers, "mu")
    return means.shaped(_risk(means, threshold, sigma, soft=False), keepdims)


@public("estimate", data="sigma")
def minimax_threshold(n: float, sigma: ArrayLike) -> PerVector:
    """Give the soft threshold with the best worst-case risk, relative to an oracle that keeps or kills each value.

    Parameters
    ----------
    n : int
        How many values there are.
    sigma : float or array_like
        The standard deviation of the noise.

    Returns
    -------
    float64 or ndarray
        σt, in sigma's shape, where (n + 1)·r(t) = 1 + t², and r is `soft_risk` at μ = 0 and σ = 1. It comes from
        the same paper as `universal_threshold`.

    Examples
    --------
    >>> round(float(minimax_threshold(1024, sigma=1)), 3)
    2.226
    """
    from scipy.optimize import brentq

    count = checks.count(n, "n", 1)
    multiple = brentq(lambda t: (count + 1) * soft_risk(0.0, t, 1.0) - 1 - t * t, 0, formulas.FAR, xtol=1e-15)
    return _times_sigma(multiple, sigma)
