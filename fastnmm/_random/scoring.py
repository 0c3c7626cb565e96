"""Sharing the replicates of a simulation among threads or a cluster, for estimators that are not fused."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import numpy as np

from fastnmm._engine import blas, gpu, tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._engine.pacing import Pacer, in_pieces
from fastnmm._engine.vectors import vectors_of
from fastnmm._kernels.formulas.shrinkage import squared_deviation
from fastnmm._random.compiled import CompiledScorer
from fastnmm._random.replicates import DrawnBatch, Model, require_finite_rows
from fastnmm._random.scorers import Scorer
from fastnmm._types import Floats

BATCH = SHORT  # values drawn at a time: few enough for the cache, and enough that Python's share is small
BATCH_ON_GPU = 1 << 23
FEWEST_BATCHES = 8  # so that a small study can be shared out too
KEPT = 1 << 20  # values that are drawn ahead, for the scorers that share out their own rows

RecordLosses = Callable[
    [int, int, Floats], None
]  # takes an estimator's place, a first replicate, and the losses from there


def _pacer(workers: int | None, calls_users_python: bool) -> Pacer:
    """Return a pacer that keeps a user's Python on the calling thread, where it is safe, unless told otherwise."""
    return Pacer(1 if workers is None and calls_users_python else workers, calls_users_python)


class Scoring:
    """The simulation of any estimators on the same draws. Each is known by its place in the results."""

    def __init__(self, model: Model, scorers: Mapping[int, Scorer], replicates: int) -> None:
        self.model = model
        self.scorers = {place: CompiledScorer.of(scorer, model) or scorer for place, scorer in scorers.items()}
        self.numbers = range(replicates)
        self.batch_rows = max(min(BATCH // model.mu.size, -(-replicates // FEWEST_BATCHES)), 1)

    def run(self, record: RecordLosses, workers: int | None, client: object) -> None:
        """Pass all the losses to `record`, in any order and from any thread."""

        def record_all(numbers: range, scores: dict[int, Floats]) -> None:
            for place, losses in scores.items():
                record(place, numbers.start, losses)

        is_correlated = self.model.covariance_root is not None
        with blas.one_thread() if is_correlated else contextlib.nullcontext():
            if client is not None:
                batches = list(in_pieces(self.numbers, self.batch_rows))
                tasks.share_out(self._score_all, batches, record_all, workers, client)
            elif is_correlated or self.model.functions:
                later = [place for place, scorer in self.scorers.items() if not scorer.takes_batches]
                self._draw_once(list(self.scorers), later, record, workers)
            else:  # drawing again is as quick as copying
                for place in self.scorers:
                    self._draw_for_one(place, record, workers)

    def _score_all(self, numbers: range) -> dict[int, Floats]:
        batch = self.model.draw(numbers)
        return {place: scorer.score(batch.with_own_data()) for place, scorer in self.scorers.items()}

    def _draw_for_one(self, place: int, record: RecordLosses, workers: int | None) -> None:
        scorer = self.scorers[place]
        if isinstance(scorer, CompiledScorer) and scorer.draws:
            Pacer(workers, False).run(lambda piece: record(place, piece.start, scorer.simulate(piece)), self.numbers)
        else:
            self._draw_once([place], [], record, workers)

    def _draw_once(self, places: list[int], later: list[int], record: RecordLosses, workers: int | None) -> None:
        """Score each batch as it is drawn, or else keep it for those that come `later`.

        Those get a pacer each, so that compiled code has every core and short tasks even where the draws cannot.
        """
        whole = {place: scorer for place in places if (scorer := self.scorers[place]).shares_out_rows}
        pacers = {each: _pacer(workers, self.scorers[each].calls_users_python) for each in later if each not in whole}
        now = {place: self.scorers[place] for place in places if place not in pacers and place not in whole}
        drawing = _pacer(workers, bool(self.model.functions) or any(each.calls_users_python for each in now.values()))

        # A matrix product rounds the rows at its edges differently, so where there may be one, batches are never cut.
        gives_users_batches = any(each.calls_users_python and each.takes_batches for each in now.values())
        step = self.batch_rows if gives_users_batches or self.model.covariance_root is not None else 1

        def draw(kept: DrawnBatch | None, piece: range) -> None:
            for numbers in in_pieces(self.numbers[piece.start : piece.stop], self.batch_rows):
                batch = self.model.draw(numbers, kept)
                for place, scorer in now.items():
                    record(place, numbers.start, scorer.score(batch.with_own_data() if len(places) > 1 else batch))

        def score(kept: DrawnBatch, place: int, piece: range) -> None:
            for numbers in in_pieces(piece, self.batch_rows):
                record(place, numbers.start, self.scorers[place].score(kept.part(numbers).with_own_data()))

        if not (whole or pacers):
            drawing.run(functools.partial(draw, None), self.numbers[::step])
            return

        batches = max([KEPT // (self.batch_rows * self.model.mu.size), 1, *(each.threads for each in pacers.values())])
        for numbers in in_pieces(self.numbers, batches * self.batch_rows):
            kept = self.model.empty(numbers)
            drawing.run(functools.partial(draw, kept), numbers[::step])
            for place, pacer in pacers.items():
                pacer.run(functools.partial(score, kept, place), numbers)
            for place, scorer in whole.items():
                record(place, numbers.start, scorer.score(kept.with_own_data(), workers))


def score_on_gpu(
    model: Model, scorer: Scorer, replicates: int, record: Callable[[int, Floats], None], client: object, device: int
) -> None:
    """Pass each batch's first replicate and its squared errors to `record`. The estimator gets rows on the GPU."""
    rows = max(BATCH_ON_GPU // model.mu.size, 1)

    def score(first: int) -> Floats:
        batch = model.draw_on_gpu(range(first, min(first + rows, replicates)))
        estimates = scorer.estimator.estimate_rows(batch.z, batch.sigma)
        errors = vectors_of(gpu.beside(batch.z, estimates) - batch.mu, 1, None)
        if not np.isfinite(errors.array).all():
            require_finite_rows(estimates, scorer.estimator.name, batch.numbers)
        return np.reshape(errors.total(squared_deviation, 0.0, 1.0), (1, -1))

    tasks.share_out(score, range(0, replicates, rows), record, None, client, device)
