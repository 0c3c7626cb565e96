"""Mapping a function over tiles on a GPU: those of an array that lies there, or of any other, which pass through it.

Reads are made on the host, on copies of their pieces.
"""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._engine import gpu, tasks
from fastnmm._engine.tiles.base import Read, ReadFunction, Result, TileFunction, Tiles, Tiling
from fastnmm._engine.tiles.geometry import Piece, Shape, Sliceable, box_shape, size_with_halo
from fastnmm._engine.tiles.memory import MemoryTiles
from fastnmm._kernels import GPU
from fastnmm._types import Array, Integers

READ_AT_ONCE = 1 << 27  # bytes that one copy takes to the host
PASSED_AT_ONCE = 1 << 24  # bytes in a piece that passes through: enough to hide Python's cost for it
MOST_IN_FLIGHT = 4  # of those pieces

_in_flight = threading.Semaphore(MOST_IN_FLIGHT)
_one_piece_at_a_time = threading.Lock()  # is worked on, so that many threads do not multiply its memory
_spare_streams: dict[int, list[Any]] = {}  # by device. They are kept, since CuPy keeps freed memory for each stream.


def _pinned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return an array in the host's memory that the GPU copies several times as fast, and while it works."""
    memory = gpu.cupy().cuda.alloc_pinned_memory(int(np.prod(shape)) * dtype.itemsize)
    return np.ndarray(shape, dtype.newbyteorder("="), memory)


def _on_host(arrays: list[Array]) -> list[Array]:
    """Return copies of some arrays of one dtype, which wait for the GPU only once."""
    joined = np.concatenate([array.ravel() for array in arrays])
    room = _pinned(joined.shape, joined.dtype) if joined.nbytes <= READ_AT_ONCE else None  # CuPy would keep it
    copy = joined.get(out=room)  # type: ignore[attr-defined]
    parts = np.split(copy, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
    return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


def _on_gpu(array: Array) -> Array:
    if gpu.is_on_gpu(array):
        return array
    staged = _pinned(array.shape, array.dtype)
    staged[...] = array
    copy = gpu.cupy().empty(staged.shape, staged.dtype)
    copy.set(staged)
    gpu.finish()
    return copy  # type: ignore[no-any-return]


def _piece_on_gpu(piece: Piece) -> Piece:
    """Return a piece with all its arrays on the GPU. CuPy would take a float32 operand below 10⁻³⁸ for 0."""
    piece = piece.converted(_on_gpu)
    return piece if piece.operand is None else piece._replace(operand=gpu.widened(piece.operand))


def _pass_through(
    function: TileFunction, device: int, dtype: np.dtype[Any], numbers: Integers, piece: Piece, out: Array
) -> None:
    """Do what `function` does, on a GPU. The copies have a stream of their own, to overlap other pieces' kernels."""
    cupy = gpu.cupy()
    new_stream = functools.partial(cupy.cuda.Stream, non_blocking=True)
    with _in_flight, gpu.using(device), tasks.borrowed(_spare_streams.setdefault(device, []), new_stream) as copying:
        with copying:
            piece = _piece_on_gpu(piece)
            result = cupy.empty(out.shape, dtype)
            gpu.finish()
        with _one_piece_at_a_time:
            function(numbers, piece, result)
            copying.wait_event(cupy.cuda.get_current_stream().record())
        out[...] = result.get(copying, out=_pinned(out.shape, dtype))


@dataclass(frozen=True)
class DeviceTiles(MemoryTiles):
    """The signals of an array that lies on a GPU. Only the caller's thread uses that, so all is on its stream."""

    def read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        group, boxes = reads[0]
        samples = sum(size_with_halo(self.axes.signal_shape, box_shape(box), halo) for box in boxes)
        count = max(READ_AT_ONCE // (samples * len(group) * self.axes.channels * self.values.itemsize), 1)
        results: list[Result] = []
        with (
            gpu.using(gpu.device_of(self.values)),
            tasks.progress_bar(len(reads), "parts fitted", self.progress) as advance,
        ):
            for start in range(0, len(reads), count):
                stacks = [(read.group, self._pieces(read, halo)) for read in reads[start : start + count]]
                copies = iter(_on_host([piece.values for _, pieces in stacks for piece in pieces]))
                calls = [
                    (np.array(group), [piece._replace(values=next(copies)) for piece in pieces])
                    for group, pieces in stacks
                ]
                results += tasks.collect(lambda call: function(*call), calls, self.workers)
                advance(len(calls))
        return results

    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Array:
        def on_gpu(numbers: Integers, piece: Piece, target: Array) -> None:
            function(numbers, _piece_on_gpu(piece), target)

        with gpu.using(gpu.device_of(self.values)):
            result: Array = gpu.new_result(self.values, self.axes.shape, self.dtype) if out is None else out
            if tiling.runs_on_gpu:
                at_once = GPU.wavelet.half_of_memory() // (tiling.copies * self.dtype.itemsize)
                dataclasses.replace(self, workers=1).map_core(on_gpu, tiling._replace(at_once=max(at_once, 1)), result)
            else:
                on_host = MemoryTiles(
                    self.axes, gpu.to_host(self.values), None, self.operand, self.workers, self.progress
                )
                result[...] = gpu.to_gpu(on_host.map(function, tiling))
        return result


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
        with gpu.using(self.device):
            affordable = GPU.wavelet.half_of_memory() // (tiling.copies + 2 * MOST_IN_FLIGHT)
        at_once = max(min(affordable, PASSED_AT_ONCE) // self.dtype.itemsize, 1)
        on_gpu = functools.partial(_pass_through, function, self.device, self.dtype)
        return self.on_host.map(on_gpu, tiling._replace(at_once=at_once), out)
