"""A prior whose centre and log spread are linear in log sigma and in covariates, after Chen (2022), "Empirical Bayes
when estimation precision predicts parameters". The atom at 0 does not move.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.cpu.bayes.cells import COUNT, INVERSE_DF, SIGMA, SPREAD, ZERO, Z
from fastnmm._kernels.formulas.bayes import MOST_LOG_STRETCH
from fastnmm._types import Floats, Mask

LOG_SIGMA = "log sigma"

_RANGE = 1e50  # of values in the data's own spread, within which the working model's arithmetic cannot overflow
_BULK = 0.025, 0.975  # log sigma is followed between these quantiles, and for a margin beyond, but no further
_MARGIN = 0.25  # of the distance between them
_LEAST_SPREAD = 1e-3  # of the median sigma
_MOST_ODDS = 30.0  # the log odds of the atom
_TAILS = 1.0, 200.0  # the degrees of freedom that the working model's t distribution may have
_MOST_DF = 1e6
_GAIN_FOR_SPREAD = 2.0  # in log-likelihood, beyond one for each slope
_LOG_WILD_SHARE = -20.0  # of values of any size at all, such as a code for a missing one


@dataclass(frozen=True, repr=False)
class Trend:
    """How the prior follows the covariates and log sigma. It is false if it follows nothing.

    Attributes
    ----------
    centre, log_spread : dict
        By name, how much the prior's centre and the log of its spread rise for each unit of a covariate.
    typical : dict
        The values of the covariates at which the prior is `Posterior.prior`.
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


class LinearTrend(NamedTuple):
    """A fitted trend. Its features are log sigma, kept from `low` to `high`, and then the covariates."""

    centre: float
    low: float
    high: float
    slopes: Floats  # for each feature: its typical value, the slope of the centre, and that of the log spread
    error: float  # the standard error that the slopes add to an element's centre

    def removed_from(self, points: Floats, covariates: Floats) -> Floats:
        """Return the points as they would be if each had the typical element's prior, less its centre."""
        typical, of_centre, of_spread = self.slopes.T
        deviations = _features(points, covariates, self.low, self.high) - typical
        centre = self.centre + np.einsum("if,f->i", deviations, of_centre)
        log_stretch = np.einsum("if,f->i", deviations, of_spread)
        stretch = np.exp(np.clip(log_stretch, -MOST_LOG_STRETCH, MOST_LOG_STRETCH))

        residuals = points.copy()
        residuals[:, Z] = (points[:, Z] - centre) / stretch
        residuals[:, SIGMA] /= stretch
        residuals[:, ZERO] = -centre / stretch
        return residuals

    def described(self, names: Sequence[str]) -> Trend:
        used = {name: row for name, row in zip([LOG_SIGMA, *names], self.slopes.tolist(), strict=True) if any(row[1:])}
        return Trend(*({name: row[column] for name, row in used.items()} for column in (1, 2, 0)))


def _features(points: Floats, covariates: Floats, low: float, high: float) -> Floats:
    return np.column_stack([np.clip(np.log(points[:, SIGMA]), low, high), covariates])


def _quantiles(values: Floats, weights: Floats, *shares: float) -> list[float]:
    order = np.argsort(values)
    running = np.cumsum(weights[order])
    return values[order[np.searchsorted(running, np.multiply(shares, running[-1]))]].tolist()  # type: ignore[no-any-return]


def _log_t(squares: Floats, variance: Floats, df: Floats | float) -> Floats:
    """Return the log density of Student's t, for squared distances and a squared scale."""
    from scipy.special import betaln

    return -betaln(df / 2, 0.5) - 0.5 * np.log(df * variance) - (df + 1) / 2 * np.log1p(squares / (df * variance))  # type: ignore[no-any-return]


