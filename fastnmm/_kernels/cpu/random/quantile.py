"""Φ⁻¹((word + ½)/2⁶⁴) to within 10⁻¹², from exactly rounded operations only, so the same on every CPU.

With p the probability of the nearer tail, a rational function of √(−log₂ p) gives the magnitude to rounding. It is
slow, so it serves only the one draw in 4096 that is far out, and to build a table of cubics for the rest. The leading
bits of the float p, its exponent and PIECE_BITS more, number the row of its cubic.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import Array, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import (
    Vector,
    bits,
    fma,
    greatest,
    least,
    load,
    lowest_bit,
    minimum,
    reinterpret,
    splat,
    store,
)
from fastnmm._kernels.cpu.simd.tables import COLUMNS, load_columns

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
CHEBYSHEV_NODES = 0.038060233744356624, 0.3086582838174551, 0.6913417161825449, 0.9619397662556434  # on [0, 1]

# The bits of a float64.
FRACTION_BITS = 52
BITS_OF_ONE = 0x3FF0000000000000
BITS_OF_HALF = 0x3FE0000000000000
BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD
SIGN_BIT = np.uint64(1 << 63)

PIECE_BITS = 8  # 2⁸ cubics in each octave of p are the fewest that reach 10⁻¹²
OCTAVES = 12  # of p below ½ that have cubics
LEAST_IN_TABLE = 2.0 ** -(OCTAVES + 1)
ROWS = FRACTION_BITS << PIECE_BITS  # the octaves further out have rows of zeros, so that a look-up needs no bound
_BITS_IN_PIECE = FRACTION_BITS - PIECE_BITS
_FIRST_PIECE = (BITS_OF_HALF >> _BITS_IN_PIECE) - ROWS


@leaf
def _fma(a: float, b: float, c: float) -> float:
    return float(greatest(fma(splat(a, 1), b, c)))


@leaf
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    value = coefficients[-1]
    for power in range(len(coefficients) - 2, -1, -1):
        value = _fma(value, x, coefficients[power])
    return value


@leaf_helper
def _lower_quantile(p: float) -> float:
    """Φ⁻¹(p) for p up to ½. The logarithm is written out, since the last bit of a library's depends on the system."""
    exponent = (reinterpret(p, np.int64) - BITS_OF_ROOT_HALF) >> FRACTION_BITS
    mantissa = reinterpret(reinterpret(p, np.int64) - (exponent << FRACTION_BITS), np.float64)  # from √½ to √2
    t = (mantissa - 1) / (mantissa + 1)
    log2_p = t * _polynomial(LOG2_SERIES, t * t) + exponent

    x = math.sqrt(-log2_p) - 1
    return -(_polynomial(NUMERATOR, x) / _polynomial(DENOMINATOR, x))


@kernel
def build_table(table: Array) -> None:
    """Each row gets the coefficients, in powers of p, of the cubic that meets the lower quantile at four nodes."""
    nodes = np.empty(COLUMNS)
    for row in range(ROWS - (OCTAVES << PIECE_BITS), ROWS):
        low = reinterpret((_FIRST_PIECE + row) << _BITS_IN_PIECE, np.float64)
        high = reinterpret((_FIRST_PIECE + row + 1) << _BITS_IN_PIECE, np.float64)
        for k in range(COLUMNS):
            nodes[k] = low + (high - low) * CHEBYSHEV_NODES[k]
            table[row, k] = _lower_quantile(nodes[k])

        for order in range(1, COLUMNS):  # Newton's divided differences
            for k in range(COLUMNS - 1, order - 1, -1):
                table[row, k] = (table[row, k] - table[row, k - 1]) / (nodes[k] - nodes[k - order])
        for order in range(COLUMNS - 2, -1, -1):  # multiplied out
            for k in range(order, COLUMNS - 1):
                table[row, k] -= nodes[order] * table[row, k + 1]


@leaf
def _tail_probability(words: Vector) -> Vector:
    """From the top 52 bits of each word, which is enough within the table."""
    nearer_tail = words ^ (0 - (words >> 63))
    one_plus_p = reinterpret((nearer_tail >> (64 - FRACTION_BITS)) | BITS_OF_ONE, np.float64)
    return one_plus_p - (1 - 2.0 ** -(FRACTION_BITS + 1))  # which leaves the middle of the interval


@leaf
def _table_rows(p: Vector) -> Vector:
    return (reinterpret(p, np.uint64) >> _BITS_IN_PIECE) - _FIRST_PIECE


@leaf_helper
def quantile(word: np.uint64, table: Array) -> float:
    """The draw for one word."""
    probabilities = _tail_probability(splat(word, 1))
    p = greatest(probabilities)
    if p >= LEAST_IN_TABLE:
        row = greatest(_table_rows(probabilities))
        lower = _polynomial((table[row, 0], table[row, 1], table[row, 2], table[row, 3]), p)
    else:
        lower = _lower_quantile((float(min(word, ~word)) + 0.5) * 2.0**-64)
    return -lower if word & SIGN_BIT else lower


@leaf
def table_indices(words: Vector) -> Vector:
    """The flat index of each word's row."""
    return _table_rows(_tail_probability(words)) * COLUMNS


@leaf
def quantiles(words: Array, indices: Array, count: int, sigma: float, table: Array, out: Array, first: int) -> None:
    """Write sigma times the draws for `count` words to out[first:], in whole vectors, given their `table_indices`."""
    least_p = splat(1.0, LANES)
    for i in range(0, count, LANES):
        vector = load(words, i, LANES)
        p = _tail_probability(vector)
        least_p = minimum(p, least_p)
        constant, linear, square, cube = load_columns(table, indices, i)
        lower = fma(fma(fma(cube, p, square), p, linear), p, constant) * sigma
        store(out, first + i, reinterpret(reinterpret(lower, np.uint64) ^ (vector & SIGN_BIT), np.float64))
    if least(least_p) >= LEAST_IN_TABLE:
        return

    for i in range(0, count, LANES):
        far_lanes = bits(_tail_probability(load(words, i, LANES)) < LEAST_IN_TABLE)
        while far_lanes:
            far = i + lowest_bit(far_lanes)
            out[first + far] = sigma * quantile(words[far], table)
            far_lanes &= far_lanes - 1
