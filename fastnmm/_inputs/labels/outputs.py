"""A labelled `out`, which may have the data's dimensions and labels in any order."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastnmm._inputs.labels import for_pandas, for_xarray
from fastnmm._inputs.labels.libraries import labels_of
from fastnmm._inputs.labels.matching import reordered
from fastnmm._inputs.labels.positions import Positions, data_axes, permutation
from fastnmm._inputs.labels.records import Labels


@dataclass(frozen=True)
class LabelledOut:
    array: Any
    along: list[int]  # for each of its axes, the data's
    orders: list[Positions | None]  # for each of its axes, where it has the data's labels

    @classmethod
    def of(cls, out: Any, data: Labels | None) -> Self:
        """Match `out` with the data. This comes before the work, so that a refusal finds nothing written."""
        own = labels_of(out)
        if own.goes_by_name:
            if out.chunks is not None:
                raise TypeError("out must be in memory or a memory map, not chunked")
            out.load()  # otherwise each look at its data may read a fresh copy
        if data is None:
            return cls(out, list(range(own.ndim)), [None] * own.ndim)

        if own.ndim != data.ndim:
            raise ValueError(f"out has {own.ndim} dimensions, but the data has {data.ndim}")
        along = data_axes(own, data, "out")
        orders = [permutation(axis, data, number, "out") for axis, number in zip(own.axes, along, strict=True)]
        return cls(out, along, orders)

    def view(self) -> Any | None:
        """An array that a kernel can write straight into, if there is one. pandas lends none."""
        if not for_xarray.is_labelled(self.array) or any(order is not None for order in self.orders):
            return None
        return self.array.data.transpose(np.argsort(self.along))

    def write(self, result: Any) -> None:
        """Store a result that is in the data's order."""
        values = np.asarray(result)
        if values.ndim == self.array.ndim:
            values = values.transpose(self.along)
        if values.shape != self.array.shape:
            raise ValueError(f"out has shape {self.array.shape}, but the result has shape {values.shape}")

        is_frame = for_pandas.is_labelled(self.array) and self.array.ndim == 2
        for dtype in set(self.array.dtypes) if is_frame else {self.array.dtype}:
            held = for_pandas.numpy_dtype(dtype)
            if held.kind == "O" or not np.can_cast(values.dtype, held):
                raise TypeError(f"out has dtype {dtype}, which cannot hold the result's {values.dtype}")

        for axis, order in enumerate(self.orders):
            values = reordered(values, None if order is None else np.argsort(order), axis)
        if for_xarray.is_labelled(self.array):
            self.array.data[...] = values
        else:
            self.array.iloc[:] = values
