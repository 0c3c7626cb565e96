"""The random stream: a 64-bit word for each draw, and its normal quantile.

The stream is cut into blocks. Each block interleaves LANES SFC64 generators, so one step of each makes the next LANES
words. A generator's number is its block's times LANES, plus its lane.

A word's draw is Φ⁻¹((word + ½)/2⁶⁴) to within 10⁻¹², in exactly rounded operations, so it is the same everywhere.
With p the probability of the nearer tail, a rational function of √(−log₂ p) gives the magnitude to rounding. It is
slow, so it serves only the one draw in 4096 that is far out, and to build a table of cubics for the rest. The leading
bits of the float p, its exponent and PIECE_BITS more, number the row of its cubic.
"""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import formula, scalar_formula
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS
from fastnmm._kernels.formulas.primitives import fma, product, reinterpret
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

# Coefficients of powers of √(−log₂ p) − 1, from scripts/fit_quantile.py.
# fmt: off
NUMERATOR = (
    0.0, 1.7374623212721785, 5.304278234453213, 6.538838582015969, 4.236637590059526, 1.5707094064580733,
    0.336554630164493, 0.03930405674295258, 0.0021333124043876883, 3.6979872452356887e-05,
)
DENOMINATOR = (
    1.0, 3.246035389704351, 4.260120482722467, 2.933705044730608, 1.1511088367973887, 0.25970757940764233,
    0.03173612785385509, 0.0017806812545616245, 3.1406953074997575e-05,
)
# fmt: on

TWO_OVER_LOG_TWO = 2.8853900817779268
LOG2_SERIES = tuple(TWO_OVER_LOG_TWO / (2 * k + 1) for k in range(10))  # of log₂(m)/t in t², for t = (m − 1)/(m + 1)

# The bits of a float64.
BITS_OF_ONE = Word(0x3FF0000000000000)
BITS_OF_HALF = 0x3FE0000000000000
BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD
SIGN_BIT = Word(1 << 63)

PIECE_BITS = 8  # 2⁸ cubics in each octave of p are the fewest that reach 10⁻¹²
OCTAVES = 12  # of p below ½ that have cubics
LEAST_IN_TABLE = 2.0 ** -(OCTAVES + 1)
ROWS = MANTISSA_BITS << PIECE_BITS  # the octaves further out have rows of zeros, so that a look-up needs no bound
BITS_IN_PIECE = MANTISSA_BITS - PIECE_BITS
FIRST_PIECE = (BITS_OF_HALF >> BITS_IN_PIECE) - ROWS

HIGHEST = 0xFFFFFFFF  # of the heights of words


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


@formula
def polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Return the polynomial with these coefficients, from the constant up."""
    value = coefficients[len(coefficients) - 1]
    for power in range(len(coefficients) - 2, -1, -1):
        value = fma(value, x, coefficients[power])
    return value


@scalar_formula
def lower_quantile(p: float) -> float:
    """Return Φ⁻¹(p) for p up to ½. The logarithm is written out, since the last bit of a library's varies."""
    exponent = (reinterpret(p, np.int64) - BITS_OF_ROOT_HALF) >> MANTISSA_BITS
    mantissa = reinterpret(reinterpret(p, np.int64) - (exponent << MANTISSA_BITS), np.float64)  # from √½ to √2
    t = (mantissa - 1) / (mantissa + 1)
    log2_p = product(t, polynomial(LOG2_SERIES, t * t)) + exponent

    x = math.sqrt(-log2_p) - 1
    return -(polynomial(NUMERATOR, x) / polynomial(DENOMINATOR, x))


@formula
def tail_probability(word: Word) -> float:
    """Return p from the top 52 bits of a word, which are enough within the table."""
    nearer_tail = word ^ (Word(0) - (word >> 63))
    one_plus_p: float = reinterpret((nearer_tail >> (64 - MANTISSA_BITS)) | BITS_OF_ONE, np.float64)
    return one_plus_p - (1 - 2.0 ** -(MANTISSA_BITS + 1))  # which leaves the middle of the interval


@formula
def table_row(p: float) -> Word:
    pattern: Word = reinterpret(p, np.uint64)
    return (pattern >> BITS_IN_PIECE) - Word(FIRST_PIECE)


@formula
def with_sign_of(word: Word, lower: float) -> float:
    """Return a lower quantile, negated if the word lies in the upper half."""
    return reinterpret(reinterpret(lower, np.uint64) ^ (word & SIGN_BIT), np.float64)  # type: ignore[no-any-return]


@formula
def cubic(constant: float, linear: float, square: float, cube: float, p: float) -> float:
    return fma(fma(fma(cube, p, square), p, linear), p, constant)


@scalar_formula
def quantile(word: Word, table: Array) -> float:
    """Return the draw for one word."""
    p = tail_probability(word)
    if p >= LEAST_IN_TABLE:
        row = table_row(p)
        lower = cubic(table[row, 0], table[row, 1], table[row, 2], table[row, 3], p)
    else:
        lower = lower_quantile((np.float64(min(word, ~word)) + 0.5) * 2.0**-64)
    return with_sign_of(word, lower)


@scalar_formula
def height_of(word: Word, absolute: bool) -> int:
    """Return a word's top half, folded about the middle if its draw's magnitude is what counts."""
    top = np.int64(word >> 32)
    return int(max(top, HIGHEST - top) if absolute else top)


@scalar_formula
def may_win(height: int, greatest_height: int) -> bool:
    """Say whether a word can give the greatest draw. Of two whose heights differ by 2, the higher gives the greater."""
    return height + 1 >= greatest_height
