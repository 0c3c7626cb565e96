"""Profile likelihoods of the two families with one scale. Here, as in every fit, log 2π is left out."""

import numpy as np

from fastnmm._kernels.compiler import Array, helper, kernel
from fastnmm._kernels.cpu.bayes.points import Points
from fastnmm._kernels.cpu.simd.elementary import exp, log
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import load, magnitude, maximum, minimum, splat, store, total, where

_LEAST_LOG_RATIO = -200.0  # of two densities: small enough to mean nothing, and large enough to square
_SHARE_TOLERANCE = 1e-9  # of a Newton step, relative; the error after that step is about its square
_MOST_STEPS = 100


@kernel
def normal_profile(points: Points, sd: float) -> tuple[float, float, float]:
    """For the prior N(mean, sd²) with the best mean: the log-likelihood, that mean, and its precision."""
    precisions = splat(0.0, LANES)
    weighted = splat(0.0, LANES)
    for i in range(0, len(points.z), LANES):
        precision = load(points.weight, i, LANES) / (load(points.variance, i, LANES) + sd * sd)
        precisions = precisions + precision
        weighted = weighted + precision * load(points.z, i, LANES)
    mean = total(weighted) / total(precisions)

    deviance = splat(0.0, LANES)
    for i in range(0, len(points.z), LANES):
        variance = load(points.variance, i, LANES) + sd * sd
        distance = load(points.z, i, LANES) - mean
        squares = distance * distance + load(points.spread, i, LANES)
        deviance = deviance + load(points.weight, i, LANES) * (squares / variance + log(variance))
    return -0.5 * total(deviance), mean, total(precisions)


@helper
def _slope_and_curvature(weight: Array, null: Array, slab: Array, share: float) -> tuple[float, float]:
    """The log-likelihood's first derivative in the slab's share, and minus its second."""
    slope = splat(0.0, LANES)
    curvature = splat(0.0, LANES)
    for i in range(0, len(weight), LANES):
        first = load(null, i, LANES)
        second = load(slab, i, LANES)
        score = (second - first) / ((1 - share) * first + share * second)
        slope = slope + load(weight, i, LANES) * score
        curvature = curvature + load(weight, i, LANES) * score * score
    return total(slope), total(curvature)


@helper
def _best_share(weight: Array, null: Array, slab: Array) -> float:
    """Newton's method on share × slope, which has no pole at 0, with bisection where it leaves the bracket."""
    if _slope_and_curvature(weight, null, slab, 0.0)[0] <= 0:
        return 0.0
    if _slope_and_curvature(weight, null, slab, 1.0)[0] >= 0:
        return 1.0

    low = 0.0
    high = 1.0
    share = 0.5
    for _ in range(_MOST_STEPS):
        slope, curvature = _slope_and_curvature(weight, null, slab, share)
        if slope > 0:
            low = share
        else:
            high = share
        step = share * slope / (share * curvature - slope)
        if abs(step) <= _SHARE_TOLERANCE * min(share, 1 - share):
            return share + step
        share = share + step if low < share + step < high else (low + high) / 2
    return share


@kernel
def point_normal_profile(points: Points, sd: float) -> tuple[float, float]:
    """For an atom at 0 mixed with the slab N(0, sd²) in the best way: the log-likelihood, and the slab's share."""
    # Each point's two densities, over the greater of them.
    null = np.empty(len(points.z))
    slab = np.empty(len(points.z))
    log_likelihood = splat(0.0, LANES)
    for i in range(0, len(points.z), LANES):
        z = load(points.z, i, LANES)
        squares = z * z + load(points.spread, i, LANES)
        variance = load(points.variance, i, LANES)
        log_null = -0.5 * (squares / variance + log(variance))
        log_slab = -0.5 * (squares / (variance + sd * sd) + log(variance + sd * sd))
        lesser = exp(0.0 - minimum(magnitude(log_slab - log_null), -_LEAST_LOG_RATIO))
        store(null, i, where(log_null < log_slab, lesser, 1.0))
        store(slab, i, where(log_null < log_slab, 1.0, lesser))
        log_likelihood = log_likelihood + load(points.weight, i, LANES) * maximum(log_null, log_slab)

    share = _best_share(points.weight, null, slab)
    for i in range(0, len(points.z), LANES):
        mixed = (1 - share) * load(null, i, LANES) + share * load(slab, i, LANES)
        log_likelihood = log_likelihood + load(points.weight, i, LANES) * log(mixed)
    return total(log_likelihood), share
