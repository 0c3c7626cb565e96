"""Tiles of Dask and Zarr arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

try:
    import dask.array as da
except ImportError as missing:
    raise ImportError("chunked arrays need Dask: install fastnmm's 'scale' extra") from missing

from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._engine.chunked import as_dask
from fastnmm._engine.tiles import Box
from fastnmm._inputs.checks import Data


def _with_halo(
    function: Callable[[Array, Box, Box], Array], store: Any, depth: Sequence[int], *block: Array, block_info: Any
) -> Array:
    box = tuple(slice(*ends) for ends in block_info[None]["array-location"])
    outer = tuple(
        slice(max(part.start - margin, 0), part.stop + margin) for part, margin in zip(box, depth, strict=True)
    )
    core = tuple(slice(part.start - wide.start, part.stop - wide.start) for part, wide in zip(box, outer, strict=True))
    return function(block[0] if block else store[outer], box, core)


def map_with_halo(
    function: Callable[[Array, Box, Box], Array], array: Any, chunk: Sequence[int], depth: Sequence[int]
) -> Data:
    """`function(block, box, core)` for each box of a grid. The block has the box at `core`, and `depth` around it."""
    chunks = list(da.core.normalize_chunks(tuple(chunk), array.shape))
    for axis, (lengths, margin) in enumerate(zip(chunks, depth, strict=True)):
        if len(lengths) > 1 and lengths[-1] < margin:  # a halo comes from one neighbour
            chunks[axis] = (*lengths[:-2], sum(lengths[-2:]))
    dtype = working_dtype(array.dtype)
    options = {"chunks": tuple(chunks), "dtype": dtype, "meta": np.empty((0,) * array.ndim, dtype)}
    if not isinstance(array, da.Array):  # each task reads its own halo from a store, so nothing waits in memory
        return da.map_blocks(functools.partial(_with_halo, function, array, depth), **options)
    shared = {axis: margin if len(chunks[axis]) > 1 else 0 for axis, margin in enumerate(depth)}
    blocks = da.overlap.overlap(as_dask(array, "x").rechunk(tuple(chunks)), shared, "none", allow_rechunk=False)
    return da.map_blocks(functools.partial(_with_halo, function, None, depth), blocks, **options)
