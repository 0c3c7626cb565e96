"""The passes that fit a prior, and any trend in it, to each vector."""

import itertools
import math
import operator
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._engine import tasks
from fastnmm._engine.operands import Operand
from fastnmm._engine.vectors import Block, Passes, Reduction, Search, Vectors, vectors_of
from fastnmm._inputs import checks
from fastnmm._kernels.cpu.bayes import families
from fastnmm._kernels.cpu.bayes.cells import COUNT, INVERSE_DF, POINT_FIELDS, SIGMA, SPREAD, Z, unit_of
from fastnmm._kernels.formulas.bayes import LAST, SCEPTIC, VECTOR_FIELDS
from fastnmm._kernels.formulas.bayes_cells import LEAST_SIGMA
from fastnmm._means.bayes import elements, summary, tables
from fastnmm._means.bayes.covariates import MOST_COLUMNS
from fastnmm._means.bayes.elements import VariancePrior
from fastnmm._means.bayes.model import FittedModel, Observations, VectorFit
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.summary import Summary
from fastnmm._means.bayes.trend import LinearTrend, fit_trend, terms_for
from fastnmm._types import Array, Floats

FAMILIES = {
    "auto": families.AUTO,
    "normal": families.NORMAL,
    "point_normal": families.POINT_NORMAL,
    "scale_mixture": families.SCALE_MIXTURE,
    "npmle": families.NPMLE,
}

# What a trend must gain in log-likelihood, beyond one for each slope.
_LEAST_GAIN = 2.0  # chance gains so much once in 30 data sets or so
_GAIN_PER_ELEMENT = 1e-3  # which keeps out one that is certain, but too slight to matter

_TIED_SIGMA = 1e-3  # of the variances' prior sigma: moderating a smaller one gives what 0 does
_LONG_VECTOR = 1 << 26  # elements, from which the limit of memory has room for several fits at once
_ROWS_AT_A_TIME = 512  # of short vectors
_USUAL_COMPONENTS = 256  # a short vector whose fit has more is fitted again alone


def fit_points(
    points: Floats, family: str, for_signs: bool = False, workers: int | None = 1
) -> tuple[VectorFit, float]:
    """Return a family's fit to some points, and its log-likelihood less its number of parameters."""
    out = np.empty((families.MOST_COMPONENTS, 4))
    figures = np.zeros(VECTOR_FIELDS)
    team = tasks.team(workers if points[:, COUNT].sum() >= _LONG_VECTOR else 1)
    score, typical, widest = families.fit_prior(points, FAMILIES[family], for_signs, out, figures, team)
    if widest / families.WIDEST_SIGMA > typical:
        raise ValueError(
            f"sigma ranges from about {typical:.3g} to {widest:.3g}, and one prior can span a factor of "
            f"{families.WIDEST_SIGMA:g}: fit the groups apart"
        )
    return VectorFit(out[: int(figures[LAST])].copy(), figures), score


def _as_fit(prior: Prior) -> VectorFit:
    figures = np.zeros(VECTOR_FIELDS)
    figures[[SCEPTIC, LAST]] = len(prior.weights)
    return VectorFit(np.column_stack([prior.weights, prior.means, prior.sds, prior.sds]), figures)


def _as_points(given: Floats, counts: Floats | float, variances: VariancePrior) -> tuple[Floats, Floats]:
    """Return the elements that are not known exactly, as points with moderated sigmas, and their covariates."""
    points = np.zeros((len(given), POINT_FIELDS))
    points[:, Z] = given[:, elements.Z]
    points[:, COUNT] = counts
    with np.errstate(divide="ignore", invalid="ignore"):
        points[:, SIGMA], points[:, INVERSE_DF] = variances.moderate(given[:, elements.SIGMA], given[:, elements.DF])
    is_uncertain = points[:, SIGMA] >= LEAST_SIGMA
    return points[is_uncertain], given[is_uncertain, elements.COVARIATES :]


def _score_under(trend: LinearTrend | None, points: Floats, covariates: Floats, family: str) -> float:
    """Return the score of the family's fit to what a trend leaves, as a likelihood of the points themselves."""
    residuals = trend.removed_from(points, covariates) if trend else points
    cells = summary.with_points(Summary(), residuals, unit_of(residuals[:, SIGMA].min()))
    log_stretches = np.log(points[:, SIGMA] / residuals[:, SIGMA])
    return fit_points(summary.points_of(cells), family)[1] - float(np.sum(points[:, COUNT] * log_stretches))


