"""Φ⁻¹((word + ½)/2⁶⁴) to within 10⁻¹², from exactly rounded operations only, so the same on every CPU.

`scripts/fit_quantile.py` fits the two rational functions.
"""

import math

import numpy as np

from .compiler import Array, helper, inline
from .simd import Vector, bits, fma, greatest, load, lowest_bit, reinterpret, splat, store_some

WIDE = 16  # enough independent chains to hide the latency of the polynomials

# With q = p − ½ and s = p(1 − p), the quantile is q·P(s)/Q(s) down to s = 2⁻⁹. All terms are positive.
TAIL_BELOW = 2.0**-9
# fmt: off
BODY_P = (
    8.058830020726896, 63427.236618670795, 98771713.72812222, 50235459771.39143, 10107723283384.215, 877689761034972.0,
    3.400561204696339e16, 5.84526539940883e17, 4.2514852584641695e18, 1.1700468428866068e19, 9.449626552995944e18,
    1.0092592684998769e18,
)
BODY_Q = (
    1.0, 9172.16942375986, 15978668.344379285, 9014321542.427505, 2016830307596.6777, 196622809794485.56,
    8697711740407272.0, 1.752336077621516e17, 1.5573094315263101e18, 5.625829683770613e18, 6.918541449543856e18,
    1.8474590234151316e18,
)
# Beyond, its magnitude is P(r)/Q(r) with r = √(−log₂ p).
TAIL_P = (
    -3.1507222905960224, -8.988154112633184, 2.90261621154256, 7.063183099360444, 2.0018599406302653,
    0.1677155716076557, 0.0036876193711763545,
)
TAIL_Q = (1.0, 6.182410165651913, 6.4271548917056025, 1.713309978640154, 0.14246988382062906, 0.003131863493886883)
# fmt: on
# log₂ m = t·P(t²) with t = (m − 1)/(m + 1). The constant is 2/log 2.
LOG2_P = tuple(2.8853900817779268 / (2 * k + 1) for k in range(9))
_ONE, _ROOT_HALF = 0x3FF << 52, 0x3FE6A09E667F3BCD


@inline
def _polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    value = fma(x, coefficients[-1], coefficients[-2])
    for k in range(len(coefficients) - 3, -1, -1):
        value = fma(value, x, coefficients[k])
    return value


@inline
def _body(word: Vector) -> tuple[Vector, Vector]:
    """The quantile from the top 52 bits, and s, which says whether it is valid."""
    q = (reinterpret((word >> 12) | _ONE, np.float64) - 1.5) + 2.0**-53
    s = fma(0.0 - q, q, 0.25)
    return q * _polynomial(BODY_P, s) / _polynomial(BODY_Q, s), s


@inline
def _tail(word: np.uint64) -> float:
    """The quantile from all 64 bits."""
    p = reinterpret((float(min(word, ~word)) + 0.5) * 2.0**-64, np.int64)
    exponent = (p - _ROOT_HALF) >> 52
    m = reinterpret(p - (exponent << 52), np.float64)
    t = splat((m - 1) / (m + 1), 1)
    r = splat(math.sqrt(-greatest(fma(t, _polynomial(LOG2_P, t * t), exponent))), 1)
    return math.copysign(greatest(_polynomial(TAIL_P, r) / _polynomial(TAIL_Q, r)), float(~np.int64(word)))


@helper
def quantile(word: np.uint64) -> float:
    x, s = _body(splat(word, 1))
    return _tail(word) if bits(s < TAIL_BELOW) else float(greatest(x))


@helper
def quantiles(words: Array, first: int, count: int, sigma: float, out: Array, at: int, tails: Array) -> None:
    """Write sigma times the quantiles of words[first:first + count] to out[at:]. It reads up to WIDE words further."""
    # One draw in 250 is in a tail. Noting them and coming back keeps branches out of the main loop.
    noted = 0
    for i in range(0, count, WIDE):
        x, s = _body(load(words, first + i, WIDE))
        store_some(out, at + i, x * sigma, count - i)
        lanes = bits(s < TAIL_BELOW)
        tails[np.uint64(noted)] = i << WIDE | lanes
        noted += lanes != 0
    for note in range(noted):
        start, lanes = tails[note] >> WIDE, tails[note] & ((1 << WIDE) - 1)
        while lanes:
            i = start + lowest_bit(lanes)
            if i < count:
                out[at + i] = sigma * _tail(words[first + i])
            lanes &= lanes - 1
