"""Reading the signals of an array in the memory of the host or of a GPU, and mapping a function over their tiles."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastnmm._engine import chunked, gpu, outputs, tasks
from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.tiles import device
from fastnmm._engine.tiles.geometry import (
    LARGEST_STACK,
    Box,
    Piece,
    Read,
    ReadFunction,
    Result,
    Shape,
    SignalAxes,
    Sliceable,
    TileFunction,
    Tiling,
    box_shape,
    grid,
    pieces_needed,
    region,
    size_with_halo,
    whole_box,
)
from fastnmm._engine.tiles.packing import PLAIN, Packing
from fastnmm._kernels import GPU
from fastnmm._types import Array, Integers, Mask

TASKS_WANTED = 8  # of each signal. Each costs time with the GIL, and any more threads share their kernels.
LARGEST_TASK = 1 << 21  # samples
LARGEST_NOTICED = 32_000_000  # bytes: freeing a larger block does not make glibc keep more

# What all the threads together may hold: a little under the documented limit.
FIXED_ALLOWANCE = 100_000_000  # bytes
SAMPLE_ALLOWANCE = 0.75  # bytes more for each sample of the array
WORKER_ALLOWANCE = 64_000_000  # bytes more for each thread after the first


@dataclass
class Tiles:
    """The signals of a NumPy array. Other back ends have their own `_read` and `map`."""

    layout: SignalAxes
    values: Sliceable
    mask: Mask | None = None
    operand: Sliceable | None = None  # a second array, which broadcasts against the values
    workers: int | None = None
    progress: bool = False
    device: gpu.Device = None  # the GPU that maps them, if one does
    packing: Packing = PLAIN
    # If the array is a block of a larger one: which part of each signal to map, and where the block starts.
    core: Box | None = None
    origin: Shape = 0, 0, 0

    largest_whole_signal = math.inf  # samples, for a function that takes signals whole

    def __post_init__(self) -> None:
        """Set the axes and the dtype that functions see. They are those of the result, unless channels are packed."""
        tasks.check_workers(self.workers)
        if self.operand is not None and not chunked.is_chunked(self.values):
            self.operand = np.asarray(self.operand)
        self.axes = own = self.layout
        self.dtype = self.result_dtype = working_dtype(self.values.dtype)
        if self.packing != PLAIN:
            lengths = map(pieces_needed, own.signal_shape, self.packing.cell)
            self.axes = SignalAxes((own.signal_count, own.channels * self.packing.parts, *lengths), (2, 3, 4), (1,))
            self.dtype = np.finfo(self.dtype).dtype

    def unpacked(self, packing: Packing) -> Self:
        """Return the same tiles as real channels."""
        return self if packing == self.packing else replace(self, packing=packing)

    def within_memory(self, each: int, shared: int = 0) -> Self:
        """Return the same tiles with no more workers than may have `each` bytes, beside those that they share."""
        if each + shared <= FIXED_ALLOWANCE and each <= WORKER_ALLOWANCE:  # so any number may
            return self
        return replace(self, workers=_affordable(self.layout, tasks.thread_count(self.workers), each, shared)[0])

    def check_out(self, out: Any) -> None:
        """Refuse a wrong `out` before the long part of a call."""
        if out is not None:
            outputs.output(out, self.layout.shape, self.result_dtype, self.values, self.operand, in_place=False)

    def read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        """Return `function` of the pieces of each read. The reads share one pass over a store."""
        if self.packing != PLAIN:
            function, halo = functools.partial(self.packing.read, function), self.packing.scaled(halo)
            reads = [Read(group, list(map(self.packing.in_samples, boxes))) for group, boxes in reads]
        return self._read(function, reads, halo)

    def _read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        cut = self._cutter(halo)

        def read_one(read: Read) -> Result:
            found = function(np.arange(read.group.start, read.group.stop), cut(*read))
            advance(1)
            return found

        with tasks.progress_bar(len(reads), "parts fitted", self.progress) as advance:
            if len(reads[0].boxes) == 1 or self.layout.shares_stacks(len(reads), self.workers):
                return tasks.collect(read_one, reads, self.workers)
            return list(map(read_one, reads))

    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Sliceable:
        """Return the result of `function` on every tile. It is lazy if the array is."""
        function, tiling = self._on_own_pieces(function, tiling)
        layout = self.layout
        result = np.empty(layout.shape, self.result_dtype) if out is None else out
        signals = layout.signals(result if gpu.is_on_gpu(result) else np.asarray(result))
        threads = tasks.thread_count(self.workers)
        parts, workers = _parts(layout, signals.shape[-3:], tiling, self.result_dtype.itemsize, threads)
        cut = self._cutter(tiling.halo)
        # glibc keeps free memory up to twice the largest block that it has unmapped. Unless one such is freed first,
        # each piece faults in fresh pages, which takes up to a sixth of its time.
        np.empty(min(tiling.copies * result.nbytes // (2 * len(parts)), LARGEST_NOTICED), np.uint8)

        def map_part(part: tuple[range, Box]) -> None:
            group, box = part
            (piece,) = cut(group, [box])
            index = (*layout.index(group), ..., *box)
            target = signals[index].reshape(-1, *piece.shape)
            function(np.arange(group.start, group.stop), piece, target)
            if not np.may_share_memory(target, signals):  # these signals could not be picked as a view
                signals[index] = target.reshape(len(group), -1, *piece.shape)
            advance(target.size)

        with tasks.progress_bar(signals.size, "samples", self.progress) as advance:
            if workers:
                tasks.run(map_part, parts, workers)
            else:
                for part in parts:
                    map_part(part)
        return result

    def _on_own_pieces(self, function: TileFunction, tiling: Tiling) -> tuple[TileFunction, Tiling]:
        """Return a function and its tiling for pieces as the array has them: packed, or on the host."""
        if self.packing != PLAIN:
            function = functools.partial(self.packing.map, function)
            tile, halo = self.packing.scaled(tiling.tile), self.packing.scaled(tiling.halo)
            tiling = tiling._replace(tile=tile, halo=halo, copies=tiling.copies + 2)
        if self.device is not None and not gpu.is_on_gpu(self.values):
            function, tiling = device.streamed(function, tiling, self.result_dtype, self.device)
        return function, tiling

    def _cutter(self, halo: Shape) -> Callable[[range, list[Box]], list[Piece]]:
        """Return a function that gives some boxes of the stack of a group of signals."""
        layout = self.layout
        operand = None if self.operand is None else np.broadcast_to(self.operand, layout.shape)
        whole = Piece(self.values, self.mask, operand, self.core or whole_box(layout.signal_shape), self.origin)
        signals = whole.converted(layout.signals)

        def cut(group: range, boxes: list[Box]) -> list[Piece]:
            stack = signals
            if layout.batch:
                stack = signals.converted(lambda array: array[layout.index(group)].reshape(-1, *layout.signal_shape))
            return [stack.part(box, halo) for box in boxes]

        return cut


class DeviceTiles(Tiles):
    """The signals of an array that lies on a GPU. Only the caller's thread uses that, so all is on its stream."""

    def _read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        """Make the reads on the host, on copies of their pieces."""
        group, boxes = reads[0]
        samples = sum(size_with_halo(self.layout.signal_shape, box_shape(box), halo) for box in boxes)
        count = max(device.READ_AT_ONCE // (samples * len(group) * self.layout.channels * self.values.itemsize), 1)
        cut = self._cutter(halo)
        results: list[Result] = []
        with (
            gpu.using(gpu.device_of(self.values)),
            tasks.progress_bar(len(reads), "parts fitted", self.progress) as advance,
        ):
            for start in range(0, len(reads), count):
                stacks = [(read.group, cut(*read)) for read in reads[start : start + count]]
                copies = iter(device.on_host([piece.values for _, pieces in stacks for piece in pieces]))
                calls = [
                    (np.array(group), [piece._replace(values=next(copies)) for piece in pieces])
                    for group, pieces in stacks
                ]
                results += tasks.collect(lambda call: function(*call), calls, self.workers)
                advance(len(calls))
        return results

    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Sliceable:
        on_own, tiling = self._on_own_pieces(function, tiling)

        def on_gpu(numbers: Integers, piece: Piece, target: Array) -> None:
            on_own(numbers, device.piece_on_gpu(piece), target)

        with gpu.using(gpu.device_of(self.values)):
            result = gpu.new_result(self.values, self.layout.shape, self.result_dtype) if out is None else out
            if tiling.runs_on_gpu:
                at_once = max(GPU.wavelet.half_of_memory() // (tiling.copies * self.result_dtype.itemsize), 1)
                in_turn = Tiles(self.layout, self.values, None, self.operand, 1, self.progress)
                return in_turn.map(on_gpu, tiling._replace(at_once=at_once), result)
            on_host = Tiles(self.layout, gpu.to_host(self.values), None, self.operand, self.workers, self.progress)
            result[...] = gpu.to_gpu(on_host.map(on_own, tiling))
            return result


def _affordable(layout: SignalAxes, threads: int, each: int, shared: int) -> tuple[int, int]:
    """Return how many threads may have `each` bytes beside those that they share, and the most that each may."""
    room = FIXED_ALLOWANCE + int(SAMPLE_ALLOWANCE * math.prod(layout.shape)) + WORKER_ALLOWANCE * (threads - 1) - shared
    threads = min(threads, max(room // max(each, 1), 1))
    return threads, room // threads


@functools.lru_cache(16)
def _parts(
    layout: SignalAxes, shape: Shape, tiling: Tiling, itemsize: int, threads: int
) -> tuple[list[tuple[range, Box]], int]:
    """Return the stacks and the boxes of whole tiles that cover a shape in each signal, and the workers for them.

    There are none if each part is to share out its own work.
    """
    rows = layout.channels * layout.stack_length
    sample_bytes = max(rows * itemsize * tiling.copies, 1)
    smallest = size_with_halo(layout.signal_shape, tiling.tile, tiling.halo)
    workers, each = _affordable(layout, threads, smallest * sample_bytes + tiling.workspace, 0)
    if tiling.at_once:
        groups = layout.groups(max(tiling.at_once // layout.signal_size, 1))
        box = region(shape, tiling.tile, tiling.at_once // layout.channels) if len(groups[0]) == 1 else shape
        return list(itertools.product(groups, grid(shape, box))), workers

    samples = min(max(rows * math.prod(shape) // TASKS_WANTED, LARGEST_STACK), LARGEST_TASK) // rows
    groups = layout.groups()
    most = workers * (each - tiling.workspace) // sample_bytes  # samples, in all the tasks that run at once
    for halvings in range(samples.bit_length() + 1):
        box = region(shape, tiling.tile, samples >> halvings)
        running = min(workers, len(groups) * math.prod(map(pieces_needed, shape, box)))
        if running * size_with_halo(shape, box, tiling.halo) <= most:
            break
    boxes = grid(shape, box)
    is_shared = len(boxes) > 1 or layout.shares_stacks(len(groups), workers)
    return list(itertools.product(groups, boxes)), workers if is_shared else 0
