"""The ways in which an argument can be matched with labelled data.

Each takes the argument, its name and the data's labels, and returns plain values in the data's order. `labels` is None
if the data has none. An argument that has none passes through, to be matched by position.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastnmm._inputs.labels.libraries import is_labelled, labels_of, values_of
from fastnmm._inputs.labels.positions import BY_POSITION, Positions, data_axes, permutation, positions
from fastnmm._inputs.labels.records import Labels

Matcher = Callable[[Any, str, Labels | None], Any]


def reordered(values: Any, order: Positions | None, axis: int) -> Any:
    return values if order is None else np.take(values, order, axis=axis)


def elementwise(value: Any, name: str, labels: Labels | None) -> Any:
    """A parameter that broadcasts against the data, such as sigma."""
    values = values_of(value, name)
    if labels is None or not is_labelled(value):
        return values

    own = labels_of(value)
    along = data_axes(own, labels, name)
    for number, axis in enumerate(own.axes):
        values = reordered(values, positions(axis, labels, along[number], name), number)

    new_axes = tuple(slice(None) if number in along else np.newaxis for number in range(labels.ndim))
    values = values.transpose(np.argsort(along).tolist())[new_axes]

    # One for each vector is small, and is needed before any chunk of the data can be worked on.
    is_broadcast = np.shape(values) != tuple(axis.length for axis in labels.axes)
    return np.asarray(values) if is_broadcast else values


def pairwise(value: Any, name: str, labels: Labels | None) -> Any:
    """A matrix with a row and a column for each element, or just its diagonal, or a function that returns either."""
    if callable(value) and labels is not None:
        return functools.partial(_pairwise_result, value, name, labels)
    if not is_labelled(value):
        return values_of(value, name)

    own = labels_of(value)
    if own.ndim != 2 or (labels is not None and labels.ndim != 1):
        return elementwise(value, name, labels)

    values = values_of(value, name)
    rows, columns = own.axes
    if labels is None or labels.axes[0].index is None:
        return reordered(values, _columns_like_rows(own, name), 1)

    row_order = positions(rows, labels, 0, name)
    column_order = positions(columns, labels, 0, name)
    if (rows.index is None or columns.index is None) and (row_order is not None or column_order is not None):
        raise ValueError(f"{name} is in another order than the data, and has labels along only one of its dimensions")
    return reordered(reordered(values, row_order, 0), column_order, 1)


def _pairwise_result(function: Callable[..., Any], name: str, labels: Labels, *args: Any) -> Any:
    return pairwise(function(*args), name, labels)


def _columns_like_rows(matrix: Labels, name: str) -> Positions | None:
    rows, columns = matrix.axes
    if rows.index is None or columns.index is None or rows.length != columns.length:
        return None
    # A matrix read from a file often has named columns and numbered rows.
    if not rows.index.to_flat_index().isin(columns.index.to_flat_index()).any():
        return None
    return permutation(columns, matrix, 0, name)


def sample(value: Any, name: str, labels: Labels | None) -> Any:
    """More data of the kind being denoised: it has the same channels, and any extent along the signal's axes."""
    values = values_of(value, name)
    if labels is None or not is_labelled(value):
        return values

    own = labels_of(value)
    both_go_by_name = own.goes_by_name and labels.goes_by_name
    is_one_series = own.ndim == len(labels.signal_axes) == 1 and not both_go_by_name
    along = list(labels.signal_axes) if is_one_series else data_axes(own, labels, name)

    for number, axis in enumerate(own.axes):
        if along[number] not in labels.signal_axes:
            values = reordered(values, positions(axis, labels, along[number], name), number)
    return values.transpose(np.argsort(along).tolist())


def estimators(value: Any, name: str, labels: Labels | None) -> Any:
    """An estimator, or a dict of them. They get plain arrays, so what `functools.partial` has bound is aligned here."""
    if isinstance(value, Mapping):
        return {key: estimators(estimator, name, labels) for key, estimator in value.items()}
    if not isinstance(value, functools.partial) or not any(map(is_labelled, value.keywords.values())):
        return value
    keywords = {key: elementwise(bound, key, labels) for key, bound in value.keywords.items()}
    return functools.partial(value.func, *value.args, **keywords)


def in_order(value: Any, name: str, labels: Labels | None) -> Any:
    """Values at lags 0, 1, 2 and so on, which may be labelled by their lags."""
    values = values_of(value, name)
    if not is_labelled(value):
        return values

    for number, axis in enumerate(labels_of(value).axes):
        if axis.index is None or axis.index.dtype.kind not in "iufm" or axis.index.is_monotonic_increasing:
            continue
        if not axis.index.is_unique:
            raise ValueError(f"{name} repeats a lag among its labels; {BY_POSITION}")
        values = reordered(values, axis.index.argsort(), number)
    return values


def unmatched(value: Any, name: str, labels: Labels | None) -> Any:
    """An array whose labels have nothing to do with the data's, such as a grid of thresholds."""
    return values_of(value, name)
