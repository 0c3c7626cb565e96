"""Compiling and launching kernels. Only this module imports numba-cuda and CuPy, and only when they are needed.

A kernel here is a plain function. It may call formulas, primitives and other plain functions by their bare names, and
it uses the stand-in `cuda` as it would `numba.cuda`. None may use LLVM's intrinsics, which numba-cuda's successor
lacks.
"""

import contextlib
import dis
import functools
import math
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Kernel
from fastnmm._kernels.formulas import primitives

THREADS = 256  # in a block; a power of two
LEAST_BLOCKS = 128  # numba warns of a smaller grid, so every kernel must let spare blocks do nothing

cuda: Any = object()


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


@functools.cache
def _libraries() -> tuple[Any, Any]:
    """Return CuPy and `numba.cuda`, or say what is missing."""
    try:
        import cupy
        import numba_cuda  # noqa: F401 (without it, `numba.cuda` is an older target that lacks what we use)
        from numba import cuda
    except ImportError as missing:
        raise ImportError(
            "a GPU needs CuPy and numba-cuda: install fastnmm's 'cuda12' or 'cuda13' extra, to suit your driver"
        ) from missing
    return cupy, cuda


def cupy() -> Any:
    """Return the module `cupy`."""
    return _libraries()[0]


def checked_device(number: int | None) -> int:
    """Return the number of a GPU that exists. None means the current one."""
    runtime = cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise OSError(f"no CUDA GPU can be used here: {error}") from None
    if number is not None and number >= count:
        raise ValueError(f"there is no GPU 'cuda:{number}': this machine has {count}, numbered from 0")
    return int(runtime.getDevice() if number is None else number)


@contextlib.contextmanager
def using(number: int) -> Iterator[None]:
    """Make a GPU the current one, for both libraries."""
    cupy, cuda = _libraries()
    with cupy.cuda.Device(number), cuda.gpus[number]:
        yield


def _translated(function: Callable[..., Any]) -> FunctionType:
    """Return a copy of a function, in which each name stands for the GPU's version of what it named."""
    names = {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}
    scope = {name: _for_gpu(value) for name, value in function.__globals__.items() if name in names}
    cells = tuple(CellType(_for_gpu(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(
        function.__code__, scope | {"__name__": function.__module__}, None, function.__defaults__, cells
    )


def _for_gpu(value: Any) -> Any:
    if value is cuda:
        return _libraries()[1]
    return _device_function(value) if isinstance(value, FunctionType) else value


@functools.cache
def _device_function(function: Callable[..., Any]) -> Any:
    return _libraries()[1].jit(device=True)(_translated(PRIMITIVES.get(function, function)))


@functools.cache
def _compiled(kernel: Kernel) -> Any:
    return _libraries()[1].jit(_translated(kernel))


def argument(value: Any) -> Any:
    """Return a value as a kernel takes it. NumPy arrays, such as tables, are copied to the GPU."""
    cupy, cuda = _libraries()
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(argument, value))
    if isinstance(value, np.ndarray | cupy.ndarray):
        return cuda.as_cuda_array(cupy.asarray(value), sync=False)  # the kernel runs on the same stream
    return value


def launch(kernel: Kernel, threads: int, *arguments: Any) -> None:
    """Queue a kernel on CuPy's current stream, with at least so many threads."""
    cupy, cuda = _libraries()
    blocks = max(-(-threads // THREADS), LEAST_BLOCKS)
    stream = cuda.external_stream(cupy.cuda.get_current_stream().ptr)
    _compiled(kernel)[blocks, THREADS, stream](*map(argument, arguments))
