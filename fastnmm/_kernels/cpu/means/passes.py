"""The passes that add up what lies in bins, or about a window, and how a team shares out a block.

Each part of a block has its own row of results. Where the values have no sigmas, `sigmas` is empty.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Kernel, helper, inline, kernel, named
from fastnmm._kernels.cpu.loops import RUN
from fastnmm._kernels.cpu.means import windows
from fastnmm._kernels.cpu.means.windows import BATCH
from fastnmm._kernels.cpu.simd import operations as simd
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, doubles, magnitudes, padded
from fastnmm._kernels.cpu.simd.operations import Vector, prefetch, splat, store
from fastnmm._kernels.cpu.team import add, share
from fastnmm._kernels.formulas import searches as columns
from fastnmm._kernels.formulas.elementary import add_compensated
from fastnmm._kernels.formulas.primitives import where
from fastnmm._kernels.formulas.searches import ERRORS, GREATEST, LEAST, SUMS, Bins, Window
from fastnmm._types import Array, Team

Sums = tuple[Vector, Vector]  # for each lane, and what rounding has lost from it

SPARE = 2 * LANES  # rows after the bins of a table: for what lies below the window, and then for what lies above

SHORTEST_PART = 1 << 14  # elements that are worth a thread
SIFTED_PARTS = 256  # at most: enough that many threads finish together
# Rounding in a table of weights depends on how a block is cut, so that depends on its size alone.
WEIGHED_PARTS = 32
VALUES_A_WEIGHED_BIN = 64  # in each part, at least, since each has a table to clear and to merge


def shared(function: Callable[..., None]) -> Kernel:
    """Turn `function(index, *arguments)` into `kernel(team, parts, arguments)`, which calls it for each part."""
    body = helper(function)

    @helper
    @named(function, "_part")
    def part(arguments: tuple[Any, ...], index: int) -> None:
        body(index, *arguments)

    @kernel
    @named(function, "_shared")
    def share_out(team: Team, parts: int, arguments: tuple[Any, ...]) -> None:
        share(team, parts, part, arguments)

    return share_out


@inline
def sifted_parts(size: int) -> int:
    return min(size // SHORTEST_PART + 1, SIFTED_PARTS)


@inline
def weighed_parts(size: int, bins: int) -> int:
    return min(size // max(VALUES_A_WEIGHED_BIN * bins, SHORTEST_PART) + 1, WEIGHED_PARTS)


@helper
def added_up(tables: Array) -> Array:
    """Add all the tables to the first, and return it."""
    flat = tables.reshape(len(tables), -1)
    for part in range(1, len(flat)):
        for i in range(flat.shape[1]):
            flat[0, i] += flat[part, i]
    return tables[0]  # type: ignore[no-any-return]


@inline
def _part(values: Array, parts: int, index: int) -> Array:
    length = -(-values.size // (parts * BATCH)) * BATCH
    return values[index * length : (index + 1) * length]


@shared
def count_evenly(index: int, values: Array, constants: tuple[float, float, int], counters: Array) -> None:
    part, counts = _part(values, len(counters), index), counters[index]
    origin, scale, bins = constants
    counts[-1] += not windows.count_evenly(part, part.size, origin, scale, bins, counts, np.empty(BATCH, np.uint32))


@shared
def count_by_bits(index: int, values: Array, constants: tuple[int, int, int], counters: Array) -> None:
    part = _part(values, len(counters), index)
    origin, shift, bins = constants
    windows.count_by_bits(part, part.size, origin, shift, bins, counters[index], np.empty(BATCH, np.uint32))


@shared
def count_below_edges(index: int, values: Array, constants: tuple[Array], counters: Array) -> None:
    part, counts = _part(values, len(counters), index), counters[index]
    counts[-1] += not windows.count_below_edges(part, constants[0], counts, np.empty(RUN))


@shared
def weigh_parts(index: int, z: Array, sigmas: Array, window: Window, bins: Bins, tables: Array) -> None:
    """Add each pair to the row of its bin. The table's last entry becomes NaN unless all values are finite."""
    values, sigmas, table = _part(z, len(tables), index), _part(sigmas, len(tables), index), tables[index]
    low, high, unit = window
    origin, width, count = bins
    scale = 1.0 / width
    # Adding to one row again and again is slow, so each lane has spare rows of its own.
    below = simd.lane_numbers(LANES) + count
    above = below + LANES
    places = np.empty(BATCH, np.int32)
    terms = np.empty(BATCH * SUMS)
    nans = splat(0.0, LANES)

    for start in range(0, values.size, BATCH):
        for j in range(0, BATCH, LANES):
            i = start + j
            prefetch(values, i + AHEAD)
            prefetch(sigmas, i + AHEAD)
            size = magnitudes(values, i, values.size - i)
            nans = nans + (size - size)
            size = padded(size, values.size - i, np.inf)
            inside = (size >= low) & (size < high)

            row = where(inside, size * scale - origin, where(size < low, below, above))
            store(places, j, simd.convert(row, np.int32) * SUMS)
            scaled = size * unit
            sigma = doubles(sigmas, i, sigmas.size - i) * unit
            even_sums = simd.interleave(splat(1.0, LANES), sigma * sigma)
            odd_sums = simd.interleave(scaled * scaled, splat(0.0, LANES))
            store(terms, j * SUMS, simd.interleave(even_sums, odd_sums))
        for j in range(BATCH):
            store(table, places[j], simd.load(table, places[j], SUMS) + simd.load(terms, j * SUMS, SUMS))
    table[-1, -1] += simd.total(nans)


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
    least, greatest = windows.extent(gathered[0], size)
    row[LEAST], row[GREATEST] = min(row[LEAST], least), max(row[GREATEST], greatest)
    row[columns.INSIDE] += size
    if len(kept) > 1:
        high = low = 0.0
        for j in range(size):
            high, low = add_compensated(high, low, (gathered[1, j] * unit) ** 2)
        _add_to(row, columns.INSIDE_VARIANCES, high, low)

    place = add(np.int64(taken.ctypes.data), 0, size)
    for which in range(len(kept)):
        for j in range(np.uint64(max(min(size, kept.shape[1] - place), 0))):
            kept[which, np.uint64(place) + j] = gathered[which, j]


