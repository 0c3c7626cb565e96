"""Cutting tiles into small cells, and measuring each cell's power from coarse to fine."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._engine.tiles import Shape, box_shape
from fastnmm._kernels.cpu.wavelet.noise import MOMENTS, MOST_MISSING, Basis, Cells, cell_powers
from fastnmm._types import Array

ENOUGH_CELLS = 32  # of 16 samples give sigma to about 5%


def basis_of(matrices: Sequence[Array], groups: Array, group_count: int) -> Basis:
    shape = tuple(map(len, matrices))
    padded = np.array([np.pad(matrix, (0, max(shape) - len(matrix))) for matrix in matrices], order="C")
    return Basis(shape, padded, groups, np.bincount(groups, minlength=group_count))


@functools.lru_cache(256)
def _places(tile: Shape, corner: Shape, core: Shape, cell: Shape, density: float) -> tuple[Array, Array]:
    """Return the flat starts of an even lattice of cells in a tile's core, and the flat offsets of a cell's samples."""
    free_axes = sum(length > side for length, side in zip(core, cell, strict=True))
    per_axis = density ** (1 / max(free_axes, 1))
    lines = []
    for whole, first, length, side in zip(tile, corner, core, cell, strict=True):
        count = min(max(round(per_axis * length / side), 1), max(length - side + 1, 1))
        # Each cell is in the middle of its share of the core, unless they overlap.
        margin = max(length / count - side, 0) / 2
        line = np.linspace(first + margin, first + length - side - margin, count)
        lines.append(np.clip(np.round(line).astype(np.int64), 0, whole - side))
    starts = np.ravel_multi_index(np.ix_(*lines), tile).ravel()
    return starts, np.ravel_multi_index(tuple(np.indices(cell)), tile).ravel()


def lattice(tiles: Sequence[Tile], cell: Shape, density: float) -> list[tuple[Array, Array]]:
    """Return each tile's starts and offsets, for cells that cover each sample `density` times."""
    return [
        _places(tile.values.shape[1:], tuple(side.start for side in tile.core), box_shape(tile.core), cell, density)
        for tile in tiles
    ]


def sample_count(tiles: Sequence[Tile]) -> int:
    return sum(math.prod(box_shape(tile.core)) for tile in tiles)


def gathered(stacks: Sequence[Array], places: Sequence[tuple[Array, Array]]) -> Array:
    """Return (rows, cells, samples) from a stack for each tile."""
    parts = [
        stack.reshape(len(stack), -1)[:, starts[:, None] + offsets]
        for stack, (starts, offsets) in zip(stacks, places, strict=True)
    ]
    return np.concatenate(parts, axis=1)


def patches(tile: Tile) -> Array:
    """Return which samples lie in constant patches."""
    return np.zeros(tile.values.shape, bool) if tile.constant is None else tile.constant


def measure(tiles: Sequence[Tile], basis: Basis, most_samples: int, most_overlap: float) -> Cells:
    """Return cells spread over the tiles, until they hold `most_samples` or cover each sample `most_overlap` times."""
    samples = sample_count(tiles)
    places = lattice(tiles, basis.shape, min(most_samples / samples, most_overlap))
    rows, count = len(tiles[0].values), sum(starts.size for starts, _ in places)
    power = np.empty((rows, basis.sizes.size, count), tiles[0].values.dtype)
    moments = np.empty((MOMENTS, rows, count))
    at = 0
    for tile, (starts, offsets) in zip(tiles, places, strict=True):
        cell_powers(tile.values.reshape(rows, -1), starts, offsets, basis, power, moments, at)
        at += starts.size

    mean, least, greatest, variance, skewness = moments
    complete = clear = greatest > least
    missing = np.zeros(mean.shape)
    if any(tile.dead is not None for tile in tiles):
        gathered([tile.gaps() for tile in tiles], places).mean(axis=2, out=missing)
        power /= np.maximum(1 - missing, 1 / basis.groups.size)[:, None]  # what fills a gap adds no noise
        clear = np.ascontiguousarray(clear & ~gathered(list(map(patches, tiles)), places).any(axis=2))
        enough = np.sort(np.where(clear, missing, 1))[:, :ENOUGH_CELLS].max(axis=1, keepdims=True)
        complete = complete & (missing <= np.minimum(enough, MOST_MISSING))
    independent = min(samples / (count * basis.groups.size), 1.0)
    return Cells(power, mean, least, greatest, variance, skewness, missing, clear, complete, basis.sizes, independent)
