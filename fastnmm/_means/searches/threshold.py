"""The SURE-optimal threshold: bin the magnitudes, prune the bins, and keep what survives; again on that; and sweep.

With one sigma, counts are enough to prune by. With a sigma for each element, each bin is *weighed*: its squares and
variances are added up too. Either way the vector is read twice, unless more survives than can be held. Then the
surviving window is weighed in finer bins or, where that does not help, cut into windows that can each be held.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fastnmm._engine.vectors import Passes, Reduction, Search
from fastnmm._kernels.cpu.means import sure, weighted
from fastnmm._kernels.formulas import searches as formulas
from fastnmm._kernels.formulas.searches import ALL_VARIANCES, COUNT, INSIDE_VARIANCES, SQUARES, SUMS, VARIANCES, Bins
from fastnmm._means.searches.passes import FEW, CountEvenly, Sift, Sifted, Together, Weigh, Weighed, search_rows
from fastnmm._types import Array, Floats, Integers

TIE = 2.0**-49  # a relative distance: twice that of the narrowest bins


class _Candidate(NamedTuple):
    """The lesser of two is the better, and in a tie the one with the smaller threshold."""

    excess: float
    threshold: float


class _Window(NamedTuple):
    """The magnitudes in [low, high): how many there are, and a lower bound on the excess at any of them."""

    low: float
    high: float
    size: float
    bound: float = -math.inf
    fills_one_bin: bool = False  # so that its values may all be equal


def _is_tie(sifted: Sifted) -> bool:
    """Say whether the values are too close for bins to part. The greatest is then the best of them, to rounding."""
    least, greatest = sifted.extent
    return 0 <= greatest - least <= max(greatest * TIE, formulas.LEAST_NORMAL)


def _extent(sifted: Sifted) -> _Window:
    least, greatest = sifted.extent
    return _Window(least, math.nextafter(greatest, math.inf), sifted.size)


def _of_bins(within: _Window, bins: Bins, first: int, counts: Array, bound: float = -math.inf) -> _Window:
    """Return the window of some consecutive bins, from the first one's number and their counts."""
    origin, width, _ = bins
    low = max(float(origin + first) * width, within.low)
    high = min(float(origin + first + counts.size) * width, within.high)
    return _Window(low, high, int(counts.sum()), bound, np.count_nonzero(counts) == 1)


