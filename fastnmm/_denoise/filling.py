"""Values to stand in for gaps. They only let the transform pass over a gap, and never reach the result."""

import numpy as np

from fastnmm._denoise.boxes import SPACE, around
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import kernels_of
from fastnmm._types import Array, Floats, Integers, Mask

RADIUS = {1: 12, 2: 4, 3: 2}  # how far a gap looks, by the number of dimensions: some 25 to 125 samples
CLEARLY_APART = 2.0  # sigmas
AT_ONCE = 1 << 18  # samples, or one row: the work takes several copies


def fill(values: Array, gaps: Mask, baseline: Floats | None, scale: Floats | None) -> None:
    """Give each gap the mean of the values near it, or its row's `baseline` if there are none.

    The mean has little noise, but misses where the signal is steep. So if the `scale` of each row's noise is known, a
    straight line across the gap takes its place where the two are clearly apart.
    """
    count = max(kernels_of(values).at_once(AT_ONCE) // values[0].size, 1)
    for start in range(0, len(values), count):
        some = slice(start, start + count)
        own_baseline, own_scale = (
            None if figures is None else kernels_of(values).table(figures.ravel()[some])
            for figures in (baseline, scale)
        )
        _fill_rows(values[some], gaps[some], own_baseline, own_scale)


def _fill_rows(values: Array, gaps: Mask, baseline: Floats | None, scale: Floats | None) -> None:
    values[gaps] = 0
    if baseline is None:
        baseline = values.sum(SPACE, float) / np.maximum((~gaps).sum(SPACE), 1)
    radius = RADIUS[dimensions(values.shape[1:])]
    sums = around(values, radius, np.add)[gaps]
    counts = around((~gaps).astype(np.uint16), radius, np.add)[gaps]
    places = np.flatnonzero(gaps)
    values[gaps] = np.where(counts > 0, sums / np.maximum(counts, 1), baseline[places // values[0].size])
    if scale is None:
        return

    places = places[counts > 0]
    flat = values.reshape(-1)
    line = _across(values, gaps, places, radius)
    is_apart = np.abs(line - flat[places]) > CLEARLY_APART * scale[places // values[0].size]
    flat[places[is_apart]] = line[is_apart]


def _across(values: Array, gaps: Mask, places: Integers, radius: int) -> Floats:
    """Return a linear interpolation at some flat places, or NaN. The axes along which a gap is short count most."""
    flat = values.reshape(-1)
    total = np.zeros_like(places, float)
    weights = np.zeros_like(places, float)
    for axis in SPACE:
        if values.shape[axis] > 2:
            stride = values.strides[axis] // values.itemsize
            position = places // stride % values.shape[axis]
            back = _distance(gaps, places, -stride, np.minimum(position, radius))
            ahead = _distance(gaps, places, stride, np.minimum(values.shape[axis] - 1 - position, radius))

            span = back * ahead  # the error of a line grows with this
            weight = np.where(span > 0, 1 / np.maximum(span, 1), 0)
            line = flat[places - back * stride] * ahead + flat[places + ahead * stride] * back
            total += weight * line / np.maximum(back + ahead, 1)
            weights += weight
    means: Floats = total / np.where(weights > 0, weights, np.nan)
    return means


def _distance(gaps: Mask, places: Integers, stride: int, furthest: Integers) -> Integers:
    """Return how many strides from each place the first value is, or 0 if it is beyond the `furthest`."""
    distance = np.zeros_like(places)
    searching = np.flatnonzero(furthest)
    for step in range(1, int(furthest.max()) + 1 if furthest.size else 0):
        searching = searching[furthest[searching] >= step]
        is_gap = gaps.reshape(-1)[places[searching] + step * stride]
        distance[searching[~is_gap]] = step
        searching = searching[is_gap]
    return distance
