"""Calling an estimator that may be anyone's, on one vector or on many."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.blocks import FLOAT64
from fastnmm._engine.operands import Operand
from fastnmm._inputs import checks
from fastnmm._types import Array

# The parameters of our own estimators that may have a value for each element.
ELEMENTWISE = ("sigma", "target", "threshold", "df")


def unwrapped(function: Callable[..., Any]) -> functools.partial[Any]:
    """Return any function as a `partial`, which tells the function itself from what has been bound to it."""
    return function if isinstance(function, functools.partial) else functools.partial(function)


def name_of(function: Callable[..., Any]) -> str:
    inner = unwrapped(function).func
    return str(getattr(inner, "__name__", type(inner).__name__))


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a builtin that does not say
        return {}


class Estimator:
    """A function of the data, and what its signature says about how to call it. It may overwrite what it is given."""

    def __init__(self, function: Callable[..., Any], label: Hashable = None) -> None:
        if not callable(function):
            raise TypeError(f"estimator must be callable, not {function!r}")
        self.function = function
        self.name = f"estimator {name_of(function) if label is None else label!r}"
        self.inner = unwrapped(function).func
        self.bound = unwrapped(function).keywords

        parameters = parameters_of(function)
        free = parameters.keys() - self.bound.keys()
        self.is_ours = str(getattr(self.inner, "__module__", "")).startswith("fastnmm.") and "out" not in self.bound
        self.takes_sigma = "sigma" in free
        # A seed or a generator that it has by default is left to it.
        seed = parameters["rng"].default if "rng" in free else 0
        self.takes_rng = (seed is None or seed is inspect.Parameter.empty) and next(iter(parameters)) != "rng"
        is_for_one_vector = "out" in self.bound or (self.is_ours and "covariates" in self.bound)
        self.takes_axis = "axis" in free and not is_for_one_vector
        # A fixed threshold treats each element alone, and so needs no axis to take many rows.
        self.works_in_place = self.is_ours and "out" in free and (self.takes_axis or "threshold" in self.bound)
        self.takes_rows = self.takes_axis or self.works_in_place

    def __call__(self, z: Array, sigma: Operand, /, **options: Any) -> Any:
        """Return whatever the function does."""
        if self.takes_sigma:
            options["sigma"] = sigma if isinstance(sigma, float) else sigma.copy()
        return self.function(z, **options)

    def estimate(self, z: Array, sigma: Operand, /, **options: Any) -> Array:
        """Return the estimate as an array of the shape of `z`. It may not be finite."""
        shape = z.shape
        estimate: Array = self(z, sigma, **options)
        if estimate is None:
            raise TypeError(f"{self.name} returned None, and not an estimate")
        if type(estimate) is not np.ndarray or estimate.dtype != FLOAT64:
            checked = checks.data_in_place if gpu.is_on_gpu(z) else checks.in_memory
            estimate = checked(estimate, f"the result of {self.name}")
        if estimate.shape != shape:
            raise ValueError(f"{self.name} returned shape {estimate.shape} for data of shape {shape}")
        return estimate

    def estimate_rows(self, z: Array, sigma: Operand, /, **options: Any) -> Array:
        """Return the estimate of every row, from one call of a function that `takes_rows`."""
        if self.takes_axis:
            options["axis"] = -1
        if self.is_ours:  # they want an array parameter to have as many dimensions as the data
            vectors = [name for name in ELEMENTWISE if np.ndim(self.bound.get(name, 0)) == 1]
            options |= {name: np.asanyarray(self.bound[name])[np.newaxis] for name in vectors}
        if self.works_in_place:
            options["out"] = z
        return self.estimate(z, sigma, **options)
