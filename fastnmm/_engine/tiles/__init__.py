"""Reading sample tiles of signals, and mapping a function with a halo over all their tiles, wherever they lie."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from fastnmm._engine import chunked, gpu
from fastnmm._engine.tiles.geometry import Box as Box
from fastnmm._engine.tiles.geometry import Corner as Corner
from fastnmm._engine.tiles.geometry import Piece as Piece
from fastnmm._engine.tiles.geometry import Read as Read
from fastnmm._engine.tiles.geometry import Shape as Shape
from fastnmm._engine.tiles.geometry import SignalAxes as SignalAxes
from fastnmm._engine.tiles.geometry import Sliceable as Sliceable
from fastnmm._engine.tiles.geometry import Tiling as Tiling
from fastnmm._engine.tiles.geometry import box_corner as box_corner
from fastnmm._engine.tiles.geometry import box_shape as box_shape
from fastnmm._engine.tiles.geometry import even_tile as even_tile
from fastnmm._engine.tiles.geometry import grid as grid
from fastnmm._engine.tiles.geometry import pieces_needed as pieces_needed
from fastnmm._engine.tiles.geometry import region as region
from fastnmm._engine.tiles.geometry import shrunk_tile as shrunk_tile
from fastnmm._engine.tiles.geometry import size_with_halo as size_with_halo
from fastnmm._engine.tiles.geometry import spread as spread
from fastnmm._engine.tiles.geometry import whole_box as whole_box
from fastnmm._engine.tiles.lazy import ChunkedTiles
from fastnmm._engine.tiles.memory import DeviceTiles
from fastnmm._engine.tiles.memory import Tiles as Tiles
from fastnmm._types import Array, Mask


def kernels_of(array: Sliceable) -> ModuleType:
    """Return the operations on tiles for the processor that holds an array. Both modules have the same functions."""
    return gpu.kernels_for(array).wavelet  # type: ignore[no-any-return]


def source(
    given: Any, name: str, convert: Callable[[Any, str], tuple[Array, Mask | None]]
) -> tuple[Sliceable, Mask | None]:
    """Return an argument's values and mask. A store stays as it is, so that tasks can read their halos from it."""
    if not chunked.is_chunked(given):
        return (given, None) if gpu.is_on_gpu(given) else convert(given, name)
    return chunked.as_dask(given, name) if isinstance(given, chunked.dask_array().Array) else given, None


def back_end_for(values: Sliceable) -> type[Tiles]:
    return ChunkedTiles if chunked.is_chunked(values) else DeviceTiles if gpu.is_on_gpu(values) else Tiles
