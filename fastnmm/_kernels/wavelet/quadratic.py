"""The normal equations of a fit, and their solution within bounds.

SciPy's bounded least squares takes milliseconds and holds the GIL, which is most of the cost for a small signal.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import Array, helper, kernel
from fastnmm._kernels.simd.operations import lanes_in, load, load_some, muladd, total

PRIOR, PULL = (0.0, 0.5, 0.5), 4.0
RUN = 1024  # samples summed in the data's precision before they are added to a float64


@helper
def gram(rows: Array, length: int, out: Array) -> None:
    """Fill zeros with rows[:, :length] times its transpose. Rows come in threes, and go on with a vector of zeros."""
    lanes, stride = lanes_in(rows, 32), rows.shape[1]
    for start in range(0, length, RUN):
        for i in range(0, len(rows), 3):
            for j in range(0, i + 1, 3):
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = load_some(rows, 0, lanes, 0)
                for k in range(start, min(start + RUN, length), lanes):
                    a, b = i * stride + k, j * stride + k
                    b0, b1, b2 = load(rows, b, lanes), load(rows, b + stride, lanes), load(rows, b + 2 * stride, lanes)
                    x = load(rows, a, lanes)
                    s00, s01, s02 = muladd(x, b0, s00), muladd(x, b1, s01), muladd(x, b2, s02)
                    x = load(rows, a + stride, lanes)
                    s10, s11, s12 = muladd(x, b0, s10), muladd(x, b1, s11), muladd(x, b2, s12)
                    x = load(rows, a + 2 * stride, lanes)
                    s20, s21, s22 = muladd(x, b0, s20), muladd(x, b1, s21), muladd(x, b2, s22)
                for k, products in enumerate((s00, s01, s02, s10, s11, s12, s20, s21, s22)):
                    out[i + k // 3, j + k % 3] += total(products)
    for i in range(len(rows)):
        for j in range(i):
            out[j, i] = out[i, j]


@helper
def _solve_free(matrix: Array, free: Array, count: int, vector: Array, factor: Array) -> None:
    """Solve in place with the rows and columns free[:count] of a positive definite matrix, by Cholesky's method."""
    for i in range(count):
        for j in range(i + 1):
            rest = matrix[free[i], free[j]]
            for k in range(j):
                rest -= factor[i, k] * factor[j, k]
            factor[i, j] = rest / factor[j, j] if j < i else math.sqrt(rest)
        for k in range(i):
            vector[i] -= factor[i, k] * vector[k]
        vector[i] /= factor[i, i]
    for i in range(count - 1, -1, -1):
        for k in range(i + 1, count):
            vector[i] -= factor[k, i] * vector[k]
        vector[i] /= factor[i, i]


@helper
def minimise_in_unit_box(matrix: Array, linear: Array, x: Array) -> None:
    """Move x to the minimum of xᵀ·matrix·x/2 − linearᵀx over 0 ≤ x ≤ 1, by an active-set method."""
    n = x.size
    free, step, descent, factor = np.empty(n, np.int64), np.empty(n), np.empty(n), np.empty((n, n))
    held, settled = np.empty(n, np.bool_), False
    for i in range(n):
        held[i] = x[i] <= 0 or x[i] >= 1
    for _ in range(100 * n):  # it needs about n rounds; the cap guards against cycles of rounding
        count, strongest, release = 0, 0.0, -1
        for i in range(n):
            descent[i] = linear[i]
            for j in range(n):
                descent[i] -= matrix[i, j] * x[j]
            inward = (descent[i] if x[i] <= 0 else -descent[i]) / matrix[i, i]
            if held[i] and inward > max(strongest, 1e-11):
                strongest, release = inward, i
        if settled:
            if release < 0:
                return
            held[release] = False
        for i in range(n):
            if not held[i]:
                free[count], step[count] = i, descent[i]
                count += 1
        _solve_free(matrix, free, count, step, factor)
        length, blocker = 1.0, -1
        for k in range(count):
            room = ((step[k] > 0) - x[free[k]]) / step[k] if step[k] else 1.0
            if room < length:
                length, blocker = room, k
        for k in range(count):
            x[free[k]] = min(max(x[free[k]] + length * step[k], 0.0), 1.0)
        settled = blocker < 0
        if not settled:
            x[free[blocker]], held[free[blocker]] = step[blocker] > 0, True


@kernel
def fit_mixes(products: Array, divergences: Array, share: float, mixes: Array, risks: Array) -> None:
    """For each of a stack, the mixes b that minimise SURE, bᵀ·products·b − 2·divergencesᵀb, and those two sums.

    With gates h, a band keeps share·(1 − h₀) + a₀h₀ + a₁(h₀ − h₁) + a₂(h₀ − h₂) of a coefficient, so its mixes are
    (share − a₀ − a₁ − a₂, a₁, a₂). Each a lies between 0 and 1, which keeps the fit sane when sigma is wrong, and is
    pulled toward PRIOR, which does so when samples are few.
    """
    n = divergences.shape[1]
    matrix, linear, a = np.empty((n, n)), np.empty(n), np.empty(n)
    for row in range(len(mixes)):
        m, d, b = products[row], divergences[row], mixes[row]
        for i in range(n):
            own, lead = i % 3 > 0, i - i % 3
            a[i] = share * PRIOR[i % 3]
            linear[i] = own * d[i] - d[lead] + PULL * a[i]
            for j in range(n):
                with_lead = own * m[i, j - j % 3] - m[lead, j - j % 3]
                matrix[i, j] = (j % 3 > 0) * (own * m[i, j] - m[lead, j]) - with_lead + PULL * (i == j)
                linear[i] -= (j % 3 == 0) * share * with_lead
        minimise_in_unit_box(matrix, linear, a)
        for i in range(n):
            b[i] = a[i] if i % 3 else share - a[i] - a[i + 1] - a[i + 2]
        for i in range(n):
            risks[row, 1] += d[i] * b[i]
            for j in range(n):
                risks[row, 0] += b[i] * m[i, j] * b[j]
