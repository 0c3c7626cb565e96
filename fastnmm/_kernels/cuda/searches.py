"""The passes of the exact searches, over the magnitudes of a flat block. What they return is on the host."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Constants, Formula, Kernel
from fastnmm._kernels.cuda import loops, runtime
from fastnmm._kernels.cuda.loops import IN_FLIGHT, SEGMENT, Operands, Reader, block_sum, load_ahead
from fastnmm._kernels.cuda.runtime import THREADS, cuda, launch
from fastnmm._kernels.formulas.searches import to_bits
from fastnmm._kernels.formulas.shrinkage import squared_deviation
from fastnmm._types import Array, Floats, Integers

SHARED_BINS = 12_000  # of 32 bits, which fill the 48 kB of shared memory that a block may have
COUNTED = 1 << 19  # elements that one block of threads counts: many more than it has bins to clear and to merge
AT_ONCE = 1 << 21  # elements that are kept or sorted at a time, which bounds the memory


def _even_bin(size: float, scale: float, bins: int, not_finite: int) -> int:
    return int(min(size * scale, bins)) if size < math.inf else not_finite


def _bin_by_bits(size: float, shift: int) -> int:
    return to_bits(size) >> shift


@functools.cache
def _count_kernel(bin_of: Formula) -> Kernel:
    def count_block(z: Array, constants: Constants, busy: int, counts: Array) -> None:
        """Count the SHARED_BINS bins from `busy` on in shared memory, whose atomics are far quicker."""
        start = cuda.blockIdx.x * COUNTED
        stop = min(start + COUNTED, z.size)
        if start >= stop:
            return
        own = cuda.shared.array(SHARED_BINS, np.uint32)
        for j in range(cuda.threadIdx.x, SHARED_BINS, cuda.blockDim.x):
            own[j] = 0
        cuda.syncthreads()

        for first in range(start + cuda.threadIdx.x, stop, IN_FLIGHT * cuda.blockDim.x):
            values = load_ahead(z, first, stop)
            for k in range(IN_FLIGHT):
                if first + k * cuda.blockDim.x < stop:
                    j = bin_of(abs(np.float64(values[k])), *constants)
                    if busy <= j < busy + SHARED_BINS:
                        cuda.atomic.add(own, j - busy, 1)
                    else:
                        cuda.atomic.add(counts, j, 1)
        cuda.syncthreads()

        for j in range(cuda.threadIdx.x, SHARED_BINS, cuda.blockDim.x):
            if own[j]:
                cuda.atomic.add(counts, busy + j, np.uint64(own[j]))

    return count_block


def _count(bin_of: Formula, z: Array, constants: Constants, busy: int, length: int) -> Integers:
    counts = runtime.cupy().zeros(length, np.uint64)
    launch(_count_kernel(bin_of), -(-z.size // COUNTED) * THREADS, z, constants, busy, counts)
    return np.asarray(counts.get(), np.int64)


def count_evenly(z: Array, width: float, bins: int, length: int) -> Integers:
    """Return `length` counts: of the bins from 0, then of what lies beyond them, and last of what is not finite."""
    return _count(_even_bin, z, (1 / width, bins, length - 1), 0, length)


def count_by_bits(z: Array, shift: int) -> Integers:
    """Return the counts of magnitudes by their bits above `shift`."""
    length = 1 << (63 - shift)
    return _count(_bin_by_bits, z, (shift,), max(length - SHARED_BINS, 0) // 2, length)


def _sift(z: Array, low: float, high: float, unit: float, below: Array, inside: Array, found: Array) -> None:
    segment = cuda.blockIdx.x
    if segment >= below.shape[1]:
        return
    stop = min((segment + 1) * SEGMENT, z.size)
    count = squares = 0.0
    for first in range(segment * SEGMENT + cuda.threadIdx.x, stop, IN_FLIGHT * cuda.blockDim.x):
        values = load_ahead(z, first, stop)
        for k in range(IN_FLIGHT):
            i = first + k * cuda.blockDim.x
            if i < stop:
                size = abs(np.float64(values[k]))
                count += 1.0 if size < low else 0.0
                squares += squared_deviation(size, 0.0, unit if size < low else 0.0)  # NaN unless it is finite
                if low <= size < high:
                    place = np.int64(cuda.atomic.add(found, 0, 1))
                    if place < inside.size:
                        inside[place] = i
    count = block_sum(count)
    squares = block_sum(squares)
    if cuda.threadIdx.x == 0:
        below[0, segment] = count
        below[1, segment] = squares


class Sifted(NamedTuple):
    """What a part of a block holds: the count and the sum of squares below a window, and the indices within it."""

    below: float
    squares: float  # NaN unless all values are finite
    inside: Array  # on the GPU


def sift(z: Array, low: float, high: float, unit: float, offset: int = 0) -> Iterator[Sifted]:
    """Yield what lies below and within [low, high): for the whole block, or in parts if much lies within."""
    cupy = runtime.cupy()
    below = cupy.empty((2, -(-z.size // SEGMENT)))
    inside = cupy.empty(min(z.size, AT_ONCE), np.int64)
    found = cupy.zeros(1, np.uint64)
    launch(_sift, below.shape[1] * THREADS, z, float(low), float(high), float(unit), below, inside, found)

    size = int(found[0])
    if size <= inside.size:
        count, squares = below.sum(axis=1).get()
        yield Sifted(count, squares, cupy.sort(inside[:size]) + offset)  # threads take places in no fixed order
    else:
        for start in range(0, z.size, AT_ONCE):
            yield from sift(z[start : start + AT_ONCE], low, high, unit, start)


def magnitudes(z: Array) -> Array:
    return abs(z).astype(np.float64, copy=False)


def _variance_below(z: float, sigma: float, low: float, unit: float) -> float:
    return squared_deviation(sigma, 0.0, unit) if abs(z) < low else 0.0


def variance_below(z: Array, sigmas: Array, low: float, unit: float) -> float:
    """Return the sum of the variances, in `unit`s, of the magnitudes below `low`."""
    return float(loops.row_sums(_variance_below, z[None], (sigmas,), (float(low), float(unit)))[0])


def weigh(z: Array, sigmas: Array, edges: Floats, unit: float) -> Iterator[tuple[Floats, float, float]]:
    """Yield, for each part of a block, its sums below each edge and the extent of its magnitudes between the edges.

    The sums are rows of counts, squares and variances, each since the edge before. The greatest magnitude is NaN unless
    all are finite. Sorting brings a bin's terms together, so that they are added in a fixed order.
    """
    cupy = runtime.cupy()
    for start in range(0, z.size, AT_ONCE):
        sizes = magnitudes(z[start : start + AT_ONCE])
        order = sizes.argsort()
        pairs = sizes[order], sigmas[start : start + AT_ONCE][order]
        starts = cupy.searchsorted(pairs[0], cupy.asarray(np.append(0.0, edges)))
        squares = [loops.segment_sums(squared_deviation, values, (0.0, float(unit)), (), starts) for values in pairs]

        inside = pairs[0][int(starts[1]) : int(starts[-1])]
        least, greatest = (float(inside[0]), float(inside[-1])) if inside.size else (math.inf, 0.0)
        sums = cupy.stack([cupy.diff(starts), *squares], axis=1).get()
        yield sums, least, greatest if float(pairs[0][-1]) < math.inf else math.nan


@functools.cache
def _rows_kernel(formula: Formula, read: Reader) -> Kernel:
    def search_rows(ordered: Array, operands: Operands, constants: Constants, results: Array) -> None:
        row = cuda.grid(1)
        if row < results.shape[0]:
            found = formula(ordered[row], *read(operands, row), *constants)
            for column in range(len(found)):
                results[row, column] = found[column]

    return search_rows


def search_rows(
    formula: Formula,
    z: Array,
    operands: Operands,
    results: Array,
    constants: Constants = (),
    sigmas: Array | None = None,
) -> None:
    """Write a formula of each row's sorted magnitudes to `results`, on the host. It is NaN unless all are finite.

    With `sigmas`, the formula gets two rows: the magnitudes, and their sigmas.
    """
    cupy = runtime.cupy()
    ordered = magnitudes(z)
    finite = cupy.isfinite(ordered.max(axis=1))
    if sigmas is None:
        ordered.sort(axis=1)
    else:
        order = ordered.argsort(axis=1)
        ordered = cupy.stack([cupy.take_along_axis(values, order, 1) for values in (ordered, sigmas)], axis=1)

    read, operands = loops.served(operands, len(z))
    found = cupy.empty(results.shape)
    launch(_rows_kernel(formula, read), len(z), ordered, operands, constants, found)
    results[...] = np.where(finite.get()[:, None], found.get(), math.nan)
