"""The kernels, for use inside your own `numba.njit` functions, `prange` loops included.

They take 1-D arrays and numbers, run on the calling thread, and raise `ValueError` for what the functions of the same
names refuse.
"""

import math
from typing import Any

import numpy as np
from numba.np.numpy_support import as_dtype

from fastnmm._engine.blocks import working_dtype
from fastnmm._kernels.compiler import Array, by_type, helper, kernel
from fastnmm._kernels.means import maps, sums, sure
from fastnmm._means.threshold import SureThreshold

__all__ = ["james_stein", "soft_sure", "soft_threshold", "sure_threshold"]


def _row(z: Array) -> Array:
    """The vector as a block of floats."""
    raise NotImplementedError("only compiled code calls this")


@by_type(_row)
def _row_of_its_dtype(z: Any) -> Any:
    if z.ndim != 1 or as_dtype(z.dtype).kind not in "biuf":
        raise TypeError("z must be a real 1-D array")
    dtype = working_dtype(as_dtype(z.dtype)).type
    if dtype == as_dtype(z.dtype):
        return lambda z: np.ascontiguousarray(z).reshape(1, z.size)
    return lambda z: z.astype(dtype).reshape(1, z.size)


@helper
def _threshold(threshold: float) -> float:
    if not threshold >= 0:
        raise ValueError("threshold must be at least 0")
    return np.float64(threshold)


@helper
def _sigma(sigma: float) -> float:
    if not 0 <= sigma < math.inf:
        raise ValueError("sigma must be finite and at least 0")
    return np.float64(sigma)


@helper
def _checked(result: float, z: Array) -> float:
    for i in range(0 if math.isfinite(result) else z.size):
        if not math.isfinite(z[0, i]):
            raise ValueError("z has a NaN or an infinity at index " + str(i))
    return result


@kernel
def soft_threshold(z: Array, threshold: float) -> Array:
    """As `fastnmm.soft_threshold`."""
    row = _row(z)
    out = np.empty(row.shape, row.dtype)
    maps.threshold(row, _threshold(threshold), 1.0, out, False)
    return out.reshape(z.size)


@kernel
def soft_sure(z: Array, threshold: float, sigma: float) -> float:
    """As `fastnmm.soft_sure`."""
    row, total = _row(z), np.zeros(1)
    sums.soft_sure(row, _threshold(threshold), _sigma(sigma), total)
    return _checked(total[0], row)


@kernel
def sure_threshold(z: Array, sigma: float) -> SureThreshold:
    """As `fastnmm.sure_threshold`, with room for a float64 copy of `z`."""
    if not 0 < z.size < 1 << 32:
        raise ValueError("z must not be empty, and must have fewer than 2**32 values")
    row, results = _row(z), np.empty((1, 2))
    sure.search_rows(row, _sigma(sigma), math.inf, results)
    return SureThreshold(_checked(results[0, 0], row), results[0, 1])


@kernel
def james_stein(z: Array, sigma: float) -> Array:
    """As `fastnmm.james_stein`: the positive part, toward 0."""
    row, total = _row(z), np.zeros(1)
    sums.powers(row, 0.0, 1 / max(_sigma(sigma), 2.0**-1022), 1.0, total)
    distance, pull, out = _checked(total[0], row), z.size - 2, np.empty(row.shape, row.dtype)
    maps.blend(row, 1 - pull / max(distance, pull) if sigma and pull > 0 else 1.0, 0.0, out, False)
    return out.reshape(z.size)
