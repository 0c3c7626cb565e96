"""Which pages of a TIFF file make which arrays."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from fastnmm._cli.errors import Unsupported, check_read_whole, decoding, heeding_log
from fastnmm._cli.formats.recording import Recording
from fastnmm._cli.formats.tiff import directories, pages
from fastnmm._cli.formats.tiff.pages import PixelFormat
from fastnmm._cli.streaming import Shape
from fastnmm._types import Array, Mask

GUESSED_SERIES = "generic", "uniform"  # tifffile groups these by their compression, out of order, so we do our own
OTHER_PHOTOGRAPHS = "label", "macro"  # of a slide; they are marked as reduced, but show something else
# In tifffile's log. Editors often leave the pointers to Exif and GPS dangling, and the picture is none the worse.
DAMAGE = (
    r"corrupt|failed to|missing (data|ByteCounts)|invalid (page )?offset|expected \d+ segments"
    r"|TiffTag (?!34665|34853|40965)\d+ @\d+> invalid value offset"
)
HANDLED = "parsing GDAL_NODATA|Missing data are zeroed|coercing invalid ASCII"  # we make gaps, and copy text as bytes


class Source(NamedTuple):
    """An open file. A page is known by the offset of its directory."""

    file: TiffFile
    pages: dict[int, TiffPage]  # all of them, in order
    parents: dict[int, int]  # of the pages that lie within another, as its SubIFDs
    reduced: dict[int, int | None]  # pyramid levels and thumbnails, with the page that each shows if that is recorded


class PageStack(NamedTuple):
    """Pages that make one array."""

    shape: Shape
    axes: str
    pixels: PixelFormat
    # In the array's order. None is a plane that was never recorded. ImageJ and others describe only the first of
    # many planes, and the rest follow it in the file: then a page stands for all of them.
    pages: list[TiffPage | None]

    def split(self, samples: Array) -> Iterator[tuple[TiffPage, Array]]:
        """Yield each page, with its planes of the array along a first axis."""
        planes = samples.reshape(len(self.pages), -1, *self.pixels.shape)
        return ((page, part) for page, part in zip(self.pages, planes, strict=True) if page is not None)


class Original(NamedTuple):
    source: Source
    stack: PageStack
    samples: Array  # as they were read


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    with contextlib.ExitStack() as opened:
        with decoding(path, "TIFF"), heeding_log("tifffile", fatal=DAMAGE, harmless=HANDLED):
            file = opened.enter_context(TiffFile(path, _multifile=False))  # each file of an OME set goes by itself
            source = _source(path, file)
            stacks = _stacks(path, source)
            check_read_whole(path, sum(math.prod(stack.shape) for stack in stacks))
            recordings = [_recording(source, stack) for stack in stacks]
        yield recordings


def _source(path: Path, file: TiffFile) -> Source:
    """Return a file's pages, and which of them are smaller copies of others."""
    if not file.pages:
        raise ValueError("it has no pages")
    if file.is_lsm and file.filehandle.size >= 1 << 32:
        raise Unsupported(f"{path} is a Zeiss LSM file of over 4 GB, whose offsets wrap round; export it as OME-TIFF")
    source = Source(file, {}, {}, {})
    seen: set[int] = set()
    for page in list(directories.pages_from(file, [file.pages.first.offset], seen)):
        source.pages[page.offset] = page
        for within in directories.pages_from(file, page.subifds or (), seen):
            if within.subifds:
                raise Unsupported(f"{path} has SubIFDs within SubIFDs; save it as a plain TIFF")
            source.pages[within.offset] = within
            source.parents[within.offset] = page.offset
            if within.is_reduced or (file.is_ome and within.size < page.size):
                source.reduced[within.offset] = page.offset
    check_read_whole(path, sum(page.size for page in source.pages.values()))
    if max(map(_end_of, source.pages.values())) > file.filehandle.size:
        raise ValueError("its pixels run past its end")

    for series in _described(file):
        for level in series.levels[1:]:
            if not level.keyframe.is_subifd and len(level) == len(series):
                source.reduced.update(zip(_offsets(level), _offsets(series), strict=True))
    thumbnails = _pages_named(file, "thumbnail")
    for offset, page in source.pages.items():
        if page.is_reduced or offset in thumbnails:
            source.reduced.setdefault(offset)
    return source


def _end_of(page: TiffPage) -> int:
    """Return the offset just past a page's samples."""
    if page.is_contiguous and page.dataoffsets[0]:  # some programs overstate the size of uncompressed samples
        return int(page.dataoffsets[0] + page.nbytes)
    return int(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)), default=0))


def _described(file: TiffFile) -> list[TiffPageSeries]:
    """Return the series that a file's metadata describes."""
    return [series for series in file.series if series.kind not in GUESSED_SERIES and not series.keyframe.is_subifd]


def _offsets(series: TiffPageSeries) -> list[int]:
    """Return the offsets of a series' pages, with 0 for a plane that was never recorded."""
    return [0 if page is None else page.offset for page in series]


def _pages_named(file: TiffFile, *names: str) -> set[int]:
    return {offset for series in _described(file) if series.name.lower() in names for offset in _offsets(series)}


