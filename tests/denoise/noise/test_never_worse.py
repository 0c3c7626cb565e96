"""With default arguments, the result is no further from the truth than the input, whatever the signal and the noise."""

import zlib

import numpy as np
import pytest
import pywt
from scipy import ndimage
from skimage import data

import fastnmm as nm
from tests.denoise.noise.simulated import blurred_noise, gain

# Where a signal fills every band there is nothing to gain, and chance may then cost this much, in dB.
CHANCE = 0.25
SHAPES = (1000,), (8192,), (96, 128), (32, 32, 32)


def phase(rng, shape):
    return 2 * np.pi * np.tensordot(rng.uniform(0.02, 0.49, len(shape)), np.indices(shape), 1) + rng.uniform(0, 7)


def power_law(rng, shape, exponent):
    radius = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"), axis=0)
    radius.flat[0] = np.inf
    return np.fft.ifftn(np.fft.fftn(rng.standard_normal(shape)) * radius ** (-exponent / 2)).real


def cycles(rng, shape):
    return np.indices(shape).sum(axis=0) / rng.uniform(6, 40)


def steps(rng, shape):
    side = rng.integers(4, 20)
    return rng.standard_normal(np.floor_divide(shape, side) + 1)[tuple(np.indices(shape) // side)]


SIGNALS = {
    "tone": lambda rng, shape: np.sin(phase(rng, shape)),
    "chord": lambda rng, shape: sum(np.sin(phase(rng, shape)) for _ in range(4)),
    "swelling tone": lambda rng, shape: np.linspace(0, 1, shape[-1]) * (2 + np.sin(phase(rng, shape))),
    "chirp": lambda rng, shape: np.sin(np.pi * (np.indices(shape) ** 2).sum(axis=0) / (3 * max(shape))),
    "square wave": lambda rng, shape: np.floor(2 * cycles(rng, shape)) % 2,
    "sawtooth": lambda rng, shape: cycles(rng, shape) % 1,
    "chequers": lambda rng, shape: (np.indices(shape) // rng.integers(1, 6)).sum(axis=0) % 2.0,
    "steps": steps,
    "ramp": lambda rng, shape: cycles(rng, shape),
    "slow wave": lambda rng, shape: np.sin(cycles(rng, shape) / 2),
    "walk": lambda rng, shape: np.cumsum(rng.standard_normal(shape), axis=-1),
    "rough terrain": lambda rng, shape: power_law(rng, shape, 2),
    "smooth terrain": lambda rng, shape: power_law(rng, shape, 3.5),
    "blurred terrain": lambda rng, shape: ndimage.gaussian_filter(power_law(rng, shape, 2), 1),
    "texture": lambda rng, shape: blurred_noise(rng, shape, rng.uniform(0.7, 2)),
    "spikes": lambda rng, shape: (rng.random(shape) < 0.05) * 1.0,
    "spikes of any height": lambda rng, shape: (rng.random(shape) < 0.1) * rng.standard_normal(shape),
}

NOISES = {
    "normal": lambda rng, truth: rng.standard_normal(truth.shape),
    "uniform": lambda rng, truth: rng.uniform(-1, 1, truth.shape),
    "heavy-tailed": lambda rng, truth: rng.standard_t(4, truth.shape),
    "growing": lambda rng, truth: np.sqrt(0.2 + truth - truth.min()) * rng.standard_normal(truth.shape),
    "blurred": lambda rng, truth: blurred_noise(rng, truth.shape, 0.8),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", SIGNALS)
def test_no_signal_is_made_worse(kind, shape):
    rng = np.random.default_rng(zlib.crc32(f"{kind} {shape}".encode()))
    gains = {}
    for name, draw in NOISES.items():
        for level in 0.001, 0.03, 0.3, 2:
            truth = SIGNALS[kind](rng, shape)
            truth /= truth.std()
            noise = draw(rng, truth)
            x = truth + level * noise / noise.std()
            gains[name, level] = gain(x, nm.denoise(x), truth)
    losses = {case: round(float(found), 2) for case, found in gains.items() if found < -CHANCE}
    assert losses == {}
    assert gains["normal", 2] > 1  # so leaving everything alone would not pass


def gains_over_seeds(kind, shape, noise, level, seeds=12):
    found = []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        truth = SIGNALS[kind](rng, shape)
        truth /= truth.std()
        draws = NOISES[noise](rng, truth)
        x = truth + level * draws / draws.std()
        found.append(gain(x, nm.denoise(x), truth))
    return found


@pytest.mark.parametrize("length", [128, 256, 512])
@pytest.mark.parametrize("kind", ["tone", "chord", "square wave", "sawtooth", "chequers", "texture", "walk"])
def test_short_lines_are_not_made_worse(kind, length):
    for level in 0.01, 0.3, 0.6:
        assert min(gains_over_seeds(kind, (length,), "normal", level)) > -CHANCE


@pytest.mark.parametrize("shape", [(32,), (64,), (6, 6), (12, 12), (5, 100), (8, 8, 8), (15, 15, 30)], ids=str)
@pytest.mark.parametrize("kind", ["tone", "chord", "chequers"])
def test_a_small_clear_pattern_is_not_taken_for_noise(kind, shape):
    assert min(gains_over_seeds(kind, shape, "normal", 0.01)) > -CHANCE


@pytest.mark.parametrize("shape", [(8, 4000), (5, 96, 96)], ids=str)
@pytest.mark.parametrize("kind", ["texture", "smooth terrain", "blurred terrain"])
def test_a_thin_slice_of_a_field_is_not_taken_for_noise(kind, shape):
    assert min(gains_over_seeds(kind, shape, "normal", 0.01, seeds=6)) > -CHANCE


@pytest.mark.parametrize("side", [64, 128, 256])
@pytest.mark.parametrize("sigma", [0.5, 2])
def test_wall_to_wall_grass_is_not_taken_for_noise(rng, side, sigma):
    crops = data.grass().astype(float).reshape(512 // side, side, -1, side).swapaxes(1, 2).reshape(-1, side, side)
    x = crops + sigma * rng.standard_normal(crops.shape)
    assert min(map(gain, x, nm.denoise(x, axes=(1, 2)), crops)) > -CHANCE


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
    assert min(gains_over_seeds(kind, shape, "blurred", level)) > -CHANCE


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
    assert gain(x, denoiser(x), truth) > -CHANCE


@pytest.mark.parametrize("shape", [(500,), (8192,), (128, 128)], ids=str)
@pytest.mark.parametrize("kind", [kind for kind in SIGNALS if kind != "chirp"])  # which is white, if most of it is lost
def test_no_signal_with_scattered_gaps_is_made_worse(kind, shape):
    rng = np.random.default_rng(zlib.crc32(f"{kind} {shape} with gaps".encode()))
    gains = {}
    for missing in 0.02, 0.1, 0.5, 0.8:
        for level in 0.001, 0.03, 2:
            truth = SIGNALS[kind](rng, shape)
            truth /= truth.std()
            x = np.where(rng.random(shape) < missing, np.nan, truth + level * rng.standard_normal(shape))
            gains[missing, level] = gain(x, nm.denoise(x), truth)
    assert {case: round(float(found), 2) for case, found in gains.items() if found < -CHANCE} == {}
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
    assert gain(x, estimate, truth) > -CHANCE
    assert estimate.min() >= 0
