"""Whether an array that a user gave as `out` can safely take a result."""

from typing import Any

import numpy as np

from fastnmm._engine.blocks import Array

NO_OUT_WHEN_LAZY = "out cannot be used with chunked input, whose result is lazy; call .store or .to_zarr on that"


def _same_elements(first: Array, second: Array) -> bool:
    same_layout = (first.shape, first.strides, first.itemsize) == (second.shape, second.strides, second.itemsize)
    return same_layout and first.ctypes.data == second.ctypes.data


def output(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], *inputs: Any, in_place: bool = True) -> Array:
    """`out` as a plain array. It may be one of the inputs if `in_place`, but not overlap them in any other way."""
    if not isinstance(out, np.ndarray) or (type(out) is not np.ndarray and isinstance(out, np.ma.MaskedArray)):
        raise TypeError(f"out must be a plain NumPy array or a memory map, not {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out.dtype != dtype and not np.can_cast(dtype, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, which cannot hold the result's {dtype}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")

    for array in inputs:
        if not isinstance(array, np.ndarray) or (in_place and array is out):
            continue
        if np.shares_memory(out, array) and not (in_place and _same_elements(out, array)):
            raise ValueError(f"out overlaps the input{' without being the input itself' if in_place else ''}")
    return np.asarray(out)
