"""What `fastnmm.jit` needs to take arguments of any type. Only compiled code can call these."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.np.numpy_support import as_dtype

from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._kernels.compiler import by_type, helper
from fastnmm._kernels.cpu.means import maps
from fastnmm._kernels.cpu.random.normals import normals
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import greatest, read_only, splat
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._random.streams import quantile_table

ONLY_COMPILED = "only compiled code calls this"


def _float_type(kind: Any) -> Any:
    """Of the estimates from data of this numba type."""
    if not isinstance(kind, types.Boolean | types.Integer | types.Float):
        raise TypingError(f"z must be real, not {kind}")
    return working_dtype(as_dtype(types.unliteral(kind))).type


def as_block(z: Array) -> Array:
    """A vector as the one row of a block, which the kernels take."""
    raise NotImplementedError(ONLY_COMPILED)


@by_type(as_block)
def _as_block(z: Any) -> Callable[..., Any]:
    if not isinstance(z, types.Array) or z.ndim != 1:
        raise TypingError(f"z must be a 1-D array, not {z}")
    float_type = _float_type(z.dtype)
    if float_type == as_dtype(z.dtype):
        return lambda z: read_only(np.ascontiguousarray(z).reshape(1, z.size))
    return lambda z: read_only(z.astype(float_type).reshape(1, z.size))


@helper
def threshold_block(block: Array, threshold: float, kind: float) -> Array:
    out = np.empty(block.shape, block.dtype)
    if threshold >= 0:
        maps.threshold(block, (np.float64(threshold),), (kind,), out, ALONE)
    else:
        out.fill(np.nan)
    return out.reshape(block.size)


@helper
def _threshold_number(z: float, threshold: float, kind: float) -> float:
    if not threshold >= 0:
        return np.nan
    return float(greatest(maps.thresholded(splat(z, LANES), (threshold,), (kind,), 0, 0, LANES)))


def thresholded(z: Any, threshold: float, kind: float) -> Any:
    """A number or a vector. `kind` is `maps.SOFT` or `maps.HARD`."""
    raise NotImplementedError(ONLY_COMPILED)


@by_type(thresholded)
def _thresholded(z: Any, threshold: Any, kind: Any) -> Callable[..., Any]:
    if isinstance(z, types.Array):
        return lambda z, threshold, kind: threshold_block(as_block(z), threshold, kind)
    float_type = _float_type(z)
    return lambda z, threshold, kind: float_type(_threshold_number(np.float64(z), np.float64(threshold), kind))


def fill_with_normals(key: Array, start: int, out: Array) -> None:
    """In C order, whatever the layout of `out`."""
    raise NotImplementedError(ONLY_COMPILED)


@by_type(fill_with_normals)
def _fill_with_normals(key: Any, start: Any, out: Any) -> Callable[..., Any]:
    if not (isinstance(key, types.Array) and key.dtype == types.uint64 and key.ndim == 1):
        raise TypingError(f"key must come from jit.key, and not be {key}")
    if not (isinstance(out, types.Array) and isinstance(out.dtype, types.Float) and out.mutable):
        raise TypingError(f"out must be a writable array of floats, not {out}")
    table = quantile_table()  # numba copies it into the compiled code, so a key need not carry it

    def in_place(key: Array, start: int, out: Array) -> None:
        normals(key, start, 1.0, table, out.reshape(out.size))

    def by_copying(key: Array, start: int, out: Array) -> None:
        draws = np.empty(out.size, out.dtype)
        normals(key, start, 1.0, table, draws)
        for i in range(out.size):  # assigning a whole array would take seconds to compile
            out.flat[i] = draws[i]

    return in_place if out.layout == "C" else by_copying
