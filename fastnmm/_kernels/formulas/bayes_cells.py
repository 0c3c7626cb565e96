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

# A point stands for COUNT elements. ZERO is where 0 lies once a trend has been taken out of z. SPREAD is the elements'
# variance about Z over σ², which is 0 but for wide cells.
ZERO, INVERSE_DF, Z, SIGMA, COUNT, SPREAD = range(6)
POINT_FIELDS = 6
# A cell starts with the same fields, as means over its elements (a geometric one for σ). Its SPREAD is the first of the
# central moments of z/SIGMA and log σ.
Z_THIRD_MOMENT, COVARIANCE, LOG_SIGMA_VARIANCE, ROW, COLUMN = range(6, 11)
CELL_FIELDS = 11

EMPTY = -1

# Its high bits are the golden ratio's, whose multiples stay far apart. Its low bits lay the rows 251 slots apart.
_ROW_FACTOR = 0x61C88646_800000FB
_BITS_OF_ONE = int(np.float64(1).view(np.int64))


class Index(NamedTuple):
    """A hash table from the keys of cells to their numbers."""

    keys: Array
    numbers: Array  # EMPTY in a free slot


class InvalidElementError(ValueError):
    """A pass has met an element that must be refused. It does not know where."""


@formula
def _truncated(value: float, dropped_bits: int) -> float:
    return reinterpret(reinterpret(value, np.int64) >> dropped_bits << dropped_bits, np.float64)  # type: ignore[no-any-return]


@formula
def is_invalid(z: float, sigma: float) -> bool:
    return (sigma < 0.0) | ((magnitude(z) == math.inf) & (sigma < math.inf))


@formula
def locate(z: float, sigma: float, unit: float) -> tuple[int, float, float, float]:
    """Return an element's row, its column, its place across that cell from 0 to 1, and its sigma on the grid."""
    # Each choice rests on one comparison, since AVX2 is slow to combine two.
    scaled = where(sigma >= LEAST_SIGMA, sigma / unit, math.inf)
    raised = maximum(_truncated(magnitude(z) * RESOLUTION, ROW_SHIFT), scaled)
    usable = maximum(raised, magnitude(z)) < math.inf
    position = where(usable, z / (unit * _truncated(raised, MANTISSA_BITS)) * COLUMNS_PER_SIGMA, 0.0)
    column = floor(position)
    row = reinterpret(where(usable, raised, 0.0), np.int64) >> ROW_SHIFT
    return row, column, position - column, where(usable, raised, 1.0)


@formula
def base_and_width(row: int, unit: float) -> tuple[float, float]:
    """Return the least sigma of a row, and the width of its columns."""
    base = reinterpret(row << ROW_SHIFT, np.float64)
    return unit * base, unit * _truncated(base, MANTISSA_BITS) / COLUMNS_PER_SIGMA


@scalar_formula
def moments(sums: Array, origin: float, width: float, base: float) -> tuple[float, ...]:
    """Return a cell's fields from Z to LOG_SIGMA_VARIANCE.

    The sums are of 1, u, u², u³, v, uv and v² over its elements, where u = (z − origin)/width and v = log(σ/base).
    """
    count = sums[0]
    u, uu, uuu = sums[1] / count, sums[2] / count, sums[3] / count
    v, uv, vv = sums[4] / count, sums[5] / count, sums[6] / count
    sigma = base * np.exp(v)
    rescale = width / sigma
    variance = maximum(uu - u * u, 0.0)
    spread = variance * rescale * rescale
    third_moment = (uuu - u * (3 * variance + u * u)) * rescale * rescale * rescale
    return origin + u * width, sigma, count, spread, third_moment, (uv - u * v) * rescale, maximum(vv - v * v, 0.0)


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
