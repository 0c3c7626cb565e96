"""Reading sample tiles of signals, and mapping a function with a halo over all their tiles, wherever they lie."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._engine import chunked, gpu, tasks
from fastnmm._engine.tiles.base import Read as Read
from fastnmm._engine.tiles.base import ReadFunction as ReadFunction
from fastnmm._engine.tiles.base import TileFunction as TileFunction
from fastnmm._engine.tiles.base import Tiles as Tiles
from fastnmm._engine.tiles.base import Tiling as Tiling
from fastnmm._engine.tiles.base import kernels_of as kernels_of
from fastnmm._engine.tiles.device import DeviceTiles, StreamedTiles
from fastnmm._engine.tiles.geometry import Box as Box
from fastnmm._engine.tiles.geometry import Corner as Corner
from fastnmm._engine.tiles.geometry import Piece as Piece
from fastnmm._engine.tiles.geometry import Shape as Shape
from fastnmm._engine.tiles.geometry import SignalAxes as SignalAxes
from fastnmm._engine.tiles.geometry import Sliceable as Sliceable
from fastnmm._engine.tiles.geometry import box_corner as box_corner
from fastnmm._engine.tiles.geometry import box_shape as box_shape
from fastnmm._engine.tiles.geometry import box_size as box_size
from fastnmm._engine.tiles.geometry import even_tile as even_tile
from fastnmm._engine.tiles.geometry import grid as grid
from fastnmm._engine.tiles.geometry import pieces_needed as pieces_needed
from fastnmm._engine.tiles.geometry import region as region
from fastnmm._engine.tiles.geometry import shrunk_tile as shrunk_tile
from fastnmm._engine.tiles.geometry import size_with_halo as size_with_halo
from fastnmm._engine.tiles.geometry import spread as spread
from fastnmm._engine.tiles.geometry import whole_box as whole_box
from fastnmm._engine.tiles.lazy import ChunkedTiles
from fastnmm._engine.tiles.memory import MemoryTiles
from fastnmm._types import Array, Mask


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
