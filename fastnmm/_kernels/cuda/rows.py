"""The searches of many short vectors, as `cpu.searches` describes them. A block of threads takes each row.

It sorts the row's magnitudes in shared memory, unless they are too many and CuPy has to. Then it *finishes* the search:
every thread calls a function of the sorted magnitudes, their sigmas if any, their number and the row's parameters.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Constants, Kernel
from fastnmm._kernels.cuda import loops, runtime
from fastnmm._kernels.cuda.collective import WARP, block_min, block_sum, sum_before
from fastnmm._kernels.cuda.loops import Operands, Reader
from fastnmm._kernels.cuda.runtime import THREADS, cuda, launch_blocks
from fastnmm._kernels.formulas.primitives import magnitude
from fastnmm._kernels.formulas.searches import LEAST_NORMAL, midpoint, sweep, threshold_and_sure, unit_for, variance_of
from fastnmm._types import Array

Finish = Callable[[Array, Array, int, Any], tuple[float, ...]]

OWN = 8  # values that each thread sorts
RESIDENT_THREADS = 1280  # on a multiprocessor, which leaves each 48 registers; some work while others wait at barriers
LONGEST_IN_SHARED = 2048  # which take 40 kB
# CuPy sorts so many values at a time, or one in so many of them, since it needs several times their memory.
SORTED_AT_ONCE = 1 << 21
PIECES = 64


def _best_threshold(ordered: Array, sigmas: Array, n: int, parameters: tuple[float, float]) -> tuple[float, float]:
    """Squares that overflow spoil only the excess at larger values, none of which could win."""
    sigma, max_threshold = parameters  # the largest, if each has its own
    unit = unit_for(sigma)
    each = int(np.uint32(n + cuda.blockDim.x - 1) // np.uint32(cuda.blockDim.x))  # a 64-bit division is slow
    start, stop = min(cuda.threadIdx.x * each, n), min((cuda.threadIdx.x + 1) * each, n)
    height = variances = 0.0
    end = start
    for i in range(start, stop):
        variance = variance_of(sigmas, i, sigma, unit)
        variances += variance
        if ordered[i] <= max_threshold:
            height += (ordered[i] * unit) * (ordered[i] * unit) - 2 * variance
            end = i + 1
    excess, winner = sweep(ordered, sigmas, sigma, start, end, float(n - start), sum_before(height), unit)
    variances = block_sum(variances) if sigmas.size else n * variance_of(sigmas, 0, sigma, unit)
    least = block_min(excess)
    return threshold_and_sure(least, block_min(winner if excess == least else math.inf), variances, unit)


def _median(ordered: Array, sigmas: Array, n: int, parameters: tuple[()]) -> tuple[float]:
    return (midpoint(ordered[(n - 1) // 2], ordered[n // 2]),)


def _step_up(ordered: Array, sigmas: Array, n: int, parameters: tuple[float, Array]) -> tuple[float]:
    sigma, cut_offs = parameters
    least = sigma * cut_offs[n - 1]
    for j in range(cuda.threadIdx.x, n, cuda.blockDim.x):
        if ordered[j] >= sigma * cut_offs[j]:
            least = min(least, sigma * cut_offs[j])
    return (block_min(least),)


def _write(found: tuple[float, ...], row: int, results: Array) -> None:
    if cuda.threadIdx.x == 0:
        for column in range(len(found)):
            results[row, column] = found[column]


@functools.cache
def _short_rows_kernel(finish: Finish, read: Reader, length: int) -> Kernel:
    def search_short_rows(z: Array, operands: Operands, constants: Constants, results: Array) -> None:
        """Sort a row by dealing it into `length` bins, and ranking each value among the few in its bin."""
        ends = cuda.shared.array(length, np.int32)
        dealt = cuda.shared.array(length, np.float64)
        ordered = cuda.shared.array(length, np.float64)
        sizes = cuda.local.array(OWN, np.float64)
        bins = cuda.local.array(OWN, np.int32)
        places = cuda.local.array(OWN, np.int32)
        row, n = cuda.blockIdx.x, z.shape[1]

        mean = 0.0
        for k in range(OWN):
            i = cuda.threadIdx.x + k * cuda.blockDim.x
            ends[i] = 0
            sizes[k] = abs(np.float64(z[row, i])) if i < n else 0.0
            mean += sizes[k] * (0.5 / length)  # or rather a share of it, which cannot overflow
        mean = block_sum(mean)
        if not mean < math.inf:
            _write((math.nan,), row, results)
            return

        # size / (size + mean) rises with the size, and spreads most data evenly between 0 and 1.
        per_mean = n * (0.5 / length) / max(mean, LEAST_NORMAL)
        for k in range(OWN):
            if cuda.threadIdx.x + k * cuda.blockDim.x < n:
                bins[k] = length - 1 - int(np.float32(length - 1) / np.float32(1 + sizes[k] * per_mean))
                places[k] = cuda.atomic.add(ends, bins[k], 1)
        cuda.syncthreads()

        own_total = 0
        for k in range(OWN):
            own_total += ends[OWN * cuda.threadIdx.x + k]
        end = int(sum_before(float(own_total)))
        for k in range(OWN):
            end += ends[OWN * cuda.threadIdx.x + k]
            ends[OWN * cuda.threadIdx.x + k] = end
        cuda.syncthreads()

        for k in range(OWN):
            if cuda.threadIdx.x + k * cuda.blockDim.x < n:
                places[k] = ends[bins[k]] - 1 - places[k]
                dealt[places[k]] = sizes[k]
        cuda.syncthreads()

        for k in range(OWN):
            if cuda.threadIdx.x + k * cuda.blockDim.x < n:
                rank = start = ends[bins[k] - 1] if bins[k] else 0
                for j in range(start, ends[bins[k]]):
                    rank += (dealt[j] < sizes[k]) | ((dealt[j] == sizes[k]) & (j < places[k]))
                ordered[rank] = sizes[k]
        cuda.syncthreads()
        _write(finish(ordered, ordered[:0], n, read(operands, row) + constants), row, results)

    search_short_rows.blocks_at_once = RESIDENT_THREADS * OWN // max(length, 512)  # type: ignore[attr-defined]
    return search_short_rows


@functools.cache
def _sorted_rows_kernel(finish: Finish, read: Reader) -> Kernel:
    def search_sorted_rows(
        ordered: Array, sigmas: Array, first_row: int, operands: Operands, constants: Constants, results: Array
    ) -> None:
        own, n = cuda.blockIdx.x, ordered.shape[1]
        row = first_row + own
        if ordered[own, n - 1] < math.inf:  # NaN sorts last
            _write(finish(ordered[own], sigmas[own], n, read(operands, row) + constants), row, results)
        else:
            _write((math.nan,), row, results)

    return search_sorted_rows


def _search(
    finish: Finish, z: Array, operands: Operands, constants: Constants, results: Array, sigmas: Array | None = None
) -> None:
    cupy = runtime.cupy()
    rows, n = z.shape
    read, operands = loops.served(operands, rows)
    if n <= LONGEST_IN_SHARED and sigmas is None:
        length = max(1 << (n - 1).bit_length(), OWN * WARP)
        kernel = _short_rows_kernel(finish, read, length)
        launch_blocks(kernel, (rows,), (length // OWN,), z, operands, constants, results)
        return

    step = max(max(SORTED_AT_ONCE, z.size // PIECES) // n, 1)
    for first in range(0, rows, step):
        piece = z[first : first + step]
        ordered = cupy.empty(piece.shape)
        loops.map_block(magnitude, piece, (), (), ordered)
        if sigmas is None:
            ordered.sort(axis=1)
            beside = ordered[:, :0]
        else:
            order = ordered.argsort(axis=1)
            ordered, beside = (cupy.take_along_axis(part, order, 1) for part in (ordered, sigmas[first : first + step]))
        threads = THREADS if n > OWN * THREADS else WARP
        kernel = _sorted_rows_kernel(finish, read)
        launch_blocks(kernel, (len(ordered),), (threads,), ordered, beside, first, operands, constants, results)


def best_thresholds(z: Array, operands: Operands, results: Array, team: object = None) -> None:
    _search(_best_threshold, z, operands[:2], (), results, *operands[2:])


best_weighted_thresholds = best_thresholds


def medians(z: Array, operands: Operands, results: Array, team: object = None) -> None:
    _search(_median, z, (), (), results)


def step_ups(z: Array, operands: Operands, results: Array, team: object = None) -> None:
    sigma, cut_offs = operands
    _search(_step_up, z, (sigma,), (runtime.cupy().asarray(cut_offs),), results)
