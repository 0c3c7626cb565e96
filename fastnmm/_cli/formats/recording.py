"""A recording: an array from a file, with how its numbers are stored and what its samples and axes mean."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.streaming import AnyArray
from fastnmm._types import Array

# What the colour channels of a picture are. Light is grey, RGB or any channels in which more is brighter. Inverted
# is grey in which 0 is white. Lab has a and b shifted, so that the middle of their range is neutral.
ColourSpace = Literal["light", "inverted", "CMYK", "LAB", "YCbCr"]
PerChannel = float | list["PerChannel"]  # one number for all, or nested lists that broadcast against the values


@dataclasses.dataclass(unsafe_hash=True)
class Encoding:
    """How numbers are stored: their type, the values that mark gaps, and any scale and offset."""

    dtype: np.dtype
    bits: int | None = None  # of an integer that does not fill its dtype
    step: int = 1  # between the integers that may be stored, if their low bits are padding
    missing: tuple[float, ...] = ()  # the stored values that mark a gap; the first is the one that we write
    # Zarr's own fill value marks gaps too, but other programs read it as a number. So it stays one in any format.
    missing_is_literal: bool = False
    scale: PerChannel = dataclasses.field(default=1.0, hash=False)  # a stored value means value * scale + offset
    offset: PerChannel = dataclasses.field(default=0.0, hash=False)

    def __post_init__(self) -> None:
        if not (np.all(self.scale) and np.isfinite(np.add(self.scale, self.offset)).all()):
            raise ValueError("its scale must be finite and not 0, and its offset finite")
        self.name = f"{self.dtype.name.rstrip('0123456789')}{self.bits}" if self.bits else self.dtype.name
        self.is_float = self.dtype.kind in "fc"
        self.is_complex = self.dtype.kind == "c"
        self.is_packed = (self.scale, self.offset) != (1, 0)
        self.depth = self.bits or (1 if self.dtype.kind == "b" else 8 * self.dtype.itemsize)
        self.lowest = -(1 << (self.depth - 1)) if self.dtype.kind == "i" else 0
        self.highest = self.lowest + (1 << self.depth) - 1
        self.full_scale = 1.0 if self.is_float else -self.lowest  # the amplitude of the loudest sound
        self.markers = [value for value in self.missing if not math.isnan(value)]  # which could be mistaken for data

    @classmethod
    def named(cls, name: str) -> "Encoding":
        return cls(np.dtype(np.int32), bits=24) if name == "int24" else cls(np.dtype(name))

    @property
    def float_dtype(self) -> np.dtype:
        """The dtype that estimates of these values are computed in."""
        return np.result_type(self.dtype, np.float32)

    def holds(self, value: float) -> bool:
        """Return whether a value can be stored exactly."""
        if not self.is_float:
            return self.lowest <= value <= self.highest and value == round(value)
        with np.errstate(over="ignore"):
            return math.isnan(value) or self.dtype.type(value).item() == value

    def as_marks(self, numbers: Sequence[float]) -> tuple[float, ...]:
        """Return the stored values that a file means by its marks of gaps. Every NaN is the same object, so equal."""
        with np.errstate(over="ignore"):
            stored = np.array(numbers, self.dtype).real.tolist() if self.is_float else numbers
        return tuple(math.nan if math.isnan(value) else value for value in stored if self.holds(value))

    def retyped(self, wanted: "Encoding | None") -> "Encoding":
        """Return this encoding with another's dtype. Gaps keep their mark, and values their units."""
        if wanted is None or wanted.name == self.name:
            return self
        if self.is_complex != wanted.is_complex:
            raise Unsupported(f"{self.name} cannot become {wanted.name}, since only one is complex; leave out --dtype")
        for marker in self.markers:
            if not wanted.holds(marker):
                raise Unsupported(f"{wanted.name} cannot hold {marker}, which marks gaps here; choose another --dtype")
        missing = self.missing if wanted.is_float else tuple(self.markers)
        return dataclasses.replace(self, dtype=wanted.dtype, bits=wanted.bits, step=1, missing=missing)

    def decoded(self, stored: Array) -> Array:
        """Return stored values with NaN in their gaps."""
        if not self.markers:
            return stored
        values = np.array(stored, self.float_dtype)
        for marker in self.markers:
            values[stored == marker] = np.nan
        return values

    def meaning(self, values: Array) -> Array:
        """Return the numbers that packed values stand for."""
        meant: Array = np.multiply(values, self.scale, dtype=np.result_type(values, np.float64))
        meant += self.offset
        return meant

    def encode(self, values: Array) -> Array:
        """Return values as they are stored: rounded, clipped, and with their gaps marked."""
        if not self.markers:
            return self._rounded(values)
        is_gap = np.isnan(values)
        stored = self._rounded(np.where(is_gap, 0, values))
        for marker in self.markers:  # data must not come to read as a gap
            clashes = stored == marker
            stored[clashes] = self._beside(marker, above=values[clashes] >= marker)
        stored[is_gap] = self.missing[0]
        return stored

    def _beside(self, marker: float, above: Array) -> Array:
        """Return the value next to a marker that can be stored, on the side that each sample was."""
        if self.is_float:
            towards = np.where(above, np.inf, -np.inf).astype(self.dtype)
            return np.asarray(np.nextafter(self.dtype.type(marker), towards))
        lower = marker - 1 if marker > self.lowest else marker + 1
        upper = marker + 1 if marker < self.highest else marker - 1
        return np.where(above, upper, lower)

    def _rounded(self, values: Array) -> Array:
        if self.is_float:
            try:
                with np.errstate(over="raise"):
                    return values.astype(self.dtype, copy=False)
            except FloatingPointError:
                most = f"{float(np.finfo(self.dtype).max):.5g}, the most that {self.name} holds"
                raise Unsupported(f"the result has values beyond {most}; choose a wider --dtype") from None
        if values.dtype == self.dtype and not self.bits:
            return values
        if not np.isfinite(values).all():
            raise Unsupported(f"the result has gaps (NaN or infinity), which {self.name} cannot hold; keep floats")
        highest = self.highest + 1 - self.step
        whole = values.astype(np.result_type(values.dtype, self.float_dtype))
        whole = np.rint(whole, out=whole) if self.step == 1 else self.step * np.rint(whole / self.step)
        # The highest 64-bit integer rounds up as a float, and would then wrap round.
        limit = highest if float(highest) == highest else np.nextafter(float(highest), 0)
        return np.asarray(np.clip(whole, self.lowest, limit, out=whole), self.dtype)

    def encode_whole(self, values: Array) -> Array:
        """Return `encode` of a large array, without temporary copies of all of it."""
        stored = np.empty(values.shape, self.dtype)
        streaming.store(values, self.encode, stored)
        return stored


