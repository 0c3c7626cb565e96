"""Poisson counts to unit noise and back."""

import numpy as np

from fastnmm._kernels.compiler import Array, kernel

FLOOR = 2 * (3 / 8) ** 0.5  # where a count of 0 goes


@kernel
def stabilise(counts: Array) -> bool:
    """Anscombe's transform, in place. Says whether any finite count was negative."""
    negative = False
    for i in range(counts.size):
        negative |= (counts[i] < 0) & (counts[i] > -np.inf)
        counts[i] = 2 * np.sqrt(counts[i] + 0.375)
    return negative


@kernel
def restore(values: Array, step: float, corrections: Array) -> None:
    """The mean count whose transform has this expectation: v²/4, corrected from a table that starts at FLOOR."""
    for i in range(values.size):
        value = max(np.float64(values[i]), FLOOR)
        position = min(corrections.size - 1.001, (value - FLOOR) / step)
        k = int(position)
        values[i] = max(value * value / 4 + corrections[k] + (position - k) * (corrections[k + 1] - corrections[k]), 0)
