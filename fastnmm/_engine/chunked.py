"""The drivers again, for Dask and Zarr arrays and for clusters. A task runs the in-memory driver on one thread."""

import copy
import functools
import math
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

try:
    import dask
    import dask.array as da
except ImportError as missing:
    raise ImportError("chunked arrays need Dask: install fastnmm's 'scale' extra") from missing

from fastnmm._engine import drivers, pool
from fastnmm._engine.blocks import Array, Rows, working_dtype
from fastnmm._engine.passes import Pass
from fastnmm._engine.tiles import Box
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Data, Parameter

FAN_IN = 8  # summaries merged by one task
CHUNK = 1 << 23  # elements in the chunks that we choose
WHOLE_VECTOR = 1 << 24  # elements of the longest vector that one task searches


def as_dask(array: Any, name: str) -> Data:
    if not isinstance(array, da.Array):
        array = da.from_zarr(
            array, chunks=da.core.normalize_chunks("auto", array.shape, 8 * CHUNK, np.float64, array.chunks)
        )
    if math.isnan(array.size):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")
    if array.size and any(0 in lengths for lengths in array.chunks):
        array = array.rechunk(tuple(tuple(filter(None, lengths)) for lengths in array.chunks))
    return array


def compute(*results: Any, workers: int | None) -> tuple[Any, ...]:
    """On the user's scheduler. `workers` limits Dask's own threads."""
    own_threads = dask.base.get_scheduler() is None
    return tuple(dask.compute(*results, **({"num_workers": pool.thread_count(workers)} if own_threads else {})))


class _ByName:
    """A kernel that is pickled by name. numba would send its code, and each worker would compile it again."""

    def __init__(self, kernel: drivers.Kernel) -> None:
        self.name = f"{kernel.__module__}:{kernel.__name__}"

    def __call__(self, *arguments: Any) -> Any:
        return pkgutil.resolve_name(self.name)(*arguments)


def _map_chunks(function: Callable[..., Array], z: Data, parameters: Sequence[Parameter], **options: Any) -> Data:
    """`function(chunk, *parameters)` for each chunk, with the matching parts of the parameters."""

    def matched(value: Parameter) -> Parameter:
        chunks = tuple(theirs if mine > 1 else 1 for mine, theirs in zip(value.shape, z.chunks, strict=True))
        return value.rechunk(chunks) if isinstance(value, da.Array) else da.from_array(value, chunks, name=False)

    parameters = [value if type(value) is float else matched(value) for value in parameters]
    return da.map_blocks(function, z, *parameters, meta=np.empty((0,) * z.ndim, options["dtype"]), **options)


def _transform_chunk(kernel: drivers.Kernel, z: Array, *parameters: Parameter) -> Any:
    return drivers.transform(kernel, checks.data(z, complex_ok=True), *parameters, workers=1)


def transform(kernel: drivers.Kernel, z: Data, parameters: Sequence[Parameter]) -> Data:
    dtype = working_dtype(z.dtype)
    return _map_chunks(functools.partial(_transform_chunk, _ByName(kernel)), z, parameters, dtype=dtype)


def _add_up_chunk(kernel: drivers.Kernel, axis: int | None, z: Array, *parameters: Parameter) -> Array:
    return drivers.add_up(kernel, checks.data(z), parameters, axis, 1).reshape(drivers.kept_shape(z, axis))


def add_up(
    kernel: drivers.Kernel, z: Data, parameters: Sequence[Parameter], axis: int | None, workers: int | None
) -> Array:
    chunks = tuple((1,) * len(lengths) if axis in (None, at) else lengths for at, lengths in enumerate(z.chunks))
    task = functools.partial(_add_up_chunk, _ByName(kernel), axis)
    return np.ravel(compute(_map_chunks(task, z, parameters, dtype=float, chunks=chunks).sum(axis), workers=workers)[0])


def boxes_and_chunks(array: Data) -> list[tuple[Box, Any]]:
    return list(zip(da.core.slices_from_chunks(array.chunks), array.to_delayed().ravel(), strict=True))


