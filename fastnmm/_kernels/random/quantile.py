"""Φ⁻¹((word + ½)/2⁶⁴) to within 10⁻¹², from exactly rounded operations only, so the same on every CPU.

With p the probability of the nearer tail, a rational function of √(−log₂ p) gives the magnitude to rounding. It is
slow, so it serves only the one draw in 4096 that is far out, and to build a table of cubics for the rest.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import Array, helper, inline, kernel
from fastnmm._kernels.simd.operations import (
    Vector,
    bits,
    fma,
    greatest,
    least,
    load,
    load_pairs,
    minimum,
    reinterpret,
    splat,
    store,
    store_some,
    where,
)

# Coefficients of powers of √(−log₂ p) − 1, from scripts/fit_quantile.py.
# fmt: off
ABOVE = (
    0.0, 1.7374623212721785, 5.304278234453213, 6.538838582015969, 4.236637590059526, 1.5707094064580733,
    0.336554630164493, 0.03930405674295258, 0.0021333124043876883, 3.6979872452356887e-05,
)
BELOW = (
    1.0, 3.246035389704351, 4.260120482722467, 2.933705044730608, 1.1511088367973887, 0.25970757940764233,
    0.03173612785385509, 0.0017806812545616245, 3.1406953074997575e-05,
)
# fmt: on
LOG2 = tuple(2.8853900817779268 / (2 * k + 1) for k in range(10))  # log₂ m = t·LOG2(t²), where t = (m − 1)/(m + 1)

OCTAVES, PIECE_BITS = 12, 8  # the table has 2⁸ cubics in each octave of p below ½
TABLE_FROM = 2.0 ** -(OCTAVES + 1)
_SHIFT = 52 - PIECE_BITS
ROWS = 52 << PIECE_BITS  # the octaves further out have rows of zeros, so that a look-up needs no bound
_FIRST_PIECE = (1022 << PIECE_BITS) - ROWS
_NODES = 0.038060233744356624, 0.3086582838174551, 0.6913417161825449, 0.9619397662556434  # Chebyshev's, on [0, 1]
_ONE, _ROOT_HALF, _SIGN = 0x3FF << 52, 0x3FE6A09E667F3BCD, np.uint64(1 << 63)
STEP = 8


@inline
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    value = splat(coefficients[-1], 1)
    for k in range(len(coefficients) - 2, -1, -1):
        value = fma(value, x, coefficients[k])
    return float(greatest(value))


@helper
def _magnitude(p: float) -> float:
    exponent = (reinterpret(p, np.int64) - _ROOT_HALF) >> 52
    m = reinterpret(reinterpret(p, np.int64) - (exponent << 52), np.float64)
    t = (m - 1) / (m + 1)
    x = math.sqrt(-(t * _polynomial(LOG2, t * t) + exponent)) - 1
    return _polynomial(ABOVE, x) / _polynomial(BELOW, x)


@kernel
def build_table(table: Array) -> None:
    """Each row gets the coefficients, in powers of p, of the cubic that meets the lower quantile at four nodes."""
    nodes = np.empty(4)
    for piece in range(ROWS - (OCTAVES << PIECE_BITS), ROWS):
        start = reinterpret((_FIRST_PIECE + piece) << _SHIFT, np.float64)
        stop = reinterpret((_FIRST_PIECE + piece + 1) << _SHIFT, np.float64)
        for k in range(4):
            nodes[k] = start + (stop - start) * _NODES[k]
            table[piece, k] = -_magnitude(nodes[k])
        for order in range(1, 4):  # Newton's divided differences
            for k in range(3, order - 1, -1):
                table[piece, k] = (table[piece, k] - table[piece, k - 1]) / (nodes[k] - nodes[k - order])
        for order in range(2, -1, -1):  # multiplied out
            for k in range(order, 3):
                table[piece, k] -= nodes[order] * table[piece, k + 1]


@inline
def _tail_probability(word: Vector) -> Vector:
    """From the top 52 bits, which is enough within the table."""
    return reinterpret(((word ^ (0 - (word >> 63))) >> 12) | _ONE, np.float64) - (1 - 2.0**-53)


@inline
def _row(p: float) -> int:
    return 4 * ((reinterpret(p, np.int64) >> _SHIFT) - _FIRST_PIECE)  # type: ignore[no-any-return]


@inline
def _from_table(table: Array, rows: tuple[int, ...], p: Vector) -> Vector:
    (c0, c1), (c2, c3) = load_pairs(table, rows, 0), load_pairs(table, rows, 2)
    return fma(fma(fma(c3, p, c2), p, c1), p, c0)


@helper
def quantile(word: np.uint64, table: Array) -> float:
    p = greatest(_tail_probability(splat(word, 1)))
    if p >= TABLE_FROM:
        lower = float(greatest(_from_table(table, (_row(p), _row(p)), splat(p, 2))))
    else:
        lower = -_magnitude((float(min(word, ~word)) + 0.5) * 2.0**-64)
    return -lower if word & _SIGN else lower


@helper
def quantiles(words: Array, first: int, count: int, sigma: float, out: Array, at: int, table: Array, p: Array) -> None:
    """Write sigma times the quantiles of words[first:first + count] to out[at:]. It reads up to STEP words further."""
    lowest = splat(1.0, STEP)
    for i in range(0, count, STEP):
        probability = _tail_probability(load(words, first + i, STEP))
        store(p, i, probability)
        lowest = minimum(probability, lowest)
    for i in range(0, count, 4):
        j = np.uint64(i)
        rows = _row(p[j]), _row(p[j + np.uint64(1)]), _row(p[j + np.uint64(2)]), _row(p[j + np.uint64(3)])
        scale = where(reinterpret(load(words, first + i, 4), np.int64) < 0, splat(-sigma, 4), sigma)
        store_some(out, at + i, _from_table(table, rows, load(p, i, 4)) * scale, count - i)
    for start in range(0, count if least(lowest) < TABLE_FROM else 0, STEP):
        for i in range(start, min(start + STEP, count) if bits(load(p, start, STEP) < TABLE_FROM) else 0):
            out[at + i] = sigma * quantile(words[first + i], table)
