"""The labels of pandas and xarray objects, and the ways in which an argument can be matched with labelled data.

Each `Matcher` takes the argument, its name and the data's labels, and returns plain values in the data's order.
`labels` is None if the data has none. An argument that has none passes through, to be matched by position.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastnmm._inputs import foreign
from fastnmm._inputs.foreign import is_labelled, kind_of

if TYPE_CHECKING:
    from pandas import Index  # which xarray uses too

Matcher = Callable[[Any, str, "Labels | None"], Any]
Positions = NDArray[np.intp]

AXIS_ROLES = ("index", "columns")
BY_POSITION = "to match by position, pass its .to_numpy()"


@dataclass(frozen=True, eq=False)
class Dimension:
    """The labels along one axis."""

    name: Hashable | None  # pandas' axes need not have one
    index: Index | None  # xarray's need not have one
    length: int


@dataclass(frozen=True, eq=False)
class Labels:
    """What must be known of a labelled array to align others with it, and to label results like it.

    A DataArray's encoding is left behind: a packed one would round a saved estimate.
    """

    axes: tuple[Dimension, ...]
    name: Hashable | None
    attrs: Mapping[Any, Any]
    coords: Any = None  # of a DataArray
    # The axes that a denoiser smooths. More data, or a sample of noise, may lie anywhere along these.
    signal_axes: tuple[int, ...] = ()

    @property
    def goes_by_name(self) -> bool:
        """Say whether names alone tell which axis is which. In pandas, so does being the index or the columns."""
        return self.coords is not None

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def names(self) -> tuple[Hashable | None, ...]:
        return tuple(axis.name for axis in self.axes)

    def named(self, name: Hashable | None) -> int | None:
        """Return the number of the one axis with this name, if there is one."""
        return self.names.index(name) if name is not None and self.names.count(name) == 1 else None

    def describe(self, axis: int) -> str:
        """Return what a message calls an axis."""
        return repr(self.names[axis]) if self.goes_by_name else f"the {AXIS_ROLES[axis]}"

    def axis_numbers(self, value: Any, argument: str) -> Any:
        """Return an axis, or several, with numbers for names."""
        if isinstance(value, list | tuple):
            return tuple(self.axis_numbers(item, argument) for item in value)
        if not isinstance(value, str):
            return value
        roles = () if self.goes_by_name else AXIS_ROLES[: self.ndim]
        number = roles.index(value) if value in roles else self.named(value)
        if number is None:
            known = roles + tuple(name for name in self.names if name is not None)
            kind = "dimensions" if self.goes_by_name else "axes"
            raise ValueError(f"{argument} names {value!r}, which is not among the {kind} {known}")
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

    def wrap(self, values: Any) -> Any:
        """Return values of the data's shape with these labels."""
        if self.goes_by_name:
            return sys.modules["xarray"].DataArray(values, self.coords, self.names, self.name, self.attrs)
        import pandas as pd

        indexes = [axis.index for axis in self.axes]
        if self.ndim == 1:
            table = pd.Series(values, index=indexes[0], name=self.name, copy=False)
        else:
            table = pd.DataFrame(values, index=indexes[0], columns=indexes[1], copy=False)
        table.attrs = dict(self.attrs)
        return table

    def wrap_reduced(self, values: Any, axis: int | None) -> Any:
        """Return a figure for each vector along `axis` with the labels that remain. A kept axis has length 1."""
        reduced = range(self.ndim) if axis is None else [axis % self.ndim]
        is_kept = np.ndim(values) == self.ndim
        left = tuple(own for number, own in enumerate(self.axes) if is_kept or number not in reduced)
        if self.goes_by_name:
            dataset = self.coords.to_dataset().drop_dims([self.names[number] for number in reduced], errors="ignore")
            return replace(self, axes=left, coords=dataset.coords).wrap(values)
        # With `keepdims` the figures stay in NumPy. pandas does not broadcast an axis of length 1, so a frame divided
        # by a labelled row would be NaN.
        return values if is_kept or not left else replace(self, axes=left).wrap(values)

    def renamed(self, name: Hashable | None) -> Labels:
        """Return the labels for another quantity, with its own name and none of the data's attributes."""
        return replace(self, name=name, attrs={})


def labels_of(value: Any) -> Labels:
    """Return the labels of a Series, a DataFrame or a DataArray."""
    if kind_of(value) == "xarray.DataArray":
        axes = tuple(Dimension(dim, value.indexes.get(dim), value.sizes[dim]) for dim in value.dims)
        # `value.coords` itself refers to the array, and would keep its values alive.
        return Labels(axes, value.name, value.attrs, value.coords.to_dataset().coords)
    axes = tuple(Dimension(index.name, index, len(index)) for index in value.axes)
    return Labels(axes, value.name if value.ndim == 1 else None, value.attrs)