def _serially(task: Callable[..., Any], *job: Any) -> Any:
    with pool.serial():
        return task(*job, 1)


def evaluate(task: Callable[..., Any], jobs: Sequence[tuple[Any, ...]], workers: int | None) -> list[Any]:
    """`task(*job, 1)` for each job, with the Dask arrays in it computed."""
    return list(compute(*(dask.delayed(functools.partial(_serially, task))(*job) for job in jobs), workers=workers))


def _first_in_chunk(box: Box, chunk: Array, _: int) -> tuple[int, ...] | None:
    index = checks.first_not_finite(np.asarray(chunk))
    return None if index is None else tuple(at + part.start for at, part in zip(index, box, strict=True))


def first_not_finite(z: Data) -> tuple[int, ...] | None:
    found = evaluate(_first_in_chunk, boxes_and_chunks(z), None)
    return min((index for index in found if index is not None), default=None)


def _search_chunk(selection: drivers.Selection, axis: int, z: Array, *parameters: Parameter) -> Array:
    results = drivers.search_vectors(selection, checks.data(z), parameters, axis, 1)
    return np.moveaxis(results.reshape(*z.shape[:axis], *z.shape[axis + 1 :], -1), -1, axis)


def _summarise_chunk(request: Pass, z: Array) -> Any:
    z = checks.data(z)
    return drivers.run_pass(request, Rows(z, z.size, working_dtype(z.dtype)), (0, z.size), 1)


def _merge(request: Pass, first: Any, *others: Any) -> Any:
    return functools.reduce(request.merge, others, copy.deepcopy(first))  # Dask may run a task again on the same inputs


def _lazy_pass(request: Pass, chunks: Sequence[Any]) -> Any:
    shared = dask.delayed(functools.partial(lambda value: value, request))()  # sent once, and not taken apart by Dask
    summaries = [dask.delayed(_summarise_chunk)(shared, chunk) for chunk in chunks]
    while len(summaries) > 1:
        groups = (summaries[at : at + FAN_IN] for at in range(0, len(summaries), FAN_IN))
        summaries = [dask.delayed(_merge)(shared, *group) for group in groups]
    return summaries[0]


def search_vectors(
    selection: drivers.Selection, z: Data, parameters: Sequence[Parameter], axis: int | None, workers: int | None
) -> Array:
    n = drivers.vector_length(z, axis)
    if axis is not None and n < z.size and n <= WHOLE_VECTOR and selection.short:
        if z.numblocks[axis] > 1:
            z = z.rechunk(
                {at: -1 if at == axis else "auto" for at in range(z.ndim)}, block_size_limit=max(n, CHUNK) * z.itemsize
            )
        task = functools.partial(_search_chunk, selection._replace(short=_ByName(selection.short)), axis)
        chunks = (*z.chunks[:axis], (selection.fields,), *z.chunks[axis + 1 :])
        (results,) = compute(_map_chunks(task, z, parameters, dtype=float, chunks=chunks), workers=workers)
        return np.reshape(np.moveaxis(results, axis, -1), (-1, selection.fields))

    # Long vectors are searched in step, so that they share each reading of the chunks.
    kept = drivers.kept_shape(z, axis)
    if n < z.size:
        z = z.rechunk({at: 1 for at in range(z.ndim) if at != axis})
    grid = z.to_delayed()
    vectors = grid.reshape(1, -1) if axis is None else np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])
    values = [np.broadcast_to(np.asarray(value, float), kept).ravel().tolist() for value in parameters]
    room = max(min(drivers.holdable(n * z.itemsize), 2 * WHOLE_VECTOR // len(vectors)), 1 << 16)
    searches = {row: selection.long(n, room, *(value[row] for value in values)) for row in range(len(vectors))}
    summaries, results = dict.fromkeys(searches), np.empty((len(vectors), selection.fields))
    while summaries:
        passes = {}
        for row in list(summaries):
            try:
                passes[row] = _lazy_pass(searches[row].send(summaries.pop(row)), vectors[row])
            except StopIteration as finished:
                results[row] = finished.value
        summaries = dict(zip(passes, compute(*passes.values(), workers=workers), strict=True))
    return results
