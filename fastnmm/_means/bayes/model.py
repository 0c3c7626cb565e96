"""Data with its fitted priors, and the passes that give each element's statistics."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.operands import Operand
from fastnmm._engine.vectors import Block, Vectors, vectors_of
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Data
from fastnmm._kernels.cpu.bayes.families import RESOLVED_SD
from fastnmm._kernels.formulas import bayes as formulas
from fastnmm._kernels.formulas.bayes import LOG_DENSITY, MEAN, QUANTILE, STD, Request, posterior_statistic, with_effect
from fastnmm._means.bayes import tables
from fastnmm._means.bayes.elements import VariancePrior
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.trend import LinearTrend
from fastnmm._types import Array, Floats

_VAGUE = 1e30  # times a prior's reach: a sigma with which an element moves its posterior by less than rounding
_TABLE_COST, _DIRECT_COST = 4, 64  # of a statistic, in thresholds
_QUANTILE_COST = 8  # in other statistics
_SLAB = 1 << 19  # elements whose places on a trend, or whose log densities, are held at a time


class Observations(NamedTuple):
    """The checked arguments that describe the elements."""

    z: Vectors
    sigma: Operand
    df: Operand  # infinity if sigma is known
    covariates: dict[str, Operand]
    levels: dict[str, list[str]]  # the names of each covariate's, of which a numeric one has none

    @property
    def has_df(self) -> bool:
        return not isinstance(self.df, float) or self.df < math.inf


class VectorFit(NamedTuple):
    """What was learnt from one vector."""

    # The weight, the mean and the two sds of each component. The prior's come first, led by the atom at 0 if it was
    # fitted, and then the sceptic's.
    components: Floats
    figures: Floats  # its row of `Request.vectors`, as far as the fit knows it
    unit: float = 1.0  # of its grid
    variances: VariancePrior = VariancePrior()
    trend: LinearTrend | None = None
    busy_cells: Array | None = None


def _packed(fits: Sequence[VectorFit]) -> tuple[Floats, Floats, Floats]:
    """Return `Request.vectors`, and `Request.components` with the fitted sds and with the resolved ones."""
    vectors = np.array([each.figures for each in fits]).reshape(-1, formulas.VECTOR_FIELDS)
    for number, each in enumerate(fits):
        if each.variances.df:
            vectors[number, formulas.PRIOR_DF : formulas.POWER_OF_DF + 1] = each.variances
        if each.trend:
            vectors[number, [formulas.CENTRE, formulas.TREND_UNIT]] = each.trend.centre, each.trend.unit

    places = vectors[:, : formulas.LAST + 1].astype(np.int64)
    places += (np.cumsum(places[:, formulas.LAST]) - places[:, formulas.LAST])[:, None]
    fitted = np.concatenate([np.empty((0, 4)), *(each.components for each in fits)])
    weights, means, sds, _ = fitted.T
    reaches = np.maximum.reduceat(np.maximum(np.abs(means), sds), places[:, formulas.FIRST])
    reaches = np.maximum(reaches, np.abs(vectors[:, formulas.CENTRE]))
    with np.errstate(over="ignore"):
        vectors[:, formulas.VAGUE] = _VAGUE * np.where(reaches > 0, reaches, 1.0)

    follows = np.repeat(np.tile([1.0, 0.0], len(fits)), np.diff(places).ravel())
    follows[places[:, formulas.FIRST]] = 0.0
    in_use = weights > 0
    vectors[:, : formulas.LAST + 1] = np.append(0, np.cumsum(in_use))[places]
    components = np.column_stack([np.log(weights[in_use]), means[in_use], sds[in_use], follows[in_use]])
    resolved = components.copy()
    resolved[:, formulas.PRIOR_SD] = fitted[in_use, RESOLVED_SD]
    return vectors, components, resolved


def _tables_of_effects(fits: Sequence[VectorFit]) -> list[Floats]:
    """Return each covariate's table for all the vectors, padded with its last knot. There are none without a trend."""
    trends = {number: each.trend for number, each in enumerate(fits) if each.trend}
    joined = []
    for own in zip(*(trend.tables for trend in trends.values()), strict=True):
        tables = np.zeros((len(fits), len(own[0]), max(table.shape[1] for table in own)))
        for number, table in zip(trends, own, strict=True):
            tables[number] = table[:, -1:]
            tables[number, :, : table.shape[1]] = table
        joined.append(tables)
    return joined


