"""The spectrum of correlated noise, as a sample of it shows, and what follows for the bands of a wavelet.

A spectrum holds the power at the frequencies of a cell's cosine transform: πk/n along an axis of length n. It is taken
to be constant around each of them. White noise of unit variance has a spectrum of ones.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.noise import cells
from fastnmm._denoise.statistics import quantile, ramp
from fastnmm._denoise.transforms.wavelets import Transform, dimensions
from fastnmm._engine.tiles import Shape
from fastnmm._types import Array

CELL_SIDE = {1: 2048, 2: 32, 3: 16}  # by the number of dimensions: the support of the coarse bands
FEWEST_CELLS = 8  # side by side; a short sample gets smaller cells
MOST_SAMPLES = 1 << 19  # 256 of the longest cells, which give the power at each frequency to about 9%
NEGLIGIBLE = 0.05  # a relative ripple of the spectrum
SIGNIFICANT = 4.0  # standard errors
STEADY_LIMIT = 3  # times the typical power of a cell; beyond it is a hot pixel or a clatter


def _cell_shape(tiles: Sequence[Tile], signal: Shape) -> Shape:
    room = np.min([tile.values.shape[1:] for tile in tiles], axis=0)
    cell = [min(CELL_SIDE[dimensions(signal)], int(free), length) for free, length in zip(room, signal, strict=True)]
    while math.prod(cell) * FEWEST_CELLS > cells.sample_count(tiles) and max(cell) > 2:
        longest = int(np.argmax(cell))
        cell[longest] = -(-cell[longest] // 2)
    return tuple(cell)


def of_sample(tiles: Sequence[Tile], signal: Shape) -> tuple[Array, float]:
    """Return each channel's spectrum, as fine as such a signal can use, and from 0 to 1 how clearly one is uneven."""
    from scipy import fft

    cell = _cell_shape(tiles, signal)
    size, samples = math.prod(cell), cells.sample_count(tiles)
    places = cells.lattice(tiles, cell, min(MOST_SAMPLES / samples, 3))
    values = cells.gathered([tile.values for tile in tiles], places).astype(float)
    present = 1 - cells.gathered([tile.gaps() for tile in tiles], places).mean(axis=2)
    total = values.var(axis=2) / present
    live = (total > 0) & (present > present.max(axis=1, keepdims=True) / 2)
    steady = live & (total <= STEADY_LIMIT * quantile(np.where(live, total, np.inf), 0.5)[:, None])
    weights = steady / np.maximum(steady.sum(axis=1, keepdims=True), 1)

    values -= np.einsum("rn,rn->r", values.mean(axis=2), weights)[:, None, None]  # a sample may sit on any offset
    if dimensions(cell) == 1:  # the taper keeps a hum's line narrow
        values *= math.sqrt(2) * np.sin(np.pi * (np.arange(size) + 0.5) / size)
    power = fft.dctn(values.reshape(*weights.shape, *cell), axes=(2, 3, 4), norm="ortho") ** 2
    spectrum = np.einsum("rn...,rn->r...", power, np.where(steady, weights / present, 0))

    used = min(samples, weights.shape[1] * size)
    chance = 2 * size / used  # the variance of each frequency's power
    ripple = np.mean((spectrum / spectrum.mean(SPACE, keepdims=True) - 1) ** 2, axis=SPACE)
    unevenness = ripple / (NEGLIGIBLE**2 + chance * (1 + 2 * SIGNIFICANT / math.sqrt(size)))
    correlation = np.abs(neighbour_correlation(spectrum)) / (NEGLIGIBLE / 2 + SIGNIFICANT / math.sqrt(used))
    return spectrum, float(ramp(np.maximum(unevenness, correlation), 1, 1.5).max())


