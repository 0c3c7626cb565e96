"""Running the gate kernels on tiles."""

import functools
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.methods.mixes import Moments
from fastnmm._denoise.noise.model import Noise
from fastnmm._denoise.transforms import programs, undecimated
from fastnmm._denoise.transforms.undecimated import Transforms
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Box, Shape, box_corner, box_shape, even_tile, whole_box, workspace
from fastnmm._kernels.wavelet import gates
from fastnmm._kernels.wavelet.gates import GATES

LEAST_VARIANCE = 1e-12  # of a band, over the scale²: the kernels divide by it


class Rows(NamedTuple):
    """A stack and its noise."""

    values: Array
    scale: Array  # (rows,)
    band_variance: Array  # (rows, bands)
    local_variance: Array | None

    def for_kernels(self, core: Box) -> gates.Stack:
        if self.local_variance is None:
            varies = np.zeros(len(self.values), bool)
            local_variance = np.empty((0, 0, 0, 0), self.values.dtype)
        else:
            varies = (self.local_variance != 1).any(SPACE)
            local_variance = np.ascontiguousarray(self.local_variance, self.values.dtype)
        band_variance = np.ascontiguousarray(self.band_variance)
        return gates.Stack(self.values, box_corner(core), self.scale, varies, local_variance, band_variance)


@functools.lru_cache(64)
def tile_shape(shape: Shape, usual: Shape, reach: Shape) -> Shape:
    """A long reach gets a larger tile, or most of the work would be on halos."""
    return even_tile(shape, [max(length, 2 * own) for length, own in zip(usual, reach, strict=True)])


def covariances(transforms: Transforms, noise: Noise) -> Array:
    """By row, band and lag, in the kernels' order of lags: the first is 0."""
    parts = []
    for transform in transforms:
        found = noise.covariances(transform)
        if found is None:
            parts.append(undecimated.white_covariance(transform)[None].repeat(noise.scale.size, axis=0))
        else:
            part = np.take_along_axis(found.covariance, undecimated.lag_order(transform)[None], axis=2).astype(float)
            part[..., 0] = np.maximum(found.variance, LEAST_VARIANCE)
            parts.append(part)
    return np.concatenate(parts, axis=1)


def moments(transforms: Transforms, shape: Shape, tile: Tile, rows: Rows, covariance: Array) -> Moments:
    """The sums of a fit, over the live samples of one tile of a signal of `shape`."""
    dtype = rows.values.dtype
    count, bands = rows.band_variance.shape
    size = box_shape(tile.core)
    placed = programs.placed(undecimated.expansion(transforms), size, dtype)
    program = placed.program
    live = True if tile.dead is None else ~tile.crop(tile.dead)

    # The slopes read the live samples as they lie in a slot, and the products as they lie in a term.
    live_in_slot = np.zeros((count, program.slot), dtype)
    in_slot = [slice(lead, lead + length) for lead, length in zip(program.lead, size, strict=True)]
    live_in_slot[:, : placed.frame[0] * program.plane].reshape(count, *placed.frame)[:, *in_slot] = live
    all_counts = tile.dead is None and size == placed.packed_shape
    kept = np.zeros((0 if all_counts else count, *placed.packed_shape), dtype)
    kept[:, *whole_box(size)] = live
    terms = gates.Terms(placed.packed_size, placed.packed_stride, kept.reshape(-1, placed.packed_size))

    products = np.zeros((count, bands * GATES, bands * GATES))
    slopes = np.zeros((count, bands, GATES))
    work = workspace(placed.room, dtype)
    stack = rows.for_kernels(tile.core)
    gates.moments(stack, program, terms, covariance.astype(dtype), live_in_slot, work, products, slopes)

    divergences = (slopes * undecimated.divergences(transforms, shape)[:, None]).reshape(count, -1)
    live_count = np.full(count, size[0] * size[1] * size[2]) if live is True else np.sum(live, axis=SPACE)
    if rows.local_variance is None:
        return Moments(products, divergences, live_count, live_count)
    return Moments(products, divergences, live_count, tile.crop(rows.local_variance).sum(SPACE, float, where=live))


def subtract_noise(transforms: Transforms, tile: Shape, core: Box, rows: Rows, mixes: Array, out: Array) -> None:
    """Subtract from `out` what mixes[row, band] remove from the core of some rows, a tile at a time."""
    placed = programs.placed(undecimated.removal(transforms), tile, out.dtype)
    work = workspace(placed.room, out.dtype)
    gates.subtract_noise(rows.for_kernels(core), placed.program, np.ascontiguousarray(mixes), work, out)