@shared
def sift_parts(index: int, z: Array, sigmas: Array, window: Window, table: Array, kept: Array, taken: Array) -> None:
    """Fill rows of zeros with the SIFTED_COLUMNS. What lies within goes to `kept`, after the places that are `taken`.

    Every sum is compensated, since what is kept is sifted again, and the threads leave it in no fixed order.
    """
    values, sigmas, row = _part(z, len(table), index), _part(sigmas, len(table), index), table[index]
    low, high, unit = window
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
            is_below = simd.bits(value < low)
            below += simd.count_bits(is_below)
            inside |= (simd.bits(value < high) & ~is_below) << j
            if sigmas.size:
                prefetch(sigmas, i + AHEAD)
                sigma = doubles(sigmas, i, values.size - i) * unit
                variances = add_compensated(variances[0], variances[1], where(value < low, sigma * sigma, 0.0))
                all_variances = add_compensated(all_variances[0], all_variances[1], sigma * sigma)
        while inside:
            at = np.uint64(batch + simd.lowest_bit(inside))
            gathered[0, np.uint64(size)] = abs(values[at])
            if sigmas.size:
                gathered[1, np.uint64(size)] = sigmas[at]
            size += 1
            inside &= inside - 1
        if size >= RUN or batch + BATCH >= values.size:
            _store_gathered(gathered, size, unit, row, kept, taken)
            size = 0

    row[columns.COUNT] = below
    _add_lanes_to(row, columns.SQUARES, squares, gathered[0])
    _add_lanes_to(row, columns.VARIANCES, variances, gathered[0])
    _add_lanes_to(row, columns.ALL_VARIANCES, all_variances, gathered[0])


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
