"""The passes that fit a prior, and any trend in it, to each vector."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._engine import tasks
from fastnmm._engine.operands import Operand
from fastnmm._engine.vectors import Block, Passes, Search, Vectors, vectors_of
from fastnmm._inputs import checks
from fastnmm._kernels.cpu.bayes import fits as kernels
from fastnmm._kernels.cpu.bayes.cells import unit_of
from fastnmm._kernels.cpu.bayes.families import FAMILIES as FAMILIES
from fastnmm._kernels.formulas import bayes as formulas
from fastnmm._kernels.formulas import bayes_cells as grid
from fastnmm._kernels.formulas.bayes import LAST, VECTOR_FIELDS
from fastnmm._kernels.formulas.bayes_cells import COUNT, INVERSE_DF, SIGMA, SPREAD, Z
from fastnmm._means.bayes import elements, summary, tables
from fastnmm._means.bayes.elements import VariancePrior
from fastnmm._means.bayes.model import FittedModel, Observations, VectorFit
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.summary import Fold, Summary
from fastnmm._means.bayes.trend import MOST_COLUMNS, LinearTrend, fit_trend, terms_for
from fastnmm._types import Array, Floats

# What a trend must gain in log-likelihood, beyond one for each slope.
_LEAST_GAIN = 2.0  # chance gains so much once in 30 data sets or so
_GAIN_PER_ELEMENT = 1e-3  # which keeps out one that is certain, but too slight to matter

_TIED_SIGMA = 1e-3  # of the variances' prior sigma: moderating a smaller one gives what 0 does
_MOST_TALLIES = 3  # of one vector
_LONG_VECTOR = 1 << 26  # elements, from which the limit of memory has room for several fits at once
_ROWS_AT_A_TIME = 512  # of short vectors
_USUAL_COMPONENTS = 256  # a short vector whose fit has more is fitted again alone


def fit_points(
    points: Floats, family: str, for_signs: bool = False, workers: int | None = 1
) -> tuple[VectorFit, float]:
    """Return a family's fit to some points, and its log-likelihood less its number of parameters."""
    out = np.empty((kernels.MOST_COMPONENTS, 4))
    figures = np.zeros(VECTOR_FIELDS)
    team = tasks.team(workers if points[:, COUNT].sum() >= _LONG_VECTOR else 1)
    score, typical = kernels.fit_prior(points, FAMILIES.index(family), for_signs, out, figures, team)
    # A sigma may also stand for infinity, or for the rounding of a huge z.
    sigma, size = points[:, SIGMA], np.abs(points[:, Z])
    widest = sigma.max(where=(2 * grid.RESOLUTION * size < sigma) & (sigma / 10 < size), initial=0)
    if widest / kernels.WIDEST_SIGMA > typical:
        raise ValueError(
            f"sigma ranges from about {typical:.3g} to {widest:.3g}, and one prior can span a factor of "
            f"{kernels.WIDEST_SIGMA:g}: fit the groups apart"
        )
    return VectorFit(out[: int(figures[LAST])].copy(), figures), score


def _as_fit(prior: str | Prior) -> VectorFit:
    """Return a given prior, or else the one for a vector with nothing to fit."""
    prior = prior if isinstance(prior, Prior) else Prior(1, 0, 0)
    figures = np.zeros(VECTOR_FIELDS)
    figures[[formulas.SCEPTIC, LAST]] = len(prior.weights)
    return VectorFit(np.column_stack([prior.weights, prior.means, prior.sds, prior.sds]), figures)


def _as_points(given: Floats, counts: Floats | float, variances: VariancePrior) -> tuple[Floats, Floats]:
    """Return the elements that are not known exactly, as points with moderated sigmas, and their covariates."""
    points = np.zeros((len(given), grid.POINT_FIELDS))
    points[:, Z] = given[:, elements.Z]
    points[:, COUNT] = counts
    with np.errstate(divide="ignore", invalid="ignore"):
        points[:, SIGMA], points[:, INVERSE_DF] = variances.moderate(given[:, elements.SIGMA], given[:, elements.DF])
    is_uncertain = points[:, SIGMA] >= grid.LEAST_SIGMA
    return points[is_uncertain], given[is_uncertain, elements.COVARIATES :]


def _score_under(trend: LinearTrend | None, points: Floats, covariates: Floats, family: str) -> float:
    """Return the score of the family's fit to what a trend leaves, as a likelihood of the points themselves."""
    residuals = trend.removed_from(points, covariates) if trend else points
    empty = Summary(unit_of(residuals[:, SIGMA].min()))
    cells = empty.merged(summary.as_cells(empty, residuals)).cells
    log_stretches = np.log(points[:, SIGMA] / residuals[:, SIGMA])
    return fit_points(summary.points_of(cells), family)[1] - float(np.sum(points[:, COUNT] * log_stretches))


