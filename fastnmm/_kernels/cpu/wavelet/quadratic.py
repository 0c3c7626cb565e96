"""The normal equations of a fit, and their solution within bounds.

SciPy's bounded least squares takes milliseconds and holds the GIL, which is most of the cost for a small signal.
"""

from numba import config
from numba.core.codegen import get_host_cpu_features

from fastnmm._kernels.compiler import kernel, leaf_helper
from fastnmm._kernels.cpu.simd.operations import lanes_in, load, load_some, store_some, total
from fastnmm._kernels.cpu.wavelet.steps import LINE
from fastnmm._kernels.formulas.primitives import muladd
from fastnmm._types import Array

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

# Bytes in each of nine sums that must stay in registers. AVX2 has only 16, of half a line each.
SUM = LINE if "+avx512f" in _FEATURES else LINE // 2
RUN = 2048  # samples summed in the data's precision before they are added to a float64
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


@kernel
def minimise_in_unit_box(matrices: Array, linear: Array, points: Array, tables: Array, work: Array) -> None:
    """Move each point x to the minimum of xᵀ·matrix·x/2 − linearᵀx over 0 ≤ x ≤ 1, by an active-set method.

    `tables` is a copy of the matrices, which is used up. `work` has three rows like a point.
    """
    n = points.shape[1]
    free, descent, step = work[0], work[1], work[2]
    for row in range(len(points)):
        matrix, table, x = matrices[row], tables[row], points[row]
        for i in range(n):
            free[i] = 0 < x[i] < 1
            if free[i]:
                _sweep(table, i, 1.0)

        at_minimum = False  # over the free unknowns
        for _ in range(ROUNDS * n):
            strongest = NEGLIGIBLE
            released = -1
            for i in range(n):
                slope = linear[row, i]
                for j in range(n):
                    slope -= matrix[i, j] * x[j]
                descent[i] = slope
                inward = (slope if x[i] <= 0 else -slope) / matrix[i, i]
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
                move = 0.0
                for j in range(n if free[i] else 0):
                    move -= table[i, j] * descent[j] * free[j]
                step[i] = move
                if move and ((move > 0) - x[i]) / move < length:
                    length = ((move > 0) - x[i]) / move
                    blocked = i
            for i in range(n):
                moved = x[i] + length * step[i]
                x[i] = 0.0 if moved < 0 else 1.0 if moved > 1 else moved

            at_minimum = blocked < 0
            if not at_minimum:
                x[blocked] = step[blocked] > 0
                free[blocked] = 0
                _sweep(table, blocked, -1.0)
