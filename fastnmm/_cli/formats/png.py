"""PNG files, at their full depth."""

import contextlib
import io
import logging
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastnmm._cli.errors import Unsupported, decoding, require
from fastnmm._cli.formats import colours, limits, pictures
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Look, Recording
from fastnmm._cli.streaming import Effort

NAME = "PNG"
HOLDS_SEVERAL = False

SIGNATURE = b"\x89PNG\r\n\x1a\n"
CHUNK_HEAD = struct.Struct(">I4s")  # the length of the body, and the kind
CHECKSUM = struct.Struct(">I")
HEADER = struct.Struct(">IIBB")  # width, height, depth, colour type
DENSITY = struct.Struct(">IIB")  # pixels for a unit across and down, and the unit
PER_METRE = 1  # that unit's code
INCH = 0.0254  # metres
CHANNELS_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
OF_THE_SAMPLES = {b"IHDR", b"IDAT", b"iDOT"}  # the last is Apple's index of the pixel data
OF_THE_PIXEL_TYPE = {b"PLTE", b"tRNS", b"bKGD", b"sBIT", b"hIST"}  # these have no meaning with another one
TEXT = {b"tEXt", b"zTXt", b"iTXt"}
EXIF_KEYWORDS = b"Raw profile type exif\0", b"XML:com.adobe.xmp\0"
LARGEST_PROFILE = 1 << 26  # bytes; far beyond any real profile


class _Chunk(NamedTuple):
    kind: bytes
    body: bytes


@dataclass(frozen=True)
class _Origin:
    chunks: list[_Chunk]  # in order, with one empty IDAT in place of the samples
    trailer: bytes  # what follows the end


def _parse(encoded: bytes) -> tuple[list[_Chunk], bytes]:
    """A file's chunks, and what follows them."""
    if not encoded.startswith(SIGNATURE):
        raise ValueError("it does not begin like one")
    chunks: list[_Chunk] = []
    at = len(SIGNATURE)
    while not chunks or chunks[-1].kind != b"IEND":
        if at + CHUNK_HEAD.size + CHECKSUM.size > len(encoded):
            raise ValueError("it has no end")
        size, kind = CHUNK_HEAD.unpack_from(encoded, at)
        at += CHUNK_HEAD.size
        chunks.append(_Chunk(kind, encoded[at : at + size]))
        at += size + CHECKSUM.size
    return chunks, encoded[at:]


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    with decoding(path, NAME):
        recording = _decode(path)
    yield [recording]


def _decode(path: Path) -> Recording:
    codecs = require("imagecodecs", "io", NAME)
    encoded = path.read_bytes()
    chunks, trailer = _parse(encoded)
    if b"acTL" in dict(chunks):
        raise Unsupported(f"{path} is an animated PNG; save its frames as a multi-page TIFF")
    width, height, _, colour_type = HEADER.unpack_from(chunks[0].body)
    limits.check_read_whole(path, width * height * CHANNELS_BY_COLOUR_TYPE[colour_type])

    logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # libpng warns of harmless things, such as interlacing
    pixels = codecs.png_decode(encoded)
    samples_at = [chunk.kind for chunk in chunks].index(b"IDAT")
    others = [chunk for chunk in chunks if chunk.kind != b"IDAT"]
    others.insert(samples_at, _Chunk(b"IDAT", b""))
    has_alpha = pixels.ndim == 3 and pixels.shape[2] in (2, 4)
    return pictures.picture(pixels, _look(chunks, encoded), _Origin(others, trailer), has_alpha=has_alpha)


def _look(chunks: list[_Chunk], encoded: bytes) -> Look:
    bodies = dict(chunks)
    profile = dpi = None
    if b"iCCP" in bodies:
        _name, _, method_and_profile = bodies[b"iCCP"].partition(b"\0")
        with contextlib.suppress(zlib.error):  # viewers pass over a damaged profile too
            profile = zlib.decompressobj().decompress(method_and_profile[1:], LARGEST_PROFILE)
    if len(bodies.get(b"pHYs", b"")) == DENSITY.size:
        across, down, unit = DENSITY.unpack(bodies[b"pHYs"])
        dpi = (across * INCH, down * INCH) if unit == PER_METRE and across and down else None
    exif = bodies.get(b"eXIf") or _exif_in_text(chunks, encoded)
    return Look(profile=profile, exif=pictures.readable(exif), dpi=dpi)


def _exif_in_text(chunks: list[_Chunk], encoded: bytes) -> bytes:
    """Where programs put Exif and the orientation before PNG had a chunk for them."""
    if any(kind in TEXT and body.startswith(EXIF_KEYWORDS) for kind, body in chunks):
        plugin = require("PIL.PngImagePlugin", "io", NAME)
        with contextlib.suppress(*pictures.PILLOWS_DAMAGE):
            return bytes(plugin.PngImageFile(io.BytesIO(encoded)).getexif().tobytes())
    return b""


def adopt(recording: Recording, wanted: Coding | None) -> Recording:
    require("imagecodecs", "io", NAME)
    pictures.check_one_page(recording, NAME)
    recording = colours.displayed(pictures.gaps_as_alpha(recording)).unpacked().retyped(wanted)

    # An array does not say what its channels are, so a second or fourth is taken for alpha.
    allowed = (1, 2, 3, 4) if recording.look is None else (2, 4) if recording.alpha else (1, 3)
    if recording.channels not in allowed or len(recording.alpha) > 1:
        raise Unsupported(
            f"PNG holds grey or RGB, with or without alpha, and not these {recording.channels} channels; write a TIFF"
        )
    pictures.check_dtype(recording.coding, ("uint8", "uint16"), NAME)
    return recording


def write(path: Path, recordings: Sequence[Recording], effort: Effort) -> None:
    (recording,) = recordings
    encoded = require("imagecodecs", "io", NAME).png_encode(pictures.pixels(recording))
    fresh, _ = _parse(bytes(encoded))
    header = fresh[0]
    origin = recording.origin
    if not isinstance(origin, _Origin):
        described = _described(recording.look or Look())
        origin = _Origin([header, *described, _Chunk(b"IDAT", b""), fresh[-1]], b"")

    same_pixel_type = HEADER.unpack_from(origin.chunks[0].body) == HEADER.unpack_from(header.body)
    with path.open("wb") as file:
        file.write(SIGNATURE)
        for chunk in origin.chunks:
            if chunk.kind in OF_THE_SAMPLES:
                file.writelines(_encoded(new) for new in fresh if new.kind == chunk.kind)
            elif same_pixel_type or chunk.kind not in OF_THE_PIXEL_TYPE:
                file.write(_encoded(chunk))
        file.write(origin.trailer)


def _described(look: Look) -> Iterator[_Chunk]:
    if look.profile:
        yield _Chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(look.profile))
    if look.dpi:
        across, down = (round(dots / INCH) for dots in look.dpi)
        if 0 < min(across, down) <= max(across, down) < 1 << 31:  # the range of PNG's integers
            yield _Chunk(b"pHYs", DENSITY.pack(across, down, PER_METRE))
    if look.exif:
        yield _Chunk(b"eXIf", look.exif)


def _encoded(chunk: _Chunk) -> bytes:
    checksum = zlib.crc32(chunk.kind + chunk.body)
    return CHUNK_HEAD.pack(len(chunk.body), chunk.kind) + chunk.body + CHECKSUM.pack(checksum)
