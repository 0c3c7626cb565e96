"""What a few samples of each row show, before anything is known of their scale. Gaps are NaN or infinite."""

import math

import numpy as np

from fastnmm._kernels.compiler import inline, kernel
from fastnmm._types import Array

LAGS = 3, 4, 5, 6  # at which the second differences of white noise are independent
LEAST_ALTERNATION = 0.08  # where four channels begin to do better than one: a colour of about a third of sigma
CHANCE = 4.0  # standard errors


@inline
def _count_steps(line: Array, least: float) -> int:
    count = 0
    for i in range(line.size - 1):
        step = abs(0.5 * line[i + 1] - 0.5 * line[i])  # halved, so that it cannot overflow
        count += (step >= least) & (step < math.inf)
    return count


@kernel
def median_steps(lines: Array, out: Array) -> bool:
    """Set each 0 of `out` to the power of two at or below its row's median half step between neighbours that differ.

    Return whether some row has no such step.
    """
    for row in range(len(lines)):
        count = _count_steps(lines[row], 5e-324)
        exponent = -1023
        for bit in range(10, -1, -1):
            if 2 * _count_steps(lines[row], math.ldexp(1.0, exponent + (1 << bit))) >= count:
                exponent += 1 << bit
        if count and not out[row]:
            out[row] = math.ldexp(1.0, exponent)
    return not out.all()


@kernel
def keep_alternating(lines: Array, found: Array) -> int:
    """Clear `found` for each row unless its second differences agree at even lags, and differ at odd ones.

    Only their signs count, so that a few strong edges do not hide a faint colour. Return how many rows are left.
    """
    signs = np.empty(lines.shape[1] - 2, np.int8)
    least = max(LEAST_ALTERNATION * signs.size, CHANCE * math.sqrt(signs.size))
    for row in range(len(lines)):
        line = lines[row]
        for i in range(signs.size):
            before, after = line[i + 1] - line[i], line[i + 2] - line[i + 1]
            signs[i] = (after > before) - (after < before)
        for lag in LAGS:
            later = signs[lag:]
            total = 0
            for i in range(later.size if found[row] else 0):
                total += signs[i] * later[i]
            found[row] = (-total if lag % 2 else total) > least
    return int(found.sum())
