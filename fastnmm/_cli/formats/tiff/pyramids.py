"""Pyramid levels and thumbnails, made again from the result."""

import collections
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tifffile import TiffPage

from fastnmm._cli.formats.encoding import Encoding
from fastnmm._cli.formats.tiff import pages
from fastnmm._cli.formats.tiff.pages import PixelFormat
from fastnmm._cli.formats.tiff.reading import Source
from fastnmm._types import Array

SHAPE_SLACK = 0.02  # a copy's proportions may be off by this share, and by a pixel, through rounding or padding


class Change(NamedTuple):
    """New samples for a page. Both arrays have its planes along a first axis."""

    page: TiffPage
    pixels: PixelFormat
    encoding: Encoding  # of the new samples
    before: Array  # at full size, even for a reduced page
    after: Array

    @property
    def is_retyped(self) -> bool:
        return (self.encoding.dtype, self.encoding.bits) != (self.pixels.dtype, self.pixels.bits)


def rebuilt(source: Source, changes: dict[int, Change]) -> Iterator[Change]:
    """Yield the change to each reduced page that is a copy of a changed one."""
    for page, full in _pairs(source, changes):
        is_the_same = not full.is_retyped and np.array_equal(full.before, full.after, equal_nan=True)
        if is_the_same or not _has_proportions_of(page, full.page) or "Z" in page.axes + full.pixels.axes:
            continue
        try:
            yield _copy_of(full, page)
        except (ValueError, RuntimeError) as error:  # an exotic or damaged thumbnail is no reason to refuse the picture
            warnings.warn(f"a reduced copy of the picture is left as it was: {error}", stacklevel=1)


def _pairs(source: Source, changes: dict[int, Change]) -> Iterator[tuple[TiffPage, Change]]:
    """Yield each reduced page with the change to the page that it shows: as recorded, or else by their order."""
    in_order = [changes[offset] for offset in source.pages if offset in changes]
    latest = in_order[0]
    levels = collections.defaultdict(list)
    for offset, page in source.pages.items():
        latest = changes.get(offset, latest)
        if offset in source.reduced:
            levels[page.shape].append((page, latest))
    for level in levels.values():
        for number, (page, preceding) in enumerate(level):
            by_order = in_order[number] if len(level) == len(in_order) else preceding
            yield page, changes.get(source.reduced[page.offset] or 0, by_order)


def _has_proportions_of(page: TiffPage, full: TiffPage) -> bool:
    across = page.imagewidth / full.imagewidth
    down = page.imagelength / full.imagelength
    a_pixel = 1 / full.imagewidth + 1 / full.imagelength
    return bool(max(across, down) <= 1 and abs(across - down) <= a_pixel + SHAPE_SLACK * across)


def _copy_of(full: Change, page: TiffPage) -> Change:
    pixels = pages.pixel_format(page)
    encoding = full.encoding
    after = _downsampled(full.after[0], full, page)
    units = [(form.dtype, form.bits, form.photometric) for form in (pixels, full.pixels)]
    if units[0] != units[1] or page.samplesperpixel != full.page.samplesperpixel:
        # A thumbnail in other units, such as 8-bit colour for 16-bit grey, moves by the change in its own units.
        encoding = Encoding(pixels.dtype, pixels.bits)
        thumbnail = _channels_last(pages.decode(page, pixels), pixels.axes)
        before = _downsampled(full.before[0], full, page)
        known = np.isfinite(before).all(axis=-1) & np.isfinite(thumbnail).all(axis=-1)
        with_constant = np.column_stack([before[known], np.ones(known.sum())])
        gains = np.linalg.lstsq(with_constant, thumbnail[known].astype(float))[0][:-1]  # between their channels
        after = thumbnail + np.nan_to_num(after - before) @ gains
    after = np.moveaxis(after, -1, pixels.axes.index("S")) if "S" in pixels.axes else after[..., 0]
    return full._replace(page=page, pixels=pixels, encoding=encoding, after=encoding.encode(after)[None])


def _channels_last(samples: Array, axes: str) -> Array:
    return np.moveaxis(samples, axes.index("S"), -1) if "S" in axes else samples[..., None]


def _downsampled(samples: Array, full: Change, page: TiffPage) -> Array:
    """Return the mean of the pixels that each of a page's pixels covers, leaving out gaps; with channels last."""
    values = _channels_last(full.encoding.decoded(samples), full.pixels.axes)
    counts = np.isfinite(values)
    sums = np.where(counts, values, 0)
    for axis, length in enumerate((page.imagelength, page.imagewidth)):
        starts = np.arange(length) * values.shape[axis] // length
        sums = np.add.reduceat(sums, starts, axis, dtype=np.result_type(values, np.float64))
        counts = np.add.reduceat(counts, starts, axis, dtype=np.int32)
    return np.asarray(np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0))
