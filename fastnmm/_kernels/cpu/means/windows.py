"""The passes that searches are made of: count magnitudes into bins, and sift out those inside a window.

Windows and bins are half-open. Magnitudes are float64 in the data's units; squares are in `unit`s, a power of two near
1/σ, which keeps them in range and costs no rounding.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import helper, inline
from fastnmm._kernels.cpu.loops import RUN
from fastnmm._kernels.cpu.simd import operations as simd
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, magnitudes, padded
from fastnmm._kernels.cpu.simd.operations import prefetch, splat, store, total
from fastnmm._kernels.formulas.elementary import add_compensated
from fastnmm._kernels.formulas.primitives import maximum, minimum, reinterpret, where
from fastnmm._kernels.formulas.searches import bin_of
from fastnmm._types import Array

BATCH = 64  # bin numbers are computed in vectors, a batch at a time, and then counted one by one

# Up to twice as many are laid, and they stay in the second-level cache.
MOST_COUNTED_BINS = 1 << 16
MOST_WEIGHED_BINS = 1 << 13
VALUES_A_BIN = 8  # with fewer, going through the bins would take longer than filling them
CACHED_BINS = 1 << 13  # counts that fit in the first-level cache; a bin's weights are 8 times as large


@inline
def wanted_bins(size: int, is_weighed: bool) -> int:
    """Return how many bins suit so many values. One thread merges every part's, and weights are the larger."""
    filled = size // VALUES_A_BIN + VALUES_A_BIN
    if is_weighed:
        return min(max(size // MOST_WEIGHED_BINS, min(filled, CACHED_BINS // 8)), MOST_WEIGHED_BINS)
    return min(max(int(math.sqrt(size)), min(filled, CACHED_BINS)), MOST_COUNTED_BINS)


@inline
def _count_batch(keys: Array, size: int, counts: Array) -> None:
    if size >= BATCH:
        for j in range(BATCH):
            counts[keys[j]] += 1
    else:
        for j in range(size):
            counts[keys[j]] += 1


@helper
def count_evenly(values: Array, size: int, origin: float, scale: float, bins: int, counts: Array, keys: Array) -> bool:
    """Count magnitudes into bins with edges (origin + j)/scale, and say whether all are finite.

    None may lie below the first edge. Those beyond the last are spread over LANES spare counters, since adding to one
    counter again and again is slow.
    """
    beyond, nans = simd.lane_numbers(LANES) + bins, splat(0.0, LANES)
    for start in range(0, size, BATCH):
        for j in range(0, BATCH, LANES):
            prefetch(values, start + j + AHEAD)
            a = magnitudes(values, start + j, size - start - j)
            nans = nans + (a - a)
            store(keys, j, reinterpret(simd.convert(minimum(a * scale - origin, beyond), np.int32), np.uint32))
        _count_batch(keys, size - start, counts)
    return bool(total(nans) == 0)


@helper
def count_by_bits(values: Array, size: int, origin: int, shift: int, bins: int, counts: Array, keys: Array) -> None:
    """Count magnitudes into bins whose edges have the bits origin + j·2^shift. Those outside go to one more counter."""
    outside = splat(np.uint64(bins), LANES)
    for start in range(0, size, BATCH):
        for j in range(0, BATCH, LANES):
            prefetch(values, start + j + AHEAD)
            pattern = reinterpret(magnitudes(values, start + j, size - start - j), np.uint64)
            store(keys, j, minimum((pattern - origin) >> shift, outside))
        _count_batch(keys, size - start, counts)


@helper
def sift(values: Array, stop: int, low: float, high: float, unit: float, kept: Array) -> tuple[int, int, float]:
    """Copy the magnitudes in [low, high) to `kept`, which may be `values` itself.

    Returns how many there are, and the number and the sum of squares of the magnitudes below. That sum is NaN unless
    all values are finite.
    """
    at, below, squares, squares_low = 0, 0, 0.0, 0.0
    for run in range(0, stop, RUN):
        count, terms = splat(0.0, LANES), splat(0.0, LANES)
        for batch in range(run, min(run + RUN, stop), BATCH):
            inside = 0
            for j in range(0, BATCH, LANES):
                prefetch(values, batch + j + AHEAD)
                a = magnitudes(values, batch + j, stop - batch - j)
                small = where(a < low, 1.0, 0.0)
                scaled = a * (small * unit)
                count, terms = count + small, terms + scaled * scaled
                inside |= simd.bits((a >= low) & (a < high)) << j
            padding = max(batch + BATCH - stop, 0)
            if padding:
                inside &= (1 << (BATCH - padding)) - 1
                below -= padding if low > 0 else 0
            while inside:
                kept[np.uint64(at)] = abs(values[np.uint64(batch + simd.lowest_bit(inside))])
                at += 1
                inside &= inside - 1
        below += int(total(count))
        squares, squares_low = add_compensated(squares, squares_low, total(terms))
    return at, below, squares + squares_low


@helper
def extent(values: Array, stop: int) -> tuple[float, float]:
    """Return the least and the greatest magnitude. The greatest is NaN unless all are finite."""
    low, high, nans = splat(np.inf, LANES), splat(0.0, LANES), splat(0.0, LANES)
    for i in range(0, stop, LANES):
        a = magnitudes(values, i, stop - i)
        low, high, nans = minimum(padded(a, stop - i, np.inf), low), maximum(a, high), nans + (a - a)
    return simd.least(low), simd.greatest(high) + total(nans)


@helper
def shell_sort(values: Array, size: int, beside: Array) -> None:
    """Sort what a search could not thin out, and put those `beside` them, which may be themselves, in the same order.

    numba's own sort is no quicker, and takes seconds to compile.
    """
    gap = 1
    while gap < size // 9:
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, size):
            value, other, j = values[np.uint64(i)], beside[np.uint64(i)], i
            while j >= gap and values[np.uint64(j - gap)] > value:
                values[np.uint64(j)], beside[np.uint64(j)] = values[np.uint64(j - gap)], beside[np.uint64(j - gap)]
                j -= gap
            values[np.uint64(j)], beside[np.uint64(j)] = value, other
        gap //= 3


@helper
def count_below_edges(values: Array, edges: Array, counts: Array, room: Array) -> bool:
    """Count each magnitude at the first edge above it, and say whether all are finite. `room` holds a RUN."""
    nans = 0.0
    for start in range(0, values.size, RUN):
        size, below, squares = sift(values[start:], min(RUN, values.size - start), edges[0], edges[-1], 0.0, room)
        nans += squares
        counts[0] += below
        for i in range(size):
            counts[bin_of(edges, room[i])] += 1
    return nans == 0
