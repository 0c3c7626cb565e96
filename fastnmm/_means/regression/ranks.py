"""Cosines of x's ranks. A discrete cosine transform gives all m coefficients, however x is spread."""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from fastnmm._means.regression import rules
from fastnmm._means.regression.data import SortedData
from fastnmm._types import Floats

# How far the curve bends is measured at this many of the data's x, over this many widths. It is needed only roughly.
PROBES = 500
WIDTHS = 24


@dataclass(frozen=True, eq=False)
class BrokenLine:
    """Straight lines between fitted points, with an error that grows in the gaps."""

    x: Floats  # sorted and distinct
    fitted: Floats
    errors: Floats  # the expected squared error of each fitted value

    def values(self, x: Floats) -> Floats:
        return np.interp(x, self.x, self.fitted)

    def variances(self, x: Floats) -> Floats:
        # Within a gap, the curve is taken to stray from the line as far as it does from chords that long elsewhere.
        at_ends = np.interp(x, self.x, self.errors)
        if self.x.size < 2:
            return at_ends

        right = np.searchsorted(self.x, x).clip(1, self.x.size - 1)
        width = self.x[right] - self.x[right - 1]
        across = (x - self.x[right - 1]) / width
        return np.asarray(at_ends + 4 * across * (1 - across) * self._chord_errors(width))

    def _chord_errors(self, widths: Floats) -> Floats:
        """Return the mean squared distance from the curve to the middle of a chord of each width."""
        gaps = np.diff(self.x)
        grid = np.geomspace(np.median(gaps), gaps.max(), WIDTHS)
        probes = self.x[:: -(-self.x.size // PROBES)]

        reach = grid[:, None] / 2
        chords = (self.values(probes - reach) + self.values(probes + reach)) / 2
        squares = np.mean((chords - self.values(probes)) ** 2, axis=1)

        # A curve that repeats meets its chords at some widths, which says nothing of the rest of a gap.
        rising = np.maximum.accumulate(squares)
        return np.asarray(np.interp(widths, np.append(0, grid), np.append(0, rising)))


def expand(data: SortedData, sigma: float, rule: str, count: int) -> rules.Expansion:
    """Return the expansion in the first `count` cosines."""
    mean = data.y.mean()
    averaged = data.group_means(data.y - mean).repeat(data.sizes)
    z = scipy.fft.dct(averaged, norm="ortho")[:count] / math.sqrt(data.count)
    z[0] += mean

    variance = sigma**2 / data.count
    quadratic_form = variance * np.sum(data.sizes * _without_constant(data, z) ** 2) / data.count
    noisy = rules.Coefficients(z, variance * _noise_shares(data)[:count], variance, quadratic_form)
    shrunk = rules.shrink(noisy, rule, spare_first=True)

    fitted = shrunk.estimate[0] + _without_constant(data, shrunk.estimate)
    curve = BrokenLine(data.distinct_x, fitted, _curve_variances(data, shrunk.errors))
    return rules.Expansion("rank", noisy, shrunk, curve)


def _without_constant(data: SortedData, coefficients: Floats) -> Floats:
    """Return the sum of all terms but the first, at each distinct x."""
    at_each_rank = scipy.fft.idct(np.append(0, coefficients[1:]), n=data.count, norm="ortho") * math.sqrt(data.count)
    return data.group_means(at_each_rank)


def _curve_variances(data: SortedData, errors: Floats) -> Floats:
    """Return Σ errorⱼφⱼ² at each distinct x. At rank i, φⱼ² is 1 + cos(πj(2i + 1)/m), but for φ₀², which is 1."""
    waves = np.fft.fft(np.append(0, errors[1:]), 2 * data.count).real[1::2]
    return data.group_means(errors.sum() + waves).clip(0)


def _noise_shares(data: SortedData) -> Floats:
    """Return how much of each cosine's variance survives the averaging of ties.

    That is φᵀPφ, for the matrix P that averages. A product of cosines is a sum of two, in i − j and in i + j + 1,
    so it is the Fourier transform of P's sums along diagonals and antidiagonals.
    """
    m = data.count
    if not data.tie_freedom:
        return np.ones(m)

    # Each row stands for the diagonal of its group's block that is as far from the main one as the row is from the top.
    starts = data.starts.repeat(data.sizes)
    sizes = data.sizes.repeat(data.sizes)
    lags = np.arange(m) - starts
    weights = (1 - lags / sizes) / np.where(lags, 1, 2)
    main_antidiagonals = 2 * starts + sizes

    sums = np.bincount(lags, 2 * weights, 2 * m)
    sums += np.bincount(main_antidiagonals - lags, weights, 2 * m)
    sums += np.bincount(main_antidiagonals + lags, weights, 2 * m)
    return np.append(1, np.fft.rfft(sums).real[1:m].clip(0) / m)
