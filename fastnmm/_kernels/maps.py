"""Kernels that map each element of a block to an element of the output."""

import numpy as np

from .compiler import Array, inline, kernel
from .operands import LANES, Parameter, doubles, parameter
from .simd import Vector, copysign, fence, magnitude, store_past_cache, store_some, where


@inline
def _first_step(out: Array, start: int, past_cache: bool) -> int:
    """How many elements to store first, so that the rest are aligned."""
    return LANES - (np.int64(out.ctypes.data) // out.itemsize + start) % LANES if past_cache else LANES


@inline
def _put(out: Array, index: int, value: Vector, count: int, past_cache: bool) -> None:
    if past_cache and count == LANES:
        store_past_cache(out, index, value)
    else:
        store_some(out, index, value, count)


@kernel
def threshold(z: Array, level: Parameter, pull: float, out: Array, past_cache: bool) -> None:
    """Zero what is within `level`, and move the rest toward zero by `pull` levels: 1 is soft, 0 is hard."""
    rows, width = z.shape
    for row in range(rows):
        i, stop = row * width, (row + 1) * width
        count = min(_first_step(out, i, past_cache), width)
        while count:
            x, t = doubles(z, i, count), parameter(level, row, i, count)
            kept = x - copysign(t, x) if pull else x
            _put(out, i, where(magnitude(x) <= t, 0.0, kept), count, past_cache)
            i += count
            count = min(LANES, stop - i)
    if past_cache:
        fence()


@kernel
def threshold_complex(z: Array, level: Parameter, pull: float, out: Array, past_cache: bool) -> None:
    rows, width = z.shape
    levels = np.empty(LANES)
    for row in range(rows):
        for column in range(width):
            store_some(levels, 0, parameter(level, row, row * width + column, 1), LANES)
            x, t = np.complex128(z[row, column]), levels[0]
            modulus = abs(x)
            if modulus <= t:
                out[row, column] = 0
            elif pull and modulus < np.inf:
                factor = (modulus - t) / modulus
                out[row, column] = complex(x.real * factor, x.imag * factor)
            else:
                out[row, column] = x


@kernel
def blend(z: Array, factor: Parameter, target: Parameter, out: Array, past_cache: bool) -> None:
    """factor·z + (1 − factor)·target, which is exact at both ends."""
    rows, width = z.shape
    for row in range(rows):
        i, stop = row * width, (row + 1) * width
        count = min(_first_step(out, i, past_cache), width)
        while count:
            b = parameter(factor, row, i, count)
            _put(out, i, b * doubles(z, i, count) + (1.0 - b) * parameter(target, row, i, count), count, past_cache)
            i += count
            count = min(LANES, stop - i)
    if past_cache:
        fence()
