"""With default arguments, the result is no further from the truth than the input, whatever the signal and the noise."""

import itertools
import zlib

import numpy as np
import pytest
import pywt
from scipy import ndimage
from skimage import data

import fastnmm as nm
from tests.denoise.noise import simulated
from tests.denoise.noise.simulated import HARM, NOISES, SIGNALS, gain, simulate

pytestmark = pytest.mark.filterwarnings("ignore:nothing was removed")
every_seed = pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
SHAPES = (1000,), (8192,), (96, 128), (32, 32, 32)


@every_seed
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", SIGNALS)
def test_no_signal_is_made_worse(kind, shape, seed):
    rng = np.random.default_rng(seed + zlib.crc32(f"{kind} {shape}".encode()))
    gains = {}
    for name in NOISES:
        for level in 0.001, 0.03, 0.3, 2:
            x, truth = simulate(rng, kind, shape, name, level)
            gains[name, level] = gain(x, nm.denoise(x), truth)
    losses = {case: round(float(found), 2) for case, found in gains.items() if found < -HARM}
    assert losses == {}
    assert gains["normal", 2] > 1  # so leaving everything alone would not pass


def gains_over_seeds(kind, shape, noise, level, seeds=12):
    found = []
    for seed in range(seeds):
        x, truth = simulate(np.random.default_rng(seed), kind, shape, noise, level)
        found.append(gain(x, nm.denoise(x), truth))
    return found


SHORT_LINES = "tone", "chord", "square wave", "sawtooth", "chequers", "texture", "walk"


@pytest.mark.parametrize("length", [128, 256, 512])
@pytest.mark.parametrize("kind", SHORT_LINES)
def test_short_lines_are_not_made_worse(kind, length):
    for level in 0.01, 0.3, 0.6:
        assert min(gains_over_seeds(kind, (length,), "normal", level)) > -HARM
    assert np.mean(gains_over_seeds(kind, (length,), "normal", 2)) > 1  # so leaving everything alone would not pass


def test_short_lines_seldom_pass_for_noise_by_chance(rng):
    gains = []
    for kind, length, level in itertools.product(SHORT_LINES, (128, 256, 512), (0.01, 0.3, 0.6)):
        x, truth = np.swapaxes([simulate(rng, kind, (length,), "normal", level) for _ in range(100)], 0, 1)
        gains += map(gain, x, nm.denoise(x, axes=1), truth)
    assert np.mean(np.less(gains, -HARM)) < 1 / 2000
    assert np.mean(gains) > 1


@pytest.mark.parametrize("shape", [(32,), (64,), (6, 6), (12, 12), (5, 100), (8, 8, 8), (15, 15, 30)], ids=str)
@pytest.mark.parametrize("kind", ["tone", "chord", "chequers"])
def test_a_small_clear_pattern_is_not_taken_for_noise(kind, shape):
    assert min(gains_over_seeds(kind, shape, "normal", 0.01)) > -HARM


@pytest.mark.parametrize("shape", [(8, 4000), (5, 96, 96)], ids=str)
@pytest.mark.parametrize("kind", ["texture", "smooth terrain", "blurred terrain"])
def test_a_thin_slice_of_a_field_is_not_taken_for_noise(kind, shape):
    assert min(gains_over_seeds(kind, shape, "normal", 0.01, seeds=6)) > -HARM


