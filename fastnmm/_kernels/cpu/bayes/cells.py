"""Summarising data as cells, each with the count and the moments of its elements, and turning cells into points."""

import math
from collections.abc import Iterator

import numpy as np

from fastnmm._kernels.compiler import helper, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, doubles, operand
from fastnmm._kernels.cpu.simd.operations import Vector, bits, convert, interleave, least, load, prefetch, splat, store
from fastnmm._kernels.formulas.bayes_cells import (
    COLUMNS_PER_SIGMA,
    EMPTY,
    LEAST_SIGMA,
    NO_ROW,
    ROW_SHIFT,
    CellSums,
    Index,
    find,
    is_invalid,
    key_of,
    locate,
    log_over_base,
)
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS
from fastnmm._kernels.formulas.primitives import maximum, minimum, reinterpret, where
from fastnmm._types import Array

# A point stands for COUNT elements. ZERO is where 0 lies once a trend has been taken out of z. SPREAD is the elements'
# variance about Z over σ², which is 0 but for wide cells.
Z, SIGMA, COUNT, ZERO, INVERSE_DF, SPREAD = range(6)
POINT_FIELDS = 6
# A cell starts with the same fields, as means over its elements (a geometric one for σ). Its SPREAD is the first of the
# central moments of z/SIGMA and log σ.
Z_THIRD_MOMENT, COVARIANCE, LOG_SIGMA_VARIANCE, ROW, COLUMN = range(6, 11)
CELL_FIELDS = 11

MOST_CELLS = 1 << 14  # during a pass; their sums then fit a core's own cache
BATCH = 256  # elements that are located at a time, before the scalar loop that visits their cells

# While a cell fills, it holds these sums over its elements, with u for z and v for log σ, from some origin in the cell.
_N, _U, _UU, _UUU, _V, _UV, _VV = range(7)
SUMS = 8
_HALF = 4  # the sums of u alone, which are all that one sigma needs

_SLOTS_PER_CELL = 3  # at least; so that few searches need a second probe

_NO_VARIANCE = 1e-10  # a cell's moments are mostly rounding below this
# Points further than σ/2 from their cell's mean would look like clusters of their own. The rest becomes their spread.
_MOST_VARIANCE = 0.25


@helper
def empty_index(cells: int) -> Index:
    """Return an index with room for so many cells."""
    size = 1
    while size <= _SLOTS_PER_CELL * cells:
        size *= 2
    return Index(np.zeros(size, np.int64), np.full(size, EMPTY, np.int32))


@leaf
def number_of(index: Index, key: int, unused: int) -> int:
    """Return a cell's number. A cell that is new to the index gets the `unused` one."""
    slot = find(index, key)
    if index.numbers[slot] == EMPTY:
        index.keys[slot] = key
        index.numbers[slot] = unused
    return int(index.numbers[slot])


@kernel
def least_sigma(sigma: Array) -> float:
    """Return the least sigma that is not 0, or infinity if there is none."""
    lowest = splat(np.inf, LANES)
    for at in range(0, sigma.size, LANES):
        prefetch(sigma, at + AHEAD)
        values = doubles(sigma, at, sigma.size - at)
        lowest = minimum(where(values >= LEAST_SIGMA, values, np.inf), lowest)
    return float(least(lowest))


@helper
def unit_of(least: float) -> float:
    """Return the unit of a vector's grid, from its least sigma."""
    return 2 * math.frexp(least)[0] if 0 < least < math.inf else 1.0


@leaf_helper
def _set_moments(cell: Array, sums: Array, origin: float, width: float, base: float) -> None:
    """Fill in a cell from its sums, in which u = (z − origin)/width and v = log(σ/base)."""
    count = sums[_N]
    u = sums[_U] / count
    v = sums[_V] / count
    variance = max(sums[_UU] / count - u * u, 0.0)
    sigma = base * math.exp(v)
    rescale = width / sigma

    cell[COUNT] = count
    cell[Z] = origin + u * width
    cell[SIGMA] = sigma
    cell[SPREAD] = variance * rescale * rescale
    cell[Z_THIRD_MOMENT] = (sums[_UUU] / count - u * (3 * variance + u * u)) * rescale * rescale * rescale
    cell[COVARIANCE] = (sums[_UV] / count - u * v) * rescale
    cell[LOG_SIGMA_VARIANCE] = max(sums[_VV] / count - v * v, 0.0)


