"""The likelihood matrix of a mixture whose components are given, and the sums over it."""

from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array, helper, inline, kernel
from fastnmm._kernels.cpu.bayes.points import PADDING, Points
from fastnmm._kernels.cpu.simd.elementary import exp, log, sqrt
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import (
    Vector,
    bits,
    convert,
    load,
    maximum,
    muladd,
    splat,
    store,
    total,
    where,
)

# At the optimum a point's density is at least its share of the data, so an entry below this adds nothing to it.
_NEGLIGIBLE = 1e-20
_COVERED = 0.5  # the fit starts from few components, such that each point has one that is this good


class Likelihoods(NamedTuple):
    """Each component's density at each point, over that point's greatest."""

    matrix: Array  # float32, with a row for each component
    bands: Array  # for each component, the start and the stop of the points where it is not 0
    log_scale: float  # what the division took from the log-likelihood


@kernel
def likelihoods(points: Points, means: Array, sds: Array) -> Likelihoods:
    size = len(points.z)
    matrix = np.empty((len(means), size), np.float32)
    bands = np.zeros((len(means), 2), np.int64)
    exponents = np.empty(len(means) * LANES)
    heights = np.empty(len(means) * LANES)
    log_scale = splat(0.0, LANES)

    for i in range(0, size, LANES):
        top_exponent = splat(-np.inf, LANES)
        height = splat(0.0, LANES)
        for k in range(len(means)):
            if k == 0 or sds[k] != sds[k - 1]:
                height = 1.0 / sqrt(load(points.variance, i, LANES) + sds[k] * sds[k])
            distance = load(points.z, i, LANES) - means[k]
            exponent = -0.5 * muladd(distance, distance, load(points.spread, i, LANES)) * height * height
            top_exponent = maximum(top_exponent, exponent)
            store(exponents, k * LANES, exponent)
            store(heights, k * LANES, height)

        top_density = splat(0.0, LANES)
        for at in range(0, len(heights), LANES):
            density = load(heights, at, LANES) * exp(load(exponents, at, LANES) - top_exponent)
            top_density = maximum(top_density, density)
            store(heights, at, density)
        log_scale = log_scale + load(points.weight, i, LANES) * (top_exponent + log(top_density))

        rescale = 1.0 / top_density
        for k in range(len(means)):
            density = load(heights, k * LANES, LANES) * rescale
            matters = density > _NEGLIGIBLE
            store(matrix, k * size + i, where(matters, density, 0.0))
            if bits(matters):
                if bands[k, 1] == 0:
                    bands[k, 0] = i // PADDING * PADDING
                bands[k, 1] = (i // PADDING + 1) * PADDING
    return Likelihoods(matrix, bands, total(log_scale))


@inline
def entries(matrix: Array, component: int, start: int) -> Vector:
    return convert(load(matrix, component * matrix.shape[1] + start, PADDING), np.float64)


@helper
def densities(table: Likelihoods, weights: Array) -> Array:
    """The mixture's, at each point."""
    mixed = np.zeros(table.matrix.shape[1])
    for k in range(len(weights)):
        if weights[k] > 0:
            for i in range(table.bands[k, 0], table.bands[k, 1], PADDING):
                store(mixed, i, muladd(entries(table.matrix, k, i), weights[k], load(mixed, i, PADDING)))
    return mixed


@kernel
def mean_log_likelihood(table: Likelihoods, shares: Array, weights: Array) -> float:
    """Without the `log_scale`. `shares` are the points' weights over their sum, here and below."""
    mixed = densities(table, weights)
    terms = splat(0.0, LANES)
    for i in range(0, len(shares), LANES):
        terms = terms + load(shares, i, LANES) * log(load(mixed, i, LANES))
    return float(total(terms))


@kernel
def starting_weights(table: Likelihoods, shares: Array) -> Array:
    """Each point's share goes to a component already chosen, if one is good enough, or else to its best."""
    weights = np.zeros(len(table.matrix))
    chosen = np.empty(len(table.matrix), np.int64)
    count = 0
    for i in range(len(shares)):
        at = count - 1
        while at >= 0 and table.matrix[chosen[at], i] < _COVERED:
            at -= 1
        if at < 0:
            at = count
            count += 1
            chosen[at] = 0
            for k in range(len(weights)):
                if table.matrix[k, i] > table.matrix[chosen[at], i]:
                    chosen[at] = k
        weights[chosen[at]] += shares[i]
    return weights


@kernel
def memberships(table: Likelihoods, points: Points, weights: Array, sds: Array) -> tuple[Array, Array]:
    """For each component in use, how many elements it accounts for, and the information that they hold on its mean."""
    mixed = densities(table, weights)
    members = np.zeros(len(weights))
    information = np.zeros(len(weights))
    for k in range(len(weights)):
        if weights[k] > 0:
            for i in range(table.bands[k, 0], table.bands[k, 1], PADDING):
                part = weights[k] * entries(table.matrix, k, i) / load(mixed, i, PADDING)
                count = part * load(points.weight, i, PADDING)
                members[k] += total(count)
                information[k] += total(count / (load(points.variance, i, PADDING) + sds[k] * sds[k]))
    return members, information
