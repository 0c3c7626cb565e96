"""A loop that draws, estimates and scores without the GIL, around a user's `numba.njit` estimator and losses.

numba compiles it again for each such function, so it is short, calls cached kernels for the rest, and is not cached on
disk. Whatever does not fit it is left to `Scorer`, which also words the errors.
"""

import copy
import functools
import inspect
import itertools
import numbers
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, is_jitted

from fastnmm._inputs.estimators import unwrapped
from fastnmm._kernels.compiler import Constants, by_type, inline, shielded
from fastnmm._kernels.cpu.losses import add_means, squared_errors
from fastnmm._kernels.cpu.stream import normals
from fastnmm._kernels.formulas.generator import Replicates
from fastnmm._random.replicates import DrawnBatch, in_pieces, rows_of
from fastnmm._random.scorers import TASKS_A_THREAD, IsWanted, Scorer
from fastnmm._types import Array, Floats

BLOCK = 1 << 14  # values drawn at a time: they stay in the second-level cache, and seeking the first costs little
TASK_VALUES = 1 << 23  # at most, where the loop draws them: then Python's share is under 1%
TASK_ROWS = 1 << 17  # at most, since a task holds their losses

# Functions that call these routines of numba's stay out of the loop.
UNSAFE_ROUTINES = (
    "numba_parallel_for",  # a `prange` has the cores already, and may abort if two threads start one at once
    "NRT_adapt_ndarray_to_python",  # an array that goes to `objmode` or into an exception may outlive the loop
)

# The C library's clock, in whole seconds, which takes a few nanoseconds to read.
_clock = types.ExternalFunction("_time64" if os.name == "nt" else "time", types.int64(types.intp))


class Call(NamedTuple):
    """A compiled function and its arguments, but for two of ours: the data and sigma, or the estimate and mu."""

    before: Constants
    between: Constants
    after: Constants | None  # None if it does not take the second
    function: Callable[
        ..., Any
    ]  # takes a tuple of them. It is last, since numba warns of a tuple that starts with a function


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


_CALLERS: dict[Any, tuple[Callable[..., Any], list[Any]]] = {}  # for each function: its caller, and the code in that
_COPIES = itertools.count()


def _caller_of(function: Any) -> Callable[..., Any]:
    """Return a compiled function that calls a private copy of a user's code. It is a new one after `recompile()`.

    numba links code by name, and closures from one factory that were cached in separate runs can have the same name.
    """
    if function in _CALLERS:
        caller, code_in_it = _CALLERS[function]
        if all(function.overloads.get(code.signature.args) is code for code in code_in_it):
            return caller
        _CALLERS.pop(function, None)
    copied: list[Any] = []

    @intrinsic  # type: ignore[untyped-decorator]
    def call(typing: Any, arguments: Any) -> Any:
        signature = typing.resolve_function_type(numba.typeof(function), tuple(arguments), {})
        if signature is None or isinstance(signature.return_type, types.Optional | types.NoneType):
            return None
        code = function.overloads[signature.args]
        copied.append(code)

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), arguments, signature.args, strict=True)
            cast = [context.cast(builder, *each) for each in given]
            return context.call_internal(builder, _link_copy(code, context.active_code_library), signature, cast)

        return signature.return_type(arguments), emit

    caller = numba.njit(
        lambda arguments: call(arguments), forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
    )
    return _CALLERS.setdefault(function, (caller, copied))[0]  # another thread may have been first


def _link_copy(code: Any, library: Any) -> Any:
    """Add compiled code to a library under new names, and return the description by which it is called."""
    suffix = f"_copy{next(_COPIES)}"
    module = code.library._get_module_for_linking().clone()
    module.get_function(code.fndesc.mangled_name).linkage = "external"  # or it would be dropped as unused
    for each in module.functions:
        if not each.is_declaration and each.name.startswith("_ZN"):  # numba's runtime keeps its names
            each.name += suffix
    library.add_llvm_module(module)
    description = copy.copy(code.fndesc)
    description.mangled_name += suffix
    return description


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
        return Call(values[:first], values[first + 1 :], None, _caller_of(partial.func))
    return Call(values[:first], values[first + 1 : second[0]], values[second[0] + 1 :], _caller_of(partial.func))


