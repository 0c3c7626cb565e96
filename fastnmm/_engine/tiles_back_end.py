"""Choosing the back end for an array's tiles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._engine import chunked, tasks
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Sliceable
from fastnmm._engine.tiles_axes import SignalAxes
from fastnmm._engine.tiles_in_chunks import TilesInChunks
from fastnmm._engine.tiles_in_memory import TilesInMemory

Tiles = TilesInMemory | TilesInChunks


def source(
    given: Any, name: str, convert: Callable[[Any, str], tuple[Array, Array | None]]
) -> tuple[Sliceable, Array | None]:
    """An argument's values and mask. A store stays as it is, so that tasks can read their halos straight from it."""
    if not chunked.is_chunked(given):
        return convert(given, name)
    if isinstance(given, chunked.dask_array().Array):
        return chunked.as_dask(given, name), None
    return given, None


def tiles_of(
    axes: SignalAxes,
    values: Sliceable,
    *,
    mask: Array | None = None,
    operand: Sliceable | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Tiles:
    """The signals of a NumPy, Dask or Zarr array. A chunked one carries its own mask, and Dask shows its progress."""
    tasks.check_workers(workers)
    if not isinstance(values, np.ndarray):
        return TilesInChunks(axes, values, operand, workers)
    return TilesInMemory(axes, values, mask, None if operand is None else np.asarray(operand), workers, progress)
