"""A logistic score of some features, which says what share of a measured power is taken for noise."""

import numpy as np

from fastnmm._denoise.noise.weights import WEIGHTS
from fastnmm._denoise.statistics import ramp
from fastnmm._types import Array

MARGIN = 0.2  # a share this near 0 or 1 is taken as that: even a little of a loud texture is too much to remove


def share(name: str, ndim: int, features: dict[str, Array]) -> Array:
    """Return the share for each row of the features. It is 0 where one of them could not be measured."""
    table = WEIGHTS[name]
    weights = np.array([table[feature][ndim - 4] for feature in features])
    total = np.vecdot(np.stack(list(features.values()), axis=1), weights) + table["constant"][ndim - 4]
    return ramp(1 / (1 + np.exp(-total)), MARGIN, 1 - MARGIN)
