"""Running a list of tasks on the pool or on a cluster, with their results consumed in order."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from fastnmm._engine import gpu, pool
from fastnmm._engine.blocks import SHORT, is_plain, single_row
from fastnmm._engine.pool import check_workers as check_workers
from fastnmm._engine.pool import serial as serial
from fastnmm._engine.pool import team as team
from fastnmm._engine.pool import thread_count as thread_count
from fastnmm._kernels.cpu import loops
from fastnmm._kernels.cpu.team import ALONE, Team
from fastnmm._types import Array

Item = TypeVar("Item")
Result = TypeVar("Result")

INTERRUPTED = -1  # sorts before every task's number, so that Ctrl-C is the error that is raised

WORTH_A_TEAM = 1 << 16  # elements, which take about as long as waking a thread
BATCHES_A_THREAD = 8  # on a cluster: enough that its threads finish together
LONGEST_BATCH = 64  # tasks, which is about a second of work


class _OpenJob:
    """Lets threads join a job until it is closed. One that comes later finds nothing, and keeps no data alive."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work: Callable[[], None] | None = work
        self.running = 0
        # `with` takes the lock itself: Ctrl-C within the condition's Python methods could leave it held for good.
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)

    def join(self) -> None:
        with self.lock:
            work = self.work
            if work is None:
                return
            self.running += 1
        work()
        del work
        with self.lock:
            self.running -= 1
            self.changed.notify()

    def close(self) -> None:
        with self.lock:
            self.work = None
            self.changed.wait_for(lambda: not self.running)


def run(
    task: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int | None,
    consume: Callable[[Item, Result], Any] = lambda item, result: None,
) -> None:
    """Run `task` on each item, and pass each item and its result to `consume`, in order and one at a time.

    The caller works too, so a busy pool cannot block it, and Ctrl-C reaches it between tasks. Calls from within a task
    run serially, unless it is the only one, but their kernels share any threads that have no task left to do. After a
    failure the earliest task's error is raised.
    """
    if len(items) == 1:
        check_workers(workers)
        consume(items[0], task(items[0]))
        return

    threads = thread_count(workers)
    lock = threading.Lock()
    taken = consumed = 0
    unconsumed: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        nonlocal taken, consumed
        index = INTERRUPTED

        def spare_team() -> Team:
            # Teams are numbered from the last task back, and team k never needs over one thread in k + 1.
            later = len(items) - 1 - index
            unfinished = len(items) - consumed - len(unconsumed)
            return pool.numbered_team(later, threads // max(unfinished, later + 1))

        try:
            with serial(spare_team):
                while not errors:
                    with lock:
                        index = taken
                        taken += 1
                    if index >= len(items):
                        return
                    unconsumed[index] = task(items[index])
                    with lock:
                        while consumed in unconsumed:
                            consume(items[consumed], unconsumed.pop(consumed))
                            consumed += 1
        except BaseException as error:
            errors[index if isinstance(error, Exception) else INTERRUPTED] = error

    opened = _OpenJob(work)
    try:
        pool.submit(opened.join, min(threads, len(items)) - 1)
        work()
    finally:
        taken = len(items)
        opened.close()
    if errors:
        raise errors[min(errors)]


def collect(task: Callable[[Item], Result], items: Sequence[Item], workers: int | None) -> list[Result]:
    results: list[Result] = []
    run(task, items, workers, lambda _, result: results.append(result))
    return results


def extremes(array: Array, workers: int | None) -> tuple[float, float]:
    """Return the least and the greatest of some values, or NaN for both."""
    if not is_plain(array) or array.size <= SHORT:
        return float(array.min()), float(array.max())
    found = np.empty((min(array.size // loops.SHORTEST_PART, loops.PARTS), 2))
    loops.extremes(single_row(array), found, team(workers))
    return float(found.min()), float(found.max())


def team_for(size: int, workers: int | None) -> Team:
    """Return the threads for a kernel that goes through so many elements."""
    return ALONE if size < WORTH_A_TEAM else team(workers)


def _run_serially(task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    with serial():
        return [task(item) for item in items]


def _run_on_cluster(
    task: Callable[[Item], Result], items: Sequence[Item], consume: Callable[[Item, Result], Any], client: Any
) -> None:
    if not (hasattr(client, "nthreads") and hasattr(client, "map")):
        raise TypeError(f"client must be a distributed.Client, not {type(client).__name__}")
    cluster_threads = max(sum(client.nthreads().values()), 1)
    length = min(max(len(items) // (BATCHES_A_THREAD * cluster_threads), 1), LONGEST_BATCH)
    batches = [items[start : start + length] for start in range(0, len(items), length)]

    futures = [client.submit(functools.partial(_run_serially, task, batch), pure=False) for batch in batches]
    try:
        for batch, future in zip(batches, futures, strict=True):
            for item, result in zip(batch, future.result(), strict=True):
                consume(item, result)
    finally:
        client.cancel(futures)


def thread_count_on(device: gpu.Device, workers: int | None) -> int:
    """Return how many threads `share_out` has for tasks that use a device. Those of a GPU run in turn."""
    threads = thread_count(workers)
    return threads if device is None else 1


def share_out(
    task: Callable[[Item], Result],
    items: Sequence[Item],
    consume: Callable[[Item, Result], Any],
    workers: int | None,
    client: Any,
    device: gpu.Device = None,
) -> None:
    """Do what `run` does: on a cluster if `client` is a `distributed.Client`, and in turn if the tasks use a GPU."""
    check_workers(workers)
    if client is None:
        with gpu.using(device):
            run(task, items, thread_count_on(device, workers), consume)
    else:
        gpu.require_cpu(device, "give a client or a GPU as the device, not both")
        _run_on_cluster(task, items, consume, client)


@contextlib.contextmanager
def borrowed(spare: list[Result], make: Callable[[], Result]) -> Iterator[Result]:
    """Lend a task a workspace that no other is using, so that there are no more of them than threads."""
    try:
        workspace = spare.pop()
    except IndexError:
        workspace = make()
    yield workspace
    spare.append(workspace)


@contextlib.contextmanager
def progress_bar(total: int, unit: str, shown: bool) -> Iterator[Callable[[int], Any]]:
    """Yield a function that advances the bar."""
    if not shown:
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=f" {unit}", unit_scale=True, leave=False) as bar:
        yield bar.update
