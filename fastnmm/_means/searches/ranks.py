"""Searches by rank: the median magnitude, and the step-up rule of the false discovery rate."""

import functools
import math
from collections.abc import Generator
from typing import Any

import numpy as np

from fastnmm._engine.vectors import Block, Passes, Reduction, Search
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS
from fastnmm._kernels.formulas.searches import from_bits, midpoint, to_bits
from fastnmm._means.searches.passes import FEW, Count, Sift, Sifted, search_rows
from fastnmm._types import Array

FIRST_SHIFT = MANTISSA_BITS - 5  # 32 bins an octave, which makes 2¹⁶ for all floats
FIRST_INFINITE_BIN = 0x7FF << (MANTISSA_BITS - FIRST_SHIFT)
FINER_BITS = 12  # by which each later count narrows the window
RANKS_A_PASS = 1 << 14  # that many consecutive ones are tried, and as many spread over the rest


def _over(held: Sifted | None, reduction: Reduction) -> Generator[Reduction, Any, Any]:
    """Return the summary of the values that are held, or of the whole vector if none are."""
    if held is None:
        return (yield reduction)
    return reduction.summarise(held.blocks())


def _bin(origin: int, shift: int, number: int, room: int) -> Sift:
    low = origin + (number << shift)
    return Sift(from_bits(low), from_bits(min(low + (1 << shift), to_bits(math.inf))), room)


def _median_in_passes(n: int, capacity: int) -> Passes:
    """Find the median. Magnitudes order as their bits do, so windows are ranges of integers, at any scale."""
    ranks = np.array([(n - 1) // 2, n // 2])  # among the values that were last counted
    origin, shift, bins = 0, FIRST_SHIFT, 1 << (63 - FIRST_SHIFT)
    held: Sifted | None = None
    while True:
        counts = yield from _over(held, Count("by_bits", (origin, shift, bins), bins))
        if counts[FIRST_INFINITE_BIN:].any():  # only the first count has so many bins
            return (math.nan,)

        reached = np.cumsum(counts)
        first, last = np.searchsorted(reached, ranks, "right").tolist()
        if first < last:
            lower = yield from _over(held, _bin(origin, shift, first, 0))
            upper = yield from _over(held, _bin(origin, shift, last, 0))
            return (midpoint(lower.extent[1], upper.extent[0]),)

        size = int(counts[first])
        ranks -= reached[first] - size
        sifted = yield from _over(held, _bin(origin, shift, first, size if size <= capacity else 0))
        least, greatest = sifted.extent
        if least == greatest:
            return (least,)
        if size <= min(FEW, capacity):
            return (midpoint(*np.sort(sifted.on_host()[0])[ranks].tolist()),)

        held = sifted if size <= capacity else None
        origin, span = to_bits(least), to_bits(greatest) - to_bits(least)
        shift = max(span.bit_length() - FINER_BITS, 0)
        bins = (span >> shift) + 1


def _cut_offs(rank: Array, n: int, q: float) -> Array:
    """Return the magnitude, in sigmas, that the value of each rank from the top must reach."""
    from scipy.special import ndtri

    return np.asarray(-ndtri(q * rank / (2 * n)))


def _step_ups(block: Block, results: Array, workers: int | None) -> None:
    sigma, q = block.operands
    n = block.values.shape[1]
    cut_offs = _cut_offs(np.arange(n, 0, -1), n, np.ravel(q)[0])
    search_rows("step_ups", Block(block.values, (sigma, cut_offs)), results, workers)


def _step_up_in_passes(n: int, capacity: int, sigma: float, q: float) -> Passes:
    """Rule out ranks from the top: k cannot qualify if fewer than k magnitudes reach the cut-off of a later rank."""
    top = n
    while True:
        consecutive = np.arange(top, max(top - RANKS_A_PASS, 0), -1)
        spread = np.geomspace(1, consecutive[-1], RANKS_A_PASS).round().astype(np.int64)
        tried = np.union1d(consecutive, spread)[::-1]
        cut_offs = sigma * _cut_offs(tried, n, q)
        counts = yield Count("below_edges", (cut_offs,), cut_offs.size)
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


MEDIAN = Search(functools.partial(search_rows, "medians"), _median_in_passes)
STEP_UP = Search(_step_ups, _step_up_in_passes)  # whose operands are sigma and the rate
