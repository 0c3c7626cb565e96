"""The posterior of one element under a mixture of normals, which is another such mixture, and its statistics.

Noise with Student's t distribution is a mixture of normals too, so it only adds components. The arithmetic is in units
of the element's own sigma, so any scale will do. Nothing is stored: each sum over the components weighs them afresh.
"""

import math
import sys
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import formula, scalar_formula
from fastnmm._kernels.formulas.bayes_cells import EMPTY, LEAST_SIGMA, ROWS, Index, find, key_of, locate, place_up
from fastnmm._kernels.formulas.elementary import clip, exp, log, normal_cdf_and_pdf
from fastnmm._kernels.formulas.primitives import anywhere, magnitude, maximum, minimum, sqrt, where
from fastnmm._kernels.formulas.stream import cubic
from fastnmm._types import Array

# The statistics. LOWER and UPPER are the ends of an interval.
MEAN, LOG_DENSITY, STD, LFSR, CDF, SF, QUANTILE, LOWER, UPPER = range(9)

# The columns of `Request.components`. FOLLOWS is 1 for a component that moves with the trend, and otherwise 0.
LOG_WEIGHT, PRIOR_MEAN, PRIOR_SD, FOLLOWS = range(4)

# The columns of `Request.vectors`. The prior's components are FIRST:SCEPTIC, and the sceptic's are SCEPTIC:LAST.
FIRST, SCEPTIC, LAST = range(3)
VAGUE = 3  # a sigma beyond which an element says nothing
PRIOR_DF, PRIOR_SIGMA, TYPICAL_DF, POWER_OF_DF = range(4, 8)  # of the variances' prior
CENTRE, TREND_UNIT = 8, 9  # the unit of the trend's errors is 0 if there is no trend
SCEPTIC_SIGMA = 10  # if the sceptic's effects are in proportion to sigma, the sigma that its components are for
QUARTERS = 4  # of the sigmas, in each of which the sceptic may find more zeros
MORE_ZEROS = 11  # from here, for each quarter: the share by which the odds of the sceptic's atom rise
QUARTILES = MORE_ZEROS + QUARTERS  # from here: the sigmas that lie between the quarters
VECTOR_FIELDS = QUARTILES + QUARTERS - 1

# The rows of a covariate's table of effects. Between two knots, each effect is linear.
KNOTS, ON_CENTRE, ON_LOG_SPREAD, ON_VARIANCE = range(4)

T_NODES = 16  # normals that stand for a t distribution
MOST_LOG_STRETCH = 20.0
FOLLOWED_DF = 1e6  # the variances' prior follows df from 1 up to this

_NODES_ABOVE = 3  # of them, those that are narrower than sigma
_NODE_STEP = 1.2  # in sds of the log precision: the density is then right to 10⁻³
_MOST_DF = 1e9
_MOST_DOUBT = 0.9
_FARTHEST = 1e150  # sigmas; it can be squared
_ALL_TOO_FAR = -1e-8 * _FARTHEST**2  # an exponent that only a clipped distance, or one nearly so, can give
_STEP_BACK = 1e100
_UNDERFLOW = -708.0  # of an exponent
_TAIL_TOLERANCE = 1e-7  # relative, before a last Newton step that about squares it
_MOST_STEPS = 2200  # enough to bisect the whole range of floats
_LOGIT_SCALE = 0.55  # √3/π: the logistic distribution's quantile, times this, is a guess at the normal's
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_GREATEST = sys.float_info.max
_LEAST = sys.float_info.min


class Interpolant(NamedTuple):
    """Polynomials that stand in for the statistic in some cells of the grid."""

    cells: Index  # in its keys, a cell's row has ROWS times its vector's number added
    # By cell, power of the place up (only the first, for one sigma) and power of the place across. Before the first
    # cell is one of NaNs, which stands for all that are left out. Those of probabilities give their logarithms.
    coefficients: Array


class Request(NamedTuple):
    """Which statistic is wanted, and what was fitted to each vector."""

    statistic: int
    nodes: int  # 1 for normal noise, and otherwise T_NODES
    vectors: Array
    components: Array
    table: Interpolant


class Element(NamedTuple):
    z: float
    sigma: float
    df: float
    centre: float  # its prior's components are stretched, and then moved here
    stretch: float
    error: float  # the standard error of that centre, which widens them


class Mixture(NamedTuple):
    components: Array
    first: int
    last: int
    nodes: int


