"""The James–Stein factor, for Python and for kernels."""

from typing import Any

import numpy as np

from fastnmm._kernels.compiler import helper

CLOSEST = 1e-280  # the least distance that is divided by, which keeps the factor finite


@helper
def james_stein_factor(pull: float, distance: Any, positive: bool = True) -> Any:
    """1 − pull/distance, cut off at 0 if `positive`.

    `distance` is the squared distance from the target, as a number or an array. In units of σ², `pull` is n − 2. If it
    is not above 0 there is nothing to gain, and the factor is 1.
    """
    least = pull if positive and pull > 0 else CLOSEST
    return 1.0 - max(pull, 0.0) / np.maximum(distance, least)
