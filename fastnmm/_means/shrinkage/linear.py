"""Shrinkage by a given factor."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.operands import Operand
from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
from fastnmm._inputs.labels import labelled
from fastnmm._kernels.formulas.shrinkage import squared_deviation
from fastnmm._means.squares import in_data_units, largest_in_each, noise_unit, without_overflow
from fastnmm._types import Axis, PerVector


class OracleFactor(NamedTuple):
    """What `oracle_factor` returns.

    Attributes
    ----------
    factor : float64 or ndarray
        The best factor for each vector, between 0 and 1.
    risk : float64 or ndarray
        The risk of shrinking by it.

    Examples
    --------
    >>> import fastnmm as nm
    >>> nm.oracle_factor([1.0, -1.0], sigma=1)
    OracleFactor(factor=np.float64(0.5), risk=np.float64(1.0))
    """

    factor: PerVector
    risk: PerVector


def _in_doubles(value: ArrayLike, name: str, vectors: Vectors, signed: bool = False) -> Operand:
    checked = checks.parameter(value, name, vectors.array, signed=signed)
    return checked if isinstance(checked, float) else checked.astype(float, copy=False)


def _add_up(terms: Operand, vectors: Vectors) -> Any:
    """Return the sum over each vector of an operand, as if it had the data's shape."""
    if isinstance(terms, float):
        return np.float64(terms * vectors.length)
    own_length = terms.size if vectors.axis is None else terms.shape[vectors.axis]
    own_sums = terms.sum(axis=vectors.axis, keepdims=vectors.axis is not None)
    return vectors.computed(own_sums) * (vectors.length / max(own_length, 1))


def _squares_removed_plus_noise(vectors: Vectors, factor: Operand, sigma: Operand, noise_share: Operand) -> Any:
    """Return Σ(1 − factor)²z² + noise_share·σ², which is the form of both SURE and the risk."""

    @np.errstate(over="ignore", invalid="ignore")
    def in_units(unit: float) -> Any:
        removed = vectors.total(squared_deviation, 0.0, (1 - factor) * unit)
        return removed + _add_up(noise_share * (sigma * unit) * (sigma * unit), vectors)

    return without_overflow(in_units)


@labelled("reduction")
def linear_sure(
    z: ArrayLike,
    factor: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Estimate the total squared error of `factor * z`, without bias and without the means.

    Parameters
    ----------
    z : array_like
        The noisy values, which must be finite.
    factor : float or array_like
        What each value is multiplied by. An array must have as many dimensions as the data.
    sigma : float or array_like
        The standard deviation of the noise: one number, one for each vector, or one for each element. An array must
        have as many dimensions as the data.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    float64 or ndarray
        For each vector, Σ(1 − b)²z² + (2b − 1)σ², where b is the factor.

    Examples
    --------
    >>> import fastnmm as nm
    >>> float(nm.linear_sure([2.0, -2.0], 0.5, sigma=1))
    2.0
    """
    vectors = checks.vectors(z, axis, workers)
    kept = _in_doubles(factor, "factor", vectors, signed=True)
    noise = _in_doubles(sigma, "sigma", vectors)
    return vectors.shaped(_squares_removed_plus_noise(vectors, kept, noise, 2 * kept - 1), keepdims)


@labelled("reduction")
def linear_risk(
    mu: ArrayLike,
    factor: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Compute the exact expected total squared error of `factor * z`, when the means are `mu`.

    Parameters
    ----------
    mu : array_like
        The true means.
    factor : float or array_like
        What each value is multiplied by. An array must have as many dimensions as the data.
    sigma : float or array_like
        The standard deviation of the noise: one number, one for each vector, or one for each element. An array must
        have as many dimensions as the data.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    float64 or ndarray
        For each vector, Σ(1 − b)²μ² + b²σ², where b is the factor.

    Examples
    --------
    >>> import fastnmm as nm
    >>> float(nm.linear_risk([2.0, -2.0], 0.5, sigma=1))
    2.5
    """
    means = checks.vectors(mu, axis, workers, "mu")
    kept = _in_doubles(factor, "factor", means, signed=True)
    noise = _in_doubles(sigma, "sigma", means)
    return means.shaped(_squares_removed_plus_noise(means, kept, noise, kept * kept), keepdims)


@labelled("reduction")
def oracle_factor(
    mu: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> OracleFactor:
    """Find the one factor for each vector that minimises `linear_risk`. It needs the true means.

    Parameters
    ----------
    mu : array_like
        The true means.
    sigma : float or array_like
        The standard deviation of the noise: one number, one for each vector, or one for each element. An array must
        have as many dimensions as the data.
    axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.
    keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.
    workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.

    Returns
    -------
    OracleFactor
        The `factor` ‖μ‖²/(‖μ‖² + Σσ²), and its `risk`, which is that times Σσ².

    Examples
    --------
    >>> import fastnmm as nm
    >>> factor, risk = nm.oracle_factor([2.0, -2.0], sigma=1)
    >>> float(factor), float(risk)
    (0.8, 1.6)
    """
    means = checks.vectors(mu, axis, workers, "mu")
    noise = _in_doubles(sigma, "sigma", means)
    unit = noise_unit(largest_in_each(means, noise))

    signal = means.total(squared_deviation, 0.0, unit)
    scaled = noise * means.beside(unit)
    variance = _add_up(scaled * scaled, means)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        factor = np.where(variance > 0, 1 / (1 + variance / signal), 1.0)
    risk = in_data_units(factor * variance, unit)
    return OracleFactor(means.shaped(factor, keepdims), means.shaped(risk, keepdims))
