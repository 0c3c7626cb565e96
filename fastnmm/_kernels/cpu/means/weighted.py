"""The exact search for the SURE-optimal soft threshold, with a sigma for each element.

The count, the sum of squares and the sum of variances at the edges of bins bound SURE's excess within each (see
`formulas.searches`), which rules out most of them. The unit of squares is taken from the largest sigma.
"""

import numpy as np

from fastnmm._kernels.compiler import helper, kernel
from fastnmm._kernels.cpu.means import passes
from fastnmm._kernels.cpu.means.sure import STALLED, VALUES_A_BIN, lay_bins
from fastnmm._kernels.cpu.means.windows import extent, shell_sort
from fastnmm._kernels.cpu.simd.operands import Operands, row_operand
from fastnmm._kernels.cpu.simd.operations import read_only
from fastnmm._kernels.formulas import searches as formulas
from fastnmm._kernels.formulas.elementary import add_compensated
from fastnmm._kernels.formulas.searches import COUNT, ERRORS, SQUARES, SUMS, VARIANCES, excess_at
from fastnmm._types import Array

MOST_BINS = 1 << 11  # up to twice as many are used, and they stay in the second-level cache
FEW = 24  # pairs that are quicker to sort than to bin again
MARGIN = 1e-8  # of the terms of a bound: more than rounding can move the sums of 2²⁴ values


@kernel
def bound_bins(table: Array, origin: float, width: float, below: Array, n: int, unit: float, bounds: Array) -> float:
    """Write a lower bound on the excess within each bin, and return an upper bound on the least excess of all."""
    count, squares, variances = below[COUNT], below[SQUARES], below[VARIANCES]
    ceiling = 0.0  # the excess at a threshold of 0 is at most that
    for j in range(bounds.size):
        left_edge = (origin + j) * (width * unit)
        right_edge = left_edge + width * unit
        variances += table[j, VARIANCES]
        at_left = excess_at(squares, n - count, left_edge * left_edge)
        bounds[j] = (1 - MARGIN) * at_left - (1 + MARGIN) * 2 * variances if table[j, COUNT] else np.inf

        count += table[j, COUNT]
        squares += table[j, SQUARES]
        at_right = excess_at(squares, n - count, right_edge * right_edge)
        ceiling = min(ceiling, (1 + MARGIN) * at_right - (1 - MARGIN) * 2 * variances)
    return ceiling


@helper
def _shrink_window(
    values: Array, sigmas: Array, low: float, high: float, n: int, unit: float, below: Array, kept: Array
) -> int:
    """Bin, prune and sift once, and add what is dropped to the sums `below`. Returns how many pairs are left."""
    if values.size > FEW:
        wanted = min(values.size // VALUES_A_BIN + FEW, MOST_BINS)
        origin, width, bins = lay_bins(low, high, wanted)
        table = np.zeros((bins + passes.SPARE, SUMS))
        bounds = np.empty(bins)
        passes.weigh(values, sigmas, (low, high, unit), (origin, width, bins), table)
        ceiling = bound_bins(table, origin, width, below, n, unit, bounds)

        first = stop = 0
        for j in range(bins):
            if bounds[j] <= ceiling:
                first = first if stop else j
                stop = j + 1
        low = (origin + first) * width
        high = min((origin + stop) * width, high)

    sums = np.zeros(formulas.SIFTED_COLUMNS)
    passes.sift(values, sigmas, (low, high, unit), sums, kept, np.zeros(1, np.int64))
    for column in range(SUMS):
        below[column] += sums[column] + sums[ERRORS + column]
    return int(sums[formulas.INSIDE])


@kernel
def sweep(ordered: Array, size: int, n: int, unit: float, below: Array) -> tuple[float, float]:
    """Return the least excess at these sorted pairs, and the smallest magnitude that attains it."""
    height = below[SQUARES] - 2 * below[VARIANCES]
    return formulas.weighted_sweep(ordered[0], ordered[1], 0, size, n - below[COUNT], height, unit)


@kernel
def sweep_curve(ordered: Array, sigmas: Array, unit: float, sure: Array) -> None:
    """Write SURE at 0 and at each sorted magnitude, in `unit`s. Within a run of equal values only the last is right."""
    n = ordered.size
    height = height_low = 0.0
    for i in range(n):
        height, height_low = add_compensated(height, height_low, (sigmas[i] * unit) ** 2)
    sure[0] = height + height_low
    for i in range(n):
        square = (ordered[i] * unit) ** 2
        height, height_low = add_compensated(height, height_low, square - 2 * (sigmas[i] * unit) ** 2)
        sure[i + 1] = excess_at(height + height_low, n - 1 - i, square)


@helper
def _search(z: Array, sigmas: Array, largest_sigma: float, max_threshold: float, kept: Array) -> tuple[float, float]:
    """Return the best threshold for one vector, and its SURE: NaN unless all values are finite."""
    n = z.size
    if np.isnan(extent(z, 0, n)[1]):
        return np.nan, np.nan
    unit = formulas.unit_for(largest_sigma)
    below = np.zeros(SUMS)
    size = _shrink_window(z, sigmas, 0.0, formulas.search_limit(n, largest_sigma, max_threshold), n, unit, below, kept)
    variance = below[formulas.ALL_VARIANCES]

    while size > FEW:
        values, sigmas = read_only(kept[0][:size]), read_only(kept[1][:size])
        low, high = extent(values, 0, size)
        if low == high:
            break
        size = _shrink_window(values, sigmas, low, formulas.just_above(high), n, unit, below, kept)
        if size > STALLED * values.size:
            break
    shell_sort(kept[0], size, kept[1])
    excess, winner = sweep(kept, size, n, unit, below)
    return formulas.threshold_and_sure(excess, winner, variance, unit)


@helper
def search_rows(z: Array, operands: Operands, results: Array, first_row: int) -> None:
    """Write the best threshold of each row, and its SURE.

    The operands are the largest sigma, the greatest threshold allowed, and the sigma of each element.
    """
    largest_sigma, max_threshold, sigmas = operands
    kept = np.empty((2, z.shape[1]))
    for row in range(len(z)):
        largest, own_max = row_operand(largest_sigma, first_row + row), row_operand(max_threshold, first_row + row)
        results[row, 0], results[row, 1] = _search(z[row], sigmas[first_row + row], largest, own_max, kept)
