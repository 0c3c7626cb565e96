"""The denoiser's operations on tiles, on a GPU. `cpu/wavelet/__init__.py` has the same, and says what each does."""

import functools
import math
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Formula, Kernel
from fastnmm._kernels.cuda import loops, runtime
from fastnmm._kernels.cuda.runtime import cuda, launch
from fastnmm._kernels.cuda.wavelet import boxes, gates
from fastnmm._kernels.cuda.wavelet.gates import divided, own_index
from fastnmm._kernels.formulas.gates import broken_line
from fastnmm._kernels.formulas.programs import GatedTransform, GateInput, Shape
from fastnmm._types import Array, Floats

MOST_MEMORY = 2_000_000_000  # bytes
SHARE_OF_FREE_MEMORY = 1 / 4
ON_A_CPU = 16_000_000  # bytes, which a step that takes many copies of its samples holds there

give_back = boxes.give_back


def half_of_memory() -> int:
    """Return the bytes that the copies of a region may take. The work of one step on them may take as many."""
    cupy = runtime.cupy()
    free = cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()
    return int(min(MOST_MEMORY, SHARE_OF_FREE_MEMORY * free)) // 2


def at_once(on_a_cpu: int) -> int:
    return max(on_a_cpu * half_of_memory() // ON_A_CPU, 1)


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    return runtime.cupy().empty(shape, dtype)  # type: ignore[no-any-return]


def table(figures: Array) -> Array:
    return runtime.cupy().asarray(figures)  # type: ignore[no-any-return]


def on_host(array: Any) -> Array:
    return array.get()  # type: ignore[no-any-return]


@functools.cache
def _places_kernel(formula: Formula) -> Kernel:
    def at_own_place(shape: Shape, arguments: tuple[Any, ...]) -> None:
        line, k = divided(cuda.grid(1), shape[2])
        i, j = divided(line, shape[1])
        if i < shape[0]:
            formula(i, j, k, *arguments)

    return at_own_place


def at_each_place(formula: Formula, shape: Shape, arguments: tuple[Any, ...]) -> None:
    launch(_places_kernel(formula), math.prod(shape), shape, arguments)


def _multiply(stack: Array, factors: Array, out: Array) -> None:
    if cuda.grid(1) < stack.size:
        index = own_index(stack.shape)
        out[index] = stack[index] * factors[index[0]]


def multiply(stack: Array, factors: Array, out: Array) -> None:
    # CuPy's own product would turn float32 values below 10⁻³⁸ into 0.
    launch(_multiply, stack.size, stack, factors, out)


def _screen(values: Array, patch: Shape, largest: float, jump: float, found: Array) -> None:
    i = cuda.grid(1)
    if i >= values.size:
        return
    if not abs(values[i]) <= largest:
        found[0] = 1
    if i + 1 < values.size and abs(values[i + 1] - values[i]) > jump:
        found[1] = 1
    for offset in patch:
        if i + offset >= values.size or values[i + offset] != values[i]:
            return
    found[2] = 1


def screen(stack: Array, unit: Array, patch: Array, largest: float, jump: float, out: Array) -> tuple[bool, bool, bool]:
    multiply(stack.astype(out.dtype, copy=False), (1 / unit).astype(out.dtype), out)
    found = runtime.cupy().zeros(3, np.int32)
    launch(_screen, out.size, out.ravel(), tuple(patch.tolist() or [out.size]), largest, jump, found)
    is_wild, has_jumps, may_have_patches = map(bool, found.get())
    return is_wild, has_jumps, may_have_patches


def mix(matrices: Floats, stack: Array) -> Array:
    by_signal = stack.reshape(*matrices.shape[:2], -1)
    return np.matmul(table(matrices.astype(stack.dtype)), by_signal).reshape(stack.shape)  # type: ignore[no-any-return]


def broken_lines(stack: Array, lines: Array, knots: Array, bends: Array) -> Array:
    out = empty((len(stack), stack[0].size), stack.dtype)
    rows = np.arange(len(stack), dtype=float)
    loops.map_block(broken_line, stack.reshape(out.shape), (rows,), (lines, knots, bends), out)
    return out.reshape(stack.shape)


def find_removed(
    rows: GateInput, transform: GatedTransform, band_variance: Floats, mixes: Floats, tile: Shape, team: object
) -> Array:
    out = empty(rows.crop(rows.values).shape, rows.values.dtype)
    gates.find_removed(rows, transform, band_variance, mixes, out, half_of_memory())
    return out
