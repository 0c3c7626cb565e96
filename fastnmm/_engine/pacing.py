"""Sharing out work whose cost is not known beforehand, such as calls of a user's function, by timing it as it goes."""

import math
import time
from collections.abc import Callable, Iterator

from fastnmm._engine import tasks

TASK_SECONDS = 0.005  # long enough that Python's share is small, and short enough for Ctrl-C
ROUND_SECONDS = 0.25  # at the end of a round, threads wait for the last task
ITEMS_FOR_A_THREAD = 16  # in a full round of slow items, so that this wait is short beside the round
GROWTH = 64  # a round has at most so many times the items that have been timed
RACING_GROWTH = 4  # the same where it may be run the slower way
WORTHWHILE = 0.9  # of the time on one thread, which several must beat: a near tie may be luck
TRIAL_SHARE = 0.02  # of the time, which may be lost in trying the slower way again


def in_pieces(items: range, length: int) -> Iterator[range]:
    """Yield consecutive pieces of this length, of which the last may be shorter."""
    return (items[start : start + length] for start in range(0, len(items), length))


class Pacer:
    """Runs work in rounds, each cut into tasks by what the earlier ones took. The result must not depend on the cuts.

    Python code that makes many small calls is slower on several threads than on one, since they queue for the GIL, and
    only timing can tell. So such code is timed both ways, and runs the quicker way but for a short trial now and then.
    """

    def __init__(self, workers: int | None, calls_python: bool) -> None:
        self.threads = tasks.thread_count(workers)
        self.may_race = calls_python and self.threads > 1
        self.growth = RACING_GROWTH if self.may_race else GROWTH
        self.seconds = {self.threads: ROUND_SECONDS}  # that an item took, on each number of threads that was tried
        self.done = 0
        self.trial_credit = 0.0  # seconds

    def run(self, work: Callable[[range], None], items: range) -> None:
        """Call `work` on pieces that between them hold each item once. Calls from within it run serially."""
        while items:
            threads_pay = self.seconds[self.threads] < WORTHWHILE * self.seconds.get(1, math.inf)
            quickest = self.threads if threads_pay else 1
            cost = self.seconds[quickest]
            is_trial = self.may_race and self.done > 0 and self.trial_credit >= 0 and len(items) > 2 * self.threads
            if is_trial:
                threads = self.threads if quickest == 1 else 1
                count = min(int(TASK_SECONDS / cost), self.done // 4) // quickest
            else:
                threads = quickest
                count = min(max(int(ROUND_SECONDS / cost), ITEMS_FOR_A_THREAD * threads), self.growth * self.done)

            taken = items[: max(count, threads)]
            items = items[len(taken) :]
            elapsed = self._time_round(work, taken, threads, cost)
            self.seconds[threads] = elapsed / len(taken)
            if is_trial:
                self.trial_credit -= max(elapsed - cost * len(taken), 0)
            elif self.done:  # the first round may have waited for an import or a compilation
                self.trial_credit = min(self.trial_credit + TRIAL_SHARE * elapsed, 0)
            self.done += len(taken)

    @staticmethod
    def _time_round(work: Callable[[range], None], items: range, threads: int, cost: float) -> float:
        pieces = threads * math.ceil(len(items) * cost / TASK_SECONDS)

        def task(piece: range) -> None:
            with tasks.serial():
                work(piece)

        started = time.perf_counter()
        tasks.run(task, list(in_pieces(items, math.ceil(len(items) / pieces))), threads)
        return time.perf_counter() - started
