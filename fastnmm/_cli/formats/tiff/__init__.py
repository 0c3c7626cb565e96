"""TIFF files, with those of ImageJ, OME and GDAL."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.errors import Unsupported, require
from fastnmm._cli.formats import pictures
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Look, Recording, Space
from fastnmm._cli.formats.tiff import descriptions, rewriting
from fastnmm._cli.formats.tiff.reading import Origin, read
from fastnmm._cli.formats.tiff.tags import Tag
from fastnmm._cli.streaming import Effort

__all__ = ["HOLDS_SEVERAL", "NAME", "adopt", "read", "write"]

NAME = "TIFF"
HOLDS_SEVERAL = True

# Makers whose metadata holds offsets into the file, which we cannot follow if the samples move; by tifffile's flags.
FIXED_IN_PLACE = {"lsm": "Zeiss LSM", "stk": "MetaMorph STK", "ndpi": "Hamamatsu NDPI", "sis": "Olympus SIS"}


def adopt(recording: Recording, wanted: Coding | None) -> Recording:
    if wanted and wanted.bits:
        raise Unsupported(f"TIFF cannot hold {wanted.name}; choose another --dtype")
    if not isinstance(recording.origin, Origin):
        require("tifffile", "io", NAME)
        pictures.page_count(recording, NAME)
        recording = recording.unpacked().retyped(wanted)
        return recording.retyped(Coding.named("uint8")) if recording.coding.dtype.kind == "b" else recording

    adopted = recording.retyped(wanted)
    _check_rewritable(adopted, recording.origin, is_retyped=adopted.coding is not recording.coding)
    return adopted


def _check_rewritable(recording: Recording, origin: Origin, *, is_retyped: bool) -> None:
    file = origin.source.file
    coding = recording.coding
    space = recording.look and recording.look.space
    if is_retyped and space in (Space.LAB, Space.YCBCR):
        raise Unsupported(f"a TIFF in {space.name} must keep its dtype; write .npy or Zarr for {coding.name}")
    if is_retyped and file.is_ome and coding.dtype.name not in descriptions.OME_TYPES:
        raise Unsupported(f"OME-TIFF cannot hold {coding.name}; --dtype must be in {', '.join(descriptions.OME_TYPES)}")

    stack = origin.stack
    if not all(rewriting.fits_in_place(page, stack.pixels.shape, coding.dtype) for page in stack.pages if page):
        for flag, maker in FIXED_IN_PLACE.items():
            if getattr(file, f"is_{flag}"):
                raise Unsupported(
                    f"a {maker} file keeps its metadata only if it is uncompressed and keeps its dtype; "
                    "write .npy or Zarr"
                )


def write(path: Path, recordings: Sequence[Recording], effort: Effort) -> None:
    if isinstance(recordings[0].origin, Origin):
        rewriting.rewrite(path, recordings)
        return
    (recording,) = recordings
    shape = list(recording.values.shape)
    channel_axis = recording.channel_axis
    if channel_axis is not None:
        shape.append(shape.pop(channel_axis))

    dtype = np.dtype(recording.coding.dtype.name)
    streaming.require_space(path.parent, math.prod(shape) * dtype.itemsize)
    out = require("tifffile", "io", NAME).memmap(path, shape=shape, dtype=dtype, **_described(recording))
    streaming.reserve(path)
    in_input_order = out if channel_axis is None else np.moveaxis(out, -1, channel_axis)
    streaming.store(recording.values, recording.coding.encode, in_input_order, effort)


def _described(recording: Recording) -> dict[str, Any]:
    """tifffile's options for a new file."""
    look = recording.look or Look()
    is_rgb = recording.channels - len(recording.alpha) == 3
    options = {
        "photometric": "separated" if look.space is Space.CMYK else "rgb" if is_rgb else "minisblack",
        "planarconfig": "contig" if recording.channels > 1 else None,
        "extrasamples": ["unassalpha"] * len(recording.alpha) or None,
        "iccprofile": look.profile,
        "resolution": look.dpi,
    }
    orientation = pictures.tags_in(look.exif).get(Tag.ORIENTATION)
    if orientation in pictures.TURNED:
        return options | {"extratags": [(int(Tag.ORIENTATION), "H", 1, orientation, True)]}
    return options
