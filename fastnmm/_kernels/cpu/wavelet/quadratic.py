"""The normal equations of a fit, and their solution within bounds.

SciPy's bounded least squares takes milliseconds and holds the GIL, which is most of the cost for a small signal.
"""

import numpy as np
from numba import config
from numba.core.codegen import get_host_cpu_features

from fastnmm._kernels.compiler import helper, kernel, leaf_helper
from fastnmm._kernels.cpu.simd.operations import lanes_in, load, load_some, store_some, total
from fastnmm._kernels.cpu.wavelet.filters import LINE
from fastnmm._kernels.formulas.gates import GATES
from fastnmm._kernels.formulas.primitives import muladd
from fastnmm._types import Array

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

# Bytes in each of nine sums that must stay in registers. AVX2 has only 16, of half a line each.
SUM = LINE if "+avx512f" in _FEATURES else LINE // 2
RUN = 2048  # samples summed in the data's precision before they are added to a float64
PRIOR = 0.0, 0.5, 0.5  # of a band's unknowns: the two lower gates in equal parts
ROUNDS = 100  # for each unknown; about one is needed, and the cap guards against cycles of rounding
NEGLIGIBLE = 1e-11  # a move away from a bound that is only rounding


@leaf_helper
def add_gram(work: Array, start: int, stride: int, size: int, out: Array) -> None:
    """Add the products of rows that lie `stride` apart to a symmetric `out`, in blocks of three by three."""
    lanes = lanes_in(work, SUM)
    zero = load_some(work, 0, lanes, 0)
    for first in range(0, size, RUN):
        for i in range(0, len(out), 3):
            for j in range(0, i + 1, 3):
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = zero
                a = start + i * stride + first
                b = start + j * stride + first
                end = a + min(RUN, size - first)
                while a < end:
                    b0, b1, b2 = load(work, b, lanes), load(work, b + stride, lanes), load(work, b + 2 * stride, lanes)
                    x = load(work, a, lanes)
                    s00, s01, s02 = muladd(x, b0, s00), muladd(x, b1, s01), muladd(x, b2, s02)
                    x = load(work, a + stride, lanes)
                    s10, s11, s12 = muladd(x, b0, s10), muladd(x, b1, s11), muladd(x, b2, s12)
                    x = load(work, a + 2 * stride, lanes)
                    s20, s21, s22 = muladd(x, b0, s20), muladd(x, b1, s21), muladd(x, b2, s22)
                    a += lanes
                    b += lanes
                sums = s00, s01, s02, s10, s11, s12, s20, s21, s22
                for k in range(9):
                    row, column = i + k // 3, j + k % 3
                    if row >= column:
                        out[column, row] = out[row, column] = out[row, column] + total(sums[k])


@leaf_helper
def _dot(left: Array, right: Array) -> float:
    lanes = lanes_in(left, LINE)
    terms = load_some(left, 0, lanes, 0)
    for i in range(0, len(left), lanes):
        terms = muladd(load_some(left, i, lanes, len(left) - i), load_some(right, i, lanes, len(left) - i), terms)
    return float(total(terms))


@leaf_helper
def _sweep(table: Array, pivot: int, sign: float) -> None:
    """Free an unknown (sign 1) or hold it (−1), by Goodnight's sweep of a symmetric table.

    Among the free unknowns, the table is minus the inverse of their part of the matrix.
    """
    lanes = lanes_in(table, LINE)
    n = len(table)
    inverse = 1 / table[pivot, pivot]
    for i in range(n):
        if i != pivot:
            factor = table[i, pivot] * inverse
            for j in range(0, n, lanes):
                own = load_some(table, i * n + j, lanes, n - j)
                store_some(table, i * n + j, own - load_some(table, pivot * n + j, lanes, n - j) * factor, n - j)
            table[i, pivot] = sign * factor
    for j in range(n):
        table[pivot, j] = table[j, pivot]
    table[pivot, pivot] = -inverse


