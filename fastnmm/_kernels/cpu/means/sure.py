"""The exact search for the SURE-optimal soft threshold.

Magnitudes are counted into bins, the counts bound SURE's excess (see `formulas.searches`) within each, and only the few
bins that can hold the least are sorted and swept.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import helper, inline, kernel
from fastnmm._kernels.cpu.means.windows import BATCH, count_evenly, extent, shell_sort, sift, wanted_bins
from fastnmm._kernels.cpu.simd.operands import LANES, Operands, row_operand
from fastnmm._kernels.cpu.simd.operations import load_some, read_only, splat, store
from fastnmm._kernels.formulas import searches as formulas
from fastnmm._kernels.formulas.primitives import where
from fastnmm._kernels.formulas.searches import Bins, just_above, power_of_two_below, search_limit, unit_for
from fastnmm._kernels.formulas.thresholds import GREATEST_FLOAT
from fastnmm._types import Array

FEW = 160  # values that are quicker to rank than to bin again
STALLED = 7 / 8  # if more than this share survives a round of binning, another will not help
MARGIN = 1e-11  # of nσ²: more than rounding can move a bound
NARROWEST_BIN = 2.0**-50  # of its edges, which must stay distinct floats


@inline
def lay_bins(low: float, high: float, wanted: int) -> Bins:
    """Return the origin, width and number of bins for [low, high]. The width is a power of two, so binning is exact."""
    high = min(high, GREATEST_FLOAT)
    width = power_of_two_below(max((high - low) / wanted, high * NARROWEST_BIN))
    origin = float(int(low / width))
    return origin, width, int(high / width - origin) + 1


@helper
def prune(counts: Array, origin: float, width: float, bins: int, above: int, n: int, sigma: float) -> tuple[int, int]:
    """Return the first bin that can hold the winner, and the one past the last. `above` values lie past the first edge.

    Counts give SURE's change across a bin to within a little, so errors add up from wherever the sum starts. It starts
    from the edge that looks best, where it needs to be sharp.
    """
    unit = unit_for(sigma)
    drop = 2 * (sigma * unit) ** 2
    area = (width * unit) ** 2
    margin = MARGIN * n * drop

    # Squared edges grow by odd multiples of `area`. Selects, not branches, track the results: noise is unpredictable.
    height = lowest = 0.0
    best = 0
    left = float(above)
    growth = area * (2 * origin + 1)
    for j in range(np.uint64(bins - 1)):
        count = float(counts[j])
        height += left * growth - drop * count
        left -= count
        growth += 2 * area
        best = max(best, (int(j) + 1) * (height < lowest))
        lowest = min(lowest, height)

    for j in range(np.uint64(best)):
        above -= counts[j]

    # From that edge upward,
    stop = best
    height = 0.0
    left = float(above)
    growth = area * (2 * (origin + best) + 1)
    for j in range(np.uint64(best), np.uint64(bins)):
        if height - drop * left > margin:  # not even all that are left could bring it down again
            break
        count = float(counts[j])
        stop = max(stop, (int(j) + 1) * ((count > 0) & (height - drop * count <= margin)))
        left -= count
        height += left * growth - drop * count
        growth += 2 * area

    # and then downward.
    back = 0
    height = 0.0
    left = float(above)
    growth = area * (2 * (origin + best) - 1)
    for j in range(1, best + 1):
        count = float(counts[np.uint64(best - j)])
        left += count
        height -= left * growth - drop * count
        growth -= 2 * area
        back = max(back, j * ((count > 0) & (height - drop * count <= margin)))
    first = best - back
    return first, stop


@helper
def _shrink_window(
    values: Array, size: int, low: float, high: float, above: int, n: int, sigma: float, kept: Array, counts: Array
) -> tuple[int, int, float]:
    """Bin, prune and sift once. Returns what `sift` does."""
    origin, width, bins = lay_bins(low, high, wanted_bins(size, False))
    for j in range(bins + LANES):
        counts[j] = 0
    count_evenly(values, size, origin, 1.0 / width, bins, counts, counts[-BATCH:])
    first, stop = prune(counts, origin, width, bins, above, n, sigma)
    return sift(values, size, (origin + first) * width, min((origin + stop) * width, high), unit_for(sigma), kept)


@helper
def _sort_by_rank(kept: Array, size: int, ranks: Array) -> int:
    """Sort a few magnitudes into the room after them, and return where they start.

    Comparing all pairs in vectors is quicker than any sort that branches.
    """
    for i in range(0, size, 16):
        candidates, rank = load_some(kept, i, 16, size - i), splat(np.uint64(0), 16)
        for j in range(np.uint64(size)):
            rank = rank + where(candidates > kept[j], splat(np.uint64(1), 16), 0)
        store(ranks, i, rank)
    for i in range(size):
        kept[np.uint64(size + i)] = 0.0
    for i in range(np.uint64(size)):
        kept[np.uint64(size) + ranks[i]] = kept[i]
    highest = 0.0
    for i in range(np.uint64(size), np.uint64(2 * size)):  # equal values share a rank, and leave holes after it
        kept[i] = highest = max(highest, kept[i])
    return size


@helper
def _search(z: Array, sigma: float, max_threshold: float, kept: Array, counts: Array) -> tuple[float, float]:
    """Return the best threshold for one vector, and its SURE: NaN unless all values are finite."""
    n = z.size
    size, below, squares = _shrink_window(z, n, 0.0, search_limit(n, sigma, max_threshold), n, n, sigma, kept, counts)
    if math.isnan(squares):
        return np.nan, np.nan

    start = 0
    while size > FEW:
        low, high = extent(kept, size)
        if low == high:
            break
        before = size
        size, dropped, added = _shrink_window(
            read_only(kept), size, low, just_above(high), n - below, n, sigma, kept, counts
        )
        below, squares = below + dropped, squares + added
        if size > max(STALLED * before, FEW):
            shell_sort(kept, size, kept)
            break
    if size <= FEW:
        start = _sort_by_rank(kept, size, counts)
    unit = unit_for(sigma)
    variance = (sigma * unit) ** 2
    height = squares - 2 * below * variance
    excess, winner = formulas.sweep(kept, kept[:0], sigma, start, start + size, float(n - below), height, unit)
    return formulas.threshold_and_sure(excess, winner, n * variance, unit)


@helper
def search_rows(z: Array, operands: Operands, results: Array, first_row: int = 0) -> None:
    """Write the best threshold of each row, and its SURE. The operands are sigma and the greatest threshold allowed."""
    sigma, max_threshold = operands
    kept = np.empty(z.shape[1] + FEW)
    counts = np.empty(2 * wanted_bins(z.shape[1], False) + FEW + LANES + BATCH, np.uint32)  # then a batch's bin numbers
    for row in range(len(z)):
        own_sigma, own_max = row_operand(sigma, first_row + row), row_operand(max_threshold, first_row + row)
        results[row, 0], results[row, 1] = _search(z[row], own_sigma, own_max, kept, counts)


# The steps of the same search on a vector that is read in blocks, which Python calls.
lay_window = kernel(lay_bins)
prune_bins = kernel(prune)
