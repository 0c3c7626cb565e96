"""The SURE-optimal threshold of a vector with a sigma for each element: weigh in bins, prune, and sweep what survives.

That is two passes unless more survives than can be held. Then the surviving window is weighed again in finer bins, or,
where that does not help, cut into windows that are each small enough to hold.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.vectors import Block, Passes, Search
from fastnmm._kernels.cpu.means import sure, weighted
from fastnmm._kernels.cpu.means.weighted import ALL_VARIANCES, COUNT, SPARE, SQUARES, SUMS, VARIANCES, WITH_ERRORS
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cuda import searches as cuda
from fastnmm._kernels.formulas.searches import LEAST_NORMAL, weighted_best_of_sorted
from fastnmm._means.searches.equal import Candidate
from fastnmm._means.searches.passes import room_to_keep
from fastnmm._types import Array

MOST_BINS = 1 << 13  # up to twice as many are used, which fill half of a second-level cache
TIE = 2.0**-49  # a relative distance: twice that of the narrowest bins


class _Window(NamedTuple):
    """The magnitudes in [low, high): how many there are, and a lower bound on the excess at any of them."""

    low: float
    high: float
    size: float
    bound: float


class _Weighed(NamedTuple):
    table: Array
    least: float
    greatest: float  # NaN unless all values are finite

    @property
    def is_tie(self) -> bool:
        """Say whether the values are too close for bins to part. The greatest is then the best of them, to rounding."""
        return 0 <= self.greatest - self.least <= max(self.greatest * TIE, LEAST_NORMAL)


class _Sifted(NamedTuple):
    below: Array
    kept: list[Array]


def _pairs(block: Block) -> tuple[Array, Array]:
    """Return the values and the sigmas of a block."""
    (sigmas,) = block.operands
    if sigmas.shape != block.values.shape:  # a chunk may lie across the one axis along which sigma varies
        sigmas = np.full(block.values.shape, sigmas)
        sigmas.setflags(write=False)
    return block.values[0], sigmas[0]


@dataclass
class _Weigh:
    """The sums of each bin of a window, and the extent of its magnitudes."""

    window: _Window
    wanted: int
    unit: float

    def layout(self) -> tuple[float, float, int]:
        return sure.lay_window(self.window.low, self.window.high, self.wanted)

    def summarise(self, blocks: Iterable[Block]) -> _Weighed:
        _, _, bins = self.layout()
        table = np.zeros((bins + SPARE, SUMS))
        low, high = self.window.low, self.window.high
        extents = np.array(
            [weighted.weigh(*_pairs(block), low, high, self.wanted, self.unit, table) for block in blocks]
        )
        return _Weighed(table, extents[:, 0].min(), extents[:, 1].max())

    def summarise_on_gpu(self, blocks: Iterable[Block]) -> _Weighed:
        origin, width, bins = self.layout()
        with np.errstate(over="ignore"):
            edges = np.clip((origin + np.arange(bins + 1)) * width, self.window.low, self.window.high)
        weighed = _Weighed(np.zeros((bins + SPARE, SUMS)), math.inf, 0.0)
        for block in blocks:
            for sums, least, greatest in cuda.weigh(*_pairs(block), edges, self.unit):
                table = np.zeros_like(weighed.table)
                table[: bins + 1, [COUNT, SQUARES, VARIANCES]] = np.roll(sums, -1, axis=0)  # what lies below comes last
                weighed = self.merge(weighed, _Weighed(table, least, greatest))
        return weighed

    @np.errstate(over="ignore")  # in the rows of what lies above the window, which nothing reads
    def merge(self, first: _Weighed, second: _Weighed) -> _Weighed:
        table = np.add(first.table, second.table, out=first.table)
        return _Weighed(table, min(first.least, second.least), np.maximum(first.greatest, second.greatest))


@dataclass
class _Sift:
    """The pairs in [low, high), and accurate sums of the others."""

    low: float
    high: float
    unit: float

    def summarise(self, blocks: Iterable[Block]) -> _Sifted:
        below = np.zeros(WITH_ERRORS)
        kept = []
        for values, sigmas in map(_pairs, blocks):
            room = np.empty((2, room_to_keep(values.size)))
            while values.size:
                read, size = weighted.sift(values, sigmas, self.low, self.high, self.unit, below, room)
                kept.append(room[:, :size].copy())
                values = values[read:]
                sigmas = sigmas[read:]
        return _Sifted(below, kept)

    def summarise_on_gpu(self, blocks: Iterable[Block]) -> _Sifted:
        below = np.zeros(WITH_ERRORS)
        kept = []
        for values, sigmas in map(_pairs, blocks):
            below[VARIANCES] += cuda.variance_below(values, sigmas, self.low, self.unit)
            below[ALL_VARIANCES] += cuda.variance_below(values, sigmas, math.inf, self.unit)
            for sifted in cuda.sift(values, self.low, self.high, self.unit):
                below[[COUNT, SQUARES]] += sifted.below, sifted.squares
                kept.append(np.abs([gpu.to_host(array[sifted.inside]) for array in (values, sigmas)]))
        return _Sifted(below, kept)

    def merge(self, first: _Sifted, second: _Sifted) -> _Sifted:
        first.kept.extend(second.kept)
        return _Sifted(first.below + second.below, first.kept)


def _survivors(weigh: _Weigh, table: Array, n: int, most_pairs: int) -> list[_Window]:
    """Return windows that cover the bins which may hold the best threshold."""
    origin, width, bins = weigh.layout()
    below = table[bins : bins + LANES].sum(axis=0)
    bounds = np.empty(bins)
    ceiling = weighted.bound_bins(table, origin, width, below, n, weigh.unit, bounds)
    (open_bins,) = np.nonzero(bounds <= ceiling)
    before = np.append(0, np.cumsum(table[:bins, COUNT]))

    def window(first: int, stop: int) -> _Window:
        low = max(float(origin + first) * width, weigh.window.low)
        high = min(float(origin + stop) * width, weigh.window.high)
        return _Window(low, high, before[stop] - before[first], bounds[first:stop].min())

    if open_bins.size and (together := window(open_bins[0], open_bins[-1] + 1)).size < weigh.window.size / 2:
        return [together]

    windows = []
    while open_bins.size:
        fitting = np.searchsorted(before[open_bins + 1], before[open_bins[0]] + most_pairs, "right")
        taken = max(int(fitting), 1)
        windows.append(window(open_bins[0], open_bins[taken - 1] + 1))
        open_bins = open_bins[taken:]
    return windows


def _best_kept(sifted: _Sifted, n: int, unit: float) -> Candidate:
    kept = np.concatenate(sifted.kept, axis=1)
    sifted.kept.clear()
    below = sifted.below.copy()
    size = weighted.narrow(kept, kept.shape[1], n, unit, below)
    ordered = kept.take(np.argsort(kept[0, :size]), axis=1)
    return Candidate(*weighted.sweep(ordered, size, n, unit, below))


def _at_tie(value: float, up_to_it: Array, n: int, unit: float) -> Candidate:
    excess = up_to_it[SQUARES] + (n - up_to_it[COUNT]) * (value * unit) ** 2 - 2 * up_to_it[VARIANCES]
    return Candidate(float(excess), value)


def _in_passes(n: int, capacity: int, largest_sigma: float, max_threshold: float) -> Passes:
    wanted = min(math.isqrt(n), MOST_BINS)
    unit, limit, _, _ = sure.first_bins(n, largest_sigma, max_threshold, wanted)
    most_pairs = capacity // 2
    best = Candidate(excess=0.0, threshold=0.0)
    sifted = None

    windows = [_Window(0.0, limit, size=math.inf, bound=-math.inf)]
    while windows:
        window = windows.pop()
        if window.bound > best.excess:
            continue
        if window.size <= most_pairs:
            sifted = yield _Sift(window.low, window.high, unit)
            best = min(best, _best_kept(sifted, n, unit))
            continue

        weigh = _Weigh(window, wanted, unit)
        weighed = yield weigh
        if math.isnan(weighed.greatest):
            return math.nan, math.nan
        if weighed.is_tie:
            sifted = yield _Sift(window.high, window.high, unit)
            best = min(best, _at_tie(float(weighed.greatest), sifted.below, n, unit))
        else:
            windows += _survivors(weigh, weighed.table, n, most_pairs)

    if sifted is None:
        sifted = yield _Sift(0.0, 0.0, unit)
    return best.threshold, (float(sifted.below[ALL_VARIANCES]) + best.excess) / unit / unit


def _whole_on_gpu(z: Array, operands: tuple[Any, Any, Array], results: Array) -> None:
    largest_sigma, max_threshold, sigmas = operands
    cuda.search_rows(weighted_best_of_sorted, z, (largest_sigma, max_threshold), results, sigmas=sigmas)


# Its operands are the largest sigma and the greatest threshold allowed, with every sigma alongside.
BEST_THRESHOLD = Search(weighted.search_rows, _in_passes, results=2, whole_on_gpu=_whole_on_gpu)
