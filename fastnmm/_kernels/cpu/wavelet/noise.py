"""Measuring noise: the power of small cells of a tile, from coarse to fine."""

import numpy as np

from fastnmm._kernels.compiler import kernel, leaf_helper
from fastnmm._kernels.cpu.simd.operations import load, splat, store, store_some
from fastnmm._kernels.formulas.primitives import maximum, minimum, muladd
from fastnmm._types import Array

LANES = 16  # cells that are transformed side by side
TOGETHER = 4  # coefficients that are summed side by side, which hides the latency of each sum
MOMENTS = 5  # figures of a cell that follow its powers


@leaf_helper
def _transform_axis(source: Array, basis: Array, length: int, stride: int, target: Array) -> None:
    """Multiply every line of the cells along one axis by the basis."""
    last = length - 1
    for block in range(0, source.size, length * stride):
        for line in range(block, block + stride, LANES):
            for k0 in range(0, length, TOGETHER):
                k1, k2, k3 = min(k0 + 1, last), min(k0 + 2, last), min(k0 + 3, last)
                sum0 = sum1 = sum2 = sum3 = splat(source.dtype.type(0), LANES)
                for t in range(np.uint64(length)):
                    sample = load(source, line + np.int64(t) * stride, LANES)
                    sum0 = muladd(sample, basis[np.uint64(k0), t], sum0)
                    sum1 = muladd(sample, basis[np.uint64(k1), t], sum1)
                    sum2 = muladd(sample, basis[np.uint64(k2), t], sum2)
                    sum3 = muladd(sample, basis[np.uint64(k3), t], sum3)
                store(target, line + k0 * stride, sum0)
                store(target, line + k1 * stride, sum1)
                store(target, line + k2 * stride, sum2)
                store(target, line + k3 * stride, sum3)


@leaf_helper
def _centre(cells: Array, moments: Array) -> None:
    """Subtract each cell's mean, and write its mean, least and greatest values, and central moments 2 and 3."""
    # The first sample is taken from all, so that a large offset costs no digits and a constant gives zeros.
    origin = least = greatest = load(cells, 0, LANES)
    first = second = third = splat(cells.dtype.type(0), LANES)
    share = cells.dtype.type(LANES / cells.size)
    for i in range(0, cells.size, LANES):
        sample = load(cells, i, LANES)
        least = minimum(least, sample)
        greatest = maximum(greatest, sample)
        first = first + (sample - origin)
    for i in range(0, cells.size, LANES):
        deviation = load(cells, i, LANES) - origin - first * share
        store(cells, i, deviation)
        square = deviation * deviation
        second = second + square
        third = third + square * deviation
    store(moments, 0, origin + first * share)
    store(moments, LANES, least)
    store(moments, 2 * LANES, greatest)
    store(moments, 3 * LANES, second * share)
    store(moments, 4 * LANES, third * share)


@kernel
def cell_powers(
    values: Array, starts: Array, offsets: Array, shape: Array, bases: Array, groups: Array, out: Array, at: int
) -> None:
    """Summarise the cells of each row of flat `values`, in out[row, figure, at:].

    A cell's samples lie at its start plus `offsets`. The square of each coefficient is added to the figure that
    `groups` names. The last figures are the cell's MOMENTS.
    """
    _, figures, width = out.shape
    cells = np.empty(offsets.size * LANES, values.dtype)
    spare = np.empty(offsets.size * LANES, values.dtype)
    sums = np.empty(figures * LANES, values.dtype)
    moments = sums[-MOMENTS * LANES :]
    for row in range(len(values)):
        for first in range(0, starts.size, LANES):
            count = min(LANES, starts.size - first)
            for lane in range(LANES):
                start = starts[first + min(lane, count - 1)]
                for i in range(np.uint64(offsets.size)):
                    sample = values[np.uint64(row), np.uint64(start + offsets[i])]
                    cells[i * np.uint64(LANES) + np.uint64(lane)] = sample

            sums[:] = 0
            _centre(cells, moments)
            stride = cells.size
            for axis in range(3):
                stride //= shape[axis]
                if shape[axis] > 1:
                    _transform_axis(cells, bases[axis], shape[axis], stride, spare)
                    cells, spare = spare, cells

            for i in range(offsets.size):
                coefficient = load(cells, i * LANES, LANES)
                place = groups[i] * LANES
                store(sums, place, muladd(coefficient, coefficient, load(sums, place, LANES)))
            for figure in range(figures):
                store_some(out, (row * figures + figure) * width + at + first, load(sums, figure * LANES, LANES), count)
