"""Launching kernels through CuPy. Only this module imports it, and only when a GPU is used."""

import functools
import math
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Kernel
from fastnmm._kernels.cuda.compiler import MISSING_EXTRA, ArrayKind, machine_code
from fastnmm._kernels.cuda.compiler import cuda as cuda

THREADS = 256  # in a block, unless a launch says otherwise
SCRATCH_BYTES = 256  # of shared memory for `collective`: a float for each warp that a block can have

_NUMBERS = int, float, np.generic
_PLAIN_NUMBERS = frozenset([int, float, np.int64, np.float32, np.float64])


@functools.cache
def cupy() -> Any:
    """Return the module `cupy`, or say what is missing."""
    try:
        import cupy
    except ImportError as missing:
        raise ImportError(MISSING_EXTRA) from missing
    return cupy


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


def multiprocessors() -> int:
    """Return how many the current GPU has."""
    runtime = cupy().cuda.runtime
    return int(runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, runtime.getDevice()))


def _flatten(value: Any, words: list[Any]) -> object:
    """Append the words in which numba's kernels take a value, and return its kind."""
    if isinstance(value, _NUMBERS):
        words.append(value)
        return type(value)
    if isinstance(value, tuple):
        if _PLAIN_NUMBERS.issuperset(kinds := tuple(map(type, value))):  # most tuples are, and a launch has many
            words += value
            return type(value), *kinds
        return type(value), *[_flatten(member, words) for member in value]
    array = cupy().asarray(value) if isinstance(value, np.ndarray) else value
    words += 0, 0, array.size, array.itemsize, array, *array.shape, *array.strides  # a GPU has no use for the first two
    return ArrayKind(array.dtype, array.ndim, array.flags.c_contiguous)


@functools.cache
def _loaded(kernel: Kernel, kinds: object, threads: int, device: int) -> Any:
    entry, cubin = machine_code(kernel, kinds, threads, cupy().cuda.Device(device).compute_capability)
    module = cupy().cuda.Module()
    module.load(cubin)
    return module.get_function(entry)


def launch_blocks(kernel: Kernel, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any) -> None:
    """Queue a kernel on CuPy's current stream. NumPy arrays among the arguments are copied to the GPU."""
    if 0 not in grid:
        words: list[Any] = []
        kinds = _flatten(arguments, words)
        function = _loaded(kernel, kinds, math.prod(block), cupy().cuda.runtime.getDevice())
        function(grid, block, tuple(words), SCRATCH_BYTES)


def launch(kernel: Kernel, threads: int, *arguments: Any) -> None:
    """Queue a kernel with at least so many threads, in a line of blocks of THREADS."""
    launch_blocks(kernel, (-(-threads // THREADS),), (THREADS,), *arguments)