def _make(call: Call | None, first: Any, second: Any) -> Any:
    """Return the result of a call, or `first` if there is none."""
    raise NotImplementedError("only compiled code calls this")


@by_type(_make)
def _make_for(call: Any, first: Any, second: Any) -> Callable[..., Any]:
    if call == types.none:
        return lambda call, first, second: first
    if call[Call._fields.index("after")] == types.none:
        return lambda call, first, second: call.function(call.before + (first,) + call.between)  # noqa: RUF005
    return lambda call, first, second: call.function(
        call.before + (first,) + call.between + (second,) + call.after  # noqa: RUF005
    )


def _copy(value: Any) -> Any:
    """Return a copy of a number, an array or a tuple of them. With anything else, the loop does not compile."""
    raise NotImplementedError("only compiled code calls this")


@by_type(_copy)
def _copy_for(value: Any) -> Callable[..., Any] | None:
    if isinstance(value, types.Array):
        return lambda value: value.copy()
    if isinstance(value, types.BaseNamedTuple):
        record = value.instance_class
        return lambda value: record(*_copy(value[0:]))
    if isinstance(value, types.BaseTuple) and len(value):
        return lambda value: (_copy(value[0]),) + _copy(value[1:])  # noqa: RUF005
    return (lambda value: value) if isinstance(value, types.Number | types.Boolean | types.BaseTuple) else None


def _score(losses: tuple[Call, ...], result: Any, mu: Floats, scores: Floats) -> None:
    """Write each loss of one result. Each gets copies, since the next wants both arguments unchanged."""
    raise NotImplementedError("only compiled code calls this")


@by_type(_score)
def _score_for(losses: Any, result: Any, mu: Any, scores: Any) -> Callable[..., Any]:
    def score_first(losses: Any, result: Any, mu: Any, scores: Any) -> None:
        scores[0] = _make(losses[0], _copy(result), mu.copy())
        _score(losses[1:], result, mu, scores[1:])

    return score_first if len(losses) else lambda losses, result, mu, scores: None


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
    """Return a copy of one replicate's sigma, from an array that may have just one for all."""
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
) -> int:
    """Score the rows of `data`, or else replicates that are drawn from `source` into it. Return how many.

    `scores` has a row for each. The loop returns early when the clock ticks, so that Python can attend to Ctrl-C
    however slow the estimator is.

    The estimator comes in one of three ways, and numba drops the branches of those that are None: alone, with the sigma
    for a block of rows if it takes `axis`, or with the user's losses.
    """
    data, estimates, scores = _borrowed(data), _borrowed(estimates), _borrowed(scores)
    mu, sigma = _borrowed(mu), _borrowed(sigma)
    count = len(scores)
    began = _clock(0)
    for start in range(0, count, len(data)):
        z = data[: count - start]
        if source is not None:
            normals(source.key, (source.first + start) * z.shape[1], source.sigma, source.table, z.reshape(z.size))
            add_means(z, mu)

        done = len(z)
        if by_block is not None:
            _store(_make(by_block[0], z, _copy(by_block[1])), estimates)
        else:
            for row in range(len(z)):
                if by_row is not None:
                    _store(_make(by_row, z[row], _row_of(sigma, row)), estimates[row])
                if with_losses is not None:
                    estimator, losses = with_losses
                    result = _make(estimator, z[row], _row_of(sigma, row))
                    _score(losses, result, mu[min(row, len(mu) - 1)], scores[start + row])
                if _clock(0) != began:
                    done = row + 1
                    break

        if with_losses is None:
            squared_errors(estimates[:done], mu, scores[start:].reshape(-1))
        if _clock(0) != began or done < len(z):
            return start + done
    return count


@functools.cache
def _loop_for(signature: tuple[Any, ...]) -> Callable[..., int] | None:
    """Return the loop for these types, if it compiles and is safe. To call it so saves typing the arguments again."""
    try:
        loop = shielded(_loop.compile, signature)
    except numba.NumbaError:
        return None
    code = _loop.inspect_llvm(signature)
    return None if any(routine in code for routine in UNSAFE_ROUTINES) else loop


def compiled(plain: Scorer) -> Scorer:
    """Return the compiled form of a scorer, or the scorer itself if it has none."""
    if plain.estimator.takes_rng or plain.model.device is not None:
        return plain
    try:
        return CompiledScorer(plain)
    except (TypeError, ValueError):
        return plain


