"""PNG files, at their full depth."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli.errors import Unsupported, decoding, require
from fastnmm._cli.formats.recording import Recording, Writer, in_dtype, picture_axes
from fastnmm._engine.blocks import Array


def _png_chunks(encoded: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 8
    while at < len(encoded):
        size, kind = struct.unpack_from(">I4s", encoded, at)
        yield kind, encoded[at : at + size + 12]
        if kind == b"IEND":
            return
        at += size + 12
    raise ValueError("it has no end")


def read(path: Path) -> Recording:
    codecs = require("imagecodecs", "io", "PNG")
    with decoding(path, "PNG"):
        encoded = path.read_bytes()
        if not codecs.png_check(encoded):
            raise ValueError("it does not begin like one")
        chunks = dict(_png_chunks(encoded))
        if b"acTL" in chunks:
            raise Unsupported(f"{path} is an animated PNG; save its frames as a multi-page TIFF")
        values = codecs.png_decode(encoded)
    appearance = b"".join(chunks.get(kind, b"") for kind in (b"cHRM", b"gAMA", b"iCCP", b"sRGB", b"pHYs", b"eXIf"))
    channels = 1 if values.ndim == 2 else values.shape[2]
    return Recording(
        values,
        (0, 1),
        2 if values.ndim == 3 else None,
        () if channels % 2 else (channels - 1,),
        None,
        {".png": appearance},
    )


def writer(source: Recording, dtype: np.dtype[Any]) -> Writer:
    codecs = require("imagecodecs", "io", "PNG")
    pages, channel = picture_axes(source, "PNG")
    count = 1 if channel is None else source.values.shape[channel]
    if pages > 1:
        raise ValueError(f"PNG holds one page, and the input has {pages}; write a TIFF")
    if count > 4 or (count % 2 == 0 and not source.alpha and source.extras):
        raise ValueError(f"PNG holds grey or RGB, with or without alpha, and not these {count} channels; write a TIFF")
    if dtype not in (np.uint8, np.uint16):
        raise ValueError(f"PNG cannot hold {dtype}; write a TIFF, or pass --dtype uint8 or uint16 to round and clip")

    def write(path: Path, values: Array) -> None:
        values = values[..., None] if channel is None else np.moveaxis(values, channel, -1)
        encoded = bytes(codecs.png_encode(in_dtype(values.reshape(values.shape[-3:]), dtype)))
        header = 33  # the signature and IHDR
        path.write_bytes(encoded[:header] + source.extras.get(".png", b"") + encoded[header:])

    return write
