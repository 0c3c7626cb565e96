"""Photon counts: keeping them from being negative, and evening out their noise for the methods that need that.

Anscombe's transform gives them about unit noise, and they come back through its exact unbiased inverse.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from fastnmm._engine.tiles import Shape, pieces_needed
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
        if self.can_refuse and (estimate < 0).any():
            _lift_negatives(estimate, tile)


def _lift_negatives(estimate: Array, tile: Shape) -> None:
    """Move each tile to the nearest values that are not negative and have the same sum, by Michelot's method.

    Merely clipping the ripples around stars would add to their flux.
    """
    along = list(map(pieces_needed, estimate.shape[1:], tile))
    padded = np.pad(estimate, [(0, -length % side) for length, side in zip(estimate.shape, (1, *tile), strict=True)])
    by_tile = padded.reshape(-1, along[0], tile[0], along[1], tile[1], along[2], tile[2]).transpose(0, 1, 3, 5, 2, 4, 6)
    values = by_tile.reshape(-1, math.prod(tile))
    while (owed := np.fmin(values, 0).sum(1, float, keepdims=True)).any():
        np.maximum(values, 0, out=values)
        pays = values > 0
        values += pays * (owed / np.maximum(pays.sum(1, keepdims=True), 1)).astype(values.dtype)
    by_tile[...] = values.reshape(by_tile.shape)
    estimate[...] = padded[tuple(map(slice, estimate.shape))]
