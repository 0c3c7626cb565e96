"""Draws, their maxima, and sums over simulated replicates. Each thread runs one generator of the stream."""

import functools
import math
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Formula, Kernel
from fastnmm._kernels.cuda import loops, runtime
from fastnmm._kernels.cuda.loops import Operands, Reader
from fastnmm._kernels.cuda.runtime import cuda, launch
from fastnmm._kernels.formulas.generator import BLOCK, FIRST_COUNT, LANES, Word, seeded, sfc64
from fastnmm._kernels.formulas.primitives import product
from fastnmm._kernels.formulas.quantile import height_of, may_win, quantile
from fastnmm._kernels.formulas.shrinkage import squared_deviation
from fastnmm._types import Array, Floats

State = tuple[Word, Word, Word, Word]


def _generators(start: int, size: int) -> int:
    """Return how many generators make the draws from `start` on."""
    return -(-(start % BLOCK + size) // BLOCK) * LANES


def _step(state: State) -> tuple[State, Word]:
    a, b, c, count = state
    a, b, c, word = sfc64(a, b, c, count)
    return (a, b, c, count + Word(1)), word


def _seek(key: Array, start: int, size: int) -> tuple[State, int, int]:
    """Return this thread's state at its first draw, that draw's index among the `size`, and where its draws stop."""
    thread = cuda.grid(1)
    block_start = thread // LANES * BLOCK - start % BLOCK
    index = block_start + thread % LANES
    a, b, c = seeded(key, Word(start // BLOCK * LANES + thread))
    state = a, b, c, FIRST_COUNT
    while index < 0:
        state, _ = _step(state)
        index += LANES
    return state, index, min(block_start + BLOCK, size)


def _write_normals(key: Array, start: int, sigma: float, table: Array, out: Array) -> None:
    state, first, stop = _seek(key, start, out.size)
    for index in range(first, stop, LANES):
        state, word = _step(state)
        out[index] = sigma * quantile(word, table)


def normals(key: Array, start: int, sigma: float, table: Array, out: Array) -> None:
    """Fill a flat array with sigma times the draws from `start` on."""
    launch(_write_normals, _generators(start, out.size), key, start, sigma, table, out)


def _raise_maxima(key: Array, start: int, n: int, absolute: bool, table: Array, heights: Array, peaks: Array) -> None:
    state, index, stop = _seek(key, start, n * peaks.size)
    while index < stop:
        run = index // n
        end = min((run + 1) * n, stop)
        # Starting from what other threads have found so far saves work, and cannot change the maximum.
        greatest = heights[run]
        peak = -math.inf
        while index < end:
            state, word = _step(state)
            height = height_of(word, absolute)
            if may_win(height, greatest):
                greatest = max(greatest, height)
                draw = quantile(word, table)
                peak = max(peak, abs(draw) if absolute else draw)
            index += LANES
        if peak > -math.inf:
            cuda.atomic.max(heights, run, greatest)
            cuda.atomic.max(peaks, run, peak)


def maxima(key: Array, start: int, n: int, absolute: bool, table: Array, out: Array) -> None:
    """Write the maximum of each of `out.size` consecutive runs of n draws to `out`, on the host."""
    cupy = runtime.cupy()
    peaks = cupy.full(out.size, -math.inf)
    heights = cupy.zeros(out.size, np.int64)
    launch(_raise_maxima, _generators(start, n * out.size), key, start, n, absolute, table, heights, peaks)
    out[...] = peaks.get()


@functools.cache
def _replicate_kernel(formula: Formula, read: Reader, scored: bool) -> Kernel:
    def add_replicates(
        key: Array, table: Array, mu: Array, sigma: float, start: int, operands: Operands, sums: Array
    ) -> None:
        n = mu.size
        state, index, stop = _seek(key, start, n * sums.shape[0])
        while index < stop:
            replicate = index // n
            first = replicate * n
            values = read(operands, replicate)
            terms = 0.0
            while index < min(first + n, stop):
                state, word = _step(state)
                term = formula(product(sigma, quantile(word, table)) + mu[index - first], *values)
                terms += squared_deviation(term, mu[index - first], 1.0) if scored else term
                index += LANES
            # Each generator that a replicate draws on has a place of its own, so no sum depends on timing.
            sums[replicate, cuda.grid(1) - (start % BLOCK + first) // BLOCK * LANES] = terms

    return add_replicates


def replicate_sums(
    replicates: Any, count: int, formula: Formula, *operands: float | Floats, scored: bool = False
) -> Floats:
    """Return the sum of a formula over each of so many replicates, which are drawn as it goes and never stored.

    An operand is a number, or has one for each replicate. If `scored`, the formula is an estimate, and its squared
    errors are added.
    """
    key, table, mu, sigma, first = replicates
    start = first * mu.size
    read, served = loops.served(operands, count)
    sums = runtime.cupy().zeros((count, _generators(BLOCK - 1, mu.size)))
    kernel = _replicate_kernel(formula, read, scored)
    launch(kernel, _generators(start, count * mu.size), key, table, mu, sigma, start, served, sums)
    return np.asarray(sums.sum(axis=1).get())
