"""Thresholding, Stein's unbiased risk estimate for it, and the rules that choose a threshold from data."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnmm._engine import drivers
from fastnmm._inputs import checks
from fastnmm._inputs.labels import labelled
from fastnmm._kernels.means import maps, risks, sums
from fastnmm._means import searches, sorting

NORMAL_QUARTILE = 0.6744897501960817  # Φ⁻¹(¾)
_SOFT, _HARD = 1.0, 0.0


class SureThreshold(NamedTuple):
    threshold: Any
    sure: Any


class SureCurve(NamedTuple):
    thresholds: NDArray[np.float64]
    sure: NDArray[np.float64]


def _threshold(z: ArrayLike, threshold: ArrayLike, pull: float, out: Any, workers: int | None) -> Any:
    values = checks.data(z, complex_ok=True)
    level = checks.parameter(threshold, "threshold", values, infinite=True)
    kernel = maps.threshold_complex if values.dtype.kind == "c" else maps.threshold
    return drivers.transform(kernel, values, level, pull, out=out, workers=workers)


@labelled("estimate")
def soft_threshold(z: ArrayLike, threshold: ArrayLike, *, out: Any = None, workers: int | None = None) -> Any:
    """Move each value toward zero by `threshold`, stopping there. Complex values keep their phase, and NaN stays NaN.

    >>> soft_threshold([-3.0, 0.5, 2.0], 1)
    array([-2.,  0.,  1.])
    """
    return _threshold(z, threshold, _SOFT, out, workers)


@labelled("estimate")
def hard_threshold(z: ArrayLike, threshold: ArrayLike, *, out: Any = None, workers: int | None = None) -> Any:
    """Keep the values whose magnitude exceeds `threshold`, and zero the rest. NaN stays NaN.

    >>> hard_threshold([-3.0, 1.0, 2.0], 1)
    array([-3.,  0.,  2.])
    """
    return _threshold(z, threshold, _HARD, out, workers)


@labelled("reduction")
def soft_sure(
    z: ArrayLike,
    threshold: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: int | str | None = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> Any:
    """SURE, the unbiased estimate of the total squared error, for `soft_threshold(z, threshold)`.

    >>> float(soft_sure([-3.0, 0.5, 2.0], 1, sigma=1))
    3.25
    """
    values = checks.data(z)
    along = checks.axis(axis, values.ndim)
    level = checks.parameter(threshold, "threshold", values, infinite=True)
    noise = checks.parameter(sigma, "sigma", values)
    sure = drivers.total(sums.soft_sure, values, level, noise, axis=along, workers=workers)
    return drivers.reduced(sure, values, along, keepdims)


def _search(
    z: checks.Data, sigma: checks.Parameter, limit: checks.Parameter, axis: int | None, workers: int | None
) -> Any:
    if checks.varies_along(sigma, axis):
        return sorting.search_unequal(z, sigma, limit, axis, workers)
    return drivers.select(searches.BEST_THRESHOLD, z, sigma, limit, axis=axis, workers=workers)


@labelled("reduction")
def sure_threshold(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: int | str | None = None,
    max_threshold: ArrayLike = math.inf,
    keepdims: bool = False,
    workers: int | None = None,
) -> SureThreshold:
    """The soft threshold of at most `max_threshold` that minimises SURE, and that SURE.

    The threshold is 0 or one of the magnitudes. Its SURE is within 10⁻¹²·nσ² of the minimum, and an exact tie goes to
    the smallest. Being a minimum, that SURE tends to understate the error.

    >>> threshold, sure = sure_threshold([0.25, -0.5, 4.0, 0.125], sigma=1)
    >>> float(threshold), float(sure)
    (0.5, -1.421875)
    """
    values = checks.data(z)
    along = checks.axis(axis, values.ndim)
    noise = checks.parameter(sigma, "sigma", values)
    limit = checks.parameter(max_threshold, "max_threshold", values, infinite=True)
    limit = checks.per_vector(limit, "max_threshold", along, "sure_threshold")
    level, sure = _search(values, noise, limit, along, workers)
    return SureThreshold(
        drivers.reduced(level, values, along, keepdims), drivers.reduced(sure, values, along, keepdims)
    )


@labelled("other")
def sure_curve(
    z: ArrayLike, sigma: ArrayLike, thresholds: ArrayLike | None = None, *, workers: int | None = None
) -> SureCurve:
    """SURE for the soft threshold at 0 and at each distinct magnitude, or at the given `thresholds`.

    The whole curve sorts a copy of the data. Given thresholds take one pass, in bounded memory.

    >>> sure_curve([1.0, -2.0, 1.0], sigma=1)
    SureCurve(thresholds=array([0., 1., 2.]), sure=array([3., 2., 3.]))
    """
    values = checks.data(z)
    noise = checks.parameter(sigma, "sigma", values)
    drivers.searchable_length(values, None)
    if thresholds is None:
        return SureCurve(*sorting.whole_curve(values, noise, workers))
    grid = checks.values(thresholds, "thresholds", infinite=True).astype(np.float64)
    if checks.varies_along(noise, None):
        return SureCurve(grid, sorting.unequal_curve_on_grid(values, noise, grid))
    distinct, position = np.unique(np.append(0.0, grid), return_inverse=True)
    sure = drivers.select(searches.sure_on_grid(distinct), values, noise, axis=None, workers=workers)
    return SureCurve(grid, np.asarray(sure)[position[1:]].reshape(grid.shape))


def _hybrid_threshold(z: checks.Data, sigma: checks.Parameter, axis: int | None, workers: int | None) -> Any:
    n = drivers.searchable_length(z, axis)
    universal = np.asarray(sigma, float) * math.sqrt(2 * math.log(n))
    level, _ = _search(z, sigma, drivers.as_parameter(universal), axis, workers)
    excess = drivers.squares_in_noise_units(z, 0.0, sigma, axis, workers) / n - 1
    return np.where(excess <= math.log2(n) ** 1.5 / math.sqrt(n), universal, level)


@labelled("estimate")
def sure_shrink(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: int | str | None = None,
    hybrid: bool = False,
    out: Any = None,
    workers: int | None = None,
) -> Any:
    """Soft-threshold each vector at its `sure_threshold`.

    With `hybrid` this is Donoho and Johnstone's SureShrink: a vector that looks like pure noise gets the universal
    threshold, which also caps the search for the others.

    >>> sure_shrink([0.25, -0.5, 4.0, 0.125], sigma=1)
    array([0. , 0. , 3.5, 0. ])
    """
    values = checks.data(z)
    along, noise = checks.axis(axis, values.ndim), checks.parameter(sigma, "sigma", values)
    drivers.check_out(out, values)
    if hybrid:
        level = _hybrid_threshold(values, checks.per_vector(noise, "sigma", along, "hybrid=True"), along, workers)
    else:
        level, _ = _search(values, noise, math.inf, along, workers)
    return drivers.transform(maps.threshold, values, drivers.as_parameter(level), _SOFT, out=out, workers=workers)


@labelled("reduction")
def estimate_sigma(
    z: ArrayLike, *, axis: int | str | None = None, keepdims: bool = False, workers: int | None = None
) -> Any:
    """The exact median magnitude over Φ⁻¹(¾). It estimates sigma only if most of the means are near zero.

    >>> round(float(estimate_sigma([0.2, -0.6745, 9.0])), 3)
    1.0
    """
    values = checks.data(z)
    along = checks.axis(axis, values.ndim)
    (median,) = drivers.select(searches.MEDIAN, values, axis=along, workers=workers)
    return drivers.reduced(median / NORMAL_QUARTILE, values, along, keepdims)


def _times_sigma(level: float, sigma: ArrayLike) -> Any:
    return np.multiply(level, checks.values(sigma, "sigma"), dtype=np.float64)


def universal_threshold(n: float, sigma: ArrayLike) -> Any:
    """σ√(2 log n), which n values of pure noise are unlikely to exceed.

    >>> round(float(universal_threshold(1000, sigma=1)), 3)
    3.717
    """
    return _times_sigma(math.sqrt(2 * math.log(checks.count(n, "n", 1))), sigma)


@labelled("reduction")
def fdr_threshold(
    z: ArrayLike,
    sigma: ArrayLike,
    *,
    q: float = 0.05,
    axis: int | str | None = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> Any:
    """The threshold at which Benjamini and Hochberg's step-up rule holds the false discovery rate to `q`.

    >>> round(float(fdr_threshold([0.1, -0.4, 5.0, 6.0], sigma=1)), 3)
    2.241
    """
    values = checks.data(z)
    along = checks.axis(axis, values.ndim)
    noise = checks.per_vector(checks.parameter(sigma, "sigma", values), "sigma", along, "fdr_threshold")
    if not 0 < (rate := checks.number(q, "q")) <= 1:
        raise ValueError(f"q must be above 0 and at most 1, not {q}")
    (level,) = drivers.select(searches.STEP_UP, values, noise, rate, axis=along, workers=workers)
    return drivers.reduced(level, values, along, keepdims)


def _risk(
    mu: ArrayLike, threshold: ArrayLike, sigma: ArrayLike, pull: float, axis: Any, keepdims: bool, workers: int | None
) -> Any:
    means = checks.data(mu, "mu")
    along = checks.axis(axis, means.ndim)
    level = checks.parameter(threshold, "threshold", means, infinite=True)
    noise = checks.parameter(sigma, "sigma", means)
    risk = drivers.total(risks.threshold_risk, means, level, noise, pull, axis=along, workers=workers, name="mu")
    return drivers.reduced(risk, means, along, keepdims)


@labelled("reduction")
def soft_risk(
    mu: ArrayLike,
    threshold: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: int | str | None = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> Any:
    """The exact risk of `soft_threshold` when the means are `mu`.

    >>> round(float(soft_risk([0.0, 100.0], 2, sigma=1)), 4)
    5.0115
    """
    return _risk(mu, threshold, sigma, _SOFT, axis, keepdims, workers)


@labelled("reduction")
def hard_risk(
    mu: ArrayLike,
    threshold: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: int | str | None = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> Any:
    """The exact risk of `hard_threshold` when the means are `mu`.

    >>> round(float(hard_risk([0.0, 100.0], 2, sigma=1)), 4)
    1.2615
    """
    return _risk(mu, threshold, sigma, _HARD, axis, keepdims, workers)


def minimax_threshold(n: float, sigma: ArrayLike) -> Any:
    """The soft threshold with the best worst-case risk relative to an oracle (Donoho and Johnstone 1994).

    >>> round(float(minimax_threshold(1024, sigma=1)), 3)
    2.226
    """
    from scipy.optimize import brentq

    count = checks.count(n, "n", 1)
    level = brentq(lambda t: (count + 1) * soft_risk(0.0, t, 1.0) - 1 - t * t, 0, 40, xtol=1e-15)
    return _times_sigma(level, sigma)
