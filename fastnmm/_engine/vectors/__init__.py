"""Maps, reductions and searches over the vectors of an array, wherever it lies."""

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.blocks import single_row
from fastnmm._engine.chunked import Data
from fastnmm._engine.operands import Block
from fastnmm._engine.vectors.base import Blocks, Passes, Reduction, Search, Vectors
from fastnmm._engine.vectors.device import DeviceVectors
from fastnmm._engine.vectors.lazy import ChunkedVectors
from fastnmm._engine.vectors.memory import MemoryVectors

__all__ = ["Block", "Blocks", "Passes", "Reduction", "Search", "Vectors", "single_row", "vectors_of"]


def vectors_of(array: Data, axis: int | None, workers: int | None, name: str = "z") -> Vectors:
    """Return the vectors of an array, on the back end for where it lies. The arguments must have been checked."""
    if type(array) is np.ndarray:
        return MemoryVectors(array, axis, workers, name)
    return (DeviceVectors if gpu.is_on_gpu(array) else ChunkedVectors)(array, axis, workers, name)
