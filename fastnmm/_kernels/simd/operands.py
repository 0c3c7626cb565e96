"""Reading the data and parameters of a block as float64 vectors.

A block is 2-D, with one vector (or a piece of one) in each row. A parameter is a float, a 1-D array with a value for
each row, or a 2-D array with one for each element. numba compiles a kernel for the kinds that it is given.
"""

from typing import Any

import numpy as np
from numba import types

from fastnmm._kernels.compiler import Array, by_type, inline
from fastnmm._kernels.simd.operations import Vector, convert, lane_numbers, load_some, magnitude, splat, where

LANES = 8
AHEAD = 512  # elements by which a pass over memory prefetches
Parameter = Any


@inline
def doubles(values: Array, index: int, count: int) -> Vector:
    """The next vector of at most `count` values, padded with zeros."""
    return convert(load_some(values, index, LANES, count), np.float64)


@inline
def magnitudes(values: Array, index: int, count: int) -> Vector:
    return magnitude(doubles(values, index, count))


@inline
def padded(values: Vector, count: int, padding: float) -> Vector:
    """Replace all lanes but the first `count`."""
    return values if count >= LANES else where(lane_numbers(LANES) < count, values, padding)


def parameter(given: Parameter, row: int, index: int, count: int) -> Vector:
    """A parameter's values for the elements that start at flat `index`, in `row`."""
    raise NotImplementedError("only kernels call this")


def element_parameter(given: Parameter, row: int, column: int) -> float:
    raise NotImplementedError("only kernels call this")


def row_parameter(given: Parameter, row: int) -> float:
    """The value of a parameter that does not vary along a row."""
    raise NotImplementedError("only kernels call this")


@by_type(parameter)
def _parameter(given: Any, row: Any, index: Any, count: Any) -> Any:
    if isinstance(given, types.Array) and given.ndim == 2:
        return lambda given, row, index, count: doubles(given, index, count)
    return lambda given, row, index, count: splat(row_parameter(given, row), LANES)


@by_type(element_parameter)
def _element_parameter(given: Any, row: Any, column: Any) -> Any:
    if isinstance(given, types.Array) and given.ndim == 2:
        return lambda given, row, column: given[row, column]
    return lambda given, row, column: row_parameter(given, row)


@by_type(row_parameter)
def _row_parameter(given: Any, row: Any) -> Any:
    if isinstance(given, types.Array):
        return lambda given, row: np.float64(given[row])
    return lambda given, row: np.float64(given)
