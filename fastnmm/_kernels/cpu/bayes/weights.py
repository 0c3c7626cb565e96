"""The maximum likelihood weights of a mixture whose components are given.

Each Newton step solves a quadratic problem for the components in use and a few that promise most, after Wang (2007),
"On fast computation of the non-parametric maximum likelihood estimate of a mixing distribution". None of it goes
through BLAS, whose sums depend on its number of threads. Log-likelihoods leave out log 2π.
"""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import helper, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import Vector, bits, convert, load, splat, store, total
from fastnmm._kernels.formulas.bayes_mixture import MEAN, SD, WEIGHT
from fastnmm._kernels.formulas.elementary import exp, log
from fastnmm._kernels.formulas.primitives import maximum, muladd, sqrt, where
from fastnmm._types import Array

PADDING = 32  # points come in multiples of this, so that no loop over them has a remainder

_NEGLIGIBLE = -46.0  # of a log density, against the point's greatest: at the optimum each has its share of the data
_COVERED = 0.5  # the fit starts from few components, such that each point has one that is this good
_TOLERANCE = 1e-6  # of the log-likelihood
_LEAST_GAIN = 1e-7  # of a step. The gap is a loose bound where components are nearly alike, and this then ends the fit.
_LEAST_GAP = 1e-11  # for each element: the gradient's rounding, with a margin
_MOST_STEPS = 200  # about ten times what a fit takes
_LEAST_MEMBERS = 1e-6  # elements; a weight below this is what a shortened step left behind
_RIDGE = 1e-13  # neighbouring components are all but collinear; this keeps the Hessian's pivots above its rounding
_GREATEST_FALL = 0.95  # of any density in one step: the quadratic model does not see the logarithm's pole
_SUFFICIENT_GAIN = 0.3  # of what the slope promises (Armijo's rule)
_SHORTEST_STEP = 1e-6
_ROUNDING = 1e-15  # of a mean log-likelihood


class Points(NamedTuple):
    """What a prior is fitted to: sorted by z, in units of a typical sigma, and padded with at least one of weight 0."""

    z: Array
    raw: Array  # its distance from the atom at 0, which is z unless a trend has been taken out
    weight: Array  # how many elements the point stands for
    spread: Array  # their variance about z, which adds to the squared distance from any mean
    variance: Array  # σ²
    noise_variances: Array  # for t noise, over σ², by node and point; the last node is the widest
    noise_weights: Array


class Likelihoods(NamedTuple):
    """Each component's density at each point, over that point's greatest."""

    matrix: Array  # float32, with a row for each component
    bands: Array  # for each component, the start and the stop of the points where it is not 0
    log_scale: float  # what the division took from the log-likelihood


@leaf
def log_density(points: Points, i: int, distance: Vector, sd: float) -> tuple[Vector, Vector]:
    """Return the log density of some points at a distance from a normal component, and their precision under it."""
    squares = muladd(distance, distance, load(points.spread, i, LANES))
    own = load(points.variance, i, LANES)
    nodes, size = points.noise_variances.shape
    if not nodes:
        variance = own + sd * sd
        return -0.5 * (squares / variance + log(variance)), 1.0 / variance

    top = -0.5 * squares / (own * load(points.noise_variances, (nodes - 1) * size + i, LANES) + sd * sd)
    density = precision = splat(0.0, LANES)
    for at in range(i, nodes * size, size):
        variance = own * load(points.noise_variances, at, LANES) + sd * sd
        part = load(points.noise_weights, at, LANES) * exp(-0.5 * squares / variance - top) / sqrt(variance)
        density = density + part
        precision = precision + part / variance
    return top + log(density), precision / density


