"""Sharing out the random stream."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnmm._engine import pool
from fastnmm._engine.blocks import SHORT, Array, Rows, Span, aligned, task_length, tasks
from fastnmm._inputs import checks
from fastnmm._kernels.random import quantile, stream

END = (1 << 63) - (1 << 20)  # positions are signed 64-bit integers, and kernels look a little ahead


@functools.cache
def quantile_table() -> Array:
    size = 4 * quantile.ROWS
    table = aligned(np.zeros(size + 8))[:size].reshape(-1, 4)
    quantile.build_table(table)
    return table


def new_key(rng: Any, draws: int) -> Array:
    """The key of the stream that `rng` names, of which the first `draws` are wanted."""
    if draws > END:
        raise ValueError(f"the stream ends after {END:.3g} draws, and start, size and n reach past that")
    return checks.generator(rng).integers(1 << 64, size=3, dtype=np.uint64)


def fill(out: Array, key: Array, start: int, sigma: float, dtype: np.dtype[Any], workers: int | None) -> Array:
    sink = Rows(out, out.size, dtype)

    def task(span: Span) -> None:
        for block in sink.blocks(span):
            room = sink.room(block)
            stream.normals(key, start + block[0], sigma, room[0], quantile_table())
            sink.write(block, room)

    pool.run(task, tasks(out.size, out.size) if out.size else [], workers)
    return out


def share_out(
    task: Callable[[Any], Any],
    items: Sequence[Any],
    consume: Callable[[Any, Any], Any],
    workers: int | None,
    client: Any,
) -> None:
    """`pool.run`, on a Dask cluster if there is a client."""
    pool.check_workers(workers)
    if client is None:
        pool.run(task, items, workers, consume)
    else:
        from fastnmm._engine.cluster import run_on_cluster

        run_on_cluster(task, items, consume, client)


class _MaximaPlan:
    """Numbered tasks, each some whole rows of draws or a piece of one. They may be too many to list."""

    def __init__(self, rows: int, n: int) -> None:
        # A task makes its highest block twice, which costs little only if the task is long.
        self.length = max(task_length(rows * n), min(n >> 6, 1 << 26))
        self.rows, self.n = rows, n
        self.group, self.pieces = min(max(self.length // n, 1), SHORT), -(-n // self.length)
        self.tasks = range(-(-rows // self.group) * self.pieces)

    def locate(self, task: int) -> tuple[slice, int, int]:
        """The task's rows, the position of its first draw, and its draws in each row."""
        row, skipped = task // self.pieces * self.group, task % self.pieces * self.length
        return slice(row, min(row + self.group, self.rows)), row * self.n + skipped, min(self.length, self.n - skipped)


def _maxima_task(plan: _MaximaPlan, key: Array, absolute: bool, task: int) -> Array:
    rows, start, draws = plan.locate(task)
    peaks = np.empty(rows.stop - rows.start)
    stream.maxima(key, start, draws, absolute, peaks, quantile_table())
    return peaks


def maxima(key: Array, rows: int, n: int, absolute: bool, workers: int | None, client: Any, progress: bool) -> Array:
    plan, result = _MaximaPlan(rows, n), np.full(rows, -math.inf)
    with pool.progress_bar(rows * n, "draws", progress) as advance:

        def consume(task: int, peaks: Array) -> None:
            where, _, draws = plan.locate(task)
            np.maximum(result[where], peaks, out=result[where])
            advance(peaks.size * draws)

        share_out(functools.partial(_maxima_task, plan, key, absolute), plan.tasks, consume, workers, client)
    return result


def reduce_rows(reduction: Callable[[Array], Array], key: Array, rows: int, n: int, workers: int | None) -> Array:
    """One number from each run of n draws, a batch of runs at a time."""
    result, batch = np.empty(rows), max(SHORT // n, 1)

    def task(first: int) -> None:
        part = result[first : first + batch]
        part[:] = reduction(fill(np.empty((part.size, n)), key, first * n, 1.0, result.dtype, 1))

    pool.run(task, range(0, rows, batch), workers)
    return result
