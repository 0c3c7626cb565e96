"""The stream as a Dask array."""

import functools
from typing import Any

import numpy as np

try:
    import dask.array as da
except ImportError as missing:
    raise ImportError("chunked arrays need Dask: install fastnmm's 'scale' extra") from missing

from fastnmm._engine.blocks import Array
from fastnmm._inputs.checks import Data
from fastnmm._random import streams


def _normal_chunk(key: Array, start: int, sigma: float, shape: tuple[int, ...], block_info: Any) -> Array:
    box, dtype = block_info[None]["array-location"], np.dtype(block_info[None]["dtype"])
    chunk = np.empty([stop - first for first, stop in box], dtype)
    # The chunk is made of unbroken runs of the stream, which start at the last axis that it does not span.
    outer = max((at for at, length in enumerate(shape) if chunk.shape[at] < length), default=0)
    for index in np.ndindex(chunk.shape[:outer]) if chunk.size else ():
        corner = [first + (index[at] if at < outer else 0) for at, (first, _) in enumerate(box)]
        position = functools.reduce(lambda flat, at: flat * shape[at] + corner[at], range(len(shape)), 0)
        streams.fill(chunk[(*index, ...)], key, start + position, sigma, dtype, 1)
    return chunk


def lazy_normal(
    shape: tuple[int, ...], chunks: Any, key: Array, start: int, sigma: float, dtype: np.dtype[Any]
) -> Data:
    chunks = da.core.normalize_chunks(chunks, shape, dtype=dtype)
    task = functools.partial(_normal_chunk, key, start, sigma, shape)
    return da.map_blocks(task, chunks=chunks, dtype=dtype, meta=np.empty((0,) * len(shape), dtype))
