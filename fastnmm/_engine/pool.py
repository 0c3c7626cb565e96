"""One pool of threads, shared by every call, and how many of them a call may use.

numba's own threading layers are not used: one kills a forked child, and another aborts when two threads call at once.
Nor is `concurrent.futures`, which refuses work once the main thread has ended.
"""

import contextlib
import functools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._engine.blocks import CACHE_LINE, aligned
from fastnmm._kernels.cpu import team as teams

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

# Seconds for which a count of the cores is reused. Counting takes a quarter as long as the shortest shared loop.
REMEMBERED = 0.01


class _Threads:
    """Threads that never end, started as they are needed. Each calls `work` with its number."""

    def __init__(self, work: Callable[[int], None]) -> None:
        self.work = work
        self.lock = threading.Lock()
        self.count = 0

    def grow(self, count: int) -> None:
        # Where the system or an exiting interpreter refuses a thread, callers do more of the work themselves.
        with self.lock, contextlib.suppress(RuntimeError):
            while self.count < count:
                threading.Thread(target=self.work, args=(self.count,), name="fastnmm", daemon=True).start()
                self.count += 1


class _Team(_Threads):
    """Threads that never take the GIL, for loops in compiled code."""

    def __init__(self) -> None:
        super().__init__(lambda number: teams.serve(self.address, number + 1, teams.new_lock()))
        self.state = aligned(np.zeros(teams.WORDS + CACHE_LINE, np.int64))
        self.address: int = self.state.ctypes.data


class _Pool:
    """Threads for Python's jobs, and numbered teams. Only tasks that run side by side need more than the first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start with no threads, as a forked child does."""
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.job_threads = _Threads(self._take_jobs)
        self.teams: dict[int, _Team] = {}
        self.default_team = teams.ALONE
        self.default_team_expires = -math.inf

    def _take_jobs(self, number: int) -> None:
        while True:
            self.jobs.get()()


class _Thread(threading.local):
    spare_team: Callable[[], teams.Team] | None = None  # in a task, this returns the threads for its kernels


_pool = _Pool()
_thread = _Thread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


def submit(job: Callable[[], None], copies: int) -> None:
    """Have up to so many threads call `job`, which must not raise. They may come late, or never."""
    _pool.job_threads.grow(copies)
    for _ in range(min(copies, _pool.job_threads.count)):
        _pool.jobs.put(job)


def numbered_team(number: int, threads: int) -> teams.Team:
    """Return a team of so many threads, counting the caller."""
    others = min(threads - 1, teams.MOST_WORKERS)
    if others < 1:
        return teams.ALONE
    own = _pool.teams.get(number) or _pool.teams.setdefault(number, _Team())
    if others > own.count:
        teams.serve(own.address, 0, teams.new_lock())  # compiled here, where a failure can be reported
        own.grow(others)
    return own.address, others


def team(workers: int | None) -> teams.Team:
    """Return the threads for a kernel that shares out its own loop, with `_kernels.cpu.team.share`."""
    if _thread.spare_team and workers != 1:
        return _thread.spare_team()
    if workers is not None:
        return numbered_team(0, thread_count(workers))
    now = time.monotonic()
    if now > _pool.default_team_expires:
        _pool.default_team = numbered_team(0, thread_count(None))
        _pool.default_team_expires = now + REMEMBERED
    return _pool.default_team


def check_workers(workers: Any) -> None:
    if workers is None:
        return
    if isinstance(workers, bool) or not hasattr(workers, "__index__"):
        raise TypeError(f"workers must be an integer or None, not {workers!r}")
    if workers < 1 and workers != -1:
        raise ValueError(f"workers must be positive, or -1 for all cores, not {workers}")


def _quota_of(group: Path) -> float:
    """Return the cores' worth of time that a cgroup may use. Version 2 has one file for that, and version 1 has two."""
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with contextlib.suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdecimal() else math.inf
    return math.inf


@functools.cache
def cpu_quota() -> float:
    """Return the least quota among this process's cgroups and those above them, such as `docker run --cpus` sets."""
    quota = math.inf
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                quota = min(quota, *(_quota_of(CGROUPS / controllers / group) for group in (own, *own.parents)))
    return quota


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def thread_count(workers: int | None) -> int:
    """Return the threads that a call made here and now may use."""
    check_workers(workers)
    if _thread.spare_team:
        return 1
    if workers is not None and workers > 0:
        return int(workers)

    count = usable_cores()
    if workers is None:
        for name in "NUMBA_NUM_THREADS", "OMP_NUM_THREADS":
            cap = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP lists one for each level of nesting
            if cap.isdecimal() and int(cap):
                count = min(count, int(cap))
    return count


@contextlib.contextmanager
def serial(spare_team: Callable[[], teams.Team] = lambda: teams.ALONE) -> Iterator[None]:
    """Keep the calls made inside on this thread, except that their kernels may use the team that a function gives."""
    before = _thread.spare_team
    _thread.spare_team = spare_team
    try:
        yield
    finally:
        _thread.spare_team = before
