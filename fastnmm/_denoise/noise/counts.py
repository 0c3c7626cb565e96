"""Photon counts: keeping them from being negative, and evening out their noise for the methods that need that.

Anscombe's transform gives them about unit noise, and they come back through its exact unbiased inverse.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from fastnmm._engine.tiles import Shape, grid
from fastnmm._kernels.cpu.wavelet import counts
from fastnmm._types import Array

LARGEST_ROOT_MEAN = 12  # beyond 144 counts the correction is constant
LARGEST_COUNT = 300  # that such means give
TABLE_SIZE = 2048


@functools.cache
def _corrections() -> tuple[float, Array]:
    """Return the step of an even grid of v, and on it the inverse of Mäkitalo and Foi (2011), less v²/4."""
    means = np.linspace(0, LARGEST_ROOT_MEAN, 4000)[1:, None] ** 2
    k = np.arange(LARGEST_COUNT)
    probabilities = np.exp(k * np.log(means) - means - np.array([math.lgamma(count + 1) for count in k]))
    expected = np.append(counts.FLOOR, (probabilities * 2 * np.sqrt(k + 3 / 8)).sum(axis=1))
    grid, step = np.linspace(counts.FLOOR, expected[-1], TABLE_SIZE, retstep=True)
    return float(step), np.interp(grid, expected, np.append(0, means) - expected**2 / 4)


@dataclass(frozen=True)
class Counts:
    """A `Stabiliser` for data that is photons through a gain. Each figure is for a signal and channel."""

    photon: Array  # its value; 0 where the channel is not transformed
    zero: Array  # the value whose variance is 0
    is_raw: Array  # whether they are plain counts, and so cannot be negative

    @property
    def changes_values(self) -> bool:
        return bool(self.photon.any())

    @property
    def can_refuse(self) -> bool:
        return bool(self.is_raw.any())

    def check(self, values: Array) -> None:
        if self.can_refuse and ((values < 0) & np.isfinite(values)).any():
            raise ValueError("x has negative values, but noise='poisson' takes counts")

    def stabilise(self, values: Array) -> None:
        self.check(values)
        for row in np.flatnonzero(self.photon):
            own = values[row].reshape(-1)
            own -= float(self.zero.flat[row])
            own /= float(self.photon.flat[row])
            np.maximum(own, -3 / 8, out=own, where=own > -np.inf)  # read noise can take a count below 0
            counts.stabilise(own)

    def restore(self, estimate: Array, tile: Shape) -> None:
        for row in np.flatnonzero(self.photon):
            own = estimate[row].reshape(-1)
            counts.restore(own, *_corrections())
            own *= float(self.photon.flat[row])
            own += float(self.zero.flat[row])
        if self.can_refuse:
            for box, own in itertools.product(grid(estimate.shape[1:], tile), estimate):
                _lift_negatives(own[box])


def _lift_negatives(values: Array) -> None:
    """Move to the nearest values that are not negative and have the same sum, by Michelot's method.

    Merely clipping the ripples around stars would add to their flux.
    """
    while (owed := -float(np.fmin(values, 0).sum(dtype=float))) > 0:
        np.maximum(values, 0, out=values)
        values -= (values > 0) * (owed / max(int(np.count_nonzero(values)), 1))
