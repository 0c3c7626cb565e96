"""The decorators that let a public function of plain arrays take other libraries' arrays, and give them back."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar, cast

import numpy as np

from fastnmm._engine import gpu
from fastnmm._inputs import checks, foreign
from fastnmm._inputs import labels as matching
from fastnmm._inputs.docstrings import documented
from fastnmm._inputs.foreign import is_labelled, kind_of
from fastnmm._inputs.labels import Labels, Matcher, Positions, data_axes, labels_of, permutation, reordered

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
Returns = Literal["estimate", "pointwise", "reduction", "fitted", "other"]

AXIS_ARGUMENTS = ("axis", "axes", "channel_axis")

# Arguments matched in these ways need not have the labels of the others.
UNRELATED = (matching.unmatched, matching.in_order, matching.sample)


def public(returns: Returns, *, data: str | None = None, **matchers: Matcher) -> Callable[[Decorated], Decorated]:
    """Let a function take arrays that are labelled or lie on a GPU. It sees only NumPy's, Dask's and CuPy's arrays.

    The data is the first parameter, unless `data` names another. Other arguments are matched with it `elementwise`,
    unless `matchers` gives one of the other ways in `labels`. What the function `returns` is

    - an "estimate", of the data's shape, which gets its labels;
    - something "pointwise", another quantity of that shape or a tuple of them, which gets all but its name and units;
    - a "reduction", a figure for each vector along `axis` or a tuple of them, which gets the labels that remain;
    - something "fitted", which keeps the data's `Labels` as `_labels`, or its `Origin` on a GPU as `_origin`;
    - or something "other", which is left alone.

    The docstring may name the shared entries in `docstrings`.
    """

    def decorate(function: Decorated) -> Decorated:
        signature = inspect.signature(function)
        data_name = data or next(name for name in signature.parameters if name != "self")

        def with_labels(arguments: dict[str, Any]) -> Any:
            _drop_shared_unit(arguments, data_name)
            labels = _read_labels(arguments, data_name, matchers)
            out = LabelledOut(arguments["out"], labels) if is_labelled(arguments.get("out")) else None
            for name, value in arguments.items():
                if name == data_name:
                    arguments[name] = matchers.get(name, matching.unmatched)(value, name, None)
                elif name != "out":
                    arguments[name] = matchers.get(name, matching.elementwise)(value, name, labels)
                elif out is not None:
                    arguments[name] = out.view()
                elif kind_of(value) and isinstance(value, np.ndarray) and hasattr(value, "mask"):
                    arguments[name] = foreign.without_unit(value)  # the form that the check of `out` knows to refuse

            result = function(**arguments)
            if out is None:
                return result if labels is None else _relabelled(result, returns, labels, arguments.get("axis"))
            if arguments["out"] is None:
                out.write(result)
            return out.array

        def call(arguments: dict[str, Any]) -> Any:
            has_others = any(_is_foreign(value) and not gpu.is_on_gpu(value) for value in arguments.values())
            return with_labels(arguments) if has_others else function(**arguments)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            given = *args, *kwargs.values()
            if not any(map(_is_foreign, given)):
                return function(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if any(map(foreign.lies_on_gpu, given)):
                return _call_on_gpu(call, bound.arguments, data_name, returns)
            return with_labels(bound.arguments)

        return documented()(cast(Decorated, wrapper))

    return decorate


def _is_foreign(value: Any) -> bool:
    """Return whether an argument is another library's array, or a list of labelled ones."""
    return kind_of(value) is not None or matching.is_labelled_list(value)


def _call_on_gpu(call: Callable[[dict[str, Any]], Any], arguments: dict[str, Any], data_name: str, returns: str) -> Any:
    """Make a call with CuPy's views of the arrays that lie on a GPU, and with that GPU as the current one."""
    views = {name: foreign.read(value, name) for name, value in arguments.items() if foreign.lies_on_gpu(value)}
    first = next(iter(views.values()))
    for name, view in views.items():
        gpu.require_beside(first, view, name)
    device = gpu.device_of(first)
    out = arguments.get("out")

    with gpu.using(device), foreign.writing_to(out):
        result = call(arguments | views)
        if any(view is not arguments[name] for name, view in views.items()):
            gpu.finish()
        if out is not None:
            return out
        if data_name not in views:
            return result

        origin = foreign.Origin(kind_of(arguments[data_name]), device)
        if returns == "fitted":
            object.__setattr__(result, "_origin", origin)  # it may be frozen
        if returns not in ("estimate", "pointwise"):
            return result
        return tuple(map(origin.wrap, result)) if isinstance(result, tuple) else origin.wrap(result)


def _drop_shared_unit(arguments: dict[str, Any], data_name: str) -> None:
    """Take the data's physical unit off each argument that has it. Any other unit is refused when it is read.

    A method's arguments keep theirs, since the unit that its object was fitted in is not known.
    """
    unit = foreign.unit_of(arguments[data_name])
    if unit is None or "self" in arguments:
        return
    for name, value in arguments.items():
        if name != "out" and foreign.unit_of(value) == unit:
            arguments[name] = foreign.without_unit(value)
    if foreign.unit_of(arguments.get("out")) not in (None, unit):
        raise TypeError(f"out must be in the data's units of {unit}")


