"""Scanning sample tiles of signals, and mapping a function with a halo over all their tiles, wherever they lie."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._engine import chunked, gpu, tasks
from fastnmm._engine.tiles.axes import SignalAxes
from fastnmm._engine.tiles.base import Read, Scan, StartScan, TileFunction, Tiles, Tiling
from fastnmm._engine.tiles.device import DeviceTiles, StreamedTiles
from fastnmm._engine.tiles.geometry import (
    Box,
    Corner,
    Piece,
    Shape,
    Sliceable,
    box_corner,
    box_shape,
    box_size,
    even_tile,
    grid,
    pieces_needed,
    region,
    shrunk_tile,
    size_with_halo,
    spread,
    whole_box,
)
from fastnmm._engine.tiles.lazy import ChunkedTiles
from fastnmm._engine.tiles.memory import MemoryTiles
from fastnmm._types import Array, Mask

__all__ = [
    "Box",
    "Corner",
    "Piece",
    "Read",
    "Scan",
    "Shape",
    "SignalAxes",
    "Sliceable",
    "StartScan",
    "TileFunction",
    "Tiles",
    "Tiling",
    "box_corner",
    "box_shape",
    "box_size",
    "even_tile",
    "grid",
    "pieces_needed",
    "region",
    "shrunk_tile",
    "size_with_halo",
    "source",
    "spread",
    "tiles_of",
    "whole_box",
]


def source(
    given: Any, name: str, convert: Callable[[Any, str], tuple[Array, Mask | None]]
) -> tuple[Sliceable, Mask | None]:
    """Return an argument's values and mask. A store stays as it is, so that tasks can read their halos from it."""
    if gpu.is_on_gpu(given):
        return given, None
    if not chunked.is_chunked(given):
        return convert(given, name)
    if isinstance(given, chunked.dask_array().Array):
        return chunked.as_dask(given, name), None
    return given, None


def tiles_of(
    axes: SignalAxes,
    values: Sliceable,
    *,
    mask: Mask | None = None,
    operand: Sliceable | None = None,
    workers: int | None = None,
    progress: bool = False,
    device: gpu.Device = None,
) -> Tiles:
    """Return an array's tiles, on the back end for its kind. A chunked array has its own mask, and no progress bar."""
    tasks.check_workers(workers)
    if chunked.is_chunked(values):
        tiles: Tiles = ChunkedTiles(axes, values, operand, workers)
    else:
        back_end = DeviceTiles if gpu.is_on_gpu(values) else MemoryTiles
        tiles = back_end(axes, values, mask, None if operand is None else np.asarray(operand), workers, progress)
    return tiles if device is None or gpu.is_on_gpu(values) else StreamedTiles(tiles, device)
