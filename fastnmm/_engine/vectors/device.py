"""The back end for arrays on a GPU. It cuts blocks as the memory back end does, and queues a kernel on each."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.blocks import SHORT, Span, cut, single_row
from fastnmm._engine.operands import Block, Operands, Source, all_numbers, of_one_kind
from fastnmm._engine.vectors.base import Blocks, Reduction, Search
from fastnmm._engine.vectors.memory import MemoryVectors, map_layout
from fastnmm._kernels import GPU
from fastnmm._kernels.compiler import Constants, Formula
from fastnmm._kernels.cuda import loops
from fastnmm._types import Array

LONGEST_CALL = 1 << 31  # elements between chances for Ctrl-C, which take about ten milliseconds
MOST_ROWS = 1 << 22  # in one call, which holds a few floats for each
# So many elements are converted at a time, or one for each so many bytes of the data, which bounds the memory.
COPIED = 1 << 22
BYTES_A_COPIED_ELEMENT = 128
SEARCHED_IN_A_PASS = 1 << 11  # passes over one vector take as long as sorting so many elements of each of many


def spans_on_gpu(span: Span, array: Array, width: int, direct: bool, whole_rows: bool = False) -> list[Span]:
    """Return the spans of the blocks in which to go through a span of an array. Unless `direct`, they are copies."""
    length = LONGEST_CALL if direct else max(COPIED, array.nbytes // BYTES_A_COPIED_ELEMENT)
    return cut(span, width, min(length, MOST_ROWS * width), width if whole_rows else length)


def _on_host(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield copies of blocks that lie on a GPU, in pieces, and in the forms that the CPU's kernels take."""
    for values, operands in blocks:
        for start in range(0, values.size, COPIED):
            piece = np.s_[:, start : start + COPIED]
            own = [gpu.to_host(part[piece] if np.size(part) > 1 else part) for part in operands]
            blocks_or_numbers = tuple([single_row(part) if np.ndim(part) else part for part in own])
            yield Block(single_row(gpu.to_host(values[piece])), of_one_kind(blocks_or_numbers))


class DeviceVectors(MemoryVectors):
    def _map(self, formula: Formula, operands: Operands, constants: Constants, out: Any, dtype: Any, cost: int) -> Any:
        array = self.array
        with gpu.using(gpu.device_of(array)):
            is_plain = array.dtype == dtype and array.flags.c_contiguous and array.size <= LONGEST_CALL
            if out is None and is_plain and all_numbers(operands):  # a small call would spend longer on a plan
                out = gpu.new_result(array, array.shape, dtype)
                loops.map_block(formula, array, operands, constants, out)
                return out

            out, source, sink = map_layout(array, operands, out, dtype)
            for span in spans_on_gpu((0, array.size), array, source.width, source.direct and sink.direct):
                room = sink.room(span)
                loops.map_block(formula, *source.read(span), constants, room)
                sink.write(span, room)
        return out

    def _totals(self, formula: Formula, operands: Operands, constants: Constants) -> Array:
        totals = np.zeros(self.count)
        with gpu.using(gpu.device_of(self.array)), np.errstate(over="ignore", invalid="ignore"):  # as in the kernels
            source = self.source(operands)
            for span in spans_on_gpu((0, self.array.size), self.array, source.width, source.direct):
                totals[source.rows_of(span)] += gpu.to_host(loops.row_sums(formula, *source.read(span), constants))
        return totals

    def _results(self, search: Search, operands: Operands, alongside: Operands) -> Array:
        array, width = self.array, self.length
        with gpu.using(gpu.device_of(array)):
            if search.is_heavy and width <= SHORT:
                return self._search_on_host(search, operands, alongside)
            if search.whole is None or width > min(SHORT, self.count * SEARCHED_IN_A_PASS):
                return self._search_in_passes(search, operands, alongside, at_once=False)

            results = np.empty((self.count, search.results))
            source = self.source(operands + alongside)
            for span in spans_on_gpu((0, array.size), array, width, source.direct, whole_rows=True):
                rows = results[source.rows_of(span)]
                found = gpu.cupy().empty(rows.shape)
                search.whole(source.read(span), found, 1)
                found.get(out=rows)
        return results

    def _search_on_host(self, search: Search, operands: Operands, alongside: Operands) -> Array:
        source = self.source(operands + alongside)
        results = []
        for span in cut((0, self.array.size), source.width, COPIED, source.width):
            block = source.read(span)
            own = tuple(map(gpu.to_host, block.operands))
            copied = MemoryVectors(gpu.to_host(block.values), 1, self.workers, self.name)
            results.append(copied._results(search, own[: len(operands)], own[len(operands) :]))
        return np.concatenate(results)

    def _capacity(self) -> int:
        """Return 64 MB and an eighth of the data, in floats. Twice that keeps within the promised limit."""
        return (1 << 23) + self.length * int(self.array.itemsize) // 64

    def run_pass(self, reduction: Reduction, source: Source, span: Span) -> Any:
        start, stop = span
        blocks = map(source.read, spans_on_gpu(span, self.array, source.width, source.direct))
        if getattr(reduction, "needs_host", False):
            return reduction.summarise(Blocks(_on_host(blocks), stop - start))
        return reduction.summarise(Blocks(blocks, stop - start, GPU))
