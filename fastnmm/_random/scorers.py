"""Applying one estimator to replicates and scoring what it returns: from Python, or for ours in a fused kernel."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from fastnmm._engine import gpu, tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._inputs.estimators import Estimator, unwrapped
from fastnmm._kernels.compiler import Constants, Kernel
from fastnmm._means.bayes.calls import posterior_mean
from fastnmm._means.shrinkage import james_stein
from fastnmm._means.threshold import hard_threshold, soft_threshold, sure_shrink
from fastnmm._random.replicates import DrawnBatch, Model, block_of, generator, in_pieces, require_finite_rows, rows_of
from fastnmm._types import Floats

TASKS_A_THREAD = 2  # at least, so that the threads finish together in a small study too
PYTHON_ROWS = 128  # in a task that calls Python for each replicate, so that the progress bar keeps up

LONGEST_FUSED = SHORT  # beyond it Python's share is small anyway, and the public functions search in less memory
# Outside this range squares may not be floats, and the public functions take the care that is needed.
LEAST_SCALE = 1e-140
GREATEST_SCALE = 1e140

LossFunction = Callable[[Any, Floats], Any]
IsWanted = Callable[[], bool]  # false once a task's losses will not be used, as after Ctrl-C, so that it may stop


class Loss(NamedTuple):
    function: LossFunction
    name: str

    def __call__(self, result: Any, mu: Floats, where: str) -> float:
        try:
            value = self.function(result, mu.copy())
        except (TypeError, numba.NumbaError) as error:
            if result is None:
                raise TypeError(f"{self.name} cannot score None, which was returned by {where}") from error
            raise
        number = np.asarray(value)
        if number.ndim or number.dtype.kind not in "biuf":
            found = f"an array of shape {number.shape}" if number.ndim else repr(value)
            raise TypeError(f"{self.name} must return one real number, but returned {found} for {where}")
        if np.ma.is_masked(value) or not math.isfinite(number):
            raise ValueError(f"{self.name} returned {value} for {where}")
        return float(number)


def _copy_of(result: Any) -> Any:
    """Return a copy of a result for a loss to change, or the result itself if it cannot be copied."""
    if isinstance(result, np.ndarray):
        return result.copy()
    with contextlib.suppress(TypeError, copy.Error):
        return copy.deepcopy(result)
    return result


class Scorer:
    """An estimator and its losses, on a model's replicates. With no losses, the loss is the total squared error."""

    def __init__(self, model: Model, estimator: Estimator, losses: Sequence[Loss]) -> None:
        self.model = model
        self.estimator = estimator
        self.losses = losses
        self.python_functions = [loss.function for loss in losses] + ([] if estimator.is_ours else [estimator.function])
        self.takes_batches = estimator.takes_rows and not losses and not estimator.takes_rng  # in one call each
        self.takes_blocks = self.takes_batches and not estimator.is_ours  # which are whole, as `padded` explains
        # This one takes far longer than the draws, and is best left to share out many rows itself.
        is_bayes = estimator.inner is posterior_mean and estimator.works_in_place
        self.shares_out_rows = is_bayes and "workers" not in estimator.bound

    def pieces(self, numbers: range, threads: int) -> list[range]:
        """Cut replicates into tasks, by their size."""
        if self.takes_blocks:
            return self.model.batches(numbers)
        if self.takes_batches:
            return in_pieces(numbers, self.model.batch_rows, threads)
        return in_pieces(numbers, min(PYTHON_ROWS, self.model.batch_rows), TASKS_A_THREAD * threads)

    def whole(self, batch: DrawnBatch) -> DrawnBatch:
        """Return a batch as the estimator is to get it."""
        return batch.padded(block_of(batch.numbers.start, self.model.batch_rows)) if self.takes_blocks else batch

    def simulate(self, numbers: range, is_wanted: IsWanted) -> Floats:
        """Draw these replicates, and return their losses."""
        return self.score(self.model.draw(numbers), is_wanted)

    def score(self, batch: DrawnBatch, is_wanted: IsWanted, **options: Any) -> Floats:
        """Return the losses, indexed by loss and replicate. The batch's data may be overwritten."""
        scores = np.empty((len(self.losses) or 1, len(batch.z)))
        if self.losses:
            means = np.broadcast_to(batch.mu, batch.z.shape)
            for row, result in self._results(batch, self.estimator, is_wanted, options):
                where = f"{self.estimator.name} on replicate {batch.numbers[row]}"
                scores[:, row] = [loss(_copy_of(result), means[row], where) for loss in self.losses]
            return scores

        if self.takes_batches:
            whole = self.whole(batch)
            estimates = self.estimator.estimate_rows(whole.z, whole.sigma, **options)
            if estimates is not batch.z:
                batch.z[:] = gpu.beside(batch.z, estimates[rows_of(batch.numbers, whole.numbers)])
        else:
            for row, estimate in self._results(batch, self.estimator.estimate, is_wanted, options):
                batch.z[row] = estimate

        self.model.kernels.losses.squared_errors(batch.z, batch.mu, scores[0])
        if not np.isfinite(scores).all():
            require_finite_rows(gpu.to_host(batch.z), self.estimator.name, batch.numbers)
        return scores

    def _results(
        self, batch: DrawnBatch, call: Callable[..., Any], is_wanted: IsWanted, options: dict[str, Any]
    ) -> Iterator[tuple[int, Any]]:
        """Yield each row's number and its result. Only of our estimators is it known that a batch's can be split so."""
        estimator = self.estimator
        if estimator.works_in_place:
            estimator.estimate_rows(batch.z, batch.sigma, **options)
        elif estimator.takes_axis and not estimator.is_ours:
            options["axis"] = -1
        for row, (z, sigma) in enumerate(zip(batch.z, batch.sigmas(), strict=True)):
            if not is_wanted():
                return
            if estimator.takes_rng:
                options["rng"] = generator(self.model.key, "estimator", batch.numbers[row])
            yield row, z if estimator.works_in_place else call(z, sigma, **options)


