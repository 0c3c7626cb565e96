"""The risk of any estimator, by simulation on the parallel stream."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._random import streams
from fastnmm._random.estimators import Estimator, simulate


class SimulatedRisk(NamedTuple):
    risk: Any
    stderr: Any
    losses: Any


def simulate_risk(
    estimator: Callable[..., Any] | Mapping[Any, Callable[..., Any]],
    mu: ArrayLike,
    sigma: ArrayLike,
    *,
    replicates: float = 1000,
    rng: Any = None,
    client: Any = None,
    workers: int | None = None,
    progress: bool = False,
) -> SimulatedRisk:
    """The mean total squared error of `estimator(mu + noise)`, its standard error, and the loss of each replicate.

    Replicate r is `mu + sigma * normal(mu.size, rng=rng, start=r * mu.size)`. The estimator is also given `sigma=` if
    it has such a parameter. If it has an `axis` parameter, it gets many replicates at once, with `axis=-1`. It may
    overwrite its input.

    A dict of estimators shares the draws, and makes each field of the result a dict. This library's estimators run on
    every core. Others stay on the calling thread unless `workers` is given, or `client`, a `distributed.Client`.

    >>> from fastnmm import james_stein
    >>> result = simulate_risk({"raw": lambda z: z, "shrunk": james_stein}, np.full(100, 0.5), sigma=1, rng=0)
    >>> {name: round(float(risk), -1) for name, risk in result.risk.items()}
    {'raw': 100.0, 'shrunk': 20.0}
    """
    means = checks.finite_floats(mu, "mu", ndim=1)
    noise, count = checks.parameter(sigma, "sigma", means), checks.count(replicates, "replicates", 1)
    named = estimator if isinstance(estimator, Mapping) else {None: estimator}
    if not means.size or not named:
        raise ValueError(f"{'estimator' if means.size else 'mu'} is empty")
    estimators = [Estimator(function, name) for name, function in named.items()]
    key = streams.new_key(rng, count * means.size)
    losses = simulate(estimators, means, noise, key, count, workers, client, progress)
    stderr = losses.std(axis=1, ddof=1) / math.sqrt(count) if count > 1 else np.full(len(losses), math.nan)
    fields = losses.mean(axis=1), stderr, losses
    return SimulatedRisk(
        *(dict(zip(named, field, strict=True)) if named is estimator else field[0] for field in fields)
    )
