"""The types that the whole package shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Team = tuple[int, int]  # threads for a kernel: the address of their shared state, and the most others that may join

# In public signatures. Data that is labelled, chunked or on a GPU gives its own kind of array in place of NumPy's.
Axis = int | str | None
Estimate = NDArray[np.floating[Any]]
PerVector = np.float64 | Floats  # a number if the whole array is one vector
