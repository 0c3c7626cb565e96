"""The back end for Dask and Zarr arrays, and so for clusters. Each task runs the memory back end on one thread."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnmm._engine import chunked
from fastnmm._engine.chunked import CHUNK, DaskArray
from fastnmm._engine.operands import Operand, Operands
from fastnmm._engine.vectors.base import Reduction, Search, Vectors
from fastnmm._engine.vectors.memory import MemoryVectors
from fastnmm._kernels.compiler import Constants, Formula
from fastnmm._types import Array

FAN_IN = 8  # summaries merged by one task
WHOLE_VECTOR = 1 << 24  # elements of the longest vector that one task searches
SHARED_CAPACITY = 1 << 25  # values that the searches of all long vectors may hold between them
LEAST_CAPACITY = 1 << 16  # with less, a search would take very many passes


def _in_chunk(chunk: Any, axis: int | None, name: str) -> MemoryVectors:
    return MemoryVectors(chunked.unmasked(chunk, name), axis, 1, name)


def _map_chunk(formula: Formula, constants: Constants, dtype: Any, name: str, chunk: Array, *operands: Operand) -> Any:
    return _in_chunk(chunk, None, name).map(formula, *operands, constants=constants, dtype=dtype)


def _total_chunk(formula: Formula, constants: Constants, axis: Any, name: str, chunk: Array, *operands: Operand) -> Any:
    vectors = _in_chunk(chunk, axis, name)
    return vectors._totals(formula, operands, constants).reshape(vectors.kept_shape)


def _search_chunk(search: Search, per_vector: int, axis: int, name: str, chunk: Array, *operands: Operand) -> Array:
    """Return the results of the chunk's whole vectors, along their axis."""
    results = _in_chunk(chunk, axis, name)._results(search, operands[:per_vector], operands[per_vector:])
    other_lengths = chunk.shape[:axis] + chunk.shape[axis + 1 :]
    return np.moveaxis(results.reshape(*other_lengths, search.results), -1, axis)


def _summarise_chunk(reduction: Reduction, name: str, chunk: Array, *operands: Operand) -> Any:
    vector = _in_chunk(chunk, None, name)
    return vector.run_pass(reduction, vector.source(operands), (0, vector.length))


def _merge(reduction: Reduction, first: Any, *others: Any) -> Any:
    # A merge may reuse its first summary, and Dask may run a task again on the same inputs.
    return functools.reduce(reduction.merge, others, copy.deepcopy(first))


def _lazy_pass(reduction: Reduction, name: str, pieces: Sequence[Sequence[Any]]) -> Any:
    """Return the summary of a vector, whose pieces are each a chunk and its operands."""
    from dask import delayed

    shared = delayed(functools.partial(lambda value: value, reduction))()  # sent once, and not taken apart by Dask
    summaries = [delayed(_summarise_chunk)(shared, name, *piece) for piece in pieces]
    while len(summaries) > 1:
        groups = [summaries[start : start + FAN_IN] for start in range(0, len(summaries), FAN_IN)]
        summaries = [delayed(_merge)(shared, *group) for group in groups]
    return summaries[0]


def _chunked_like(array: DaskArray, operand: Operand) -> "float | DaskArray":
    if isinstance(operand, float):
        return operand
    chunks = tuple(theirs if length > 1 else 1 for length, theirs in zip(operand.shape, array.chunks, strict=True))
    if chunked.is_chunked(operand):
        return operand.rechunk(chunks)
    return chunked.dask_array().from_array(operand, chunks, name=False)


def _map_chunks(task: Callable[..., Array], array: DaskArray, operands: Sequence[Operand], **result: Any) -> DaskArray:
    """Return `task(chunk, *operands)` for each chunk, with the matching parts of the operands."""
    matched = [_chunked_like(array, operand) for operand in operands]
    meta = np.empty((0,) * array.ndim, result["dtype"])
    return chunked.dask_array().map_blocks(task, array, *matched, meta=meta, **result)


class ChunkedVectors(Vectors):
    array: DaskArray

    def _map(self, formula: Formula, operands: Operands, constants: Constants, out: Any, dtype: Any, cost: int) -> Any:
        self.check_out(out)
        task = functools.partial(_map_chunk, formula, constants, dtype, self.name)
        return _map_chunks(task, self.array, operands, dtype=dtype)

    def _totals(self, formula: Formula, operands: Operands, constants: Constants) -> Array:
        chunks = tuple(
            (1,) * len(lengths) if self.axis in (None, axis) else lengths
            for axis, lengths in enumerate(self.array.chunks)
        )
        task = functools.partial(_total_chunk, formula, constants, self.axis, self.name)
        partial = _map_chunks(task, self.array, operands, dtype=float, chunks=chunks)
        (totals,) = chunked.compute(partial.sum(self.axis), workers=self.workers)
        return np.ravel(totals)

    def _results(self, search: Search, operands: Operands, alongside: Operands) -> Array:
        array, axis = self.array, self.axis
        if axis is None or self.count == 1 or self.length > WHOLE_VECTOR:
            return self._search_across_chunks(search, operands, alongside)

        if array.numblocks[axis] > 1:
            chunks = {other: -1 if other == axis else "auto" for other in range(array.ndim)}
            array = array.rechunk(chunks, block_size_limit=max(self.length, CHUNK) * array.itemsize)
        task = functools.partial(_search_chunk, search, len(operands), axis, self.name)
        result_chunks = (*array.chunks[:axis], (search.results,), *array.chunks[axis + 1 :])
        lazy = _map_chunks(task, array, operands + alongside, dtype=search.dtype, chunks=result_chunks)
        (results,) = chunked.compute(lazy, workers=self.workers)
        return np.reshape(np.moveaxis(results, axis, -1), (-1, search.results))

    def _pieces(self, operands: Operands) -> Array:
        """Return a delayed chunk and its operands, by vector and by piece."""
        array = self.array
        if self.count > 1:
            array = array.rechunk({other: 1 for other in range(array.ndim) if other != self.axis})
        matched = [_chunked_like(array, operand) for operand in operands]

        grid = np.empty((*array.numblocks, 1 + len(operands)), object)
        for place, value in enumerate([array, *matched]):
            grid[..., place] = value if isinstance(value, float) else value.to_delayed()
        if self.axis is not None:
            grid = np.moveaxis(grid, self.axis, -2)
        return grid.reshape(self.count, -1, 1 + len(operands))

    def _search_across_chunks(self, search: Search, operands: Operands, alongside: Operands) -> Array:
        """Return the results of long vectors, searched in step so that they share each reading of the chunks."""
        pieces = self._pieces(alongside)
        capacity = max(min(self._capacity(), SHARED_CAPACITY // self.count), LEAST_CAPACITY)
        searches = list(map(self._starter(search, operands, capacity), range(self.count)))

        results: Array = np.empty((self.count, search.results), search.dtype)
        summaries: dict[int, Any] = dict.fromkeys(range(self.count))
        while summaries:
            passes = {}
            for row in list(summaries):
                try:
                    passes[row] = _lazy_pass(searches[row].send(summaries.pop(row)), self.name, pieces[row])
                except StopIteration as finished:
                    results[row] = np.fromiter(finished.value, search.dtype)
            summaries = dict(zip(passes, chunked.compute(*passes.values(), workers=self.workers), strict=True))
        return results