def require_one_order(arguments: dict[str, Any]) -> None:
    """Refuse labelled arguments that disagree, where they can only be matched by position."""
    # An index is compared with the first along the same axis, and so is a dimension's name.
    first: dict[tuple[int, str], tuple[str, Any]] = {}
    for name, value in arguments.items():
        if not is_labelled(value):
            continue
        labels = labels_of(value)
        for number, axis in enumerate(labels.axes):
            if axis.index is not None:
                other, index = first.setdefault((number, "index"), (name, axis.index))
                _require_agreement(index.equals(axis.index), other, name)
            if labels.goes_by_name and axis.length > 1:
                other, dimension = first.setdefault((number, "name"), (name, axis.name))
                _require_agreement(dimension == axis.name, other, name)


def _require_agreement(agree: bool, first: str, second: str) -> None:
    if not agree:
        raise ValueError(
            f"{first} and {second} have different labels, or have them in different orders, and there is no labelled "
            "data to say which order is meant: label the data, or give them one order"
        )


def unmatched(value: Any, name: str, labels: Labels | None = None) -> Any:
    """Return an argument without its labels, which are ignored. The items of a list must agree in theirs."""
    if is_labelled_list(value):
        require_one_order({f"{name}[{number}]": item for number, item in enumerate(value)})
    return foreign.read(value, name)


def is_labelled_list(value: Any) -> bool:
    """Return whether this is a list of Series, say, judging by its ends: most lists are long runs of numbers."""
    return isinstance(value, list | tuple) and bool(value) and (is_labelled(value[0]) or is_labelled(value[-1]))


def reordered(values: Any, order: Positions | None, axis: int) -> Any:
    """Return the values taken in `order` along an axis, or as they are if there is no order."""
    return values if order is None else np.take(values, order, axis=axis)


def _aligned(values: Any, own: Labels, data: Labels, along: list[int], name: str, free: tuple[int, ...] = ()) -> Any:
    """Return values with their axes in the data's order, and their labels too, except along the `free` axes."""
    for number, axis in enumerate(own.axes):
        if along[number] not in free:
            values = reordered(values, positions(axis, data, along[number], name), number)
    return values.transpose(np.argsort(along).tolist())


def elementwise(value: Any, name: str, labels: Labels | None) -> Any:
    """Return a parameter, such as sigma, so that it broadcasts against the data."""
    values = unmatched(value, name)
    if labels is None or not is_labelled(value):
        return values

    own = labels_of(value)
    along = data_axes(own, labels, name)
    new_axes = tuple(slice(None) if number in along else np.newaxis for number in range(labels.ndim))
    values = _aligned(values, own, labels, along, name)[new_axes]

    # One for each vector is small, and is needed before any chunk of the data can be worked on.
    is_broadcast = np.shape(values) != tuple(axis.length for axis in labels.axes)
    return np.asarray(values) if is_broadcast else values


def pairwise(value: Any, name: str, labels: Labels | None) -> Any:
    """Return a matrix with rows and columns in the data's order. It may be a diagonal, or a function giving either."""
    if callable(value) and labels is not None:
        return lambda *args: pairwise(value(*args), name, labels)
    if not is_labelled(value):
        return unmatched(value, name)

    own = labels_of(value)
    if own.ndim != 2 or (labels is not None and labels.ndim != 1):
        return elementwise(value, name, labels)

    values = unmatched(value, name)
    rows, columns = own.axes
    if labels is None or labels.axes[0].index is None:
        return reordered(values, _columns_like_rows(own, name), 1)

    row_order = positions(rows, labels, 0, name)
    column_order = positions(columns, labels, 0, name)
    if (rows.index is None or columns.index is None) and (row_order is not None or column_order is not None):
        raise ValueError(f"{name} is in another order than the data, and has labels along only one of its dimensions")
    return reordered(reordered(values, row_order, 0), column_order, 1)


def _columns_like_rows(matrix: Labels, name: str) -> Positions | None:
    """Return the order that puts a matrix's columns like its rows, or None to leave them."""
    rows, columns = matrix.axes
    if rows.index is None or columns.index is None or rows.length != columns.length:
        return None
    # A matrix read from a file often has named columns and numbered rows.
    if not rows.index.to_flat_index().isin(columns.index.to_flat_index()).any():
        return None
    return permutation(columns, matrix, 0, name)


def sample(value: Any, name: str, labels: Labels | None) -> Any:
    """Return more data of the kind being denoised, with the same channels and any extent along the signal's axes."""
    values = unmatched(value, name)
    if labels is None or not is_labelled(value):
        return values

    own = labels_of(value)
    both_go_by_name = own.goes_by_name and labels.goes_by_name
    is_one_series = own.ndim == len(labels.signal_axes) == 1 and not both_go_by_name
    along = list(labels.signal_axes) if is_one_series else data_axes(own, labels, name)
    return _aligned(values, own, labels, along, name, free=labels.signal_axes)


def estimators(value: Any, name: str, labels: Labels | None) -> Any:
    """Return an estimator, or a dict of them, with the keywords that `functools.partial` bound in the data's order."""
    if isinstance(value, Mapping):
        return {key: estimators(estimator, name, labels) for key, estimator in value.items()}
    if not isinstance(value, functools.partial) or not any(map(is_labelled, value.keywords.values())):
        return value
    keywords = {key: elementwise(bound, key, labels) for key, bound in value.keywords.items()}
    return functools.partial(value.func, *value.args, **keywords)


