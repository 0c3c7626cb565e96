"""Kernels that map each element of a block to an element of the output."""

from collections.abc import Callable

import numpy as np

from fastnmm._kernels.compiler import Array, inline, kernel
from fastnmm._kernels.simd.operands import AHEAD, LANES, Parameter, doubles, element_parameter, parameter
from fastnmm._kernels.simd.operations import (
    Vector,
    copysign,
    fence,
    magnitude,
    prefetch,
    store,
    store_past_cache,
    store_some,
    where,
)


def _elementwise(name: str, formula: Callable[[Vector, Vector, Vector], Vector]) -> Callable[..., None]:
    def apply(z: Array, a: Parameter, b: Parameter, out: Array, past_cache: bool) -> None:
        rows, width = z.shape
        for row in range(rows):
            start, stop = row * width, (row + 1) * width
            unaligned = -(np.int64(out.ctypes.data) // out.itemsize + start) % LANES if past_cache else 0
            first = min(start + unaligned, stop)
            last = stop - (stop - first) % LANES
            for i in range(first, last, LANES):
                prefetch(z, i + AHEAD)
                value = formula(doubles(z, i, LANES), parameter(a, row, i, LANES), parameter(b, row, i, LANES))
                if past_cache:
                    store_past_cache(out, i, value)
                else:
                    store(out, i, value)
            for i, count in (start, first - start), (last, stop - last):
                if count:
                    value = formula(doubles(z, i, count), parameter(a, row, i, count), parameter(b, row, i, count))
                    store_some(out, i, value, count)
        if past_cache:
            fence()

    apply.__name__ = apply.__qualname__ = name
    return kernel(apply)


@inline
def _threshold(z: Vector, level: Vector, pull: Vector) -> Vector:
    """Zero what is within `level`, and move the rest toward zero by `pull` levels: 1 is soft, 0 is hard."""
    return where(magnitude(z) <= level, 0.0, z - copysign(level * pull, z))


@inline
def _blend(z: Vector, factor: Vector, target: Vector) -> Vector:
    """Exact when the factor is 0 or 1."""
    return factor * z + (1.0 - factor) * target


threshold, blend = _elementwise("threshold", _threshold), _elementwise("blend", _blend)


@kernel
def threshold_complex(z: Array, level: Parameter, pull: float, out: Array, past_cache: bool) -> None:
    rows, width = z.shape
    for row in range(rows):
        for column in range(width):
            x, t = np.complex128(z[row, column]), element_parameter(level, row, column)
            modulus = abs(x)
            if modulus <= t:
                out[row, column] = 0
            elif pull and modulus < np.inf:
                factor = (modulus - t) / modulus
                out[row, column] = complex(x.real * factor, x.imag * factor)
            else:
                out[row, column] = x


@kernel
def add_to_rows(z: Array, vector: Array) -> None:
    rows, width = z.shape
    for row in range(rows):
        for column in range(0, width, LANES):
            i, count = row * width + column, width - column
            prefetch(z, i + AHEAD)
            store_some(z, i, doubles(z, i, count) + doubles(vector, column, count), count)
