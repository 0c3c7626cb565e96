"""The noise in y: its level, and how that varies with x."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from fastnmm._means.regression.data import SortedData
from fastnmm._means.regression.rules import Expansion
from fastnmm._types import Floats, Integers

NOISY_SHARE = 0.25  # of the frequencies: the highest are taken to hold noise alone
SMOOTH_SHARE = 0.25  # the lowest hold the curve's slope, and only 2.5% of the noise in differences

# The noise may change between bins of at least this many rows. The search costs the square of their number.
FEWEST_ROWS_IN_BIN = 5
MOST_BINS = 200
# The cost of a step, over log m. Schwarz's criterion gives 2, for its place and its height. Squared differences that
# share a row are correlated, which makes their sums vary 1.5 times as much as those of independent squares.
STEP_PENALTY = 2 * 1.5
# A variance below this share of the mean adds nothing to an interval, beside the bias of smoothing.
NEGLIGIBLE_VARIANCE = 0.01


class NoiseLevel(NamedTuple):
    sigma: float  # its root mean square over the rows
    freedom: float  # the estimate's degrees of freedom; infinite if sigma was given
    relative: Floats | None = None  # each row's variance over sigma², if that varies


def estimate_noise(data: SortedData, values: Floats) -> NoiseLevel:
    """Estimate sigma from the scatter of `values` at tied x and, if ties are few, their highest frequencies."""
    means = data.group_means(values)
    squares = np.sum((values - means.repeat(data.sizes)) ** 2)
    freedom = data.tie_freedom
    if freedom < means.size:
        highest = scipy.fft.dct(means, norm="ortho")[1:][-max(int(NOISY_SHARE * means.size), 1) :]
        squares += np.sum(highest**2) / np.mean(1 / data.sizes)
        freedom += highest.size

    if not freedom:
        raise ValueError("one point cannot show its own noise: give sigma")
    return NoiseLevel(math.sqrt(squares / freedom), freedom)


def with_steps(noise: NoiseLevel, data: SortedData, values: Floats) -> NoiseLevel:
    """Fit the noise's variance as a step function of x. Where it has no clear step, return `noise` as it is.

    This uses differences between neighbours, since a fit that has followed the noise leaves none in its residuals.
    """
    if not noise.sigma or data.starts.size < 2:
        return noise
    means = data.group_means(values)
    scatter = np.add.reduceat((values - means.repeat(data.sizes)) ** 2, data.starts)
    spectrum = scipy.fft.dct(means)
    spectrum[: int(SMOOTH_SHARE * means.size)] = 0
    differences = np.diff(scipy.fft.idct(spectrum)) ** 2 / (1 / data.sizes[1:] + 1 / data.sizes[:-1])
    either_side = np.convolve(np.pad(differences, 1, "edge"), [0.5, 0.5], "valid")
    squares = (scatter + either_side) / noise.sigma**2 + NEGLIGIBLE_VARIANCE * data.sizes

    counts = np.append(data.starts, data.count)
    totals = np.append(0, np.cumsum(squares))
    bin_count = min(data.count // FEWEST_ROWS_IN_BIN, MOST_BINS)
    bins = np.unique(np.searchsorted(counts, np.linspace(0, data.count, bin_count + 1)))
    steps = bins[_change_points(counts[bins], totals[bins], STEP_PENALTY * math.log(data.count))]
    if steps.size <= 2:
        return noise

    # A variance from few rows is uncertain. With n − 2 for n, it is that of Student's t.
    sizes = np.diff(counts[steps])
    variances = np.diff(totals[steps]) / np.maximum(sizes - 2, 1)
    return noise._replace(relative=variances.repeat(sizes))


def variance_factors(data: SortedData, expansion: Expansion, noise: NoiseLevel) -> tuple[Floats, Floats]:
    """Return a table of x, and of the factor by which uneven noise multiplies the curve's variance there.

    The curve is a weighted mean of y, so its variance is the noise's, averaged with the squares of those weights.
    The rest of its expected error is the bias of smoothing, which the noise at one x does not change.
    """
    if noise.relative is None:
        return data.x[:1].copy(), np.ones(1)

    # In the ranks of x, mirrored at both ends, the fit is nearly a filter with the shrinkage factors for its gains.
    variances, errors = expansion.noisy.variances, expansion.shrunk.errors
    gains = np.divide(errors, variances, out=np.zeros(errors.size), where=variances > 0).clip(0, 1)
    weights = np.fft.irfft(gains, 2 * data.count) ** 2
    mirrored = np.append(noise.relative, noise.relative[::-1])
    averaged = np.fft.irfft(np.fft.rfft(mirrored) * np.fft.rfft(weights / weights.sum()))[: data.count]

    from_noise = np.sum(gains**2 * np.minimum(variances, noise.sigma**2 / data.count)) / errors.sum()
    return data.distinct_x, 1 + from_noise * (data.group_means(averaged) - 1)


def _change_points(counts: Integers, totals: Floats, penalty: float) -> list[int]:
    """Return the edges, with both ends, of the stretches of equal variance that best explain some squares.

    `counts` and `totals` are cumulative. This is optimal partitioning: a stretch costs −2 log likelihood and `penalty`.
    """
    least_costs = np.zeros(counts.size)
    last_starts = np.zeros(counts.size, int)
    for stop in range(1, counts.size):
        sizes = counts[stop] - counts[:stop]
        costs = least_costs[:stop] + sizes * np.log((totals[stop] - totals[:stop]) / sizes) + penalty
        last_starts[stop] = np.argmin(costs)
        least_costs[stop] = costs.min()

    edges = [counts.size - 1]
    while edges[-1]:
        edges.append(int(last_starts[edges[-1]]))
    return edges[::-1]
