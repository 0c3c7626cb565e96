"""The squared error of our own estimators on plain noise, with no Python between drawing and scoring."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fastnmm._engine import tasks
from fastnmm._engine.blocks import SHORT, Array
from fastnmm._inputs.estimators import Estimator
from fastnmm._kernels.compiler import Kernel
from fastnmm._kernels.cpu.means import maps
from fastnmm._kernels.cpu.random import losses
from fastnmm._means.shrinkage import james_stein
from fastnmm._means.threshold import hard_threshold, soft_threshold, sure_shrink
from fastnmm._random import streams
from fastnmm._random.replicates import Model

LONGEST_VECTOR = SHORT  # beyond it Python's share is small anyway, and the public functions search in less memory
TASK = 1 << 26  # values: a fraction of a second on one thread, so that Ctrl-C and the progress bar keep up

# Outside this range squares may not be floats, and the public functions take the care that is needed.
LEAST_SCALE = 1e-140
GREATEST_SCALE = 1e140


class _Call(NamedTuple):
    kernel: Kernel
    options: tuple[Any, ...]


def _is_number(value: Any, least: float) -> bool:
    return isinstance(value, int | float) and least <= value <= GREATEST_SCALE


def _james_stein(target: Any = 0.0, positive: Any = True, **others: Any) -> _Call | None:
    toward_mean = isinstance(target, str) and target == "mean"
    if others or not (toward_mean or _is_number(target, -GREATEST_SCALE)):
        return None
    return _Call(losses.simulate_james_stein, (0.0 if toward_mean else float(target), toward_mean, bool(positive)))


def _threshold(kind: float, threshold: Any = math.nan, **others: Any) -> _Call | None:
    if others or not _is_number(threshold, 0):
        return None
    return _Call(losses.simulate_threshold, (float(threshold), kind))


def _sure_shrink(**others: Any) -> _Call | None:
    return None if others else _Call(losses.simulate_sure_shrink, ())


# Each takes the keywords that `functools.partial` has bound. It declines any that its kernel does not cover, bad ones
# included, and leaves those to the public function.
CALLS: dict[Callable[..., Any], Callable[..., _Call | None]] = {
    james_stein: _james_stein,
    soft_threshold: functools.partial(_threshold, maps.SOFT),
    hard_threshold: functools.partial(_threshold, maps.HARD),
    sure_shrink: _sure_shrink,
}


def _call_for(estimator: Estimator) -> _Call | None:
    function = estimator.function
    if isinstance(function, functools.partial) and not function.args:
        function = function.func
    for ours, choose in CALLS.items():  # not a look-up: a user's estimator need not be hashable
        if function is ours:
            return choose(**estimator.bound)
    return None


def _suits(model: Model) -> bool:
    if not model.is_plain or model.mu.size > LONGEST_VECTOR:
        return False
    return bool(LEAST_SCALE <= model.sigma <= GREATEST_SCALE and np.abs(model.mu).max() <= GREATEST_SCALE)


@dataclass(frozen=True)
class Fused:
    """One estimator's simulation. It has the methods of `Scoring`, and gives the same bits."""

    model: Model
    kernel: tasks.ByName
    options: tuple[Any, ...]
    replicates: int

    @classmethod
    def of(cls, model: Model, estimator: Estimator, replicates: int) -> Self | None:
        """None unless there is a kernel for this estimator and this model."""
        call = _call_for(estimator)
        if call is None or not _suits(model):
            return None
        return cls(model, tasks.ByName(call.kernel), call.options, replicates)

    @property
    def batch_starts(self) -> range:
        return range(0, self.replicates, TASK // self.model.mu.size)

    def score(self, first: int, workers: int | None = None) -> Array:
        scores = np.empty((1, 1, min(self.batch_starts.step, self.replicates - first)))
        study = losses.Study(self.model.key, streams.quantile_table(), self.model.mu, self.model.sigma, first)
        self.kernel(study, self.options, scores[0, 0], tasks.team(workers))
        return scores

    def run(self, consume: Callable[[int, Array], None], workers: int | None, client: Any) -> None:
        if client is not None:
            tasks.share_out(self.score, self.batch_starts, consume, workers, client)
            return
        for first in self.batch_starts:  # the kernel shares out each batch
            consume(first, self.score(first, workers))
