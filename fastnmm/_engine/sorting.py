"""What needs every magnitude in order: the whole SURE curve, and the search with a sigma for each element."""

import itertools
from typing import Any

import numpy as np

from .._kernels import curve
from . import checks, drivers, pool
from .blocks import FLOAT64, SHORT, Array, Rows, Span, cut, task_length, tasks
from .checks import Data, Parameter


def _refuse_chunked(z: Data, what: str, alternative: str) -> None:
    if not isinstance(z, np.ndarray):
        raise ValueError(f"{what} has to sort all of z, which is chunked; {alternative}, or load z if it fits")


def _sort(values: Array, workers: int | None) -> None:
    """Halve the array around medians until each thread has a piece, and let NumPy sort the pieces."""
    pieces = [values]
    while len(pieces) < pool.thread_count(workers) and pieces[0].size > SHORT:
        pool.run(lambda piece: piece.partition(piece.size // 2), pieces, workers)
        pieces = [half for piece in pieces for half in np.split(piece, [piece.size // 2])]
    pool.run(np.ndarray.sort, pieces, workers)


def whole_curve(z: Data, sigma: Parameter, workers: int | None) -> tuple[Array, Array]:
    _refuse_chunked(z, "the whole SURE curve", "pass a grid of thresholds")
    if type(sigma) is not float:
        ordered, sure = _unequal_sweep(z, sigma)
        last_of_run = ordered != np.append(ordered[1:], np.inf)
        return ordered[last_of_run], sure[last_of_run]
    n, source = z.size, Rows(z, z.size, FLOAT64)
    ordered = np.empty(n + 2)
    ordered[0], ordered[-1] = 0.0, np.inf

    def fill(span: Span) -> None:
        for start, stop in source.blocks(span):
            np.abs(source.read((start, stop))[0], out=ordered[1 + start : 1 + stop])

    pool.run(fill, tasks(n, n), workers)
    _sort(ordered[1:-1], workers)
    if not np.isfinite(ordered[-2]):
        checks.require_finite(z)

    spans = tasks(n + 1, n + 1)
    ends, squares = zip(*pool.collect(lambda span: curve.summarise_run(ordered, *span), spans, workers), strict=True)
    starts, below = [0, *itertools.accumulate(ends)], [0.0, *itertools.accumulate(squares)]
    thresholds, sure = ordered[:-1] if starts[-1] == n + 1 else np.empty(starts[-1]), np.empty(starts[-1])

    def write(at: int) -> None:
        curve.write_curve(ordered, *spans[at], below[at], sigma, thresholds[starts[at] :], sure[starts[at] :])

    pool.run(write, range(len(spans)), workers)
    return thresholds, sure


def _sorted_pairs(z: Array, sigma: Array) -> tuple[Array, Array]:
    magnitudes = np.abs(z)
    order = np.argsort(magnitudes, axis=-1)
    return np.take_along_axis(magnitudes, order, -1), np.take_along_axis(sigma, order, -1)


def _unequal_sweep(z: Array, sigma: Array) -> tuple[Array, Array]:
    """0 and the sorted magnitudes, and SURE at each."""
    checks.require_finite(z)
    ordered, sigma = _sorted_pairs(*(np.broadcast_to(array, z.shape).astype(float).ravel() for array in (z, sigma)))
    sure = np.empty(z.size + 1)
    curve.sweep_unequal(ordered, sigma, 1.0, sure)
    return np.append(0.0, ordered), sure


def unequal_curve_on_grid(z: Data, sigma: Array, grid: Array) -> Array:
    """SURE at given thresholds, from its value at the last magnitude before each."""
    _refuse_chunked(z, "a curve with a sigma for each element", "call soft_sure for each threshold")
    ordered, sure = _unequal_sweep(z, sigma)
    below = np.searchsorted(ordered[1:], grid, "right")
    grid = np.minimum(grid, ordered[-1])
    return np.asarray(sure[below] + (z.size - below) * (grid**2 - ordered[below] ** 2))


def search_unequal(z: Data, sigma: Array, max_threshold: Parameter, axis: int | None, workers: int | None) -> Any:
    """The best thresholds and their SUREs, as `drivers.select` gives them."""
    _refuse_chunked(z, "a search with a sigma for each element", "give one sigma for each vector, or search z / sigma")
    width = drivers.searchable_length(z, axis)
    checks.require_finite(z)
    views = (np.broadcast_to(array, z.shape) for array in (z, sigma))
    sources = [Rows(view if axis is None else np.moveaxis(view, axis, -1), width, FLOAT64) for view in views]
    limits = np.broadcast_to(np.asarray(max_threshold, float), drivers.kept_shape(z, axis)).flatten()
    results = np.empty((z.size // width, 2))

    def task(span: Span) -> None:
        pairs = _sorted_pairs(*(source.read(span) for source in sources))
        curve.search_unequal(*pairs, limits[span[0] // width :], results[span[0] // width :])

    pool.run(task, cut((0, z.size), width, task_length(z.size) // 4, width), workers)
    return drivers.fields(results, z, axis)
