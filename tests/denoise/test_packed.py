"""Complex data and raw Bayer mosaics."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from skimage import data

import fastnmm as nm
from tests.denoise.scenes import assert_same_however_held, decibels, mosaic
from tests.denoise.test_denoise import CAMERA, COLOUR, every_method, noisy

PHASED = CAMERA[:200, 100:300] * np.exp(1j * (1 + np.arange(200) / 40))


def with_complex_noise(rng, truth, sigma):
    return noisy(rng, truth.real, sigma) + 1j * noisy(rng, truth.imag, sigma)


@every_method
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128, ">c16"])
def test_complex_data_is_two_channels(rng, method, dtype):
    x = with_complex_noise(rng, PHASED, 20).astype(dtype)
    estimate = nm.denoise(x, method=method)
    parts = nm.denoise(np.stack([x.real, x.imag]), channel_axis=0, method=method)
    assert_array_equal(estimate, parts[0] + 1j * parts[1], strict=True)
    assert decibels(x, estimate, PHASED) > 4


def test_sigma_is_that_of_each_part_and_the_error_that_of_both(rng):
    truth = np.stack([PHASED, 1j * PHASED.T], axis=2)
    x = with_complex_noise(rng, truth, np.array([10, 20]))
    assert_allclose(nm.fit_denoiser(x, channel_axis=2).sigma, [10, 20], rtol=0.05)
    denoiser = nm.fit_denoiser(x, [10, 20], channel_axis=2)
    assert denoiser.mse == pytest.approx(np.mean(np.abs(denoiser(x) - truth) ** 2), rel=0.15)


def test_complex_gaps_maps_samples_and_labels(rng):
    sigma = rng.uniform(5, 40, PHASED.shape)
    x = with_complex_noise(rng, PHASED, sigma)
    x[5, 5], x[9, 9] = complex(np.nan, 3), complex(7, np.inf)
    estimate = nm.denoise(xr.DataArray(x), sigma).to_numpy()
    assert (estimate[5, 5].imag, estimate[9, 9].real, np.count_nonzero(~np.isfinite(estimate))) == (3, 7, 2)
    assert decibels(x[10:], estimate[10:], PHASED[10:]) > 9
    sample = with_complex_noise(rng, np.zeros((100, 100)), 25)
    assert nm.fit_denoiser(x, noise_sample=sample).sigma == pytest.approx(25, rel=0.05)


def test_real_and_complex_are_not_mixed(rng):
    x = with_complex_noise(rng, PHASED, 20)
    for fitted, given in (x, x.real), (x.real, x):
        with pytest.raises(TypeError, match="fitted on"):
            nm.fit_denoiser(fitted)(given)
        with pytest.raises(TypeError, match="noise_sample must be"):
            nm.denoise(fitted, noise_sample=given)
    with pytest.raises(TypeError, match="sigma must be real"):
        nm.denoise(x, np.ones_like(x))
    with pytest.raises((TypeError, ValueError), match="out"):
        nm.denoise(x, out=np.empty(x.shape))


@every_method
@pytest.mark.parametrize("corner", [(0, 0), (0, 1), (1, 1)])
def test_a_mosaic_is_four_channels(rng, method, corner):
    x = noisy(rng, mosaic(COLOUR)[corner[0] :, corner[1] :][:250, :250], 15)
    phases = [np.s_[down::2, across::2] for down in (0, 1) for across in (0, 1)]
    apart = nm.denoise(np.stack([x[phase] for phase in phases]), channel_axis=0, method=method)
    estimate = nm.denoise(x, method=method)
    assert_array_equal([estimate[phase] for phase in phases], apart)


@pytest.mark.parametrize("known", [{}, {"sigma": 15}, {"sigma": np.geomspace(14, 16, 255)[None]}, "sample"])
def test_a_mosaic_of_odd_size_gains_to_its_edges(rng, known):
    truth = mosaic(COLOUR)[:201, :255]
    x = noisy(rng, truth, 15)
    options = {"noise_sample": 15 * rng.standard_normal((99, 99))} if known == "sample" else known
    denoiser = nm.fit_denoiser(x, **options)
    assert denoiser.sigma == pytest.approx(15, rel=0.1)
    for part, least in (np.s_[:], 5), (np.s_[-1], 2), (np.s_[:, -1], 2):
        assert decibels(x[part], denoiser(x)[part], truth[part]) > least


@pytest.mark.parametrize("name", ["camera", "brick", "grass", "text", "checkerboard", "columns", "doubled"])
@pytest.mark.parametrize("sigma", [1, 25])
def test_other_pictures_are_not_mosaics(rng, name, sigma):
    made = {"columns": CAMERA + 30 * (np.arange(512) % 2), "doubled": np.kron(CAMERA[:200, :200], np.ones((2, 2)))}
    x = noisy(rng, made[name] if name in made else getattr(data, name)(), sigma)
    assert nm.fit_denoiser(x, sigma)._pipeline.packing.parts == 1


@pytest.mark.parametrize("kind", ["complex", "mosaic", "mosaics", "mostly empty mosaic"])
def test_packed_data_however_it_is_held(rng, kind):
    truth = mosaic(np.tile(COLOUR, (3, 5, 1)))[:601, :1101]
    x = np.float32(noisy(rng, truth, 15))
    x[100:120, 500:560] = np.nan
    if kind == "complex":
        x = x[:300, :700] + 1j * x[300:600, :700]
    if kind == "mosaics":
        x = np.stack([x[:91, at : at + 80] for at in (100, 200, 400)])
    if kind == "mostly empty mosaic":
        x = np.pad(x[:301, :401], [(0, 900), (0, 900)])
    options = {"axes": (-2, -1)}
    assert nm.fit_denoiser(x, **options)._pipeline.packing.parts == (2 if kind == "complex" else 4)
    assert_same_however_held(x, **options)
