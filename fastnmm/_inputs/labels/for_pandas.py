"""The labels and values of a Series or a DataFrame."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastnmm._inputs.labels.records import Axis, Labels

AXIS_ROLES = ("index", "columns")


def is_labelled(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return isinstance(value, (getattr(pandas, "Series", ()), getattr(pandas, "DataFrame", ())))


def is_bare_array(value: Any) -> bool:
    """Whether this is an Index or an extension array, which have pandas' dtypes and no labels."""
    extensions = sys.modules.get("pandas.api.extensions")
    pandas = sys.modules.get("pandas")
    return isinstance(value, (getattr(extensions, "ExtensionArray", ()), getattr(pandas, "Index", ())))


@dataclass(frozen=True, eq=False)
class PandasLabels(Labels):
    name: Hashable | None  # of a Series
    attrs: Mapping[Any, Any]

    goes_by_name = False

    @classmethod
    def of(cls, table: Any) -> Self:
        axes = tuple(Axis(index.name, index, len(index)) for index in table.axes)
        return cls(axes, table.name if table.ndim == 1 else None, table.attrs)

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

    def renamed(self, name: Hashable | None) -> Self:
        return replace(self, name=name, attrs={})

    def _table(self, values: Any, indexes: list[Any]) -> Any:
        import pandas as pd

        if len(indexes) == 1:
            table = pd.Series(values, index=indexes[0], name=self.name, copy=False)
        else:
            table = pd.DataFrame(values, index=indexes[0], columns=indexes[1], copy=False)
        table.attrs = dict(self.attrs)
        return table


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """The NumPy dtype for a column's values, NA aside. It is `object` for those that are neither numbers nor times."""
    import pandas as pd

    if isinstance(dtype, np.dtype):
        return dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return numpy_dtype(dtype.categories.dtype)
    if isinstance(dtype, pd.SparseDtype):
        return numpy_dtype(dtype.subtype)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return numpy_dtype(dtype.base)

    plain: np.dtype[Any] = np.dtype(getattr(dtype, "numpy_dtype", object))
    is_decimal = plain.kind == "O" and pd.api.types.is_numeric_dtype(dtype)
    return np.dtype(np.float64) if is_decimal else plain


def values_of(table: Any, name: str) -> NDArray[Any]:
    """The values of a Series, a frame, an Index or an extension array, with NA as NaN. A view if possible."""
    import pandas as pd

    column_dtypes = set(table.dtypes) if table.ndim == 2 else {table.dtype}
    if table.ndim == 2:
        _require_numbers(table, column_dtypes, name)
    dtype = np.result_type(*map(numpy_dtype, column_dtypes)) if column_dtypes else np.dtype(np.float64)

    if dtype.kind in "mM":
        return np.asarray(table.to_numpy(dtype, na_value=dtype.type("NaT")))
    if dtype.kind == "O" or all(isinstance(column_dtype, np.dtype) for column_dtype in column_dtypes):
        return np.asarray(table.to_numpy(dtype))
    if not np.asarray(pd.isna(table)).any():
        return np.asarray(table.to_numpy(dtype))

    with_nan = np.result_type(dtype, np.float32)
    return np.asarray(table.astype(with_nan))


def _require_numbers(frame: Any, column_dtypes: set[Any], name: str) -> None:
    refused = {dtype for dtype in column_dtypes if numpy_dtype(dtype).kind not in "biufc"}
    if refused:
        column, dtype = next((column, dtype) for column, dtype in frame.dtypes.items() if dtype in refused)
        raise TypeError(f"{name} must hold numbers, but its column {column!r} holds {dtype}")
