"""Choosing the mixes on every second or fourth line of the sample tiles, which costs 0.03 to 0.08 dB.

What a gate removes from the other lines goes unseen. So the lines that are kept must be like the rest, as they are not
where a pattern keeps step with them, or where a few bright points hold much of the noise.
"""

import functools
import math

import numpy as np

from fastnmm._denoise.noise.model import Noise, Survey
from fastnmm._denoise.transforms.undecimated import Transforms
from fastnmm._denoise.transforms.wavelets import Transform
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import box_corner, box_shape, box_size
from fastnmm._kernels.cpu.wavelet import filters

SPACINGS = 4, 2  # powers of two, which spares the coarse filters the other lines
FEWEST_LINES = 8
FEWEST_SAMPLES = 1 << 13  # some 250 for each weight
SHARE = 1 / 256  # of a signal's samples, if that is more: the more there is to denoise, the more a fit may spend
DEEP = 5  # levels
UNLIKE = 4.0  # standard errors of the roughness of noise


def line_spacing(survey: Survey, noise: Noise, varies: Array) -> Array:
    """For each row. Noise that was given gets every line, since SURE's own value is then reported."""
    _, height, _ = box_shape(survey.tiles[0].core)
    surveyed = _surveyed(survey)
    wanted = max(FEWEST_SAMPLES, SHARE * math.prod(survey.shape))
    enough = (spacing for spacing in SPACINGS if surveyed >= spacing * wanted and height >= spacing * FEWEST_LINES)
    spacing = next(enough, 1)
    if spacing == 1 or survey.given is not None or survey.sample or varies.all():
        return np.ones(len(varies), int)

    roughness = np.zeros((len(varies), 2, spacing))
    for tile in survey.tiles:
        filters.add_roughness(tile.values, box_corner(tile.core), box_size(tile.core), noise.scale.flatten(), roughness)
    by_phase = roughness[:, 0] / np.maximum(roughness[:, 1], 1)
    usual = by_phase.sum(axis=1) / spacing
    is_unlike = np.abs(by_phase[:, 0] - usual) > UNLIKE * math.sqrt(2 * spacing / surveyed) * usual
    return np.where(is_unlike | varies, 1, spacing)


def fitted_transforms(transforms: Transforms, survey: Survey, spacing: int) -> Transforms:
    """A thin fit leaves a deep transform's last level to the prior, or its last two if the samples are few.

    Those have the widest halos, and the fewest coefficients to learn from.
    """
    if spacing == 1 or transforms[0].levels < DEEP:
        return transforms
    (whole,) = transforms  # only signals with one axis have several, and those have one line
    left_out = 2 if _surveyed(survey) < 2 * FEWEST_SAMPLES * spacing else 1
    return _shallower(whole, whole.levels - left_out)


@functools.lru_cache(64)
def _shallower(transform: Transform, levels: int) -> Transforms:
    return (Transform(transform.wavelet, tuple(min(own, levels) for own in transform.depth)),)


def _surveyed(survey: Survey) -> int:
    return sum(math.prod(box_shape(tile.core)) for tile in survey.tiles)
