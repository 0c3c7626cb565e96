"""Dealing magnitudes into buckets to be sorted, and linear sweeps over the sorted ones."""

import numpy as np

from fastnmm._kernels.compiler import inline, kernel
from fastnmm._kernels.cpu.means.windows import BATCH
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, doubles
from fastnmm._kernels.cpu.simd.operations import bits, count_bits, prefetch, splat, total
from fastnmm._kernels.formulas.elementary import add_compensated
from fastnmm._kernels.formulas.searches import to_bits
from fastnmm._types import Array

PLAIN_SUM = 128  # squares that are added plainly, between compensated additions


@kernel
def summarise_stretch(ordered: Array, start: int, stop: int, unit: float) -> tuple[int, float]:
    """Return how many runs of equal values end in ordered[start:stop], and its sum of squares.

    An infinity ends the array.
    """
    ends = 0
    squares = squares_low = 0.0
    for first in range(start, stop, PLAIN_SUM):
        terms = splat(0.0, LANES)
        for i in range(first, min(first + PLAIN_SUM, stop), LANES):
            prefetch(ordered, i + AHEAD)
            size = doubles(ordered, i, stop - i)
            ends += count_bits(bits(size < doubles(ordered, i + 1, stop - i)))
            terms = terms + (size * unit) * (size * unit)
        squares, squares_low = add_compensated(squares, squares_low, total(terms))
    return ends, squares + squares_low


@kernel
def write_curve(ordered: Array, start: int, stop: int, squares: float, sigma: float, unit: float, sure: Array) -> None:
    """Write SURE, in `unit`s, at the end of each run of equal values in ordered[start:stop]. Move those up to `start`.

    The magnitudes lie between an extra 0 and an infinity. `squares` is the sum of those before `start`.
    """
    n = ordered.size - 2
    variance = (sigma * unit) * (sigma * unit)
    squares_low = 0.0
    written = 0
    for first in range(start, stop, PLAIN_SUM):
        above = float(n - first)
        added = 0.0
        for k in range(first, min(first + PLAIN_SUM, stop)):
            prefetch(ordered, k + AHEAD)
            prefetch(sure, written + AHEAD)
            size = ordered[np.uint64(k)]
            scaled = size * unit
            added += scaled * scaled
            ordered[np.uint64(start + written)] = size
            if size != ordered[np.uint64(k + 1)]:
                below = squares + (squares_low + added)
                sure[np.uint64(written)] = variance * (2 * above - n) + below + above * scaled * scaled
                written += 1
            above -= 1
        squares, squares_low = add_compensated(squares, squares_low, added)


@kernel
def sweep_unequal(ordered: Array, sigma: Array, unit: float, sure: Array) -> None:
    """Write SURE at 0 and at each sorted magnitude of one vector with a sigma per element, in `unit`s.

    Within a run of equal values only the last is right. The others are too high.
    """
    n = ordered.size
    height = height_low = 0.0
    for i in range(n):
        height, height_low = add_compensated(height, height_low, (sigma[i] * unit) ** 2)
    sure[0] = height + height_low
    for i in range(n):
        square = (ordered[i] * unit) ** 2
        height, height_low = add_compensated(height, height_low, square - 2 * (sigma[i] * unit) ** 2)
        sure[i + 1] = height + height_low + (n - 1 - i) * square


@inline
def _look_up(values: Array, start: int, origin: int, shift: int, buckets: Array, keys: Array) -> np.uint64:
    """Write the buckets of a batch, and return its size.

    Finding them all before any is written to is several times quicker.
    """
    size = np.uint64(min(BATCH, values.size - start))
    for j in range(size):
        prefetch(values, start + AHEAD + int(j))
        above = max(to_bits(abs(values[np.uint64(start) + j])) - origin, 0)
        keys[j] = buckets[np.uint64(min(above >> shift, buckets.size - 1))]
    return size


@kernel
def count_buckets(values: Array, origin: int, shift: int, buckets: Array, counts: Array) -> None:
    """Count each magnitude in the bucket that a table gives for its bits, less `origin`, above `shift`."""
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
