"""Which axes of an array are transformed, which holds channels, and which index separate signals."""

import functools
from typing import Any

import numpy as np

from fastnmm._engine.tiles import Shape, SignalAxes
from fastnmm._inputs import checks
from fastnmm._types import Floats

MOST_AXES = 3
CHANNEL_COUNTS = range(2, 5)  # stereo to RGBA: an axis so short could be channels, separate signals or space
SHORTEST_LINE = 16  # samples, which fill a vector of the kernels


class Layout(SignalAxes):
    """What a user's arguments say of an array's axes."""

    @classmethod
    def of(cls, shape: Shape, axes: Any, channel_axis: Any) -> "Layout":
        channel = checks.axis(channel_axis, len(shape), "channel_axis")
        return _layout(shape, None if axes is None else _named_axes(axes, len(shape)), channel)

    def like(self, shape: Shape) -> "Layout":
        """Return the layout of more data of this kind. Its sizes may differ, and one signal may gain batch axes."""
        if shape == self.shape:
            return self
        other = self._resized(shape, self.batch, "x")
        if self.batch and other.batch_shape != self.batch_shape:
            raise ValueError(
                f"x holds a batch of shape {other.batch_shape}, but the denoiser was fitted on {self.batch_shape}"
            )
        if other.batch and not self.batch:
            _refuse_ambiguity(shape, sorted(other.axes))
        return other

    @property
    def roles(self) -> list[int]:
        """The axes that are transformed, or hold channels or signals."""
        return sorted(self.batch + self.channel + self.axes)

    def of_sample(self, shape: Shape) -> "Layout":
        """Return the layout of a noise sample, which has the axes and channels of one signal."""
        other = self._resized(shape, (), "noise_sample")
        if other.batch or any(shape[axis] < 2 for axis in other.axes):
            raise ValueError(
                f"noise_sample has shape {shape}, but needs the {len(self.axes + self.channel)} axes of one signal of x"
            )
        return other

    def _resized(self, shape: Shape, batch: tuple[int, ...], name: str) -> "Layout":
        """Return a layout with the same roles, in the same order, for the last axes of another shape."""
        used = sorted(batch + self.channel + self.axes)
        candidates = [axis for axis, length in enumerate(shape) if length != 1]
        if len(candidates) < len(used):
            candidates = list(range(len(shape)))
        if len(candidates) < len(used):
            raise ValueError(f"{name} has shape {shape}, too few dimensions for a denoiser fitted on {self.shape}")

        place = dict(zip(used, candidates[len(candidates) - len(used) :], strict=True))
        other = Layout(shape, tuple(place[axis] for axis in self.axes), tuple(place[axis] for axis in self.channel))
        if other.channels != self.channels:
            raise ValueError(f"{name} has {other.channels} channels, but the denoiser was fitted on {self.channels}")
        return other

    def per_channel(self, figures: Floats) -> Any:
        """Return figures for each signal and channel in the order of the array's axes. Packed ones give their mean."""
        kept = self.batch + self.channel
        spread = figures.reshape([*(self.shape[axis] for axis in kept), -1]).mean(axis=-1)
        return spread.transpose([kept.index(axis) for axis in sorted(kept)])[()]


@functools.lru_cache(64)
def _layout(shape: Shape, axes: tuple[int, ...] | None, channel: int | None) -> Layout:
    """Calls share a layout, and with it all that has been worked out for one."""
    if axes and channel in axes:
        raise ValueError(f"axis {channel} cannot be both in axes and the channel_axis")
    if axes is None:
        chosen = [axis for axis, length in enumerate(shape) if length > 1 and axis != channel]
        _refuse_ambiguity(shape, chosen)
    else:
        chosen = [axis for axis in axes if shape[axis] != 1]
    if chosen and shape[chosen[-1]] < SHORTEST_LINE <= max(shape[axis] for axis in chosen):
        chosen.sort(key=shape.__getitem__)  # the kernels work along the last axis, so they get the longest
    return Layout(shape, tuple(chosen), () if channel is None or shape[channel] == 1 else (channel,))


def _named_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    given = list(axes) if np.iterable(axes) and not isinstance(axes, str) else [axes]
    numbers = {checks.axis(axis, ndim, "axes") for axis in given}
    chosen = sorted(number for number in numbers if number is not None)
    if not 1 <= len(chosen) == len(given) <= MOST_AXES:
        raise ValueError(f"axes must be one to three different axes, not {axes!r}")
    return tuple(chosen)


def _refuse_ambiguity(shape: Shape, axes: list[int]) -> None:
    if len(axes) > MOST_AXES:
        raise ValueError(f"x has shape {shape}, and at most three axes can be transformed: pass axes")
    short = [axis for axis in axes if shape[axis] in CHANNEL_COUNTS]
    if 0 < len(short) < len(axes):
        axis = short[-1]
        others = tuple(other for other in axes if other != axis)
        raise ValueError(
            f"x has shape {shape}, and axis {axis} is ambiguous: pass channel_axis={axis} if it holds channels, "
            f"axes={others} if it holds separate signals, or axes={tuple(axes)} to transform along it too"
        )
