"""One pool of Python threads, shared by every call.

numba's own threading layers are not used: one kills a forked child, and another aborts when two threads call at once.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Shared:
    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.lock, self.size = threading.Lock(), 1
        self.executor = ThreadPoolExecutor(1, "fastnmm")

    def submit(self, work: Callable[[], None], copies: int) -> list[Future[None]]:
        with self.lock:
            if copies > self.size:
                self.executor.shutdown(wait=False)
                self.executor, self.size = ThreadPoolExecutor(copies, "fastnmm"), copies
            return [self.executor.submit(work) for _ in range(copies)]


class _Thread(threading.local):
    in_task = False


_shared, _thread = _Shared(), _Thread()


def check_workers(workers: Any) -> None:
    if workers is None:
        return
    if isinstance(workers, bool) or not hasattr(workers, "__index__"):
        raise TypeError(f"workers must be an integer or None, not {workers!r}")
    if workers < 1 and workers != -1:
        raise ValueError(f"workers must be positive, or -1 for all cores, not {workers}")


def thread_count(workers: int | None) -> int:
    """The threads that a call made here and now may use."""
    check_workers(workers)
    if _thread.in_task:
        return 1
    if workers is not None and workers > 0:
        return int(workers)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if workers == -1:
        return cores
    caps = (os.environ.get(name, "").split(",")[0].strip() for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"))
    return min([cores, *(int(cap) for cap in caps if cap.isdecimal() and int(cap))])


@contextlib.contextmanager
def serial() -> Iterator[None]:
    """Keep the calls made inside on this thread."""
    before, _thread.in_task = _thread.in_task, True
    try:
        yield
    finally:
        _thread.in_task = before


class _Job(Generic[Item, Result]):
    """Tasks that threads take one by one, and whose results are consumed in order."""

    def __init__(self, task: Callable[[Item], Result], items: Sequence[Item], consume: Callable[[Item, Result], Any]):
        self.task, self.items, self.consume = task, items, consume
        self.lock = threading.Lock()
        self.taken = self.consumed = 0
        self.waiting: dict[int, Result] = {}
        self.errors: dict[int, BaseException] = {}

    def work(self) -> None:
        index = -1
        try:
            with serial():
                while not self.errors:
                    with self.lock:
                        index, self.taken = self.taken, self.taken + 1
                    if index >= len(self.items):
                        return
                    self.finish(index, self.task(self.items[index]))
        except BaseException as error:
            self.errors[index if isinstance(error, Exception) else -1] = error

    def finish(self, index: int, result: Result) -> None:
        with self.lock:
            self.waiting[index] = result
            while self.consumed in self.waiting:
                self.consume(self.items[self.consumed], self.waiting.pop(self.consumed))
                self.consumed += 1


def _ignore(item: Any, result: Any) -> None:
    pass


def run(
    task: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int | None,
    consume: Callable[[Item, Result], Any] = _ignore,
) -> None:
    """Run `task` on each item, and pass each item and its result to `consume`, in order and one at a time.

    The caller works too, so a busy pool cannot block it, and Ctrl-C reaches it between tasks. Calls from within a task
    run serially, unless it is the only one. After a failure the earliest task's error is raised.
    """
    if len(items) == 1:
        check_workers(workers)
        consume(items[0], task(items[0]))
        return
    job, helpers = _Job(task, items, consume), []
    try:
        helpers = _shared.submit(job.work, min(thread_count(workers), len(items)) - 1)
        job.work()
    finally:
        job.taken = len(items)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    if job.errors:
        raise job.errors[min(job.errors)]


def collect(task: Callable[[Item], Result], items: Sequence[Item], workers: int | None) -> list[Result]:
    results: list[Result] = []
    run(task, items, workers, lambda _, result: results.append(result))
    return results


@contextlib.contextmanager
def borrowed(spare: list[Result], make: Callable[[], Result]) -> Iterator[Result]:
    """Lends a task a workspace that no other is using, so that there are no more of them than threads."""
    try:
        workspace = spare.pop()
    except IndexError:
        workspace = make()
    yield workspace
    spare.append(workspace)


@contextlib.contextmanager
def progress_bar(total: int, unit: str, shown: bool) -> Iterator[Callable[[int], Any]]:
    """Yields a function that advances the bar."""
    if not shown:
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=f" {unit}", unit_scale=True, leave=False) as bar:
        yield bar.update
