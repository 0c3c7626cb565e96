"""The total squared error of estimates of mu, with the same functions as the CPU's `losses`.

A sum over a replicate draws it again, which is quicker on a GPU than storing it. Only the losses go to the host.
"""

import functools
import math
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Constants, Formula, Kernel
from fastnmm._kernels.cuda import loops, rows, runtime, stream
from fastnmm._kernels.cuda.loops import Operands, Reader
from fastnmm._kernels.cuda.runtime import cuda, launch
from fastnmm._kernels.cuda.stream import BUSY_ROWS, COLUMNS, advance, draw, generators, load_busy_rows, seek
from fastnmm._kernels.formulas import shrinkage
from fastnmm._kernels.formulas.primitives import product
from fastnmm._kernels.formulas.shrinkage import blend, deviation, james_stein_factor, squared_deviation
from fastnmm._kernels.formulas.stream import BLOCK, LANES, Replicates
from fastnmm._kernels.formulas.thresholds import hard_threshold, soft_threshold
from fastnmm._types import Array, Floats

TASK = 1 << 31  # values in a call
TASK_ROWS = 1 << 20  # in a call, at most: each has 128 bytes of partial sums
SEARCHED = 1 << 24  # values that are stored at a time for a search


def add_means(z: Array, mu: Array) -> None:
    """Add to each row of `z` its row of `mu`, which may have just one."""
    z += mu


def squared_errors(estimates: Array, mu: Array, losses: Floats) -> None:
    """Write the squared distance of each row of `estimates` from its row of `mu`, which may have just one."""
    loops.row_sums(squared_deviation, estimates - mu, (0.0, 1.0)).get(out=losses)  # type: ignore[attr-defined]


@functools.cache
def _partial_sums_kernel(formula: Formula, read: Reader, is_estimate: bool) -> Kernel:
    def add_draws(
        key: Array, table: Array, mu: Array, sigma: float, start: int, operands: Operands, sums: Array
    ) -> None:
        busy = cuda.shared.array((COLUMNS, BUSY_ROWS), np.float64)
        load_busy_rows(table, busy)
        n = mu.size
        state, index, stop = seek(key, start, n * sums.shape[1])
        while index < stop:
            replicate = index // n
            first = replicate * n
            values = read(operands, replicate)
            terms = 0.0
            steps = -((index - min(first + n, stop)) // LANES)
            for step in range(np.int32(steps)):
                state, word = advance(state)
                mean = mu[np.uint64(index - first + step * LANES)]
                term = formula(product(sigma, draw(word, table, busy)) + mean, *values)
                terms += squared_deviation(term, mean, 1.0) if is_estimate else term
            index += steps * LANES
            # Each generator that a replicate draws on has a place of its own, so no sum depends on timing.
            sums[cuda.grid(1) - (start % BLOCK + first) // BLOCK * LANES, replicate] = terms

    return add_draws


@functools.cache
def _totals_kernel(finish: Formula) -> Kernel:
    def add_partial_sums(sums: Array, constants: Constants, out: Array) -> None:
        replicate = cuda.grid(1)
        if replicate < out.size:
            total = 0.0
            for place in range(sums.shape[0]):
                total += sums[place, replicate]
            out[replicate] = finish(total, *constants)

    return add_partial_sums


def _divided(total: float, divisor: float) -> float:
    return total / divisor


def _sums(
    replicates: Replicates,
    count: int,
    formula: Formula,
    operands: Operands,
    finish: Formula | None = None,
    constants: Constants = (1.0,),
) -> Any:
    """Return `finish` of each replicate's sum of a formula, or else the total squared error of it as an estimate."""
    key, table, mu, sigma, first = replicates
    start = first * mu.size
    read, served = loops.served(operands, count)
    sums, out = runtime.cupy().zeros((generators(BLOCK - 1, mu.size), count)), runtime.cupy().empty(count)
    kernel = _partial_sums_kernel(formula, read, finish is None)
    launch(
        kernel, generators(start, count * mu.size), tuple(key), stream.resident(table), mu, sigma, start, served, sums
    )
    launch(_totals_kernel(finish or _divided), count, sums, constants, out)
    return out


def simulate_james_stein(
    replicates: Replicates, options: tuple[float, bool, bool], losses: Floats, team: object
) -> None:
    """Score James–Stein. The options are the target, whether each row's mean replaces it, and `positive`."""
    target, toward_mean, positive = options
    n = replicates.mu.size
    pull = shrinkage.james_stein_pull(n, toward_mean)
    sums = functools.partial(_sums, replicates._replace(mu=runtime.cupy().asarray(replicates.mu)), losses.size)
    centre = sums(deviation, (0.0, 1.0), _divided, (float(n),)) if toward_mean else target
    factor = sums(squared_deviation, (centre, 1 / replicates.sigma), james_stein_factor, (pull, positive))
    sums(blend, (factor, centre)).get(out=losses)


def simulate_threshold(replicates: Replicates, options: tuple[float, bool], losses: Floats, team: object) -> None:
    """Score a fixed threshold. The options are the threshold, and whether it is soft."""
    threshold, soft = options
    _sums(replicates, losses.size, soft_threshold if soft else hard_threshold, (threshold,)).get(out=losses)


def simulate_sure_shrink(replicates: Replicates, options: tuple[()], losses: Floats, team: object) -> None:
    """Score the soft threshold that minimises each row's SURE."""
    replicates = replicates._replace(mu=runtime.cupy().asarray(replicates.mu))
    count = losses.size
    key, table, mu, sigma, first = replicates
    thresholds_and_sures = runtime.cupy().empty((count, 2))
    room = runtime.cupy().empty((min(max(SEARCHED // mu.size, 1), count), mu.size))
    for done in range(0, count, len(room)):
        z = room[: count - done]
        stream.normals(key, (first + done) * mu.size, sigma, table, z.reshape(-1))
        z += mu
        rows.best_thresholds(z, (sigma, math.inf), thresholds_and_sures[done : done + len(z)])
    _sums(replicates, count, soft_threshold, (thresholds_and_sures[:, 0].copy(),)).get(out=losses)
