"""A loop that draws, estimates and scores without the GIL, around a user's `numba.njit` estimator and losses.

numba compiles it again for each such function, so it is short, calls cached kernels for the rest, and is not cached on
disk. Whatever does not fit it is left to `Scorer`, which also words the errors.
"""

import functools
import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numba
import numpy as np
from numba import literal_unroll, types
from numba.extending import intrinsic, is_jitted

from fastnmm._inputs.estimators import unwrapped
from fastnmm._kernels.compiler import Constants, by_type, inline, shielded
from fastnmm._kernels.cpu.random.losses import Replicates, add_means, squared_errors
from fastnmm._kernels.cpu.random.normals import normals
from fastnmm._random.replicates import DrawnBatch, Model
from fastnmm._random.scorers import Scorer
from fastnmm._types import Array, Floats

BLOCK = 1 << 14  # values drawn at a time: they stay in the second-level cache, and seeking the first costs little

# Functions that call these routines of numba's stay out of the loop.
UNSAFE_ROUTINES = (
    "numba_parallel_for",  # a `prange` has the cores already, and may abort if two threads start one at once
    "NRT_adapt_ndarray_to_python",  # an array that goes to `objmode` or into an exception may outlive the loop
)


class Call(NamedTuple):
    """A compiled function and its arguments, but for two of ours: the data and sigma, or the estimate and mu."""

    before: Constants
    between: Constants
    after: Constants | None  # None if it does not take the second
    function: Callable[..., Any]  # last, since numba warns of a tuple that starts with a function


_FIRST, _SECOND = object(), object()  # stand for our arguments while a call is laid out


def _read_only(value: Any) -> Any:
    """Return a bound argument in a form that no thread can change. A function that writes to it will not compile."""
    if type(value) is np.ndarray:
        view = value.view()
        view.flags.writeable = False
        return view
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_read_only, value))
    if isinstance(value, numbers.Number | np.bool_ | str | None) or value is _FIRST or value is _SECOND:
        return value
    raise TypeError(f"threads cannot share {value!r}")


