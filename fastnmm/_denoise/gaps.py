"""Getting a piece of a stack ready for a transform.

A sample is *dead* if it is a gap, or lies in an exactly constant patch, which is saturation or padding. Dead samples
take no part in a fit, and come back as they were. Among sparse counts, the patches are data.

A *wild* sample counts as a gap, so that it disturbs nothing: one so large that its rounding exceeds the noise, such as
a fill value, or a lone spike, such as a hot pixel.

Gaps are filled only to let a transform pass over them. What fills them never reaches the result.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise.statistics import quantile
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.tiles import Box, Piece, Shape, kernels_of
from fastnmm._types import Array, Floats, Integers, Mask

SPACE = 1, 2, 3  # the axes of one row of a stack

# By the number of dimensions. Even coarsely quantised noise seldom repeats itself some 25 times.
PATCH_SIDE = {1: 25, 2: 5, 3: 3}
CLEARANCE = 4  # samples around a patch that may be the soft edge of a clean picture
SPIKE = 1024.0  # times the differences around it. Single photons, which are noise, reach 50 times.
CALM = 64.0  # spikes are sought only at steps so many times another nearby, which loud passages seldom have
CALM_REACH = 3  # samples, within which that other step lies
SPARE_BITS = 3  # a value is wild once its last bit is worth so many doublings of the working unit

# For filling gaps.
RADIUS = {1: 12, 2: 4, 3: 2}  # how far a gap looks, by the number of dimensions: some 25 to 125 samples
CLEARLY_APART = 2.0  # sigmas
AT_ONCE = 1 << 18  # samples, or one row: the work takes several copies


class Tile(NamedTuple):
    """A piece that is contiguous, and finite once its gaps are filled."""

    values: Array
    core: Box
    dead: Mask | None = None
    constant: Mask | None = None  # those of the dead that lie in patches
    local_variance: Array | None = None  # g, if the user gave a map of sigmas
    background: Array | None = None  # what the frames of a stack share, with length 1 along them

    def crop(self, stack: Array) -> Array:
        return stack[(slice(None), *self.core)]

    def gaps(self) -> Mask:
        """Return which samples are dead but lie in no constant patch."""
        if self.dead is None:
            return np.zeros(self.values.shape, bool)
        return self.dead if self.constant is None else self.dead & ~self.constant

    def live(self) -> Array:
        """Return 1 at the live samples of the core, and 0 at the dead."""
        core = self.crop(self.values)
        return np.ones(core.shape, core.dtype) if self.dead is None else (~self.crop(self.dead)).astype(core.dtype)

    def clear(self) -> Array:
        """Return 1 at the live samples of the core that are not near a constant patch, and 0 at the others."""
        if self.constant is None:
            return self.live()
        return np.asarray(self.live() * ~self.crop(around(self.constant, CLEARANCE, np.logical_or)))


@functools.lru_cache(64)
def margin(shape: Shape) -> Shape:
    """Return how far around a box one must read to know its dead samples, fill its gaps and see what is clear."""
    reach = PATCH_SIDE[dimensions(shape)] - 1 + CLEARANCE
    return tuple(reach if length > 1 else 0 for length in shape)


def load(piece: Piece) -> Array:
    """Return a contiguous copy in floats, with NaN where a mask or a map of sigmas says so."""
    values: Array = piece.values.astype(working_dtype(piece.values.dtype), "C")
    if piece.mask is not None:
        values[piece.mask] = np.nan
    if piece.operand is not None:
        values[~np.isfinite(piece.operand)] = np.nan
    return values


def examine(piece: Piece, unit: Floats, keeps_patches: Mask | None = None) -> Tile:
    """Return the tile of a piece in working units, with NaN in all its gaps. `keeps_patches` is by signal."""
    kernels = kernels_of(piece.values)
    values = kernels.empty(piece.values.shape, working_dtype(piece.values.dtype))
    patch, offsets, largest = _screening(values.shape[1:], values.dtype)
    source = piece.values if piece.mask is None and piece.operand is None else load(piece)
    has_gaps, has_jumps, may_have_patches = kernels.screen(source, unit.ravel(), offsets, largest, SPIKE, values)
    del source  # before more copies are made
    if has_gaps:
        values[~(np.abs(values) <= largest)] = np.nan
    if has_jumps:
        has_gaps |= _blank_spikes(values)

    dead = constant = None
    if may_have_patches and (keeps_patches is None or not keeps_patches.all()):
        found = _in_constant_patch(values, patch)
        if keeps_patches is not None:
            found[kernels.table(keeps_patches.repeat(len(values) // len(keeps_patches)))] = False
        dead = constant = found if found.any() else None
    if has_gaps:
        dead = np.isnan(values) if constant is None else np.isnan(values) | constant
    return Tile(values, piece.core, dead, constant)


def _blank_spikes(values: Array) -> bool:
    """Put NaN where a sample is far from the median of eight neighbours that mostly agree. Return whether any is."""
    on_host = kernels_of(values).on_host
    steps = np.abs(np.diff(values))
    padded = np.pad(steps, [(0, 0)] * 3 + [(CALM_REACH, CALM_REACH)], constant_values=np.nan)
    calmest = _slide(padded, 3, 2 * CALM_REACH + 1, np.fmin)
    jumps = steps > np.maximum(SPIKE, CALM * calmest)
    beside_jump = np.zeros_like(values, bool)
    beside_jump[..., 1:] = jumps
    beside_jump[..., :-1] |= jumps
    row, plane, line, place = (on_host(index)[:, None] for index in np.nonzero(beside_jump))

    height, width = values.shape[2:]
    box = itertools.product([0], range(-4, 5)) if height == 1 else itertools.product(range(-1, 2), repeat=2)
    down, across = np.array([lag for lag in box if any(lag)]).T
    neighbours = on_host(values[row, plane, _reflected(line + down, height), _reflected(place + across, width)])
    centre = quantile(neighbours, 0.5)[:, None]
    spread = quantile(np.abs(neighbours - centre), 0.5)[:, None]

    is_spike = np.abs(on_host(values[row, plane, line, place]) - centre) > SPIKE * np.maximum(spread, 1)
    values[row[is_spike], plane[is_spike], line[is_spike], place[is_spike]] = np.nan
    return bool(is_spike.any())


def _reflected(index: Integers, length: int) -> Integers:
    return np.asarray(np.maximum(length - 1 - np.abs(length - 1 - np.abs(index)), 0))


@functools.lru_cache(256)
def _screening(shape: Shape, dtype: np.dtype[Any]) -> tuple[Shape, Integers, float]:
    """Return a patch's shape in a block, the flat offsets of its samples from its first, and the largest tame value."""
    patch = tuple(min(PATCH_SIDE[dimensions(shape)], length) for length in shape)
    offsets = np.ravel(np.ravel_multi_index(tuple(np.indices(patch)), shape))[1:]
    return patch, offsets, 2.0 ** (np.finfo(dtype).nmant + SPARE_BITS)


