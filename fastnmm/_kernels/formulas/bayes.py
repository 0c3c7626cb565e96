"""A statistic of one element's posterior, from what was fitted to its vector."""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import formula, scalar_formula
from fastnmm._kernels.formulas import bayes_mixture
from fastnmm._kernels.formulas.bayes_cells import EMPTY, LEAST_SIGMA, ROWS, Index, find, key_of, locate, place_up
from fastnmm._kernels.formulas.bayes_mixture import Element, Mixture, density_and_moments, frame_of, quantile, tails
from fastnmm._kernels.formulas.elementary import clip, exp, log
from fastnmm._kernels.formulas.primitives import maximum, minimum, sqrt, where
from fastnmm._types import Array

# The statistics. LOWER and UPPER are the ends of an interval.
MEAN, LOG_DENSITY, STD, LFSR, CDF, SF, QUANTILE, LOWER, UPPER = range(9)

# The columns of `Request.vectors`. The prior's components are FIRST:SCEPTIC, and the sceptic's are SCEPTIC:LAST.
FIRST, SCEPTIC, LAST = range(3)
VAGUE = 3  # a sigma beyond which an element says nothing
PRIOR_DF, PRIOR_SIGMA, TYPICAL_DF, POWER_OF_DF = range(4, 8)  # of the variances' prior
CENTRE, TREND_UNIT = 8, 9  # the unit of the trend's errors is 0 if there is no trend
GRID_UNIT = 10
SCEPTIC_SIGMA = 11  # if the sceptic's effects are in proportion to sigma, the sigma that its components are for
SIGMA_SLOPE = 12  # see `sigma_if_null`
QUARTERS = 4  # of the sigmas, in each of which the sceptic may find more zeros
MORE_ZEROS = 13  # from here, for each quarter: the share by which the odds of the sceptic's atom rise
QUARTILES = MORE_ZEROS + QUARTERS  # from here: the sigmas that lie between the quarters
VECTOR_FIELDS = QUARTILES + QUARTERS - 1

# The rows of a covariate's table of effects. Between two knots, each effect is linear.
KNOTS, ON_CENTRE, ON_LOG_SPREAD, ON_VARIANCE = range(4)

MOST_LOG_STRETCH = 20.0
FOLLOWED_DF = 1e6  # the variances' prior follows df from 1 up to this

_MOST_DOUBT = 0.9
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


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
    ratio = minimum(borrowed, own) / maximum(greater, bayes_mixture.LEAST)
    return greater * sqrt(1.0 + ratio * ratio)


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

    vague = min(fitted[vector, VAGUE] * stretch, bayes_mixture.GREATEST)
    if sigma > vague and not math.isnan(z) and (request.statistic != LOG_DENSITY):
        z = 0.0 if sigma == math.inf else z / sigma * vague
        sigma = vague
    return Element(z, sigma, df, centre, stretch, error)


@formula
def sigma_if_null(z: float, sigma: float, slope: float) -> float:
    """Return a sigma for testing z against 0, if log sigma rises by `slope` with each sigma of z. It is never less."""
    return sigma * sqrt(1.0 + maximum(clip(z / sigma, bayes_mixture.FARTHEST) * -slope, 0.0))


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
    sigma = sigma_if_null(element.z, element.sigma, fitted[vector, SIGMA_SLOPE])
    stretch = sigma / fitted[vector, SCEPTIC_SIGMA] if fitted[vector, SCEPTIC_SIGMA] else element.stretch
    element = Element(element.z, sigma, element.df, zero, stretch, zero)  # the sceptic stays centred on 0

    below, on, above, _ = tails(frame_of(element, sceptic), sceptic, zero)
    whole = 1.0 + on * more_zeros
    on = on * (1.0 + more_zeros) * (0.5 if CDF <= statistic <= QUANTILE else 1.0)
    return minimum((below + on) / whole, _MOST_DOUBT), minimum((above + on) / whole, _MOST_DOUBT)


@formula
def of_uncertain(element: Element, x: float, vector: int, request: Request) -> float:
    """Return the requested statistic. `x` is a quantile's probability, or a tail's start, which is 0 for `LFSR`."""
    statistic, nodes, fitted, components, _ = request
    sd_column = bayes_mixture.RESOLVED_SD if statistic >= STD else bayes_mixture.SD
    prior = Mixture(components, int(fitted[vector, FIRST]), int(fitted[vector, SCEPTIC]), sd_column, nodes)
    sceptic = Mixture(components, prior.last, int(fitted[vector, LAST]), sd_column, nodes)
    frame = frame_of(element, prior)
    mean = sd = zero = element.stretch * 0.0
    if not is_probability(statistic):
        density, offset, _ = density_and_moments(frame, prior, zero)
        if statistic == LOG_DENSITY:
            return frame.top + log(density) - log(element.sigma) - _LOG_ROOT_TWO_PI
        mean = frame.anchor + element.sigma * offset
        if statistic == MEAN:
            return mean
        sd = element.sigma * sqrt(density_and_moments(frame, prior, offset)[2])
        if statistic == STD:
            return sd

    not_positive, not_negative = _doubts(statistic, element, sceptic, vector, fitted)
    if statistic >= QUANTILE:
        # The ends of an interval move only outwards, to reach 0 where the sign is in doubt.
        end = quantile(frame, prior, mean, sd, x)
        if statistic != UPPER:
            end = where((x <= not_positive) & (not_positive > 0.0), minimum(0.0, end), end)
        if statistic != LOWER:
            end = where(1.0 - x < not_negative, maximum(0.0, end), end)
        return end

    below, on, above, _ = tails(frame, prior, x)
    if statistic == LFSR:
        return minimum(minimum(maximum(below + on, not_positive), maximum(above + on, not_negative)), 1.0)
    if statistic == CDF:
        return where(x < 0.0, minimum(below + on, 1.0 - not_negative), clip(maximum(below + on, not_positive), 1.0))
    return where(x < 0.0, maximum(above, not_negative), minimum(above, 1.0 - not_positive))


@scalar_formula
def is_uncertain(element: Element) -> bool:
    return abs(element.z) < math.inf and LEAST_SIGMA <= element.sigma < math.inf


@scalar_formula
def of_known_or_missing(element: Element, x: float, statistic: int) -> float:
    if statistic == LOG_DENSITY:
        return 0.0
    if math.isnan(element.z) or not element.sigma < LEAST_SIGMA:
        return math.nan
    if statistic == LFSR:
        return 1.0 if element.z == 0.0 else 0.0
    if is_probability(statistic):
        return 1.0 if (element.z <= x) == (statistic == CDF) else 0.0
    return 0.0 if statistic == STD else element.z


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
    value = 0.0
    for power in range(table.coefficients.shape[1] - 1, -1, -1):
        terms = table.coefficients[cell, power]
        value = value * place_up(sigma) + ((terms[3] * across + terms[2]) * across + terms[1]) * across + terms[0]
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
    if is_uncertain(element):
        return of_uncertain(element, x, int(vector), request)
    return of_known_or_missing(element, x, request.statistic)