def _read_labels(arguments: dict[str, Any], data_name: str, matchers: Mapping[str, Matcher]) -> Labels | None:
    """Return the data's labels, and turn the names of axes among the arguments into numbers."""
    if not is_labelled(arguments[data_name]):
        related = {name: value for name, value in arguments.items() if matchers.get(name) not in UNRELATED}
        matching.require_one_order(related)
        return None

    labels = labels_of(arguments[data_name])
    for name in AXIS_ARGUMENTS:
        if name in arguments:
            arguments[name] = labels.axis_numbers(arguments[name], name)
    if "axes" in arguments:
        return _with_signal_axes(labels, arguments["axes"], arguments.get("channel_axis"))
    return labels


def _relabelled(result: Any, returns: Returns, labels: Labels, axis: int | None) -> Any:
    """Return a result with the labels that suit it."""
    if returns == "fitted":
        object.__setattr__(result, "_labels", labels)  # it may be a frozen dataclass
    if returns in ("fitted", "other"):
        return result
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(_relabelled(part, returns, labels, axis) for part in result)
    if returns == "reduction":
        return labels.wrap_reduced(result, axis)
    return (labels if returns == "estimate" else labels.renamed(None)).wrap(result)


def _with_signal_axes(labels: Labels, axes: Any, channel_axis: Any) -> Labels:
    """Return the labels, with the axes that a denoiser with these options smooths."""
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


class LabelledOut:
    """A labelled `out`, which may have the data's dimensions and labels in any order."""

    def __init__(self, out: Any, data: Labels | None) -> None:
        """Match `out` with the data. This comes before the work, so that a refusal finds nothing written."""
        own = labels_of(out)
        if own.goes_by_name:
            if out.chunks is not None:
                raise TypeError("out must be in memory or a memory map, not chunked")
            out.load()  # otherwise each look at its data may read a fresh copy
        if data is not None and own.ndim != data.ndim:
            raise ValueError(f"out has {own.ndim} dimensions, but the data has {data.ndim}")

        self.array = out
        self.along = list(range(own.ndim)) if data is None else data_axes(own, data, "out")  # the data's axis for each
        # For each of its axes, where it has the data's labels.
        pairs = zip(own.axes, self.along, strict=True)
        self.orders = [] if data is None else [permutation(axis, data, number, "out") for axis, number in pairs]

    def view(self) -> Any | None:
        """Return an array that a kernel can write straight into, if there is one. pandas lends none."""
        if kind_of(self.array) != "xarray.DataArray" or any(order is not None for order in self.orders):
            return None
        return self.array.data.transpose(np.argsort(self.along))

    def write(self, result: Any) -> None:
        """Store a result that is in the data's order."""
        values = np.asarray(result)
        if values.ndim == self.array.ndim:
            values = values.transpose(self.along)
        if values.shape != self.array.shape:
            raise ValueError(f"out has shape {self.array.shape}, but the result has shape {values.shape}")

        is_frame = kind_of(self.array) == "pandas.DataFrame"
        for dtype in set(self.array.dtypes) if is_frame else {self.array.dtype}:
            held = foreign.numpy_dtype(dtype)
            if held.kind == "O" or not np.can_cast(values.dtype, held):
                raise TypeError(f"out has dtype {dtype}, which cannot hold the result's {values.dtype}")

        for axis, order in enumerate(self.orders):
            values = reordered(values, None if order is None else np.argsort(order), axis)
        if kind_of(self.array) == "xarray.DataArray":
            self.array.data[...] = values
        else:
            self.array.iloc[:] = values


def labelled_like_fit(method: Decorated) -> Decorated:
    """Apply `public("estimate")` to `method(self, x, *, out=None, ...)` of something "fitted" by the denoiser.

    If both are labelled, the method sees `x` with its axes, channels and signals in the order of the fit's data.
    """
    as_given = public("estimate")(method)

    @functools.wraps(method)
    def wrapper(self: Any, x: Any, *, out: Any = None, **options: Any) -> Any:
        both_labelled = self._labels is not None and is_labelled(x)
        axes, orders = _arrangement(labels_of(x), self._labels) if both_labelled else ([], {})
        if not orders and axes == sorted(axes):
            return as_given(self, x, out=out, **options)

        @public("estimate")
        def rearranged(self: Any, x: Any, out: Any) -> Any:
            target = None if out is None else checks.output(out, x.shape, np.result_type(x.dtype, np.float32))
            for axis, order in orders.items():
                x = reordered(x, order, axis)
            estimate = method(self, x.transpose(axes), **options).transpose(np.argsort(axes).tolist())
            for axis, order in orders.items():
                estimate = reordered(estimate, np.argsort(order), axis)
            if target is not None:
                target[...] = estimate
            return estimate if out is None else out

        return rearranged(self, x, out)

    return cast(Decorated, wrapper)


def _arrangement(data: Labels, fitted: Labels) -> tuple[list[int], dict[int, Positions]]:
    """Return the data's axes, new ones first and then the fit's, and the fit's order along those that have another."""
    # An axis of length 1 plays no part in a fit, so later data may lack it.
    used = [number for number, axis in enumerate(fitted.axes) if axis.length > 1 or axis.name in data.names]
    along = {number: _counterpart(number, fitted, data) for number in used}

    orders = {}
    for fitted_axis, data_axis in along.items():
        if fitted_axis in fitted.signal_axes or fitted.axes[fitted_axis].length == 1:
            continue
        order = permutation(data.axes[data_axis], fitted, fitted_axis, "x")
        if order is not None:
            orders[data_axis] = order

    new_axes = [number for number in range(data.ndim) if number not in along.values()]
    return new_axes + list(along.values()), orders


def _counterpart(axis: int, fitted: Labels, data: Labels) -> int:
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
        f"the denoiser was fitted along {fitted.describe(axis)}, which x lacks: rename its dimensions, or to "
        "match by position, pass its .to_numpy()"
    )
