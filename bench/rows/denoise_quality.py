"""Denoising white noise: the gain in dB over scikit-image, with sigma estimated by both, and what "auto" costs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pywt
from skimage import color, data
from skimage.restoration import cycle_spin, denoise_wavelet

import fastnmm as nm
from bench.table import figure

NOISES = 10, 25, 50
FAINT_NOISE = 5  # where texture is most easily taken for correlated noise
GREY_PICTURES = "camera", "astronaut", "coins", "brick", "grass", "moon", "text", "ascent"
COLOUR_PICTURES = "astronaut", "chelsea"
SIGNALS = "Blocks", "Bumps", "HeaviSine", "Doppler", "Piece-Regular"


@functools.cache
def picture(name):
    return (pywt.data.ascent() if name == "ascent" else getattr(data, name)()).astype(float)


def grey(name):
    image = picture(name)
    return color.rgb2gray(image) if image.ndim == 3 else image


def signal(name, n):
    values = pywt.data.demo_signal(name, n)
    return 7 * values / values.std()


def shapes():
    """Return smooth blobs and a wave, with a ball, a box and a rod that have sharp edges."""
    z, y, x = np.meshgrid(*[np.linspace(-1, 1, 128)] * 3, indexing="ij", sparse=True)
    volume = 60 + 25 * np.sin(4 * x + 3 * y - 2 * z) + 90 * np.exp(-((x + 0.4) ** 2 + (y - 0.4) ** 2 + z**2) / 0.08)
    volume += 80 * ((x - 0.3) ** 2 + (y + 0.2) ** 2 + (z - 0.1) ** 2 < 0.16)
    volume += 50 * ((abs(x + 0.45) < 0.25) & (abs(y + 0.5) < 0.3) & (abs(z + 0.4) < 0.35))
    return volume + 70 * ((x - z / 2) ** 2 + (y - 0.65) ** 2 < 0.01)


class Case(NamedTuple):
    truth: Callable[[], np.ndarray]
    sigma: float
    seed: int = 0
    channel_axis: int | None = None

    def noisy(self):
        truth = self.truth()
        return truth + self.sigma * np.random.default_rng(self.seed).standard_normal(truth.shape)


def grey_cases(noises):
    return [Case(functools.partial(grey, name), sigma) for name in GREY_PICTURES for sigma in noises]


def colour_cases(noises):
    return [
        Case(functools.partial(picture, name), sigma, channel_axis=-1) for name in COLOUR_PICTURES for sigma in noises
    ]


def signal_cases(n):
    return [Case(functools.partial(signal, name, n), 1, seed) for name in SIGNALS for seed in range(10)]


GREY = grey_cases(NOISES)
COLOUR = colour_cases(NOISES)
SHORT_SIGNALS = signal_cases(2048)
LONG_SIGNALS = signal_cases(16384)
VOLUMES = [Case(shapes, sigma) for sigma in NOISES]
FAINT = grey_cases([FAINT_NOISE]) + colour_cases([FAINT_NOISE])


def spun(x, channel_axis):
    options = {"channel_axis": channel_axis}
    return cycle_spin(x, denoise_wavelet, max_shifts=3, func_kw=options, workers=1, **options)


def as_gaussian(x, channel_axis):
    return nm.denoise(x, channel_axis=channel_axis, noise="gaussian")


def by_slices(x, channel_axis):
    return nm.denoise(x, axes=(1, 2))


def with_sigma_doubled(x, channel_axis):
    return nm.denoise(x, 50)


def untouched(x, channel_axis):
    return x


@functools.cache
def error(case, denoiser):
    """Return the mean squared error in dB."""
    return 10 * np.log10(np.mean((denoiser(case.noisy(), channel_axis=case.channel_axis) - case.truth()) ** 2))


def gains(cases, peer=denoise_wavelet, ours=nm.denoise):
    return np.array([error(case, peer) - error(case, ours) for case in cases])


def worst_mean_loss():
    groups = GREY, COLOUR, SHORT_SIGNALS, LONG_SIGNALS, VOLUMES, FAINT
    return max(gains(cases, nm.denoise, as_gaussian).mean() for cases in groups)


def worst_image_loss():
    return gains(GREY + COLOUR + FAINT, nm.denoise, as_gaussian).max()


white = functools.partial(figure, "denoising white noise, dB over scikit-image")
white("grey: 8 images at 3 noise levels, mean", floor=2.8, goal=3.7)(lambda: gains(GREY).mean())
white("grey: 8 images at 3 noise levels, the worst", floor=0.8, goal=1.5)(lambda: gains(GREY).min())
white("grey: 8 images at 3 noise levels, mean over `cycle_spin(max_shifts=3)`", floor=1.2, goal=2)(
    lambda: gains(GREY, spun).mean()
)
white("colour: 2 images at 3 noise levels, mean", floor=3.8, goal=5.5)(lambda: gains(COLOUR).mean())
white("5 signals of 2048 samples, mean", floor=6.0, goal=7.5)(lambda: gains(SHORT_SIGNALS).mean())
white("5 signals of 16384 samples, mean", floor=7.8, goal=10)(lambda: gains(LONG_SIGNALS).mean())
white("a 128³ volume at 3 noise levels, mean", floor=2.5, goal=5)(lambda: gains(VOLUMES).mean())
white("a 128³ volume at noise 25, over our own slice by slice", floor=0)(lambda: gains(VOLUMES[1:2], by_slices)[0])
white("camera at noise 25 with sigma given as 50, over the noisy input", floor=3, goal=8)(
    lambda: gains(GREY[1:2], untouched, with_sigma_doubled)[0]
)

loss = functools.partial(figure, 'white noise, dB that `"auto"` loses to `"gaussian"`', lower_is_better=True)
loss("the worst mean over grey or colour images, signals or volumes", floor=0.05)(worst_mean_loss)
loss("the worst image", floor=0.3)(worst_image_loss)
