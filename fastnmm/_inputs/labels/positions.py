"""Which axis of one labelled array is which of another, and where each label lies along it."""

import numpy as np
from numpy.typing import NDArray

from fastnmm._inputs.labels.records import Axis, Index, Labels

Positions = NDArray[np.intp]

BY_POSITION = "to match by position, pass its .to_numpy()"


def data_axes(argument: Labels, data: Labels, name: str) -> list[int]:
    """For each of an argument's axes, the data's axis that it lies along."""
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


def _axis_with_labels(axis: Axis, data: Labels, name: str) -> int:
    """The one axis of the data that has these labels, or failing that, the one that has any of them."""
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
    """The wanted labels in the terms of those held, which may be some of a MultiIndex's levels, in any order."""
    if wanted.nlevels == 1 or None in held.names or not set(held.names) <= set(wanted.names):
        return wanted
    if held.nlevels == 1:
        return wanted.get_level_values(held.name)
    others = [number for number, level in enumerate(wanted.names) if level not in held.names]
    return wanted.droplevel(others).reorder_levels(held.names)


def positions(held: Axis, data: Labels, axis: int, name: str) -> Positions | None:
    """Where `held` has each of the data's labels along `axis`. None says to leave it as it is.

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


def permutation(held: Axis, data: Labels, axis: int, name: str) -> Positions | None:
    """Like `positions`, for an array that must have each of the data's labels once, and no others."""
    found = positions(held, data, axis, name)
    if found is not None and not np.array_equal(np.sort(found), np.arange(held.length)):
        raise ValueError(f"{name} must have just the data's labels along {data.describe(axis)}; {BY_POSITION}")
    return found
