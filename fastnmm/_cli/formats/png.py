"""PNG files, at their full depth. libpng codes the samples, and the other chunks are copied as they are."""

import contextlib
import io
import struct
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import imagecodecs
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from fastnmm._cli.errors import Unsupported, check_read_whole, decoding, heeding_log
from fastnmm._cli.formats import pictures
from fastnmm._cli.formats.recording import Appearance, Encoding, Recording
from fastnmm._cli.streaming import Execution

NAME = "PNG"
HOLDS_SEVERAL = False

SIGNATURE = b"\x89PNG\r\n\x1a\n"
CHUNK_HEAD = struct.Struct(">I4s")  # the length of the body, and the kind
CHECKSUM = struct.Struct(">I")
HEADER = struct.Struct(">IIBB")  # width, height, depth, colour type
CHANNELS_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
# A photograph repeats little but runs. This packs one about as well as libpng's default, several times as fast.
COMPRESSION = {"filter": imagecodecs.PNG.FILTER.PAETH, "strategy": imagecodecs.PNG.STRATEGY.RLE}
OF_THE_SAMPLES = {b"IHDR", b"IDAT", b"iDOT"}  # the last is Apple's index of the pixel data
OF_THE_PIXEL_TYPE = {b"PLTE", b"tRNS", b"bKGD", b"sBIT", b"hIST"}  # these have no meaning with another one


class _Chunk(NamedTuple):
    kind: bytes
    body: bytes


class _PngChunks(NamedTuple):
    chunks: list[_Chunk]  # in order; an original has one IDAT, which marks the place of the samples
    trailer: bytes = b""  # what follows the end


def _parse(encoded: bytes) -> _PngChunks:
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
    return _PngChunks(chunks, encoded[at:])


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    with (
        decoding(path, NAME),
        heeding_log("imagecodecs", fatal="IDAT: incorrect", harmless="Interlace|known incorrect"),
    ):
        encoded = path.read_bytes()
        chunks, trailer = _parse(encoded)
        if b"acTL" in dict(chunks):
            raise Unsupported(f"{path} is an animated PNG; save its frames as a multi-page TIFF")
        width, height, _, colour_type = HEADER.unpack_from(chunks[0].body)
        check_read_whole(path, width * height * CHANNELS_BY_COLOUR_TYPE[colour_type])
        pixels = imagecodecs.png_decode(encoded)

    samples_at = [chunk.kind for chunk in chunks].index(b"IDAT")
    others = [chunk for chunk in chunks if chunk.kind != b"IDAT"]
    try:  # with the samples left out, Pillow reads the chunks after them too
        appearance = pictures.appearance_of(PngImageFile(io.BytesIO(SIGNATURE + b"".join(map(_encoded, others)))))
    except pictures.BAD_METADATA as error:
        warnings.warn(f"damaged metadata is not carried to another format ({error})", stacklevel=1)
        appearance = Appearance()
    others.insert(samples_at, _Chunk(b"IDAT", b""))
    has_alpha = pixels.ndim == 3 and pixels.shape[2] in (2, 4)
    yield [pictures.recording_of(pixels, appearance, _PngChunks(others, trailer), has_alpha=has_alpha)]


def convert(recording: Recording, wanted: Encoding | None) -> Recording:
    recording = pictures.as_one_page(recording, NAME).unpacked().retyped(wanted)

    # An array does not say what its channels are, so a second or fourth is taken for alpha.
    allowed = (1, 2, 3, 4) if recording.appearance is None else (2, 4) if recording.alpha else (1, 3)
    if recording.channels not in allowed or len(recording.alpha) > 1:
        raise Unsupported(
            f"PNG holds grey or RGB, with or without alpha, and not these {recording.channels} channels; write a TIFF"
        )
    pictures.check_dtype(recording.encoding, ("uint8", "uint16"), NAME)
    return recording


def write(path: Path, recordings: Sequence[Recording], execution: Execution) -> None:
    (recording,) = recordings
    fresh, _ = _parse(bytes(imagecodecs.png_encode(pictures.stored_pixels(recording), **COMPRESSION)))
    original = recording.original
    if not isinstance(original, _PngChunks):
        # Pillow cannot write every depth, but it writes the other chunks for a picture of one pixel.
        original = _parse(pictures.new_file(Image.new("L", (1, 1)), NAME, recording.appearance))

    same_pixel_type = HEADER.unpack_from(original.chunks[0].body) == HEADER.unpack_from(fresh[0].body)
    with path.open("wb") as file:
        file.write(SIGNATURE)
        for chunk in original.chunks:
            if chunk.kind in OF_THE_SAMPLES:
                file.writelines(_encoded(new) for new in fresh if new.kind == chunk.kind)
            elif same_pixel_type or chunk.kind not in OF_THE_PIXEL_TYPE:
                file.write(_encoded(chunk))
        file.write(original.trailer)


def _encoded(chunk: _Chunk) -> bytes:
    checksum = zlib.crc32(chunk.kind + chunk.body)
    return CHUNK_HEAD.pack(len(chunk.body), chunk.kind) + chunk.body + CHECKSUM.pack(checksum)
