"""The labels and values of a DataArray."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastnmm._inputs.labels import for_pandas
from fastnmm._inputs.labels.records import Axis, Labels


def is_labelled(value: Any) -> bool:
    # While another thread is importing xarray, the module is there and the class is not.
    return isinstance(value, getattr(sys.modules.get("xarray"), "DataArray", ()))


@dataclass(frozen=True, eq=False)
class XarrayLabels(Labels):
    """The array's encoding is left behind: a packed one would round the estimate when it is saved."""

    coords: Any
    name: Hashable | None
    attrs: Mapping[Any, Any]

    goes_by_name = True

    @classmethod
    def of(cls, array: Any) -> Self:
        axes = tuple(Axis(dim, array.indexes.get(dim), array.sizes[dim]) for dim in array.dims)
        # `array.coords` itself refers to the array, and would keep its values alive.
        return cls(axes, array.coords.to_dataset().coords, array.name, array.attrs)

    def wrap(self, values: Any) -> Any:
        import xarray as xr

        return xr.DataArray(values, self.coords, self.names, self.name, self.attrs)

    def wrap_reduced(self, values: Any, axis: int | None) -> Any:
        import xarray as xr

        reduced = self.names if axis is None else [self.names[axis]]
        dims_are_kept = np.ndim(values) == self.ndim
        dims = [dim for dim in self.names if dims_are_kept or dim not in reduced]
        coords = self.coords.to_dataset().drop_dims(reduced, errors="ignore").coords
        return xr.DataArray(values, coords, dims, self.name, self.attrs)

    def renamed(self, name: Hashable | None) -> Self:
        return replace(self, name=name, attrs={})


def values_of(array: Any, name: str) -> Any:
    """A DataArray's values. One that xarray reads lazily from a chunked store stays chunked."""
    if array.chunks is None and not array.variable._in_memory and array.encoding.get("preferred_chunks"):
        array = array.chunk(dict.fromkeys(array.dims, "auto"))
    values = array.data
    return for_pandas.values_of(values, name) if for_pandas.is_bare_array(values) else values
