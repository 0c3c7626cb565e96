"""Calling an estimator that may be anyone's, once or on many replicates."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnmm._engine import pool
from fastnmm._engine.blocks import FLOAT64, SHORT, Array
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Parameter
from fastnmm._kernels.means import maps, sums
from fastnmm._random import streams

BATCH = SHORT  # values: few enough for the cache, and enough that Python's share is small


class Estimator:
    def __init__(self, function: Callable[..., Any], label: Any = None) -> None:
        if not callable(function):
            raise TypeError(f"estimator must be callable, not {function!r}")
        inner, bound = (function.func, function.keywords) if isinstance(function, functools.partial) else (function, {})
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # a builtin that does not say
            parameters = inspect.Signature().parameters
        self.function = function
        self.takes_sigma, self.takes_axis = (name in parameters and name not in bound for name in ("sigma", "axis"))
        self.is_ours = str(getattr(inner, "__module__", "")).startswith("fastnmm.")
        self.works_in_place = self.is_ours and "out" in parameters and "out" not in bound
        self.name = f"estimator {getattr(inner, '__name__', inner) if label is None else label!r}"

    def __call__(self, z: Array, sigma: Parameter, **options: Any) -> Array:
        """An estimate of z's shape, which may not be finite. `z` may be overwritten."""
        if self.takes_sigma:
            options["sigma"] = sigma if type(sigma) is float else sigma.copy()
        shape = z.shape
        estimate = checks.in_memory(self.function(z, **options), f"the result of {self.name}")
        if estimate.shape != shape:
            raise ValueError(f"{self.name} returned shape {estimate.shape} for data of shape {shape}")
        return estimate

    def losses(self, z: Array, mu: Array, sigma: Parameter, first: int, out: Array) -> None:
        """The squared error on each row of `z`, which holds the replicates from number `first` on."""
        if self.takes_axis:
            in_place = {"out": z} if self.works_in_place else {}
            estimates = iter([self(z, sigma if type(sigma) is float else sigma[None], axis=-1, **in_place)])
        else:
            estimates = (self(row, sigma)[None] for row in z)
        for at, estimate in enumerate(estimates):
            sums.distances(np.require(estimate, FLOAT64, ["C", "A", "W"]), mu, out[at:])
            if not math.isfinite(out[at : at + len(estimate)].sum()) and (index := checks.first_not_finite(estimate)):
                where = f"index {index[1]} of replicate {first + at + index[0]}"
                raise ValueError(f"{self.name} returned a NaN or an infinity at {where}")


def _batch(
    estimators: Sequence[Estimator], mu: Array, sigma: Parameter, key: Array, starts: range, first: int
) -> Array:
    z = np.empty((min(starts.step, starts.stop - first), mu.size))
    streams.fill(z, key, first * mu.size, sigma if type(sigma) is float else 1.0, FLOAT64, None)
    if type(sigma) is not float:
        z *= sigma
    maps.add_to_rows(z, mu)
    losses = np.empty((len(estimators), len(z)))
    for estimator, out in zip(estimators, losses, strict=True):
        estimator.losses(z if estimator is estimators[-1] else z.copy(), mu, sigma, first, out)
    return losses


def simulate(
    estimators: Sequence[Estimator],
    mu: Array,
    sigma: Parameter,
    key: Array,
    count: int,
    workers: int | None,
    client: Any,
    progress: bool,
) -> Array:
    """The loss of each estimator on each replicate."""
    starts, losses = range(0, count, max(min(BATCH // mu.size, -(-count // 8)), 1)), np.empty((len(estimators), count))
    if workers is None and not all(estimator.is_ours for estimator in estimators):
        workers = 1  # it may not be safe on other threads
    with pool.progress_bar(count, "replicates", progress) as advance:

        def consume(first: int, batch: Array) -> None:
            losses[:, first : first + starts.step] = batch
            advance(batch.shape[1])

        task = functools.partial(_batch, estimators, np.require(mu, FLOAT64, ["C", "A", "W"]), sigma, key, starts)
        streams.share_out(task, starts, consume, workers, client)
    return losses
