"""Sharing the replicates of a simulation among threads or a cluster. No loss depends on how they are cut."""

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from fastnmm._engine import blas, tasks
from fastnmm._inputs.estimators import unwrapped
from fastnmm._random.compiled import compiled
from fastnmm._random.replicates import DrawnBatch, Model, block_of, in_pieces, rows_of
from fastnmm._random.scorers import PYTHON_ROWS, IsWanted, Scorer, fused_kernel
from fastnmm._types import Floats

KEPT = 1 << 20  # values that are drawn ahead, for several estimators to share
CLUSTER_TASKS = 8  # at least, unless all the estimators are fused
CLUSTER_ROWS = 1 << 20  # in a task, which sends their losses back

Advance = Callable[[int], object]  # moves the progress bar on by so many replicates

_NUMBA_THREADS = threading.RLock()  # held by a study whose functions must not run on two threads at once


def _has_parallel_loops(function: Any, seen: set[int]) -> bool:
    """Return whether a function is compiled with `parallel=True`, or leads to one by the names that it uses."""
    function = unwrapped(function).func
    if getattr(function, "targetoptions", {}).get("parallel"):
        return True
    source = getattr(function, "py_func", getattr(function, "__func__", function))
    if not inspect.isfunction(source) or id(source) in seen:
        return False
    seen.add(id(source))
    names = source.__code__.co_names
    named = [source.__globals__.get(name) for name in names]
    with contextlib.suppress(ValueError):  # a variable of a closure may not have been set yet
        named += [cell.cell_contents for cell in source.__closure__ or ()]
    named += [vars(each).get(name) for each in named if inspect.ismodule(each) for name in names]
    followed = [each for each in named if is_jitted(each) or getattr(each, "__module__", "") == source.__module__]
    return any(_has_parallel_loops(each, seen) for each in followed if callable(each))


def _may_abort(functions: Iterable[Callable[..., Any]]) -> bool:
    """Return whether these may use numba's workqueue layer, which aborts the process if two threads do at once."""
    try:
        return bool(numba.threading_layer() == "workqueue")
    except ValueError:  # the first parallel function to be compiled will choose the layer
        return any(_has_parallel_loops(function, set()) for function in functions)


