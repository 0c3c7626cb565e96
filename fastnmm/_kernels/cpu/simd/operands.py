"""Reading the data and the operands of a block as float64 vectors.

A block is 2-D, with one vector (or a piece of one) in each row. Its operands are all floats, or all 2-D arrays: of
shape (1, 1) for a number, (rows, 1) for one a row, and the block's own for one an element. So a kernel has two variants
for each dtype, however many operands it has.
"""

from typing import Any

import numpy as np
from numba import types

from fastnmm._kernels.compiler import compiled_only, inline
from fastnmm._kernels.cpu.simd.operations import Vector, convert, lane_numbers, load_some, splat
from fastnmm._kernels.formulas.primitives import magnitude, where
from fastnmm._types import Array

LANES = 8
AHEAD = 512  # elements by which a pass over memory prefetches
Operands = tuple[Any, ...]  # all floats or all arrays, which is settled when a kernel is compiled


@inline
def doubles(values: Array, index: int, count: int) -> Vector:
    """Return the next vector of at most `count` values, padded with zeros."""
    return convert(load_some(values, index, LANES, count), np.float64)  # type: ignore[no-any-return]


@inline
def magnitudes(values: Array, index: int, count: int) -> Vector:
    return magnitude(doubles(values, index, count))


@inline
def padded(values: Vector, count: int, padding: float) -> Vector:
    """Replace all lanes but the first `count`."""
    return values if count >= LANES else where(lane_numbers(LANES) < count, values, padding)


@compiled_only
def row_operand(given: Any, row: Any) -> Any:
    """Return the value of an operand that does not vary along a row."""
    if isinstance(given, types.Array):
        return lambda given, row: given[np.uint64(min(row, len(given) - 1)), 0]
    return lambda given, row: np.float64(given)


@compiled_only
def element_operand(given: Any, row: Any, index: Any) -> Any:
    """Return an operand's value for the element at flat `index`, in `row`."""
    if isinstance(given, types.Array):
        return lambda given, row, index: (
            given[np.uint64(row), np.uint64(index - row * given.shape[1])]
            if given.shape[1] > 1
            else row_operand(given, row)
        )
    return lambda given, row, index: np.float64(given)


@compiled_only
def operand(given: Any, row: Any, index: Any, count: Any) -> Any:
    """Return an operand's values for at most `count` elements from flat `index` on, in `row`."""
    if isinstance(given, types.Array):
        return lambda given, row, index, count: (
            doubles(given, index, count) if given.shape[1] > 1 else splat(row_operand(given, row), LANES)
        )
    return lambda given, row, index, count: splat(np.float64(given), LANES)


@compiled_only
def vectors_at(operands: Any, row: Any, index: Any, count: Any) -> Any:
    """Return the `operand` of each."""
    if not len(operands):
        return lambda operands, row, index, count: ()
    return lambda operands, row, index, count: (
        (operand(operands[0], row, index, count),) + vectors_at(operands[1:], row, index, count)  # noqa: RUF005
    )


@compiled_only
def numbers_at(operands: Any, row: Any, index: Any) -> Any:
    """Return the `element_operand` of each."""
    if not len(operands):
        return lambda operands, row, index: ()
    return lambda operands, row, index: (
        (element_operand(operands[0], row, index),) + numbers_at(operands[1:], row, index)  # noqa: RUF005
    )
