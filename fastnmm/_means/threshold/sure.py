"""Stein's unbiased risk estimate (SURE) for the soft threshold, and its exact minimum."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnmm._engine.operands import Operand
from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
from fastnmm._inputs.labels import labelled, unmatched
from fastnmm._kernels.formulas.thresholds import sure_term
from fastnmm._means.searches import curve
from fastnmm._means.searches.threshold import WITH_A_SIGMA_EACH, WITH_ONE_SIGMA
from fastnmm._means.squares import largest_in_each, without_overflow
from fastnmm._types import Axis, PerVector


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
    >>> import fastnmm as nm
    >>> nm.sure_threshold([0.5, 4.0], sigma=1)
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
    >>> import fastnmm as nm
    >>> nm.sure_curve([0.5, 4.0], sigma=1, thresholds=[0, 1])
    SureCurve(thresholds=array([0., 1.]), sure=array([2.  , 1.25]))
    """

    thresholds: NDArray[np.float64]
    sure: NDArray[np.float64]


@labelled("reduction")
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
    z : array_like
        The noisy values, which must be finite.
    threshold : float or array_like
        At least 0. An array must have as many dimensions as the data, and broadcast against it.
    sigma : float or array_like
        The standard deviation of the noise: one number, one for each vector, or one for each element. An array must
        have as many dimensions as the data.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    float64 or ndarray
        For each vector, Σ σ² − 2σ²·1(|z| ≤ threshold) + min(z², threshold²). It can be negative.

    Examples
    --------
    >>> import fastnmm as nm
    >>> float(nm.soft_sure([-3.0, 0.5, 2.0], 1, sigma=1))
    3.25
    """
    vectors = checks.vectors(z, axis, workers)
    threshold = checks.parameter(threshold, "threshold", vectors.array, infinite=True)
    sigma = checks.parameter(sigma, "sigma", vectors.array)

    sure = without_overflow(lambda unit: vectors.total(sure_term, threshold, sigma, constants=(unit,)))
    return vectors.shaped(sure, keepdims)


def best_threshold(vectors: Vectors, sigma: Operand, max_threshold: Operand) -> SureThreshold:
    """Return the best threshold of each vector and its SURE, in the engine's shape."""
    if not checks.varies_along(sigma, vectors.axis):
        return SureThreshold(*vectors.search(WITH_ONE_SIGMA, sigma, max_threshold))

    largest = largest_in_each(vectors, sigma)
    return SureThreshold(*vectors.search(WITH_A_SIGMA_EACH, largest, max_threshold, alongside=(sigma,)))


@labelled("reduction")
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
    z : array_like
        The noisy values, which must be finite.
    sigma : float or array_like
        The standard deviation of the noise: one number, one for each vector, or one for each element. An array must
        have as many dimensions as the data.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    max_threshold : float or array_like, default inf
        The greatest threshold allowed: one number, or one for each vector.
    keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    SureThreshold
        The `threshold` of each vector, and its `sure`. Being a minimum, that SURE tends to understate the error.

    Notes
    -----
    The threshold is 0 or one of the magnitudes. Its SURE is within 10⁻¹²·Σσ² of the minimum, and an exact tie goes to
    the smallest. The data is usually read twice, and is not sorted.

    References
    ----------
    .. [1] D. L. Donoho and I. M. Johnstone, "Adapting to unknown smoothness via wavelet shrinkage", Journal of the
       American Statistical Association 90 (1995), 1200–1224.

    Examples
    --------
    >>> import fastnmm as nm
    >>> threshold, sure = nm.sure_threshold([0.25, -0.5, 4.0, 0.125], sigma=1)
    >>> float(threshold), float(sure)
    (0.5, -1.421875)
    """
    vectors = checks.vectors(z, axis, workers)
    sigma = checks.parameter(sigma, "sigma", vectors.array)
    max_threshold = checks.parameter(max_threshold, "max_threshold", vectors.array, infinite=True)
    max_threshold = checks.per_vector(max_threshold, "max_threshold", vectors.axis, "sure_threshold", workers)

    threshold, sure = best_threshold(vectors, sigma, max_threshold)
    return SureThreshold(vectors.shaped(threshold, keepdims), vectors.shaped(sure, keepdims))


@labelled("other", thresholds=unmatched)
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
        By default, 0 and each distinct magnitude, which sorts a copy of the data. With one sigma, given thresholds take
        one pass in bounded memory.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    SureCurve
        The `thresholds`, and `sure` at each.

    Examples
    --------
    >>> import fastnmm as nm
    >>> nm.sure_curve([1.0, -2.0, 1.0], sigma=1)
    SureCurve(thresholds=array([0., 1., 2.]), sure=array([3., 2., 3.]))
    """
    vector = checks.vectors(z, None, workers)
    noise = checks.parameter(sigma, "sigma", vector.array)
    vector.require_values()

    if thresholds is None:
        return SureCurve(*curve.whole_curve(vector, noise))
    grid = checks.values(thresholds, "thresholds", infinite=True).astype(np.float64)
    return SureCurve(grid, curve.curve_on_grid(vector, noise, grid))
