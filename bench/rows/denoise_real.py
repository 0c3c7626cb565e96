"""Denoising real noise, and noise like it: the gain in dB over the noisy input, with default arguments.

The folder of real pairs has `microscopy/` and `photos/`, where NAME_real is one exposure and NAME_mean the mean of
many, and `sound/` with speech.wav and cafe.wav. docs/denoising.md says where they come from.
"""

import functools

import numpy as np
import pywt
import soundfile
from PIL import Image
from skimage import data

import fastnmm as nm
from bench.rows.denoise_quality import GREY_PICTURES, grey
from bench.table import figure
from tests.denoise.noise.simulated import autoregressive_noise, blurred_noise, camera, detector, gain


def default_gain(x, truth):
    return gain(x, nm.denoise(x, channel_axis=-1 if x.ndim == 3 else None), truth)


@functools.cache
def gains_on_pairs(folder, pattern):
    shots = sorted(folder.glob(f"{pattern}_real.*"))
    if not shots:
        raise FileNotFoundError(f"{folder} has no {pattern}_real pictures")
    means = [shot.with_name(shot.name.replace("_real.", "_mean.")) for shot in shots]
    return [
        default_gain(np.asarray(Image.open(shot)), np.asarray(Image.open(mean), float))
        for shot, mean in zip(shots, means, strict=True)
    ]


def mean_gain(pattern, folder):
    return np.mean(gains_on_pairs(folder, pattern))


def worst_gain(folder):
    return min(min(gains_on_pairs(folder, pattern)) for pattern, _, _ in PAIRS.values())


def speech_gain(folder):
    """Each half of the speech gets its half of the noise, and the other half of the noise is the sample."""
    speech, cafe = (soundfile.read(folder / "sound" / name)[0] for name in ("speech.wav", "cafe.wav"))
    cafe *= speech.std() / cafe.std()
    half = min(speech.size, cafe.size) // 2
    gains = []
    for own, other in (np.s_[:half], np.s_[half : 2 * half]), (np.s_[half : 2 * half], np.s_[:half]):
        x = speech[own] + cafe[own]
        gains.append(gain(x, nm.denoise(x, noise_sample=cafe[other]), speech[own]))
    return np.mean(gains)


def blurred_noise_gain():
    rng = np.random.default_rng(0)
    pictures = map(grey, GREY_PICTURES)
    return np.mean([default_gain(truth + 25 * blurred_noise(rng, truth.shape), truth) for truth in pictures])


def autoregressive_gain():
    """The noise is driven by unit innovations, and the signals have a standard deviation of 7."""
    rng = np.random.default_rng(0)
    sigma = 1 / np.sqrt(1 - 0.8**2)
    gains = []
    for name in ("Blocks", "Bumps", "Doppler") * 3:
        truth = pywt.data.demo_signal(name, 8192)
        truth *= 7 / truth.std()
        x = truth + sigma * autoregressive_noise(rng, truth.shape)
        gains.append(gain(x, nm.denoise(x, noise_sample=sigma * autoregressive_noise(rng, truth.shape)), truth))
    return np.mean(gains)


def detector_gain():
    rng = np.random.default_rng(0)
    pictures = map(grey, GREY_PICTURES)
    return np.mean([default_gain(detector(rng, truth, 8, read_noise=3), truth) for truth in pictures])


@functools.cache
def camera_gains():
    rng = np.random.default_rng(0)
    pictures = data.astronaut(), data.chelsea(), data.coffee(), data.rocket()
    settings = (100, None), (300, 92), (1000, 85)  # photons in a white pixel, and JPEG's quality
    return [default_gain(*camera(rng, picture, *setting)) for picture in pictures for setting in settings]


# The files, the floor and the goal.
PAIRS = {
    "confocal frames": ("microscopy/Confocal*", 5.8, 7),
    "two-photon frames": ("microscopy/TwoPhoton*", 7.7, 9),
    "widefield frames": ("microscopy/WideField*", 8.8, 11),
    "photographs": ("photos/*", 1.4, 2.7),
}

real = functools.partial(figure, "denoising real noise, dB over the input", needs_real_data=True)
for name, (pattern, floor, goal) in PAIRS.items():
    real(f"{name}, mean", floor=floor, goal=goal)(functools.partial(mean_gain, pattern))
real("the worst of those images", floor=-0.5, goal=0.5)(worst_gain)
real("speech with café noise of equal power, given a noise sample", floor=2.3, goal=5)(speech_gain)

simulated = functools.partial(figure, "denoising simulated noise, dB over the input")
simulated("8 grey images, noise blurred by one pixel, mean", floor=4.3, goal=6)(blurred_noise_gain)
simulated("the same images, photons worth 8 and read noise, mean", floor=8)(detector_gain)
simulated("4 colour images through 3 cameras, mean", floor=3)(lambda: np.mean(camera_gains()))
simulated("the worst of those 12", floor=0)(lambda: min(camera_gains()))
simulated("3 signals with AR(1) noise of 0.8, given a noise sample", floor=7, goal=10)(autoregressive_gain)
