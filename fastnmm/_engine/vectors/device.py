"""The back end for arrays on a GPU. It cuts blocks as the memory back end does, and queues a kernel on each."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.blocks import SHORT, Rows, Span, cut, rows_of, working_dtype
from fastnmm._engine.operands import Operand, OperandBlocks
from fastnmm._engine.vectors import plain
from fastnmm._engine.vectors.memory import MOST_ROWS, MemoryVectors, map_layout
from fastnmm._engine.vectors.reductions import Block, Reduction, Search
from fastnmm._kernels.compiler import Constants, Formula
from fastnmm._kernels.cuda import loops
from fastnmm._types import Array

LONGEST_CALL = 1 << 31  # elements between chances for Ctrl-C, which take about ten milliseconds
COPIED = 1 << 21  # elements that are converted, sorted or sent to the host at a time, which bounds the memory
# One thread sweeps a whole sorted vector. Passes over it take as long as that does for about so many elements.
SWEPT_IN_A_PASS = 1 << 12


def spans_on_gpu(span: Span, width: int, *served: Rows | OperandBlocks) -> list[Span]:
    """Return the spans of the blocks in which to go through a span."""
    length = LONGEST_CALL if all(source.direct for source in served) else COPIED
    return cut(span, width, min(length, MOST_ROWS * width), length)


def _read(operands: OperandBlocks, span: Span) -> tuple[Operand, ...]:
    """Return the operands of a block. Numbers stay numbers, so that a kernel need not load them."""
    blocks = operands.read(span)
    return tuple(given if type(given) is float else block for given, block in zip(operands.given, blocks, strict=True))


def on_host(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield copies of blocks that lie on a GPU, in pieces, and in the forms that the CPU's kernels take."""
    for values, operands in blocks:
        for start in range(0, values.size, COPIED):
            piece, *own = (
                gpu.to_host(part[:, start : start + COPIED] if np.size(part) > 1 else part)
                for part in (values, *operands)
            )
            yield Block(plain.as_block(piece), plain.as_operands(tuple(own)))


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
            dtype = dtype or working_dtype(self.array.dtype)
            out, source, served, sink = map_layout(self.array, self._uploaded(operands), out, dtype)
            for span in spans_on_gpu((0, self.array.size), source.width, source, served, sink):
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
            for span in spans_on_gpu((0, self.array.size), source.width, source, served):
                sums = loops.row_sums(formula, source.read(span), _read(served, span), constants)
                with np.errstate(over="ignore", invalid="ignore"):  # as in the kernels
                    totals[slice(*rows_of(span, source.width))] += gpu.to_host(sums)
        return totals

    def _results(self, search: Search, operands: tuple[Operand, ...], alongside: tuple[Operand, ...]) -> Array:
        results: Array = np.empty((self.count, search.results), search.dtype)
        with gpu.using(gpu.device_of(self.array)):
            if self.length <= (min(SHORT, self.count * SWEPT_IN_A_PASS) if search.whole_on_gpu else SHORT):
                self._search_short(search, len(operands), self._uploaded(operands + alongside), results)
            else:
                search_vector = self._searcher(
                    search, tuple(map(gpu.to_host, operands)), self._uploaded(alongside), results
                )
                for row in range(self.count):
                    search_vector(row)
        return results

    def _search_short(self, search: Search, per_vector: int, operands: tuple[Operand, ...], results: Array) -> None:
        """Search whole vectors, a block of them at a time: on the host, if the search has no form for a GPU."""
        source = self.rows()
        served = self.operands(operands)
        for span in cut((0, self.array.size), source.width, COPIED, source.width):
            block, own = source.read(span), _read(served, span)
            found = results[slice(*rows_of(span, source.width))]
            if search.whole_on_gpu:
                search.whole_on_gpu(block, own, found)
            else:
                own = tuple(map(gpu.to_host, own))
                on_host = MemoryVectors(gpu.to_host(block), 1, self.workers, self.name)
                found[...] = on_host._results(search, own[:per_vector], own[per_vector:])

    def run_pass(self, reduction: Reduction, source: Rows, operands: OperandBlocks, span: Span) -> Any:
        def blocks() -> Iterator[Block]:
            for part in spans_on_gpu(span, source.width, source, operands):
                yield Block(source.read(part), _read(operands, part))

        if hasattr(reduction, "summarise_on_gpu"):
            return reduction.summarise_on_gpu(blocks())
        return reduction.summarise(on_host(blocks()))
