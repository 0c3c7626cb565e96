"""Noise that shows as a plateau, and steady signals that must not be taken for one."""

import numpy as np
import pytest
import pywt
from scipy import ndimage, signal

import fastnmm as nm
from tests.denoise.noise.simulated import HARM, LINE_NOISES, autoregressive_noise, blurred_noise, gain, zero_filled

pytestmark = pytest.mark.filterwarnings("ignore:nothing was removed")


def pulse_wave(length, period):
    """Return smooth beats that never pause, at a rate that wanders."""
    time = np.arange(length) / period
    phase = 2 * np.pi * (time + 0.06 * np.sin(time))
    wave = np.exp(3 * np.cos(phase)) + 0.45 * np.exp(1.5 + 1.5 * np.cos(phase - 1.9))
    return wave / wave.std()


@pytest.mark.parametrize("noise", ["white", "anti-aliased", "low-passed", "AR(1) 0.3"])
def test_filtered_white_noise_gains_nearly_as_much_as_with_a_sample(rng, noise):
    truth = pulse_wave(20_000, 250)
    x, quiet = truth + LINE_NOISES[noise](rng, truth.size) / 5, LINE_NOISES[noise](rng, 2**15) / 5
    denoiser = nm.fit_denoiser(x)
    assert denoiser.sigma == pytest.approx(0.2, rel=0.12)
    assert gain(x, denoiser(x), truth) > 0.75 * gain(x, nm.denoise(x, noise_sample=quiet), truth) > 4


@pytest.mark.parametrize("period", [40, 100, 250])
def test_correlated_noise_without_pauses_is_no_more_than_the_plateau(rng, period):
    truth = pulse_wave(20_000, period)
    x = truth + autoregressive_noise(rng, truth.size, 0.3) / 5
    denoiser = nm.fit_denoiser(x, noise="correlated")
    assert denoiser.sigma == pytest.approx(0.2, rel=0.2)
    assert gain(x, denoiser(x), truth) > 3


def test_pauses_show_correlated_noise_however_steep(rng):
    truth = 10 * np.sin(np.arange(40_000) / 9) * (np.arange(40_000) % 8000 < 3000)
    x = truth + autoregressive_noise(rng, truth.size, 0.95)
    assert gain(x, nm.denoise(x, noise="correlated"), truth) > 5


@pytest.mark.parametrize("noise", LINE_NOISES)
@pytest.mark.parametrize("band", [(0.02, 0.1), (0.1, 0.3), (0.2, 0.6)], ids=str)
def test_a_steady_signal_in_a_band_is_not_noise(rng, band, noise):
    """As a seismogram is, on the swell of the ocean."""
    truth = signal.sosfilt(signal.butter(2, band, "bandpass", output="sos"), rng.standard_normal(30_000))
    truth = truth / truth.std() + 3 * np.sin(np.arange(truth.size) / 90)
    x = truth + LINE_NOISES[noise](rng, truth.size) / 5
    assert gain(x, nm.denoise(x), truth) > -HARM


@pytest.mark.parametrize("mains", [50, 60])
@pytest.mark.parametrize("height", [1, 3, 12])
def test_a_hum_does_not_hide_white_noise(rng, mains, height):
    heart = signal.resample_poly(np.tile(pywt.data.ecg(), 20), 3, 2) / 8
    truth = heart + height * np.sin(2 * np.pi * mains / 360 * np.arange(heart.size))
    x = truth + rng.standard_normal(truth.size)
    denoiser = nm.fit_denoiser(x)
    assert denoiser.sigma == pytest.approx(1, rel=0.1)
    assert gain(x, denoiser(x), truth) > 5


def test_each_lead_has_its_plateau(rng):
    truth = pulse_wave(20_000, 250)[:, None] * [1, -0.6, 0.3]
    x = truth + np.column_stack([sigma * LINE_NOISES["anti-aliased"](rng, len(truth)) for sigma in (0.1, 0.2, 0.1)])
    denoiser = nm.fit_denoiser(x, channel_axis=1)
    assert denoiser.sigma == pytest.approx([0.1, 0.2, 0.1], rel=0.12)
    assert gain(x, denoiser(x), truth) > gain(x, nm.denoise(x, axes=0), truth) > 8


@pytest.mark.parametrize("shape", [(256, 256), (64, 64, 64)], ids=str)
def test_a_masked_scan_with_zero_filled_k_space_shows_its_noise(rng, shape):
    mask = np.linalg.norm(np.indices(shape) - shape[0] / 2, axis=0) < 0.4 * shape[0]
    tissue = 100 + 30 * ndimage.gaussian_filter(np.sign(blurred_noise(rng, shape, 4)), 1)
    x, truth = (mask * part for part in zero_filled(rng, tissue, 6, kept=0.8))
    denoiser = nm.fit_denoiser(x)
    assert denoiser.sigma == pytest.approx(6, rel=0.15)
    assert gain(x, denoiser(x), truth) > 3
