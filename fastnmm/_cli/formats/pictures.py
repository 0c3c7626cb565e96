"""What the picture formats share."""

import contextlib
import math
import struct
import warnings
from collections.abc import Collection

import numpy as np

from fastnmm._cli.errors import Unsupported, require
from fastnmm._cli.formats import limits
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Look, Recording
from fastnmm._cli.streaming import Array

ORIENTATION_TAG = 274
TURNED = range(2, 9)  # the orientations other than upright
PILLOWS_DAMAGE = SyntaxError, struct.error, ValueError, OSError  # what it raises for bad metadata
EXIF_PREFIX = b"Exif\0\0"  # JPEG has it before the TIFF structure, and PNG does not


def picture(pixels: Array, look: Look, origin: object, *, has_alpha: bool = False) -> Recording:
    """A recording of one page, with any channels last."""
    return Recording(
        pixels,
        Coding(pixels.dtype),
        axis_names=tuple("YXS"[: pixels.ndim]),
        axes=(0, 1),
        channel_axis=2 if pixels.ndim == 3 else None,
        alpha=(pixels.shape[2] - 1,) if has_alpha else (),
        look=look,
        origin=origin,
    )


def page_count(recording: Recording, format_name: str) -> int:
    shape = recording.values.shape
    lengths = [length for axis, length in enumerate(shape) if axis != recording.channel_axis]
    if len(lengths) < 2 or 0 in shape:
        raise Unsupported(
            f"data of shape {shape} is not a picture, so it cannot be {format_name}; write .npy or its own format"
        )
    return math.prod(lengths[:-2])


def check_one_page(recording: Recording, format_name: str) -> None:
    pages = page_count(recording, format_name)
    if pages > 1:
        raise Unsupported(f"{format_name} holds one page, and the input has {pages}; write a TIFF")
    limits.check_written_whole(recording.values.size, format_name)


def check_dtype(coding: Coding, names: Collection[str], format_name: str) -> None:
    if coding.dtype.name not in names:
        raise Unsupported(
            f"{format_name} cannot hold {coding.name}; write a TIFF, "
            f"or pass --dtype {' or '.join(names)} to round and clip"
        )


def gaps_as_alpha(recording: Recording) -> Recording:
    """Make the pixels that a picture masks, or marks as missing, transparent, as a map viewer shows them."""
    coding = recording.coding
    look = recording.look
    if look is None or coding.dtype.kind != "u" or coding.is_packed or (not coding.markers and look.shown is None):
        return recording
    values = channels_last(recording)
    is_gap = np.isnan(values)
    is_hidden = is_gap.all(axis=-1)
    if look.shown is not None:
        is_hidden |= ~look.shown
    values = np.where(is_gap, next(iter(coding.markers), 0), values)
    alpha = recording.alpha
    if not alpha:
        alpha = (recording.channels,)
        values = np.concatenate([values, np.full_like(values[..., :1], coding.highest)], axis=-1)
    values[is_hidden, alpha[0]] = 0
    unmarked = Coding(coding.dtype, coding.bits)
    return recording.but(values=values, coding=unmarked, channel_axis=values.ndim - 1, alpha=alpha)


def channels_last(recording: Recording) -> Array:
    values = np.asarray(recording.values)
    return values[..., None] if recording.channel_axis is None else np.moveaxis(values, recording.channel_axis, -1)


def pixels(recording: Recording) -> Array:
    """The stored samples of a single page, as rows, columns and channels."""
    values = channels_last(recording)
    stored = recording.coding.encode_whole(values.reshape(values.shape[-3:]))
    return stored.astype(stored.dtype.name, copy=False)  # in native byte order


def exif_with(orientation: int) -> bytes:
    exif = require("PIL.Image", "io", "Exif").Exif()
    exif[ORIENTATION_TAG] = orientation
    return bytes(exif.tobytes()).removeprefix(EXIF_PREFIX)


def tags_in(exif: bytes | None) -> dict[int, object]:
    """Those of its first directory; none if it is damaged, as viewers take it."""
    tags = require("PIL.Image", "io", "Exif").Exif()
    with contextlib.suppress(*PILLOWS_DAMAGE), warnings.catch_warnings(action="ignore"):
        tags.load(exif or b"")
        return dict(tags)
    return {}


def readable(exif: bytes) -> bytes | None:
    """Exif that is fit to carry to another format, without its prefix."""
    return exif.removeprefix(EXIF_PREFIX) if tags_in(exif) else None
