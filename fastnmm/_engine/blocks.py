"""Cutting arrays of any layout into the contiguous blocks that kernels take.

An array is seen in C order as rows of some width, with one vector in each row. A span is a range of its flat indices:
either whole rows, or a piece of one. Spans depend on sizes alone, so results do not depend on the number of threads.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np

from fastnmm._engine import gpu
from fastnmm._types import Array

Span = tuple[int, int]

SHORT = 1 << 18  # elements that are not worth a second Python thread
LONGEST_TASK = 1 << 24  # elements, which take tens of milliseconds
CONVERTED = 1 << 16  # elements of awkward input that are copied at a time: they stay in the second-level cache
CACHE_LINE = 64  # bytes
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the narrowest float that holds every value of `dtype`, of those that kernels are compiled for."""
    return dtype if dtype is FLOAT64 or dtype is FLOAT32 else np.result_type(dtype, FLOAT32)


def is_plain(array: Any) -> TypeGuard[Array]:
    """Say whether the CPU's kernels can take an array as it lies."""
    if type(array) is not np.ndarray:
        return False
    dtype = array.dtype
    flags = array.flags
    return (dtype is FLOAT64 or dtype is FLOAT32) and flags.c_contiguous and flags.aligned


def single_row(array: Array) -> Array:
    """Return a contiguous array as the values of a block."""
    row = array[None] if array.ndim == 1 else array.reshape(1, -1)
    if type(row) is np.ndarray:
        # Read-only, as every kernel's input is. Naming the argument would double the cost.
        row.setflags(False)  # type: ignore[call-arg]
    return row


def aligned(flat: Array) -> Array:
    """Return the part of a flat array that starts on its first cache line."""
    return flat[-flat.ctypes.data % CACHE_LINE // flat.itemsize :]


@functools.lru_cache(64)
def task_length(size: int) -> int:
    """Return about 512·√size, so that large calls have many tasks to share out and little Python between them."""
    root = 1 << size.bit_length() // 2
    return min(max(512 * root, SHORT), LONGEST_TASK)


def pass_length(size: int) -> int:
    """Return the length of a task in a pass, whose summaries cost more to merge. The largest have 16 to 32 tasks."""
    sixteenth = 1 << max(size.bit_length() - 5, 0)
    return max(task_length(size), min(sixteenth, 4 * LONGEST_TASK))


def cut(span: Span, width: int, whole_rows: int, piece: int) -> list[Span]:
    """Cut a span into groups of rows of about `whole_rows` elements, or its rows into pieces if they are longer."""
    start, stop = span
    if width <= piece:
        step = max(whole_rows // width, 1) * width
        return [(at, min(at + step, stop)) for at in range(start, stop, step)]

    pieces = []
    for row_start in range(start, stop, width):
        row_stop = min(row_start + width, stop)
        pieces += [(at, min(at + piece, row_stop)) for at in range(row_start, row_stop, piece)]
    return pieces


def task_spans(size: int, width: int) -> list[Span]:
    """Return the span of each task.

    A row is cut in the same way whatever lies around it, so `axis` gives the same bits as a loop.
    """
    if size <= SHORT:
        return [(0, size)]
    return cut((0, size), width, task_length(size), task_length(width))


def converted(span: Span, width: int) -> list[Span]:
    """Return the spans in which to go through a task whose arrays must be copied."""
    return cut(span, width, CONVERTED, CONVERTED)


def rows_of(span: Span, width: int) -> Span:
    start, stop = span
    return start // width, (stop - 1) // width + 1


def _views(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Yield the few views that hold the elements start:stop, in order."""
    inner = math.prod(array.shape[1:])
    first_whole = -(-start // inner)
    last = stop // inner
    if first_whole > last:
        yield from _views(array[last], start % inner, stop % inner)
        return
    if start % inner:
        yield from _views(array[first_whole - 1], start % inner, inner)
    yield array[first_whole:last]
    if stop % inner:
        yield from _views(array[last], 0, stop % inner)


def _pairs(array: Array, span: Span, block: Array) -> Iterator[tuple[Array, Array]]:
    """Yield each view of a span, with the part of a block that matches it."""
    flat = block.reshape(-1)
    for view in _views(np.atleast_1d(array), *span):
        yield view, flat[: view.size].reshape(view.shape)
        flat = flat[view.size :]


class Rows:
    """Serves the spans of an array as 2-D blocks of one dtype: views if it is `direct`, and otherwise copies."""

    def __init__(self, array: Array, width: int, dtype: np.dtype[Any]) -> None:
        flags = array.flags
        self.library = gpu.library_of(array)
        self.direct = array.dtype == dtype and flags.c_contiguous and (self.library is not np or flags.aligned)
        self.array = array.reshape(-1) if self.direct else array
        self.width = width
        self.dtype = dtype

    def room(self, span: Span) -> Array:
        """Return a block to fill, and then to `write`."""
        start, stop = span
        flat = self.array[start:stop] if self.direct else self.library.empty(stop - start, self.dtype)
        return flat.reshape(-1, min(self.width, stop - start))

    def read(self, span: Span) -> Array:
        block = self.room(span)
        if not self.direct:
            for view, part in _pairs(self.array, span, block):
                part[...] = view
        if self.library is np:
            block.setflags(write=False)  # numba would compile once for writable input, and again for read-only
        return block

    def write(self, span: Span, block: Array) -> None:
        if not self.direct:
            if self.library is not np and self.array.dtype == FLOAT64:
                block = gpu.widened(block)
            for view, part in _pairs(self.array, span, block):
                view[...] = part


def first_not_finite(array: Array) -> tuple[int, ...] | None:
    rows = Rows(array, max(array.size, 1), working_dtype(array.dtype))
    for span in converted((0, array.size), rows.width):
        finite = np.isfinite(rows.read(span))
        if not finite.all():
            return tuple(map(int, np.unravel_index(span[0] + int(finite.argmin()), array.shape)))
    return None
