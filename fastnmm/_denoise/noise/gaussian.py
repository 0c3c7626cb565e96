"""White noise with one sigma for each channel."""

import numpy as np

from fastnmm._denoise.channels import unit_mean
from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.noise import sample, white
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._engine.blocks import Array

NOISE_FREE = 0.05  # data is clean if no more than this share of its live samples are clear of constant patches
CLEARLY_LESS = 0.9  # an estimate of sigma under this share of another is not so by chance
ROUNDING = 1e-2  # of the channels' noise: all that is left in a component when channels are copies of each other


def _estimate(survey: Survey) -> Array:
    return np.sqrt(white.examine(survey.tiles, survey.shape).variance).reshape(survey.unit.shape)


def _estimate_components(components: Survey) -> Array:
    """Where texture hides all of a component's noise, the channels have shown that there is some."""
    evidence = white.examine(components.tiles, components.shape)
    variance = np.where(evidence.variance > 0, evidence.variance, np.minimum(evidence.level.variance, 1))
    return np.sqrt(variance).reshape(components.unit.shape)


def with_sigma(survey: Survey, sigma: Array) -> Noise:
    """A clean picture, which is constant patches and their edges, has no noise whatever sigma is."""
    sigma = sigma.ravel()
    if all(tile.dead is not None for tile in survey.tiles):
        clear = sum(tile.clear().sum(SPACE) for tile in survey.tiles)
        live = sum(tile.live().sum(SPACE) for tile in survey.tiles)
        sigma = np.where(clear > NOISE_FREE * live, sigma, 0.0)
    return Noise.white(survey, "gaussian", sigma)


def fit(survey: Survey) -> Noise:
    if survey.given is not None:
        return with_sigma(survey, survey.given)
    if survey.sample:
        return with_sigma(survey, np.tile(sample.measure(survey.sample, survey.shape).sigma, survey.signals))
    return with_sigma(survey, _estimate(survey))


def of_components(components: Survey, sigma: Array) -> Noise:
    return Noise.white(components, "gaussian", np.where(sigma < ROUNDING, 0, sigma))


def components_of_known_noise(channels: Survey, noise: Noise, components: Survey) -> Noise:
    """Their sigmas are 1 unless the channels share noise. Texture only inflates an estimate, so a low one shows it."""
    noisy = np.count_nonzero(noise.scale, axis=1)
    real = np.arange(components.channels)[::-1] < noisy[:, None]
    seen = _estimate_components(components)
    seen_over_known = _estimate(channels) / np.where(noise.scale > 0, noise.scale, np.inf)
    usual = seen_over_known.sum(axis=1) / np.maximum(noisy, 1)
    shared = (real & (seen < CLEARLY_LESS * np.minimum(usual, 1)[:, None])).any(axis=1, keepdims=True)
    return of_components(components, np.where(shared, np.sqrt(unit_mean(seen**2, noisy)), real))


def fit_components(channels: Survey, noise: Noise, components: Survey, forward: Array) -> Noise:
    if components.sample:
        return of_components(components, fit(components).sigma)
    if channels.given is None:
        return of_components(components, _estimate_components(components))
    return components_of_known_noise(channels, noise, components)


MODEL = NoiseModel(fit, fit_components, takes_sigma=True, takes_sample=True)
