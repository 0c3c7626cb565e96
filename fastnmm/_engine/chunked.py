"""What every operation on Dask and Zarr arrays needs. Dask is optional, and is imported when one is met."""

import math
import threading
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, Union

import numpy as np

from fastnmm._engine import blocks, gpu, tasks
from fastnmm._types import Array

if TYPE_CHECKING:
    import dask.array

DaskArray: TypeAlias = "dask.array.Array"
Data = Union[Array, DaskArray]  # noqa: UP007 (`|` would need Dask at run time)
Box = tuple[slice, ...]

LIBRARIES = "dask.", "zarr."
CHUNK = 1 << 23  # elements in the chunks that we choose: 64 MB, near Dask's own choice


def is_chunked(value: object) -> TypeGuard[DaskArray]:
    return hasattr(value, "chunks") and any(base.__module__.startswith(LIBRARIES) for base in type(value).__mro__)


def dask_array() -> Any:
    """Return the module `dask.array`."""
    try:
        import dask.array
    except ImportError as missing:
        raise ImportError("chunked arrays need Dask: install fastnmm's 'scale' extra") from missing
    return dask.array


def as_dask(array: Any, name: str) -> DaskArray:
    """Return a Dask array whose chunks have known sizes, none of them 0."""
    da = dask_array()
    if not isinstance(array, da.Array):
        chunks = da.core.normalize_chunks("auto", array.shape, 8 * CHUNK, np.float64, array.chunks)
        array = da.from_zarr(array, chunks=chunks)
    if math.isnan(array.size):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")
    if array.size and any(0 in lengths for lengths in array.chunks):
        array = array.rechunk(tuple(tuple(filter(None, lengths)) for lengths in array.chunks))
    return array


def unmasked(values: Any, name: str) -> Array:
    """Return a plain array. The chunks of a Dask array may be masked ones, which shows only when they are computed."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.getmask(values).any():
        raise ValueError(f"{name} has masked entries; drop or fill them first, with .compressed() or .filled()")
    return np.asarray(values)


def compute(*results: Any, workers: int | None) -> tuple[Any, ...]:
    """Return lazy results, computed on the user's scheduler.

    A local one gets `workers` threads, or else as many as Dask's own setting says.
    """
    import dask

    if workers is None:
        workers = dask.config.get("num_workers", None)
    options: dict[str, Any] = {"num_workers": tasks.thread_count(workers)}
    if not threading.main_thread().is_alive() and dask.base.get_scheduler() in (None, dask.threaded.get):
        options["scheduler"] = "synchronous"  # Dask's threads take no work once the main one has ended
    return tuple(dask.compute(*results, **options))


def in_memory(*arrays: Any, workers: int | None) -> tuple[Any, ...]:
    """Return small results, which may be lazy or on a GPU, as NumPy's. Lazy ones are computed together."""
    return compute(*arrays, workers=workers) if any(map(is_chunked, arrays)) else tuple(map(gpu.to_host, arrays))


def _first_in_chunk(box: Box, chunk: Array) -> tuple[int, ...] | None:
    index = blocks.first_not_finite(np.asarray(chunk))
    return None if index is None else tuple(at + part.start for at, part in zip(index, box, strict=True))


def first_not_finite(array: Data, workers: int | None) -> tuple[int, ...] | None:
    if not is_chunked(array):
        with gpu.using(gpu.device_of(array)):
            return blocks.first_not_finite(array)
    from dask import delayed

    boxes = dask_array().core.slices_from_chunks(array.chunks)
    found = compute(*map(delayed(_first_in_chunk), boxes, array.to_delayed().ravel()), workers=workers)
    return min((index for index in found if index is not None), default=None)
