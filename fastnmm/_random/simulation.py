"""The risk of any estimator, by simulation on the parallel stream."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine import gpu, tasks
from fastnmm._inputs import checks, foreign, labels
from fastnmm._inputs.estimators import Estimator, name_of
from fastnmm._kernels.formulas.generator import END
from fastnmm._means.squares import unit_near
from fastnmm._random import scoring, streams
from fastnmm._random.replicates import Model, SharedCovariance
from fastnmm._random.scorers import Loss, LossFunction, Scorer
from fastnmm._random.streams import Seed
from fastnmm._types import Floats

if TYPE_CHECKING:
    import pandas as pd

ArrayOrRandom = ArrayLike | Callable[..., ArrayLike]

DEFAULT_LOSS = "squared_error"
LABEL_COLUMNS = ["scenario", "estimator", "loss"]
SUMMED_AT_ONCE = 1 << 17

_quietly = np.errstate(invalid="ignore")  # the standard error is NaN for one replicate, or if a square has overflowed


class _Fields(NamedTuple):
    risk: Any
    stderr: Any
    losses: Any


@_quietly
def _summary(losses: Floats, workers: int | None) -> _Fields:
    """Return the mean and its standard error. They are summed in parts, which are NumPy's own, and so have its bits."""
    parts = [losses]
    while parts[0].size > SUMMED_AT_ONCE:
        parts = [half for part in parts for half in np.split(part, [part.size // 16 * 8])]

    def total(term: Callable[[Floats], Floats]) -> Any:
        sums = np.array(tasks.collect(_quietly(lambda part: term(part).sum()), parts, workers))
        while sums.size > 1:
            sums = sums[::2] + sums[1::2]
        return sums[0]

    unit = unit_near(max(tasks.collect(lambda part: max(part.max(), -part.min()), parts, workers)))
    mean = total(lambda part: part / unit) / losses.size
    variance = total(lambda part: (part / unit - mean) ** 2) / (losses.size - 1)
    return _Fields(mean * unit, np.sqrt(variance) / math.sqrt(losses.size) * unit, losses)


class SimulatedRisk(_Fields):
    """What `simulate_risk` returns: a named tuple of `risk`, `stderr` and `losses`.

    With a dict of scenarios, of estimators or of losses, each field is a dict with the same keys. With several such
    dicts, its keys are tuples of their keys, in that order.

    Attributes
    ----------
    risk : float or dict
        The mean loss.
    stderr : float or dict
        Its standard error, which is NaN with only one replicate.
    losses : ndarray or dict
        The loss on each replicate.
    labels : tuple
        The names (estimator, loss), or (scenario, estimator, loss), for each entry of the fields, in order. The default
        loss is "squared_error".

    Examples
    --------
    >>> from fastnmm import james_stein, simulate_risk
    >>> risk, stderr, losses = simulate_risk(james_stein, np.zeros(10), sigma=1, rng=0)
    >>> losses.shape
    (1000,)
    """

    labels: tuple[tuple[Hashable, ...], ...]

    def to_frame(self) -> pd.DataFrame:
        """Make a tidy table of the risks. It needs pandas.

        Returns
        -------
        pandas.DataFrame
            A row for each estimator and loss, with the columns `estimator`, `loss`, `risk` and `stderr`. With
            scenarios, each has such rows, and `scenario` is the first column.

        Examples
        --------
        >>> from fastnmm import james_stein, simulate_risk
        >>> simulate_risk(james_stein, np.zeros(10), sigma=1, rng=0).to_frame().round(1)
             estimator           loss  risk  stderr
        0  james_stein  squared_error   1.4     0.1
        """
        import pandas as pd

        is_keyed = isinstance(self.risk, dict)
        figures = zip(self.risk.values(), self.stderr.values(), strict=True) if is_keyed else [(self.risk, self.stderr)]
        rows = [(*names, *numbers) for names, numbers in zip(self.labels, figures, strict=True)]
        return pd.DataFrame(rows, columns=[*LABEL_COLUMNS[-len(self.labels[0]) :], "risk", "stderr"])


def _by_name(given: Any, argument: str) -> dict[Hashable, Callable[..., Any]]:
    """Return a function, or a dict of them, as a dict."""
    functions = dict(given) if isinstance(given, Mapping) else {name_of(given) if callable(given) else None: given}
    for function in functions.values():
        if not callable(function):
            raise TypeError(f"{argument} must be callable, or a dict of callables, not {function!r}")
    return functions


def _keys(**arguments: object) -> list[Hashable] | None:
    """Return the keys of the result's fields, with a part for each argument that is a dict, or None if none is."""
    dicts = {name: given for name, given in arguments.items() if isinstance(given, Mapping)}
    for name, given in dicts.items():
        if not given:
            raise ValueError(f"{name} is empty")
    return [key if len(key) > 1 else key[0] for key in itertools.product(*dicts.values())] if dicts else None


@contextlib.contextmanager
def _naming(scenario: tuple[Hashable, ...]) -> Iterator[None]:
    """Add the name of the scenario, if it has one, to an error that is raised inside."""
    try:
        yield
    except Exception as error:
        for name in scenario:
            error.add_note(f"in scenario {name!r}")
        raise


def _scorers(model: Model, estimators: Any, losses: Sequence[Loss], device: gpu.Device) -> list[Scorer]:
    """Return a scorer for each estimator, on the device if it can take the replicates there."""
    aligned = labels.estimators(estimators, "estimator", model.labels)
    scorers = [Scorer(model, Estimator(function, name), losses) for name, function in aligned.items()]
    if device is None:
        return scorers
    if left := [scorer.estimator.name for scorer in scorers if not scorer.takes_batches]:
        warnings.warn(
            f"{', '.join(left)} will run on the CPU: a GPU needs an `axis` parameter, no `rng` and the default loss",
            stacklevel=3,
        )
    on_device = model.on(device)
    return [Scorer(on_device, each.estimator, losses) if each.takes_batches else each for each in scorers]


def simulate_risk(
    estimator: Callable[..., Any] | Mapping[Any, Callable[..., Any]],
    mu: ArrayOrRandom | Mapping[Any, ArrayOrRandom],
    sigma: ArrayOrRandom | None = None,
    *,
    cov: ArrayLike | None = None,
    noise: Callable[..., ArrayLike] | None = None,
    loss: LossFunction | Mapping[Any, LossFunction] | None = None,
    replicates: float = 1000,
    start: float = 0,
    rng: Seed = None,
    client: Any = None,
    workers: int | None = None,
    progress: bool = False,
    device: str | None = None,
) -> SimulatedRisk:
    """Estimate the mean loss of any estimator by simulation.

    Parameters
    ----------
    estimator : callable or dict of callables
        Takes one replicate of the data, which it may overwrite. It is also given ``sigma=`` if it has such a
        parameter. If it has an `axis` parameter it is given ``axis=-1``, and with the default loss it then gets many
        replicates at once, as rows. If it has an `rng` parameter it is given a `Generator`, and one replicate at a
        time. The estimators of a dict share the draws.
    mu : array_like, callable or dict of these
        The vector of true means, or ``mu(rng)``, which returns new ones for each replicate. Each scenario of a dict
        gives the result that it would alone, from the same stream.
    sigma : float, array_like or callable, optional
        The standard deviation of the noise, or ``sigma(rng)``, which returns one replicate's. Give either this or
        `cov`.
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
    start : int, default 0
        The number of the first replicate. The losses of runs that adjoin are those of one long run with the same seed.
    rng : int, Generator or None, optional
        Names the stream, as in `normal`. It also seeds the generators that `mu`, `sigma` and `noise` are given.
    client : distributed.Client, optional
        A Dask cluster to do the work.
    workers : int, optional
        The number of threads, or -1 for all. By default this library's estimators and your `numba.njit` functions use
        every core, and your Python functions stay on the calling thread.
    progress : bool, default False
        Whether to show a progress bar.
    device : str, optional
        "cpu", "cuda", or a numbered GPU such as "cuda:1". With the default loss, an estimator that takes `axis`
        gets CuPy rows on a GPU. Others stay on the CPU, with a warning. By default it is that of `mu`.

    Returns
    -------
    SimulatedRisk
        The mean loss `risk`, its standard error `stderr`, and the `losses` on each replicate. Each is a dict if
        `mu`, `estimator` or `loss` is. ``to_frame()`` makes a table.

    See Also
    --------
    sure : An estimate of the risk from the data alone.

    Notes
    -----
    Replicate r is ``mu + sigma * normal(mu.size, rng=rng, start=r * mu.size)``. The generators for your functions
    depend only on `rng` and r, so a replicate's loss never depends on `start`, `workers` or `client`.

    A `mu`, `sigma` or `noise` function that has a parameter `replicates` returns that many replicates, as rows, which
    is much faster for short vectors. A `sigma` function that has a parameter `mu` is given the means that were drawn,
    or the other way round. A parameter that has a default keeps it.

    If the estimator and the losses are `numba.njit` functions, a compiled loop draws, estimates and scores without the
    GIL. Building it adds about half a second to the first call with those functions.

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
    ...     mu=lambda rng, replicates: rng.normal(0, 0.5, (replicates, 100)),
    ...     sigma=1,
    ...     noise=lambda rng, shape: rng.standard_t(5, shape),
    ...     loss=lambda estimate, mu: np.abs(estimate - mu).max(),
    ...     rng=0,
    ... )
    >>> bool(result.risk["shrunk"] < result.risk["raw"])
    True
    """
    replicates = checks.count(replicates, "replicates", 1)
    start = checks.count(start, "start")
    tasks.check_workers(workers)
    given = [*mu.values(), sigma, cov] if isinstance(mu, Mapping) else [mu, sigma, cov]
    place = gpu.chosen(device, *(foreign.read(array, "mu") for array in given if foreign.lies_on_gpu(array)))
    if place is not None and client is not None:
        raise ValueError("give a client or a GPU as the device, not both")
    keys = _keys(mu=mu, estimator=estimator, loss=loss)
    estimators = _by_name(estimator, "estimator")
    named_losses = {} if loss is None else _by_name(loss, "loss")
    losses = [Loss(function, f"loss {name!r}") for name, function in named_losses.items()]

    key = streams.new_key(rng)
    scenarios = {(name,): means for name, means in mu.items()} if isinstance(mu, Mapping) else {(): mu}
    covariance = None if cov is None else SharedCovariance(cov)
    studies = {}
    for scenario, means in scenarios.items():
        with _naming(scenario):
            model = Model(key, means, sigma, covariance, noise)
            if start + replicates > (most := END // model.mu.size):
                raise ValueError(f"start + replicates is {start + replicates}, but the stream ends after {most}")
            studies[scenario] = _scorers(model, estimators, losses, place)

    scores = np.empty((len(studies), len(estimators), len(losses) or 1, replicates))
    with tasks.progress_bar(len(studies) * len(estimators) * replicates, "replicates", progress) as advance:
        for (scenario, scorers), out in zip(studies.items(), scores, strict=True):
            with _naming(scenario), gpu.using(place):
                scoring.fill(out, scorers, range(start, start + replicates), advance, workers, client)

    summaries = [_summary(row, workers) for row in scores.reshape(-1, replicates)]
    if keys is None:
        result = SimulatedRisk(*summaries[0])
    else:
        result = SimulatedRisk(*(dict(zip(keys, field, strict=True)) for field in zip(*summaries, strict=True)))
    entries = itertools.product(studies, estimators, named_losses or [DEFAULT_LOSS])
    result.labels = tuple((*scenario, *rest) for scenario, *rest in entries)
    return result
