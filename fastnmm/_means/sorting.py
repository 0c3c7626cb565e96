"""What needs every magnitude in order: the whole SURE curve, and the search with a sigma for each element."""

import itertools
from typing import Any

import numpy as np

from fastnmm._engine import drivers, pool
from fastnmm._engine.blocks import FLOAT64, Array, Rows, Span, cut, task_length, tasks
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Data, Parameter
from fastnmm._kernels.means import curve

BUCKET, MOST_BUCKETS = 1 << 15, 1024  # more buckets than that are too many streams to write to


def _refuse_chunked(z: Data, what: str, alternative: str) -> None:
    if not isinstance(z, np.ndarray):
        raise ValueError(f"{what} has to sort all of z, which is chunked; {alternative}, or load z if it fits")


def _sort_magnitudes(z: Array, out: Array, workers: int | None) -> None:
    """Deal them into buckets of about equal size, which NumPy then sorts on every core and within the cache."""
    source, spans, count = Rows(z, z.size, FLOAT64), tasks(z.size, z.size), min(z.size // BUCKET, MOST_BUCKETS)
    if len(spans) == 1:
        np.abs(source.read(spans[0])[0], out=out).sort()
        return
    probes = np.random.default_rng(0).integers(z.size, size=64 * count)
    sample = np.sort(np.abs(z.flat[probes].astype(float))).view(np.int64)
    origin, shift = int(sample[0]), max(int(sample[-1] - sample[0]).bit_length() - 16, 0)
    buckets = np.searchsorted((sample[64::64] - origin) >> shift, np.arange(1 << 16)).astype(np.uint16)

    def through(kernel: drivers.Kernel, span: Span, counts: Array, *more: Array) -> Array:
        for block in source.flat_blocks(span):
            kernel(block, origin, shift, buckets, counts, *more)
        return counts

    counts = np.array(
        pool.collect(lambda span: through(curve.count_buckets, span, np.zeros(count, int)), spans, workers)
    )
    ends = np.cumsum(counts.T).reshape(count, -1).T
    places = np.ascontiguousarray(ends - counts)
    pool.run(lambda at: through(curve.deal, spans[at], places[at], out), range(len(spans)), workers)
    pool.run(np.ndarray.sort, np.split(out, ends[-1, :-1]), workers)


def whole_curve(z: Data, sigma: Parameter, workers: int | None) -> tuple[Array, Array]:
    _refuse_chunked(z, "the whole SURE curve", "pass a grid of thresholds")
    if type(sigma) is not float:
        ordered, sure = _unequal_sweep(z, sigma)
        last_of_run = ordered != np.append(ordered[1:], np.inf)
        return ordered[last_of_run], sure[last_of_run]
    n, ordered = z.size, np.empty(z.size + 2)
    ordered[0], ordered[-1] = 0.0, np.inf
    _sort_magnitudes(z, ordered[1:-1], workers)
    if not np.isfinite(ordered[-2]):
        checks.require_finite(z)

    spans = tasks(n + 1, n + 1)
    ends, squares = zip(*pool.collect(lambda span: curve.summarise_run(ordered, *span), spans, workers), strict=True)
    starts, below = [0, *itertools.accumulate(ends)], [0.0, *itertools.accumulate(squares)]
    sure = np.empty(starts[-1])

    def write(at: int) -> None:
        curve.write_curve(ordered, *spans[at], below[at], sigma, sure[starts[at] :])

    def close_up(at: int, _: None) -> None:
        ordered[starts[at] : starts[at + 1]] = ordered[spans[at][0] :][: ends[at]]

    pool.run(write, range(len(spans)), workers, close_up)
    thresholds = ordered[: sure.size]
    return thresholds if 2 * sure.size > n else thresholds.copy(), sure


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
