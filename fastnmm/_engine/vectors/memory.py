"""The back end for NumPy arrays and memory maps.

Where kernels can take the arrays as they lie, a map or a sum is a few long calls, which the kernel shares among a team.
Otherwise Python tasks convert a block at a time, and each calls the kernel alone.

Most calls have a plain array: contiguous floats, as one vector, with operands that need no conversion. They go straight
to the kernel, since a small one would spend longer on a plan than on its work.
"""

import math
from typing import Any

import numpy as np

from fastnmm._engine import blocks, gpu, tasks
from fastnmm._engine.blocks import CONVERTED, SHORT, Rows, Span, converted, cut, is_plain, single_row, task_length
from fastnmm._engine.operands import Block, Operands, Source, all_numbers
from fastnmm._engine.outputs import output
from fastnmm._engine.vectors.base import Blocks, Reduction, Search, Vectors
from fastnmm._kernels.compiler import Constants, Formula
from fastnmm._kernels.cpu.loops import RUN, map_kernel, sum_kernel
from fastnmm._kernels.cpu.team import ALONE, Team
from fastnmm._types import Array

LONGEST_CALL = 1 << 26  # elements between chances for Ctrl-C; a multiple of every task's length
HEAVY_CALL = 1 << 20  # the same, in a heavy search
MOST_ROWS = 1 << 20  # in one call, since a sum holds a float for each
NARROWEST_ROW = 16  # for a map; below it, spreading an operand over the elements is quicker than starting each row
LONGEST_SHARED_PASS = 1 << 31  # elements, which a kernel can count in 32 bits
VECTORS_A_THREAD = 4  # with so many, threads finish together though each takes whole vectors


def _needs_no_plan(array: Array, operands: Operands) -> bool:
    return is_plain(array) and 0 < array.size <= LONGEST_CALL and all_numbers(operands)


