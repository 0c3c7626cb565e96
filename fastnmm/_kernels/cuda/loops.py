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
from fastnmm._kernels.cuda.collective import WARP, block_sum
from fastnmm._kernels.cuda.runtime import THREADS, cuda, launch, launch_blocks
from fastnmm._types import Array

Operands = tuple[Any, ...]
Reader = Callable[[Operands, int], tuple[float, ...]]

IN_FLIGHT = 4  # loads that a thread starts before it uses any, since one each would leave the memory idle
SEGMENT = 1 << 13  # elements that one block of threads adds up, at least
MOST_SEGMENTS = 1 << 13  # of a row, whose sums one more block then adds up


def _itself(z: float) -> float:
    return z


def _number(operand: float, index: int) -> float:
    return operand


def _entry(operand: tuple[Array, int], index: int) -> float:
    values, elements_each = operand
    return np.float64(values[index if elements_each == 1 else index // elements_each])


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


def widened(values: Array) -> Array:
    """Return a float64 copy of real values. CuPy's own conversion would turn float32 values below 10⁻³⁸ into 0."""
    cupy = runtime.cupy()
    wide: Array = cupy.empty(values.shape)
    map_block(_itself, cupy.ascontiguousarray(values), (), (), wide)
    return wide


@functools.cache
def _sum_kernel(formula: Formula, read: Reader) -> Kernel:
    def add_segments(z: Array, operands: Operands, constants: Constants, width: int, length: int, sums: Array) -> None:
        row, segment = divmod(cuda.blockIdx.x, sums.shape[1])
        start = row * width + segment * length
        stop = min(start + length, (row + 1) * width)
        terms = 0.0
        for first in range(start + cuda.threadIdx.x, stop, IN_FLIGHT * cuda.blockDim.x):
            values = load_ahead(z, first, stop)
            for k in range(IN_FLIGHT):
                i = first + k * cuda.blockDim.x
                if i < stop:
                    terms += formula(np.float64(values[k]), *read(operands, i), *constants)
        terms = block_sum(terms)
        if cuda.threadIdx.x == 0:
            sums[row, segment] = terms

    return add_segments


def row_sums(formula: Formula, z: Array, operands: Operands, constants: Constants = ()) -> Array:
    """Return the sum of the formula over each row of a contiguous block, in one launch or two."""
    rows, width = z.shape
    length = SEGMENT * -(-width // (SEGMENT * MOST_SEGMENTS))
    sums: Array = runtime.cupy().empty((rows, -(-width // length)))
    threads = THREADS if width > IN_FLIGHT * THREADS else WARP
    read, operands = served(operands, z.size)
    kernel = _sum_kernel(formula, read)
    launch_blocks(kernel, (sums.size,), (threads,), z.reshape(-1), operands, constants, width, length, sums)
    return sums.reshape(-1) if width <= length else row_sums(_itself, sums, ())
