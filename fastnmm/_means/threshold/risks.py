"""The exact risk of thresholding, and the threshold that is best in the worst case."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
from fastnmm._inputs.labels import labelled
from fastnmm._kernels.formulas import risks
from fastnmm._means.squares import without_overflow
from fastnmm._means.threshold.rules import times_sigma
from fastnmm._types import Axis, PerVector


def _risk(means: Vectors, threshold: ArrayLike, sigma: ArrayLike, soft: bool) -> Any:
    threshold = checks.parameter(threshold, "threshold", means.array, infinite=True)
    sigma = checks.parameter(sigma, "sigma", means.array)
    return without_overflow(lambda unit: means.total(risks.threshold_risk, threshold, sigma, constants=(soft, unit)))


@labelled("reduction")
def soft_risk(
    mu: ArrayLike,
    threshold: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Compute the exact expected total squared error of `soft_threshold`, when the means are `mu`.

    Parameters
    ----------
    mu : array_like
        The true means.
    threshold : float or array_like
        At least 0. An array must have as many dimensions as the data, and broadcast against it.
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
        The risk of each vector.

    Notes
    -----
    With a = (λ − μ)/σ, b = (λ + μ)/σ and p = Φ(−a) + Φ(−b) at the threshold λ, the risk is
    Σ μ²(1 − p) + (σ² + λ²)p − σ²(aφ(b) + bφ(a)).

    Examples
    --------
    >>> import fastnmm as nm
    >>> round(float(nm.soft_risk([0.0, 100.0], 2, sigma=1)), 4)
    5.0115
    """
    means = checks.vectors(mu, axis, workers, "mu")
    return means.shaped(_risk(means, threshold, sigma, soft=True), keepdims)


@labelled("reduction")
def hard_risk(
    mu: ArrayLike,
    threshold: ArrayLike,
    sigma: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    workers: int | None = None,
) -> PerVector:
    """Compute the exact expected total squared error of `hard_threshold`, when the means are `mu`.

    Parameters
    ----------
    mu : array_like
        The true means.
    threshold : float or array_like
        At least 0. An array must have as many dimensions as the data, and broadcast against it.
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
        The risk of each vector.

    Notes
    -----
    With a = (λ − μ)/σ, b = (λ + μ)/σ and p = Φ(−a) + Φ(−b) at the threshold λ, the risk is
    Σ μ²(1 − p) + σ²(p + aφ(a) + bφ(b)).

    Examples
    --------
    >>> import fastnmm as nm
    >>> round(float(nm.hard_risk([0.0, 100.0], 2, sigma=1)), 4)
    1.2615
    """
    means = checks.vectors(mu, axis, workers, "mu")
    return means.shaped(_risk(means, threshold, sigma, soft=False), keepdims)


@labelled("estimate", data="sigma")
def minimax_threshold(n: float, sigma: ArrayLike) -> PerVector:
    """Give the soft threshold with the best worst-case risk, relative to an oracle that keeps or kills each value.

    Parameters
    ----------
    n : int
        How many values there are.
    sigma : float or array_like
        The standard deviation of the noise.

    Returns
    -------
    float64 or ndarray
        σt, in sigma's shape, where (n + 1)·r(t) = 1 + t², and r is `soft_risk` at μ = 0 and σ = 1.

    References
    ----------
    .. [1] D. L. Donoho and I. M. Johnstone, "Ideal spatial adaptation by wavelet shrinkage", Biometrika 81 (1994),
       425–455.

    Examples
    --------
    >>> import fastnmm as nm
    >>> round(float(nm.minimax_threshold(1024, sigma=1)), 3)
    2.226
    """
    from scipy.optimize import brentq

    count = checks.count(n, "n", 1)
    multiple = brentq(lambda t: (count + 1) * soft_risk(0.0, t, 1.0) - 1 - t * t, 0, risks.FAR, xtol=1e-15)
    return times_sigma(multiple, sigma)
