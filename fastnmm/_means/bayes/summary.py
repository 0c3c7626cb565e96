"""Reducing a vector of any length to a bounded number of cells, and those to the points that a prior is fitted to.

If the cells are too many, all of them move to the next of a fixed series of coarser grids. Each grid's cells are unions
of the last one's, so the final grid is the first on which the whole vector fits, in whatever order it was read.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastnmm._engine.vectors import Block
from fastnmm._kernels.cpu.bayes import cells as kernels
from fastnmm._kernels.cpu.bayes.cells import (
    CELL_FIELDS,
    COLUMN,
    COUNT,
    INVERSE_DF,
    MOST_CELLS,
    POINT_FIELDS,
    ROW,
    SIGMA,
    ZERO,
    Z,
)
from fastnmm._kernels.formulas.bayes_cells import COLUMNS_PER_SIGMA, ROWS, locate
from fastnmm._types import Array, Floats

# The time of a fit, and the size of its likelihood matrix, grow in step with its cells.
CELLS_FOR_ONE_SIGMA = 1536
CELLS_FOR_MANY = 6144
_NEIGHBOURS = 1 / 512  # of the elements: a fit has no component narrower than the stretch that holds so many
_CELLS_PER_DISTANCE = 16  # from 0, about which a fit may have components of any width
_MOST_DOUBLINGS = 8

# Cells that agree in z and σ may still differ in these, which have classes of their own.
_CLASSES_PER_SIGMA = 3  # of the distance from 0 once a trend is taken out; they widen with that distance
_MOST_CLASSES = 1 << 12
_CLASSES_PER_DF_OCTAVE = 2
_NORMAL_DF = 256


class Grid(NamedTuple):
    """How many last bits a cell drops from its row and its column. A column also keeps only so many `digits`."""

    row_bits: int
    column_bits: int
    digits: int

    def column_bits_at(self, columns: Floats) -> Array:
        return np.maximum(np.frexp(np.maximum(columns, -1 - columns))[1] - self.digits, self.column_bits)  # type: ignore[no-any-return]


GRIDS = [Grid(0, 0, 64), Grid(2, 0, 64), Grid(2, 1, 64)]
GRIDS += [Grid(3, 2, digits) for digits in (64, 48, 40, 32, 28, 24, *range(22, 0, -1))]


class Summary(NamedTuple):
    cells: Floats = np.empty((0, CELL_FIELDS))
    grid: int = 0  # its number in GRIDS
    valid: bool = True  # no sigma was negative, and no z infinite but for those with no finite sigma


class LeastSigma:
    """The reduction of a vector to the least of its sigmas above 0, which are the one operand."""

    def summarise(self, blocks: Iterable[Block]) -> float:
        return min(block.kernels.bayes.least_sigma(block.operands[0]) for block in blocks)  # type: ignore[no-any-return]

    def merge(self, first: float, second: float) -> float:
        return min(first, second)


def _combined(cells: Floats, row_bits: int = 0, column_bits: Array | None = None) -> Floats:
    """Return what is left of the cells, once those that differ only in so many last bits are merged in place."""
    if column_bits is not None:
        cells[:, ROW] = cells[:, ROW].astype(np.int64) >> row_bits << row_bits
        cells[:, COLUMN] = np.ldexp(np.floor(np.ldexp(cells[:, COLUMN], -column_bits)), column_bits)
    return cells[: kernels.combine(cells)]


def merged(first: Summary, second: Summary) -> Summary:
    cells = np.concatenate([first.cells, second.cells])
    for number in range(max(first.grid, second.grid), len(GRIDS)):
        grid = GRIDS[number]
        cells = _combined(cells, grid.row_bits, grid.column_bits_at(cells[:, COLUMN]) if number else None)
        if len(cells) <= MOST_CELLS:
            break
    return Summary(cells.copy(), number, first.valid and second.valid)


def tallied(summary: Summary, block: Block, sigma_varies: bool, floor: float, unit: float) -> Summary:
    """Return the summary with a block's elements added."""
    for found in block.kernels.bayes.cells_of(block.values, block.operands[0], sigma_varies, floor, unit):
        cells = np.empty((len(found.rows), CELL_FIELDS))
        cells[:, ROW], cells[:, COLUMN] = found.rows, found.columns
        kernels.finish_cells(cells, found.sums, unit)
        part = Summary(cells, 0, found.valid and summary.valid)
        summary = merged(summary, part) if len(summary.cells) or len(cells) > MOST_CELLS else part
    return summary


def with_points(summary: Summary, points: Floats, unit: float) -> Summary:
    """Return the summary with points added, which may differ in their degrees of freedom and their place of 0."""
    with np.errstate(over="ignore", divide="ignore"):
        rows, columns, _, sigma = locate(points[:, Z], points[:, SIGMA], unit)  # type: ignore[arg-type]
        distances = np.arcsinh((points[:, Z] - points[:, ZERO]) / points[:, SIGMA] / 2) * (points[:, ZERO] != 0)
        df_octaves = np.log2(np.maximum(points[:, INVERSE_DF] * _NORMAL_DF, 1))
    classes = np.clip(np.rint(2 * _CLASSES_PER_SIGMA * distances) + _MOST_CLASSES // 2, 0, _MOST_CLASSES - 1)
    classes += _MOST_CLASSES * np.rint(_CLASSES_PER_DF_OCTAVE * df_octaves)

    cells = np.zeros((len(points), CELL_FIELDS))
    cells[:, :POINT_FIELDS] = points
    cells[:, SIGMA] = sigma * unit
    cells[:, ROW] = rows + ROWS * classes
    cells[:, COLUMN] = columns
    return merged(summary, summary._replace(cells=cells, grid=0))


def _harmless_column_bits(cells: Floats) -> Array:
    """Return how many times each cell could double in width, and still be narrow beside any component near it."""
    order = np.argsort(cells[:, Z])
    z = cells[order, Z] / 2  # so that no difference overflows
    running = np.cumsum(cells[order, COUNT])
    neighbours = _NEIGHBOURS * running[-1]
    padded = np.concatenate([[-np.inf], z, [np.inf]])
    below = padded[np.searchsorted(np.append(0, running), running - cells[order, COUNT] - neighbours, "right")]
    above = padded[1 + np.searchsorted(running, running + neighbours)]
    widths = np.empty(len(z))
    widths[order] = np.minimum(np.minimum(z - below, above - z), np.abs(z) * (2 / _CELLS_PER_DISTANCE))
    return np.frexp(widths / cells[:, SIGMA] * COLUMNS_PER_SIGMA)[1] - 1


def points_of(summary: Summary, sigma_varies: bool = True) -> Floats:
    """Return points with the moments of the cells, after merging any that a fit could not tell apart."""
    cells = summary.cells
    for doublings in range(_MOST_DOUBLINGS):
        if len(cells) <= (CELLS_FOR_MANY if sigma_varies else CELLS_FOR_ONE_SIGMA):
            break
        column_bits = np.maximum(_harmless_column_bits(cells) + doublings, min(doublings, 2))
        cells = _combined(cells.copy(), min(1 + doublings, 3 + doublings // 4), column_bits)
    points = np.empty((4 * len(cells), POINT_FIELDS))
    return points[: kernels.split(cells, points)]
