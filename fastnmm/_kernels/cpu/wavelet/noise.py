"""Measuring noise: the power of small cells of a tile from coarse to fine, and statistics of some chosen cells.

What cannot be measured is NaN, which then counts as no evidence.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._kernels.compiler import helper, kernel, leaf_helper
from fastnmm._kernels.cpu.simd.operations import load, splat, store, store_some
from fastnmm._kernels.formulas.primitives import magnitude, maximum, minimum, muladd, sqrt, where
from fastnmm._types import Array

LANES = 16  # cells that are transformed side by side
TOGETHER = 4  # coefficients that are summed side by side, which hides the latency of each sum
MOMENTS = 5  # the fields of `Cells` that follow its power
MOST_MISSING = 0.1  # of a cell's samples. What fills more gaps is smooth enough to tilt its spectrum.
MARGIN = 0.2  # a share this near 0 or 1 is taken as that: even a little of a loud texture is too much to remove
INFINITE_BITS = 0x7F800000  # of a float32


class Basis(NamedTuple):
    """A basis of a cell, and the groups of its coefficients whose powers are averaged."""

    shape: tuple[int, ...]
    matrices: Array  # (3, longest, longest): for each axis, a row of unit norm for each coefficient
    groups: Array  # of each coefficient, in C order
    sizes: Array  # the number of coefficients in each group


class Cells(NamedTuple):
    """Each array's first axis is the row of the stack, and its last the cell."""

    power: Array  # (rows, groups, cells): the mean square of each group of coefficients
    mean: Array
    least: Array
    greatest: Array
    variance: Array
    skewness: Array  # its size
    missing: Array  # the share of the cell's samples that are gaps
    clear: Array  # whether it varies, and lies outside constant patches
    complete: Array  # whether it varies, and has no gaps or, where such cells are rare, the fewest
    sizes: Array  # of the groups
    independent: float  # cells that overlap count for less than 1 each


class Score(NamedTuple):
    """A logistic score, which says what share of a measured power is taken for noise."""

    weights: Array  # ending with the constant
    features: Array  # (rows, features). Most are logs of ratios of power, cut off where more would say nothing new.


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
    """Subtract each cell's mean, and write its MOMENTS."""
    # The first sample is taken from all, so that a large offset costs no digits and a constant gives zeros.
    origin = least = greatest = load(cells, 0, LANES)
    first = second = third = zero = splat(cells.dtype.type(0), LANES)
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
    store(moments, 4 * LANES, where(second > zero, magnitude(third) / (second * sqrt(second * share)), zero))


@kernel
def cell_powers(values: Array, starts: Array, offsets: Array, basis: Basis, power: Array, out: Array, at: int) -> None:
    """Summarise the cells of each row of flat `values`, in power[row, group, at:] and out[moment, row, at:].

    A cell's samples lie at its start plus `offsets`.
    """
    rows, groups, width = power.shape
    matrices = basis.matrices.astype(values.dtype)
    cells = np.empty(offsets.size * LANES, values.dtype)
    spare = np.empty(offsets.size * LANES, values.dtype)
    sums = np.empty(groups * LANES, values.dtype)
    moments = np.empty(MOMENTS * LANES, values.dtype)
    for row in range(rows):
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
            for axis, side in enumerate(basis.shape):
                stride //= side
                if side > 1:
                    _transform_axis(cells, matrices[axis], side, stride, spare)
                    cells, spare = spare, cells

            for i in range(offsets.size):
                coefficient = load(cells, i * LANES, LANES)
                place = basis.groups[i] * LANES
                store(sums, place, muladd(coefficient, coefficient, load(sums, place, LANES)))
            for group in range(groups):
                square = load(sums, group * LANES, LANES) * values.dtype.type(1 / max(basis.sizes[group], 1))
                store_some(power, (row * groups + group) * width + at + first, square, count)
            for moment in range(MOMENTS):
                store_some(out, (moment * rows + row) * width + at + first, load(moments, moment * LANES, LANES), count)


@helper
def ramp(values: Any, zero: float, one: float) -> Any:
    """Return 0 at `zero` and 1 at `one`, straight between them and level beyond. NaN gives 0.

    It stands wherever a test would, so that no small change in the data makes a large one in the result.
    """
    return np.fmin(np.fmax((values - zero) / (one - zero), 0.0), 1.0)


@helper
def clip(value: float, least: float, greatest: float) -> float:
    return least if value < least else greatest if value > greatest else value


@leaf_helper
def count_under(keys: Array, limit: int) -> int:
    count = np.int32(0)
    for i in range(keys.size):
        count = np.int32(count + (keys[i] < np.uint32(limit)))
    return int(count)


@helper
def quantile(powers: Array, share: float) -> float:
    """Return a quantile of the finite float32 powers. It is built a bit at a time, since counting runs on vectors."""
    keys = powers.view(np.uint32)
    count = count_under(keys, INFINITE_BITS)
    found = 0
    for bit in range(30, -1, -1):
        if count_under(keys, found | 1 << bit) <= int(share * count):
            found |= 1 << bit
    return float(np.uint32(found).view(np.float32)) if count else np.nan


@helper
def only(powers: Array, chosen: Array) -> Array:
    """Return the powers in float32, with NaN for those that are not chosen."""
    kept = np.empty(powers.size, np.float32)
    for i in range(powers.size):
        kept[i] = powers[i] if chosen[i] else np.nan
    return kept


@leaf_helper
def average(values: Array, weights: Array) -> float:
    total = weight = 0.0
    for i in range(values.size):
        total += values[i] * weights[i] if weights[i] else 0.0
        weight += weights[i]
    return total / weight


@helper
def covariance(first: Array, second: Array, weights: Array) -> float:
    return average((first - average(first, weights)) * (second - average(second, weights)), weights)


@helper
def gappiness(missing: Array) -> float:
    """Return the share of gaps, in units of MOST_MISSING and up to 1. Cells within a long gap have none."""
    return min(float((missing * (missing < 1)).mean()) / MOST_MISSING, 1.0)


@helper
def share_of(score: Score, row: int) -> float:
    """Return the share that a row's features give. It is 0 if one of them could not be measured."""
    logit = score.weights[-1]
    for i in range(score.features.shape[1]):
        logit += score.weights[i] * score.features[row, i]
    return float(ramp(1 / (1 + math.exp(-logit)), MARGIN, 1 - MARGIN))
