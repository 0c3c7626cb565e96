"""Weighted points that stand in for the data when a prior is fitted."""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array, inline, kernel
from fastnmm._kernels.cpu.bayes.cells import COUNT, COVARIANCE, LOG_SIGMA_VARIANCE, SIGMA, Z_THIRD_MOMENT, Z_VARIANCE, Z

PADDING = 32  # points come in multiples of this, so that no loop over them has a remainder

_NO_VARIANCE = 1e-10  # a cell's moments are mostly rounding below this
# Points further than σ/2 from their cell's mean would look like clusters of their own. The rest becomes `spread`.
_MOST_VARIANCE = 0.25


class Points(NamedTuple):
    """Sorted by z, in units of a typical sigma, and padded with points that have a count of 0."""

    z: Array
    variance: Array  # σ²
    weight: Array  # how many elements the point stands for
    spread: Array  # their variance about z: 0 but for wide cells. It adds to the squared distance from any mean.


@inline
def _gauss_nodes(skewness: float) -> tuple[float, float]:
    """The two values that a variable of mean 0, variance 1 and this skewness takes, if it takes only two."""
    half_gap = math.sqrt(1 + skewness * skewness / 4)
    return skewness / 2 - half_gap, skewness / 2 + half_gap


@kernel
def split_cells(cells: Array) -> Array:
    """Up to four points for each cell, with its moments: rows of z, σ, weight and spread/σ².

    Two places in z match three moments (Gauss's rule). Each gets the log σ that a regression on z predicts, plus and
    minus the residual's standard deviation. So a cell with one or two elements gives them back.
    """
    points = np.empty((4 * len(cells), 4))
    used = 0
    for cell in range(len(cells)):
        variance = cells[cell, Z_VARIANCE]
        kept_variance = min(variance, _MOST_VARIANCE)
        places = 2 if variance > _NO_VARIANCE else 1
        low = high = slope = 0.0
        if places == 2:
            low, high = _gauss_nodes(cells[cell, Z_THIRD_MOMENT] / (variance * math.sqrt(variance)))
            slope = cells[cell, COVARIANCE] / math.sqrt(variance)
        residual = cells[cell, LOG_SIGMA_VARIANCE] - slope * slope
        heights = 2 if residual > _NO_VARIANCE else 1

        for place in range(places):
            node = high if place else low
            share = 1 - abs(node) / (high - low) if places == 2 else 1.0
            for height in range(heights):
                shift = (2 * height - 1) * math.sqrt(residual) if heights == 2 else 0.0
                growth = math.exp(slope * node + shift)
                points[used, 0] = cells[cell, Z] + node * math.sqrt(kept_variance) * cells[cell, SIGMA]
                points[used, 1] = cells[cell, SIGMA] * growth
                points[used, 2] = cells[cell, COUNT] * share / heights
                points[used, 3] = (variance - kept_variance) / (growth * growth)
                used += 1
    return points[:used]
