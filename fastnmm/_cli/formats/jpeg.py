"""JPEG files. Pillow codes the picture, and the segments that describe it are copied as they are."""

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from fastnmm._cli.errors import Unsupported, check_read_whole, decoding
from fastnmm._cli.formats import colours, pictures
from fastnmm._cli.formats.recording import Appearance, ColourSpace, Encoding, Recording
from fastnmm._cli.streaming import Execution
from fastnmm._types import Array

NAME = "JPEG"
HOLDS_SEVERAL = False

CODING: dict[str, Any] = {"quality": 98, "subsampling": "4:4:4"}  # this moves a sample by about one level
THUMBNAIL_QUALITIES = 90, 75, 60, 45, 30  # tried in turn, until a new thumbnail fits in the place of the old one
LONGEST_SIDE = 65500  # libjpeg's limit
LARGEST_EXIF = 65527  # bytes that fit in a segment
MODES = {1: "L", 3: "RGB", 4: "CMYK"}

START, END = b"\xff\xd8", b"\xff\xd9"
MARKERS = {f"APP{number}": 0xFFE0 + number for number in range(16)} | {"COM": 0xFFFE}  # by Pillow's names
SEGMENT_HEAD = struct.Struct(">HH")  # the marker, and a length that counts its own two bytes
JFIF_SIZE = 18  # bytes of the segment that libjpeg puts first, unless the picture is CMYK
MULTI_PICTURE = b"MPF\0"  # begins the index of any further pictures, such as a gain map
PICTURE_LIST_TAG, THUMBNAIL_START_TAG, THUMBNAIL_SIZE_TAG = 0xB002, 513, 514


class _OriginalJpeg(NamedTuple):
    encoded: bytes
    pixels: Array
    segments: list[tuple[str, bytes]]  # those that describe it, by Pillow's names
    trailer: bytes  # what follows the first picture


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    with decoding(path, NAME):
        encoded = path.read_bytes()
        file = io.BytesIO(encoded)
        image = JpegImageFile(file)  # `Image.open` has a lower limit of size than ours
        _, end, trailer = file.read().partition(END)  # Pillow has stopped at the first scan, past any thumbnail
        if not end:
            raise ValueError("it has no end")
        check_read_whole(path, image.width * image.height * len(image.getbands()))
        pixels = np.asarray(image)
    # Adobe's segment says how the old colours were coded.
    segments = [(name, body) for name, body in image.applist if (name, body[:5]) != ("APP14", b"Adobe")]
    original = _OriginalJpeg(encoded, pixels, segments, trailer)
    yield [pictures.recording_of(pixels, pictures.appearance_of(image), original)]


def convert(recording: Recording, wanted: Encoding | None) -> Recording:
    recording = _opaque(pictures.as_one_page(recording, NAME, keep_inks=True)).unpacked()
    appearance = recording.appearance or Appearance()
    if recording.appearance and recording.encoding.dtype.name == "uint16" and wanted is None:
        recording = colours.in_bytes(recording)
    recording = recording.retyped(wanted)

    if recording.channels not in ((4,) if appearance.space is ColourSpace.CMYK else (1, 3)):
        raise Unsupported(f"JPEG holds grey, RGB or CMYK, and not these {recording.channels} channels; write a TIFF")
    if max(recording.values.shape) > LONGEST_SIDE:
        raise Unsupported(f"JPEG holds {LONGEST_SIDE} pixels along a side at most; write a PNG or a TIFF")
    if len(appearance.exif or b"") > LARGEST_EXIF and not isinstance(recording.original, _OriginalJpeg):
        raise Unsupported(f"JPEG holds {LARGEST_EXIF} bytes of Exif at most; write a PNG")
    pictures.check_dtype(recording.encoding, ("uint8",), NAME)
    return recording


def _opaque(recording: Recording) -> Recording:
    """Return a picture without its alpha, unless that hides something."""
    if not recording.alpha:
        return recording
    alpha = np.take(recording.values, recording.alpha, recording.channel_axis)
    if alpha.min() < (1 if recording.encoding.is_float else recording.encoding.highest):
        raise Unsupported("JPEG cannot hold transparent or missing pixels; write a PNG or a TIFF")
    return recording.replace(values=recording.colours(), alpha=())


def write(path: Path, recordings: Sequence[Recording], execution: Execution) -> None:
    (recording,) = recordings
    pixels = pictures.stored_pixels(recording)
    height, width, channels = pixels.shape
    image = Image.frombytes(MODES[channels], (width, height), pixels.data)
    original = recording.original
    if not isinstance(original, _OriginalJpeg):
        path.write_bytes(pictures.new_file(image, NAME, recording.appearance, **CODING))
    elif np.array_equal(pixels.ravel(), original.pixels.ravel()):  # coding it again could only lose
        path.write_bytes(original.encoded)
    else:
        path.write_bytes(_in_place_of(original, image))


def _in_place_of(original: _OriginalJpeg, image: Image.Image) -> bytes:
    """Return the original file with another first picture."""
    coded = pictures.new_file(image, NAME, **CODING)[len(START) + (0 if image.mode == "CMYK" else JFIF_SIZE) :]
    size = len(START) + sum(SEGMENT_HEAD.size + len(body) for _, body in original.segments) + len(coded)

    head = START
    for name, body in original.segments:
        try:
            if body.startswith(pictures.EXIF_PREFIX):
                body = pictures.EXIF_PREFIX + _with_thumbnail(body.removeprefix(pictures.EXIF_PREFIX), image)
            elif body.startswith(MULTI_PICTURE):  # further pictures are found by their distance from this segment
                old_distance = len(original.encoded) - len(original.trailer) - original.encoded.index(body)
                body = _with_pictures_moved(body, size, size - len(head) - SEGMENT_HEAD.size - old_distance)
        except (*pictures.BAD_METADATA, KeyError, TypeError):
            warnings.warn(f"the damaged {name} segment is copied as it is", stacklevel=1)
        head += SEGMENT_HEAD.pack(MARKERS[name], len(body) + 2) + body
    return head + coded + original.trailer


def _with_thumbnail(exif: bytes, image: Image.Image) -> bytes:
    """Return Exif whose thumbnail shows this image. Nothing moves, since makers' notes hold fixed offsets."""
    tags = pictures.exif_tags(exif).get_ifd(ExifTags.IFD.IFD1)
    start, room = tags.get(THUMBNAIL_START_TAG), tags.get(THUMBNAIL_SIZE_TAG)
    if not start or not room:
        return exif
    width, height = JpegImageFile(io.BytesIO(exif[start : start + room])).size
    if start + room > len(exif) or width * height > image.width * image.height:
        return exif

    thumbnail = ImageOps.pad(image, (width, height)).convert("RGB")  # cameras add black bars too
    for quality in THUMBNAIL_QUALITIES:
        encoded = pictures.new_file(thumbnail, NAME, quality=quality, subsampling="4:2:2", optimize=True)
        if len(encoded) <= room:
            return exif[:start] + encoded.ljust(room, b"\0") + exif[start + room :]
    return exif


def _with_pictures_moved(index: bytes, first_size: int, shift: int) -> bytes:
    """Return a multi-picture index (CIPA DC-007) for a first picture of another size."""
    tags = pictures.exif_tags(index.removeprefix(MULTI_PICTURE))
    listed = tags[PICTURE_LIST_TAG]
    record = struct.Struct(f"{tags.endian}III4s")
    moved = b"".join(
        record.pack(kind, size, offset + shift, links) if offset else record.pack(kind, first_size, 0, links)
        for kind, size, offset, links in record.iter_unpack(listed)
    )
    return index.replace(listed, moved, 1)
