"""How more data is arranged like the data that a denoiser was fitted on."""

import functools
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from fastnmm._inputs import checks
from fastnmm._inputs.foreign import is_labelled
from fastnmm._inputs.labels.decorators import Function, LabelledOut, labelled
from fastnmm._inputs.labels.libraries import GpuLabels, Labels, labels_of
from fastnmm._inputs.labels.matching import Positions, permutation, reordered, values_of


def labelled_like_fit(method: Function) -> Function:
    """Do as `labelled("estimate")` does, for `method(self, x, *, out=None, ...)` of something "fitted" by the denoiser.

    If both are labelled, the method sees `x` with its axes, channels and signals in the order of the fit's data.
    """
    as_given = labelled("estimate")(method)

    @functools.wraps(method)
    def wrapper(self: Any, x: Any, *, out: Any = None, **options: Any) -> Any:
        if self._labels is None or isinstance(self._labels, GpuLabels) or not is_labelled(x):
            return as_given(self, x, out=out, **options)

        labels = labels_of(x)
        arrangement = Arrangement.of(labels, self._labels, "x")
        if arrangement.changes_nothing:
            return as_given(self, x, out=out, **options)

        values = values_of(x, "x")
        if out is not None and not is_labelled(out):
            out = labels.wrap(checks.output(out, values.shape, np.result_type(values.dtype, np.float32)))
        labelled_out = None if out is None else LabelledOut.of(out, labels)

        estimate = arrangement.undo(method(self, arrangement.apply(values), **options))
        if labelled_out is None:
            return labels.wrap(estimate)
        labelled_out.write(estimate)
        return out

    return cast(Function, wrapper)


@dataclass(frozen=True)
class Arrangement:
    """How to order data like a fit: new axes first, then the fit's, with its channels and signals in its order."""

    axes: list[int]
    orders: dict[int, Positions]  # by the data's own axis

    @classmethod
    def of(cls, data: Labels, fitted: Labels, name: str) -> Self:
        # An axis of length 1 plays no part in a fit, so later data may lack it.
        used = [number for number, axis in enumerate(fitted.axes) if axis.length > 1 or axis.name in data.names]
        along = {number: _counterpart(number, fitted, data, name) for number in used}

        orders = {}
        for fitted_axis, data_axis in along.items():
            if fitted_axis in fitted.signal_axes or fitted.axes[fitted_axis].length == 1:
                continue
            order = permutation(data.axes[data_axis], fitted, fitted_axis, name)
            if order is not None:
                orders[data_axis] = order

        new_axes = [number for number in range(data.ndim) if number not in along.values()]
        return cls(new_axes + list(along.values()), orders)

    @property
    def changes_nothing(self) -> bool:
        return not self.orders and self.axes == sorted(self.axes)

    def apply(self, values: Any) -> Any:
        for axis, order in self.orders.items():
            values = reordered(values, order, axis)
        return values.transpose(self.axes)

    def undo(self, values: Any) -> Any:
        values = values.transpose(np.argsort(self.axes).tolist())
        for axis, order in self.orders.items():
            values = reordered(values, np.argsort(order), axis)
        return values


def _counterpart(axis: int, fitted: Labels, data: Labels, name: str) -> int:
    """Return the data's axis that stands for this one of the fit."""
    by_name = data.named(fitted.names[axis])
    if by_name is not None:
        return by_name

    if fitted.goes_by_name or data.goes_by_name:
        if fitted.ndim == data.ndim == 1 and fitted.goes_by_name != data.goes_by_name:
            return 0
    elif fitted.ndim <= data.ndim:
        crossed = any(data.named(other) == 1 - number for number, other in enumerate(fitted.names))
        return 1 - axis if crossed else axis

    raise ValueError(
        f"the denoiser was fitted along {fitted.describe(axis)}, which {name} lacks: rename its dimensions, or to "
        "match by position, pass its .to_numpy()"
    )
