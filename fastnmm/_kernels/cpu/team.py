"""Sharing a loop among threads, without Python or the GIL.

The caller posts its loop on a board, wakes the helpers that are asleep, and starts. Helpers spend their lives in
`serve`. Each thread has a range of the indices, so that it streams through memory of its own, and finds that in its
cache at the next call. When it has finished, it claims what is left of the others'. The caller returns once all who
took a seat have left, so a late helper costs it nothing. If the board is in use it works alone: the cores are busy.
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

Team = tuple[int, int]  # the address of the board, and the most helpers that may join
ALONE: Team = (0, 0)

# The words of the board. Those that threads write while others watch have a cache line to themselves.
LINE = 8
IN_USE = 0
ENTRY = 1  # the loop's body and its arguments, from `package_call`
ARGUMENTS = 2
COUNT = 3
RANGES = 4
FAILED = 5
SEATS = LINE
LEFT = 2 * LINE
# Then comes a line for each thread, the caller first.
CLAIMED = 3 * LINE  # how many indices of its range have been claimed
SLEEPING = CLAIMED + 1  # the lock that a helper sleeps on, or 0 while it is awake
MOST_HELPERS = 1023
WORDS = CLAIMED + LINE * (1 + MOST_HELPERS)

# Looks at an empty board before a helper goes to sleep: about 0.1 ms, enough to span the Python between two calls.
PATIENCE = 1 << 18


@leaf_helper
def _work(board: int, thread: int) -> None:
    entry = read(board, ENTRY)
    arguments = read(board, ARGUMENTS)
    count = read(board, COUNT)
    ranges = read(board, RANGES)
    for turn in range(thread, thread + ranges):
        owner = turn % ranges
        start = count * owner // ranges
        stop = count * (owner + 1) // ranges
        while start + read(board, CLAIMED + LINE * owner) < stop:
            index = start + add(board, CLAIMED + LINE * owner, 1)
            if index < stop and make_call(entry, arguments, index):
                exchange(board, FAILED, 1)


@kernel
def serve(board: int, thread: int) -> None:
    """Be the helper with this number for ever. With the caller's, which is 0, it returns: that serves to compile it."""
    lock = new_lock()
    acquire(lock)
    while thread:
        looks = 0
        while looks < PATIENCE:
            looks += 1
            seats = read(board, SEATS)
            if seats and replace(board, SEATS, seats, seats - 1):
                _work(board, thread)
                add(board, LEFT, 1)
                looks = 0

        # Whoever takes the lock off the board must release it. That may be this helper, if a loop was posted meanwhile.
        exchange(board, SLEEPING + LINE * thread, lock)
        if read(board, SEATS) and exchange(board, SLEEPING + LINE * thread, 0):
            release(lock)
        acquire(lock)


@helper
def _lead(team: Team, count: int, entry: int, arguments: int) -> bool:
    """Run a packaged loop, and say whether any call failed."""
    board, helpers = team
    helpers = min(helpers, count - 1)
    if helpers < 1 or exchange(board, IN_USE, 1):
        failed = False
        for index in range(count):
            failed |= make_call(entry, arguments, index)
        return failed

    exchange(board, ENTRY, entry)
    exchange(board, ARGUMENTS, arguments)
    exchange(board, COUNT, count)
    exchange(board, RANGES, helpers + 1)
    exchange(board, LEFT, 0)
    for thread in range(helpers + 1):
        exchange(board, CLAIMED + LINE * thread, 0)
    exchange(board, SEATS, helpers)
    for thread in range(1, helpers + 1):
        lock = exchange(board, SLEEPING + LINE * thread, 0)
        if lock:
            release(lock)
    _work(board, 0)

    seated = helpers - exchange(board, SEATS, 0)
    while read(board, LEFT) < seated:
        pass
    failed = bool(exchange(board, FAILED, 0))
    exchange(board, IN_USE, 0)
    return failed


@helper
def share(team: Team, count: int, body: Callable[[Any, int], None], arguments: tuple[Any, ...]) -> None:
    """Call `body(arguments, index)`, a `helper`, for each index below `count`, in any order and on any thread."""
    entry, address = package_call(body, arguments)
    if _lead(team, count, entry, address):
        raise MemoryError("a kernel could not allocate its workspace")  # kernels raise nothing else
