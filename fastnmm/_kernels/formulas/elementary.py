"""Elementary functions of float64 values. Most use `muladd`, so their last bits depend on the processor."""

import math

import numpy as np

from fastnmm._kernels.compiler import formula
from fastnmm._kernels.formulas.primitives import magnitude, maximum, minimum, muladd, reinterpret, where

MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023

# Adding this to a small number rounds it to a whole one, and leaves that in the low bits of the sum.
_ROUNDER = 1.5 * 2.0**MANTISSA_BITS
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))

# log 2 in two parts. The first ends in enough zeros that its product with any exponent is exact.
_LOG_2_HIGH = 0.6931471803691238
_LOG_2_LOW = 1.9082149292705877e-10
_LOG_OF_SMALLEST = -708.0  # below this, exp would be subnormal, which is slow on many CPUs
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))

# Polynomials, from the highest power down. The first two are Taylor series, cut where their terms fall below rounding.
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_ATANH_SERIES = tuple(1 / power for power in range(19, 0, -2))

# (x + 5)·exp(x²/2)·P(N > x) against (x − 5)/(x + 5), interpolated at Chebyshev nodes for x from 0 to 40.
_TAIL_PIVOT = 5.0
_TAIL_END = 40.0
_TAIL_POLYNOMIAL = (
    1.5799930533166436e-07,
    -3.2461457757307885e-07,
    -2.294571998108527e-06,
    4.063523977041686e-06,
    1.626185653762354e-05,
    -4.987003222077387e-05,
    -5.916611253975929e-05,
    0.0005449563298418548,
    -0.0007979302659087087,
    -0.0029933921152758853,
    0.020795076750728163,
    -0.06911863666776291,
    0.16502036534577702,
    -0.31353315678735433,
    0.4953056159967682,
    -0.6653825028882066,
    0.769193049749917,
)
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@formula
def clip(x: float, limit: float) -> float:
    """Return x, kept within ±limit. Where x ties with the limit or is NaN, it is its own clip."""
    return maximum(limit * -1.0, minimum(limit, x))


@formula
def add_compensated(high: float, low: float, term: float) -> tuple[float, float]:
    """Return a sum held as high + low with a term added, keeping what rounding would lose (Knuth's two-sum)."""
    rounded = high + term
    absorbed = rounded - high
    return rounded, low + ((high - (rounded - absorbed)) + (term - absorbed))


@formula
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    value = muladd(x, coefficients[0], coefficients[1])
    for at in range(2, len(coefficients)):
        value = muladd(value, x, coefficients[at])
    return value


@formula
def exp(x: float) -> float:
    """Return eˣ for x up to 709. It is 0 where it would be subnormal."""
    bounded = maximum(_LOG_OF_SMALLEST, x)
    shifted = muladd(bounded, 1 / math.log(2), _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = muladd(exponent, -_LOG_2_LOW, muladd(exponent, -_LOG_2_HIGH, bounded))
    power_of_two = reinterpret((reinterpret(shifted, np.int64) + _EXPONENT_BIAS) << MANTISSA_BITS, np.float64)
    return where(x < _LOG_OF_SMALLEST, 0.0, _polynomial(_EXP_SERIES, rest) * power_of_two)


@formula
def log(x: float) -> float:
    """Return the logarithm of positive, finite numbers that are not subnormal."""
    # x = 2^exponent · mantissa, with the mantissa between √½ and √2.
    pattern = reinterpret(x, np.int64)
    whole = ((pattern + ((_EXPONENT_BIAS << MANTISSA_BITS) - _ROOT_HALF_BITS)) >> MANTISSA_BITS) - _EXPONENT_BIAS
    mantissa = reinterpret(pattern - (whole << MANTISSA_BITS), np.float64)
    exponent: float = reinterpret(whole + _ROUNDER_BITS, np.float64) - _ROUNDER

    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return muladd(exponent, math.log(2), 2.0 * ratio * _polynomial(_ATANH_SERIES, ratio * ratio))


@formula
def normal_cdf_and_pdf(x: float) -> tuple[float, float]:
    """Return Φ(x) and φ(x). The lower tail keeps twelve digits for as long as it does not underflow."""
    distance = minimum(magnitude(x), _TAIL_END)
    bell = exp(-0.5 * distance * distance)
    inverse = 1.0 / (distance + _TAIL_PIVOT)
    tail = bell * inverse * _polynomial(_TAIL_POLYNOMIAL, (distance - _TAIL_PIVOT) * inverse)
    return where(x < 0.0, tail, 1.0 - tail), bell * (1 / _ROOT_TWO_PI)
