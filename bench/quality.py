"""Denoising quality: the gain in dB over scikit-image's default `denoise_wavelet`, with sigma estimated by both."""

import functools

import numpy as np
import pywt
from skimage import color, data
from skimage.restoration import denoise_wavelet

import fastnmm as nm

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
def grey_gains(part):
    names = "camera", "astronaut", "coins", "brick", "grass", "moon", "text", "ascent"
    return [gain(grey(name)[:part, :part], sigma) for name in names for sigma in NOISES]


def colour_gain(part):
    return np.mean(
        [
            gain(picture(name)[:part, :part], sigma, channel_axis=-1)
            for name in ("astronaut", "chelsea")
            for sigma in NOISES
        ]
    )


def signal_gain(n, part):
    signals = [pywt.data.demo_signal(name, part or n) for name in SIGNALS]
    return np.mean([gain(7 * signal / signal.std(), 1, seed) for signal in signals for seed in range(10)])


def shapes():
    """Smooth blobs and a wave, with a ball, a box and a rod that have sharp edges."""
    z, y, x = np.meshgrid(*[np.linspace(-1, 1, 128)] * 3, indexing="ij", sparse=True)
    volume = 60 + 25 * np.sin(4 * x + 3 * y - 2 * z) + 90 * np.exp(-((x + 0.4) ** 2 + (y - 0.4) ** 2 + z**2) / 0.08)
    volume += 80 * ((x - 0.3) ** 2 + (y + 0.2) ** 2 + (z - 0.1) ** 2 < 0.16)
    volume += 50 * ((abs(x + 0.45) < 0.25) & (abs(y + 0.5) < 0.3) & (abs(z + 0.4) < 0.35))
    return volume + 70 * ((x - z / 2) ** 2 + (y - 0.65) ** 2 < 0.01)


def volume_gain(part):
    return np.mean([gain(shapes()[:part, :part, :part], sigma) for sigma in NOISES])


def gain_over_slices(part):
    truth = shapes()[:part, :part, :part]
    x = noisy(truth, 25)
    return decibels(truth, nm.denoise(x), nm.denoise(x, axes=(1, 2)))


def overstated_gain(part):
    truth = grey("camera")[:part, :part]
    x = noisy(truth, 25)
    return decibels(truth, nm.denoise(x, 50), x)


# The data, its floor and goal, and a function of how much of each axis to use.
ROWS = [
    ("grey: 8 images at 3 noise levels, mean", 2.8, 3.7, lambda part: np.mean(grey_gains(part))),
    ("the worst of those 24", 0.8, 1.5, lambda part: min(grey_gains(part))),
    ("colour: 2 images at 3 noise levels, mean", 3.8, 5.5, colour_gain),
    ("5 signals of 2048 samples, mean", 6.0, 7.5, functools.partial(signal_gain, 2048)),
    ("the same of 16384 samples", 7.8, 10, functools.partial(signal_gain, 16384)),
    ("a 128³ volume at 3 noise levels, mean", 2.5, 5, volume_gain),
    ("the volume at noise 25, over our own slice by slice", 0, None, gain_over_slices),
    ("camera at noise 25 with sigma given as 50, over the noisy input", 3, 8, overstated_gain),
]
