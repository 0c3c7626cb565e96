"""Reading and mapping the tiles of Dask and Zarr arrays.

Chunks are cut along the tiles, so a result has the bits of the in-memory one.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine import chunked, outputs, tasks
from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.tiles.base import Read, ReadFunction, Result, TileFunction, Tiles, Tiling
from fastnmm._engine.tiles.geometry import Box, Piece, Shape, SignalAxes, Sliceable, box_shape, region, whole_box
from fastnmm._engine.tiles.memory import MemoryTiles
from fastnmm._types import Array, Integers, Mask

BLOCK = 1 << 22  # samples that a task takes: enough to hide Dask's cost for it


@dataclass(frozen=True)
class ChunkedTiles(Tiles):
    """The signals of a Dask or Zarr array. `operand` is a second array, of any kind, that broadcasts against it."""

    axes: SignalAxes
    values: Sliceable
    operand: Sliceable | None
    workers: int | None

    largest_whole_signal = 1 << 25  # samples: a task that holds a few copies of them stays under a gigabyte

    @property
    def dtype(self) -> np.dtype[Any]:
        return working_dtype(self.values.dtype)

    def check_out(self, out: Any) -> None:
        if out is not None:
            raise ValueError(outputs.NO_OUT_WHEN_LAZY)

    def read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        import dask

        shape, channels = self.axes.signal_shape, self.axes.channels
        arrays: list[chunked.DaskArray] = [
            self.axes.signals(self._as_dask(array)).reshape(-1, channels, *shape) for array in self._arrays()
        ]
        calls = []
        if self.axes.signal_size > BLOCK:
            values, *operand = (array.reshape(-1, *shape) for array in arrays)
            everything = Piece(values, whole_box(shape), None, *operand)
            for group, boxes in reads:
                stack = everything.rows(slice(group.start * channels, group.stop * channels))
                task = functools.partial(_read_pieces, function, np.array(group))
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
        da = chunked.dask_array()
        box = region(self.axes.signal_shape, tiling.tile, BLOCK // self.axes.channels)
        halo_along = dict(zip(self.axes.axes[::-1], tiling.halo[::-1], strict=False))
        halo = [halo_along.get(axis, 0) for axis in range(len(self.axes.shape))]
        chunks = _long_enough(self._chunks(box), halo)
        shared = {axis: margin if len(chunks[axis]) > 1 else 0 for axis, margin in enumerate(halo)}

        # Each task reads its own halo from a store, so that nothing waits in memory for a neighbour.
        stores = [array if self._is_store(array) else None for array in self._arrays()]
        overlapped = [
            da.overlap.overlap(self._as_dask(array).rechunk(chunks), shared, "none", allow_rechunk=False)
            for array, store in zip(self._arrays(), stores, strict=True)
            if store is None
        ]
        task = functools.partial(_map_block, _Mapping(function, tiling, self.axes, halo, stores))
        meta = np.empty((0,) * len(halo), self.dtype)
        return da.map_blocks(task, *overlapped, chunks=chunks, dtype=self.dtype, meta=meta)

    def _arrays(self) -> list[Sliceable]:
        return [self.values] if self.operand is None else [self.values, self.operand]

    def _is_store(self, array: Sliceable) -> bool:
        da = chunked.dask_array()
        return array.shape == self.axes.shape and not isinstance(array, np.ndarray | da.Array)

    def _as_dask(self, array: Sliceable) -> chunked.DaskArray:
        da = chunked.dask_array()
        lazy = da.from_array(array, name=False) if isinstance(array, np.ndarray) else chunked.as_dask(array, "x")
        return da.broadcast_to(lazy, self.axes.shape)

    def _chunks(self, box: Shape) -> tuple[Shape, ...]:
        """Return chunks that hold this box from every channel, and from as many signals as make up a block."""
        da = chunked.dask_array()
        lengths = dict(zip(self.axes.axes[::-1], box[::-1], strict=False))
        lengths |= dict.fromkeys(self.axes.channel, self.axes.channels)
        for axis in self.axes.batch[::-1]:
            lengths[axis] = min(max(BLOCK // math.prod(lengths.values()), 1), self.axes.shape[axis])
        chunk = tuple(lengths.get(axis, 1) for axis in range(len(self.axes.shape)))
        return tuple(da.core.normalize_chunks(chunk, self.axes.shape))


def _long_enough(chunks: tuple[Shape, ...], halo: Sequence[int]) -> tuple[Shape, ...]:
    """Return the chunks, with a last one that is shorter than the halo joined to the one before, which needs it."""
    return tuple(
        (*lengths[:-2], sum(lengths[-2:])) if len(lengths) > 1 and lengths[-1] < margin else lengths
        for lengths, margin in zip(chunks, halo, strict=True)
    )


def _mask_of(block: Array) -> Mask | None:
    return np.ma.getmaskarray(block) if np.ma.is_masked(block) else None


def _read_pieces(function: ReadFunction[Result], numbers: Integers, pieces: list[Piece]) -> list[Result]:
    plain = [piece._replace(values=np.asarray(piece.values), mask=_mask_of(piece.values)) for piece in pieces]
    with tasks.serial():
        return [function(numbers, plain)]


def _read_block(
    function: ReadFunction[Result], reads: list[Read], halo: Shape, first: int, blocks: list[Array]
) -> list[Result]:
    """Make some reads of a block that holds the signals from `first` on."""
    tiles = _in_memory(SignalAxes(blocks[0].shape, (2, 3, 4), (1,)), blocks)
    reads = [Read(range(group.start - first, group.stop - first), boxes) for group, boxes in reads]
    with tasks.serial():
        return tiles.read(lambda numbers, pieces: function(first + numbers, pieces), reads, halo)


def _in_memory(axes: SignalAxes, blocks: Sequence[Array]) -> MemoryTiles:
    """Return the tiles of a block of the values, and perhaps of one of the operand."""
    values = blocks[0]
    operand = blocks[1] if len(blocks) > 1 else None
    return MemoryTiles(dataclasses.replace(axes, shape=values.shape), np.asarray(values), _mask_of(values), operand, 1)


def _signal_numbers(axes: SignalAxes, box: Box) -> Integers:
    """Return the numbers of the signals that a box of the array has parts of."""
    ranges = np.ix_(*(np.arange(box[axis].start, box[axis].stop) for axis in axes.batch))
    return np.ravel(np.ravel_multi_index(ranges, axes.batch_shape) if axes.batch else 0)


class _Mapping(NamedTuple):
    function: TileFunction
    tiling: Tiling
    axes: SignalAxes
    halo: list[int]  # along each axis of the array
    stores: list[Sliceable | None]  # for the values and the operand; None if Dask brings the block


def _map_block(mapping: _Mapping, *brought: Array, block_info: Any) -> Array:
    box = tuple(slice(*ends) for ends in block_info[None]["array-location"])
    outer = tuple(
        slice(max(side.start - margin, 0), side.stop + margin) for side, margin in zip(box, mapping.halo, strict=True)
    )
    core = tuple(slice(side.start - wide.start, side.stop - wide.start) for side, wide in zip(box, outer, strict=True))
    from_dask = iter(brought)
    tiles = _in_memory(mapping.axes, [next(from_dask) if store is None else store[outer] for store in mapping.stores])

    numbers = _signal_numbers(mapping.axes, box)
    unused = 3 - len(mapping.axes.axes)
    signal_core = (slice(0, 1),) * unused + tuple(core[axis] for axis in mapping.axes.axes)
    origin = (0,) * unused + tuple(outer[axis].start for axis in mapping.axes.axes)
    result = np.empty(box_shape(box), tiles.dtype)

    def renumbered(within: Integers, piece: Piece, out: Array) -> None:
        mapping.function(numbers[within], piece, out)

    with tasks.serial():
        tiles.map_core(renumbered, mapping.tiling, result, signal_core, origin)
    return result if tiles.mask is None else np.ma.masked_array(result, tiles.mask[core])