class _Run:
    """One run of some replicates on this machine."""

    def __init__(self, numbers: range, advance: Advance, workers: int | None) -> None:
        self.numbers = numbers
        self.advance = advance
        self.workers = workers

    def fill(self, scores: Floats, scorers: Sequence[Scorer]) -> None:
        """Write the losses of each scorer. Those of the fused kernels come last, since they cannot fail."""
        kernels = [fused_kernel(scorer) for scorer in scorers]
        sharing: dict[Model, list[tuple[Scorer, Floats]]] = {}
        for plain, kernel, out in zip(scorers, kernels, scores, strict=True):
            if kernel is not None:
                continue
            scorer = compiled(plain)
            if scorer.model.functions or scorer.model.covariance_root is not None or scorer.shares_out_rows:
                sharing.setdefault(scorer.model, []).append((scorer, out))
            else:  # drawing again is as quick as copying
                self._score(scorer, out)
        for model, takers in sharing.items():
            with contextlib.nullcontext() if model.covariance_root is None else blas.one_thread():
                self._draw_once(model, takers)
        for kernel, out in zip(kernels, scores, strict=True):
            if kernel is not None:
                kernel.run(self.numbers, out, self.advance, self.workers)

    def _share_out(
        self,
        work: Callable[[range, IsWanted], object],
        cut: Callable[[int], Sequence[range]],
        model: Model,
        python_functions: Sequence[Callable[..., Any]],
        advance: Advance,
    ) -> None:
        """Do the work on each piece that `cut(threads)` returns. A user's Python gets threads only if asked.

        A task may be long, so it is told to stop after Ctrl-C or an earlier task's error.
        """
        is_exclusive = python_functions and _may_abort(python_functions)
        stays_here = is_exclusive or model.device is not None or (python_functions and self.workers is None)
        threads = 1 if stays_here else tasks.thread_count(self.workers)
        failures = [math.inf]  # the first replicate of each task that has failed

        def task(piece: range) -> None:
            try:
                with tasks.serial():
                    work(piece, lambda: piece.start < min(failures))
            except BaseException as error:
                failures.append(piece.start if isinstance(error, Exception) else -1)
                raise

        try:
            with _NUMBA_THREADS if is_exclusive else contextlib.nullcontext():
                tasks.run(task, cut(threads), threads, lambda piece, _: advance(len(piece)))
        finally:
            failures.append(-1)

    def _draw_once(self, model: Model, takers: Sequence[tuple[Scorer, Floats]]) -> None:
        """Draw in rounds, and have each scorer take each round. So compiled code has every core where draws cannot."""
        rows = max(KEPT // model.mu.size, model.batch_rows, tasks.thread_count(self.workers))
        room = model.empty(self.numbers[:rows])
        first = self.numbers.start
        while first < self.numbers.stop:
            numbers = range(first, min(block_of(first + rows, model.batch_rows).start, self.numbers.stop))
            kept = room.part(room.numbers[: len(numbers)])._replace(numbers=numbers)
            self._draw(model, kept)
            for scorer, out in takers:
                self._score(scorer, out, kept, is_last=scorer is takers[-1][0])
            first = numbers.stop

    def _draw(self, model: Model, kept: DrawnBatch) -> None:
        def cut(threads: int) -> list[range]:
            if model.draws_blocks or model.device is not None:
                return model.batches(kept.numbers)
            return in_pieces(kept.numbers, PYTHON_ROWS if model.functions else model.batch_rows, threads)

        functions = [each.function for each in model.functions.values()]
        self._share_out(lambda piece, _: model.draw(piece, kept), cut, model, functions, lambda _: None)

    def _score(self, scorer: Scorer, out: Floats, kept: DrawnBatch | None = None, is_last: bool = False) -> None:
        """Write the losses of the replicates that have been `kept`, or else draw and score them all."""

        def work(piece: range, is_wanted: IsWanted, **options: Any) -> None:
            if kept is None:
                losses = scorer.simulate(piece, is_wanted)
            else:
                batch = kept.part(piece)
                own = batch if is_last else batch._replace(z=batch.z.copy())  # since the estimator may overwrite it
                losses = scorer.score(own, is_wanted, **options)
            out[:, rows_of(piece, self.numbers)] = losses

        numbers = self.numbers if kept is None else kept.numbers
        if scorer.shares_out_rows:
            work(numbers, lambda: True, workers=self.workers)
            self.advance(len(numbers))
        else:
            cut = functools.partial(scorer.pieces, numbers)
            self._share_out(work, cut, scorer.model, scorer.python_functions, self.advance)


def fill(
    scores: Floats, scorers: Sequence[Scorer], numbers: range, advance: Advance, workers: int | None, client: object
) -> None:
    """Fill `scores`, which is indexed by estimator, loss and replicate."""
    if client is None:
        _Run(numbers, advance, workers).fill(scores, scorers)
        return
    shape = scores.shape[:2]

    def task(piece: range) -> Floats:
        losses = np.empty((*shape, len(piece)))
        _Run(piece, lambda _: None, 1).fill(losses, scorers)
        return losses

    def record(piece: range, losses: Floats) -> None:
        scores[..., rows_of(piece, numbers)] = losses
        advance(len(scorers) * len(piece))

    kernels = [fused_kernel(scorer) for scorer in scorers]
    if kernels[0] and all(kernels):
        pieces = in_pieces(numbers, min(kernels[0].rows, CLUSTER_ROWS))
    elif scorers[0].model.draws_blocks or any(scorer.takes_blocks for scorer in scorers):
        pieces = scorers[0].model.batches(numbers)
    else:
        pieces = in_pieces(numbers, scorers[0].model.batch_rows, CLUSTER_TASKS)
    tasks.share_out(task, pieces, record, workers, client)
