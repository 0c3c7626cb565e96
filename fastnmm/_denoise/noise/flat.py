"""The spectrum of correlated noise, from the flattest cells of the data itself."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells, spectra
from fastnmm._denoise.noise.cells import Cells
from fastnmm._denoise.noise.curves import KNOTS
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

SIDE = 16  # longer than the reach of demosaicing and JPEG, and short enough to fit between a scene's edges
LONGEST_LINE = 256
MOST_SAMPLES = 1 << 18
FLAT_SHARE = 0.2  # of the cells of each brightness
CELLS_IN_BIN = 20  # at least
RING_ENDS = 0, 2.5, 4.6, 8, 13, math.inf  # frequencies, in steps of π/16
ROUGHNESS = np.array([0.3, 0.7, 0, 0, 0])  # the weight of each ring in telling flat cells from the scene's
OUTLIER = 4.0  # times the median roughness
SHELL_RATIO = 1.25
PEAK = 3.0
WIDEST_RANGE = 4.0  # of the variance above that of the quieter brightnesses; more than that is texture


class Flat(NamedTuple):
    """What the flat cells of one row show."""

    spectrum: Array  # where g is 1, which is its mean over the cells
    brightness: Array  # (KNOTS,)
    levels: Array  # g there
    rings: Array  # the spectrum's mean in each ring, before its lowest frequencies were levelled off
    kurtosis: float  # of their coefficients; 3 for steady normal noise
    edges: float  # the mean power of all cells in the lowest ring, over that of the flat ones
    shading: float  # the variance of the cells' means, over what the noise would give them


class _Frequencies(NamedTuple):
    """Of each coefficient of a cell."""

    radius: Array  # in steps of the lowest frequency
    rings: Array  # (rings, coefficients): the weights that average each ring
    halves: Array  # (2, coefficients): those with an even and with an odd sum of indices
    shells: list[Array]  # the coefficients in each narrow range of radius


def cell_shape(shape: Shape) -> Shape:
    side = SIDE if dimensions(shape) > 1 else int(np.clip(max(shape) // 32, SIDE, LONGEST_LINE))
    return tuple(min(side, length) for length in shape)


def measure(tiles: Sequence[Tile], shape: Shape) -> Cells:
    # Cells that overlap by an odd amount also fall at every offset from JPEG's grid.
    return cells.measure(tiles, spectra.cosines(cell_shape(shape)), MOST_SAMPLES, most_overlap=2.1)


@functools.lru_cache(16)
def _frequencies(cell: Shape) -> _Frequencies:
    indices = np.indices(cell).reshape(3, -1)
    radius = np.linalg.norm(indices.T * max(cell) / np.array(cell), axis=1)
    steps = radius * SIDE / max(cell)
    steps[radius < 1.2] = 0  # these hold the slope of any shading
    rings = np.array([(low < steps) & (steps <= high) for low, high in itertools.pairwise(RING_ENDS)], float)
    for ring in np.flatnonzero(~rings.any(axis=1)):  # a tiny cell's nearest coefficient stands in
        rings[ring, 1 + np.argmin(np.abs(steps[1:] - RING_ENDS[ring]))] = 1

    shell = np.floor(np.log(np.maximum(radius, 1)) / math.log(SHELL_RATIO))
    shells = [np.flatnonzero(shell == number) for number in np.unique(shell)]
    halves = indices.sum(axis=0) % 2 == np.arange(2)[:, None]
    return _Frequencies(radius, rings / rings.sum(axis=1, keepdims=True), halves, shells)


def _flattest(roughness: Array, bins: list[Array]) -> list[Array]:
    return [some[np.argsort(roughness[some], kind="stable")[: math.ceil(FLAT_SHARE * some.size)]] for some in bins]


def _levels(typical: Array) -> tuple[Array, Array]:
    """Factor the power of each bin and ring into a level for each bin, and the share of each ring that is noise."""
    # The middle rings tell a level best: the scene is in the first, and the last may be empty.
    relative = typical / np.median(typical, axis=0)
    levels = np.sqrt(relative[:, 2] * relative[:, 3])
    # Texture only adds, so a ring's true power is near its least over the bins.
    shapes = typical / levels[:, None]
    return levels, np.quantile(shapes, 0.3, axis=0) / np.median(shapes, axis=0)


def fit(power: Array, brightness: Array, cell: Shape, varies: bool) -> Flat:
    """`power` has a column for each usable cell of one row."""
    frequencies = _frequencies(cell)
    power = power + 1e-9 * power[1:].mean()
    rings = np.einsum("rk,kn->rn", frequencies.rings, power)
    coarse = ROUGHNESS @ frequencies.rings

    bin_count = KNOTS if varies and brightness.size >= KNOTS * CELLS_IN_BIN else 1
    bins = np.array_split(np.argsort(brightness, kind="stable"), bin_count)
    flattest = _flattest(ROUGHNESS @ rings, bins)
    typical = np.array([np.median(rings[:, some], axis=1) for some in flattest])
    knots = np.array([np.median(brightness[some]) for some in flattest])
    levels, noise_shares = _levels(typical)
    expected = np.interp(brightness, knots, levels)

    # Cells are chosen by half of their coefficients and measured by the others, so that the choice adds no bias.
    spectrum = np.empty(len(power))
    fourth_moments = np.empty(len(power))
    for half in frequencies.halves:
        chosen = np.concatenate(_flattest(np.einsum("k,kn->n", coarse * ~half, power), bins))
        scaled = power[half][:, chosen] / expected[chosen]
        roughness = np.einsum("k,kn->n", coarse[half], scaled)
        scaled = scaled[:, roughness <= OUTLIER * np.median(roughness)]
        count = scaled.shape[1]
        spectrum[half] = scaled.mean(axis=1)
        fourth_moments[half] = (scaled**2).mean(axis=1) / spectrum[half] ** 2 * (count + 2) / count
    kurtosis = frequencies.rings[1:3].mean(axis=0) @ fourth_moments

    # Slopes and gratings stand out from the other frequencies of their length, as noise does not.
    for shell in frequencies.shells:
        ordered = np.sort(spectrum[shell])
        spectrum[shell] = np.minimum(spectrum[shell], PEAK * ordered[shell.size // 2])
    spectrum *= noise_shares @ (frequencies.rings > 0)

    levels = np.minimum(levels, WIDEST_RANGE * np.quantile(levels, 0.25))
    mean_level = np.interp(brightness, knots, levels).mean()
    spectrum *= mean_level
    ring_powers = frequencies.rings @ spectrum

    # The lowest frequencies are the scene's. Noise has levelled off there.
    radius = frequencies.radius
    spectrum[radius < 2] = spectrum[(radius >= min(2, radius.max())) & (radius < 3.3)].mean()
    return Flat(
        spectrum=spectrum.reshape(cell),
        brightness=np.resize(knots, KNOTS),
        levels=np.resize(levels / mean_level, KNOTS),
        rings=ring_powers,
        kurtosis=float(kurtosis),
        edges=float(rings[0].mean() / ring_powers[0]),
        shading=float(brightness.var() * spectrum.size / ring_powers[0]),
    )
