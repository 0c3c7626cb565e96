"""Whether the sigma that a user gave fits the data, well enough for SURE's value to mean something."""

import dataclasses
import math

import numpy as np

from fastnmm._denoise import units
from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.noise.model import FEWEST_SAMPLES, Noise, Survey
from fastnmm._denoise.noise.table import MODELS
from fastnmm._engine.blocks import Array
from fastnmm._means.threshold import NORMAL_QUARTILE

# The sigma that is seen, over the one that was given. Texture inflates what is seen, so there is more room above.
LEAST_RATIO = 0.97
GREATEST_RATIO = 1.12
CHANCE = 8  # over √samples: three standard errors of a median, on the quarter of them that are quiet


def sigma_fits(survey: Survey, noise: Noise) -> Array:
    """For each signal. A channel that is left as it is fits, unless that is because it is too short to judge."""
    if math.prod(survey.shape) < FEWEST_SAMPLES:
        return np.zeros(survey.signals, bool)

    if survey.tiles[0].local_variance is None:
        seen = MODELS["gaussian"].fit(dataclasses.replace(survey, given=None)).sigma
    else:
        details = np.concatenate([_whitened_details(tile) for tile in survey.tiles], axis=1)
        seen = units.median_of_finite(details).reshape(noise.scale.shape) / NORMAL_QUARTILE

    live = np.sum([tile.live().sum(SPACE) for tile in survey.tiles], axis=0).reshape(seen.shape)
    chance = CHANCE / np.sqrt(np.maximum(live, 1))
    fits = (seen >= (LEAST_RATIO - chance) * noise.scale) & (seen <= (GREATEST_RATIO + chance) * noise.scale)
    return np.asarray((fits | (noise.scale == 0)).all(axis=1))


def _whitened_details(tile: Tile) -> Array:
    """The magnitudes of second differences along every axis, over the root of their g. NaN near dead samples."""
    assert tile.local_variance is not None
    details = np.where(tile.live() > 0, tile.crop(tile.values), np.nan)
    variance = tile.crop(tile.local_variance)
    for axis in SPACE:
        if details.shape[axis] > 2:
            details = np.diff(details, 2, axis)
            variance = np.diff(variance, 2, axis) + 6 * np.delete(variance, [0, -1], axis)  # the weights 1, 4, 1
    return np.reshape(np.abs(details) / np.sqrt(np.where(variance > 0, variance, math.nan)), (len(details), -1))
