"""The spectrum of correlated noise, from the flattest cells of a picture or a volume, and how much of it to take."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells, white
from fastnmm._denoise.noise.brightness import KNOTS
from fastnmm._denoise.noise.model import Survey
from fastnmm._denoise.statistics import quantile
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import Shape
from fastnmm._kernels.cpu.wavelet import texture
from fastnmm._kernels.cpu.wavelet.noise import Basis
from fastnmm._kernels.cpu.wavelet.texture import FLAT_SHARE, HIGH, LOW, LOWEST, MIDDLE, SLOPES, TOP
from fastnmm._types import Array

SIDE = 16  # longer than the reach of demosaicing and JPEG, and short enough to fit between a scene's edges
MOST_SAMPLES = 1 << 18  # about a thousand cells of an image, of which the flattest 200 are used
OVERLAP = 2.1  # cells that overlap by an odd amount also fall at every offset from JPEG's grid

CELLS_IN_BIN = 300  # at least, for each brightness to have a level of its own. Fewer may all be textured.
WIDEST_RANGE = 4.0  # of a level over that of the quieter brightnesses; more than that is texture
OUTLIER = 4.0  # times the median roughness: the half that chose this cell has missed an edge
PEAK = 2.0  # times the median of the frequencies around; more is a tone, a grating or a straight edge
AROUND = {2: 5, 3: 3}  # frequencies along each axis, by the number of axes
RING_ENDS = 2.5, 4.6, 8, 13  # in steps of π/16


class Flat(NamedTuple):
    """What the flat cells of each row show."""

    spectrum: Array  # (rows, *cell), where g is 1, which is its mean over the cells
    brightness: Array  # (rows, KNOTS)
    levels: Array  # g there
    middle: Array  # the spectrum's power in that ring


def _radius(cell: Shape) -> Array:
    """Return the length of each coefficient's frequency, in steps of the lowest."""
    return np.asarray(np.linalg.norm(np.indices(cell).reshape(3, -1).T * max(cell) / cell, axis=1))


@functools.lru_cache(16)
def _sectors(shape: Shape) -> Basis:
    """Return the cosines of a signal's cells, in rings, each split by the axis that a frequency lies nearest."""
    cell = tuple(min(SIDE, length) for length in shape)
    cosines = [np.cos(np.outer(np.arange(side), np.pi * (np.arange(side) + 0.5) / side)) for side in cell]
    matrices = [matrix / np.linalg.norm(matrix, axis=1, keepdims=True) for matrix in cosines]
    radius = _radius(cell)
    rings = np.where(radius > 1.2, LOWEST + np.searchsorted(RING_ENDS, radius * SIDE / max(cell)), SLOPES)
    indices = np.indices(cell).reshape(3, -1).T
    by_turns = np.where(indices.sum(axis=1, keepdims=True) % 2, 1e-6, -1e-6) * np.arange(3)  # which breaks ties
    return cells.basis_of(matrices, 3 * rings + np.argmax(indices / cell + by_turns, axis=1), 3 * (TOP + 1))


def _brightness_and_colour(survey: Survey) -> tuple[list[Tile], Array]:
    """Return tiles with two rows for each signal, a mean of its channels and a contrast, and the channels' weights."""
    signals, channels = survey.unit.shape
    contrast = np.cos(np.pi * np.arange(channels))
    mixes = np.array([np.ones(channels), contrast - contrast.mean()])
    weights = survey.unit / survey.unit.max(axis=1, keepdims=True)
    mixes = mixes / np.linalg.norm(mixes, axis=1, keepdims=True) * weights[:, None]

    def mixed(tile: Tile) -> Tile:
        by_signal = signals, channels, *tile.values.shape[1:]
        values = np.einsum(
            "skc,sc...->sk...", mixes.astype(tile.values.dtype), tile.values.reshape(by_signal), order="C"
        )
        flags = (
            f if f is None else f.reshape(by_signal).all(axis=1).repeat(2, axis=0) for f in (tile.dead, tile.constant)
        )
        return Tile(values.reshape(-1, *by_signal[2:]), tile.core, *flags)

    return list(map(mixed, survey.tiles)), weights


