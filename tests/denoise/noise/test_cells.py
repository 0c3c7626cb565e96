"""The measurements that the models rest on, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import fft, ndimage, signal

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells, spectra
from fastnmm._denoise.noise.brightness import Curves
from fastnmm._denoise.statistics import quantile
from fastnmm._denoise.transforms import wavelets


def whole(stack):
    return Tile(stack, tuple(map(slice, (0, 0, 0), stack.shape[1:])))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("cell", "counts"),
    [((1, 1, 16), (1, 1, 37)), ((1, 8, 8), (1, 3, 7)), ((3, 4, 5), (2, 3, 3)), ((1, 1, 2), (1, 1, 1))],
)
def test_cells_have_the_powers_of_their_cosine_transforms(rng, dtype, cell, counts):
    stack = (100 + rng.standard_normal((2, *np.multiply(cell, counts)))).astype(dtype)
    cosines = [fft.dct(np.eye(side), axis=0, norm="ortho") for side in cell]
    basis = cells.basis_of(cosines, np.arange(np.prod(cell)), np.prod(cell))
    measured = cells.measure([whole(stack), whole(-stack)], basis, 10**6, most_overlap=1.0)
    rounding = 100 * np.finfo(dtype).eps

    split = stack.astype(float).reshape(2, *np.ravel([counts, cell], "F")).transpose(0, 2, 4, 6, 1, 3, 5)
    power = (fft.dctn(split, axes=(1, 2, 3), norm="ortho") ** 2).reshape(2, np.prod(cell), -1)
    samples = split.reshape(power.shape)
    assert_allclose(measured.power[:, 1:], np.tile(power[:, 1:], 2), atol=rounding)
    assert_allclose(measured.mean, np.hstack([samples.mean(axis=1), -samples.mean(axis=1)]), rtol=rounding)
    assert_allclose(measured.variance, np.tile(samples.var(axis=1), 2), atol=rounding)
    third = np.mean((samples - samples.mean(axis=1, keepdims=True)) ** 3, axis=1)
    assert_allclose(measured.skewness * measured.variance**1.5, np.tile(np.abs(third), 2), atol=rounding)
    assert_allclose(measured.least, np.hstack([samples.min(axis=1), -samples.max(axis=1)]))
    assert_allclose(measured.greatest, np.hstack([samples.max(axis=1), -samples.min(axis=1)]))


@pytest.mark.parametrize(
    ("shape", "widths", "wavelet", "depth"),
    [((1, 1, 1 << 18), (0, 0, 2), "sym4", (0, 0, 4)), ((1, 512, 512), (0, 0.6, 1.2), "haar", (0, 3, 2))],
)
def test_a_spectrum_gives_the_covariances_of_the_bands(rng, shape, widths, wavelet, depth):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), widths) + 0.2 * rng.standard_normal(shape)
    spectrum, _ = spectra.of_sample([whole(noise[None])], shape)
    transform = wavelets.Transform(wavelets.named(wavelet), depth)
    (covariances,) = spectra.of_bands(spectrum, transform)

    assert spectrum.mean() == pytest.approx(noise.var(), rel=0.04)
    for band, variance, covariance in zip(transform.bands, covariances[:, 0], covariances, strict=True):
        details = signal.fftconvolve(noise, np.einsum("i,j,k", *transform.filters(band)), "valid")
        expected = [np.mean(details * np.roll(details, lag, (0, 1, 2))) for lag in transform.lags(band.level)]
        assert variance == pytest.approx(details.var(), rel=0.1)
        assert_allclose(covariance[: len(expected)], expected, atol=0.12 * variance)
        assert not covariance[len(expected) :].any()


def test_a_spectrum_gives_the_variances_of_boxes(rng):
    noise = ndimage.gaussian_filter(rng.standard_normal((1, 512, 512)), (0, 0.6, 1.2))
    spectrum = spectra.of_sample([whole(noise[None])], noise.shape)[0]
    boxes = (1, 1, 1), (1, 1, 4), (1, 4, 1), (1, 8, 8)
    expected = [ndimage.uniform_filter(noise, box).var() * np.prod(box) for box in boxes]
    found = spectra.of_boxes(np.vstack([spectrum, 0 * spectrum]), boxes)
    assert_allclose(found[0] / found[0, 0], expected / noise.var(), rtol=0.04)
    assert_allclose(found[1], 1)


def test_a_curve_goes_through_its_points_and_is_flat_beyond(rng):
    brightness = np.sort(rng.uniform(1000, 1100, (2, 3, 6)))
    levels = rng.uniform(0.2, 3, (2, 3, 6))
    guide = np.stack([np.zeros((3, 3)), np.full((3, 3), 1 / 3)])
    values = rng.uniform(950, 1150, (6, 1, 9, 11))
    seen = [*values[:3], *[values[3:].mean(axis=0)] * 3]
    expected = list(map(np.interp, seen, brightness.reshape(6, -1), levels.reshape(6, -1)))
    assert_allclose(Curves.through(brightness, levels, guide).at(values), expected, rtol=1e-9)


def test_equal_bands_average_a_spectrum():
    found = spectra.in_equal_bands(np.array([[1.0, 2, 3, 4], [0, 0, 0, 0]]), 2)
    assert_allclose(found, [[2, 3.75], [1, 1]])


def test_a_quantile_leaves_out_gaps():
    values = np.array([[[4, np.nan, 1, 3, np.inf, 2], [np.nan] * 6]])
    assert_allclose(quantile(values, 0.5), [[3, np.nan]])
