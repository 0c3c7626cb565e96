"""Which pages of a TIFF file make which arrays."""

import contextlib
import dataclasses
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli.errors import Unsupported, decoding, require
from fastnmm._cli.formats import limits
from fastnmm._cli.formats.recording import Recording
from fastnmm._cli.formats.tiff import directories, pages
from fastnmm._cli.formats.tiff.directories import Directory
from fastnmm._cli.formats.tiff.pages import Pixels
from fastnmm._cli.formats.tiff.tags import Photometric
from fastnmm._cli.streaming import Array, Shape

GUESSED_SERIES = "generic", "uniform"  # tifffile groups these by their compression, out of order, so we do our own
OTHER_PHOTOGRAPHS = "label", "macro"  # of a slide; they are marked as reduced, but show something else
DAMAGE = re.compile("corrupt|failed to|missing (data|ByteCounts)|invalid (page )?offset")  # in tifffile's log


@dataclass(frozen=True)
class Source:
    """An open file."""

    path: Path
    file: Any  # tifffile's
    pages: dict[int, Any]  # every page, by the offset of its directory, in order
    reduced: list[Any]  # pyramid levels and thumbnails
    levels: dict[int, int]  # for those that the metadata places: the offset of the page that each is a copy of


@dataclass(frozen=True)
class Stack:
    """Pages that make one array."""

    shape: Shape
    axes: str
    pixels: Pixels
    # In the array's order. None is a plane that was never recorded. ImageJ and others describe only the first of
    # many planes, and the rest follow it in the file: then a page stands for all of them.
    pages: list[Any]

    def split(self, samples: Array) -> Iterator[tuple[Any, Array]]:
        """Each page, with its planes of the array along a first axis."""
        planes = samples.reshape(len(self.pages), -1, *self.pixels.shape)
        return ((page, part) for page, part in zip(self.pages, planes, strict=True) if page is not None)


@dataclass(frozen=True)
class Origin:
    source: Source
    stack: Stack
    samples: Array  # as they were read


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    tifffile = require("tifffile", "io", "TIFF")
    require("imagecodecs", "io", "TIFF")
    with contextlib.ExitStack() as opened:
        with decoding(path, "TIFF"), _damage_as_errors():
            # Each file of an OME set is worked on by itself.
            file = opened.enter_context(tifffile.TiffFile(path, _multifile=False))
            source, stacks = _survey(path, file)
            recordings = [_recording(source, stack) for stack in stacks]
        yield recordings


@contextlib.contextmanager
def _damage_as_errors() -> Iterator[None]:
    """tifffile logs that a file is cut short, and goes on with the pages that it has."""
    complaints = []

    def note(record: logging.LogRecord) -> bool:
        if DAMAGE.search(record.getMessage()):
            complaints.append(record.getMessage())
        return False

    logging.getLogger("tifffile").addFilter(note)
    try:
        yield
    finally:
        logging.getLogger("tifffile").removeFilter(note)
    if complaints:
        raise ValueError(complaints[0])


def _pages(file: Any, chain: list[Directory]) -> dict[int, Any]:
    """Each is read in full, since tifffile's own list takes most pages to be like the first."""
    found = {}
    for number, directory in enumerate(directories.pages_in(chain)):
        file.filehandle.seek(directory.offset)
        found[directory.offset] = require("tifffile", "io", "TIFF").TiffPage(file, number)
    return found


def _end_of(page: Any) -> int:
    if page.is_contiguous:  # some programs overstate the size of uncompressed samples
        return int(page.dataoffsets[0] + page.nbytes)
    return int(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)), default=0))


def _survey(path: Path, file: Any) -> tuple[Source, list[Stack]]:
    with path.open("rb") as raw:
        chain = directories.Reader(raw).chain()
    all_pages = _pages(file, chain)
    limits.check_read_whole(path, sum(page.size for page in all_pages.values()))
    if max(map(_end_of, all_pages.values())) > file.filehandle.size:
        raise ValueError("its pixels run past its end")

    described = [
        series for series in file.series if series.kind not in GUESSED_SERIES and not series.keyframe.is_subifd
    ]
    left_alone = {offset for offset, page in all_pages.items() if _is_mask(page) or not page.shape or not page.size}
    left_alone.update(*(_offsets(series) for series in described if series.name.lower() in OTHER_PHOTOGRAPHS))
    levels = _levels(described, chain, all_pages)
    reduced = levels.keys() | {offset for offset, page in all_pages.items() if page.is_reduced}
    reduced.update(*(_offsets(series) for series in described if series.name.lower() == "thumbnail"))
    if not all_pages.keys() - reduced - left_alone:  # a level that was saved by itself is the picture
        reduced.clear()

    set_aside = reduced | left_alone
    unclaimed = {offset: page for offset, page in all_pages.items() if offset not in set_aside}
    stacks = [stack for series in described if (stack := _claim(series, unclaimed))]
    for page in unclaimed.values():
        pixels = pages.pixels_of(page)
        stacks.append(Stack(pixels.shape, pixels.axes, pixels, [page]))
    if not stacks:
        raise Unsupported(f"{path} holds no picture")
    limits.check_read_whole(path, sum(math.prod(stack.shape) for stack in stacks))

    copies = [page for offset, page in all_pages.items() if offset in reduced and offset not in left_alone]
    return Source(path, file, all_pages, copies, levels), _joined(stacks)


