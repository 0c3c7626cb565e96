"""A page's new samples, laid out and compressed as the old ones were. tifffile does the work."""

import io
from typing import Any

import numpy as np

from fastnmm._cli.errors import require
from fastnmm._cli.formats.tiff import directories, pages, tags
from fastnmm._cli.formats.tiff.directories import SHORT, Directory
from fastnmm._cli.formats.tiff.reduced import Change
from fastnmm._cli.formats.tiff.tags import Photometric, Tag
from fastnmm._cli.streaming import Array

UNCOMPRESSED, DEFLATE, PACKBITS = 1, 8, 32773
LOSSLESS = {UNCOMPRESSED, 5, DEFLATE, PACKBITS, 32946, 34925, 50000}  # also LZW, old Deflate, LZMA and Zstandard
NO_PREDICTOR = 1
TILE_STEP = 16  # a tile's sides must be multiples of this


def stored_planes(change: Change) -> Array:
    """The new samples as the file holds them."""
    planes = change.after
    if change.pixels.photometric == Photometric.CIELAB:
        planes = pages.with_chroma_signs_flipped(planes, "I" + change.pixels.axes)
    return np.ascontiguousarray(planes, planes.dtype.newbyteorder(change.page.parent.byteorder))


def encode(change: Change, directory: Directory) -> list[bytes]:
    """The segments of a page. Its directory is altered to describe them, but for where they are."""
    first, *undescribed = stored_planes(change)
    scratch = io.BytesIO()
    samples, layout = _layout(change, first)
    require("tifffile", "io", "TIFF").imwrite(
        scratch, samples, photometric="minisblack", byteorder=directory.byte_order, metadata=None, **layout
    )
    (fresh,) = directories.Reader(scratch).chain()
    _describe(change, directory, fresh)

    offsets_tag = next(tag for tag in tags.SEGMENT_TAGS if tag in fresh)
    places = zip(fresh.integers(offsets_tag), fresh.integers(tags.SEGMENT_TAGS[offsets_tag]), strict=True)
    encoded = scratch.getvalue()
    return [encoded[offset : offset + size] for offset, size in places] + [plane.tobytes() for plane in undescribed]


def _layout(change: Change, plane: Array) -> tuple[Array, dict[str, Any]]:
    """What to hand to tifffile, and its options."""
    page = change.page
    axes = change.pixels.axes
    compression = page.compression if page.compression in LOSSLESS else DEFLATE
    layout = {
        "compression": compression,
        "planarconfig": None if "S" not in axes else "contig" if axes.endswith("S") else "separate",
        "volumetric": "Z" in axes,
        "rowsperstrip": page.rowsperstrip or None,
    }
    if change.coding.bits:
        if axes.endswith("S"):
            plane = plane.reshape(*plane.shape[:-2], -1)
            layout["planarconfig"] = None
        return _packed(plane, change.coding.bits), layout

    if page.is_tiled and not page.tilelength % TILE_STEP and not page.tilewidth % TILE_STEP:
        layout["tile"] = page.tile
    takes_predictor = compression not in (UNCOMPRESSED, PACKBITS) and (plane.itemsize < 8 or plane.dtype.kind == "f")
    layout["predictor"] = takes_predictor and page.predictor != NO_PREDICTOR  # tifffile picks the kind for the dtype
    return plane, layout


def _packed(rows: Array, depth: int) -> Array:
    """Rows of narrow integers as rows of bytes. tifffile packs only what it does not compress."""
    big_endian = rows.astype(rows.dtype.newbyteorder(">"))
    bits = np.unpackbits(big_endian[..., None].view(np.uint8), axis=-1)[..., -depth:]
    return np.packbits(bits.reshape(*rows.shape[:-1], -1), axis=-1)


def _describe(change: Change, directory: Directory, fresh: Directory) -> None:
    page = change.page
    directory.drop(tags.OF_THE_LAYOUT | tags.OF_THE_OLD_CODEC)
    directory.entries += [entry for entry in fresh.entries if entry.code in tags.OF_THE_LAYOUT]
    if change.coding.bits:  # tifffile saw bytes
        directory.set_integers(Tag.WIDTH, directories.LONG, [page.imagewidth])
        directory.set_integers(Tag.SAMPLES_PER_PIXEL, SHORT, [page.samplesperpixel])
        directory.set_integers(Tag.BITS_PER_SAMPLE, SHORT, [change.coding.bits] * page.samplesperpixel)

    photometric = change.pixels.photometric
    if photometric != page.photometric:  # YCbCr or a palette has become RGB
        directory.drop({*tags.OF_YCBCR, Tag.COLOUR_MAP, *tags.OF_THE_OLD_DTYPE})
    if change.coding.dtype != change.pixels.dtype or change.coding.bits != change.pixels.bits:
        directory.drop(tags.OF_THE_OLD_DTYPE)
        if photometric == Photometric.PALETTE:  # ImageJ finds the tint of wider samples in the same tag
            photometric = Photometric.MIN_IS_BLACK
    directory.set_integers(Tag.PHOTOMETRIC, SHORT, [photometric])
