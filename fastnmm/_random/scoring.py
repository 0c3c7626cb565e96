"""Sharing the replicates of a simulation among threads or a cluster. No loss depends on how they are cut."""

import contextlib
import inspect
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba
import numpy as np

from fastnmm._engine import blas, tasks
from fastnmm._inputs.estimators import unwrapped
from fastnmm._random.compiled import CompiledScorer
from fastnmm._random.fused import fused_kernel
from fastnmm._random.replicates import DrawnBatch, Model, block_of, by_blocks, rows_of
from fastnmm._random.scorers import IsWanted, Scorer
from fastnmm._types import Floats

TASKS_A_THREAD = 2  # at least, so that the threads finish together in a small study too
PYTHON_ROWS = 128  # in a task that calls Python for each replicate, so that the progress bar keeps up
COMPILED_VALUES = 1 << 23  # in a task that draws inside the loop, so that Python's share is under 1%
COMPILED_ROWS = 1 << 16  # in any compiled task, which holds their losses
KEPT = 1 << 20  # values that are drawn ahead, for several estimators to share
CLUSTER_TASKS = 8  # at least, unless all the estimators are fused
CLUSTER_ROWS = 1 << 20  # in a task, which sends their losses back

Advance = Callable[[int], object]  # moves the progress bar on by so many replicates

_NUMBA_THREADS = threading.RLock()  # held by a study whose functions must not run on two threads at once


def _in_pieces(numbers: range, rows: int, fewest: int = 1) -> list[range]:
    """Cut replicates into even pieces of at most so many rows. Their number is a multiple of `fewest`, if it can be."""
    length = math.ceil(len(numbers) / fewest / math.ceil(len(numbers) / fewest / rows))
    return [numbers[first : first + length] for first in range(0, len(numbers), length)]