def _slabs(array: Array, operands: Sequence[Operand]) -> Iterator[tuple[tuple[slice, ...], Array, list[Operand]]]:
    """Cut an array across its longest axis, and yield each slab's place, its values and its operands."""
    axis = int(np.argmax(array.shape))
    step = max(_SLAB * array.shape[axis] // array.size, 1)
    for start in range(0, array.shape[axis], step):
        slab = (slice(None),) * axis + (slice(start, start + step),)
        own = [part if isinstance(part, float) or part.shape[axis] == 1 else part[slab] for part in operands]
        yield slab, array[slab], own


@dataclass(frozen=True)
class _Statistic:
    """A statistic of each element, whose operands are sigma, df, x, its fit's number, its grid's unit and covariates.

    As a reduction, it is added up over each vector.
    """

    request: Request
    effects: Sequence[Floats] = ()

    def of(self, z: Vectors, operands: Sequence[Operand], out: Any = None) -> Data:
        sigma, df, x, numbers, units, *covariates = operands
        totals = []
        for effect in formulas.ON_CENTRE, formulas.ON_LOG_SPREAD, formulas.ON_VARIANCE:
            total: Operand = 0.0
            for values, table in zip(covariates, self.effects, strict=True):
                if table[:, effect].any():
                    total = z.map(with_effect, total, values, numbers, constants=(table, effect), dtype=np.dtype(float))
            totals.append(total)

        request = self.request
        cost = request.nodes * (_QUANTILE_COST if request.statistic >= QUANTILE else 1)
        cost *= _DIRECT_COST if request.table is tables.NO_TABLE else _TABLE_COST
        return z.map(
            posterior_statistic, sigma, df, x, numbers, units, *totals, constants=(request,), out=out, cost=cost
        )

    def in_slabs(self, z: Vectors, operands: Sequence[Operand], out: Any) -> Data:
        """Do what `of` does a slab at a time, so that the covariates' effects take little memory."""
        array = z.array
        dtype = working_dtype(array.dtype)
        out = np.empty_like(array, dtype) if out is None else out
        target = checks.output(out, array.shape, dtype, array, *operands)
        for slab, own, own_operands in _slabs(array, operands):
            self.of(vectors_of(own, None, z.workers), own_operands, target[slab])
        return out

    def summarise(self, blocks: Iterable[Block]) -> float:
        slabs = (slab for block in blocks for slab in _slabs(*block))
        return sum(float(self.of(vectors_of(z.astype(float), None, 1), own).sum()) for _, z, own in slabs)

    def merge(self, first: float, second: float) -> float:
        return first + second


@dataclass(frozen=True)
class FittedModel:
    """All that a posterior is computed from."""

    observed: Observations
    prior: str | Prior  # as it was asked for
    fits: Sequence[VectorFit]
    numbers: Array  # of each element's fit
    units: Array  # of its grid
    request: Request
    resolved: Floats  # the request's components, as spreads, intervals and tails take them
    effects: list[Floats]  # a table for each covariate
    busy_cells: Array
    sigma_varies: bool

    @classmethod
    def of(cls, observed: Observations, prior: str | Prior, fits: Sequence[VectorFit], groups: Vectors) -> Self:
        """Return the model in which each of the `groups` has one of the fits."""
        vectors, components, resolved = _packed(fits)
        effects = _tables_of_effects(fits)
        return cls(
            observed if effects else observed._replace(covariates={}),
            prior,
            fits,
            # The numbers are always an array, and so make every operand one: kernels are compiled for that kind only.
            np.array(groups.numbers(), float, ndmin=groups.array.ndim),
            np.reshape([each.unit for each in fits], groups.kept_shape),
            Request(MEAN, formulas.T_NODES if observed.has_df else 1, vectors, components, tables.NO_TABLE),
            resolved,
            effects,
            tables.of_all_vectors([each.busy_cells for each in fits]),
            checks.varies_along(observed.sigma, groups.axis),
        )

    def rearranged(self, change: Callable[[Data], Data]) -> Self:
        """Return the model of other elements, which are `change` of each array once it has the data's shape."""
        z, sigma, df, covariates, levels = self.observed

        def changed(values: Operand) -> Operand:
            return values if isinstance(values, float) else change(np.broadcast_to(values, z.array.shape))

        observed = Observations(
            vectors_of(changed(z.array), None, z.workers),
            changed(sigma),
            changed(df),
            {name: changed(values) for name, values in covariates.items()},
            levels,
        )
        return replace(
            self,
            observed=observed,
            numbers=change(np.broadcast_to(self.numbers, z.array.shape)),
            units=np.ones((1,) * observed.z.array.ndim),
            busy_cells=self.busy_cells[:0],
        )

    def _operands(self, x: Operand) -> list[Operand]:
        _, sigma, df, covariates, _ = self.observed
        return [sigma, df, x, self.numbers, self.units, *covariates.values()]

    def statistic(self, statistic: int, x: Operand = 0.0, out: Any = None) -> Data:
        """Return a statistic of each element. `x` is a quantile's probability, or where a tail starts."""
        z = self.observed.z
        request = self.request._replace(statistic=statistic)
        if statistic >= STD:
            request = request._replace(components=self.resolved)

        def exact(nodes: Floats, sigma: Floats, numbers: Floats) -> Floats:
            operands = sigma, self.observed.df, x, numbers, 1.0
            return _Statistic(request).of(vectors_of(nodes, None, z.workers), operands)

        if len(self.busy_cells) and isinstance(x, float) and statistic != LOG_DENSITY:
            is_probability = formulas.is_probability(statistic)
            request = request._replace(
                table=tables.tabulate(exact, self.busy_cells, self.units.ravel(), self.sigma_varies, is_probability)
            )
        wanted = _Statistic(request, self.effects)
        if self.effects and z.array.size > _SLAB and not checks.is_chunked(z.array):
            return wanted.in_slabs(z, self._operands(x), out)
        return wanted.of(z, self._operands(x), out)

    def log_likelihood(self) -> Any:
        """Return that of each vector."""
        z = self.observed.z
        totals = z.reduce(_Statistic(self.request._replace(statistic=LOG_DENSITY), self.effects), *self._operands(0.0))
        return z.shaped(totals[0] if z.axis is None else np.reshape(totals, z.kept_shape), keepdims=False)

    def priors(self) -> list[Prior]:
        """Return the prior of each vector's typical element."""
        if isinstance(self.prior, Prior):
            return [self.prior] * self.observed.z.count
        priors = []
        for each in self.fits:
            mixture = each.components[: int(each.figures[formulas.SCEPTIC]), :RESOLVED_SD].copy()
            mixture[1:, 1] += each.trend.centre if each.trend else 0.0
            if self.prior != "point_normal":  # whose first weight is always the share of zeros
                mixture = mixture[mixture[:, 0] > 0]
            priors.append(Prior(*mixture.T))
        return priors
