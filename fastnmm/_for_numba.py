"""What `fastnmm.jit` needs to take arguments of any type. Only compiled code can call these."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.np.numpy_support import as_dtype

from fastnmm._engine.blocks import working_dtype
from fastnmm._kernels.compiler import Formula, by_type, named
from fastnmm._kernels.cpu.loops import map_kernel
from fastnmm._kernels.cpu.random.normals import normals
from fastnmm._kernels.cpu.simd.operations import read_only
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._random.streams import quantile_table
from fastnmm._types import Array

ONLY_COMPILED = "only compiled code calls this"


def _float_type(kind: Any) -> Any:
    """Return the type of the estimates from data of this numba type."""
    if not isinstance(kind, types.Boolean | types.Integer | types.Float):
        raise TypingError(f"z must be real, not {kind}")
    return working_dtype(as_dtype(types.unliteral(kind))).type


def as_block(z: Array) -> Array:
    """Return a vector as the one row of a block, which the kernels take."""
    raise NotImplementedError(ONLY_COMPILED)


@by_type(as_block)
def _as_block(z: Any) -> Callable[..., Any]:
    if not isinstance(z, types.Array) or z.ndim != 1:
        raise TypingError(f"z must be a 1-D array, not {z}")
    float_type = _float_type(z.dtype)
    if float_type == as_dtype(z.dtype):
        return lambda z: read_only(np.ascontiguousarray(z).reshape(1, z.size))
    return lambda z: read_only(z.astype(float_type).reshape(1, z.size))


def thresholding(formula: Formula) -> Callable[[Any, float], Any]:
    """Return a function that thresholds a number or a vector by a formula, and gives NaN for a bad threshold."""
    kernel = map_kernel(formula)

    def thresholded(z: Any, threshold: float) -> Any:
        raise NotImplementedError(ONLY_COMPILED)

    @named(formula, "_of_vector")
    def of_vector(z: Array, threshold: float) -> Array:
        block = as_block(z)
        out = np.empty(block.shape, block.dtype)
        if threshold >= 0:
            kernel(block, (np.float64(threshold),), (), out, ALONE)
        else:
            out.fill(np.nan)
        return out.reshape(block.size)

    @by_type(thresholded)
    def choose(z: Any, threshold: Any) -> Callable[..., Any]:
        if isinstance(z, types.Array):
            return of_vector
        narrow = _float_type(z)

        @named(formula, "_of_number")
        def of_number(z: float, threshold: float) -> Any:
            return narrow(formula(np.float64(z), np.float64(threshold)) if threshold >= 0 else np.nan)

        return of_number

    return thresholded


def fill_with_normals(key: Array, start: int, out: Array) -> None:
    """Fill `out` in C order, whatever its layout."""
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
