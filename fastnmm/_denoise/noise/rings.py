"""The level of white noise: the power of the finest details, in the cells that have the least texture."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells
from fastnmm._denoise.noise.cells import Basis, Cells, chi_square_quantile, quantile
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

CELL_SAMPLES = 64  # 8×8 or 4×4×4: small enough to fit between edges
LONGEST_SIDE = 16
MOST_SAMPLES = 1 << 16  # these give sigma to about half a percent
SMALL_SIGNAL = 1 << 12  # up to this size cells overlap, which draws more from the few samples

# A cell's coefficients fall into rings by their degree. The ends are the degrees 2, 4, 7 and 10 of an 8×8 cell.
TREND, LOW, MIDDLE, HIGH, TOP = range(5)
RING_ENDS = 6 / 64, 15 / 64, 36 / 64, 54 / 64

LOWER_QUARTILE_SCORE = -0.6745
OUTLIER_SCORE = 4.0  # noise passes it so seldom that leaving such cells out needs no correction
FEW_CELLS = 16  # with so few, those with twice the texture of noise are needed too
FEWEST_UNCLIPPED = 32  # and a quarter of all


@functools.lru_cache(64)
def _cell_shape(shape: Shape) -> Shape:
    """Double the shortest side that has room, until the cell is large enough."""
    cell = [1, 1, 1]
    while math.prod(cell) < CELL_SAMPLES:
        growing = [axis for axis in (2, 1, 0) if cell[axis] < min(shape[axis], LONGEST_SIDE)]
        if not growing:
            break
        axis = min(growing, key=cell.__getitem__)
        cell[axis] = min(2 * cell[axis], shape[axis])
    return tuple(cell)


@functools.lru_cache(64)
def polynomials(cell: Shape) -> Basis:
    """Orthogonal polynomials, since their fine coefficients are blind to any smooth signal, however steep."""
    matrices = [np.linalg.qr(np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, n), n - 1))[0].T for n in cell]
    degrees = sum(degree / side for degree, side in zip(np.indices(cell), cell, strict=True))
    ranks = np.argsort(np.argsort(np.ravel(degrees), kind="stable"))
    return Basis.of(matrices, np.digitize(ranks, np.round(np.multiply(RING_ENDS, ranks.size))))


def measure_cells(tiles: Sequence[Tile], shape: Shape) -> Cells:
    overlap = 2.0 if math.prod(shape) <= SMALL_SIGNAL else 1.0
    return cells.measure(tiles, polynomials(_cell_shape(shape)), MOST_SAMPLES, overlap)


def _pooled(power: Array, sizes: Array, first: int, second: int) -> Array:
    """The power of two rings together."""
    share = sizes[first] / (sizes[first] + sizes[second])
    return np.asarray(share * power[:, first] + (1 - share) * power[:, second])


def fine_power(measured: Cells) -> Array:
    return _pooled(measured.power, measured.basis.sizes, HIGH, TOP)


def texture_power(measured: Cells) -> Array:
    return _pooled(measured.power, measured.basis.sizes, LOW, MIDDLE)


class Level(NamedTuple):
    """For each row, what its quiet cells show."""

    variance: Array  # their fine power; 0 if there are none
    error: Array  # its relative standard error
    quiet: Array  # which they are
    texture: Array  # the coarser power of a typical one, which is the variance again if the noise is white

    def rows(self, rows: Array | slice) -> "Level":
        return Level(*(field[rows] for field in self))


def quiet_level(measured: Cells, usable: Array) -> Level:
    """Cells are chosen by their coarse coefficients and measured by their fine ones, so the choice adds no bias."""
    sizes = measured.basis.sizes
    fine_freedom = sizes[HIGH] + sizes[TOP]
    fine = fine_power(measured)
    texture = texture_power(measured)

    quartile = quantile(texture, usable, 0.25)[:, None]
    rough = quantile(fine, usable & (texture <= quartile), 0.5)[:, None] / chi_square_quantile(fine_freedom, 0)
    # Any cell whose texture could be the noise itself is quiet too. Where cells are few, more of them are needed.
    tolerance = 1 + np.sqrt(FEW_CELLS / np.maximum(usable.sum(axis=1, keepdims=True), 1))
    quiet = usable & (texture <= np.maximum(quartile, tolerance * rough))
    quiet &= fine <= tolerance * rough * chi_square_quantile(fine_freedom, OUTLIER_SCORE)

    count = np.maximum(quiet.sum(axis=1), 1)
    return Level(
        variance=np.where(quiet, fine, 0).sum(axis=1) / count,
        error=np.sqrt(2 / (fine_freedom * measured.independent * count)),
        quiet=quiet,
        texture=quartile[:, 0] / chi_square_quantile(sizes[LOW] + sizes[MIDDLE], LOWER_QUARTILE_SCORE),
    )


def unclipped(measured: Cells, usable: Array) -> Array:
    """Clipping makes a cell look quiet. So leave out those that touch the ends of the range, if enough remain."""
    least = np.where(usable, measured.least, np.inf).min(axis=1, keepdims=True)
    greatest = np.where(usable, measured.greatest, -np.inf).max(axis=1, keepdims=True)
    inside = usable & (measured.least > least) & (measured.greatest < greatest)
    enough = inside.sum(axis=1, keepdims=True) >= np.maximum(usable.sum(axis=1, keepdims=True) / 4, FEWEST_UNCLIPPED)
    return np.where(enough, inside, usable)
