"""The passes that fit a prior, and any trend in it, to each vector."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.vectors import Block, vectors_of
from fastnmm._engine.vectors.device import on_host
from fastnmm._inputs import checks
from fastnmm._kernels.cpu.bayes import families
from fastnmm._kernels.cpu.bayes.cells import CELL_FIELDS, COUNT, INVERSE_DF, POINT_FIELDS, SIGMA, SPREAD, Z
from fastnmm._kernels.formulas.bayes_cells import LEAST_SIGMA
from fastnmm._means.bayes import elements, summary, tables
from fastnmm._means.bayes.elements import ElementSample, VariancePrior
from fastnmm._means.bayes.model import FittedModel, Observations, VectorFit, packed
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.summary import Summary
from fastnmm._means.bayes.trend import LinearTrend, fit_line
from fastnmm._types import Floats

FAMILIES = {
    "auto": families.AUTO,
    "normal": families.NORMAL,
    "point_normal": families.POINT_NORMAL,
    "scale_mixture": families.SCALE_MIXTURE,
    "npmle": families.NPMLE,
}

# What a trend must gain in log-likelihood, beyond one for each slope.
_GAIN_PER_ELEMENT = 1e-3  # which keeps out one that is certain, but too slight to matter
_GAIN_IF_ASKED = 2.0  # for covariates; chance gains so much once in 30 data sets or so
_GAIN_IF_UNASKED = 6.0  # for log sigma; chance gains so much once in thousands

_TIED_SIGMA = 1e-3  # of the variances' prior sigma: moderating a smaller one gives what 0 does
_NO_CELLS = np.empty((0, CELL_FIELDS))
_NO_COMPONENTS = np.empty((0, 3))


class PointFit(NamedTuple):
    """The fit of a family to some points."""

    mixture: Floats  # the weight, the mean and the sd of each component. The first is the atom at 0.
    sceptic: Floats
    score: float  # the log-likelihood less the number of parameters
    evidence_of_trend: float


def fit_points(points: Floats, family: str, for_signs: bool = False, test_trend: bool = False) -> PointFit:
    out = np.empty((families.MOST_COMPONENTS, 3))
    figures = families.fit_prior(points, FAMILIES[family], for_signs and family == "auto", test_trend, out)
    count, stop, score, evidence, typical, widest = figures
    if widest / families.WIDEST_SIGMA > typical:
        raise ValueError(
            f"sigma ranges from about {typical:.3g} to {widest:.3g}, and one prior can span a factor of "
            f"{families.WIDEST_SIGMA:g}: fit the groups apart"
        )
    return PointFit(out[:count].copy(), out[count:stop].copy(), score, evidence)


def _least_gain(points: Floats, is_unasked: bool) -> float:
    return (_GAIN_IF_UNASKED if is_unasked else _GAIN_IF_ASKED) + _GAIN_PER_ELEMENT * float(points[:, COUNT].sum())


def _as_points(given: Floats, counts: Floats | float, variances: VariancePrior) -> tuple[Floats, Floats]:
    """Return the elements that are not known exactly, as points with moderated sigmas, and their covariates."""
    points = np.zeros((len(given), POINT_FIELDS))
    points[:, Z] = given[:, elements.Z]
    points[:, COUNT] = counts
    with np.errstate(divide="ignore", invalid="ignore"):
        points[:, SIGMA], points[:, INVERSE_DF] = variances.moderate(given[:, elements.SIGMA], given[:, elements.DF])
    is_uncertain = points[:, SIGMA] >= LEAST_SIGMA
    return points[is_uncertain], given[is_uncertain, elements.COVARIATES :]


def _score_under(line: LinearTrend | None, points: Floats, covariates: Floats, family: str) -> float:
    """Return the score of the family's fit to what a trend leaves, as a likelihood of the points themselves."""
    residuals = line.removed_from(points, covariates) if line else points
    cells = summary.with_points(Summary(_NO_CELLS), residuals, summary.unit_of(residuals[:, SIGMA].min()))
    log_stretches = np.log(points[:, SIGMA] / residuals[:, SIGMA])
    return fit_points(summary.points_of(cells), family).score - float(np.sum(points[:, COUNT] * log_stretches))


