"""Exact order statistics of magnitudes: the median, and the step-up rule of the false discovery rate."""

import math

import numpy as np

from fastnmm._kernels.compiler import helper
from fastnmm._kernels.cpu.means.windows import BATCH, count_below_edges, count_by_bits, extent, shell_sort, sift
from fastnmm._kernels.cpu.simd.operands import Operands, row_operand
from fastnmm._kernels.cpu.simd.operations import highest_bit, read_only
from fastnmm._kernels.formulas.searches import from_bits, midpoint, to_bits
from fastnmm._types import Array

MOST_BINS = 1 << 12  # up to twice as many are used, and they stay in the first-level cache
FEW = 16  # values that are quicker to sort than to bin again


@helper
def _keep_ranks(
    values: Array, size: int, low: float, high: float, ranks: tuple[int, int], kept: Array, counts: Array
) -> tuple[int, int, float]:
    """Keep the bins that hold two neighbouring ranks. Returns how many are kept and dropped below, and a divide.

    If the ranks lie in different bins, the divide is a magnitude that parts them. Otherwise it is 0.
    """
    origin, span = to_bits(low), to_bits(high) - to_bits(low)
    shift = max(highest_bit(span) - highest_bit(min(size // 4 + 4, MOST_BINS)), 0)
    for j in range((span >> shift) + 1):
        counts[j] = 0
    count_by_bits(values, size, origin, shift, (span >> shift) + 1, counts, counts[-BATCH:])
    first, seen = 0, int(counts[0])
    while seen <= ranks[0]:
        first += 1
        seen += counts[first]
    last = first
    while seen <= ranks[1]:
        last += 1
        seen += counts[last]
    stop = from_bits(origin + min(((last + 1) << shift) - 1, span) + 1)
    size, below, _ = sift(values, size, from_bits(origin + (first << shift)), stop, 0.0, kept)
    return size, below, from_bits(origin + (last << shift)) if last > first else 0.0


@helper
def middle(values: Array, lower: int, upper: int, kept: Array, counts: Array) -> float:
    """Return the mean of the magnitudes of two equal or neighbouring ranks; NaN unless all values are finite."""
    low, high = extent(values, values.size)
    if math.isnan(high) or low == high:
        return high
    size, below, divide = _keep_ranks(values, values.size, low, high, (lower, upper), kept, counts)
    while size > FEW and not divide:
        low, high = extent(read_only(kept), size)
        if low == high:
            return high
        size, dropped, divide = _keep_ranks(
            read_only(kept), size, low, high, (lower - below, upper - below), kept, counts
        )
        below += dropped
    if divide:
        low, high = 0.0, np.inf
        for i in range(size):
            low, high = (max(low, kept[i]), high) if kept[i] < divide else (low, min(high, kept[i]))
        return midpoint(low, high)
    shell_sort(kept, size, kept)
    return midpoint(kept[lower - below], kept[upper - below])


@helper
def median_rows(z: Array, operands: Operands, results: Array, first_row: int) -> None:
    n = z.shape[1]
    kept, counts = np.empty(n), np.empty(2 * MOST_BINS + BATCH, np.uint32)
    for row in range(len(z)):
        results[row, 0] = middle(z[row], (n - 1) // 2, n // 2, kept, counts)


@helper
def step_up_rows(z: Array, operands: tuple[float | Array, Array], results: Array, first_row: int) -> None:
    """Write the least of the increasing sigma·cut_offs[j] that n − j magnitudes reach, or else the greatest."""
    sigma, cut_offs = operands
    n = z.shape[1]
    room = np.empty(n)
    edges = np.empty(n)
    counts = np.empty(n, np.int64)
    for row in range(len(z)):
        for j in range(n):
            edges[j] = row_operand(sigma, first_row + row) * cut_offs[j]
            counts[j] = 0
        is_finite = count_below_edges(z[row], edges, counts, room)
        j, below = 0, counts[0]
        while j < n - 1 and below > j:
            j += 1
            below += counts[j]
        results[row, 0] = edges[j] if is_finite else np.nan
