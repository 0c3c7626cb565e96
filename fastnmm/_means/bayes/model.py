"""Data with its fitted priors, and the passes that give each element's statistics."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.operands import Operand
from fastnmm._engine.vectors import Block, Vectors, vectors_of
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Data
from fastnmm._kernels.formulas import bayes as formulas
from fastnmm._kernels.formulas.bayes import LAST, LOG_DENSITY, QUANTILE, Request, posterior_statistic, with_effect
from fastnmm._kernels.formulas.bayes_cells import ROWS
from fastnmm._kernels.formulas.bayes_mixture import MEAN, SD, T_NODES, WEIGHT
from fastnmm._means.bayes import tables
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.summary import Fold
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

    @property
    def has_df(self) -> bool:
        return not isinstance(self.df, float) or self.df < math.inf


class VectorFit(NamedTuple):
    """What was learnt from one vector, or from several short ones that then share this record."""

    components: Floats  # of each vector in turn: the prior's, and then the sceptic's
    figures: Floats  # its row of `Request.vectors`, as far as the fit knows it, or their rows
    trend: LinearTrend | None = None
    busy_cells: Array | tuple[()] = ()


def _packed(fits: Sequence[VectorFit]) -> tuple[Floats, Floats]:
    """Return `Request.vectors`, and the components that it points to."""
    distinct = {id(each): each for each in sorted(fits, key=id)}.values()
    vectors = np.vstack([np.empty((0, formulas.VECTOR_FIELDS)), *(each.figures for each in distinct)])
    components = np.vstack([np.empty((0, 4)), *(each.components for each in distinct)])
    starts = np.cumsum(vectors[:, LAST]) - vectors[:, LAST]
    vectors[:, : LAST + 1] += starts[:, None]
    reaches = np.maximum.reduceat(np.maximum(np.abs(components[:, MEAN]), components[:, SD]), starts.astype(int))
    reaches = np.maximum(reaches, np.abs(vectors[:, formulas.CENTRE]))
    with np.errstate(over="ignore"):
        vectors[:, formulas.VAGUE] = _VAGUE * np.where(reaches > 0, reaches, 1.0)
    vectors[np.argsort(list(map(id, fits)), kind="stable")] = vectors.copy()  # back into the order of the fits
    return vectors, components


def _table_of_effects(fits: Sequence[VectorFit], covariate: int) -> Floats:
    """Return a covariate's table for all the vectors, each padded with its last knot."""
    own = [each.trend.tables[covariate] if each.trend else np.zeros((4, 1)) for each in fits]
    knots = np.arange(max(table.shape[1] for table in own))
    return np.array([table.take(knots, axis=1, mode="clip") for table in own])