@pytest.mark.parametrize("side", [64, 128, 256])
@pytest.mark.parametrize("sigma", [0.5, 2])
def test_wall_to_wall_grass_is_not_taken_for_noise(rng, side, sigma):
    crops = data.grass().astype(float).reshape(512 // side, side, -1, side).swapaxes(1, 2).reshape(-1, side, side)
    x = crops + sigma * rng.standard_normal(crops.shape)
    assert min(map(gain, x, nm.denoise(x, axes=(1, 2)), crops)) > -HARM


@pytest.mark.parametrize(
    ("kind", "shape", "level"),
    [
        ("walk", (128, 128), 0.01),
        ("walk", (128, 128), 0.1),
        ("rough terrain", (128, 128), 0.3),
        ("blurred terrain", (256, 256), 0.003),
        ("spikes", (256, 256), 0.6),
    ],
    ids=str,
)
def test_a_pattern_under_correlated_noise_is_not_taken_for_it(kind, shape, level):
    assert min(gains_over_seeds(kind, shape, "blurred", level)) > -HARM


@pytest.mark.parametrize("noise", ["auto", "gaussian", "poisson-gaussian"])
def test_a_high_tone_is_not_taken_for_noise(rng, noise):
    truth = np.sin(2 * np.pi * 3000 / 8000 * np.arange(8000))
    x = truth + 0.001 * rng.standard_normal(8000)
    denoiser = nm.fit_denoiser(x, noise=noise)
    assert denoiser.sigma == pytest.approx(0.001, rel=0.15)
    assert gain(x, denoiser(x), truth) > 0


def test_hot_pixels_are_not_taken_for_noise(rng):
    truth = pywt.data.camera().astype(float)
    truth[rng.random(truth.shape) < 0.05] = 4095
    x = truth + 5 * rng.standard_normal(truth.shape)
    denoiser = nm.fit_denoiser(x)
    assert denoiser.sigma == pytest.approx(5, rel=0.5)  # no cell is clear, so some texture counts too
    assert gain(x, denoiser(x), truth) > 1


@pytest.mark.parametrize("missing", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("period", [2.7, 30 * 2 * np.pi])
def test_the_edges_of_gaps_are_not_taken_for_noise(rng, period, missing):
    truth = 100 * np.sin(2 * np.pi * np.arange(8192) / period)
    x = np.where(rng.random(8192) < missing, np.nan, truth + 0.1 * rng.standard_normal(8192))
    denoiser = nm.fit_denoiser(x)
    assert denoiser.sigma < 0.16
    assert gain(x, denoiser(x), truth) > -HARM


@every_seed
@pytest.mark.parametrize("shape", [(500,), (8192,), (128, 128)], ids=str)
@pytest.mark.parametrize("kind", SIGNALS)
def test_no_signal_with_scattered_gaps_is_made_worse(kind, shape, seed):
    rng = np.random.default_rng(seed + zlib.crc32(f"{kind} {shape} with gaps".encode()))
    gains = {}
    for missing in 0.02, 0.1, 0.5, 0.8:
        for level in 0.001, 0.03, 2:
            truth = SIGNALS[kind](rng, shape)
            truth /= truth.std()
            x = np.where(rng.random(shape) < missing, np.nan, truth + level * rng.standard_normal(shape))
            gains[missing, level] = gain(x, nm.denoise(x), truth)
    assert {case: round(float(found), 2) for case, found in gains.items() if found < -HARM} == {}
    assert gains[0.02, 2] > 1


@pytest.mark.parametrize("missing", [0.03, 0.1, 0.5, 0.8])
def test_a_photograph_with_scattered_gaps_is_still_denoised(rng, missing):
    truth = pywt.data.camera().astype(float)
    x = np.where(rng.random(truth.shape) < missing, np.nan, truth + 25 * rng.standard_normal(truth.shape))
    assert gain(x, nm.denoise(x), truth) > 4


@pytest.mark.parametrize("width", [0, 1.2])
@pytest.mark.parametrize("peak", [50, 1000])
def test_stars_on_black_keep_their_flux(rng, width, peak):
    centres = np.zeros((256, 256), bool)
    centres[8::24, 8::24] = rng.random((11, 11)) < 0.7
    stars = ndimage.gaussian_filter(centres * 1.0, width)
    truth = peak * stars / stars.max()
    x = rng.poisson(truth)
    estimate = nm.denoise(x, noise="poisson")
    assert estimate.sum() == pytest.approx(x.sum(), rel=0.002)
    apertures = ndimage.maximum_filter(centres, 9)
    assert estimate[apertures].sum() == pytest.approx(x.sum(), rel=0.02)
    assert gain(x, estimate, truth) > -HARM
    assert estimate.min() >= 0


@every_seed
@pytest.mark.parametrize("count", [1000, 4000, 15000])
def test_crowded_stars_are_not_correlated_noise(count, seed):
    rng = np.random.default_rng(seed)
    truth = simulated.stars(rng, count, 1)
    x = truth + rng.standard_normal(truth.shape)
    assert gain(x, nm.denoise(x), truth) >= max(gain(x, nm.denoise(x, noise="gaussian"), truth) - 0.05, 0)


@pytest.mark.parametrize("sigma", [0.01, 0.3])
def test_a_repeated_waveform_is_not_noise(rng, sigma):
    truth = np.tile(rng.standard_normal(200), 100)
    x = truth + sigma * rng.standard_normal(truth.size)
    denoiser = nm.fit_denoiser(x)
    assert denoiser.sigma == pytest.approx(sigma, rel=0.3)
    assert gain(x, denoiser(x), truth) > 0


@pytest.mark.parametrize("kind", ["spikes", "spikes of any height"])
def test_spikes_in_a_hundred_samples_are_not_noise(kind):
    for level in 0.01, 0.1:
        assert min(gains_over_seeds(kind, (100,), "normal", level, seeds=30)) > -HARM


def test_a_chord_is_held_to_the_level_that_prediction_shows(rng):
    x = np.array([simulate(rng, "chord", (128,), "normal", 0.6)[0] for _ in range(2000)])
    assert np.mean(nm.fit_denoiser(x, axes=1).sigma > 0.6 * 1.4) < 1 / 1000
