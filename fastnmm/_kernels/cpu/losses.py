"""Replicates of mu + noise, and the total squared error of estimates of mu.

Our own estimators are simulated whole: a few replicates are drawn, estimated and scored while they are in the
first-level cache, and no estimate is stored. Sums run in the order of the public functions', which gives their bits.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Constants, Formula, Kernel, allocating, helper, kernel, leaf, named
from fastnmm._kernels.cpu import loops
from fastnmm._kernels.cpu.loops import RUN
from fastnmm._kernels.cpu.means import sure
from fastnmm._kernels.cpu.simd.operands import LANES, doubles, padded
from fastnmm._kernels.cpu.simd.operations import read_only, splat, store, store_some, total
from fastnmm._kernels.cpu.stream import aligned_empty, continue_normals, new_workspace, seek
from fastnmm._kernels.cpu.team import Team, share
from fastnmm._kernels.formulas.generator import Replicates
from fastnmm._kernels.formulas.shrinkage import (
    blend,
    deviation,
    james_stein_factor,
    james_stein_pull,
    squared_deviation,
)
from fastnmm._kernels.formulas.thresholds import hard_threshold, soft_threshold
from fastnmm._types import Array, Floats

BATCH = 1 << 10  # values drawn at a time
PART = 1 << 17  # values that a thread claims: enough that seeking the first costs a fiftieth of the time
TASK = 1 << 26  # values in a call: a fraction of a second on one thread, so that Ctrl-C and the progress bar keep up
TASK_ROWS = TASK  # replicates in a call, at most


@leaf
def _add_means(z: Floats, start: int, mu: Floats, mu_start: int, n: int) -> None:
    whole = n - n % LANES
    for i in range(0, whole, LANES):
        store(z, start + i, doubles(z, start + i, LANES) + doubles(mu, mu_start + i, LANES))
    rest = n - whole
    if rest:
        store_some(z, start + whole, doubles(z, start + whole, rest) + doubles(mu, mu_start + whole, rest), rest)


@leaf
def _squared_error(rule: Formula, options: Constants, z: Floats, row: int, mu: Floats, mu_start: int) -> float:
    """Return the total squared error of `rule(z, *options)` over one row."""
    n = z.shape[1]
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


@leaf
def _unchanged(z: float) -> float:
    return z


@leaf
def _start_of_means(mu: Floats, row: int) -> int:
    return int(min(row, len(mu) - 1) * mu.shape[1])


@kernel
def add_means(z: Floats, mu: Floats) -> None:
    """Add to each row of `z` its row of `mu`, which may have just one."""
    rows, n = z.shape
    for row in range(rows):
        _add_means(z, row * n, mu, _start_of_means(mu, row), n)


@kernel
def squared_errors(estimates: Floats, mu: Floats, losses: Floats) -> None:
    """Write the squared distance of each row of `estimates` from its row of `mu`, which may have just one."""
    for row in range(len(estimates)):
        losses[row] = _squared_error(_unchanged, (), estimates, row, mu, _start_of_means(mu, row))


def _simulation(score: Callable[[Floats, Replicates, Any, Floats], None]) -> Kernel:
    """Return the kernel around `score(z, replicates, options, losses)`, which writes the loss on each row of `z`.

    The loop is a `leaf`, or else all the threads would queue to count their references to the same arrays.
    """
    leaf(score)

    @leaf
    @named(score, "_loop")
    def loop(replicates: Replicates, options: Any, losses: Floats, part: range, room: Floats, words: Array) -> None:
        key, table, mu, sigma, first = replicates
        n = mu.size
        state = seek(key, (first + part.start) * n)
        for start in part:
            rows = min(part.step, part.stop - start)
            z = room[: rows * n]
            state = continue_normals(state, key, (first + start) * n, sigma, table, words, z)
            for row in range(rows):
                _add_means(z, row * n, mu, 0, n)
            score(z.reshape(rows, n), replicates, options, losses[start:])

    @helper
    @named(score, "_part")
    def simulate_part(arguments: tuple[Replicates, Any, Floats, int], index: int) -> None:
        replicates, options, losses, length = arguments
        batch = max(BATCH // replicates.mu.size, 1)
        part = range(index * length, min((index + 1) * length, losses.size), batch)
        loop(replicates, options, losses, part, aligned_empty(batch * replicates.mu.size, np.float64), new_workspace())

    @kernel
    @named(score, "")
    def simulate(replicates: Replicates, options: Any, losses: Floats, team: Team) -> None:
        length = max(PART // replicates.mu.size, 1)
        share(team, -(-losses.size // length), simulate_part, (replicates, options, losses, length))

    return simulate


_deviations = leaf(named(deviation, "_summed")(loops.summed(deviation)))
_squared_deviations = leaf(named(squared_deviation, "_summed")(loops.summed(squared_deviation)))


@leaf
def _row_sum(add_up: loops.SumStretch, z: Floats, row: int, centre: float, weight: float) -> float:
    stop = (row + 1) * z.shape[1]
    result = 0.0
    for start in range(row * z.shape[1], stop, RUN):
        result += add_up(z, (centre, weight), (), row, start, min(start + RUN, stop))
    return result


@_simulation
def simulate_james_stein(z: Floats, replicates: Replicates, options: tuple[float, bool, bool], losses: Floats) -> None:
    """Score James–Stein. The options are the target, whether each row's mean replaces it, and `positive`."""
    target, toward_mean, positive = options
    rows, n = z.shape
    pull = james_stein_pull(n, toward_mean)
    for row in range(rows):
        centre = _row_sum(_deviations, z, row, 0.0, 1.0) / n if toward_mean else target
        distance = _row_sum(_squared_deviations, z, row, centre, 1 / replicates.sigma)
        factor = james_stein_factor(distance, pull, positive)
        losses[row] = _squared_error(blend, (factor, centre), z, row, replicates.mu, 0)


@_simulation
def simulate_threshold(z: Floats, replicates: Replicates, options: tuple[float, bool], losses: Floats) -> None:
    """Score a fixed threshold. The options are the threshold, and whether it is soft."""
    threshold, soft = options
    for row in range(len(z)):
        if soft:
            losses[row] = _squared_error(soft_threshold, (threshold,), z, row, replicates.mu, 0)
        else:
            losses[row] = _squared_error(hard_threshold, (threshold,), z, row, replicates.mu, 0)


@allocating
def _write_sure_thresholds(z: Floats, sigma: float, thresholds: Floats) -> None:
    thresholds_and_sures = np.empty((len(z), 2))
    sure.search_rows(read_only(z), (sigma, math.inf), thresholds_and_sures)
    for row in range(len(z)):
        thresholds[row] = thresholds_and_sures[row, 0]


@_simulation
def simulate_sure_shrink(z: Floats, replicates: Replicates, options: tuple[()], losses: Floats) -> None:
    """Score the soft threshold that minimises each row's SURE."""
    _write_sure_thresholds(z, replicates.sigma, losses)
    for row in range(len(z)):
        losses[row] = _squared_error(soft_threshold, (losses[row],), z, row, replicates.mu, 0)
