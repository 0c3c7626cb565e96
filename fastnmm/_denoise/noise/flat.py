"""The spectrum of correlated noise, from the flattest cells of a picture or a volume."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells
from fastnmm._denoise.noise.cells import Basis, Cells
from fastnmm._denoise.noise.curves import KNOTS
from fastnmm._denoise.statistics import quantile
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import Shape
from fastnmm._types import Array

SIDE = 16  # longer than the reach of demosaicing and JPEG, and short enough to fit between a scene's edges
MOST_SAMPLES = 1 << 18  # about a thousand cells of an image, of which the flattest 200 are used
OVERLAP = 2.1  # cells that overlap by an odd amount also fall at every offset from JPEG's grid

FLAT_SHARE = 0.2  # of the cells of each brightness
CELLS_IN_BIN = 300  # at least, for each brightness to have a level of its own. Fewer may all be textured.
WIDEST_RANGE = 4.0  # of a level over that of the quieter brightnesses; more than that is texture
OUTLIER = 4.0  # times the median roughness: the half that chose this cell has missed an edge
PEAK = 2.0  # times the median of the frequencies around; more is a tone, a grating or a straight edge
AROUND = {2: 5, 3: 3}  # frequencies along each axis, by the number of axes

# Rings of frequencies, and their ends in steps of π/16. The first holds a cell's mean and its slope.
SLOPES, LOWEST, LOW, MIDDLE, HIGH, TOP = range(6)
RING_ENDS = 2.5, 4.6, 8, 13


class Flat(NamedTuple):
    """What the flat cells of each row show."""

    spectrum: Array  # (rows, *cell), where g is 1, which is its mean over the cells
    brightness: Array  # (rows, KNOTS)
    levels: Array  # g there
    middle: Array  # the spectrum's power in that ring


def cell_shape(shape: Shape) -> Shape:
    return tuple(min(SIDE, length) for length in shape)


@functools.lru_cache(16)
def _radius(cell: Shape) -> Array:
    """Return the length of each coefficient's frequency, in steps of the lowest."""
    return np.asarray(np.linalg.norm(np.indices(cell).reshape(3, -1).T * max(cell) / cell, axis=1))


@functools.lru_cache(16)
def rings(cell: Shape) -> Basis:
    """Return the cosines of a cell, in rings."""
    matrices = []
    for side in cell:
        angles = np.pi * (np.arange(side) + 0.5) / side
        matrix = np.cos(np.outer(np.arange(side), angles))
        matrices.append(matrix / np.linalg.norm(matrix, axis=1, keepdims=True))
    radius = _radius(cell)
    numbers = np.where(radius > 1.2, LOWEST + np.searchsorted(RING_ENDS, radius * SIDE / max(cell)), SLOPES)
    return Basis.of(matrices, numbers, TOP + 1)


def usable(measured: Cells) -> Array:
    """Return which cells are clear of patches and have few gaps. Few so large have none."""
    return np.asarray(measured.clear & (measured.present > 0.8))


def _flattest(roughness: Array, members: Array) -> Array:
    """Return the numbers of the flattest cells in each bin."""
    rows = np.arange(len(members))[:, None, None]
    order = np.argsort(roughness[rows, members], kind="stable")[..., : math.ceil(FLAT_SHARE * members.shape[2])]
    return np.take_along_axis(members, order, axis=2)


def _interpolated(brightness: Array, knots: Array, levels: Array) -> Array:
    """Return `np.interp` of each row."""
    shares = np.nan_to_num((brightness[..., None] - knots[:, None, :-1]) / np.diff(knots)[:, None]).clip(0, 1)
    return np.asarray(levels[:, :1] + np.einsum("rnk,rk->rn", shares, np.diff(levels)))


def fit(tiles: Sequence[Tile], shape: Shape, may_vary: bool, guides: Array | None = None) -> Flat:
    """Return the flat cells' spectra. A cell's brightness is its own mean, or that in the row which `guides` names."""
    from scipy import ndimage

    cell = cell_shape(shape)
    basis = rings(cell)
    size = basis.groups.size
    each = basis._replace(groups=np.arange(size), sizes=np.ones(size, int))
    measured = cells.measure(tiles, each, MOST_SAMPLES, OVERLAP)
    power, chosen = measured.power, usable(measured)
    brightness = measured.mean if guides is None else measured.mean[guides]
    rows = np.arange(len(power))[:, None, None]

    in_ring = (basis.groups == np.arange(TOP + 1)[:, None]) / np.maximum(basis.sizes, 1)[:, None]
    for_roughness = 0.3 * in_ring[LOWEST] + 0.7 * in_ring[LOW]
    halves = np.indices(cell).sum(axis=0).ravel() % 2 == np.arange(2)[:, None]
    roughness = np.einsum("hk,rkn->hrn", for_roughness * halves, power)

    bins = min(max(chosen.shape[1] // CELLS_IN_BIN, 1), KNOTS) if may_vary else 1
    members = cells.by_brightness(brightness, chosen, np.linspace(0, 1, bins + 1), chosen.shape[1] // bins)
    flattest = _flattest(roughness.sum(axis=0), members)
    knots = quantile(brightness[rows, flattest], 0.5)
    # A scene has little in the middle and high rings, and noise has much.
    typical = quantile(np.einsum("gk,rbnk->grbn", in_ring, power[rows, :, flattest]), 0.5) + 1e-30
    levels = np.sqrt(typical[MIDDLE] * typical[HIGH])
    local = _interpolated(brightness, knots, levels)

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
    spectrum *= (np.minimum(quantile(shapes, 0.3), 1.5 * shapes.min(axis=2)) / quantile(shapes, 0.5)).T[:, basis.groups]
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
