"""Kernels that add up each row of a block."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Array, kernel, leaf
from fastnmm._kernels.cpu.loops import Constants, summing
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, Operands, doubles, operand, padded
from fastnmm._kernels.cpu.simd.operations import Vector, magnitude, muladd, prefetch, read_only, splat, total, where

SQUARABLE = 1e-150, 1e150  # between these, a square neither overflows nor loses digits to underflow


@leaf
def add_compensated(high: float, low: float, term: float) -> tuple[float, float]:
    """Add to a sum held as high + low, keeping what rounding would lose (Knuth's two-sum)."""
    rounded = high + term
    absorbed = rounded - high
    return rounded, low + ((high - (rounded - absorbed)) + (term - absorbed))


@leaf
def _add_up(
    term: Callable[..., Vector], z: Array, operands: Operands, constants: Any, row: int, start: int, stop: int
) -> float:
    """The sum over a stretch of `term(values, operands, constants, row, index, count)`."""
    terms = splat(0.0, LANES)
    rest = (stop - start) % LANES
    last = stop - rest
    for i in range(start, last, LANES):
        prefetch(z, i + AHEAD)
        terms = terms + term(doubles(z, i, LANES), operands, constants, row, i, LANES)
    if rest:
        terms = terms + padded(term(doubles(z, last, rest), operands, constants, row, last, rest), rest, 0.0)
    return total(terms)  # type: ignore[no-any-return]


@leaf
def _sure_term(z: Vector, operands: Operands, constants: tuple[float], row: int, index: int, count: int) -> Vector:
    (unit,) = constants
    threshold = operand(operands[0], row, index, count)
    sigma = operand(operands[1], row, index, count) * unit
    size = magnitude(z)
    scaled = size * unit
    if_kept = (threshold * unit) * (threshold * unit) + sigma * sigma
    term = where(size <= threshold, scaled * scaled - sigma * sigma, if_kept)
    return muladd(size, 0.0, term)  # NaN unless finite, found by the multipliers, since the adders are the limit


@summing
def soft_sure(z: Array, operands: Operands, constants: Constants, row: int, start: int, stop: int) -> float:
    """The operands are the threshold and sigma. Everything is multiplied by the constant before it is squared."""
    if constants[0] == 1:  # as it nearly always is; a loop without that multiplication is a tenth quicker
        return _add_up(_sure_term, z, operands, (1.0,), row, start, stop)
    return _add_up(_sure_term, z, operands, constants, row, start, stop)


@leaf
def _term_by_square(z: Vector, threshold_squared: float, variance: float) -> Vector:
    square = z * z
    return where(square <= threshold_squared, square - variance, threshold_squared + variance)


@summing
def _soft_sure_by_squares(z: Array, operands: Operands, constants: Constants, row: int, start: int, stop: int) -> float:
    """The bits of `soft_sure` in a quarter fewer instructions, for two numbers, with a threshold in SQUARABLE.

    Rounding never merges the squares of two floats, so they compare as the magnitudes do. The products only find values
    that are not finite, two vectors at a time. Huge values can spoil them too.
    """
    threshold, sigma = operands
    threshold_squared = threshold * threshold
    variance = sigma * sigma
    terms = products = splat(0.0, LANES)
    last = stop - (stop - start) % (2 * LANES)
    for i in range(start, last, 2 * LANES):
        prefetch(z, i + AHEAD)
        prefetch(z, i + AHEAD + LANES)
        first = doubles(z, i, LANES)
        second = doubles(z, i + LANES, LANES)
        terms = terms + _term_by_square(first, threshold_squared, variance)
        terms = terms + _term_by_square(second, threshold_squared, variance)
        products = muladd(first, second, products)
    for i in range(last, stop, LANES):
        rest = doubles(z, i, stop - i)
        terms = terms + padded(_term_by_square(rest, threshold_squared, variance), stop - i, 0.0)
        products = products + rest
    return total(terms + products * 0.0)  # type: ignore[no-any-return]


@kernel
def soft_sure_of_vector(z: Array, threshold: float, sigma: float, piece: int, board: int, helpers: int) -> float:
    """`soft_sure` for the commonest call, or NaN where that must take over.

    Making blocks and tuples in Python would take as long as 50,000 values do.
    """
    if not SQUARABLE[0] < threshold < SQUARABLE[1]:
        return np.nan
    totals = np.zeros(1)
    _soft_sure_by_squares(read_only(z.reshape(1, z.size)), (threshold, sigma), (), totals, piece, (board, helpers))
    return float(totals[0])


@leaf
def _power_term(z: Vector, operands: Operands, constants: tuple[int], row: int, index: int, count: int) -> Vector:
    (power,) = constants
    centre = operand(operands[0], row, index, count)
    weight = operand(operands[1], row, index, count)
    deviation = (z - centre) * weight
    return deviation * deviation if power == 2 else deviation


@summing
def powers(z: Array, operands: Operands, constants: Constants, row: int, start: int, stop: int) -> float:
    """The sum of (z − centre)·weight, of those two operands, to the constant power: 1 or 2."""
    return _add_up(_power_term, z, operands, constants, row, start, stop)
