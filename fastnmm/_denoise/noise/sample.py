"""Measuring a sample of the noise alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells, spectra
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape, box_shape

CELL_SIDE = {1: 256, 2: 32, 3: 16}  # by the number of dimensions: about the support of the coarse bands
FEWEST_CELLS = 8  # side by side; a short sample gets smaller cells
MOST_SAMPLES = 1 << 18
NEGLIGIBLE = 0.05  # a relative ripple of the spectrum
SIGNIFICANT = 4.0  # standard errors
LOUDEST = 10  # times the typical power of a cell; beyond it is a hot pixel or a click, and not the steady noise


class Sample(NamedTuple):
    """For each channel."""

    sigma: Array
    spectrum: Array  # in units of sigma²
    size: float  # how many independent samples it rests on

    def is_white(self) -> bool:
        """Whether the spectrum is level, and neighbours are uncorrelated, as far as so many samples can show."""
        frequencies = math.prod(self.spectrum.shape[1:])
        chance = 2 * frequencies / self.size  # the variance of each frequency's power
        unevenness = np.mean((self.spectrum[self.sigma > 0] - 1) ** 2, axis=(1, 2, 3))
        is_level = unevenness < NEGLIGIBLE**2 + chance * (1 + 2 * SIGNIFICANT / math.sqrt(frequencies))
        correlation = np.abs(spectra.neighbour_correlation(self.spectrum))
        return bool(is_level.all() and (correlation < NEGLIGIBLE / 2 + SIGNIFICANT / math.sqrt(self.size)).all())


def _cell_shape(tiles: Sequence[Tile], signal: Shape) -> Shape:
    room = np.min([tile.values.shape[1:] for tile in tiles], axis=0)
    cell = [min(CELL_SIDE[dimensions(signal)], int(free), length) for free, length in zip(room, signal, strict=True)]
    samples = sum(math.prod(box_shape(tile.core)) for tile in tiles)
    while math.prod(cell) * FEWEST_CELLS > samples and max(cell) > 2:
        longest = int(np.argmax(cell))
        cell[longest] = -(-cell[longest] // 2)
    return tuple(cell)


def measure(tiles: Sequence[Tile], signal: Shape) -> Sample:
    """The spectrum is no finer than signals of that shape can use."""
    cell = _cell_shape(tiles, signal)
    measured = cells.measure(tiles, spectra.cosines(cell), MOST_SAMPLES, most_overlap=2.0)
    total = measured.power[:, 1:].sum(axis=1)
    steady = measured.live & (total <= LOUDEST * cells.quantile(total, measured.live, 0.5)[:, None])
    weights = steady / np.maximum(steady.sum(axis=1, keepdims=True), 1)

    power = np.einsum("rkn,rn->rk", measured.power, weights)
    # A sample may sit on any offset, so the power at frequency 0 is the scatter of the cells' means.
    deviations = measured.mean - np.sum(measured.mean * weights, axis=1, keepdims=True)
    power[:, 0] = math.prod(cell) * np.sum(deviations**2 * weights, axis=1)
    spectrum = power.reshape(-1, *cell)
    variance = power.mean(axis=1)
    spectrum /= np.where(variance > 0, variance, 1)[:, None, None, None]
    return Sample(np.sqrt(variance), spectrum, measured.independent * total.shape[1] * math.prod(cell))
