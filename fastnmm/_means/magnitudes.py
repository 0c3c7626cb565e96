"""Working at scale 1, so that squares neither overflow nor vanish."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def binary_unit(values: NDArray[Any], axis: int | None = None) -> NDArray[np.float64]:
    """A power of two near the largest magnitude along `axis`, which is kept. Dividing by it is exact."""
    _, exponent = np.frexp(np.abs(values).max(axis=axis, keepdims=True, initial=0))
    return np.asarray(np.ldexp(0.5, exponent))
