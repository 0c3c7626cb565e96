"""A prior whose centre and log spread follow covariates, after Chen (2022), "Empirical Bayes when estimation
precision predicts parameters". The atom at 0 does not move.

A numeric covariate enters as a line, or as a curve that is straight between some of its quantiles. The heights of a
curve and the levels of a category are random effects, so one that few elements show is shrunk toward the others.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy

from fastnmm._kernels.cpu.bayes.fits import UNRESOLVED_VARIANCE
from fastnmm._kernels.formulas.bayes import KNOTS, MOST_LOG_STRETCH, ON_CENTRE, ON_LOG_SPREAD, ON_VARIANCE
from fastnmm._kernels.formulas.bayes_cells import COUNT, INVERSE_DF, SIGMA, ZERO, Z
from fastnmm._types import Floats

MOST_COLUMNS = 1000  # numeric covariates and levels, in all

_RANGE = 1e50  # of values in the data's own spread, within which the working model's arithmetic cannot overflow
_FARTHEST = 2e307  # of a covariate, a centre or a residual: a sum of a few is still a float
_LEAST_GAP = 1e-307  # between knots: its reciprocal is still a float
_KNOTS = 2.5  # times the fifth root of the number of elements, which is the usual rate for a smooth curve
_LEAST_SPREAD = 1e-3  # of the median sigma
_MOST_ODDS = 30.0  # the log odds of the atom
_TAILS = 1.0, 200.0  # the degrees of freedom that the working model's t distribution may have
_MOST_DF = 1e6
_GAIN_FOR_SPREAD = 2.0  # in log-likelihood, beyond one for each slope
_LOG_WILD_SHARE = -20.0  # of values of any size at all, such as a code for a missing one
_MOST_LEVERAGE = 0.99
_MOST_COST = 4.0  # of one column, in parameters
_END = 0.25  # the share of the elements that lie toward one end of a trend
_ROUNDS = 3  # of the search, each in the units and with the levels' variances that the last one found
_VARIANCE_STEPS = 100
# The search must end far within a standard error, or rounding would decide where.
_SEARCH = {"gtol": 1e-6, "ftol": 1e-15, "maxiter": 300, "maxfun": 600, "maxcor": 20}

_ODDS, _LOG_DF, _SLOPES = range(3)  # the working model's parameters
_quantiles = functools.partial(np.quantile, method="inverted_cdf")  # the only method that takes weights


@dataclass(frozen=True, repr=False)
class Trend:
    """How the prior follows the covariates. It is false if it follows nothing.

    Attributes
    ----------
    centre, log_spread : dict
        By name, how much the prior's centre and the log of its spread rise for each unit of a covariate. The
        name "site=Leeds" is a level of a category, and "dose at 2.5" a point on a curve. Their entries are
        differences from the typical element.
    typical : dict
        The values of the covariates at which the prior is `Posterior.prior`. That of a level is its share.
    """

    centre: dict[str, float] = field(default_factory=dict)
    log_spread: dict[str, float] = field(default_factory=dict)
    typical: dict[str, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.centre)

    def __repr__(self) -> str:
        if not self:
            return "Trend: none"
        width = max(map(len, ["Trend, per unit of", *self.centre]))
        lines = [f"{'Trend, per unit of':{width}}  {'centre':>10}  {'log spread':>10}  {'typical':>10}"]
        for name, slope in self.centre.items():
            lines.append(f"{name:{width}}  {slope:10.3g}  {self.log_spread[name]:10.3g}  {self.typical[name]:10.3g}")
        return "\n".join(lines)


class Term(NamedTuple):
    """How a covariate enters a trend: as a line, or with a column for each knot or level if it has no `heights`."""

    titles: list[str]  # of each column
    knots: Floats
    heights: Floats | None  # the column's value at each knot, with a mean of 0 and a variance of 1 over the elements
    typical: Floats  # for each column
    step: float = 1.0  # the rise in the covariate over which the line rises by 1


class LinearTrend(NamedTuple):
    """A fitted trend."""

    centre: float
    unit: float  # the variances in the tables are in its square
    tables: list[Floats]  # of each covariate's effects at its knots
    description: Trend
    parameters: float  # the effective number of slopes
    gain: float  # in the working model's log-likelihood, over no slopes

    def removed_from(self, points: Floats, covariates: Floats) -> Floats:
        """Return the points as they would be if each had the typical element's prior, less its centre."""
        effects = np.full((len(points), 2), [self.centre, 0.0])
        residuals = points.copy()
        with np.errstate(over="ignore"):
            for values, table in zip(covariates.T, self.tables, strict=False):
                effects += _shared_among(table[KNOTS], values) @ table[[ON_CENTRE, ON_LOG_SPREAD]].T
            centre, log_stretch = effects.T
            stretch = np.exp(np.clip(log_stretch, -MOST_LOG_STRETCH, MOST_LOG_STRETCH))
            residuals[:, Z] = (points[:, Z] - centre) / stretch
            residuals[:, SIGMA] /= stretch
            residuals[:, ZERO] = -centre / stretch
        return residuals.clip(-_FARTHEST, _FARTHEST)


