"""Dealing magnitudes into buckets to be sorted, and linear sweeps over the sorted ones."""

import numpy as np

from fastnmm._kernels.compiler import Array, inline, kernel
from fastnmm._kernels.means.sums import add_compensated
from fastnmm._kernels.means.sure import unit_for
from fastnmm._kernels.means.windows import BATCH, to_bits
from fastnmm._kernels.simd.operands import AHEAD, LANES, doubles
from fastnmm._kernels.simd.operations import bits, count_bits, prefetch, splat, total

RUN = 128  # squares that are added plainly, between compensated additions


@kernel
def summarise_run(ordered: Array, start: int, stop: int) -> tuple[int, float]:
    """How many runs of equal values end in ordered[start:stop], and its sum of squares. An infinity ends the array."""
    ends, squares, squares_low = 0, 0.0, 0.0
    for first in range(start, stop, RUN):
        terms = splat(0.0, LANES)
        for i in range(first, min(first + RUN, stop), LANES):
            prefetch(ordered, i + AHEAD)
            a = doubles(ordered, i, stop - i)
            ends, terms = ends + count_bits(bits(a < doubles(ordered, i + 1, stop - i))), terms + a * a
        squares, squares_low = add_compensated(squares, squares_low, total(terms))
    return ends, squares + squares_low


@kernel
def write_curve(ordered: Array, start: int, stop: int, squares: float, sigma: float, sure: Array) -> None:
    """Write SURE at the end of each run in ordered[start:stop], and move those ends up to `start`.

    The magnitudes lie between an extra 0 and an infinity.
    """
    n, variance, squares_low, at = ordered.size - 2, sigma * sigma, 0.0, 0
    for first in range(start, stop, RUN):
        above, added = float(n - first), 0.0
        for k in range(first, min(first + RUN, stop)):
            prefetch(ordered, k + AHEAD)
            prefetch(sure, at + AHEAD)
            a = ordered[np.uint64(k)]
            added += a * a
            ordered[np.uint64(start + at)] = a
            if a != ordered[np.uint64(k + 1)]:
                sure[np.uint64(at)] = variance * (2 * above - n) + (squares + (squares_low + added)) + above * a * a
                at += 1
            above -= 1
        squares, squares_low = add_compensated(squares, squares_low, added)


@kernel
def sweep_unequal(ordered: Array, sigma: Array, unit: float, sure: Array) -> None:
    """SURE at 0 and at each sorted magnitude of one vector with a sigma per element, in `unit`s.

    Within a run of equal values only the last is right. The others are too high.
    """
    n, height, height_low = ordered.size, 0.0, 0.0
    for i in range(n):
        height, height_low = add_compensated(height, height_low, (sigma[i] * unit) ** 2)
    sure[0] = height + height_low
    for i in range(n):
        square = min((ordered[i] * unit) ** 2, 1e280)  # far past any winner, and safe to add up
        height, height_low = add_compensated(height, height_low, square - 2 * (sigma[i] * unit) ** 2)
        sure[i + 1] = height + height_low + (n - 1 - i) * square


@kernel
def search_unequal(ordered: Array, sigma: Array, max_threshold: Array, results: Array) -> None:
    """The best threshold and its SURE for rows of sorted magnitudes with a sigma per element."""
    sure = np.empty(ordered.shape[1] + 1)
    for row in range(len(ordered)):
        unit = unit_for(sigma[row].max())
        sweep_unequal(ordered[row], sigma[row], unit, sure)
        best, winner = sure[0], 0.0
        for i in range(ordered.shape[1]):
            if ordered[row, i] <= max_threshold[row] and sure[i + 1] < best:
                best, winner = sure[i + 1], ordered[row, i]
        results[row, 0], results[row, 1] = winner, best / unit / unit


@inline
def _look_up(values: Array, start: int, origin: int, shift: int, buckets: Array, keys: Array) -> np.uint64:
    """The buckets of a batch, and its size. Finding them all before any is written to is several times quicker."""
    size = np.uint64(min(BATCH, values.size - start))
    for j in range(size):
        prefetch(values, start + AHEAD + int(j))
        above = max(to_bits(abs(values[np.uint64(start) + j])) - origin, 0)
        keys[j] = buckets[np.uint64(min(above >> shift, buckets.size - 1))]
    return size


@kernel
def count_buckets(values: Array, origin: int, shift: int, buckets: Array, counts: Array) -> None:
    """Magnitudes go to the bucket that a table gives for their bits, less `origin`, above `shift`."""
    keys = np.empty(BATCH, np.uint64)
    for start in range(0, values.size, BATCH):
        for j in range(_look_up(values, start, origin, shift, buckets, keys)):
            counts[keys[j]] += 1


@kernel
def deal(values: Array, origin: int, shift: int, buckets: Array, places: Array, out: Array) -> None:
    """Write each magnitude at the next place of its bucket."""
    keys = np.empty(BATCH, np.uint64)
    for start in range(0, values.size, BATCH):
        size = _look_up(values, start, origin, shift, buckets, keys)
        for j in range(size):
            bucket = keys[j]
            keys[j], places[bucket] = places[bucket], places[bucket] + 1
            prefetch(out, keys[j])
        for j in range(size):
            out[keys[j]] = abs(values[np.uint64(start) + j])
