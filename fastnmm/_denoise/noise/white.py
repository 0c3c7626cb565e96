"""The variance of white noise: the finest details of the quietest cells, held within the bounds of every view."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import bounds, cells, score
from fastnmm._denoise.noise.bounds import CONFIDENCE, Excerpt, View
from fastnmm._denoise.noise.cells import Basis, Cells
from fastnmm._denoise.statistics import chi_square_quantile, quantile, ramp
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import Shape
from fastnmm._types import Array

CELL_SAMPLES = 64  # 8×8 or 4×4×4: small enough to fit between edges
LONGEST_SIDE = 16
MOST_SAMPLES = 1 << 16  # these give sigma to about half a percent
SMALL = 1 << 10  # samples: the cells of less data overlap, and a shorter excerpt has no fine spectrum
SMALLEST = 31, 99  # samples along an axis, or in all: no view tells so few from a chord

# A cell's coefficients fall into rings by their degree. The ends are the degrees 2, 4, 7 and 10 of an 8×8 cell.
TREND, LOW, MIDDLE, HIGH, TOP = range(5)
RING_ENDS = 6 / 64, 15 / 64, 36 / 64, 54 / 64

LOWER_QUARTILE_SCORE = -0.6745
OUTLIER_SCORE = 4.0  # noise passes it so seldom that leaving such cells out needs no correction
FEW_CELLS = 16  # with so few, those with twice the texture of noise are needed too
SLACK = 1.6  # shrinking does no harm until it assumes twice the true variance, and this keeps inside that


@functools.lru_cache(64)
def _polynomials(shape: Shape) -> Basis:
    """Return the basis of a signal's cells.

    They are orthogonal polynomials, whose fine coefficients are blind to any smooth signal, however steep.
    """
    cell = [1, 1, 1]
    while math.prod(cell) < CELL_SAMPLES:  # double the shortest side that has room
        growing = [axis for axis in (2, 1, 0) if cell[axis] < min(shape[axis], LONGEST_SIDE)]
        if not growing:
            break
        axis = min(growing, key=cell.__getitem__)
        cell[axis] = min(2 * cell[axis], shape[axis])

    matrices = [np.linalg.qr(np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, n), n - 1))[0].T for n in cell]
    degrees = sum(degree / side for degree, side in zip(np.indices(cell), cell, strict=True))
    ranks = np.argsort(np.argsort(np.ravel(degrees), kind="stable"))
    return Basis.of(matrices, np.digitize(ranks, np.round(np.multiply(RING_ENDS, ranks.size))), TOP + 1)


def measure_cells(tiles: Sequence[Tile], shape: Shape) -> Cells:
    overlap = min(max(2 * SMALL / math.prod(shape), 1), 2)
    return cells.measure(tiles, _polynomials(shape), MOST_SAMPLES, overlap)


def pooled(power: Array, sizes: Array, first: int) -> Array:
    """Return the power of a ring and the next together. The rings are the second axis."""
    share = sizes[first] / (sizes[first] + sizes[first + 1])
    return np.asarray(share * power[:, first] + (1 - share) * power[:, first + 1])


class Level(NamedTuple):
    """What the quiet ones show, among some cells."""

    variance: Array  # their fine power; NaN if there are none
    error: Array  # its relative standard error
    texture: Array  # the coarser power of a typical one, which is the variance again if the noise is white
    weights: Array  # that average over them


def quiet_level(power: Array, sizes: Array, count: Array) -> Level:
    """Return the level of cells along the last axis, of which `count` are independent. Those of NaN are left out.

    Cells are chosen by their coarse coefficients and measured by their fine ones, so the choice adds no bias.
    """
    freedom = sizes[HIGH] + sizes[TOP]
    fine, texture = pooled(power, sizes, HIGH), pooled(power, sizes, LOW)
    quartile = quantile(texture, 0.25)[..., None]
    rough = quantile(np.where(texture <= quartile, fine, np.inf), 0.5) / chi_square_quantile(freedom, 0)
    # Any cell whose texture could be the noise itself is quiet too. Where cells are few, more of them are needed.
    most = (rough * (1 + np.sqrt(FEW_CELLS / count)))[..., None]
    quiet = (texture <= np.maximum(quartile, most)) & (fine <= most * chi_square_quantile(freedom, OUTLIER_SCORE))

    chosen = quiet.sum(axis=-1)
    return Level(
        variance=fine.sum(axis=-1, where=quiet) / chosen,
        error=np.sqrt(2 / freedom * (fine >= 0).sum(axis=-1) / (chosen * count)),
        texture=quartile[..., 0] / chi_square_quantile(sizes[LOW] + sizes[MIDDLE], LOWER_QUARTILE_SCORE),
        weights=quiet / chosen[..., None],
    )


def unclipped(measured: Cells, usable: Array) -> Array:
    """Return the usable cells less those that touch the ends of the range, unless few remain. Clipping looks quiet."""
    least = measured.least.min(axis=1, keepdims=True, where=usable, initial=np.inf)
    greatest = measured.greatest.max(axis=1, keepdims=True, where=usable, initial=-np.inf)
    inside = usable & (measured.least > least) & (measured.greatest < greatest)
    enough = inside.sum(axis=1) >= np.maximum(usable.sum(axis=1) / 4, 2 * FEW_CELLS)
    return np.where(enough[:, None], inside, usable)


def quiet_cells(measured: Cells) -> tuple[Array, Level]:
    """Return the power of the usable cells, with NaN for the others, and their level."""
    usable = unclipped(measured, measured.complete & measured.clear)
    power = np.where(usable[:, None], measured.power, np.nan)
    count = usable.sum(axis=1) * measured.independent
    return power, quiet_level(power, measured.basis.sizes, count)


def _features(measured: Cells, power: Array, level: Level, bands: Array, neighbours: View) -> dict[str, Array]:
    """Return what tells whether the quiet cells' fine power is a floor of noise, or the tail of a texture.

    Most are logs of ratios of power, cut off where more would say nothing new.
    """
    sizes = measured.basis.sizes
    # The choice of quiet cells lowers their coarse rings, so each of those is read from its own lower quartile.
    trend, low, middle = quantile(power[:, :HIGH], 0.25).T
    low = low / chi_square_quantile(sizes[LOW], LOWER_QUARTILE_SCORE)
    middle = middle / chi_square_quantile(sizes[MIDDLE], LOWER_QUARTILE_SCORE)
    high, top = np.einsum("rkn,rn->kr", measured.power[:, HIGH:], level.weights)
    rise = np.abs(np.log(low / level.variance))
    over_clear = measured.clear / measured.clear.sum(axis=1, keepdims=True)
    offsets = measured.mean - np.vecdot(measured.mean, over_clear)[:, None]
    shading = np.log(np.vecdot(offsets**2, over_clear) * sizes.sum() / low).clip(0, 6)
    skewness = measured.skewness()
    error = np.minimum(level.error, 1)
    return {
        # A floor is level from ring to ring, and in the upper part of the periodogram.
        "trend": np.log(trend / level.variance).clip(-1, 4),
        "low": np.minimum(rise, 4),
        "low, if near": np.minimum(rise, 1),
        "middle": np.minimum(np.abs(np.log(middle / level.variance)), 1),
        "last step": np.minimum(np.abs(np.log(high / top)), 3),
        "periodogram": 2 * ramp(np.abs(np.log(bands[:, 1] / bands[:, 3])), 0, 2),
        # It lies under a scene, whose edges skew other cells and leave the quiet ones normal.
        "shading": shading,
        "skewness": np.vecdot(skewness, over_clear).clip(0, 0.6),
        "skewness, if quiet": np.einsum("rn,rn->r", skewness, level.weights).clip(0, 1.5),
        "neighbours": 3 * ramp(np.log(level.variance / neighbours.level), 0, 3),  # spikes leave most of them alike
        # Few cells may look level by chance, and so may what fills gaps.
        "error": error,
        "error × shading": error * shading,
        "gaps": measured.gappiness(),
    }


def _despite_gaps(measured: Cells, level: Level) -> Array:
    """Return from 0 to 1 how far the level can be trusted among gaps. Where it cannot, the lags serve."""
    # What fills a gap misses by up to the cell's own swing, and that lays a false floor.
    false_floor = np.einsum("rn,rn->r", 2 * (1 - measured.present) * measured.moments[:, 0], level.weights)
    return ramp(false_floor / level.variance, 1, 0.5) * ramp(measured.complete.sum(axis=1), FEW_CELLS / 2, FEW_CELLS)


@functools.lru_cache(64)
def _for_size(shape: Shape) -> float:
    """Return 0 for data that is too small to show its noise, and 1 for any that is a little larger."""
    return float(ramp(np.max(np.divide([max(shape), math.prod(shape)], SMALLEST)), 1, 1.2))


class White(NamedTuple):
    """What the views show of each row."""

    variance: Array
    most: Array  # the least upper bound
    broadband: Array  # the least of those that hold even if the noise varies from place to place
    cells: Cells
    level: Level
    excerpt: Excerpt
    bands: Array  # `bounds.band_levels`


def examine(tiles: Sequence[Tile], shape: Shape, channels: int) -> White:
    """Return the least upper bound, or less if no view that it leaves standing shows so high a floor."""
    measured = measure_cells(tiles, shape)
    power, level = quiet_cells(measured)
    excerpt = Excerpt.of(tiles, shape)
    bands = bounds.band_levels(excerpt)
    frequency = bounds.by_frequency(excerpt, bands)
    neighbours = bounds.by_neighbours(excerpt, frequency.level)
    views = [neighbours, frequency]
    if math.prod(excerpt.values.shape[2:]) < SMALL:
        views.append(bounds.by_prediction(tiles[0], shape))
    broadband = np.fmin(frequency.upper, views[-1].upper)
    has_gaps = (measured.present < 1).any(axis=1)
    if dimensions(shape) == 3:
        views.append(bounds.by_lags(tiles, shape, 1))
    elif has_gaps.any():
        views.append(View(*np.where(has_gaps, bounds.by_lags(tiles, shape, 4), np.nan)))
    if channels >= bounds.FEWEST_CHANNELS:
        views.append(bounds.by_channels(tiles, channels))

    uppers, levels, lowers = np.array(views).swapaxes(0, 1)
    upper = np.fmin(np.fmin.reduce(uppers), level.variance * np.exp(CONFIDENCE * level.error))
    # A view whose level another refutes has seen signal. So may one whose floor is a small part of its level.
    credit = ramp(levels / upper, 2, 1) * ramp(lowers / levels, 0.2, 0.5)
    shown = np.fmax.reduce(credit * np.minimum(SLACK * lowers, np.sqrt(levels * uppers)), initial=0)
    share = score.share("floor", dimensions(shape), _features(measured, power, level, bands, neighbours))
    if has_gaps.any():
        share *= np.where(has_gaps, _despite_gaps(measured, level), 1)
    shown = np.fmax(shown, share * level.variance * ramp(level.variance / upper, 2, 1))
    shown *= _for_size(shape)
    most = np.fmin(level.variance, upper)
    return White(np.fmin(most, shown), most, broadband, measured, level, excerpt, bands)
