"""Applying one estimator to a batch of replicates, and scoring what it returns, from Python."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine.blocks import FLOAT64
from fastnmm._inputs.estimators import Estimator
from fastnmm._kernels.cpu.random.losses import squared_errors
from fastnmm._means.bayes.calls import posterior_mean
from fastnmm._random.replicates import DrawnBatch, require_finite_rows
from fastnmm._types import Floats

LossFunction = Callable[[Any, Floats], Any]


class Loss(NamedTuple):
    function: LossFunction
    name: str

    def __call__(self, result: Any, mu: Floats, where: str) -> float:
        # Copies, since the next loss wants both unchanged.
        value = self.function(result.copy() if isinstance(result, np.ndarray) else result, mu.copy())
        number = np.asarray(value)
        if number.ndim or number.dtype.kind not in "biuf":
            found = f"an array of shape {number.shape}" if number.ndim else repr(value)
            raise TypeError(f"{self.name} must return one real number, but returned {found} for {where}")
        if np.ma.is_masked(value) or not math.isfinite(number):
            raise ValueError(f"{self.name} returned {value} for {where}")
        return float(number)


@dataclass(frozen=True)
class Scorer:
    """An estimator and its losses. With none, the loss is the total squared error."""

    estimator: Estimator
    losses: Sequence[Loss]

    @property
    def calls_users_python(self) -> bool:
        return bool(self.losses) or not self.estimator.is_ours

    @property
    def takes_batches(self) -> bool:
        """Return whether a batch takes one call, and not one for each replicate."""
        return self.estimator.takes_rows and not self.losses

    @property
    def shares_out_rows(self) -> bool:
        """Return whether the estimator takes far longer than the draws, and is best left to share out many rows."""
        estimator = self.estimator
        return estimator.inner is posterior_mean and estimator.works_in_place and "workers" not in estimator.bound

    def score(self, batch: DrawnBatch, workers: int | None = None) -> Floats:
        """Return the losses, indexed by loss and replicate. The batch's data may be overwritten."""
        options = {"workers": workers} if self.shares_out_rows else {}
        if not self.losses:
            return self._squared_errors(batch, options)

        scores = np.empty((len(self.losses), len(batch.z)))
        means = np.broadcast_to(batch.mu, batch.z.shape)
        for row, result in enumerate(self._results(batch, options)):
            where = f"{self.estimator.name} on replicate {batch.numbers[row]}"
            scores[:, row] = [loss(result, means[row], where) for loss in self.losses]
        return scores

    def _squared_errors(self, batch: DrawnBatch, options: dict[str, Any]) -> Floats:
        if self.estimator.takes_rows:
            estimates = self.estimator.estimate_rows(batch.z, batch.sigma, **options)
        else:
            estimates = batch.z  # each row is replaced once it has been used
            for z, sigma in zip(batch.z, batch.sigmas(), strict=True):
                z[:] = self.estimator.estimate(z, sigma)

        scores = np.empty((1, len(estimates)))
        squared_errors(np.require(estimates, FLOAT64, ["C", "A", "W"]), batch.mu, scores[0])
        if not np.isfinite(scores).all():
            require_finite_rows(estimates, self.estimator.name, batch.numbers)
        return scores

    def _results(self, batch: DrawnBatch, options: dict[str, Any]) -> Iterable[Any]:
        """Return the estimator's result for each row. Only of ours is it known that a batch's can be split so."""
        estimator = self.estimator
        if estimator.works_in_place:
            return estimator.estimate_rows(batch.z, batch.sigma, **options)
        axis = {"axis": -1} if estimator.takes_axis and not estimator.is_ours else {}
        return (estimator(z, sigma, **axis) for z, sigma in zip(batch.z, batch.sigmas(), strict=True))
