"""Filling an array whose elements depend only on their flat index in C order: in memory, or lazily."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._engine import chunked, gpu, tasks
from fastnmm._engine.blocks import SHORT, Rows, Span, converted, task_spans
from fastnmm._engine.chunked import Data
from fastnmm._engine.vectors.device import spans_on_gpu
from fastnmm._types import Array

# Called with a flat index and a contiguous 1-D array, which it fills with the elements from that index on.
Writer = Callable[[int, Array], None]


def new(write: Writer, shape: tuple[int, ...], dtype: np.dtype[Any], workers: int | None, device: gpu.Device) -> Array:
    """Return a new array, filled by `write`."""
    with gpu.using(device):
        result = gpu.empty(shape, dtype, device)
        if 0 < result.size <= SHORT:  # a plan would take longer than the work
            write(0, result.ravel())
        else:
            fill(write, result, dtype, workers)
    return result


def fill(write: Writer, out: Array, dtype: np.dtype[Any], workers: int | None) -> None:
    """Fill `out`, which may have any layout. `write` is given arrays of `dtype`."""
    if not out.size:
        return
    sink = Rows(out, out.size, dtype)

    def fill_blocks(blocks: list[Span]) -> None:
        for block in blocks:
            start, _ = block
            room = sink.room(block)
            write(start, room[0])
            sink.write(block, room)

    if gpu.is_on_gpu(out):
        with gpu.using(gpu.device_of(out)):
            fill_blocks(spans_on_gpu((0, out.size), out, sink.width, sink.direct))
    else:
        spans = task_spans(out.size, out.size)
        tasks.run(lambda span: fill_blocks([span] if sink.direct else converted(span, out.size)), spans, workers)


def _new_chunk(write: Writer, shape: tuple[int, ...], block_info: Any) -> Array:
    extents = block_info[None]["array-location"]
    chunk = np.empty([stop - start for start, stop in extents], block_info[None]["dtype"])
    if not chunk.size:
        return chunk

    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    corner = sum(start * stride for (start, _), stride in zip(extents, strides, strict=True))

    # Flat indices run on unbroken from the last axis that the chunk does not span.
    run_axis = max((axis for axis, length in enumerate(shape) if chunk.shape[axis] < length), default=0)
    for index in np.ndindex(chunk.shape[:run_axis]):
        offset = sum(step * stride for step, stride in zip(index, strides, strict=False))
        write(corner + offset, chunk[(*index, ...)].reshape(-1))
    return chunk


def lazy(write: Writer, shape: tuple[int, ...], dtype: np.dtype[Any], chunks: Any) -> Data:
    """Return a Dask array with these `chunks`. `write` must pickle."""
    da = chunked.dask_array()
    return da.map_blocks(
        functools.partial(_new_chunk, write, shape),
        chunks=da.core.normalize_chunks(chunks, shape, dtype=dtype),
        dtype=dtype,
        meta=np.empty((0,) * len(shape), dtype),
    )
