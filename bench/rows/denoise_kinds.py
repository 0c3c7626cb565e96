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
events = functools.partial(figure, "share of its height that a rare event of 15 standard errors keeps")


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


def heights_kept(truth, boxes, **options):
    """Return the share of its height that each box keeps, in each of eight places, at 15 standard errors."""
    rng = np.random.default_rng(0)
    x = truth + rng.standard_normal(truth.shape)
    denoiser = nm.fit_denoiser(x, **options)
    shares = np.empty((len(boxes), 8))
    for number, trial in np.ndindex(shares.shape):
        starts = rng.integers(np.subtract(truth.shape, boxes[number]) + 1)
        place = tuple(map(slice, starts, starts + boxes[number]))
        height = 15 / np.sqrt(np.prod(boxes[number])) * (-1) ** trial
        shot = x.copy()
        shot[place] += height
        shares[number, trial] = np.mean((denoiser(shot) - truth)[place]) / height
    return shares


def add_events(name, make, boxes, **options):
    shares = functools.cache(lambda: heights_kept(make(), boxes, **options))
    events(f"{name}, mean", floor=0.75, goal=0.9)(lambda: shares().mean())
    events(f"{name}, the worst shape", floor=0.75, goal=0.9)(lambda: shares().mean(axis=1).min())


add_events("pulses on a tone", lambda: 5 * np.sin(0.3 * np.arange(70_000)), [(1,), (3,), (10,), (50,), (400,)])
add_events(
    "flashes in 64 frames of a still scene",
    lambda: np.repeat(pywt.data.camera()[None, 100:164, 200:264] / 10, 64, axis=0),
    [(1, 1, 1), (1, 3, 3), (5, 8, 8), (20, 2, 2), (1, 64, 64)],
)
add_events(
    "lines and bands in a spectral cube",
    lambda: 20 * cube(np.random.default_rng(0), 24, 100),
    [(1, 1, 1), (3, 3, 1), (1, 1, 10), (1, 1, 30), (8, 8, 3)],
    channel_axis=2,
)
add_events("boxes on a blank image", lambda: np.zeros((200, 200)), [(1, 1), (3, 3), (6, 6), (1, 20), (12, 20)])
add_events(
    "spots and streaks in a photograph",
    lambda: pywt.data.camera()[100:300, 150:350] / 25,
    [(1, 1), (3, 3), (6, 6), (1, 20), (12, 20)],
)
