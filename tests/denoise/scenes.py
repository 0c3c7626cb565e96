"""Sounds, stacks, cubes and mosaics, for the tests and the benchmarks."""

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from scipy import ndimage

import fastnmm as nm
from fastnmm._engine.tiles import lazy

RATE = 44_100  # Hz


def decibels(x, estimate, truth):
    """Return the gain over the input, where it has no gaps."""
    return 10 * np.log10(np.nanmean(np.abs(x - truth) ** 2) / np.nanmean(np.abs(estimate - truth) ** 2))


def voice(length):
    """Return syllables of a gliding pitch and its harmonics, with unit variance."""
    time = np.arange(length) / RATE
    phase = 2 * np.pi * np.cumsum(190 + 30 * np.sin(7 * time)) / RATE
    sound = sum(np.sin(number * phase) / number**0.5 for number in range(1, 13)) * np.sin(11 * time).clip(0) ** 2
    return sound / sound.std()


def hum(rng, length, mains=50, hiss=0.1):
    """Return the harmonics of the mains, with unit variance, over a faint hiss."""
    angle = 2 * np.pi * mains * np.arange(length) / RATE
    tones = sum(np.sin(number * angle + rng.uniform(0, 2 * np.pi)) / number for number in range(1, 8))
    return tones / tones.std() + hiss * rng.standard_normal(length)


def cube(rng, side=48, channels=400, blur=0):
    """Return three spectra, mixed by random maps."""
    wavelength = np.linspace(0, 1, channels)
    spectra = [np.exp(-(((wavelength - centre) / 0.1) ** 2)) for centre in (0.2, 0.5, 0.8)]
    return (ndimage.gaussian_filter(rng.random((side, side, 3)), (blur, blur, 0)) @ spectra).astype(np.float32)


def truncated_svd(x, rank):
    columns = x.reshape(-1, x.shape[-1])
    strongest = np.linalg.svd(columns, full_matrices=False)[2][:rank]
    return (columns @ strongest.T @ strongest).reshape(x.shape)


def mosaic(picture):
    """Return what a sensor with the pattern RGGB records of a colour picture."""
    raw = picture[..., 1].copy()
    raw[..., ::2, ::2] = picture[..., ::2, ::2, 0]
    raw[..., 1::2, 1::2] = picture[..., 1::2, 1::2, 2]
    return raw


def assert_same_however_held(x, **options):
    """Check that workers, `out`, a kept fit, Dask and Zarr all give the same bits."""
    expected = nm.denoise(x, workers=1, **options)
    assert np.nanstd(expected - x) > 0
    assert_array_equal(nm.denoise(x, workers=5, out=np.empty_like(expected, order="F"), **options), expected)
    assert_array_equal(nm.fit_denoiser(x, **options)(x), expected, strict=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "BLOCK", 30_000)
        chunks = tuple(length // 3 + 1 for length in x.shape)
        for held in da.from_array(x, chunks), zarr.create_array({}, data=x, chunks=chunks):
            assert_array_equal(nm.denoise(held, **options).compute(), expected, strict=True)
