"""The exact search for the SURE-optimal soft threshold, with a sigma for each element.

The count, the sum of squares and the sum of variances at the edges of bins bound SURE's excess within each (see
`formulas.searches`), which rules out most of them. The unit of squares is taken from the largest sigma.
"""

import numpy as np

from fastnmm._kernels.compiler import helper, inline, kernel
from fastnmm._kernels.cpu.loops import RUN
from fastnmm._kernels.cpu.means.sure import STALLED, VALUES_A_BIN, lay_bins
from fastnmm._kernels.cpu.means.windows import BATCH, extent
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, Operands, doubles, magnitudes, padded, row_operand
from fastnmm._kernels.cpu.simd.operations import (
    bits,
    convert,
    interleave,
    lane_numbers,
    load,
    lowest_bit,
    prefetch,
    read_only,
    splat,
    store,
    total,
)
from fastnmm._kernels.formulas.elementary import add_compensated
from fastnmm._kernels.formulas.primitives import where
from fastnmm._kernels.formulas.searches import (
    ALL_VARIANCES,
    COUNT,
    SQUARES,
    SUMS,
    VARIANCES,
    Bins,
    excess_at,
    just_above,
    search_limit,
    threshold_and_sure,
    unit_for,
    weighted_sweep,
)
from fastnmm._types import Array

WITH_ERRORS = 2 * SUMS  # the length of accurate sums, which are followed by what rounding has lost from each
SPARE = 2 * LANES  # rows after the bins of a table: for what lies below the window, and then for what lies above

MOST_BINS = 1 << 11  # up to twice as many are used, and they stay in the second-level cache
FEW = 24  # pairs that are quicker to sort than to bin again
MARGIN = 1e-8  # of the terms of a bound: more than rounding can move the sums of 2²⁴ values


@helper
def weigh(values: Array, sigmas: Array, low: float, high: float, bins: Bins, unit: float, table: Array) -> float:
    """Add each pair to the row of its bin. Returns 0, or NaN unless all values are finite. `sigmas` may be empty."""
    origin, width, count = bins
    scale = 1.0 / width
    # Adding to one row again and again is slow, so each lane has spare rows of its own.
    below = lane_numbers(LANES) + count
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
            store(places, j, convert(row, np.int32) * SUMS)
            scaled = size * unit
            sigma = doubles(sigmas, i, sigmas.size - i) * unit
            even_sums = interleave(splat(1.0, LANES), sigma * sigma)
            odd_sums = interleave(scaled * scaled, splat(0.0, LANES))
            store(terms, j * SUMS, interleave(even_sums, odd_sums))
        for j in range(BATCH):
            store(table, places[j], load(table, places[j], SUMS) + load(terms, j * SUMS, SUMS))
    return float(total(nans))


@kernel
def bound_bins(table: Array, origin: float, width: float, below: Array, n: int, unit: float, bounds: Array) -> float:
    """Write a lower bound on the excess within each bin, and return an upper bound on the least excess of all."""
    count, squares, variances = below[COUNT], below[SQUARES], below[VARIANCES]
    ceiling = 0.0  # the excess at a threshold of 0 is at most that
    for j in range(bounds.size):
        left_edge = (origin + j) * (width * unit)
        right_edge = left_edge + width * unit
        variances += table[j, VARIANCES]
        at_left = excess_at(squares, n - count, left_edge * left_edge)
        bounds[j] = (1 - MARGIN) * at_left - (1 + MARGIN) * 2 * variances if table[j, COUNT] else np.inf

        count += table[j, COUNT]
        squares += table[j, SQUARES]
        at_right = excess_at(squares, n - count, right_edge * right_edge)
        ceiling = min(ceiling, (1 + MARGIN) * at_right - (1 - MARGIN) * 2 * variances)
    return ceiling


@inline
def _add_accurately(sums: Array, which: int, term: float) -> None:
    high, low = add_compensated(sums[which], sums[SUMS + which], term)
    sums[which], sums[SUMS + which] = add_compensated(high, 0.0, low)


