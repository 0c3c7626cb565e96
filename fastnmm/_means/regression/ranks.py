"""Cosines of x's ranks. A discrete cosine transform gives all m coefficients, however x is spread."""

import math

import numpy as np
from numpy.typing import NDArray

from fastnmm._means.regression import rules
from fastnmm._means.regression.broken_line import BrokenLine
from fastnmm._means.regression.curves import Expansion, Noise
from fastnmm._means.regression.rows import Rows

Floats = NDArray[np.float64]

# The highest 1/4 of the frequencies are taken to hold noise alone.
NOISY_PART = 4


def expand(rows: Rows, sigma: float, rule: str, count: int) -> Expansion:
    from scipy.fft import dct

    mean = rows.y.mean()
    averaged = rows.group_means(rows.y - mean).repeat(rows.sizes)
    z = dct(averaged, norm="ortho")[:count] / math.sqrt(rows.count)
    z[0] += mean

    variance = sigma**2 / rows.count
    quadratic_form = variance * np.sum(rows.sizes * _without_constant(rows, z) ** 2) / rows.count
    noisy = rules.Coefficients(z, variance * _noise_shares(rows)[:count], variance, quadratic_form)
    shrunk = rules.shrink(noisy, rule, spare_first=True)

    fitted = shrunk.estimate[0] + _without_constant(rows, shrunk.estimate)
    return Expansion("rank", noisy, shrunk, BrokenLine(rows.distinct_x, fitted, _pointwise(rows, shrunk.errors)))


def _without_constant(rows: Rows, coefficients: Floats) -> Floats:
    """The sum of all terms but the first, at each distinct x."""
    from scipy.fft import idct

    at_each_rank = idct(np.append(0, coefficients[1:]), n=rows.count, norm="ortho") * math.sqrt(rows.count)
    return rows.group_means(at_each_rank)


def _pointwise(rows: Rows, errors: Floats) -> Floats:
    """Σ errorⱼφⱼ² at each distinct x. At rank i, φⱼ² is 1 + cos(πj(2i + 1)/m), but for φ₀², which is 1."""
    waves = np.fft.fft(np.append(0, errors[1:]), 2 * rows.count).real[1::2]
    return rows.group_means(errors.sum() + waves).clip(0)


def _noise_shares(rows: Rows) -> Floats:
    """How much of each cosine's variance survives the averaging of ties.

    That is φᵀPφ, for the matrix P that averages. A product of cosines is a sum of two, in i − j and in i + j + 1,
    so it is the Fourier transform of P's sums along diagonals and antidiagonals.
    """
    m = rows.count
    if not rows.tie_freedom:
        return np.ones(m)

    # Each row stands for the diagonal of its group's block that is as far from the main one as the row is from the top.
    starts = rows.starts.repeat(rows.sizes)
    sizes = rows.sizes.repeat(rows.sizes)
    lags = np.arange(m) - starts
    weights = (1 - lags / sizes) / np.where(lags, 1, 2)
    main_antidiagonals = 2 * starts + sizes

    sums = np.bincount(lags, 2 * weights, 2 * m)
    sums += np.bincount(main_antidiagonals - lags, weights, 2 * m)
    sums += np.bincount(main_antidiagonals + lags, weights, 2 * m)
    return np.append(1, np.fft.rfft(sums).real[1:m].clip(0) / m)


def estimate_noise(rows: Rows, values: Floats) -> Noise:
    """From the scatter of `values` within groups, and unless that is ample, from their highest frequencies."""
    from scipy.fft import dct

    squares = rows.scatter(values)
    freedom = rows.tie_freedom
    groups = rows.starts.size
    if freedom < groups:
        highest = dct(rows.group_means(values), norm="ortho")[1:][-max(groups // NOISY_PART, 1) :]
        squares += np.sum(highest**2) / np.mean(1 / rows.sizes)
        freedom += highest.size

    if not freedom:
        raise ValueError("one point cannot show its own noise: give sigma")
    return Noise(math.sqrt(squares / freedom), freedom)
