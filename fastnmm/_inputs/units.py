"""Keeping squares within the range of floats."""

import math


def unit_near(size: float) -> float:
    """The greatest power of two that is at most `size`. Dividing by it is exact, and brings `size` near 1."""
    _, exponent = math.frexp(size)
    return math.ldexp(0.5, exponent)
