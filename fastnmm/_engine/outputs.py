"""Whether an array that a user gave as `out` can safely take a result."""

from typing import Any

import numpy as np

from fastnmm._engine import gpu
from fastnmm._types import Array

NO_OUT_WHEN_LAZY = "out cannot be used with chunked input, whose result is lazy; call .store or .to_zarr on that"


def _same_elements(first: Array, second: Array) -> bool:
    """Say whether two arrays are views of the same elements, in the same order."""
    layouts = [
        (array.shape, array.strides, array.itemsize, array.data.ptr if gpu.is_on_gpu(array) else array.ctypes.data)  # type: ignore[attr-defined]
        for array in (first, second)
    ]
    return layouts[0] == layouts[1]


def _overlap(first: Array, second: Array) -> bool:
    """Say whether two arrays share memory. On a GPU only bounds are compared, as CuPy would list every address."""
    if gpu.device_of(first) != gpu.device_of(second):
        return False
    return bool(gpu.cupy().may_share_memory(first, second) if gpu.is_on_gpu(first) else np.shares_memory(first, second))


def output(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], *inputs: Any, in_place: bool = True) -> Array:
    """Return `out` as a plain array. The first of the inputs is the data, whose device it must share.

    It may be one of the inputs if `in_place`, but not overlap them in any other way.
    """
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

    for array in inputs:
        if not (isinstance(array, np.ndarray) or gpu.is_on_gpu(array)) or (in_place and array is out):
            continue
        if _overlap(out, array) and not (in_place and _same_elements(out, array)):
            raise ValueError(f"out overlaps the input{' without being the input itself' if in_place else ''}")
    return out if on_gpu else np.asarray(out)
