"""xarray in and out: names become axis numbers, labelled parameters are aligned, and results get their labels back."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from fastnmm._inputs.checks import is_chunked

Function = TypeVar("Function", bound=Callable[..., Any])
_AXES = "axis", "axes", "channel_axis"
_ALIGNED = "sigma", "threshold", "target", "factor"


def is_labelled(value: Any) -> bool:
    return "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray)


def unlabelled(array: Any) -> Any:
    """A DataArray's values. One that xarray reads lazily from a chunked store stays chunked."""
    if array.chunks is None and not array.variable._in_memory and array.encoding.get("preferred_chunks"):
        array = array.chunk(dict.fromkeys(array.dims, "auto"))
    return array.data


def _axis_numbers(array: Any, value: Any, name: str) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_axis_numbers(array, item, name) for item in value)
    if isinstance(value, str) and value not in array.dims:
        raise ValueError(f"{name} names {value!r}, which is not among the dimensions {array.dims}")
    return array.get_axis_num(value) if isinstance(value, str) else value


def _aligned(array: Any, value: Any, name: str) -> Any:
    """A labelled parameter's values, in the order of the data's dimensions and of its labels."""
    if extra := set(value.dims) - set(array.dims):
        raise ValueError(f"{name} has dimensions {sorted(map(str, extra))} that the data lacks")
    for dim in set(value.dims) & set(value.indexes) & set(array.indexes):
        wanted, held = array.indexes[dim], value.indexes[dim]
        if not wanted.equals(held):
            if not (held.is_unique and wanted.isin(held).all()):
                raise ValueError(f"{name} does not have one value for each of the data's labels along {dim!r}")
            value = value.isel({dim: held.get_indexer(wanted)})
    values = unlabelled(value.expand_dims([dim for dim in array.dims if dim not in value.dims]).transpose(*array.dims))
    return np.asarray(values) if is_chunked(values) and value.size < array.size else values


def _relabel(array: Any, result: Any, axis: int | None) -> Any:
    if isinstance(result, tuple):
        return type(result)(*(_relabel(array, field, axis) for field in result))
    gone = array.dims if axis is None else [array.dims[axis]]
    dims = [dim for dim in array.dims if dim not in gone or np.ndim(result) == array.ndim]
    coords = {name: coord for name, coord in array.coords.items() if set(coord.dims).isdisjoint(gone)}
    return type(array)(result, coords, dims, array.name, array.attrs)


def _call_with_labels(function: Callable[..., Any], arguments: dict[str, Any], first: str, returns: str) -> Any:
    array, out = arguments[first], arguments.get("out", np.empty(0))
    for name, value in arguments.items():
        if name in _AXES:
            arguments[name] = _axis_numbers(array, value, name)
        elif name in _ALIGNED and is_labelled(value):
            arguments[name] = _aligned(array, value, name)
    if is_labelled(out):
        if out.dims != array.dims:
            raise ValueError(f"out has dimensions {out.dims}, but the data has {array.dims}")
        arguments["out"] = out.data
    result = function(**{**arguments, first: unlabelled(array)})
    if returns == "estimate":
        # Not a copy of `array`: that would keep its on-disk encoding, and round the estimate when it is saved.
        return out if is_labelled(out) else type(array)(result, array.coords, array.dims, array.name, array.attrs)
    return _relabel(array, result, arguments.get("axis")) if returns == "reduction" else result


def labelled(returns: str) -> Callable[[Function], Function]:
    """Let a function's data be a DataArray. It `returns` an "estimate", a "reduction", or something "other"."""

    def decorate(function: Function) -> Function:
        position = int(function.__code__.co_varnames[0] == "self")
        first = function.__code__.co_varnames[position]

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            array = args[position] if len(args) > position else kwargs.get(first)
            if type(array) is np.ndarray or not is_labelled(array):
                return function(*args, **kwargs)
            return _call_with_labels(
                function, inspect.signature(function).bind(*args, **kwargs).arguments, first, returns
            )

        return cast(Function, wrapper)

    return decorate
