"""Maps and sums of a formula over a block.

Operands are numbers, or arrays with one value for the block, for each row, or for each element. Sums are added in a
fixed order, without atomics, so they are the same on every run.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Constants, Formula, Kernel
from fastnmm._kernels.cuda import runtime
from fastnmm._kernels.cuda.runtime import THREADS, cuda, launch
from fastnmm._types import Array

Operands = tuple[Any, ...]
Reader = Callable[[Operands, int], tuple[float, ...]]

IN_FLIGHT = 4  # loads that a thread starts before it uses any, since one each would leave the memory idle
SEGMENT = 1 << 14  # elements that one block of threads adds up


def _number(operand: float, index: int) -> float:
    return operand


def _entry(operand: tuple[Array, int], index: int) -> Any:
    values, elements_each = operand
    return values[index if elements_each == 1 else index // elements_each]


@functools.cache
def _reader(are_arrays: tuple[bool, ...]) -> Reader:
    if not are_arrays:
        return lambda operands, index: ()
    first = _entry if are_arrays[0] else _number
    rest = _reader(are_arrays[1:])
    return lambda operands, index: (first(operands[0], index),) + rest(operands[1:], index)  # noqa: RUF005


def served(operands: Operands, size: int) -> tuple[Reader, Operands]:
    """Return a function that reads the operands of one of `size` elements, and the operands as it takes them."""
    packed = tuple(value if type(value) is float else (value.reshape(-1), size // value.size) for value in operands)
    return _reader(tuple(type(value) is not float for value in operands)), packed


def load_ahead(z: Array, first: int, stop: int) -> tuple[Any, Any, Any, Any]:
    """Return a thread's next IN_FLIGHT elements, a block of threads apart. Those past `stop` are to be ignored."""
    step = cuda.blockDim.x
    last = stop - 1
    return z[first], z[min(first + step, last)], z[min(first + 2 * step, last)], z[min(first + 3 * step, last)]


def block_sum(term: float) -> float:
    """Return the sum of each thread's term. Every thread of the block must call it."""
    terms = cuda.shared.array(THREADS, np.float64)
    thread = cuda.threadIdx.x
    terms[thread] = term
    half = cuda.blockDim.x // 2
    while half:
        cuda.syncthreads()
        if thread < half:
            terms[thread] += terms[thread + half]
        half //= 2
    cuda.syncthreads()
    total: float = terms[0]
    cuda.syncthreads()  # before another call overwrites it
    return total


@functools.cache
def _map_kernel(formula: Formula, read: Reader, wide: type) -> Kernel:
    def map_block(z: Array, operands: Operands, constants: Constants, out: Array) -> None:
        first = cuda.blockIdx.x * IN_FLIGHT * cuda.blockDim.x + cuda.threadIdx.x
        if first >= z.size:
            return
        values = load_ahead(z, first, z.size)
        for k in range(IN_FLIGHT):
            i = first + k * cuda.blockDim.x
            if i < z.size:
                out[i] = formula(wide(values[k]), *read(operands, i), *constants)

    return map_block


def map_block(formula: Formula, z: Array, operands: Operands, constants: Constants, out: Array) -> None:
    """Write the formula of each element of a contiguous block to `out`."""
    read, operands = served(operands, z.size)
    kernel = _map_kernel(formula, read, np.complex128 if z.dtype.kind == "c" else np.float64)
    launch(kernel, -(-z.size // IN_FLIGHT), z.reshape(-1), operands, constants, out.reshape(-1))


@functools.cache
def _sum_kernel(formula: Formula, read: Reader) -> Kernel:
    def add_segments(z: Array, operands: Operands, constants: Constants, starts: Array, sums: Array) -> None:
        segment = cuda.blockIdx.x
        if segment >= sums.size:
            return
        stop = starts[segment + 1]
        terms = 0.0
        for first in range(starts[segment] + cuda.threadIdx.x, stop, IN_FLIGHT * cuda.blockDim.x):
            values = load_ahead(z, first, stop)
            for k in range(IN_FLIGHT):
                i = first + k * cuda.blockDim.x
                if i < stop:
                    terms += formula(np.float64(values[k]), *read(operands, i), *constants)
        terms = block_sum(terms)
        if cuda.threadIdx.x == 0:
            sums[segment] = terms

    return add_segments


def segment_sums(formula: Formula, z: Array, operands: Operands, constants: Constants, starts: Array) -> Array:
    """Return the sum of the formula between each flat index in `starts` and the next."""
    read, operands = served(operands, z.size)
    sums: Array = runtime.cupy().empty(starts.size - 1)
    launch(_sum_kernel(formula, read), sums.size * THREADS, z.reshape(-1), operands, constants, starts, sums)
    return sums


def row_sums(formula: Formula, z: Array, operands: Operands, constants: Constants = ()) -> Array:
    """Return the sum of the formula over each row of a contiguous block."""
    cupy = runtime.cupy()
    rows, width = z.shape
    starts = cupy.arange(0, z.size, width)[:, None] + cupy.arange(0, width, SEGMENT)
    starts = cupy.concatenate([starts.reshape(-1), cupy.full(1, z.size)])
    return segment_sums(formula, z, operands, constants, starts).reshape(rows, -1).sum(axis=1)  # type: ignore[no-any-return]
