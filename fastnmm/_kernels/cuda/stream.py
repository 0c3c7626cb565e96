"""Draws and their maxima. Each thread runs one generator of the stream."""

import functools
import math

import numpy as np

from fastnmm._kernels.compiler import Kernel
from fastnmm._kernels.cuda import runtime
from fastnmm._kernels.cuda.runtime import cuda, launch
from fastnmm._kernels.formulas.stream import (
    BLOCK,
    FIRST_COUNT,
    HIGHEST,
    LANES,
    PIECE_BITS,
    ROWS,
    Word,
    cubic,
    height_of,
    may_win,
    quantile,
    seeded,
    sfc64,
    table_row,
    tail_probability,
    with_sign_of,
)
from fastnmm._types import Array

State = tuple[Word, Word, Word, Word]

# What one call of `maxima` should be given. So many draws take a tenth of a second, and then Ctrl-C has its chance.
FEWEST_DRAWS = 1 << 37
MOST_MAXIMA = 1 << 23

DRAWN_AT_ONCE = 1 << 23  # values in a batch that Python then works on

STEPS = BLOCK // LANES  # that each generator takes
UNROLLED = 16  # steps
# The rows of the quantile's table for the five highest octaves, which serve 97% of draws, fit in shared memory.
COLUMNS = 4
BUSY_ROWS = 5 << PIECE_BITS
FIRST_BUSY_ROW = ROWS - BUSY_ROWS

_tables: dict[int, Array] = {}  # by GPU


def resident(table: Array) -> Array:
    """Return the quantile's table on the current GPU, to which it is copied only once."""
    cupy = runtime.cupy()
    device = cupy.cuda.runtime.getDevice()
    if device not in _tables:
        copy = cupy.asarray(table)
        cupy.cuda.get_current_stream().synchronize()  # other streams will read it
        _tables[device] = copy
    return _tables[device]


def generators(start: int, size: int) -> int:
    """Return how many generators make the draws from `start` on."""
    return -(-(start % BLOCK + size) // BLOCK) * LANES


def advance(state: State) -> tuple[State, Word]:
    a, b, c, count = state
    a, b, c, word = sfc64(a, b, c, count)
    return (a, b, c, count + Word(1)), word


def seek(key: Array, start: int, size: int) -> tuple[State, int, int]:
    """Return this thread's state at its first draw, that draw's index among the `size`, and where its draws stop."""
    thread = cuda.grid(1)
    block_start = thread // LANES * BLOCK - start % BLOCK
    index = block_start + thread % LANES
    a, b, c = seeded(key, Word(start // BLOCK * LANES + thread))
    state = a, b, c, FIRST_COUNT
    while index < 0:
        state, _ = advance(state)
        index += LANES
    return state, index, min(block_start + BLOCK, size)


def load_busy_rows(table: Array, busy: Array) -> None:
    """Fill a shared array of shape (COLUMNS, BUSY_ROWS). Every thread of the block must call this."""
    for at in range(cuda.threadIdx.x, COLUMNS * BUSY_ROWS, cuda.blockDim.x):
        busy[at % COLUMNS, at // COLUMNS] = table[FIRST_BUSY_ROW + at // COLUMNS, at % COLUMNS]
    cuda.syncthreads()


def draw(word: Word, table: Array, busy: Array) -> float:
    """Return what `quantile` does, from the rows in shared memory if they serve."""
    p = tail_probability(word)
    row = np.uint32((table_row(p) - Word(FIRST_BUSY_ROW)) & Word(HIGHEST))  # those before wrap round to huge numbers
    if row >= BUSY_ROWS:
        return quantile(word, table)
    return with_sign_of(word, cubic(busy[0, row], busy[1, row], busy[2, row], busy[3, row], p))


def _write_normals(key: Array, start: int, sigma: float, table: Array, out: Array) -> None:
    busy = cuda.shared.array((COLUMNS, BUSY_ROWS), np.float64)
    load_busy_rows(table, busy)
    state, first, stop = seek(key, start, out.size)
    for step in range(np.int32(max(-((first - stop) // LANES), 0))):
        state, word = advance(state)
        out[np.uint64(first + step * LANES)] = sigma * draw(word, table, busy)


def normals(key: Array, start: int, sigma: float, table: Array, out: Array) -> None:
    """Fill a flat array with sigma times the draws from `start` on."""
    launch(_write_normals, generators(start, out.size), tuple(key), start, sigma, resident(table), out)


@functools.cache
def _maxima_kernel(absolute: bool) -> Kernel:
    def greatest_height(state: State) -> int:
        """Return the greatest height of all the words of a generator. Only their top halves are compared."""
        a, b, c, _ = state
        high, low = np.uint32(0), np.uint32(HIGHEST)
        for first in range(0, STEPS, UNROLLED):
            for step in range(UNROLLED):
                a, b, c, word = sfc64(a, b, c, FIRST_COUNT + Word(first + step))
                high = max(high, np.uint32(word >> Word(32)))
                if absolute:
                    low = min(low, np.uint32(word >> Word(32)))
        return int(max(np.int64(high), HIGHEST - np.int64(low)))

    def raise_maxima(key: Array, start: int, n: int, table: Array, heights: Array, peaks: Array) -> None:
        state, index, stop = seek(key, start, n * peaks.size)
        last = index + (STEPS - 1) * LANES
        if last < stop and index // n == last // n:
            # Few generators can hold a run's maximum, and only those go through their words again, below.
            height = greatest_height(state)
            if not may_win(height, heights[index // n]):
                return
            if not may_win(height, cuda.atomic.max(heights, index // n, height)):
                return

        while index < stop:
            run = index // n
            end = min((run + 1) * n, stop)
            # Starting from what other threads have found so far saves work, and cannot change the maximum.
            greatest = heights[run]
            peak = -math.inf
            while index < end:
                state, word = advance(state)
                height = height_of(word, absolute)
                if may_win(height, greatest):
                    greatest = max(greatest, height)
                    value = quantile(word, table)
                    peak = max(peak, abs(value) if absolute else value)
                index += LANES
            if peak > -math.inf:
                cuda.atomic.max(heights, run, greatest)
                cuda.atomic.max(peaks, run, peak)

    return raise_maxima


def maxima(key: Array, start: int, n: int, absolute: bool, table: Array, out: Array) -> None:
    """Write the maximum of each of `out.size` consecutive runs of n draws to `out`, on the host."""
    cupy = runtime.cupy()
    peaks = cupy.full(out.size, -math.inf)
    heights = cupy.zeros(out.size, np.int64)
    threads = generators(start, n * out.size)
    launch(_maxima_kernel(absolute), threads, tuple(key), start, n, resident(table), heights, peaks)
    out[...] = peaks.get()