@helper
def _minimise(matrix: Array, linear: Array, x: Array) -> None:
    """Move x to the minimum of xᵀ·matrix·x/2 − linearᵀx over 0 ≤ x ≤ 1, by an active-set method."""
    n = len(x)
    table = matrix.copy()
    free, descent, step = np.empty(n), np.empty(n), np.empty(n)
    for i in range(n):
        free[i] = 0 < x[i] < 1
        if free[i]:
            _sweep(table, i, 1.0)

    at_minimum = False  # over the free unknowns
    for _ in range(ROUNDS * n):
        strongest = NEGLIGIBLE
        released = -1
        for i in range(n):
            descent[i] = linear[i] - _dot(matrix[i], x)
            inward = (descent[i] if x[i] <= 0 else -descent[i]) / matrix[i, i]
            if not free[i] and inward > strongest:
                strongest = inward
                released = i
        if at_minimum:
            if released < 0:
                break
            free[released] = 1
            _sweep(table, released, 1.0)

        length = 1.0
        blocked = -1
        for i in range(n):
            descent[i] *= free[i]
        for i in range(n):
            step[i] = -_dot(table[i], descent) if free[i] else 0.0
            if step[i] and ((step[i] > 0) - x[i]) / step[i] < length:
                length = ((step[i] > 0) - x[i]) / step[i]
                blocked = i
        for i in range(n):
            x[i] = min(max(x[i] + length * step[i], 0.0), 1.0)

        at_minimum = blocked < 0
        if not at_minimum:
            x[blocked] = step[blocked] > 0
            free[blocked] = 0
            _sweep(table, blocked, -1.0)


@kernel
def minimise_in_unit_box(matrices: Array, linear: Array, points: Array) -> None:
    for row in range(len(points)):
        _minimise(matrices[row], linear[row], points[row])


@helper
def _best_mixes(products: Array, divergences: Array, ridge: Array, first: int, count: int, share: float) -> Array:
    """Return the mixes that are best for `count` terms from `first` on, with zeros for the others.

    With gates h, a band keeps share·(1 − h₀) + a₀h₀ + a₁(h₀ − h₁) + a₂(h₀ − h₂) of a coefficient. So its mixes are
    (share − a₀ − a₁ − a₂, a₁, a₂): each a takes from the widest gate, and all but a₀ give to their own. Each a lies
    between 0 and 1, which keeps the fit sane when sigma is wrong, and is drawn toward a prior, which does so when
    samples are few.
    """
    matrix, linear, a = np.empty((count, count)), np.empty(count), np.empty(count)
    for i in range(count):
        own, widest, gives = first + i, first + i - i % GATES, i % GATES > 0
        linear[i] = gives * divergences[own] - divergences[widest]
        for band in range(0, count, GATES):
            with_widest = gives * products[own, first + band] - products[widest, first + band]
            linear[i] -= share * with_widest
            matrix[i, band] = -with_widest
            for j in range(band + 1, band + GATES):
                matrix[i, j] = gives * products[own, first + j] - products[widest, first + j] - with_widest
        a[i] = share * PRIOR[i % GATES]
        matrix[i, i] += ridge[own // GATES]
        linear[i] += ridge[own // GATES] * a[i]
    _minimise(matrix, linear, a)

    mixes = np.zeros(len(divergences))
    for band in range(0, count, GATES):
        mixes[first + band] = share - a[band] - a[band + 1] - a[band + 2]
        mixes[first + band + 1], mixes[first + band + 2] = a[band + 1], a[band + 2]
    return mixes


@leaf_helper
def _risk(products: Array, divergences: Array, mixes: Array) -> tuple[float, float]:
    """Return the sum of the squares of what some mixes remove, and its divergence."""
    squares = 0.0
    for i in range(len(mixes)):
        squares += mixes[i] * _dot(products[i], mixes)
    return squares, _dot(divergences, mixes)


@kernel
def risks(products: Array, divergences: Array, samples: Array, mixes: Array, out: Array) -> None:
    """Write each row's `_risk` for one sample to out[:, row]."""
    for row in range(len(mixes)):
        squares, divergence = _risk(products[row], divergences[row], mixes[row])
        out[0, row], out[1, row] = squares / max(samples[row], 1), divergence / max(samples[row], 1)


@kernel
def solve(products: Array, divergences: Array, ridge: Array, wavelets: int, out: Array) -> None:
    """Write each row's mixes. The wavelets have equal shares, unless SURE prefers one alone.

    One that does not suit a signal keeps its share of the noise, as Haar's does on a strong smooth wave.
    """
    terms = out.shape[1]
    each = terms // wavelets
    for row in range(len(out)):
        least = np.inf
        for alone in range(-1, wavelets if wavelets > 1 else 0):
            first, count = (0, terms) if alone < 0 else (alone * each, each)
            mixes = _best_mixes(products[row], divergences[row], ridge[row], first, count, each / count)
            squares, divergence = _risk(products[row], divergences[row], mixes)
            if alone < 0 or squares - 2 * divergence < least:
                least = squares - 2 * divergence
                for term in range(terms):
                    out[row, term] = mixes[term]
