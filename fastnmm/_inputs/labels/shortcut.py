"""A wrapper that costs the usual call, on plain arrays and numbers, next to nothing.

A wrapper of `*args, **kwargs` packs, loops over and unpacks them, which adds half as much again to a small call. So,
like `dataclasses`, this writes out a function with the very same parameters:

    def wrapper(z, threshold, *, out=None):
        if type(z) in _plain and type(threshold) in _plain and (out is None or type(out) in _plain):
            return _function(z, threshold, out=out)
        return _otherwise({"z": z, "threshold": threshold, "out": out})
"""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import numpy as np

PLAIN_TYPES = frozenset({np.ndarray, float, int, bool, str, type(None), np.float64, np.float32, np.random.Generator})

SOURCE = """
def wrapper{parameters}:
    if {all_are_plain}:
        return _function({forwarded})
    return _otherwise({{{by_name}}})
"""


def with_shortcut(function: Callable[..., Any], otherwise: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    """Call `function` if every argument has a plain type, and if not, `otherwise` with the arguments by name."""
    parameters = list(inspect.signature(function).parameters.values())
    if any(each.kind not in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY) for each in parameters):
        raise TypeError(f"{function.__name__} must name each of its parameters to be labelled")

    source = SOURCE.format(
        parameters=inspect.Signature([Parameter(each.name, each.kind) for each in parameters]),
        all_are_plain=" and ".join(_is_plain(each) for each in parameters if each.name != "self"),
        forwarded=", ".join(_forwarded(each) for each in parameters),
        by_name=", ".join(f"{each.name!r}: {each.name}" for each in parameters),
    )
    namespace: dict[str, Any] = {"_function": function, "_otherwise": otherwise, "_plain": PLAIN_TYPES}
    exec(compile(source, f"<labelled {function.__qualname__}>", "exec"), namespace)

    wrapper: Callable[..., Any] = namespace["wrapper"]
    wrapper.__defaults__ = function.__defaults__
    wrapper.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(wrapper, function)


def _is_plain(parameter: Parameter) -> str:
    has_plain_type = f"type({parameter.name}) in _plain"
    if parameter.default is None or isinstance(parameter.default, bool):
        return f"({parameter.name} is {parameter.default} or {has_plain_type})"
    return has_plain_type


def _forwarded(parameter: Parameter) -> str:
    return f"{parameter.name}={parameter.name}" if parameter.kind is Parameter.KEYWORD_ONLY else parameter.name
