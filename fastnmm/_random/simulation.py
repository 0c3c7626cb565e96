"""The risk of any estimator: replicates are shared among threads or a cluster, and no loss depends on the cuts."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numba
import numpy as np
from numba.extending import is_jitted
from numpy.typing import ArrayLike

from fastnmm._engine import blas, gpu, tasks
from fastnmm._inputs import checks, foreign, labels
from fastnmm._inputs.estimators import Estimator, name_of, unwrapped
from fastnmm._kernels.formulas.stream import END
from fastnmm._means.squares import unit_near
from fastnmm._random import streams
from fastnmm._random.replicates import DrawnBatch, Model, aligned_covariance, block_of, rows_of
from fastnmm._random.scorers import IsWanted, Loss, LossFunction, Scorer, fastest, fused
from fastnmm._random.streams import Seed, in_pieces, with_shared_parameters
from fastnmm._types import Floats

if TYPE_CHECKING:
    import pandas as pd

ArrayOrRandom = ArrayLike | Callable[..., ArrayLike]
Advance = Callable[[int], object]  # moves the progress bar on by so many replicates

CLUSTER_TASKS = 8  # at least, unless all the estimators are fused
LABEL_COLUMNS = ["scenario", "estimator", "loss"]
SUMMED_AT_ONCE = 1 << 17

_NUMBA_THREADS = threading.RLock()  # held by a study whose functions must not run on two threads at once
_quietly = np.errstate(invalid="ignore")  # the standard error is NaN for one replicate, or if a square has overflowed


def _has_parallel_loops(function: Any, seen: set[int]) -> bool:
    """Return whether a function is compiled with `parallel=True`, or leads to one by the names that it uses."""
    function = unwrapped(function).func
    if getattr(function, "targetoptions", {}).get("parallel"):
        return True
    source = getattr(function, "py_func", getattr(function, "__func__", function))
    if not inspect.isfunction(source) or id(source) in seen:
        return False
    seen.add(id(source))
    names = source.__code__.co_names
    named = [source.__globals__.get(name) for name in names]
    with contextlib.suppress(ValueError):  # a variable of a closure may not have been set yet
        named += [cell.cell_contents for cell in source.__closure__ or ()]
    named += [vars(each).get(name) for each in named if inspect.ismodule(each) for name in names]
    followed = [each for each in named if is_jitted(each) or getattr(each, "__module__", "") == source.__module__]
    return any(_has_parallel_loops(each, seen) for each in followed if callable(each))


def _may_abort(functions: Iterable[Callable[..., Any]]) -> bool:
    """Return whether these may use numba's workqueue layer, which aborts the process if two threads do at once."""
    try:
        return bool(numba.threading_layer() == "workqueue")
    except ValueError:  # the first parallel function to be compiled will choose the layer
        return any(_has_parallel_loops(function, set()) for function in functions)


class _Run(NamedTuple):
    """One run of some replicates on this machine."""

    numbers: range
    advance: Advance
    workers: int | None

    def fill(self, scores: Floats, scorers: Sequence[Scorer]) -> None:
        """Write the losses of each scorer."""
        sharing: dict[Model, list[tuple[Scorer, Floats]]] = {}
        for scorer, out in zip(map(fastest, scorers), scores, strict=True):
            if scorer.model.functions or scorer.model.covariance_root is not None:
                sharing.setdefault(scorer.model, []).append((scorer, out))
            else:  # drawing again is as quick as copying
                self._score(scorer, out)
        for model, takers in sharing.items():
            with contextlib.nullcontext() if model.covariance_root is None else blas.one_thread():
                self._draw_once(model, takers)

    def _share_out(self, work: Callable[..., object], numbers: range, step: Model | Scorer, model: Model) -> None:
        """Draw or score in tasks, as `work(piece, is_wanted)` does. A user's Python gets threads only if asked.

        A task may be long, so it is told to stop after Ctrl-C or an earlier task's error.
        """
        is_exclusive = step.python_functions and _may_abort(step.python_functions)
        stays_here = is_exclusive or (step.python_functions and self.workers is None)
        threads = 1 if stays_here else tasks.thread_count_on(model.device, self.workers)
        advance = self.advance if isinstance(step, Scorer) else lambda _: None
        failures = [math.inf]  # the first replicate of each task that has failed

        def task(piece: range) -> None:
            try:
                with tasks.serial():
                    work(piece, lambda: piece.start < min(failures))
            except BaseException as error:
                failures.append(piece.start if isinstance(error, Exception) else -1)
                raise

        try:
            with _NUMBA_THREADS if is_exclusive else contextlib.nullcontext():
                tasks.run(task, step.pieces(numbers, threads), threads, lambda piece, _: advance(len(piece)))
        finally:
            failures.append(-1)

    def _draw_once(self, model: Model, takers: Sequence[tuple[Scorer, Floats]]) -> None:
        """Draw in rounds, and have each scorer take each round. So compiled code has every core where draws cannot."""
        rows = model.kept_rows(tasks.thread_count(self.workers))
        first = self.numbers.start
        while first < self.numbers.stop:
            numbers = range(first, min(block_of(first + rows, model.batch_rows).start, self.numbers.stop))
            kept = model.empty(numbers)
            self._share_out(lambda piece, _, kept=kept: model.draw(piece, kept), numbers, model, model)
            for scorer, out in takers:
                self._score(scorer, out, kept, is_last=scorer is takers[-1][0])
            first = numbers.stop

    def _score(self, scorer: Scorer, out: Floats, kept: DrawnBatch | None = None, is_last: bool = False) -> None:
        """Write the losses of the replicates that have been `kept`, or else draw and score them all."""

        def work(piece: range, is_wanted: IsWanted, **options: Any) -> None:
            losses = out[:, rows_of(piece, self.numbers)]
            if kept is None:
                scorer.simulate(piece, losses, is_wanted, **options)
            else:
                batch = kept.part(piece)
                own = batch if is_last else batch._replace(z=batch.z.copy())  # since the estimator may overwrite it
                scorer.score(own, losses, is_wanted, **options)

        numbers = self.numbers if kept is None else kept.numbers
        if scorer.shares_out_rows:
            for piece in scorer.pieces(numbers, tasks.thread_count(self.workers)):
                work(piece, lambda: True, workers=self.workers)
                self.advance(len(piece))
        else:
            self._share_out(work, numbers, scorer, scorer.model)


