"""One face for xarray and pandas."""

from typing import Any

from fastnmm._inputs.labels import for_pandas, for_xarray
from fastnmm._inputs.labels.records import Labels


def is_labelled(value: Any) -> bool:
    return for_xarray.is_labelled(value) or for_pandas.is_labelled(value)


def labels_of(value: Any) -> Labels:
    if for_xarray.is_labelled(value):
        return for_xarray.XarrayLabels.of(value)
    return for_pandas.PandasLabels.of(value)


def values_of(value: Any, name: str) -> Any:
    """An argument as the rest of the library takes it: with no labels, and none of pandas' dtypes."""
    if for_xarray.is_labelled(value):
        return for_xarray.values_of(value, name)
    if for_pandas.is_labelled(value) or for_pandas.is_bare_array(value):
        return for_pandas.values_of(value, name)
    if is_labelled_list(value):
        require_one_order({f"{name}[{number}]": item for number, item in enumerate(value)})
        return [values_of(item, name) for item in value]
    return value


def is_labelled_list(value: Any) -> bool:
    """Whether this is a list of Series, say. Only its ends are looked at, since most lists are long runs of numbers."""
    return isinstance(value, list | tuple) and bool(value) and (is_labelled(value[0]) or is_labelled(value[-1]))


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
