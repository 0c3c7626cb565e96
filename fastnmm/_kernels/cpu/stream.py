"""The random stream on a CPU: its words, a vector at a time; their normal draws; and the maxima of those.

A vector has a lane for each generator of a block. A maximum makes every word, but turns only those that may win into
draws.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import inline, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd import operations as simd
from fastnmm._kernels.cpu.simd.operations import COLUMNS, load, splat, store
from fastnmm._kernels.formulas import stream as formulas
from fastnmm._kernels.formulas.primitives import maximum, minimum, reinterpret
from fastnmm._kernels.formulas.stream import BLOCK, LANES, LEAST_IN_TABLE, height_of, may_win, tail_probability
from fastnmm._types import Array

# What one call of `maxima` should be given.
FEWEST_DRAWS = 1 << 18
MOST_MAXIMA = 1 << 18

DRAWN_AT_ONCE = 1 << 18  # values in a batch that Python then works on: few enough for the cache

# SFC64's a, b, c and counter. The lanes all count alike, so a counter of half as many saves a register with AVX2.
State = tuple[np.uint64, np.uint64, np.uint64, np.uint64]
_COUNTER_LANES = LANES // 2


@leaf
def step(state: State) -> tuple[State, np.uint64]:
    """Return the next state, and its words."""
    a, b, c, counter = state
    a, b, c, words = formulas.sfc64(a, b, c, simd.twice(counter))
    return (a, b, c, counter + 1), words


@leaf
def seed(key: Array, block: int) -> State:
    """Return the state at the start of a block."""
    lane = simd.convert(reinterpret(simd.convert(simd.lane_numbers(LANES), np.int32), np.uint32), np.uint64)
    a, b, c = formulas.seeded(key, lane + block * LANES)
    return a, b, c, splat(formulas.FIRST_COUNT, _COUNTER_LANES)


@leaf
def seek(key: Array, position: int) -> State:
    """Return the state whose next step makes the word at `position`."""
    state = seed(key, position // BLOCK)
    for _ in range(position % BLOCK // LANES):
        state, _words = step(state)
    return state


@leaf_helper
def draw(word: np.uint64, table: Array) -> float:
    """Return the draw for one word. It is not inlined, which keeps the loops that seldom call it small."""
    return formulas.quantile(word, table)


@leaf
def quantiles(words: Array, indices: Array, count: int, sigma: float, table: Array, out: Array, first: int) -> None:
    """Write sigma times the draws for `count` words to out[first:], in whole vectors, given where their rows start."""
    least_p = splat(1.0, LANES)
    for i in range(0, count, LANES):
        vector = load(words, i, LANES)
        p = tail_probability(vector)
        least_p = minimum(p, least_p)
        constant, linear, square, cube = simd.load_columns(table, indices, i)
        store(out, first + i, formulas.with_sign_of(vector, formulas.cubic(constant, linear, square, cube, p) * sigma))
    if simd.least(least_p) >= LEAST_IN_TABLE:
        return

    for i in range(0, count, LANES):
        far_lanes = simd.bits(tail_probability(load(words, i, LANES)) < LEAST_IN_TABLE)
        while far_lanes:
            far = i + simd.lowest_bit(far_lanes)
            out[first + far] = sigma * draw(words[far], table)
            far_lanes &= far_lanes - 1


PIECE = 256  # words made at a time: few enough to leave the first-level cache to the table
WORKSPACE = 2 * PIECE  # for a piece of words, and for their indices in the table


@inline
def aligned_empty(size: int, dtype: type) -> Array:
    """Return room for 8-byte values that starts on a cache line, so that no vector straddles two."""
    room: Array = np.empty(size + LANES, dtype)
    first = -(np.int64(room.ctypes.data) // 8) % LANES
    return room[first : first + size]


@leaf_helper
def continue_normals(
    state: State, key: Array, start: int, sigma: float, table: Array, workspace: Array, out: Array
) -> State:
    """Fill `out` with sigma times the draws from `start` on, and return the state after them.

    `state` is what `seek` gives for `start`, or what this returned after the draws before it.
    """
    words = workspace[:PIECE]
    indices = workspace[PIECE:]
    done = 0
    while done < out.size:
        position = start + done
        lane = position % LANES
        left = out.size - done
        if position % BLOCK == 0:
            state = seed(key, position // BLOCK)

        if lane or left < LANES:  # only some words of this step are wanted
            count = min(LANES - lane, left)
            next_state, vector = step(state)
            store(words, 0, vector)
            for i in range(count):
                out[done + i] = sigma * draw(words[lane + i], table)
            if lane + count == LANES:
                state = next_state
        else:
            count = min(PIECE - position % PIECE, left - left % LANES)
            for i in range(0, count, LANES):
                state, vector = step(state)
                store(words, i, vector)
                store(indices, i, formulas.table_row(tail_probability(vector)) * COLUMNS)
            quantiles(words, indices, count, sigma, table, out, done)
        done += count
    return state


@kernel
def normals(key: Array, start: int, sigma: float, table: Array, out: Array) -> None:
    """Fill `out` with sigma times the draws from `start` on."""
    continue_normals(seek(key, start), key, start, sigma, table, aligned_empty(WORKSPACE, np.uint64), out)


SEARCHED_PIECE = 1 << 10  # words made at a time: they stay in the first-level cache until they are used
HALF_WORDS = 2 * LANES
UNROLLED = 2  # steps


@leaf_helper
def _block_height(key: Array, block: int, absolute: bool) -> int:
    """Make every word of a block, and return the greatest height. Halves are compared, as every SIMD unit can."""
    state = seed(key, block)
    high = splat(np.uint32(0), HALF_WORDS)
    low = splat(np.uint32(formulas.HIGHEST), HALF_WORDS)
    for _ in range(BLOCK // LANES // UNROLLED):
        for _ in range(UNROLLED):
            state, words = step(state)
            high = maximum(high, reinterpret(words, np.uint32))
            if absolute:
                low = minimum(low, reinterpret(words, np.uint32))

    height = height_of(simd.greatest(reinterpret(high, np.uint64)), absolute)
    return max(height, height_of(simd.least(reinterpret(low, np.uint64)), True)) if absolute else height


@leaf_helper
def _raise_maximum(
    words: Array, start: int, stop: int, absolute: bool, height: int, peak: float, table: Array
) -> tuple[int, float]:
    """Return the greatest height and the greatest draw so far, with words[start:stop] taken in."""
    own_height = 0
    for i in range(np.uint64(start), np.uint64(stop)):
        own_height = max(own_height, height_of(words[i], absolute))
    if not may_win(own_height, height):
        return height, peak

    height = max(own_height, height)
    for i in range(np.uint64(start), np.uint64(stop)):
        if may_win(height_of(words[i], absolute), height):
            value = draw(words[i], table)
            peak = max(peak, abs(value) if absolute else value)
    return height, peak


@kernel
def maxima(key: Array, start: int, n: int, absolute: bool, table: Array, out: Array) -> None:
    """Write the maximum of each of `out.size` consecutive runs of n draws."""
    words = np.empty(SEARCHED_PIECE, np.uint64)
    block_heights = np.empty(n // BLOCK, np.int64)
    state = seek(key, start - start % SEARCHED_PIECE)
    piece_in_words = -1
    position = start

    for run in range(out.size):
        stop = position + n
        first_block = -(-position // BLOCK)  # of those that lie wholly in the run
        end_block = stop // BLOCK
        height = 0
        for block in range(first_block, end_block):
            block_heights[block - first_block] = _block_height(key, block, absolute)
            height = max(height, block_heights[block - first_block])

        peak = -math.inf
        while position < stop:  # through the ends of the run, and again through the few blocks that may hold its peak
            block = position // BLOCK
            if first_block <= block < end_block and not may_win(block_heights[block - first_block], height):
                position += BLOCK
                continue
            piece = position - position % SEARCHED_PIECE
            if piece != piece_in_words:
                if piece % BLOCK == 0:
                    state = seed(key, block)
                for i in range(0, SEARCHED_PIECE, LANES):
                    state, vector = step(state)
                    store(words, i, vector)
                piece_in_words = piece
            end = min(piece + SEARCHED_PIECE, stop)
            height, peak = _raise_maximum(words, position - piece, end - piece, absolute, height, peak, table)
            position = end
        out[run] = peak
