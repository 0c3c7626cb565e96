"""What can be done with the tiles of an array's signals, wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastnmm._engine.tiles.axes import SignalAxes
from fastnmm._engine.tiles.geometry import Box, Piece, Shape, Sliceable
from fastnmm._types import Array, Integers

Result = TypeVar("Result")


class Read(NamedTuple):
    """A request for `function(pieces)`, where the pieces are some boxes of a stack, in memory and with a halo."""

    function: Callable[[list[Piece]], Any]
    boxes: list[Box]
    halo: Sequence[int]
    rows: slice = slice(None)

    def pieces(self, stack: Piece) -> list[Piece]:
        chosen = stack.rows(self.rows)
        return [chosen.part(box, self.halo) for box in self.boxes]


# A scan of a stack yields the reads that it wants next, is sent their results, and returns what it has found. So the
# scans of many stacks can share each pass over a store.
Scan = Generator[list[Read], list[Any], Result]
StartScan = Callable[[Integers], Scan[Result]]  # takes the numbers of a stack's signals


class Tiling(NamedTuple):
    """How a function that is mapped over signals needs them cut, and the memory that a call of it takes."""

    tile: Shape  # pieces are cut along its multiples
    halo: Shape
    copies: int = 0  # of its piece
    workspace: int = 0  # bytes
    runs_on_gpu: bool = False  # whether it takes a piece that lies on one


# Takes the numbers of a stack's signals and a piece of it, and fills the last argument with the result for its core.
TileFunction = Callable[[Integers, Piece, Array], None]


class Tiles(ABC):
    """The signals of an array, perhaps with an operand: a second array that broadcasts against it."""

    axes: SignalAxes
    workers: int | None
    largest_whole_signal: float  # samples, for a scan or a function that takes signals whole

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
    def scan(self, start: StartScan[Result], whole: bool = False) -> list[tuple[Integers, Result]]:
        """Return the numbers of the signals in each stack, and what its scan found. It may read `whole` signals."""

    @abstractmethod
    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Sliceable:
        """Return the result of `function` on every tile. It is lazy if the array is."""
