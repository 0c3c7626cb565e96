"""The three ways to run a kernel over an array: map it, add it up, or search each of its vectors."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine import pool
from fastnmm._engine.blocks import (
    SHORT,
    Array,
    Operands,
    Rows,
    Span,
    cut,
    rows_of,
    single_block,
    task_length,
    tasks,
    working_dtype,
)
from fastnmm._engine.passes import Pass, Search
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Data, Parameter
from fastnmm._kernels.means import sums

Kernel = Callable[..., Any]

PAST_CACHE = 1 << 25  # bytes of output that would not stay in the cache anyway
NARROWEST_ROW = 16


def check_out(out: Any, z: Data, in_place: bool = True) -> None:
    """Refuse a wrong `out` before the long part of a call."""
    if out is None:
        return
    if type(z) is not np.ndarray:
        raise ValueError("out cannot be used with chunked input, whose result is lazy; call .store or .to_zarr on that")
    checks.output(out, z.shape, working_dtype(z.dtype), z, in_place=in_place)


def transform(kernel: Kernel, z: Data, *parameters: Parameter, out: Any = None, workers: int | None = None) -> Any:
    """The result of `kernel(block, *parameters, out_block, past_cache)` over all of `z`."""
    pool.check_workers(workers)
    if out is None and (whole := single_block(z, parameters)) is not None:
        result = np.empty(z.shape, z.dtype)
        kernel(whole, *parameters, result.reshape(1, -1), False)
        return result
    if type(z) is not np.ndarray:
        from fastnmm._engine import chunked

        check_out(out, z)
        return chunked.transform(kernel, z, parameters)
    dtype = working_dtype(z.dtype)
    if out is None:
        result = target = np.empty(z.shape, dtype, "F" if z.flags.fnc else "C")
    else:
        result, target = out, checks.output(out, z.shape, dtype, z, *parameters)
    if not z.size:
        return result
    if z.ndim > 1 and target.flags.fnc:
        z, target, parameters = z.T, target.T, tuple(p if type(p) is float else p.T for p in parameters)

    row_axes = _constant_axes(z.shape, parameters)
    width = math.prod(z.shape[z.ndim - row_axes :])
    source, sink, operands = Rows(z, width, dtype), Rows(target, width, dtype), Operands(parameters, z.shape, row_axes)
    # An output that is the input has just been read into the cache.
    past_cache = z.nbytes > PAST_CACHE and sink.direct and not np.may_share_memory(z, target)

    def task(span: Span) -> None:
        for block in source.blocks(span, sink.direct and operands.direct):
            room = sink.room(block)
            kernel(source.read(block), *operands.read(block), room, past_cache)
            sink.write(block, room)

    pool.run(task, tasks(z.size, width), workers)
    return result


def _constant_axes(shape: tuple[int, ...], parameters: tuple[Parameter, ...]) -> int:
    """How many of the last axes to make a row of: those along which no parameter varies, if they are wide enough."""
    outer = 0
    for value in parameters:
        if type(value) is not float:
            outer = max([outer, *(at + 1 for at, length in enumerate(value.shape) if length > 1)])
    return len(shape) - outer if outer and math.prod(shape[outer:]) >= NARROWEST_ROW else len(shape)


def vector_length(z: Data, axis: int | None) -> int:
    return int(z.size if axis is None else z.shape[axis])


def searchable_length(z: Data, axis: int | None) -> int:
    if not (length := vector_length(z, axis)):
        raise ValueError("z is empty" if axis is None else f"z is empty along axis {axis}")
    return length


def kept_shape(z: Data, axis: int | None) -> tuple[int, ...]:
    return (1,) * z.ndim if axis is None else (*z.shape[:axis], 1, *z.shape[axis + 1 :])


def reduced(result: Any, z: Data, axis: int | None, keepdims: bool) -> Any:
    """Give a result of `total` or `select`, or a formula of them, the shape that the user asked for."""
    if axis is None and not keepdims:
        return np.float64(result)
    spread = np.empty(kept_shape(z, axis))
    spread[...] = result
    return spread if keepdims else spread.squeeze(axis)[()]


def _vectors(z: Array, axis: int | None, parameters: tuple[Parameter, ...]) -> tuple[Rows, Operands]:
    if axis is not None and axis != z.ndim - 1:
        z = np.moveaxis(z, axis, -1)
        parameters = tuple(p if type(p) is float else np.moveaxis(p, axis, -1) for p in parameters)
    width, row_axes = (z.size, z.ndim) if axis is None else (z.shape[-1], 1)
    return Rows(z, width, working_dtype(z.dtype)), Operands(parameters, z.shape, row_axes)


def add_up(kernel: Kernel, z: Array, parameters: tuple[Parameter, ...], axis: int | None, workers: int | None) -> Array:
    """A flat array of each vector's total."""
    totals = np.zeros(1 if axis is None else math.prod(kept_shape(z, axis)))
    if not z.size:
        return totals
    source, operands = _vectors(z, axis, parameters)

    def task(span: Span, partial: Array) -> Array:
        for block in source.blocks(span, operands.direct):
            first = (block[0] - span[0]) // source.width
            kernel(source.read(block), *operands.read(block), partial[first:])
        return partial

    def consume(span: Span, partial: Array) -> None:
        totals[span[0] // source.width] += partial[0]

    spans = tasks(z.size, source.width)
    if source.width <= SHORT:
        pool.run(lambda span: task(span, totals[span[0] // source.width :]), spans, workers)
    else:
        pool.run(lambda span: task(span, np.zeros(1)), spans, workers, consume)
    return totals


def total(
    kernel: Kernel, z: Data, *parameters: Parameter, axis: int | None, workers: int | None, name: str = "z"
) -> Any:
    """The sum that `kernel(block, *parameters, totals)` makes of each vector: a float, or an array with `axis` kept."""
    pool.check_workers(workers)
    if axis is None and (whole := single_block(z, parameters)) is not None:
        kernel(whole, *parameters, totals := np.zeros(1))
    elif type(z) is np.ndarray:
        totals = add_up(kernel, z, parameters, axis, workers)
    else:
        from fastnmm._engine import chunked

        totals = chunked.add_up(kernel, z, parameters, axis, workers)
    if not (math.isfinite(totals[0]) if axis is None else np.isfinite(totals).all()):
        checks.require_finite(z, name)
    return totals[0] if axis is None else totals.reshape(kept_shape(z, axis))


class Selection(NamedTuple):
    """An exact search, in two forms. Both find `fields` numbers for a vector, the first NaN unless all are finite."""

    short: Kernel | None  # (rows, *parameters, results), on whole vectors
    long: Callable[..., Search]  # (n, values that it may hold, *parameters), on one vector read in passes
    fields: int = 1


def holdable(nbytes: int) -> int:
    """How many float64 values a search may hold, twice over while they are joined."""
    return min((1 << 21) + nbytes // 200, 1 << 24)


def run_pass(request: Pass, source: Rows, span: Span, workers: int | None) -> Any:
    summaries: list[Any] = []

    def consume(_: Span, summary: Any) -> None:
        summaries.append(request.merge(summaries.pop(), summary) if summaries else summary)

    length = task_length(source.width)
    spans = cut(span, source.width, length, length)
    pool.run(lambda part: request.summarise(source.flat_blocks(part)), spans, workers, consume)
    return summaries[0]


def search_vectors(
    selection: Selection, z: Array, parameters: tuple[Parameter, ...], axis: int | None, workers: int | None
) -> Array:
    """An array with the fields of each vector's result in a row."""
    source, operands = _vectors(z, axis, parameters)
    width = source.width
    results = np.empty((z.size // width, selection.fields))

    def search_short(kernel: Kernel, span: Span) -> None:
        for block in [span] if source.direct or width > SHORT // 4 else source.blocks(span):
            kernel(source.read(block), *operands.read(block), results[slice(*rows_of(block, width))])

    def search_long(row: int) -> None:
        span = row * width, (row + 1) * width
        values = (float(np.ravel(value)[0]) for value in operands.read(span))
        search, summary = selection.long(width, holdable(width * z.itemsize), *values), None
        try:
            while True:
                request, summary = search.send(summary), None
                summary = run_pass(request, source, span, workers)
        except StopIteration as finished:
            results[row] = finished.value

    if selection.short and width <= SHORT:
        # Searching is slower than adding, so it pays to share out less. The cuts do not change its results.
        length = task_length(z.size) // 4
        spans = [(0, z.size)] if z.size <= length else cut((0, z.size), width, length, SHORT)
        pool.run(functools.partial(search_short, selection.short), spans, workers)
    elif len(results) >= 4 * pool.thread_count(workers):
        pool.run(search_long, range(len(results)), workers)
    else:
        for row in range(len(results)):
            search_long(row)
    return results


def select(selection: Selection, z: Data, *parameters: Parameter, axis: int | None, workers: int | None) -> Any:
    """Each field of the result, in the form that `total` gives. Parameters have one value for each vector."""
    pool.check_workers(workers)
    if axis is None and selection.short and (whole := single_block(z, parameters)) is not None:
        selection.short(whole, *parameters, results := np.empty((1, selection.fields)))
    elif searchable_length(z, axis) and not z.size:
        results = np.empty((0, selection.fields))
    elif type(z) is np.ndarray:
        results = search_vectors(selection, z, parameters, axis, workers)
    else:
        from fastnmm._engine import chunked

        results = chunked.search_vectors(selection, z, parameters, axis, workers)
    if math.isnan(results[0, 0]) if axis is None else np.isnan(results[:, 0]).any():
        checks.require_finite(z)
    return fields(results, z, axis)


def fields(results: Array, z: Data, axis: int | None) -> Any:
    return results[0].tolist() if axis is None else [field.reshape(kept_shape(z, axis)) for field in results.T]


def as_parameter(result: Any) -> Parameter:
    """A result of `total` or `select`, or a formula of them, in the form that the drivers take."""
    return result if getattr(result, "ndim", 0) else float(result)


def squares_in_noise_units(
    z: Data, centre: Parameter, sigma: Parameter, axis: int | None, workers: int | None, name: str = "z"
) -> Any:
    """‖z − centre‖²/σ² of each vector, at any scale, and infinity where σ is 0."""
    weight = 1 / np.maximum(sigma, 2.0**-1022, dtype=float)
    squares = total(sums.powers, z, centre, as_parameter(weight), 1.0, axis=axis, workers=workers, name=name)
    return np.where(np.asarray(sigma) > 0, squares, np.inf)


def broadcast_sum(terms: Parameter, z: Data, axis: int | None) -> Any:
    """The sum over each vector of a parameter, as if it had the data's shape."""
    if type(terms) is float:
        return np.float64(terms * vector_length(z, axis))
    repeats = vector_length(z, axis) / max(vector_length(terms, axis), 1)
    return np.asarray(terms.sum(axis=axis, keepdims=axis is not None)) * repeats
