"""The back end for arrays on a GPU. It cuts blocks as the memory back end does, and queues a kernel on each."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.blocks import SHORT, Rows, Span, cut, rows_of, working_dtype
from fastnmm._engine.operands import Operand, OperandBlocks, all_numbers
from fastnmm._engine.vectors.memory import MemoryVectors, as_operands, map_layout
from fastnmm._engine.vectors.reductions import Block, Blocks, Reduction, Search, single_row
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


def spans_on_gpu(span: Span, source: Rows, *others: Rows | OperandBlocks, whole_rows: bool = False) -> list[Span]:
    """Return the spans of the blocks in which to go through a span."""
    length = LONGEST_CALL
    if not all(served.direct for served in (source, *others)):
        length = max(COPIED, source.array.nbytes // BYTES_A_COPIED_ELEMENT)
    return cut(span, source.width, min(length, MOST_ROWS * source.width), source.width if whole_rows else length)


def _read(operands: OperandBlocks, span: Span) -> tuple[Operand, ...]:
    """Return the operands of a block. Numbers stay numbers, so that a kernel need not load them."""
    blocks = operands.read(span)
    return tuple(given if type(given) is float else block for given, block in zip(operands.given, blocks, strict=True))


def _on_host(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield copies of blocks that lie on a GPU, in pieces, and in the forms that the CPU's kernels take."""
    for values, operands in blocks:
        for start in range(0, values.size, COPIED):
            piece, *own = (
                gpu.to_host(part[:, start : start + COPIED] if np.size(part) > 1 else part)
                for part in (values, *operands)
            )
            yield Block(single_row(piece), as_operands(tuple(own)))


class DeviceVectors(MemoryVectors):
    __slots__ = ()

    def _uploaded(self, operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
        return tuple(map(self.beside, operands))

    def whole(self, purpose: str, alternative: str) -> Array:
        return gpu.to_host(self.array)  # type: ignore[no-any-return]

    def _first_not_finite(self) -> tuple[int, ...] | None:
        with gpu.using(gpu.device_of(self.array)):
            return super()._first_not_finite()

    def map(
        self,
        formula: Formula,
        *operands: Operand,
        constants: Constants = (),
        out: Any = None,
        dtype: np.dtype[Any] | None = None,
        cost: int = 1,
    ) -> Any:
        with gpu.using(gpu.device_of(self.array)):
            array = self.array
            dtype = dtype or working_dtype(array.dtype)
            is_plain = array.dtype == dtype and array.flags.c_contiguous and array.size <= LONGEST_CALL
            if out is None and is_plain and all_numbers(operands):  # a small call would spend longer on a plan
                out = gpu.new_result(array, array.shape, dtype)
                loops.map_block(formula, array, operands, constants, out)
                return out

            out, source, served, sink = map_layout(self.array, self._uploaded(operands), out, dtype)
            for span in spans_on_gpu((0, self.array.size), source, served, sink):
                room = sink.room(span)
                loops.map_block(formula, source.read(span), _read(served, span), constants, room)
                sink.write(span, room)
        return out

    def _totals(self, formula: Formula, operands: tuple[Operand, ...], constants: Constants) -> Array:
        if not self.array.size:
            return np.zeros(self.count)
        with gpu.using(gpu.device_of(self.array)):
            source = self.rows()
            served = self.operands(self._uploaded(operands))
            totals = np.zeros(self.count)
            for span in spans_on_gpu((0, self.array.size), source, served):
                sums = loops.row_sums(formula, source.read(span), _read(served, span), constants)
                with np.errstate(over="ignore", invalid="ignore"):  # as in the kernels
                    totals[slice(*rows_of(span, source.width))] += gpu.to_host(sums)
        return totals

    def _results(self, search: Search, operands: tuple[Operand, ...], alongside: tuple[Operand, ...]) -> Array:
        results: Array = np.empty((self.count, search.results), search.dtype)
        with gpu.using(gpu.device_of(self.array)):
            if search.short_on_host and self.length <= SHORT:
                source, served = self.rows(), self.operands(self._uploaded(operands + alongside))
                for span in cut((0, self.array.size), source.width, COPIED, source.width):
                    values, *own = map(gpu.to_host, (source.read(span), *_read(served, span)))
                    copied = MemoryVectors(values, 1, self.workers, self.name)
                    found = copied._results(search, tuple(own[: len(operands)]), tuple(own[len(operands) :]))
                    results[slice(*rows_of(span, source.width))] = found
                return results
            if search.whole is None or self.length > min(SHORT, self.count * SEARCHED_IN_A_PASS):
                on_host = tuple(map(gpu.to_host, operands))
                search_vector = self._searcher(search, on_host, self._uploaded(alongside), results)
                for row in range(self.count):
                    search_vector(row)
                return results

            source = self.rows()
            served = self.operands(self._uploaded(operands + alongside))
            for span in spans_on_gpu((0, self.array.size), source, served, whole_rows=True):
                rows = results[slice(*rows_of(span, source.width))]
                found = gpu.cupy().empty(rows.shape)
                search.whole(Block(source.read(span), _read(served, span)), found)
                found.get(out=rows)
        return results

    def _capacity(self, nbytes: int) -> int:
        """Return 64 MB and an eighth of the data, in floats. Twice that keeps within the promised limit."""
        return (1 << 23) + nbytes // 64

    def run_pass(self, reduction: Reduction, source: Rows, operands: OperandBlocks, span: Span) -> Any:
        start, stop = span
        read = (Block(source.read(part), _read(operands, part)) for part in spans_on_gpu(span, source, operands))
        if getattr(reduction, "needs_host", False):
            return reduction.summarise(Blocks(_on_host(read), stop - start))
        return reduction.summarise(Blocks(read, stop - start, GPU))
