"""Measuring noise: the power of small cells of a tile, and the quick tests that every fit makes."""

import math

import numpy as np

from fastnmm._kernels.compiler import Array, helper, kernel
from fastnmm._kernels.cpu.simd.operations import load, load_some, maximum, minimum, splat, store, store_some, total

LANES = 16  # cells that are transformed side by side


@helper
def _transform_axis(source: Array, basis: Array, length: int, stride: int, target: Array) -> None:
    """Multiply every line of the cells along one axis by the basis."""
    for block in range(0, source.size, length * stride):
        for line in range(block, block + stride, LANES):
            for k in range(length):
                coefficient = splat(0.0, LANES)
                for t in range(np.uint64(length)):
                    coefficient = (
                        coefficient + load(source, line + np.int64(t) * stride, LANES) * basis[np.uint64(k), t]
                    )
                store(target, line + k * stride, coefficient)


@kernel
def cell_powers(
    values: Array, starts: Array, offsets: Array, shape: Array, bases: Array, groups: Array, out: Array, at: int
) -> None:
    """Summarise the cells of each row of flat `values`, in out[row, figure, at:]. `out` must start as zeros.

    A cell's samples lie at its start plus `offsets`. The square of each coefficient is added to the figure that
    `groups` names. The last three figures are the cell's mean, its least value and its greatest.
    """
    cells = np.empty(offsets.size * LANES)
    spare = np.empty(offsets.size * LANES)
    _, figures, width = out.shape
    for row in range(len(values)):
        for first in range(0, starts.size, LANES):
            count = min(LANES, starts.size - first)
            for lane in range(LANES):
                start = starts[first + min(lane, count - 1)]
                for i in range(np.uint64(offsets.size)):
                    cells[i * np.uint64(LANES) + np.uint64(lane)] = values[
                        np.uint64(row), np.uint64(start + offsets[i])
                    ]

            # The first sample is taken from all, so that a large offset costs no digits and a constant gives zeros.
            origin = load(cells, 0, LANES)
            least = greatest = origin
            summed = splat(0.0, LANES)
            for i in range(0, cells.size, LANES):
                sample = load(cells, i, LANES)
                least = minimum(least, sample)
                greatest = maximum(greatest, sample)
                summed = summed + (sample - origin)
                store(cells, i, sample - origin)

            stride = cells.size
            for axis in range(3):
                stride //= shape[axis]
                if shape[axis] > 1:
                    _transform_axis(cells, bases[axis], shape[axis], stride, spare)
                    cells, spare = spare, cells

            corner = row * figures * width + at + first
            for i in range(offsets.size):
                coefficient = load(cells, i * LANES, LANES)
                place = corner + groups[i] * width
                store_some(out, place, load_some(out, place, LANES, count) + coefficient * coefficient, count)
            store_some(out, corner + (figures - 3) * width, origin + summed * (1 / offsets.size), count)
            store_some(out, corner + (figures - 2) * width, least, count)
            store_some(out, corner + (figures - 1) * width, greatest, count)


@kernel
def share_below(squares: Array, limits: Array, out: Array) -> None:
    """For each row, the share of its positive squares that lie below its limit."""
    for row in range(len(squares)):
        positive = below = 0
        for i in range(np.uint64(squares.shape[1])):
            square = squares[np.uint64(row), i]
            positive += square > 0
            below += (square > 0) & (square < limits[row])
        out[row] = below / (positive or 1)


@kernel
def log_trend(mean: Array, power: Array, chosen: Array) -> tuple[float, float]:
    """Regress the log of the chosen cells' power on their mean: the correlation, and the rise from end to end."""
    count = 0
    centre = log_centre = 0.0
    least, greatest = np.inf, -np.inf
    for i in range(len(mean)):
        if chosen[i]:
            count += 1
            centre += mean[i]
            log_centre += math.log(power[i])
            least = mean[i] if mean[i] < least else least
            greatest = mean[i] if mean[i] > greatest else greatest

    spread = scatter = product = 0.0
    for i in range(len(mean)):
        if chosen[i]:
            across = mean[i] - centre / count
            up = math.log(power[i]) - log_centre / count
            spread += across * across
            scatter += up * up
            product += across * up
    if not spread * scatter > 0:
        return 0.0, 0.0
    return product / math.sqrt(spread * scatter), product / spread * (greatest - least)


@kernel
def window_products(values: Array, starts: Array, offsets: Array, out: Array) -> None:
    """out[row, i, j] adds up the product of the values at offsets i and j, which ascend, from where `starts` is 1."""
    rows, length = values.shape
    places = length - offsets[-1]
    for row in range(rows):
        for i in range(offsets.size):
            for j in range(i + 1):
                products = splat(0.0, LANES)
                for k in range(0, places, LANES):
                    at = row * length + k
                    one = load_some(values, at + offsets[i], LANES, places - k)
                    other = load_some(values, at + offsets[j], LANES, places - k)
                    products = products + one * other * load_some(starts, at, LANES, places - k)
                out[row, i, j] = out[row, j, i] = total(products)
