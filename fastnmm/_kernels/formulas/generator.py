"""The 64-bit words of the random stream, one for each draw.

The stream is cut into blocks. Each block interleaves LANES SFC64 generators, so one step of each makes the next LANES
words. A generator's number is its block's times LANES, plus its lane.
"""

from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import formula
from fastnmm._types import Array, Floats

Word = np.uint64

# These define the stream: to change one is to change every draw.
KEY_WORDS = 3
LANES = 8
BLOCK = 1 << 14
DISCARDED = 12  # outputs after seeding, as in NumPy
GOLDEN_GAMMA = Word(0x9E3779B97F4A7C15)  # SplitMix64's increment

FIRST_COUNT = Word(DISCARDED + 1)  # SFC64's counter at the first word of a block
END = (1 << 63) - (1 << 20)  # positions are signed 64-bit integers, and kernels look a little ahead


class Replicates(NamedTuple):
    """The replicates of mu + sigma·noise that a stream gives, from the one numbered `first` on."""

    key: Array
    table: Floats  # of the normal quantile
    mu: Floats
    sigma: float
    first: int


@formula
def _mix(x: Word) -> Word:
    """Return SplitMix64's output for x. It is a bijection."""
    x = (x ^ (x >> 30)) * Word(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * Word(0x94D049BB133111EB)
    return x ^ (x >> 31)


@formula
def sfc64(a: Word, b: Word, c: Word, count: Word) -> tuple[Word, Word, Word, Word]:
    """Return the next a, b and c of a generator, and its word. The count rises by one at each step."""
    word = a + b + count
    rotated = (c << 24) | (c >> 40)
    return b ^ (b >> 11), c + (c << 3), rotated + word, word


@formula
def seeded(key: Array, generator: Word) -> tuple[Word, Word, Word]:
    """Return a, b and c at the start of the block of the generator with this number."""
    a = _mix(_mix(generator * GOLDEN_GAMMA + key[0]) + key[1])
    b = _mix(a + key[2])
    c = _mix(b + key[0])
    for count in range(1, DISCARDED + 1):
        a, b, c, _ = sfc64(a, b, c, Word(count))
    return a, b, c
