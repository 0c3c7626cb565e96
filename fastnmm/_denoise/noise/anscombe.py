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


def stabilise(values: Array, unit: Array) -> None:
    """In place, for a stack whose rows are counts over `unit`."""
    values *= unit[:, None, None, None].astype(values.dtype)
    if counts.stabilise(values.reshape(-1)):
        raise ValueError("x has negative values, but noise='poisson' takes counts")


def restore(estimate: Array, unit: Array) -> None:
    counts.restore(estimate.reshape(-1), *_corrections())
    estimate /= unit[:, None, None, None].astype(estimate.dtype)
