"""Cutting tiles into small cells, and measuring each cell's power from coarse to fine."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape
from fastnmm._kernels.cpu.wavelet.noise import cell_powers

FEWEST_COMPLETE = 24  # with so many cells that have no gaps, the others are not needed


class Basis(NamedTuple):
    """An orthonormal basis of a cell, and the groups of its coefficients whose powers are added up."""

    shape: Shape
    matrices: Array  # (3, longest, longest): for each axis, a row for each coefficient
    groups: Array  # of each coefficient, in C order
    sizes: Array  # the coefficients in each group

    @classmethod
    def of(cls, matrices: Sequence[Array], groups: Array) -> "Basis":
        shape = tuple(map(len, matrices))
        padded = np.zeros((3, max(shape), max(shape)))
        for axis, matrix in enumerate(matrices):
            padded[axis, : len(matrix), : len(matrix)] = matrix
        return cls(shape, padded, groups, np.bincount(groups))


class Cells(NamedTuple):
    """Each field's first axis is the row of the stack, and its last the cell."""

    power: Array  # (rows, groups, cells): the mean square of each group of coefficients
    mean: Array
    least: Array
    greatest: Array
    live: Array  # whether the cell varies, and has enough samples that are no gaps
    clear: Array  # whether it also lies outside constant patches
    has_gaps: Array  # (rows,): whether too few cells were complete, so that the live ones have gaps
    basis: Basis
    independent: float  # cells that overlap count for less than 1 each

    def rows(self, rows: Array | slice) -> "Cells":
        by_row = "power", "mean", "least", "greatest", "live", "clear", "has_gaps"
        return self._replace(**{name: getattr(self, name)[rows] for name in by_row})


@functools.lru_cache(256)
def _places(tile: Shape, corner: Shape, core: Shape, cell: Shape, density: float) -> tuple[Array, Array]:
    """The flat starts of an even lattice of cells in a tile's core, and the flat offsets of a cell's samples."""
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


def measure(tiles: Sequence[Tile], basis: Basis, most_samples: int, most_overlap: float) -> Cells:
    """Spread cells evenly over the tiles, until they hold `most_samples` or cover each sample `most_overlap` times."""
    cores = [tuple(part.stop - part.start for part in tile.core) for tile in tiles]
    samples = sum(map(math.prod, cores))
    density = min(most_samples / samples, most_overlap)
    places = [
        _places(tile.values.shape[1:], tuple(part.start for part in tile.core), core, basis.shape, density)
        for tile, core in zip(tiles, cores, strict=True)
    ]
    rows = len(tiles[0].values)
    count = sum(starts.size for starts, _ in places)
    figures = np.zeros((rows, basis.sizes.size + 3, count))
    shape = np.array(basis.shape)
    at = 0
    for tile, (starts, offsets) in zip(tiles, places, strict=True):
        cell_powers(tile.values.reshape(rows, -1), starts, offsets, shape, basis.matrices, basis.groups, figures, at)
        at += starts.size

    power = figures[:, :-3] / basis.sizes[:, None]
    mean, least, greatest = figures[:, -3], figures[:, -2], figures[:, -1]
    live = clear = greatest > least
    has_gaps = np.zeros(rows, bool)
    if any(tile.dead is not None for tile in tiles):
        constant = _shares([tile.constant for tile in tiles], places, rows)
        present = 1 - _shares([tile.dead for tile in tiles], places, rows) + constant
        # What stands in for a gap is smooth, so it adds no noise.
        power /= np.maximum(present, 1 / basis.groups.size)[:, None]
        complete = live & (present > 1 - 0.5 / basis.groups.size)
        enough = complete.sum(axis=1, keepdims=True) >= np.maximum(
            live.sum(axis=1, keepdims=True) / 16, FEWEST_COMPLETE
        )
        live = np.where(enough, complete, live & (present > present.max(axis=1, keepdims=True) / 2))
        clear = live & (constant == 0)
        has_gaps = (live & ~complete).any(axis=1)
    independent = min(samples / (count * basis.groups.size), 1.0)
    return Cells(power, mean, least, greatest, live, clear, has_gaps, basis, independent)


def _shares(flags: Sequence[Array | None], places: Sequence[tuple[Array, Array]], rows: int) -> Array:
    """The share of each cell's samples that are flagged."""
    shares = [
        np.zeros((rows, starts.size))
        if flagged is None
        else flagged.reshape(rows, -1)[:, starts[:, None] + offsets].mean(axis=2)
        for flagged, (starts, offsets) in zip(flags, places, strict=True)
    ]
    return np.concatenate(shares, axis=1)


def quantile(values: Array, chosen: Array, share: float) -> Array:
    """Of the chosen values in each row; infinite if there are none."""
    ordered = np.where(chosen, values, np.inf)
    ordered.sort(axis=1)
    ranks = (share * chosen.sum(axis=1)).astype(np.intp)
    return np.asarray(ordered[np.arange(len(ordered)), ranks])


def chi_square_quantile(freedom: float, score: float) -> float:
    """The quantile of χ²/freedom at a normal score, by Wilson and Hilferty's cube."""
    spread = 2 / (9 * freedom)
    return float(1 - spread + score * math.sqrt(spread)) ** 3
