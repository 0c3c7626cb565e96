"""Maps, reductions and searches over the vectors of an array, wherever it lies."""

import numpy as np

from fastnmm._engine.chunked import Data
from fastnmm._engine.vectors.base import Vectors
from fastnmm._engine.vectors.lazy import ChunkedVectors
from fastnmm._engine.vectors.memory import MemoryVectors
from fastnmm._engine.vectors.reductions import Block, Passes, Reduction, Search

__all__ = ["Block", "Passes", "Reduction", "Search", "Vectors", "vectors_of"]


def vectors_of(array: Data, axis: int | None, workers: int | None, name: str = "z") -> Vectors:
    """The one place where the back end is chosen. The arguments must have been checked."""
    back_end = MemoryVectors if type(array) is np.ndarray else ChunkedVectors
    return back_end(array, axis, workers, name)