def _lay_out(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Call:
    """Return the call with all its arguments by position. It is a TypeError if compiled code cannot make it."""
    partial = unwrapped(function)
    if not is_jitted(partial.func):
        raise TypeError(f"{function!r} is not compiled")
    bound = inspect.signature(partial.func).bind(*partial.args, *arguments, **partial.keywords, **keywords)
    bound.apply_defaults()
    values = _read_only((*bound.args, *bound.kwargs.values()))
    first, *second = [place for place, value in enumerate(values) if value is _FIRST or value is _SECOND]
    if not second:
        return Call(values[:first], values[first + 1 :], None, partial.func)
    return Call(values[:first], values[first + 1 : second[0]], values[second[0] + 1 :], partial.func)


def _make(call: Call | None, first: Any, second: Any) -> Any:
    """Return the result of a call, or `first` if there is none."""
    raise NotImplementedError("only compiled code calls this")


@by_type(_make)
def _make_for(call: Any, first: Any, second: Any) -> Callable[..., Any]:
    if call == types.none:
        return lambda call, first, second: first
    if call[Call._fields.index("after")] == types.none:
        return lambda call, first, second: call.function(*(call.before + (first,) + call.between))  # noqa: RUF005
    return lambda call, first, second: call.function(
        *(call.before + (first,) + call.between + (second,) + call.after)  # noqa: RUF005
    )


def _copy(value: Any) -> Any:
    """Return a copy of an array, or anything else as it is."""
    raise NotImplementedError("only compiled code calls this")


@by_type(_copy)
def _copy_for(value: Any) -> Callable[..., Any]:
    return (lambda value: value.copy()) if isinstance(value, types.Array) else lambda value: value


@intrinsic  # type: ignore[untyped-decorator]
def _borrowed(_: Any, array: Any) -> Any:
    """Return a view that counts no references, which on short vectors takes longer than an estimator's arithmetic.

    The view does not keep its array alive, so it must never reach Python.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return array(array), emit


@inline
def _row_of(values: Array, row: int) -> Any:
    """Return a copy of one replicate's means or sigma, from an array that may have just one for all."""
    return _copy(values[min(row, len(values) - 1)])


@inline
def _store(estimate: Array, out: Floats) -> None:
    """Copy an estimate, or write a NaN if it has the wrong shape. Assigning to a slice takes seconds to compile."""
    if estimate.shape == out.shape:
        for i in range(out.size):
            out.flat[i] = estimate.flat[i]
    else:
        out.flat[0] = np.nan


@numba.njit(nogil=True, no_cfunc_wrapper=True)  # type: ignore[untyped-decorator]
def _loop(
    source: Replicates | None,
    data: Floats,
    estimates: Floats,
    mu: Floats,
    sigma: Array,
    by_row: Call | None,
    by_block: tuple[Call, float | Floats] | None,
    with_losses: tuple[Call | None, tuple[Call, ...]] | None,
    scores: Floats,
) -> None:
    """Score the rows of `data`, or else draw replicates from `source` into it, until `scores` is full.

    The estimator comes in one of three ways, and numba drops the branches of those that are None: alone, with the sigma
    for a block of rows if it takes `axis`, or with the user's losses.
    """
    data, estimates, mu, sigma = _borrowed(data), _borrowed(estimates), _borrowed(mu), _borrowed(sigma)
    for start in range(0, scores.shape[1], len(data)):
        z = data[: scores.shape[1] - start]
        if source is not None:
            normals(source.key, (source.first + start) * z.shape[1], source.sigma, source.table, z.reshape(z.size))
            add_means(z, mu)

        if by_row is not None:
            for row in range(len(z)):
                _store(_make(by_row, z[row], _row_of(sigma, row)), estimates[row])
        if by_block is not None:
            _store(_make(by_block[0], z, _copy(by_block[1])), estimates[: len(z)])
        if by_row is not None or by_block is not None:
            squared_errors(estimates[: len(z)], mu, scores[0, start:])

        if with_losses is not None:
            estimator, losses = with_losses
            for row in range(len(z)):
                result = _make(estimator, z[row], _row_of(sigma, row))
                place = 0
                for loss in literal_unroll(losses):
                    scores[place, start + row] = _make(loss, _copy(result), _row_of(mu, row))
                    place += 1  # noqa: SIM113  # `literal_unroll` cannot be enumerated


@functools.cache
def _compiles(signature: tuple[Any, ...]) -> bool:
    """Compile the loop, and return whether it can be used."""
    try:
        shielded(_loop.compile, signature)
    except numba.NumbaError:
        return False
    code = _loop.inspect_llvm(signature)
    return not any(routine in code for routine in UNSAFE_ROUTINES)


@dataclass(frozen=True)
class CompiledScorer:
    """A `Scorer` whose user's functions are all compiled. It gives the same losses and the same errors."""

    plain: Scorer
    model: Model
    estimator: Call | None  # None for one of ours, which estimates a whole batch first
    losses: tuple[Call, ...]

    calls_users_python = takes_batches = shares_out_rows = False

    @classmethod
    def of(cls, plain: Scorer, model: Model) -> Self | None:
        """Return the compiled form of a scorer, or None if it has none."""
        estimator = plain.estimator
        keywords = {"sigma": _SECOND} if estimator.takes_sigma else {}
        if estimator.takes_axis:
            keywords["axis"] = -1
        try:
            losses = tuple(_lay_out(loss.function, _FIRST, _SECOND) for loss in plain.losses)
            call = None if estimator.works_in_place and losses else _lay_out(estimator.function, _FIRST, **keywords)
            scorer = cls(plain, model, call, losses)
            source = model.for_kernels(0) if scorer.draws else None
            signature = tuple(map(numba.typeof, scorer._arguments(source, model.empty(range(1)), 1)))
        except (TypeError, ValueError):
            return None
        return scorer if _compiles(signature) else None

    @property
    def draws(self) -> bool:
        """Return whether the loop makes the draws itself."""
        return self.model.is_plain and self.estimator is not None

    def simulate(self, numbers: range) -> Floats:
        """Draw these replicates inside the loop, and return their losses."""
        room = self.model.empty(numbers[: max(BLOCK // self.model.mu.size, 1)])
        return self._run(self.model.for_kernels(numbers.start), room, numbers)

    def score(self, batch: DrawnBatch, workers: int | None = None) -> Floats:
        """Return the losses on replicates that have been drawn. Their data may be overwritten."""
        if self.estimator is None:
            self.plain.estimator.estimate_rows(batch.z, batch.sigma)
        return self._run(None, batch, batch.numbers)

    def _arguments(self, source: Replicates | None, batch: DrawnBatch, replicates: int) -> tuple[Any, ...]:
        sigma = np.atleast_2d(batch.sigma)
        if sigma.shape[1] == 1:
            sigma = sigma.reshape(-1)
        by_row = None if self.losses or self.plain.takes_batches else self.estimator
        by_block = (self.estimator, batch.sigma) if self.plain.takes_batches else None
        with_losses = (self.estimator, self.losses) if self.losses else None
        scores = np.empty((len(self.losses) or 1, replicates))
        return source, batch.z, np.empty_like(batch.z), batch.mu, sigma, by_row, by_block, with_losses, scores

    def _run(self, source: Replicates | None, batch: DrawnBatch, numbers: range) -> Floats:
        *arguments, scores = self._arguments(source, batch, len(numbers))
        _loop(*arguments, scores)
        finite = np.isfinite(scores)
        # The plain path says what is wrong. If it finds nothing, a square has overflowed or the functions are random.
        if not finite.all() and (finite != np.isfinite(self.plain.score(self.model.draw(numbers)))).any():
            name = self.plain.estimator.name
            raise ValueError(f"{name} or its loss returned a wrong shape, a NaN or an infinity, but not when run again")
        return np.asarray(scores)