class Frame(NamedTuple):
    """What keeps the sums over a posterior within range."""

    element: Element
    inverse: float  # of sigma
    top: float  # the greatest exponent of any weight
    anchor: float  # the posterior mean within that component, so that rounding cannot swamp the offsets that matter


@scalar_formula
def expected_sigma(df: float, typical_sigma: float, typical_df: float, power: float) -> float:
    """Return the sigma of the variances' prior, which follows df since larger groups have smaller standard errors."""
    followed = where(df > 0.0, minimum(maximum(df, 1.0), FOLLOWED_DF), typical_df)
    return typical_sigma * ((1.0 + followed) / (1.0 + typical_df)) ** power  # type: ignore[no-any-return]


@formula
def moderated(sigma: float, df: float, prior_df: float, prior_sigma: float) -> float:
    """Return an estimated sigma, with its square and the prior's averaged by their degrees of freedom."""
    own = where(sigma == math.inf, sigma, sigma * sqrt(1.0 / (1.0 + prior_df / df)))
    borrowed = prior_sigma * sqrt(prior_df / (prior_df + df))
    greater = maximum(borrowed, own)
    ratio = minimum(borrowed, own) / maximum(greater, _LEAST)
    return greater * sqrt(1.0 + ratio * ratio)


@formula
def noise_node(df: float, node: int) -> tuple[float, float]:
    """Return the variance of one normal in Student's t, and its log weight up to a constant.

    They are the trapezoid rule's on the log of the precision, which has a gamma distribution.
    """
    shape = 0.5 * minimum(df, _MOST_DF)
    log_precision = (_NODES_ABOVE - node) * _NODE_STEP / sqrt(shape + 0.5)
    precision = exp(log_precision)
    return 1.0 / precision, shape * (log_precision - precision + 1.0)


@scalar_formula
def with_effect(z: float, total: float, covariate: float, vector: float, tables: Array, effect: int) -> float:
    """Add an effect of a covariate to a total. Beyond the outer knots, the effect is the same as on them."""
    own = int(vector)
    low = 0
    high = tables.shape[2] - 1
    while high - low > 1:
        middle = (low + high) // 2
        if tables[own, KNOTS, middle] < covariate:
            low = middle
        else:
            high = middle
    start = tables[own, KNOTS, low]
    stop = tables[own, KNOTS, high]
    share = 0.0 if covariate <= start else (covariate - start) / (stop - start) if covariate < stop else 1.0
    return total + (1.0 - share) * tables[own, effect, low] + share * tables[own, effect, high]  # type: ignore[no-any-return]


@scalar_formula
def element_of(
    z: float, sigma: float, df: float, vector: int, shift: float, log_stretch: float, variance: float, request: Request
) -> Element:
    """Return an element with its sigma moderated, and with its place on the trend."""
    fitted = request.vectors
    if request.nodes > 1:
        expected = fitted[vector, PRIOR_SIGMA]
        if fitted[vector, POWER_OF_DF]:
            expected = expected_sigma(df, expected, fitted[vector, TYPICAL_DF], fitted[vector, POWER_OF_DF])
        sigma = moderated(sigma, df, fitted[vector, PRIOR_DF], expected)
        df += fitted[vector, PRIOR_DF]

    centre = error = 0.0
    stretch = 1.0
    if fitted[vector, TREND_UNIT]:
        centre = fitted[vector, CENTRE] + shift
        stretch = math.exp(clip(log_stretch, MOST_LOG_STRETCH))
        error = fitted[vector, TREND_UNIT] * math.sqrt(variance)

    vague = min(fitted[vector, VAGUE] * stretch, _GREATEST)
    if sigma > vague and not math.isnan(z) and (request.statistic != LOG_DENSITY):
        z = 0.0 if sigma == math.inf else z / sigma * vague
        sigma = vague
    return Element(z, sigma, df, centre, stretch, error)


@formula
def _noise(element: Element, mixture: Mixture, node: int) -> tuple[float, float]:
    if mixture.nodes > 1:
        return noise_node(element.df, node)
    return element.stretch * 0.0 + 1.0, element.stretch * 0.0


@formula
def _mean_of(element: Element, components: Array, k: int) -> float:
    return element.centre * components[k, FOLLOWS] + element.stretch * components[k, PRIOR_MEAN]  # type: ignore[no-any-return]


