"""Summarising data as cells, each with the count and the moments of its elements, and turning cells into points."""

import math
from collections.abc import Iterator

import numpy as np

from fastnmm._kernels.compiler import helper, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, doubles, operand
from fastnmm._kernels.cpu.simd.operations import Vector, bits, interleave, least, load, prefetch, splat, store
from fastnmm._kernels.formulas import bayes_cells as grid
from fastnmm._kernels.formulas.bayes_cells import COLUMN, COUNT, INVERSE_DF, ROW, SIGMA, SPREAD, ZERO, Index, Z, key_of
from fastnmm._kernels.formulas.primitives import maximum, minimum, where
from fastnmm._types import Array

MOST_CELLS = 1 << 14  # during a pass; their sums then fit a core's own cache
BATCH = 256  # elements that are located at a time, before the scalar loop that visits their cells

_SUMS = 8  # room for those of `grid.moments`
_HALF = 4  # the sums of u alone, which are all that one sigma needs
_SLOTS_PER_CELL = 3  # at least; so that few searches need a second probe

_NO_VARIANCE = 1e-10  # a cell's moments are mostly rounding below this
# Points further than σ/2 from their cell's mean would look like clusters of their own. The rest becomes their spread.
MOST_VARIANCE = 0.25


@helper
def empty_index(cells: int) -> Index:
    """Return an index with room for so many cells."""
    size = 1
    while size <= _SLOTS_PER_CELL * cells:
        size *= 2
    return Index(np.zeros(size, np.int64), np.full(size, grid.EMPTY, np.int32))


@leaf
def number_of(index: Index, key: int, unused: int) -> int:
    """Return a cell's number. A cell that is new to the index gets the `unused` one."""
    slot = grid.find(index, key)
    if index.numbers[slot] == grid.EMPTY:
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
        lowest = minimum(where(values >= grid.LEAST_SIGMA, values, np.inf), lowest)
    return float(least(lowest))


@helper
def unit_of(least: float) -> float:
    """Return the unit of a vector's grid, from its least sigma."""
    return 2 * math.frexp(least)[0] if 0 < least < math.inf else 1.0


@leaf_helper
def _set_moments(cell: Array, sums: Array, origin: float, width: float, base: float) -> None:
    for field, value in enumerate(grid.moments(sums, origin, width, base)):
        cell[Z + field] = value


@leaf
def _by_element(first: Vector, second: Vector, third: Vector, fourth: Vector) -> Vector:
    """Return four terms of each element side by side, so that one addition takes them to its cell."""
    return interleave(interleave(first, third), interleave(second, fourth))  # type: ignore[no-any-return]


@leaf
def _add_terms(sums: Array, at: int, terms: Array, element: int) -> None:
    store(sums, at, load(sums, at, _HALF) + load(terms, element * _HALF, _HALF))


@kernel
def tally(
    z: Array, sigma: Array, sigma_varies: bool, floor: float, unit: float, start: int, cells: Array
) -> tuple[int, int, bool]:
    """Write the cells of a one-row block, from `start` until it ends or `cells` is nearly full.

    No sigma counts as less than the `floor`. Returns the number of cells, where it stopped, and whether all was valid.
    """
    room = len(cells)
    sums = np.empty((room + 1, _SUMS))
    index = empty_index(room + 1)
    number_of(index, key_of(grid.NO_ROW, 0), room)  # a spare cell takes the elements that say nothing
    store(sums, room * _SUMS, splat(0.0, _SUMS))

    rows = np.empty(BATCH, np.int64)
    columns = np.empty(BATCH)
    numbers = np.empty(BATCH, np.int64)
    u_terms = np.empty(BATCH * _HALF)
    v_terms = np.empty(BATCH * _HALF)

    used = invalid = 0
    while start < z.size and used + min(BATCH, z.size - start) <= room:
        length = min(BATCH, z.size - start)
        for at in range(0, length, LANES):
            prefetch(z, start + at + AHEAD)
            values = doubles(z, start + at, length - at)
            sigmas = operand(sigma, 0, start + at, length - at)
            invalid |= bits(grid.is_invalid(values, sigmas))
            row, column, u, sigmas = grid.locate(values, maximum(floor, sigmas), unit)
            store(rows, at, row)
            store(columns, at, column)
            store(u_terms, at * _HALF, _by_element(splat(1.0, LANES), u, u * u, u * u * u))
            if sigma_varies:
                v = grid.log_over_base(sigmas)
                store(v_terms, at * _HALF, _by_element(v, u * v, v * v, splat(0.0, LANES)))

        # All the cells are found before any is added to: a store whose address is late would hold up every load.
        for at in range(length):
            numbers[at] = number = number_of(index, key_of(rows[at], int(columns[at])), used)
            if number == used:
                cells[used, ROW] = rows[at]
                cells[used, COLUMN] = columns[at]
                store(sums, used * _SUMS, splat(0.0, _SUMS))
                used += 1

        for at in range(length):
            _add_terms(sums, numbers[at] * _SUMS, u_terms, at)
            if sigma_varies:
                _add_terms(sums, numbers[at] * _SUMS + _HALF, v_terms, at)
        start += length

    for number, cell in enumerate(cells[:used]):
        base, width = grid.base_and_width(int(cell[ROW]), unit)
        _set_moments(cell, sums[number], cell[COLUMN] * width, width, base)
        cell[ZERO] = cell[INVERSE_DF] = 0.0
    return used, start, invalid == 0


