"""Dealing magnitudes into buckets to be sorted, and linear sweeps over the sorted ones."""

import numpy as np

from .compiler import Array, inline, kernel
from .sums import add_compensated
from .sure import unit_for
from .windows import to_bits


@kernel
def summarise_run(ordered: Array, start: int, stop: int) -> tuple[int, float]:
    """How many runs of equal values end in ordered[start:stop], and its sum of squares. An infinity ends the array."""
    ends, squares, squares_low = 0, 0.0, 0.0
    for i in range(np.uint64(start), np.uint64(stop)):
        ends += ordered[i] != ordered[i + np.uint64(1)]
        squares, squares_low = add_compensated(squares, squares_low, ordered[i] * ordered[i])
    return ends, squares + squares_low


@kernel
def write_curve(
    ordered: Array, start: int, stop: int, squares: float, sigma: float, thresholds: Array, sure: Array
) -> None:
    """SURE at the end of each run in ordered[start:stop]. The magnitudes lie between an extra 0 and an infinity."""
    n, variance, squares_low, at = ordered.size - 2, sigma * sigma, 0.0, np.uint64(0)
    for k in range(start, stop):
        a = ordered[np.uint64(k)]
        squares, squares_low = add_compensated(squares, squares_low, a * a)
        if a != ordered[np.uint64(k + 1)]:
            thresholds[at] = a
            sure[at] = variance * (n - 2 * k) + (squares + squares_low) + (n - k) * a * a
            at += np.uint64(1)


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
def _bucket(value: float, origin: int, shift: int, buckets: Array) -> int:
    return buckets[np.uint64(min(max(to_bits(abs(value)) - origin, 0) >> shift, buckets.size - 1))]  # type: ignore[no-any-return]


@kernel
def count_buckets(values: Array, origin: int, shift: int, buckets: Array, counts: Array) -> None:
    """Magnitudes go to the bucket that a table gives for their bits, less `origin`, above `shift`."""
    for i in range(np.uint64(values.size)):
        counts[_bucket(values[i], origin, shift, buckets)] += 1


@kernel
def deal(values: Array, origin: int, shift: int, buckets: Array, places: Array, out: Array) -> None:
    """Write each magnitude at the next place of its bucket."""
    for i in range(np.uint64(values.size)):
        bucket = _bucket(values[i], origin, shift, buckets)
        out[np.uint64(places[bucket])] = abs(values[i])
        places[bucket] += 1