class _WorkingModel:
    """An atom at 0, a t distribution on the trend, and wild values: neither nulls nor outliers pull the trend away.

    Its parameters are the atom's log odds, the log of the t's degrees of freedom, and the coefficients of the design
    for the centre and for the log spread. Those of the centre are in a `unit` that keeps the search well conditioned.
    """

    def __init__(self, points: Floats, design: Floats, origin: float, scale: float) -> None:
        self.design = design
        self.weights = points[:, COUNT]
        self.z = np.clip((points[:, Z] - origin) / scale, -_RANGE, _RANGE)
        self.variance = np.clip(points[:, SIGMA] / scale, 1 / _RANGE, _RANGE) ** 2
        self.spread = points[:, SPREAD] * self.variance
        squares = np.clip(points[:, Z] / scale, -_RANGE, _RANGE) ** 2 + self.spread
        self.log_null = _log_t(squares, self.variance, 1 / np.maximum(points[:, INVERSE_DF], 1 / _MOST_DF))
        self.log_wild = _LOG_WILD_SHARE - np.log1p(np.abs(self.z))

    def loss(self, parameters: Floats, unit: float) -> tuple[float, Floats]:
        """Return minus the mean log-likelihood, with N(0, 1) as the spread slopes' prior, and its gradient."""
        from scipy.special import digamma, expit

        odds, log_df = parameters[:2]
        of_centre, of_spread = parameters[2:].reshape(2, -1)
        df = math.exp(log_df)
        residuals = self.z - unit * np.einsum("fi,f->i", self.design, of_centre)
        prior_variance = np.exp(2 * np.minimum(np.einsum("fi,f->i", self.design, of_spread), math.log(_RANGE)))
        variance = self.variance + prior_variance
        squares = residuals * residuals + self.spread

        log_null = self.log_null - np.logaddexp(-odds, 0)
        log_slab = _log_t(squares, variance, df) - np.logaddexp(odds, 0)
        log_density = np.logaddexp(np.logaddexp(log_null, log_slab), self.log_wild)
        nulls = np.sum(self.weights * np.exp(log_null - log_density))
        members = self.weights * np.exp(log_slab - log_density)
        n = self.weights.sum()
        value = np.sum(self.weights * log_density) - np.sum(of_spread[1:] ** 2) / 2

        precision = (df + 1) / (df * variance + squares)
        excess = precision * squares - 1
        for_df = df * (digamma((df + 1) / 2) - digamma(df / 2) - np.log1p(squares / (df * variance))) + excess
        for_centre = unit * np.einsum("fi,i->f", self.design, members * precision * residuals)
        for_spread = np.einsum("fi,i->f", self.design, members * excess * prior_variance / variance)
        for_spread[1:] -= of_spread[1:]
        for_odds = nulls * expit(-odds) - members.sum() * expit(odds)
        gradient = [for_odds, np.sum(members * for_df) / 2, *for_centre, *for_spread]
        return -value / n, np.divide(gradient, -n)


def fit_line(points: Floats, covariates: Floats, followed: Mask, has_atom: bool) -> LinearTrend:
    """Return the trend in the features that are `followed`, by maximum likelihood under a working model."""
    from scipy.optimize import minimize
    from scipy.special import expit

    weights = points[:, COUNT]
    low, median_log_sigma, high = _quantiles(np.log(points[:, SIGMA]), weights, _BULK[0], 0.5, _BULK[1])
    low, high = low - _MARGIN * (high - low), high + _MARGIN * (high - low)
    features = _features(points, covariates, low, high)
    followed = followed & (np.ptp(features, axis=0) > 0)
    slopes = np.zeros((len(followed), 3))
    slopes[:, 0] = np.average(features, axis=0, weights=weights)
    deviations = (features - slopes[:, 0])[:, followed]
    widest = np.abs(deviations).max(axis=0)
    sds = widest * np.sqrt(np.average((deviations / widest) ** 2, axis=0, weights=weights))

    lower, origin, upper = _quantiles(points[:, Z], weights, 0.1, 0.5, 0.9)
    scale = math.hypot(upper / 2 - lower / 2, math.exp(median_log_sigma))
    log_noise = median_log_sigma - math.log(scale)
    model = _WorkingModel(points, np.vstack([np.ones(len(points)), (deviations / sds).T]), origin, scale)

    size = len(model.design)
    spread_at = 2 + size
    bounds = [(-np.inf, np.inf)] * (2 + 2 * size)
    bounds[:2] = (-_MOST_ODDS, _MOST_ODDS if has_atom else -_MOST_ODDS), tuple(np.log(_TAILS))
    bounds[spread_at] = log_noise + math.log(_LEAST_SPREAD), math.log(_RANGE)
    parameters = np.zeros(len(bounds))

    # What the trend leaves may be far less than the data's spread, so a second search is in that smaller unit.
    unit = 1.0
    for _ in range(2):
        finer = math.hypot(math.exp(parameters[spread_at]), math.exp(log_noise))
        parameters[2:spread_at] *= unit / finer
        unit = finer
        best = minimize(model.loss, parameters, (unit,), "L-BFGS-B", jac=True, bounds=bounds)
        parameters = best.x

    # The spread's slopes are much harder to measure than the centre's, so they must earn their place.
    bounds[spread_at + 1 :] = [(0.0, 0.0)] * len(sds)
    even = minimize(model.loss, parameters, (unit,), "L-BFGS-B", jac=True, bounds=bounds)
    if (even.fun - best.fun) * weights.sum() < len(sds) + _GAIN_FOR_SPREAD:
        parameters = even.x

    of_centre = parameters[2:spread_at] * unit * scale
    slopes[followed, 1] = of_centre[1:] / sds
    slopes[followed, 2] = parameters[spread_at + 1 :] / sds
    information = np.sum(weights / (model.variance + math.exp(2 * parameters[spread_at]))) * expit(-parameters[0])
    return LinearTrend(origin + of_centre[0], low, high, slopes, scale * math.sqrt(len(sds) / information))
