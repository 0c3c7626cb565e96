"""The SURE-optimal threshold of a vector with one sigma: count, prune, and sweep what survives.

That is two passes unless more survives than can be held. Then the survivors are tallied in finer bins, whose greatest
values are exact candidates, and the bins that may still hold a better one become the cells to look into.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastnmm._engine.vectors import Passes, Search
from fastnmm._kernels.cpu.means import sure
from fastnmm._kernels.cpu.means.windows import COUNT, GREATEST, LEAST
from fastnmm._kernels.cuda import searches as cuda
from fastnmm._kernels.formulas.searches import best_of_sorted
from fastnmm._means.searches.passes import CountEvenly, Tallied, Tally
from fastnmm._types import Array

FIRST_BINS = 1 << 16  # at most: their counts stay in the second-level cache
FINER_BINS = 8  # times as many as the first, at most
FEWEST_FINER_BINS = 4096  # fewer would make a pass no cheaper
ROUNDING = 1e-13  # of nσ²: what may be lost from a bound, and a tenth of the promised tolerance


class Candidate(NamedTuple):
    """The lesser of two is the better, and in a tie the one with the smaller threshold."""

    excess: float
    threshold: float


class _Cells(NamedTuple):
    """Disjoint intervals [low, high) in increasing order, and how many magnitudes each holds."""

    low: Array
    high: Array
    sizes: Array

    def after(self, count: int) -> "_Cells":
        return _Cells(*(field[count:] for field in self))

    def followed_by(self, others: "_Cells") -> "_Cells":
        return _Cells(*map(np.concatenate, zip(self, others, strict=True)))

    def subdivided(self, bins: float) -> Array:
        """Return the edges of about so many bins that cover the cells, finer where they hold more."""
        parts = np.maximum(self.sizes * (bins / self.sizes.sum()), 2).astype(np.int64)
        cell = np.repeat(np.arange(parts.size), parts)
        first_part = np.cumsum(parts) - parts
        share = (np.arange(cell.size) - first_part[cell]) / parts[cell]
        widths = np.minimum(self.high, np.finfo(float).max) - self.low
        return np.union1d(self.low[cell] + widths[cell] * share, self.high)

    def keeping_first(self, count: int, unit: float) -> Tally:
        edges = np.union1d(self.low[:count], self.high[:count])
        return Tally(edges, np.isin(edges, self.high[:count]), unit)

    def narrowed_to(self, table: Array, promising: Array) -> "_Cells":
        """Return the promising bins of a tally, less those that lie between cells."""
        cell = np.searchsorted(self.high, table[:, GREATEST], "right").clip(max=self.low.size - 1)
        bins = table[promising & (table[:, LEAST] >= self.low[cell])]
        return _Cells(bins[:, LEAST], np.nextafter(bins[:, GREATEST], math.inf), bins[:, COUNT])


def _judge(tally: Tally, tallied: Tallied, n: int, sigma: float) -> tuple[Candidate, Array]:
    """Return the best candidate in a tally, and a lower bound on the excess at the untried values of each bin."""
    kept = np.concatenate(tallied.kept)
    tallied.kept.clear()
    if tally.edges.size == 2 and kept.size:
        kept = kept[: sure.narrow_tally(tallied.table, kept, n, sigma)]
    kept.sort()
    bounds = np.full(len(tallied.table), math.inf)
    return Candidate(*sure.judge_tally(tallied.table, tally.keep, kept, n, sigma, bounds)), bounds


def _in_passes(n: int, capacity: int, sigma: float, max_threshold: float) -> Passes:
    wanted = min(math.isqrt(n), FIRST_BINS)
    unit, limit, width, bins = sure.first_bins(n, sigma, max_threshold, wanted)
    counts = yield CountEvenly(width, bins)
    if counts[-1]:
        return math.nan, math.nan

    first, stop = sure.prune_first(counts, width, bins, n, sigma)
    surviving = counts[first:stop].sum()
    cells = _Cells(np.array([first * width]), np.array([min(stop * width, limit)]), np.array([surviving]))
    # Near an ordinary minimum, survivors fall at least as the root of the bin width. More bins only swell summaries.
    finer_bins = max(4 * (stop - first) * (surviving / capacity) ** 2, FEWEST_FINER_BINS)
    total_variance = n * (sigma * unit) ** 2
    best = Candidate(excess=0.0, threshold=0.0)
    survived_before = math.inf

    while surviving := cells.sizes.sum():
        # Finer bins no longer help where SURE is flat. What is left is then swept, as much as can be held at a time.
        if cells.sizes.max() > capacity or capacity < surviving < survived_before / 2:
            tally = Tally.keeping_none(cells.subdivided(min(finer_bins, FINER_BINS * wanted)), unit)
            taken = cells.sizes.size
            survived_before = surviving
            finer_bins = math.inf
        else:
            taken = int(np.searchsorted(np.cumsum(cells.sizes), capacity, "right"))
            tally = cells.keeping_first(taken, unit)
            survived_before = 0

        tallied = yield tally
        candidate, bounds = _judge(tally, tallied, n, sigma)
        best = min(best, candidate)
        promising = bounds <= best.excess + ROUNDING * total_variance
        cells = cells.narrowed_to(tallied.table, promising).followed_by(cells.after(taken))
    return best.threshold, (total_variance + best.excess) / unit / unit


# Its operands are sigma and the greatest threshold allowed, and its results the threshold and its SURE.
BEST_THRESHOLD = Search(
    sure.search_rows, _in_passes, results=2, whole_on_gpu=functools.partial(cuda.search_rows, best_of_sorted)
)
