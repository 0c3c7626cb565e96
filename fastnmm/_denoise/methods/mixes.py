"""Choosing how each band, or group of bands, mixes its gates, by SURE.

The estimate is linear in the mixes b, so SURE is bᵀ·products·b − 2·divergencesᵀb plus the noise's variance, and those
sums add over tiles (Blu and Luisier 2007).

With gates h, a band keeps share·(1 − h₀) + a₀h₀ + a₁(h₀ − h₁) + a₂(h₀ − h₂) of a coefficient, where the shares of the
wavelets add up to 1. So its mixes are (share − a₀ − a₁ − a₂, a₁, a₂). Each a lies between 0 and 1, which keeps the fit
sane when sigma is wrong, and is drawn toward a prior, which does so when samples are few.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.cpu.wavelet import quadratic
from fastnmm._kernels.formulas.gates import GATES
from fastnmm._types import Floats, Integers, Mask

PRIOR = 0.0, 0.5, 0.5  # of a: the two lower gates in equal parts
RIDGE = 4.0  # the prior's weight, in samples of pure noise
WIDEST_GATE = 1.0, 0.0, 0.0  # its mixes
CLEAR_GAIN = (
    0.005  # of the variance of the noise: more than SURE seems to gain on pure noise whose sigma is a little off
)
LEAST_SHARE = 0.1  # a basis with less adds about a hundredth of a decibel, and is not worth its time
SUM_PENALTY = 1e4  # holds the sum of the bases' shares at 1; their products are about 1
_MIXES_OF_A = np.array([[-1.0, -1, -1], [0, 1, 0], [0, 0, 1]])


class Risk(NamedTuple):
    """The terms of SURE for one sample of each row, in units of the noise's scale."""

    squares: Floats  # of what is removed
    divergence: Floats
    variance: Floats  # the mean of g

    def excess(self) -> Floats:
        """Return SURE, less the variance of the noise."""
        return self.squares - 2 * self.divergence


class Moments(NamedTuple):
    """Sums over each row's live samples, in units of its noise's scale."""

    products: Floats  # (rows, terms, terms)
    divergences: Floats  # (rows, terms)
    samples: Floats  # (rows,)
    variance: Floats  # (rows,): of g

    @classmethod
    def total(cls, parts: Sequence["Moments"]) -> "Moments":
        return cls(*map(functools.partial(functools.reduce, np.add), zip(*parts, strict=True)))

    def padded(self, terms: int) -> "Moments":
        """Return the sums with zeros for more terms, whose mixes are then the prior's."""
        rows, own = self.divergences.shape
        if own == terms:
            return self
        products, divergences = np.zeros((rows, terms, terms)), np.zeros((rows, terms))
        products[:, :own, :own] = self.products
        divergences[:, :own] = self.divergences
        return self._replace(products=products, divergences=divergences)

    def pooled(self, chosen: Mask) -> "Moments":
        """Return the sums, with their mean in place of those of the channels that each signal has `chosen`."""
        if not chosen.any():
            return self
        weights = chosen / np.maximum(chosen.sum(axis=1, keepdims=True), 1)

        def pool(field: Floats) -> Floats:
            by_channel = field.reshape(*chosen.shape, -1)
            mean = np.einsum("sc,scn->sn", weights, by_channel)[:, None]
            return np.where(chosen[..., None], mean, by_channel).reshape(field.shape)

        return Moments(*map(pool, self))

    def mean_variance(self) -> Floats:
        return np.where(self.variance > 0, self.variance / np.maximum(self.samples, 1), 1)

    def risk(self, mixes: Floats) -> Risk:
        """Return the risk of removing each row's terms with these weights."""
        across = mixes.reshape(len(mixes), 1, -1)
        count = np.maximum(self.samples, 1)
        squares = (across @ self.products @ across.swapaxes(1, 2)).ravel()
        divergence = (across @ self.divergences[..., None]).ravel()
        return Risk(squares / count, divergence / count, self.mean_variance())


def solve(moments: Moments, band_variance: Floats, wavelets: int) -> Floats:
    """Return the mixes by row, band and gate. The wavelets have equal shares, unless SURE prefers one alone.

    One that does not suit a signal keeps its share of the noise, as Haar's does on a strong smooth wave.
    """
    best = _solve(moments, band_variance, 1 / wavelets)
    each = band_variance.shape[1] // wavelets
    for wavelet in range(wavelets if wavelets > 1 else 0):
        bands = slice(wavelet * each, (wavelet + 1) * each)
        terms = slice(bands.start * GATES, bands.stop * GATES)
        own = moments._replace(products=moments.products[:, terms, terms], divergences=moments.divergences[:, terms])
        alone = _solve(own, band_variance[:, bands], 1.0)

        is_better = own.risk(alone).excess() < moments.risk(best).excess()
        best[is_better] = 0
        best[is_better, bands] = alone[is_better]
    return best


def shows_nothing(mixes: Floats, moments: Moments, pooled: Integers, wavelets: int) -> Mask:
    """Return for each row whether its mixes gain no more than chance on the widest gate alone, which removes most.

    The moments of each are the mean of so many `pooled` rows. SURE gains about two samples for each weight by chance.
    """
    widest = np.broadcast_to(np.divide(WIDEST_GATE, wavelets), mixes.shape)
    gain = moments.risk(widest).excess() - moments.risk(mixes).excess()
    chance = 2 * mixes[0].size / np.maximum(pooled * moments.samples, 1)
    return np.asarray(gain <= (CLEAR_GAIN + chance) * moments.mean_variance())


def shares_of_bases(moments: Moments, is_noisy: Mask) -> Floats:
    """Return each row's shares of some finished estimates, which add up to 1. A row without noise gets the first."""
    count = moments.divergences.shape[1]
    penalty = SUM_PENALTY * moments.variance[:, None]
    matrices = moments.products + penalty[..., None] * (1 + np.eye(count) / SUM_PENALTY**2)
    shares = _minimise(matrices, moments.divergences + penalty, np.full(count, 1 / count))
    shares[shares < LEAST_SHARE] = 0
    return np.where(is_noisy[:, None], shares / shares.sum(axis=1, keepdims=True), np.eye(1, count))


@functools.lru_cache(64)
def _parameters(bands: int, share: float) -> tuple[Floats, Floats, Floats]:
    """Return the matrix and the offset that take a to the mixes, and a's prior."""
    matrix = np.kron(np.eye(bands), _MIXES_OF_A)
    return matrix, np.tile([share, 0, 0], bands)[:, None], share * np.tile(PRIOR, bands)


def _solve(moments: Moments, band_variance: Floats, share: float) -> Floats:
    rows, bands = band_variance.shape
    to_mixes, offset, prior = _parameters(bands, share)
    ridge = (band_variance * (RIDGE * moments.mean_variance()[:, None])).repeat(GATES, axis=1)
    half_turned = to_mixes.T @ moments.products
    matrices = half_turned @ to_mixes
    matrices.reshape(rows, -1)[:, :: len(prior) + 1] += ridge
    linear = (to_mixes.T @ moments.divergences[..., None] - half_turned @ offset)[..., 0] + ridge * prior
    a = _minimise(matrices, linear, prior)
    return (offset + to_mixes @ a[..., None]).reshape(rows, bands, GATES)


def _minimise(matrices: Floats, linear: Floats, start: Floats) -> Floats:
    """Return for each row the x between 0 and 1 that minimises xᵀ·matrix·x/2 − linearᵀx."""
    points = start[None].repeat(len(linear), axis=0)
    quadratic.minimise_in_unit_box(matrices, linear, points, matrices.copy(), np.empty((3, len(start))))
    return points
