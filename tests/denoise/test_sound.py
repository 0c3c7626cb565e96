"""Local cosines, and how SURE mixes them with the wavelets."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage, signal

import fastnmm as nm
from fastnmm._denoise.methods import cosines, surelet
from fastnmm._engine.tiles import whole_box
from fastnmm._kernels.formulas.gates import KNEES
from fastnmm._kernels.formulas.programs import GateInput
from tests.denoise.scenes import assert_same_however_held, decibels, hum, voice
from tests.denoise.test_denoise import noisy

HOP = 128
VOICE = voice(100_000)


def plain_removal(x, variance, mixes):
    """Return what one mix of the gates removes, by SciPy's short-time Fourier transform."""
    window = signal.windows.cosine(2 * HOP)
    transform = signal.ShortTimeFFT(window, HOP, 1)
    spectra = transform.stft(np.pad(x, 3 * HOP, "symmetric"))
    energy = ndimage.uniform_filter1d(np.abs(spectra) ** 2, 3, axis=1) / (2 * HOP * variance[:, None])
    share = sum(mix / (1 + (energy / knee) ** 4) for mix, knee in zip(mixes, KNEES, strict=True))
    return transform.istft(spectra * share)[3 * HOP :][: len(x)]


def as_row(x):
    return GateInput(x.reshape(1, 1, 1, -1), whole_box((1, 1, len(x))), np.ones(1), np.zeros(1))


def autoregressive(rng, length, correlation):
    """Return such noise, and what it gives each coefficient."""

    def power(count):
        return 1 / np.abs(1 - correlation * np.exp(1j * np.pi * (np.arange(count)[None] + 0.5) / count)) ** 2

    noise = signal.lfilter([1], [1, -correlation], rng.standard_normal(length))
    return noise, cosines.frame_noise(SimpleNamespace(power=power, scale=np.ones(1), local=None), HOP)


@pytest.mark.parametrize("length", [5000, 40 * HOP])
def test_the_cosines_match_plain_scipy(rng, length):
    noise, known = autoregressive(rng, length, 0.7)
    x, mixes = 5 * VOICE[:length] + noise, (0.2, 0.5, 0.3)
    ours = np.zeros((1, 1, 1, length))
    cosines.add_removed(as_row(x), np.zeros(1), HOP, known.variance, np.tile(mixes, (1, cosines.BANDS, 1)), ours)
    assert_allclose(ours.ravel(), plain_removal(x, known.variance[0], mixes), atol=1e-6)


@pytest.mark.parametrize("correlation", [0, 0.9, -0.6])
@pytest.mark.parametrize("gate", range(3))
def test_the_divergence_is_the_derivative_along_the_noise(rng, correlation, gate):
    noise, known = autoregressive(rng, VOICE.size, correlation)
    probe, _ = autoregressive(rng, VOICE.size, correlation)
    x = 3 * VOICE + noise
    up, down = (plain_removal(x + step * probe, known.variance[0], np.eye(3)[gate]) for step in (1e-4, -1e-4))
    divergence = cosines.moments(np.zeros(1), known, as_row(x)).divergences[:, gate].sum()
    assert divergence == pytest.approx(probe @ (up - down) / 2e-4, rel=0.04)


@pytest.mark.parametrize("channels", [1, 2])
def test_a_voice_gains_from_cosines_and_its_error_is_known(rng, channels):
    truth = VOICE[:, None] * [1, 0.5][:channels]
    x = noisy(rng, truth, 1)
    denoiser = nm.fit_denoiser(x, 1, channel_axis=1)
    assert decibels(x, denoiser(x), truth) > decibels(x, nm.denoise(x, 1, channel_axis=1, levels=10), truth) + 1
    assert denoiser.mse == pytest.approx(np.mean((denoiser(x) - truth) ** 2), abs=0.01)


def test_steps_lose_nothing_to_cosines(rng):
    truth = np.repeat(5 * rng.standard_normal(100), 500)
    x = noisy(rng, truth, 1)
    assert decibels(x, nm.denoise(x), truth) > decibels(x, nm.denoise(x, levels=10), truth) - 0.1 > 15


@pytest.mark.parametrize("mains", [50, 60])
def test_a_hum_goes_and_the_voice_stays(rng, mains):
    x = VOICE + hum(rng, VOICE.size, mains)
    estimate = nm.denoise(x, noise_sample=hum(rng, 50_000, mains))
    assert decibels(x, estimate, VOICE) > 12
    assert abs((x - estimate) @ VOICE) < 0.06 * VOICE @ VOICE


def test_an_offset_gaps_and_a_map_of_sigmas_leave_the_cosines_their_gain(rng):
    sigma = np.geomspace(0.3, 3, VOICE.size)
    x = noisy(rng, VOICE, sigma)
    x[20_000:23_000] = np.nan
    gain = decibels(x, nm.denoise(x, sigma), VOICE)
    assert gain > decibels(x, nm.denoise(x, sigma, levels=10), VOICE) + 1
    assert decibels(x, nm.denoise(np.float32(x + 1e4), sigma) - 1e4, VOICE) > gain - 0.1


def test_tiles_leave_no_seams(rng, monkeypatch):
    x = noisy(rng, VOICE, 1)
    denoiser = nm.fit_denoiser(x)
    expected = denoiser(x)
    monkeypatch.setitem(surelet.TILE, 1, (1, 1, 17_000))
    assert_allclose(denoiser(x), expected, atol=1e-10)


def test_sound_however_it_is_held(rng):
    x = np.float32(noisy(rng, voice(200_001), 1))
    x[70_000:70_100] = np.nan
    assert_same_however_held(x)


def test_each_sound_of_a_batch_is_as_if_alone(rng):
    batch = noisy(rng, np.stack([VOICE[:8192], np.repeat(rng.standard_normal(16), 512), np.zeros(8192)]), 0.3)
    for together, x in zip(nm.denoise(batch, axes=1), batch, strict=True):
        assert_allclose(together, nm.denoise(x), atol=1e-12)
