"""Where the means and their sigma come from: repeated measurements, and the residuals of a smoother."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._inputs import checks


class ExperimentMeans(NamedTuple):
    means: Array
    sigma: Array


def experiment_means(table: ArrayLike, *, axis: int = 0, pooled: bool = True) -> ExperimentMeans:
    """The mean of the measurements along `axis`, and the sigma of each mean. NaN is a missing measurement.

    If `pooled`, all measurements are taken to have one variance, so sigmas differ only where the counts do.

    >>> experiment_means([[1.0, 10.0], [3.0, 12.0]])
    ExperimentMeans(means=array([ 2., 11.]), sigma=array([1., 1.]))
    """
    given = checks.in_memory(table, "table")
    along, values = checks.axis(axis, given.ndim), given.astype(float)
    missing = np.isnan(values)
    values[missing] = 0
    checks.require_finite(values, "table")
    counts, needed = np.sum(~missing, axis=along, keepdims=True), 1 if pooled else 2
    if (counts < needed).any():
        where = np.argwhere(np.atleast_1d(counts.squeeze(along)) < needed)[0].tolist()
        how_many, quantity = "no" if pooled else "fewer than two", where[0] if len(where) == 1 else tuple(where)
        raise ValueError(f"table has {how_many} measurements of quantity {quantity}")
    if counts.max(initial=0) < 2:
        raise ValueError("table needs two measurements of some quantity to show their variance")
    means = values.sum(axis=along, keepdims=True) / counts
    squares = np.sum((values - means) ** 2, axis=along, keepdims=True, where=~missing)
    variance = squares.sum() / (counts - 1).sum() if pooled else squares / (counts - 1)
    return ExperimentMeans(
        means.squeeze(along).astype(working_dtype(given.dtype)), np.sqrt(variance / counts).squeeze(along)
    )


def smoother_sigma(y: ArrayLike, smoother: ArrayLike) -> np.float64:
    """Sigma from the residuals of the linear fit `smoother @ y`: ‖y − Ly‖/√(m − 2 tr L + tr LᵀL).

    >>> float(smoother_sigma([1.0, 2.0, 3.0], np.full((3, 3), 1 / 3)).round(9))
    1.0
    """
    values, matrix = checks.finite_floats(y, "y", ndim=1), checks.finite_floats(smoother, "smoother", ndim=2)
    if matrix.shape != (values.size,) * 2:
        raise ValueError(f"smoother has shape {matrix.shape}, but y needs {(values.size,) * 2}")
    residual_maker = np.eye(values.size) - matrix
    if (freedom := np.linalg.norm(residual_maker)) < 1e-8:
        raise ValueError("smoother returns y as it is, which leaves no residuals to show sigma")
    return np.float64(np.linalg.norm(residual_maker @ values) / freedom)