def _slabs(array: Array, operands: Sequence[Operand]) -> Iterator[tuple[tuple[slice, ...], Array, list[Operand]]]:
    """Cut an array across its longest axis, and yield each slab's place, its values and its operands."""
    axis = int(np.argmax(array.shape))
    step = max(_SLAB * array.shape[axis] // array.size, 1)
    for start in range(0, array.shape[axis], step):
        slab = (slice(None),) * axis + (slice(start, start + step),)
        own = [part if isinstance(part, float) or part.shape[axis] == 1 else part[slab] for part in operands]
        yield slab, array[slab], own


def _mapped(request: Request, effects: list[Floats], z: Vectors, operands: Sequence[Operand], out: Any = None) -> Data:
    """Return a statistic of each element. The operands are sigma, df, x, the fit's number, its unit and covariates."""
    sigma, df, x, numbers, units, *covariates = operands
    totals = []
    for effect in formulas.ON_CENTRE, formulas.ON_LOG_SPREAD, formulas.ON_VARIANCE:
        total: Operand = 0.0
        for values, table in zip(covariates, effects, strict=True):
            if table[:, effect].any():
                total = z.map(with_effect, total, values, numbers, constants=(table, effect), dtype=np.dtype(float))
        totals.append(total)

    cost = request.nodes * (_QUANTILE_COST if request.statistic >= QUANTILE else 1)
    cost *= _DIRECT_COST if request.table is tables.NO_TABLE else _TABLE_COST
    return z.map(posterior_statistic, sigma, df, x, numbers, units, *totals, constants=(request,), out=out, cost=cost)


def _totals(request: Request, effects: list[Floats], block: Block) -> Iterator[float]:
    """Yield the sum of a statistic over each slab of a block."""
    for _, z, operands in _slabs(*block):
        terms = _mapped(request, effects, vectors_of(z.astype(float), None, 1), operands)
        yield float(terms[terms != 0].sum())  # elements that say nothing give 0, and would change how the sum rounds


class FittedModel:
    """All that a posterior is computed from. Each of the `groups` has one of the fits."""

    def __init__(self, observed: Observations, prior: str | Prior, fits: Sequence[VectorFit], groups: Vectors) -> None:
        self.observed = observed if any(each.trend for each in fits) else observed._replace(covariates={})
        self.prior = prior  # as it was asked for
        self.fits = fits
        vectors, self.components = _packed(fits)
        with np.errstate(divide="ignore"):
            logged = np.column_stack([np.log(self.components[:, WEIGHT]), self.components[:, MEAN:]])
        self.request = Request(LOG_DENSITY, T_NODES if observed.has_df else 1, vectors, logged, tables.NO_TABLE)
        self.effects = [_table_of_effects(fits, at) for at in range(len(self.observed.covariates))]
        # The numbers are always an array, and so make every operand one: kernels are compiled for that kind only.
        self.numbers = np.array(groups.numbers(), float, ndmin=groups.array.ndim)
        self.units = vectors[:, formulas.GRID_UNIT].reshape(groups.kept_shape).copy()
        self.sigma_varies = checks.varies_along(observed.sigma, groups.axis)
        self.busy_cells = [np.add(fit.busy_cells, [ROWS * at, 0]) for at, fit in enumerate(fits) if len(fit.busy_cells)]

    def rearranged(self, change: Callable[[Data], Data]) -> Self:
        """Return the model of other elements, which are `change` of each array once it has the data's shape."""
        z, sigma, df, covariates = self.observed

        def changed(values: Operand) -> Any:
            return values if isinstance(values, float) else change(np.broadcast_to(values, z.array.shape))

        model = copy.copy(self)
        covariates = {name: changed(values) for name, values in covariates.items()}
        z_changed = vectors_of(changed(z.array), None, z.workers)
        model.observed = Observations(z_changed, changed(sigma), changed(df), covariates)
        model.numbers = changed(self.numbers)
        model.units = np.ones((1,) * z_changed.array.ndim)
        model.busy_cells = []
        return model

    def _operands(self, x: Operand) -> list[Operand]:
        _, sigma, df, covariates = self.observed
        return [sigma, df, x, self.numbers, self.units, *covariates.values()]

    def statistic(self, statistic: int, x: Operand = 0.0, out: Any = None) -> Data:
        """Return a statistic of each element. `x` is a quantile's probability, or where a tail starts."""
        z = self.observed.z
        request = self.request._replace(statistic=statistic)

        def exact(nodes: Floats, sigma: Floats, numbers: Floats) -> Floats:
            return _mapped(request, [], vectors_of(nodes, None, z.workers), [sigma, self.observed.df, x, numbers, 1.0])

        if self.busy_cells and isinstance(x, float):
            cells, is_probability = np.concatenate(self.busy_cells), formulas.is_probability(statistic)
            table = tables.tabulate(exact, cells, self.units.ravel(), self.sigma_varies, is_probability)
            request = request._replace(table=table)
        if not self.effects or z.array.size <= _SLAB or checks.is_chunked(z.array):
            return _mapped(request, self.effects, z, self._operands(x), out)

        # A slab at a time, so that the covariates' effects take little memory.
        dtype = working_dtype(z.array.dtype)
        out = np.empty_like(z.array, dtype) if out is None else out
        target = checks.output(out, z.array.shape, dtype, z.array, *self._operands(x))
        for slab, values, operands in _slabs(z.array, self._operands(x)):
            _mapped(request, self.effects, vectors_of(values, None, z.workers), operands, target[slab])
        return out

    def log_likelihood(self) -> Any:
        """Return that of each vector."""
        z = self.observed.z
        log_densities = functools.partial(_totals, self.request._replace(statistic=LOG_DENSITY), self.effects)
        totals = z.reduce(Fold(log_densities, operator.add, 0.0), *self._operands(0.0))
        return z.shaped(totals[0] if z.axis is None else np.reshape(totals, z.kept_shape), keepdims=False)
