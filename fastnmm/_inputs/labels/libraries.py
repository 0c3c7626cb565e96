"""The labels of a pandas or xarray object, apart from its values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from fastnmm._inputs.foreign import is_labelled, kind_of

if TYPE_CHECKING:
    from pandas import Index  # which xarray uses too

AXIS_ROLES = ("index", "columns")


@dataclass(frozen=True, eq=False)
class Dimension:
    """The labels along one axis."""

    name: Hashable | None  # pandas' axes need not have one
    index: Index | None  # xarray's need not have one
    length: int


@dataclass(frozen=True, eq=False)
class Labels(ABC):
    """What must be known of a labelled array to align others with it, and to label results like it."""

    axes: tuple[Dimension, ...]
    name: Hashable | None = None
    attrs: Mapping[Any, Any] = field(default_factory=dict)
    # The axes that a denoiser smooths. More data, or a sample of noise, may lie anywhere along these.
    signal_axes: tuple[int, ...] = ()

    # Whether names alone say which axis is which. In pandas, so does being the index or the columns.
    goes_by_name: ClassVar[bool]

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def names(self) -> tuple[Hashable | None, ...]:
        return tuple(axis.name for axis in self.axes)

    def named(self, name: Hashable | None) -> int | None:
        """Return the number of the one axis with this name, if there is one."""
        if name is None or self.names.count(name) != 1:
            return None
        return self.names.index(name)

    def describe(self, axis: int) -> str:
        """Return what a message calls an axis."""
        return repr(self.names[axis])

    def axis_number(self, name: str, argument: str) -> int:
        """Return the axis that the user means by `name`."""
        number = self.named(name)
        if number is None:
            raise ValueError(f"{argument} names {name!r}, which is not among the dimensions {self.names}")
        return number

    def flat_index(self) -> Index:
        """Return a pandas index with a label for each element, in C order."""
        import pandas as pd

        indexes = [pd.RangeIndex(axis.length) if axis.index is None else axis.index for axis in self.axes]
        if not indexes:
            return pd.RangeIndex(1)
        if len(indexes) == 1:
            return indexes[0] if indexes[0].nlevels > 1 else indexes[0].rename(self.names[0])
        return pd.MultiIndex.from_product([index.to_flat_index() for index in indexes], names=self.names)

    @abstractmethod
    def wrap(self, values: Any) -> Any:
        """Return values of the data's shape with these labels."""

    @abstractmethod
    def wrap_reduced(self, values: Any, axis: int | None) -> Any:
        """Return a figure for each vector along `axis` with the labels that remain. A kept axis has length 1."""

    def renamed(self, name: Hashable | None) -> Self:
        """Return the labels for another quantity, with its own name and none of the data's attributes."""
        return replace(self, name=name, attrs={})


class PandasLabels(Labels):
    """The labels of a Series or a DataFrame."""

    goes_by_name = False

    def describe(self, axis: int) -> str:
        return f"the {AXIS_ROLES[axis]}"

    def axis_number(self, name: str, argument: str) -> int:
        roles = AXIS_ROLES[: self.ndim]
        if name in roles:
            return roles.index(name)
        number = self.named(name)
        if number is None:
            known = roles + tuple(name for name in self.names if name is not None)
            raise ValueError(f"{argument} names {name!r}, which is not among the axes {known}")
        return number

    def wrap(self, values: Any) -> Any:
        return self._table(values, [axis.index for axis in self.axes])

    def wrap_reduced(self, values: Any, axis: int | None) -> Any:
        # With `keepdims` the figures stay in NumPy. pandas does not broadcast an axis of length 1, so a frame divided
        # by a labelled row would be NaN.
        if axis is None or self.ndim == 1 or np.ndim(values) == self.ndim:
            return values
        return self._table(values, [self.axes[1 - axis % 2].index])

    def _table(self, values: Any, indexes: list[Any]) -> Any:
        import pandas as pd

        if len(indexes) == 1:
            table = pd.Series(values, index=indexes[0], name=self.name, copy=False)
        else:
            table = pd.DataFrame(values, index=indexes[0], columns=indexes[1], copy=False)
        table.attrs = dict(self.attrs)
        return table


@dataclass(frozen=True, eq=False, kw_only=True)
class XarrayLabels(Labels):
    """The labels of a DataArray. Its encoding is left behind: a packed one would round a saved estimate."""

    coords: Any

    goes_by_name = True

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


def labels_of(value: Any) -> Labels:
    """Return the labels of a Series, a DataFrame or a DataArray."""
    if kind_of(value) == "xarray.DataArray":
        axes = tuple(Dimension(dim, value.indexes.get(dim), value.sizes[dim]) for dim in value.dims)
        # `value.coords` itself refers to the array, and would keep its values alive.
        return XarrayLabels(axes, value.name, value.attrs, coords=value.coords.to_dataset().coords)
    axes = tuple(Dimension(index.name, index, len(index)) for index in value.axes)
    return PandasLabels(axes, value.name if value.ndim == 1 else None, value.attrs)


def require_one_order(arguments: dict[str, Any]) -> None:
    """Refuse labelled arguments that disagree, where they can only be matched by position."""
    first_indexed: dict[int, tuple[str, Any]] = {}  # for each axis: who first gave it an index, and that index
    first_named: dict[int, tuple[str, Any]] = {}

    for name, value in arguments.items():
        if not is_labelled(value):
            continue
        labels = labels_of(value)
        for number, axis in enumerate(labels.axes):
            if axis.index is not None:
                other, index = first_indexed.setdefault(number, (name, axis.index))
                if not index.equals(axis.index):
                    raise _disagreement(other, name)
            if labels.goes_by_name and axis.length > 1:
                other, dimension = first_named.setdefault(number, (name, axis.name))
                if dimension != axis.name:
                    raise _disagreement(other, name)


def _disagreement(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} have different labels, or have them in different orders, and there is no labelled data "
        "to say which order is meant: label the data, or give them one order"
    )