def _pieces(scorer: Scorer, compiled: CompiledScorer | None, numbers: range, threads: int) -> list[range]:
    """Cut replicates into tasks for a scorer, by their size."""
    model = scorer.model
    if scorer.takes_blocks:
        return _blocks(model, numbers)
    if compiled:
        rows = max(COMPILED_VALUES // model.mu.size, 1) if compiled.draws else model.batch_rows
        return _in_pieces(numbers, min(rows, COMPILED_ROWS), TASKS_A_THREAD * threads)
    if scorer.takes_batches:
        return _in_pieces(numbers, model.batch_rows, threads)
    return _in_pieces(numbers, min(PYTHON_ROWS, model.batch_rows), TASKS_A_THREAD * threads)


def _blocks(model: Model, numbers: range) -> list[range]:
    return [piece for _, piece in by_blocks(numbers, model.batch_rows)]


def _has_parallel_loops(function: Any, seen: set[int]) -> bool:
    """Return whether a function is compiled with `parallel=True`, or names one that is, in its module or another."""
    function = unwrapped(function).func
    source = getattr(function, "py_func", function)
    if not inspect.isfunction(source) or id(function) in seen:
        return False
    seen.add(id(function))
    if getattr(function, "targetoptions", {}).get("parallel"):
        return True
    closure, scope, _, _ = inspect.getclosurevars(source)
    named = [*closure.values(), *scope.values()]
    named += [vars(each).get(name) for each in named if inspect.ismodule(each) for name in source.__code__.co_names]
    near = [
        each
        for each in named
        if numba.extending.is_jitted(each) or inspect.getmodule(each) is inspect.getmodule(source)
    ]
    return any(_has_parallel_loops(each, seen) for each in near if callable(each))


def _may_abort(functions: Iterable[Callable[..., Any]]) -> bool:
    """Return whether these may use numba's workqueue layer, which aborts the process if two threads do at once."""
    try:
        return bool(numba.threading_layer() == "workqueue")
    except ValueError:  # the first parallel function to be compiled will choose the layer
        return any(_has_parallel_loops(function, set()) for function in functions)


def _share_out(
    work: Callable[[range, IsWanted], object],
    pieces: Sequence[range],
    workers: int | None,
    is_exclusive: bool,
    advance: Advance = lambda _: None,
) -> None:
    """Do the work on each piece. A task may be long, so it is told to stop after Ctrl-C or an earlier task's error."""
    failures: list[float] = [math.inf]  # the first replicate of each task that has failed

    def task(piece: range) -> None:
        try:
            with tasks.serial():
                work(piece, lambda: piece.start < min(failures))
        except BaseException as error:
            failures.append(piece.start if isinstance(error, Exception) else -1)
            raise

    try:
        with _NUMBA_THREADS if is_exclusive else contextlib.nullcontext():
            tasks.run(task, pieces, 1 if is_exclusive else workers, lambda piece, _: advance(len(piece)))
    finally:
        failures.append(-1)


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
        for scorer, kernel, out in zip(scorers, kernels, scores, strict=True):
            if kernel is not None:
                continue
            if scorer.model.functions or scorer.model.covariance_root is not None or scorer.shares_out_rows:
                sharing.setdefault(scorer.model, []).append((scorer, out))
            else:  # drawing again is as quick as copying
                self._score(scorer, out, self.numbers, None)
        for model, takers in sharing.items():
            with contextlib.nullcontext() if model.covariance_root is None else blas.one_thread():
                self._draw_once(model, takers)
        for kernel, out in zip(kernels, scores, strict=True):
            if kernel is not None:
                kernel.run(self.numbers, out, self.advance, self.workers)

    def _threads(self, model: Model, python_functions: Sequence[Callable[..., Any]]) -> tuple[int, bool]:
        """Return the threads for some work, and whether it must run alone. A user's Python gets none by default."""
        stays_here = model.device is not None or (self.workers is None and python_functions)
        is_exclusive = bool(python_functions) and _may_abort(python_functions)
        return 1 if stays_here else tasks.thread_count(self.workers), is_exclusive

    def _draw_once(self, model: Model, takers: Sequence[tuple[Scorer, Floats]]) -> None:
        """Draw in rounds, and have each scorer take each round. So compiled code has every core where draws cannot."""
        threads, is_exclusive = self._threads(model, [each.function for each in model.functions.values()])
        rows = max(KEPT // model.mu.size, model.batch_rows, tasks.thread_count(self.workers))
        room = model.empty(self.numbers[:rows])
        first = self.numbers.start
        while first < self.numbers.stop:
            numbers = range(first, min(block_of(first + rows, model.batch_rows).start, self.numbers.stop))
            kept = room.part(room.numbers[: len(numbers)])._replace(numbers=numbers)
            if model.draws_blocks or model.device is not None:
                pieces = _blocks(model, numbers)
            else:
                pieces = _in_pieces(numbers, PYTHON_ROWS if model.functions else model.batch_rows, threads)
            _share_out(lambda piece, _, kept=kept: model.draw(piece, kept), pieces, threads, is_exclusive)  # type: ignore[misc]
            for scorer, out in takers:
                self._score(scorer, out, numbers, kept, is_last=scorer is takers[-1][0])
            first = numbers.stop

    def _score(
        self, scorer: Scorer, out: Floats, numbers: range, kept: DrawnBatch | None, is_last: bool = False
    ) -> None:
        """Write the losses of some replicates, which are drawn unless they have been `kept`."""
        model = scorer.model
        compiled = CompiledScorer.of(scorer)
        threads, is_exclusive = self._threads(model, [] if compiled else scorer.python_functions)

        def work(piece: range, is_wanted: IsWanted, **options: Any) -> None:
            if kept is None:
                losses = (compiled or scorer).simulate(piece, is_wanted)
            else:
                batch = kept.part(piece)
                own = batch if is_last else batch._replace(z=batch.z.copy())  # since the estimator may overwrite it
                losses = (compiled or scorer).score(own, is_wanted, **options)
            out[:, rows_of(piece, self.numbers)] = losses

        if scorer.shares_out_rows and not compiled:
            work(numbers, lambda: True, workers=self.workers)
            self.advance(len(numbers))
        else:
            _share_out(work, _pieces(scorer, compiled, numbers, threads), threads, is_exclusive, self.advance)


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
        pieces = _in_pieces(numbers, min(kernels[0].rows, CLUSTER_ROWS))
    elif scorers[0].model.draws_blocks or any(scorer.takes_blocks for scorer in scorers):
        pieces = _blocks(scorers[0].model, numbers)
    else:
        pieces = _in_pieces(numbers, scorers[0].model.batch_rows, CLUSTER_TASKS)
    tasks.share_out(task, pieces, record, workers, client)