def _is_mask(page: TiffPage) -> bool:
    return bool(page.is_mask or page.photometric == PHOTOMETRIC.MASK)


def _stacks(path: Path, source: Source) -> list[PageStack]:
    """Return the arrays to work on, and take the pages that are left as they are out of `source.reduced`."""
    photographs = _pages_named(source.file, *OTHER_PHOTOGRAPHS)
    pictures = {
        offset: page
        for offset, page in source.pages.items()
        if page.shape and page.size and not _is_mask(page) and offset not in photographs
    }
    if not pictures:
        raise Unsupported(f"{path} holds no picture")
    # A level that was saved by itself is the picture.
    unclaimed = {offset: page for offset, page in pictures.items() if offset not in source.reduced} or dict(pictures)
    for offset in source.reduced.keys() - (pictures.keys() - unclaimed.keys()):
        del source.reduced[offset]

    stacks = [stack for series in _described(source.file) if (stack := _claim(series, unclaimed))]
    for page in unclaimed.values():
        pixels = pages.pixel_format(page)
        stacks.append(PageStack(pixels.shape, pixels.axes, pixels, [page]))
    return list(_joined(stacks))


def _claim(series: TiffPageSeries, unclaimed: dict[int, TiffPage]) -> PageStack | None:
    """Take the pages of a series out of `unclaimed`, and return their stack, if they are all there and alike."""
    offsets = _offsets(series)
    recorded = set(offsets) - {0}
    if not unclaimed.keys() >= recorded:
        return None
    formats = {pages.pixel_format(unclaimed[offset]) for offset in recorded}
    if len(formats) != 1:
        return None
    (pixels,) = formats
    members = [unclaimed.get(offset) for offset in offsets]
    for offset in recorded:
        del unclaimed[offset]

    leading = len(series.shape) - len(series.keyframe.axes)
    if pixels.shape != series.keyframe.shape:  # a palette has become colours
        return PageStack(series.shape[:leading] + pixels.shape, series.axes[:leading] + pixels.axes, pixels, members)
    has_picture_axes = {"Y", "X"} <= set(series.axes) or leading < 0  # tifffile lets its users call them anything
    axes = series.axes if has_picture_axes else series.axes[:leading] + pixels.axes
    return PageStack(series.shape, axes, pixels, members)


def _joined(stacks: list[PageStack]) -> Iterator[PageStack]:
    """Yield the stacks, with those that are alike joined along a new first axis."""
    groups: dict[object, list[PageStack]] = {}
    for stack in stacks:
        groups.setdefault((stack.shape, stack.axes, stack.pixels, len(stack.pages)), []).append(stack)
    for first, *others in groups.values():
        members = [page for stack in (first, *others) for page in stack.pages]
        yield PageStack((1 + len(others), *first.shape), "I" + first.axes, first.pixels, members) if others else first


def _unmarked_gaps(source: Source, stack: PageStack) -> Mask | None:
    """Return which samples lie under a mask, or in a plane that was never recorded; None if none do."""
    pixels = stack.pixels
    size = tuple(length for length, axis in zip(pixels.shape, pixels.axes, strict=True) if axis != "S")
    masks = [page for page in source.pages.values() if _is_mask(page) and page.shape == size]
    if len(masks) == len(stack.pages):
        gaps = np.array([mask.asarray() == 0 for mask in masks])
    else:
        gaps = np.array([page is None for page in stack.pages]).reshape(-1, *(1 for _ in size))
    if not gaps.any():
        return None
    if "S" in pixels.axes:
        gaps = np.expand_dims(gaps, 1 + pixels.axes.index("S"))
    return np.broadcast_to(gaps, (len(gaps), *pixels.shape)).reshape(stack.shape)


def _recording(source: Source, stack: PageStack) -> Recording:
    samples = np.zeros(stack.shape, stack.pixels.dtype)
    for page, planes in stack.split(samples):
        if len(planes) == 1:
            planes[0] = pages.decode(page, stack.pixels)
        elif page.is_final and page.shape == stack.pixels.shape:
            source.file.filehandle.seek(page.dataoffsets[0])
            source.file.filehandle.read_array(source.file.byteorder + planes.dtype.char, planes.size, out=planes)
        else:
            raise ValueError("it has fewer pages than its description gives")

    encoding = pages.encoding_of(stack.pixels)
    values = encoding.decoded(samples)
    if (gaps := _unmarked_gaps(source, stack)) is not None:
        encoding = dataclasses.replace(encoding, missing=encoding.missing or (math.nan,))
        values = np.where(gaps, np.nan, values.astype(encoding.float_dtype))

    first = next(page for page in stack.pages if page is not None)
    channel_axis = next((stack.axes.index(letter) for letter in "SC" if letter in stack.axes), None)
    return Recording(
        values,
        encoding,
        axis_names=tuple(stack.axes),
        axes=tuple(axis for axis, letter in enumerate(stack.axes) if letter in "YX") or None,
        channel_axis=channel_axis,
        alpha=pages.alpha_channels(stack.pixels) if channel_axis is not None else (),
        appearance=pages.appearance_of(first, stack.pixels),
        original=Original(source, stack, samples),
    )
