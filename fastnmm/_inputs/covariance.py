"""Noise that is independent, or has a covariance that has been checked."""

from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._inputs import checks


class Noise(NamedTuple):
    sigma: Array
    covariance: Array | None = None
    root: Array | None = None  # root @ root.T is the covariance

    @classmethod
    def independent(cls, sigma: checks.Parameter, shape: tuple[int, ...]) -> "Noise":
        return cls(np.broadcast_to(sigma, shape).astype(float).ravel())

    @classmethod
    def correlated(cls, cov: Any, n: int | None = None) -> "Noise":
        matrix = checks.finite_floats(cov, "cov", ndim=2)
        if not matrix.size or matrix.shape != (n or len(matrix),) * 2:
            raise ValueError(f"cov has shape {matrix.shape}, but must be {(n, n) if n else 'square and not empty'}")
        # Judged as correlations, so that a variable of large scale cannot hide a fault among small ones.
        sigma = np.sqrt(np.abs(matrix.diagonal()))
        scale = np.where(sigma > 0, sigma, sigma.max() or 1)
        correlation = matrix / scale / scale[:, None]
        tolerance = max(8 * len(matrix) * float(np.finfo(working_dtype(np.asarray(cov).dtype)).eps), 1e-10)
        if np.abs(correlation - correlation.T).max() > tolerance:
            raise ValueError("cov is not symmetric")
        values, vectors = np.linalg.eigh(correlation)
        if values[0] < -tolerance:
            raise ValueError(
                f"cov is not positive semi-definite: as correlations, it has the eigenvalue {values[0]:.3g}"
            )
        values[values < len(matrix) * np.finfo(float).eps * values[-1]] = 0
        return cls(sigma, matrix, sigma[:, None] * ((vectors * np.sqrt(values)) @ vectors.T))

    @property
    def scale(self) -> float:
        return float(self.sigma.max())

    def shape_like(self, white: Array) -> Array:
        """Give this covariance to white noise, along its last axis."""
        return white * self.sigma if self.root is None else white @ self.root.T

    def covariance_with(self, j: int, weights: Array) -> float:
        """Of element j and the weighted sum of all."""
        return float(self.sigma[j] ** 2 * weights[j] if self.covariance is None else self.covariance[j] @ weights)
