"""What the exact searches make of sorted magnitudes.

With k magnitudes at or below λ, Q the sum of their squares and V that of their variances, SURE(λ) = Σσ² + excess, where
excess = Q + (n − k)λ² − 2V. It is 0 at λ = 0 unless some values are zero, rises with λ² at the rate n − k, and drops
by 2σ² at each magnitude. Squares are in `unit`s, a power of two near 1/σ, which keeps them in range and costs no
rounding.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import scalar_formula
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS, add_compensated
from fastnmm._kernels.formulas.primitives import reinterpret
from fastnmm._types import Array

LEAST_NORMAL = 2.0**-1022  # the smallest float whose reciprocal is finite


@scalar_formula
def to_bits(value: float) -> int:
    """Return an integer that orders as the magnitude does."""
    return int(reinterpret(value, np.int64))


@scalar_formula
def from_bits(word: int) -> float:
    return float(reinterpret(np.int64(word), np.float64))


@scalar_formula
def just_above(value: float) -> float:
    return from_bits(to_bits(value) + 1) if value < math.inf else value


@scalar_formula
def power_of_two_below(value: float) -> float:
    return from_bits(to_bits(max(value, LEAST_NORMAL)) >> MANTISSA_BITS << MANTISSA_BITS)


@scalar_formula
def unit_for(sigma: float) -> float:
    return 1.0 / power_of_two_below(min(sigma, 2.0**1021))


@scalar_formula
def midpoint(low: float, high: float) -> float:
    return (low + high) / 2 if low + high < math.inf else low / 2 + high / 2


@scalar_formula
def search_limit(n: int, sigma: float, max_threshold: float) -> float:
    """Return a threshold above all that can win.

    If λ wins, G(s) = ∫ₛ^λ² #{z² > t} dt obeys −2σ²G′ ≥ G and −G′ ≥ 1. So 2nσ² ≥ G(0) ≥ 2σ²·exp(λ²/2σ² − 1), and
    λ² ≤ 2σ²(1 + log n).
    """
    return just_above(min(max_threshold, sigma * math.sqrt(2.001 + 2 * math.log(float(n)))))


@scalar_formula
def sweep(
    ordered: Array, start: int, stop: int, below: int, squares: float, n: int, sigma: float
) -> tuple[float, float]:
    """Return the least excess at these sorted magnitudes, and the smallest that attains it."""
    unit = unit_for(sigma)
    drop = 2 * (sigma * unit) ** 2
    squares_low = 0.0
    best, winner = math.inf, 0.0
    for i in range(start, stop):
        square = (ordered[i] * unit) * (ordered[i] * unit)
        squares, squares_low = add_compensated(squares, squares_low, square)
        below += 1
        excess = squares + squares_low + (n - below) * square - drop * below
        if excess < best:  # within a run of equal values the last is lowest, so runs need no care
            best, winner = excess, ordered[i]
    return best, winner


@scalar_formula
def weighted_sweep(
    ordered: Array, sigmas: Array, size: int, above: float, height: float, unit: float
) -> tuple[float, float]:
    """Return what `sweep` does, with a sigma for each magnitude.

    `above` magnitudes lie at or above the first, and `height` is Q − 2V of the others.
    """
    height_low = 0.0
    best, winner = math.inf, 0.0
    for i in range(size):
        square = (ordered[i] * unit) ** 2
        height, height_low = add_compensated(height, height_low, square - 2 * (sigmas[i] * unit) ** 2)
        above -= 1
        excess = height + height_low + above * square
        if excess < best:
            best, winner = excess, ordered[i]
    return best, winner


@scalar_formula
def threshold_and_sure(excess: float, winner: float, variance: float, unit: float) -> tuple[float, float]:
    """Return the better of a sweep's winner and 0, and its SURE. `variance` is Σσ², in `unit`s."""
    return winner if excess < 0 else 0.0, (variance + min(excess, 0.0)) / unit / unit


# The searches of a whole vector of finite magnitudes that has been sorted. Each returns a tuple of results.


@scalar_formula
def _candidates(ordered: Array, limit: float) -> int:
    """Return how many magnitudes lie below a limit."""
    count = 0
    while count < ordered.size and ordered[count] < limit:
        count += 1
    return count


@scalar_formula
def best_of_sorted(ordered: Array, sigma: float, max_threshold: float) -> tuple[float, float]:
    n = ordered.size
    unit = unit_for(sigma)
    excess, winner = sweep(ordered, 0, _candidates(ordered, search_limit(n, sigma, max_threshold)), 0, 0.0, n, sigma)
    return threshold_and_sure(excess, winner, n * (sigma * unit) * (sigma * unit), unit)


@scalar_formula
def weighted_best_of_sorted(pairs: Array, largest_sigma: float, max_threshold: float) -> tuple[float, float]:
    ordered, sigmas = pairs[0], pairs[1]
    n = ordered.size
    unit = unit_for(largest_sigma)
    variance = variance_low = 0.0
    for i in range(n):
        variance, variance_low = add_compensated(variance, variance_low, (sigmas[i] * unit) ** 2)
    size = _candidates(ordered, search_limit(n, largest_sigma, max_threshold))
    excess, winner = weighted_sweep(ordered, sigmas, size, float(n), 0.0, unit)
    return threshold_and_sure(excess, winner, variance + variance_low, unit)


@scalar_formula
def median_of_sorted(ordered: Array) -> tuple[float]:
    return (midpoint(ordered[(ordered.size - 1) // 2], ordered[ordered.size // 2]),)


@scalar_formula
def step_up_of_sorted(ordered: Array, sigma: float, cut_offs: Array) -> tuple[float]:
    """Return the least of the increasing sigma·cut_offs[j] that n − j magnitudes reach, or else the greatest."""
    j = 0
    while j < ordered.size - 1 and ordered[j] < sigma * cut_offs[j]:
        j += 1
    return (sigma * cut_offs[j],)
