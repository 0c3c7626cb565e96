"""The 64-bit words of the random stream, one for each draw.

The stream is cut into blocks. Each block interleaves LANES SFC64 generators, seeded from (key, block, lane), so a step
of the generators makes the next LANES words.
"""

import numpy as np

from fastnmm._kernels.compiler import Array, kernel, leaf
from fastnmm._kernels.cpu.simd.operations import Vector, convert, lane_numbers, reinterpret, splat, store, twice

# These define the stream: to change one is to change every draw.
KEY_WORDS = 3
LANES = 8
BLOCK = 1 << 14
WARM_UP = 12  # outputs discarded after seeding, as NumPy does
GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment

END = (1 << 63) - (1 << 20)  # positions are signed 64-bit integers, and kernels look a little ahead

# SFC64's a, b, c and counter. The lanes all count alike, so a counter of half as many saves a register with AVX2.
State = tuple[Vector, Vector, Vector, Vector]
_COUNTER_LANES = LANES // 2


@leaf
def _mix(x: Vector) -> Vector:
    """SplitMix64's output function, a bijection."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


@leaf
def step(state: State) -> tuple[State, Vector]:
    """SFC64's next state, and its words."""
    a, b, c, counter = state
    words = a + b + twice(counter)
    rotated = (c << 24) | (c >> 40)
    return (b ^ (b >> 11), c + (c << 3), rotated + words, counter + 1), words


@leaf
def _skip(state: State, steps: int) -> State:
    for _ in range(steps):
        state, _words = step(state)
    return state


@leaf
def seed(key: Array, block: int) -> State:
    """The state at the start of a block."""
    lane = convert(reinterpret(convert(lane_numbers(LANES), np.int32), np.uint32), np.uint64)
    a = _mix(_mix((lane + block * LANES) * GOLDEN_GAMMA + key[0]) + key[1])
    b = _mix(a + key[2])
    c = _mix(b + key[0])
    return _skip((a, b, c, splat(np.uint64(1), _COUNTER_LANES)), WARM_UP)


@leaf
def seek(key: Array, position: int) -> State:
    """The state whose next step makes the word at `position`."""
    return _skip(seed(key, position // BLOCK), position % BLOCK // LANES)


@leaf
def fill(state: State, key: Array, position: int, words: Array) -> State:
    """Make the words from `position` on, in whole steps within a block, from the state after the word before."""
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
