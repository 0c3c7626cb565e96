"""Cutting tiles into small cells, and measuring each cell's power from coarse to fine."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._engine.tiles import Shape, box_shape
from fastnmm._kernels.cpu.wavelet.noise import MOMENTS, cell_powers
from fastnmm._types import Array

ENOUGH_CELLS = 32  # of 16 samples give sigma to about 5%
MOST_MISSING = 0.1  # of a cell's samples. What fills more gaps is smooth enough to tilt its spectrum.


class Basis(NamedTuple):
    """A basis of a cell, and the groups of its coefficients whose powers are averaged."""

    shape: Shape
    matrices: Array  # (3, longest, longest): for each axis, a row of unit norm for each coefficient
    groups: Array  # of each coefficient, in C order
    sizes: Array  # the number of coefficients in each group

    @classmethod
    def of(cls, matrices: Sequence[Array], groups: Array, group_count: int) -> "Basis":
        shape = tuple(map(len, matrices))
        padded = np.zeros((3, max(shape), max(shape)))
        for axis, matrix in enumerate(matrices):
            padded[axis, : len(matrix), : len(matrix)] = matrix
        return cls(shape, padded, groups, np.bincount(groups, minlength=group_count))


class Cells(NamedTuple):
    """Each array's first axis is the row of the stack, and its last the cell."""

    figures: Array  # as `cell_powers` writes them; the next four fields are parts of it
    power: Array  # (rows, groups, cells): the mean square of each group of coefficients
    mean: Array
    greatest: Array
    moments: Array  # (rows, 2, cells): the second and the third, about the mean
    complete: Array  # whether the cell varies, and has no gaps or, where such cells are rare, the fewest
    present: Array  # the share of its samples that are no gaps
    clear: Array  # whether it varies, and lies outside constant patches
    basis: Basis
    independent: float  # cells that overlap count for less than 1 each

    def gappiness(self) -> Array:
        """Return each row's share of gaps, in units of MOST_MISSING and up to 1. Cells within a long gap have none."""
        missing = (1 - self.present) * (self.present > 0)
        return np.asarray(np.minimum(missing.sum(axis=1) / (MOST_MISSING * missing.shape[1]), 1))

    def false_floor(self) -> Array:
        """Return the power that may look like noise, since what fills a gap misses by up to the cell's swing."""
        return np.asarray(2 * (1 - self.present) * self.moments[:, 0])

    def skewness(self) -> Array:
        """Return its size in each cell, which is 0 in a constant one."""
        second, third = self.moments.swapaxes(0, 1)
        return np.asarray(np.fmax(np.abs(third) / (second * np.sqrt(second)), 0))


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


def flagged_shares(tiles: Sequence[Tile], places: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Return the shares of each cell's samples that are gaps, and that lie in constant patches."""
    none = [np.zeros(tile.values.shape, bool) for tile in tiles]
    dead = [blank if tile.dead is None else tile.dead for tile, blank in zip(tiles, none, strict=True)]
    constant = [blank if tile.constant is None else tile.constant for tile, blank in zip(tiles, none, strict=True)]
    in_patches = gathered(constant, places).mean(axis=2)
    return gathered(dead, places).mean(axis=2) - in_patches, in_patches


def measure(tiles: Sequence[Tile], basis: Basis, most_samples: int, most_overlap: float) -> Cells:
    """Return cells spread over the tiles, until they hold `most_samples` or cover each sample `most_overlap` times."""
    samples = sample_count(tiles)
    places = lattice(tiles, basis.shape, min(most_samples / samples, most_overlap))
    rows, dtype = len(tiles[0].values), tiles[0].values.dtype
    count = sum(starts.size for starts, _ in places)
    figures = np.empty((rows, basis.sizes.size + MOMENTS, count), dtype)
    shape, matrices = np.array(basis.shape), basis.matrices.astype(dtype)
    at = 0
    for tile, (starts, offsets) in zip(tiles, places, strict=True):
        cell_powers(tile.values.reshape(rows, -1), starts, offsets, shape, matrices, basis.groups, figures, at)
        at += starts.size

    power = figures[:, :-MOMENTS]
    power /= basis.sizes[:, None].astype(dtype)
    mean, least, greatest = figures[:, -5].astype(float), figures[:, -4], figures[:, -3]
    complete = clear = greatest > least
    present = np.ones(mean.shape)
    if any(tile.dead is not None for tile in tiles):
        missing, in_patches = flagged_shares(tiles, places)
        present = 1 - missing
        power /= np.maximum(present, 1 / basis.groups.size)[:, None]  # what fills a gap is smooth, and adds no noise
        clear = clear & (in_patches == 0)
        enough = np.sort(np.where(clear, missing, 1))[:, :ENOUGH_CELLS].max(axis=1, keepdims=True)
        complete = complete & (missing <= np.minimum(enough, MOST_MISSING))
    independent = min(samples / (count * basis.groups.size), 1.0)
    return Cells(figures, power, mean, greatest, figures[:, -2:], complete, present, clear, basis, independent)


def by_brightness(brightness: Array, usable: Array, ends: Array, size: int) -> Array:
    """Return (rows, bins, size): the numbers of usable cells, spread evenly over each range of brightness.

    `ends` are the shares of the usable cells that are darker than each end of a bin. Cells repeat where they are few.
    """
    order = np.argsort(np.where(usable, brightness, np.inf), kind="stable")
    shares = ends[:-1, None] + (ends[1:] - ends[:-1])[:, None] * ((np.arange(size) + 0.5) / size)
    ranks = (shares * usable.sum(axis=1)[:, None, None]).astype(np.intp)
    return np.asarray(order[np.arange(len(order))[:, None, None], ranks])