def cells_of(z: Array, sigma: Array, sigma_varies: bool, floor: float, unit: float) -> Iterator[Array]:
    """Yield the cells of each stretch of a one-row block."""
    start = 0
    while start < z.size:
        cells = np.empty((min(z.size - start, MOST_CELLS), grid.CELL_FIELDS))
        count, start, is_valid = tally(z, sigma, sigma_varies, floor, unit, start, cells)
        if not is_valid:
            raise grid.InvalidElementError
        yield cells[:count]


@leaf_helper
def _absorb(cell: Array, other: Array, sums: Array) -> None:
    """Add the other's elements to a cell, by way of their sums about its mean."""
    store(sums, 0, splat(0.0, _SUMS))
    for part in cell, other:
        rescale = part[SIGMA] / cell[SIGMA]
        u = (part[Z] - cell[Z]) / cell[SIGMA]
        v = math.log(rescale)
        variance = part[SPREAD] * rescale**2
        uuu = part[grid.Z_THIRD_MOMENT] * rescale**3 + u * (3 * variance + u * u)
        uv = part[grid.COVARIANCE] * rescale + u * v
        for term, mean in enumerate((1.0, u, variance + u * u, uuu, v, uv, part[grid.LOG_SIGMA_VARIANCE] + v * v)):
            sums[term] += part[COUNT] * mean
    for field in ZERO, INVERSE_DF:
        cell[field] += (other[field] - cell[field]) * (other[COUNT] / sums[0])
    _set_moments(cell, sums, cell[Z], cell[SIGMA], cell[SIGMA])


@kernel
def combine(cells: Array) -> int:
    """Merge the cells that have the same row and column, in place. Returns how many are left."""
    index = empty_index(len(cells))
    sums = np.empty(_SUMS)
    used = 0
    for at in range(len(cells)):
        number = number_of(index, key_of(int(cells[at, ROW]), int(cells[at, COLUMN])), used)
        if number < used:
            _absorb(cells[number], cells[at], sums)
        else:
            for field in range(grid.CELL_FIELDS):
                cells[used, field] = cells[at, field]
            used += 1
    return used


@kernel
def split(cells: Array, points: Array) -> int:
    """Write up to four points for each cell that have its moments, and return their number.

    Two places in z match three moments (Gauss's rule). Each gets the log σ that a regression on z predicts, plus and
    minus the residual's standard deviation. So a cell with one or two elements gives them back.
    """
    used = 0
    for cell in cells:
        variance = cell[SPREAD]
        kept_variance = min(variance, MOST_VARIANCE)
        places = 2 if variance > _NO_VARIANCE else 1
        low = high = slope = 0.0
        if places == 2:
            skewness = cell[grid.Z_THIRD_MOMENT] / (variance * math.sqrt(variance))
            half_gap = math.sqrt(1 + skewness * skewness / 4)
            low, high = skewness / 2 - half_gap, skewness / 2 + half_gap  # in sds from the mean
            slope = cell[grid.COVARIANCE] / math.sqrt(variance)
        residual = cell[grid.LOG_SIGMA_VARIANCE] - slope * slope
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
