"""What the exact searches make of sorted magnitudes.

With k magnitudes at or below λ, Q the sum of their squares and V that of their variances, SURE(λ) = Σσ² + excess, where
excess = Q + (n − k)λ² − 2V. It is 0 at λ = 0 unless some values are zero, rises with λ² at the rate n − k, and drops
by 2σ² at each magnitude. Squares are in `unit`s, a power of two near 1/σ, which keeps them in range and costs no
rounding.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import formula, scalar_formula
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS, add_compensated
from fastnmm._kernels.formulas.primitives import reinterpret
from fastnmm._types import Array

LEAST_NORMAL = 2.0**-1022  # the smallest float whose reciprocal is finite

Bins = tuple[float, float, int]  # an origin, a width and a count: the edges are (origin + j)·width
Window = tuple[float, float, float]  # the magnitudes [low, high), and the unit of their squares
Pairs = Iterable[
    tuple[Array, Array]
]  # flat blocks of values, and their sigmas, which are empty unless each has its own

# The sums over a bin, or over all that lies below a window. A bin has no use for the last, which makes them one vector.
SUMS = 4
COUNT, SQUARES, VARIANCES, ALL_VARIANCES = range(SUMS)
# Sifting also gives two sums within the window, then what rounding has lost from each of the six, then its extent.
INSIDE, INSIDE_VARIANCES, ERRORS = range(SUMS, SUMS + 3)
LEAST, GREATEST, SIFTED_COLUMNS = range(2 * ERRORS, 2 * ERRORS + 3)


@formula
def excess_at(height: Any, above: Any, square: Any) -> Any:
    """Return the excess at a threshold from its square, the number of magnitudes above it, and Q − 2V of the rest."""
    return height + above * square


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
def variance_of(sigmas: Array, index: int, sigma: float, unit: float) -> float:
    """Return an element's variance in `unit`s. They all have one `sigma` if `sigmas` is empty."""
    scaled = (np.float64(sigmas[index]) if sigmas.size else sigma) * unit
    return scaled * scaled


@scalar_formula
def sweep(
    ordered: Array, sigmas: Array, sigma: float, start: int, stop: int, above: float, height: float, unit: float
) -> tuple[float, float]:
    """Return the least excess at some sorted magnitudes, and the smallest that attains it.

    `above` magnitudes lie at or above the first, and `height` is Q − 2V of the others.
    """
    height_low = 0.0
    best, winner = math.inf, 0.0
    for i in range(start, stop):
        square = (ordered[i] * unit) * (ordered[i] * unit)
        height, height_low = add_compensated(height, height_low, square - 2 * variance_of(sigmas, i, sigma, unit))
        above -= 1
        excess = excess_at(height + height_low, above, square)
        if (sigmas.size == 0 or i + 1 == stop or ordered[i] < ordered[i + 1]) and excess < best:
            best, winner = excess, ordered[i]  # only the last of some ties, whose sigmas come in no fixed order
    return best, winner


@scalar_formula
def threshold_and_sure(excess: float, winner: float, variance: float, unit: float) -> tuple[float, float]:
    """Return the better of a sweep's winner and 0, and its SURE. `variance` is Σσ², in `unit`s."""
    return winner if excess < 0 else 0.0, (variance + min(excess, 0.0)) / unit / unit


@scalar_formula
def bin_of(edges: Array, value: float) -> int:
    """Return the number of edges at or below `value`, by a search without branches."""
    first, size = 0, edges.size
    while size > 1:
        half = size >> 1
        first += half * (edges[np.uint64(first + half)] <= value)
        size -= half
    return int(first + (edges[first] <= value))
