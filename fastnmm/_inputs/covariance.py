"""Noise that is independent, or has a covariance that has been checked."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine import blas
from fastnmm._engine.blocks import working_dtype
from fastnmm._inputs import checks
from fastnmm._types import Floats

EPSILON = float(np.finfo(np.float64).eps)
LEAST_TOLERANCE = 1e-10  # on correlations: more than the arithmetic that made them is likely to have lost
SAME_SIGMA = 1e-12  # relatively; the diagonal of a computed correlation matrix is 1 only to rounding

# How far rounding may have moved a correlation. Four decimals are always allowed for, since a matrix that was rounded
# and then rescaled does not show it. Values with fewer than two, such as 0.9, are taken to be meant.
FINEST_ROUNDING = 0.5e-4
COARSEST_ROUNDING = 0.5e-2
MOST_DECIMALS = 12  # that are looked for
WORST_EIGENVALUE = -0.1  # that rounding excuses: two decimals reach it, by chance, at about 300 variables


def evident_rounding(values: Floats) -> float:
    """Return half a unit in the last decimal that any of the values uses, or 0 if they do not look rounded."""
    slack = 2 * float(np.finfo(np.float32).eps) * np.abs(values)  # they may have been stored as float32 since
    with np.errstate(over="ignore", invalid="ignore"):
        for decimals in range(MOST_DECIMALS + 1):
            if (np.abs(values - values.round(decimals)) <= slack).all():
                rounding = 0.5 / 10.0**decimals
                return rounding if rounding <= COARSEST_ROUNDING * np.abs(values).max() else 0.0
    return 0.0


def _least_excused(eigenvectors: Floats, correlation: Floats, covariance: Floats, scale: Floats) -> Floats:
    """Return how far below 0 rounding can have moved each eigenvalue. Errors of h move vᵀCv by at most |v|ᵀh|v|."""
    with np.errstate(over="ignore"):
        errors = np.maximum(evident_rounding(covariance) / scale / scale[:, None], evident_rounding(correlation))
    errors = errors.clip(FINEST_ROUNDING, COARSEST_ROUNDING)
    errors[covariance == 0] = 0  # or a banded matrix would be excused anything
    if (covariance.diagonal() == 1).all():
        np.fill_diagonal(errors, 0)

    sizes = np.abs(eigenvectors)
    return np.asarray(np.maximum(-np.sum(sizes * (errors @ sizes), axis=0), WORST_EIGENVALUE))


class Covariance(NamedTuple):
    """The standard deviations of some noise, and its covariance matrix unless it is independent."""

    sigma: Floats  # flat
    matrix: Floats | None = None
    root: Floats | None = None  # root @ root.T is the matrix

    @classmethod
    @blas.one_thread()
    def checked(cls, cov: ArrayLike, n: int | None = None, name: str = "cov") -> Self:
        """Return `cov` with its root. It must be positive semi-definite within its rounding."""
        covariance = checks.finite_floats(cov, name, ndim=2)
        if not covariance.size or covariance.shape != (n or len(covariance),) * 2:
            wanted = (n, n) if n else "square and not empty"
            raise ValueError(f"{name} has shape {covariance.shape}, but must be {wanted}")
        n = len(covariance)

        # Judged as correlations, so that a variable of large scale cannot hide a fault among small ones.
        sigma = np.sqrt(np.abs(covariance.diagonal()))
        scale = np.where(sigma > 0, sigma, sigma.max() or 1)
        correlation = covariance / scale / scale[:, None]
        precision = float(np.finfo(working_dtype(np.asarray(cov).dtype)).eps)
        tolerance = max(8 * n * precision, LEAST_TOLERANCE)
        if np.abs(correlation - correlation.T).max() > tolerance:
            raise ValueError(f"{name} is not symmetric")

        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        negative = eigenvalues < -tolerance
        suspects = eigenvectors[:, negative]
        if suspects.size and (eigenvalues[negative] < _least_excused(suspects, correlation, covariance, scale)).any():
            found = f"as correlations, it has the eigenvalue {eigenvalues[0]:.3g}, which rounding does not explain"
            raise ValueError(f"{name} is not positive semi-definite: {found}")

        eigenvalues[eigenvalues < n * EPSILON * eigenvalues[-1]] = 0
        root = (eigenvectors * np.sqrt(eigenvalues)) @ eigenvectors.T
        if negative.any():  # dropping those eigenvalues has raised the variances
            root /= np.where(sigma > 0, np.linalg.norm(root, axis=1), 1)[:, None]
        return cls(sigma, covariance, sigma[:, None] * root)

    @property
    def greatest_sigma(self) -> float:
        return float(self.sigma.max())

    def sigma_argument(self, shape: tuple[int, ...]) -> float | Floats:
        """Return the sigma that an estimator is given: one number, if that will do."""
        all_alike = self.sigma.min() >= (1 - SAME_SIGMA) * self.greatest_sigma
        return self.greatest_sigma if all_alike else self.sigma.reshape(shape)

    def in_units_of(self, unit: float) -> Self:
        if self.matrix is None or self.root is None:
            return type(self)(self.sigma / unit)
        return type(self)(self.sigma / unit, self.matrix / unit / unit, self.root / unit)

    def colour(self, white: Floats) -> Floats:
        """Return white noise with this covariance given to it, along its last axis."""
        return white * self.sigma if self.root is None else blas.product(white, self.root.T)

    def covariance_with(self, j: int, weights: Floats) -> float:
        """Return the covariance of element j with the weighted sum of all the elements."""
        return float(self.sigma[j] ** 2 * weights[j] if self.matrix is None else self.matrix[j] @ weights)
