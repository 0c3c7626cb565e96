"""The sceptic's prior, which peaks at 0 and is fitted as if more zeros had been seen.

Data cannot tell an atom at 0 from mass just beside it, so a false sign rate must hold under this prior too.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import helper
from fastnmm._kernels.cpu.bayes import components
from fastnmm._kernels.cpu.bayes.families import LEAST_MEMBERS, RANGE, Fit, append_average
from fastnmm._kernels.cpu.bayes.weights import Likelihoods, Points, densities, fit_weights, likelihoods
from fastnmm._kernels.formulas.bayes import MORE_ZEROS, QUARTERS, QUARTILES, SCEPTIC_SIGMA, SIGMA_SLOPE, sigma_if_null
from fastnmm._kernels.formulas.bayes_mixture import LEAST, WEIGHT
from fastnmm._types import Array

_NARROWEST = 0.5  # of a sigma: a narrower normal takes so much data to tell from the atom that it could stand in for it
_SCEPTIC_ZEROS = 9.0  # means that the sceptic takes to be 0 before seeing any data, as in Stephens (2017)
# Elements that share a few replicates share their accidents too. These widen the null for all of them at once, and no
# number of elements averages that out. So the sceptic sees one more zero for each effect with this many degrees of
# freedom. It was chosen on splits of like yeast cultures, to be misled no more often than a moderated t test.
_SCEPTIC_DF = 4.0

_SLOPE_RIDGE = 10.0  # as if so many nulls had shown that sigma does not follow z
_WILD_LOG_SIGMA = 2.0  # against the typical one: a sigma that is much further off has no say in that slope
_TIED_VARIANCES = 1e-6  # relative: no quartile lies between variances that are so close

_TIED_SHARES = 1e-9
_BISECTIONS = 36  # of a share


@helper
def _fit_with_more_zeros(points: Points, mixture: Array, doubt: float) -> Fit:
    """Return the weights that would fit best if more zeros had been seen, and the score of the plain fit."""
    table = likelihoods(points, mixture)
    score = fit_weights(table, points.weight, mixture)[0] - components.count_parameters(mixture)

    # The last point of the padding becomes the zeros, which only the atom explains.
    counts = points.weight.copy()
    counts[-1] = _SCEPTIC_ZEROS
    for k in range(len(mixture)):
        table.matrix[k, -1] = k == 0
    table.bands[0, 1] = len(counts)
    fit_weights(table, counts, mixture)
    if doubt:
        counts[-1] += doubt * (1 - mixture[0, WEIGHT])
        fit_weights(table, counts, mixture)
    return Fit(mixture, score)


@helper
def _quartiles(points: Points, n: float) -> Array:
    """Return the variance that ends each quarter of the elements. Equal ones stay together, so some may be empty."""
    ends = np.full(QUARTERS, np.inf)
    misses = np.full(QUARTERS, np.inf)
    below = previous = 0.0
    for i in np.argsort(points.variance):
        for quarter in range(QUARTERS - 1 if points.variance[i] > previous * (1 + _TIED_VARIANCES) else 0):
            miss = abs(below / n - (quarter + 1) / QUARTERS)
            if below and miss < misses[quarter] - _TIED_SHARES:
                misses[quarter] = miss
                ends[quarter] = math.sqrt(previous) * math.sqrt(points.variance[i])
        below += points.weight[i]
        previous = points.variance[i]
    return ends


@helper
def _share_of_effects(counts: Array, null: Array, slab: Array, zeros: float) -> float:
    """Return the slab's likeliest share, given some zeros and the counts and the two densities of some points."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        share = (low + high) / 2
        slope = (counts * (slab - null) / ((1 - share) * null + share * slab)).sum() - zeros / (1 - share)
        low, high = (share, high) if slope > 0 else (low, share)
    return share


