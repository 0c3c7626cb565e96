"""Reading the signals of a NumPy array, and mapping a function over their tiles, on the pool's threads."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._engine import outputs, tasks
from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.tiles.base import Read, ReadFunction, Result, TileFunction, Tiles, Tiling
from fastnmm._engine.tiles.geometry import (
    LARGEST_STACK,
    Box,
    Piece,
    Shape,
    SignalAxes,
    box_shape,
    grid,
    region,
    size_with_halo,
    whole_box,
)
from fastnmm._types import Array, Mask

TASKS_WANTED = 16  # of each signal, so that the threads finish together
USUAL_TASK = 1 << 20  # samples
LARGEST_TASK = 1 << 22  # for a signal that has twice TASKS_WANTED of them. Fewer tasks mean less time with the GIL.

# What all the threads together may hold: a little under the documented limit.
FIXED_ALLOWANCE = 100_000_000  # bytes
SAMPLE_ALLOWANCE = 0.75  # bytes more for each sample of the array
WORKER_ALLOWANCE = 64_000_000  # bytes more for each thread after the first


@dataclass(frozen=True)
class MemoryTiles(Tiles):
    """The signals of an array. `operand` is a second array that broadcasts against it."""

    axes: SignalAxes
    values: Array
    mask: Mask | None
    operand: Array | None
    workers: int | None
    progress: bool = False

    largest_whole_signal = math.inf

    @property
    def dtype(self) -> np.dtype[Any]:
        return working_dtype(self.values.dtype)

    def _affordable(self, each: int, shared: int) -> tuple[int, int]:
        """Return how many threads may have `each` bytes beside those that they share, and the most that each may."""
        threads = tasks.thread_count(self.workers)
        room = FIXED_ALLOWANCE + int(SAMPLE_ALLOWANCE * self.values.size) + WORKER_ALLOWANCE * (threads - 1) - shared
        threads = min(threads, max(room // max(each, 1), 1))
        return threads, room // threads

    def within_memory(self, each: int, shared: int = 0) -> "MemoryTiles":
        return dataclasses.replace(self, workers=self._affordable(each, shared)[0])

    def check_out(self, out: Any) -> None:
        if out is not None:
            outputs.output(out, self.axes.shape, self.dtype, self.values, self.operand, in_place=False)

    def read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        def read_one(read: Read) -> Result:
            found = function(np.arange(read.group.start, read.group.stop), self._pieces(read, halo))
            advance(1)
            return found

        with tasks.progress_bar(len(reads), "parts fitted", self.progress) as advance:
            if all(len(read.boxes) == 1 for read in reads) or self.axes.shares_stacks(len(reads), self.workers):
                return tasks.collect(read_one, reads, self.workers)
            return list(map(read_one, reads))

    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Array:
        result = np.empty(self.axes.shape, self.dtype) if out is None else out
        self.map_core(function, tiling, np.asarray(result))
        return result

    def map_core(
        self, function: TileFunction, tiling: Tiling, out: Array, core: Box | None = None, origin: Shape = (0, 0, 0)
    ) -> None:
        """Write the result for a `core` of each signal. The array may be the part of a larger one from `origin` on."""
        rows = self.axes.channels * self.axes.stack_length
        sample_bytes = max(rows * self.dtype.itemsize * tiling.copies, 1)
        smallest = size_with_halo(self.axes.signal_shape, tiling.tile, tiling.halo)
        workers, each = self._affordable(smallest * sample_bytes + tiling.workspace, 0)
        results = self.axes.signals(out)

        core = core or whole_box(self.axes.signal_shape)
        if tiling.at_once:
            groups = self.axes.groups(max(tiling.at_once // self.axes.signal_size, 1))
            boxes = grid(box_shape(core), region(box_shape(core), tiling.tile, tiling.at_once // self.axes.channels))
            boxes = boxes if len(groups[0]) == 1 else [whole_box(box_shape(core))]
        else:
            groups = self.axes.groups()
            most = (each - tiling.workspace) // sample_bytes
            boxes = _task_boxes(box_shape(core), self.axes.signal_count, rows, tiling, most)
        reads = list(itertools.product(groups, boxes))

        def map_box(read: tuple[range, Box]) -> None:
            group, box = read
            piece = self._stack(group)._replace(core=core, origin=origin).part(box, tiling.halo)
            index = (*self.axes.index(group), ..., *box)
            target = results[index].reshape(len(piece.values), *piece.shape)
            function(np.arange(group.start, group.stop), piece, target)
            if not np.may_share_memory(target, out):  # these signals could not be picked as a view
                results[index] = target.reshape(len(group), -1, *piece.shape)
            advance(target.size)

        with tasks.progress_bar(out.size, "samples", self.progress) as advance:
            if len(boxes) > 1 or tiling.at_once or self.axes.shares_stacks(len(reads), workers):
                tasks.run(map_box, reads, workers)
            else:
                for read in reads:
                    map_box(read)

    def _stack(self, group: range) -> Piece:
        operand = None if self.operand is None else np.broadcast_to(self.operand, self.axes.shape)
        return self.axes.stack(group, self.values, self.mask, operand)

    def _pieces(self, read: Read, halo: Shape) -> list[Piece]:
        stack = self._stack(read.group)
        return [stack.part(box, halo) for box in read.boxes]


@functools.lru_cache(16)
def _task_boxes(shape: Shape, signals: int, rows: int, tiling: Tiling, most: int) -> list[Box]:
    """Return the boxes of whole tiles that the threads take, of at `most` so many samples with a halo."""
    share = rows * math.prod(shape) // TASKS_WANTED
    samples = max(min(share, max(share // 2, USUAL_TASK), LARGEST_TASK), LARGEST_STACK * (signals > 1)) // rows
    while samples and size_with_halo(shape, region(shape, tiling.tile, samples), tiling.halo) > most:
        samples //= 2
    return grid(shape, region(shape, tiling.tile, samples))
