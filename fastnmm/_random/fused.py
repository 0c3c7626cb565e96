"""The squared error of our own estimators on plain noise, with no Python between drawing and scoring."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine import gpu, tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._inputs.estimators import Estimator, unwrapped
from fastnmm._kernels.compiler import Constants, Kernel
from fastnmm._kernels.cpu.random import losses
from fastnmm._kernels.cuda import stream
from fastnmm._kernels.formulas import thresholds
from fastnmm._kernels.formulas.shrinkage import blend, deviation, james_stein_factor, squared_deviation
from fastnmm._means.shrinkage.adaptive import james_stein
from fastnmm._means.threshold.estimates import hard_threshold, soft_threshold, sure_shrink
from fastnmm._random.replicates import Model
from fastnmm._types import Floats

LONGEST_VECTOR = SHORT  # beyond it Python's share is small anyway, and the public functions search in less memory
TASK = 1 << 26  # values: a fraction of a second on one thread, so that Ctrl-C and the progress bar keep up
TASK_ON_GPU = 1 << 31
REPLICATES_ON_GPU = 1 << 19  # in a task, at most: each has 128 bytes of partial sums

# Outside this range squares may not be floats, and the public functions take the care that is needed.
LEAST_SCALE = 1e-140
GREATEST_SCALE = 1e140


class FusedKernel(NamedTuple):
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


def _choose(function: Callable[..., Any], bound: Mapping[str, Any]) -> FusedKernel | None:
    """Return the kernel for a function with these keywords bound. Others, bad ones too, are left to the function."""
    if function is sure_shrink and not bound:
        return FusedKernel(losses.simulate_sure_shrink, ())

    if (function is soft_threshold or function is hard_threshold) and bound.keys() == {"threshold"}:
        if _is_number(bound["threshold"], 0):
            rule = float(bound["threshold"]), function is soft_threshold
            return FusedKernel(losses.simulate_threshold, rule, _threshold_on_gpu)
    elif function is james_stein and bound.keys() <= {"target", "positive"}:
        target = bound.get("target", 0.0)
        toward_mean = isinstance(target, str) and target == "mean"
        if toward_mean or _is_number(target, -GREATEST_SCALE):
            options = 0.0 if toward_mean else float(target), toward_mean, bool(bound.get("positive", True))
            return FusedKernel(losses.simulate_james_stein, options, _james_stein_on_gpu)
    return None


def fused_kernel(model: Model, estimator: Estimator, device: gpu.Device) -> FusedKernel | None:
    """Return the kernel that simulates this estimator on this model and device, if there is one."""
    if not model.is_plain or model.mu.size > LONGEST_VECTOR or unwrapped(estimator.function).args:
        return None
    if not LEAST_SCALE <= model.sigma <= GREATEST_SCALE or np.abs(model.mu).max() > GREATEST_SCALE:
        return None
    fused = _choose(estimator.inner, estimator.bound)
    return fused if fused and (device is None or fused.on_gpu) else None


def score_fused(
    model: Model,
    fused: FusedKernel,
    replicates: int,
    record: Callable[[int, Floats], None],
    workers: int | None,
    client: object,
    device: gpu.Device,
) -> None:
    """Pass each task's first replicate and its squared errors to `record`. They have the bits of `Scoring`'s."""
    n = model.mu.size
    step = TASK // n if device is None else min(TASK_ON_GPU // n, REPLICATES_ON_GPU)
    kernel = tasks.ByName(fused.kernel)
    _, options, on_gpu = fused

    def score(first: int) -> Floats:
        scores = np.empty((1, min(step, replicates - first)))
        if device is not None and on_gpu:
            scores[0] = on_gpu(model.for_kernels(first), scores.size, *options)
        else:
            kernel(model.for_kernels(first), options, scores[0], tasks.team(workers))
        return scores

    if client is not None or device is not None:
        tasks.share_out(score, range(0, replicates, step), record, workers, client, device)
        return
    for first in range(0, replicates, step):  # the kernel shares out each task
        record(first, score(first))
