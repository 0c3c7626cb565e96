"""Sparse counts, whose runs of zeros are data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import fastnmm as nm
from tests.denoise.noise.simulated import gain

pytestmark = pytest.mark.filterwarnings("ignore:nothing was removed")
every_shape = pytest.mark.parametrize("shape", [(40_000,), (256, 256), (40, 40, 40)], ids=str)


def light(shape, mean):
    return mean * (1 + 0.5 * np.sin(6 * np.indices(shape).sum(axis=0) / sum(shape)))


@every_shape
@pytest.mark.parametrize("mean", [0.02, 0.04, 0.1, 0.3, 1])
def test_counts_are_kept_and_denoised(rng, shape, mean):
    truth = light(shape, mean)
    x = rng.poisson(truth)
    estimate = nm.denoise(x)
    assert estimate.sum() == pytest.approx(x.sum(), rel=0.02)
    assert gain(x, estimate, truth) > 10


@pytest.mark.parametrize("mean", [0.02, 0.1, 0.3])
@pytest.mark.parametrize(
    "options",
    [{"sigma": 0.3}, {"noise": "gaussian"}, {"noise": "poisson-gaussian"}, {"noise": "correlated"}, {"method": "sure"}],
    ids=str,
)
def test_counts_are_kept_under_any_model(rng, options, mean):
    x = rng.poisson(mean, (256, 256))
    assert nm.denoise(x, **options).sum() == pytest.approx(x.sum(), rel=0.02)


@pytest.mark.parametrize("length", [300, 1000, 4000])
def test_short_traces_keep_their_counts(rng, length):
    x = rng.poisson(np.geomspace(0.02, 0.5, 60)[:, None], (60, length))
    kept = nm.denoise(x, axes=1).sum(axis=1)
    assert kept.sum() == pytest.approx(x.sum(), rel=0.005)
    assert_allclose(kept, x.sum(axis=1), rtol=0.02)


@every_shape
@pytest.mark.parametrize("mean", [0.03, 0.2])
def test_photons_of_any_size_are_kept(rng, shape, mean):
    x = rng.gamma(4 * rng.poisson(mean, shape))
    assert nm.denoise(x).sum() == pytest.approx(x.sum(), rel=0.02)


def test_counts_through_a_gain_and_an_offset_are_found(rng):
    truth = light((256, 256), 0.03)
    x = np.float32(100 + 2.7 * rng.poisson(truth))
    x[rng.random(x.shape) < 0.01] = np.nan
    denoiser = nm.fit_denoiser(x)
    assert denoiser.noise.model == "poisson"
    assert denoiser.noise.gain == pytest.approx(2.7, rel=1e-4)
    assert gain(x, denoiser(x), 100 + 2.7 * truth) > 15


def test_a_sparse_cube_keeps_the_ratios_of_its_lines(rng):
    spectrum = 0.02 + np.exp(-(((np.arange(48)[:, None] - [10, 25, 38]) / 1.5) ** 2)) @ [0.5, 0.1, 0.05]
    truth = light((64, 64), 1)[..., None] * spectrum
    x = rng.poisson(truth)
    estimate = nm.denoise(x, channel_axis=-1)
    lines = np.s_[8:13], np.s_[23:28], np.s_[36:41]
    assert_allclose([estimate[..., line].sum() for line in lines], [x[..., line].sum() for line in lines], rtol=0.02)
    assert gain(x, estimate, truth) > 10


def test_clean_pictures_of_whole_numbers_are_not_counts(rng):
    blobs = ndimage.gaussian_filter(rng.standard_normal((256, 256)), 3)
    dots = rng.random((256, 256)) < 0.03
    labels = np.digitize(blobs, [0.1, 0.15, 0.2])
    for picture in 1 * (blobs > 0.1), labels, 1 * dots, dots * rng.integers(1, 9, dots.shape):
        assert_array_equal(nm.denoise(picture), picture)


def test_padding_around_counts_comes_back_as_it_was(rng):
    x = np.pad(rng.poisson(20, (100, 100)), 30)
    estimate = nm.denoise(x, noise="gaussian")
    assert not estimate[x == 0].any()
    assert estimate[30:-30, 30:-30].std() < 1
