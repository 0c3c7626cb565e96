"""Kernels that add a sum over each row of a block to `totals`. A NaN or infinity in a row makes its total one too."""

from fastnmm._kernels.compiler import Array, inline, kernel
from fastnmm._kernels.simd.operands import AHEAD, LANES, Parameter, doubles, magnitudes, padded, parameter
from fastnmm._kernels.simd.operations import minimum, prefetch, splat, total, where

# Sums restart this often, which bounds their rounding error. Blocks start at multiples of it, so it also makes the
# result independent of how a row is cut into blocks.
RUN = 2048


@inline
def add_compensated(high: float, low: float, term: float) -> tuple[float, float]:
    """Add to a sum held as high + low, keeping what rounding would lose (Knuth's two-sum)."""
    rounded = high + term
    absorbed = rounded - high
    return rounded, low + ((high - (rounded - absorbed)) + (term - absorbed))


@kernel
def soft_sure(z: Array, level: Parameter, sigma: Parameter, totals: Array) -> None:
    rows, width = z.shape
    for row in range(rows):
        stop = (row + 1) * width
        for start in range(row * width, stop, RUN):
            terms = splat(0.0, LANES)
            for i in range(start, min(start + RUN, stop), LANES):
                prefetch(z, i + AHEAD)
                a, t = magnitudes(z, i, stop - i), parameter(level, row, i, stop - i)
                s = parameter(sigma, row, i, stop - i)
                removed = minimum(t, a)
                term = removed * removed + where(a <= t, 0.0 - s * s, s * s)
                terms = terms + padded(term + (a - a), stop - i, 0.0)
            totals[row] += total(terms)


@kernel
def powers(z: Array, centre: Parameter, weight: Parameter, squared: float, totals: Array) -> None:
    """The sum of (z − centre)·weight, or of its square."""
    rows, width = z.shape
    for row in range(rows):
        stop = (row + 1) * width
        for start in range(row * width, stop, RUN):
            terms = splat(0.0, LANES)
            for i in range(start, min(start + RUN, stop), LANES):
                prefetch(z, i + AHEAD)
                x = doubles(z, i, stop - i) - parameter(centre, row, i, stop - i)
                x = x * parameter(weight, row, i, stop - i)
                terms = terms + padded(x * x if squared else x, stop - i, 0.0)
            totals[row] += total(terms)


@kernel
def distances(z: Array, centre: Array, out: Array) -> None:
    """Write the squared distance of each row from one vector."""
    rows, width = z.shape
    for row in range(rows):
        terms = splat(0.0, LANES)
        for i in range(0, width, LANES):
            prefetch(z, row * width + i + AHEAD)
            x = doubles(z, row * width + i, width - i) - doubles(centre, i, width - i)
            terms = terms + x * x
        out[row] = total(terms)
