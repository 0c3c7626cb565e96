"""Working at scale 1, so that squares neither overflow nor vanish. Dividing by a power of two is exact."""

from typing import Any

import numpy as np

from fastnmm._types import Array


def unit_near(size: Any) -> Any:
    """Return the greatest power of two that is at most `size`, which may be an array."""
    _, exponent = np.frexp(size)
    unit = np.ldexp(0.5, exponent)
    return unit if unit.ndim else float(unit)


def unit_of_largest(values: Array, axis: int | None = None) -> Array:
    """Return the unit near the largest magnitude along `axis`, which is kept."""
    return np.asarray(unit_near(np.abs(values).max(axis=axis, keepdims=True, initial=0)))