class CompiledScorer(Scorer):
    """A `Scorer` whose user's functions are all compiled. It gives the same losses and the same errors."""

    def __init__(self, plain: Scorer) -> None:
        super().__init__(plain.model, plain.estimator, plain.losses)
        self.plain = plain
        self.python_functions = []
        self.shares_out_rows = False
        estimator = plain.estimator
        keywords = {"sigma": _SECOND} if estimator.takes_sigma else {}
        if estimator.takes_axis:
            keywords["axis"] = -1
        self.loss_calls = tuple(_lay_out(loss.function, _FIRST, _SECOND) for loss in self.losses)
        # One of our estimators is not called in the loop, but on a whole batch before it.
        self.call = (
            None if estimator.works_in_place and self.losses else _lay_out(estimator.function, _FIRST, **keywords)
        )
        self.draws_in_loop = self.model.is_plain and self.call is not None and not self.takes_blocks
        example = self._arguments(self.model.empty(range(1)), 0, np.empty((1, 1)))
        loop = _loop_for(tuple(map(numba.typeof, example)))
        if loop is None:
            raise TypeError("the loop cannot call these functions")
        self.loop = loop

    def pieces(self, numbers: range, threads: int) -> list[range]:
        if self.takes_blocks:
            return super().pieces(numbers, threads)
        rows = max(TASK_VALUES // self.model.mu.size, 1) if self.draws_in_loop else self.model.batch_rows
        return in_pieces(numbers, min(rows, TASK_ROWS), TASKS_A_THREAD * threads)

    def simulate(self, numbers: range, is_wanted: IsWanted) -> Floats:
        if not self.draws_in_loop:
            return super().simulate(numbers, is_wanted)
        room = self.model.empty(numbers[: max(BLOCK // self.model.mu.size, 1)])
        return self._checked(self._run(room, numbers, is_wanted), numbers, is_wanted)

    def score(self, batch: DrawnBatch, is_wanted: IsWanted, **options: Any) -> Floats:
        if self.call is None:
            self.estimator.estimate_rows(batch.z, batch.sigma)
        whole = self.whole(batch)
        scores = self._run(whole, whole.numbers, is_wanted)[:, rows_of(batch.numbers, whole.numbers)]
        return self._checked(scores, batch.numbers, is_wanted)

    def _arguments(self, batch: DrawnBatch, first: int, scores: Floats) -> tuple[Any, ...]:
        """Return the loop's arguments for the replicates from `first` on. If it draws them, `batch` is only room."""
        source = self.model.for_kernels(first) if self.draws_in_loop else None
        _, z, mu, sigma = batch if source else batch.part(range(first, batch.numbers.stop))
        sigmas = np.atleast_2d(sigma)
        if sigmas.shape[1] == 1:
            sigmas = sigmas.reshape(-1)
        by_row = None if self.losses or self.takes_batches else self.call
        by_block = (self.call, sigma) if self.takes_batches else None
        with_losses = (self.call, self.loss_calls) if self.losses else None
        return source, z, np.empty_like(z), mu, sigmas, by_row, by_block, with_losses, scores

    def _run(self, batch: DrawnBatch, numbers: range, is_wanted: IsWanted) -> Floats:
        """Call the loop on what is left of the replicates, until all have their losses."""
        scores = np.zeros((len(numbers), len(self.losses) or 1))
        done = 0
        while done < len(numbers) and is_wanted():
            done += self.loop(*self._arguments(batch, numbers[done], scores[done:]))
        return scores.T

    def _checked(self, scores: Floats, numbers: range, is_wanted: IsWanted) -> Floats:
        """Return the losses, or have the plain path say what is wrong with those that are not finite."""
        if np.isfinite(scores).all():
            return scores
        for piece in self.model.batches(numbers):
            finite = np.isfinite(scores[:, rows_of(piece, numbers)])
            # If the plain path finds nothing, a square has overflowed or the functions are random.
            if not finite.all() and (finite != np.isfinite(self.plain.simulate(piece, is_wanted))).any():
                fault = "a wrong shape, a NaN or an infinity"
                raise ValueError(f"{self.estimator.name} or its loss returned {fault}, but not when run again")
        return scores
