"""Denoising quality: the gain in dB over scikit-image's default `denoise_wavelet`, with sigma estimated by both."""

import functools

import numpy as np
import pywt
from skimage import color, data
from skimage.restoration import denoise_wavelet

import fastnmm as nm
from bench.table import figure

NOISES = 10, 25, 50
SIGNALS = "Blocks", "Bumps", "HeaviSine", "Doppler", "Piece-Regular"


def picture(name):
    return (pywt.data.ascent() if name == "ascent" else getattr(data, name)()).astype(float)


def grey(name):
    image = picture(name)
    return color.rgb2gray(image) if image.ndim == 3 else image


def noisy(truth, sigma, seed=0):
    return truth + sigma * np.random.default_rng(seed).standard_normal(truth.shape)


def decibels(truth, ours, theirs):
    return 10 * np.log10(np.mean((theirs - truth) ** 2) / np.mean((ours - truth) ** 2))


def gain(truth, sigma, seed=0, **options):
    x = noisy(truth, sigma, seed)
    return decibels(truth, nm.denoise(x, **options), denoise_wavelet(x, **options))


@functools.cache
def grey_gains():
    names = "camera", "astronaut", "coins", "brick", "grass", "moon", "text", "ascent"
    return [gain(grey(name), sigma) for name in names for sigma in NOISES]


def colour_gain():
    return np.mean(
        [gain(picture(name), sigma, channel_axis=-1) for name in ("astronaut", "chelsea") for sigma in NOISES]
    )


def signal_gain(n):
    signals = [pywt.data.demo_signal(name, n) for name in SIGNALS]
    return np.mean([gain(7 * signal / signal.std(), 1, seed) for signal in signals for seed in range(10)])


def shapes():
    """Smooth blobs and a wave, with a ball, a box and a rod that have sharp edges."""
    z, y, x = np.meshgrid(*[np.linspace(-1, 1, 128)] * 3, indexing="ij", sparse=True)
    volume = 60 + 25 * np.sin(4 * x + 3 * y - 2 * z) + 90 * np.exp(-((x + 0.4) ** 2 + (y - 0.4) ** 2 + z**2) / 0.08)
    volume += 80 * ((x - 0.3) ** 2 + (y + 0.2) ** 2 + (z - 0.1) ** 2 < 0.16)
    volume += 50 * ((abs(x + 0.45) < 0.25) & (abs(y + 0.5) < 0.3) & (abs(z + 0.4) < 0.35))
    return volume + 70 * ((x - z / 2) ** 2 + (y - 0.65) ** 2 < 0.01)


def volume_gain():
    return np.mean([gain(shapes(), sigma) for sigma in NOISES])


def gain_over_slices():
    truth = shapes()
    x = noisy(truth, 25)
    return decibels(truth, nm.denoise(x), nm.denoise(x, axes=(1, 2)))


def overstated_gain():
    truth = grey("camera")
    x = noisy(truth, 25)
    return decibels(truth, nm.denoise(x, 50), x)


TABLE = "denoising white noise"
figure(TABLE, "grey: 8 images at 3 noise levels, mean", floor=2.8, goal=3.7)(lambda: np.mean(grey_gains()))
figure(TABLE, "the worst of those 24", floor=0.8, goal=1.5)(lambda: min(grey_gains()))
figure(TABLE, "colour: 2 images at 3 noise levels, mean", floor=3.8, goal=5.5)(colour_gain)
figure(TABLE, "5 signals of 2048 samples, mean", floor=6.0, goal=7.5)(functools.partial(signal_gain, 2048))
figure(TABLE, "the same of 16384 samples", floor=7.8, goal=10)(functools.partial(signal_gain, 16384))
figure(TABLE, "a 128³ volume at 3 noise levels, mean", floor=2.5, goal=5)(volume_gain)
figure(TABLE, "the volume at noise 25, over our own slice by slice", floor=0)(gain_over_slices)
figure(TABLE, "camera at noise 25 with sigma given as 50, over the noisy input", floor=3, goal=8)(overstated_gain)
