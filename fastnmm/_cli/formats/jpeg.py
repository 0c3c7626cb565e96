"""JPEG files. Pillow codes the picture, and the segments that describe it are copied as they are."""

import contextlib
import io
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastnmm._cli.errors import Unsupported, decoding, require
from fastnmm._cli.formats import colours, limits, pictures
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Look, Recording, Space
from fastnmm._cli.formats.tiff.directories import Reader
from fastnmm._cli.streaming import Array, Effort

NAME = "JPEG"
HOLDS_SEVERAL = False

QUALITY = 98  # with colour at full resolution, this moves a sample by about one level
THUMBNAIL_QUALITIES = 90, 75, 60, 45, 30  # tried in turn, until a new thumbnail fits in the place of the old one
LONGEST_SIDE = 65500  # libjpeg's limit
LARGEST_EXIF = 65527  # bytes that fit in a segment
MODES = {1: "L", 3: "RGB", 4: "CMYK"}

START = b"\xff\xd8"
NEXT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # the others occur within coded data, and have no length
END, ADOBE, COMMENT = 0xD9, 0xEE, 0xFE
APPLICATIONS = range(0xE0, 0xF0)
HEAD = 4  # bytes of a segment's marker and length
MULTI_PICTURE = b"MPF\0"  # begins the index of any further pictures, such as a gain map
PICTURE_LIST_TAG, THUMBNAIL_START_TAG, THUMBNAIL_SIZE_TAG = 0xB002, 513, 514


class _Segment(NamedTuple):
    marker: int
    encoded: bytes  # with its marker, and any coded data that follows it

    @property
    def is_description(self) -> bool:
        """Adobe's segment is not, since it says how the colours were coded."""
        is_adobes = self.marker == ADOBE and self.encoded.startswith(b"Adobe", HEAD)
        return (self.marker in APPLICATIONS or self.marker == COMMENT) and not is_adobes


@dataclass(frozen=True)
class _Origin:
    encoded: bytes
    pixels: Array


def _parse(encoded: bytes) -> tuple[list[_Segment], bytes]:
    """The segments of a file's first picture, and what follows it."""
    if not encoded.startswith(START):
        raise ValueError("it does not begin like one")
    segments: list[_Segment] = []
    found = NEXT_MARKER.search(encoded, len(START))
    while found:
        marker = found[0][1]
        if marker == END:
            return [*segments, _Segment(END, found[0])], encoded[found.end() :]
        length = int.from_bytes(encoded[found.end() : found.start() + HEAD], "big")
        following = NEXT_MARKER.search(encoded, found.end() + length)
        segments.append(_Segment(marker, encoded[found.start() : following and following.start()]))
        found = following
    raise ValueError("it has no end")


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    plugin = require("PIL.JpegImagePlugin", "io", NAME)
    with decoding(path, NAME), warnings.catch_warnings(action="ignore"):  # Pillow warns of damaged Exif
        encoded = path.read_bytes()
        _parse(encoded)
        image = plugin.JpegImageFile(io.BytesIO(encoded))  # `Image.open` has a lower limit of size than ours
        limits.check_read_whole(path, image.width * image.height * len(image.getbands()))
        pixels = np.asarray(image)

    dpi = image.info.get("dpi")
    look = Look(
        space=Space.CMYK if image.mode == "CMYK" else Space.LIGHT,
        profile=image.info.get("icc_profile"),
        exif=pictures.readable(image.info.get("exif", b"")),
        dpi=(float(dpi[0]), float(dpi[1])) if dpi and min(dpi) > 0 else None,
    )
    yield [pictures.picture(pixels, look, _Origin(encoded, pixels))]


def adopt(recording: Recording, wanted: Coding | None) -> Recording:
    require("PIL.Image", "io", NAME)
    pictures.check_one_page(recording, NAME)
    recording = _opaque(colours.displayed(pictures.gaps_as_alpha(recording), keep_inks=True)).unpacked()
    look = recording.look or Look()
    if recording.look and recording.coding.dtype.name == "uint16" and wanted is None:
        recording = colours.in_bytes(recording)
    recording = recording.retyped(wanted)

    if recording.channels not in ((4,) if look.space is Space.CMYK else (1, 3)):
        raise Unsupported(f"JPEG holds grey, RGB or CMYK, and not these {recording.channels} channels; write a TIFF")
    if max(recording.values.shape) > LONGEST_SIDE:
        raise Unsupported(f"JPEG holds {LONGEST_SIDE} pixels along a side at most; write a PNG or a TIFF")
    if len(look.exif or b"") > LARGEST_EXIF and not isinstance(recording.origin, _Origin):
        raise Unsupported(f"JPEG holds {LARGEST_EXIF} bytes of Exif at most; write a PNG")
    pictures.check_dtype(recording.coding, ("uint8",), NAME)
    return recording


