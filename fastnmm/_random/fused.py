"""The squared error of our own estimators on plain noise, with no Python between drawing and scoring."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fastnmm._engine import gpu, tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._inputs.estimators import Estimator, unwrapped
from fastnmm._kernels.compiler import Constants, Kernel
from fastnmm._kernels.cpu.random import losses
from fastnmm._kernels.cuda import stream
from fastnmm._kernels.formulas import thresholds
from fastnmm._kernels.formulas.shrinkage import blend, deviation, james_stein_factor, squared_deviation
from fastnmm._means.shrinkage import james_stein
from fastnmm._means.threshold import hard_threshold, soft_threshold, sure_shrink
from fastnmm._random.replicates import Model
from fastnmm._types import Floats

LONGEST_VECTOR = SHORT  # beyond it Python's share is small anyway, and the public functions search in less memory
TASK = 1 << 26  # values: a fraction of a second on one thread, so that Ctrl-C and the progress bar keep up
TASK_ON_GPU = 1 << 31
REPLICATES_ON_GPU = 1 << 19  # in a task, at most: each has 128 bytes of partial sums

# Outside this range squares may not be floats, and the public functions take the care that is needed.
LEAST_SCALE = 1e-140
GREATEST_SCALE = 1e140


class _Choice(NamedTuple):
    kernel: Kernel
    options: Constants
    on_gpu: Callable[..., Floats] | None = None  # takes the replicates, their number and the options


def _is_number(value: object, least: float) -> bool:
    return isinstance(value, int | float) and least <= value <= GREATEST_SCALE


def _james_stein_on_gpu(
    replicates: losses.Replicates, count: int, target: float, toward_mean: bool, positive: bool
) -> Floats:
    """Return the losses. Each sum draws the replicates again, which is quicker on a GPU than storing them."""
    n = replicates.mu.size
    centre = stream.replicate_sums(replicates, count, deviation, 0.0, 1.0) / n if toward_mean else target
    distance = stream.replicate_sums(replicates, count, squared_deviation, centre, 1 / replicates.sigma)
    factor = np.where(distance > 0, james_stein_factor(distance, n - 2.0 - toward_mean, positive), 1.0)  # type: ignore[arg-type]
    return stream.replicate_sums(replicates, count, blend, factor, centre, scored=True)


def _threshold_on_gpu(replicates: losses.Replicates, count: int, threshold: float, soft: bool) -> Floats:
    rule = thresholds.soft_threshold if soft else thresholds.hard_threshold
    return stream.replicate_sums(replicates, count, rule, threshold, scored=True)


def _james_stein(target: Any = 0.0, positive: object = True, **others: object) -> _Choice | None:
    toward_mean = isinstance(target, str) and target == "mean"
    if others or not (toward_mean or _is_number(target, -GREATEST_SCALE)):
        return None
    options = 0.0 if toward_mean else float(target), toward_mean, bool(positive)
    return _Choice(losses.simulate_james_stein, options, _james_stein_on_gpu)


def _threshold(soft: bool, /, threshold: Any = math.nan, **others: object) -> _Choice | None:
    if others or not _is_number(threshold, 0):
        return None
    return _Choice(losses.simulate_threshold, (float(threshold), soft), _threshold_on_gpu)


def _sure_shrink(**others: object) -> _Choice | None:
    return None if others else _Choice(losses.simulate_sure_shrink, ())


# Each takes the keywords that `functools.partial` has bound. It declines any that its kernel does not cover, bad ones
# included, and leaves those to the public function.
CHOOSERS: dict[Callable[..., Any], Callable[..., _Choice | None]] = {
    james_stein: _james_stein,
    soft_threshold: functools.partial(_threshold, True),
    hard_threshold: functools.partial(_threshold, False),
    sure_shrink: _sure_shrink,
}


def _suits(model: Model) -> bool:
    if not model.is_plain or model.mu.size > LONGEST_VECTOR:
        return False
    return bool(LEAST_SCALE <= model.sigma <= GREATEST_SCALE and np.abs(model.mu).max() <= GREATEST_SCALE)


@dataclass(frozen=True)
class Fused:
    """One estimator's simulation in one kernel. It gives the bits that `Scoring` would."""

    model: Model
    kernel: tasks.ByName
    options: Constants
    replicates: int
    device: gpu.Device
    on_gpu: Callable[..., Floats] | None

    @classmethod
    def of(cls, model: Model, estimator: Estimator, replicates: int, device: gpu.Device) -> Self | None:
        """Return the simulation, or None unless there is a kernel for this estimator and this model."""
        if not _suits(model) or unwrapped(estimator.function).args:
            return None
        for ours, choose in CHOOSERS.items():  # not a look-up: a user's estimator need not be hashable
            if estimator.inner is ours and (choice := choose(**estimator.bound)) and (device is None or choice.on_gpu):
                return cls(model, tasks.ByName(choice.kernel), choice.options, replicates, device, choice.on_gpu)
        return None

    @property
    def task_starts(self) -> range:
        n = self.model.mu.size
        return range(0, self.replicates, TASK // n if self.device is None else min(TASK_ON_GPU // n, REPLICATES_ON_GPU))

    def score(self, first: int, workers: int | None = None) -> Floats:
        """Return the losses of the task that starts at this replicate, as one row."""
        scores = np.empty((1, min(self.task_starts.step, self.replicates - first)))
        if self.device is not None and self.on_gpu:
            scores[0] = self.on_gpu(self.model.for_kernels(first), scores.size, *self.options)
        else:
            self.kernel(self.model.for_kernels(first), self.options, scores[0], tasks.team(workers))
        return scores

    def run(self, record: Callable[[int, Floats], None], workers: int | None, client: object) -> None:
        """Pass each task's first replicate and its `score` to `record`."""
        if client is not None or self.device is not None:
            tasks.share_out(self.score, self.task_starts, record, workers, client, self.device)
            return
        for first in self.task_starts:  # the kernel shares out each task
            record(first, self.score(first, workers))
