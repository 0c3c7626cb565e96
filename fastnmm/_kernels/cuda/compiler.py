"""Turning a kernel into a GPU's machine code, which is kept in the disk cache. numba-cuda serves only as the compiler.

A kernel is a plain function. It may call formulas, primitives and other plain functions by their bare names, and it
uses the stand-in `cuda` as it would `numba.cuda`. None may use LLVM's intrinsics, which numba-cuda's successor lacks.
"""

import contextlib
import dis
import functools
import math
import re
from collections.abc import Callable
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from fastnmm._kernels import cache
from fastnmm._kernels.compiler import Kernel
from fastnmm._kernels.formulas import primitives

MISSING_EXTRA = "a GPU needs CuPy and numba-cuda: install fastnmm's 'cuda12' or 'cuda13' extra, to suit your driver"

cuda: Any = SimpleNamespace()


class ArrayKind(NamedTuple):
    """What a compiled kernel assumes of an array.

    The kind of a number is its class, and that of a tuple is its class followed by the kinds of its members.
    """

    dtype: np.dtype[Any]
    ndim: int
    is_contiguous: bool


def _reinterpret(value: Any, dtype: Any) -> Any:
    """Return the bits of a 64-bit integer as a float, or those of a float as an integer."""
    is_to_float = dtype(0.5) == 0.5  # known when it is compiled
    if is_to_float:
        return dtype(cuda.libdevice.longlong_as_double(np.int64(value)))
    return dtype(cuda.libdevice.double_as_longlong(np.float64(value)))


PRIMITIVES: dict[Callable[..., Any], Callable[..., Any]] = {
    primitives.where: lambda condition, chosen, other: chosen if condition else other,
    primitives.copysign: lambda size, sign: math.copysign(size, sign),
    primitives.floor: lambda value: cuda.libdevice.floor(value),
    primitives.sqrt: lambda value: math.sqrt(value),
    primitives.fma: lambda a, b, c: cuda.fma(a, b, c),
    primitives.product: lambda a, b: cuda.libdevice.dmul_rn(a, b),
    primitives.reinterpret: _reinterpret,
}  # the others compile as they are written


def _translated(function: Callable[..., Any]) -> FunctionType:
    """Return a copy of a function, in which each name stands for the GPU's version of what it named."""
    names = {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}
    scope = {name: _for_gpu(value) for name, value in function.__globals__.items() if name in names}
    cells = tuple(CellType(_for_gpu(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(
        function.__code__, scope | {"__name__": function.__module__}, None, function.__defaults__, cells
    )


def _for_gpu(value: Any) -> Any:
    import numba.cuda

    if value is cuda:
        return numba.cuda
    return _device_function(value) if isinstance(value, FunctionType) else value


@functools.cache
def _device_function(function: Callable[..., Any]) -> Any:
    return _for_gpu(cuda).jit(device=True)(_translated(PRIMITIVES.get(function, function)))


def _numba_type(kind: Any) -> Any:
    from numba.cuda import types
    from numba.cuda.typing.typeof import typeof

    if isinstance(kind, ArrayKind):
        return types.Array(typeof(kind.dtype.type(0)), kind.ndim, "C" if kind.is_contiguous else "A")
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types(list(map(_numba_type, kind[1:])), kind[0])
    return typeof(kind(0))


def to_ptx(kernel: Kernel, kinds: object, threads: int, capability: str) -> str:
    """Compile a kernel for blocks of so many threads, on a GPU of a compute capability such as "90"."""
    from unittest import mock

    device = SimpleNamespace(compute_capability=divmod(int(capability), 10))
    # numba-cuda 0.30 looks for `row_stack`, which NumPy 2.5 has dropped.
    with global_compiler_lock, mock.patch.object(np, "row_stack", np.vstack, create=True):
        try:
            import numba_cuda  # noqa: F401 (without it, `numba.cuda` is an older target that lacks what we use)
            from numba.cuda import compile_ptx, dispatcher
        except ImportError as missing:
            raise ImportError(MISSING_EXTRA) from missing

        # Left to ask the driver, it would open a context of its own.
        with mock.patch.object(dispatcher, "get_current_device", return_value=device):
            signature = tuple(_numba_type(kinds))
            # A kernel may ask to leave registers for several blocks on each multiprocessor.
            bounds = (threads, kernel.blocks_at_once) if hasattr(kernel, "blocks_at_once") else threads
            ptx, _ = compile_ptx(_translated(kernel), signature, cc=device.compute_capability, launch_bounds=bounds)
    return str(ptx)


def _assembled(ptx: str, capability: str) -> bytes:
    """Return the name of the entry point, a zero byte, and the cubin. A driver may be too old for the PTX itself."""
    from cuda.core import Program, ProgramOptions

    (entry,) = re.findall(r"\.entry\s+(\S+?)\(", ptx)
    cubin = Program(ptx, "ptx", ProgramOptions(arch=f"sm_{capability}")).compile("cubin")
    return bytes(entry.encode() + b"\0" + bytes(cubin.code))


def _identity(value: Any) -> Any:
    """Return what tells a function from the others that the same code makes: its place, and what it encloses."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    if not isinstance(value, FunctionType):
        return value
    enclosed = tuple(cell.cell_contents for cell in value.__closure__ or ())
    return value.__module__, value.__qualname__, value.__code__.co_firstlineno, _identity(enclosed)


def machine_code(kernel: Kernel, kinds: object, threads: int, capability: str) -> tuple[str, bytes]:
    """Return a kernel's entry point and its cubin, from the disk cache if they are there."""
    name = f"{kernel.__module__}.{kernel.__name__}"
    key = _identity(kernel), kinds, threads, capability
    if found := cache.load(name, key):
        _, code = found
    else:
        code = _assembled(to_ptx(kernel, kinds, threads, capability), capability)
        with contextlib.suppress(OSError):  # with nowhere to write, the next process compiles again
            cache.save(name, key, code)
    entry, _, cubin = code.partition(b"\0")
    return entry.decode(), cubin
