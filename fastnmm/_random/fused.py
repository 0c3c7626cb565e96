"""The squared error of our own estimators on plain noise, with no Python between drawing and scoring."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fastnmm._engine import tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._inputs.estimators import Estimator, unwrapped
from fastnmm._kernels.compiler import Constants, Kernel
from fastnmm._kernels.cpu.random import losses
from fastnmm._means.shrinkage import james_stein
from fastnmm._means.threshold import hard_threshold, soft_threshold, sure_shrink
from fastnmm._random.replicates import Model
from fastnmm._types import Floats

LONGEST_VECTOR = SHORT  # beyond it Python's share is small anyway, and the public functions search in less memory
TASK = 1 << 26  # values: a fraction of a second on one thread, so that Ctrl-C and the progress bar keep up

# Outside this range squares may not be floats, and the public functions take the care that is needed.
LEAST_SCALE = 1e-140
GREATEST_SCALE = 1e140


class _Choice(NamedTuple):
    kernel: Kernel
    options: Constants


def _is_number(value: object, least: float) -> bool:
    return isinstance(value, int | float) and least <= value <= GREATEST_SCALE


def _james_stein(target: Any = 0.0, positive: object = True, **others: object) -> _Choice | None:
    toward_mean = isinstance(target, str) and target == "mean"
    if others or not (toward_mean or _is_number(target, -GREATEST_SCALE)):
        return None
    return _Choice(losses.simulate_james_stein, (0.0 if toward_mean else float(target), toward_mean, bool(positive)))


def _threshold(soft: bool, /, threshold: Any = math.nan, **others: object) -> _Choice | None:
    if others or not _is_number(threshold, 0):
        return None
    return _Choice(losses.simulate_threshold, (float(threshold), soft))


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

    @classmethod
    def of(cls, model: Model, estimator: Estimator, replicates: int) -> Self | None:
        """Return the simulation, or None unless there is a kernel for this estimator and this model."""
        if not _suits(model) or unwrapped(estimator.function).args:
            return None
        for ours, choose in CHOOSERS.items():  # not a look-up: a user's estimator need not be hashable
            if estimator.inner is ours and (choice := choose(**estimator.bound)):
                return cls(model, tasks.ByName(choice.kernel), choice.options, replicates)
        return None

    @property
    def task_starts(self) -> range:
        return range(0, self.replicates, TASK // self.model.mu.size)

    def score(self, first: int, workers: int | None = None) -> Floats:
        """Return the losses of the task that starts at this replicate, as one row."""
        scores = np.empty((1, min(self.task_starts.step, self.replicates - first)))
        self.kernel(self.model.for_kernels(first), self.options, scores[0], tasks.team(workers))
        return scores

    def run(self, record: Callable[[int, Floats], None], workers: int | None, client: object) -> None:
        """Pass each task's first replicate and its `score` to `record`."""
        if client is not None:
            tasks.share_out(self.score, self.task_starts, record, workers, client)
            return
        for first in self.task_starts:  # the kernel shares out each task
            record(first, self.score(first, workers))
