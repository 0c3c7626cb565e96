"""The back end for NumPy arrays and memory maps.

Where kernels can take the arrays as they lie, a map or a sum is a few long calls, which the kernel shares among a team.
Otherwise Python tasks convert a block at a time, and each calls the kernel alone.

Most calls have a plain array: contiguous floats, as one vector, with operands that need no conversion. They go straight
to the kernel, since a small one would spend longer on a plan than on its work.
"""

import math
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np

from fastnmm._engine import blocks, gpu, tasks
from fastnmm._engine.blocks import (
    FLOAT32,
    FLOAT64,
    SHORT,
    Rows,
    Span,
    cut,
    pass_length,
    rows_of,
    task_length,
    task_spans,
    working_dtype,
)
from fastnmm._engine.operands import Operand, OperandBlocks, all_numbers
from fastnmm._engine.outputs import output
from fastnmm._engine.vectors import reductions
from fastnmm._engine.vectors.base import Vectors
from fastnmm._engine.vectors.reductions import Block, Blocks, Reduction, Search, single_row
from fastnmm._kernels.compiler import Constants, Formula
from fastnmm._kernels.cpu.loops import RUN, map_kernel, sum_kernel
from fastnmm._kernels.cpu.team import ALONE, Team
from fastnmm._types import Array

WORTH_A_TEAM = 1 << 16  # elements, which take about as long as waking a thread
LONGEST_CALL = 1 << 26  # elements between chances for Ctrl-C; a multiple of every task's length
MOST_ROWS = 1 << 20  # in one call, since a sum holds a float for each
NARROWEST_ROW = 16  # for a map; below it, spreading an operand over the elements is quicker than starting each row
SEARCH_COST = 4  # searching is about so many times as slow as adding, so it pays to share out less at a time
TASKS_OF_A_SEARCH = 32  # times SEARCH_COST, where there is work for so many: enough that 16 threads finish together
LONGEST_SHARED_PASS = 1 << 31  # elements, which a kernel can count in 32 bits
SHARED_ROWS = 1 << 20  # elements in a block of a search that shares out its own rows
VECTORS_A_THREAD = 4  # with so many, threads finish together though each takes whole vectors


def _is_plain(array: Any) -> TypeGuard[Array]:
    if type(array) is not np.ndarray or not 0 < array.size <= LONGEST_CALL:
        return False
    dtype = array.dtype
    flags = array.flags
    return (dtype is FLOAT64 or dtype is FLOAT32) and flags.c_contiguous and flags.aligned


def _all_fit(operands: tuple[Operand, ...], shape: tuple[int, ...]) -> bool:
    """Say whether each operand is a number, or is plain with a float64 for each element."""
    for operand in operands:
        if type(operand) is float:
            continue
        if not _is_plain(operand) or operand.dtype is not FLOAT64 or operand.shape != shape:
            return False
    return True