def _best_line(points: Floats, covariates: Floats, family: str) -> LinearTrend | None:
    """Return the trend in the covariates, in log sigma or in both under which the family fits best, if any helps."""
    is_covariate = np.arange(1 + covariates.shape[1]) > 0
    choices = [is_covariate] if is_covariate.any() else []
    if family == "auto" and np.ptp(points[:, SIGMA]):
        choices += [~is_covariate, *(followed | True for followed in choices)]
    lines = [fit_line(points, covariates, followed, has_atom=family != "normal") for followed in choices]

    # Taking out a centre can help by itself, as when it brings a cluster onto the grid, so slopes must beat that too.
    flat = lines[0]._replace(slopes=np.zeros_like(lines[0].slopes))
    best, best_score = None, max(_score_under(line, points, covariates, family) for line in (None, flat))
    for line in lines:
        slopes = line.slopes[:, 1:]
        cost = np.count_nonzero(slopes) + _least_gain(points, is_unasked=any(slopes[0]))
        score = _score_under(line, points, covariates, family) - cost
        if score > best_score:
            best, best_score = line, score
    return best


class _Adjustment(NamedTuple):
    """What a vector's sample shows, and its elements are adjusted by."""

    variances: VariancePrior = VariancePrior()
    line: LinearTrend | None = None
    valid: bool = True


@dataclass(frozen=True)
class _Fitting:
    """The reduction of a vector to its fit. Its operands are sigma, df, the covariates and the vector's number."""

    prior: str | Prior
    for_signs: bool
    sigma_varies: bool
    df: float | None  # unless it is an array
    covariates: int
    vectors: int
    units: Sequence[float]
    adjustments: Sequence[_Adjustment] = ()

    @property
    def is_plain(self) -> bool:
        """Return whether z and sigma say all there is to say of an element, so that they can be tallied as they are."""
        return self.df is not None and not self.covariates

    def adjustment_for(self, sample: ElementSample) -> _Adjustment:
        if not sample.valid:
            return _Adjustment(valid=False)
        variances = VariancePrior() if self.df == math.inf else VariancePrior.fitted_to(sample.elements, sample.counts)
        points, covariates = _as_points(sample.elements, sample.counts, variances)
        return _Adjustment(variances, _best_line(points, covariates, str(self.prior)) if covariates.size else None)

    def summarise(self, blocks: Iterable[Block]) -> Summary:
        whole = Summary(_NO_CELLS)
        for block in blocks:
            vector = int(block.operands[-1].item())
            unit = self.units[vector]
            variances, line, _ = self.adjustments[vector]
            whole = Summary(whole.cells, whole.grid, whole.valid, vector)
            if self.is_plain:
                floor = _TIED_SIGMA * variances.sigma or -math.inf
                tallied = summary.tallied_on_gpu if gpu.is_on_gpu(block.values) else summary.tallied
                whole = tallied(whole, block, self.sigma_varies, floor, unit)
                continue
            for given, _ in elements.pieces_of(block, elements.COVARIATES + self.covariates):
                points, covariates = _as_points(given, 1.0, variances)
                whole = summary.with_points(whole, line.removed_from(points, covariates) if line else points, unit)
        return whole

    def summarise_on_gpu(self, blocks: Iterable[Block]) -> Summary:
        return self.summarise(blocks if self.is_plain else on_host(blocks))

    def merge(self, first: Summary, second: Summary) -> Summary:
        return summary.merged(first, second)

    def finish(self, whole: Summary) -> VectorFit:
        variances, line, _ = self.adjustments[whole.vector]
        busy = tables.busy_cells(whole, self.sigma_varies, self.vectors) if self.is_plain else None
        if isinstance(self.prior, Prior):
            mixture = np.column_stack([self.prior.weights, self.prior.means, self.prior.sds])
            return VectorFit(mixture, _NO_COMPONENTS, variances, None, busy, whole.valid)
        if not len(whole.cells):
            return VectorFit(np.array([[1.0, 0.0, 0.0]]), _NO_COMPONENTS, variances, None, busy, whole.valid)

        points = summary.points_of(whole, self.sigma_varies or not self.is_plain)
        if self.is_plain and self.df is not None and self.df < math.inf:
            sigma, points[:, INVERSE_DF] = variances.moderate(points[:, SIGMA], self.df)
            points[:, SPREAD] *= (points[:, SIGMA] / sigma) ** 2
            points[:, SIGMA] = sigma

        # Without covariates the cells can show a trend in log sigma. A quick test says whether to look for it.
        test_trend = self.prior == "auto" and self.sigma_varies and not self.covariates
        best = fit_points(points, self.prior, self.for_signs, test_trend)
        if test_trend and best.evidence_of_trend > _least_gain(points, is_unasked=True):
            no_covariates = np.empty((len(points), 0))
            line = _best_line(points, no_covariates, self.prior)
            if line:
                best = fit_points(line.removed_from(points, no_covariates), self.prior, self.for_signs)
        if line and self.prior == "auto":
            # The trend's error counts twice: it is in each centre, and it has drawn the centres toward the data.
            best.mixture[1:, 2] = np.hypot(best.mixture[1:, 2], math.sqrt(2) * line.error)
        return VectorFit(best.mixture, best.sceptic, variances, line, busy, whole.valid)


