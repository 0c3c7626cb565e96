"""Seeing an array as stacks of signals."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastnmm._engine import tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._engine.tiles.geometry import Piece, Shape, Sliceable, whole_box

LARGEST_STACK = 1 << 18  # samples of small signals that are handled together: they stay in the cache
SMALLEST_STACK = 1 << 16  # below this, Python costs more than the kernels
STACKS_WANTED = 16  # so that every thread has some
STACKS_FOR_A_THREAD = 4  # with so many, it is quicker to share out stacks than the tiles of each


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
