"""Converting a picture's samples to what another format means by them: grey or RGB, with alpha apart."""

import io
from typing import Any

import numpy as np

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats.recording import Appearance, Encoding, Recording
from fastnmm._cli.streaming import AnyArray
from fastnmm._types import Array

BYTES = Encoding(np.dtype(np.uint8))
NEUTRAL_CHROMA = 128  # in 8 bits


def standard(recording: Recording) -> Recording:
    """Return a recording as grey, RGB or CMYK that is not premultiplied, which is all that an array needs."""
    appearance = recording.appearance
    if appearance is None:
        return recording
    if appearance.premultiplied:
        recording = _with_appearance(recording, premultiplied=False).with_colours(recording.colours())
    if appearance.space == "inverted":
        encoding = recording.encoding
        recording = _with_appearance(recording, space="light")
        if not encoding.is_float:  # floats have no value for black, so readers take them as they are
            darkness = recording.colours().astype(encoding.float_dtype)
            return recording.with_colours(encoding.lowest + encoding.highest - darkness)
    if appearance.space == "YCbCr":
        return _from_ycbcr(recording, appearance)
    if appearance.space == "LAB":
        return _through_pillow(recording, "LAB")
    return recording


def displayed(recording: Recording, *, keep_inks: bool = False) -> Recording:
    """Return a recording as a viewer shows it: in light, through any tint, and in 8 bits at least."""
    recording = standard(_gaps_as_alpha(recording))
    appearance = recording.appearance
    if appearance is None:
        return recording
    if appearance.space == "CMYK" and not keep_inks:
        return _through_pillow(recording, "CMYK")
    if appearance.tint is not None and recording.channel_axis is None:
        return _tinted(recording, appearance.tint)
    if recording.encoding.depth < BYTES.depth:
        return in_bytes(recording)
    return recording


def _gaps_as_alpha(recording: Recording) -> Recording:
    """Return a picture whose gaps are transparent, as a map viewer shows them."""
    encoding = recording.encoding
    if recording.appearance is None or encoding.dtype.kind != "u" or encoding.is_packed or not encoding.missing:
        return recording
    values = channels_last(recording.values, recording.channel_axis)
    is_gap = np.isnan(values)
    values = np.where(is_gap, next(iter(encoding.markers), 0), values)
    alpha = recording.alpha
    if not alpha:
        alpha = (recording.channels,)
        values = np.concatenate([values, np.full_like(values[..., :1], encoding.highest)], axis=-1)
    values[is_gap.all(axis=-1), alpha[0]] = 0
    unmarked = Encoding(encoding.dtype, encoding.bits)
    return recording._replace(values=values, encoding=unmarked, channel_axis=values.ndim - 1, alpha=alpha)


def channels_last(values: AnyArray, channel_axis: int | None) -> Array:
    return np.asarray(values)[..., None] if channel_axis is None else np.moveaxis(np.asarray(values), channel_axis, -1)


def in_bytes(recording: Recording) -> Recording:
    """Return unsigned integers rescaled, so that white is 255."""
    gain = np.float32(BYTES.highest / recording.encoding.highest)
    return recording._replace(values=recording.values * gain, encoding=BYTES)


def _with_appearance(recording: Recording, **changes: Any) -> Recording:
    return recording._replace(appearance=(recording.appearance or Appearance())._replace(**changes))


def _tinted(recording: Recording, tint: Array) -> Recording:
    intensities = np.arange(len(tint))
    if (tint == intensities[:, None]).all():
        return recording
    colours = tint[recording.encoding.encode(recording.values)]
    tinted = recording._replace(values=colours, encoding=BYTES, channel_axis=colours.ndim - 1)
    return _with_appearance(tinted, tint=None)


def _colours_last(recording: Recording, count: int, space: str) -> Array:
    if recording.channel_axis is None or recording.channels - len(recording.alpha) != count:
        raise Unsupported(f"{space} needs {count} channels to be converted, and this has others; write a TIFF")
    if recording.encoding.dtype.kind != "u":
        raise Unsupported(f"{space} in {recording.encoding.name} cannot be converted; write a TIFF")
    return channels_last(recording.colours(), recording.channel_axis)


def _with_rgb(recording: Recording, rgb: Array) -> Recording:
    """Return a recording with RGB, given with its channels last, in place of its colours."""
    axis = recording.channel_axis or 0
    alpha = np.take(recording.values, np.array(recording.alpha, int), axis)
    values = np.concatenate([np.moveaxis(rgb, -1, axis), alpha], axis)
    converted = recording._replace(values=values, alpha=tuple(range(3, values.shape[axis])))
    return _with_appearance(converted, space="light")


def _from_ycbcr(recording: Recording, appearance: Appearance) -> Recording:
    """Return RGB, by section 21 of the TIFF 6.0 specification."""
    if recording.encoding.depth != BYTES.depth:
        raise Unsupported(f"YCbCr in {recording.encoding.name} cannot be converted; write a TIFF")
    black = np.array(appearance.black_and_white[0::2], np.float32)
    white = np.array(appearance.black_and_white[1::2], np.float32)
    ranges = np.array([BYTES.highest, NEUTRAL_CHROMA - 1, NEUTRAL_CHROMA - 1], np.float32)
    scaled = (_colours_last(recording, 3, "YCbCr") - black) * ranges / (white - black)
    luma, blue_chroma, red_chroma = np.moveaxis(scaled, -1, 0)

    red_weight, green_weight, blue_weight = appearance.luma
    red = luma + red_chroma * (2 - 2 * red_weight)
    blue = luma + blue_chroma * (2 - 2 * blue_weight)
    green = (luma - red_weight * red - blue_weight * blue) / green_weight
    return _with_rgb(recording, np.stack([red, green, blue], -1))


def _through_pillow(recording: Recording, mode: str) -> Recording:
    """Return Lab or CMYK as 8-bit sRGB, through the picture's profile if it has one for inks."""
    from PIL import Image, ImageCms  # here, since arrays need no extra

    _colours_last(recording, len(mode), mode)  # refuse before rescaling hides the dtype
    recording = in_bytes(recording)
    colours = BYTES.encode_whole(_colours_last(recording, len(mode), mode))

    rows = colours.reshape(-1, *colours.shape[-2:])
    image = Image.merge(mode, [Image.fromarray(channel) for channel in np.moveaxis(rows, -1, 0)])
    profile = recording.appearance and recording.appearance.profile
    if mode == "CMYK" and profile:
        try:
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError as error:
            raise Unsupported(f"the picture's CMYK profile cannot be used ({error}); write a TIFF") from error
    rgb = np.asarray(image.convert("RGB")).reshape(*colours.shape[:-1], 3)
    return _with_appearance(_with_rgb(recording, rgb), profile=None)
