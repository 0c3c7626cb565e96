"""A logistic score of some features, which says what share of a measured power is taken for noise."""

import numpy as np

from fastnmm._denoise.noise.weights import WEIGHTS as WEIGHTS
from fastnmm._kernels.cpu.wavelet.views import ramp
from fastnmm._types import Array

MARGIN = 0.2  # a share this near 0 or 1 is taken as that: even a little of a loud texture is too much to remove


def table(name: str, features: dict[str, Array]) -> Array:
    """Return (rows, features), in the order of a score's weights."""
    return np.stack([features[feature] for feature in WEIGHTS[name] if feature != "constant"], axis=1)


def share(name: str, ndim: int, features: Array) -> Array:
    """Return the share for each row of a table of features. It is 0 where one of them could not be measured."""
    *weights, constant = (by_axes[ndim - 4] for by_axes in WEIGHTS[name].values())
    return np.asarray(ramp(1 / (1 + np.exp(-constant - np.vecdot(features, weights))), MARGIN, 1 - MARGIN))
