"""Getting a piece of a stack ready for a transform, and putting its estimate back.

A sample is *dead* if it is a gap, or lies in an exactly constant patch, which is saturation or padding. Dead samples
take no part in a fit, and come back as they were.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._engine.tiles import Box, Piece, Shape
from fastnmm._kernels.wavelet import counts, filters

PATCH = {1: 25, 2: 5, 3: 3}  # the side of a constant patch, by the number of dimensions
FILL = {1: 12, 2: 4, 3: 2}  # how far a gap looks for values to stand in for it
CLEARANCE = 4
SPACE = 1, 2, 3  # the axes of one row of a stack


def dimensions(shape: Shape) -> int:
    return max(sum(length > 1 for length in shape), 1)


def margin(shape: Shape) -> Shape:
    """How far around a box one must read to know its dead samples, fill its gaps, and see what is clear of patches."""
    return tuple(PATCH[dimensions(shape)] - 1 + CLEARANCE if length > 1 else 0 for length in shape)


def _slide(array: Array, axis: int, length: int, combine: Callable[[Array, Array], Array]) -> Array:
    """Combine every run of `length` entries, by doubling. The axis gets shorter by length − 1."""
    array, covered = array.swapaxes(0, axis), 1
    while covered < length:
        step = min(covered, length - covered)
        array, covered = combine(array[:-step], array[step:]), covered + step
    return array.swapaxes(0, axis)


def _around(stack: Array, radius: int, combine: Callable[[Array, Array], Array]) -> Array:
    radii = [0, *(radius if length > 1 else 0 for length in stack.shape[1:])]
    stack = np.pad(stack, [(r, r) for r in radii])
    for axis, r in enumerate(radii):
        stack = _slide(stack, axis, 2 * r + 1, combine)
    return stack


def _in_constant_patch(values: Array, patch: Shape) -> Array:
    starts = np.ones(values.shape, bool)
    for axis, side in enumerate(patch, 1):
        if side > 1:
            same = _slide(starts, axis, 2, np.logical_and) & _slide(values, axis, 2, np.equal)
            starts = _slide(same, axis, side - 1, np.logical_and)
            values = values[tuple(map(slice, starts.shape))]
    covered = np.pad(starts, [(side - 1, side - 1) for side in (1, *patch)])
    for axis, side in enumerate(patch, 1):
        covered = _slide(covered, axis, side, np.logical_or)
    return covered


@functools.lru_cache(256)
def _patch(shape: Shape) -> tuple[Shape, Array]:
    """A patch's shape in a block, and the flat offsets of its samples from its first."""
    patch = tuple(min(PATCH[dimensions(shape)], length) for length in shape)
    return patch, np.ravel(np.ravel_multi_index(tuple(np.indices(patch)), shape))[1:]


def _fill(values: Array, gaps: Array, level: Array | None) -> None:
    """Give each gap a mean of the values near it, or its row's `level` if there are none."""
    values[gaps] = 0
    if level is None:
        level = values.sum(SPACE, float) / np.maximum((~gaps).sum(SPACE), 1)
    radius = FILL[dimensions(values.shape[1:])]
    sums, weights = (_around(array, radius, np.add)[gaps] for array in (values, (~gaps).astype(np.uint16)))
    values[gaps] = np.where(weights > 0, sums / np.maximum(weights, 1), np.repeat(level, gaps.sum(SPACE)))


class Samples(NamedTuple):
    """A piece that is contiguous, finite, and has Gaussian noise."""

    values: Array
    core: Box
    dead: Array | None = None
    constant: Array | None = None

    def crop(self, stack: Array) -> Array:
        return stack[(slice(None), *self.core)]

    def live(self) -> Array:
        """1 at the live samples of the core, and 0 at the dead."""
        core = self.crop(self.values)
        return np.ones(core.shape, core.dtype) if self.dead is None else (~self.crop(self.dead)).astype(core.dtype)

    def clear(self) -> Array:
        """The same for the live samples that are not near a constant patch, where the edges of a clean picture lie."""
        if self.constant is None:
            return self.live()
        return np.asarray(self.live() * ~self.crop(_around(self.constant, CLEARANCE, np.logical_or)))


def prepare(piece: Piece, poisson: bool, level: Array | None = None) -> Samples:
    values = np.array(piece.values, working_dtype(piece.values.dtype), order="C")
    mask = np.ma.getmask(piece.values) if piece.mask is None else piece.mask  # Dask's pieces carry their own
    if mask is not np.ma.nomask:
        values[mask] = np.nan
    if poisson and counts.stabilise(values.reshape(-1)):
        raise ValueError("x has negative values, but noise='poisson' takes counts")
    patch, offsets = _patch(values.shape[1:])
    # Among counts, a run of zeros is data.
    has_gaps, has_patches = filters.screen(values.reshape(-1), offsets[:0] if poisson else offsets)
    dead = constant = None
    if has_patches and (found := _in_constant_patch(values, patch)).any():
        dead = constant = found
    if has_gaps:
        gaps = ~np.isfinite(values)
        dead = gaps if dead is None else dead | gaps
        _fill(values, gaps, level)
    return Samples(values, piece.core, dead, constant)


@functools.cache
def _count_corrections() -> tuple[float, Array]:
    """The exact unbiased inverse of Anscombe's transform (Mäkitalo and Foi 2011), less v²/4, on an even grid of v."""
    means, k = np.linspace(0, 12, 4000)[1:, None] ** 2, np.arange(300)
    probabilities = np.exp(k * np.log(means) - means - np.array([math.lgamma(count + 1) for count in k]))
    expected = np.append(counts.FLOOR, (probabilities * 2 * np.sqrt(k + 3 / 8)).sum(axis=1))
    grid, step = np.linspace(counts.FLOOR, expected[-1], 2048, retstep=True)
    return float(step), np.interp(grid, expected, np.append(0, means) - expected**2 / 4)


def put_back(estimate: Array, piece: Piece, dead: Array | None, sigma: Array, poisson: bool, out: Array) -> None:
    """Write the estimate of a piece's core in the data's units, with dead samples and noiseless rows as they came."""
    core = (slice(None), *piece.core)
    if poisson:
        counts.restore(estimate.reshape(-1), *_count_corrections())
    if dead is not None:
        np.copyto(estimate, piece.values[core], where=dead[core])
    for row in np.flatnonzero(sigma == 0):
        estimate[row] = piece.values[core][row]
    out[...] = estimate
