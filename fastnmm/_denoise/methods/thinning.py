"""Choosing the mixes on every second or fourth line of the sample tiles, which costs 0.03 to 0.08 dB.

What a gate removes from the other lines goes unseen. So the lines that are kept must be like the rest, as they are not
where a pattern keeps step with them, or where a few bright points hold much of the noise.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fastnmm._denoise.noise.model import Survey
from fastnmm._denoise.transforms.undecimated import Transforms
from fastnmm._denoise.transforms.wavelets import Transform
from fastnmm._engine.tiles import box_corner, box_shape, box_size
from fastnmm._kernels.cpu.wavelet import filters
from fastnmm._kernels.formulas.programs import GateInput
from fastnmm._types import Integers

SPACINGS = 4, 2  # powers of two, which spares the coarse filters the other lines
FEWEST_LINES = 8
FEWEST_SAMPLES = 1 << 13  # some 250 for each weight
SHARE = 1 / 256  # of a signal's samples, if that is more: the more there is to denoise, the more a fit may spend
DEEP = 5  # levels
UNLIKE = 4.0  # standard errors of the roughness of noise


def line_spacing(survey: Survey, inputs: Sequence[GateInput]) -> Integers:
    """Return the spacing for each row. Noise that was given gets every line, since SURE's value is then reported."""
    _, height, _ = box_shape(inputs[0].core)
    sampled = _sampled(inputs)
    wanted = max(FEWEST_SAMPLES, SHARE * math.prod(survey.shape))
    enough = (spacing for spacing in SPACINGS if sampled >= spacing * wanted and height >= spacing * FEWEST_LINES)
    spacing = next(enough, 1)
    varies = functools.reduce(np.logical_or, [rows.varies() for rows in inputs])
    if spacing == 1 or survey.given is not None or survey.sample or varies.all():
        return np.ones(len(varies), int)

    roughness = np.zeros((len(varies), 2, spacing))
    for rows in inputs:
        filters.add_roughness(rows.values, box_corner(rows.core), box_size(rows.core), rows.scale.copy(), roughness)
    by_phase = roughness[:, 0] / np.maximum(roughness[:, 1], 1)
    usual = by_phase.sum(axis=1) / spacing
    is_unlike = np.abs(by_phase[:, 0] - usual) > UNLIKE * math.sqrt(2 * spacing / sampled) * usual
    return np.where(is_unlike | varies, 1, spacing)


def fitted_transforms(transforms: Transforms, inputs: Sequence[GateInput], spacing: int) -> Transforms:
    """Return the levels that a fit takes on. A thin one leaves the last to the prior, or two if samples are few.

    Those have the widest halos, and the fewest coefficients to learn from.
    """
    if spacing == 1 or transforms[0].levels < DEEP:
        return transforms
    (whole,) = transforms  # only signals with one axis have several, and those have one line
    left_out = 2 if _sampled(inputs) < 2 * FEWEST_SAMPLES * spacing else 1
    return _shallower(whole, whole.levels - left_out)


@functools.lru_cache(64)
def _shallower(transform: Transform, levels: int) -> Transforms:
    return (Transform(transform.wavelet, tuple(min(own, levels) for own in transform.depth)),)


def _sampled(inputs: Sequence[GateInput]) -> int:
    return sum(math.prod(box_shape(rows.core)) for rows in inputs)
