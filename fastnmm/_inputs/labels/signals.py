"""Labels for the denoiser: which axes it smooths, and how more data is arranged like the data that it was fitted on."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastnmm._inputs import checks
from fastnmm._inputs.labels.matching import reordered
from fastnmm._inputs.labels.positions import Positions, permutation
from fastnmm._inputs.labels.records import Labels


def with_signal_axes(labels: Labels, axes: Any, channel_axis: Any) -> Labels:
    """The labels, with the axes that a denoiser with these options smooths."""
    if axes is not None:
        given = axes if np.iterable(axes) else [axes]
        numbers = [checks.axis(axis, labels.ndim, "axes") for axis in given]
        return replace(labels, signal_axes=tuple(number for number in numbers if number is not None))

    channel = checks.axis(channel_axis, labels.ndim, "channel_axis")
    smoothed = tuple(number for number, axis in enumerate(labels.axes) if axis.length > 1 and number != channel)
    if len(smoothed) == 2 and not labels.goes_by_name:
        raise ValueError(
            "x is a table, and its columns are ambiguous: pass channel_axis=1 if they are channels, axes=0 if they "
            "are separate signals, or axes=(0, 1) to transform across them too"
        )
    return replace(labels, signal_axes=smoothed)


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
    """The data's axis that stands for this one of the fit."""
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
