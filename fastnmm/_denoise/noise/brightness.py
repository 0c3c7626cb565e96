"""Noise that depends on brightness: curves of its variance, and photon counts.

Anscombe's transform gives counts about unit noise, for the methods that need that. It has an exact unbiased inverse.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastnmm._denoise import channels
from fastnmm._denoise.gaps import Tile
from fastnmm._engine.tiles import Shape, kernels_of, pieces_needed
from fastnmm._kernels.cpu.wavelet import photons
from fastnmm._kernels.cpu.wavelet.views import CONFIDENCE
from fastnmm._kernels.formulas.gates import SLOPE
from fastnmm._types import Array

KNOTS = 6
LARGEST_ROOT_MEAN = 12  # beyond 144 counts the correction is constant
LARGEST_COUNT = 300  # that such means give
TABLE_SIZE = 2048
FEWEST_PAIRS = 2  # of photons in one sample, and of photons in neighbouring ones, that can show counts


@dataclass(frozen=True)
class Curves:
    """For each signal and channel, g = 1 + rise + slope·b + Σ bend·max(b − knot, 0), with b the brightness less origin.

    So zeros stand for noise that is the same everywhere.
    """

    line: Array  # (signals, channels, 3): origin, slope and rise. A typical origin lets an offset cost no digits.
    knots: Array | None = None  # (signals, channels, KNOTS)
    bends: Array | None = None
    guide: Array | None = None  # (signals, channels, channels): the brightness is this mix; zeros for a channel's own

    @classmethod
    def straight(cls, origin: Array, slope: Array, guide: Array | None = None) -> "Curves":
        return cls(np.dstack([origin, slope, np.zeros_like(origin)]), guide=guide)

    @classmethod
    def through(cls, brightness: Array, levels: Array, guide: Array | None) -> "Curves":
        """Return curves that are straight between KNOTS points for each signal and channel, and flat beyond them."""
        origin = brightness[..., KNOTS // 2]
        widths = np.diff(brightness)
        slopes = np.divide(np.diff(levels), widths, out=np.zeros_like(widths), where=widths > 0)
        bends = np.diff(slopes, prepend=0, append=0)
        line = np.dstack([origin, np.zeros_like(origin), levels[..., 0] - 1])
        return cls(line, brightness - origin[..., None], bends, guide)

    def at(self, values: Array) -> Array | None:
        """Return g for each sample of a stack of channels."""
        if not (np.count_nonzero(self.line[..., SLOPE]) or (self.bends is not None and self.bends.any())):
            return None

        def by_row(figures: Array | None) -> Array:
            rows = np.empty((len(values), 0)) if figures is None else figures.reshape(len(values), -1)
            return rows.astype(values.dtype, "C")

        if self.guide is not None and self.guide.any():
            unguided = ~self.guide.any(axis=(1, 2), keepdims=True)
            values = channels.mix(self.guide + unguided * np.eye(self.guide.shape[1]), values)
        variance: Array = kernels_of(values).broken_lines(values, *map(by_row, (self.line, self.knots, self.bends)))
        return variance


def whole_counts(tiles: Sequence[Tile], unit: Array) -> tuple[Array, Array]:
    """Return the value of one photon and of none, for each signal that is plain counts. Other signals get zeros.

    Counts are whole multiples of one step. And whatever the scene, two photons on a pair of neighbours are as often
    together as apart. In a clean mask they are always apart, and among spikes of any height seldom.
    """
    cores = [tile.crop(np.where(tile.gaps(), np.nan, tile.values)) for tile in tiles]
    values = np.concatenate([core.reshape(*unit.shape, -1) for core in cores], axis=2) * unit[..., None]
    values = values.reshape(len(unit), -1)
    zero = np.fmin.reduce(values, axis=1, keepdims=True)
    photon = values.min(axis=1, keepdims=True, where=values > zero, initial=np.inf) - zero
    counts = (values - zero) / photon
    is_whole = ~(np.abs(counts - np.round(counts)) > 0.01).any(axis=1)
    counts = np.round(counts)
    is_pair = counts[:, 1:] + counts[:, :-1] == 2
    apart = np.sum(is_pair & (counts[:, 1:] == 1), axis=1)
    together = is_pair.sum(axis=1) - apart
    chance = CONFIDENCE * np.sqrt(2 * together + apart)  # a sample is in two pairs
    is_even = np.abs(together - apart) < (together + apart) / 5 + chance
    is_counts = is_whole & is_even & (np.minimum(together, apart) >= FEWEST_PAIRS)
    return np.where(is_counts, photon[:, 0], 0), np.where(is_counts, zero[:, 0], 0)


@functools.cache
def _corrections() -> tuple[float, Array]:
    """Return the step of an even grid of v, and on it the inverse of Mäkitalo and Foi (2011), less v²/4."""
    means = np.linspace(0, LARGEST_ROOT_MEAN, 4000)[1:, None] ** 2
    k = np.arange(LARGEST_COUNT)
    probabilities = np.exp(k * np.log(means) - means - np.array([math.lgamma(count + 1) for count in k]))
    expected = np.append(photons.FLOOR, (probabilities * 2 * np.sqrt(k + 3 / 8)).sum(axis=1))
    grid, step = np.linspace(photons.FLOOR, expected[-1], TABLE_SIZE, retstep=True)
    return float(step), np.interp(grid, expected, np.append(0, means) - expected**2 / 4)


@dataclass(frozen=True)
class Counts:
    """Photons through a gain, which are transformed in place. Each figure is for a signal and channel."""

    photon: Array  # its value; 0 where the channel is not transformed
    zero: Array  # the value whose variance is 0
    is_raw: Array  # whether they are plain counts, and so cannot be negative

    def stabilise(self, values: Array) -> None:
        for row in self.photon.ravel().nonzero()[0]:
            own = values[row].reshape(-1)
            own -= float(self.zero.flat[row])
            own /= float(self.photon.flat[row])
            np.maximum(own, -3 / 8, out=own, where=own > -np.inf)  # read noise can take a count below 0
            np.sqrt(4 * own + 3 / 2, out=own)

    def restore(self, estimate: Array, tile: Shape) -> None:
        for row in self.photon.ravel().nonzero()[0]:
            own = estimate[row].reshape(-1)
            photons.restore(own, *_corrections())
            own *= float(self.photon.flat[row])
            own += float(self.zero.flat[row])
        if np.count_nonzero(self.is_raw) and (estimate < 0).any():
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
