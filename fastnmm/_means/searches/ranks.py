"""Searches by rank: the median magnitude, and the step-up rule of the false discovery rate."""

import functools
import math
from typing import Any

import numpy as np

from fastnmm._engine.vectors import Passes, Search
from fastnmm._kernels.cpu.means import ranks
from fastnmm._kernels.cpu.means.windows import COUNT, GREATEST, LEAST, SQUARES
from fastnmm._kernels.cuda import searches as cuda
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS
from fastnmm._kernels.formulas.searches import median_of_sorted, midpoint, step_up_of_sorted
from fastnmm._means.searches.passes import CountByBits, Tally
from fastnmm._types import Array

FIRST_SHIFT = MANTISSA_BITS - 5  # 32 bins an octave, which makes 2¹⁶ for all floats
FIRST_INFINITE_BIN = 0x7FF << (MANTISSA_BITS - FIRST_SHIFT)
FINER_BINS = 1 << 16
RANKS_A_PASS = 1 << 14  # that many consecutive ones are tried, and as many spread over the rest


def _median_in_passes(n: int, capacity: int) -> Passes:
    """Find the median. Magnitudes order as their bits do, so windows are ranges of integers, at any scale."""
    middle_ranks = np.array([(n - 1) // 2, n // 2])
    counts = yield CountByBits(FIRST_SHIFT)
    if counts[FIRST_INFINITE_BIN:].any():
        return (math.nan,)
    first, last = np.searchsorted(np.cumsum(counts), middle_ranks, "right")
    low = int(first) << FIRST_SHIFT
    high = int(last + 1) << FIRST_SHIFT
    size = counts[first : last + 1].sum()

    while size > capacity:
        step = -(-(high - low) // FINER_BINS)
        edges = np.append(low + np.arange(0, high - low, step), high)
        table, _ = yield Tally.keeping_none(edges.view(np.float64))
        first, last = np.searchsorted(np.cumsum(table[:, COUNT]), middle_ranks, "right")
        if first < last or table[first, LEAST] == table[first, GREATEST]:
            return (midpoint(float(table[first, GREATEST]), float(table[last, LEAST])),)
        low = int(table[first, LEAST].view(np.int64))
        high = int(table[first, GREATEST].view(np.int64)) + 1
        size = table[first, COUNT]

    table, kept = yield Tally(np.array([low, high]).view(np.float64), keep=np.array([False, True]))
    lower, upper = (middle_ranks - int(table[0, COUNT])).tolist()
    return (ranks.middle_of_kept(np.concatenate(kept), lower, upper),)


def _cut_offs(rank: Array, n: int, q: float) -> Array:
    """Return the magnitude, in sigmas, that the value of each rank from the top must reach."""
    from scipy.special import ndtri

    return np.asarray(-ndtri(q * rank / (2 * n)))


def _step_up_whole(z: Array, operands: tuple[Any, Any], results: Array) -> None:
    sigma, q = operands
    n = z.shape[1]
    ranks.step_up_rows(z, sigma, _cut_offs(np.arange(n, 0, -1), n, np.ravel(q)[0]), results)


def _step_up_on_gpu(z: Array, operands: tuple[Any, float], results: Array) -> None:
    sigma, q = operands
    n = z.shape[1]
    cuda.search_rows(step_up_of_sorted, z, (sigma,), results, constants=(_cut_offs(np.arange(n, 0, -1), n, q),))


def _step_up_in_passes(n: int, capacity: int, sigma: float, q: float) -> Passes:
    """Rule out ranks from the top: k cannot qualify if fewer than k magnitudes reach the cut-off of a later rank."""
    top = n
    while True:
        consecutive = np.arange(top, max(top - RANKS_A_PASS, 0), -1)
        spread = np.geomspace(1, consecutive[-1], RANKS_A_PASS).round().astype(np.int64)
        tried = np.union1d(consecutive, spread)[::-1]
        cut_offs = sigma * _cut_offs(tried, n, q)
        table, _ = yield Tally.keeping_none(cut_offs)
        if math.isnan(table[0, SQUARES]):
            return (math.nan,)

        reaching = n - np.cumsum(table[:, COUNT])
        possible = np.minimum(tried, reaching)
        (open_ranks,) = np.nonzero(possible > np.append(tried[1:], 0))
        if not open_ranks.size:
            return (cut_offs[-1],)
        highest = open_ranks[0]
        top = int(possible[highest])
        if top == tried[highest]:
            return (cut_offs[highest],)


MEDIAN = Search(
    ranks.median_rows, _median_in_passes, whole_on_gpu=functools.partial(cuda.search_rows, median_of_sorted)
)
# Its operands are sigma and the rate.
STEP_UP = Search(_step_up_whole, _step_up_in_passes, whole_on_gpu=_step_up_on_gpu)