class Appearance(NamedTuple):
    """How a picture's samples are shown."""

    space: ColourSpace = "light"
    premultiplied: bool = False  # by alpha
    tint: Array | None = None  # an 8-bit colour for each intensity
    luma: tuple[float, ...] = (0.299, 0.587, 0.114)  # YCbCr's weights of red, green and blue; these are TIFF's default
    black_and_white: tuple[float, ...] = (0, 255, 128, 255, 128, 255)  # YCbCr's codes for them, in each channel
    profile: bytes | None = None  # ICC
    exif: bytes | None = None  # a TIFF structure, with the orientation in it
    dpi: tuple[float, float] | None = None


class Sound(NamedTuple):
    """How samples are played."""

    rate: int
    speakers: int | None  # WAV's channel mask
    tags: Mapping[str, str]  # by their Vorbis names, such as TITLE


class Recording(NamedTuple):
    values: AnyArray  # in the units of the stored samples, with NaN in gaps
    encoding: Encoding
    axis_names: tuple[str | None, ...] = ()
    axes: tuple[int, ...] | None = None  # those of one signal; None if the file does not say
    channel_axis: int | None = None
    alpha: tuple[int, ...] = ()  # the channels that are transparency
    appearance: Appearance | None = None
    sound: Sound | None = None

    @property
    def channels(self) -> int:
        return 1 if self.channel_axis is None else int(self.values.shape[self.channel_axis])

    def page_count(self, format_name: str) -> int:
        shape = self.values.shape
        lengths = [length for axis, length in enumerate(shape) if axis != self.channel_axis]
        if len(lengths) < 2 or 0 in shape:
            advice = "write .npy or its own format"
            raise Unsupported(f"data of shape {shape} is not a picture, so it cannot be {format_name}; {advice}")
        return math.prod(lengths[:-2])

    def retyped(self, wanted: Encoding | None) -> "Recording":
        return self._replace(encoding=self.encoding.retyped(wanted))

    def colours(self) -> AnyArray:
        """Return the channels other than alpha, with any premultiplication undone."""
        if not self.alpha:
            return self.values
        colours = np.delete(self.values, self.alpha, self.channel_axis)
        opacity = self._opacity()
        return colours if opacity is None else colours / np.where(opacity > 0, opacity, 1)

    def with_colours(self, colours: AnyArray) -> "Recording":
        """Return this recording with other colours, and its own alpha."""
        if not self.alpha or self.channel_axis is None:
            return self._replace(values=colours)
        opacity = self._opacity()
        if opacity is not None:
            colours = np.where(opacity > 0, colours * opacity, self.colours())
        values = self.values.astype(np.result_type(colours.dtype, self.values.dtype))
        channels = np.moveaxis(values, self.channel_axis, 0)
        channels[np.delete(np.arange(self.channels), self.alpha)] = np.moveaxis(colours, self.channel_axis, 0)
        return self._replace(values=values)

    def _opacity(self) -> Array | None:
        """Return what the stored colours have been multiplied by, if anything."""
        if not self.appearance or not self.appearance.premultiplied:
            return None
        alpha: Array = np.take(self.values, self.alpha[:1], self.channel_axis).astype(np.float64)
        return alpha if self.encoding.is_float else alpha / self.encoding.highest

    def unpacked(self) -> "Recording":
        """Return the values with their scale and offset applied and NaN in gaps, for a format that stores neither."""
        encoding = self.encoding
        if encoding.is_packed:
            missing = (math.nan,) if encoding.missing else ()
            double = np.result_type(encoding.dtype, np.float64)
            meant = streaming.each_block(encoding.meaning, self.values, double)
            return self._replace(values=meant, encoding=Encoding(double, missing=missing))
        needs_nan = encoding.markers or (encoding.missing and not encoding.is_float)
        if needs_nan and not encoding.missing_is_literal:
            return self._replace(encoding=Encoding(encoding.float_dtype, missing=(math.nan,)))
        return self
