"""Moving arrays a block at a time, so that they may be larger than memory."""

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
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fastnmm._cli.errors import require
from fastnmm._engine.tasks import progress_bar, thread_count
from fastnmm._types import Array

if TYPE_CHECKING:
    import dask.array
    import zarr

AnyArray: TypeAlias = "Array | zarr.Array | dask.array.Array"  # the last two are worked on lazily
Shape = tuple[int, ...]
Box = tuple[slice, ...]

BLOCK = 1 << 22  # samples: long enough to hide the cost of a task, and 32 MB as float64
PART = 1 << 27  # bytes of a result that may wait in memory to be written


@dataclass(frozen=True)
class Execution:
    """How a command was asked to run."""

    workers: int | None
    progress: bool


def block_shape(shape: Shape, unit: Shape, size: int | None = None) -> Shape:
    """Return the shape of a block of about `size` samples, in whole units, which grows along the last axes first."""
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


def as_dask(values: AnyArray) -> "dask.array.Array":
    """Return a Zarr or Dask array as a Dask one, on which NumPy's functions work without loading it."""
    dask_array = require("dask.array", "scale", "Zarr")
    if isinstance(values, dask_array.Array):
        return values
    return dask_array.from_array(values, block_shape(values.shape, _unit(values)), name=False)


def computable(values: AnyArray) -> "Array | dask.array.Array":
    return values if isinstance(values, np.ndarray) else as_dask(values)


def each_block(function: Callable[[Array], Array], values: AnyArray, dtype: DTypeLike) -> AnyArray:
    """Return an elementwise function of the values, lazily if they are lazy. The function gives `dtype`."""
    if isinstance(values, np.ndarray):
        return function(values)
    return as_dask(values).map_blocks(function, meta=np.empty((0,) * values.ndim, dtype))


def computed(values: object, execution: Execution, doing: str = "reading") -> Array:
    """Return the value of a lazy expression. No thread outlives the call, so none writes to a removed draft."""
    if not hasattr(values, "compute"):
        return np.asarray(values)
    bar = require("tqdm.dask", "scale", "Zarr").TqdmCallback(desc=doing, leave=False, disable=not execution.progress)
    with bar, ThreadPoolExecutor(thread_count(execution.workers)) as threads:
        return np.asarray(values.compute(scheduler="threads", pool=threads))


def store(values: AnyArray, encode: Callable[[Array], Array], out: AnyArray, execution: Execution) -> None:
    """Fill a NumPy or Zarr array with `encode` of the values."""
    if isinstance(values, np.ndarray):
        _store_in_turn(values, encode, out, execution)
        return
    encoded = as_dask(each_block(encode, values, out.dtype))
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
        computed(writes, execution, "writing")


class _Target:
    """An array hidden from Dask, which would read all of it to name its tasks, and would keep its file mapped."""

    def __init__(self, array: AnyArray) -> None:
        self.array = weakref.proxy(array)

    def __setitem__(self, box: Box, block: Array) -> None:
        self.array[box] = block

    def __dask_tokenize__(self) -> int:
        return id(self)


def _unit(out: AnyArray) -> Shape:
    """Return the shape of one stored piece of an array: a sample, a chunk or a shard."""
    return (1,) * out.ndim if isinstance(out, np.ndarray) else tuple(out.shards or out.chunks)


def _store_in_turn(values: Array, encode: Callable[[Array], Array], out: AnyArray, execution: Execution) -> None:
    if isinstance(out, np.ndarray) and np.isfortran(out):  # follow the order on disk
        values = values.T
        out = out.T
    with progress_bar(values.size, "samples written", execution.progress) as advance:
        for box in boxes(values.shape, block_shape(values.shape, _unit(out))):
            block = np.asarray(values[box])
            out[box] = encode(block)
            advance(block.size)


def in_whole_vectors(values: AnyArray, axis: int, scratch: Path, execution: Execution) -> AnyArray:
    """Return a lazy array whose chunks span an axis. They go by way of a file: Dask would shuffle them in memory."""
    if as_dask(values).numblocks[axis] == 1:
        return values
    store(values, np.asarray, new_npy(scratch, values.shape, values.dtype), execution)

    def read(block_info: dict[None, dict[str, Any]]) -> Array:
        box = tuple(slice(*ends) for ends in block_info[None]["array-location"])
        return np.array(np.load(scratch, "r")[box])

    vector = tuple(length if at == axis else 1 for at, length in enumerate(values.shape))
    dask_array = require("dask.array", "scale", "Zarr")
    chunks = dask_array.core.normalize_chunks(block_shape(values.shape, vector), values.shape)
    return dask_array.map_blocks(read, chunks=chunks, meta=np.empty((0,) * values.ndim, values.dtype))


def reserve(path: Path) -> None:
    """Give a mapped file its disk space now. A full disk is then an error here, and not a crash on writing."""
    size = path.stat().st_size
    free = shutil.disk_usage(path).free
    if size > free:
        raise OSError(errno.ENOSPC, f"the disk has {free:,} bytes free, and the result needs {size:,}")
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)


def new_npy(path: Path, shape: Shape, dtype: DTypeLike, *, fortran: bool = False) -> Array:
    array: Array = np.lib.format.open_memmap(path, "w+", dtype, shape, fortran)
    reserve(path)
    return array
