"""Polynomials that stand in for a statistic in the cells that hold many elements.

Each interpolates the statistic at fixed places in its cell, and is checked at others. One that fails, as at a kink or a
jump, is left out, and its elements are evaluated directly. So the table changes the speed, and hardly the result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.cpu.bayes.cells import COLUMN, COUNT, ROW, empty_index
from fastnmm._kernels.cpu.bayes.statistics import TERMS, fill_index
from fastnmm._kernels.formulas.bayes import Interpolant
from fastnmm._kernels.formulas.bayes_cells import COLUMNS_PER_SIGMA, ROW_SHIFT, ROWS
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS
from fastnmm._means.bayes.summary import GRIDS, Summary
from fastnmm._types import Array, Floats, Integers

TOLERANCE = 4e-5  # in sigmas; or relative, for a probability

SHORTEST_VECTOR = 1 << 14  # evaluating a shorter one directly takes less time than making a table
_PAYBACK = 1.5  # a cell is worth a polynomial if it holds so many elements for each evaluation that making one takes
# A polynomial takes about 200 bytes. These keep all vectors' together within a tenth of the data, or else a few MB.
_ELEMENTS_PER_POLYNOMIAL = 256
_FREE_POLYNOMIALS = 1 << 14
_CELLS_AT_A_TIME = 1 << 12  # while they are made
_SPARSENESS = 2  # busy cells fill only part of each row, so rows need more slots if they are not to overlap
_FARTHEST_COLUMN = 2.0**32  # beyond it, the rounding of z comes near the tolerance

# As shares of a cell's sides: Chebyshev's extrema, which include the edges, and the checks between them.
_NODES = 0.0, 0.25, 0.75, 1.0
_CHECKS = (0.5, 0.0), (0.5, 1.0), (0.0, 0.5), (1.0, 0.5), (0.5, 0.5)

Statistic = Callable[[Floats, Floats, Floats], Floats]  # of z, sigma and the vector's number

NO_TABLE = Interpolant(empty_index(0), np.full((1, 1, TERMS), np.nan))


class _Design(NamedTuple):
    across: Array  # the nodes, and then the checks
    up: Array
    fit: Array  # from the values at the nodes to the coefficients
    check: Array  # from the coefficients to the values at the checks


def busy_cells(summary: Summary, sigma_varies: bool, vectors: int) -> Integers | None:
    """Return the row and the column of each cell that is worth a polynomial, where the data has so many vectors."""
    cells = summary.cells
    n = int(cells[:, COUNT].sum())
    if n < SHORTEST_VECTOR:
        return None

    # A cell of a coarser grid is taken to be evenly filled.
    grid = GRIDS[summary.grid]
    row_bits = grid.row_bits if sigma_varies else 0
    sizes = 1 << (grid.column_bits_at(cells[:, COLUMN]).astype(np.int64) + row_bits).clip(max=32)
    counts = cells[:, COUNT] / sizes
    pays = (counts >= _PAYBACK * len(_design(sigma_varies).across)) & (np.abs(cells[:, COLUMN]) < _FARTHEST_COLUMN)
    busy = np.flatnonzero(pays)
    busy = busy[np.argsort(-counts[busy], kind="stable")]
    busy = busy[np.cumsum(sizes[busy]) <= max(n // _ELEMENTS_PER_POLYNOMIAL, _FREE_POLYNOMIALS // vectors)]

    sizes = sizes[busy]
    within = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    corners: Integers = np.repeat(cells[busy][:, [ROW, COLUMN]].astype(np.int64), sizes, axis=0)
    corners += np.column_stack([within % (1 << row_bits), within >> row_bits])
    return corners


def of_all_vectors(each: Sequence[Integers | None]) -> Integers:
    """Return the busy cells together, with ROWS times its vector's number added to the row of each."""
    numbered = [cells + np.array([ROWS * number, 0]) for number, cells in enumerate(each) if cells is not None]
    return np.concatenate([np.empty((0, 2), np.int64), *numbered])


@functools.cache
def _design(sigma_varies: bool) -> _Design:
    heights = _NODES if sigma_varies else _NODES[:1]
    nodes = [(across, up) for up in heights for across in _NODES]
    across, up = np.array([*nodes, *(_CHECKS if sigma_varies else _CHECKS[:1])]).T
    powers = np.polynomial.polynomial.polyvander2d(up, across, [len(heights) - 1, TERMS - 1])
    return _Design(across, up, np.linalg.inv(powers[: len(nodes)]), powers[len(nodes) :])


def _polynomials(
    exact: Statistic, cells: Integers, units: Floats, sigma_varies: bool, is_probability: bool
) -> tuple[Integers, Floats]:
    """Return the cells that pass their checks, and their coefficients."""
    design = _design(sigma_varies)
    nodes = len(design.fit)
    numbers, rows = np.divmod(cells[:, :1], ROWS)
    bases = (rows << ROW_SHIFT).view(np.float64) * units[numbers]
    octaves = (rows << ROW_SHIFT >> MANTISSA_BITS << MANTISSA_BITS).view(np.float64) * units[numbers]

    # A value that is not finite fails its check. einsum, unlike BLAS, has the same bits on any number of threads.
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        z = (cells[:, 1:] + design.across) * (octaves / COLUMNS_PER_SIGMA)
        sigma = bases + design.up * (octaves * 2.0 ** (ROW_SHIFT - MANTISSA_BITS))
        values = exact(z, sigma, np.broadcast_to(numbers, z.shape).astype(float))
        if is_probability:
            values = np.log(values)
        changes = values - values[:, :1]  # so that a constant, such as a quantile on an atom, is exact
        coefficients = np.einsum("cn,pn->cp", changes[:, :nodes], design.fit)
        errors = np.einsum("cp,kp->ck", coefficients, design.check) - changes[:, nodes:]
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
