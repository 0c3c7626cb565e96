"""What can be done with the tiles of an array's signals, wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles.axes import SignalAxes
from fastnmm._engine.tiles.geometry import Piece, Shape, Sliceable

Result = TypeVar("Result")


class Reading(NamedTuple):
    """A request for `function(pieces)`, with the pieces in memory."""

    function: Callable[[list[Piece]], Any]
    pieces: list[Piece]


# A study of a stack yields the readings that it wants next, is sent their results, and returns what it has found. So
# the studies of many stacks can share each pass over a store.
Study = Generator[list[Reading], list[Any], Result]
StartStudy = Callable[[Array, Piece], Study[Result]]  # takes the numbers of a stack's signals, and the stack


class Tiling(NamedTuple):
    """How a function that is mapped over signals needs them cut: along multiples of `tile`, with `halo` to look at."""

    tile: Shape
    halo: Shape


# Takes the numbers of a stack's signals and a piece of it, and fills the last argument with the result for its core.
TileFunction = Callable[[Array, Piece, Array], None]


class Tiles(ABC):
    """The signals of an array, perhaps with an operand: a second array that broadcasts against it."""

    axes: SignalAxes
    largest_whole_signal: float  # samples, for a study or a function that takes signals whole

    @abstractmethod
    def check_out(self, out: Any) -> None:
        """Refuse a wrong `out` before the long part of a call."""

    @abstractmethod
    def study(self, start: StartStudy[Result], whole: bool = False) -> list[tuple[Array, Result]]:
        """The numbers of the signals in each stack, and what its study found. It may ask for `whole` signals."""

    @abstractmethod
    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Sliceable:
        """The result of `function` on every tile. It is lazy if the array is."""