def _calls(span: Span, width: int, cost: int = 1) -> list[Span]:
    length = max(LONGEST_CALL // cost, SHORT) if cost > 1 else LONGEST_CALL
    return cut(span, width, min(length, MOST_ROWS * width), length)


def map_layout(array: Array, operands: Operands, out: Any, dtype: np.dtype[Any]) -> tuple[Any, Source, Rows]:
    """Return a map's result, still to be written, and the blocks of its input and of that result."""
    if out is None:
        out = target = gpu.new_result(array, array.shape, dtype, "F" if array.flags.fnc else "C")
    else:
        target = output(out, array.shape, dtype, array, *operands)
    if array.ndim > 1 and target.flags.fnc:
        array = array.T
        target = target.T
        operands = tuple(value if isinstance(value, float) else value.T for value in operands)

    # A row is made of the last axes along which no operand varies, if that is wide enough.
    varying = [axis for value in operands for axis, length in enumerate(getattr(value, "shape", ())) if length > 1]
    outer = max(varying, default=-1) + 1
    source = Source(array, operands, outer if math.prod(array.shape[outer:]) >= NARROWEST_ROW else 0)
    return out, source, Rows(target, source.width, dtype)


class MemoryVectors(Vectors):
    def source(self, operands: Operands) -> Source:
        """Return the blocks of the array and of some operands, with a vector in each row."""
        array, last = self.array, self.array.ndim - 1
        if self.axis is not None and self.axis != last:
            array = np.moveaxis(array, self.axis, -1)
            operands = tuple(each if isinstance(each, float) else np.moveaxis(each, self.axis, -1) for each in operands)
        return Source(array, operands, 0 if self.axis is None else last)

    def _map(self, formula: Formula, operands: Operands, constants: Constants, out: Any, dtype: Any, cost: int) -> Any:
        kernel = map_kernel(formula)
        array = self.array
        if out is None and dtype is array.dtype and cost == 1 and _needs_no_plan(array, operands):
            out = np.empty((1, array.size), dtype)
            kernel(single_row(array), operands, constants, out, tasks.team_for(array.size, self.workers))
            out.resize(array.shape, refcheck=False)  # only the shape changes, and unlike a view it owns its memory
            return out

        out, source, sink = map_layout(array, operands, out, dtype)

        def map_blocks(spans: list[Span], team: Team) -> None:
            for span in spans:
                room = sink.room(span)
                kernel(*source.read(span), constants, room, team)
                sink.write(span, room)

        if source.direct and sink.direct:
            map_blocks(_calls((0, array.size), source.width, cost), tasks.team_for(array.size * cost, self.workers))
        else:
            length = max(task_length(array.size) // cost, CONVERTED)
            spans = cut((0, array.size), source.width, length, length)
            tasks.run(lambda span: map_blocks(converted(span, source.width), ALONE), spans, self.workers)
        return out

    def _totals(self, formula: Formula, operands: Operands, constants: Constants) -> Array:
        """Add a row's runs in order within each task's length, and then those sums in order, on every path."""
        kernel = sum_kernel(formula)
        size = self.array.size
        totals = np.zeros(self.count)
        team = tasks.team_for(size, self.workers)
        if self.axis is None and _needs_no_plan(self.array, operands):
            kernel(single_row(self.array), operands, constants, totals, task_length(size), team)
            return totals
        source = self.source(operands)
        width = source.width

        def convert_and_add(span: Span) -> Array:
            partial = np.zeros_like(totals[source.rows_of(span)])
            for block in converted(span, width):
                kernel(*source.read(block), constants, partial[(block[0] - span[0]) // width :], RUN, ALONE)
            return partial

        @np.errstate(over="ignore", invalid="ignore")  # as in the kernels
        def merge(span: Span, partial: Array) -> None:
            totals[source.rows_of(span)] += partial

        if source.direct or not size:
            for span in _calls((0, size), width):
                kernel(*source.read(span), constants, totals[source.rows_of(span)], task_length(width), team)
        else:
            tasks.run(convert_and_add, blocks.task_spans(size, width), self.workers, merge)
        return totals

    def _results(self, search: Search, operands: Operands, alongside: Operands) -> Array:
        whole, size, width = search.whole, self.array.size, self.length
        is_plain_vector = self.axis is None and _needs_no_plan(self.array, operands)
        if is_plain_vector and search.plain and (alongside or width > SHORT) and all(map(self._fits, alongside)):
            arguments = single_row(self.array), *operands, *map(single_row, alongside)  # type: ignore[arg-type]
            found = search.plain(tasks.team_for(size, self.workers), *arguments)
            if not math.isnan(found[0]):
                return np.array([found])
        if whole is None or width > SHORT:
            is_many = width <= SHORT or self.count >= VECTORS_A_THREAD * tasks.thread_count(self.workers)
            return self._search_in_passes(search, operands, alongside, at_once=is_many)

        results: Array = np.empty((self.count, search.results), search.dtype)
        if is_plain_vector and not alongside:
            whole(Block(single_row(self.array), operands), results, self.workers)
            return results
        source = self.source(operands + alongside)

        def search_block(span: Span) -> None:
            whole(source.read(span), results[source.rows_of(span)], self.workers)

        if source.direct or search.is_heavy:
            for span in cut((0, size), width, HEAVY_CALL if search.is_heavy else LONGEST_CALL, width):
                search_block(span)
        else:
            tasks.run(search_block, cut((0, size), width, CONVERTED, width), self.workers)
        return results

    def _fits(self, operand: Any) -> bool:
        return is_plain(operand) and operand.dtype is blocks.FLOAT64 and operand.shape == self.array.shape

    def _search_in_passes(self, search: Search, operands: Operands, alongside: Operands, at_once: bool) -> Array:
        """Return the results of vectors that are searched `at_once`, each by one thread, or else in turn by all."""
        results: Array = np.empty((self.count, search.results), search.dtype)
        source = self.source(alongside)
        start = self._starter(search, operands, self._capacity())

        def search_vector(row: int) -> None:
            span = row * source.width, (row + 1) * source.width
            passes = start(row)
            try:
                reduction = next(passes)
                while True:
                    reduction = passes.send(self.run_pass(reduction, source, span))
            except StopIteration as finished:
                results[row] = np.fromiter(finished.value, search.dtype)

        if at_once:
            tasks.run(search_vector, range(self.count), self.workers)
        else:
            for row in range(self.count):
                search_vector(row)
        return results

    def run_pass(self, reduction: Reduction, source: Source, span: Span) -> Any:
        """Return the summary of a span that lies in one row."""
        is_shared_out = getattr(reduction, "shares_out", False) and source.direct
        team = tasks.team(self.workers) if is_shared_out else ALONE
        merged: list[Any] = []

        def summarise(part: Span) -> Any:
            start, stop = part
            spans = _calls(part, source.width) if source.direct else converted(part, source.width)
            return reduction.summarise(Blocks(map(source.read, spans), stop - start, team=team))

        def merge(_: Span, summary: Any) -> None:
            merged.append(reduction.merge(merged.pop(), summary) if merged else summary)

        length = LONGEST_SHARED_PASS if is_shared_out else blocks.pass_length(source.width)
        tasks.run(summarise, cut(span, source.width, length, length), 1 if is_shared_out else self.workers, merge)
        return merged[0]