@dataclass
class _Vector:
    """What is known of a vector before it is read. The sums that are passed round as `below` are in `unit`s."""

    n: int
    sigma: float  # the largest, if they vary
    has_sigmas: bool
    unit: float

    def with_variances(self, sums: Floats) -> Floats:
        """Return the SUMS of a pass, which has added up no variances if they are all alike."""
        sums = sums[..., :SUMS].copy()
        if not self.has_sigmas:
            sums[..., VARIANCES] = sums[..., COUNT] * (self.sigma * self.unit) ** 2
        return sums

    def sift(self, window: _Window, room: float) -> Sift:
        return Sift(window.low, window.high, int(room), self.unit, self.has_sigmas)

    def next_reading(self, windows: list[_Window], most: int) -> tuple[dict[_Window, Reduction], list[_Window]]:
        """Return a pass for each window that the next reading looks into, and the windows that must wait for room."""
        planned: dict[_Window, Reduction] = {}
        waiting = []
        room: float = most
        for window in sorted(windows, key=lambda window: window.bound):
            if window.size <= room:
                planned[window] = self.sift(window, window.size)
                room -= window.size
            elif window.size <= most:
                waiting.append(window)
            elif window.fills_one_bin:
                planned[window] = self.sift(window, 0)
            else:  # only the first weighing is of ordinary data, which needs few bins
                wanted = 2 * math.isqrt(self.n) if window.size == math.inf else self.n
                planned[window] = Weigh(window.low, window.high, wanted, self.unit)
        return planned, waiting

    def pruned_by_counts(self, window: _Window, bins: Bins, counts: Integers, below: float) -> _Window:
        """Return the part of a window that may hold the best threshold."""
        first, stop = sure.prune_bins(counts, *bins, self.n - int(below), self.n, self.sigma)
        return _of_bins(window, bins, first, counts[first:stop])

    def pruned_by_weights(self, window: _Window, weighed: Weighed, below: Floats, most: float) -> list[_Window]:
        """Return windows that cover the bins which may hold it. Unless they thin out well, none holds over `most`."""
        origin, width, count = weighed.bins
        table = self.with_variances(weighed.table)
        bounds = np.empty(count)
        ceiling = weighted.bound_bins(table, origin, width, below + table[count], self.n, self.unit, bounds)
        bounds -= weighed.rounding
        (open_bins,) = np.nonzero(bounds <= ceiling + weighed.rounding)
        before = np.append(0, np.cumsum(table[:count, COUNT]))
        if open_bins.size and before[open_bins[-1] + 1] - before[open_bins[0]] < window.size / 2:
            most = math.inf

        windows = []
        while open_bins.size:
            taken = max(int(np.searchsorted(before[open_bins + 1], before[open_bins[0]] + most, "right")), 1)
            own = slice(open_bins[0], open_bins[taken - 1] + 1)
            windows.append(_of_bins(window, weighed.bins, own.start, table[own, COUNT], bounds[own].min()))
            open_bins = open_bins[taken:]
        return windows

    def best_held(self, sifted: Sifted) -> _Candidate:
        """Return the best of the values that a pass has kept, which are thinned out where they lie."""
        below = self.with_variances(sifted.sums)
        while sifted.size > FEW and not _is_tie(sifted):
            window, blocks = _extent(sifted), sifted.blocks()
            if self.has_sigmas:
                weighed = Weigh(window.low, window.high, 2 * math.isqrt(sifted.size), self.unit).summarise(blocks)
                (window,) = self.pruned_by_weights(window, weighed, below, math.inf) or [_Window(0.0, 0.0, 0)]
            else:
                bins, counts = CountEvenly(window.low, window.high, sifted.size).summarise(blocks)
                window = self.pruned_by_counts(window, bins, counts, below[COUNT])
            if window.size > sure.STALLED * sifted.size:
                break
            sifted = self.sift(window, window.size).summarise(blocks)
            below += self.with_variances(sifted.sums)
        return self.at_tie(sifted, below) if _is_tie(sifted) else self.swept(sifted.on_host(), below)

    def swept(self, kept: Floats, below: Floats) -> _Candidate:
        if not self.has_sigmas:
            ordered = np.sort(kept[0])
            count, squares = int(below[COUNT]), below[SQUARES]
            return _Candidate(*sure.sweep_sorted(ordered, 0, ordered.size, count, squares, self.n, self.sigma))
        ordered = kept.take(np.argsort(kept[0]), axis=1)
        return _Candidate(*weighted.sweep(ordered, ordered.shape[1], self.n, self.unit, below))

    def at_tie(self, sifted: Sifted, below: Floats) -> _Candidate:
        _, value = sifted.extent
        variances = sifted.sums[INSIDE_VARIANCES] if self.has_sigmas else sifted.size * (self.sigma * self.unit) ** 2
        height = below[SQUARES] - 2 * (below[VARIANCES] + variances)
        return _Candidate(float(formulas.excess_at(height, self.n - below[COUNT], (value * self.unit) ** 2)), value)


def _in_passes(has_sigmas: bool, n: int, capacity: int, sigma: float, max_threshold: float) -> Passes:
    unit, limit = formulas.unit_for(sigma), formulas.search_limit(n, sigma, max_threshold)
    vector = _Vector(n, sigma, has_sigmas, unit)
    most = capacity // 2 if has_sigmas else capacity
    windows = [_Window(0.0, limit, size=math.inf)]
    if not has_sigmas:
        bins, counts = yield CountEvenly(0.0, limit, n)
        if counts[-1]:
            return math.nan, math.nan
        windows = [vector.pruned_by_counts(windows[0], bins, counts, 0)]

    best = _Candidate(excess=0.0, threshold=0.0)
    total_variance = None if has_sigmas else n * (sigma * unit) ** 2
    while windows := [window for window in windows if window.size and window.bound <= best.excess]:
        planned, windows = vector.next_reading(windows, most)
        passes = list(planned.values())
        summaries = (yield Together(passes)) if len(passes) > 1 else [(yield passes[0])]
        for window, summary in zip(planned, summaries, strict=True):
            if isinstance(summary, Weighed):
                if math.isnan(summary.rounding):
                    return math.nan, math.nan
                windows += vector.pruned_by_weights(window, summary, np.zeros(SUMS), most)
                continue
            total_variance = float(summary.sums[ALL_VARIANCES]) if has_sigmas else total_variance
            if window.size <= most or _is_tie(summary):
                best = min(best, vector.best_held(summary))
            else:
                windows.append(_extent(summary))
        del summaries, summary  # what they hold, before more is kept

    if total_variance is None:
        sifted = yield vector.sift(_Window(0.0, 0.0, 0), 0)
        total_variance = float(sifted.sums[ALL_VARIANCES])
    return best.threshold, (total_variance + best.excess) / unit / unit


# The operands are the largest sigma and the greatest threshold allowed, and the results the threshold and its SURE.
# Sigmas for each element come alongside.
WITH_ONE_SIGMA = Search(partial(search_rows, "best_thresholds"), partial(_in_passes, False), results=2)
WITH_A_SIGMA_EACH = Search(partial(search_rows, "best_weighted_thresholds"), partial(_in_passes, True), results=2)
