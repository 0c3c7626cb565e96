"""Where the means and their sigma come from: repeated measurements, and the residuals of a smoother."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._inputs.labels import pairwise
from fastnmm._inputs.public import public
from fastnmm._means.squares import unit_of_largest
from fastnmm._types import Estimate, Floats

# A smoother this close to the identity, in Frobenius norm, leaves residuals that are mostly rounding.
LEAST_DISTANCE_FROM_IDENTITY = 1e-8


class _MeansAndSigma(NamedTuple):
    means: Estimate
    sigma: Floats


class ExperimentMeans(_MeansAndSigma):
    """What `experiment_means` returns. It unpacks into the means and their sigma.

    Attributes
    ----------
    means : ndarray
        The mean of each quantity's measurements.
    sigma : ndarray
        The standard error of each mean.
    df : ndarray
        The degrees of freedom of each sigma, as `empirical_bayes` takes them.

    Examples
    --------
    >>> means, sigma = experiment_means([[1.0, 10.0], [3.0, 12.0]])
    >>> means
    array([ 2., 11.])
    """

    df: Floats | None

    def __new__(cls, means: Estimate, sigma: Floats, df: Floats | None = None) -> Self:
        result = super().__new__(cls, means, sigma)
        result.df = df
        return result

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{**self._asdict(), "df": self.df, **changes})


def experiment_means(table: ArrayLike, *, axis: int | str = 0, pooled: bool = True) -> ExperimentMeans:
    """Turn repeated measurements into a mean for each quantity, and the sigma of each mean.

    Parameters
    ----------
    table : array_like
        The measurements. NaN or NA is a missing one. A DataFrame or a DataArray keeps its quantities' labels.
    axis : int or str, default 0
        The axis along which measurements repeat. The others index the quantities.
    pooled : bool, default True
        Whether all measurements have one variance, so that sigmas differ only where the counts do. Otherwise each
        quantity has its own, and needs two measurements.

    Returns
    -------
    ExperimentMeans
        ``(means, sigma)``, and the attribute `df`, each with the table's shape less `axis`.

    Notes
    -----
    With nᵢ measurements of quantity i, whose squared deviations from their mean add up to Sᵢ, sigma is sᵢ/√nᵢ.
    Pooled, s² = ΣSᵢ / Σ(nᵢ − 1). Otherwise sᵢ² = Sᵢ / (nᵢ − 1). `df` is the divisor.

    Examples
    --------
    >>> experiment_means([[1.0, 10.0], [3.0, 12.0]])
    ExperimentMeans(means=array([ 2., 11.]), sigma=array([1., 1.]))
    """
    return ExperimentMeans(*_means_sigma_and_df(table, axis=axis, pooled=pooled))


@public("reduction")
def _means_sigma_and_df(table: ArrayLike, *, axis: int | str, pooled: bool) -> tuple[Estimate, Floats, Floats]:
    given = checks.in_memory(table, "table")
    along = checks.axis(axis, given.ndim)

    values = given.astype(np.float64)
    present = ~np.isnan(values)
    values[~present] = 0
    checks.require_finite(values, "table")

    counts = np.sum(present, axis=along, keepdims=True)
    too_few = np.atleast_1d(counts.squeeze(along)) < (1 if pooled else 2)
    if too_few.any():
        index = np.argwhere(too_few)[0].tolist()
        quantity = index[0] if len(index) == 1 else tuple(index)
        raise ValueError(f"table has {'no' if pooled else 'fewer than two'} measurements of quantity {quantity}")
    if counts.max(initial=0) < 2:
        raise ValueError("table needs two measurements of some quantity to show their variance")

    units = unit_of_largest(values, along)
    values /= units
    means = values.sum(axis=along, keepdims=True) / counts
    squares = np.sum((values - means) ** 2, axis=along, keepdims=True, where=present)

    df = np.full(counts.shape, np.sum(counts - 1) if pooled else counts - 1, float)
    # Deviations are divided down before they return to the data's units, and squared only by hypot, lest they overflow.
    most = counts.max(initial=0) if pooled else counts
    errors = np.sqrt(squares / df / most) * units
    sigma = np.hypot.reduce(errors, axis=None) * np.sqrt(most / counts) if pooled else errors

    means = (means * units).astype(np.result_type(given.dtype, np.float32))
    return means.squeeze(along), sigma.squeeze(along), df.squeeze(along)


@public("other", smoother=pairwise)
def smoother_sigma(y: ArrayLike, smoother: ArrayLike) -> np.float64:
    """Estimate sigma from the residuals of a linear smoother.

    Parameters
    ----------
    y : array_like, shape (m,)
        The data.
    smoother : array_like, shape (m, m)
        The matrix L whose fit is ``L @ y``. If both are labelled, its rows and columns are aligned with `y`.

    Returns
    -------
    numpy.float64
        The standard deviation of the noise in `y`.

    Notes
    -----
    The estimate is ‖y − Ly‖ / √(m − 2 tr L + tr LᵀL). Its square is unbiased if the smoother reproduces the true
    curve, and too large otherwise.

    Examples
    --------
    >>> float(smoother_sigma([1.0, 2.0, 3.0], np.full((3, 3), 1 / 3)).round(9))
    1.0
    """
    values = checks.finite_floats(y, "y", ndim=1)
    matrix = checks.finite_floats(smoother, "smoother", ndim=2)
    if matrix.shape != (values.size, values.size):
        raise ValueError(f"smoother has shape {matrix.shape}, but y needs {(values.size, values.size)}")

    residual_maker = np.eye(values.size) - matrix
    root_of_freedom = np.linalg.norm(residual_maker)
    if root_of_freedom < LEAST_DISTANCE_FROM_IDENTITY:
        raise ValueError("smoother returns y as it is, which leaves no residuals to show sigma")

    unit = unit_of_largest(values).item()
    residuals = residual_maker @ (values / unit)
    return np.float64(np.linalg.norm(residuals) / root_of_freedom * unit)
