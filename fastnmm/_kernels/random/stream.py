"""The random stream: one 64-bit word for each draw, mapped to a normal by the inverse distribution function.

The stream is cut into blocks. Each block interleaves LANES SFC64 generators, seeded from (key, block, lane).
"""

import math

import numpy as np

from fastnmm._kernels.compiler import Array, helper, inline, kernel
from fastnmm._kernels.random.quantile import STEP, quantile, quantiles
from fastnmm._kernels.simd.operations import (
    Vector,
    convert,
    greatest,
    lane_numbers,
    least,
    maximum,
    minimum,
    reinterpret,
    splat,
    store,
    twice,
)

LANES = 8
HALVES = 2 * LANES
BLOCK = 1 << 14
PIECE = 1 << 10  # words made at a time: they stay in the first-level cache until they are used
WARM_UP = 12  # outputs discarded after seeding, as NumPy does
State = tuple[Vector, Vector, Vector, Vector]  # the lanes all count alike, so the counter needs only half of them
HALF = LANES // 2


@inline
def _mix(x: Vector) -> Vector:
    """SplitMix64's output function, a bijection."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


@inline
def _step(state: State) -> tuple[State, Vector]:
    a, b, c, counter = state
    word = a + b + twice(counter)
    return (b ^ (b >> 11), c + (c << 3), ((c << 24) | (c >> 40)) + word, counter + 1), word


@inline
def _seed(key: Array, block: int) -> State:
    lane = convert(reinterpret(convert(lane_numbers(LANES), np.int32), np.uint32), np.uint64)
    a = _mix(_mix((lane + block * LANES) * np.uint64(0x9E3779B97F4A7C15) + key[0]) + key[1])
    b = _mix(a + key[2])
    state = a, b, _mix(b + key[0]), splat(np.uint64(1), HALF)
    for _ in range(WARM_UP):
        state, _word = _step(state)
    return state


@inline
def _seek(key: Array, position: int) -> State:
    """The state at the start of the piece that holds `position`."""
    state = _seed(key, position // BLOCK)
    for _ in range(position % BLOCK // PIECE * (PIECE // LANES)):
        state, _word = _step(state)
    return state


@inline
def _fill(state: State, key: Array, piece: int, words: Array) -> State:
    """Make the words of the piece that starts at position `piece`, from the state after the piece before."""
    if piece % BLOCK == 0:
        state = _seed(key, piece // BLOCK)
    for i in range(0, PIECE, LANES):
        state, word = _step(state)
        store(words, i, word)
    return state


@kernel
def raw_words(key: Array, start: int, out: Array) -> None:
    """The words behind the draws, for tests of the generator."""
    words, stop, state = np.empty(PIECE, np.uint64), start + out.size, _seek(key, start)
    for piece in range(start - start % PIECE, stop, PIECE):
        state = _fill(state, key, piece, words)
        for position in range(max(piece, start), min(piece + PIECE, stop)):
            out[position - start] = words[position - piece]


@kernel
def normals(key: Array, start: int, sigma: float, out: Array, table: Array) -> None:
    words, stop, state = np.empty(PIECE + STEP, np.uint64), start + out.size, _seek(key, start)
    scratch = np.empty(PIECE + STEP)
    for piece in range(start - start % PIECE, stop, PIECE):
        state = _fill(state, key, piece, words)
        first = max(piece, start)
        quantiles(words, first - piece, min(piece + PIECE, stop) - first, sigma, out, first - start, table, scratch)


@inline
def _height(word: np.uint64, absolute: bool) -> int:
    """The top half of a word, folded if `absolute`. Of two words whose heights differ by 2, the higher draws more."""
    top = int(word >> np.uint64(32))
    return max(top, 0xFFFFFFFF - top) if absolute else top


@helper
def _block_height(key: Array, block: int, absolute: bool) -> int:
    """Make every word of a block, and return the greatest height. Halves are compared, as every SIMD unit can."""
    state = _seed(key, block)
    high, low = splat(np.uint32(0), HALVES), splat(np.uint32(0xFFFFFFFF), HALVES)
    for _ in range(BLOCK // LANES // 2):
        for _ in range(2):
            state, word = _step(state)
            high = maximum(high, reinterpret(word, np.uint32))
            if absolute:
                low = minimum(low, reinterpret(word, np.uint32))
    top = _height(greatest(reinterpret(high, np.uint64)), absolute)
    return max(top, _height(least(reinterpret(low, np.uint64)), True)) if absolute else top


@helper
def _raise_maximum(
    words: Array, start: int, stop: int, absolute: bool, height: int, best: float, table: Array
) -> tuple[int, float]:
    """Fold words[start:stop] into the greatest height and draw so far, transforming only the words that may win."""
    top = 0
    for i in range(np.uint64(start), np.uint64(stop)):
        top = max(top, _height(words[i], absolute))
    if top + 1 >= height:
        height = max(top, height)
        for i in range(np.uint64(start), np.uint64(stop)):
            if _height(words[i], absolute) + 1 >= height:
                draw = quantile(words[i], table)
                best = max(best, abs(draw) if absolute else draw)
    return height, best


@kernel
def maxima(key: Array, start: int, n: int, absolute: bool, out: Array, table: Array) -> None:
    """The maximum of each of `out.size` consecutive runs of n draws."""
    words, filled, state = np.empty(PIECE, np.uint64), -1, _seek(key, start)
    heights, position = np.empty(n // BLOCK, np.int64), start
    for row in range(out.size):
        stop, height, best = position + n, 0, -math.inf
        first = -(-position // BLOCK)
        for block in range(first, stop // BLOCK):
            heights[block - first] = _block_height(key, block, absolute)
            height = max(height, heights[block - first])
        while position < stop:  # through the ends of the run, and again through the few blocks that may hold its peak
            if first <= position // BLOCK < stop // BLOCK and heights[position // BLOCK - first] + 1 < height:
                position += BLOCK
                continue
            piece = position - position % PIECE
            if piece != filled:
                state, filled = _fill(state, key, piece, words), piece
            end = min(piece + PIECE, stop)
            height, best = _raise_maximum(words, position - piece, end - piece, absolute, height, best, table)
            position = end
        out[row] = best
