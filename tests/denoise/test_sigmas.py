"""What users can say of the noise."""

import pickle

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from tests.denoise.test_denoise import CAMERA, COLOUR, DOPPLER, error, every_method, noisy

FACE = CAMERA[80:208, 180:340]


def ramp_of_sigmas(shape):
    return np.broadcast_to(np.geomspace(2, 60, shape[-1]), shape).copy()


@pytest.mark.parametrize("truth", [10 * DOPPLER, CAMERA, np.stack([FACE[:48, at : at + 64] for at in range(24)])])
def test_a_map_beats_any_one_sigma(rng, truth):
    sigma = ramp_of_sigmas(truth.shape)
    x = noisy(rng, truth, sigma)
    assert error(nm.denoise(x, sigma), truth) < min(error(nm.denoise(x, one), truth) for one in (15, 25, 40)) - 1


@pytest.mark.parametrize(("truth", "options"), [(CAMERA, {}), (COLOUR, {"channel_axis": 2})])
def test_the_error_is_known_under_a_map_that_fits(rng, truth, options):
    sigma = rng.uniform(5, 40, truth.shape[:2])
    x = noisy(rng, truth, sigma.reshape(*sigma.shape, *truth.shape[2:] and [1]))
    denoiser = nm.fit_denoiser(x, sigma, **options)
    assert denoiser.mse == pytest.approx(np.mean((denoiser(x) - truth) ** 2), rel=0.2)
    assert_allclose(denoiser.sigma, 22.5, rtol=0.1)
    assert nm.fit_denoiser(x, 0.7 * sigma, **options).mse is None


def test_a_map_can_leave_samples_and_make_gaps(rng):
    sigma = np.full(FACE.shape, 20.0)
    sigma[:, :30] = 0
    x = noisy(rng, FACE, sigma)
    with_gaps = x.copy()
    with_gaps[50:60, 50:60] = with_gaps[90, 90] = np.nan
    x[50:60, 50:60] = x[90, 90] = -500
    sigma[50:60, 50:60], sigma[90, 90] = np.inf, np.nan

    estimate = nm.denoise(x, sigma)
    assert_array_equal(estimate[:, :30], x[:, :30])
    assert_array_equal(estimate, np.nan_to_num(nm.denoise(with_gaps, sigma), nan=-500))
    assert_array_equal(estimate, nm.denoise(x, np.ma.masked_equal(np.nan_to_num(sigma, nan=7, posinf=7), 7)))
    assert error(estimate, FACE, sigma == 20) < error(x, FACE, sigma == 20) - 5
    for nothing in 0.0, np.nan:
        assert_array_equal(nm.denoise(x, np.full(x.shape, nothing)), x)


@every_method
def test_an_even_map_is_one_sigma(rng, method):
    x = noisy(rng, FACE, 20)
    assert_array_equal(nm.denoise(x, np.full(x.shape, 20), method=method), nm.denoise(x, 20, method=method))


def test_a_denoiser_carries_its_map(rng):
    sigma = ramp_of_sigmas(FACE.shape)
    denoiser = pickle.loads(pickle.dumps(nm.fit_denoiser(noisy(rng, FACE, sigma), sigma)))
    frames = noisy(rng, np.stack([FACE] * 5), sigma)
    assert error(denoiser(frames), FACE) < error(frames, FACE) - 6
    assert_array_equal(denoiser(frames)[3], denoiser(frames[3]))
    with pytest.raises(ValueError, match="map of sigmas"):
        denoiser(frames[0, :100])


def test_plain_sequences(rng):
    x = noisy(rng, np.stack([COLOUR[:40, :50]] * 5), 8)
    options = {"axes": (1, 2), "channel_axis": 3}
    for sigma, shape in ([8, 7, 9], (1, 1, 1, 3)), ([8, 7, 9, 6, 5], (5, 1, 1, 1)), ([8], (1, 1, 1, 1)):
        assert_array_equal(nm.denoise(x, sigma, **options), nm.denoise(x, np.reshape(sigma, shape), **options))
    assert_array_equal(nm.fit_denoiser(x[0], [8, 7, 9], channel_axis=-1).sigma, [8, 7, 9])
    with pytest.raises(ValueError, match="more than one way"):
        nm.denoise(x[:3], [8, 7, 9], **options)
    with pytest.raises(ValueError, match="not one for each channel or signal"):
        nm.denoise(x, [8, 7], **options)
    with pytest.raises(ValueError, match="at least 0"):
        nm.denoise(x, np.where(x > 200, -1, 8), **options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((300,), {}),
        ((80, 80), {"axes": 1}),
        ((3, 20, 3, 20), {"axes": (1, 3), "channel_axis": 0}),
        ((2, 1, 40, 4), {"axes": 2}),
        ((0, 40), {"axes": 1}),
    ],
)
def test_a_denoisers_sigma_can_be_given_back(rng, shape, options):
    x = rng.standard_normal(shape)
    sigma = nm.fit_denoiser(x, **options).sigma
    assert_array_equal(nm.fit_denoiser(x, sigma, **options).sigma, sigma)


@every_method
@pytest.mark.parametrize("sigma", [5, 20, 27, 50, 1e4])
def test_a_sigma_that_does_not_fit_gives_no_error(rng, method, sigma):
    assert nm.fit_denoiser(noisy(rng, CAMERA[:256], 25), sigma, method=method).mse is None


def test_the_error_is_never_negative(rng):
    errors = [nm.fit_denoiser(rng.standard_normal(500), 1).mse for _ in range(20)]
    assert None in errors
    assert min(mse for mse in errors if mse is not None) >= 0


def test_a_denoiser_goes_by_the_names_of_dimensions(rng):
    array = xr.DataArray(noisy(rng, np.stack([DOPPLER[:500]] * 6), 1), dims=("site", "time"))
    denoiser = nm.fit_denoiser(array, axes="time")
    xr.testing.assert_identical(denoiser(array.T), denoiser(array).T)
