"""The grid of cells on the (z, σ) plane, and a hash table of the cells in use.

A row holds the sigmas that share an exponent and their first four bits, and its base is the least of them. Its columns
are an eighth of that base wide. So the grid depends on nothing but the element, and fits data of any scale or offset.
Where a vector has one sigma, that sigma is the base.
"""

from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array, helper, leaf
from fastnmm._kernels.cpu.simd.elementary import MANTISSA_BITS, floor, log
from fastnmm._kernels.cpu.simd.operations import Vector, convert, magnitude, maximum, reinterpret, where

COLUMNS_PER_SIGMA = 8
ROW_SHIFT = MANTISSA_BITS - 4  # a sigma's bits, shifted by this, number its row
ROWS = 1 << (63 - ROW_SHIFT)
NO_ROW = 0  # that of an element that says nothing about the prior

LEAST_SIGMA = float(np.finfo(np.float64).tiny)  # a smaller one has no reciprocal, and counts as 0
# A sigma below this share of |z| is lost in z's rounding. Raising it that far keeps column numbers within 64 bits.
RESOLUTION = 2.0**-56

BATCH = 256  # elements that are located at a time, before the scalar loop that visits their cells
EMPTY = -1

_BITS_OF_ONE = int(np.float64(1).view(np.int64))
_SLOTS_PER_CELL = 3  # at least; so that few searches need a second probe
# Its high bits are the golden ratio's, whose multiples stay far apart. Its low bits lay the rows 251 slots apart.
_ROW_FACTOR = 0x61C88646_800000FB


class Index(NamedTuple):
    """A hash table from the keys of cells to their numbers."""

    keys: Array
    numbers: Array  # EMPTY in a free slot


@leaf
def row_of(sigma: Vector) -> Vector:
    """The row's number, for one sigma or for a vector."""
    return reinterpret(sigma, np.int64) >> ROW_SHIFT


@leaf
def _bases(sigma: Vector) -> Vector:
    return reinterpret(row_of(sigma) << ROW_SHIFT, np.float64)


@leaf
def base_of_row(row: int) -> float:
    return float(reinterpret(np.int64(row) << ROW_SHIFT, np.float64))


@leaf
def locate(z: Vector, sigma: Vector, sigma_varies: bool) -> tuple[Vector, Vector, Vector, Vector]:
    """Each element's row, its column, its place across that cell from 0 to 1, and the sigma that it has there."""
    usable = (sigma >= LEAST_SIGMA) & (sigma < np.inf) & (magnitude(z) < np.inf)
    raised = where(usable, maximum(_bases(magnitude(z) * RESOLUTION), sigma), 1.0)
    position = where(usable, z, 0.0) / (_bases(raised) if sigma_varies else raised) * COLUMNS_PER_SIGMA
    column = floor(position)
    return where(usable, row_of(raised), NO_ROW), convert(column, np.int64), position - column, raised


@leaf
def log_over_base(sigma: Vector) -> Vector:
    return log(sigma / _bases(sigma))


@leaf
def place_up(sigma: Vector) -> Vector:
    """From 0 at the base of its row to 1 at the next: the bits of sigma that the row's number leaves out."""
    fraction = (reinterpret(sigma, np.int64) & ((1 << ROW_SHIFT) - 1)) << (MANTISSA_BITS - ROW_SHIFT)
    return reinterpret(fraction | _BITS_OF_ONE, np.float64) - 1.0


@leaf
def key_of(row: Vector, column: Vector) -> Vector:
    """One word for a cell, or for each of a vector of them. Cells within 2⁴⁵ columns of 0 have different keys."""
    return column + row * _ROW_FACTOR


@helper
def empty_index(cells: int) -> Index:
    """With room for so many cells."""
    size = _SLOTS_PER_CELL
    while size < _SLOTS_PER_CELL * cells:
        size *= 2
    numbers = np.empty(size, np.int32)
    for slot in range(size):
        numbers[slot] = EMPTY
    return Index(np.zeros(size, np.int64), numbers)


@leaf
def find(index: Index, key: int) -> np.uint64:
    """The slot that holds a key, or else the empty slot where it belongs.

    A key's first slot is its low bits, so the busy cells lie together in the cache. Later ones are scattered.
    """
    mask = len(index.keys) - 1
    slot = np.uint64(key & mask)
    while index.keys[slot] != key and index.numbers[slot] != EMPTY:
        step = (key ^ key >> 32) * _ROW_FACTOR >> 32 | 1
        slot = np.uint64((np.int64(slot) + step) & mask)
    return slot
