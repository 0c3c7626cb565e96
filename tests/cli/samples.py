"""Noisy data, and what the library makes of it."""

import numpy as np
import pywt

import fastnmm as nm

PICTURE = pywt.data.camera()[100:164, 200:280].astype(float)


def picture(rng, dtype, pages=(), channels=()):
    """A photograph with noise of 20 in 255, over the dtype's range."""
    top = np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 1
    truth = PICTURE.reshape(64, 80, *(1,) * len(channels))
    return (top / 255 * (truth + 20 * rng.standard_normal((*pages, 64, 80, *channels))).clip(0, 255)).astype(dtype)


def denoised(x, sigma=None, **options):
    """The library's estimate, rounded and clipped to the dtype of `x`."""
    estimate = nm.denoise(x, sigma, **options)
    if x.dtype.kind == "f":
        return estimate.astype(x.dtype)
    return estimate.round().clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)


def rms(values):
    return np.sqrt(np.nanmean(np.square(values, dtype=float)))
