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
from fastnmm._kernels.compiler import Constants, compiled_only, inline, shielded
from fastnmm._kernels.cpu import stream, team
from fastnmm._kernels.cpu.losses import add_means, squared_errors
from fastnmm._kernels.cpu.simd import vectors
from fastnmm._kernels.formulas.stream import Replicates
from fastnmm._types import Array, Floats

# Functions that call these routines of numba's stay out of the loop.
UNSAFE_ROUTINES = (
    "numba_parallel_for",  # a `prange` has the cores already, and may abort if two threads start one at once
    "NRT_adapt_ndarray_to_python",  # an array that goes to `objmode` or into an exception may outlive the loop
)

# The C library's clock, in whole seconds, which takes a few nanoseconds to read.
_clock = types.ExternalFunction("_time64" if os.name == "nt" else "time", types.int64(types.intp))


class Call(NamedTuple):
    """A user's function, which the loop calls as `call.function(call.arguments, first, second)`.

    The first and the second are ours: the data and sigma, or the estimate and mu.
    """

    arguments: Constants  # with None in the places of ours
    function: Callable[..., Any]  # it is last, since numba warns of a tuple that starts with a function


OURS = object()  # stands for our arguments while a call is laid out
unchanged = numba.njit(lambda z: z)


def _read_only(value: Any) -> Any:
    """Return a bound argument in a form that no thread can change. A function that writes to it will not compile."""
    if type(value) is np.ndarray:
        view = value.view()
        view.flags.writeable = False
        return view
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_read_only, value))
    if isinstance(value, numbers.Number | np.bool_ | str | None):
        return value
    raise TypeError(f"threads cannot share {value!r}")


_CALLERS: dict[Any, tuple[Callable[..., Any], list[Any]]] = {}  # for each function: its caller, and the code in that
_COPIES = itertools.count()


def _caller_of(function: Any, places: tuple[int, ...]) -> Callable[..., Any]:
    """Return a compiled function that calls a private copy of a user's code. It is a new one after `recompile()`.

    numba links code by name, and closures from one factory that were cached in separate runs can have the same name.
    """
    if known := _CALLERS.get((function, places)):
        if all(function.overloads.get(code.signature.args) is code for code in known[1]):
            return known[0]
        _CALLERS.pop((function, places), None)
    copied: list[Any] = []

    def in_order(bound: Any, *ours: Any) -> list[Any]:
        return [ours[places.index(place)] if place in places else each for place, each in enumerate(bound)]

    @intrinsic  # type: ignore[untyped-decorator]
    def call(typing: Any, bound: Any, first: Any, second: Any) -> Any:
        kinds = in_order(bound, first, second)
        signature = typing.resolve_function_type(numba.typeof(function), tuple(kinds), {})
        if signature is None or isinstance(signature.return_type, types.Optional | types.NoneType):
            return None
        code = function.overloads[signature.args]
        copied.append(code)

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            given = in_order(cgutils.unpack_tuple(builder, values[0]), *values[1:])
            cast = [context.cast(builder, *each) for each in zip(given, kinds, signature.args, strict=True)]
            return context.call_internal(builder, _link_copy(code, context.active_code_library), signature, cast)

        return signature.return_type(bound, first, second), emit

    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    caller = numba.njit(lambda bound, first, second: call(bound, first, second), **options)
    return _CALLERS.setdefault((function, places), (caller, copied))[0]  # another thread may have been first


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


def lay_out(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Call:
    """Return the call with all its arguments by position. It is a TypeError if compiled code cannot make it."""
    partial = unwrapped(function)
    if not is_jitted(partial.func):
        raise TypeError(f"{function!r} is not compiled")
    bound = inspect.signature(partial.func).bind(*partial.args, *arguments, **partial.keywords, **keywords)
    bound.apply_defaults()
    values = *bound.args, *bound.kwargs.values()
    places = tuple(place for place, value in enumerate(values) if value is OURS)
    return Call(_read_only(tuple(None if each is OURS else each for each in values)), _caller_of(partial.func, places))


@compiled_only
def _copy(value: Any) -> Callable[..., Any] | None:
    """Return a copy of a number, an array or a tuple of them. With anything else, the loop does not compile."""
    if isinstance(value, types.Array):
        return lambda value: value.copy()
    if isinstance(value, types.BaseNamedTuple):
        record = value.instance_class
        return lambda value: record(*_copy(value[0:]))
    if isinstance(value, types.BaseTuple) and len(value):
        return lambda value: (_copy(value[0]),) + _copy(value[1:])  # noqa: RUF005
    return (lambda value: value) if isinstance(value, types.Number | types.Boolean | types.BaseTuple) else None


@compiled_only
def _score(losses: Any, result: Any, mu: Any, scores: Any) -> Callable[..., Any]:
    """Write each loss of one result. Each gets copies, since the next wants both arguments unchanged."""

    def score_first(losses: Any, result: Any, mu: Any, scores: Any) -> None:
        scores[0] = losses[0].function(losses[0].arguments, _copy(result), mu.copy())
        _score(losses[1:], result, mu, scores[1:])

    return score_first if len(losses) else lambda losses, result, mu, scores: None


@vectors.intrinsic
def _borrowed(_: Any, arrays: Any) -> Any:
    """Return views that count no references, which on short vectors takes longer than an estimator's arithmetic.

    A view does not keep its array alive, so it must never reach Python.
    """
    return arrays(arrays), lambda e: team.borrowed(e, arrays, e.values[0])


@inline
def _store(estimate: Array, out: Any) -> None:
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
    estimates: Floats | None,
    mu: Floats,
    sigma: Array,
    by_row: Call | None,
    by_block: Call | None,
    losses: tuple[Call, ...],
    scores: Floats,
) -> int:
    """Score the rows of `data`, or else replicates that are drawn from `source` into it. Return how many.

    `scores` has a row for each, and `mu` and `sigma` may have one for all. There is room for `estimates` unless the
    user gave `losses`. An estimator that takes `axis` comes `by_block`. numba drops the branches of what is None.

    The loop returns early when the clock ticks, so that Python can attend to Ctrl-C however slow the estimator is.
    """
    data, mu, sigma, scores = _borrowed((data, mu, sigma, scores))
    began = _clock(0)
    for start in range(0, len(scores), len(data)):
        z = data[: len(scores) - start]
        if source is not None:
            position = (source.first + start) * z.shape[1]
            stream.normals(source.key, position, source.sigma, source.table, z.reshape(z.size))
            add_means(z, mu)

        done = len(z)
        if by_block is not None:
            _store(by_block.function(by_block.arguments, z, _copy(sigma[0])), estimates)
        if by_row is not None:
            for row in range(len(z)):
                result = by_row.function(by_row.arguments, z[row], _copy(sigma[min(row, len(sigma) - 1)]))
                _score(losses, result, mu[min(row, len(mu) - 1)], scores[start + row])
                if estimates is not None:
                    _store(result, _borrowed(estimates)[row])
                if _clock(0) != began:
                    done = row + 1
                    break

        if estimates is not None:
            squared_errors(estimates[:done], mu, scores[start:].reshape(-1))
        if _clock(0) != began or done < len(z):
            return start + done
    return len(scores)


@functools.cache
def loop_for(signature: tuple[Any, ...]) -> Callable[..., int] | None:
    """Return the loop for these types, if it compiles and is safe. To call it so saves typing the arguments again."""
    try:
        loop = shielded(_loop.compile, signature)
    except numba.NumbaError:
        return None
    code = _loop.inspect_llvm(signature)
    return None if any(routine in code for routine in UNSAFE_ROUTINES) else loop
