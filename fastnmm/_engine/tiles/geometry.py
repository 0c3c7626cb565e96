"""Seeing an array as signals, images or volumes, and cutting them into tiles.

Signals are handled in *stacks* of shape (rows, depth, height, width). The rows are the channels of one signal, or of
several small ones, so that small signals share the cost of Python.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, Union

import numpy as np

from fastnmm._engine import tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._types import Array, Integers, Mask

if TYPE_CHECKING:
    import dask.array
    import zarr

Result = TypeVar("Result")
Shape = tuple[int, ...]
Corner = tuple[int, int, int]
Box = tuple[slice, ...]
Sliceable = Union[Array, "dask.array.Array", "zarr.Array"]  # CuPy's arrays pass for NumPy's

GOLDEN_RATIO = 0.6180339887  # its multiples' fractional parts are as evenly spread as any

LARGEST_STACK = 1 << 19  # samples of small signals that are handled together, and the least piece of a large one
SMALLEST_STACK = 1 << 16  # below this, Python costs more than the kernels
STACKS_WANTED = 8  # each costs time with the GIL, and any more threads share their kernels
STACKS_FOR_A_THREAD = 4  # with so many, it is quicker to share out stacks than the tiles of each


def box_shape(box: Box) -> Corner:
    depth, height, width = box
    return depth.stop - depth.start, height.stop - height.start, width.stop - width.start


def box_corner(box: Box) -> Corner:
    return box[0].start, box[1].start, box[2].start


def whole_box(shape: Shape) -> Box:
    return tuple([slice(0, length) for length in shape])


def pieces_needed(length: int, step: int) -> int:
    return -(-length // step)


def grid(shape: Shape, tile: Sequence[int]) -> list[Box]:
    """Return the boxes that cover a shape, in C order. The last along each axis may be short."""
    cuts = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, tile, strict=True)
    ]
    return list(itertools.product(*cuts))


def region(shape: Shape, tile: Sequence[int], samples: int) -> Shape:
    """Return a shape of whole tiles with about so many samples. Its lines grow fastest, as long ones read quickly."""
    lengths = list(tile)
    grown = True
    while grown:
        grown = False
        for axis in 2, 2, 1, 0:
            if lengths[axis] < shape[axis] and 2 * math.prod(lengths) <= samples:
                lengths[axis] *= 2
                grown = True
    return tuple(lengths)


def even_tile(shape: Shape, usual: Sequence[int]) -> Shape:
    """Return a tile that covers the shape with little to spare. It exceeds `usual` only if the shape is thinner."""
    largest = region(shape, list(map(min, shape, usual)), math.prod(usual))
    counts = map(pieces_needed, shape, largest)
    return tuple(map(pieces_needed, shape, counts))


def size_with_halo(shape: Shape, tile: Sequence[int], halo: Sequence[int]) -> int:
    """Return the most samples that a tile and its halo have, in a signal of this shape."""
    return math.prod(min(side + 2 * reach, length) for side, reach, length in zip(tile, halo, shape, strict=True))


def shrunk_tile(shape: Shape, usual: Shape, halo: Shape, samples: int) -> Shape:
    """Return an even tile that has at most so many samples with its halo, but is no shorter than that halo."""
    tile = list(even_tile(shape, [max(length, 2 * reach) for length, reach in zip(usual, halo, strict=True)]))
    while size_with_halo(shape, tile, halo) > samples:
        long_axes = [axis for axis, reach in enumerate(halo) if tile[axis] > max(reach, 1)]
        if not long_axes:
            break
        longest = max(long_axes, key=tile.__getitem__)
        tile[longest] = max(pieces_needed(tile[longest], 2), halo[longest])
    return even_tile(shape, tile)


def spread(count: int, wanted: int) -> list[int]:
    """Return one number from each `wanted`-th part of range(count), such that tiles so numbered do not line up."""
    if count <= wanted:
        return list(range(count))
    ends = [count * part // wanted for part in range(wanted + 1)]
    return [
        start + int((part * GOLDEN_RATIO + 0.5) % 1 * (stop - start))
        for part, (start, stop) in enumerate(itertools.pairwise(ends))
    ]


class Piece(NamedTuple):
    """A box of a stack, with as much around it as was asked for and the stack has."""

    values: Sliceable
    mask: Mask | None
    operand: Sliceable | None  # a second array, with an entry for each of the values
    core: Box
    origin: Shape = 0, 0, 0  # where the values start in the whole signal

    @property
    def shape(self) -> Corner:
        return box_shape(self.core)

    def part(self, box: Box, halo: Sequence[int]) -> "Piece":
        """Return a box of the core and its halo, as views."""
        outer, core, origin = [slice(None)], [], []
        for mine, wanted, margin, corner in zip(self.core, box, halo, self.origin, strict=True):
            start, stop = mine.start + wanted.start, mine.start + wanted.stop
            first = start - margin if start > margin else 0
            outer.append(slice(first, stop + margin))
            core.append(slice(start - first, stop - first))
            origin.append(corner + first)
        return self.converted(itemgetter(tuple(outer)), tuple(core), tuple(origin))

    def converted(self, convert: Callable[[Sliceable], Sliceable], core: Box = (), origin: Shape = ()) -> "Piece":
        """Return the piece with a function applied to each of its arrays, and perhaps with a new core and origin."""
        mask = None if self.mask is None else convert(self.mask)
        operand = None if self.operand is None else convert(self.operand)
        return Piece(convert(self.values), mask, operand, core or self.core, origin or self.origin)

    def rows(self, rows: slice) -> "Piece":
        return self.converted(itemgetter(rows))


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


@dataclass(eq=False)
class SignalAxes:
    """Which axes span one signal, and which holds its channels. The rest index signals, unless their length is 1."""

    shape: Shape
    axes: tuple[int, ...]
    channel: tuple[int, ...]  # one axis, or none

    def __post_init__(self) -> None:
        others = [axis for axis in range(len(self.shape)) if axis not in self.axes + self.channel]
        self.batch = tuple(axis for axis in others if self.shape[axis] != 1)
        self.batch_shape = tuple(self.shape[axis] for axis in self.batch)
        self.signal_count = math.prod(self.batch_shape)
        self.channels = self.shape[self.channel[0]] if self.channel else 1
        self.signal_shape = (1,) * (3 - len(self.axes)) + tuple(self.shape[axis] for axis in self.axes)
        self.signal_size = self.channels * math.prod(self.signal_shape)  # in all its channels
        self.order = (*others, *self.channel, *self.axes)

        samples = min(max(self.signal_count * self.signal_size // STACKS_WANTED, SMALLEST_STACK), LARGEST_STACK)
        self.stack_length = max(min(samples // max(self.signal_size, 1), self.signal_count), 1)  # in signals

    def signals(self, array: Sliceable) -> Sliceable:
        """Return a view with the batch axes first, and then (channels, depth, height, width)."""
        lengths = (1,) * (3 - len(self.axes)) + tuple([array.shape[axis] for axis in self.axes])
        return array.transpose(self.order).reshape(*self.batch_shape, self.channels, *lengths)

    def groups(self, length: int = 0) -> list[range]:
        """Return the numbers of the signals that go in each stack, of this length or the usual one."""
        count, length = self.signal_count, length or self.stack_length
        return [range(start, min(start + length, count)) for start in range(0, count, length)]

    def shares_stacks(self, count: int, workers: int | None) -> bool:
        """Return whether threads should share out so many stacks, and not the tiles of each in turn."""
        is_small = self.signal_size < SHORT * self.channels
        return count > 1 and (is_small or count >= STACKS_FOR_A_THREAD * tasks.thread_count(workers))

    def index(self, group: range) -> tuple[Any, ...]:
        """Return the index of a group in `signals`. It gives a view, unless several signals span several axes."""
        if len(self.batch) < 2:
            return (slice(group.start, group.stop),) * len(self.batch)
        return np.unravel_index(group[0] if len(group) == 1 else np.array(group), self.batch_shape)
