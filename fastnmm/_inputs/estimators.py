"""Calling an estimator that may be anyone's, on one vector or on many."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastnmm._engine.blocks import Array
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Parameter

# The parameters of our own estimators that may have a value for each element.
ELEMENTWISE = ("sigma", "target", "threshold")


def name_of(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a builtin that does not say
        return {}


class Estimator:
    """A function of the data, and what its signature says about how to call it. It may overwrite what it is given."""

    def __init__(self, function: Callable[..., Any], label: Any = None) -> None:
        if not callable(function):
            raise TypeError(f"estimator must be callable, not {function!r}")
        self.function = function
        self.name = f"estimator {name_of(function) if label is None else label!r}"

        inner = function.func if isinstance(function, functools.partial) else function
        self.bound: Mapping[str, Any] = function.keywords if isinstance(function, functools.partial) else {}
        free = _parameters(function).keys() - self.bound.keys()
        self.takes_sigma = "sigma" in free
        self.takes_axis = "axis" in free and "out" not in self.bound
        self.is_ours = str(getattr(inner, "__module__", "")).startswith("fastnmm.") and "out" not in self.bound
        self.works_in_place = self.is_ours and self.takes_axis and "out" in free

    def __call__(self, z: Array, sigma: Parameter, /, **options: Any) -> Any:
        """Whatever the function returns."""
        if self.takes_sigma:
            options["sigma"] = sigma if type(sigma) is float else sigma.copy()
        return self.function(z, **options)

    def estimate(self, z: Array, sigma: Parameter, /, **options: Any) -> Array:
        """An array of the shape of `z`, which may not be finite."""
        shape = z.shape
        estimate = checks.in_memory(self(z, sigma, **options), f"the result of {self.name}")
        if estimate.shape != shape:
            raise ValueError(f"{self.name} returned shape {estimate.shape} for data of shape {shape}")
        return estimate

    def estimate_rows(self, z: Array, sigma: Parameter) -> Array:
        """`estimate` for every row in one call, from a function that `takes_axis`. `sigma` is that of one row."""
        options: dict[str, Any] = {"axis": -1}
        if self.is_ours:  # they want an array parameter to have as many dimensions as the data
            vectors = [name for name in ELEMENTWISE if np.ndim(self.bound.get(name, 0)) == 1]
            options |= {name: np.asanyarray(self.bound[name])[np.newaxis] for name in vectors}
        if self.works_in_place:
            options["out"] = z
        return self.estimate(z, sigma if type(sigma) is float else sigma[np.newaxis], **options)
