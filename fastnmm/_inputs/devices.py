"""Calls whose arguments lie on a GPU. The function sees CuPy's arrays, and the user gets back the data's own kind."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from fastnmm._engine import gpu
from fastnmm._inputs import foreign
from fastnmm._types import Array


class Origin(NamedTuple):
    """The kind of array that the data came as, and its GPU. A fit keeps this for its later results."""

    kind: str | None
    device: gpu.Device

    def wrap(self, values: Array) -> Any:
        """Return values as that kind of array, on that GPU. Unless it is CuPy's, they are ready to be read."""
        with gpu.using(self.device):
            array = gpu.to_gpu(values)
            if self.kind == foreign.CUPY:
                return array
            gpu.finish()
            if self.kind == foreign.TORCH:
                return _as_tensor(array)
            return importlib.import_module("jax.dlpack").from_dlpack(array)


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


def call_on_gpu(call: Callable[[dict[str, Any]], Any], arguments: dict[str, Any], data_name: str, returns: str) -> Any:
    """Make a call with CuPy's views of the arrays that lie on a GPU, and with that GPU as the current one."""
    views = {name: foreign.read(value, name) for name, value in arguments.items() if foreign.lies_on_gpu(value)}
    first = next(iter(views.values()))
    for name, view in views.items():
        gpu.require_beside(first, view, name)
    device = gpu.device_of(first)
    out = arguments.get("out")

    with gpu.using(device), foreign.writing_to(out):
        result = call(arguments | views)
        if any(view is not arguments[name] for name, view in views.items()):
            gpu.finish()
        if out is not None:
            return out
        if data_name not in views:
            return result

        origin = Origin(foreign.kind_of(arguments[data_name]), device)
        if returns == "fitted":
            object.__setattr__(result, "_origin", origin)  # it may be frozen
        if returns not in ("estimate", "pointwise"):
            return result
        return tuple(map(origin.wrap, result)) if isinstance(result, tuple) else origin.wrap(result)
