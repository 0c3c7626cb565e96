"""The total squared error of estimates of mu, with the same functions as the CPU's `losses`."""

from typing import Any

import numpy as np

from fastnmm._kernels.cuda import loops, stream
from fastnmm._kernels.formulas.shrinkage import blend, deviation, james_stein_factor, squared_deviation
from fastnmm._kernels.formulas.thresholds import hard_threshold, soft_threshold
from fastnmm._types import Array, Floats

TASK = 1 << 31  # values in a call
MOST_ROWS = 1 << 19  # in a call: each has 128 bytes of partial sums
LONGEST_SEARCHED = 0


def task_rows(n: int) -> int:
    """Return how many replicates of n values one call of a simulation should take."""
    return min(TASK // n, MOST_ROWS)


def add_means(z: Array, mu: Array) -> None:
    """Add to each row of `z` its row of `mu`, which may have just one."""
    z += mu


def squared_errors(estimates: Array, mu: Array, losses: Floats) -> None:
    """Write the squared distance of each row of `estimates` from its row of `mu`, which may have just one."""
    losses[:] = loops.row_sums(squared_deviation, estimates - mu, (0.0, 1.0)).get()  # type: ignore[attr-defined]


def simulate_james_stein(replicates: Any, options: tuple[float, bool, bool], losses: Floats, team: object) -> None:
    """Score James–Stein. Each sum draws the replicates again, which is quicker on a GPU than storing them."""
    target, toward_mean, positive = options
    n, count = replicates.mu.size, losses.size
    centre = stream.replicate_sums(replicates, count, deviation, 0.0, 1.0) / n if toward_mean else target
    distance = stream.replicate_sums(replicates, count, squared_deviation, centre, 1 / replicates.sigma)
    factor = np.where(distance > 0, james_stein_factor(distance, n - 2.0 - toward_mean, positive), 1.0)  # type: ignore[arg-type]
    losses[:] = stream.replicate_sums(replicates, count, blend, factor, centre, scored=True)


def simulate_threshold(replicates: Any, options: tuple[float, bool], losses: Floats, team: object) -> None:
    """Score a fixed threshold. The options are the threshold, and whether it is soft."""
    threshold, soft = options
    rule = soft_threshold if soft else hard_threshold
    losses[:] = stream.replicate_sums(replicates, losses.size, rule, threshold, scored=True)