@helper
def likelihoods(points: Points, mixture: Array) -> Likelihoods:
    size = len(points.z)
    matrix = np.empty((len(mixture), size), np.float32)
    bands = np.zeros((len(mixture), 2), np.int64)
    logs = np.empty(len(mixture) * LANES)
    log_scale = splat(0.0, LANES)

    for i in range(0, size, LANES):
        top = peak = precision = splat(-np.inf, LANES)
        for k in range(len(mixture)):
            distance = load(points.z, i, LANES) - mixture[k, MEAN] if k else load(points.raw, i, LANES)
            if len(points.noise_weights):
                own, _ = log_density(points, i, distance, mixture[k, SD])
            else:
                if k == 0 or mixture[k, SD] != mixture[k - 1, SD]:  # a grid's normals share one logarithm
                    peak, precision = log_density(points, i, splat(0.0, LANES), mixture[k, SD])
                own = peak - 0.5 * distance * distance * precision
            top = maximum(top, own)
            store(logs, k * LANES, own)
        log_scale = log_scale + load(points.weight, i, LANES) * top

        for k in range(len(mixture)):
            relative = load(logs, k * LANES, LANES) - top
            density = splat(0.0, LANES)
            if bits(relative > _NEGLIGIBLE):
                density = where(relative > _NEGLIGIBLE, exp(relative), 0.0)
                if bands[k, 1] == 0:
                    bands[k, 0] = i // PADDING * PADDING
                bands[k, 1] = (i // PADDING + 1) * PADDING
            store(matrix, k * size + i, density)
    return Likelihoods(matrix, bands, total(log_scale))


@leaf
def _entries(matrix: Array, component: int, start: int) -> Vector:
    return convert(load(matrix, component * matrix.shape[1] + start, PADDING), np.float64)  # type: ignore[no-any-return]


@helper
def densities(table: Likelihoods, weights: Array) -> Array:
    """Return the mixture's density at each point, over the point's greatest."""
    mixed = np.zeros(table.matrix.shape[1])
    for k in range(len(weights)):
        if weights[k] > 0:
            for i in range(table.bands[k, 0], table.bands[k, 1], PADDING):
                store(mixed, i, muladd(_entries(table.matrix, k, i), weights[k], load(mixed, i, PADDING)))
    return mixed


@leaf
def _dot(table: Likelihoods, component: int, values: Array, start: int, stop: int) -> float:
    """Return the sum of a component's densities times the values, over the points start:stop."""
    terms = splat(0.0, PADDING)
    for i in range(max(start, table.bands[component, 0]), min(stop, table.bands[component, 1]), PADDING):
        terms = muladd(_entries(table.matrix, component, i), load(values, i, PADDING), terms)
    return float(total(terms))


@helper
def _starting_weights(table: Likelihoods, shares: Array) -> Array:
    """Give each point's share to a component already chosen, if one is good enough, or else to its best."""
    weights = np.zeros(len(table.matrix))
    chosen = np.empty(len(table.matrix), np.int64)
    count = 0
    for i in range(len(shares)):
        at = count - 1
        while at >= 0 and table.matrix[chosen[at], i] < _COVERED:
            at -= 1
        if at < 0:
            at, count = count, count + 1
            chosen[at] = table.matrix[:, i].argmax()
        weights[chosen[at]] += shares[i]
    return weights


@helper
def _newton_system(table: Likelihoods, chosen: Array, gradient: Array, curvatures: Array) -> Array:
    """Return [H b], of which H has only its upper triangle, with zeros on the right for a vector to overrun."""
    system = np.zeros((len(chosen), len(chosen) + 2 + LANES))
    weighted = np.empty(len(curvatures))
    for row, k in enumerate(chosen):
        start = table.bands[k, 0]
        stop = table.bands[k, 1]
        for i in range(start, stop, PADDING):
            store(weighted, i, _entries(table.matrix, k, i) * load(curvatures, i, PADDING))
        for column in range(row, len(chosen)):
            system[row, column] = _dot(table, chosen[column], weighted, start, stop)
        system[row, len(chosen)] = 2 * gradient[k] - 1
    return system


@helper
def _factor(system: Array) -> None:
    """Turn Hx = b into Rx = y, in place, where H = RᵀR (Cholesky)."""
    size, width = system.shape
    ridges = [_RIDGE * system[row, row] for row in range(size)]
    for row in range(size):
        pivot = math.sqrt(max(system[row, row], 0.0) + ridges[row])
        for at in range(row * width + row, row * width + size + 1, LANES):
            store(system, at, load(system, at, LANES) * (1 / pivot))
        system[row, row] = pivot
        for below in range(row + 1, size):
            multiple = -system[row, below]
            for column in range(below, size + 1 if multiple else 0, LANES):
                at = below * width + column
                store(system, at, muladd(load(system, row * width + column, LANES), multiple, load(system, at, LANES)))


@leaf_helper
def _solve(system: Array, size: int, solution: Array) -> None:
    """Solve the first `size` rows of Rx = y."""
    solution[size] = 0.0
    for row in range(size - 1, -1, -1):
        known = splat(0.0, LANES)
        for column in range(row + 1, size, LANES):
            known = muladd(load(system, row * system.shape[1] + column, LANES), load(solution, column, LANES), known)
        solution[row] = (system[row, size] - total(known)) / system[row, row]


@leaf_helper
def _drop(system: Array, size: int, unknown: int) -> None:
    """Take an unknown out of Rx = y, and make R triangular again by Givens rotations."""
    width = system.shape[1]
    for row in range(size):
        for at in range(row * width + max(unknown, row - 1), row * width + size + 1, LANES):
            store(system, at, load(system, at + 1, LANES))
    for row in range(unknown, size - 1):
        length = math.sqrt(system[row, row] ** 2 + system[row + 1, row] ** 2)
        cosine = system[row, row] / length
        sine = system[row + 1, row] / length
        for at in range(row * width + row, row * width + size, LANES):
            upper = load(system, at, LANES)
            lower = load(system, at + width, LANES)
            store(system, at, cosine * upper + sine * lower)
            store(system, at + width, cosine * lower - sine * upper)


@helper
def _newton_target(table: Likelihoods, weights: Array, gradient: Array, curvatures: Array) -> Array:
    """Return better weights for a quadratic model of (mean log-likelihood − Σ weights), whose maximum sums to 1.

    It moves toward the model's maximum until a weight reaches 0, drops that component, and goes on with the rest.
    """
    # The components in use, and those at the peaks of the gradient that would add to the likelihood.
    is_chosen = weights > 0
    for at in range(len(weights)):
        if gradient[at] > 1 and gradient[at] >= max(gradient[max(at - 1, 0)], gradient[min(at + 1, len(weights) - 1)]):
            is_chosen[at] = True
    chosen = np.flatnonzero(is_chosen)
    system = _newton_system(table, chosen, gradient, curvatures)
    _factor(system)

    target = weights.copy()
    solution = np.zeros(len(chosen) + LANES)
    while True:
        _solve(system, len(chosen), solution)
        step = 1.0
        blocking = -1
        for row, k in enumerate(chosen):
            if solution[row] < 0 and target[k] / (target[k] - solution[row]) < step:
                step = target[k] / (target[k] - solution[row])
                blocking = row
        for row, k in enumerate(chosen):
            target[k] = 0.0 if row == blocking else max(target[k] + step * (solution[row] - target[k]), 0.0)
        if blocking < 0:
            return target / target.sum()  # type: ignore[no-any-return]
        _drop(system, len(chosen), blocking)
        chosen = chosen[chosen != chosen[blocking]]


@leaf_helper
def _sum_of_logs(counts: Array, values: Array) -> float:
    terms = splat(0.0, LANES)
    for i in range(0, len(counts), LANES):
        terms = terms + load(counts, i, LANES) * log(load(values, i, LANES))
    return float(total(terms))


@helper
def _advanced(table: Likelihoods, shares: Array, mixed: Array, weights: Array, target: Array) -> tuple[Array, float]:
    """Return weights as far toward the target as pays, and their gain in mean log-likelihood."""
    changes = densities(table, target) / mixed - 1.0
    slope = (shares * changes).sum()
    step = _GREATEST_FALL / max(-changes.min(), _GREATEST_FALL)
    while step > _SHORTEST_STEP:
        gain = _sum_of_logs(shares, 1.0 + step * changes)
        if gain >= _SUFFICIENT_GAIN * step * slope - _ROUNDING:
            return (1 - step) * weights + step * target, gain
        step /= 2
    return weights, 0.0


@helper
def fit_weights(table: Likelihoods, counts: Array, mixture: Array) -> tuple[float, Array]:
    """Set the mixture's weights, for points with these counts. Returns the log-likelihood, and the `densities`."""
    n = counts.sum()
    shares = counts / n
    weights = _starting_weights(table, shares)
    for _ in range(_MOST_STEPS):
        mixed = densities(table, weights)
        slopes = shares / mixed
        gradient = np.array([_dot(table, k, slopes, 0, len(slopes)) for k in range(len(weights))])
        if gradient.max() - 1 < max(_TOLERANCE / n, _LEAST_GAP):  # a bound on the mean log-likelihood still to gain
            break
        target = _newton_target(table, weights, gradient, slopes / mixed)
        weights, gain = _advanced(table, shares, mixed, weights, target)
        if n * gain < _LEAST_GAIN:
            break

    for k in range(len(weights)):
        mixture[k, WEIGHT] = weights[k] if weights[k] * n > _LEAST_MEMBERS else 0.0
    mixed = densities(table, weights)
    return table.log_scale + _sum_of_logs(counts, mixed), mixed
