"""The few operations, beyond arithmetic, that formulas are written with.

The bodies here define them for Python, where most take NumPy arrays too. Each back end gives them its own instructions.
"""

from fractions import Fraction
from typing import Any

import numpy as np


def where(condition: bool, chosen: float, other: float) -> float:
    return np.where(condition, chosen, other)[()]  # type: ignore[return-value]


def minimum(left: float, right: float) -> float:
    """Return the lesser value, and `right` if either is NaN."""
    return where(left < right, left, right)


def maximum(left: float, right: float) -> float:
    """Return the greater value, and `right` if either is NaN."""
    return where(left > right, left, right)


def magnitude(value: float) -> float:
    return abs(value)


def copysign(size: float, sign: float) -> float:
    return np.copysign(size, sign)  # type: ignore[no-any-return]


def floor(value: float) -> float:
    return np.floor(value)  # type: ignore[no-any-return]


def sqrt(value: float) -> float:
    return np.sqrt(value)  # type: ignore[no-any-return]


def fma(a: float, b: float, c: float) -> float:
    """Return a·b + c, rounded once. A CPU without the instruction emulates it, slowly."""
    return np.float64(Fraction(a) * Fraction(b) + Fraction(c))


def muladd(a: float, b: float, c: float) -> float:
    """Return a·b + c, fused where the processor can. So its last bit depends on the processor."""
    return a * b + c


def product(a: float, b: float) -> float:
    """Return a·b, rounded. A GPU's compiler would fuse a plain product with a sum that follows it."""
    return a * b


def reinterpret(value: Any, dtype: Any) -> Any:
    """Return the same bits as another NumPy type."""
    return np.asarray(value).view(dtype)[()]


def anywhere(condition: bool) -> bool:
    """Say whether a condition holds for any of the elements in hand, so that a loop can end or skip a step."""
    return condition
