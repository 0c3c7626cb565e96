"""Cosines of x's ranks. A discrete cosine transform gives all m coefficients, however x is spread."""

import math

import numpy as np
import scipy

from fastnmm._means.regression import rules
from fastnmm._means.regression.curves import BrokenLine, Expansion
from fastnmm._means.regression.data import SortedData
from fastnmm._types import Floats


def expand(data: SortedData, sigma: float, rule: str, count: int) -> Expansion:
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
    return Expansion("rank", noisy, shrunk, BrokenLine(data.distinct_x, fitted, _curve_variances(data, shrunk.errors)))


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
