"""Estimating sigma from a spread of tiles."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.transforms import banks
from fastnmm._denoise.transforms import wavelets
from fastnmm._engine import pool
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape, box_corner, box_shape
from fastnmm._kernels.wavelet import noise
from fastnmm._means.threshold import NORMAL_QUARTILE


def _measure(tile: Tile, depth: Shape, bands: Array, at: int) -> Array:
    """Write a tile's part of the bands, with NaN where a sample cannot show the noise. Returns each row's extremes."""
    clear, corner = tile.clear(), box_corner(tile.core)
    # Haar's details would mostly be zero on coarsely quantised data.
    bank, room, _ = banks.finest_plan(wavelets.named("sym8"), depth, clear.shape[1:], clear.dtype)
    work = banks.workspace(room, clear.dtype)
    noise.finest_bands(tile.values, corner, clear, bank, work, bands, at)
    if tile.dead is not None:
        # Dead samples add no noise to a detail, so scale it by the share of its variance that the live ones supply.
        (rows,) = np.nonzero(tile.dead.any(SPACE))
        shares, squared = np.empty((rows.size, 3, clear[0].size), clear.dtype), bank._replace(taps=bank.taps**2)
        noise.finest_bands((~tile.dead[rows]).astype(clear.dtype), corner, clear[rows], squared, work, shares, 0)
        share = shares[:, :1]
        usable = share > share.max(axis=2, keepdims=True) / 2
        bands[rows, :2, at : at + share.shape[2]] /= np.sqrt(np.where(usable, share, np.nan))
    return np.array([tile.values.min(SPACE), tile.values.max(SPACE)], float)


def estimate(tiles: Sequence[Tile], shape: Shape, workers: int | None) -> Array:
    """For each row, the median magnitude of the finest diagonal details over Φ⁻¹(¾)."""
    depth = tuple(int(length >= min(16, max(shape))) for length in shape)
    starts = [0, *itertools.accumulate(math.prod(box_shape(tile.core)) for tile in tiles)]
    bands = np.empty((len(tiles[0].values), 3, starts[-1]), tiles[0].values.dtype)
    extremes = np.array(
        pool.collect(lambda at: _measure(tiles[at], depth, bands, starts[at]), range(len(tiles)), workers)
    )
    # The low-pass band's level must stay two sigmas, or three medians, inside the data's range.
    limits = np.column_stack([extremes[:, 0].min(axis=0), extremes[:, 1].max(axis=0), np.full(len(bands), 3.0)])
    medians = np.empty(len(bands))
    noise.quiet_medians(bands, limits * 2 ** (sum(depth) / 2), medians)
    lost_at_edges = math.prod(1 - split / length for split, length in zip(depth, shape, strict=True))
    return medians / (NORMAL_QUARTILE * math.sqrt(lost_at_edges))
