"""What the picture formats share."""

import io
import math
import struct
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
from PIL import Image

from fastnmm._cli.errors import Unsupported, check_size
from fastnmm._cli.formats import colours
from fastnmm._cli.formats.recording import Appearance, ColourSpace, Encoding, Recording
from fastnmm._types import Array

ORIENTATION_TAG = 274
TURNED = range(2, 9)  # the orientations other than upright
BAD_METADATA = SyntaxError, struct.error, ValueError, OSError  # what Pillow raises for it
HIGHEST_DPI = {"JPEG": 65535, "PNG": 0.0254 * 2**31}  # that their integers hold; PNG counts by the metre
EXIF_PREFIX = b"Exif\0\0"  # JPEG has it before the TIFF structure, and PNG does not


def recording_of(pixels: Array, appearance: Appearance, original: object, *, has_alpha: bool = False) -> Recording:
    """Return the recording of one page, which has any channels last."""
    return Recording(
        pixels,
        Encoding(pixels.dtype),
        axis_names=tuple("YXS"[: pixels.ndim]),
        axes=(0, 1),
        channel_axis=2 if pixels.ndim == 3 else None,
        alpha=(pixels.shape[2] - 1,) if has_alpha else (),
        appearance=appearance,
        original=original,
    )


def appearance_of(image: Image.Image) -> Appearance:
    """Return what Pillow has found in the header of a PNG or JPEG file."""
    exif = image.info.get("exif")
    try:
        # Without Exif, an orientation may be in XMP or a PNG's text. PNG's own `getexif` would decode the picture.
        tags = exif_tags(exif) if exif else Image.Image.getexif(image)
        exif = (exif or tags.tobytes()).removeprefix(EXIF_PREFIX) if tags else None
    except BAD_METADATA as error:
        warnings.warn(f"damaged Exif is not carried to another format ({error})", stacklevel=1)
        exif = None
    dpi = image.info.get("dpi")
    return Appearance(
        space=ColourSpace.CMYK if image.mode == "CMYK" else ColourSpace.LIGHT,
        profile=image.info.get("icc_profile"),
        exif=exif,
        dpi=(float(dpi[0]), float(dpi[1])) if dpi and min(dpi) > 0 else None,
    )


def new_file(image: Image.Image, kind: str, appearance: Appearance | None = None, **options: Any) -> bytes:
    """Return the file that Pillow makes of an image, with a profile, Exif and a resolution if they are given."""
    appearance = appearance or Appearance()
    if appearance.exif:
        options["exif"] = EXIF_PREFIX + appearance.exif
    if appearance.dpi and max(appearance.dpi) < HIGHEST_DPI[kind]:
        options["dpi"] = appearance.dpi
    encoded = io.BytesIO()
    image.save(encoded, kind, icc_profile=appearance.profile, **options)
    return encoded.getvalue()


def exif_tags(encoded: bytes | None) -> Image.Exif:
    """Return the tags of an Exif block, or of any other small TIFF structure."""
    tags = Image.Exif()
    tags.load(encoded or b"")
    return tags


def page_count(recording: Recording, format_name: str) -> int:
    shape = recording.values.shape
    lengths = [length for axis, length in enumerate(shape) if axis != recording.channel_axis]
    if len(lengths) < 2 or 0 in shape:
        raise Unsupported(
            f"data of shape {shape} is not a picture, so it cannot be {format_name}; write .npy or its own format"
        )
    return math.prod(lengths[:-2])


def as_one_page(recording: Recording, format_name: str, *, keep_inks: bool = False) -> Recording:
    """Return a picture as a viewer shows it, for a format that holds one page."""
    pages = page_count(recording, format_name)
    if pages > 1:
        raise Unsupported(f"{format_name} holds one page, and the input has {pages}; write a TIFF")
    check_size(f"this {format_name}", recording.values.size, "samples", "write a TIFF")
    return colours.displayed(_gaps_as_alpha(recording), keep_inks=keep_inks)


def check_dtype(encoding: Encoding, names: Collection[str], format_name: str) -> None:
    if encoding.dtype.name not in names:
        rounding = "" if encoding.is_complex else f", or pass --dtype {' or '.join(names)} to round and clip"
        raise Unsupported(f"{format_name} cannot hold {encoding.name}; write a TIFF{rounding}")


def _gaps_as_alpha(recording: Recording) -> Recording:
    """Return a picture whose gaps are transparent, as a map viewer shows them."""
    encoding = recording.encoding
    if recording.appearance is None or encoding.dtype.kind != "u" or encoding.is_packed or not encoding.missing:
        return recording
    values = _channels_last(recording)
    is_gap = np.isnan(values)
    values = np.where(is_gap, next(iter(encoding.markers), 0), values)
    alpha = recording.alpha
    if not alpha:
        alpha = (recording.channels,)
        values = np.concatenate([values, np.full_like(values[..., :1], encoding.highest)], axis=-1)
    values[is_gap.all(axis=-1), alpha[0]] = 0
    unmarked = Encoding(encoding.dtype, encoding.bits)
    return recording.replace(values=values, encoding=unmarked, channel_axis=values.ndim - 1, alpha=alpha)


def _channels_last(recording: Recording) -> Array:
    values = np.asarray(recording.values)
    return values[..., None] if recording.channel_axis is None else np.moveaxis(values, recording.channel_axis, -1)


def stored_pixels(recording: Recording) -> Array:
    """Return the rounded samples of a single page, as rows, columns and channels, in native byte order."""
    values = _channels_last(recording)
    stored = recording.encoding.encode_whole(values.reshape(values.shape[-3:]))
    return stored.astype(stored.dtype.name, copy=False)
