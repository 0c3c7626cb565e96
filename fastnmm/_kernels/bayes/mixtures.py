"""The arithmetic of fitting a mixture's weights: the likelihood matrix, and the two halves of a Newton step.

None of it goes through BLAS, whose sums depend on its number of threads.
"""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.bayes.points import PADDING, Points
from fastnmm._kernels.compiler import Array, helper, inline, kernel
from fastnmm._kernels.simd.elementary import exp, log, sqrt
from fastnmm._kernels.simd.operands import LANES
from fastnmm._kernels.simd.operations import (
    Vector,
    bits,
    convert,
    least,
    load,
    maximum,
    minimum,
    muladd,
    splat,
    store,
    total,
    where,
)

# At the optimum a point's density is at least its share of the data, so an entry below this adds nothing to it.
_NEGLIGIBLE = 1e-20
_COVERED = 0.5  # the fit starts from few components, such that each point has one that is this good
_RIDGE = 1e-13  # neighbouring components are all but collinear; this keeps the Hessian's pivots above its rounding
_GREATEST_FALL = 0.95  # of any density in one step: the quadratic model does not see the logarithm's pole
_SUFFICIENT_GAIN = 0.3  # of what the slope promises (Armijo's rule)
_SHORTEST_STEP = 1e-6
_ROUNDING = 1e-15  # of a mean log-likelihood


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
def _entries(matrix: Array, component: int, start: int) -> Vector:
    return convert(load(matrix, component * matrix.shape[1] + start, PADDING), np.float64)


@inline
def _dot(matrix: Array, component: int, values: Array, start: int, stop: int) -> float:
    terms = splat(0.0, PADDING)
    for i in range(start, stop, PADDING):
        terms = muladd(_entries(matrix, component, i), load(values, i, PADDING), terms)
    return float(total(terms))


@helper
def _densities(table: Likelihoods, weights: Array) -> Array:
    mixed = np.zeros(table.matrix.shape[1])
    for k in range(len(weights)):
        if weights[k] > 0:
            for i in range(table.bands[k, 0], table.bands[k, 1], PADDING):
                store(mixed, i, muladd(_entries(table.matrix, k, i), weights[k], load(mixed, i, PADDING)))
    return mixed


@kernel
def mean_log_likelihood(table: Likelihoods, shares: Array, weights: Array) -> float:
    """Without the `log_scale`. `shares` are the points' weights over their sum, here and below."""
    mixed = _densities(table, weights)
    terms = splat(0.0, LANES)
    for i in range(0, len(shares), LANES):
        terms = terms + load(shares, i, LANES) * log(load(mixed, i, LANES))
    return float(total(terms))


@kernel
def starting_weights(table: Likelihoods, shares: Array) -> Array:
    """Each point's share goes to the component that the last one chose, if that is good enough, or else to its best."""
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


@helper
def _choose_components(weights: Array, gradient: Array) -> Array:
    """Those in use, and those at the peaks of the gradient that would add to the likelihood."""
    chosen = np.empty(len(weights), np.int64)
    count = 0
    last = len(weights) - 1
    for k in range(len(weights)):
        is_peak = gradient[k] > 1 and gradient[k] >= max(gradient[max(k - 1, 0)], gradient[min(k + 1, last)])
        if weights[k] > 0 or is_peak:
            chosen[count] = k
            count += 1
    return chosen[:count]


@helper
def _hessian(table: Likelihoods, chosen: Array, curvatures: Array) -> Array:
    """The upper triangle, with a spare last column."""
    hessian = np.zeros((len(chosen), len(chosen) + 1))
    weighted = np.empty(len(curvatures))
    for row in range(len(chosen)):
        start = table.bands[chosen[row], 0]
        stop = table.bands[chosen[row], 1]
        for i in range(start, stop, PADDING):
            store(weighted, i, _entries(table.matrix, chosen[row], i) * load(curvatures, i, PADDING))
        for column in range(row, len(chosen)):
            k = chosen[column]
            hessian[row, column] = _dot(
                table.matrix, k, weighted, max(start, table.bands[k, 0]), min(stop, table.bands[k, 1])
            )
    return hessian