def _shared_among(knots: Floats, values: Floats) -> "scipy.sparse.csr_matrix":
    """Return a column for each knot. A value between two knots is shared between their columns."""
    places = np.interp(values, knots, np.arange(len(knots)))
    shares = np.r_[1 - places % 1, places % 1]
    where = np.tile(np.arange(len(values)), 2), np.r_[np.floor(places), np.ceil(places)].astype(int)
    return scipy.sparse.csr_matrix((shares, where), (len(values), len(knots)))


def terms_for(name: str, levels: list[str], values: Floats, weights: Floats) -> tuple[Term, Term]:
    """Return how a covariate enters a straight trend, and a curved one. They are the same if it cannot bend."""

    def with_shares(titles: list[str], knots: Floats) -> Term:
        return Term(titles, knots, None, _shared_among(knots, values).T @ weights / weights.sum())

    if levels:
        return (with_shares([f"{name}={level}" for level in levels], np.arange(float(len(levels)))),) * 2

    # The knots are quantiles with evenly spaced normal scores, so that thin tails have their share of them.
    values = values.clip(-_FARTHEST, _FARTHEST)
    scores = scipy.special.ndtri(0.5 / weights.sum()) * np.linspace(1, -1, math.ceil(_KNOTS * weights.sum() ** 0.2))
    knots = _quantiles(values, scipy.special.ndtr(scores), weights=weights)
    knots = knots[np.diff(knots, prepend=-np.inf) > _LEAST_GAP]

    # A line goes on for the data's range beyond each end, and is then level.
    extended = np.unique(np.r_[knots, knots[0] - np.ptp(knots), knots[-1] + np.ptp(knots)])
    widest = np.abs(knots).max() or 1.0
    mean = np.average(values / widest, weights=weights)
    sd = math.sqrt(np.average((values / widest - mean) ** 2, weights=weights)) if len(knots) > 1 else math.inf
    line = Term([name], extended, (extended / widest - mean) / sd, np.array([mean * widest]), sd * widest)
    digits = next(digits for digits in range(3, 18) if len({f"{x:.{digits}g}" for x in knots}) == len(knots))
    return line, (with_shares([f"{name} at {x:.{digits}g}" for x in knots], knots) if len(knots) > 2 else line)


def _log_t(squares: Floats, variance: Floats, df: Floats | float) -> Floats:
    """Return the log density of Student's t, for squared distances and a squared scale."""
    log_height: Floats = -scipy.special.betaln(df / 2, 0.5) - 0.5 * np.log(df * variance)
    return log_height - (df + 1) / 2 * np.log1p(squares / (df * variance))


