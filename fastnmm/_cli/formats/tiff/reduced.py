"""Pyramid levels and thumbnails, made again from the result."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.tiff import pages
from fastnmm._cli.formats.tiff.pages import Pixels
from fastnmm._cli.formats.tiff.reading import Source
from fastnmm._cli.streaming import Array

SHAPE_SLACK = 0.02  # a copy's proportions may be off by this share, and by a pixel, through rounding or padding


class Change(NamedTuple):
    """New samples for a page. Both arrays have its planes along a first axis."""

    page: Any
    pixels: Pixels
    coding: Coding  # of the new samples
    before: Array
    after: Array


def rebuilt(source: Source, changes: dict[int, Change]) -> Iterator[Change]:
    """The change to each reduced page that is a copy of a changed one."""
    for page, original in _originals(source, changes):
        is_the_same = original.before.dtype == original.after.dtype and np.array_equal(
            original.before, original.after, equal_nan=True
        )
        try:
            pixels = pages.pixels_of(page)
        except Unsupported:  # an exotic thumbnail is no reason to refuse the picture
            continue
        if not is_the_same and "Z" not in pixels.axes + original.pixels.axes:
            yield _copy_of(original, page, pixels)


def _originals(source: Source, changes: dict[int, Change]) -> Iterator[tuple[Any, Change]]:
    """Pair copies with their originals: as the metadata says, or else by their order in the file."""
    nearest = {}
    in_order = [changes[offset] for offset in source.pages if offset in changes]
    latest = in_order[0]
    for offset in source.pages:
        latest = changes.get(offset, latest)
        nearest[offset] = latest

    by_size = collections.defaultdict(list)
    for page in source.reduced:
        by_size[page.shape].append(page)
    for level in by_size.values():
        for number, page in enumerate(level):
            original = in_order[number] if len(level) == len(in_order) else nearest[page.offset]
            original = changes.get(source.levels.get(page.offset, 0), original)
            if _has_proportions_of(page, original.page):
                yield page, original


def _has_proportions_of(page: Any, original: Any) -> bool:
    if page.imagewidth > original.imagewidth or page.imagelength > original.imagelength:
        return False
    across = page.imagewidth / original.imagewidth
    down = page.imagelength / original.imagelength
    a_pixel = 1 / original.imagewidth + 1 / original.imagelength
    return bool(abs(across - down) <= a_pixel + SHAPE_SLACK * across)


def _copy_of(original: Change, page: Any, pixels: Pixels) -> Change:
    before = pages.decode(page)
    shrunk = _shrunk(original.after[0], original, page)
    in_same_units = pixels.dtype == original.pixels.dtype and pixels.bits == original.pixels.bits
    if in_same_units and pixels.photometric == original.pixels.photometric and shrunk.size == before.size:
        coding = original.coding
        after = shrunk
    else:
        # A thumbnail in other units, such as 8-bit colour for 16-bit grey, moves by the change in its own units.
        coding = Coding(pixels.dtype, pixels.bits)
        shrunk_before = _shrunk(original.before[0], original, page)
        after = _channels_last(before, pixels.axes).astype(float)
        after += np.nan_to_num(shrunk - shrunk_before) @ _gains(shrunk_before, after)
    after = np.moveaxis(after, -1, pixels.axes.index("S")) if "S" in pixels.axes else after[..., 0]
    return Change(page, pixels, coding, before[None], coding.encode(after)[None])


def _channels_last(samples: Array, axes: str) -> Array:
    return np.moveaxis(samples, axes.index("S"), -1) if "S" in axes else samples[..., None]


def _gains(source: Array, target: Array) -> Array:
    """The least-squares matrix from one picture's channels to another's."""
    inputs = source.reshape(-1, source.shape[-1])
    outputs = target.reshape(-1, target.shape[-1])
    known = np.isfinite(inputs).all(axis=1) & np.isfinite(outputs).all(axis=1)
    with_constant = np.column_stack([inputs[known], np.ones(known.sum())])
    gains: Array = np.linalg.lstsq(with_constant, outputs[known])[0][:-1]
    return gains


def _shrunk(samples: Array, original: Change, page: Any) -> Array:
    """The mean of the pixels that each of a page's pixels covers, leaving out gaps; with channels last."""
    values = _channels_last(original.coding.decoded(samples), original.pixels.axes)
    is_known = np.isfinite(values)
    sums = np.where(is_known, values, 0)
    counts = is_known
    for axis, length in enumerate((page.imagelength, page.imagewidth)):
        starts = np.arange(length) * values.shape[axis] // length
        sums = np.add.reduceat(sums, starts, axis, dtype=np.float64)
        counts = np.add.reduceat(counts, starts, axis, dtype=np.int32)
    return np.asarray(np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0))
