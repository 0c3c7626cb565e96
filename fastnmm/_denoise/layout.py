"""Which axes of an array are transformed, which holds channels, and which index separate signals."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Piece, Shape
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Data

STACK = 1 << 17  # samples of small signals that are handled together


@dataclass(frozen=True)
class Layout:
    """Axes of length 1 are in none of the three groups."""

    shape: Shape
    axes: tuple[int, ...]
    channel: tuple[int, ...]

    @classmethod
    def of(cls, shape: Shape, axes: Any, channel_axis: Any, is_table: bool = False) -> "Layout":
        channel = checks.axis(channel_axis, len(shape), "channel_axis")
        if axes is None:
            chosen = [axis for axis, length in enumerate(shape) if length > 1 and axis != channel]
            _refuse_ambiguity(shape, chosen, is_table)
        else:
            given = list(axes) if np.iterable(axes) and not isinstance(axes, str) else [axes]
            chosen = sorted(
                {axis for axis in (checks.axis(axis, len(shape), "axes") for axis in given) if axis is not None}
            )
            if not 1 <= len(chosen) == len(given) <= 3:
                raise ValueError(f"axes must be one to three different axes, not {axes!r}")
            if channel in chosen:
                raise ValueError(f"axis {channel} cannot be both in axes and the channel_axis")
        channels = () if channel is None or shape[channel] == 1 else (channel,)
        return cls(shape, tuple(axis for axis in chosen if shape[axis] != 1), channels)

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(
            axis for axis, length in enumerate(self.shape) if length != 1 and axis not in self.axes + self.channel
        )

    @property
    def batch_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.batch)

    @property
    def channels(self) -> int:
        return self.shape[self.channel[0]] if self.channel else 1

    @property
    def signal_shape(self) -> Shape:
        return (1,) * (3 - len(self.axes)) + tuple(self.shape[axis] for axis in self.axes)

    def signals(self, array: Data) -> Data:
        """A view with the batch axes first, and then (channels, depth, height, width)."""
        used = self.batch + self.channel + self.axes
        unused = tuple(axis for axis in range(len(self.shape)) if axis not in used)
        everything = (slice(None),)
        index = (0,) * len(unused) + everything * len(self.batch) + (everything if self.channel else (None,))
        return array.transpose(unused + used)[(*index, *(None,) * (3 - len(self.axes)), ...)]

    def per_channel(self, figures: Array) -> Any:
        """Give figures for each signal and channel the order of the array's own axes."""
        spread = figures.reshape([self.shape[axis] for axis in self.batch + self.channel])
        return spread.transpose(np.argsort(self.batch + self.channel))[()]

    def groups(self) -> list[range]:
        """The numbers of the signals that go in each stack."""
        count, each = math.prod(self.batch_shape), self.channels * math.prod(self.signal_shape)
        size = max(min(max(count * each // 16, STACK // 8), STACK) // each, 1)
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def index(self, group: range) -> tuple[Any, ...]:
        """Picks a group from `signals`: as a view if it is one signal, and otherwise as a copy."""
        return np.unravel_index(group[0] if len(group) == 1 else np.array(group), self.batch_shape)

    def stack(self, values: Data, mask: Array | None, group: range) -> Piece:
        def rows(array: Data) -> Data:
            picked = self.signals(array)[self.index(group)]
            return picked.reshape(-1, *picked.shape[-3:]) if len(group) > 1 else picked

        return Piece.whole(rows(values), None if mask is None else rows(mask))

    def like(self, shape: Shape) -> "Layout":
        """The layout of more data of this kind. It may have other sizes, and a single signal may gain batch axes."""
        used = sorted(self.batch + self.channel + self.axes)
        long = [axis for axis, length in enumerate(shape) if length != 1]
        if len(long) < len(used):
            long = list(range(len(shape)))
        if len(long) < len(used):
            raise ValueError(f"x has shape {shape}, too few dimensions for a denoiser fitted on {self.shape}")
        place = dict(zip(used, long[len(long) - len(used) :], strict=True))
        other = Layout(shape, tuple(place[axis] for axis in self.axes), tuple(place[axis] for axis in self.channel))
        if other.channels != self.channels:
            raise ValueError(f"x has {other.channels} channels, but the denoiser was fitted on {self.channels}")
        if self.batch and other.batch_shape != self.batch_shape:
            raise ValueError(
                f"x holds a batch of shape {other.batch_shape}, but the denoiser was fitted on {self.batch_shape}"
            )
        if other.batch and not self.batch:
            _refuse_ambiguity(shape, list(other.axes), False)
        return other


def _refuse_ambiguity(shape: Shape, axes: list[int], is_table: bool) -> None:
    if len(axes) > 3:
        raise ValueError(f"x has shape {shape}, and at most three axes can be transformed: pass axes")
    short = [axis for axis in axes if 2 <= shape[axis] <= 4]
    if len(axes) > 1 and (is_table or 0 < len(short) < len(axes)):
        axis = 1 if is_table else short[-1]
        others = tuple(other for other in axes if other != axis)
        raise ValueError(
            f"x has shape {shape}, and axis {axis} is ambiguous: pass channel_axis={axis} if it holds channels, "
            f"axes={others} if it holds separate signals, or axes={tuple(axes)} to transform along it too"
        )
