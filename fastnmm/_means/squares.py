"""Sums of squares that are right at any scale, though the squares themselves may not fit in a float.

The values are rescaled by a *unit*: a power of two, which costs no rounding.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._engine.operands import Operand, as_operand
from fastnmm._engine.tasks import extremes
from fastnmm._engine.vectors import Vectors
from fastnmm._kernels.formulas.searches import LEAST_NORMAL as LEAST_NORMAL
from fastnmm._kernels.formulas.shrinkage import squared_deviation
from fastnmm._types import Array

# Times this, any float can be squared and added up.
SMALL_UNIT = 2.0**-600
HUGE = 2.0**400  # up to here, squares and their sums are safe as they are


def unit_near(size: Any) -> Any:
    """Return the greatest power of two that is at most `size`, which may be an array."""
    _, exponent = np.frexp(size)
    unit = np.ldexp(0.5, exponent)
    return unit if unit.ndim else float(unit)


def unit_of_largest(values: Array, axis: int | None = None) -> Array:
    """Return the unit near the largest magnitude along `axis`, which is kept."""
    return np.asarray(unit_near(np.abs(values).max(axis=axis, keepdims=True, initial=0)))


def without_overflow(squares: Callable[[float], Any]) -> Any:
    """Return `squares(1.0)`, where `squares(unit)` multiplies everything by the unit before it squares it.

    Terms of both signs may overflow on the way to a sum that does not, or that should be an infinity and not NaN.
    """
    plain = squares(1.0)
    if math.isfinite(plain) if isinstance(plain, float) else np.isfinite(plain).all():
        return plain
    return np.where(np.isfinite(plain), plain, in_data_units(squares(SMALL_UNIT), SMALL_UNIT))


def safe_unit(sigma: Any) -> Any:
    """Return a unit in which the square of each sigma can be added up."""
    return np.where(np.asarray(sigma, float) > HUGE, SMALL_UNIT, 1.0)


def largest_in_each(vectors: Vectors, sigma: Operand) -> Operand:
    """Return the largest sigma of each vector."""
    if isinstance(sigma, float):
        return sigma
    if not vectors.array.size:
        return 0.0
    if vectors.axis is None and isinstance(sigma, np.ndarray):
        return extremes(sigma, vectors.workers)[1]
    return as_operand(vectors.computed(sigma.max(axis=vectors.axis, keepdims=vectors.axis is not None)))


@np.errstate(over="ignore")
def in_data_units(squares: Any, unit: Any) -> Any:
    return squares / unit / unit


def times_variance(figures: Any, sigma: Operand) -> Any:
    """Return figures that are in units of σ² in the data's own."""
    unit = safe_unit(sigma)
    return in_data_units(np.square(sigma * unit) * figures, unit)


def squares_in_noise_units(vectors: Vectors, centre: Operand, sigma: Operand) -> Any:
    """Return ‖z − centre‖²/σ² of each vector, and infinity where σ is 0."""
    weight = 1 / np.maximum(sigma, LEAST_NORMAL, dtype=float)
    squares = vectors.total(squared_deviation, centre, as_operand(weight))
    return np.where(np.asarray(sigma) > 0, squares, np.inf)
