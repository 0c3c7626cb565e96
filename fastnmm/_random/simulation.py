"""The risk of any estimator, by simulation on the parallel stream."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine import tasks
from fastnmm._engine.blocks import Array
from fastnmm._inputs import checks, labels
from fastnmm._inputs.estimators import Estimator, name_of
from fastnmm._random import streams
from fastnmm._random.fused import Fused
from fastnmm._random.replicates import Model
from fastnmm._random.risks import SimulatedRisk
from fastnmm._random.scoring import Loss, Scoring
from fastnmm._random.streams import Seed

LossFunction = Callable[[Any, Array], Any]

DEFAULT_LOSS = "squared_error"


def _by_name(given: Any, argument: str) -> dict[Hashable, Callable[..., Any]]:
    """A function, or a dict of them, as a dict."""
    functions = dict(given) if isinstance(given, Mapping) else {name_of(given): given}
    if not functions:
        raise ValueError(f"{argument} is empty")
    for function in functions.values():
        if not callable(function):
            raise TypeError(f"{argument} must be callable, or a dict of callables, not {function!r}")
    return functions


def _plan(
    model: Model, estimators: Sequence[Estimator], losses: Sequence[Loss], replicates: int
) -> list[tuple[list[int], Fused | Scoring]]:
    """The passes over the replicates, each with the places of the estimators that it scores."""
    passes: list[tuple[list[int], Fused | Scoring]] = []
    others = []
    for place, estimator in enumerate(estimators):
        fused = None if losses else Fused.of(model, estimator, replicates)
        if fused is None:
            others.append(place)
        else:
            passes.append(([place], fused))
    if others:  # first, since these are the ones that may fail
        passes.insert(0, (others, Scoring(model, [estimators[place] for place in others], losses, replicates)))
    return passes


def _keys(estimator: Any, loss: Any) -> list[Hashable] | None:
    """Of the result's fields, if those are dicts."""
    dicts = [given for given in (estimator, loss) if isinstance(given, Mapping)]
    if not dicts:
        return None
    return list(dicts[0] if len(dicts) == 1 else itertools.product(*dicts))


def simulate_risk(
    estimator: Callable[..., Any] | Mapping[Any, Callable[..., Any]],
    mu: ArrayLike | Callable[[np.random.Generator], ArrayLike],
    sigma: ArrayLike | None = None,
    *,
    cov: ArrayLike | None = None,
    noise: Callable[[np.random.Generator, tuple[int, ...]], ArrayLike] | None = None,
    loss: LossFunction | Mapping[Any, LossFunction] | None = None,
    replicates: float = 1000,
    rng: Seed = None,
    client: Any = None,
    workers: int | None = None,
    progress: bool = False,
) -> SimulatedRisk:
    """Estimate the mean loss of any estimator by simulation.

    Parameters
    ----------
    estimator : callable or dict of callables
        Takes one replicate of the data, which it may overwrite. It is also given ``sigma=`` if it has such a
        parameter. If it has an `axis` parameter it is given ``axis=-1``, and with the default loss it then gets many
        replicates at once, as rows. The estimators of a dict share the draws.
    mu : array_like or callable
        The vector of true means, or ``mu(rng)``, which returns new ones for each replicate.
    sigma : float or array_like, optional
        The standard deviation of the noise. Give either this or `cov`.
    cov : array_like, optional
        The covariance matrix of the noise, which may be singular, or rounded. The estimator is given the standard
        deviations.
    noise : callable, optional
        ``noise(rng, shape)`` returns one replicate's draws, in place of standard normals. They are then scaled by
        `sigma`, or by the symmetric root of the correlations and the standard deviations of `cov`.
    loss : callable or dict of callables, optional
        ``loss(estimate, mu)`` returns a number for one replicate. It is given whatever the estimator returned, such as
        a `Posterior`. The default is the total squared error.
    replicates : int, default 1000
        How many data sets to draw.
    rng : int, Generator or None, optional
        Names the stream, as in `normal`. It also seeds the NumPy generators that `mu` and `noise` are given.
    client : distributed.Client, optional
        A Dask cluster to do the work.
    workers : int, optional
        The number of threads, or -1 for all. By default this library's estimators use every core, and any function of
        yours stays on the calling thread.
    progress : bool, default False
        Whether to show a progress bar.

    Returns
    -------
    SimulatedRisk
        The mean loss `risk`, its standard error `stderr`, and the `losses` on each replicate. Each is a dict if
        `estimator` or `loss` is. ``to_frame()`` makes a table.

    See Also
    --------
    sure : An estimate of the risk from the data alone.

    Notes
    -----
    Replicate r is ``mu + sigma * normal(mu.size, rng=rng, start=r * mu.size)``. The generators for `mu` and `noise`
    depend only on `rng` and r, so the result never depends on `workers` or `client`.

    If the means have labels, the other arguments are aligned with them. Estimators and losses get plain arrays.

    Examples
    --------
    >>> from fastnmm import james_stein
    >>> estimators = {"raw": lambda z: z, "shrunk": james_stein}
    >>> result = simulate_risk(estimators, np.full(100, 0.5), sigma=1, rng=0)
    >>> {name: round(float(risk), -1) for name, risk in result.risk.items()}
    {'raw': 100.0, 'shrunk': 20.0}

    The worst error of a replicate, with random means and heavy tails:

    >>> result = simulate_risk(
    ...     estimators,
    ...     mu=lambda rng: rng.normal(0, 0.5, 100),
    ...     sigma=1,
    ...     noise=lambda rng, shape: rng.standard_t(5, shape),
    ...     loss=lambda estimate, mu: np.abs(estimate - mu).max(),
    ...     rng=0,
    ... )
    >>> bool(result.risk["shrunk"] < result.risk["raw"])
    True
    """
    replicates = checks.count(replicates, "replicates", 1)
    tasks.check_workers(workers)
    named_estimators = _by_name(estimator, "estimator")
    named_losses = {} if loss is None else _by_name(loss, "loss")
    model = Model.of(streams.new_key(rng), mu, sigma, cov, noise)
    streams.require_room(replicates * model.mu.size)

    aligned = labels.estimators(named_estimators, "estimator", model.labels)
    estimators = [Estimator(function, name) for name, function in aligned.items()]
    losses = [Loss(function, f"loss {name!r}") for name, function in named_losses.items()]
    passes = _plan(model, estimators, losses, replicates)

    scores = np.empty((len(estimators), len(losses) or 1, replicates))
    with tasks.progress_bar(replicates * len(passes), "replicates", progress) as advance:

        def record(places: list[int], first: int, batch: Array) -> None:
            done = batch.shape[-1]
            scores[places, :, first : first + done] = batch
            advance(done)

        for places, each in passes:
            each.run(functools.partial(record, places), workers, client)

    names = list(itertools.product(named_estimators, named_losses or [DEFAULT_LOSS]))
    return SimulatedRisk._of(scores.reshape(-1, replicates), names, _keys(estimator, loss))