def in_order(value: Any, name: str, labels: Labels | None) -> Any:
    """Return values in the order of lags 0, 1, 2 and so on, if they are labelled by their lags."""
    values = unmatched(value, name)
    if not is_labelled(value):
        return values

    for number, axis in enumerate(labels_of(value).axes):
        if axis.index is None or axis.index.dtype.kind not in "iufm" or axis.index.is_monotonic_increasing:
            continue
        if not axis.index.is_unique:
            raise ValueError(f"{name} repeats a lag among its labels; {BY_POSITION}")
        values = reordered(values, axis.index.argsort(), number)
    return values


def data_axes(argument: Labels, data: Labels, name: str) -> list[int]:
    """Return, for each of an argument's axes, the data's axis that it lies along."""
    by_name = [data.named(axis.name) for axis in argument.axes]
    if argument.goes_by_name and data.goes_by_name and None in by_name:
        extra = [str(dimension) for dimension in argument.names if dimension not in data.names]
        raise ValueError(f"{name} has dimensions {extra} that the data lacks")
    if argument.ndim > data.ndim:
        raise ValueError(f"{name} has {argument.ndim} dimensions, but the data has {data.ndim}")

    if None not in by_name:
        return [number for number in by_name if number is not None]
    if argument.ndim == data.ndim == 1:
        return [0]
    if argument.ndim == data.ndim and not argument.goes_by_name and not data.goes_by_name:
        crossed = by_name[0] == 1 or by_name[1] == 0
        return [1, 0] if crossed else [0, 1]

    numbers = [
        _axis_with_labels(axis, data, name) if number is None else number
        for axis, number in zip(argument.axes, by_name, strict=True)
    ]
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"two axes of {name} have the labels of one axis of the data; {BY_POSITION}")
    return numbers


def _axis_with_labels(axis: Dimension, data: Labels, name: str) -> int:
    """Return the one axis of the data that has these labels, or failing that, the one that has any of them."""
    if axis.index is None:
        raise ValueError(f"{name} has a dimension {axis.name!r} that the data lacks")

    same, overlapping = [], []
    for number, candidate in enumerate(data.axes):
        if candidate.index is None:
            continue
        wanted = _comparable(candidate.index, axis.index).to_flat_index()
        found = wanted.isin(axis.index.to_flat_index())
        if found.any() or not (len(wanted) or axis.length):
            overlapping.append(number)
            if found.all() and wanted.nunique(dropna=False) == axis.index.nunique(dropna=False):
                same.append(number)

    candidates = same or overlapping
    if not candidates:
        raise ValueError(f"{name} has labels that are on none of the data's axes; {BY_POSITION}")
    if len(candidates) > 1:
        first, second = (data.describe(number) for number in candidates[:2])
        raise ValueError(
            f"{name} has labels that could lie along {first} or along {second}: give its index and that axis one name "
            "with rename_axis, or pass an array with as many dimensions as the data"
        )
    return candidates[0]


def _comparable(wanted: Index, held: Index) -> Index:
    """Return the wanted labels in the terms of those held, which may be some of a MultiIndex's levels, in any order."""
    if wanted.nlevels == 1 or None in held.names or not set(held.names) <= set(wanted.names):
        return wanted
    if held.nlevels == 1:
        return wanted.get_level_values(held.name)
    others = [number for number, level in enumerate(wanted.names) if level not in held.names]
    return wanted.droplevel(others).reorder_levels(held.names)


def positions(held: Dimension, data: Labels, axis: int, name: str) -> Positions | None:
    """Return where `held` has each of the data's labels along `axis`. None says to leave it as it is.

    It may hold more labels than the data. An axis with no index can only be matched by position.
    """
    wanted = data.axes[axis].index
    if wanted is None or held.index is None:
        return None
    wanted = _comparable(wanted, held.index)
    if wanted.equals(held.index):
        return None

    problem = f"{name} does not have one value for each of the data's labels along {data.describe(axis)}"
    if not held.index.is_unique:
        repeated = held.index[held.index.duplicated()].tolist()[0]
        raise ValueError(f"{problem}: it repeats {repeated!r}; {BY_POSITION}")

    found: Positions = held.index.get_indexer(wanted) if wanted.nlevels == held.index.nlevels else np.full(1, -1)
    if (found < 0).any():
        lacking = wanted[: len(found)][found < 0][:1].tolist()
        raise ValueError(f"{problem}: it lacks {', '.join(map(repr, lacking))}; {BY_POSITION}")
    return found


def permutation(held: Dimension, data: Labels, axis: int, name: str) -> Positions | None:
    """Return `positions` for an array that must have each of the data's labels once, and no others."""
    found = positions(held, data, axis, name)
    if found is not None and not np.array_equal(np.sort(found), np.arange(held.length)):
        raise ValueError(f"{name} must have just the data's labels along {data.describe(axis)}; {BY_POSITION}")
    return found
