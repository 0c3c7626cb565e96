"""Studying the signals of a NumPy array, and mapping a function over their tiles, on the pool's threads."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._engine import outputs, tasks
from fastnmm._engine.blocks import SHORT, Array, working_dtype
from fastnmm._engine.tiles.axes import SignalAxes
from fastnmm._engine.tiles.base import Result, StartStudy, Study, TileFunction, Tiles, Tiling
from fastnmm._engine.tiles.geometry import (
    Box,
    Piece,
    Shape,
    box_shape,
    grid,
    region,
)

TASKS_WANTED = 16  # of each signal, so that the threads finish together
USUAL_TASK = 1 << 20  # samples: each thread holds a few copies of its task
LARGEST_TASK = 1 << 22  # for a signal that has twice TASKS_WANTED of them. Fewer tasks mean less time with the GIL.
STACKS_FOR_A_THREAD = 4  # with so many, it is quicker to share out stacks than the tiles of each


@dataclass(frozen=True)
class MemoryTiles(Tiles):
    """The signals of an array. `operand` is a second array that broadcasts against it."""

    axes: SignalAxes
    values: Array
    mask: Array | None
    operand: Array | None
    workers: int | None
    progress: bool = False

    largest_whole_signal = math.inf

    def check_out(self, out: Any) -> None:
        if out is not None:
            outputs.output(
                out, self.axes.shape, working_dtype(self.values.dtype), self.values, self.operand, in_place=False
            )

    def study(self, start: StartStudy[Result], whole: bool = False) -> list[tuple[Array, Result]]:
        with tasks.progress_bar(self.values.size, "samples fitted", self.progress) as advance:

            def study_stack(group: range) -> tuple[Array, Result]:
                numbers = np.arange(group.start, group.stop)
                stack = self._stack(group)
                found = self._follow(start(numbers, stack))
                advance(stack.values.size)
                return numbers, found

            return self._each_stack(study_stack)

    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Array:
        result = np.empty(self.axes.shape, working_dtype(self.values.dtype)) if out is None else out
        self.map_within(function, tiling, np.asarray(result), None)
        return result

    def map_within(self, function: TileFunction, tiling: Tiling, out: Array, core: Box | None) -> None:
        """`map` for a `core` of each signal, which is then all that `out` holds."""
        results = self.axes.signals(out)
        with tasks.progress_bar(out.size, "samples", self.progress) as advance:

            def map_stack(group: range) -> None:
                stack = self._stack(group)
                if core is not None:
                    stack = stack._replace(core=core)
                numbers = np.arange(group.start, group.stop)
                index = self.axes.index(group)
                if len(group) == 1:
                    self._map_tiles(function, tiling, numbers, stack, results[index], advance)
                    return
                # Several signals cannot be picked as a view, so their results are copied into place.
                together = np.empty((len(stack.values), *stack.shape), working_dtype(self.values.dtype))
                self._map_tiles(function, tiling, numbers, stack, together, advance)
                results[index] = together.reshape(len(group), -1, *stack.shape)

            self._each_stack(map_stack)

    def _map_tiles(
        self,
        function: TileFunction,
        tiling: Tiling,
        numbers: Array,
        stack: Piece,
        out: Array,
        advance: Callable[[int], Any],
    ) -> None:
        def map_box(box: Box) -> None:
            function(numbers, stack.part(box, tiling.halo), out[(slice(None), *box)])

        boxes = _task_boxes(stack.shape, len(out), tiling.tile)
        tasks.run(map_box, boxes, self.workers, lambda box, _: advance(len(out) * math.prod(box_shape(box))))

    def _stack(self, group: range) -> Piece:
        operand = None if self.operand is None else np.broadcast_to(self.operand, self.axes.shape)
        return self.axes.stack(group, self.values, self.mask, operand)

    def _each_stack(self, task: Callable[[range], Result]) -> list[Result]:
        """Share out the stacks if they are many, or their signals small. Otherwise each shares out its tiles."""
        groups = self.axes.groups()
        small = math.prod(self.axes.signal_shape) < SHORT
        if small or len(groups) >= STACKS_FOR_A_THREAD * tasks.thread_count(self.workers):
            return tasks.collect(task, groups, self.workers)
        return [task(group) for group in groups]

    def _follow(self, study: Study[Result]) -> Result:
        try:
            readings = next(study)
            while True:
                results = tasks.collect(lambda reading: reading.function(reading.pieces), readings, self.workers)
                readings = study.send(results)
        except StopIteration as finished:
            found: Result = finished.value
            return found


@functools.lru_cache(16)
def _task_boxes(shape: Shape, rows: int, tile: Shape) -> list[Box]:
    share = rows * math.prod(shape) // TASKS_WANTED
    samples = min(share, max(share // 2, USUAL_TASK), LARGEST_TASK)
    return grid(shape, region(shape, tile, samples // rows))
