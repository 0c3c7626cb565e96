"""Measuring a sample of the noise alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells, spectra
from fastnmm._denoise.statistics import quantile
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import Shape
from fastnmm._kernels.cpu.wavelet.views import ramp
from fastnmm._types import Array

CELL_SIDE = {1: 2048, 2: 32, 3: 16}  # by the number of dimensions: the support of the coarse bands
FEWEST_CELLS = 8  # side by side; a short sample gets smaller cells
MOST_SAMPLES = 1 << 19  # 256 of the longest cells, which give the power at each frequency to about 9%
NEGLIGIBLE = 0.05  # a relative ripple of the spectrum
SIGNIFICANT = 4.0  # standard errors
STEADY_LIMIT = 3  # times the typical power of a cell; beyond it is a hot pixel or a clatter


class Sample(NamedTuple):
    """For each channel."""

    spectrum: Array
    variance: Array
    colour: float  # from 0 to 1: how clearly some channel's spectrum is not level


def _cell_shape(tiles: Sequence[Tile], signal: Shape) -> Shape:
    room = np.min([tile.values.shape[1:] for tile in tiles], axis=0)
    cell = [min(CELL_SIDE[dimensions(signal)], int(free), length) for free, length in zip(room, signal, strict=True)]
    while math.prod(cell) * FEWEST_CELLS > cells.sample_count(tiles) and max(cell) > 2:
        longest = int(np.argmax(cell))
        cell[longest] = -(-cell[longest] // 2)
    return tuple(cell)


def measure(tiles: Sequence[Tile], signal: Shape) -> Sample:
    """Return the mean spectrum of the sample's cells, which is no finer than signals of that shape can use."""
    from scipy import fft

    cell = _cell_shape(tiles, signal)
    size, samples = math.prod(cell), cells.sample_count(tiles)
    places = cells.lattice(tiles, cell, min(MOST_SAMPLES / samples, 3))
    values = cells.gathered([tile.values for tile in tiles], places).astype(float)
    present = 1 - cells.flagged_shares(tiles, places)[0]
    total = values.var(axis=2) / present
    live = (total > 0) & (present > present.max(axis=1, keepdims=True) / 2)
    steady = live & (total <= STEADY_LIMIT * quantile(np.where(live, total, np.inf), 0.5)[:, None])
    weights = steady / np.maximum(steady.sum(axis=1, keepdims=True), 1)

    values -= np.einsum("rn,rn->r", values.mean(axis=2), weights)[:, None, None]  # a sample may sit on any offset
    if dimensions(cell) == 1:  # the taper keeps a hum's line narrow
        values *= math.sqrt(2) * np.sin(np.pi * (np.arange(size) + 0.5) / size)
    power = fft.dctn(values.reshape(*weights.shape, *cell), axes=(2, 3, 4), norm="ortho") ** 2
    spectrum = np.einsum("rn...,rn->r...", power, np.where(steady, weights / present, 0))
    variance = spectrum.mean(SPACE)

    used = min(samples, weights.shape[1] * size)
    chance = 2 * size / used  # the variance of each frequency's power
    ripple = np.mean((spectrum / variance[:, None, None, None] - 1) ** 2, axis=SPACE)
    unevenness = ripple / (NEGLIGIBLE**2 + chance * (1 + 2 * SIGNIFICANT / math.sqrt(size)))
    correlation = np.abs(spectra.neighbour_correlation(spectrum)) / (NEGLIGIBLE / 2 + SIGNIFICANT / math.sqrt(used))
    return Sample(spectrum, variance, float(ramp(np.maximum(unevenness, correlation), 1, 1.5).max()))
