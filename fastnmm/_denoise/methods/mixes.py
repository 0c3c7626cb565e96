"""Choosing how each band, or group of bands, mixes its gates, by SURE.

The estimate is linear in the mixes b, so SURE is bᵀ·products·b − 2·divergencesᵀb plus the noise's variance, and those
sums add over tiles (Blu and Luisier 2007).
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.cpu.wavelet import quadratic
from fastnmm._kernels.formulas.gates import GATES
from fastnmm._types import Floats, Integers, Mask

RIDGE = 4.0  # the prior's weight, in samples of pure noise
WIDEST_GATE = 1.0, 0.0, 0.0  # its mixes
CLEAR_GAIN = 0.005  # of the noise's variance: more than SURE seems to gain on pure noise whose sigma is a little off
LEAST_SHARE = 0.1  # a basis with less adds about a hundredth of a decibel, and is not worth its time
SUM_PENALTY = 1e4  # holds the sum of the bases' shares at 1; their products are about 1


class Risk(NamedTuple):
    """The terms of SURE for one sample of each row, in units of the noise's scale."""

    squares: Floats  # of what is removed
    divergence: Floats
    variance: Floats  # the mean of g

    def excess(self) -> Floats:
        """Return SURE, less the variance of the noise."""
        return self.squares - 2 * self.divergence


class Moments(NamedTuple):
    """Sums over each row's live samples, in units of its noise's scale. They are contiguous, for the kernels."""

    products: Floats  # (rows, terms, terms)
    divergences: Floats  # (rows, terms)
    samples: Floats  # (rows,)
    variance: Floats  # (rows,): of g

    @classmethod
    def total(cls, parts: Sequence["Moments"]) -> "Moments":
        if len(parts) == 1:
            return parts[0]
        return cls(*(functools.reduce(np.add, field) for field in zip(*parts, strict=True)))

    def pooled(self, chosen: Mask) -> "Moments":
        """Return the sums, with their mean in place of those of the channels that each signal has `chosen`."""
        weights = chosen / np.maximum(chosen.sum(axis=1, keepdims=True), 1)

        def pool(field: Floats) -> Floats:
            by_channel = field.reshape(*chosen.shape, -1)
            mean = np.einsum("sc,scn->sn", weights, by_channel)[:, None]
            return np.where(chosen[..., None], mean, by_channel).reshape(field.shape)

        return Moments(*map(pool, self))

    def mean_variance(self) -> Floats:
        return np.divide(self.variance, self.samples, out=np.ones(len(self.samples)), where=self.variance > 0)

    def risk(self, mixes: Floats) -> Risk:
        """Return the risk of removing each row's terms with these weights."""
        out = np.empty((2, len(mixes)))
        quadratic.risks(self.products, self.divergences, self.samples, mixes.reshape(len(mixes), -1), out)
        return Risk(out[0], out[1], self.mean_variance())


def solve(moments: Moments, band_variance: Floats, wavelets: int) -> Floats:
    """Return the mixes by row, band and gate."""
    ridge = np.multiply(band_variance, RIDGE * moments.mean_variance()[:, None], order="C")
    mixes = np.empty(moments.divergences.shape)
    quadratic.solve(moments.products, moments.divergences, ridge, wavelets, mixes)
    return mixes.reshape(len(mixes), -1, GATES)


def shows_nothing(mixes: Floats, moments: Moments, pooled: Integers, wavelets: int) -> Mask:
    """Return for each row whether its mixes gain no more than chance on the widest gate alone, which removes most.

    The moments of each are the mean of so many `pooled` rows. SURE gains about two samples for each weight by chance.
    """
    widest = np.full(mixes.shape, np.divide(WIDEST_GATE, wavelets))
    gain = moments.risk(widest).excess() - moments.risk(mixes).excess()
    chance = 2 * mixes[0].size / np.maximum(pooled * moments.samples, 1)
    return np.asarray(gain <= (CLEAR_GAIN + chance) * moments.mean_variance())


def shares_of_bases(moments: Moments, is_noisy: Mask) -> Floats:
    """Return each row's shares of some finished estimates, which add up to 1. A row without noise gets the first."""
    count = moments.divergences.shape[1]
    penalty = SUM_PENALTY * moments.variance[:, None]
    matrices = moments.products + penalty[..., None] * (1 + np.eye(count) / SUM_PENALTY**2)
    shares = np.full(moments.divergences.shape, 1 / count)
    quadratic.minimise_in_unit_box(matrices, moments.divergences + penalty, shares)
    shares[shares < LEAST_SHARE] = 0
    return np.where(is_noisy[:, None], shares / shares.sum(axis=1, keepdims=True), np.eye(1, count))
