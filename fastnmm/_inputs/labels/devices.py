"""Calls whose arguments lie on a GPU. The function sees CuPy's arrays, and the user gets back the data's own kind."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastnmm._engine import gpu
from fastnmm._inputs import foreign, tensors
from fastnmm._inputs.labels.libraries import Dimension, Labels


@dataclass(frozen=True, eq=False, kw_only=True)
class Origin(Labels):
    """What a fit keeps in place of labels: the kind of array, and the GPU, that its later results go back to."""

    kind: str
    device: gpu.Device

    goes_by_name = False

    def suit(self, values: Any) -> bool:
        return True

    def wrap(self, values: Any) -> Any:
        with gpu.using(self.device):
            return tensors.as_kind(values, self.kind)

    def wrap_reduced(self, values: Any, axis: int | None) -> Any:
        return values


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

        kind = str(foreign.kind_of(arguments[data_name]))
        if returns == "fitted":
            axes = tuple(Dimension(None, None, length) for length in views[data_name].shape)
            object.__setattr__(result, "_labels", Origin(axes, kind=kind, device=device))  # it may be frozen
        if returns not in ("estimate", "pointwise"):
            return result
        if isinstance(result, tuple):
            return tuple(tensors.as_kind(values, kind) for values in result)
        return tensors.as_kind(result, kind)