@helper
def _fit_zeros_by_quarter(points: Points, table: Likelihoods, sceptic: Array, zeros: float, figures: Array) -> None:
    """Fit the weight of the sceptic's atom again in each quarter of the sigmas, and note by how much its odds rise.

    Noisy elements may be null where precise ones are real. The odds never fall, so this is safe even if sigma was
    computed from z. The quarters share the `zeros` that the sceptic has seen beforehand.
    """
    n = points.weight.sum()
    ends = _quartiles(points, n)
    if ends[0] == np.inf:
        return

    slab_share = sceptic[1:, WEIGHT].sum()
    weights = sceptic[:, WEIGHT] / slab_share
    weights[0] = 0.0
    slab = densities(table, weights)
    for quarter in range(QUARTERS):
        start = ends[quarter - 1] if quarter else 0.0
        own = np.flatnonzero((start < points.variance) & (points.variance <= ends[quarter]))
        members = points.weight[own].sum()
        if members:
            share = _share_of_effects(points.weight[own], table.matrix[0][own], slab[own], zeros * members / n)
            share = max(share, LEAST_MEMBERS / (members + 1))
            figures[MORE_ZEROS + quarter] = max((1 - share) / share * slab_share / sceptic[0, WEIGHT] - 1, 0.0)
        if quarter:
            figures[QUARTILES + quarter - 1] = math.sqrt(start)


@helper
def _in_own_sigmas(given: Points) -> tuple[Points, float]:
    """Return each point in units of its own sigma, and what that adds to a log-likelihood."""
    z = np.minimum(np.maximum(given.z / np.sqrt(given.variance), -RANGE), RANGE)
    spread = np.minimum(given.spread / given.variance, RANGE**2)
    points = Points(z, z, given.weight, spread, np.ones(len(z)), given.noise_variances, given.noise_weights)
    return points, (given.weight * np.log(given.variance)).sum() / 2


@helper
def _sigma_slope(points: Points) -> float:
    """Return the slope of log sigma on z/sigma among the elements that look null.

    It is not 0 if sigma was computed from the estimate. Nulls then fall too many of their own sigmas to one side.
    """
    scores = points.raw / np.sqrt(points.variance)
    logs = 0.5 * np.log(points.variance)
    weights = points.weight * np.exp(-0.5 * (scores**2 + (logs / _WILD_LOG_SIGMA) ** 2))
    deviations = scores - (weights * scores).sum() / (weights.sum() + LEAST)
    return float((weights * deviations * logs).sum() / ((weights * deviations * deviations).sum() + _SLOPE_RIDGE))


@helper
def fit_sceptic(given: Points, inverse_dfs: float, out: Array, figures: Array) -> int:
    """Write the sceptic's prior to `out`, and return its length.

    It is the average of a symmetric fit, which costs fewer discoveries where the data allows it, and a lopsided one.
    `inverse_dfs` is a sum over the elements.
    """
    doubt = _SCEPTIC_DF * inverse_dfs  # how many more zeros to see, if it would otherwise find none
    figures[SIGMA_SLOPE] = slope = _sigma_slope(given)
    points = Points(given.raw, given.raw, given.weight, given.spread, given.variance.copy(), *given[5:])
    for i in range(len(given.z)):
        points.variance[i] = sigma_if_null(given.raw[i], math.sqrt(given.variance[i]), slope) ** 2
    symmetric = _fit_with_more_zeros(points, components.peaked_at_zero(points, _NARROWEST, False), doubt)
    if doubt:
        # Shared accidents look like effects in proportion to sigma, so the sceptic's may be so too if that fits better.
        scaled, added = _in_own_sigmas(points)
        other = _fit_with_more_zeros(scaled, components.peaked_at_zero(scaled, _NARROWEST, False), doubt)
        if other.score - added > symmetric.score + 1:
            points, symmetric = scaled, other
            figures[SCEPTIC_SIGMA] = 1.0
    lopsided = _fit_with_more_zeros(points, components.peaked_at_zero(points, _NARROWEST, True), doubt)
    out[0, :] = 0.0
    count = append_average([symmetric, lopsided], 1.0, out, 1)
    if count > 1:
        zeros = _SCEPTIC_ZEROS + doubt * (1 - out[0, WEIGHT])
        _fit_zeros_by_quarter(given, likelihoods(points, out[:count]), out[:count], zeros, figures)
    return count
