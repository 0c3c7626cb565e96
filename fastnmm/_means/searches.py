"""Exact searches of a vector that is too long to hold, as sequences of passes. Each may hold `room` of its values."""

import math

import numpy as np

from fastnmm._engine.blocks import Array
from fastnmm._engine.drivers import Selection
from fastnmm._engine.passes import CountByBits, CountEvenly, Search, Tally
from fastnmm._kernels.means import ranks, sure
from fastnmm._kernels.means.windows import COUNT, GREATEST, LEAST, SQUARES, SQUARES_LOW

BINS = 1 << 16


def _subdivide(low: Array, high: Array, sizes: Array, bins: float) -> Array:
    """The edges of about `bins` bins that cover the cells [low, high), finer where they hold more."""
    parts = np.maximum(sizes * (bins / sizes.sum()), 2).astype(np.int64)
    cell = np.repeat(np.arange(parts.size), parts)
    share = (np.arange(cell.size) - (np.cumsum(parts) - parts)[cell]) / parts[cell]
    return np.union1d(low[cell] + (np.minimum(high, np.finfo(float).max) - low)[cell] * share, high)


def _best_threshold(n: int, room: int, sigma: float, max_threshold: float) -> Search:
    """Count, prune, and sweep what survives.

    That is two passes unless more survives than can be held. Then the survivors are tallied in finer bins, whose
    greatest values are exact candidates, and the bins that may still hold a better one become the cells to look into.
    """
    unit, limit, width, bins = sure.first_bins(n, sigma, max_threshold, min(math.isqrt(n), BINS))
    counts = yield CountEvenly(width, bins)
    if counts[-1]:
        return math.nan, math.nan
    first, stop = sure.prune_first(counts, width, bins, n, sigma)
    low, high = np.array([first * width]), np.array([min(stop * width, limit)])
    sizes, before, best = np.array([counts[first:stop].sum()]), math.inf, (0.0, 0.0)
    # Near an ordinary minimum, survivors fall at least as the root of the bin width. More bins only swell summaries.
    enough = max(4 * (stop - first) * (sizes[0] / room) ** 2, 4096)

    while surviving := sizes.sum():
        # Finer bins no longer help where SURE is flat. What is left is then swept, a roomful at a time.
        if sizes.max() > room or room < surviving < before / 2:
            tally = Tally.keeping_none(_subdivide(low, high, sizes, min(enough, 8 * math.isqrt(n), 8 * BINS)), unit)
            taken, before, enough = sizes.size, surviving, math.inf
        else:
            taken, before = int(np.searchsorted(np.cumsum(sizes), room, "right")), 0
            edges = np.union1d(low[:taken], high[:taken])
            tally = Tally(edges, np.isin(edges, high[:taken]), unit)
        table, kept = yield tally
        kept = np.concatenate(kept)
        if tally.edges.size == 2:
            kept = kept[: sure.narrow_tally(table, kept, n, sigma)] if kept.size else kept
        kept.sort()
        bounds = np.full(len(table), math.inf)
        best = min(best, sure.judge_tally(table, tally.keep, kept, n, sigma, bounds))

        in_cell = table[:, LEAST] >= low[np.searchsorted(high, table[:, GREATEST], "right").clip(max=low.size - 1)]
        cells = table[in_cell & (bounds <= best[0] + 1e-13 * n * (sigma * unit) ** 2)]
        low = np.concatenate([cells[:, LEAST], low[taken:]])
        high = np.concatenate([np.nextafter(cells[:, GREATEST], math.inf), high[taken:]])
        sizes = np.concatenate([cells[:, COUNT], sizes[taken:]])
    return best[1], (n * (sigma * unit) ** 2 + best[0]) / unit / unit


def _median(n: int, room: int) -> Search:
    middle = np.array([(n - 1) // 2, n // 2])
    shift = 47
    counts = yield CountByBits(shift)
    if counts[0x7FF << (52 - shift) :].any():
        return math.nan
    first, last = np.searchsorted(np.cumsum(counts), middle, "right")
    low, high, size = int(first) << shift, int(last + 1) << shift, counts[first : last + 1].sum()
    while size > room:
        edges = np.append(np.arange(0, high - low, -((low - high) // BINS)) + low, high).view(np.float64)
        table, _ = yield Tally.keeping_none(edges)
        first, last = np.searchsorted(np.cumsum(table[:, COUNT]), middle, "right")
        if first < last or table[first, LEAST] == table[first, GREATEST]:
            return ranks.midpoint(float(table[first, GREATEST]), float(table[last, LEAST]))
        low, high = (table[first, [LEAST, GREATEST]].view(np.int64) + np.array([0, 1])).tolist()
        size = table[first, COUNT]
    table, kept = yield Tally(np.array([low, high]).view(np.float64), np.array([False, True]))
    return ranks.middle_of_kept(np.concatenate(kept), *(middle - int(table[0, COUNT])).tolist())


def _fdr_levels(k: Array, n: int, q: float) -> Array:
    from scipy.special import ndtri

    return np.asarray(-ndtri(q * k / (2 * n)))


def _step_up_rows(z: Array, sigma: float | Array, q: float, results: Array) -> None:
    n = z.shape[1]
    ranks.step_up_rows(z, sigma, _fdr_levels(np.arange(n, 0, -1), n, q), results)


def _step_up(n: int, room: int, sigma: float, q: float) -> Search:
    """Rule out ranks from the top: k cannot qualify if fewer than k magnitudes reach the level of a later rank."""
    top = n
    while True:
        dense = np.arange(top, max(top - BINS // 4, 0), -1)
        k = np.union1d(dense, np.geomspace(1, dense[-1], BINS // 4).round().astype(np.int64))[::-1]
        levels = sigma * _fdr_levels(k, n, q)
        table, _ = yield Tally.keeping_none(levels)
        if math.isnan(table[0, SQUARES]):
            return math.nan
        possible = np.minimum(k, n - np.cumsum(table[:, COUNT]))
        (open_ranks,) = np.nonzero(possible > np.append(k[1:], 0))
        if not open_ranks.size:
            return levels[-1]
        top = int(possible[open_ranks[0]])
        if top == k[open_ranks[0]]:
            return levels[open_ranks[0]]


def sure_on_grid(grid: Array) -> Selection:
    """SURE at each of some increasing thresholds, from one pass."""

    def search(n: int, room: int, sigma: float) -> Search:
        table, _ = yield Tally.keeping_none(np.append(0.0, np.nextafter(grid, math.inf)), 1.0)
        with np.errstate(over="ignore", invalid="ignore"):
            below, squares = np.cumsum(table[:, COUNT])[1:], np.cumsum(table[:, SQUARES] + table[:, SQUARES_LOW])[1:]
            return sigma * sigma * (n - 2 * below) + squares + np.where(below < n, (n - below) * grid * grid, 0)

    return Selection(None, search, grid.size)


BEST_THRESHOLD = Selection(sure.search_rows, _best_threshold, fields=2)
MEDIAN = Selection(ranks.median_rows, _median)
STEP_UP = Selection(_step_up_rows, _step_up)
