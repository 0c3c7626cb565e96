"""Normal draws: each word of the stream, through the inverse distribution function."""

import numpy as np

from fastnmm._kernels.compiler import inline, kernel, leaf_helper
from fastnmm._kernels.cpu.random.quantile import draw, quantiles, table_indices
from fastnmm._kernels.cpu.random.words import State, seed, seek, step
from fastnmm._kernels.cpu.simd.operations import store
from fastnmm._kernels.formulas.generator import BLOCK, LANES
from fastnmm._types import Array

PIECE = 256  # words made at a time: few enough to leave the first-level cache to the table


@inline
def aligned_empty(size: int, dtype: type) -> Array:
    """Return room for 8-byte values that starts on a cache line, so that no vector straddles two."""
    room: Array = np.empty(size + LANES, dtype)
    first = -(np.int64(room.ctypes.data) // 8) % LANES
    return room[first : first + size]


@inline
def new_workspace() -> Array:
    """Return room for a piece of words, and for their indices in the table."""
    return aligned_empty(2 * PIECE, np.uint64)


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
                store(indices, i, table_indices(vector))
            quantiles(words, indices, count, sigma, table, out, done)
        done += count
    return state


@kernel
def normals(key: Array, start: int, sigma: float, table: Array, out: Array) -> None:
    """Fill `out` with sigma times the draws from `start` on."""
    continue_normals(seek(key, start), key, start, sigma, table, new_workspace(), out)