@helper
def _sift(values: Array, sigmas: Array, low: float, high: float, unit: float, below: Array, kept: Array) -> int:
    """Copy the magnitudes in [low, high) and their sigmas to the two rows of `kept`, which may be where they are.

    What lies below is added to the accurate sums `below`, and every variance to their last, which becomes NaN unless
    all values are finite. Returns how many pairs are kept.
    """
    size = 0
    for run in range(0, values.size, RUN):
        count = squares = variances = all_variances = splat(0.0, LANES)
        for batch in range(run, min(run + RUN, values.size), BATCH):
            inside = 0
            for j in range(0, BATCH, LANES):
                i = batch + j
                prefetch(values, i + AHEAD)
                prefetch(sigmas, i + AHEAD)
                value = magnitudes(values, i, values.size - i)
                sigma = doubles(sigmas, i, values.size - i) * unit
                all_variances = all_variances + (sigma * sigma + (value - value))

                value = padded(value, values.size - i, np.inf)
                scaled = where(value < low, value * unit, 0.0)
                count = count + where(value < low, 1.0, 0.0)
                squares = squares + scaled * scaled
                variances = variances + where(value < low, sigma * sigma, 0.0)
                inside |= bits((value >= low) & (value < high)) << j
            while inside:
                index = np.uint64(batch + lowest_bit(inside))
                kept[0, np.uint64(size)] = abs(values[index])
                kept[1, np.uint64(size)] = sigmas[index]
                size += 1
                inside &= inside - 1
        for which, terms in enumerate((count, squares, variances, all_variances)):
            _add_accurately(below, which, total(terms))
    return size


@helper
def _shrink_window(
    values: Array, sigmas: Array, low: float, high: float, n: int, unit: float, below: Array, kept: Array
) -> int:
    """Bin, prune and sift once. Returns how many pairs are left."""
    if values.size > FEW:
        wanted = min(values.size // VALUES_A_BIN + FEW, MOST_BINS)
        origin, width, bins = lay_bins(low, high, wanted)
        table = np.zeros((bins + SPARE, SUMS))
        bounds = np.empty(bins)
        weigh(values, sigmas, low, high, (origin, width, bins), unit, table)
        ceiling = bound_bins(table, origin, width, below, n, unit, bounds)

        first = stop = 0
        for j in range(bins):
            if bounds[j] <= ceiling:
                first = first if stop else j
                stop = j + 1
        low = (origin + first) * width
        high = min((origin + stop) * width, high)
    return _sift(values, sigmas, low, high, unit, below, kept)


@helper
def _narrow(kept: Array, size: int, n: int, unit: float, below: Array) -> int:
    """Thin out the pairs of a window for as long as that pays, and return how many are left."""
    while size > FEW:
        values = read_only(kept[0][:size])
        low, high = extent(values, 0, size)
        if low == high:
            break
        before = size
        size = _shrink_window(values, read_only(kept[1][:size]), low, just_above(high), n, unit, below, kept)
        if size > STALLED * before:
            break
    return size


@kernel
def sweep(ordered: Array, size: int, n: int, unit: float, below: Array) -> tuple[float, float]:
    """Return the least excess at these sorted pairs, and the smallest magnitude that attains it."""
    height = below[SQUARES] - 2 * below[VARIANCES]
    return weighted_sweep(ordered[0], ordered[1], 0, size, n - below[COUNT], height, unit)


@kernel
def sweep_curve(ordered: Array, sigmas: Array, unit: float, sure: Array) -> None:
    """Write SURE at 0 and at each sorted magnitude, in `unit`s. Within a run of equal values only the last is right."""
    n = ordered.size
    height = height_low = 0.0
    for i in range(n):
        height, height_low = add_compensated(height, height_low, (sigmas[i] * unit) ** 2)
    sure[0] = height + height_low
    for i in range(n):
        square = (ordered[i] * unit) ** 2
        height, height_low = add_compensated(height, height_low, square - 2 * (sigmas[i] * unit) ** 2)
        sure[i + 1] = excess_at(height + height_low, n - 1 - i, square)


@helper
def _sort_pairs(kept: Array, size: int) -> None:
    """Sort pairs by magnitude, with Shell's method, as in `windows.shell_sort`."""
    gap = 1
    while gap < size // 9:
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, size):
            j = i
            while j >= gap and kept[0, j - gap] > kept[0, j]:
                for row in range(2):
                    kept[row, j], kept[row, j - gap] = kept[row, j - gap], kept[row, j]
                j -= gap
        gap //= 3


@kernel
def search_rows(z: Array, operands: Operands, results: Array) -> None:
    """Write the best threshold of each row, and its SURE.

    The operands are the largest sigma, the greatest threshold allowed, and the sigma of each element.
    """
    largest_sigma, max_threshold, sigmas = operands
    n = z.shape[1]
    kept = np.empty((2, n))
    for row in range(len(z)):
        unit = unit_for(row_operand(largest_sigma, row))
        limit = search_limit(n, row_operand(largest_sigma, row), row_operand(max_threshold, row))
        below = np.zeros(WITH_ERRORS)
        size = _shrink_window(z[row], sigmas[row], 0.0, limit, n, unit, below, kept)
        variance = below[ALL_VARIANCES]
        size = _narrow(kept, size, n, unit, below)
        _sort_pairs(kept, size)
        excess, winner = sweep(kept, size, n, unit, below)
        threshold, sure = threshold_and_sure(excess, winner, variance, unit)
        results[row, 0] = threshold + (variance - variance)  # NaN unless all values are finite
        results[row, 1] = sure
