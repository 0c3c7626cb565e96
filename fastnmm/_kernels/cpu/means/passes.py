"""The passes over a long vector, which a team shares out. Each part of a block has its own row of results."""

import numpy as np

from fastnmm._kernels.compiler import helper, inline, kernel
from fastnmm._kernels.cpu.loops import RUN
from fastnmm._kernels.cpu.means import weighted, windows
from fastnmm._kernels.cpu.means.windows import BATCH
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, doubles, magnitudes, padded
from fastnmm._kernels.cpu.simd.operations import Vector, bits, count_bits, lowest_bit, prefetch, splat, store
from fastnmm._kernels.cpu.team import add, share
from fastnmm._kernels.formulas.elementary import add_compensated
from fastnmm._kernels.formulas.primitives import where
from fastnmm._kernels.formulas.searches import (
    ALL_VARIANCES,
    COUNT,
    ERRORS,
    GREATEST,
    INSIDE,
    INSIDE_VARIANCES,
    LEAST,
    SQUARES,
    VARIANCES,
    Bins,
)
from fastnmm._types import Array, Team

Sums = tuple[Vector, Vector]  # for each lane, and what rounding has lost from it


@inline
def _part(values: Array, parts: int, index: int) -> Array:
    length = -(-values.size // (parts * BATCH)) * BATCH
    return values[index * length : (index + 1) * length]


@helper
def _count_part_evenly(arguments: tuple[Array, float, float, int, Array], index: int) -> None:
    values, origin, width, bins, counters = arguments
    part, counts = _part(values, len(counters), index), counters[index]
    counts[-1] += not windows.count_evenly(part, part.size, origin, width, bins, counts, np.empty(BATCH, np.uint32))


@kernel
def count_evenly(values: Array, origin: float, width: float, bins: int, counters: Array, team: Team) -> None:
    share(team, len(counters), _count_part_evenly, (values, origin, width, bins, counters))


@helper
def _count_part_by_bits(arguments: tuple[Array, int, int, int, Array], index: int) -> None:
    values, origin, shift, bins, counters = arguments
    part = _part(values, len(counters), index)
    windows.count_by_bits(part, part.size, origin, shift, bins, counters[index], np.empty(BATCH, np.uint32))


@kernel
def count_by_bits(values: Array, origin: int, shift: int, bins: int, counters: Array, team: Team) -> None:
    share(team, len(counters), _count_part_by_bits, (values, origin, shift, bins, counters))


@helper
def _weigh_part(arguments: tuple[Array, Array, float, float, Bins, float, Array], index: int) -> None:
    values, sigmas, low, high, bins, unit, tables = arguments
    values, sigmas = _part(values, len(tables), index), _part(sigmas, len(tables), index)
    tables[index, -1, -1] += weighted.weigh(values, sigmas, low, high, bins, unit, tables[index])


@kernel
def weigh(
    values: Array, sigmas: Array, low: float, high: float, bins: Bins, unit: float, tables: Array, team: Team
) -> None:
    """Add each part to a table. The last entry of that becomes NaN unless all values are finite."""
    share(team, len(tables), _weigh_part, (values, sigmas, low, high, bins, unit, tables))


@inline
def _add_to(row: Array, column: int, high: float, low: float) -> None:
    row[column], row[ERRORS + column] = add_compensated(row[column], row[ERRORS + column] + low, high)


@helper
def _add_lanes_to(row: Array, column: int, sums: Sums, room: Array) -> None:
    store(room, 0, sums[0])
    store(room, LANES, sums[1])
    for lane in range(LANES):
        _add_to(row, column, room[lane], room[LANES + lane])


@helper
def _store_gathered(gathered: Array, size: int, unit: float, row: Array, kept: Array, taken: Array) -> None:
    """Note some pairs from within the window in a row of sums, and move them to the room that is taken for them."""
    least, greatest = windows.extent(gathered[0], 0, size)
    row[LEAST], row[GREATEST] = min(row[LEAST], least), max(row[GREATEST], greatest)
    row[INSIDE] += size
    if len(kept) > 1:
        high = low = 0.0
        for j in range(size):
            high, low = add_compensated(high, low, (gathered[1, j] * unit) ** 2)
        _add_to(row, INSIDE_VARIANCES, high, low)

    place = add(np.int64(taken.ctypes.data), 0, size)
    for which in range(len(kept)):
        for j in range(np.uint64(max(min(size, kept.shape[1] - place), 0))):
            kept[which, np.uint64(place) + j] = gathered[which, j]


@helper
def _sift_part(arguments: tuple[Array, Array, float, float, float, Array, Array, Array], index: int) -> None:
    """Every sum is compensated, since what is kept is sifted again, and the threads leave it in no fixed order."""
    values, sigmas, low, high, unit, table, kept, taken = arguments
    values, sigmas = _part(values, len(table), index), _part(sigmas, len(table), index)
    row = table[index]
    row[LEAST] = np.inf
    gathered = np.empty((2, RUN + BATCH))
    size = below = 0
    squares = variances = all_variances = splat(0.0, LANES), splat(0.0, LANES)

    for batch in range(0, values.size, BATCH):
        inside = 0
        for j in range(0, BATCH, LANES):
            i = batch + j
            prefetch(values, i + AHEAD)
            value = padded(magnitudes(values, i, values.size - i), values.size - i, np.inf)
            scaled = where(value < low, value * unit, 0.0)
            squares = add_compensated(squares[0], squares[1], scaled * scaled)
            is_below = bits(value < low)
            below += count_bits(is_below)
            inside |= (bits(value < high) & ~is_below) << j
            if sigmas.size:
                prefetch(sigmas, i + AHEAD)
                sigma = doubles(sigmas, i, values.size - i) * unit
                variances = add_compensated(variances[0], variances[1], where(value < low, sigma * sigma, 0.0))
                all_variances = add_compensated(all_variances[0], all_variances[1], sigma * sigma)
        while inside:
            at = np.uint64(batch + lowest_bit(inside))
            gathered[0, np.uint64(size)] = abs(values[at])
            if sigmas.size:
                gathered[1, np.uint64(size)] = sigmas[at]
            size += 1
            inside &= inside - 1
        if size >= RUN or batch + BATCH >= values.size:
            _store_gathered(gathered, size, unit, row, kept, taken)
            size = 0

    row[COUNT] = below
    _add_lanes_to(row, SQUARES, squares, gathered[0])
    _add_lanes_to(row, VARIANCES, variances, gathered[0])
    _add_lanes_to(row, ALL_VARIANCES, all_variances, gathered[0])


@kernel
def sift(
    values: Array,
    sigmas: Array,
    low: float,
    high: float,
    unit: float,
    table: Array,
    kept: Array,
    taken: Array,
    team: Team,
) -> None:
    share(team, len(table), _sift_part, (values, sigmas, low, high, unit, table, kept, taken))


@kernel
def merge_sifted(table: Array, merged: Array) -> None:
    """Write one row of SIFTED_COLUMNS for all the parts."""
    merged[:] = 0.0
    merged[LEAST] = np.inf
    for row in table:
        for column in range(ERRORS):
            _add_to(merged, column, row[column], row[ERRORS + column])
        merged[LEAST], merged[GREATEST] = min(merged[LEAST], row[LEAST]), max(merged[GREATEST], row[GREATEST])
    for column in range(ERRORS):
        merged[column], merged[ERRORS + column] = add_compensated(merged[column], 0.0, merged[ERRORS + column])
