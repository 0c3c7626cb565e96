"""Anscombe's transform, which gives Poisson counts about unit noise, and its exact unbiased inverse."""

import functools
import math

import numpy as np

from fastnmm._engine.blocks import Array
from fastnmm._kernels.wavelet import counts

LARGEST_ROOT_MEAN = 12  # beyond 144 counts the correction is constant
LARGEST_COUNT = 300  # that such means give
TABLE_SIZE = 2048


@functools.cache
def _corrections() -> tuple[float, Array]:
    """The inverse of Mäkitalo and Foi (2011), less v²/4, on an even grid of v, and that grid's step."""
    means = np.linspace(0, LARGEST_ROOT_MEAN, 4000)[1:, None] ** 2
    k = np.arange(LARGEST_COUNT)
    probabilities = np.exp(k * np.log(means) - means - np.array([math.lgamma(count + 1) for count in k]))
    expected = np.append(counts.FLOOR, (probabilities * 2 * np.sqrt(k + 3 / 8)).sum(axis=1))
    grid, step = np.linspace(counts.FLOOR, expected[-1], TABLE_SIZE, retstep=True)
    return float(step), np.interp(grid, expected, np.append(0, means) - expected**2 / 4)


def stabilise(values: Array, gain: float, constant: float) -> None:
    """In place, for a row whose variance is gain × mean + constant. That variance over gain² is a count."""
    values += constant / gain
    values /= gain
    np.maximum(values, -3 / 8, out=values, where=values > -np.inf)  # read noise can take a count below 0
    counts.stabilise(values.reshape(-1))


def restore(estimate: Array, gain: float, constant: float) -> None:
    counts.restore(estimate.reshape(-1), *_corrections())
    estimate *= gain
    estimate -= constant / gain