def share(survey: Survey, coarse: Array) -> Array:
    """Return the share of each signal's spectrum that is noise, given `White.coarse` by signal and channel."""
    tiles, weights = _brightness_and_colour(survey) if survey.channels > 1 else (survey.tiles, np.ones((1, 1)))
    measured = cells.measure(tiles, _sectors(survey.shape), MOST_SAMPLES // 2, OVERLAP)  # a feature pools a whole ring
    seen = np.log(coarse * weights**2 * survey.channels + texture.TINY).mean(axis=1)
    shares = np.empty(survey.signals)
    texture.score_spectra(measured, seen, survey.ndim, white.blank_score("spectrum", survey.ndim, shares.size), shares)
    return shares


def _flattest(roughness: Array, members: Array) -> Array:
    """Return the numbers of the flattest cells in each bin."""
    rows = np.arange(len(members))[:, None, None]
    order = np.argsort(roughness[rows, members], kind="stable")[..., : math.ceil(FLAT_SHARE * members.shape[2])]
    return np.take_along_axis(members, order, axis=2)


def fit(survey: Survey, are_components: bool) -> Flat:
    """Return the flat cells' spectra. A cell's brightness is its own mean, or that of the last of the components."""
    from scipy import ndimage

    basis = _sectors(survey.shape)
    cell, rings, size = basis.shape, basis.groups // 3, basis.groups.size
    each = basis._replace(groups=np.arange(size), sizes=np.ones(size, int))
    measured = cells.measure(survey.tiles, each, MOST_SAMPLES, OVERLAP)
    power, chosen = measured.power, texture.usable(measured)
    step = survey.channels if are_components else 1
    brightness = measured.mean[step - 1 :: step].repeat(step, axis=0)
    rows = np.arange(len(power))[:, None, None]

    in_ring = (rings == np.arange(TOP + 1)[:, None]) / np.bincount(rings)[rings]
    for_roughness = 0.3 * in_ring[LOWEST] + 0.7 * in_ring[LOW]
    halves = np.indices(cell).sum(axis=0).ravel() % 2 == np.arange(2)[:, None]
    roughness = np.einsum("hk,rkn->hrn", for_roughness * halves, power)

    bins = min(max(chosen.shape[1] // CELLS_IN_BIN, 1), KNOTS) if survey.takes_local_variance else 1
    count = chosen.shape[1] // bins * bins  # the chosen cells fill the bins evenly, and repeat where they are fewer
    ranks = (
        ((np.arange(count) + 0.5) / count * chosen.sum(axis=1, keepdims=True))
        .astype(np.intp)
        .reshape(len(rows), bins, -1)
    )
    members = np.argsort(np.where(chosen, brightness, np.inf), kind="stable")[rows, ranks]
    flattest = _flattest(roughness.sum(axis=0), members)
    knots = quantile(brightness[rows, flattest], 0.5)
    # A scene has little in the middle and high rings, and noise has much.
    typical = quantile(np.einsum("gk,rbnk->grbn", in_ring, power[rows, :, flattest]), 0.5) + 1e-30
    levels = np.sqrt(typical[MIDDLE] * typical[HIGH])
    local = np.array(list(map(np.interp, brightness, knots, levels)))

    # Cells are chosen by half of their coefficients and measured by the others, so that the choice adds no bias.
    spectrum = np.zeros((len(power), size))
    for half, own, other in zip(halves, roughness, roughness[::-1], strict=True):
        some = rows[:, 0], _flattest(other, members).reshape(len(power), -1)
        relative = own[some] / local[some]
        is_ordinary = relative <= OUTLIER * quantile(relative, 0.5)[:, None]
        weights = is_ordinary / (is_ordinary.sum(axis=1, keepdims=True) * local[some])
        spectrum += half * np.einsum("rnk,rn->rk", power[some[0], :, some[1]], weights)

    # Texture only adds, so a ring's true power is near its least over the bins.
    shapes = typical / levels
    spectrum *= (np.minimum(quantile(shapes, 0.3), 1.5 * shapes.min(axis=2)) / quantile(shapes, 0.5)).T[:, rings]
    levels = np.minimum(levels, WIDEST_RANGE * quantile(levels, 0.25)[:, None])
    mean_level = levels.mean(axis=1, keepdims=True)
    spectrum = np.nan_to_num(spectrum * mean_level) * chosen.any(axis=1, keepdims=True)

    # The lowest frequencies are the scene's, and noise is taken to have the power that it has just above them.
    radius = _radius(cell)
    spectrum[:, radius < 2] = spectrum[:, (radius >= min(2, radius.max())) & (radius < 3.3)].mean(axis=1, keepdims=True)
    spectrum = spectrum.reshape(-1, *cell)
    around = [1 if side == 1 else AROUND[dimensions(cell)] for side in (1, *cell)]
    spectrum = np.minimum(spectrum, PEAK * ndimage.median_filter(spectrum, around, mode="mirror"))
    last = np.minimum(np.arange(KNOTS), bins - 1)
    middle = np.einsum("rk,k->r", spectrum.reshape(-1, size), in_ring[MIDDLE])
    return Flat(spectrum, knots[:, last], (levels / mean_level)[:, last], middle)
