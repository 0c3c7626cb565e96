"""Poisson counts to unit noise and back."""

import numpy as np

from fastnmm._kernels.compiler import kernel
from fastnmm._types import Array

FLOOR = 2 * (3 / 8) ** 0.5  # where a count of 0 goes


@kernel
def stabilise(counts: Array) -> None:
    """Apply Anscombe's transform in place."""
    for i in range(counts.size):
        counts[i] = 2 * np.sqrt(counts[i] + 0.375)


@kernel
def restore(values: Array, step: float, corrections: Array) -> None:
    """Replace each v by the mean count whose transform it is: v²/4, corrected from a table that starts at FLOOR."""
    for i in range(values.size):
        value = max(np.float64(values[i]), FLOOR)
        position = min(corrections.size - 1.001, (value - FLOOR) / step)
        k = int(position)
        values[i] = max(value * value / 4 + corrections[k] + (position - k) * (corrections[k + 1] - corrections[k]), 0)
