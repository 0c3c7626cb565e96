"""The variance of white noise: the finest details of the quietest cells, held within the bounds of every view."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import bounds, cells, score
from fastnmm._denoise.noise.bounds import Excerpt, View
from fastnmm._denoise.noise.cells import Basis, Cells
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import Shape, whole_box
from fastnmm._kernels.cpu.wavelet import views
from fastnmm._kernels.cpu.wavelet.views import FEW_CELLS, TOP, ramp
from fastnmm._types import Array

CELL_SAMPLES = 64  # 8×8 or 4×4×4: small enough to fit between edges
LONGEST_SIDE = 16
MOST_SAMPLES = 1 << 16  # these give sigma to about half a percent
SMALL = 1 << 10  # samples: the cells of less data overlap, and a shorter excerpt has no fine spectrum
SMALLEST = 31, 99  # samples along an axis, or in all: no view tells so few from a chord

# A cell's coefficients fall into rings by their degree. The ends are the degrees 2, 4, 7 and 10 of an 8×8 cell.
RING_ENDS = 6 / 64, 15 / 64, 36 / 64, 54 / 64
LAST_STEP = list(score.WEIGHTS["floor"]).index("last step")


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


def view_cells(measured: Cells) -> Array:
    """Return what each row's cells show, in the columns that `views` names."""
    found = np.zeros((len(measured.power), views.FEATURES + len(score.WEIGHTS["floor"]) - 1))
    flags = measured.complete, measured.clear
    views.view_cells(
        measured.figures, measured.basis.sizes, *flags, measured.false_floor(), measured.independent, found
    )
    return found


@functools.lru_cache(64)
def _for_size(shape: Shape) -> float:
    """Return 0 for data that is too small to show its noise, and 1 for any that is a little larger."""
    return float(ramp(np.max(np.divide([max(shape), math.prod(shape)], SMALLEST)), 1, 1.2))


class White(NamedTuple):
    """What the views show of each row."""

    variance: Array
    most: Array  # the least upper bound
    broadband: Array  # the least of those that hold even if the noise varies from place to place
    excess: Array  # the log of the quiet cells' coarse power over the variance, less what chance allows
    last_step: Array  # the size of the log of the ratio of their two finest rings
    rise: Array  # of the fine power with brightness, in standard errors
    coarse: Array  # the periodogram's level at its lowest frequencies
    cells: Cells
    excerpt: Excerpt


def examine(tiles: Sequence[Tile], shape: Shape, channels: int) -> White:
    """Estimate each row's variance of white noise: the highest floor that a view shows, capped by every upper bound."""
    measured = measure_cells(tiles, shape)
    excerpt = Excerpt.of(tiles, shape)
    found = view_cells(measured)
    has_gaps = (measured.present < 1).any(axis=1)

    others = []
    is_small = math.prod(excerpt.values.shape[2:]) < SMALL
    if is_small:
        others.append(bounds.by_prediction(tiles[0], shape))
    if dimensions(shape) == 3:
        others.append(bounds.by_lags(tiles, shape, 1))
    elif has_gaps.any():
        others.append(View(*np.where(has_gaps, bounds.by_lags(tiles, shape, 4), np.nan)))
    if channels >= bounds.FEWEST_CHANNELS:
        view, left = bounds.by_channels(tiles, channels, found[:, views.VARIANCE])
        others.append(view)
    bounds.weigh(excerpt, others, found)

    level, error, texture, rise, false_floor, upper, shown, broadband, coarse = found.T[: views.FEATURES]
    trust = ramp(level / upper, 2, 1)
    if has_gaps.any():  # where they leave the cells no trust, the lags serve
        found[:, -1] = measured.gappiness()
        enough = ramp(measured.complete.sum(axis=1), FEW_CELLS / 2, FEW_CELLS)
        trust *= np.where(has_gaps, enough * ramp(false_floor / level, 1, 0.5), 1)
    if is_small:  # its few cells leave the other features much to chance
        predictable = np.log(level / others[0].level)
        found[:, -5:-1] = np.nan_to_num([*bounds.bends(excerpt), predictable]).T.clip(0, (0.5, 1.0, 1.0, 1.5))
    share = score.share("floor", dimensions(shape), found[:, views.FEATURES :])
    most = np.fmin(level, upper)
    variance = np.fmin(most, np.fmax(shown, share * trust * level) * _for_size(shape))
    if channels >= bounds.FEWEST_CHANNELS and left.any():  # its fine power and its streaks are noise, floor or not
        cells_left = measure_cells([Tile(left, whole_box(left.shape[1:]))], left.shape[1:])
        unpredicted = np.fmax(np.fmin(view_cells(cells_left)[:, views.VARIANCE], most), bounds.streaks(left))
        variance = np.fmax(variance, unpredicted * _for_size(shape))
    excess = np.log(texture / variance) - views.CONFIDENCE * error
    broadband = np.fmin(broadband, others[0].upper) if is_small else broadband
    return White(
        variance, most, broadband, excess, found[:, views.FEATURES + LAST_STEP], rise, coarse, measured, excerpt
    )
