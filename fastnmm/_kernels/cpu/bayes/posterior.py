"""The posterior of one element under a mixture of normals, which is another such mixture, and its statistics.

The lanes of a vector hold components. The arithmetic is in units of the element's own sigma, so any scale will do.
"""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array, leaf, leaf_helper
from fastnmm._kernels.cpu.bayes.grid import LEAST_SIGMA
from fastnmm._kernels.cpu.simd.elementary import clip, exp, normal_cdf_and_pdf, sqrt
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import (
    Vector,
    bits,
    greatest,
    load,
    maximum,
    minimum,
    splat,
    store,
    total,
    where,
)

MEAN, STD, LOG_LFSR, QUANTILE = range(4)  # the statistics

# The rows of a work array. It has a column for each component, with the atoms first and in order.
LOG_WEIGHT, PRIOR_MEAN, PRIOR_SD = range(3)  # the prior; columns that only fill a vector have a weight of 0
PRIOR_FIELDS = 3
_WEIGHT, _OFFSET, _SD = range(3, 6)  # the posterior, with its means as offsets from an anchor, in units of sigma
_FROM_DATA, _FROM_PRIOR = range(6, 8)  # the shares of z and of the prior's mean in each posterior mean
WORK_FIELDS = 8

_FARTHEST = 1e150  # sigmas; it can be squared
_ALL_TOO_FAR = -0.25 * _FARTHEST**2  # an exponent that only a clipped distance, or one nearly so, can give
_STEP_BACK = 1e100
_TAIL_TOLERANCE = 1e-7  # relative, before a last Newton step that about squares it
_MOST_STEPS = 2200  # enough to bisect the whole range of floats
_LOGIT_SCALE = 0.55  # √3/π: the logistic distribution's quantile, times this, is a guess at the normal's
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Layout(NamedTuple):
    """What to know about the prior in a work array."""

    width: int  # the columns in use, a multiple of LANES
    atoms: int
    vague: float  # a sigma beyond which an element says nothing


class Frame(NamedTuple):
    """The origin and the unit of the posterior in a work array."""

    anchor: float  # the mean of the heaviest component, so that rounding cannot swamp the offsets that matter
    sigma: float


@leaf
def _get(work: Array, field: int, k: int) -> Vector:
    return load(work, field * work.shape[1] + k, LANES)


@leaf
def _put(work: Array, field: int, k: int, values: Vector) -> None:
    store(work, field * work.shape[1] + k, values)


@leaf
def _weigh(work: Array, width: int, z: float, sigma: float) -> tuple[float, float]:
    """Set the posterior's weights, not yet normalised. Returns the log of a factor left out of them, and their sum."""
    inverse = 1 / sigma
    tops = splat(-np.inf, LANES)
    for k in range(0, width, LANES):
        sd = minimum(_get(work, PRIOR_SD, k) * inverse, _FARTHEST)
        height = 1.0 / sqrt(1.0 + sd * sd)
        distance = clip((z - _get(work, PRIOR_MEAN, k)) * inverse, _FARTHEST) * height
        exponent = _get(work, LOG_WEIGHT, k) - 0.5 * distance * distance
        tops = maximum(tops, exponent)
        _put(work, _WEIGHT, k, exponent)
        _put(work, _SD, k, sd * height)
        _put(work, _FROM_PRIOR, k, height)

    top = greatest(tops)
    weights = splat(0.0, LANES)
    for k in range(0, width, LANES):
        height = _get(work, _FROM_PRIOR, k)
        weight = height * exp(_get(work, _WEIGHT, k) - top)
        weights = weights + weight
        _put(work, _WEIGHT, k, weight)
        _put(work, _FROM_PRIOR, k, height * height)
        _put(work, _FROM_DATA, k, _get(work, _SD, k) * _get(work, _SD, k))
    return top, total(weights)


@leaf
def log_density(work: Array, width: int, z: float, sigma: float) -> float:
    """The log of z's marginal density."""
    top, weight = _weigh(work, width, z, sigma)
    return top + math.log(weight) - math.log(sigma) - _LOG_ROOT_TWO_PI


@leaf
def _anchor(work: Array, width: int, z: float) -> float:
    """The posterior mean within the heaviest component. It is exactly z, or the prior's mean, in the two limits."""
    heaviest = splat(0.0, LANES)
    anchors = splat(0.0, LANES)
    for k in range(0, width, LANES):
        mean = _get(work, PRIOR_MEAN, k)
        from_data = _get(work, _FROM_DATA, k)
        from_prior = _get(work, _FROM_PRIOR, k)
        near_data = z - (from_prior * z - from_prior * mean)
        near_prior = mean + (from_data * z - from_data * mean)
        is_heavier = _get(work, _WEIGHT, k) > heaviest
        anchors = where(is_heavier, where(from_data > from_prior, near_data, near_prior), anchors)
        heaviest = maximum(heaviest, _get(work, _WEIGHT, k))
    return float(greatest(where(heaviest == greatest(heaviest), anchors, -np.inf)))


