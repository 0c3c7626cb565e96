"""The SURE-optimal threshold: bin the magnitudes, prune the bins, and keep what survives; again on that; and sweep.

With one sigma, counts are enough to prune by. With a sigma for each element, each bin is *weighed*: its squares and
variances are added up too. Either way the vector is read twice, unless more survives than can be held. Then the
surviving window is weighed in finer bins or, where that does not help, cut into windows that can each be held.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine.vectors import Passes, Reduction, Search
from fastnmm._kernels.cpu.means import sure, weighted
from fastnmm._kernels.cpu.means.windows import wanted_bins
from fastnmm._kernels.formulas import searches as formulas
from fastnmm._kernels.formulas.searches import ALL_VARIANCES, COUNT, INSIDE_VARIANCES, SQUARES, SUMS, VARIANCES, Bins
from fastnmm._means.searches import passes
from fastnmm._means.searches.passes import FEW, NO_SIGMAS, CountEvenly, Sift, Sifted, Weigh, Weighed, search_rows
from fastnmm._types import Array, Floats, Integers, Team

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

    @property
    def known(self) -> weighted.Known:
        return self.n, self.unit, 0.0 if self.has_sigmas else self.sigma

    def sift(self, window: _Window, room: float) -> Sift:
        return Sift(window.low, window.high, int(room), self.unit, self.has_sigmas)

    def next_reading(self, windows: list[_Window], most: int) -> dict[_Window, Reduction]:
        """Return a pass for each window that the next reading looks into. The others must wait for room."""
        planned: dict[_Window, Reduction] = {}
        room: float = most
        for window in sorted(windows, key=lambda window: window.bound):
            if window.size <= room:
                planned[window] = self.sift(window, window.size)
                room -= window.size
            elif window.size > most and window.fills_one_bin:
                planned[window] = self.sift(window, 0)
            elif window.size > most:  # only the first weighing is of ordinary data, which needs few bins
                wanted = wanted_bins(self.n, True) if window.size == math.inf else self.n
                planned[window] = Weigh(window.low, window.high, wanted, self.unit)
        return planned

    def pruned_by_counts(self, window: _Window, bins: Bins, counts: Integers, below: float) -> _Window:
        """Return the part of a window that may hold the best threshold."""
        first, stop = sure.prune_bins(counts, *bins, self.n - int(below), self.n, self.sigma)
        return _of_bins(window, bins, first, counts[first:stop])

    def pruned_by_weights(self, window: _Window, weighed: Weighed, below: Floats, most: float) -> list[_Window]:
        """Return windows that cover the bins which may hold it. Unless they thin out well, none holds over `most`."""
        bins, table, rounding = weighed
        bounds = np.empty(len(table) - 1)
        ceiling = weighted.bound_bins(table, bins, below + table[-1], self.known, bounds)
        bounds -= rounding
        (open_bins,) = np.nonzero(bounds <= ceiling + rounding)
        before = np.append(0, np.cumsum(table[:-1, COUNT]))
        if open_bins.size and before[open_bins[-1] + 1] - before[open_bins[0]] < window.size / 2:
            most = math.inf

        windows = []
        while open_bins.size:
            taken = max(int(np.searchsorted(before[open_bins + 1], before[open_bins[0]] + most, "right")), 1)
            own = slice(open_bins[0], open_bins[taken - 1] + 1)
            windows.append(_of_bins(window, bins, own.start, table[own, COUNT], bounds[own].min()))
            open_bins = open_bins[taken:]
        return windows

    def best_held(self, sifted: Sifted) -> _Candidate:
        """Return the best of the values that a pass has kept. Passes thin them out until the host can take them."""
        below = sifted.sums[:SUMS].copy()
        while sifted.size > FEW and sifted.is_remote and not _is_tie(sifted):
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
            below += sifted.sums[:SUMS]
        if sifted.is_remote and _is_tie(sifted):
            return self.at_tie(sifted, below)

        kept, window = sifted.on_host(), _extent(sifted)
        size = weighted.thin_out(kept, (window.low, window.high, self.unit), self.known, below, sifted.team)
        ordered = kept.take(kept[0, :size].argsort(), axis=1) if self.has_sigmas else np.sort(kept[:, :size])
        return _Candidate(*weighted.sweep(ordered, size, self.known, below))

    def at_tie(self, sifted: Sifted, below: Floats) -> _Candidate:
        _, value = sifted.extent
        variance = 0.0 if self.has_sigmas else (self.sigma * self.unit) ** 2
        variances = below[VARIANCES] + sifted.sums[INSIDE_VARIANCES] + (below[COUNT] + sifted.size) * variance
        height = below[SQUARES] - 2 * variances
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
        planned = vector.next_reading(windows, most)
        windows = [window for window in windows if window not in planned]
        reading = list(planned.values())
        summaries = (yield passes.Together(reading)) if len(reading) > 1 else [(yield reading[0])]
        for window, summary in zip(planned, summaries, strict=True):
            if isinstance(summary, Weighed):
                if math.isnan(summary.rounding):
                    return math.nan, math.nan
                windows += vector.pruned_by_weights(window, summary, np.zeros(SUMS), most)
                continue
            total_variance = float(summary.sums[ALL_VARIANCES]) if has_sigmas else total_variance
            if window.size <= most:
                best = min(best, vector.best_held(summary))
            elif _is_tie(summary):
                best = min(best, vector.at_tie(summary, summary.sums))
            else:
                windows.append(_extent(summary))
        del summaries, summary  # what they hold, before more is kept

    if total_variance is None:
        sifted = yield vector.sift(_Window(0.0, 0.0, 0), 0)
        total_variance = float(sifted.sums[ALL_VARIANCES])
    return best.threshold, (total_variance + best.excess) / unit / unit


def _in_one_call(team: Team, z: Array, sigma: float, max_threshold: float, sigmas: Array = NO_SIGMAS) -> Any:
    return weighted.search(z[0], sigmas[0], sigma, max_threshold, team)


def _search(operation: str, has_sigmas: bool) -> Search:
    return Search(partial(search_rows, operation), partial(_in_passes, has_sigmas), results=2, plain=_in_one_call)


# The operands are the largest sigma and the greatest threshold allowed, and the results the threshold and its SURE.
WITH_ONE_SIGMA = _search("best_thresholds", has_sigmas=False)
WITH_A_SIGMA_EACH = _search("best_weighted_thresholds", has_sigmas=True)  # which come alongside
