"""PyTorch's and JAX's arrays on a GPU: CuPy's views of them, and results that go back as their own kind."""

import functools
import importlib
import sys
from typing import Any

from fastnmm._engine import gpu
from fastnmm._types import Array

CUPY, TORCH, JAX = "cupy.ndarray", "torch.Tensor", "jaxlib.ArrayImpl"  # as `foreign.kind_of` names them


@functools.cache
def _tensor_memory(cupy: Any) -> type:
    class TensorMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
        """The storage of a tensor. Results that are made beside it come from PyTorch's allocator, too."""

        tensor: Any

        def allocate(self, size: int) -> Any:
            return torch_view(self.tensor.new_empty(size, dtype=sys.modules["torch"].uint8)).data

    return TensorMemory


def torch_view(tensor: Any) -> Array:
    """Return CuPy's view of a tensor. DLPack makes our stream wait for the work that fills it."""
    cupy = gpu.cupy()
    view: Array = cupy.from_dlpack(tensor)
    if not view.size:
        return view
    storage = tensor.untyped_storage()
    memory = _tensor_memory(cupy)(storage.data_ptr(), storage.nbytes(), tensor, tensor.device.index)
    memory.tensor = tensor
    start = cupy.cuda.MemoryPointer(memory, tensor.data_ptr() - storage.data_ptr())
    return cupy.ndarray(view.shape, view.dtype, start, view.strides)  # type: ignore[no-any-return]


def _as_tensor(array: Any) -> Any:
    """Return a tensor that PyTorch's allocator owns, so that `record_stream` and `empty_cache` apply to it."""
    torch = sys.modules["torch"]
    view = torch.from_dlpack(array)
    if not hasattr(array.data.mem, "tensor"):
        owned = view.clone()
        torch.cuda.current_stream(owned.device).synchronize()  # CuPy may reuse the array's memory at once
        return owned
    storage = array.data.mem.tensor.untyped_storage()
    offset = (array.data.ptr - storage.data_ptr()) // array.itemsize
    return view.new_empty(0).set_(storage, offset, view.shape, view.stride())


def as_kind(values: Any, kind: str) -> Any:
    """Return values as an array of a library's, on the current GPU. Unless it is CuPy's, they are ready to be read."""
    array = gpu.to_gpu(values)
    if kind == CUPY:
        return array
    gpu.finish()
    return _as_tensor(array) if kind == TORCH else importlib.import_module("jax.dlpack").from_dlpack(array)
