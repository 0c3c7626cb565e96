"""Reading a TIFF file: which pages make which arrays, and which are their masks and smaller copies."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from fastnmm._cli.errors import Unsupported, check_read_whole, heeding_log
from fastnmm._cli.formats.recording import Recording
from fastnmm._cli.formats.tiff import directories
from fastnmm._cli.formats.tiff.pages import PixelFormat, appearance_of, decode, pixel_format
from fastnmm._types import Array, Mask

GUESSED_SERIES = "generic", "uniform"  # tifffile groups these by their compression, out of order, so we do our own
OTHER_PHOTOGRAPHS = "label", "macro"  # of a slide; they are marked as reduced, but show something else
# In tifffile's log. Editors often leave the pointers to Exif and GPS dangling, and the picture is none the worse.
DAMAGE = (
    r"corrupt|failed to|missing (data|ByteCounts)|invalid (page )?offset|expected \d+ segments"
    r"|TiffTag (?!34665|34853|40965)\d+ @\d+> invalid value offset"
)
HANDLED = "parsing GDAL_NODATA|Missing data are zeroed|coercing invalid ASCII"  # we make gaps, and copy text as bytes


class PageStack(NamedTuple):
    """Pages that make one array."""

    shape: tuple[int, ...]
    axes: str
    pixels: PixelFormat
    # In the array's order. None is a plane that was never recorded. ImageJ and others describe only the first of
    # many planes, and the rest follow it in the file: then a page stands for all of them.
    pages: list[TiffPage | None]

    def split(self, samples: Array) -> Iterator[tuple[TiffPage, Array]]:
        """Yield each page, with its planes of the array along a first axis."""
        planes = samples.reshape(len(self.pages), -1, *self.pixels.shape)
        return ((page, part) for page, part in zip(self.pages, planes, strict=True) if page is not None)


class OpenTiff:
    """The pages of a file, each known by the offset of its directory, and the arrays that they make."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pages: dict[int, TiffPage] = {}  # all of them, in order
        self.parents: dict[int, int] = {}  # of the pages that lie within another, as its SubIFDs
        self.reduced: dict[int, int | None] = {}  # levels and thumbnails, with the page that each shows if it is known
        # Each file of an OME set goes by itself.
        with heeding_log("tifffile", fatal=DAMAGE, harmless=HANDLED), TiffFile(path, _multifile=False) as self.file:
            self._find_pages()
            described = [series for series in self.file.series if series.kind not in GUESSED_SERIES]
            self.series = [series for series in described if not series.keyframe.is_subifd]
            self._find_reduced()
            self.stacks = self._stacks()
            check_read_whole(path, sum(math.prod(stack.shape) for stack in self.stacks))
            self.samples = [self._samples(stack) for stack in self.stacks]
            self.recordings = list(map(self._recording, self.stacks, self.samples))
        self._refuse_gaps_in_side_file(self.recordings[0])

    def _find_pages(self) -> None:
        file = self.file
        if not file.pages:
            raise ValueError("it has no pages")
        if file.is_lsm and file.filehandle.size >= 1 << 32:
            raise Unsupported(f"{self.path} is an LSM file of over 4 GB, whose offsets wrap round; export OME-TIFF")
        seen: set[int] = set()
        for page in list(directories.pages_from(file, [file.pages.first.offset], seen)):
            self.pages[page.offset] = page
            for within in directories.pages_from(file, page.subifds or (), seen):
                if within.subifds:
                    raise Unsupported(f"{self.path} has SubIFDs within SubIFDs; save it as a plain TIFF")
                self.pages[within.offset] = within
                self.parents[within.offset] = page.offset
                if within.is_reduced or (file.is_ome and within.size < page.size):
                    self.reduced[within.offset] = page.offset
        check_read_whole(self.path, sum(page.size for page in self.pages.values()))
        if max(map(_end_of, self.pages.values())) > file.filehandle.size:
            raise ValueError("its pixels run past its end")

    def _find_reduced(self) -> None:
        for series in self.series:
            for level in series.levels[1:]:
                if not level.keyframe.is_subifd and len(level) == len(series):
                    self.reduced.update(zip(_offsets(level), _offsets(series), strict=True))
        thumbnails = self._pages_named("thumbnail")
        for offset, page in self.pages.items():
            if page.is_reduced or offset in thumbnails:
                self.reduced.setdefault(offset)

    def _stacks(self) -> list[PageStack]:
        """Return the arrays to work on, and take the pages that are left as they are out of `self.reduced`."""
        photographs = self._pages_named(*OTHER_PHOTOGRAPHS)
        pictures = {
            offset: page
            for offset, page in self.pages.items()
            if page.shape and page.size and not _is_mask(page) and offset not in photographs
        }
        if not pictures:
            raise Unsupported(f"{self.path} holds no picture")
        # A level that was saved by itself is the picture.
        unclaimed = {offset: page for offset, page in pictures.items() if offset not in self.reduced} or dict(pictures)
        for offset in self.reduced.keys() - (pictures.keys() - unclaimed.keys()):
            del self.reduced[offset]

        stacks = [stack for series in self.series if (stack := _claim(series, unclaimed))]
        for page in unclaimed.values():
            pixels = pixel_format(page)
            stacks.append(PageStack(pixels.shape, pixels.axes, pixels, [page]))
        return list(_joined(stacks))

    def _pages_named(self, *names: str) -> set[int]:
        return {offset for series in self.series if series.name.lower() in names for offset in _offsets(series)}

    def _unmarked_gaps(self, stack: PageStack) -> Mask | None:
        """Return which samples lie under a mask, or in a plane that was never recorded; None if none do."""
        pixels = stack.pixels
        size = tuple(length for length, axis in zip(pixels.shape, pixels.axes, strict=True) if axis != "S")
        masks = [page for page in self.pages.values() if _is_mask(page) and page.shape == size]
        if len(masks) == len(stack.pages):
            gaps = np.array([mask.asarray() == 0 for mask in masks])
        else:
            gaps = np.array([page is None for page in stack.pages]).reshape(-1, *(1 for _ in size))
        if not gaps.any():
            return None
        if "S" in pixels.axes:
            gaps = np.expand_dims(gaps, 1 + pixels.axes.index("S"))
        return np.broadcast_to(gaps, (len(gaps), *pixels.shape)).reshape(stack.shape)

    def _samples(self, stack: PageStack) -> Array:
        samples = np.zeros(stack.shape, stack.pixels.encoding.dtype)
        for page, planes in stack.split(samples):
            if len(planes) == 1:
                planes[0] = decode(page, stack.pixels)
            elif page.is_final and page.shape == stack.pixels.shape:
                self.file.filehandle.seek(page.dataoffsets[0])
                self.file.filehandle.read_array(self.file.byteorder + planes.dtype.char, planes.size, out=planes)
            else:
                raise ValueError("it has fewer pages than its description gives")
        return samples

    def _recording(self, stack: PageStack, samples: Array) -> Recording:
        encoding = stack.pixels.encoding
        values = encoding.decoded(samples)
        if (gaps := self._unmarked_gaps(stack)) is not None:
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
            alpha=stack.pixels.alpha_channels() if channel_axis is not None else (),
            appearance=appearance_of(first, stack.pixels),
        )

    def _refuse_gaps_in_side_file(self, recording: Recording) -> None:
        """Refuse a picture whose gaps only GDAL's side files mark, since they would be denoised as data."""
        mask, notes = (Path(f"{self.path}{ending}") for ending in (".msk", ".aux.xml"))
        has_no_data = notes.is_file() and b"<NoDataValue" in notes.read_bytes() and not recording.encoding.missing
        if mask.is_file() or has_no_data:
            raise Unsupported(
                f"{self.path} has its gaps in {(notes if has_no_data else mask).name}, which we do not read; put them "
                "in the TIFF itself, with gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES"
            )


def _end_of(page: TiffPage) -> int:
    """Return the offset just past a page's samples."""
    if page.is_contiguous and page.dataoffsets[0]:  # some programs overstate the size of uncompressed samples
        return int(page.dataoffsets[0] + page.nbytes)
    return int(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)), default=0))


def _offsets(series: TiffPageSeries) -> list[int]:
    """Return the offsets of a series' pages, with 0 for a plane that was never recorded."""
    return [0 if page is None else page.offset for page in series]


def _is_mask(page: TiffPage) -> bool:
    return bool(page.is_mask or page.photometric == PHOTOMETRIC.MASK)


def _claim(series: TiffPageSeries, unclaimed: dict[int, TiffPage]) -> PageStack | None:
    """Take the pages of a series out of `unclaimed`, and return their stack, if they are all there and alike."""
    offsets = _offsets(series)
    recorded = set(offsets) - {0}
    if not unclaimed.keys() >= recorded:
        return None
    formats = {pixel_format(unclaimed[offset]) for offset in recorded}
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
