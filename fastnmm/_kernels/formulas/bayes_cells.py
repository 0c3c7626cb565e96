"""The grid of cells on the (z, σ) plane, by which empirical Bayes summarises data and tabulates statistics.

Values are first divided by a `unit` between 1 and 2, which makes a vector's least sigma a power of two. A row then
holds the sigmas that share an exponent and their first four bits, and its base is the least of them. Its columns are an
eighth of that power of two wide. So an element has the same neighbours in any order of the data, and in any unit of
measure.
"""

import math
import sys
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import formula, scalar_formula
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS, log
from fastnmm._kernels.formulas.primitives import floor, magnitude, maximum, reinterpret, where
from fastnmm._types import Array

COLUMNS_PER_SIGMA = 8
ROW_SHIFT = MANTISSA_BITS - 4  # a sigma's bits, shifted by this, number its row
ROWS = 1 << (63 - ROW_SHIFT)
NO_ROW = 0  # that of an element that says nothing about the prior

LEAST_SIGMA = 2 * sys.float_info.min  # a smaller one counts as 0
# A sigma below this share of |z| is lost in z's rounding. Raising it that far keeps column numbers within 64 bits.
RESOLUTION = 2.0**-56

EMPTY = -1

# Its high bits are the golden ratio's, whose multiples stay far apart. Its low bits lay the rows 251 slots apart.
_ROW_FACTOR = 0x61C88646_800000FB
_BITS_OF_ONE = int(np.float64(1).view(np.int64))


class Index(NamedTuple):
    """A hash table from the keys of cells to their numbers."""

    keys: Array
    numbers: Array  # EMPTY in a free slot


class CellSums(NamedTuple):
    """The cells of some elements, as a processor's tally gives them."""

    rows: Array
    columns: Array
    sums: Array  # of 1, u, u², u³, v, uv and v², for the place u across a cell and the log v of sigma over its base
    valid: bool  # whether every element was


@formula
def _truncated(value: float, dropped_bits: int) -> float:
    return reinterpret(reinterpret(value, np.int64) >> dropped_bits << dropped_bits, np.float64)  # type: ignore[no-any-return]


@formula
def is_invalid(z: float, sigma: float) -> bool:
    return (sigma < 0.0) | ((magnitude(z) == math.inf) & (sigma < math.inf))


@formula
def locate(z: float, sigma: float, unit: float) -> tuple[int, float, float, float]:
    """Return an element's row, its column, its place across that cell from 0 to 1, and its sigma on the grid."""
    usable = (sigma >= LEAST_SIGMA) & (sigma < math.inf) & (magnitude(z) < math.inf)
    raised = where(usable, maximum(_truncated(magnitude(z) * RESOLUTION, ROW_SHIFT), sigma / unit), 1.0)
    position = where(usable, z, 0.0) / (unit * _truncated(raised, MANTISSA_BITS)) * COLUMNS_PER_SIGMA
    column = floor(position)
    row = reinterpret(where(usable, raised, 0.0), np.int64) >> ROW_SHIFT
    return row, column, position - column, raised


@formula
def log_over_base(sigma: float) -> float:
    """Return the log of a sigma on the grid over the base of its row."""
    return log(sigma / _truncated(sigma, ROW_SHIFT))


@formula
def place_up(sigma: float) -> float:
    """Return the place of a sigma on the grid, from 0 at the base of its row to 1 at the next."""
    fraction = (reinterpret(sigma, np.int64) & ((1 << ROW_SHIFT) - 1)) << (MANTISSA_BITS - ROW_SHIFT)
    return reinterpret(fraction | _BITS_OF_ONE, np.float64) - 1.0  # type: ignore[no-any-return]


@formula
def key_of(row: int, column: int) -> int:
    """Return one word for a cell. Cells within 2⁴⁵ columns of 0 have different keys."""
    return column + row * _ROW_FACTOR


@scalar_formula
def find(index: Index, key: int) -> np.uint64:
    """Return the slot that holds a key, or else the empty slot where it belongs.

    A key's first slot is its low bits, so the busy cells lie together in the cache. Later ones are scattered.
    """
    mask = len(index.keys) - 1
    slot = np.uint64(key & mask)
    while index.keys[slot] != key and index.numbers[slot] != EMPTY:
        step = (key ^ key >> 32) * _ROW_FACTOR >> 32 | 1
        slot = np.uint64((np.int64(slot) + step) & mask)
    return slot
