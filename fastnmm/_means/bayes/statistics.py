"""Data with its fitted priors, and the passes that give each element's statistics."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._engine.vectors import Vectors, vectors_of
from fastnmm._inputs.checks import Data, Parameter
from fastnmm._kernels.compiler import Array
from fastnmm._kernels.cpu.bayes import statistics as kernels
from fastnmm._kernels.cpu.bayes.posterior import LOG_LFSR, LOG_WEIGHT, PRIOR_FIELDS, PRIOR_MEAN, PRIOR_SD
from fastnmm._kernels.cpu.bayes.statistics import Priors, Request
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._means.bayes import tables
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.bayes.tables import BusyCells

_VAGUE = 1e30  # times a prior's reach: a sigma with which an element moves its posterior by less than rounding


def _columns(prior: Prior) -> Array:
    """A prior as the first rows of a work array."""
    order = np.lexsort((prior.means, prior.sds))
    order = order[prior.weights[order] > 0]
    columns = np.zeros((PRIOR_FIELDS, len(order) + -len(order) % LANES))
    columns[LOG_WEIGHT] = -np.inf
    columns[LOG_WEIGHT, : len(order)] = np.log(prior.weights[order])
    columns[PRIOR_MEAN, : len(order)] = prior.means[order]
    columns[PRIOR_SD, : len(order)] = prior.sds[order]
    return columns


def packed(priors: Sequence[Prior]) -> Priors:
    parts = [_columns(prior) for prior in priors]
    widths = [part.shape[1] for part in parts]
    reaches = [float(np.abs(part[PRIOR_MEAN:]).max()) or 1.0 for part in parts]
    return Priors(
        components=np.concatenate([np.empty((PRIOR_FIELDS, 0)), *parts], axis=1),
        starts=np.cumsum([0, *widths], dtype=np.int64),
        atoms=np.array([np.count_nonzero(prior.weights[prior.sds == 0]) for prior in priors], np.int64),
        vague=np.array([min(_VAGUE * reach, sys.float_info.max) for reach in reaches], float),
        widest=max(widths, default=0),
    )


@dataclass(frozen=True)
class Model:
    """All that a posterior is computed from."""

    z: Vectors
    sigma: Parameter
    numbers: Parameter  # of each element's prior
    priors: Priors
    busy_cells: BusyCells
    sigma_varies: bool

    def statistic(self, statistic: int, q: Parameter = 0.0, out: Any = None) -> Data:
        """Of each element. Only a quantile reads `q`."""
        request = Request(statistic, False, self.priors, tables.no_table())

        def exact(z: Array, sigma: Array, numbers: Array) -> Array:
            nodes = vectors_of(z, None, self.z.workers)
            values: Array = nodes.map(kernels.posterior_statistic, sigma, numbers, q, constants=(request,))
            return values

        table = request.table
        if len(self.busy_cells.positions) and type(q) is float:
            table = tables.tabulate(exact, self.busy_cells, self.sigma_varies, logarithmic=statistic == LOG_LFSR)
        constants = (request._replace(table=table, exponentiate=statistic == LOG_LFSR),)
        return self.z.map(kernels.posterior_statistic, self.sigma, self._numbers(), q, constants=constants, out=out)

    def log_likelihood(self) -> Any:
        """Of each vector."""
        totals = self.z.total(kernels.log_likelihood, self.sigma, self._numbers(), constants=(self.priors,))
        return self.z.shaped(totals, keepdims=False)

    def _numbers(self) -> Parameter:
        """Always an array, so that these large kernels are compiled for one kind of operand only."""
        return np.array(self.numbers, float, ndmin=self.z.array.ndim)
