"""Polynomials that stand in for a statistic in the cells that hold many elements.

Each interpolates the statistic at fixed places in its cell, and is checked at others. One that fails, as at a kink or a
jump, is left out, and its elements are evaluated directly. So the table changes the speed, and hardly the result.
"""

from collections.abc import Callable

import numpy as np

from fastnmm._kernels.cpu.bayes.cells import empty_index
from fastnmm._kernels.cpu.bayes.statistics import TERMS, fill_index
from fastnmm._kernels.formulas.bayes import Interpolant
from fastnmm._kernels.formulas.bayes_cells import COLUMN, COUNT, ROW, ROWS, base_and_width
from fastnmm._means.bayes.summary import Summary
from fastnmm._types import Floats, Integers

TOLERANCE = 4e-5  # in sigmas; or relative, for a probability

SHORTEST_VECTOR = 1 << 14  # evaluating a shorter one directly takes less time than making a table
_PAYBACK = 1.5  # a cell is worth a polynomial if it holds so many elements for each evaluation that making one takes
# A polynomial takes about 200 bytes. These keep all vectors' together within a tenth of the data, or else a few MB.
_ELEMENTS_PER_POLYNOMIAL = 256
_FREE_POLYNOMIALS = 1 << 14
_CELLS_AT_A_TIME = 1 << 12  # while they are made
_SPARSENESS = 2  # busy cells fill only part of each row, so rows need more slots if they are not to overlap
_FARTHEST_COLUMN = 2.0**32  # beyond it, the rounding of z comes near the tolerance

# Places across and up a cell, by whether sigma varies: Chebyshev's extrema, which include the edges, and the checks.
_EXTREMA = 0.0, 0.25, 0.75, 1.0
_NODES = {False: [(across, 0.0) for across in _EXTREMA], True: [(across, up) for up in _EXTREMA for across in _EXTREMA]}
_CHECKS = {False: [(0.5, 0.0)], True: [(0.5, 0.0), (0.5, 1.0), (0.0, 0.5), (1.0, 0.5), (0.5, 0.5)]}

Statistic = Callable[[Floats, Floats, Floats], Floats]  # of z, sigma and the vector's number

NO_TABLE = Interpolant(empty_index(0), np.full((1, 1, TERMS), np.nan))


def busy_cells(summary: Summary, sigma_varies: bool, vectors: int) -> Integers:
    """Return the row and the column of each cell that is worth a polynomial, where the data has so many vectors."""
    cells = summary.cells
    n = int(cells[:, COUNT].sum())
    if n < SHORTEST_VECTOR:
        return np.empty((0, 2), np.int64)

    # A cell of a coarser grid is taken to be evenly filled.
    row_bits, column_bits, _ = summary.dropped_bits()
    row_bits = row_bits if sigma_varies else 0
    sizes = 1 << (column_bits.astype(np.int64) + row_bits).clip(max=32)
    counts = cells[:, COUNT] / sizes
    pays = counts >= _PAYBACK * len(_NODES[sigma_varies] + _CHECKS[sigma_varies])
    busy = np.flatnonzero(pays & (np.abs(cells[:, COLUMN]) < _FARTHEST_COLUMN))
    busy = busy[np.argsort(-counts[busy], kind="stable")]
    busy = busy[np.cumsum(sizes[busy]) <= max(n // _ELEMENTS_PER_POLYNOMIAL, _FREE_POLYNOMIALS // vectors)]

    sizes = sizes[busy]
    within = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    corners: Integers = np.repeat(cells[busy][:, [ROW, COLUMN]].astype(np.int64), sizes, axis=0)
    corners += np.column_stack([within % (1 << row_bits), within >> row_bits])
    return corners


def _polynomials(
    exact: Statistic, cells: Integers, units: Floats, sigma_varies: bool, is_probability: bool
) -> tuple[Integers, Floats]:
    """Return the cells that pass their checks, and their coefficients."""
    nodes = len(_NODES[sigma_varies])
    across, up = np.transpose(_NODES[sigma_varies] + _CHECKS[sigma_varies])
    powers = np.polynomial.polynomial.polyvander2d(up, across, [nodes // TERMS - 1, TERMS - 1])
    numbers, rows = np.divmod(cells[:, :1], ROWS)

    # A value that is not finite fails its check. einsum, unlike BLAS, has the same bits on any number of threads.
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        bases, widths = base_and_width(rows, units[numbers])  # type: ignore[arg-type]
        z = (cells[:, 1:] + across) * widths
        sigma = bases + up * (widths / 2)  # a row is half as high as a column is wide
        values = exact(z, sigma, np.broadcast_to(numbers, z.shape).astype(float))
        if is_probability:
            values = np.log(values)
        changes = values - values[:, :1]  # so that a constant, such as a quantile on an atom, is exact
        coefficients = np.einsum("cn,pn->cp", changes[:, :nodes], np.linalg.inv(powers[:nodes]))
        errors = np.einsum("cp,kp->ck", coefficients, powers[nodes:]) - changes[:, nodes:]
        coefficients[:, 0] = values[:, 0]
        passed = (np.abs(errors) <= TOLERANCE * (1.0 if is_probability else bases)).all(axis=1)

    # Whether an interval excludes 0 must not hang on the tolerance, so no polynomial spans the edge of an atom there.
    is_zero = values == 0
    passed &= is_probability | is_zero.all(axis=1) | ~is_zero.any(axis=1)
    return cells[passed], coefficients[passed]


def tabulate(exact: Statistic, cells: Integers, units: Floats, sigma_varies: bool, is_probability: bool) -> Interpolant:
    """Return polynomials for the statistic in these cells, or for its logarithm if it is a probability."""
    parts = [
        _polynomials(exact, cells[start : start + _CELLS_AT_A_TIME], units, sigma_varies, is_probability)
        for start in range(0, len(cells), _CELLS_AT_A_TIME)
    ]
    cells, coefficients = map(np.concatenate, zip(*parts, strict=True))
    index = empty_index(_SPARSENESS * len(cells))
    fill_index(cells, index)
    padded = np.concatenate([np.full((1, coefficients.shape[1]), np.nan), coefficients])
    return Interpolant(index, np.ascontiguousarray(padded).reshape(len(padded), -1, TERMS))