@formula
def _weigh(element: Element, inverse: float, components: Array, k: int, noise: float) -> tuple[float, float, float]:
    """Return a component's weight, as an exponent and a height, and its posterior sd over the noise's."""
    sd = minimum(element.stretch * components[k, PRIOR_SD] * inverse, _FARTHEST)
    if anywhere(element.error > 0.0):
        error = minimum(element.error * components[k, FOLLOWS] * inverse, _FARTHEST)
        sd = where(error > 0.0, sqrt(sd * sd + error * error), sd)
    height = 1.0 / sqrt(noise + sd * sd)
    distance = clip((element.z - _mean_of(element, components, k)) * inverse, _FARTHEST) * height
    return components[k, LOG_WEIGHT] - 0.5 * distance * distance, height, sd * height


@formula
def _frame(element: Element, mixture: Mixture) -> Frame:
    z = element.z
    while True:
        inverse = 1.0 / element.sigma
        top = z * 0.0 - math.inf
        mean = from_data = from_prior = z
        for node in range(mixture.nodes):
            noise, log_share = _noise(element, mixture, node)
            for k in range(mixture.first, mixture.last):
                exponent, height, root = _weigh(element, inverse, mixture.components, k, noise)
                is_top = exponent + log_share > top
                top = where(is_top, exponent + log_share, top)
                mean = where(is_top, _mean_of(element, mixture.components, k), mean)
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
def _offset(frame: Frame, components: Array, k: int, from_data: float, from_prior: float) -> float:
    """Return the posterior mean within a component, in sigmas from the anchor."""
    data_offset = clip((frame.element.z - frame.anchor) * frame.inverse, _FARTHEST)
    prior_offset = clip((_mean_of(frame.element, components, k) - frame.anchor) * frame.inverse, _FARTHEST)
    return from_data * data_offset + from_prior * prior_offset


@formula
def _moments(frame: Frame, mixture: Mixture, about: float) -> tuple[float, float, float]:
    """Return z's density over exp(top), and the first two posterior moments about so many sigmas from the anchor."""
    shares = weights = first = second = about * 0.0
    for node in range(mixture.nodes):
        noise, log_share = _noise(frame.element, mixture, node)
        shares = shares + exp(log_share)
        for k in range(mixture.first, mixture.last):
            exponent, height, root = _weigh(frame.element, frame.inverse, mixture.components, k, noise)
            exponent = exponent + log_share - frame.top
            if anywhere(exponent > _UNDERFLOW):
                weight = height * exp(exponent)
                offset = _offset(frame, mixture.components, k, root * root, noise * height * height) - about
                weights = weights + weight
                first = first + weight * offset
                second = second + weight * (noise * root * root + offset * offset)
    return weights / shares, first / weights, second / weights


@formula
def _tails(frame: Frame, mixture: Mixture, x: float) -> tuple[float, float, float, float]:
    """Return P(μ < x), P(μ = x), P(μ > x), and the density at x times sigma. Small tails keep their digits."""
    offset = (x - frame.anchor) * frame.inverse
    below = on = above = density = frame.element.stretch * 0.0
    for node in range(mixture.nodes):
        noise, log_share = _noise(frame.element, mixture, node)
        noise_sd = sqrt(noise)
        for k in range(mixture.first, mixture.last):
            exponent, height, root = _weigh(frame.element, frame.inverse, mixture.components, k, noise)
            exponent = exponent + log_share - frame.top
            if not anywhere(exponent > _UNDERFLOW):
                continue
            weight = height * exp(exponent)
            is_atom = root < LEAST_SIGMA
            precision = where(is_atom, 0.0, 1.0 / (root * noise_sd))
            score = (offset - _offset(frame, mixture.components, k, root * root, noise * height * height)) * precision
            past = where(is_atom, x - _mean_of(frame.element, mixture.components, k), score)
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
def _support(element: Element, mixture: Mixture) -> tuple[float, float]:
    """Return the least and the greatest value that the mean can take."""
    low = element.stretch * math.inf
    high = element.stretch * -math.inf
    for k in range(mixture.first, mixture.last):
        reach = math.inf if mixture.components[k, PRIOR_SD] > 0 else 0.0
        low = minimum(low, _mean_of(element, mixture.components, k) - reach)
        high = maximum(high, _mean_of(element, mixture.components, k) + reach)
    return low, high


