"""Photon counts, whose variance is their mean."""

import dataclasses

import numpy as np

from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.noise import gaussian
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey


def fit(survey: Survey) -> Noise:
    """There is nothing to estimate. A constant channel is not counts, unless none was seen."""
    low = np.min([tile.values.min(SPACE) for tile in survey.tiles], axis=0)
    high = np.max([tile.values.max(SPACE) for tile in survey.tiles], axis=0)
    scale = np.where((high > low) | (high == 0), 1.0, 0.0).reshape(survey.unit.shape)
    always = np.ones(survey.signals, bool)
    noise = Noise.white(survey, "poisson", scale / survey.unit)
    return dataclasses.replace(noise, scale=scale, keeps_patches=always, counts=always)


def fit_components(channels: Survey, noise: Noise, components: Survey, forward: np.ndarray) -> Noise:
    return gaussian.components_of_known_noise(channels, noise, components)


MODEL = NoiseModel(fit, fit_components)