def _best_trend(points: Floats, covariates: Floats, levels: list[int], family: str) -> LinearTrend | None:
    """Return the trend, straight or curved, under which the family fits best, if either helps."""
    counts = points[:, COUNT]
    both = [terms_for(values, counts, count) for values, count in zip(covariates.T, levels, strict=True)]
    straight = [line for line, _ in both]

    # Curves have many columns. While there is room for them, they go to the covariates with the wildest values.
    curved = straight.copy()
    wildness = [0.0 if line.heights is None else np.ptp(line.heights) for line in straight]
    room = MOST_COLUMNS - sum(len(line.typical) for line in straight)
    for at in np.argsort(wildness, kind="stable")[::-1]:
        room -= len(both[at][1].typical) - len(straight[at].typical)
        if room >= 0:
            curved[at] = both[at][1]
    choices = [straight] if all(map(operator.is_, straight, curved)) else [straight, curved]
    trends = [fit_trend(points, covariates, terms, family == "auto", family != "normal") for terms in choices]
    least_gain = _LEAST_GAIN + _GAIN_PER_ELEMENT * counts.sum()
    trends = [trend for trend in trends if trend.gain - trend.parameters > least_gain]
    if not trends:
        return None

    # Taking out a centre can help by itself, as when it brings a cluster onto the grid, so slopes must beat that too.
    to_beat = max(_score_under(trend, points, covariates, family) for trend in (None, trends[-1]._replace(tables=[])))
    scores = [_score_under(trend, points, covariates, family) - trend.parameters for trend in trends]
    return trends[np.argmax(scores)] if max(scores) > to_beat + least_gain else None


@dataclass(frozen=True)
class _Tally:
    """The reduction of a vector to cells. Its operands are sigma, and then df and the covariates if there are any."""

    unit: float
    sigma_varies: bool
    is_plain: bool  # whether z and sigma say all there is to say of an element, so that they are tallied as they are
    variances: VariancePrior
    trend: LinearTrend | None

    def summarise(self, blocks: Iterable[Block]) -> Summary:
        whole = Summary()
        for block in blocks:
            if self.is_plain:
                floor = _TIED_SIGMA * self.variances.sigma or -math.inf
                whole = summary.tallied(whole, block, self.sigma_varies, floor, self.unit)
                continue
            for given, _ in elements.pieces_of(block):
                points, covariates = _as_points(given, 1.0, self.variances)
                residuals = self.trend.removed_from(points, covariates) if self.trend else points
                whole = summary.with_points(whole, residuals, self.unit)
        return whole

    @property
    def needs_host(self) -> bool:
        return not self.is_plain

    def merge(self, first: Summary, second: Summary) -> Summary:
        return summary.merged(first, second)


@dataclass(frozen=True)
class _Fitting:
    """What is to be fitted to each vector."""

    prior: str | Prior
    for_signs: bool
    df: float | None  # unless it is an array
    levels: list[int]  # of each covariate, or 0 for a numeric one
    vectors: int
    workers: int | None = 1

    @property
    def needs_sample(self) -> bool:
        return self.df != math.inf or bool(self.levels)

    def _sample(self, n: int, least_sigma: float) -> Generator[Reduction, Any, elements.ElementSample]:
        origins = np.zeros(elements.COVARIATES + len(self.levels))
        units = np.ones(len(origins))
        units[: elements.DF] = least_sigma if 0 < least_sigma < math.inf else 1.0
        if self.levels and n > elements.SAMPLE_SIZE:
            below, above = yield elements.Extremes()
            is_spread = above + below > 0
            origins[elements.COVARIATES :] = np.where(is_spread, -below, 0.0)
            units[elements.COVARIATES :] = np.where(is_spread, above + below, 1.0)
        return (yield elements.Sampling(origins, units))  # type: ignore[no-any-return]

    def passes(self, n: int, capacity: int, one_sigma: float, *unused: float) -> Passes:
        """Fit one vector, whose `one_sigma` is −∞ if sigma varies. The result is None if a value must be refused."""
        sigma_varies = one_sigma == -math.inf
        least_sigma = (yield summary.LeastSigma()) if sigma_varies else one_sigma

        variances, trend = VariancePrior(), None
        if self.needs_sample:
            sample = yield from self._sample(n, least_sigma)
            if not sample.valid:
                return (None,)
            if self.df != math.inf:
                variances = VariancePrior.fitted_to(sample.elements, sample.counts)
            points, covariates = _as_points(sample.elements, sample.counts, variances)
            if covariates.size:
                trend = _best_trend(points, covariates, self.levels, str(self.prior))

        tally = _Tally(unit_of(least_sigma), sigma_varies, self.df is not None and not trend, variances, trend)
        cells = yield tally
        if not cells.valid:
            return (None,)
        busy_cells = tables.busy_cells(cells, sigma_varies, self.vectors) if tally.is_plain else None
        return (VectorFit(*self._fitted(cells, tally)[:2], tally.unit, variances, trend, busy_cells),)

    def _fitted(self, cells: Summary, tally: _Tally) -> VectorFit:
        if isinstance(self.prior, Prior):
            return _as_fit(self.prior)
        if not len(cells.cells):
            return _as_fit(Prior(1, 0, 0))
        points = summary.points_of(cells, tally.sigma_varies or not tally.is_plain)
        if tally.is_plain and self.df is not None and self.df < math.inf:
            sigma, points[:, INVERSE_DF] = tally.variances.moderate(points[:, SIGMA], self.df)
            points[:, SPREAD] *= (points[:, SIGMA] / sigma) ** 2
            points[:, SIGMA] = sigma
        return fit_points(points, self.prior, self.for_signs, self.workers)[0]

    def fits(self, vectors: Vectors, sigma: Operand, *others: Operand, at_once: bool) -> list[Any]:
        """Return the fit of each vector, in C order. Short ones may be fitted many `at_once`."""
        if not vectors.array.size:
            return [self._fitted(Summary(), _Tally(1.0, False, True, VariancePrior(), None))] * vectors.count
        whole = fit_short_vectors if at_once else None
        search = Search(whole, self.passes, dtype=object, is_heavy=True)
        one_sigma = -math.inf if checks.varies_along(sigma, vectors.axis) else sigma
        family = FAMILIES[self.prior] if isinstance(self.prior, str) else -1
        if isinstance(
            sigma, float
        ):  # one array makes every operand one, and the kernels are compiled for that kind only
            sigma = np.array(sigma, ndmin=vectors.array.ndim)
        (found,) = vectors.search(search, one_sigma, float(family), float(self.for_signs), alongside=(sigma, *others))
        return [found] if vectors.axis is None else list(np.ravel(found))