@leaf
def _condition(work: Array, width: int, z: float, sigma: float) -> tuple[Frame, float]:
    """Write the posterior to the work array. Returns its frame, and its mean in that frame."""
    while True:
        top, weights = _weigh(work, width, z, sigma)
        if not top < _ALL_TOO_FAR:
            break
        sigma *= _STEP_BACK  # only to tell which component is nearest, which then has all the weight
    anchor = _anchor(work, width, z)

    inverse = 1 / sigma
    data_offset = min(max((z - anchor) * inverse, -_FARTHEST), _FARTHEST)
    mean = splat(0.0, LANES)
    for k in range(0, width, LANES):
        prior_offset = clip((_get(work, PRIOR_MEAN, k) - anchor) * inverse, _FARTHEST)
        offset = _get(work, _FROM_DATA, k) * data_offset + _get(work, _FROM_PRIOR, k) * prior_offset
        weight = _get(work, _WEIGHT, k) * (1 / weights)
        mean = mean + weight * offset
        _put(work, _OFFSET, k, offset)
        _put(work, _WEIGHT, k, weight)
    return Frame(anchor, sigma), total(mean)


@leaf
def _standard_deviation(work: Array, width: int, mean: float) -> float:
    variance = splat(0.0, LANES)
    for k in range(0, width, LANES):
        deviation = _get(work, _OFFSET, k) - mean
        variance = variance + _get(work, _WEIGHT, k) * (_get(work, _FROM_DATA, k) + deviation * deviation)
    return math.sqrt(total(variance))


@leaf_helper
def _tail(work: Array, width: int, frame: Frame, x: float, side: float) -> tuple[float, float, float]:
    """P(μ < x) for side 1 and P(μ > x) for side −1; the same with any atom at x; and the density there, times sigma."""
    offset = (x - frame.anchor) / frame.sigma
    without = splat(0.0, LANES)
    including = splat(0.0, LANES)
    density = splat(0.0, LANES)
    for k in range(0, width, LANES):
        weight = _get(work, _WEIGHT, k)
        if not bits(weight > 0.0):
            continue
        is_atom = _get(work, _SD, k) < LEAST_SIGMA
        precision = where(is_atom, 0.0, 1.0 / _get(work, _SD, k))
        cdf, pdf = normal_cdf_and_pdf(side * (offset - _get(work, _OFFSET, k)) * precision)
        past_atom = side * (x - _get(work, PRIOR_MEAN, k))
        without = without + weight * where(is_atom, where(past_atom > 0.0, 1.0, 0.0), cdf)
        including = including + weight * where(is_atom, where(past_atom >= 0.0, 1.0, 0.0), cdf)
        density = density + weight * pdf * precision
    return total(without), total(including), total(density)


@leaf
def _end_of_support(work: Array, layout: Layout, upper: bool) -> float:
    if layout.atoms < layout.width and work[LOG_WEIGHT, layout.atoms] > -np.inf:
        return np.inf if upper else -np.inf
    return float(work[PRIOR_MEAN, layout.atoms - 1 if upper else 0])


@leaf_helper
def _quantile(work: Array, layout: Layout, frame: Frame, mean: float, q: float) -> float:
    """The least x with P(μ ≤ x) ≥ q, found in the nearer tail so that no digit of a small probability is lost."""
    side = 1.0 if q <= 0.5 else -1.0
    wanted = min(q, 1 - q)
    centre = frame.anchor + frame.sigma * mean
    sd = frame.sigma * _standard_deviation(work, layout.width, mean)
    low = max(centre - sd / math.sqrt(q), -np.finfo(np.float64).max)  # Chebyshev's inequality, on one side
    high = min(centre + sd / math.sqrt(1 - q), np.finfo(np.float64).max)

    # The quantile is on an atom, or between two, where the distribution function is smooth.
    first = 0
    last = layout.atoms
    while first < last:
        middle = (first + last) // 2
        atom = work[PRIOR_MEAN, middle]
        without, including, _ = _tail(work, layout.width, frame, atom, side)
        if including < wanted if side > 0 else without > wanted:
            low = max(low, atom)
            first = middle + 1
        elif without >= wanted if side > 0 else including <= wanted:
            high = min(high, atom)
            last = middle
        else:
            return float(atom)

    # Newton's method on the log of the tail, with bisection where it leaves the bracket.
    x = centre + sd * _LOGIT_SCALE * math.log(q / (1 - q))
    for _ in range(_MOST_STEPS):
        if not low < x < high:
            x = low / 2 + high / 2
            if not low < x < high:
                break
        tail, _, density = _tail(work, layout.width, frame, x, side)
        if side * (tail - wanted) < 0:
            low = x
        else:
            high = x
        error = math.log(tail / wanted)
        step = side * error * tail / density * frame.sigma
        if abs(error) < _TAIL_TOLERANCE and low <= x - step <= high:
            return x - step
        x -= step
    return high


@leaf_helper
def evaluate(work: Array, layout: Layout, statistic: int, z: float, sigma: float, q: float) -> float:
    """A statistic of one element's posterior, under the prior in the work array. Only a quantile reads `q`."""
    if math.isnan(z) or math.isnan(sigma):
        return np.nan
    if sigma < LEAST_SIGMA:
        if statistic == LOG_LFSR:
            return 0.0 if z == 0 else -np.inf
        return 0.0 if statistic == STD else z
    if statistic == QUANTILE and not 0 < q < 1:
        return _end_of_support(work, layout, q == 1)
    if sigma > layout.vague:
        z = 0.0 if sigma == np.inf else z / sigma * layout.vague
        sigma = layout.vague

    frame, mean = _condition(work, layout.width, z, sigma)
    if statistic == MEAN:
        return frame.anchor + sigma * mean
    if statistic == STD:
        return sigma * _standard_deviation(work, layout.width, mean)
    if statistic == QUANTILE:
        return _quantile(work, layout, frame, mean, q)
    _, below, _ = _tail(work, layout.width, frame, 0.0, 1.0)
    _, above, _ = _tail(work, layout.width, frame, 0.0, -1.0)
    return math.log(min(below, above, 1.0))
