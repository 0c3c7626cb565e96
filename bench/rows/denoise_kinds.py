"""Denoising sound, stacks of like frames, cubes and mosaics, with default arguments."""

import functools

import numpy as np
import pywt
import soundfile
from scipy import signal
from skimage import data

import fastnmm as nm
from bench.table import figure
from tests.denoise.scenes import cube, decibels, hum, mosaic, truncated_svd

sound = functools.partial(
    figure, "denoising speech under noise of equal power, dB over the input", needs_real_data=True
)
simulated = functools.partial(figure, "denoising stacks, cubes and mosaics, dB")


def recording(folder, name):
    samples = soundfile.read(folder / "sound" / name)[0]
    return samples / samples.std()


def gain_given_a_sample(speech, noise):
    """Return the mean gain of each half of the speech under its half of the noise, with the other as the sample."""
    half = min(speech.size, noise.size) // 2
    gains = []
    for own, other in (np.s_[:half], np.s_[half : 2 * half]), (np.s_[half : 2 * half], np.s_[:half]):
        x = speech[own] + noise[own]
        gains.append(decibels(x, nm.denoise(x, noise_sample=noise[other]), speech[own]))
    return np.mean(gains)


@sound("a café, given a noise sample", floor=4, goal=6)
def cafe(folder):
    return gain_given_a_sample(recording(folder, "speech.wav"), recording(folder, "cafe.wav"))


@sound("a mains hum, given a noise sample", floor=12, goal=16)
def mains_hum(folder):
    speech = recording(folder, "speech.wav")
    return gain_given_a_sample(speech, hum(np.random.default_rng(0), speech.size))


@sound("a hiss, resampled with the speech from 16 to 48 kHz", floor=6)
def resampled_hiss(folder):
    speech = signal.resample_poly(recording(folder, "speech.wav"), 160, 441)
    x, truth = (signal.resample_poly(low, 3, 1) for low in (speech + nm.normal(speech.size, rng=0), speech))
    return decibels(x, nm.denoise(x), truth)


@simulated("256 frames of a still scene, over their mean", floor=-3, goal=0)
def still_scene():
    truth = pywt.data.camera()[100:228, 200:328]
    x = truth + nm.normal((256, *truth.shape), sigma=25, rng=0, dtype=np.float32)
    return decibels(x.mean(axis=0), nm.denoise(x), truth)


@simulated("three spectra in 48² × 400 channels, over a rank-3 SVD", floor=-2, goal=0)
def many_channels():
    truth = cube(np.random.default_rng(0))
    x = truth + nm.normal(truth.shape, sigma=0.1, rng=0, dtype=np.float32)
    return decibels(truncated_svd(x, 3), nm.denoise(x, channel_axis=-1), truth)


@simulated("4 raw Bayer mosaics with white noise of 15, over the input, mean", floor=5)
def mosaics():
    truths = [mosaic(picture) for picture in (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())]
    shots = [truth + nm.normal(truth.shape, sigma=15, rng=0) for truth in truths]
    return np.mean([decibels(x, nm.denoise(x), truth) for x, truth in zip(shots, truths, strict=True)])
