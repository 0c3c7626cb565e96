"""A recording: an array from a file, with what its samples and its axes mean."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.formats.encoding import Encoding
from fastnmm._cli.streaming import AnyArray
from fastnmm._types import Array


class ColourSpace(enum.Enum):
    """What the colour channels of a picture are."""

    LIGHT = "grey, RGB, or any other channels in which more is brighter"
    INVERTED = "grey in which 0 is white"
    CMYK = "inks"
    LAB = "CIELab, with a and b shifted so that the middle of their range is neutral"
    YCBCR = "luma and chroma"


@dataclass(frozen=True)
class Appearance:
    """How a picture's samples are shown."""

    space: ColourSpace = ColourSpace.LIGHT
    premultiplied: bool = False  # by alpha
    tint: Array | None = None  # an 8-bit colour for each intensity
    luma: tuple[float, ...] = (0.299, 0.587, 0.114)  # YCbCr's weights of red, green and blue; these are TIFF's default
    black_and_white: tuple[float, ...] = (0, 255, 128, 255, 128, 255)  # YCbCr's codes for them, in each channel
    profile: bytes | None = None  # ICC
    exif: bytes | None = None  # a TIFF structure, with the orientation in it
    dpi: tuple[float, float] | None = None


@dataclass(frozen=True)
class Sound:
    """How samples are played."""

    rate: int
    speakers: int | None = None  # WAV's channel mask
    tags: Mapping[str, str] = field(default_factory=dict)  # by their Vorbis names, such as TITLE


@dataclass(frozen=True)
class Recording:
    values: AnyArray  # in the units of the stored samples, with NaN in gaps
    encoding: Encoding
    axis_names: tuple[str | None, ...] = ()
    axes: tuple[int, ...] | None = None  # those of one signal; None if the file does not say
    channel_axis: int | None = None
    alpha: tuple[int, ...] = ()  # the channels that are transparency
    appearance: Appearance | None = None
    sound: Sound | None = None
    original: Any = None  # the format's own record of the file, with which it keeps everything else

    @property
    def channels(self) -> int:
        return 1 if self.channel_axis is None else int(self.values.shape[self.channel_axis])

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def retyped(self, wanted: Encoding | None) -> Self:
        return self.replace(encoding=self.encoding.retyped(wanted))

    def colours(self) -> Any:
        """Return the values without their alpha channels, and not multiplied by them."""
        if not self.alpha:
            return self.values
        colours = np.delete(self.values, self.alpha, self.channel_axis)
        opacity = self._opacity()
        return colours if opacity is None else colours / np.where(opacity > 0, opacity, 1)

    def with_colours(self, colours: AnyArray) -> Self:
        """Return this recording with other colours, and its own alpha."""
        if not self.alpha or self.channel_axis is None:
            return self.replace(values=colours)
        opacity = self._opacity()
        if opacity is not None:
            colours = np.where(opacity > 0, colours * opacity, self.colours())
        values = self.values.astype(np.result_type(colours.dtype, self.values.dtype))
        channels = np.moveaxis(values, self.channel_axis, 0)
        channels[np.delete(np.arange(self.channels), self.alpha)] = np.moveaxis(colours, self.channel_axis, 0)
        return self.replace(values=values)

    def _opacity(self) -> Array | None:
        """Return what the stored colours have been multiplied by, if anything."""
        if not self.appearance or not self.appearance.premultiplied:
            return None
        alpha: Array = np.take(self.values, self.alpha[:1], self.channel_axis).astype(np.float64)
        return alpha if self.encoding.is_float else alpha / self.encoding.highest

    def unpacked(self) -> Self:
        """Return the numbers that are meant, with NaN in gaps, for a format that has no scale and no mark for gaps."""
        encoding = self.encoding
        if encoding.is_packed:
            missing = (math.nan,) if encoding.missing else ()
            double = np.result_type(encoding.dtype, np.float64)
            meant = streaming.each_block(encoding.meaning, self.values, double)
            return self.replace(values=meant, encoding=Encoding(double, missing=missing))
        needs_nan = encoding.markers or (encoding.missing and not encoding.is_float)
        if needs_nan and not encoding.missing_is_literal:
            return self.replace(encoding=Encoding(encoding.float_dtype, missing=(math.nan,)))
        return self
