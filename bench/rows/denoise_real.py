"""Denoising real noise, and noise like it: the gain in dB over the noisy input, with default arguments.

The folder of real data has `scenes/`, `whole_scenes/`, `science/`, and `microscopy/`, `photos/` and `more_photos/`,
where NAME_real is one exposure and NAME_mean the mean of many. docs/noise.md says where they come from. These figures
use all of it, including the two thirds that the scores were fitted on.
"""

import functools

import numpy as np
import pywt
from PIL import Image
from skimage import data

import fastnmm as nm
from bench.rows.denoise_quality import GREY_PICTURES, grey
from bench.table import figure
from scripts import noise_corpus
from tests.denoise.noise.simulated import (
    HARM,
    LINE_NOISES,
    autoregressive_noise,
    blurred_noise,
    camera,
    detector,
    gain,
    stars,
)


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


def worst_gain(*patterns):
    return lambda folder: min(min(gains_on_pairs(folder, pattern)) for pattern in patterns)


@functools.cache
def gains_on_scenes(folder, is_blurred):
    """Return the gain on each scene with white noise of 2 to 10, or with blurred noise of 3 to 12."""
    rng = np.random.default_rng(0)
    gains = []
    for path in sorted(folder.glob("scenes/*.png")):
        truth = np.asarray(Image.open(path), np.float32)
        sigma, width = (rng.choice([3, 6, 12]), rng.uniform(0.5, 1.2)) if is_blurred else (rng.choice([2, 3, 5, 10]), 0)
        noise = blurred_noise(rng, truth.shape, (width, width, 0)[: truth.ndim])
        gains.append(default_gain(truth + sigma * noise, truth))
    return np.array(gains)


def over_scenes(summary, is_blurred):
    return lambda folder: summary(gains_on_scenes(folder, is_blurred))


def percent_harmed(gains):
    return 100 * np.mean(gains < -HARM)


@functools.cache
def cases_and_gains(make_cases, folder):
    return [(case, default_gain(case.noisy, case.truth)) for case in make_cases(np.random.default_rng(0), folder, None)]


def over_cases(summary, make_cases, kind=""):
    def measure(folder):
        return summary(np.array([own for case, own in cases_and_gains(make_cases, folder) if kind in case.kind]))

    return measure


def anti_aliased_share(folder):
    """Return the mean gain on the recordings with anti-aliased noise, over that with a sample of the noise."""
    quiet = LINE_NOISES["anti-aliased"](np.random.default_rng(1), 2**15)
    blind = told = 0
    for (kind, x, truth, _), own in cases_and_gains(noise_corpus.recordings, folder):
        if "anti-aliased" in kind:
            blind += own
            told += gain(x, nm.denoise(x, noise_sample=quiet * np.std(x - truth)), truth)
    return blind / told


def least_counts_kept():
    rng = np.random.default_rng(0)
    shapes, means = [(4000,), (40_000,), (256, 256), (40, 40, 40)], [0.02, 0.04, 0.1, 0.3, 1]
    counts = (rng.poisson(mean, shape) for shape in shapes for mean in means)
    return min(100 * nm.denoise(x).sum() / x.sum() for x in counts)


def worst_star_field():
    rng = np.random.default_rng(0)
    skies = (stars(rng, int(10 ** rng.uniform(2.5, 4.3)), rng.uniform(0.7, 1.6)) for _ in range(30))
    return min(default_gain(sky + rng.standard_normal(sky.shape), sky) for sky in skies)


def blurred_noise_gain():
    rng = np.random.default_rng(0)
    pictures = map(grey, GREY_PICTURES)
    return np.mean([default_gain(truth + 25 * blurred_noise(rng, truth.shape), truth) for truth in pictures])


def autoregressive_gain():
    """Return the mean gain. The noise is driven by unit innovations, and the signals have an sd of 7."""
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
    "confocal frames": ("microscopy/Confocal*", 6.3, 7),
    "two-photon frames": ("microscopy/TwoPhoton*", 7.7, 9),
    "widefield frames": ("microscopy/WideField*", 9.3, 11),
    "6 microscope frames": ("microscopy/*", 7.7, 9),
    "80 photographs": ("*photos/*", 1.3, 2.7),
}

real = functools.partial(figure, "denoising real noise, dB over the input", needs_real_data=True)
for name, (pattern, floor, goal) in PAIRS.items():
    real(f"{name}, mean", floor=floor, goal=goal)(functools.partial(mean_gain, pattern))
real("the worst of the frames and of the first 20 photographs", floor=-0.5, goal=0.5)(
    worst_gain("microscopy/*", "photos/*")
)
real("6 microscope frames, the worst", floor=0)(worst_gain("microscopy/*"))
real("80 photographs, the worst", floor=-2.2, goal=-HARM)(worst_gain("*photos/*"))

# Whether the noise is blurred, and the floor and the goal of the mean; the most harmed; the worst.
SCENES = {"faint white noise": (False, 2.5, 2.8, 1, -2), "blurred noise": (True, 0.9, 1.5, 2, -2.5)}

scenes = functools.partial(figure, "denoising 417 scenes, dB over the input", needs_real_data=True)
for name, (is_blurred, floor, goal, harmed, worst) in SCENES.items():
    scenes(f"{name}, mean", floor=floor, goal=goal)(over_scenes(np.mean, is_blurred))
    scenes(f"{name}, percent harmed", floor=harmed, goal=0, lower_is_better=True)(
        over_scenes(percent_harmed, is_blurred)
    )
    scenes(f"{name}, the worst", floor=worst, goal=-HARM)(over_scenes(np.min, is_blurred))

whole = functools.partial(
    figure, "denoising 34 whole scenes, noise of 4 to 15 blurred by 0.8 or 1", needs_real_data=True
)
whole("percent harmed", floor=3, goal=0, lower_is_better=True)(
    over_cases(percent_harmed, noise_corpus.whole_scenes, "blurred")
)
whole("dB over the input, mean", floor=1.3)(over_cases(np.mean, noise_corpus.whole_scenes, "blurred"))
whole("dB over the input, the worst", floor=-2.5, goal=-HARM)(over_cases(np.min, noise_corpus.whole_scenes, "blurred"))

science = functools.partial(figure, "denoising scientific recordings with added noise", needs_real_data=True)
science("five kinds of noise, dB over the input, the worst", floor=-1.8, goal=-HARM)(
    over_cases(np.min, noise_corpus.recordings)
)
science("anti-aliased noise, mean gain as a share of that with a noise sample", floor=0.8, goal=0.95)(
    anti_aliased_share
)

figure("denoising sparse counts", "percent kept from 0.02 to 1 a sample, the worst", floor=98)(least_counts_kept)

simulated = functools.partial(figure, "denoising simulated noise, dB over the input")
simulated("30 crowded star fields, the worst", floor=-HARM, goal=0)(worst_star_field)
simulated("8 grey images, noise blurred by one pixel, mean", floor=4.3, goal=6)(blurred_noise_gain)
simulated("8 grey images, photons worth 8 and read noise, mean", floor=8)(detector_gain)
simulated("4 colour images through 3 cameras, mean", floor=3)(lambda: np.mean(camera_gains()))
simulated("4 colour images through 3 cameras, the worst", floor=0)(lambda: min(camera_gains()))
simulated("3 signals with AR(1) noise of 0.8, given a noise sample", floor=7, goal=10)(autoregressive_gain)