def _best_trend(points: Floats, covariates: Floats, levels: Mapping[str, list[str]], family: str) -> LinearTrend | None:
    """Return the trend, straight or curved, under which the family fits best, if either helps."""
    counts = points[:, COUNT]
    both = [terms_for(name, levels[name], values, counts) for name, values in zip(levels, covariates.T, strict=True)]
    straight = [line for line, _ in both]

    # Curves have many columns. While there is room for them, they go to the covariates with the wildest values.
    curved = straight.copy()
    wildness = [0.0 if line.heights is None else np.ptp(line.heights) for line in straight]
    room = MOST_COLUMNS - sum(len(line.typical) for line in straight)
    for at in np.argsort(wildness, kind="stable")[::-1]:
        room -= len(both[at][1].typical) - len(straight[at].typical)
        if room >= 0:
            curved[at] = both[at][1]
    choices = [straight] if curved == straight else [straight, curved]
    trends = [fit_trend(points, covariates, terms, family == "auto", family != "normal") for terms in choices]
    least_gain = _LEAST_GAIN + _GAIN_PER_ELEMENT * counts.sum()
    trends = [trend for trend in trends if trend.gain - trend.parameters > least_gain]
    if not trends:
        return None

    # Taking out a centre can help by itself, as when it brings a cluster onto the grid, so slopes must beat that too.
    to_beat = max(_score_under(trend, points, covariates, family) for trend in (None, trends[-1]._replace(tables=[])))
    scores = [_score_under(trend, points, covariates, family) - trend.parameters for trend in trends]
    return trends[np.argmax(scores)] if max(scores) > to_beat + least_gain else None


def _residuals(empty: Summary, variances: VariancePrior, trend: LinearTrend | None, block: Block) -> Iterator[Summary]:
    """Yield the cells of each piece of a block, whose operands are sigma, df and the covariates."""
    for given in elements.pieces_of(block):
        points, covariates = _as_points(given, 1.0, variances)
        yield summary.as_cells(empty, trend.removed_from(points, covariates) if trend else points)


