"""What can be done with the tiles of an array's signals, wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.tiles.geometry import Box, Piece, Shape, SignalAxes, Sliceable
from fastnmm._types import Array, Integers

Result = TypeVar("Result")

# Each takes the numbers of a stack's signals first. One is given some pieces of the stack, in the host's memory. The
# other is given one piece, and fills the last argument with the result for its core.
ReadFunction = Callable[[Integers, list[Piece]], Result]
TileFunction = Callable[[Integers, Piece, Array], None]


class Read(NamedTuple):
    """Some boxes of a stack."""

    group: range  # the numbers of its signals
    boxes: list[Box]


class Tiling(NamedTuple):
    """How a function that is mapped over signals needs them cut, and the memory that a call of it takes."""

    tile: Shape  # pieces are cut along its multiples
    halo: Shape
    copies: int = 0  # of its piece
    workspace: int = 0  # bytes
    runs_on_gpu: bool = False  # whether it takes a piece that lies on one
    at_once: int = 0  # samples in a piece, if that is for a GPU, where each call costs far more than its samples


def kernels_of(array: Sliceable) -> ModuleType:
    """Return the operations on tiles for the processor that holds an array. Both modules have the same functions."""
    operations: ModuleType = gpu.kernels_for(array).wavelet
    return operations


class Tiles(ABC):
    """The signals of an array, perhaps with an operand: a second array that broadcasts against it."""

    axes: SignalAxes
    workers: int | None
    largest_whole_signal: float  # samples, for a function that takes signals whole

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]:
        """That of the result."""

    def within_memory(self, each: int, shared: int = 0) -> "Tiles":
        """Return the same tiles with no more workers than may have `each` bytes, beside those that they share."""
        return self

    @abstractmethod
    def check_out(self, out: Any) -> None:
        """Refuse a wrong `out` before the long part of a call."""

    @abstractmethod
    def read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        """Return `function` of the pieces of each read. The reads share one pass over a store."""

    @abstractmethod
    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Sliceable:
        """Return the result of `function` on every tile. It is lazy if the array is."""
