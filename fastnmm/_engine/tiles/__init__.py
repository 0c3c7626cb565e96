"""Studying sample tiles of signals, and mapping a function with a halo over all their tiles, wherever they lie."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._engine import chunked, tasks
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles.axes import SignalAxes
from fastnmm._engine.tiles.base import Reading, Study, Tiles, Tiling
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
    spread,
    whole_box,
)
from fastnmm._engine.tiles.lazy import ChunkedTiles
from fastnmm._engine.tiles.memory import MemoryTiles
from fastnmm._engine.tiles.workspaces import workspace

__all__ = [
    "Box",
    "Corner",
    "Piece",
    "Reading",
    "Shape",
    "SignalAxes",
    "Sliceable",
    "Study",
    "Tiles",
    "Tiling",
    "box_corner",
    "box_shape",
    "box_size",
    "even_tile",
    "grid",
    "pieces_needed",
    "region",
    "source",
    "spread",
    "tiles_of",
    "whole_box",
    "workspace",
]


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
    """The one place where the back end is chosen. A chunked array carries its own mask, and shows no progress."""
    tasks.check_workers(workers)
    if not isinstance(values, np.ndarray):
        return ChunkedTiles(axes, values, operand, workers)
    return MemoryTiles(axes, values, mask, None if operand is None else np.asarray(operand), workers, progress)
