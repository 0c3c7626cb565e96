"""Replicates of mu + noise, and the total squared error of estimates of mu.

Our own estimators are simulated whole: a few replicates are drawn, estimated and scored while they are in the
first-level cache, and no estimate is stored. Sums run in the order of the public functions', which gives their bits.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Constants, Formula, Kernel, inline, kernel, leaf, named
from fastnmm._kernels.cpu import loops
from fastnmm._kernels.cpu.means import passes, sure
from fastnmm._kernels.cpu.simd.operands import LANES, doubles, padded
from fastnmm._kernels.cpu.simd.operations import read_only, splat, store, store_some, total
from fastnmm._kernels.cpu.stream import WORKSPACE, aligned_empty, continue_normals, seek
from fastnmm._kernels.formulas import shrinkage
from fastnmm._kernels.formulas.shrinkage import blend, deviation, squared_deviation
from fastnmm._kernels.formulas.stream import Replicates
from fastnmm._kernels.formulas.thresholds import hard_threshold, soft_threshold
from fastnmm._types import Floats, Team

BATCH = 1 << 10  # values drawn at a time
PART = 1 << 17  # values that a thread claims: enough that seeking the first costs a fiftieth of the time
TASK = 1 << 26  # values in a call: a fraction of a second on one thread, so that Ctrl-C and the progress bar keep up
TASK_ROWS = 1 << 20  # replicates in a call, at most: on a cluster it sends their losses back


@leaf
def _add_means(z: Floats, mu: Floats) -> None:
    """Add to each row of `z` its row of `mu`, which may have just one."""
    rows, n = z.shape
    whole, rest = n - n % LANES, n % LANES
    for row in range(rows):
        start, mu_start = row * n, min(row * n, mu.size - n)
        for i in range(0, whole, LANES):
            store(z, start + i, doubles(z, start + i, LANES) + doubles(mu, mu_start + i, LANES))
        if rest:
            store_some(z, start + whole, doubles(z, start + whole, rest) + doubles(mu, mu_start + whole, rest), rest)


add_means = kernel(_add_means)


@leaf
def _squared_error(rule: Formula, options: Constants, z: Floats, row: int, mu: Floats) -> float:
    """Return the total squared error of `rule(z, *options)` over one row."""
    n = z.shape[1]
    mu_start = min(row * n, mu.size - n)
    whole = n - n % LANES
    squares = splat(0.0, LANES)
    for i in range(0, whole, LANES):
        estimate = rule(doubles(z, row * n + i, LANES), *options)
        squares = squares + squared_deviation(estimate, doubles(mu, mu_start + i, LANES), 1.0)
    rest = n - whole
    if rest:
        estimate = rule(doubles(z, row * n + whole, rest), *options)
        squares = squares + padded(squared_deviation(estimate, doubles(mu, mu_start + whole, rest), 1.0), rest, 0.0)
    return float(total(squares))


@kernel
def squared_errors(estimates: Floats, mu: Floats, losses: Floats) -> None:
    """Write the squared distance of each row of `estimates` from its row of `mu`, which may have just one."""
    for row in range(len(estimates)):
        losses[row] = _squared_error(deviation, (0.0, 1.0), estimates, row, mu)  # from 0, so the estimate itself


def _simulation(score: Callable[[Floats, Replicates, Any, Floats], None]) -> Kernel:
    """Return the operation around `score(z, replicates, options, losses)`, which writes the loss on each row of `z`."""
    inline(score)

    @passes.shared
    @named(score, "")
    def simulate_part(index: int, length: int, replicates: Replicates, options: Any, losses: Floats) -> None:
        key, table, mu, sigma, first = replicates
        n = mu.size
        batch = max(BATCH // n, 1)
        room, words = aligned_empty(batch * n, np.float64), aligned_empty(WORKSPACE, np.uint64)
        stop = min((index + 1) * length, losses.size)
        state = seek(key, (first + index * length) * n)
        for start in range(index * length, stop, batch):
            rows = min(batch, stop - start)
            state = continue_normals(state, key, (first + start) * n, sigma, table, words, room[: rows * n])
            z = room[: rows * n].reshape(rows, n)
            _add_means(z, mu)
            score(z, replicates, options, losses[start:])

    def simulate(replicates: Replicates, options: Any, losses: Floats, team: Team) -> None:
        length = max(PART // replicates.mu.size, 1)
        simulate_part(team, -(-losses.size // length), (length, replicates, options, losses))

    return simulate


_deviations = leaf(named(deviation, "_summed")(loops.summed(deviation)))
_squared_deviations = leaf(named(squared_deviation, "_summed")(loops.summed(squared_deviation)))


@leaf
def _row_sum(add_up: loops.SumStretch, z: Floats, row: int, centre: float, weight: float) -> float:
    stop = (row + 1) * z.shape[1]
    result = 0.0
    for start in range(row * z.shape[1], stop, loops.RUN):
        result += add_up(z, (centre, weight), (), row, start, min(start + loops.RUN, stop))
    return result


@_simulation
def simulate_james_stein(z: Floats, replicates: Replicates, options: tuple[float, bool, bool], losses: Floats) -> None:
    """Score James–Stein. The options are the target, whether each row's mean replaces it, and `positive`."""
    target, toward_mean, positive = options
    rows, n = z.shape
    pull = shrinkage.james_stein_pull(n, toward_mean)
    for row in range(rows):
        centre = _row_sum(_deviations, z, row, 0.0, 1.0) / n if toward_mean else target
        distance = _row_sum(_squared_deviations, z, row, centre, 1 / replicates.sigma)
        factor = shrinkage.james_stein_factor(distance, pull, positive)
        losses[row] = _squared_error(blend, (factor, centre), z, row, replicates.mu)


@_simulation
def simulate_threshold(z: Floats, replicates: Replicates, options: tuple[float, bool], losses: Floats) -> None:
    """Score a fixed threshold. The options are the threshold, and whether it is soft."""
    threshold, soft = options
    for row in range(len(z)):
        if soft:
            losses[row] = _squared_error(soft_threshold, (threshold,), z, row, replicates.mu)
        else:
            losses[row] = _squared_error(hard_threshold, (threshold,), z, row, replicates.mu)


@_simulation
def simulate_sure_shrink(z: Floats, replicates: Replicates, options: tuple[()], losses: Floats) -> None:
    """Score the soft threshold that minimises each row's SURE."""
    thresholds_and_sures = np.empty((len(z), 2))
    sure.search_rows(read_only(z), (replicates.sigma, math.inf), thresholds_and_sures)
    for row in range(len(z)):
        losses[row] = _squared_error(soft_threshold, (thresholds_and_sures[row, 0],), z, row, replicates.mu)
