"""The squared error of our own estimators on plain noise, with no Python between drawing and scoring."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine import tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._inputs.estimators import unwrapped
from fastnmm._kernels.compiler import Constants, Kernel
from fastnmm._means.shrinkage import james_stein
from fastnmm._means.threshold import hard_threshold, soft_threshold, sure_shrink
from fastnmm._random.replicates import Model
from fastnmm._random.scorers import Scorer
from fastnmm._types import Floats

LONGEST_VECTOR = SHORT  # beyond it Python's share is small anyway, and the public functions search in less memory

# Outside this range squares may not be floats, and the public functions take the care that is needed.
LEAST_SCALE = 1e-140
GREATEST_SCALE = 1e140


class FusedKernel(NamedTuple):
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
    if scorer.losses or not model.is_plain or model.mu.size > LONGEST_VECTOR or unwrapped(estimator.function).args:
        return None
    if not LEAST_SCALE <= model.sigma <= GREATEST_SCALE or np.abs(model.mu).max() > GREATEST_SCALE:
        return None
    return _choose(model, estimator.inner, estimator.bound)