def as_operands(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
    """Return operands that fit as kernels take them: all numbers, or all blocks."""
    if all_numbers(operands):
        return operands
    return tuple([single_row(np.asarray(operand)) for operand in operands])


def _team_for(size: int, workers: int | None) -> Team:
    return ALONE if size < WORTH_A_TEAM else tasks.team(workers)


def _calls(span: Span, width: int, cost: int = 1) -> list[Span]:
    length = max(LONGEST_CALL // cost, SHORT) if cost > 1 else LONGEST_CALL
    return cut(span, width, min(length, MOST_ROWS * width), length)


def _row_axes(shape: tuple[int, ...], operands: tuple[Operand, ...]) -> int:
    """Return how many of the last axes make a map's row: those along which no operand varies, if wide enough."""
    varying = [
        axis
        for value in operands
        if not isinstance(value, float)
        for axis, length in enumerate(value.shape)
        if length > 1
    ]
    outer = max(varying, default=-1) + 1
    return len(shape) - outer if math.prod(shape[outer:]) >= NARROWEST_ROW else len(shape)


def map_layout(
    array: Array, operands: tuple[Operand, ...], out: Any, dtype: np.dtype[Any]
) -> tuple[Any, Rows, OperandBlocks, Rows]:
    """Return a map's result, still to be written, and the blocks of its input, its operands and that result."""
    if out is None:
        out = target = gpu.new_result(array, array.shape, dtype, "F" if array.flags.fnc else "C")
    else:
        target = output(out, array.shape, dtype, array, *operands)
    if array.ndim > 1 and target.flags.fnc:
        array = array.T
        target = target.T
        operands = tuple(value if isinstance(value, float) else value.T for value in operands)

    row_axes = _row_axes(array.shape, operands)
    width = max(math.prod(array.shape[array.ndim - row_axes :]), 1)
    source = Rows(array, width, working_dtype(array.dtype))
    return out, source, OperandBlocks(operands, array.shape, row_axes), Rows(target, width, dtype)


class MemoryVectors(Vectors):
    __slots__ = ()

    def check_out(self, out: Any, *, in_place: bool = True) -> None:
        if out is not None:
            output(out, self.array.shape, working_dtype(self.array.dtype), self.array, in_place=in_place)

    def whole(self, purpose: str, alternative: str) -> Array:
        return self.array

    def _first_not_finite(self) -> tuple[int, ...] | None:
        return blocks.first_not_finite(self.array)

    def rows(self) -> Rows:
        """Return the array with a vector in each row."""
        array = self._vectors_last(self.array)
        return Rows(array, self.length, working_dtype(array.dtype))

    def operands(self, operands: tuple[Operand, ...]) -> OperandBlocks:
        """Return the blocks of operands that go with `rows`."""
        moved = tuple([value if isinstance(value, float) else self._vectors_last(value) for value in operands])
        return OperandBlocks(moved, self._vectors_last(self.array).shape, self.array.ndim if self.axis is None else 1)

    def _vectors_last(self, array: Array) -> Array:
        return array if self.axis is None or self.axis == array.ndim - 1 else np.moveaxis(array, self.axis, -1)

    def map(
        self,
        formula: Formula,
        *operands: Operand,
        constants: Constants = (),
        out: Any = None,
        dtype: np.dtype[Any] | None = None,
        cost: int = 1,
    ) -> Any:
        kernel = map_kernel(formula)
        array = self.array
        if out is None and dtype is None and cost == 1 and _is_plain(array) and all_numbers(operands):
            out = np.empty((1, array.size), array.dtype)
            kernel(single_row(array), operands, constants, out, _team_for(array.size, self.workers))
            out.resize(array.shape, refcheck=False)  # only the shape changes, and unlike a view it owns its memory
            return out

        out, source, served, sink = map_layout(array, operands, out, dtype or working_dtype(array.dtype))
        if not array.size:
            return out

        def convert_and_map(span: Span) -> None:
            for block in source.blocks(span, direct=False):
                room = sink.room(block)
                kernel(source.read(block), served.read(block), constants, room, ALONE)
                sink.write(block, room)

        if source.direct and sink.direct and served.direct:
            team = _team_for(array.size * cost, self.workers)
            for span in _calls((0, array.size), source.width, cost):
                kernel(source.read(span), served.read(span), constants, sink.room(span), team)
        else:
            length = max(task_length(array.size) // cost, blocks.CONVERTED)
            tasks.run(convert_and_map, cut((0, array.size), source.width, length, length), self.workers)
        return out

    def _totals(self, formula: Formula, operands: tuple[Operand, ...], constants: Constants) -> Array:
        """Add a row's runs in order within each task's length, and then those sums in order, on every path."""
        kernel = sum_kernel(formula)
        size = self.array.size
        totals = np.zeros(self.count)
        if self.axis is None and _is_plain(self.array) and all_numbers(operands):
            team = _team_for(size, self.workers)
            kernel(single_row(self.array), operands, constants, totals, task_length(size), team)
            return totals
        if not size:
            return totals
        source = self.rows()
        served = self.operands(operands)
        width = source.width

        def convert_and_add(span: Span) -> Array:
            first_row, last_row = rows_of(span, width)
            partial = np.zeros(last_row - first_row)
            for block in source.blocks(span, direct=False):
                row = block[0] // width - first_row
                kernel(source.read(block), served.read(block), constants, partial[row:], RUN, ALONE)
            return partial

        @np.errstate(over="ignore", invalid="ignore")  # as in the kernels
        def merge(span: Span, partial: Array) -> None:
            totals[slice(*rows_of(span, width))] += partial

        if source.direct and served.direct:
            team = _team_for(size, self.workers)
            for span in _calls((0, size), width):
                rest = totals[span[0] // width :]
                kernel(source.read(span), served.read(span), constants, rest, task_length(width), team)
        else:
            tasks.run(convert_and_add, task_spans(size, width), self.workers, merge)
        return totals

    def _results(self, search: Search, operands: tuple[Operand, ...], alongside: tuple[Operand, ...]) -> Array:
        results: Array = np.empty((self.count, search.results), search.dtype)
        together = operands + alongside
        if search.whole is None or self.length > SHORT:
            self._search_in_passes(search, operands, alongside, results)
        elif self.axis is None and _is_plain(self.array) and _all_fit(together, self.array.shape):
            search.whole(Block(single_row(self.array), as_operands(together)), results)
        elif search.shares_out:
            source, served = self.rows(), self.operands(together)
            for span in cut((0, self.array.size), source.width, SHARED_ROWS, source.width):
                found = results[slice(*rows_of(span, source.width))]
                search.whole(Block(source.read(span), served.read(span)), found, self.workers)
        else:
            self._search_whole(search.whole, together, results)
        return results

    def _search_whole(
        self, whole: Callable[[Block, Array], None], operands: tuple[Operand, ...], results: Array
    ) -> None:
        source = self.rows()
        served = self.operands(operands)
        width = source.width
        direct = source.direct and served.direct

        def task(span: Span) -> None:
            for block in [span] if direct else cut(span, width, blocks.CONVERTED, width):
                whole(Block(source.read(block), served.read(block)), results[slice(*rows_of(block, width))])

        size = self.array.size
        length = min(task_length(size), max(size // TASKS_OF_A_SEARCH, SHORT)) // SEARCH_COST
        tasks.run(task, cut((0, size), width, length, width), self.workers)

    def _search_in_passes(
        self, search: Search, operands: tuple[Operand, ...], alongside: tuple[Operand, ...], results: Array
    ) -> None:
        search_vector = self._searcher(search, operands, alongside, results)
        if self.length <= SHORT or self.count >= VECTORS_A_THREAD * tasks.thread_count(self.workers):
            tasks.run(search_vector, range(self.count), self.workers)
        else:
            for row in range(self.count):
                search_vector(row)

    def _searcher(
        self, search: Search, operands: tuple[Operand, ...], alongside: tuple[Operand, ...], results: Array
    ) -> Callable[[int], None]:
        """Return a function that searches the vector with a given number in passes, and writes its results."""
        source = self.rows()
        per_vector = self.operands(operands)
        with_blocks = self.operands(alongside)
        width = source.width
        capacity = self._capacity(width * self.array.itemsize)

        def search_vector(row: int) -> None:
            span = row * width, (row + 1) * width
            values = [value if isinstance(value, float) else value.item() for value in per_vector.read(span)]
            passes = search.in_passes(width, capacity, *values)
            try:
                reduction = next(passes)
                while True:
                    reduction = passes.send(self.run_pass(reduction, source, with_blocks, span))
            except StopIteration as finished:
                for column, result in enumerate(finished.value):
                    results[row, column] = result

        return search_vector

    def _capacity(self, nbytes: int) -> int:
        return reductions.capacity(nbytes)

    def run_pass(self, reduction: Reduction, source: Rows, operands: OperandBlocks, span: Span) -> Any:
        """Return the summary of a span that lies in one row."""
        is_shared_out = getattr(reduction, "shares_out", False) and source.direct and operands.direct
        team = tasks.team(self.workers) if is_shared_out else ALONE
        merged: list[Any] = []

        def summarise(part: Span) -> Any:
            start, stop = part
            spans = _calls(part, source.width) if is_shared_out else source.blocks(part, operands.direct)
            read = (Block(source.read(block), operands.read(block)) for block in spans)
            return reduction.summarise(Blocks(read, stop - start, team=team))

        def merge(_: Span, summary: Any) -> None:
            merged.append(reduction.merge(merged.pop(), summary) if merged else summary)

        length = LONGEST_SHARED_PASS if is_shared_out else pass_length(source.width)
        tasks.run(summarise, cut(span, source.width, length, length), 1 if is_shared_out else self.workers, merge)
        return merged[0]