def _fill(
    scores: Floats, scorers: Sequence[Scorer], numbers: range, advance: Advance, workers: int | None, client: object
) -> None:
    """Fill `scores`, which is indexed by estimator, loss and replicate."""
    if client is None:
        _Run(numbers, advance, workers).fill(scores, scorers)
        return
    shape = scores.shape[:2]  # so that a task does not take the scores with it

    def task(piece: range) -> Floats:
        losses = np.empty((*shape, len(piece)))
        _Run(piece, lambda _: None, 1).fill(losses, scorers)
        return losses

    def record(piece: range, losses: Floats) -> None:
        scores[..., rows_of(piece, numbers)] = losses
        advance(len(scorers) * len(piece))

    in_one_kernel = [fused(scorer) for scorer in scorers]
    if in_one_kernel[0] and all(in_one_kernel):
        pieces = in_one_kernel[0].pieces(numbers, 1)
    elif scorers[0].model.draws_blocks or any(scorer.takes_blocks for scorer in scorers):
        pieces = scorers[0].model.batches(numbers)
    else:
        pieces = in_pieces(numbers, scorers[0].model.batch_rows, CLUSTER_TASKS)
    tasks.share_out(task, pieces, record, workers, client)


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
    on_device = model.on(device)
    for scorer in scorers:
        if scorer.takes_batches and not is_jitted(scorer.estimator.inner):
            scorer.model = on_device
    if left := ", ".join(scorer.estimator.name for scorer in scorers if scorer.model is not on_device):
        needs = "a Python function with an `axis` parameter, no `rng` and the default loss"
        warnings.warn(f"{left} will run on the CPU: a GPU needs {needs}", stacklevel=3)
    return scorers


@with_shared_parameters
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
    {client}
    workers : int, optional
        The number of threads, or -1 for all. By default this library's estimators and your `numba.njit` functions use
        every core, and your Python functions stay on the calling thread.
    {progress}
    device : str, optional
        "cpu", "cuda", or a numbered GPU such as "cuda:1". With the default loss, an estimator that takes `axis`
        gets CuPy rows on a GPU. Others stay on the CPU, with a warning. By default it is that of `mu`.

    Returns
    -------
    SimulatedRisk
        The mean loss `risk`, its standard error `stderr`, and the `losses` on each replicate.

    See Also
    --------
    sure : An estimate of the risk from the data alone.

    Notes
    -----
    Replicate r is ``mu + sigma * normal(mu.size, rng=rng, start=r * mu.size)``. The generators for your functions
    depend only on `rng` and r, so a replicate's loss never depends on `start`, `workers` or `client`.

    A `mu`, `sigma` or `noise` function with a parameter `replicates` returns that many, as rows, which is faster. A
    `sigma` function with a parameter `mu` is given the means that were drawn, or the other way round.

    Examples
    --------
    >>> from fastnmm import james_stein
    >>> estimators = {"raw": lambda z: z, "shrunk": james_stein}
    >>> result = simulate_risk(estimators, np.full(100, 0.5), sigma=1, rng=0)
    >>> {name: round(float(risk), -1) for name, risk in result.risk.items()}
    {'raw': 100.0, 'shrunk': 20.0}
    """
    replicates = checks.count(replicates, "replicates", 1)
    start = checks.count(start, "start")
    tasks.check_workers(workers)
    given = [*mu.values(), sigma, cov] if isinstance(mu, Mapping) else [mu, sigma, cov]
    place = gpu.chosen(device, *(foreign.read(array, "mu") for array in given if foreign.lies_on_gpu(array)))
    if client is not None:
        gpu.require_cpu(place, "give a client or a GPU as the device, not both")
    arguments = {"mu": mu, "estimator": estimator, "loss": loss}
    dicts = {name: each for name, each in arguments.items() if isinstance(each, Mapping)}
    if empty := [name for name, each in dicts.items() if not each]:
        raise ValueError(f"{empty[0]} is empty")
    estimators = _by_name(estimator, "estimator")
    named_losses = {} if loss is None else _by_name(loss, "loss")
    losses = [Loss(function, f"loss {name!r}") for name, function in named_losses.items()]

    key = streams.new_key(rng)
    scenarios = {(name,): means for name, means in mu.items()} if isinstance(mu, Mapping) else {(): mu}
    covariance = None if cov is None else functools.partial(aligned_covariance, cov, [])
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
                _fill(out, scorers, range(start, start + replicates), advance, workers, client)

    summaries = [_summary(row, workers) for row in scores.reshape(-1, replicates)]
    result = SimulatedRisk(*summaries[0])
    if dicts:  # the keys have a part for each
        keys = [key if len(key) > 1 else key[0] for key in itertools.product(*dicts.values())]
        result = SimulatedRisk(*(dict(zip(keys, field, strict=True)) for field in zip(*summaries, strict=True)))
    entries = itertools.product(studies, estimators, named_losses or ["squared_error"])
    result.labels = tuple((*scenario, *rest) for scenario, *rest in entries)
    return result
