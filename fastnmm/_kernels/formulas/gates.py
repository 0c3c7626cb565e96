"""The gates of the default denoiser.

A gate removes the share t⁴/(t⁴ + E⁴) of a coefficient. The energy E is the mean square of the coefficients around it,
over the variance of their noise, and the knee t is the energy at which the gate removes half. What is removed is
bounded, so strong features pass untouched and lose no precision.
"""

from fastnmm._kernels.compiler import formula, scalar_formula
from fastnmm._kernels.formulas.primitives import maximum, minimum, muladd
from fastnmm._types import Array

KNEES = 64.0, 8.0, 3.0
GATES = len(KNEES)
STEEPNESS = 4.0  # the power of the energy
TINY = 1e-20  # stands for a variance, or a sum of squares, that is not above 0
LOUDEST = 1e15  # in noise units; squares of anything louder could overflow float32

# The energy is held within the range over which the gates move, and scaled, so that its twelfth power fits a float32.
LEAST_ENERGY = 1e-5
MOST_ENERGY = 1e6
SCALE = 2.0**-10
T0, T1, T2 = ((knee * SCALE) ** STEEPNESS for knee in KNEES)

ORIGIN, SLOPE, RISE = range(3)  # the figures of a line of g against brightness


@formula
def _power(squares: float, per_square: float) -> float:
    """Return the fourth power of the scaled energy, which is a sum of squares times the energy `per_square`."""
    held = minimum(squares * (per_square * SCALE), MOST_ENERGY * SCALE)
    square = muladd(held, held, (LEAST_ENERGY * SCALE) ** 2)
    return square * square


@formula
def removed_share(squares: float, per_square: float, mix0: float, mix1: float, mix2: float) -> float:
    """Return the share of a coefficient that a mix of the three gates removes."""
    power = _power(squares, per_square)

    # The gates go over one denominator, since division is slow.
    quadratic = mix0 * T0 + mix1 * T1 + mix2 * T2
    linear = mix0 * (T0 * (T1 + T2)) + mix1 * (T1 * (T0 + T2)) + mix2 * (T2 * (T0 + T1))
    constant = (mix0 + mix1 + mix2) * (T0 * T1 * T2)
    numerator = muladd(muladd(power, quadratic, linear), power, constant)
    denominator = muladd(muladd(power + (T0 + T1 + T2), power, T0 * T1 + T0 * T2 + T1 * T2), power, T0 * T1 * T2)
    return numerator / denominator


@formula
def each_gate(squares: float, per_square: float) -> tuple[float, float, float]:
    """Return the share that each gate alone removes."""
    power = _power(squares, per_square)
    first, second, third = power + T0, power + T1, power + T2
    inverse = 1.0 / (first * second * third)
    return T0 * second * (third * inverse), T1 * first * (third * inverse), T2 * (first * second) * inverse


@formula
def gate_divergence(share: float, variance: float, response: float) -> float:
    """Return the derivative, along the noise, of what one gate removes from a coefficient.

    `response` is the coefficient times the derivative of log E along the noise.
    """
    return share * muladd(share - 1.0, response * STEEPNESS, variance)


@scalar_formula
def mirrored(index: int, length: int) -> int:
    """Return the sample that stands at `index` when the edges are extended by half-sample symmetry."""
    if 0 <= index < length:
        return index
    index %= 2 * length
    return min(index, 2 * length - 1 - index)


@formula
def broken_line(value: float, row: float, lines: Array, knots: Array, bends: Array) -> float:
    """Return 1 + a row's line, plus a bend at each knot but the last.

    The bends cancel beyond the last knot. Their rounding errors would not, so they stop there.
    """
    own = int(row)
    last = knots.shape[1] - 1
    x = value - lines[own, ORIGIN]
    y: float = x * lines[own, SLOPE] + (1 + lines[own, RISE])
    for k in range(last):
        y = y + (maximum(minimum(x, knots[own, last]), knots[own, k]) - knots[own, k]) * bends[own, k]
    return y
