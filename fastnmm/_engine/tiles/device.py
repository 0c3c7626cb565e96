"""Mapping a function over tiles on a GPU: those of an array that lies there, or of any other, which pass through it.

Reads are made on the host, on copies of their pieces.
"""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._engine import gpu, tasks
from fastnmm._engine.tiles.base import Read, ReadFunction, Result, TileFunction, Tiles, Tiling
from fastnmm._engine.tiles.geometry import Piece, Shape, Sliceable, grid, region, size_with_halo
from fastnmm._engine.tiles.memory import MemoryTiles
from fastnmm._types import Array, Integers

# What a call may hold on a GPU: a little under the documented limit.
FIXED_ALLOWANCE = 200_000_000  # bytes
SHARE_OF_INPUT = 0.2

_one_piece_at_a_time = threading.Lock()  # so that many threads do not multiply that


def _tiles_at_once(piece: Piece, tiling: Tiling, itemsize: int, allowance: float) -> int:
    """Return how many tiles of a piece, with all their rows, fit in so many bytes."""
    samples = size_with_halo(piece.values.shape[1:], tiling.tile, tiling.halo)
    return max(int(allowance) // (len(piece.values) * (samples * itemsize * tiling.copies + tiling.workspace)), 1)


def _map_on_gpu(
    function: TileFunction, tiling: Tiling, device: int, allowance: float, numbers: Integers, piece: Piece, out: Array
) -> None:
    """Do what `function` does, on a GPU and on as many tiles at a time as the allowance holds."""
    cupy = gpu.cupy()
    samples = _tiles_at_once(piece, tiling, out.itemsize, allowance) * math.prod(tiling.tile)
    with _one_piece_at_a_time, gpu.using(device):
        for box in grid(piece.shape, region(piece.shape, tiling.tile, samples)):
            target = out[(slice(None), *box)]
            room = target if gpu.is_on_gpu(out) else cupy.empty(target.shape, out.dtype)
            function(numbers, piece.part(box, tiling.halo).converted(gpu.to_gpu), room)
            if room is not target:
                target[...] = gpu.to_host(room)


@dataclass(frozen=True)
class DeviceTiles(MemoryTiles):
    """The signals of an array that lies on a GPU."""

    # One thread makes the reads, so that every copy is on the caller's stream.

    def read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        with gpu.using(gpu.device_of(self.values)):
            return MemoryTiles.read(dataclasses.replace(self, workers=1), function, reads, halo)

    def _pieces(self, read: Read, halo: Shape) -> list[Piece]:
        return [piece.converted(gpu.to_host) for piece in super()._pieces(read, halo)]

    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Array:
        device = gpu.device_of(self.values)
        assert device is not None
        with gpu.using(device):
            result: Array = gpu.empty(self.axes.shape, self.dtype, device) if out is None else out
            if tiling.runs_on_gpu:
                self._map_stacks(function, tiling, device, result)
            else:
                on_host = MemoryTiles(
                    self.axes, gpu.to_host(self.values), None, self.operand, self.workers, self.progress
                )
                result[...] = gpu.to_gpu(on_host.map(function, tiling))
        return result

    def _map_stacks(self, function: TileFunction, tiling: Tiling, device: int, out: Array) -> None:
        """Fill `out`. Small signals go in far larger stacks than on a CPU, since each kernel costs a launch."""
        allowance = FIXED_ALLOWANCE + SHARE_OF_INPUT * self.values.nbytes
        one = self._stack(range(1))
        length = max(_tiles_at_once(one, tiling, out.itemsize, allowance) // len(grid(one.shape, tiling.tile)), 1)
        results = self.axes.signals(out)
        with tasks.progress_bar(out.size, "samples", self.progress) as advance:
            for start in range(0, self.axes.signal_count, length):
                group = range(start, min(start + length, self.axes.signal_count))
                stack = self._stack(group)
                target = results[self.axes.index(group)].reshape(stack.values.shape)  # a copy, if there are several
                _map_on_gpu(function, tiling, device, allowance, np.array(group), stack, target)
                if len(group) > 1:
                    results[self.axes.index(group)] = target.reshape(len(group), -1, *stack.shape)
                advance(target.size)


@dataclass
class StreamedTiles(Tiles):
    """The tiles of an array in the host's memory or in chunks, which are mapped on a GPU."""

    on_host: Tiles
    device: int

    def __post_init__(self) -> None:
        self.axes = self.on_host.axes
        self.workers = self.on_host.workers
        self.largest_whole_signal = self.on_host.largest_whole_signal

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.on_host.dtype

    def within_memory(self, each: int, shared: int = 0) -> Tiles:
        return dataclasses.replace(self, on_host=self.on_host.within_memory(each, shared))

    def check_out(self, out: Any) -> None:
        self.on_host.check_out(out)

    def read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        return self.on_host.read(function, reads, halo)

    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Sliceable:
        if not tiling.runs_on_gpu:
            raise ValueError("only the default method runs on a GPU; leave out device, or choose method='surelet'")
        on_gpu = functools.partial(_map_on_gpu, function, tiling, self.device, FIXED_ALLOWANCE)
        return self.on_host.map(on_gpu, tiling, out)
