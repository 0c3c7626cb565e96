"""Data with its fitted priors, and the passes that give each element's statistics."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastnmm._engine.blocks import CONVERTED
from fastnmm._engine.vectors import Block, Vectors, vectors_of
from fastnmm._inputs.checks import Data, Parameter
from fastnmm._kernels.formulas import bayes as formulas
from fastnmm._kernels.formulas.bayes import LOG_DENSITY, MEAN, QUANTILE, Request, posterior_statistic
from fastnmm._means.bayes import tables
from fastnmm._means.bayes.elements import VariancePrior
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.trend import LinearTrend
from fastnmm._types import Array, Floats

_VAGUE = 1e30  # times a prior's reach: a sigma with which an element moves its posterior by less than rounding
_TABLE_COST, _DIRECT_COST = 4, 64  # of a statistic, in thresholds
_QUANTILE_COST = 8  # in other statistics
_COVARIATES_AT_A_TIME = 4  # their number is rounded up to a multiple, since each number needs a kernel of its own


class Observations(NamedTuple):
    """The checked arguments that describe the elements."""

    z: Vectors
    sigma: Parameter
    df: Parameter  # infinity if sigma is known
    covariates: dict[str, Parameter]

    @property
    def has_df(self) -> bool:
        return type(self.df) is not float or self.df < math.inf


class VectorFit(NamedTuple):
    """What was learnt from one vector."""

    mixture: Floats  # the weight, the mean and the sd of each component. If fitted, the first is the atom at 0.
    sceptic: Floats
    variances: VariancePrior
    line: LinearTrend | None
    busy_cells: Array | None
    valid: bool


def packed(fits: Sequence[VectorFit], observed: Observations) -> Request:
    """Return the fits as the formulas read them."""
    parts = [part for each in fits for part in (each.mixture, each.sceptic)]
    starts = np.cumsum([0, *map(len, parts)])
    weights, means, sds = np.concatenate([np.empty((0, 3)), *parts]).T
    follows = np.repeat(np.arange(len(parts)) % 2 == 0, np.diff(starts))
    follows[starts[:-1:2]] = False
    in_use = weights > 0
    components = np.column_stack([np.log(weights[in_use]), means[in_use], sds[in_use], follows[in_use]])

    vectors = np.zeros((len(fits), formulas.SLOPES + 3 * (1 + len(observed.covariates))))
    stops = np.append(0, np.cumsum(in_use))[starts]
    vectors[:, formulas.FIRST] = stops[:-1:2]
    vectors[:, formulas.SCEPTIC] = stops[1::2]
    vectors[:, formulas.LAST] = stops[2::2]
    for row, (_, _, variances, line, _, _) in zip(vectors, fits, strict=True):
        if variances.df:
            row[formulas.PRIOR_DF : formulas.HAS_TREND] = variances
        if line:
            row[formulas.HAS_TREND :] = True, line.centre, line.low, line.high, *line.slopes.flat

    reaches = np.maximum.reduceat(np.maximum(np.abs(means), sds), starts[:-1:2])
    reaches = np.maximum(reaches, np.abs(vectors[:, formulas.CENTRE]))
    with np.errstate(over="ignore"):
        vectors[:, formulas.VAGUE] = _VAGUE * np.where(reaches > 0, reaches, 1.0)
    return Request(MEAN, formulas.T_NODES if observed.has_df else 1, vectors, components, tables.NO_TABLE)


@dataclass(frozen=True)
class _LogLikelihood:
    """The reduction of a vector to the sum of its elements' log densities."""

    request: Request

    def summarise(self, blocks: Iterable[Block]) -> float:
        total = 0.0
        for values, operands in blocks:
            for start in range(0, values.size, CONVERTED):
                z, *own = (
                    part[:, start : start + CONVERTED] if part.size > 1 else part for part in (values, *operands)
                )
                piece = vectors_of(z.astype(float), None, 1)
                total += piece.map(posterior_statistic, *own, constants=(self.request,)).sum()
        return total

    def merge(self, first: float, second: float) -> float:
        return first + second


@dataclass(frozen=True)
class FittedModel:
    """All that a posterior is computed from."""

    observed: Observations
    prior: str | Prior  # as it was asked for
    fits: Sequence[VectorFit]
    numbers: Array  # of each element's fit
    units: Parameter  # of its grid
    request: Request
    busy_cells: Array
    sigma_varies: bool

    def rearranged(self, change: Callable[[Data], Data]) -> Self:
        """Return the model of other elements, which are `change` of each array once it has the data's shape."""
        z, sigma, df, covariates = self.observed

        def changed(values: Parameter) -> Parameter:
            return values if type(values) is float else change(np.broadcast_to(values, z.array.shape))

        observed = Observations(
            vectors_of(changed(z.array), None, z.workers),
            changed(sigma),
            changed(df),
            {name: changed(values) for name, values in covariates.items()},
        )
        return replace(
            self, observed=observed, numbers=changed(self.numbers), units=1.0, busy_cells=self.busy_cells[:0]
        )

    def _operands(self, x: Parameter) -> list[Parameter]:
        _, sigma, df, covariates = self.observed
        padding = -len(covariates) % _COVARIATES_AT_A_TIME if covariates else _COVARIATES_AT_A_TIME
        return [sigma, df, x, self.numbers, self.units, *covariates.values(), *[0.0] * padding]

    def statistic(self, statistic: int, x: Parameter = 0.0, out: Any = None) -> Data:
        """Return a statistic of each element. `x` is a quantile's probability, or where a tail starts."""
        z = self.observed.z
        request = self.request._replace(statistic=statistic)

        def exact(nodes: Floats, sigma: Floats, numbers: Floats) -> Floats:
            _, df, _, _, _, *padding = self._operands(x)
            operands = sigma, df, x, numbers, 1.0, *padding
            return vectors_of(nodes, None, z.workers).map(posterior_statistic, *operands, constants=(request,))

        if len(self.busy_cells) and type(x) is float and statistic != LOG_DENSITY:
            is_probability = formulas.is_probability(statistic)
            request = request._replace(
                table=tables.tabulate(exact, self.busy_cells, self.units.ravel(), self.sigma_varies, is_probability)
            )
        cost = request.nodes * (_QUANTILE_COST if statistic == QUANTILE else 1)
        cost *= _DIRECT_COST if request.table is tables.NO_TABLE else _TABLE_COST
        return z.map(posterior_statistic, *self._operands(x), constants=(request,), out=out, cost=cost)

    def log_likelihood(self) -> Any:
        """Return that of each vector."""
        z = self.observed.z
        totals = z.reduce(_LogLikelihood(self.request._replace(statistic=LOG_DENSITY)), *self._operands(0.0))
        return z.shaped(totals[0] if z.axis is None else np.reshape(totals, z.kept_shape), keepdims=False)

    def priors(self) -> list[Prior]:
        """Return the prior of each vector's typical element."""
        if isinstance(self.prior, Prior):
            return [self.prior] * self.observed.z.count
        priors = []
        for each in self.fits:
            mixture = each.mixture.copy()
            mixture[1:, 1] += each.line.centre if each.line else 0.0
            if self.prior != "point_normal":  # whose first weight is always the share of zeros
                mixture = mixture[mixture[:, 0] > 0]
            priors.append(Prior(*mixture.T))
        return priors
