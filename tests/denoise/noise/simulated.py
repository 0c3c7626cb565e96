"""Noise as instruments make it, for the tests and the benchmarks."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage, signal

GAMMA = 2.2
READ_NOISE = 1.0  # in photons
CROSS = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
SQUARE = np.outer([1, 2, 1], [1, 2, 1]) / 4


def gain(x, estimate, truth):
    """In dB over the input, where it has no gaps."""
    return 10 * np.log10(np.nanmean((x - truth) ** 2) / np.nanmean((estimate - truth) ** 2))


def blurred_noise(rng, shape, width=1.0):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), width, mode="wrap")
    return noise / noise.std()


def autoregressive_noise(rng, shape, correlation=0.8):
    """Along the first axis, with unit variance."""
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.standard_normal(shape), axis=0)


def detector(rng, truth, photon_value, read_noise=0.0):
    return photon_value * rng.poisson(truth / photon_value) + read_noise * rng.standard_normal(truth.shape)


def _develop(raw):
    """Keep the colours of a Bayer mosaic, fill in green and then the differences from it, and apply the gamma."""
    seen = np.zeros(raw.shape)
    seen[::2, ::2, 0] = seen[::2, 1::2, 1] = seen[1::2, ::2, 1] = seen[1::2, 1::2, 2] = 1
    green = ndimage.convolve(raw[..., 1] * seen[..., 1], CROSS, mode="mirror")[..., None]
    colour = green + ndimage.convolve((raw - green) * seen, SQUARE[..., None], mode="mirror") * [1, 0, 1]
    return 255 * colour.clip(0, 1) ** (1 / GAMMA)


def camera(rng, picture, photons, quality=None):
    """A shot of an 8-bit colour picture, with so many photons in a white pixel, and the same without noise."""
    sharp = 0.01 + 0.95 * (picture / 255) ** GAMMA
    light = ndimage.gaussian_filter(sharp, (0.7, 0.7, 0))
    shot = _develop(detector(rng, light, 1 / photons, READ_NOISE / photons)).round().astype(np.uint8)
    if quality:
        saved = io.BytesIO()
        Image.fromarray(shot).save(saved, "JPEG", quality=quality)
        shot = np.asarray(Image.open(saved))
    return shot, _develop(light)
