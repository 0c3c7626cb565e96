"""The posterior of one element under a mixture of normals, which is another such mixture.

Noise with Student's t distribution is a mixture of normals too, so it only adds components. The arithmetic is in units
of the element's own sigma, so any scale will do. Nothing is stored: each sum over the components weighs them afresh.
"""

import math
import sys
from typing import NamedTuple

from fastnmm._kernels.compiler import formula
from fastnmm._kernels.formulas.bayes_cells import LEAST_SIGMA
from fastnmm._kernels.formulas.elementary import clip, exp, log, normal_cdf_and_pdf
from fastnmm._kernels.formulas.primitives import anywhere, magnitude, maximum, minimum, sqrt, where
from fastnmm._types import Array

# The columns of a mixture. The first row of a fitted one is the atom at 0, which no trend moves. RESOLVED_SD is the sd
# to use for spreads, intervals and tails.
WEIGHT, MEAN, SD, RESOLVED_SD = range(4)

T_NODES = 16  # normals that stand for a t distribution
GREATEST = sys.float_info.max
LEAST = sys.float_info.min
FARTHEST = 1e150  # sigmas; it can be squared

_NODES_ABOVE = 3  # of the normals in a t, those that are narrower than sigma
_NODE_STEP = 1.2  # in sds of the log precision: the density is then right to 10⁻³
_MOST_DF = 1e9
_ALL_TOO_FAR = -1e-8 * FARTHEST**2  # an exponent that only a clipped distance, or one nearly so, can give
_STEP_BACK = 1e100
_UNDERFLOW = -708.0  # of an exponent
_TAIL_TOLERANCE = 1e-7  # relative, before a last Newton step that about squares it
_MOST_STEPS = 2200  # enough to bisect the whole range of floats
_LOGIT_SCALE = 0.55  # √3/π: the logistic distribution's quantile, times this, is a guess at the normal's


class Element(NamedTuple):
    z: float
    sigma: float
    df: float
    centre: float  # its prior's components are stretched, and then moved here
    stretch: float
    error: float  # the standard error of that centre, which widens them


class Mixture(NamedTuple):
    components: Array  # with the logs of their weights
    first: int
    last: int
    sd_column: int
    nodes: int


class Frame(NamedTuple):
    """What keeps the sums over a posterior within range."""

    element: Element
    inverse: float  # of sigma
    top: float  # the greatest exponent of any weight
    anchor: float  # the posterior mean within that component, so that rounding cannot swamp the offsets that matter


@formula
def noise_node(df: float, node: int) -> tuple[float, float]:
    """Return the variance of one normal in Student's t, and its log weight up to a constant.

    They are the trapezoid rule's on the log of the precision, which has a gamma distribution.
    """
    shape = 0.5 * minimum(df, _MOST_DF)
    log_precision = (_NODES_ABOVE - node) * _NODE_STEP / sqrt(shape + 0.5)
    precision = exp(log_precision)
    return 1.0 / precision, shape * (log_precision - precision + 1.0)


@formula
def _noise(element: Element, mixture: Mixture, node: int) -> tuple[float, float]:
    if mixture.nodes > 1:
        return noise_node(element.df, node)
    return element.stretch * 0.0 + 1.0, element.stretch * 0.0


@formula
def _mean_of(element: Element, mixture: Mixture, k: int) -> float:
    mean: float = element.stretch * mixture.components[k, MEAN]
    return mean + element.centre if k > mixture.first else mean


@formula
def _weigh(element: Element, inverse: float, mixture: Mixture, k: int, noise: float) -> tuple[float, float, float]:
    """Return a component's weight, as an exponent and a height, and its posterior sd over the noise's."""
    sd = minimum(element.stretch * mixture.components[k, mixture.sd_column] * inverse, FARTHEST)
    if k > mixture.first and anywhere(element.error > 0.0):
        error = minimum(element.error * inverse, FARTHEST)
        sd = where(error > 0.0, sqrt(sd * sd + error * error), sd)
    height = 1.0 / sqrt(noise + sd * sd)
    distance = clip((element.z - _mean_of(element, mixture, k)) * inverse, FARTHEST) * height
    return mixture.components[k, WEIGHT] - 0.5 * distance * distance, height, sd * height


@formula
def frame_of(element: Element, mixture: Mixture) -> Frame:
    z = element.z
    while True:
        inverse = 1.0 / element.sigma
        top = z * 0.0 - math.inf
        mean = from_data = from_prior = z
        for node in range(mixture.nodes):
            noise, log_share = _noise(element, mixture, node)
            for k in range(mixture.first, mixture.last):
                exponent, height, root = _weigh(element, inverse, mixture, k, noise)
                is_top = exponent + log_share > top
                top = where(is_top, exponent + log_share, top)
                mean = where(is_top, _mean_of(element, mixture, k), mean)
                from_data = where(is_top, root * root, from_data)
                from_prior = where(is_top, noise * height * height, from_prior)
        if not anywhere(top < _ALL_TOO_FAR):
            break
        # Step back, only to tell which component is nearest. That one then has all the weight.
        sigma = where(top < _ALL_TOO_FAR, element.sigma * _STEP_BACK, element.sigma)
        element = Element(z, sigma, element.df, element.centre, element.stretch, element.error)

    # The anchor is exactly z, or the prior's mean, in the two limits.
    near_data = z - (from_prior * z - from_prior * mean)
    near_prior = mean + (from_data * z - from_data * mean)
    return Frame(element, inverse, top, where(from_data > from_prior, near_data, near_prior))


