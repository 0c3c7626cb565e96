"""Sharing a loop among threads, without Python or the GIL.

The caller writes its loop into the team's shared state, wakes the workers that are asleep, and starts. Workers spend
their lives in `serve`. Each thread has a range of the indices, so that it streams through memory of its own, and finds
that in its cache at the next call. When it has finished, it steals what is left of the others'. The caller returns
once all who joined have finished, so a late worker costs it nothing. If the team is in use it works alone: the cores
are busy.

A word of the shared state is an int64 at `address`, plus eight bytes for each step of `field`. Every access to one is
atomic and sequentially consistent.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastnmm._kernels.compiler import helper, inline, kernel, leaf_helper
from fastnmm._kernels.cpu.simd.vectors import Emitter, intrinsic
from fastnmm._types import Team as Team

_WORD = ir.IntType(64)
_ORDER = "seq_cst"
_CALL = types.void(types.int64, types.int64)  # of the address of the arguments, and an index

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


def _word(e: Emitter) -> Any:
    return e.ir.gep(e.ir.inttoptr(e.scalar(0), _WORD.as_pointer()), [e.scalar(1)])


@intrinsic
def read(_: Any, address: Any, field: Any) -> Any:
    return types.int64(address, field), lambda e: e.ir.load_atomic(_word(e), _ORDER, align=8)


@intrinsic
def exchange(_: Any, address: Any, field: Any, value: Any) -> Any:
    """Write a word, and return what it held."""
    return types.int64(address, field, value), lambda e: e.ir.atomic_rmw("xchg", _word(e), e.scalar(2), _ORDER)


@intrinsic
def add(_: Any, address: Any, field: Any, value: Any) -> Any:
    """Add to a word, and return what it held."""
    return types.int64(address, field, value), lambda e: e.ir.atomic_rmw("add", _word(e), e.scalar(2), _ORDER)


@intrinsic
def replace(_: Any, address: Any, field: Any, expected: Any, value: Any) -> Any:
    """Write a word if it holds what is expected, and say whether it did."""

    def emit(e: Emitter) -> Any:
        return e.ir.extract_value(e.ir.cmpxchg(_word(e), e.scalar(2), e.scalar(3), _ORDER), 1)

    return types.boolean(address, field, expected, value), emit


# The interpreter's own locks are portable, and one thread may release what another acquired. They need the GIL only to
# be made, since an allocation without it crashes if `tracemalloc` is stopped meanwhile.
new_lock = ctypes.PYFUNCTYPE(ctypes.c_ssize_t)(("PyThread_allocate_lock", ctypes.pythonapi))
release = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
_acquire = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))


@inline
def acquire(lock: int) -> None:
    _acquire(lock, 1)  # and wait for it


def _call_type(e: Emitter) -> Any:
    return e.context.call_conv.get_function_type(_CALL.return_type, _CALL.args)


def borrowed(e: Emitter, kind: Any, value: Any) -> Any:
    """Return a value whose arrays have no count of references, for which the threads would queue."""
    if isinstance(kind, types.BaseTuple):
        members = [borrowed(e, member, e.ir.extract_value(value, place)) for place, member in enumerate(kind)]
        return e.context.make_tuple(e.ir, kind, members)
    if not isinstance(kind, types.Array):
        return value
    array = e.context.make_array(kind)(e.context, e.ir, value)
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


@intrinsic
def package_call(typing: Any, body: Any, arguments: Any) -> Any:
    """Return two addresses, with which `make_call` on any thread calls `body(arguments, index)`.

    The arguments lie in the frame of the function that uses this, so it must outlast those calls.
    """
    signature = typing.resolve_function_type(body, (arguments, types.int64), {})

    def emit(e: Emitter) -> Any:
        slot = cgutils.alloca_once_value(e.ir, borrowed(e, arguments, e.values[1]))
        entry = ir.Function(e.ir.module, _call_type(e), e.ir.module.get_unique_name("entry"))
        entry.linkage = "internal"

        builder = ir.IRBuilder(entry.append_basic_block())
        address, index = e.context.call_conv.get_arguments(entry)
        unpacked = builder.load(builder.inttoptr(address, slot.type))
        e.context.get_function(body, signature)(builder, (unpacked, index))
        e.context.call_conv.return_native_none(builder)

        return e.context.make_tuple(e.ir, e.result, [e.ir.ptrtoint(pointer, _WORD) for pointer in (entry, slot)])

    return types.UniTuple(types.int64, 2)(body, arguments), emit


@intrinsic
def make_call(_: Any, entry: Any, arguments: Any, index: Any) -> Any:
    """Make a packaged call, and say whether it raised an exception."""

    def emit(e: Emitter) -> Any:
        function = e.ir.inttoptr(e.scalar(0), _call_type(e).as_pointer())
        result = cgutils.alloca_once(e.ir, function.type.pointee.args[0].pointee)
        exception = cgutils.alloca_once(e.ir, function.type.pointee.args[1].pointee)
        code = e.ir.call(function, [result, exception, e.scalar(1), e.scalar(2)])
        return e.context.call_conv._get_return_status(e.ir, code, e.ir.load(exception)).is_error

    return types.boolean(entry, arguments, index), emit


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
def serve(state: int, thread: int, lock: int) -> None:
    """Be the worker with this number for ever. With the caller's, which is 0, it returns: that serves to compile it."""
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
