"""The decorators that let a function of plain arrays take and return labelled ones."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import numpy as np

from fastnmm._inputs import checks
from fastnmm._inputs.labels import for_pandas, matching
from fastnmm._inputs.labels.libraries import is_labelled, is_labelled_list, labels_of, require_one_order, values_of
from fastnmm._inputs.labels.matching import Matcher
from fastnmm._inputs.labels.outputs import LabelledOut
from fastnmm._inputs.labels.records import Labels
from fastnmm._inputs.labels.shortcut import PLAIN_TYPES, with_shortcut
from fastnmm._inputs.labels.signals import Arrangement, with_signal_axes

Function = TypeVar("Function", bound=Callable[..., Any])
Returns = Literal["estimate", "pointwise", "reduction", "fitted", "other"]

AXIS_ARGUMENTS = ("axis", "axes", "channel_axis")

# Arguments matched in these ways need not have the labels of the others.
UNRELATED = (matching.unmatched, matching.in_order, matching.sample)


def labelled(returns: Returns, *, data: str | None = None, **matchers: Matcher) -> Callable[[Function], Function]:
    """Let a function's arguments be labelled. It sees only plain arrays in the data's order, and numbered axes.

    The data is the first parameter, unless `data` names another. Other arguments are matched with it `elementwise`,
    unless `matchers` gives one of the other ways in `matching`. What the function `returns` is

    - an "estimate", of the data's shape, which gets its labels;
    - something "pointwise", another quantity of that shape or a tuple of them, which gets all but its name and units;
    - a "reduction", a figure for each vector along `axis` or a named tuple of them, which gets the labels that remain;
    - something "fitted", whose attribute `_labels` is set to the data's `Labels`;
    - or something "other", which is left alone.
    """

    def decorate(function: Function) -> Function:
        data_name = data or next(name for name in inspect.signature(function).parameters if name != "self")
        return cast(Function, with_shortcut(function, _LabelledCall(function, returns, data_name, matchers)))

    return decorate


def _needs_unwrapping(value: Any) -> bool:
    if type(value) in PLAIN_TYPES:
        return False
    if isinstance(value, list | tuple):
        return is_labelled_list(value)
    return is_labelled(value) or for_pandas.is_bare_array(value)


@dataclass(frozen=True)
class _LabelledCall:
    """A decorated function, as it is called when some argument may be labelled."""

    function: Callable[..., Any]
    returns: Returns
    data_name: str
    matchers: Mapping[str, Matcher]

    def __call__(self, arguments: dict[str, Any]) -> Any:
        if not any(map(_needs_unwrapping, arguments.values())):
            return self.function(**arguments)

        labels = self._read_labels(arguments)
        out = LabelledOut.of(arguments["out"], labels) if is_labelled(arguments.get("out")) else None
        for name, value in arguments.items():
            arguments[name] = self._plain(value, name, labels)
        if out is not None:
            arguments["out"] = out.view()

        result = self.function(**arguments)

        if out is not None:
            if arguments["out"] is None:
                out.write(result)
            return out.array
        return result if labels is None else self._relabel(result, labels, arguments.get("axis"))

    def _read_labels(self, arguments: dict[str, Any]) -> Labels | None:
        """The data's labels. This also turns the names of axes among the arguments into numbers."""
        data = arguments[self.data_name]
        if not is_labelled(data):
            unrelated = [name for name, matcher in self.matchers.items() if matcher in UNRELATED]
            require_one_order({name: value for name, value in arguments.items() if name not in unrelated})
            return None

        labels = labels_of(data)
        for name in AXIS_ARGUMENTS:
            if name in arguments:
                arguments[name] = _axis_numbers(arguments[name], name, labels)
        if "axes" in arguments:
            labels = with_signal_axes(labels, arguments["axes"], arguments.get("channel_axis"))
        return labels

    def _plain(self, value: Any, name: str, labels: Labels | None) -> Any:
        if name == self.data_name:
            return self.matchers.get(name, matching.unmatched)(value, name, None)
        if name == "out":
            return value
        return self.matchers.get(name, matching.elementwise)(value, name, labels)

    def _relabel(self, result: Any, labels: Labels, axis: int | None) -> Any:
        if self.returns == "estimate":
            return labels.wrap(result)
        if self.returns == "pointwise":
            wrap = labels.renamed(None).wrap
            return tuple(map(wrap, result)) if isinstance(result, tuple) else wrap(result)
        if self.returns == "reduction" and isinstance(result, tuple):
            return type(result)(*(labels.wrap_reduced(figures, axis) for figures in result))
        if self.returns == "reduction":
            return labels.wrap_reduced(result, axis)
        if self.returns == "fitted":
            object.__setattr__(result, "_labels", labels)  # it may be a frozen dataclass
        return result


def _axis_numbers(value: Any, name: str, labels: Labels) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_axis_numbers(item, name, labels) for item in value)
    return labels.axis_number(value, name) if isinstance(value, str) else value


def labelled_like_fit(method: Function) -> Function:
    """`labelled("estimate")` for `method(self, x, *, out=None, ...)` of something "fitted" by the denoiser.

    If both are labelled, the method sees `x` with its axes, channels and signals in the order of the fit's data.
    """
    as_given = labelled("estimate")(method)

    @functools.wraps(method)
    def wrapper(self: Any, x: Any, *, out: Any = None, **options: Any) -> Any:
        if self._labels is None or not is_labelled(x):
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