class _WorkingModel:
    """An atom at 0, a t distribution on the trend, and wild values: neither nulls nor outliers pull the trend away.

    Its parameters are the atom's log odds, the log of the t's degrees of freedom, and the coefficients of the design
    for the centre and then for the log spread. The design's first column is the intercept.
    """

    def __init__(self, points: Floats, covariates: Floats, terms: Sequence[Term], origin: float, scale: float) -> None:
        stops = np.cumsum([1, *(len(term.typical) for term in terms)])
        self.columns = list(map(slice, stops[:-1], stops[1:]))  # of each term
        self.random_effects = [own for own, term in zip(self.columns, terms, strict=True) if term.heights is None]
        parts = [np.ones((len(points), 1))]
        for term, values in zip(terms, covariates.T, strict=True):
            shares = _shared_among(term.knots, values)
            parts.append(shares if term.heights is None else shares @ term.heights[:, None])
        self.design = scipy.sparse.hstack(list(map(scipy.sparse.csr_matrix, parts)), "csr")
        self.size = int(stops[-1])
        self.ridge = np.zeros(self.size)  # the precision of each of the centre's coefficients before any data

        self.weights = points[:, COUNT]
        with np.errstate(over="ignore"):
            self.z = np.clip((points[:, Z] - origin) / scale, -_RANGE, _RANGE)
            self.variance = np.clip(points[:, SIGMA] / scale, 1 / _RANGE, _RANGE) ** 2
            squares = np.clip(points[:, Z] / scale, -_RANGE, _RANGE) ** 2
        self.log_null = _log_t(squares, self.variance, 1 / np.maximum(points[:, INVERSE_DF], 1 / _MOST_DF))
        self.log_wild = _LOG_WILD_SHARE - np.log1p(np.abs(self.z))

    def _evaluated(self, parameters: Floats) -> tuple[float, Floats, Floats, Floats]:
        """Return the log posterior, its gradient, and each point's count in the t and its prior variance there."""
        odds, df = parameters[_ODDS], math.exp(parameters[_LOG_DF])
        of_centre, of_spread = parameters[_SLOPES:].reshape(2, -1)
        residuals = self.z - self.design @ of_centre
        prior_variance = np.exp(2 * np.minimum(self.design @ of_spread, math.log(_RANGE)))
        variance = self.variance + prior_variance
        squares = residuals * residuals

        log_null = self.log_null - np.logaddexp(-odds, 0)
        log_slab = _log_t(squares, variance, df) - np.logaddexp(odds, 0)
        log_density = np.logaddexp(np.logaddexp(log_null, log_slab), self.log_wild)
        nulls = np.sum(self.weights * np.exp(log_null - log_density))
        members = self.weights * np.exp(log_slab - log_density)
        # The spread's slopes have N(0, 1) as their prior.
        value = (
            np.sum(self.weights * log_density) - (np.sum(self.ridge * of_centre**2) + np.sum(of_spread[1:] ** 2)) / 2
        )

        precision = (df + 1) / (df * variance + squares)
        excess = precision * squares - 1
        for_df = (
            df
            * (
                scipy.special.digamma((df + 1) / 2)
                - scipy.special.digamma(df / 2)
                - np.log1p(squares / (df * variance))
            )
            + excess
        )
        for_centre = self.design.T @ (members * precision * residuals) - self.ridge * of_centre
        for_spread = self.design.T @ (members * excess * prior_variance / variance)
        for_spread[1:] -= of_spread[1:]
        for_odds = nulls * scipy.special.expit(-odds) - members.sum() * scipy.special.expit(odds)
        return value, np.r_[for_odds, np.sum(members * for_df) / 2, for_centre, for_spread], members, prior_variance

    def information(self, parameters: Floats) -> tuple[Floats, Floats]:
        """Return how many elements of the t each column holds, at least 1, and their precision for its centre."""
        _, _, members, prior_variance = self._evaluated(parameters)
        squared = self.design.power(2).T
        return np.maximum(squared @ members, 1), squared @ (members / (self.variance + prior_variance)) + _RANGE**-2

    def best(self, start: Floats, bounds: Floats) -> tuple[float, Floats]:
        """Return the greatest log posterior, and where it is. The search is in units of about a standard error."""
        counts, precisions = self.information(start)
        units = np.r_[counts[0] / 10, counts[0] / 100, precisions + self.ridge, counts] ** -0.5

        def loss(steps: Floats) -> tuple[float, Floats]:
            value, gradient, _, _ = self._evaluated(start + units * steps)
            return -value, -units * gradient

        limits = ((bounds - start) / units).T
        found = scipy.optimize.minimize(
            loss, np.zeros(len(start)), method="L-BFGS-B", jac=True, bounds=limits, options=_SEARCH
        )
        return -found.fun, start + units * found.x


def _variance_of_effects(effects: Floats, precisions: Floats, ridge: Floats) -> float:
    """Return the likeliest variance of random effects, from estimates that a `ridge` has shrunk (MacKay 1992)."""
    least = _LEAST_SPREAD**2 / max(precisions.max(), 1)
    variance = 1.0
    for _ in range(_VARIANCE_STEPS):
        errors = 1 / (precisions + 1 / variance)
        variance = least + np.sum((errors * (precisions + ridge) * effects) ** 2) / np.sum(errors * precisions)
    return variance


