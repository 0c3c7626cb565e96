"""Estimates of the means by thresholding."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnmm._engine.operands import Operand, as_operand
from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
from fastnmm._inputs.labels import labelled
from fastnmm._kernels.formulas import thresholds
from fastnmm._means.squares import squares_in_noise_units
from fastnmm._means.threshold.sure import best_threshold
from fastnmm._types import Axis, Estimate


def _thresholded(z: ArrayLike, threshold: ArrayLike, soft: bool, out: Any, workers: int | None) -> NDArray[Any]:
    vectors = checks.vectors(z, None, workers, complex_ok=True)
    threshold = checks.parameter(threshold, "threshold", vectors.array, infinite=True)
    if vectors.array.dtype.kind == "c":
        return vectors.map(thresholds.complex_threshold, threshold, constants=(soft,), out=out)
    return vectors.map(thresholds.soft_threshold if soft else thresholds.hard_threshold, threshold, out=out)


@labelled("estimate")
def soft_threshold(
    z: ArrayLike, threshold: ArrayLike, *, out: ArrayLike | None = None, workers: int | None = None
) -> NDArray[np.inexact[Any]]:
    """Move each value toward zero by `threshold`, stopping there.

    Parameters
    ----------
    z : array_like
        Real or complex values. NaN and infinities come back as they are.
    threshold : float or array_like
        At least 0. An array must have as many dimensions as the data, and broadcast against it.
    out : ndarray, optional
        Where to write the result. It may be `z` itself.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    ndarray
        sign(z)·max(|z| − threshold, 0), in z's shape. Complex values keep their phase.

    See Also
    --------
    sure_shrink : The same, at a threshold chosen from the data.

    Examples
    --------
    >>> import fastnmm as nm
    >>> nm.soft_threshold([-3.0, 0.5, 2.0], 1)
    array([-2.,  0.,  1.])
    """
    return _thresholded(z, threshold, soft=True, out=out, workers=workers)


@labelled("estimate")
def hard_threshold(
    z: ArrayLike, threshold: ArrayLike, *, out: ArrayLike | None = None, workers: int | None = None
) -> NDArray[np.inexact[Any]]:
    """Keep the values whose magnitude exceeds `threshold`, and zero the rest.

    Parameters
    ----------
    z : array_like
        Real or complex values. NaN and infinities come back as they are.
    threshold : float or array_like
        At least 0. An array must have as many dimensions as the data, and broadcast against it.
    out : ndarray, optional
        Where to write the result. It may be `z` itself.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    ndarray
        z·1(|z| > threshold), in z's shape.

    See Also
    --------
    fdr_threshold : A threshold that suits this rule.

    Examples
    --------
    >>> import fastnmm as nm
    >>> nm.hard_threshold([-3.0, 1.0, 2.0], 1)
    array([-3.,  0.,  2.])
    """
    return _thresholded(z, threshold, soft=False, out=out, workers=workers)


def _hybrid_threshold(vectors: Vectors, sigma: Operand) -> Any:
    vectors.require_values()
    sigma = checks.per_vector(sigma, "sigma", vectors.axis, "hybrid=True", vectors.workers)
    n = vectors.length
    universal = np.asarray(sigma, float) * math.sqrt(2 * math.log(n))
    searched = best_threshold(vectors, sigma, as_operand(universal)).threshold

    signal_power = squares_in_noise_units(vectors, 0.0, sigma) / n - 1
    looks_like_noise = signal_power <= math.log2(n) ** 1.5 / math.sqrt(n)
    return np.where(looks_like_noise, universal, searched)


@labelled("estimate")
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
    z : array_like
        The noisy values, which must be finite.
    sigma : float or array_like
        The standard deviation of the noise: one number, one for each vector, or one for each element. An array must
        have as many dimensions as the data.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    hybrid : bool, default False
        Whether to follow SureShrink [1]_: a vector that looks like pure noise gets the universal threshold, which also
        caps the search for the others. It needs one sigma for each vector.
    out : ndarray, optional
        Where to write the result. It may be `z` itself.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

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
    >>> import fastnmm as nm
    >>> nm.sure_shrink([0.25, -0.5, 4.0, 0.125], sigma=1)
    array([0. , 0. , 3.5, 0. ])
    """
    vectors = checks.vectors(z, axis, workers)
    sigma = checks.parameter(sigma, "sigma", vectors.array)
    vectors.check_out(out)

    threshold = _hybrid_threshold(vectors, sigma) if hybrid else best_threshold(vectors, sigma, math.inf).threshold
    return vectors.map(thresholds.soft_threshold, as_operand(threshold), out=out)