def _in_constant_patch(values: Array, patch: Shape) -> Mask:
    starts_patch = np.ones_like(values, bool)
    for axis, side in enumerate(patch, 1):
        if side > 1:
            like_next = _slide(starts_patch, axis, 2, np.logical_and) & _slide(values, axis, 2, np.equal)
            starts_patch = _slide(like_next, axis, side - 1, np.logical_and)
            values = values[tuple(map(slice, starts_patch.shape))]

    covered = np.pad(starts_patch, [(side - 1, side - 1) for side in (1, *patch)])
    for axis, side in enumerate(patch, 1):
        covered = _slide(covered, axis, side, np.logical_or)
    return covered


def filled(tile: Tile, baseline: Floats | None = None, scale: Floats | None = None) -> Tile:
    """Return the tile, after `fill` has filled its gaps in place."""
    if tile.dead is not tile.constant:
        fill(tile.values, tile.gaps(), baseline, scale)
    return tile


def fill(values: Array, gaps: Mask, baseline: Floats | None = None, scale: Floats | None = None) -> None:
    """Give each gap the mean of the values near it, or its row's `baseline` if there are none.

    The mean has little noise, but misses where the signal is steep. So if the `scale` of each row's noise is known, a
    straight line across the gap takes its place where the two are clearly apart.
    """
    kernels = kernels_of(values)
    values[gaps] = 0
    if baseline is None:
        baseline = values.sum(SPACE, float) / np.maximum((~gaps).sum(SPACE), 1)
    baselines, radius = kernels.table(baseline.ravel()), RADIUS[dimensions(values.shape[1:])]
    # Only the planes of a volume, lines of an image or samples of a recording that lie near a gap are worked on.
    axis = next((axis for axis in SPACE if values.shape[axis] > 1), 3)
    has_gap: Any = gaps.any(tuple({0, *SPACE} - {axis}), keepdims=True)
    near = np.flatnonzero(around(has_gap, radius, np.logical_or))
    size = max(values[0].size // values.shape[axis] * len(near), 1)
    count = max(kernels.at_once(AT_ONCE) // size, 1)
    for start in range(0, len(values) if len(near) else 0, count):
        rows, missing = (stack[start : start + count].take(near, axis) for stack in (values, gaps))
        places = np.flatnonzero(missing)
        sums = around(rows, radius, np.add)[missing]
        counts = around((~missing).astype(np.uint16), radius, np.add)[missing]
        means = np.where(counts > 0, sums / np.maximum(counts, 1), baselines[start + places // size])
        if scale is not None:
            line = _across(rows, missing, places, radius)
            is_apart = np.abs(line - means) > CLEARLY_APART * kernels.table(scale.ravel())[start + places // size]
            means = np.where(is_apart, line, means)
        values[start : start + count][gaps[start : start + count]] = means


def _across(values: Array, gaps: Mask, places: Integers, radius: int) -> Floats:
    """Return a linear interpolation at some flat places, or NaN. The axes along which a gap is short count most."""
    flat = values.reshape(-1)
    total = np.zeros_like(places, float)
    weights = np.zeros_like(places, float)
    for axis in SPACE:
        if values.shape[axis] > 2:
            stride = values.strides[axis] // values.itemsize
            position = places // stride % values.shape[axis]
            back = _distance(gaps, places, -stride, position, radius)
            ahead = _distance(gaps, places, stride, values.shape[axis] - 1 - position, radius)

            span = back * ahead  # the error of a line grows with this
            weight = np.where(span > 0, 1 / np.maximum(span, 1), 0)
            line = flat[places - back * stride] * ahead + flat[places + ahead * stride] * back
            total += weight * line / np.maximum(back + ahead, 1)
            weights += weight
    means: Floats = total / np.where(weights > 0, weights, np.nan)
    return means


def _distance(gaps: Mask, places: Integers, stride: int, furthest: Integers, radius: int) -> Integers:
    """Return how many strides from each place the first value is, or 0 if beyond the `furthest` or the `radius`."""
    distance = np.zeros_like(places)
    for step in range(radius, 0, -1):
        nearer = np.minimum(furthest, step)
        distance = np.where(gaps.ravel()[places + nearer * stride], distance, nearer)
    return distance


def around(stack: Array, radius: int, combine: Callable[[Array, Array], Array]) -> Array:
    """Return the entries within a box around each, combined, with zeros beyond the edges."""
    radii = [0, *(radius if length > 1 else 0 for length in stack.shape[1:])]
    stack = np.pad(stack, [(reach, reach) for reach in radii])
    for axis, reach in enumerate(radii):
        stack = _slide(stack, axis, 2 * reach + 1, combine)
    return stack


def _slide(array: Array, axis: int, length: int, combine: Callable[[Array, Array], Array]) -> Array:
    """Return every run of `length` entries combined, by doubling. The axis gets shorter by length − 1."""
    array = array.swapaxes(0, axis)
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        array = combine(array[:-step], array[step:])
        covered += step
    return array.swapaxes(0, axis)
