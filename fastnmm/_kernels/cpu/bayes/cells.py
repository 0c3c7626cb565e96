"""Summarising data as cells, each with the count and the moments of its elements, and merging such cells."""

import math

import numpy as np

from fastnmm._kernels.compiler import Array, helper, kernel, leaf
from fastnmm._kernels.cpu.bayes.grid import (
    BATCH,
    COLUMNS_PER_SIGMA,
    EMPTY,
    NO_ROW,
    base_of_row,
    empty_index,
    find,
    key_of,
    locate,
    log_over_base,
    row_of,
)
from fastnmm._kernels.cpu.simd.elementary import MANTISSA_BITS
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, Operands, doubles, operand, row_operand
from fastnmm._kernels.cpu.simd.operations import (
    Vector,
    bits,
    interleave,
    load,
    magnitude,
    prefetch,
    reinterpret,
    splat,
    store,
)

# The fields of a cell, which is a row of a float64 array. A widened cell is off the grid, and has a negative ROW.
ROW, COLUMN, COUNT = 0, 1, 2
Z, SIGMA = 3, 4  # the mean of z, and the geometric mean of σ
Z_VARIANCE, Z_THIRD_MOMENT, COVARIANCE, LOG_SIGMA_VARIANCE = 5, 6, 7, 8  # central moments of z/SIGMA and log σ
FIELDS = 9

# While a cell fills, it holds these sums over its elements, with u for z and v for log σ, from some origin in the cell.
_N, _U, _UU, _UUU, _V, _UV, _VV = range(7)
_SUMS = 8
_HALF = 4  # the sums of u alone, which are all that one sigma needs

# Widened cells have the grid's width near the centre. From so many sigmas out, they grow in step with their distance.
_CORE = 4.0
_CORE_BITS = int(np.float64(_CORE).view(np.int64))
_WIDENED_SHIFT = MANTISSA_BITS - 5  # 32 cells for each doubling of the distance


@helper
def _set_moments(cells: Array, cell: int, sums: Array, origin: float, unit: float, base: float) -> None:
    """Fill in a cell from its sums, in which u = (z − origin)/unit and v = log(σ/base)."""
    count = sums[cell, _N]
    u = sums[cell, _U] / count
    v = sums[cell, _V] / count
    variance = max(sums[cell, _UU] / count - u * u, 0.0)
    sigma = base * math.exp(v)
    rescale = unit / sigma

    cells[cell, COUNT] = count
    cells[cell, Z] = origin + u * unit
    cells[cell, SIGMA] = sigma
    cells[cell, Z_VARIANCE] = variance * rescale * rescale
    cells[cell, Z_THIRD_MOMENT] = (sums[cell, _UUU] / count - u * (3 * variance + u * u)) * rescale * rescale * rescale
    cells[cell, COVARIANCE] = (sums[cell, _UV] / count - u * v) * rescale
    cells[cell, LOG_SIGMA_VARIANCE] = max(sums[cell, _VV] / count - v * v, 0.0)


@leaf
def _by_element(first: Vector, second: Vector, third: Vector, fourth: Vector) -> Vector:
    """Four terms of each element side by side, so that one addition takes them to its cell."""
    return interleave(interleave(first, third), interleave(second, fourth))


@leaf
def _add_terms(sums: Array, at: int, terms: Array, element: int) -> None:
    store(sums, at, load(sums, at, _HALF) + load(terms, element * _HALF, _HALF))


