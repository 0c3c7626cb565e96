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
SLACK = 1.6  # removing noise of up to twice the true variance does no harm; this keeps inside that
EXPONENTS = np.geomspace(0.5, 8, 25)  # of a signal's spectrum: 1/2 is pink noise, and 1 a random walk
FLOOR_SHARES = np.linspace(0, 1, 21)
LAW_ERRORS = np.array([0.3, 0.1, 0.02, 0.0])  # how far real spectra stray from a power law, from LOW to TOP
LEAST_SLOPE = 1.15
SIGNIFICANT = 3.0  # standard errors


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


@functools.cache
def _polynomials(cell: Shape) -> Basis:
    """Orthogonal polynomials, since their fine coefficients are blind to any smooth signal, however steep."""
    matrices = [np.linalg.qr(np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, n), n - 1))[0].T for n in cell]
    degrees = sum(degree / side for degree, side in zip(np.indices(cell), cell, strict=True))
    ranks = np.argsort(np.argsort(np.ravel(degrees), kind="stable"))
    return Basis.of(matrices, np.digitize(ranks, np.round(np.multiply(RING_ENDS, ranks.size))))


@functools.cache
def _power_laws(cell: Shape) -> Array:
    """For each of EXPONENTS, the power in each ring of a signal whose spectrum is the Laplacian's to minus that."""
    basis = _polynomials(cell)
    fineness = 4  # frequencies for each sample of the cell
    weights, laplacian = [], np.zeros((1, 1, 1))
    for axis, side in enumerate(cell):
        angles = (np.arange(fineness * side) + 0.5) * np.pi / (fineness * side) if side > 1 else np.zeros(1)
        response = basis.matrices[axis, :side, :side] @ np.exp(1j * np.outer(np.arange(side), angles))
        weights.append(np.abs(response) ** 2 / angles.size)
        laplacian = laplacian + np.expand_dims(np.sin(angles / 2) ** 2, tuple({0, 1, 2} - {axis}))
    spectra = laplacian ** -EXPONENTS[:, None, None, None]
    powers = np.einsum("pabc,ia,jb,kc->pijk", spectra, *weights, optimize=True).reshape(EXPONENTS.size, -1)
    return np.array([np.bincount(basis.groups, power) / basis.sizes for power in powers])


def measure_cells(tiles: Sequence[Tile], shape: Shape) -> Cells:
    overlap = 2.0 if math.prod(shape) <= SMALL_SIGNAL else 1.0
    return cells.measure(tiles, _polynomials(_cell_shape(shape)), MOST_SAMPLES, overlap)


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

    def rows(self, rows: Array) -> "Level":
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
    tolerance = 1 + 4 / np.sqrt(np.maximum(usable.sum(axis=1, keepdims=True), 1))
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
    enough = inside.sum(axis=1, keepdims=True) >= np.maximum(usable.sum(axis=1, keepdims=True) / 4, 32)
    return np.where(enough, inside, usable)


def is_sloping(level: Level) -> Array:
    """Whether even the quiet cells have clearly more coarse power than fine."""
    return np.asarray(level.texture > level.variance * LEAST_SLOPE * np.exp(SIGNIFICANT * level.error))


def _mean_rings(measured: Cells, chosen: Array) -> Array:
    """The power of the chosen cells from LOW to TOP, which is never quite 0."""
    totals = np.where(chosen[:, None], measured.power[:, LOW:], 0).sum(axis=2)
    return np.asarray(np.maximum(totals / np.maximum(chosen.sum(axis=1, keepdims=True), 1), 1e-100))


def under_slope(measured: Cells, usable: Array, level: Level) -> Array:
    """The variance that is safe to remove, where the spectrum may still be falling at its top.

    A random walk or a rough texture has fine details of its own. So the rings are fitted by a power law over a floor,
    and only the floor is noise.
    """
    sizes = measured.basis.sizes
    limit = level.texture * chi_square_quantile(sizes[LOW] + sizes[MIDDLE], OUTLIER_SCORE)
    chosen = usable & (texture_power(measured) <= limit[:, None])
    rings = _mean_rings(measured, chosen)
    # The choice of quiet cells lowers their coarse rings, but not the last step, where a floor shows best in them.
    quiet_rings = _mean_rings(measured, level.quiet)
    rings *= quiet_rings[:, -2:-1] / rings[:, -2:-1]
    rings[:, -1] = quiet_rings[:, -1]
    counts = np.maximum([chosen.sum(axis=1)] * 2 + [level.quiet.sum(axis=1)] * 2, 1).T
    weights = 1 / (2 / (sizes[LOW:] * measured.independent * counts) + LAW_ERRORS**2)

    # The misfit of each law with each share of floor in the top ring, on a log scale and with the best overall factor.
    laws = _power_laws(measured.basis.shape)[:, LOW:]
    shapes = np.log(FLOOR_SHARES[:, None, None] + (1 - FLOOR_SHARES[:, None, None]) * laws / laws[:, -1:])
    residuals = np.log(rings)[:, None, None] - shapes
    weights = weights[:, None, None]
    residuals -= (residuals * weights).sum(axis=3, keepdims=True) / weights.sum(axis=3, keepdims=True)
    misfit = (weights * residuals**2).sum(axis=3).min(axis=2)
    misfit -= misfit.min(axis=1, keepdims=True)

    floors = FLOOR_SHARES * rings[:, -1:]
    likely = np.where(misfit <= 1, floors, 0).max(axis=1)
    surely = np.where(misfit <= SIGNIFICANT**2, floors, np.inf).min(axis=1)
    safe = np.where(SLACK * likely >= level.variance, 1.25 * likely, SLACK * surely)
    return np.asarray(np.minimum(safe, level.variance))
