"""Sharing a loop among the pool's threads, without Python or the GIL.

The caller posts its loop on a board and starts on it. Helpers wait at the board in `serve`, take a seat, and claim
indices from the same counter. The caller returns once all who sat down have left, so a late helper costs it nothing.
There is one board: a caller who finds it in use works alone, since the cores are then busy anyway.
"""

from collections.abc import Callable
from typing import Any

from fastnmm._kernels.atomics import add, exchange, make_call, package_call, read, replace
from fastnmm._kernels.compiler import helper, kernel

Crew = tuple[int, int]  # the address of the board, and the most helpers that may join
ALONE: Crew = (0, 0)

# The words of the board.
IN_USE = 0
ENTRY = 1  # the loop's body and its arguments, from `package_call`
ARGUMENTS = 2
COUNT = 3
FAILED = 4
AWAKE = 5  # helpers at the board
SEATS = 8  # These three are written while threads watch them, so each has a cache line to itself.
NEXT = 16
LEFT = 24
WORDS = 32

# Looks at an empty board before a helper goes back to sleep: about 0.1 ms, enough to span the Python between two calls.
PATIENCE = 1 << 18


@helper
def _work(board: int) -> None:
    entry = read(board, ENTRY)
    arguments = read(board, ARGUMENTS)
    count = read(board, COUNT)
    index = add(board, NEXT, 1)
    while index < count:
        if make_call(entry, arguments, index):
            exchange(board, FAILED, 1)
        index = add(board, NEXT, 1)


@kernel
def serve(board: int) -> None:
    """Help with each loop that is posted, until none has been for a while."""
    add(board, AWAKE, 1)
    looks = 0
    while looks < PATIENCE:
        looks += 1
        seats = read(board, SEATS)
        if seats and replace(board, SEATS, seats, seats - 1):
            _work(board)
            add(board, LEFT, 1)
            looks = 0
    add(board, AWAKE, -1)


@helper
def _lead(crew: Crew, count: int, entry: int, arguments: int) -> bool:
    """Run a packaged loop, and say whether any call failed."""
    board, helpers = crew
    if not helpers or count < 2 or exchange(board, IN_USE, 1):
        failed = False
        for index in range(count):
            failed |= make_call(entry, arguments, index)
        return failed

    exchange(board, ENTRY, entry)
    exchange(board, ARGUMENTS, arguments)
    exchange(board, COUNT, count)
    exchange(board, NEXT, 0)
    exchange(board, LEFT, 0)
    exchange(board, SEATS, helpers)
    _work(board)

    seated = helpers - exchange(board, SEATS, 0)
    while read(board, LEFT) < seated:
        pass
    failed = exchange(board, FAILED, 0) != 0
    exchange(board, IN_USE, 0)
    return failed


@helper
def share(crew: Crew, count: int, body: Callable[[Any, int], None], arguments: tuple[Any, ...]) -> None:
    """Call `body(arguments, index)`, a `helper`, for each index below `count`, in any order and on any thread."""
    entry, address = package_call(body, arguments)
    if _lead(crew, count, entry, address):
        raise MemoryError("a kernel could not allocate its workspace")  # kernels raise nothing else
