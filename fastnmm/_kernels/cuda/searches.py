"""The passes of the exact searches, as `cpu.searches` describes them. Each is one launch a block, and one read.

Sums by bin are integers and the others are compensated, so none depends on the order in which threads come.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Constants, Kernel
from fastnmm._kernels.cuda import runtime
from fastnmm._kernels.cuda.collective import block_max, block_min, block_sum, compensated_block_sum
from fastnmm._kernels.cuda.loops import IN_FLIGHT, load_ahead
from fastnmm._kernels.cuda.rows import best_thresholds, best_weighted_thresholds, medians, step_ups
from fastnmm._kernels.cuda.runtime import THREADS, cuda, launch_blocks
from fastnmm._kernels.formulas import searches as columns
from fastnmm._kernels.formulas.elementary import add_compensated
from fastnmm._kernels.formulas.primitives import product
from fastnmm._kernels.formulas.searches import COUNT, SQUARES, VARIANCES, Bins, Pairs, Window, bin_of, to_bits
from fastnmm._types import Array, Floats, Integers, Team

__all__ = ["best_thresholds", "best_weighted_thresholds", "medians", "step_ups"]

# These fill the 48 kB of shared memory that a block of threads may have. Up to twice the bins that are wanted are laid.
SHARED_BINS = 12_000
SHARED_SUMS = 2400
MOST_COUNTED_BINS = SHARED_BINS // 2 - 1
MOST_WEIGHED_BINS = SHARED_SUMS // 2 - 1

SHARE = 1 << 14  # elements that are worth a block of threads, which has bins to clear and to merge
BLOCKS_A_MULTIPROCESSOR = 6  # whether one, two or three fit at a time, they finish together
BINNING_THREADS = 512
GATHERED = 2 * IN_FLIGHT * THREADS  # values that a block of threads keeps before it takes room for them

LARGEST_SUM = 2.0**62  # of the integers that stand for squares or variances
GREATEST_VARIANCE = 64.0  # in the `unit_for` the largest sigma


def _grid(size: int) -> tuple[int]:
    return (min(-(-size // SHARE), BLOCKS_A_MULTIPROCESSOR * runtime.multiprocessors()),)


def _tiles() -> tuple[int, int]:
    """Return the first index that this block of threads takes, and the step to its next."""
    tile = np.int64(IN_FLIGHT * cuda.blockDim.x)
    return cuda.blockIdx.x * tile, cuda.gridDim.x * tile


def _even_bin(size: float, constants: tuple[float, float, int]) -> int:
    origin, scale, bins = constants
    place = size * scale - origin
    return int(place) if place < bins else -1


def _bin_by_bits(size: float, constants: tuple[int, int, int]) -> int:
    origin, shift, bins = constants
    place = (to_bits(size) - origin) >> shift
    return place if place < bins else -1


def _bin_below_edge(size: float, constants: tuple[Array]) -> int:
    (edges,) = constants
    if size < edges[0]:
        return 0
    return bin_of(edges, size) if size < edges[edges.size - 1] else -1


@functools.cache
def _count_kernel(choose_bin: Callable[[float, Any], int]) -> Kernel:
    def count_block(z: Array, constants: Constants, busy: int, counts: Array) -> None:
        """Count the SHARED_BINS bins from `busy` on in shared memory, whose atomics are far quicker."""
        own = cuda.shared.array(SHARED_BINS, np.uint32)
        for j in range(cuda.threadIdx.x, SHARED_BINS, cuda.blockDim.x):
            own[j] = 0
        cuda.syncthreads()

        in_first_bin = 0  # which may hold most of the values, as when they are zeros
        start, step = _tiles()
        for first in range(start + cuda.threadIdx.x, z.size, step):
            values = load_ahead(z, first, z.size)
            for k in range(IN_FLIGHT):
                if first + k * cuda.blockDim.x < z.size:
                    size = abs(np.float64(values[k]))
                    j = choose_bin(size, constants) if size < math.inf else counts.size - 1
                    if j <= 0:
                        in_first_bin += j == 0
                    elif busy <= j < busy + SHARED_BINS:
                        cuda.atomic.add(own, np.uint32(j - busy), 1)
                    else:
                        cuda.atomic.add(counts, j, 1)

        block_total = block_sum(np.float64(in_first_bin))
        if cuda.threadIdx.x == 0:
            cuda.atomic.add(counts, 0, np.uint64(block_total))
        for j in range(cuda.threadIdx.x, SHARED_BINS, cuda.blockDim.x):
            if own[j]:
                cuda.atomic.add(counts, busy + j, np.uint64(own[j]))

    return count_block


RULES: dict[str, Callable[..., int]] = {"evenly": _even_bin, "by_bits": _bin_by_bits, "below_edges": _bin_below_edge}


def count(pairs: Pairs, rule: str, constants: Constants, bins: int, team: Team) -> Integers:
    busy = max(bins - SHARED_BINS, 0) // 2 if rule == "by_bits" else 0  # most data lies near 1
    counts = runtime.cupy().zeros(bins + 1, np.uint64)
    for z, _ in pairs:
        launch_blocks(_count_kernel(RULES[rule]), _grid(z.size), (BINNING_THREADS,), z, constants, busy, counts)
    return np.asarray(counts.get()).view(np.int64)


def _variance(sigmas: Array, index: int, unit: float) -> float:
    sigma = np.float64(sigmas[index]) * unit
    return product(sigma, sigma)


def _write_sum(high: float, low: float, column: int, table: Array) -> None:
    high, low = compensated_block_sum(high, low)
    if cuda.threadIdx.x == 0:
        table[cuda.blockIdx.x, column] = high
        table[cuda.blockIdx.x, columns.ERRORS + column] = low


def _store_gathered(gathered: Array, counters: Array, kept: Array, taken: Array) -> None:
    """Move a block's values to the room that it takes for them. `counters` has how many, and then where they go."""
    count = np.int64(counters[0])
    if cuda.threadIdx.x == 0:
        counters[1] = cuda.atomic.add(taken, 0, np.uint32(count))
    cuda.syncthreads()
    place = np.int64(counters[1])
    for j in range(cuda.threadIdx.x, min(count, kept.shape[1] - place), cuda.blockDim.x):
        for row in range(kept.shape[0]):
            kept[row, place + j] = gathered[row, j]
    if cuda.threadIdx.x == 0:
        counters[0] = 0
    cuda.syncthreads()