@kernel
def tally(z: Array, operands: Operands, sigma_varies: bool, start: int, limit: int) -> tuple[Array, int, bool]:
    """The cells of a one-row block, from `start` until it ends or they number about `limit`.

    Also returns where it stopped, and whether it met no negative sigma and no infinite z with a finite sigma.
    """
    (sigma,) = operands
    room = min(z.size - start, limit + BATCH)
    index = empty_index(room + 1)
    positions = np.empty((room, 2), np.int64)  # each cell's row and column
    sums = np.empty((room + 1, _SUMS))

    # A spare cell takes the elements that say nothing.
    index.numbers[find(index, key_of(NO_ROW, 0))] = room
    store(sums, room * _SUMS, splat(0.0, _SUMS))

    keys = np.empty(BATCH, np.int64)
    rows = np.empty(BATCH, np.int64)
    columns = np.empty(BATCH, np.int64)
    numbers = np.empty(BATCH, np.int32)
    u_terms = np.empty(BATCH * _HALF)
    v_terms = np.empty(BATCH * _HALF)

    used = 0
    invalid = 0
    while start < z.size and used < limit:
        length = min(BATCH, z.size - start)
        for at in range(0, length, LANES):
            prefetch(z, start + at + AHEAD)
            values = doubles(z, start + at, length - at)
            sigmas = operand(sigma, 0, start + at, length - at)
            invalid |= bits((sigmas < 0.0) | ((magnitude(values) == np.inf) & (sigmas < np.inf)))
            row, column, u, sigmas = locate(values, sigmas, sigma_varies)
            store(keys, at, key_of(row, column))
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
                index.keys[slot] = keys[at]
                index.numbers[slot] = used
                positions[used, 0] = rows[at]
                positions[used, 1] = columns[at]
                store(sums, used * _SUMS, splat(0.0, _SUMS))
                used += 1
            numbers[at] = index.numbers[slot]

        for at in range(length):
            _add_terms(sums, numbers[at] * _SUMS, u_terms, at)
            if sigma_varies:
                _add_terms(sums, numbers[at] * _SUMS + _HALF, v_terms, at)
        start += length

    cells = np.empty((used, FIELDS))
    for cell in range(used):
        cells[cell, ROW] = positions[cell, 0]
        cells[cell, COLUMN] = positions[cell, 1]
        base = base_of_row(positions[cell, 0])
        if not sigma_varies:
            base = max(base, row_operand(sigma, 0))
        width = base / COLUMNS_PER_SIGMA
        _set_moments(cells, cell, sums, positions[cell, 1] * width, width, base)
    return cells, start, invalid == 0


@leaf
def _widened_key(z: float, sigma: float, centre: float, coarseness: int) -> tuple[int, int]:
    """A cell on a grid that widens away from `centre`. Each step of `coarseness` doubles its width and its height."""
    row = max(row_of(sigma) >> coarseness << coarseness, 1)
    distance = abs(z - centre) / base_of_row(row)
    column = (reinterpret(distance + _CORE, np.int64) - _CORE_BITS) >> (_WIDENED_SHIFT + coarseness)
    return -row, column if z >= centre else -1 - column


@kernel
def widen(cells: Array, light: float, centre: float, coarseness: int) -> None:
    """Give the keys of a coarser grid to cells with a count of at most `light`, and to those widened before."""
    for cell in range(len(cells)):
        if cells[cell, COUNT] <= light or cells[cell, ROW] < 0:
            row, column = _widened_key(cells[cell, Z], cells[cell, SIGMA], centre, coarseness)
            cells[cell, ROW] = row
            cells[cell, COLUMN] = column


@leaf
def _add_cell(sums: Array, group: int, cells: Array, cell: int, first: int) -> None:
    """Add a cell to its group's sums, whose origin and unit are those of the group's `first` cell."""
    count = cells[cell, COUNT]
    rescale = cells[cell, SIGMA] / cells[first, SIGMA]
    u = (cells[cell, Z] - cells[first, Z]) / cells[first, SIGMA]
    v = math.log(rescale)
    variance = cells[cell, Z_VARIANCE] * rescale * rescale
    third_moment = cells[cell, Z_THIRD_MOMENT] * rescale * rescale * rescale

    sums[group, _N] += count
    sums[group, _U] += count * u
    sums[group, _UU] += count * (variance + u * u)
    sums[group, _UUU] += count * (third_moment + u * (3 * variance + u * u))
    sums[group, _V] += count * v
    sums[group, _UV] += count * (cells[cell, COVARIANCE] * rescale + u * v)
    sums[group, _VV] += count * (cells[cell, LOG_SIGMA_VARIANCE] + v * v)


@kernel
def combine(cells: Array, widened_too: bool) -> Array:
    """Merge the cells that have the same key. The keys of widened cells agree only if one call of `widen` gave them."""
    index = empty_index(len(cells))
    sums = np.empty((len(cells), _SUMS))
    firsts = np.empty(len(cells), np.int64)

    used = 0
    for cell in range(len(cells)):
        row = int(cells[cell, ROW])
        key = key_of(row, int(cells[cell, COLUMN]) if row > 0 or widened_too else cell)
        slot = find(index, key)
        if index.numbers[slot] == EMPTY:
            index.keys[slot] = key
            index.numbers[slot] = used
            firsts[used] = cell
            store(sums, used * _SUMS, splat(0.0, _SUMS))
            used += 1
        group = index.numbers[slot]
        _add_cell(sums, group, cells, cell, firsts[group])

    merged = np.empty((used, FIELDS))
    for group in range(used):
        first = firsts[group]
        merged[group, ROW] = cells[first, ROW]
        merged[group, COLUMN] = cells[first, COLUMN]
        _set_moments(merged, group, sums, cells[first, Z], cells[first, SIGMA], cells[first, SIGMA])
    return merged
