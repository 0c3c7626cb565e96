"""What threads need to cooperate in compiled code: atomic words, locks, and a call to hand over.

A word is an int64 at `address`, plus eight bytes for each step of `field`. Every access is sequentially consistent.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastnmm._kernels.compiler import inline
from fastnmm._kernels.cpu.simd.vectors import Emitter, intrinsic, lowering

_WORD = ir.IntType(64)
_ORDER = "seq_cst"
_CALL = types.void(types.int64, types.int64)  # of the address of the arguments, and an index


def _word(e: Emitter) -> Any:
    return e.ir.gep(e.ir.inttoptr(e.scalar(0), _WORD.as_pointer()), [e.scalar(1)])


@intrinsic
def read(_: Any, address: Any, field: Any) -> Any:
    return types.int64(address, field), lowering(lambda e: e.ir.load_atomic(_word(e), _ORDER, align=8))


@intrinsic
def exchange(_: Any, address: Any, field: Any, value: Any) -> Any:
    """Write a word, and return what it held."""
    return types.int64(address, field, value), lowering(
        lambda e: e.ir.atomic_rmw("xchg", _word(e), e.scalar(2), _ORDER)
    )


@intrinsic
def add(_: Any, address: Any, field: Any, value: Any) -> Any:
    """Add to a word, and return what it held."""
    return types.int64(address, field, value), lowering(lambda e: e.ir.atomic_rmw("add", _word(e), e.scalar(2), _ORDER))


@intrinsic
def replace(_: Any, address: Any, field: Any, expected: Any, value: Any) -> Any:
    """Write a word if it holds what is expected, and say whether it did."""

    def emit(e: Emitter) -> Any:
        return e.ir.extract_value(e.ir.cmpxchg(_word(e), e.scalar(2), e.scalar(3), _ORDER), 1)

    return types.boolean(address, field, expected, value), lowering(emit)


# The interpreter's own locks are portable, and need no GIL. One thread may release what another acquired.
new_lock = types.ExternalFunction("PyThread_allocate_lock", types.intp())
release = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
_acquire = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))


@inline
def acquire(lock: int) -> None:
    wait = 1
    _acquire(lock, wait)


def _call_type(e: Emitter) -> Any:
    return e.context.call_conv.get_function_type(_CALL.return_type, _CALL.args)


@intrinsic
def package_call(typing: Any, body: Any, arguments: Any) -> Any:
    """Return two addresses, with which `make_call` on any thread calls `body(arguments, index)`.

    The arguments lie in the frame of the function that uses this, so it must outlast those calls.
    """
    signature = typing.resolve_function_type(body, (arguments, types.int64), {})

    def emit(e: Emitter) -> Any:
        slot = cgutils.alloca_once_value(e.ir, e.values[1])
        entry = ir.Function(e.ir.module, _call_type(e), e.ir.module.get_unique_name("entry"))
        entry.linkage = "internal"

        builder = ir.IRBuilder(entry.append_basic_block())
        address, index = e.context.call_conv.get_arguments(entry)
        unpacked = builder.load(builder.inttoptr(address, slot.type))
        e.context.get_function(body, signature)(builder, (unpacked, index))
        e.context.call_conv.return_native_none(builder)

        return e.context.make_tuple(e.ir, e.result, [e.ir.ptrtoint(pointer, _WORD) for pointer in (entry, slot)])

    return types.UniTuple(types.int64, 2)(body, arguments), lowering(emit)


@intrinsic
def make_call(_: Any, entry: Any, arguments: Any, index: Any) -> Any:
    """Make a packaged call, and say whether it raised an exception."""

    def emit(e: Emitter) -> Any:
        function = e.ir.inttoptr(e.scalar(0), _call_type(e).as_pointer())
        result = cgutils.alloca_once(e.ir, function.type.pointee.args[0].pointee)
        exception = cgutils.alloca_once(e.ir, function.type.pointee.args[1].pointee)
        code = e.ir.call(function, [result, exception, e.scalar(1), e.scalar(2)])
        return e.context.call_conv._get_return_status(e.ir, code, e.ir.load(exception)).is_error

    return types.boolean(entry, arguments, index), lowering(emit)
