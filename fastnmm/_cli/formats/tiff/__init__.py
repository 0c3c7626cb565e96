"""TIFF files, with those of ImageJ, OME and GDAL."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from fastnmm._cli import streaming
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats import pictures
from fastnmm._cli.formats.recording import Appearance, ColourSpace, Encoding, Recording
from fastnmm._cli.formats.tiff import reading, rewriting
from fastnmm._cli.streaming import Execution

NAME = "TIFF"
HOLDS_SEVERAL = True
read = reading.read


def convert(recording: Recording, wanted: Encoding | None) -> Recording:
    if wanted and wanted.bits:
        raise Unsupported(f"TIFF cannot hold {wanted.name}; choose another --dtype")
    if isinstance(recording.original, reading.Original):
        rewriting.check(recording, recording.original, recording.encoding.retyped(wanted))
        return recording.retyped(wanted)
    pictures.page_count(recording, NAME)
    recording = recording.unpacked().retyped(wanted)
    return recording.retyped(Encoding.named("uint8")) if recording.encoding.dtype.kind == "b" else recording


def write(path: Path, recordings: Sequence[Recording], execution: Execution) -> None:
    if isinstance(recordings[0].original, reading.Original):
        rewriting.rewrite(path, recordings, execution)
        return
    (recording,) = recordings
    shape = list(recording.values.shape)
    channel_axis = recording.channel_axis
    if channel_axis is not None:
        shape.append(shape.pop(channel_axis))

    out = tifffile.memmap(path, shape=shape, dtype=recording.encoding.dtype.name, **_options(recording))
    streaming.reserve(path)
    in_input_order = out if channel_axis is None else np.moveaxis(out, -1, channel_axis)
    streaming.store(recording.values, recording.encoding.encode, in_input_order, execution)


def _options(recording: Recording) -> dict[str, Any]:
    """Return tifffile's options for a new file."""
    appearance = recording.appearance or Appearance()
    is_rgb = recording.channels - len(recording.alpha) == 3
    orientation = pictures.exif_tags(appearance.exif).get(pictures.ORIENTATION_TAG)
    is_turned = orientation in pictures.TURNED
    return {
        "photometric": "separated" if appearance.space is ColourSpace.CMYK else "rgb" if is_rgb else "minisblack",
        "planarconfig": "contig" if recording.channels > 1 else None,
        "extrasamples": ["unassalpha"] * len(recording.alpha) or None,
        "iccprofile": appearance.profile,
        "resolution": appearance.dpi,
        "extratags": [(pictures.ORIENTATION_TAG, "H", 1, orientation, True)] if is_turned else None,
    }
