"""Estimators and normal draws for use inside your own `numba.njit` functions, `prange` loops included.

They run on the calling thread, and give the results of the functions of the same names. Where those would refuse a
value, these return NaN and never raise, since `prange` loses exceptions.
"""

from __future__ import annotations

import math

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.np.numpy_support import as_dtype
from numpy.typing import NDArray

from fastnmm._engine.blocks import working_dtype
from fastnmm._kernels.compiler import Formula, Kernel, compiled_only, helper, kernel, named
from fastnmm._kernels.cpu.loops import map_kernel, sum_kernel
from fastnmm._kernels.cpu.means import sure
from fastnmm._kernels.cpu.simd.operations import read_only
from fastnmm._kernels.cpu.stream import normals
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._kernels.formulas import shrinkage, thresholds
from fastnmm._kernels.formulas.stream import END, KEY_WORDS
from fastnmm._means.squares import LEAST_NORMAL, SMALL_UNIT
from fastnmm._means.threshold import SureThreshold
from fastnmm._random import streams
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


def _float_type(kind: types.Type) -> type[np.floating]:
    """Return the type of the estimates from data of this numba type."""
    if not isinstance(kind, types.Boolean | types.Integer | types.Float):
        raise TypingError(f"z must be real, not {kind}")
    return working_dtype(as_dtype(types.unliteral(kind))).type


@compiled_only
def _as_block(z: types.Type) -> Kernel:
    """Turn a vector into the one row of a block of floats, which the kernels take."""
    if not isinstance(z, types.Array) or z.ndim != 1:
        raise TypingError(f"z must be a 1-D array, not {z}")
    float_type = _float_type(z.dtype)
    return lambda z: read_only(np.ascontiguousarray(np.asarray(z, float_type)).reshape(1, z.size))


def _thresholding(formula: Formula) -> Kernel:
    """Return a function that thresholds a number or a vector by a formula, and gives NaN for a bad threshold."""
    apply = map_kernel(formula)

    @named(formula, "_of_vector")
    def of_vector(z: Array, threshold: float) -> Array:
        block = _as_block(z)
        out = np.empty(block.shape, block.dtype)
        if threshold >= 0:
            apply(block, (np.float64(threshold),), (), out, ALONE)
        else:
            out.fill(np.nan)
        return out.reshape(block.size)

    @compiled_only
    def thresholded(z: types.Type, threshold: types.Type) -> Kernel:
        if isinstance(z, types.Array):
            return of_vector
        narrow = _float_type(z)

        @named(formula, "_of_number")
        def of_number(z: float, threshold: float) -> np.floating:
            return narrow(formula(np.float64(z), np.float64(threshold)) if threshold >= 0 else np.nan)

        return of_number

    return thresholded


@compiled_only
def _fill_with_normals(key: types.Type, start: types.Type, out: types.Type) -> Kernel:
    """Fill `out` in C order, whatever its layout."""
    if not (isinstance(key, types.Array) and key.dtype == types.uint64 and key.ndim == 1):
        raise TypingError(f"key must come from jit.key, and not be {key}")
    if not (isinstance(out, types.Array) and isinstance(out.dtype, types.Float) and out.mutable):
        raise TypingError(f"out must be a writable array of floats, not {out}")
    table = streams.quantile_table()  # numba copies it into the compiled code, so a key need not carry it

    def fill(key: Array, start: int, out: Array) -> None:
        draws = np.ascontiguousarray(out).reshape(out.size)
        # Floats are allowed, since numba makes one of the product of a `prange` index and a signed integer.
        if key.size == KEY_WORDS and 0 <= start <= END - out.size and start == np.int64(start):
            normals(key, int(np.int64(start)), 1.0, table, draws)
        else:
            draws.fill(math.nan)
        if draws.ctypes.data != out.ctypes.data:
            for i in range(out.size):  # assigning a whole array would take seconds to compile
                out.flat[i] = draws[i]

    return fill


_soft_thresholded = _thresholding(thresholds.soft_threshold)
_hard_thresholded = _thresholding(thresholds.hard_threshold)
_add_sure_terms = sum_kernel(thresholds.sure_term)
_add_squares = sum_kernel(shrinkage.squared_deviation)
_blend = map_kernel(shrinkage.blend)


@helper
def _is_sigma(sigma: float) -> bool:
    return 0 <= sigma < math.inf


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
    block = _as_block(z)
    for unit in 1.0, SMALL_UNIT:  # the second if a square has overflowed
        total = np.zeros(1)
        _add_sure_terms(block, (np.float64(threshold), np.float64(sigma)), (unit,), total, _IN_ONE_PIECE, ALONE)
        if math.isfinite(total[0]):
            return float(total[0] / unit / unit)
    return math.nan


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
    results = np.full((1, 2), math.nan)
    block = _as_block(z)
    if 0 < block.size <= _LONGEST_SEARCH and _is_sigma(sigma):
        sure.search_rows(block, (np.float64(sigma), math.inf), results)
    return SureThreshold(results[0, 0], results[0, 1])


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
    return _soft_thresholded(z, float(sure_threshold(z, sigma).threshold))  # type: ignore[no-any-return]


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
    block = _as_block(z)
    pull = shrinkage.james_stein_pull(block.size, False)
    distance = np.zeros(1)
    _add_squares(block, (0.0, 1 / max(np.float64(sigma), LEAST_NORMAL)), (), distance, _IN_ONE_PIECE, ALONE)

    if not _is_sigma(sigma) or not (math.isfinite(distance[0]) or np.isfinite(block).all()):
        factor = math.nan
    else:
        factor = shrinkage.james_stein_factor(distance[0], pull, True) if sigma else 1.0
    out = np.empty(block.shape, block.dtype)
    _blend(block, (factor, 0.0), (), out, ALONE)
    return out.reshape(block.size)


def key(rng: streams.Seed = None) -> NDArray[np.uint64]:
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
    _fill_with_normals(key, start, out)
    return out