def fit_short_vectors(block: Block, results: Array, workers: int | None = 1) -> None:
    """Fit each row of a block. A kernel does nearly all of them, so that many threads can work without the GIL."""
    _, family, for_signs, sigma = block.operands
    family, for_signs = int(family.item()), bool(for_signs.item())
    most_cells = summary.CELLS_FOR_MANY if sigma.shape[1] > 1 else summary.CELLS_FOR_ONE_SIGMA
    for first in range(0, len(results), _ROWS_AT_A_TIME):
        rows = slice(first, first + _ROWS_AT_A_TIME)
        z = block.values[rows].astype(float, copy=False)
        z.setflags(write=False)
        own_sigma = sigma[rows] if len(sigma) > 1 else sigma
        figures = np.zeros((len(z), VECTOR_FIELDS))
        out = np.empty((len(z), _USUAL_COMPONENTS, 4))
        used = families.fit_rows(z, own_sigma, family, for_signs, most_cells, out, figures, tasks.team(workers))

        components = out.reshape(-1, 4)[:used].copy()
        counts = figures[:, LAST].astype(int).tolist()
        parts = [
            components[stop - count : stop] for count, stop in zip(counts, itertools.accumulate(counts), strict=True)
        ]
        results[rows, 0] = np.fromiter(map(VectorFit, parts, figures), object)
        if not all(counts):
            left = np.flatnonzero(figures[:, LAST] == 0)
            fitting = _Fitting(list(FAMILIES)[family], for_signs, math.inf, [], 1)
            found = fitting.fits(vectors_of(z[left], 1, workers), own_sigma[left % len(own_sigma)], at_once=False)
            results[first + left, 0] = np.fromiter(found, object)


def _refuse(observed: Observations) -> None:
    """Say where a pass met what it cannot use. This costs more passes, and the array operations suit any back end."""
    z, sigma, df, covariates, _ = observed
    is_present = ~(np.isnan(z.array) | np.isnan(sigma) | np.isnan(df))
    faults = {
        "sigma must be at least 0, but is negative": np.less(sigma, 0),
        "df must be at least 0, but is negative": np.less(df, 0),
        "z has an infinity": np.isinf(z.array) & np.less(sigma, np.inf),
    }
    for name, values in covariates.items():
        faults[f"covariates must be finite, but {name!r} is not"] = is_present & ~np.isfinite(values)
    for message, is_faulty in faults.items():
        if is_faulty.any():
            index = tuple(map(int, np.unravel_index(int(is_faulty.argmax()), is_faulty.shape)))
            raise ValueError(f"{message} at index {index[0] if len(index) == 1 else index}" if index else message)


def fit(observed: Observations, prior: str | Prior, for_signs: bool) -> FittedModel:
    """Return the model of the data. It has the sceptic's priors only if it is `for_signs`."""
    z, sigma, df, covariates, levels = observed
    if not isinstance(df, float) and df.size and (least_df := float(z.computed(df.min()))) == z.computed(df.max()):
        df = least_df  # one number is much quicker, since it lets statistics be tabulated
        observed = observed._replace(df=df)

    # A given prior is the same for every vector, so they can share one summary and one table.
    groups = vectors_of(z.array, None, z.workers) if isinstance(prior, Prior) and not observed.has_df else z
    counts = [len(names) for names in levels.values()]
    fitting = _Fitting(prior, for_signs, df if isinstance(df, float) else None, counts, groups.count, z.workers)
    others = [df, *covariates.values()] if fitting.needs_sample else []
    at_once = isinstance(prior, str) and not others and z.length < tables.SHORTEST_VECTOR
    fits = fitting.fits(groups, sigma, *others, at_once=at_once)
    if not all(fits):
        _refuse(observed)
    return FittedModel.of(observed, prior, fits, groups)
