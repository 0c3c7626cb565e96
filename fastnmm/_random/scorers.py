"""Applying one estimator to replicates and scoring it: from Python, in a compiled loop, or in a fused kernel."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from fastnmm._engine import gpu, tasks
from fastnmm._inputs.estimators import Estimator, unwrapped
from fastnmm._kernels.compiler import Constants, Kernel
from fastnmm._means.bayes.calls import posterior_mean
from fastnmm._means.shrinkage import james_stein
from fastnmm._means.threshold import hard_threshold, soft_threshold, sure_shrink
from fastnmm._random import compiled
from fastnmm._random.replicates import PYTHON_ROWS, DrawnBatch, Model, block_of, generator, require_finite_rows, rows_of
from fastnmm._random.streams import in_pieces
from fastnmm._types import Floats

TASKS_A_THREAD = 2  # at least, so that the threads finish together in a small study too

# For the compiled loop.
BLOCK = 1 << 14  # values drawn at a time: they stay in the second-level cache, and seeking the first costs little
TASK_VALUES = 1 << 23  # at most, where the loop draws them: then Python's share is under 1%
TASK_ROWS = 1 << 17  # at most, since a task holds their losses

LONGEST_FUSED = 1 << 18  # beyond it Python's share is small anyway, and the public functions search in less memory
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
    with contextlib.suppress(TypeError, copy.Error):
        return result.copy() if isinstance(result, np.ndarray) else copy.deepcopy(result)
    return result


class Scorer:
    """An estimator and its losses, on a model's replicates. With no losses, the loss is the total squared error."""

    def __init__(self, model: Model, estimator: Estimator, losses: Sequence[Loss]) -> None:
        self.model = model
        self.estimator = estimator
        self.losses = losses
        self.python_functions = [loss.function for loss in losses] + ([] if estimator.is_ours else [estimator.function])
        self.takes_batches = estimator.takes_rows and not losses and not estimator.takes_rng  # in one call each
        self.takes_blocks = self.takes_batches and not estimator.is_ours  # which are whole, as `part` explains
        # This one takes far longer than the draws, and is best left to share out many rows itself.
        is_bayes = estimator.inner is posterior_mean and estimator.works_in_place
        self.shares_out_rows = is_bayes and "workers" not in estimator.bound

    def pieces(self, numbers: range, threads: int) -> list[range]:
        """Cut replicates into tasks, by their size."""
        if self.takes_blocks:
            return self.model.batches(numbers)
        if self.shares_out_rows:
            return in_pieces(numbers, self.model.kept_rows(threads))
        if self.takes_batches:
            return in_pieces(numbers, self.model.batch_rows, threads)
        return in_pieces(numbers, min(PYTHON_ROWS, self.model.batch_rows), TASKS_A_THREAD * threads)

    def whole(self, batch: DrawnBatch) -> DrawnBatch:
        """Return a batch as the estimator is to get it."""
        return batch.part(block_of(batch.numbers.start, self.model.batch_rows)) if self.takes_blocks else batch

    def simulate(self, numbers: range, out: Floats, is_wanted: IsWanted, **options: Any) -> None:
        """Draw these replicates, and `score` them."""
        self.score(self.model.draw(numbers), out, is_wanted, **options)

    def score(self, batch: DrawnBatch, out: Floats, is_wanted: IsWanted, **options: Any) -> None:
        """Write the losses to `out`, which is indexed by loss and replicate. The batch's data may be overwritten."""
        if self.losses:
            means = np.broadcast_to(batch.mu, batch.z.shape)
            for row, result in self._results(batch, self.estimator, is_wanted, options):
                where = f"{self.estimator.name} on replicate {batch.numbers[row]}"
                out[:, row] = [loss(_copy_of(result), means[row], where) for loss in self.losses]
            return

        if self.takes_batches:
            whole = self.whole(batch)
            estimates = self.estimator.estimate_rows(whole.z, whole.sigma, **options)
            if estimates is not batch.z:
                batch.z[:] = gpu.beside(batch.z, estimates[rows_of(batch.numbers, whole.numbers)])
        else:
            for row, estimate in self._results(batch, self.estimator.estimate, is_wanted, options):
                batch.z[row] = estimate

        self.model.kernels.losses.squared_errors(batch.z, batch.mu, out[0])
        if not np.isfinite(out).all():
            require_finite_rows(gpu.to_host(batch.z), self.estimator.name, batch.numbers)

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


