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

from fastnmm._engine.blocks import Array
from fastnmm._kernels.cpu.wavelet import quadratic
from fastnmm._kernels.cpu.wavelet.gates import GATES

PRIOR = 0.0, 0.5, 0.5  # of a: the two lower gates in equal parts
RIDGE = 4.0  # the prior's weight, in samples of pure noise
FIXED = 0.0, 1.0, 0.0  # the mixes where SURE cannot be trusted: the middle gate alone
_MIXES_OF_A = np.array([[-1.0, -1, -1], [0, 1, 0], [0, 0, 1]])


class Moments(NamedTuple):
    """Sums over each row's live samples, in units of its noise's scale."""

    products: Array  # (rows, terms, terms)
    divergences: Array  # (rows, terms)
    samples: Array  # (rows,)
    variance: Array  # (rows,): of g

    def padded(self, terms: int) -> "Moments":
        """With zeros for more terms, whose mixes are then the prior's."""
        rows, own = self.divergences.shape
        if own == terms:
            return self
        products = np.zeros((rows, terms, terms))
        products[:, :own, :own] = self.products
        divergences = np.zeros((rows, terms))
        divergences[:, :own] = self.divergences
        return self._replace(products=products, divergences=divergences)

    @classmethod
    def total(cls, parts: Sequence["Moments"]) -> "Moments":
        if len(parts) == 1:
            return parts[0]
        return cls(*(functools.reduce(np.add, field) for field in zip(*parts, strict=True)))


class Solution(NamedTuple):
    """For each row. The figures are for one sample, in units of the noise's scale."""

    mixes: Array  # (rows, bands, gates)
    squares: Array  # of what is removed
    divergence: Array
    variance: Array  # the mean of g

    def excess(self) -> Array:
        """SURE, less the variance of the noise."""
        return np.asarray(self.squares - 2 * self.divergence)


@functools.lru_cache(64)
def _parameters(bands: int, share: float) -> tuple[Array, Array, Array]:
    """The matrix and the offset that take a to the mixes, and a's prior."""
    matrix = np.kron(np.eye(bands), _MIXES_OF_A)
    return matrix, np.tile([share, 0, 0], bands)[:, None], share * np.tile(PRIOR, bands)


def solve(moments: Moments, band_variance: Array, wavelets: int) -> Solution:
    """The wavelets have equal shares, unless SURE prefers one alone.

    One that does not suit a signal keeps its share of the noise, as Haar's does on a strong smooth wave.
    """
    best = _solve(moments, band_variance, 1 / wavelets)
    each = band_variance.shape[1] // wavelets
    for wavelet in range(wavelets if wavelets > 1 else 0):
        bands = slice(wavelet * each, (wavelet + 1) * each)
        terms = slice(bands.start * GATES, bands.stop * GATES)
        own = moments._replace(products=moments.products[:, terms, terms], divergences=moments.divergences[:, terms])
        alone = _solve(own, band_variance[:, bands], 1.0)

        is_better = alone.excess() < best.excess()
        best.mixes[is_better] = 0
        best.mixes[is_better, bands] = alone.mixes[is_better]
        best.squares[is_better] = alone.squares[is_better]
        best.divergence[is_better] = alone.divergence[is_better]
    return best


def _solve(moments: Moments, band_variance: Array, share: float) -> Solution:
    rows, bands = band_variance.shape
    to_mixes, offset, prior = _parameters(bands, share)
    products = moments.products
    divergences = moments.divergences[..., None]
    count = np.maximum(moments.samples, 1)
    variance = np.where(moments.variance > 0, moments.variance / count, 1)

    ridge = (band_variance * (RIDGE * variance[:, None])).repeat(GATES, axis=1)
    half_turned = to_mixes.T @ products
    matrices = half_turned @ to_mixes
    matrices.reshape(rows, -1)[:, :: len(prior) + 1] += ridge
    linear = (to_mixes.T @ divergences - half_turned @ offset)[..., 0] + ridge * prior
    a = prior[None].repeat(rows, axis=0)
    quadratic.minimise_in_unit_box(matrices, linear, a, matrices.copy(), np.empty((3, len(prior))))

    mixes = offset + to_mixes @ a[..., None]
    across = mixes.swapaxes(1, 2)
    squares = (across @ products @ mixes).ravel()
    divergence = (across @ divergences).ravel()
    return Solution(mixes.reshape(rows, bands, GATES), squares / count, divergence / count, variance)
