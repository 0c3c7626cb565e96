"""Searches by rank: the median magnitude, and the step-up rule of the false discovery rate."""

import math

import numpy as np

from fastnmm._engine.vectors import Block, Passes, Search
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS
from fastnmm._kernels.formulas.searches import from_bits, midpoint, to_bits
from fastnmm._means.searches.passes import FEW, CountBelowEdges, CountByBits, Sift, Sifted, over
from fastnmm._types import Array

FIRST_SHIFT = MANTISSA_BITS - 5  # 32 bins an octave, which makes 2¹⁶ for all floats
FIRST_INFINITE_BIN = 0x7FF << (MANTISSA_BITS - FIRST_SHIFT)
FINER_BITS = 12  # by which each later count narrows the window
RANKS_A_PASS = 1 << 14  # that many consecutive ones are tried, and as many spread over the rest


def _bin(binning: CountByBits, number: int, room: int) -> Sift:
    low = binning.origin + (number << binning.shift)
    return Sift(from_bits(low), from_bits(min(low + (1 << binning.shift), to_bits(math.inf))), room)


def _median_in_passes(n: int, capacity: int) -> Passes:
    """Find the median. Magnitudes order as their bits do, so windows are ranges of integers, at any scale."""
    ranks = np.array([(n - 1) // 2, n // 2])  # among the values that were last counted
    binning = CountByBits(0, FIRST_SHIFT, 1 << (63 - FIRST_SHIFT))
    counts = yield binning
    if counts[FIRST_INFINITE_BIN:].any():
        return (math.nan,)

    held: Sifted | None = None
    while True:
        reached = np.cumsum(counts)
        first, last = np.searchsorted(reached, ranks, "right").tolist()
        if first < last:
            lower = yield from over(held, _bin(binning, first, 0))
            upper = yield from over(held, _bin(binning, last, 0))
            return (midpoint(lower.extent[1], upper.extent[0]),)

        size = int(counts[first])
        ranks -= reached[first] - size
        sifted = yield from over(held, _bin(binning, first, size if size <= capacity else 0))
        least, greatest = sifted.extent
        if least == greatest:
            return (least,)
        if size <= min(FEW, capacity):
            return (midpoint(*np.sort(sifted.on_host()[0])[ranks].tolist()),)

        held = sifted if size <= capacity else None
        span = to_bits(greatest) - to_bits(least)
        shift = max(span.bit_length() - FINER_BITS, 0)
        binning = CountByBits(to_bits(least), shift, (span >> shift) + 1)
        counts = yield from over(held, binning)


def _medians(block: Block, results: Array) -> None:
    block.kernels.searches.medians(block.values, block.operands, results)


def _cut_offs(rank: Array, n: int, q: float) -> Array:
    """Return the magnitude, in sigmas, that the value of each rank from the top must reach."""
    from scipy.special import ndtri

    return np.asarray(-ndtri(q * rank / (2 * n)))


def _step_ups(block: Block, results: Array) -> None:
    sigma, q = block.operands
    n = block.values.shape[1]
    cut_offs = _cut_offs(np.arange(n, 0, -1), n, np.ravel(q)[0])
    block.kernels.searches.step_ups(block.values, sigma, cut_offs, results)


def _step_up_in_passes(n: int, capacity: int, sigma: float, q: float) -> Passes:
    """Rule out ranks from the top: k cannot qualify if fewer than k magnitudes reach the cut-off of a later rank."""
    top = n
    while True:
        consecutive = np.arange(top, max(top - RANKS_A_PASS, 0), -1)
        spread = np.geomspace(1, consecutive[-1], RANKS_A_PASS).round().astype(np.int64)
        tried = np.union1d(consecutive, spread)[::-1]
        cut_offs = sigma * _cut_offs(tried, n, q)
        counts = yield CountBelowEdges(cut_offs)
        if counts[-1]:
            return (math.nan,)

        reaching = n - np.cumsum(counts[:-1])
        possible = np.minimum(tried, reaching)
        (open_ranks,) = np.nonzero(possible > np.append(tried[1:], 0))
        if not open_ranks.size:
            return (cut_offs[-1],)
        highest = open_ranks[0]
        top = int(possible[highest])
        if top == tried[highest]:
            return (cut_offs[highest],)


MEDIAN = Search(_medians, _median_in_passes)
STEP_UP = Search(_step_ups, _step_up_in_passes)  # whose operands are sigma and the rate