@functools.cache
def _sift_kernel(is_weighted: bool) -> Kernel:
    rows = 1 + is_weighted

    def sift_block(
        z: Array, sigmas: Array, low: float, high: float, unit: float, table: Array, kept: Array, taken: Array
    ) -> None:
        gathered = cuda.shared.array((rows, GATHERED), np.float64)
        counters = cuda.shared.array(2, np.uint32)
        counters[0] = 0
        cuda.syncthreads()

        below = inside = 0
        least, greatest = math.inf, 0.0
        squares = variances = all_variances = inside_variances = 0.0, 0.0
        start, step = _tiles()
        for tile in range(start, z.size, step):
            first = tile + cuda.threadIdx.x
            values = load_ahead(z, min(first, z.size - 1), z.size)
            place = 0
            for k in range(IN_FLIGHT):
                i = first + k * cuda.blockDim.x
                if i >= z.size:
                    continue
                size = abs(np.float64(values[k]))
                variance = _variance(sigmas, i, unit) if is_weighted else 0.0
                if is_weighted:
                    all_variances = add_compensated(all_variances[0], all_variances[1], variance)
                if size < low:
                    below += 1
                    squares = add_compensated(squares[0], squares[1], product(size * unit, size * unit))
                    if is_weighted:
                        variances = add_compensated(variances[0], variances[1], variance)
                elif size < high:
                    inside += 1
                    least, greatest = min(least, size), max(greatest, size)
                    if is_weighted:
                        inside_variances = add_compensated(inside_variances[0], inside_variances[1], variance)
                    if kept.size:
                        place = int(cuda.atomic.add(counters, 0, 1))
                        gathered[0, place] = size
                        if is_weighted:
                            gathered[rows - 1, place] = sigmas[i]
            if cuda.syncthreads_or(np.int32(place >= GATHERED // 2)):  # the next tile might not fit
                _store_gathered(gathered, counters, kept, taken)
        _store_gathered(gathered, counters, kept, taken)

        _write_sum(squares[0], squares[1], SQUARES, table)
        if is_weighted:
            _write_sum(variances[0], variances[1], VARIANCES, table)
            _write_sum(all_variances[0], all_variances[1], columns.ALL_VARIANCES, table)
            _write_sum(inside_variances[0], inside_variances[1], columns.INSIDE_VARIANCES, table)
        figures = block_sum(float(below)), block_sum(float(inside)), block_min(least), block_max(greatest)
        if cuda.threadIdx.x == 0:
            row = table[cuda.blockIdx.x]
            row[COUNT], row[columns.INSIDE], row[columns.LEAST], row[columns.GREATEST] = figures

    return sift_block


def sift(pairs: Pairs, window: Window, room: tuple[int, int], team: Team) -> tuple[Floats, Array]:
    cupy = runtime.cupy()
    kept = cupy.empty(room)
    taken = cupy.zeros(1, np.uint32)
    tables = []
    for z, sigmas in pairs:
        grid = _grid(z.size)
        table = cupy.zeros((*grid, columns.SIFTED_COLUMNS))
        kernel = _sift_kernel(sigmas.size > 0)
        launch_blocks(kernel, grid, (THREADS,), z, sigmas if sigmas.size else z, *window, table, kept, taken)
        tables.append(table)
    return np.asarray((cupy.concatenate(tables) if len(tables) > 1 else tables[0]).get()), kept


def _weigh_block(
    z: Array, sigmas: Array, low: float, high: float, bins: Bins, unit: float, scales: Constants, table: Array
) -> None:
    """Add each pair to its bin's row, as integers. Two more rows take what is below, and what is not finite."""
    counts = cuda.shared.array(SHARED_SUMS, np.uint32)
    sums = cuda.shared.array((2, SHARED_SUMS), np.uint64)
    for j in range(cuda.threadIdx.x, SHARED_SUMS, cuda.blockDim.x):
        counts[j] = sums[0, j] = sums[1, j] = 0
    cuda.syncthreads()

    origin, width, count = bins
    scale = 1 / width
    below = squares_below = variances_below = np.uint64(0)
    start, step = _tiles()
    for first in range(start + cuda.threadIdx.x, z.size, step):
        values = load_ahead(z, first, z.size)
        for k in range(IN_FLIGHT):
            i = first + k * cuda.blockDim.x
            size = abs(np.float64(values[k]))
            if not size < math.inf:
                table[count + 1, COUNT] = 1
            if i >= z.size or not size < high:
                continue
            square = np.uint64((size * unit) * (size * unit) * scales[0])
            variance = np.uint64(_variance(sigmas, i, unit) * scales[1] if sigmas.size else 0.0)
            if size < low:
                below += np.uint64(1)
                squares_below += square
                variances_below += variance
            else:
                j = int(size * scale - origin)
                cuda.atomic.add(counts, j, 1)
                cuda.atomic.add(sums, (0, j), square)
                cuda.atomic.add(sums, (1, j), variance)
    if below:
        cuda.atomic.add(counts, count, np.uint32(below))
        cuda.atomic.add(sums, (0, count), squares_below)
        cuda.atomic.add(sums, (1, count), variances_below)
    cuda.syncthreads()

    for j in range(cuda.threadIdx.x, count + 1, cuda.blockDim.x):
        if counts[j]:
            cuda.atomic.add(table, (j, COUNT), np.uint64(counts[j]))
            cuda.atomic.add(table, (j, SQUARES), sums[0, j])
            cuda.atomic.add(table, (j, VARIANCES), sums[1, j])


def weigh(pairs: Pairs, size: int, window: Window, bins: Bins, team: Team) -> tuple[Floats, float]:
    low, high, unit = window
    origin, width, count = bins
    greatest_square = max((origin + count) * (width * unit), 2.0**-400) ** 2
    scales = LARGEST_SUM / size / greatest_square, LARGEST_SUM / size / GREATEST_VARIANCE
    table = runtime.cupy().zeros((count + 2, columns.SUMS), np.uint64)
    for z, sigmas in pairs:
        arguments = z, sigmas if sigmas.size else z[:0], low, high, bins, unit, scales, table
        launch_blocks(_weigh_block, _grid(z.size), (BINNING_THREADS,), *arguments)

    sums = table.get() / (1, *scales, 1)
    rounding = size / scales[0] + 2 * size / scales[1]  # each term has been rounded down to a whole number
    return sums[:-1], math.nan if sums[-1, COUNT] else rounding
