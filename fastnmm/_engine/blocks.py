"""Cutting arrays of any layout into the contiguous blocks that kernels take.

An array is seen in C order as rows of some width, with one vector in each row. A span is a range of its flat indices:
either whole rows, or a piece of one. Spans depend on sizes alone, so results do not depend on the number of threads.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Array as Array

Span = tuple[int, int]

SHORT = 1 << 18  # elements that are not worth a second thread
CONVERTED = 1 << 16  # elements of awkward input that are copied at a time
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_FLOATS = {float}


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype is FLOAT64 or dtype is FLOAT32 else np.result_type(dtype, FLOAT32)


def aligned(flat: Array) -> Array:
    """The part of a flat array that starts on its first cache line."""
    return flat[-flat.ctypes.data % 64 // flat.itemsize :]


def task_length(size: int) -> int:
    """Grows as √size, so that large calls have both many tasks to share out and little Python between them."""
    return min(max(1 << (size.bit_length() // 2 + 9), SHORT), 1 << 24)


def cut(span: Span, width: int, whole_rows: int, piece: int) -> list[Span]:
    """Cut a span into groups of rows of about `whole_rows` elements, or its rows into pieces if they are longer."""
    start, stop = span
    if width <= piece:
        step = max(whole_rows // width, 1) * width
        return [(at, min(at + step, stop)) for at in range(start, stop, step)]
    rows = range(start, stop, width)
    return [
        (at, min(at + piece, row + width, stop)) for row in rows for at in range(row, min(row + width, stop), piece)
    ]


def tasks(size: int, width: int) -> list[Span]:
    """A row is cut in the same way whatever lies around it, so `axis` gives the same bits as a loop."""
    return [(0, size)] if size <= SHORT else cut((0, size), width, task_length(size), task_length(width))


def single_block(array: Any, parameters: tuple[Any, ...]) -> Array | None:
    """The whole array as one row, if a kernel can take it so. Small calls would spend most of their time on a plan."""
    if type(array) is not np.ndarray or not 0 < array.size <= SHORT or not _FLOATS.issuperset(map(type, parameters)):
        return None
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned and (array.dtype is FLOAT64 or array.dtype is FLOAT32)):
        return None
    block = array.reshape(1, -1)
    block.setflags(write=False)
    return block


def rows_of(span: Span, width: int) -> Span:
    return span[0] // width, (span[1] - 1) // width + 1


def _views(array: Array, start: int, stop: int) -> Iterator[Array]:
    """The few views that hold the elements start:stop, in order."""
    inner = math.prod(array.shape[1:])
    first, last = -(-start // inner), stop // inner
    if first > last:
        yield from _views(array[last], start % inner, stop % inner)
        return
    if start % inner:
        yield from _views(array[first - 1], start % inner, inner)
    yield array[first:last]
    if stop % inner:
        yield from _views(array[last], 0, stop % inner)


def _pairs(array: Array, span: Span, block: Array) -> Iterator[tuple[Array, Array]]:
    flat, at = block.reshape(-1), 0
    for view in _views(np.atleast_1d(array), *span):
        yield view, flat[at : at + view.size].reshape(view.shape)
        at += view.size


class Rows:
    """Serves the spans of an array as 2-D blocks of one dtype: views where its layout allows, and copies elsewhere."""

    __slots__ = ("array", "direct", "dtype", "width")

    def __init__(self, array: Array, width: int, dtype: np.dtype[Any]) -> None:
        flags = array.flags
        self.direct = array.dtype == dtype and flags.c_contiguous and flags.aligned
        self.array, self.width, self.dtype = array.reshape(-1) if self.direct else array, width, dtype

    def room(self, span: Span) -> Array:
        """A block to fill, and then to `write`."""
        start, stop = span
        flat = self.array[start:stop] if self.direct else np.empty(stop - start, self.dtype)
        return flat.reshape(-1, min(self.width, stop - start))

    def read(self, span: Span) -> Array:
        block = self.room(span)
        if not self.direct:
            for view, part in _pairs(self.array, span, block):
                part[...] = view
        block.setflags(write=False)  # numba would compile once for writable input, and again for read-only
        return block

    def write(self, span: Span, block: Array) -> None:
        if not self.direct:
            for view, part in _pairs(self.array, span, block):
                view[...] = part

    def blocks(self, span: Span, direct: bool = True) -> list[Span]:
        """The spans in which to go through a task. `direct` is whether the other operands are."""
        return [span] if direct and self.direct else cut(span, self.width, CONVERTED, CONVERTED)

    def flat_blocks(self, span: Span) -> Iterator[Array]:
        return (self.read(block).reshape(-1) for block in self.blocks(span))


class Operand:
    """Serves a parameter in the form that kernels take: one value for each row, or else one for each element."""

    def __init__(self, values: Array, shape: tuple[int, ...], row_axes: int) -> None:
        """The last `row_axes` axes of `shape` make up a row."""
        outer = len(shape) - row_axes
        self.width = math.prod(shape[outer:])
        self.per_row = math.prod(values.shape[outer:]) == 1
        shape = shape[:outer] + values.shape[outer:] if self.per_row else shape
        spread = values if values.shape == shape else np.broadcast_to(values, shape)
        self.rows = Rows(spread, 1 if self.per_row else self.width, FLOAT64)

    def read(self, span: Span) -> Array:
        return self.rows.read(rows_of(span, self.width)).reshape(-1) if self.per_row else self.rows.read(span)


class Operands:
    """A kernel's parameters: floats and arrays that broadcast against the data."""

    __slots__ = ("arrays", "direct", "values")

    def __init__(self, values: tuple[Any, ...], shape: tuple[int, ...], row_axes: int) -> None:
        self.values, self.direct = values, True
        self.arrays: dict[int, Operand] = {}
        for position, value in enumerate(values):
            if type(value) is not float:
                self.arrays[position] = operand = Operand(value, shape, row_axes)
                self.direct &= operand.rows.direct

    def read(self, span: Span) -> Any:
        if not self.arrays:
            return self.values
        return [self.arrays[at].read(span) if at in self.arrays else value for at, value in enumerate(self.values)]