@dataclass(frozen=True)
class _Fitting:
    """What is to be fitted to each of so many vectors."""

    prior: str | Prior
    for_signs: bool
    df: float | None  # unless it is an array
    levels: Mapping[str, list[str]]  # the names of each covariate's, of which a numeric one has none
    vectors: int
    workers: int | None

    def in_passes(self, n: int, capacity: int, one_sigma: float) -> Passes:
        """Fit one vector, whose `one_sigma` is −∞ if sigma varies."""
        sigma_varies = one_sigma == -math.inf
        lowest = Fold(lambda block: [block.kernels.bayes.least_sigma(block.operands[0])], min, math.inf)
        least_sigma = (yield lowest) if sigma_varies else one_sigma

        variances, trend = VariancePrior(), None
        if self.df != math.inf or self.levels:
            sample = yield from elements.sampled(n, len(self.levels), least_sigma)
            if self.df != math.inf:
                variances = VariancePrior.fitted_to(sample.elements, sample.counts)
            points, covariates = _as_points(sample.elements, sample.counts, variances)
            if covariates.size:
                trend = _best_trend(points, covariates, self.levels, str(self.prior))

        # If z and sigma say all there is to say of an element, they are tallied as they are, and moderated afterwards.
        is_plain = self.df is not None and not trend
        empty = Summary(unit_of(least_sigma))
        for _ in range(_MOST_TALLIES):
            parts_of = functools.partial(_residuals, empty, variances, trend)
            if is_plain:
                floor = _TIED_SIGMA * variances.sigma or -math.inf
                parts_of = functools.partial(summary.tallies, empty, sigma_varies, floor)
            found = yield Fold(parts_of, Summary.merged, empty, needs_host=not is_plain)
            if not len(crowds := found.crowds()):
                break
            empty = empty._replace(anchors=np.union1d(empty.anchors, crowds))

        fit = _as_fit(self.prior)
        if isinstance(self.prior, str) and len(found.cells):
            points = summary.points_of(found.cells, sigma_varies or not is_plain)
            if is_plain and self.df is not None and self.df < math.inf:
                sigma, points[:, INVERSE_DF] = variances.moderate(points[:, SIGMA], self.df)
                points[:, SPREAD] *= (points[:, SIGMA] / sigma) ** 2
                points[:, SIGMA] = sigma
            fit, _ = fit_points(points, self.prior, self.for_signs, self.workers)

        fit.figures[formulas.GRID_UNIT] = empty.unit
        fit.figures[formulas.PRIOR_DF : formulas.POWER_OF_DF + 1] = variances
        if trend:
            fit.figures[[formulas.CENTRE, formulas.TREND_UNIT]] = trend.centre, trend.unit
        busy_cells = tables.busy_cells(found, sigma_varies, self.vectors) if is_plain else ()
        return (fit._replace(trend=trend, busy_cells=busy_cells),)

    def at_once(self, block: Block, results: Array, workers: int | None) -> None:
        """Fit each row of a block. A kernel does nearly all of them, so that many threads can work without the GIL."""
        _, sigma = block.operands
        most_cells = summary.CELLS_FOR_MANY if sigma.shape[1] > 1 else summary.CELLS_FOR_ONE_SIGMA
        family = FAMILIES.index(self.prior)
        for first in range(0, len(results), _ROWS_AT_A_TIME):
            rows = slice(first, first + _ROWS_AT_A_TIME)
            z = block.values[rows].astype(float, copy=False)
            z.setflags(write=False)
            own_sigma = sigma[rows] if len(sigma) > 1 else sigma
            figures = np.zeros((len(z), VECTOR_FIELDS))
            out = np.empty((len(z), _USUAL_COMPONENTS, 4))
            kernels.fit_rows(z, own_sigma, family, self.for_signs, most_cells, out, figures, tasks.team(workers))

            is_used = np.arange(_USUAL_COMPONENTS) < figures[:, LAST, None]
            results[rows, 0].fill(VectorFit(out[is_used], figures[is_used[:, 0]]))
            if len(left := np.flatnonzero(figures[:, LAST] == 0)):
                found = self.fits(vectors_of(z[left], 1, workers), own_sigma[left % len(own_sigma)], at_once=False)
                results[first + left, 0] = np.fromiter(found, object)

    def fits(self, vectors: Vectors, sigma: Operand, *others: Operand, at_once: bool) -> list[Any]:
        """Return the fit of each vector, in C order. Short ones may be fitted many `at_once`."""
        if not vectors.array.size:
            return [_as_fit(self.prior) for _ in range(vectors.count)]
        search = Search(self.at_once if at_once else None, self.in_passes, dtype=object, is_heavy=True)
        one_sigma = -math.inf if checks.varies_along(sigma, vectors.axis) else sigma
        if isinstance(sigma, float):  # one array makes every operand one, and kernels are compiled for that kind only
            sigma = np.array(sigma, ndmin=vectors.array.ndim)
        (found,) = vectors.search(search, one_sigma, alongside=(sigma, *others))
        return [found] if vectors.axis is None else list(np.ravel(found))


def _fault_in(observed: Observations) -> str:
    """Say where a pass met what it cannot use. This costs more passes, and the array operations suit any back end."""
    z, sigma, df, covariates = observed
    is_present = ~(np.isnan(z.array) | np.isnan(sigma) | np.isnan(df))
    faults = {
        "sigma must be at least 0, but is negative": np.less(sigma, 0),
        "df must be at least 0, but is negative": np.less(df, 0),
        "z has an infinity": np.isinf(z.array) & np.less(sigma, np.inf),
    }
    for name, values in covariates.items():
        faults[f"covariates must be finite, but {name!r} is not"] = is_present & ~np.isfinite(values)
    message, is_faulty = next((message, is_faulty) for message, is_faulty in faults.items() if is_faulty.any())
    index = tuple(map(int, np.unravel_index(int(is_faulty.argmax()), is_faulty.shape)))
    return f"{message} at index {index[0] if len(index) == 1 else index}" if index else message


def fit(observed: Observations, levels: Mapping[str, list[str]], prior: str | Prior, for_signs: bool) -> FittedModel:
    """Return the model of the data. It has the sceptic's priors only if it is `for_signs`."""
    z, sigma, df, covariates = observed
    if not isinstance(df, float) and df.size and (least_df := float(z.computed(df.min()))) == z.computed(df.max()):
        df = least_df  # one number is much quicker, since it lets statistics be tabulated
        observed = observed._replace(df=df)

    # A given prior is the same for every vector, so they can share one summary and one table.
    groups = vectors_of(z.array, None, z.workers) if isinstance(prior, Prior) and not observed.has_df else z
    fitting = _Fitting(prior, for_signs, df if isinstance(df, float) else None, levels, groups.count, z.workers)
    others = [df, *covariates.values()] if observed.has_df or covariates else []
    at_once = isinstance(prior, str) and not others and z.length < tables.SHORTEST_VECTOR
    with contextlib.suppress(grid.InvalidElementError):
        return FittedModel(observed, prior, fitting.fits(groups, sigma, *others, at_once=at_once), groups)
    raise ValueError(_fault_in(observed))
