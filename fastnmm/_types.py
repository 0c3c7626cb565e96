"""The types in public signatures. Labelled or chunked data gives its own kind of array in place of NumPy's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Axis = int | str | None
Estimate = NDArray[np.floating[Any]]
PerVector = np.float64 | NDArray[np.float64]  # a number if the whole array is one vector

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
