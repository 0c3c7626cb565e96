"""SURE at every magnitude, which needs them all in order, and SURE on a grid of thresholds, which does not."""

import itertools
import math

import numpy as np

from fastnmm._engine import tasks
from fastnmm._engine.blocks import FLOAT64, Rows, Span, task_spans
from fastnmm._engine.vectors import Vectors
from fastnmm._kernels.compiler import Kernel
from fastnmm._kernels.cpu.means import curve
from fastnmm._kernels.cpu.means.windows import COUNT, SQUARES, SQUARES_LOW
from fastnmm._means.searches.passes import Tally
from fastnmm._means.squares import in_data_units, safe_unit
from fastnmm._types import Array

BUCKET = 1 << 15  # values that sort within the second-level cache
MOST_BUCKETS = 1024  # more are too many streams to write to
PROBES_A_BUCKET = 64  # which makes their sizes equal to within about an eighth
TABLE_BITS = 16  # a table of 2¹⁶ entries gives a magnitude's bucket


def _sort_magnitudes(z: Array, out: Array, workers: int | None) -> None:
    """Deal them into buckets of about equal size, which NumPy then sorts on every core and within the cache."""
    source = Rows(z, z.size, FLOAT64)
    spans = task_spans(z.size, z.size)
    if len(spans) == 1:
        np.abs(source.read(spans[0])[0], out=out).sort()
        return

    buckets = min(z.size // BUCKET, MOST_BUCKETS)
    probes = np.random.default_rng(0).integers(z.size, size=PROBES_A_BUCKET * buckets)
    sample = np.sort(np.abs(z.flat[probes].astype(float))).view(np.int64)
    origin = int(sample[0])
    shift = max(int(sample[-1] - origin).bit_length() - TABLE_BITS, 0)
    dividers = (sample[PROBES_A_BUCKET::PROBES_A_BUCKET] - origin) >> shift
    table = np.searchsorted(dividers, np.arange(1 << TABLE_BITS)).astype(np.uint16)

    def go_through(span: Span, kernel: Kernel, *results: Array) -> None:
        for block in source.blocks(span):
            kernel(source.read(block)[0], origin, shift, table, *results)

    counts = np.zeros((len(spans), buckets), np.int64)
    tasks.run(lambda task: go_through(spans[task], curve.count_buckets, counts[task]), range(len(spans)), workers)

    ends = np.cumsum(counts.T).reshape(buckets, -1).T  # of each task's share of each bucket
    places = np.ascontiguousarray(ends - counts)
    tasks.run(lambda task: go_through(spans[task], curve.deal, places[task], out), range(len(spans)), workers)
    tasks.run(np.ndarray.sort, np.split(out, ends[-1, :-1]), workers)


def _finished(sure: Array, unit: float) -> Array:
    """Return SURE in the data's units.

    A compensated sum that has overflowed is NaN from there on, and should be infinite.
    """
    if math.isnan(sure[-1]):
        sure[np.isnan(sure)] = math.inf
    return sure if unit == 1 else in_data_units(sure, unit)


def whole_curve(vector: Vectors, sigma: float) -> tuple[Array, Array]:
    """Return 0 and each distinct magnitude, and SURE at each."""
    z = vector.whole("the whole SURE curve", "pass a grid of thresholds")
    ordered = np.empty(z.size + 2)
    ordered[0] = 0.0
    ordered[-1] = math.inf
    _sort_magnitudes(z, ordered[1:-1], vector.workers)
    if not math.isfinite(ordered[-2]):
        vector.require_finite()

    unit = float(safe_unit(sigma))
    spans = task_spans(z.size + 1, z.size + 1)
    summaries = tasks.collect(lambda span: curve.summarise_stretch(ordered, *span, unit), spans, vector.workers)
    distinct, squares = zip(*summaries, strict=True)
    starts = [0, *itertools.accumulate(distinct)]
    squares_before = [0.0, *itertools.accumulate(squares)]
    sure = np.empty(starts[-1])

    def write(task: int) -> None:
        curve.write_curve(ordered, *spans[task], squares_before[task], sigma, unit, sure[starts[task] :])

    def close_up(task: int, _: None) -> None:
        start, _stop = spans[task]
        ordered[starts[task] : starts[task + 1]] = ordered[start : start + distinct[task]]

    tasks.run(write, range(len(spans)), vector.workers, close_up)
    thresholds = ordered[: sure.size]
    mostly_ties = 2 * sure.size <= z.size  # then a view would keep far more memory alive than it shows
    return thresholds.copy() if mostly_ties else thresholds, _finished(sure, unit)


def curve_on_grid(vector: Vectors, sigma: float, grid: Array) -> Array:
    """Return SURE at the given thresholds, from one pass."""
    unit = float(safe_unit(sigma))
    thresholds, places = np.unique(np.append(0.0, grid), return_inverse=True)
    edges = np.append(0.0, np.nextafter(thresholds, math.inf))
    ((table, _),) = vector.reduce(Tally.keeping_none(edges, unit))
    if math.isnan(table[0, SQUARES]):
        vector.require_finite()

    n = vector.length
    with np.errstate(over="ignore", invalid="ignore"):
        below = np.cumsum(table[1:, COUNT])
        squares = np.cumsum(table[1:, SQUARES] + table[1:, SQUARES_LOW])
        clipped = np.where(below < n, (n - below) * (thresholds * unit) * (thresholds * unit), 0)
        sure = (sigma * unit) * (sigma * unit) * (n - 2 * below) + squares + clipped
    return _finished(sure, unit)[places[1:]].reshape(grid.shape)


def _unequal_sweep(vector: Vectors, sigma: Array, unit: float) -> tuple[Array, Array]:
    """Return 0 and the sorted magnitudes, and SURE at each, in `unit`s."""
    z = vector.whole("a SURE curve with a sigma for each element", "call soft_sure for each threshold")
    vector.require_finite()
    sigma = vector.computed(sigma)
    magnitudes = np.abs(z.astype(float)).ravel()
    order = np.argsort(magnitudes)
    ordered = magnitudes[order]
    sure = np.empty(z.size + 1)
    curve.sweep_unequal(ordered, np.broadcast_to(sigma, z.shape).astype(float).ravel()[order], unit, sure)
    return np.append(0.0, ordered), sure


def unequal_whole_curve(vector: Vectors, sigma: Array) -> tuple[Array, Array]:
    unit = float(safe_unit(float(sigma.max())))
    ordered, sure = _unequal_sweep(vector, sigma, unit)
    last_of_run = ordered != np.append(ordered[1:], math.inf)
    return ordered[last_of_run], _finished(sure[last_of_run], unit)


def unequal_curve_on_grid(vector: Vectors, sigma: Array, grid: Array) -> Array:
    """Return SURE at the given thresholds, from its value at the last magnitude before each."""
    unit = float(safe_unit(float(sigma.max())))
    ordered, sure = _unequal_sweep(vector, sigma, unit)
    below = np.searchsorted(ordered[1:], grid, "right")
    with np.errstate(over="ignore", invalid="ignore"):
        rise = (np.minimum(grid, ordered[-1]) * unit) ** 2 - (ordered[below] * unit) ** 2
        on_grid = sure[below] + (vector.length - below) * rise
    return np.asarray(in_data_units(np.where(np.isnan(on_grid), math.inf, on_grid), unit))