def _levels(described: list[Any], chain: list[Directory], all_pages: dict[int, Any]) -> dict[int, int]:
    """The pyramid levels whose place is known: within a page, or in a series. Each offset gives its original's."""
    levels = {}
    for directory in chain:
        original, *within = (all_pages[member.offset] for member in directories.pages_in([directory]))
        for page in within:
            if page.is_reduced or (page.parent.is_ome and page.size < original.size):
                levels[page.offset] = original.offset
    for series in described:
        for level in series.levels[1:]:
            if not level.keyframe.is_subifd and len(level) == len(series):
                levels.update(zip(_offsets(level), _offsets(series), strict=True))
    return levels


def _is_mask(page: Any) -> bool:
    return bool(page.is_mask or page.photometric == Photometric.MASK)


def _offsets(series: Any) -> list[int]:
    """Of its pages' directories; 0 for a plane that was never recorded."""
    return [0 if page is None else page.offset for page in series]


def _claim(series: Any, unclaimed: dict[int, Any]) -> Stack | None:
    """Take the pages of a series that the metadata describes, if they are all alike."""
    offsets = _offsets(series)
    recorded = [offset for offset in offsets if offset]
    if not unclaimed.keys() >= set(recorded):
        return None
    forms = {pages.pixels_of(unclaimed[offset]) for offset in recorded}
    if len(forms) != 1:
        return None
    (pixels,) = forms
    members = [unclaimed.get(offset) for offset in offsets]
    for offset in set(recorded):
        del unclaimed[offset]

    page_axes = series.keyframe.axes
    if pixels.shape == series.keyframe.shape:
        return Stack(series.shape, _with_picture_axes(series.axes, series.shape, page_axes), pixels, members)
    leading = len(series.shape) - len(page_axes)  # a palette has become colours
    return Stack(series.shape[:leading] + pixels.shape, series.axes[:leading] + pixels.axes, pixels, members)


def _with_picture_axes(axes: str, shape: Shape, page_axes: str) -> str:
    """tifffile lets its users call the axes anything, even those of a page."""
    if ("Y" in axes and "X" in axes) or len(shape) < len(page_axes):
        return axes
    return axes[: -len(page_axes)] + page_axes


def _joined(stacks: list[Stack]) -> list[Stack]:
    """Stacks that are alike become one, along a new first axis."""
    groups: dict[object, list[Stack]] = {}
    for stack in stacks:
        groups.setdefault((stack.shape, stack.axes, stack.pixels, len(stack.pages)), []).append(stack)
    joined = []
    for first, *others in groups.values():
        members = [page for stack in (first, *others) for page in stack.pages]
        together = Stack((1 + len(others), *first.shape), "I" + first.axes, first.pixels, members)
        joined.append(together if others else first)
    return joined


def _mask_of(page: Any, source: Source) -> Array | None:
    for other in source.pages.values():
        if _is_mask(other) and other.shape == (page.imagelength, page.imagewidth):
            return np.asarray(other.asarray(), bool)
    return None


def _recording(source: Source, stack: Stack) -> Recording:
    samples = np.zeros(stack.shape, stack.pixels.dtype)
    for page, planes in stack.split(samples):
        if len(planes) == 1:
            planes[0] = pages.decode(page)
        elif page.is_final and page.shape == stack.pixels.shape:
            source.file.filehandle.seek(page.dataoffsets[0])
            source.file.filehandle.read_array(source.file.byteorder + planes.dtype.char, planes.size, out=planes)
        else:
            raise ValueError("it has fewer pages than its description gives")

    first = next(page for page in stack.pages if page is not None)
    coding = pages.coding_of(stack.pixels)
    axes = stack.axes
    channel_axis = next((axes.index(letter) for letter in "SC" if letter in axes), None)
    return Recording(
        coding.decoded(samples),
        coding,
        axis_names=tuple(axes),
        axes=tuple(axis for axis, letter in enumerate(axes) if letter in "YX") or None,
        channel_axis=channel_axis,
        alpha=pages.alpha_channels(stack.pixels) if channel_axis is not None else (),
        look=dataclasses.replace(pages.look_of(first, stack.pixels), shown=_mask_of(first, source)),
        origin=Origin(source, stack, samples),
    )