def _responses(taps: Array, lags: Array, side: int) -> Array:
    """Return (lags, side): what unit power around each frequency adds to a filtered covariance at each lag."""
    # So fine a grid integrates the filter's response exactly, and has a whole number of points around each frequency.
    points = 2 * side * -(-(taps.size + int(np.abs(lags).max())) // side)
    angles = (np.arange(points) + 0.5) * np.pi / points
    response = np.abs(np.fft.rfft(taps, 4 * points)[1::2]) ** 2 / points
    nearest = np.minimum(np.round(angles * side / np.pi).astype(np.intp), side - 1)
    return np.array([np.bincount(nearest, response * np.cos(angles * lag), side) for lag in lags])


@functools.lru_cache(16)
def _band_responses(transform: Transform, cell: Shape) -> list[Array]:
    """Return (bands, lags, side) for each axis. Zeros follow the lags of a band that has fewer."""
    most = max(len(transform.lags(level)) for level in range(transform.levels))
    tables = [np.zeros((len(transform.bands), most, side)) for side in cell]
    for number, band in enumerate(transform.bands):
        lags = transform.lags(band.level)
        for axis, taps in enumerate(transform.filters(band)):
            distinct, places = np.unique(np.abs(lags[:, axis]), return_inverse=True)
            tables[axis][number, : len(lags)] = _responses(taps, distinct, cell[axis])[places]
    return tables


def _filtered(spectra: Array, tables: list[Array]) -> Array:
    """Return the covariances that the responses along the three axes give each row's spectrum. Zeros are white."""
    spectra = spectra + ~spectra.any(SPACE, keepdims=True)
    covariances = np.einsum("rijk,nk->rnij", spectra, tables[2].reshape(-1, spectra.shape[3]))
    covariances = np.einsum("rnij,nj->rni", covariances, tables[1].reshape(-1, spectra.shape[2]))
    covariances = np.einsum("rni,ni->rn", covariances, tables[0].reshape(-1, spectra.shape[1]))
    return np.asarray(covariances.reshape(len(spectra), *tables[0].shape[:-1]))


def of_bands(spectra: Array, transform: Transform) -> Array:
    """Return each row's variance in each band, and its covariance with the gate's neighbours."""
    covariances = _filtered(spectra, _band_responses(transform, spectra.shape[1:]))
    covariances[~spectra.any(SPACE), :, 0] = 1
    return covariances


@functools.lru_cache(16)
def _box_responses(boxes: tuple[Shape, ...], cell: Shape) -> list[Array]:
    return [
        np.vstack([_responses(np.full(box[axis], box[axis] ** -0.5), np.zeros(1, int), side) for box in boxes])
        for axis, side in enumerate(cell)
    ]


def of_boxes(spectra: Array, boxes: tuple[Shape, ...]) -> Array:
    """Return each row's variance of the sum over each box, divided by the box's size."""
    variances = _filtered(spectra, _box_responses(boxes, spectra.shape[1:]))
    return np.where(np.reshape(spectra.any(SPACE), (-1, 1)), variances, 1.0)


def neighbour_correlation(spectra: Array) -> Array:
    """Return the correlation of each row's neighbouring samples, averaged over the axes."""
    pairs = [pair for pair, side in zip([(2, 1, 1), (1, 2, 1), (1, 1, 2)], spectra.shape[1:], strict=True) if side > 1]
    variances = of_boxes(spectra, ((1, 1, 1), *pairs))
    return np.asarray(variances[:, 1:].mean(axis=1) / variances[:, 0] - 1)


def in_equal_bands(spectra: Array, count: int) -> Array:
    """Return the mean of each row of 1-D spectra over `count` equal bands of frequency. Rows of zeros are white."""
    side = spectra.shape[1]
    ends = np.append(0, np.append(np.arange(side - 1) + 0.5, side)) / side
    integrals = np.pad(np.cumsum(spectra * np.diff(ends), axis=1), [(0, 0), (1, 0)])
    at_ends = np.array([np.interp(np.arange(count + 1) / count, ends, own) for own in integrals])
    return np.where(spectra.any(axis=1, keepdims=True), np.maximum(np.diff(at_ends), 0) * count, 1.0)
