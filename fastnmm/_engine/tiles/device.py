"""Copying pieces between the host and a GPU, and passing those of the host through it."""

import functools
import threading
from typing import Any

import numpy as np

from fastnmm._engine import gpu, tasks
from fastnmm._engine.tiles.geometry import Piece, Shape, TileFunction, Tiling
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


def on_host(arrays: list[Array]) -> list[Array]:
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


def piece_on_gpu(piece: Piece) -> Piece:
    """Return a piece with all its arrays on the GPU. CuPy would take a float32 operand below 10⁻³⁸ for 0."""
    piece = piece.converted(_on_gpu)
    return piece if piece.operand is None else piece._replace(operand=gpu.widened(piece.operand))


def streamed(function: TileFunction, tiling: Tiling, dtype: np.dtype[Any], device: int) -> tuple[TileFunction, Tiling]:
    """Return a function that does the same to a piece in the host's memory, but on a GPU; and how to cut its pieces."""
    if not tiling.runs_on_gpu:
        raise ValueError("only the default method runs on a GPU; leave out device, or choose method='surelet'")
    with gpu.using(device):
        affordable = GPU.wavelet.half_of_memory() // (tiling.copies + 2 * MOST_IN_FLIGHT)
    at_once = max(min(affordable, PASSED_AT_ONCE) // dtype.itemsize, 1)
    return functools.partial(_pass_through, function, device, dtype), tiling._replace(at_once=at_once)


def _pass_through(
    function: TileFunction, device: int, dtype: np.dtype[Any], numbers: Integers, piece: Piece, out: Array
) -> None:
    """Do what `function` does, on a GPU. The copies have a stream of their own, to overlap other pieces' kernels."""
    cupy = gpu.cupy()
    new_stream = functools.partial(cupy.cuda.Stream, non_blocking=True)
    with _in_flight, gpu.using(device), tasks.borrowed(_spare_streams.setdefault(device, []), new_stream) as copying:
        with copying:
            piece = piece_on_gpu(piece)
            result = cupy.empty(out.shape, dtype)
            gpu.finish()
        with _one_piece_at_a_time:
            function(numbers, piece, result)
            copying.wait_event(cupy.cuda.get_current_stream().record())
        out[...] = result.get(copying, out=_pinned(out.shape, dtype))
