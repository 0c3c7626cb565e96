"""The exact search for the SURE-optimal soft threshold, with a sigma for each element or with a team of threads.

The count, the sum of squares and the sum of variances at the edges of bins bound SURE's excess within each (see
`formulas.searches`), which rules out most of them. The unit of squares is taken from the largest sigma. With one sigma,
`sigmas` is empty and counts are enough. No result depends on the order in which threads leave what they keep.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import helper, kernel
from fastnmm._kernels.cpu.means import passes, sure
from fastnmm._kernels.cpu.means.windows import shell_sort, wanted_bins
from fastnmm._kernels.cpu.simd.operands import LANES, Operands, row_operand
from fastnmm._kernels.cpu.simd.operations import read_only
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._kernels.formulas import searches as formulas
from fastnmm._kernels.formulas.searches import COUNT, SQUARES, SUMS, VARIANCES, Bins, Window, excess_at, just_above
from fastnmm._types import Array, Team

# A vector's length, the unit of its squares, and the sigma of every element, which is 0 if each has its own.
Known = tuple[int, float, float]

FEW = 48  # pairs that are quicker to sort than to bin again
MOST_KEPT = 1 << 20  # by a search in one call, for which there is always room
MOST_SORTED = 1 << 18  # there, since NumPy sorts more far faster
MARGIN = 1e-8  # of the terms of a bound: more than rounding can move the sums of 2²⁴ values


@kernel
def bound_bins(table: Array, bins: Bins, below: Array, known: Known, bounds: Array) -> float:
    """Write a lower bound on the excess within each bin, and return an upper bound on the least excess of all."""
    origin, width, _ = bins
    n, unit, sigma = known
    variance = (sigma * unit) ** 2
    count, squares, variances = below[COUNT], below[SQUARES], below[VARIANCES] + below[COUNT] * variance
    ceiling = 0.0  # the excess at a threshold of 0 is at most that
    for j in range(bounds.size):
        left_edge = (origin + j) * (width * unit)
        right_edge = left_edge + width * unit
        variances += table[j, VARIANCES] + table[j, COUNT] * variance
        at_left = excess_at(squares, n - count, left_edge * left_edge)
        bounds[j] = (1 - MARGIN) * at_left - (1 + MARGIN) * 2 * variances if table[j, COUNT] else np.inf

        count += table[j, COUNT]
        squares += table[j, SQUARES]
        at_right = excess_at(squares, n - count, right_edge * right_edge)
        ceiling = min(ceiling, (1 + MARGIN) * at_right - (1 - MARGIN) * 2 * variances)
    return ceiling


@helper
def _pruned_by_counts(z: Array, bins: Bins, known: Known, below: Array, team: Team) -> tuple[int, int, float]:
    """Return the first bin that may hold the best, the one past the last, and their count: NaN unless all is finite."""
    origin, width, count = bins
    n, _, sigma = known
    counters = np.zeros((min(passes.sifted_parts(z.size), team[1] + 1), count + LANES + 1), np.uint32)
    passes.count_evenly(team, len(counters), (z, (origin, 1 / width, count), counters))
    counts = passes.added_up(counters)
    first, stop = sure.prune(counts, origin, width, count, n - int(below[COUNT]), n, sigma)
    return first, stop, np.nan if counts[-1] else float(counts[first:stop].sum())


@helper
def _pruned_by_weights(
    z: Array, sigmas: Array, window: Window, bins: Bins, known: Known, below: Array, team: Team
) -> tuple[int, int, float]:
    _, _, count = bins
    tables = np.zeros((passes.weighed_parts(z.size, count), count + passes.SPARE, SUMS))
    passes.weigh_parts(team, len(tables), (z, sigmas, window, bins, tables))
    table = passes.added_up(tables)
    bounds = np.empty(count)
    ceiling = bound_bins(table, bins, below, known, bounds)

    first = stop = 0
    for j in range(count):
        if bounds[j] <= ceiling:
            first = first if stop else j
            stop = j + 1
    return first, stop, table[first:stop, COUNT].sum() + table[-1, -1]


@helper
def _shrink_window(
    z: Array, sigmas: Array, window: Window, known: Known, below: Array, most: int, team: Team
) -> tuple[Array, Window]:
    """Bin, prune and sift once. Return what is kept and its extent, and add what lies under it to the sums `below`.

    Those become NaN, and nothing is kept, unless all values are finite and at `most` so many survive.
    """
    low, high, unit = window
    bins = origin, width, _ = sure.lay_bins(low, high, wanted_bins(z.size, sigmas.size > 0))
    if sigmas.size:
        first, stop, size = _pruned_by_weights(z, sigmas, window, bins, known, below, team)
    else:
        first, stop, size = _pruned_by_counts(z, bins, known, below, team)
    if not size <= most:
        below[:] = np.nan
        return np.empty((2, 0)), window

    kept = np.empty((1 + (sigmas.size > 0), int(size)))
    parts = np.zeros((passes.sifted_parts(z.size), formulas.SIFTED_COLUMNS))
    window = (origin + first) * width, min((origin + stop) * width, high), unit
    passes.sift_parts(team, len(parts), (z, sigmas, window, parts, kept, np.zeros(1, np.int64)))
    sums = np.empty(formulas.SIFTED_COLUMNS)
    passes.merge_sifted(parts, sums)
    for column in range(SUMS):
        below[column] += sums[column]
    if sums[formulas.INSIDE] < size:  # the last bin that is counted may reach past the window
        kept = kept[:, : int(sums[formulas.INSIDE])].copy()
    return kept, (sums[formulas.LEAST], just_above(sums[formulas.GREATEST]), unit)


@kernel
def thin_out(kept: Array, window: Window, known: Known, below: Array, team: Team) -> int:
    """Shrink a window for as long as that pays. Return how many of its values are left, at the front of `kept`."""
    left = kept
    while left.shape[1] > FEW and just_above(window[0]) < window[1]:
        before = left.shape[1]
        values, sigmas = read_only(left[0]), read_only(left[-1][: before * (len(left) - 1)])
        left, window = _shrink_window(values, sigmas, window, known, below, before, team)
        if left.shape[1] > sure.STALLED * before:
            break
    for which, j in np.ndindex(left.shape):
        kept[which, j] = left[which, j]
    return int(left.shape[1])


@kernel
def sweep(ordered: Array, size: int, known: Known, below: Array) -> tuple[float, float]:
    """Return the least excess at the first sorted magnitudes, and the smallest that attains it."""
    n, unit, sigma = known
    sigmas = ordered[-1][: size * (len(ordered) - 1)]
    height = below[SQUARES] - 2 * (below[VARIANCES] + below[COUNT] * (sigma * unit) ** 2)
    return formulas.sweep(ordered[0], sigmas, sigma, 0, size, n - below[COUNT], height, unit)


@kernel
def search(z: Array, sigmas: Array, sigma: float, max_threshold: float, team: Team) -> tuple[float, float]:
    """Return the best threshold and its SURE, or NaN if a value is not finite or a long vector needs passes."""
    n = z.size
    unit = formulas.unit_for(sigma)
    known = n, unit, 0.0 if sigmas.size else sigma
    below = np.zeros(SUMS)
    window = 0.0, formulas.search_limit(n, sigma, max_threshold), unit
    kept, window = _shrink_window(z, sigmas, window, known, below, MOST_KEPT, team)
    variance = below[formulas.ALL_VARIANCES] + n * (known[2] * unit) ** 2

    size = thin_out(kept, window, known, below, team)
    if math.isnan(variance) or size > MOST_SORTED:
        return np.nan, np.nan
    shell_sort(kept[0], size, kept[-1])
    excess, winner = sweep(kept, size, known, below)
    return formulas.threshold_and_sure(excess, winner, variance, unit)


@helper
def search_rows(z: Array, operands: Operands, results: Array, first_row: int) -> None:
    """Write the `search` of each row, whose operands are its largest sigma, its `max_threshold` and its sigmas."""
    largest_sigma, max_threshold, sigmas = operands
    for row in range(len(z)):
        sigma, own_max = row_operand(largest_sigma, first_row + row), row_operand(max_threshold, first_row + row)
        results[row, 0], results[row, 1] = search(z[row], sigmas[first_row + row], sigma, own_max, ALONE)
