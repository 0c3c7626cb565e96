"""The maxima of runs of the stream. Every word is made, but only those that may win are turned into draws."""

import math

import numpy as np

from fastnmm._kernels.compiler import kernel, leaf_helper
from fastnmm._kernels.cpu.random.quantile import draw
from fastnmm._kernels.cpu.random.words import fill, seed, seek, step
from fastnmm._kernels.cpu.simd.operations import greatest, least, splat
from fastnmm._kernels.formulas.generator import BLOCK, LANES
from fastnmm._kernels.formulas.primitives import maximum, minimum, reinterpret
from fastnmm._kernels.formulas.quantile import HIGHEST, height_of, may_win
from fastnmm._types import Array

PIECE = 1 << 10  # words made at a time: they stay in the first-level cache until they are used
HALF_WORDS = 2 * LANES
UNROLLED = 2  # steps


@leaf_helper
def _block_height(key: Array, block: int, absolute: bool) -> int:
    """Make every word of a block, and return the greatest height. Halves are compared, as every SIMD unit can."""
    state = seed(key, block)
    high = splat(np.uint32(0), HALF_WORDS)
    low = splat(np.uint32(HIGHEST), HALF_WORDS)
    for _ in range(BLOCK // LANES // UNROLLED):
        for _ in range(UNROLLED):
            state, words = step(state)
            high = maximum(high, reinterpret(words, np.uint32))
            if absolute:
                low = minimum(low, reinterpret(words, np.uint32))

    height = height_of(greatest(reinterpret(high, np.uint64)), absolute)
    return max(height, height_of(least(reinterpret(low, np.uint64)), True)) if absolute else height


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
    words = np.empty(PIECE, np.uint64)
    block_heights = np.empty(n // BLOCK, np.int64)
    state = seek(key, start - start % PIECE)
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
            piece = position - position % PIECE
            if piece != piece_in_words:
                state = fill(state, key, piece, words)
                piece_in_words = piece
            end = min(piece + PIECE, stop)
            height, peak = _raise_maximum(words, position - piece, end - piece, absolute, height, peak, table)
            position = end
        out[run] = peak