@formula
def _quantile(frame: Frame, mixture: Mixture, mean: float, sd: float, q: float) -> float:
    """Return the least x with P(μ ≤ x) ≥ q. It is found in the nearer tail, so that no digit of a small q is lost."""
    side = where(q <= 0.5, q * 0.0 + 1.0, -1.0)
    wanted = maximum(minimum(q, 1.0 - q), _LEAST)

    # The quantile is on an atom, or between two, where the distribution function is smooth.
    low, high = _support(frame.element, mixture)
    low = where(q == 1.0, high, low)
    high = where(q == 0.0, low, high)
    for k in range(mixture.first, mixture.last):
        atom = _mean_of(frame.element, mixture.components, k)
        is_open = (low <= atom) & (atom <= high) & (low < high)
        if mixture.components[k, PRIOR_SD] == 0 and anywhere(is_open):
            below, on, above, _ = _tails(frame, mixture, atom)
            is_not_below = ((side > 0.0) & (below < wanted)) | ((side < 0.0) & (above + on > wanted))
            is_not_above = ((side > 0.0) & (below + on >= wanted)) | ((side < 0.0) & (above <= wanted))
            low = where(is_open & is_not_below, atom, low)
            high = where(is_open & is_not_above, atom, high)

    # Newton's method on the log of the tail, with bisection where it leaves the bracket. The bracket starts from
    # Chebyshev's inequality on one side, and is closed once the answer is known.
    is_open = low < high
    low = where(is_open, maximum(low, maximum(mean - sd / sqrt(q), -_GREATEST)), low)
    high = where(is_open, minimum(high, minimum(mean + sd / sqrt(1.0 - q), _GREATEST)), high)
    x = mean + side * sd * _LOGIT_SCALE * log(wanted / (1.0 - wanted))
    for _ in range(_MOST_STEPS):
        x = where((low < x) & (x < high), x, 0.5 * low + 0.5 * high)
        is_open = (low < x) & (x < high)
        if not anywhere(is_open):
            break
        below, _, above, density = _tails(frame, mixture, x)
        tail = where(side > 0.0, below, above)
        low = where(is_open & (side * (tail - wanted) < 0.0), x, low)
        high = where(is_open & (side * (tail - wanted) >= 0.0), x, high)
        error = log(maximum(tail / wanted, _LEAST))
        x = x - side * error * tail / density * frame.element.sigma
        is_found = is_open & (magnitude(error) < _TAIL_TOLERANCE) & (low <= x) & (x <= high)
        low = where(is_found, x, low)
        high = where(is_found, x, high)
    return high


@formula
def _doubts(statistic: int, element: Element, sceptic: Mixture, vector: int, fitted: Array) -> tuple[float, float]:
    """Return the least that P(μ ≤ 0) and P(μ ≥ 0) may be: the sceptic's values, up to `_MOST_DOUBT`.

    Sign rates and intervals count all of the sceptic's atom against each sign. Tails and quantiles count half, since
    the atom also stands for tiny effects of either sign. They meet these values by moving to 0 the mass nearest to it.
    """
    zero = element.stretch * 0.0
    if sceptic.first == sceptic.last:
        return zero, zero
    more_zeros = zero + fitted[vector, MORE_ZEROS]
    for quarter in range(1, QUARTERS):
        is_past = element.sigma > element.stretch * fitted[vector, QUARTILES + quarter - 1]
        more_zeros = where(is_past, fitted[vector, MORE_ZEROS + quarter], more_zeros)
    if fitted[vector, SCEPTIC_SIGMA]:
        stretch = element.sigma / fitted[vector, SCEPTIC_SIGMA]
        element = Element(element.z, element.sigma, element.df, zero, stretch, zero)

    below, on, above, _ = _tails(_frame(element, sceptic), sceptic, zero)
    whole = 1.0 + on * more_zeros
    on = on * (1.0 + more_zeros) * (0.5 if CDF <= statistic <= QUANTILE else 1.0)
    return minimum((below + on) / whole, _MOST_DOUBT), minimum((above + on) / whole, _MOST_DOUBT)


