"""Reducing a vector of any length to a bounded number of cells, and those to the points that a prior is fitted to.

If the cells are too many, all of them move to the next of a fixed series of coarser grids. Each grid's cells are unions
of the last one's, so the final grid is the first on which the whole vector fits, in whatever order it was read.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine.vectors import Block
from fastnmm._kernels.cpu.bayes import cells as kernels
from fastnmm._kernels.formulas import bayes_cells as formulas
from fastnmm._kernels.formulas.bayes_cells import COLUMN, COUNT, INVERSE_DF, POINT_FIELDS, ROW, ROWS, SIGMA, ZERO, Z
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

# How many last bits a cell drops from its row and its column, and the most digits of its distance from an anchor.
_GRIDS = [(0, 0, 64), (2, 0, 64), (2, 1, 64)]
_GRIDS += [(3, 2, digits) for digits in (64, 48, 40, 32, 28, 24, *range(22, 0, -1))]


@dataclass(frozen=True)
class Fold:
    """The reduction that merges all the parts that a function finds in each block."""

    parts_of: Callable[[Block], Iterable[Any]]
    merge: Callable[..., Any]
    empty: Any
    needs_host: bool = False

    def summarise(self, blocks: Iterable[Block]) -> Any:
        return functools.reduce(self.merge, (part for block in blocks for part in self.parts_of(block)), self.empty)


class Summary(NamedTuple):
    unit: float
    anchors: Floats = np.zeros(1)  # the values of z, in order, near which cells stay narrow on every grid
    cells: Floats = np.empty((0, formulas.CELL_FIELDS))
    grid: int = 0

    def dropped_bits(self) -> tuple[int, Array, Floats]:
        """Return how many bits the grid drops from rows, and from each column as it is counted from an origin."""
        row_bits, column_bits, digits = _GRIDS[self.grid]
        _, widths = formulas.base_and_width(self.cells[:, ROW].astype(np.int64) % ROWS, self.unit)  # type: ignore[arg-type]
        nearest = np.searchsorted(self.anchors[:-1] / 2 + self.anchors[1:] / 2, self.cells[:, Z])
        origins = np.floor(self.anchors[nearest] / widths)
        distances = self.cells[:, COLUMN] - origins
        return row_bits, np.maximum(np.frexp(np.maximum(distances, -1 - distances))[1] - digits, column_bits), origins

    def merged(self, other: "Summary") -> "Summary":
        cells = np.concatenate([self.cells, other.cells])
        for grid in range(max(self.grid, other.grid), len(_GRIDS)):
            if grid:
                _coarsen(cells, *self._replace(cells=cells, grid=grid).dropped_bits())
            cells = cells[: kernels.combine(cells)]
            if len(cells) <= kernels.MOST_CELLS:
                break
        return self._replace(cells=cells.copy(), grid=grid)

    def crowds(self) -> Floats:
        """Return the places of the cells that hide a prior's shape, since they are wide and yet hold many elements."""
        _, _, z, _, counts, spreads = self.cells.T[:POINT_FIELDS]
        return z[(spreads > kernels.MOST_VARIANCE) & (counts > _NEIGHBOURS * counts.sum())]  # type: ignore[no-any-return]


def _coarsen(cells: Floats, row_bits: int, column_bits: Array, origins: Floats | float = 0.0) -> None:
    cells[:, ROW] = cells[:, ROW].astype(np.int64) >> row_bits << row_bits
    cells[:, COLUMN] = origins + np.ldexp(np.floor(np.ldexp(cells[:, COLUMN] - origins, -column_bits)), column_bits)


def tallies(empty: Summary, sigma_varies: bool, floor: float, block: Block) -> Iterator[Summary]:
    """Yield the cells of each stretch of a block, in which no sigma counts as less than the `floor`."""
    for cells in block.kernels.bayes.cells_of(block.values, block.operands[0], sigma_varies, floor, empty.unit):
        yield empty._replace(cells=cells)


def as_cells(empty: Summary, points: Floats) -> Summary:
    """Return a cell for each point. They may differ in their degrees of freedom and their place of 0."""
    with np.errstate(over="ignore", divide="ignore"):
        rows, columns, _, sigma = formulas.locate(points[:, Z], points[:, SIGMA], empty.unit)  # type: ignore[arg-type]
        distances = np.arcsinh((points[:, Z] - points[:, ZERO]) / points[:, SIGMA] / 2) * (points[:, ZERO] != 0)
        df_octaves = np.log2(np.maximum(points[:, INVERSE_DF] * _NORMAL_DF, 1))
    classes = np.clip(np.rint(2 * _CLASSES_PER_SIGMA * distances) + _MOST_CLASSES // 2, 0, _MOST_CLASSES - 1)
    classes += _MOST_CLASSES * np.rint(_CLASSES_PER_DF_OCTAVE * df_octaves)

    cells = np.zeros((len(points), formulas.CELL_FIELDS))
    cells[:, :POINT_FIELDS] = points
    cells[:, SIGMA] = sigma * empty.unit
    cells[:, ROW] = rows + ROWS * classes
    cells[:, COLUMN] = columns
    return empty._replace(cells=cells)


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
    return np.frexp(widths / cells[:, SIGMA] * formulas.COLUMNS_PER_SIGMA)[1] - 1


def points_of(cells: Floats, sigma_varies: bool = True) -> Floats:
    """Return points with the moments of the cells, after merging any that a fit could not tell apart."""
    cells = cells.copy()
    for doublings in range(_MOST_DOUBLINGS):
        if len(cells) <= (CELLS_FOR_MANY if sigma_varies else CELLS_FOR_ONE_SIGMA):
            break
        column_bits = np.maximum(_harmless_column_bits(cells) + doublings, min(doublings, 2))
        _coarsen(cells, min(1 + doublings, 3 + doublings // 4), column_bits)
        cells = cells[: kernels.combine(cells)]
    points = np.empty((4 * len(cells), POINT_FIELDS))
    return points[: kernels.split(cells, points)]
