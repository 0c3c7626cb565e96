"""Reading and mapping the tiles of Dask and Zarr arrays.

Chunks are cut along the tiles, so a result has the bits of the in-memory one.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fastnmm._engine import chunked, outputs, tasks
from fastnmm._engine.tiles.geometry import (
    Piece,
    Read,
    ReadFunction,
    Result,
    Shape,
    SignalAxes,
    Sliceable,
    TileFunction,
    Tiling,
    region,
    whole_box,
)
from fastnmm._engine.tiles.memory import Tiles
from fastnmm._types import Array, Mask

BLOCK = 1 << 22  # samples that a task takes: enough to hide Dask's cost for it


class ChunkedTiles(Tiles):
    """The signals of a Dask or Zarr array, which has its own mask and no progress bar. The operand is of any kind."""

    largest_whole_signal = 1 << 25  # a task that holds a few copies of them stays under a gigabyte

    def within_memory(self, each: int, shared: int = 0) -> Self:
        return self

    def check_out(self, out: Any) -> None:
        if out is not None:
            raise ValueError(outputs.NO_OUT_WHEN_LAZY)

    def _read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        import dask

        shape, channels = self.layout.signal_shape, self.layout.channels
        signals: list[chunked.DaskArray] = [self.layout.signals(self._as_dask(array)) for array in self._arrays()]
        arrays = [array.reshape(-1, channels, *shape) for array in signals]
        calls = []
        if self.layout.signal_size > BLOCK:
            values, *operand = (array.reshape(-1, *shape) for array in arrays)
            everything = Piece(values, None, operand[0] if operand else None, whole_box(shape))
            for group, boxes in reads:
                stack = everything.rows(slice(group.start * channels, group.stop * channels))
                task = functools.partial(_read_pieces, function, group)
                calls.append(dask.delayed(task)([stack.part(box, halo) for box in boxes]))
        else:
            # A task for each read would cost Dask more than the work, so each takes a block of whole stacks.
            length = self.axes.stack_length * max(BLOCK // (self.axes.stack_length * self.axes.signal_size), 1)
            blocks = [array.rechunk((length, -1, -1, -1, -1)).to_delayed().ravel() for array in arrays]
            for number, own in itertools.groupby(reads, lambda read: read.group.start // length):
                task = functools.partial(_read_block, function, list(own), halo, number * length)
                calls.append(dask.delayed(task)([each[number] for each in blocks]))
        return [result for results in chunked.compute(*calls, workers=self.workers) for result in results]

    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Sliceable:
        function, tiling = self._on_own_pieces(function, tiling)
        da = chunked.dask_array()
        halo_along = dict(zip(self.layout.axes[::-1], tiling.halo[::-1], strict=False))
        halo = [halo_along.get(axis, 0) for axis in range(len(self.layout.shape))]
        chunks = self._chunks(tiling.tile, halo)
        shared = {axis: margin if len(chunks[axis]) > 1 else 0 for axis, margin in enumerate(halo)}

        # Each task reads its own halo from a store, so that nothing waits in memory for a neighbour.
        stores = [
            None if array.shape != self.layout.shape or isinstance(array, np.ndarray | da.Array) else array
            for array in self._arrays()
        ]
        overlapped = [
            da.overlap.overlap(self._as_dask(array).rechunk(chunks), shared, "none", allow_rechunk=False)
            for array, store in zip(self._arrays(), stores, strict=True)
            if store is None
        ]
        task = functools.partial(_map_block, function, tiling, self.layout, halo, stores)
        meta = np.empty((0,) * len(halo), self.result_dtype)
        return da.map_blocks(task, *overlapped, chunks=chunks, dtype=meta.dtype, meta=meta)

    def _arrays(self) -> list[Sliceable]:
        return [self.values] if self.operand is None else [self.values, self.operand]

    def _as_dask(self, array: Sliceable) -> chunked.DaskArray:
        da = chunked.dask_array()
        lazy = da.from_array(array, name=False) if isinstance(array, np.ndarray) else chunked.as_dask(array, "x")
        return da.broadcast_to(lazy, self.layout.shape)

    def _chunks(self, tile: Shape, halo: list[int]) -> tuple[Shape, ...]:
        """Return chunks that hold whole tiles from every channel, and from as many signals as make up a block.

        A last one that is shorter than the halo is joined to the one before, which needs it.
        """
        layout = self.layout
        box = region(layout.signal_shape, tile, BLOCK // layout.channels)
        lengths = dict(zip(layout.axes[::-1], box[::-1], strict=False)) | dict.fromkeys(layout.channel, layout.channels)
        for axis in layout.batch[::-1]:
            lengths[axis] = min(max(BLOCK // math.prod(lengths.values()), 1), layout.shape[axis])
        chunk = tuple(lengths.get(axis, 1) for axis in range(len(layout.shape)))
        return tuple(
            (*cuts[:-2], sum(cuts[-2:])) if cuts[-1] < margin else cuts
            for cuts, margin in zip(chunked.dask_array().core.normalize_chunks(chunk, layout.shape), halo, strict=True)
        )


def _mask_of(block: Array) -> Mask | None:
    return np.ma.getmaskarray(block) if np.ma.is_masked(block) else None


def _in_memory(layout: SignalAxes, values: Array, operand: Array | None = None) -> Tiles:
    """Return the tiles of a block."""
    return Tiles(dataclasses.replace(layout, shape=values.shape), np.asarray(values), _mask_of(values), operand, 1)


@tasks.serial()
def _read_pieces(function: ReadFunction[Result], group: range, pieces: list[Piece]) -> list[Result]:
    plain = [piece._replace(values=np.asarray(piece.values), mask=_mask_of(piece.values)) for piece in pieces]
    return [function(np.array(group), plain)]


@tasks.serial()
def _read_block(
    function: ReadFunction[Result], reads: list[Read], halo: Shape, first: int, blocks: list[Array]
) -> list[Result]:
    """Make some reads of a block that holds the signals from `first` on."""
    tiles = _in_memory(SignalAxes(blocks[0].shape, (2, 3, 4), (1,)), *blocks)
    reads = [Read(range(group.start - first, group.stop - first), boxes) for group, boxes in reads]
    return tiles.read(lambda numbers, pieces: function(first + numbers, pieces), reads, halo)


@tasks.serial()
def _map_block(
    function: TileFunction,
    tiling: Tiling,
    layout: SignalAxes,
    halo: list[int],
    stores: list[Sliceable | None],
    *brought: Array,
    block_info: Any,
) -> Array:
    """Return the result for a chunk. Dask has `brought` the blocks of the arrays whose `stores` are None."""
    starts, stops = np.array(block_info[None]["array-location"], int).reshape(-1, 2).T
    firsts = np.maximum(starts - halo, 0)
    outer = tuple(map(slice, firsts.tolist(), (stops + halo).tolist()))
    core = tuple(map(slice, (starts - firsts).tolist(), (stops - firsts).tolist()))
    from_dask = iter(brought)
    tiles = _in_memory(layout, *[next(from_dask) if store is None else store[outer] for store in stores])
    unused = 3 - len(layout.axes)
    tiles.core = (slice(0, 1),) * unused + tuple(core[axis] for axis in layout.axes)
    tiles.origin = (0,) * unused + tuple(outer[axis].start for axis in layout.axes)

    places = np.ix_(*(np.arange(starts[axis], stops[axis]) for axis in layout.batch))
    numbers = np.ravel(np.ravel_multi_index(places, layout.batch_shape) if layout.batch else 0)
    result = np.empty(stops - starts, tiles.dtype)
    tiles.map(lambda within, piece, out: function(numbers[within], piece, out), tiling, result)
    return result if tiles.mask is None else np.ma.masked_array(result, tiles.mask[core])
