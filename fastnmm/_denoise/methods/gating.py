"""Running the gate kernels on tiles."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.methods.mixes import Moments
from fastnmm._denoise.noise.model import Noise
from fastnmm._denoise.transforms import programs, undecimated
from fastnmm._denoise.transforms.programs import Placed
from fastnmm._denoise.transforms.undecimated import Transforms
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Box, Shape, box_corner, box_shape, even_tile, workspace
from fastnmm._kernels.cpu.wavelet import gates
from fastnmm._kernels.cpu.wavelet.gates import GATES

LEAST_VARIANCE = 1e-12  # of a band, over the scale²: the kernels divide by it


class Rows(NamedTuple):
    """A stack and its noise."""

    values: Array
    scale: Array  # (rows,)
    band_variance: Array  # (rows, bands)
    local_variance: Array | None

    def for_kernels(self, core: Box) -> gates.Stack:
        local_variance = np.empty((0, 0, 0, 0)) if self.local_variance is None else self.local_variance
        return gates.Stack(
            values=self.values,
            corner=box_corner(core),
            # A fit that has come from another process is read-only, and would need kernels of its own.
            scale=self.scale.copy(),
            varies=varies(self.values, self.local_variance),
            local_variance=np.ascontiguousarray(local_variance, self.values.dtype),
            band_variance=self.band_variance.copy(),
        )


def varies(values: Array, local_variance: Array | None) -> Array:
    """For each row, whether g is not 1 throughout."""
    return np.zeros(len(values), bool) if local_variance is None else np.asarray((local_variance != 1).any(SPACE))


@functools.lru_cache(64)
def tile_shape(shape: Shape, usual: Shape, reach: Shape, largest: int) -> Shape:
    """The usual tile, shrunk toward `largest` samples. But none is shorter than its halo, or that would be the work."""
    shrink = min(largest / math.prod(usual), 1) ** (1 / dimensions(usual))
    return even_tile(shape, [max(int(length * shrink), 2 * own, 1) for length, own in zip(usual, reach, strict=True)])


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


def moments(transforms: Transforms, shape: Shape, tile: Tile, rows: Rows, covariance: Array, spacing: int) -> Moments:
    """The sums of a fit, over the live samples in every `spacing`-th line of one tile of a signal of `shape`."""
    dtype = rows.values.dtype
    count, bands = rows.band_variance.shape
    placed = programs.placed(undecimated.expansion(transforms, spacing), box_shape(tile.core), dtype)
    if tile.dead is None:
        live = None
        live_in_slot, kept = _weights_when_all_live(transforms, spacing, box_shape(tile.core), dtype)
    else:
        live = ~tile.crop(tile.dead)[:, :, ::spacing]
        live_in_slot, kept = _weights(placed, live, spacing, dtype)

    sizes = undecimated.group_sizes(transforms)
    products = np.zeros((count, len(sizes) * GATES, len(sizes) * GATES))
    slopes = np.zeros((count, bands, GATES))
    terms = gates.Terms(placed.packed_size, placed.packed_stride, live_in_slot, kept)
    work = workspace(placed.room, dtype)
    gates.moments(
        rows.for_kernels(tile.core), placed.program, terms, covariance.astype(dtype, "C"), work, products, slopes
    )

    by_band = slopes * undecimated.divergences(transforms, shape)[:, None]
    divergences = np.add.reduceat(by_band, sizes.cumsum() - sizes, axis=1).reshape(count, -1)
    fitted = rows.scale > 0
    samples = fitted * (math.prod(placed.result_shape) if live is None else live.sum(SPACE))
    if rows.local_variance is None:
        return Moments(products, divergences, samples, samples)
    variance = tile.crop(rows.local_variance)[:, :, ::spacing].sum(SPACE, float, where=live is None or live)
    return Moments(products, divergences, samples, fitted * variance)


def _weights(placed: Placed, live: Array, spacing: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The samples that count, as they lie in a slot and as they lie in a term."""
    program = placed.program
    depth, height, width = (slice(lead, lead + length) for lead, length in zip(program.lead, program.tile, strict=True))
    in_slot = np.zeros((len(live), program.slot), dtype)
    framed = in_slot[:, : math.prod(placed.frame)].reshape(-1, *placed.frame)
    framed[:, depth, height, width][:, :, ::spacing] = live

    in_term = np.zeros((len(live), *placed.packed_shape), dtype)
    in_term[..., : live.shape[3]] = live
    return in_slot, in_term.reshape(len(live), -1)


@functools.lru_cache(16)
def _weights_when_all_live(
    transforms: Transforms, spacing: int, tile: Shape, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    placed = programs.placed(undecimated.expansion(transforms, spacing), tile, dtype)
    in_slot, in_term = _weights(placed, np.ones((1, *placed.result_shape), bool), spacing, dtype)
    return in_slot, in_term[:0] if in_term.all() else in_term


def subtract_noise(transforms: Transforms, tile: Shape, core: Box, rows: Rows, mixes: Array, out: Array) -> None:
    """Subtract from `out` what mixes[row, band] remove from the core of some rows, a tile at a time."""
    if len(transforms) > 1:  # SURE may have chosen one alone
        by_wavelet = mixes.reshape(len(mixes), len(transforms), -1, GATES)
        (used,) = np.nonzero(by_wavelet[rows.scale > 0].any(axis=(0, 2, 3)))
        if len(used) == 1:
            transforms = (transforms[used[0]],)
            mixes = by_wavelet[:, used[0]]
            rows = rows._replace(band_variance=rows.band_variance.reshape(by_wavelet.shape[:3])[:, used[0]])

    placed = programs.placed(undecimated.removal(transforms), tile, out.dtype)
    work = workspace(placed.room, out.dtype)
    gates.subtract_noise(rows.for_kernels(core), placed.program, mixes.copy(), work, out)