@kernel
def finish_cells(cells: Array, sums: Array, unit: float) -> None:
    """Fill in cells that have only their row and their column, from the sums over their elements."""
    for number in range(len(cells)):
        cell = cells[number]
        base_bits = np.int64(cell[ROW]) << ROW_SHIFT
        width = unit * reinterpret(base_bits >> MANTISSA_BITS << MANTISSA_BITS, np.float64) / COLUMNS_PER_SIGMA
        _set_moments(cell, sums[number], cell[COLUMN] * width, width, unit * reinterpret(base_bits, np.float64))
        cell[ZERO] = 0.0
        cell[INVERSE_DF] = 0.0


@leaf
def _by_element(first: Vector, second: Vector, third: Vector, fourth: Vector) -> Vector:
    """Return four terms of each element side by side, so that one addition takes them to its cell."""
    return interleave(interleave(first, third), interleave(second, fourth))  # type: ignore[no-any-return]


@leaf
def _add_terms(sums: Array, at: int, terms: Array, element: int) -> None:
    store(sums, at, load(sums, at, _HALF) + load(terms, element * _HALF, _HALF))


@kernel
def tally(
    z: Array, sigma: Array, sigma_varies: bool, floor: float, unit: float, start: int, cells: Array, sums: Array
) -> tuple[int, int, bool]:
    """Write the places and the sums of a one-row block's cells, from `start` until it ends or `cells` is nearly full.

    `sums` has a spare row. No sigma counts as less than the `floor`. Returns the number of cells, where it stopped, and
    whether every element was valid.
    """
    room = len(cells)
    index = empty_index(room + 1)

    # A spare cell takes the elements that say nothing.
    number_of(index, key_of(NO_ROW, 0), room)
    store(sums, room * SUMS, splat(0.0, SUMS))

    keys = np.empty(BATCH, np.int64)
    rows = np.empty(BATCH, np.int64)
    columns = np.empty(BATCH)
    numbers = np.empty(BATCH, np.int32)
    u_terms = np.empty(BATCH * _HALF)
    v_terms = np.empty(BATCH * _HALF)

    used = 0
    invalid = 0
    while start < z.size and used + min(BATCH, z.size - start) <= room:
        length = min(BATCH, z.size - start)
        for at in range(0, length, LANES):
            prefetch(z, start + at + AHEAD)
            values = doubles(z, start + at, length - at)
            sigmas = operand(sigma, 0, start + at, length - at)
            invalid |= bits(is_invalid(values, sigmas))
            row, column, u, sigmas = locate(values, maximum(floor, sigmas), unit)
            store(keys, at, key_of(row, convert(column, np.int64)))
            store(rows, at, row)
            store(columns, at, column)
            store(u_terms, at * _HALF, _by_element(splat(1.0, LANES), u, u * u, u * u * u))
            if sigma_varies:
                v = log_over_base(sigmas)
                store(v_terms, at * _HALF, _by_element(v, u * v, v * v, splat(0.0, LANES)))

        # All the cells are found before any is added to: a store whose address is late would hold up every load.
        for at in range(length):
            slot = find(index, keys[at])
            if index.numbers[slot] == EMPTY:
                number_of(index, keys[at], used)
                cells[used, ROW] = rows[at]
                cells[used, COLUMN] = columns[at]
                store(sums, used * SUMS, splat(0.0, SUMS))
                used += 1
            numbers[at] = index.numbers[slot]

        for at in range(length):
            _add_terms(sums, numbers[at] * SUMS, u_terms, at)
            if sigma_varies:
                _add_terms(sums, numbers[at] * SUMS + _HALF, v_terms, at)
        start += length

    return used, start, invalid == 0