def _opaque(recording: Recording) -> Recording:
    if not recording.alpha:
        return recording
    alpha = np.take(recording.values, recording.alpha, recording.channel_axis)
    if alpha.min() < (1 if recording.coding.is_float else recording.coding.highest):
        raise Unsupported("JPEG cannot hold transparent or missing pixels; write a PNG or a TIFF")
    return recording.but(values=recording.colours(), alpha=())


def write(path: Path, recordings: Sequence[Recording], effort: Effort) -> None:
    (recording,) = recordings
    pixels = pictures.pixels(recording)
    height, width, channels = pixels.shape
    image = require("PIL.Image", "io", NAME).frombytes(MODES[channels], (width, height), pixels.tobytes())
    origin = recording.origin
    if not isinstance(origin, _Origin):
        path.write_bytes(_encode(image, **_described(recording.look or Look())))
    elif np.array_equal(pixels.ravel(), origin.pixels.ravel()):  # coding it again could only lose
        path.write_bytes(origin.encoded)
    else:
        path.write_bytes(_in_place_of(origin.encoded, image))


def _described(look: Look) -> dict[str, Any]:
    options: dict[str, Any] = {"icc_profile": look.profile}
    if look.exif:
        options["exif"] = pictures.EXIF_PREFIX + look.exif
    if look.dpi and max(look.dpi) < 1 << 16:  # the range of JFIF's integers
        options["dpi"] = look.dpi
    return options


def _encode(image: Any, quality: int = QUALITY, subsampling: str = "4:4:4", **options: Any) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=quality, subsampling=subsampling, **options)
    return encoded.getvalue()


def _in_place_of(original: bytes, image: Any) -> bytes:
    """A file with another first picture."""
    segments, trailer = _parse(original)
    fresh, _ = _parse(_encode(image))
    coded = b"".join(segment.encoded for segment in fresh if not segment.is_description)
    descriptions = [segment.encoded for segment in segments if segment.is_description]
    size = len(START) + sum(map(len, descriptions)) + len(coded)

    at = len(START)
    for number, description in enumerate(descriptions):
        with contextlib.suppress(*pictures.PILLOWS_DAMAGE, KeyError):  # a damaged description is copied as it is
            if description.startswith(pictures.EXIF_PREFIX, HEAD):
                descriptions[number] = _with_thumbnail(description, image)
            elif description.startswith(MULTI_PICTURE, HEAD):
                # Further pictures are found by their distance from this segment.
                distance_before = len(original) - len(trailer) - original.index(description)
                descriptions[number] = _with_pictures_moved(description, size, size - at - distance_before)
        at += len(description)
    return b"".join([START, *descriptions, coded, trailer])


def _with_thumbnail(segment: bytes, image: Any) -> bytes:
    """An Exif segment whose thumbnail shows this image. Nothing moves, since makers' notes hold fixed offsets."""
    base = HEAD + len(pictures.EXIF_PREFIX)
    directories = Reader(io.BytesIO(segment[base:])).chain()
    if len(directories) < 2:
        return segment
    start = base + directories[1].integers(THUMBNAIL_START_TAG)[0]
    room = directories[1].integers(THUMBNAIL_SIZE_TAG)[0]
    size = require("PIL.JpegImagePlugin", "io", NAME).JpegImageFile(io.BytesIO(segment[start : start + room])).size
    if start + room > len(segment) or size[0] * size[1] > image.width * image.height:
        return segment

    thumbnail = require("PIL.ImageOps", "io", NAME).pad(image, size).convert("RGB")  # cameras add black bars too
    for quality in THUMBNAIL_QUALITIES:
        encoded = _encode(thumbnail, quality, "4:2:2", optimize=True)
        if len(encoded) <= room:
            return segment[:start] + encoded.ljust(room, b"\0") + segment[start + room :]
    return segment


def _with_pictures_moved(segment: bytes, first_size: int, shift: int) -> bytes:
    """A multi-picture index (CIPA DC-007) for a first picture of another size."""
    index = Reader(io.BytesIO(segment[HEAD + len(MULTI_PICTURE) :])).chain()[0]
    listed = index.entry(PICTURE_LIST_TAG).value
    record = struct.Struct(index.byte_order + "III4s")
    moved = b"".join(
        record.pack(kind, size, offset + shift, links) if offset else record.pack(kind, first_size, 0, links)
        for kind, size, offset, links in record.iter_unpack(listed)
    )
    return segment.replace(listed, moved, 1)
