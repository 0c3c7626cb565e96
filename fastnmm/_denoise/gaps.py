"""Getting a piece of a stack ready for a transform.

A sample is *dead* if it is a gap, or lies in an exactly constant patch, which is saturation or padding. Dead samples
take no part in a fit, and come back as they were.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._engine.tiles import Box, Piece, Shape
from fastnmm._kernels.wavelet import filters

# By the number of dimensions. Even coarsely quantised noise seldom repeats itself some 25 times.
PATCH_SIDE = {1: 25, 2: 5, 3: 3}
FILL_RADIUS = {1: 12, 2: 4, 3: 2}  # how far a gap looks for values to stand in for it
CLEARANCE = 4  # samples around a patch that may be the soft edge of a clean picture
SPACE = 1, 2, 3  # the axes of one row of a stack


class Tile(NamedTuple):
    """A piece that is contiguous and finite."""

    values: Array
    core: Box
    dead: Array | None = None
    constant: Array | None = None  # those of the dead that lie in patches

    def crop(self, stack: Array) -> Array:
        return stack[(slice(None), *self.core)]

    def live(self) -> Array:
        """1 at the live samples of the core, and 0 at the dead."""
        core = self.crop(self.values)
        return np.ones(core.shape, core.dtype) if self.dead is None else (~self.crop(self.dead)).astype(core.dtype)

    def clear(self) -> Array:
        """The same for the live samples that are not near a constant patch."""
        if self.constant is None:
            return self.live()
        return np.asarray(self.live() * ~self.crop(around(self.constant, CLEARANCE, np.logical_or)))


def margin(shape: Shape) -> Shape:
    """How far around a box one must read to know its dead samples, fill its gaps, and see what is clear of patches."""
    reach = PATCH_SIDE[dimensions(shape)] - 1 + CLEARANCE
    return tuple(reach if length > 1 else 0 for length in shape)


def load(piece: Piece) -> Array:
    """A contiguous copy in floats, with NaN where it is masked."""
    values = np.array(piece.values, working_dtype(piece.values.dtype), order="C")
    if piece.mask is not None:
        values[piece.mask] = np.nan
    return values


def mend(values: Array, core: Box, baseline: Array | None = None, keeps_patches: Array | None = None) -> Tile:
    """Find the dead samples, and fill the gaps in place. The last two arguments have an entry for each row."""
    patch, offsets = _patch(values.shape[1:])
    has_gaps, may_have_patches = filters.screen(values.reshape(-1), offsets)

    constant = None
    if may_have_patches and (keeps_patches is None or not keeps_patches.all()):
        constant = _in_constant_patch(values, patch)
        if keeps_patches is not None:
            constant[keeps_patches] = False
        if not constant.any():
            constant = None
    if not has_gaps:
        return Tile(values, core, constant, constant)

    gaps = ~np.isfinite(values)
    _fill(values, gaps, baseline)
    return Tile(values, core, gaps if constant is None else constant | gaps, constant)


def median_of_finite(rows: Array) -> Array:
    """The upper median of each row of a matrix whose gaps are NaN. It is NaN for a row of gaps."""
    ordered = np.sort(rows)
    return np.asarray(ordered[np.arange(len(ordered)), np.isfinite(ordered).sum(axis=1) // 2])


def around(stack: Array, radius: int, combine: Callable[[Array, Array], Array]) -> Array:
    """Combine the entries within a box around each, with zeros beyond the edges."""
    radii = [0, *(radius if length > 1 else 0 for length in stack.shape[1:])]
    stack = np.pad(stack, [(reach, reach) for reach in radii])
    for axis, reach in enumerate(radii):
        stack = _slide(stack, axis, 2 * reach + 1, combine)
    return stack


def _slide(array: Array, axis: int, length: int, combine: Callable[[Array, Array], Array]) -> Array:
    """Combine every run of `length` entries, by doubling. The axis gets shorter by length − 1."""
    array = array.swapaxes(0, axis)
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        array = combine(array[:-step], array[step:])
        covered += step
    return array.swapaxes(0, axis)


@functools.lru_cache(256)
def _patch(shape: Shape) -> tuple[Shape, Array]:
    """A patch's shape in a block, and the flat offsets of its samples from its first."""
    patch = tuple(min(PATCH_SIDE[dimensions(shape)], length) for length in shape)
    return patch, np.ravel(np.ravel_multi_index(tuple(np.indices(patch)), shape))[1:]


def _in_constant_patch(values: Array, patch: Shape) -> Array:
    starts_patch = np.ones(values.shape, bool)
    for axis, side in enumerate(patch, 1):
        if side > 1:
            like_next = _slide(starts_patch, axis, 2, np.logical_and) & _slide(values, axis, 2, np.equal)
            starts_patch = _slide(like_next, axis, side - 1, np.logical_and)
            values = values[tuple(map(slice, starts_patch.shape))]

    covered = np.pad(starts_patch, [(side - 1, side - 1) for side in (1, *patch)])
    for axis, side in enumerate(patch, 1):
        covered = _slide(covered, axis, side, np.logical_or)
    return covered


def _fill(values: Array, gaps: Array, baseline: Array | None) -> None:
    """Give each gap a mean of the values near it, or its row's `baseline` if there are none."""
    values[gaps] = 0
    if baseline is None:
        baseline = values.sum(SPACE, float) / np.maximum((~gaps).sum(SPACE), 1)
    radius = FILL_RADIUS[dimensions(values.shape[1:])]
    sums = around(values, radius, np.add)[gaps]
    weights = around((~gaps).astype(np.uint16), radius, np.add)[gaps]
    values[gaps] = np.where(weights > 0, sums / np.maximum(weights, 1), np.repeat(baseline, gaps.sum(SPACE)))