def _search(model: _WorkingModel, least_spread: float, has_atom: bool) -> tuple[Floats, int, float]:
    """Return the model's best parameters, how many slopes the spread has, and what all slopes gain in likelihood."""
    spread_at = _SLOPES + model.size
    bounds = np.tile([[-_RANGE], [_RANGE]], spread_at + model.size)
    bounds[:, _ODDS] = -_MOST_ODDS, _MOST_ODDS if has_atom else -_MOST_ODDS
    bounds[:, _LOG_DF] = np.log(_TAILS)
    bounds[:, spread_at] = math.log(least_spread), math.log(_RANGE)
    even_bounds = bounds.copy()
    even_bounds[:, spread_at + 1 :] = 0.0
    flat_bounds = even_bounds.copy()
    flat_bounds[:, _SLOPES + 1 : spread_at] = 0.0

    parameters = np.clip(np.zeros(bounds.shape[1]), *bounds)
    flat_value, _ = model.best(parameters, flat_bounds)
    for number in range(_ROUNDS):
        _, precisions = model.information(parameters)
        for columns in model.random_effects:
            given = parameters[_SLOPES:][columns], precisions[columns], model.ridge[columns]
            model.ridge[columns] = 1 / _variance_of_effects(*given) if number else 1.0
        even_value, parameters = model.best(parameters, even_bounds)

    # The spread's slopes are much harder to measure than the centre's, so they must earn their place.
    value, uneven = model.best(parameters, bounds)
    spreads = model.size - 1 - len(model.random_effects)
    if value - even_value > spreads + _GAIN_FOR_SPREAD:
        parameters = uneven
    else:
        value, spreads = even_value, 0
    return parameters, spreads, value + np.sum(model.ridge * parameters[_SLOPES:spread_at] ** 2) / 2 - flat_value


@np.errstate(over="ignore")  # an effect that overflows is clipped
def fit_trend(points: Floats, covariates: Floats, terms: list[Term], is_default: bool, has_atom: bool) -> LinearTrend:
    """Return the trend that is likeliest under a working model. For the default prior, its tables hold its errors."""
    precise_sigma, median_sigma = _quantiles(points[:, SIGMA], [1 / 3, 0.5], weights=points[:, COUNT]).tolist()
    lower, origin, upper = _quantiles(points[:, Z], [0.1, 0.5, 0.9], weights=points[:, COUNT]).tolist()
    scale = math.hypot(upper / 2 - lower / 2, median_sigma)
    model = _WorkingModel(points, covariates, terms, origin, scale)
    parameters, spreads, gain = _search(model, _LEAST_SPREAD * max(median_sigma / scale, 1 / _RANGE), has_atom)

    counts, precisions = model.information(parameters)
    errors = 1 / (precisions + model.ridge)
    leverages = errors * precisions / counts  # the weight of an element's own z in its centre, where its column is 1
    coefficients = np.clip(parameters[_SLOPES:].reshape(2, -1) * [[scale], [1.0]], -_FARTHEST, _FARTHEST)
    centre = origin + coefficients[0, 0]
    tables, description = [], Trend()
    for term, columns in zip(terms, model.columns, strict=True):
        heights = 1.0 if term.heights is None else term.heights
        shares = term.typical if term.heights is None else 0.0  # a line already has a mean of 0
        means = np.sum(coefficients[:, columns] * shares, axis=1, keepdims=True)
        centre += means[0, 0]
        slopes = coefficients[:, columns] - means
        for title, rises, typical in zip(term.titles, slopes.T / term.step, term.typical.tolist(), strict=True):
            if rises.any():
                description.centre[title], description.log_spread[title] = rises.tolist()
                description.typical[title] = typical
        # The error counts twice: it is in each centre, and it has drawn the centres toward the data. The second part
        # is the error without the element itself, which must not vouch for a centre that it alone put there.
        repeats = 1 + 1 / (1 - np.minimum(leverages[columns] * heights**2, _MOST_LEVERAGE))
        variances = errors[columns] * heights**2 * repeats * is_default
        tables.append(np.vstack([term.knots, np.clip(slopes * heights, -_FARTHEST, _FARTHEST), variances]))
    if spreads and is_default:
        # A slope can narrow the prior without limit toward one end, where only a part of the elements lie.
        tables[0][ON_VARIANCE] += UNRESOLVED_VARIANCE * (precise_sigma / scale) ** 2 / math.sqrt(_END * counts[0])
    # A column that fits its few elements by itself costs more, as in the corrected AIC.
    effective = np.sum((errors * precisions / np.maximum(1 - leverages, 1 / _MOST_COST))[1:])
    return LinearTrend(float(centre), scale, tables, description, float(effective) + spreads, gain)
