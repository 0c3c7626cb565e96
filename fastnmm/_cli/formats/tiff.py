"""TIFF files, ImageJ and OME ones included."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli.errors import Unsupported, decoding, require
from fastnmm._cli.formats.recording import Recording, Writer, in_dtype, picture_axes
from fastnmm._engine.blocks import Array


@contextmanager
def _damage_as_errors() -> Iterator[None]:
    """tifffile logs that a file is cut short, and goes on with the pages that it has."""
    complaints = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR or re.search(
            "corrupt|failed to|missing|invalid (page )?offset", record.getMessage()
        ):
            complaints.append(record.getMessage())
        return False

    logging.getLogger("tifffile").addFilter(note)
    try:
        yield
    finally:
        logging.getLogger("tifffile").removeFilter(note)
    if complaints:
        raise ValueError(complaints[0])


def _tiff_options(file: Any, axes: str) -> dict[str, Any]:
    """The arguments with which tifffile writes another file like this one."""
    tifffile, page = require("tifffile", "io", "TIFF"), file.series[0].keyframe
    lossless = page.compression.name in ("NONE", "LZW", "PACKBITS", "ADOBE_DEFLATE", "DEFLATE", "LZMA", "ZSTD")
    options = {
        "photometric": "rgb" if page.photometric.name in ("YCBCR", "PALETTE") else page.photometric,
        "planarconfig": None if "S" not in axes else "contig" if axes[-1] == "S" else "separate",
        "extrasamples": page.extrasamples or None,
        "compression": page.compression if lossless else "zlib",
        "iccprofile": page.iccprofile,
        "extratags": [page.tags[name].astuple() for name in ("Orientation",) if name in page.tags],
        "metadata": {"axes": axes},
    }
    if "XResolution" in page.tags and "YResolution" in page.tags:
        options |= {
            "resolution": (page.tags["XResolution"].value, page.tags["YResolution"].value),
            "resolutionunit": page.resolutionunit,
        }
    if page.is_geotiff:
        options["extratags"] += [
            page.tags[code].astuple() for code in (33550, 33922, 34264, 34735, 34736, 34737) if code in page.tags
        ]
    if file.is_imagej:
        recomputed = "ImageJ", "images", "channels", "slices", "frames", "hyperstack"
        options["metadata"] |= {name: value for name, value in file.imagej_metadata.items() if name not in recomputed}
        options["metadata"]["axes"] = axes.replace("I", "Z")
        options |= {"imagej": True} | (
            {"photometric": None, "colormap": page.colormap} if page.photometric.name == "PALETTE" else {}
        )
    elif file.is_ome and len(file.series) == 1:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        options["metadata"] |= {
            name: value for name, value in pixels.items() if name.startswith(("PhysicalSize", "TimeIncrement"))
        }
        options["ome"] = True
    return options


def read(path: Path) -> Recording:
    tifffile, _ = require("tifffile", "io", "TIFF"), require("imagecodecs", "io", "TIFF")
    with decoding(path, "TIFF"), _damage_as_errors(), tifffile.TiffFile(path) as file:
        first, page = file.series[0], file.series[0].keyframe
        if any((series.shape, series.dtype) != (first.shape, first.dtype) for series in file.series):
            raise Unsupported(f"{path} holds images of different sizes or depths; save each as a file of its own")
        if any(
            np.add(part.dataoffsets, part.databytecounts).max(initial=0) > file.filehandle.size for part in file.pages
        ):
            raise ValueError("its pixels run past its end")
        values, axes = first.asarray(), first.axes
        if len(file.series) > 1:
            values, axes = np.stack([series.asarray() for series in file.series]), "Q" + axes
        bits = page.bitspersample if values.dtype.kind in "iu" and page.bitspersample not in (8, 16, 32, 64) else None
        if page.photometric.name == "PALETTE" and not file.is_imagej:  # ImageJ's palettes only tint an intensity
            colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
            values, axes, bits = colours.astype(np.uint8)[values.astype(np.intp)], axes + "S", None
        options = _tiff_options(file, axes)
    channel = next((axes.index(letter) for letter in "SC" if letter in axes), None)
    extra = page.samplesperpixel - len(page.extrasamples)
    alpha = tuple(extra + at for at, meaning in enumerate(page.extrasamples) if meaning)
    return Recording(values, (axes.index("Y"), axes.index("X")), channel, alpha, bits, {".tif": options})


def writer(source: Recording, dtype: np.dtype[Any]) -> Writer:
    tifffile, _ = require("tifffile", "io", "TIFF"), require("imagecodecs", "io", "TIFF")
    _, channel = picture_axes(source, "TIFF")
    options, bits = dict(source.extras.get(".tif", {})), source.bits if dtype == source.values.dtype else None
    if not options:
        count = 1 if channel is None else source.values.shape[channel]
        colour = count - len(source.alpha) == 3
        options = {"photometric": "rgb" if colour else "minisblack", "planarconfig": "contig" if count > 1 else None}
        options["extrasamples"] = ["unassalpha"] if source.alpha else None
    elif dtype != source.values.dtype:  # ImageJ's format takes few dtypes
        options |= (
            {"imagej": False, "colormap": None, "metadata": {"axes": options["metadata"]["axes"]}}
            if options.get("imagej")
            else {}
        )
    if bits and options.get("compression") == 1:
        options["bitspersample"] = bits

    def write(path: Path, values: Array) -> None:
        values = values if channel is None or ".tif" in source.extras else np.moveaxis(values, channel, -1)
        tifffile.imwrite(path, in_dtype(values, dtype, bits), **options)

    return write