@formula
def _of_uncertain(element: Element, x: float, vector: int, request: Request) -> float:
    statistic = request.statistic
    fitted = request.vectors
    prior = Mixture(request.components, int(fitted[vector, FIRST]), int(fitted[vector, SCEPTIC]), request.nodes)
    sceptic = Mixture(request.components, prior.last, int(fitted[vector, LAST]), request.nodes)
    frame = _frame(element, prior)
    mean = sd = zero = element.stretch * 0.0
    if not is_probability(statistic):
        density, offset, _ = _moments(frame, prior, zero)
        if statistic == LOG_DENSITY:
            return frame.top + log(density) - log(element.sigma) - _LOG_ROOT_TWO_PI
        mean = frame.anchor + element.sigma * offset
        if statistic == MEAN:
            return mean
        sd = element.sigma * sqrt(_moments(frame, prior, offset)[2])
        if statistic == STD:
            return sd

    not_positive, not_negative = _doubts(statistic, element, sceptic, vector, fitted)
    if statistic >= QUANTILE:
        # The ends of an interval move only outwards, to reach 0 where the sign is in doubt.
        quantile = _quantile(frame, prior, mean, sd, x)
        if statistic != UPPER:
            quantile = where((x <= not_positive) & (not_positive > 0.0), minimum(0.0, quantile), quantile)
        if statistic != LOWER:
            quantile = where(1.0 - x < not_negative, maximum(0.0, quantile), quantile)
        return quantile

    below, on, above, _ = _tails(frame, prior, x)
    if statistic == LFSR:
        return minimum(minimum(maximum(below + on, not_positive), maximum(above + on, not_negative)), 1.0)
    if statistic == CDF:
        return where(x < 0.0, minimum(below + on, 1.0 - not_negative), clip(maximum(below + on, not_positive), 1.0))
    return where(x < 0.0, maximum(above, not_negative), minimum(above, 1.0 - not_positive))


@formula
def _of_certain(statistic: int, z: float, x: float) -> float:
    zero = where(z == z, 0.0, z)
    if statistic == CDF:
        return where(z <= x, 1.0, zero)
    if statistic == SF:
        return where(z > x, 1.0, zero)
    if statistic == LFSR:
        return where(z == 0.0, 1.0, zero)
    return zero if statistic == STD else z


@formula
def statistic_of(element: Element, x: float, vector: int, request: Request) -> float:
    """Return the requested statistic. `x` is a quantile's probability, or a tail's start, which is 0 for `LFSR`."""
    # Any other element has harmless values put in its place, so that it holds up no loop.
    is_usable = (magnitude(element.z) < math.inf) & (element.sigma >= LEAST_SIGMA) & (element.sigma < math.inf)
    usable = Element(
        where(is_usable, element.z, 0.0),
        where(is_usable, element.sigma, 1.0),
        where(is_usable, element.df, 1.0),
        where(is_usable, element.centre, 0.0),
        where(is_usable, element.stretch, 1.0),
        where(is_usable, element.error, 0.0),
    )
    value = _of_uncertain(usable, x, vector, request)
    if request.statistic == LOG_DENSITY:
        return where(is_usable, value, 0.0)
    otherwise = where(element.sigma < LEAST_SIGMA, _of_certain(request.statistic, element.z, x), math.nan)
    return where(is_usable, value, otherwise)


@scalar_formula
def is_probability(statistic: int) -> bool:
    return LFSR <= statistic <= SF


@scalar_formula
def _tabulated(z: float, sigma: float, vector: int, unit: float, table: Interpolant) -> float:
    """Return the value of the polynomial of an element's cell, or NaN if that has none."""
    row, column, across, sigma = locate(z, sigma, unit)
    key = key_of(np.int64(row) + vector * ROWS, np.int64(column))  # type: ignore[arg-type]
    cell = table.cells.numbers[find(table.cells, key)] - EMPTY
    if not cell:
        return math.nan
    terms = table.coefficients
    value = 0.0
    for power in range(terms.shape[1] - 1, -1, -1):
        value *= place_up(sigma)
        value += cubic(
            terms[cell, power, 0], terms[cell, power, 1], terms[cell, power, 2], terms[cell, power, 3], across
        )
    return value


@scalar_formula
def posterior_statistic(
    z: float,
    sigma: float,
    df: float,
    x: float,
    vector: float,
    unit: float,
    shift: float,
    log_stretch: float,
    variance: float,
    request: Request,
) -> float:
    """Return a statistic of an element's posterior. The last three operands are the total effects of its covariates."""
    if len(request.table.coefficients) > 1:
        value = _tabulated(z, sigma, int(vector), unit, request.table)
        if not math.isnan(value):
            return exp(minimum(0.0, value)) if is_probability(request.statistic) else value
    element = element_of(z, sigma, df, int(vector), shift, log_stretch, variance, request)
    return statistic_of(element, x, int(vector), request)
