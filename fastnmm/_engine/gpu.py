"""Which GPU an array lies on or a call is to use, and copies to and from it. On a GPU, every array is CuPy's."""

import contextlib
import math
import re
import sys
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fastnmm._kernels import CPU, GPU, Kernels
from fastnmm._kernels.cuda import loops, runtime
from fastnmm._kernels.cuda.runtime import cupy as cupy
from fastnmm._types import Array

Device = int | None  # a GPU's number, or None for the CPU


def is_on_gpu(value: Any) -> bool:
    return "cupy" in sys.modules and isinstance(value, getattr(sys.modules["cupy"], "ndarray", ()))


def device_of(value: Any) -> Device:
    return int(value.device.id) if is_on_gpu(value) else None


def kernels_on(device: Device) -> Kernels:
    return CPU if device is None else GPU


def kernels_for(array: Any) -> Kernels:
    """Return the operations of the processor that holds an array."""
    return GPU if is_on_gpu(array) else CPU


def name_of(device: Device) -> str:
    return "the CPU" if device is None else f"the GPU 'cuda:{device}'"


def chosen(device: Any, *arrays: Any) -> Device:
    """Return the device that a user's `device` names. None follows the arrays, and is otherwise the CPU."""
    holding = next((device_of(array) for array in arrays if is_on_gpu(array)), None)
    if device is None:
        return holding
    named = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", device) if isinstance(device, str) else None
    if named is None:
        raise ValueError(f"device must be 'cpu', 'cuda', a numbered GPU such as 'cuda:1', or None, not {device!r}")
    number = None if device == "cpu" else runtime.checked_device(int(named[1]) if named[1] else holding)
    if holding not in (None, number):
        raise ValueError(f"device is {device!r}, but an argument lies on {name_of(holding)}; copy it over first")
    return number


def require_cpu(device: Device, refusal: str, kind: type[Exception] = ValueError) -> None:
    """Raise if a GPU was chosen for a call that cannot use one."""
    if device is not None:
        raise kind(refusal)


def require_beside(data: Any, array: Any, name: str) -> None:
    """Raise unless an array lies on the data's device."""
    if device_of(array) != device_of(data):
        raise ValueError(
            f"{name} lies on {name_of(device_of(array))}, but the data on {name_of(device_of(data))}; copy one over"
        )


def using(device: Device) -> AbstractContextManager[None]:
    """Return a context in which new CuPy arrays and kernels go to a device."""
    return contextlib.nullcontext() if device is None else cupy().cuda.Device(device)


def finish() -> None:
    """Wait for our work. Another library's streams know nothing of ours, and may read or free its arrays at once."""
    cupy().cuda.get_current_stream().synchronize()


def empty(shape: tuple[int, ...], dtype: Any, device: Device) -> Array:
    """Return a new array on a device, which must be the current one."""
    return (np if device is None else cupy()).empty(shape, dtype)  # type: ignore[no-any-return]


def new_result(data: Array, shape: tuple[int, ...], dtype: Any, order: str = "C") -> Array:
    """Return an empty array beside the data, for a user to keep. If PyTorch lent the data, it lends this memory too."""
    if not is_on_gpu(data):
        return np.empty(shape, dtype, order)  # type: ignore[call-overload, no-any-return]
    allocate = getattr(data.data.mem, "allocate", None)  # type: ignore[attr-defined]
    memory = allocate(math.prod(shape) * np.dtype(dtype).itemsize) if allocate else None
    return cupy().ndarray(shape, dtype, memory, order=order)  # type: ignore[no-any-return]


def widened(array: Array) -> Array:
    """Return real values as float64, exactly. CuPy's own arithmetic takes float32 values below 10⁻³⁸ for 0."""
    return loops.widened(array) if is_on_gpu(array) and array.dtype == np.float32 else array.astype(float, copy=False)


def library_of(array: Any) -> Any:
    """Return the module, NumPy or CuPy, that makes arrays like this one."""
    return cupy() if is_on_gpu(array) else np


def to_host(value: Any) -> Any:
    """Return a NumPy copy of an array on a GPU, and anything else as it is."""
    return value.get() if is_on_gpu(value) else value


def to_gpu(array: Array) -> Array:
    """Return an array on the current GPU, which is a copy unless it lies there."""
    return cupy().asarray(array)  # type: ignore[no-any-return]


def to_device(array: Array, device: Device) -> Array:
    """Return a NumPy array on a device, which must be the current one."""
    return array if device is None else to_gpu(array)


def beside(data: Array, value: Any) -> Any:
    """Return a NumPy array on the data's GPU, if it has one, and anything else as it is."""
    if not (isinstance(value, np.ndarray) and is_on_gpu(data)):
        return value
    with using(device_of(data)):
        return to_gpu(value)