@formula
def _offset(frame: Frame, mixture: Mixture, k: int, from_data: float, from_prior: float) -> float:
    """Return the posterior mean within a component, in sigmas from the anchor."""
    data_offset = clip((frame.element.z - frame.anchor) * frame.inverse, FARTHEST)
    prior_offset = clip((_mean_of(frame.element, mixture, k) - frame.anchor) * frame.inverse, FARTHEST)
    return from_data * data_offset + from_prior * prior_offset


@formula
def density_and_moments(frame: Frame, mixture: Mixture, about: float) -> tuple[float, float, float]:
    """Return z's density over exp(top), and the first two posterior moments about so many sigmas from the anchor."""
    shares = weights = first = second = about * 0.0
    for node in range(mixture.nodes):
        noise, log_share = _noise(frame.element, mixture, node)
        shares = shares + exp(log_share)
        for k in range(mixture.first, mixture.last):
            exponent, height, root = _weigh(frame.element, frame.inverse, mixture, k, noise)
            exponent = exponent + log_share - frame.top
            if anywhere(exponent > _UNDERFLOW):
                weight = height * exp(exponent)
                offset = _offset(frame, mixture, k, root * root, noise * height * height) - about
                weights = weights + weight
                first = first + weight * offset
                second = second + weight * (noise * root * root + offset * offset)
    return weights / shares, first / weights, second / weights


@formula
def tails(frame: Frame, mixture: Mixture, x: float) -> tuple[float, float, float, float]:
    """Return P(μ < x), P(μ = x), P(μ > x), and the density at x times sigma. Small tails keep their digits."""
    offset = (x - frame.anchor) * frame.inverse
    below = on = above = density = frame.element.stretch * 0.0
    for node in range(mixture.nodes):
        noise, log_share = _noise(frame.element, mixture, node)
        noise_sd = sqrt(noise)
        for k in range(mixture.first, mixture.last):
            exponent, height, root = _weigh(frame.element, frame.inverse, mixture, k, noise)
            exponent = exponent + log_share - frame.top
            if not anywhere(exponent > _UNDERFLOW):
                continue
            weight = height * exp(exponent)
            is_atom = root < LEAST_SIGMA
            precision = where(is_atom, 0.0, 1.0 / (root * noise_sd))
            score = (offset - _offset(frame, mixture, k, root * root, noise * height * height)) * precision
            past = where(is_atom, x - _mean_of(frame.element, mixture, k), score)
            lesser, bell = normal_cdf_and_pdf(where(is_atom, -math.inf, magnitude(score) * -1.0))
            is_on = is_atom & (past == 0.0)
            on = on + where(is_on, weight, 0.0)
            weight = where(is_on, 0.0, weight)
            below = below + weight * where(past < 0.0, lesser, 1.0 - lesser)
            above = above + weight * where(past < 0.0, 1.0 - lesser, lesser)
            density = density + weight * bell * precision
    weights = below + on + above
    return below / weights, on / weights, above / weights, density / weights


@formula
def quantile(frame: Frame, mixture: Mixture, mean: float, sd: float, q: float) -> float:
    """Return the least x with P(μ ≤ x) ≥ q. It is found in the nearer tail, so that no digit of a small q is lost."""
    side = where(q <= 0.5, q * 0.0 + 1.0, -1.0)
    wanted = maximum(minimum(q, 1.0 - q), LEAST)

    # It lies between the least and the greatest value that the mean can take.
    low = frame.element.stretch * math.inf
    high = frame.element.stretch * -math.inf
    for k in range(mixture.first, mixture.last):
        if mixture.components[k, WEIGHT] > -math.inf:
            reach = math.inf if mixture.components[k, mixture.sd_column] > 0 else 0.0
            low = minimum(low, _mean_of(frame.element, mixture, k) - reach)
            high = maximum(high, _mean_of(frame.element, mixture, k) + reach)
    low = where(q == 1.0, high, low)
    high = where(q == 0.0, low, high)

    # It is on an atom, or between two, where the distribution function is smooth.
    for k in range(mixture.first, mixture.last):
        atom = _mean_of(frame.element, mixture, k)
        is_open = (low <= atom) & (atom <= high) & (low < high)
        if mixture.components[k, mixture.sd_column] == 0 and anywhere(is_open):
            below, on, above, _ = tails(frame, mixture, atom)
            is_not_below = ((side > 0.0) & (below < wanted)) | ((side < 0.0) & (above + on > wanted))
            is_not_above = ((side > 0.0) & (below + on >= wanted)) | ((side < 0.0) & (above <= wanted))
            low = where(is_open & is_not_below, atom, low)
            high = where(is_open & is_not_above, atom, high)

    # Newton's method on the log of the tail, with bisection where it leaves the bracket. The bracket starts from
    # Chebyshev's inequality on one side, and is closed once the answer is known.
    is_open = low < high
    low = where(is_open, maximum(low, maximum(mean - sd / sqrt(q), -GREATEST)), low)
    high = where(is_open, minimum(high, minimum(mean + sd / sqrt(1.0 - q), GREATEST)), high)
    x = mean + side * sd * _LOGIT_SCALE * log(wanted / (1.0 - wanted))
    for _ in range(_MOST_STEPS):
        x = where((low < x) & (x < high), x, 0.5 * low + 0.5 * high)
        is_open = (low < x) & (x < high)
        if not anywhere(is_open):
            break
        below, _, above, density = tails(frame, mixture, x)
        tail = where(side > 0.0, below, above)
        low = where(is_open & (side * (tail - wanted) < 0.0), x, low)
        high = where(is_open & (side * (tail - wanted) >= 0.0), x, high)
        error = log(maximum(tail / wanted, LEAST))
        x = x - side * error * tail / density * frame.element.sigma
        is_found = is_open & (magnitude(error) < _TAIL_TOLERANCE) & (low <= x) & (x <= high)
        low = where(is_found, x, low)
        high = where(is_found, x, high)
    return high
