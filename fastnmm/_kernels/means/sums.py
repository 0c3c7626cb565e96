"""Kernels that add up each row of a block."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Array, kernel, leaf
from fastnmm._kernels.loops import Constants, summing
from fastnmm._kernels.simd.operands import AHEAD, LANES, Operands, doubles, operand, padded
from fastnmm._kernels.simd.operations import Vector, magnitude, muladd, prefetch, read_only, splat, total, where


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


@kernel
def soft_sure_of_vector(z: Array, threshold: float, sigma: float, piece: int, board: int, helpers: int) -> float:
    """`soft_sure` for the commonest call. Making blocks and tuples in Python would take as long as 50,000 values do."""
    totals = np.zeros(1)
    soft_sure(read_only(z.reshape(1, z.size)), (threshold, sigma), (1.0,), totals, piece, (board, helpers))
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
