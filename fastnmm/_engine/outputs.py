"""Whether an array that a user gave as `out` can safely take a result."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from fastnmm._engine import chunked, gpu
from fastnmm._types import Array

NO_OUT_WHEN_LAZY = "out cannot be used with chunked input, whose result is lazy; call .store or .to_zarr on that"


def _addresses(array: Array) -> Array:
    """Return a NumPy array with the same addresses, so that NumPy can compare those of a GPU. It must not be read."""
    if not gpu.is_on_gpu(array):
        return array
    start = array.data.ptr  # type: ignore[attr-defined]
    layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str, "data": (start, True)}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _layout(array: Array) -> tuple[object, ...]:
    return array.shape, array.strides, array.itemsize, array.ctypes.data


def _overlaps_itself(array: Array) -> bool:
    """Say whether a step along some axis falls within the span of the finer axes, as it does in a broadcast view."""
    span = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < span:
            return True
        span += stride * (length - 1)
    return False


def output(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], *inputs: Any, in_place: bool = True) -> Array:
    """Return `out` as a plain array. The first of the inputs is the data, whose device it must share.

    It may be one of the inputs if `in_place`, but not overlap them in any other way.
    """
    if inputs and chunked.is_chunked(inputs[0]):
        raise ValueError(NO_OUT_WHEN_LAZY)
    on_gpu = gpu.is_on_gpu(out)
    if not (on_gpu or isinstance(out, np.ndarray)) or isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"out must be a plain NumPy array or a memory map, not {type(out).__name__}")
    if inputs:
        gpu.require_beside(inputs[0], out, "out")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out.dtype != dtype and not np.can_cast(dtype, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, which cannot hold the result's {dtype}")
    if not on_gpu and not out.flags.writeable:
        raise ValueError("out is read-only")
    if out.size and not out.flags.c_contiguous and _overlaps_itself(out):
        raise ValueError("out has elements that share memory, as those of a broadcast or expanded array do")

    for array in inputs:
        is_beside = gpu.is_on_gpu(array) if on_gpu else isinstance(array, np.ndarray)
        if not (is_beside and out.size) or (in_place and array is out):
            continue
        written, read = _addresses(out), _addresses(array)
        if np.shares_memory(written, read) and not (in_place and _layout(written) == _layout(read)):
            raise ValueError(f"out overlaps the input{' without being the input itself' if in_place else ''}")
    return out if on_gpu else np.asarray(out)
