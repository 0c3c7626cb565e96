"""Converting a picture's samples to what another format means by them: grey or RGB, with alpha apart."""

import dataclasses
import io
from typing import Any

import numpy as np

from fastnmm._cli.errors import Unsupported, require
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Look, Recording, Space
from fastnmm._cli.streaming import Array

BYTES = Coding(np.dtype(np.uint8))
NEUTRAL_CHROMA = 128  # in 8 bits


def standard(recording: Recording) -> Recording:
    """A recording in light or in inks, which is not premultiplied. This is all that an array needs."""
    look = recording.look
    if look is None:
        return recording
    if look.premultiplied:
        recording = _seen_as(recording, premultiplied=False).with_colours(recording.colours())
    if look.space is Space.INVERTED:
        return _inverted(recording)
    if look.space is Space.YCBCR:
        return _from_ycbcr(recording, look)
    if look.space is Space.LAB:
        return _through_pillow(recording, "LAB")
    return recording


def displayed(recording: Recording, *, keep_inks: bool = False) -> Recording:
    """A recording as a viewer shows it: in light, through any tint, and in 8 bits at least."""
    recording = standard(recording)
    look = recording.look
    if look is None:
        return recording
    if look.space is Space.CMYK and not keep_inks:
        return _through_pillow(recording, "CMYK")
    if look.tint is not None and recording.channel_axis is None:
        return _tinted(recording, look.tint)
    if recording.coding.depth < BYTES.depth:
        return in_bytes(recording)
    return recording


def in_bytes(recording: Recording) -> Recording:
    """Rescale unsigned integers, so that white is 255."""
    gain = np.float32(BYTES.highest / recording.coding.highest)
    return recording.but(values=recording.values * gain, coding=BYTES)


def _seen_as(recording: Recording, **changes: Any) -> Recording:
    return recording.but(look=dataclasses.replace(recording.look or Look(), **changes))


def _inverted(recording: Recording) -> Recording:
    coding = recording.coding
    recording = _seen_as(recording, space=Space.LIGHT)
    if coding.is_float:  # floats have no value for black, so readers take them as they are
        return recording
    return recording.with_colours(coding.lowest + coding.highest - recording.colours().astype(coding.float_dtype))


def _tinted(recording: Recording, tint: Array) -> Recording:
    intensities = np.arange(len(tint))
    if (tint == intensities[:, None]).all():
        return recording
    colours = tint[recording.coding.encode(recording.values)]
    tinted = recording.but(values=colours, coding=BYTES, channel_axis=colours.ndim - 1)
    return _seen_as(tinted, tint=None)


def _colours_last(recording: Recording, count: int, space: str) -> Array:
    if recording.channel_axis is None or recording.channels - len(recording.alpha) != count:
        raise Unsupported(f"{space} needs {count} channels to be converted, and this has others; write a TIFF")
    if recording.coding.dtype.kind != "u":
        raise Unsupported(f"{space} in {recording.coding.name} cannot be converted; write a TIFF")
    return np.moveaxis(np.asarray(recording.colours()), recording.channel_axis, -1)


def _with_rgb(recording: Recording, rgb: Array) -> Recording:
    """Put RGB, given with its channels last, in place of the colours."""
    axis = recording.channel_axis or 0
    alpha = np.take(recording.values, np.array(recording.alpha, int), axis)
    values = np.concatenate([np.moveaxis(rgb, -1, axis), alpha], axis)
    converted = recording.but(values=values, alpha=tuple(range(3, values.shape[axis])))
    return _seen_as(converted, space=Space.LIGHT)


def _from_ycbcr(recording: Recording, look: Look) -> Recording:
    """By section 21 of the TIFF 6.0 specification."""
    if recording.coding.depth != BYTES.depth:
        raise Unsupported(f"YCbCr in {recording.coding.name} cannot be converted; write a TIFF")
    black = np.array(look.black_and_white[0::2], np.float32)
    white = np.array(look.black_and_white[1::2], np.float32)
    ranges = np.array([BYTES.highest, NEUTRAL_CHROMA - 1, NEUTRAL_CHROMA - 1], np.float32)
    scaled = (_colours_last(recording, 3, "YCbCr") - black) * ranges / (white - black)
    luma, blue_chroma, red_chroma = np.moveaxis(scaled, -1, 0)

    red_weight, green_weight, blue_weight = look.luma
    red = luma + red_chroma * (2 - 2 * red_weight)
    blue = luma + blue_chroma * (2 - 2 * blue_weight)
    green = (luma - red_weight * red - blue_weight * blue) / green_weight
    return _with_rgb(recording, np.stack([red, green, blue], -1))


def _through_pillow(recording: Recording, mode: str) -> Recording:
    """Lab or CMYK as 8-bit sRGB, through the picture's profile if it has one for inks."""
    images = require("PIL.Image", "io", "converting colours")
    management = require("PIL.ImageCms", "io", "converting colours")
    _colours_last(recording, len(mode), mode)  # refuse before rescaling hides the dtype
    recording = in_bytes(recording)
    colours = BYTES.encode_whole(_colours_last(recording, len(mode), mode))

    rows = colours.reshape(-1, *colours.shape[-2:])
    image = images.merge(mode, [images.fromarray(channel) for channel in np.moveaxis(rows, -1, 0)])
    profile = recording.look and recording.look.profile
    if mode == "CMYK" and profile:
        try:
            image = management.profileToProfile(
                image, io.BytesIO(profile), management.createProfile("sRGB"), outputMode="RGB"
            )
        except management.PyCMSError as error:
            raise Unsupported(f"the picture's CMYK profile cannot be used ({error}); write a TIFF") from error
    rgb = np.asarray(image.convert("RGB")).reshape(*colours.shape[:-1], 3)
    return _seen_as(_with_rgb(recording, rgb), profile=None)
