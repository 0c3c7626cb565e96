"""Moving arrays a block at a time, so that they may be larger than memory.

An array here is a NumPy one, perhaps mapped from a file, or a Zarr or Dask one, which is worked on lazily.
"""

import errno
import itertools
import math
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastnmm._cli.errors import require
from fastnmm._engine.tasks import progress_bar, thread_count

Array = NDArray[Any]
Shape = tuple[int, ...]
Box = tuple[slice, ...]

BLOCK = 1 << 22  # samples: long enough to hide the cost of a task, and 32 MB as float64
PART = 1 << 27  # bytes of a result that may wait in memory to be written


@dataclass(frozen=True)
class Effort:
    """How a command was asked to run."""

    workers: int | None
    progress: bool


def block_shape(shape: Shape, unit: Shape, size: int | None = None) -> Shape:
    """As many whole units as make about `size` samples, taken along the last axes first."""
    size = size or BLOCK
    block = list(unit)
    for axis in reversed(range(len(shape))):
        units_that_fit = max(size // math.prod(block), 1)
        units_in_axis = max(math.ceil(shape[axis] / unit[axis]), 1)
        block[axis] *= min(units_that_fit, units_in_axis)
    return tuple(block)


def boxes(shape: Shape, block: Shape) -> Iterator[Box]:
    cuts = [
        [slice(start, start + step) for start in range(0, length, step)]
        for length, step in zip(shape, block, strict=True)
    ]
    return itertools.product(*cuts)


def computable(values: Any) -> Any:
    """An array that NumPy's functions work on without loading it: a Zarr array becomes a Dask one."""
    if hasattr(values, "__array_ufunc__"):
        return values
    dask_array = require("dask.array", "scale", "Zarr")
    return dask_array.from_array(values, block_shape(values.shape, _unit(values)), name=False)


def each_block(function: Callable[[Array], Array], values: Any, dtype: DTypeLike) -> Any:
    """Apply a function of single samples, which returns `dtype`."""
    if isinstance(values, np.ndarray):
        return function(values)
    return computable(values).map_blocks(function, meta=np.empty((0,) * values.ndim, dtype))


def computed(values: Any, effort: Effort, doing: str = "reading") -> Any:
    """The value of a lazy expression. No thread outlives the call, so none writes to a draft that is being removed."""
    if not hasattr(values, "compute"):
        return values
    bar = require("tqdm.dask", "scale", "Zarr").TqdmCallback(desc=doing, leave=False, disable=not effort.progress)
    with bar, ThreadPoolExecutor(thread_count(effort.workers)) as threads:
        return values.compute(scheduler="threads", pool=threads)


def store(values: Any, encode: Callable[[Array], Array], out: Any, effort: Effort) -> None:
    """Fill a NumPy or Zarr array with `encode` of the values."""
    if isinstance(values, np.ndarray):
        _store_in_turn(values, encode, out, effort)
        return
    encoded = each_block(encode, values, out.dtype)
    # Two tasks must never write to one file of a Zarr array.
    whole_units = tuple(
        max(length // unit, 1) * unit for length, unit in zip(encoded.chunksize, _unit(out), strict=True)
    )
    if not encoded.size:
        return
    regrouped = encoded.rechunk(whole_units)
    # Dask may keep any number of chunks waiting to be regrouped, so then it gets one part of the array at a time.
    is_regrouped = regrouped.chunks != encoded.chunks
    part = block_shape(out.shape, whole_units, PART // out.dtype.itemsize) if is_regrouped else out.shape
    for box in boxes(out.shape, part):
        writes = regrouped[box].store(_Target(out), regions=box, lock=False, compute=False)
        computed(writes, effort, "writing")


class _Target:
    """Hides an array from Dask, which would read all of it to name its tasks, and would keep its file mapped."""

    def __init__(self, array: Any) -> None:
        self.array = weakref.proxy(array)

    def __setitem__(self, box: Box, block: Array) -> None:
        self.array[box] = block

    def __dask_tokenize__(self) -> int:
        return id(self)


def _unit(out: Any) -> Shape:
    """The least that can be written without touching anything else."""
    return (1,) * out.ndim if isinstance(out, np.ndarray) else tuple(out.shards or out.chunks)


def _store_in_turn(values: Array, encode: Callable[[Array], Array], out: Any, effort: Effort) -> None:
    if isinstance(out, np.ndarray) and np.isfortran(out):  # follow the order on disk
        values = values.T
        out = out.T
    with progress_bar(values.size, "samples written", effort.progress) as advance:
        for box in boxes(values.shape, block_shape(values.shape, _unit(out))):
            block = np.asarray(values[box])
            out[box] = encode(block)
            advance(block.size)


def in_whole_vectors(values: Any, axis: int, scratch: Path, effort: Effort) -> Any:
    """A lazy array whose chunks span an axis. They go by way of a file, since Dask would shuffle them in memory."""
    values = computable(values)
    if values.numblocks[axis] == 1:
        return values
    store(values, np.asarray, new_npy(scratch, values.shape, values.dtype), effort)

    def read(block_info: Any) -> Array:
        box = tuple(slice(*ends) for ends in block_info[None]["array-location"])
        return np.array(np.load(scratch, "r")[box])

    vector = tuple(length if at == axis else 1 for at, length in enumerate(values.shape))
    dask_array = require("dask.array", "scale", "Zarr")
    chunks = dask_array.core.normalize_chunks(block_shape(values.shape, vector), values.shape)
    return dask_array.map_blocks(read, chunks=chunks, meta=np.empty((0,) * values.ndim, values.dtype))


def require_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise OSError(errno.ENOSPC, f"the disk has {free:,} bytes free, and the result needs {size:,}")


def reserve(path: Path) -> None:
    """Give a mapped file its disk space now. A full disk is then an error here, and not a crash on writing."""
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)


def new_npy(path: Path, shape: Shape, dtype: DTypeLike, *, fortran: bool = False) -> Array:
    require_space(path.parent, math.prod(shape) * np.dtype(dtype).itemsize)
    array: Array = np.lib.format.open_memmap(path, "w+", dtype, shape, fortran)
    reserve(path)
    return array
