"""Moving arrays a block at a time, so that they may be larger than memory."""

import errno
import math
import os
import shutil
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fastnmm._cli.errors import require
from fastnmm._engine.tasks import progress_bar, thread_count
from fastnmm._engine.tiles.geometry import Box, Shape, Sliceable, grid
from fastnmm._types import Array

DaskArray: TypeAlias = Any  # Dask is optional, and has no types of its own
BLOCK = 1 << 22  # samples: long enough to hide the cost of a task, and 32 MB as float64
PART = 1 << 27  # bytes of a result that may wait in memory to be written

# How the command was asked to run.
WORKERS: ContextVar[int | None] = ContextVar("workers", default=None)
PROGRESS = ContextVar("progress", default=False)


def dask_array() -> Any:
    return require("dask.array", "scale", "Zarr")


def block_shape(shape: Shape, unit: Shape, size: int | None = None) -> Shape:
    """Return the shape of a block of about `size` samples, in whole units, which grows along the last axes first."""
    size = size or BLOCK
    block = list(unit)
    for axis in reversed(range(len(shape))):
        units_that_fit = max(size // math.prod(block), 1)
        units_in_axis = max(math.ceil(shape[axis] / unit[axis]), 1)
        block[axis] *= min(units_that_fit, units_in_axis)
    return tuple(block)


def boxes(shape: Shape, unit: Shape, size: int | None = None) -> list[Box]:
    return grid(shape, block_shape(shape, unit, size))


def computable(values: Sliceable) -> Array | DaskArray:
    """Return an array on which NumPy's functions work without loading it, which for Zarr is a Dask array."""
    if isinstance(values, np.ndarray) or hasattr(values, "compute"):
        return values
    return dask_array().from_array(values, block_shape(values.shape, _unit(values)), name=False)


def each_block(function: Callable[[Array], Array], values: Sliceable, dtype: DTypeLike) -> Array | DaskArray:
    """Return an elementwise function of the values, lazily if they are lazy. The function gives `dtype`."""
    if isinstance(values, np.ndarray):
        return function(values)
    return dask_array().map_blocks(function, computable(values), meta=np.empty((0,) * values.ndim, dtype))


def computed(values: object, doing: str = "reading") -> Array:
    """Return the value of a lazy expression. No thread outlives the call, so none writes to a removed draft."""
    if not hasattr(values, "compute"):
        return np.asarray(values)
    bar = require("tqdm.dask", "scale", "Zarr").TqdmCallback(desc=doing, leave=False, disable=not PROGRESS.get())
    with bar, ThreadPoolExecutor(thread_count(WORKERS.get())) as threads:
        return np.asarray(values.compute(scheduler="threads", pool=threads))


def store(values: Sliceable, encode: Callable[[Array], Array], out: Sliceable) -> None:
    """Fill a NumPy or Zarr array with `encode` of the values."""
    if not isinstance(values, np.ndarray):
        if values.size:
            _store_lazily(each_block(encode, values, out.dtype), out)
        return
    if isinstance(out, np.ndarray) and np.isfortran(out):  # follow the order on disk
        values = values.T
        out = out.T
    with progress_bar(values.size, "samples written", PROGRESS.get() and values.size > BLOCK) as advance:
        for box in boxes(values.shape, _unit(out)):
            out[box] = encode(np.asarray(values[box]))
            advance(values[box].size)


def _store_lazily(encoded: DaskArray, out: Sliceable) -> None:
    # Two tasks must never write to one file of a Zarr array.
    lengths = zip(encoded.chunksize, _unit(out), strict=True)
    whole_units = tuple(max(length // unit, 1) * unit for length, unit in lengths)
    regrouped = encoded.rechunk(whole_units)
    # Dask may keep any number of chunks waiting to be regrouped, so then it gets one part of the array at a time.
    least_part = out.shape if regrouped.chunks == encoded.chunks else whole_units
    for box in boxes(out.shape, least_part, PART // out.dtype.itemsize):
        computed(regrouped[box].store(_Target(out), regions=box, lock=False, compute=False), "writing")


class _Target:
    """An array hidden from Dask, which would read all of it to name its tasks, and would keep its file mapped."""

    def __init__(self, array: Sliceable) -> None:
        self.array = weakref.proxy(array)

    def __setitem__(self, box: Box, block: Array) -> None:
        self.array[box] = block

    def __dask_tokenize__(self) -> int:
        return id(self)


def _unit(out: Sliceable) -> Shape:
    """Return the shape of one stored piece of an array: a sample, a chunk or a shard."""
    return (1,) * out.ndim if isinstance(out, np.ndarray) else tuple(out.shards or out.chunks)


def in_whole_vectors(values: Sliceable, axis: int, scratch: Path) -> Sliceable:
    """Return a lazy array whose chunks span an axis. They go by way of a file: Dask would shuffle them in memory."""
    if dask_array().asarray(computable(values)).numblocks[axis] == 1:
        return values
    store(values, np.asarray, new_npy(scratch, values, values.dtype))

    def read(block_info: dict[None, dict[str, Any]]) -> Array:
        box = tuple(slice(*ends) for ends in block_info[None]["array-location"])
        return np.array(np.load(scratch, "r")[box])

    vector = tuple(length if at == axis else 1 for at, length in enumerate(values.shape))
    chunks = dask_array().core.normalize_chunks(block_shape(values.shape, vector), values.shape)
    return dask_array().map_blocks(read, chunks=chunks, meta=np.empty((0,) * values.ndim, values.dtype))


def reserve(path: Path) -> None:
    """Give a mapped file its disk space now. A full disk is then an error here, and not a crash on writing."""
    size = path.stat().st_size
    free = shutil.disk_usage(path).free
    if size > free:
        raise OSError(errno.ENOSPC, f"the disk has {free:,} bytes free, and the result needs {size:,}")
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)


def new_npy(path: Path, like: Sliceable, dtype: DTypeLike) -> Array:
    """Return a mapped file with the shape of an array, and with its order if that is mapped too."""
    is_fortran = isinstance(like, np.memmap) and np.isfortran(like)
    array: Array = np.lib.format.open_memmap(path, "w+", dtype, like.shape, is_fortran)
    reserve(path)
    return array
