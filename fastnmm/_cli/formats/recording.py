"""A recording: an array from a file, with how its numbers are stored and what they mean in another format."""

import dataclasses
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.errors import Unsupported
from fastnmm._engine.tiles import Sliceable
from fastnmm._types import Array

# What the colour channels of a picture are. Light is grey, RGB or any channels in which more is brighter. Inverted
# is grey in which 0 is white. Lab has a and b shifted, so that the middle of their range is neutral.
ColourSpace = Literal["light", "inverted", "CMYK", "LAB", "YCbCr"]
NEUTRAL_CHROMA = 128  # in 8 bits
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


BYTES = Encoding.named("uint8")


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

    def rgb_of(self, colours: Array) -> Array:
        """Return YCbCr, Lab or CMYK as RGB. Both have the range of a byte, and their channels last."""
        if self.space == "YCbCr":  # by section 21 of the TIFF 6.0 specification
            black, white = np.array(self.black_and_white, np.float32).reshape(3, 2).T
            ranges = np.array([BYTES.highest, NEUTRAL_CHROMA - 1, NEUTRAL_CHROMA - 1], np.float32)
            luma, blue_chroma, red_chroma = np.moveaxis((colours - black) * ranges / (white - black), -1, 0)
            red_weight, green_weight, blue_weight = self.luma
            red = luma + red_chroma * (2 - 2 * red_weight)
            blue = luma + blue_chroma * (2 - 2 * blue_weight)
            return np.stack([red, (luma - red_weight * red - blue_weight * blue) / green_weight, blue], -1)

        from PIL import Image, ImageCms  # here, since arrays need no extra

        rows = BYTES.encode_whole(colours).reshape(-1, *colours.shape[-2:])
        image = Image.merge(self.space, [Image.fromarray(channel) for channel in np.moveaxis(rows, -1, 0)])
        if self.space == "CMYK" and self.profile:
            try:
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, io.BytesIO(self.profile), srgb, outputMode="RGB") or image
            except ImageCms.PyCMSError as error:
                raise Unsupported(f"the picture's CMYK profile cannot be used ({error}); write a TIFF") from error
        return np.asarray(image.convert("RGB")).reshape(*colours.shape[:-1], 3)


class Sound(NamedTuple):
    """How samples are played."""

    rate: int
    speakers: int | None  # WAV's channel mask
    tags: Mapping[str, str]  # by their Vorbis names, such as TITLE


class Recording(NamedTuple):
    values: Sliceable  # in the units of the stored samples, with NaN in gaps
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

    def colours(self) -> Sliceable:
        """Return the channels other than alpha, with any premultiplication undone."""
        if not self.alpha:
            return self.values
        colours = np.delete(self.values, self.alpha, self.channel_axis)
        opacity = self._opacity()
        return colours if opacity is None else colours / np.where(opacity > 0, opacity, 1)

    def with_colours(self, colours: Sliceable) -> "Recording":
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

    def standard(self) -> "Recording":
        """Return a picture as grey, RGB or CMYK that is not premultiplied, which is all that an array needs."""
        space = self.appearance and self.appearance.space
        plain = self
        if self.appearance and self.appearance.premultiplied:
            plain = self._shown_with(premultiplied=False).with_colours(self.colours())
        if space != "inverted":
            return plain._in_rgb() if space in ("YCbCr", "LAB") else plain
        plain = plain._shown_with(space="light")
        if self.encoding.is_float:  # floats have no value for black, so readers take them as they are
            return plain
        darkness = plain.colours().astype(self.encoding.float_dtype)
        return plain.with_colours(self.encoding.lowest + self.encoding.highest - darkness)

    def displayed(self, *, keep_inks: bool) -> "Recording":
        """Return a picture as a viewer shows it: in light, through any tint, and in 8 bits at least."""
        if self.appearance is None:
            return self
        picture = self._gaps_as_alpha().standard()
        tint = self.appearance.tint
        if self.appearance.space == "CMYK" and not keep_inks:
            return picture._in_rgb()
        if tint is None or picture.channel_axis is not None:
            return picture.in_bytes() if picture.encoding.depth < BYTES.depth else picture
        if (tint == np.arange(len(tint))[:, None]).all():
            return picture
        colours = tint[picture.encoding.encode(picture.values)]
        return picture._replace(values=colours, encoding=BYTES, channel_axis=colours.ndim - 1)._shown_with(tint=None)

    def in_bytes(self) -> "Recording":
        """Return unsigned integers rescaled, so that white is 255."""
        return self._replace(values=self.values * np.float32(BYTES.highest / self.encoding.highest), encoding=BYTES)

    def _shown_with(self, **changes: Any) -> "Recording":
        return self._replace(appearance=(self.appearance or Appearance())._replace(**changes))

    def _gaps_as_alpha(self) -> "Recording":
        """Return a picture whose gaps are transparent, as a map viewer shows them."""
        encoding = self.encoding
        if encoding.dtype.kind != "u" or encoding.is_packed or not encoding.missing:
            return self
        values = channels_last(self.values, self.channel_axis)
        is_gap = np.isnan(values)
        values = np.where(is_gap, next(iter(encoding.markers), 0), values)
        if not self.alpha:
            values = np.concatenate([values, np.full_like(values[..., :1], encoding.highest)], axis=-1)
        alpha = self.alpha or (self.channels,)
        values[is_gap.all(axis=-1), alpha[0]] = 0
        unmarked = Encoding(encoding.dtype, encoding.bits)
        return self._replace(values=values, encoding=unmarked, channel_axis=values.ndim - 1, alpha=alpha)

    def _in_rgb(self) -> "Recording":
        """Return a picture in YCbCr, Lab or CMYK as 8-bit RGB, followed by its alpha."""
        appearance = self.appearance or Appearance()
        space, axis = appearance.space, self.channel_axis
        count = 4 if space == "CMYK" else 3
        if axis is None or self.channels - len(self.alpha) != count:
            raise Unsupported(f"{space} needs {count} channels to be converted, and this has others; write a TIFF")
        if self.encoding.dtype.kind != "u" or (space == "YCbCr" and self.encoding.depth != BYTES.depth):
            raise Unsupported(f"{space} in {self.encoding.name} cannot be converted; write a TIFF")
        picture = self if space == "YCbCr" else self.in_bytes()._shown_with(profile=None)
        rgb = np.moveaxis(appearance.rgb_of(channels_last(picture.colours(), axis)), -1, axis)
        values = np.concatenate([rgb, np.take(picture.values, np.array(self.alpha, int), axis)], axis)
        return picture._replace(values=values, alpha=tuple(range(3, values.shape[axis])))._shown_with(space="light")


def channels_last(values: Sliceable, channel_axis: int | None) -> Array:
    return np.asarray(values)[..., None] if channel_axis is None else np.moveaxis(np.asarray(values), channel_axis, -1)
