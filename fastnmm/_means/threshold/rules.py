"""Thresholds that do not come from SURE, and a sigma for sparse means."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._inputs.labels import labelled
from fastnmm._means.searches import ranks
from fastnmm._types import Axis, PerVector

NORMAL_QUARTILE = 0.6744897501960817  # Φ⁻¹(¾), the median magnitude of a standard normal


@labelled("reduction")
def estimate_sigma(z: ArrayLike, *, axis: Axis = None, keepdims: bool = False, workers: int | None = None) -> PerVector:
    """Estimate sigma from the median magnitude, when most of the means are near zero.

    Parameters
    ----------
    z : array_like
        The noisy values, which must be finite.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    float64 or ndarray
        For each vector, the exact median of |z| over Φ⁻¹(¾). Means that are not near zero make it too high.

    Examples
    --------
    >>> import fastnmm as nm
    >>> round(float(nm.estimate_sigma([0.2, -0.6745, 9.0])), 3)
    1.0
    """
    vectors = checks.vectors(z, axis, workers)
    (median,) = vectors.search(ranks.MEDIAN)
    return vectors.shaped(median / NORMAL_QUARTILE, keepdims)


def times_sigma(multiple: float, sigma: ArrayLike) -> PerVector:
    return np.multiply(multiple, checks.values(sigma, "sigma"), dtype=np.float64)


@labelled("estimate", data="sigma")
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
    >>> import fastnmm as nm
    >>> round(float(nm.universal_threshold(1000, sigma=1)), 3)
    3.717
    """
    count = checks.count(n, "n", 1)
    return times_sigma(math.sqrt(2 * math.log(count)), sigma)


@labelled("reduction")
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
    z : array_like
        The noisy values, which must be finite.
    sigma : float or array_like
        The standard deviation of the noise: one number, or one for each vector, with as many dimensions as the data.
    q : float, default 0.05
        The expected share of zero means among the values that reach the threshold. Above 0, and at most 1.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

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
    >>> import fastnmm as nm
    >>> round(float(nm.fdr_threshold([0.1, -0.4, 5.0, 6.0], sigma=1)), 3)
    2.241
    """
    vectors = checks.vectors(z, axis, workers)
    sigma = checks.parameter(sigma, "sigma", vectors.array)
    sigma = checks.per_vector(sigma, "sigma", vectors.axis, "fdr_threshold", workers)
    rate = checks.number(q, "q")
    if not 0 < rate <= 1:
        raise ValueError(f"q must be above 0 and at most 1, not {q}")

    (threshold,) = vectors.search(ranks.STEP_UP, sigma, rate)
    return vectors.shaped(threshold, keepdims)