class FusedKernel(NamedTuple):
    """The squared error of one of our estimators on plain noise, with no Python between drawing and scoring."""

    model: Model
    kernel: Kernel
    options: Constants

    @property
    def rows(self) -> int:
        """Return how many replicates make a task."""
        kernels = self.model.kernels.losses
        return int(min(max(kernels.TASK // self.model.mu.size, 1), kernels.TASK_ROWS))

    def run(self, numbers: range, out: Floats, advance: Callable[[int], object], workers: int | None) -> None:
        """Write the squared errors of these replicates, which have the bits of a `Scorer`'s on the CPU."""
        for first in range(0, len(numbers), self.rows):
            losses = out[0, first : first + self.rows]
            self.kernel(self.model.for_kernels(numbers[first]), self.options, losses, tasks.team(workers))
            advance(losses.size)


def _is_number(value: object, least: float) -> bool:
    return isinstance(value, int | float) and least <= value <= GREATEST_SCALE


def _choose(model: Model, function: Callable[..., Any], bound: Mapping[str, Any]) -> FusedKernel | None:
    """Return the kernel for a function with these keywords bound. Others, bad ones too, are left to the function."""
    kernels = model.kernels.losses
    if function is sure_shrink and not bound:
        return FusedKernel(model, kernels.simulate_sure_shrink, ())

    if (function is soft_threshold or function is hard_threshold) and bound.keys() == {"threshold"}:
        if _is_number(bound["threshold"], 0):
            rule = float(bound["threshold"]), function is soft_threshold
            return FusedKernel(model, kernels.simulate_threshold, rule)
    elif function is james_stein and bound.keys() <= {"target", "positive"}:
        target = bound.get("target", 0.0)
        toward_mean = isinstance(target, str) and target == "mean"
        if toward_mean or _is_number(target, -GREATEST_SCALE):
            options = 0.0 if toward_mean else float(target), toward_mean, bool(bound.get("positive", True))
            return FusedKernel(model, kernels.simulate_james_stein, options)
    return None


def fused_kernel(scorer: Scorer) -> FusedKernel | None:
    """Return the kernel that does all of a scorer's work, if there is one."""
    model, estimator = scorer.model, scorer.estimator
    if scorer.losses or not model.is_plain or model.mu.size > LONGEST_FUSED or unwrapped(estimator.function).args:
        return None
    if not LEAST_SCALE <= model.sigma <= GREATEST_SCALE or np.abs(model.mu).max() > GREATEST_SCALE:
        return None
    return _choose(model, estimator.inner, estimator.bound)
