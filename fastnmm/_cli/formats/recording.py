"""A file's samples, what their axes mean, and what must survive a round trip."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli.arrays import copy_rounded
from fastnmm._engine.blocks import Array


@dataclass
class Recording:
    values: Any
    axes: tuple[int, ...] | None = None  # None if the file does not say
    channel_axis: int | None = None
    alpha: tuple[int, ...] = ()  # the channels that are transparency
    bits: int | None = None  # if fewer than the dtype has
    extras: dict[str, Any] = field(default_factory=dict)  # what only a file of the same format can keep, by its suffix

    def colours(self) -> Any:
        """The values without their alpha channels."""
        return np.delete(self.values, self.alpha, self.channel_axis) if self.alpha else self.values

    def with_colours(self, colours: Any) -> Any:
        if not self.alpha or self.channel_axis is None:
            return colours
        values = self.values.astype(colours.dtype)
        channels = np.moveaxis(values, self.channel_axis, 0)
        channels[np.delete(np.arange(len(channels)), self.alpha)] = np.moveaxis(colours, self.channel_axis, 0)
        return values


Writer = Callable[[Path, Array], None]


def in_dtype(values: Array, dtype: np.dtype[Any], bits: int | None = None) -> Array:
    stored = copy_rounded(values, np.empty(values.shape, dtype))
    if bits:
        low = -(1 << (bits - 1)) if dtype.kind == "i" else 0
        np.clip(stored, low, low + (1 << bits) - 1, out=stored)
    return stored


def picture_axes(source: Recording, suffix: str) -> tuple[int, int | None]:
    """The number of pages, and the axis of the colours, if the data can be a picture."""
    shape, channel = source.values.shape, source.channel_axis
    others = [length for axis, length in enumerate(shape) if axis != channel]
    if len(others) < 2:
        raise ValueError(
            f"data of shape {shape} is not a picture, so it cannot be {suffix}; write .npy or its own format"
        )
    return int(np.prod(others[:-2])), channel