def _refuse(observed: Observations) -> None:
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
    for message, is_faulty in faults.items():
        if is_faulty.any():
            index = tuple(map(int, np.unravel_index(int(is_faulty.argmax()), is_faulty.shape)))
            raise ValueError(f"{message} at index {index[0] if len(index) == 1 else index}" if index else message)


def fit(observed: Observations, prior: str | Prior, for_signs: bool) -> FittedModel:
    """Return the model of the data. It has the sceptic's priors only if it is `for_signs`."""
    z, sigma, df, covariates = observed
    if type(df) is not float and df.size and (least_df := float(z.computed(df.min()))) == z.computed(df.max()):
        df = least_df  # one number is much quicker, since it lets statistics be tabulated
        observed = observed._replace(df=df)

    # A given prior is the same for every vector, so they can share one summary and one table.
    groups = vectors_of(z.array, None, z.workers) if isinstance(prior, Prior) and not observed.has_df else z
    sigma_varies = checks.varies_along(sigma, groups.axis)
    if sigma_varies:
        least = np.reshape(groups.reduce(summary.LeastSigma(), sigma), groups.kept_shape)
    else:
        least = np.full(groups.kept_shape, groups.computed(sigma), float)
    units = list(map(summary.unit_of, least.ravel().tolist()))

    fitting = _Fitting(
        prior, for_signs, sigma_varies, df if type(df) is float else None, len(covariates), groups.count, units
    )
    operands = [sigma] if fitting.is_plain and not observed.has_df else [sigma, df, *covariates.values()]
    adjustments = [_Adjustment()] * groups.count
    if len(operands) > 1:
        adjustments = groups.reduce(
            elements.Sampling(1 + len(operands)), *operands, least, finish=fitting.adjustment_for
        )
    if not all(each.valid for each in adjustments):
        _refuse(observed)
    if covariates and not any(each.line and each.line.slopes[1:, 1:].any() for each in adjustments):
        return fit(observed._replace(covariates={}), prior, for_signs)

    # The numbers are always an array, and so make every operand one: the kernels are then compiled for that kind only.
    numbers = np.array(groups.numbers(), float, ndmin=z.array.ndim)
    fitting = replace(fitting, adjustments=adjustments)
    fits = groups.reduce(fitting, *operands, numbers, finish=fitting.finish)
    if not all(each.valid for each in fits):
        _refuse(observed)
    grid_units = np.reshape(units, groups.kept_shape)
    busy_cells = tables.of_all_vectors([each.busy_cells for each in fits])
    return FittedModel(observed, prior, fits, numbers, grid_units, packed(fits, observed), busy_cells, sigma_varies)
