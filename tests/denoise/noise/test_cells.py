"""The measurements that the models rest on, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import fft, ndimage, signal, stats

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells, prediction, sample, spectra, walks
from fastnmm._denoise.noise.curves import Curves
from fastnmm._denoise.transforms import wavelets
from fastnmm._kernels.cpu.wavelet import noise as kernels


def whole(stack):
    return Tile(stack, tuple(map(slice, (0, 0, 0), stack.shape[1:])))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("cell", "counts"),
    [((1, 1, 16), (1, 1, 37)), ((1, 8, 8), (1, 3, 7)), ((3, 4, 5), (2, 3, 3)), ((1, 1, 2), (1, 1, 1))],
)
def test_cells_have_the_powers_of_their_cosine_transforms(rng, dtype, cell, counts):
    stack = (100 + rng.standard_normal((2, *np.multiply(cell, counts)))).astype(dtype)
    measured = cells.measure([whole(stack), whole(-stack)], spectra.cosines(cell), 10**6, most_overlap=1.0)

    split = stack.astype(float).reshape(2, *np.ravel([counts, cell], "F")).transpose(0, 2, 4, 6, 1, 3, 5)
    power = (fft.dctn(split, axes=(1, 2, 3), norm="ortho") ** 2).reshape(2, np.prod(cell), -1)
    samples = split.reshape(power.shape)
    assert_allclose(measured.power[:, 1:], np.tile(power[:, 1:], 2), atol=1e-10)
    assert_allclose(measured.mean, np.hstack([samples.mean(axis=1), -samples.mean(axis=1)]))
    assert_allclose(measured.least, np.hstack([samples.min(axis=1), -samples.max(axis=1)]))
    assert_allclose(measured.greatest, np.hstack([samples.max(axis=1), -samples.min(axis=1)]))


@pytest.mark.parametrize(
    ("shape", "widths", "wavelet", "depth"),
    [((1, 1, 1 << 18), (0, 0, 2), "sym4", (0, 0, 4)), ((1, 512, 512), (0, 0.6, 1.2), "haar", (0, 3, 2))],
)
def test_a_spectrum_gives_the_covariances_of_the_bands(rng, shape, widths, wavelet, depth):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), widths) + 0.2 * rng.standard_normal(shape)
    measured = sample.measure([whole(noise[None])], shape)
    transform = wavelets.Transform(wavelets.named(wavelet), depth)
    variances, covariances = (measured.sigma**2 * part[0] for part in spectra.of_bands(measured.spectrum, transform))

    assert measured.sigma == pytest.approx(noise.std(), rel=0.02)
    for band, variance, covariance in zip(transform.bands, variances, covariances, strict=True):
        details = signal.fftconvolve(noise, np.einsum("i,j,k", *transform.filters(band)), "valid")
        expected = [np.mean(details * np.roll(details, lag, (0, 1, 2))) for lag in transform.lags(band.level)]
        assert variance == pytest.approx(details.var(), rel=0.1)
        assert_allclose(covariance[: len(expected)], expected, atol=0.12 * variance)
        assert not covariance[len(expected) :].any()


def test_a_curve_goes_through_its_points_and_is_flat_beyond(rng):
    brightness = np.sort(rng.uniform(1000, 1100, (2, 3, 6)))
    levels = rng.uniform(0.2, 3, (2, 3, 6))
    guide = np.stack([np.zeros((3, 3)), np.full((3, 3), 1 / 3)])
    values = rng.uniform(950, 1150, (6, 1, 9, 11))
    seen = [*values[:3], *[values[3:].mean(axis=0)] * 3]
    expected = list(map(np.interp, seen, brightness.reshape(6, -1), levels.reshape(6, -1)))
    assert_allclose(Curves.through(brightness, levels, guide).at(values), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("shape", "window"),
    [((1, 1, 32), (1, 1, 11)), ((1, 1, 777), (1, 1, 24)), ((1, 13, 20), (1, 5, 5)), ((7, 8, 9), (3, 3, 3))],
)
def test_the_products_within_windows(rng, shape, window):
    stack = rng.standard_normal((3, *shape))
    live = rng.random(stack.shape) > 0.01
    products, places = prediction.products(stack, live, window)
    for row, values in enumerate(np.where(live, stack, np.nan)):
        windows = np.lib.stride_tricks.sliding_window_view(values, window).reshape(-1, np.prod(window))
        complete = windows[~np.isnan(windows).any(axis=1)]
        assert places[row] == len(complete)
        assert_allclose(products[row], complete.T @ complete, atol=1e-10)


@pytest.mark.parametrize("length", [32, 100, 1000])
def test_few_walks_are_rejected_at_any_length(rng, length):
    lines = np.cumsum(0.3 + rng.standard_normal((4000, length)), axis=1)
    assert walks.could_be_walks(lines, np.ones(lines.shape, bool)).mean() > 0.99


def test_noise_and_smooth_curves_are_no_walks(rng):
    noise = rng.standard_normal((1000, 100))
    for lines in noise, noise + 100 * (np.arange(100) > 50), noise + 100 * np.sin(np.arange(100) / 5):
        assert walks.could_be_walks(lines, np.ones(lines.shape, bool)).mean() < 0.01


def test_the_trend_of_the_log_power(rng):
    mean = rng.uniform(0, 10, 200)
    power = (1 + mean) * rng.chisquare(20, 200)
    chosen = rng.random(200) < 0.7
    line = stats.linregress(mean[chosen], np.log(power[chosen]))
    assert_allclose(kernels.log_trend(mean, power, chosen), [line.rvalue, line.slope * np.ptp(mean[chosen])])
    assert kernels.log_trend(mean, power, np.zeros(200, bool)) == (0, 0)


def test_the_share_below_a_limit_leaves_out_zeros_and_gaps():
    shares = np.empty(2)
    kernels.share_below(np.array([[0, np.nan, 1, 2, 3, 4], [0, 0, 0, 0, 0, np.nan]]), np.array([2.0, 2.0]), shares)
    assert shares.tolist() == [0.25, 0]
