"""A Newton step for a mixture's weights. None of it goes through BLAS, whose sums depend on its number of threads.

The step maximises a quadratic model of (mean log-likelihood − Σ weights), whose maximum sums to 1 by itself. So it is
the x ≥ 0 that minimises xᵀHx/2 − bᵀx. With H⁻¹ = GᵀG and y = Gb, that is Gᵀ(y + Gλ), where λ ≥ 0 minimises ‖y + Gλ‖.
This dual problem is the quicker: NNLS takes a pivot for each positive unknown, and most of x is positive.
"""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array, helper, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.bayes.mixtures import Likelihoods, densities, entries
from fastnmm._kernels.cpu.bayes.points import PADDING
from fastnmm._kernels.cpu.simd.elementary import log
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import least, load, minimum, muladd, splat, store, total

_RIDGE = 1e-13  # neighbouring components are all but collinear; this keeps the Hessian's pivots above its rounding
_GREATEST_FALL = 0.95  # of any density in one step: the quadratic model does not see the logarithm's pole
_SUFFICIENT_GAIN = 0.3  # of what the slope promises (Armijo's rule)
_SHORTEST_STEP = 1e-6
_ROUNDING = 1e-15  # of a mean log-likelihood


class Quadratic(NamedTuple):
    """The model, for some of the components."""

    gap: float  # a bound on the mean log-likelihood still to gain, with all of them
    chosen: Array
    units: Array  # of their weights, which give H a unit diagonal
    inverse_root: Array  # G
    whitened: Array  # y


@leaf
def _dot(matrix: Array, component: int, values: Array, start: int, stop: int) -> float:
    terms = splat(0.0, PADDING)
    for i in range(start, stop, PADDING):
        terms = muladd(entries(matrix, component, i), load(values, i, PADDING), terms)
    return float(total(terms))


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
    """The upper triangle, with room on its right for b, for an identity matrix, and for a vector to overrun that."""
    hessian = np.zeros((len(chosen), 2 * len(chosen) + 1 + LANES))
    weighted = np.empty(len(curvatures))
    for row in range(len(chosen)):
        start = table.bands[chosen[row], 0]
        stop = table.bands[chosen[row], 1]
        for i in range(start, stop, PADDING):
            store(weighted, i, entries(table.matrix, chosen[row], i) * load(curvatures, i, PADDING))
        for column in range(row, len(chosen)):
            k = chosen[column]
            hessian[row, column] = _dot(
                table.matrix, k, weighted, max(start, table.bands[k, 0]), min(stop, table.bands[k, 1])
            )
    return hessian


@leaf_helper
def _factor(system: Array) -> None:
    """Turn [H | b | I] into [R | y | G], where H = RᵀR (Cholesky)."""
    size, width = system.shape
    for row in range(size):
        stop = size + row + 2  # the rest of the row is still 0
        pivot = math.sqrt(max(system[row, row], 0.0) + _RIDGE)
        for column in range(row, stop):
            system[row, column] /= pivot
        for below in range(row + 1, size):
            multiple = -system[row, below]
            for column in range(below, stop, LANES):
                at = below * width + column
                store(system, at, muladd(load(system, row * width + column, LANES), multiple, load(system, at, LANES)))


@kernel
def quadratic_model(table: Likelihoods, shares: Array, weights: Array) -> Quadratic:
    mixed = densities(table, weights)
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
    size = len(chosen)
    system = _hessian(table, chosen, curvatures)
    units = np.empty(size)
    for row in range(size):
        units[row] = 1 / math.sqrt(system[row, row])
    for row in range(size):
        for column in range(row, size):
            system[row, column] *= units[row] * units[column]
        system[row, size] = (2 * gradient[chosen[row]] - 1) * units[row]
        system[row, size + 1 + row] = 1.0
    _factor(system)
    return Quadratic(gap, chosen, units, system[:, size + 1 : 2 * size + 1], system[:, size])


@helper
def _best_of_model(model: Quadratic, multipliers: Array, components: int) -> Array:
    """The weights that go with the dual's solution λ. Those with a positive multiplier are exactly 0."""
    size = len(model.chosen)
    residuals = np.empty(size)
    for row in range(size):
        residual = model.whitened[row]
        for column in range(row + 1):
            residual += model.inverse_root[row, column] * multipliers[column]
        residuals[row] = residual

    weights = np.zeros(components)
    weight_sum = 0.0
    for column in range(size):
        if multipliers[column] == 0:
            x = 0.0
            for row in range(column, size):
                x += model.inverse_root[row, column] * residuals[row]
            weights[model.chosen[column]] = max(x, 0.0) * model.units[column]
            weight_sum += weights[model.chosen[column]]
    for k in range(components):
        weights[k] /= weight_sum
    return weights


@kernel
def advance(table: Likelihoods, shares: Array, weights: Array, model: Quadratic, multipliers: Array) -> float:
    """Move `weights` toward the model's best for as far as that pays. Returns the gain in mean log-likelihood."""
    target = _best_of_model(model, multipliers, len(weights))
    mixed = densities(table, weights)
    changes = densities(table, target)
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