def cells_of(z: Array, sigma: Array, sigma_varies: bool, floor: float, unit: float) -> Iterator[CellSums]:
    """Yield the cells of each stretch of a one-row block."""
    start = 0
    while start < z.size:
        cells = np.empty((min(z.size - start, MOST_CELLS), CELL_FIELDS))
        sums = np.empty((len(cells) + 1, SUMS))
        count, start, valid = tally(z, sigma, sigma_varies, floor, unit, start, cells, sums)
        cells = cells[:count, ROW:].copy()  # which frees the rest
        yield CellSums(cells[:, 0], cells[:, 1], sums, valid)


@leaf
def _add_cell(sums: Array, cell: Array, origin: float, base: float) -> None:
    count = cell[COUNT]
    rescale = cell[SIGMA] / base
    u = (cell[Z] - origin) / base
    v = math.log(rescale)
    variance = cell[SPREAD] * rescale * rescale
    third_moment = cell[Z_THIRD_MOMENT] * rescale * rescale * rescale

    sums[_N] += count
    sums[_U] += count * u
    sums[_UU] += count * (variance + u * u)
    sums[_UUU] += count * (third_moment + u * (3 * variance + u * u))
    sums[_V] += count * v
    sums[_UV] += count * (cell[COVARIANCE] * rescale + u * v)
    sums[_VV] += count * (cell[LOG_SIGMA_VARIANCE] + v * v)


@leaf_helper
def _absorb(cell: Array, other: Array, sums: Array) -> None:
    store(sums, 0, splat(0.0, SUMS))
    _add_cell(sums, cell, cell[Z], cell[SIGMA])
    _add_cell(sums, other, cell[Z], cell[SIGMA])
    for field in ZERO, INVERSE_DF:
        cell[field] += (other[field] - cell[field]) * (other[COUNT] / sums[_N])
    _set_moments(cell, sums, cell[Z], cell[SIGMA], cell[SIGMA])


@kernel
def combine(cells: Array) -> int:
    """Merge the cells that have the same row and column, in place. Returns how many are left."""
    index = empty_index(len(cells))
    sums = np.empty(SUMS)
    used = 0
    for at in range(len(cells)):
        number = number_of(index, key_of(int(cells[at, ROW]), int(cells[at, COLUMN])), used)
        if number < used:
            _absorb(cells[number], cells[at], sums)
        else:
            for field in range(CELL_FIELDS):
                cells[used, field] = cells[at, field]
            used += 1
    return used


@leaf
def _gauss_nodes(skewness: float) -> tuple[float, float]:
    """Return the two values that a variable of mean 0, variance 1 and this skewness takes, if it takes only two."""
    half_gap = math.sqrt(1 + skewness * skewness / 4)
    return skewness / 2 - half_gap, skewness / 2 + half_gap


@kernel
def split(cells: Array, points: Array) -> int:
    """Write up to four points for each cell that have its moments, and return their number.

    Two places in z match three moments (Gauss's rule). Each gets the log σ that a regression on z predicts, plus and
    minus the residual's standard deviation. So a cell with one or two elements gives them back.
    """
    used = 0
    for cell in cells:
        variance = cell[SPREAD]
        kept_variance = min(variance, _MOST_VARIANCE)
        places = 2 if variance > _NO_VARIANCE else 1
        low = high = slope = 0.0
        if places == 2:
            low, high = _gauss_nodes(cell[Z_THIRD_MOMENT] / (variance * math.sqrt(variance)))
            slope = cell[COVARIANCE] / math.sqrt(variance)
        residual = cell[LOG_SIGMA_VARIANCE] - slope * slope
        heights = 2 if residual > _NO_VARIANCE else 1

        for place in range(places):
            node = high if place else low
            share = 1 - abs(node) / (high - low) if places == 2 else 1.0
            for height in range(heights):
                shift = (2 * height - 1) * math.sqrt(residual) if heights == 2 else 0.0
                growth = math.exp(slope * node + shift)
                points[used, Z] = cell[Z] + node * math.sqrt(kept_variance) * cell[SIGMA]
                points[used, SIGMA] = cell[SIGMA] * growth
                points[used, COUNT] = cell[COUNT] * share / heights
                points[used, ZERO] = cell[ZERO]
                points[used, INVERSE_DF] = cell[INVERSE_DF]
                points[used, SPREAD] = (variance - kept_variance) / (growth * growth)
                used += 1
    return used