class CompiledScorer(Scorer):
    """A `Scorer` whose user's functions are all compiled, or else a TypeError. Its losses and errors are the same."""

    def __init__(self, plain: Scorer) -> None:
        super().__init__(plain.model, plain.estimator, plain.losses)
        self.python_functions = []
        self.shares_out_rows = False
        estimator = plain.estimator
        keywords = {"sigma": compiled.OURS} if estimator.takes_sigma else {}
        if estimator.takes_axis:
            keywords["axis"] = -1
        self.loss_calls = tuple(compiled.lay_out(loss.function, compiled.OURS, compiled.OURS) for loss in self.losses)
        if estimator.works_in_place and self.losses:  # it is ours, and is called on a whole batch before the loop
            self.call = compiled.lay_out(compiled.unchanged, compiled.OURS)
        else:
            self.call = compiled.lay_out(estimator.function, compiled.OURS, **keywords)
        self.draws_in_loop = self.model.is_plain and not estimator.works_in_place and not self.takes_blocks

        example = self._arguments(self.model.empty(range(1)), 0, np.empty((1, 1)))
        loop = compiled.loop_for(tuple(map(numba.typeof, example)))
        if loop is None:
            raise TypeError("the loop cannot call these functions")
        self.loop = loop

    def pieces(self, numbers: range, threads: int) -> list[range]:
        rows = max(TASK_VALUES // self.model.mu.size, 1) if self.draws_in_loop else self.model.batch_rows
        even = in_pieces(numbers, min(rows, TASK_ROWS), TASKS_A_THREAD * threads)
        return self.model.batches(numbers) if self.takes_blocks else even

    def simulate(self, numbers: range, out: Floats, is_wanted: IsWanted, **options: Any) -> None:
        if self.draws_in_loop:
            room = self.model.empty(numbers[: max(BLOCK // self.model.mu.size, 1)])
            self.score(room._replace(numbers=numbers), out, is_wanted)
        else:
            super().simulate(numbers, out, is_wanted)

    def score(self, batch: DrawnBatch, out: Floats, is_wanted: IsWanted, **options: Any) -> None:
        if self.estimator.works_in_place:
            self.estimator.estimate_rows(batch.z, batch.sigma)
        whole = self.whole(batch)
        scores = np.zeros((len(whole.numbers), len(out)))
        done = 0
        while done < len(scores) and is_wanted():
            done += self.loop(*self._arguments(whole, whole.numbers[done], scores[done:]))
        out[:] = scores[rows_of(batch.numbers, whole.numbers)].T
        if not np.isfinite(scores).all():
            self._explain(out, batch.numbers, is_wanted)

    def _arguments(self, batch: DrawnBatch, first: int, scores: Floats) -> tuple[Any, ...]:
        """Return the loop's arguments for the replicates from `first` on. If it draws them, `batch` is only room."""
        source = self.model.for_kernels(first) if self.draws_in_loop else None
        _, z, mu, sigma = batch if source else batch.part(range(first, batch.numbers.stop))
        estimates = None if self.losses else np.empty_like(z)
        if self.takes_blocks:
            return source, z, estimates, mu, np.array([sigma]), None, self.call, (), scores
        sigmas = np.ravel(sigma) if np.shape(sigma)[1:] in ((), (1,)) else sigma
        return source, z, estimates, mu, sigmas, self.call, None, self.loss_calls, scores

    def _explain(self, scores: Floats, numbers: range, is_wanted: IsWanted) -> None:
        """Have the plain path say what is wrong with the losses that are not finite."""
        for piece in self.model.batches(numbers):
            again = scores[:, rows_of(piece, numbers)].copy()
            finite = np.isfinite(again)
            if not finite.all():
                super().score(self.model.draw(piece), again, is_wanted)
            # If it finds nothing, a square has overflowed or the functions are random.
            if (finite != np.isfinite(again)).any():
                fault = "a wrong shape, a NaN or an infinity"
                raise ValueError(f"{self.estimator.name} or its loss returned {fault}, but not when run again")


class FusedScorer(Scorer):
    """The squared error of one of our estimators on plain noise, in one kernel. On the CPU it has a `Scorer`'s bits."""

    def __init__(self, plain: Scorer, kernel: Kernel, constants: Constants) -> None:
        super().__init__(plain.model, plain.estimator, plain.losses)
        self.kernel = kernel
        self.constants = constants
        self.shares_out_rows = True

    def pieces(self, numbers: range, threads: int) -> list[range]:
        kernels = self.model.kernels.losses
        return in_pieces(numbers, min(max(kernels.TASK // self.model.mu.size, 1), kernels.TASK_ROWS))

    def simulate(self, numbers: range, out: Floats, is_wanted: IsWanted, **options: Any) -> None:
        self.kernel(self.model.for_kernels(numbers.start), self.constants, out[0], tasks.team(options["workers"]))


def _is_number(value: object, least: float) -> bool:
    return isinstance(value, int | float) and least <= value <= GREATEST_SCALE


def fused(scorer: Scorer) -> FusedScorer | None:
    """Return the fused form of a scorer, if it has one. Other keywords, bad ones too, are left to the function."""
    model, given = scorer.model, unwrapped(scorer.estimator.function)
    function, bound = given.func, given.keywords
    if scorer.losses or not model.is_plain or model.mu.size > LONGEST_FUSED or given.args:
        return None
    if not _is_number(model.sigma, LEAST_SCALE) or np.abs(model.mu).max() > GREATEST_SCALE:
        return None

    kernels = model.kernels.losses
    if function is sure_shrink and not bound:
        return FusedScorer(scorer, kernels.simulate_sure_shrink, ())
    is_threshold = function is soft_threshold or function is hard_threshold
    if is_threshold and bound.keys() == {"threshold"} and _is_number(bound["threshold"], 0):
        return FusedScorer(scorer, kernels.simulate_threshold, (float(bound["threshold"]), function is soft_threshold))
    if function is james_stein and bound.keys() <= {"target", "positive"}:
        target = bound.get("target", 0.0)
        toward_mean = isinstance(target, str) and target == "mean"
        if toward_mean or _is_number(target, -GREATEST_SCALE):
            options = 0.0 if toward_mean else float(target), toward_mean, bool(bound.get("positive", True))
            return FusedScorer(scorer, kernels.simulate_james_stein, options)
    return None


def fastest(scorer: Scorer) -> Scorer:
    """Return the fused or the compiled form of a scorer, or itself if it has neither."""
    with contextlib.suppress(TypeError, ValueError):
        return fused(scorer) or (scorer if scorer.estimator.takes_rng else CompiledScorer(scorer))
    return scorer
