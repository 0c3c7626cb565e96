"""Kernels that map each element of a block to an element of the output."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Array, leaf
from fastnmm._kernels.cpu.loops import Constants, mapping
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, Operands, doubles, element_operand, operand
from fastnmm._kernels.cpu.simd.operations import (
    Vector,
    copysign,
    fence,
    magnitude,
    maximum,
    minimum,
    prefetch,
    store,
    store_past_cache,
    store_some,
    where,
)

SOFT = 1.0  # what is kept moves toward zero by this many thresholds
HARD = 0.0

PAST_CACHE = 1 << 25  # bytes of output that would not stay in the cache anyway
GREATEST_FLOAT = float(np.finfo(np.float64).max)


@leaf
def _write(
    formula: Callable[..., Vector],
    z: Array,
    operands: Operands,
    constants: Any,
    out: Array,
    row: int,
    start: int,
    stop: int,
) -> None:
    """Write a stretch of `formula(values, operands, constants, row, index, count)`, in whole aligned vectors."""
    # An output that is the input has just been read into the cache.
    past_cache = out.size * out.itemsize > PAST_CACHE and out.ctypes.data != z.ctypes.data
    unaligned = int(-(np.int64(out.ctypes.data) // out.itemsize + start) % LANES)
    first = min(start + unaligned, stop)
    last = stop - (stop - first) % LANES

    for i in range(first, last, LANES):
        prefetch(z, i + AHEAD)
        value = formula(doubles(z, i, LANES), operands, constants, row, i, LANES)
        if past_cache:
            store_past_cache(out, i, value)
        else:
            store(out, i, value)
    if past_cache:
        fence()

    for i, count in (start, first - start), (last, stop - last):
        if count:
            store_some(out, i, formula(doubles(z, i, count), operands, constants, row, i, count), count)


@leaf
def thresholded(z: Vector, operands: Operands, constants: tuple[float], row: int, index: int, count: int) -> Vector:
    (step,) = constants
    cut = minimum(operand(operands[0], row, index, count), GREATEST_FLOAT)  # so that infinities always pass
    return where(magnitude(z) <= cut, 0.0, z - copysign(cut * step, z))


@leaf
def _soft_thresholded(z: Vector, operands: Operands, constants: Constants, row: int, index: int, count: int) -> Vector:
    """The bits of `thresholded` with SOFT, in half the instructions. Where z ties or is NaN, it is its own clip."""
    cut = minimum(operand(operands[0], row, index, count), GREATEST_FLOAT)
    return z - maximum(cut * -1.0, minimum(cut, z))


@mapping
def threshold(z: Array, operands: Operands, constants: Constants, out: Array, row: int, start: int, stop: int) -> None:
    """The operand is the threshold, and the constant SOFT or HARD."""
    if constants[0] == SOFT:
        _write(_soft_thresholded, z, operands, constants, out, row, start, stop)
    else:
        _write(thresholded, z, operands, constants, out, row, start, stop)


@leaf
def blended(z: Vector, operands: Operands, constants: Constants, row: int, index: int, count: int) -> Vector:
    factor = operand(operands[0], row, index, count)
    target = operand(operands[1], row, index, count)
    return factor * z + (1.0 - factor) * target


@mapping
def blend(z: Array, operands: Operands, constants: Constants, out: Array, row: int, start: int, stop: int) -> None:
    """factor·z + (1 − factor)·target, of those two operands. It is exact when the factor is 0 or 1."""
    _write(blended, z, operands, constants, out, row, start, stop)


@mapping
def threshold_complex(
    z: Array, operands: Operands, constants: Constants, out: Array, row: int, start: int, stop: int
) -> None:
    """As `threshold`, on the modulus."""
    (step,) = constants
    row_start = row * z.shape[1]
    for i in range(start, stop):
        value = np.complex128(z[row, i - row_start])
        cut = min(element_operand(operands[0], row, i), GREATEST_FLOAT)
        modulus = abs(value)
        if modulus <= cut:
            value = np.complex128(0)
        elif step == SOFT and modulus < np.inf:
            factor = (modulus - cut) / modulus
            value = np.complex128(complex(value.real * factor, value.imag * factor))
        out[row, i - row_start] = value
