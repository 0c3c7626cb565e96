"""The spectrum of correlated noise, and what follows from it for the bands of a wavelet.

A spectrum holds the power at the frequencies of a cell's cosine transform: πk/n along an axis of length n. It is taken
to be constant around each of them. White noise of unit variance has a spectrum of ones.
"""

import functools

import numpy as np

from fastnmm._denoise.transforms.wavelets import Transform
from fastnmm._engine.tiles import Shape
from fastnmm._types import Array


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
    """Return (bands, lags, side) for each axis. The first lag is 0; then come the band's neighbours, and zeros."""
    most = max(len(transform.lags(level)) for level in range(transform.levels))
    tables = [np.zeros((len(transform.bands), 1 + most, side)) for side in cell]
    for number, band in enumerate(transform.bands):
        lags = np.vstack([np.zeros(3, int), transform.lags(band.level)])
        for axis, taps in enumerate(transform.filters(band)):
            distinct, places = np.unique(np.abs(lags[:, axis]), return_inverse=True)
            tables[axis][number, : len(lags)] = _responses(taps, distinct, cell[axis])[places]
    return tables


def _filtered(spectra: Array, tables: list[Array]) -> Array:
    """Return the covariances that the responses along the three axes give each row's spectrum."""
    covariances = np.einsum("rijk,nk->rnij", spectra, tables[2].reshape(-1, spectra.shape[3]))
    covariances = np.einsum("rnij,nj->rni", covariances, tables[1].reshape(-1, spectra.shape[2]))
    covariances = np.einsum("rni,ni->rn", covariances, tables[0].reshape(-1, spectra.shape[1]))
    return np.asarray(covariances.reshape(len(spectra), *tables[0].shape[:-1]))


def of_bands(spectra: Array, transform: Transform) -> tuple[Array, Array]:
    """Return each row's variance in each band, and its covariance with the gate's neighbours. Zeros are white."""
    is_white = np.asarray(~spectra.any(axis=(1, 2, 3)))
    covariances = _filtered(spectra + is_white[:, None, None, None], _band_responses(transform, spectra.shape[1:]))
    covariances[is_white, :, 0] = 1
    return covariances[:, :, 0], covariances[:, :, 1:]


@functools.lru_cache(16)
def _box_responses(boxes: tuple[Shape, ...], cell: Shape) -> list[Array]:
    return [
        np.vstack([_responses(np.full(box[axis], box[axis] ** -0.5), np.zeros(1, int), side) for box in boxes])
        for axis, side in enumerate(cell)
    ]


def of_boxes(spectra: Array, boxes: tuple[Shape, ...]) -> Array:
    """Return each row's variance of the sum over each box, divided by the box's size. Zeros are white."""
    variances = _filtered(spectra, _box_responses(boxes, spectra.shape[1:]))
    return np.where(spectra.reshape(len(spectra), -1).any(axis=1, keepdims=True), variances, 1.0)


def in_equal_bands(spectra: Array, count: int) -> Array:
    """Return the mean of each row of 1-D spectra over `count` equal bands of frequency. Rows of zeros are white."""
    side = spectra.shape[1]
    ends = np.append(0, np.append(np.arange(side - 1) + 0.5, side)) / side
    integrals = np.pad(np.cumsum(spectra * np.diff(ends), axis=1), [(0, 0), (1, 0)])
    place = np.interp(np.arange(count + 1) / count, ends, np.arange(side + 1))
    below = np.minimum(place.astype(np.intp), side - 1)
    at_ends = integrals[:, below] + (place - below) * np.diff(integrals)[:, below]
    return np.where(spectra.any(axis=1, keepdims=True), np.maximum(np.diff(at_ends), 0) * count, 1.0)


@functools.lru_cache(16)
def _sample_responses(cell: Shape) -> list[Array]:
    """Return the responses for the lag 0, and then for a lag of 1 along each axis."""
    return [_responses(np.ones(1), np.eye(4, dtype=int)[1 + axis], side) for axis, side in enumerate(cell)]


def neighbour_correlation(spectra: Array) -> Array:
    """Return the correlation of each row's neighbouring samples, averaged over the axes."""
    covariances = _filtered(spectra, _sample_responses(spectra.shape[1:]))
    axes = [1 + axis for axis, side in enumerate(spectra.shape[1:]) if side > 1]
    return np.asarray(covariances[:, axes].mean(axis=1) / np.where(covariances[:, 0] > 0, covariances[:, 0], 1))
