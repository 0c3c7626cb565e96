"""Sharing a loop among threads, without Python or the GIL.

The caller writes its loop into the team's shared state, wakes the workers that are asleep, and starts. Workers spend
their lives in `serve`. Each thread has a range of the indices, so that it streams through memory of its own, and finds
that in its cache at the next call. When it has finished, it steals what is left of the others'. The caller returns
once all who joined have finished, so a late worker costs it nothing. If the team is in use it works alone: the cores
are busy.
"""

from collections.abc import Callable
from typing import Any

from fastnmm._kernels.compiler import helper, kernel, leaf_helper
from fastnmm._kernels.cpu.atomics import (
    acquire,
    add,
    exchange,
    make_call,
    new_lock,
    package_call,
    read,
    release,
    replace,
)
from fastnmm._types import Team as Team

ALONE: Team = (0, 0)

# The words of the shared state. Those that threads write while others watch have a cache line to themselves.
LINE = 8
IN_USE = 0
ENTRY = 1  # the loop's body and its arguments, from `package_call`
ARGUMENTS = 2
COUNT = 3
RANGES = 4
FAILED = 5
OPENINGS = LINE  # how many more workers may join
FINISHED = 2 * LINE
# Then comes a line for each thread, the caller first.
CLAIMED = 3 * LINE  # how many indices of its range have been claimed
SLEEPING = CLAIMED + 1  # the lock that a worker sleeps on, or 0 while it is awake
MOST_WORKERS = 1023
WORDS = CLAIMED + LINE * (1 + MOST_WORKERS)

# Polls that find no work before a worker goes to sleep: about 0.1 ms, enough to span the Python between two calls.
SPINS = 1 << 18


@leaf_helper
def _work(state: int, thread: int) -> None:
    entry = read(state, ENTRY)
    arguments = read(state, ARGUMENTS)
    count = read(state, COUNT)
    ranges = read(state, RANGES)
    for turn in range(thread, thread + ranges):
        owner = turn % ranges
        start = count * owner // ranges
        stop = count * (owner + 1) // ranges
        while start + read(state, CLAIMED + LINE * owner) < stop:
            index = start + add(state, CLAIMED + LINE * owner, 1)
            if index < stop and make_call(entry, arguments, index):
                exchange(state, FAILED, 1)


@kernel
def serve(state: int, thread: int) -> None:
    """Be the worker with this number for ever. With the caller's, which is 0, it returns: that serves to compile it."""
    lock = new_lock()
    acquire(lock)
    while thread:
        polls = 0
        while polls < SPINS:
            polls += 1
            openings = read(state, OPENINGS)
            if openings and replace(state, OPENINGS, openings, openings - 1):
                _work(state, thread)
                add(state, FINISHED, 1)
                polls = 0

        # Whoever takes the lock from its place must release it. That may be this worker, if a loop came meanwhile.
        exchange(state, SLEEPING + LINE * thread, lock)
        if read(state, OPENINGS) and exchange(state, SLEEPING + LINE * thread, 0):
            release(lock)
        acquire(lock)


@helper
def _lead(team: Team, count: int, entry: int, arguments: int) -> bool:
    """Run a packaged loop, and say whether any call failed."""
    state, others = team
    others = min(others, count - 1)
    if others < 1 or exchange(state, IN_USE, 1):
        failed = False
        for index in range(count):
            failed |= make_call(entry, arguments, index)
        return failed

    exchange(state, ENTRY, entry)
    exchange(state, ARGUMENTS, arguments)
    exchange(state, COUNT, count)
    exchange(state, RANGES, others + 1)
    exchange(state, FINISHED, 0)
    for thread in range(others + 1):
        exchange(state, CLAIMED + LINE * thread, 0)
    exchange(state, OPENINGS, others)
    for thread in range(1, others + 1):
        lock = exchange(state, SLEEPING + LINE * thread, 0)
        if lock:
            release(lock)
    _work(state, 0)

    joined = others - exchange(state, OPENINGS, 0)
    while read(state, FINISHED) < joined:
        pass
    failed = bool(exchange(state, FAILED, 0))
    exchange(state, IN_USE, 0)
    return failed


@helper
def share(team: Team, count: int, body: Callable[[Any, int], None], arguments: tuple[Any, ...]) -> None:
    """Call `body(arguments, index)`, a `helper`, for each index below `count`, in any order and on any thread."""
    entry, address = package_call(body, arguments)
    if _lead(team, count, entry, address):
        raise MemoryError("a kernel could not allocate its workspace")  # kernels raise nothing else
