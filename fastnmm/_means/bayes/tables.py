"""Polynomials that stand in for a statistic in the cells that hold many elements.

Each interpolates the statistic at fixed places in its cell, and is checked at others. One that fails, as at a kink or a
jump, is left out, and its elements are evaluated directly. So the table changes the speed, and hardly the result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array
from fastnmm._kernels.cpu.bayes.cells import COLUMN, COUNT, ROW, SIGMA
from fastnmm._kernels.cpu.bayes.grid import COLUMNS_PER_SIGMA, ROW_SHIFT, ROWS
from fastnmm._kernels.cpu.bayes.statistics import TERMS, Table, index_of

TOLERANCE = 4e-5  # in sigmas; or relative, for a statistic that is a logarithm

_SHORTEST_VECTOR = 1 << 14  # evaluating a shorter one directly takes less time than making a table
_PAYBACK = 1.5  # a cell is worth a polynomial if it holds so many elements for each evaluation that making one takes
# A polynomial takes about 200 bytes. These keep all vectors' together within a tenth of the data, or else a few MB.
_ELEMENTS_PER_POLYNOMIAL = 256
_FREE_POLYNOMIALS = 1 << 14
_CELLS_AT_A_TIME = 1 << 12  # while they are made
_FARTHEST_COLUMN = 2.0**32  # beyond it, the rounding of z comes near the tolerance

# As shares of a cell's sides: Chebyshev's extrema, which include the edges, and the checks between them.
_NODES = 0.0, 0.25, 0.75, 1.0
_CHECKS = (0.5, 0.0), (0.5, 1.0), (0.0, 0.5), (1.0, 0.5), (0.5, 0.5)

Statistic = Callable[[Array, Array, Array], Array]  # of z, sigma and the vector's number


class BusyCells(NamedTuple):
    """The cells that are worth a polynomial."""

    positions: Array  # the row, with ROWS times the vector's number added, and the column
    bases: Array


class _Design(NamedTuple):
    across: Array  # the nodes, and then the checks
    up: Array
    fit: Array  # from the values at the nodes to the coefficients
    check: Array  # from the coefficients to the values at the checks


def _bases_of(rows: Array) -> Array:
    return (rows << ROW_SHIFT).view(np.float64)


def busy_cells(cells: Array, sigma_varies: bool, vectors: int) -> BusyCells:
    """Of one vector's summary, where the data has so many vectors."""
    n = int(cells[:, COUNT].sum())
    most = max(n // _ELEMENTS_PER_POLYNOMIAL, _FREE_POLYNOMIALS // vectors) if n >= _SHORTEST_VECTOR else 0
    pays = cells[:, COUNT] >= _PAYBACK * len(_design(sigma_varies).across)
    busy = cells[pays & (cells[:, ROW] > 0) & (np.abs(cells[:, COLUMN]) < _FARTHEST_COLUMN)]
    busy = busy[np.argsort(-busy[:, COUNT], kind="stable")[:most]]
    positions = np.ascontiguousarray(busy[:, [ROW, COLUMN]], np.int64)
    return BusyCells(positions, _bases_of(positions[:, 0]) if sigma_varies else busy[:, SIGMA])


def of_all_vectors(each: Sequence[BusyCells]) -> BusyCells:
    positions = np.concatenate([np.empty((0, 2), np.int64), *(cells.positions for cells in each)])
    bases = np.concatenate([np.empty(0), *(cells.bases for cells in each)])
    counts = np.array([len(cells.bases) for cells in each], int)
    positions[:, 0] += ROWS * np.repeat(np.arange(len(each)), counts)
    return BusyCells(positions, bases)


@functools.cache
def _design(sigma_varies: bool) -> _Design:
    heights = _NODES if sigma_varies else _NODES[:1]
    nodes = [(across, up) for up in heights for across in _NODES]
    across, up = np.array([*nodes, *(_CHECKS if sigma_varies else _CHECKS[:1])]).T
    powers = np.polynomial.polynomial.polyvander2d(up, across, [len(heights) - 1, TERMS - 1])
    return _Design(across, up, np.linalg.inv(powers[: len(nodes)]), powers[len(nodes) :])


def _table(positions: Array, coefficients: Array) -> Table:
    missing = np.full((1, coefficients.shape[1]), np.nan)
    padded = np.ascontiguousarray(np.concatenate([missing, coefficients]))
    return Table(index_of(positions), padded.reshape(len(padded), -1, TERMS))


def no_table() -> Table:
    return _table(np.empty((0, 2), np.int64), np.empty((0, TERMS)))


def _polynomials(exact: Statistic, cells: BusyCells, sigma_varies: bool, logarithmic: bool) -> tuple[Array, Array]:
    """The positions of the cells that pass their checks, and their coefficients."""
    design = _design(sigma_varies)
    nodes = len(design.fit)
    bases = cells.bases[:, None]
    rows, columns = cells.positions.T[:, :, None]
    heights = np.spacing(bases) * (1 << ROW_SHIFT)

    # A value that is not finite fails its check. einsum, unlike BLAS, has the same bits on any number of threads.
    with np.errstate(invalid="ignore", over="ignore"):
        z = (columns + design.across) * (bases / COLUMNS_PER_SIGMA)
        values = exact(z, bases + design.up * heights, (rows // ROWS).astype(float))
        changes = values - values[:, :1]  # so that a constant, such as a quantile on an atom, is exact
        coefficients = np.einsum("cn,pn->cp", changes[:, :nodes], design.fit)
        errors = np.einsum("cp,kp->ck", coefficients, design.check) - changes[:, nodes:]
        coefficients[:, 0] = values[:, 0]
        passed = (np.abs(errors) <= TOLERANCE * (1.0 if logarithmic else bases)).all(axis=1)

    # Whether an interval excludes 0 must not hang on the tolerance, so no polynomial spans the edge of an atom there.
    is_zero = values == 0
    passed &= is_zero.all(axis=1) | ~is_zero.any(axis=1)
    return cells.positions[passed], coefficients[passed]


def tabulate(exact: Statistic, cells: BusyCells, sigma_varies: bool, logarithmic: bool) -> Table:
    parts = []
    for start in range(0, len(cells.bases), _CELLS_AT_A_TIME):
        some = BusyCells(*(field[start : start + _CELLS_AT_A_TIME] for field in cells))
        parts.append(_polynomials(exact, some, sigma_varies, logarithmic))
    return _table(*map(np.concatenate, zip(*parts, strict=True)))
