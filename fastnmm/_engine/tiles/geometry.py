"""Seeing an array as signals, images or volumes, and cutting them into tiles.

Signals are handled in *stacks* of shape (rows, depth, height, width). The rows are the channels of one signal, or of
several small ones, so that small signals share the cost of Python.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np

from fastnmm._engine import tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._types import Array, Mask

if TYPE_CHECKING:
    import dask.array
    import zarr

Shape = tuple[int, ...]
Corner = tuple[int, int, int]
Box = tuple[slice, ...]
Sliceable = Union[Array, "dask.array.Array", "zarr.Array"]  # CuPy's arrays pass for NumPy's

GOLDEN_RATIO = 0.6180339887  # its multiples' fractional parts are as evenly spread as any

LARGEST_STACK = 1 << 18  # samples of small signals that are handled together: they stay in the cache
SMALLEST_STACK = 1 << 16  # below this, Python costs more than the kernels
STACKS_WANTED = 16  # so that every thread has some
STACKS_FOR_A_THREAD = 4  # with so many, it is quicker to share out stacks than the tiles of each


def box_shape(box: Box) -> Shape:
    return tuple([side.stop - side.start for side in box])


def box_corner(box: Box) -> Corner:
    return box[0].start, box[1].start, box[2].start


def box_size(box: Box) -> Corner:
    """Return the shape of a box of a stack, as kernels take it."""
    depth, height, width = box_shape(box)
    return depth, height, width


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
    core: Box
    mask: Mask | None = None
    operand: Sliceable | None = None  # a second array, with an entry for each of the values
    origin: Shape = 0, 0, 0  # where the values start in the whole signal

    @property
    def shape(self) -> Shape:
        return box_shape(self.core)

    def part(self, box: Box, halo: Sequence[int]) -> "Piece":
        """Return a box of the core and its halo, as views."""
        outer = [slice(None)]
        core = []
        for mine, wanted, margin, length in zip(self.core, box, halo, self.values.shape[1:], strict=True):
            start = mine.start + wanted.start
            stop = mine.start + wanted.stop
            first = max(start - margin, 0)
            outer.append(slice(first, min(stop + margin, length)))
            core.append(slice(start - first, stop - first))
        origin = tuple([start + side.start for start, side in zip(self.origin, outer[1:], strict=True)])
        return self._sliced(tuple(outer), tuple(core), origin)

    def rows(self, rows: slice) -> "Piece":
        return self._sliced((rows,), self.core, self.origin)

    def converted(self, convert: Callable[[Sliceable], Sliceable]) -> "Piece":
        """Return the piece with a function applied to each of its arrays."""
        values, mask, operand = (
            None if array is None else convert(array) for array in (self.values, self.mask, self.operand)
        )
        return self._replace(values=values, mask=mask, operand=operand)

    def _sliced(self, index: Box, core: Box, origin: Shape) -> "Piece":
        mask = None if self.mask is None else self.mask[index]
        operand = None if self.operand is None else self.operand[index]
        return Piece(self.values[index], core, mask, operand, origin)


@dataclass(frozen=True)
class SignalAxes:
    """Which axes span one signal, and which holds its channels. The rest index signals, unless their length is 1."""

    shape: Shape
    axes: tuple[int, ...]
    channel: tuple[int, ...]  # one axis, or none

    @cached_property
    def batch(self) -> tuple[int, ...]:
        taken = self.axes + self.channel
        return tuple(axis for axis, length in enumerate(self.shape) if length != 1 and axis not in taken)

    @cached_property
    def batch_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.batch)

    @cached_property
    def signal_count(self) -> int:
        return math.prod(self.batch_shape)

    @cached_property
    def channels(self) -> int:
        return self.shape[self.channel[0]] if self.channel else 1

    @cached_property
    def signal_shape(self) -> Shape:
        """Depth, height and width."""
        return (1,) * (3 - len(self.axes)) + tuple(self.shape[axis] for axis in self.axes)

    @cached_property
    def signal_size(self) -> int:
        """The samples in all the channels of one signal."""
        return self.channels * math.prod(self.signal_shape)

    def signals(self, array: Sliceable) -> Sliceable:
        """Return a view with the batch axes first, and then (channels, depth, height, width)."""
        order, index = self._as_signals
        return array.transpose(order)[index]

    @cached_property
    def _as_signals(self) -> tuple[Shape, tuple[Any, ...]]:
        used = self.batch + self.channel + self.axes
        unused = tuple(axis for axis in range(len(self.shape)) if axis not in used)
        index: list[Any] = [0] * len(unused) + [slice(None)] * len(self.batch)
        index.append(slice(None) if self.channel else None)
        index += [None] * (3 - len(self.axes))
        return unused + used, (*index, ...)

    @cached_property
    def stack_length(self) -> int:
        """How many signals go in a stack."""
        samples = min(max(self.signal_count * self.signal_size // STACKS_WANTED, SMALLEST_STACK), LARGEST_STACK)
        return max(min(samples // self.signal_size, self.signal_count), 1)

    def groups(self, length: int = 0) -> list[range]:
        """Return the numbers of the signals that go in each stack, of this length or the usual one."""
        count, length = self.signal_count, length or self.stack_length
        return [range(start, min(start + length, count)) for start in range(0, count, length)]

    def shares_stacks(self, count: int, workers: int | None) -> bool:
        """Return whether threads should share out so many stacks, and not the tiles of each in turn."""
        is_small = math.prod(self.signal_shape) < SHORT
        return count > 1 and (is_small or count >= STACKS_FOR_A_THREAD * tasks.thread_count(workers))

    def index(self, group: range) -> tuple[Any, ...]:
        """Return the index of a group in `signals`. It gives a view, unless several signals span several axes."""
        if len(self.batch) == 1 and len(group) > 1:
            return (slice(group.start, group.stop),)
        if not self.batch:
            return ()
        return np.unravel_index(group[0] if len(group) == 1 else np.array(group), self.batch_shape)

    def stack(self, group: range, values: Sliceable, mask: Sliceable = None, operand: Sliceable = None) -> Piece:
        """Return a group of signals, from arrays of this shape."""

        def rows(array: Sliceable) -> Sliceable:
            if array is None:
                return None
            picked = self.signals(array)[self.index(group)]
            return picked.reshape(-1, *self.signal_shape) if len(group) > 1 else picked

        return Piece(rows(values), whole_box(self.signal_shape), rows(mask), rows(operand))
