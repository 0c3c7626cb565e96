"""The words of the random stream, made a vector at a time: one lane for each generator of a block."""

import numpy as np

from fastnmm._kernels.compiler import kernel, leaf
from fastnmm._kernels.cpu.simd.operations import convert, lane_numbers, splat, store, twice
from fastnmm._kernels.formulas.generator import BLOCK, FIRST_COUNT, LANES, seeded, sfc64
from fastnmm._kernels.formulas.primitives import reinterpret
from fastnmm._types import Array

# SFC64's a, b, c and counter. The lanes all count alike, so a counter of half as many saves a register with AVX2.
State = tuple[np.uint64, np.uint64, np.uint64, np.uint64]
_COUNTER_LANES = LANES // 2


@leaf
def step(state: State) -> tuple[State, np.uint64]:
    """Return the next state, and its words."""
    a, b, c, counter = state
    a, b, c, words = sfc64(a, b, c, twice(counter))
    return (a, b, c, counter + 1), words


@leaf
def seed(key: Array, block: int) -> State:
    """Return the state at the start of a block."""
    lane = convert(reinterpret(convert(lane_numbers(LANES), np.int32), np.uint32), np.uint64)
    a, b, c = seeded(key, lane + block * LANES)
    return a, b, c, splat(FIRST_COUNT, _COUNTER_LANES)


@leaf
def seek(key: Array, position: int) -> State:
    """Return the state whose next step makes the word at `position`."""
    state = seed(key, position // BLOCK)
    for _ in range(position % BLOCK // LANES):
        state, _words = step(state)
    return state


@leaf
def fill(state: State, key: Array, position: int, words: Array) -> State:
    """Make the words from `position` on, in whole steps within a block, and return the state after them."""
    if position % BLOCK == 0:
        state = seed(key, position // BLOCK)
    for i in range(0, words.size, LANES):
        state, vector = step(state)
        store(words, i, vector)
    return state


@kernel
def whole_blocks(key: Array, first_block: int, out: Array) -> None:
    """Fill each row with a block of words, for tests of the generator."""
    for row in range(len(out)):
        block = first_block + row
        fill(seed(key, block), key, block * BLOCK, out[row])
