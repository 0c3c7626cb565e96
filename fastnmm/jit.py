"""Estimators and normal draws for use inside your own `numba.njit` functions, `prange` loops included.

They run on the calling thread, and give the results of the functions of the same names. Where those would refuse a
value, these return NaN and never raise, since `prange` loses exceptions.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from fastnmm._for_numba import as_block, fill_with_normals, thresholding
from fastnmm._kernels.compiler import helper, kernel
from fastnmm._kernels.cpu.loops import map_kernel, sum_kernel
from fastnmm._kernels.cpu.means import sure
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._kernels.formulas import shrinkage, thresholds
from fastnmm._kernels.formulas.generator import END, KEY_WORDS
from fastnmm._means.squares import LEAST_NORMAL, SMALL_UNIT
from fastnmm._means.threshold.sure import SureThreshold
from fastnmm._random import streams
from fastnmm._random.streams import Seed
from fastnmm._types import Array

__all__ = [
    "hard_threshold",
    "james_stein",
    "key",
    "normal",
    "soft_sure",
    "soft_threshold",
    "sure_shrink",
    "sure_threshold",
]

_IN_ONE_PIECE = 1 << 62  # the elements that a sum adds up at a time
_LONGEST_SEARCH = (1 << 32) - 1  # the search counts in 32 bits

_soft_thresholded = thresholding(thresholds.soft_threshold)
_hard_thresholded = thresholding(thresholds.hard_threshold)
_add_sure_terms = sum_kernel(thresholds.sure_term)
_add_squares = sum_kernel(shrinkage.squared_deviation)
_blend = map_kernel(shrinkage.blend)


@helper
def _is_sigma(sigma: float) -> bool:
    return 0 <= sigma < math.inf


@helper
def _is_finite(z: Array) -> bool:
    for value in z:  # noqa: SIM110  # numba has no `all`
        if not math.isfinite(value):
            return False
    return True


@kernel
def soft_threshold(z: float | Array, threshold: float) -> float | Array:
    """Move each value toward zero by `threshold`, stopping there.

    Parameters
    ----------
    z : float or 1-D array
        The data.
    threshold : float
        At least 0, or else the result is NaN.

    Returns
    -------
    float or 1-D array
        The estimate, as from `fastnmm.soft_threshold`.

    Examples
    --------
    >>> soft_threshold(-3.0, 1.0)
    -2.0
    """
    return _soft_thresholded(z, threshold)  # type: ignore[no-any-return]


@kernel
def hard_threshold(z: float | Array, threshold: float) -> float | Array:
    """Keep the values whose magnitude exceeds `threshold`, and zero the rest.

    Parameters
    ----------
    z : float or 1-D array
        The data.
    threshold : float
        At least 0, or else the result is NaN.

    Returns
    -------
    float or 1-D array
        The estimate, as from `fastnmm.hard_threshold`.

    Examples
    --------
    >>> hard_threshold(np.array([-3.0, 1.0, 2.0]), 1.0)
    array([-3.,  0.,  2.])
    """
    return _hard_thresholded(z, threshold)  # type: ignore[no-any-return]


@kernel
def soft_sure(z: Array, threshold: float, sigma: float) -> float:
    """Estimate the total squared error of `soft_threshold`, without bias.

    Parameters
    ----------
    z : 1-D array
        The data.
    threshold : float
        The soft threshold.
    sigma : float
        The standard deviation of the noise.

    Returns
    -------
    float
        SURE, as from `fastnmm.soft_sure`. It is NaN if `z` is not all finite, or for a bad `threshold` or `sigma`.

    Examples
    --------
    >>> soft_sure(np.array([-3.0, 0.5, 2.0]), 1.0, 1.0)
    3.25
    """
    if not (threshold >= 0 and _is_sigma(sigma)):
        return math.nan
    block = as_block(z)
    for unit in 1.0, SMALL_UNIT:  # the second if a square has overflowed
        total = np.zeros(1)
        _add_sure_terms(block, (np.float64(threshold), np.float64(sigma)), (unit,), total, _IN_ONE_PIECE, ALONE)
        if math.isfinite(total[0]):
            return float(total[0] / unit / unit)
    return math.nan


@helper
def _search(block: Array, sigma: float) -> SureThreshold:
    results = np.full((1, 2), math.nan)
    if 0 < block.size <= _LONGEST_SEARCH and _is_sigma(sigma):
        sure.search_rows(block, (np.float64(sigma), math.inf), results)
    return SureThreshold(results[0, 0], results[0, 1])


@kernel
def sure_threshold(z: Array, sigma: float) -> SureThreshold:
    """Find the soft threshold that minimises SURE. It takes room for a float64 copy of `z`.

    Parameters
    ----------
    z : 1-D array
        The data: fewer than 2³² values.
    sigma : float
        The standard deviation of the noise.

    Returns
    -------
    SureThreshold
        The `threshold` and its `sure`, as from `fastnmm.sure_threshold`. Both are NaN if `z` is empty or not all
        finite, or for a bad `sigma`.

    Examples
    --------
    >>> sure_threshold(np.array([0.25, -0.5, 4.0, 0.125]), 1.0)
    SureThreshold(threshold=0.5, sure=-1.421875)
    """
    return _search(as_block(z), sigma)


@kernel
def sure_shrink(z: Array, sigma: float) -> Array:
    """Soft-threshold a vector at its `sure_threshold`.

    Parameters
    ----------
    z : 1-D array
        The data.
    sigma : float
        The standard deviation of the noise.

    Returns
    -------
    1-D array
        The estimate, as from `fastnmm.sure_shrink`. It is all NaN if the threshold is.

    Examples
    --------
    >>> sure_shrink(np.array([0.25, -0.5, 4.0, 0.125]), 1.0)
    array([0. , 0. , 3.5, 0. ])
    """
    return _soft_thresholded(z, float(_search(as_block(z), sigma).threshold))  # type: ignore[no-any-return]


@kernel
def james_stein(z: Array, sigma: float) -> Array:
    """Shrink a vector toward 0 by the factor 1 − (n − 2)σ²/‖z‖², cut off at 0.

    Parameters
    ----------
    z : 1-D array
        The data.
    sigma : float
        The standard deviation of the noise.

    Returns
    -------
    1-D array
        The estimate, as from `fastnmm.james_stein`. It is all NaN if `z` is not all finite, or for a bad `sigma`.

    Examples
    --------
    >>> james_stein(np.array([2.0, -2.0, 0.0, 0.0]), 1.0)
    array([ 1.5, -1.5,  0. ,  0. ])
    """
    block = as_block(z)
    distance = np.zeros(1)
    _add_squares(block, (0.0, 1 / max(np.float64(sigma), LEAST_NORMAL)), (), distance, _IN_ONE_PIECE, ALONE)

    if not _is_sigma(sigma) or not (math.isfinite(distance[0]) or _is_finite(block[0])):
        factor = math.nan
    else:
        factor = shrinkage.james_stein_factor(distance[0], block.size - 2.0, True) if sigma else 1.0
    out = np.empty(block.shape, block.dtype)
    _blend(block, (factor, 0.0), (), out, ALONE)
    return out.reshape(block.size)


def key(rng: Seed = None) -> NDArray[np.uint64]:
    """Make the key of a random stream, for `normal`. Call this from Python, and pass the key to your compiled code.

    Parameters
    ----------
    rng : int, Generator or None, optional
        Names the stream, as in `fastnmm.normal`.

    Returns
    -------
    ndarray
        The key. Drawing does not change it, so any number of threads can share it.

    Examples
    --------
    >>> np.array_equal(key(7), key(7))
    True
    """
    return streams.new_key(rng)


@kernel
def normal(key: NDArray[np.uint64], start: float, out: Array) -> Array:
    """Fill an array with standard normals, from any position in a stream.

    Parameters
    ----------
    key : ndarray
        What ``jit.key(rng)`` returned.
    start : int
        The position of the first draw. If it is not in the stream, `out` is filled with NaN.
    out : array of float32 or float64
        It is filled in C order with ``fastnmm.normal(out.size, rng=rng, start=start)``.

    Returns
    -------
    array
        The same `out`.

    Notes
    -----
    Finding a position costs as much as a few thousand draws, so fill that many at a time where you can.

    Examples
    --------
    >>> normal(key(0), 1, np.empty(2)).round(4)
    array([ 0.6606, -0.638 ])
    """
    # Floats are allowed, since numba makes one of the product of a `prange` index and a signed integer.
    if key.size == KEY_WORDS and 0 <= start <= END - out.size and start == np.int64(start):
        fill_with_normals(key, np.int64(start), out)  # type: ignore[arg-type]
    else:
        for i in range(out.size):
            out.flat[i] = math.nan
    return out
