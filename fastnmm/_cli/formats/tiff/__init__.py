"""TIFF files, with those of ImageJ, OME and GDAL."""

from pathlib import Path

import numpy as np
import tifffile

from fastnmm._cli import streaming
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats import Format, pictures
from fastnmm._cli.formats.recording import Appearance, Encoding, Recording
from fastnmm._cli.formats.tiff import pages, reading, rewriting


class Tiff(Format):
    name = "TIFF"
    source: reading.Source | None = None

    def read(self, path: Path) -> list[Recording]:
        self.source = reading.Source(path)
        return self.source.recordings

    def convert(self, recording: Recording, wanted: Encoding | None) -> Recording:
        if wanted and wanted.bits:
            raise Unsupported(f"TIFF cannot hold {wanted.name}; choose another --dtype")
        if self.source:
            rewriting.check(self.source, recording, wanted)
            return recording.retyped(wanted)
        recording.page_count(self.name)
        recording = recording.unpacked().retyped(wanted)
        return recording.retyped(Encoding.named("uint8")) if recording.encoding.dtype.kind == "b" else recording

    def write(self, path: Path, recording: Recording, *others: Recording) -> None:
        if self.source:
            rewriting.rewrite(path, self.source, [recording, *others])
            return
        shape = list(recording.values.shape)
        channel_axis = recording.channel_axis
        if channel_axis is not None:
            shape.append(shape.pop(channel_axis))
        appearance = recording.appearance or Appearance()
        is_rgb = recording.channels - len(recording.alpha) == 3
        orientation = pictures.exif_tags(appearance.exif).get(pages.ORIENTATION_TAG)
        out = tifffile.memmap(
            path,
            shape=shape,
            dtype=recording.encoding.dtype.name,
            photometric="separated" if appearance.space == "CMYK" else "rgb" if is_rgb else "minisblack",
            planarconfig="contig" if recording.channels > 1 else None,
            extrasamples=["unassalpha"] * len(recording.alpha) or None,
            iccprofile=appearance.profile,
            resolution=appearance.dpi,
            extratags=[(pages.ORIENTATION_TAG, "H", 1, orientation, True)] if orientation in pages.TURNED else None,
        )
        streaming.reserve(path)
        in_input_order = out if channel_axis is None else np.moveaxis(out, -1, channel_axis)
        streaming.store(recording.values, recording.encoding.encode, in_input_order)
