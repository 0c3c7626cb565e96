"""Photon counts, whose variance is their mean."""

import dataclasses

import numpy as np

from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.noise import poisson_gaussian
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.noise.poisson_gaussian import Lines


def fit(survey: Survey) -> Noise:
    """There is nothing to estimate. A constant channel is not counts, unless none was seen."""
    low = np.min([tile.values.min(SPACE) for tile in survey.tiles], axis=0)
    high = np.max([tile.values.max(SPACE) for tile in survey.tiles], axis=0)
    is_counts = (high > low) | (high == 0)

    one_count = 1 / survey.unit.ravel()
    total = sum(tile.crop(tile.values).sum(SPACE, float) for tile in survey.tiles)
    samples = sum(tile.crop(tile.values)[0].size for tile in survey.tiles)
    mean = np.maximum(total, one_count) / samples
    gain = one_count * is_counts
    noise = poisson_gaussian.with_lines(survey, Lines(gain=gain, brightness=mean, typical=gain * mean), is_raw=True)
    return dataclasses.replace(
        noise, model=np.full(survey.signals, "poisson"), keeps_patches=np.ones(survey.signals, bool)
    )


MODEL = NoiseModel(fit, poisson_gaussian.fit_components)
