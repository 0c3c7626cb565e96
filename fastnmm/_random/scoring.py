"""Applying any estimators to batches of replicates, and scoring what they return."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine import blas, tasks
from fastnmm._engine.blocks import FLOAT64, SHORT, Array
from fastnmm._inputs.checks import Parameter
from fastnmm._inputs.estimators import Estimator
from fastnmm._kernels.cpu.random import losses as kernels
from fastnmm._random.replicates import Batch, Model, require_finite_rows

BATCH = SHORT  # values: few enough for the cache, and enough that Python's share is small
FEWEST_BATCHES = 8  # so that a small study can be shared out too


class Loss(NamedTuple):
    function: Callable[[Any, Array], Any]
    name: str

    def __call__(self, result: Any, mu: Array, where: str) -> float:
        # Copies, since the next loss wants both unchanged.
        value = self.function(result.copy() if isinstance(result, np.ndarray) else result, mu.copy())
        number = np.asarray(value)
        if number.ndim or number.dtype.kind not in "biuf":
            found = f"an array of shape {number.shape}" if number.ndim else repr(value)
            raise TypeError(f"{self.name} must return one real number, but returned {found} for {where}")
        if np.ma.is_masked(value) or not math.isfinite(number):
            raise ValueError(f"{self.name} returned {value} for {where}")
        return float(number)


def _squared_errors(estimator: Estimator, batch: Batch, sigma: Parameter, out: Array) -> None:
    if estimator.takes_axis:
        estimates = estimator.estimate_rows(batch.z, sigma)
    else:
        estimates = batch.z  # each row is replaced once it has been used
        for row, z in enumerate(batch.z):
            estimates[row] = estimator.estimate(z, sigma)

    kernels.squared_errors(np.require(estimates, FLOAT64, ["C", "A", "W"]), batch.mu, out)
    if not np.isfinite(out).all():
        require_finite_rows(estimates, estimator.name, batch.numbers)


def _results(estimator: Estimator, z: Array, sigma: Parameter) -> Iterable[Any]:
    """What the estimator returns for each row. Only of our own is it known that a batch can be split into those."""
    if estimator.works_in_place:
        return estimator.estimate_rows(z, sigma)
    options = {"axis": -1} if estimator.takes_axis and not estimator.is_ours else {}
    return (estimator(row, sigma, **options) for row in z)


def _users_losses(estimator: Estimator, losses: Sequence[Loss], batch: Batch, sigma: Parameter, out: Array) -> None:
    means = np.broadcast_to(batch.mu, batch.z.shape)
    for row, result in enumerate(_results(estimator, batch.z, sigma)):
        where = f"{estimator.name} on replicate {batch.numbers[row]}"
        out[:, row] = [loss(result, means[row], where) for loss in losses]


@dataclass(frozen=True)
class Scoring:
    """Estimators that share their draws. With no `losses`, the loss is the total squared error."""

    model: Model
    estimators: Sequence[Estimator]
    losses: Sequence[Loss]
    replicates: int

    @property
    def calls_users_code(self) -> bool:
        return self.model.calls_users_code or bool(self.losses) or not all(each.is_ours for each in self.estimators)

    @property
    def batch_starts(self) -> range:
        rows = min(BATCH // self.model.mu.size, -(-self.replicates // FEWEST_BATCHES))
        return range(0, self.replicates, max(rows, 1))

    def _copies(self, batch: Batch) -> Iterator[Batch]:
        """One for each estimator, since it may overwrite its input."""
        for _ in self.estimators[1:]:
            yield batch._replace(z=batch.z.copy())
        yield batch

    def score(self, first: int) -> Array:
        """The batch that starts at this replicate, indexed by estimator, loss and replicate."""
        numbers = range(first, min(first + self.batch_starts.step, self.replicates))
        scores = np.empty((len(self.estimators), len(self.losses) or 1, len(numbers)))
        for estimator, batch, out in zip(self.estimators, self._copies(self.model.draw(numbers)), scores, strict=True):
            if self.losses:
                _users_losses(estimator, self.losses, batch, self.model.sigma, out)
            else:
                _squared_errors(estimator, batch, self.model.sigma, out[0])
        return scores

    def run(self, consume: Callable[[int, Array], None], workers: int | None, client: Any) -> None:
        """Pass each batch's first replicate and its `score` to `consume`."""
        if workers is None and self.calls_users_code:
            workers = 1  # it may not be safe on other threads
        takes_products = self.model.covariance_root is not None
        with blas.one_thread() if takes_products else contextlib.nullcontext():
            tasks.share_out(self.score, self.batch_starts, consume, workers, client)