@helper
def _factor(system: Array) -> None:
    """Turn [H | b] into [R | R⁻ᵀb], where H = RᵀR has a unit diagonal (Cholesky)."""
    size = len(system)
    for row in range(size):
        pivot = math.sqrt(max(system[row, row], 0.0) + _RIDGE)
        system[row, row] = pivot
        for column in range(row + 1, size + 1):
            system[row, column] /= pivot
        for below in range(row + 1, size):
            multiple = system[row, below]
            for column in range(below, size + 1):
                system[below, column] -= multiple * system[row, column]


@kernel
def newton_system(table: Likelihoods, shares: Array, weights: Array) -> tuple[float, Array, Array, Array]:
    """The quadratic model of (mean log-likelihood − Σ weights), whose maximum over weights ≥ 0 sums to 1 by itself.

    Returns a bound on the mean log-likelihood still to gain, the components in the model, their units, and [R | y].
    The model's best weights, in those units, are the x ≥ 0 that minimises ‖Rx − y‖.
    """
    mixed = _densities(table, weights)
    slopes = np.empty(len(shares))
    curvatures = np.empty(len(shares))
    for i in range(0, len(shares), LANES):
        inverse = 1.0 / load(mixed, i, LANES)
        store(slopes, i, load(shares, i, LANES) * inverse)
        store(curvatures, i, load(shares, i, LANES) * inverse * inverse)

    gradient = np.empty(len(weights))
    gap = 0.0
    for k in range(len(weights)):
        gradient[k] = _dot(table.matrix, k, slopes, table.bands[k, 0], table.bands[k, 1])
        gap = max(gap, gradient[k] - 1)

    chosen = _choose_components(weights, gradient)
    system = _hessian(table, chosen, curvatures)
    units = np.empty(len(chosen))
    for row in range(len(chosen)):
        units[row] = 1 / math.sqrt(system[row, row])
    for row in range(len(chosen)):
        for column in range(row, len(chosen)):
            system[row, column] *= units[row] * units[column]
        system[row, len(chosen)] = (2 * gradient[chosen[row]] - 1) * units[row]
    _factor(system)
    return gap, chosen, units, system


@kernel
def advance(table: Likelihoods, shares: Array, weights: Array, target: Array) -> float:
    """Move `weights` toward `target` for as far as that pays. Returns the gain in mean log-likelihood."""
    mixed = _densities(table, weights)
    changes = _densities(table, target)
    slope = splat(0.0, LANES)
    lowest = splat(0.0, LANES)
    for i in range(0, len(shares), LANES):
        change = load(changes, i, LANES) / load(mixed, i, LANES) - 1.0
        store(changes, i, change)
        slope = slope + load(shares, i, LANES) * change
        lowest = minimum(lowest, change)

    step = _GREATEST_FALL / max(-least(lowest), _GREATEST_FALL)
    while step > _SHORTEST_STEP:
        gain = splat(0.0, LANES)
        for i in range(0, len(shares), LANES):
            gain = gain + load(shares, i, LANES) * log(1.0 + step * load(changes, i, LANES))
        if total(gain) >= _SUFFICIENT_GAIN * step * total(slope) - _ROUNDING:
            for k in range(len(weights)):
                weights[k] = (1 - step) * weights[k] + step * target[k]
            return float(total(gain))
        step /= 2
    return 0.0


@kernel
def memberships(table: Likelihoods, points: Points, weights: Array, sds: Array) -> tuple[Array, Array]:
    """For each component in use, how many elements it accounts for, and the information that they hold on its mean."""
    mixed = _densities(table, weights)
    members = np.zeros(len(weights))
    information = np.zeros(len(weights))
    for k in range(len(weights)):
        if weights[k] > 0:
            for i in range(table.bands[k, 0], table.bands[k, 1], PADDING):
                part = weights[k] * _entries(table.matrix, k, i) / load(mixed, i, PADDING)
                count = part * load(points.weight, i, PADDING)
                members[k] += total(count)
                information[k] += total(count / (load(points.variance, i, PADDING) + sds[k] * sds[k]))
    return members, information
