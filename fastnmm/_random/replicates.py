"""The data of a simulation. Replicate r depends on the key and on r alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fastnmm._engine import blas
from fastnmm._engine.blocks import Array
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Parameter
from fastnmm._inputs.covariance import Noise
from fastnmm._inputs.labels import Labels, elementwise, pairwise
from fastnmm._inputs.labels.libraries import is_labelled, labels_of
from fastnmm._kernels.cpu.random import losses
from fastnmm._random import streams

# Means and noise get generators of their own, so that a study can change the one and keep the other.
MEANS_BRANCH = 0
NOISE_BRANCH = 1


class Batch(NamedTuple):
    numbers: range  # of the replicates
    z: Array  # a row for each
    mu: Array  # a row for each, or one for all


@dataclass(frozen=True)
class Model:
    """How replicates are drawn: mu + sigma·noise, or mu + root·noise."""

    key: Array
    mu: Array  # those of replicate 0, if they are random
    sigma: Parameter
    covariance_root: Array | None
    draw_mu: Callable[[np.random.Generator], Any] | None
    draw_noise: Callable[[np.random.Generator, tuple[int, ...]], Any] | None
    labels: Labels | None  # of mu

    @classmethod
    def of(cls, key: Array, mu: Any, sigma: Any, cov: Any, noise: Any) -> Self:
        if (sigma is None) == (cov is None):
            raise ValueError("give exactly one of sigma and cov")
        if noise is not None and not callable(noise):
            raise TypeError(f"noise must be a function of (rng, shape), not {noise!r}")

        draw_mu = mu if callable(mu) else None
        if draw_mu is not None:
            mu = draw_mu(streams.side_generator(key, MEANS_BRANCH, 0))
        labels = labels_of(mu) if is_labelled(mu) else None
        means = checks.finite_floats(elementwise(mu, "mu", None), "mu", ndim=1).copy()
        if not means.size:
            raise ValueError("mu is empty")

        root = None
        if cov is None:
            sigma = checks.parameter(elementwise(sigma, "sigma", labels), "sigma", means)
        else:
            correlated = Noise.correlated(pairwise(cov, "cov", labels), means.size)
            sigma = correlated.sigma_argument(means.shape)
            root = correlated.root
        return cls(key, means, sigma, root, draw_mu, noise, labels)

    @property
    def calls_users_code(self) -> bool:
        return self.draw_mu is not None or self.draw_noise is not None

    @property
    def is_plain(self) -> bool:
        """Whether the means are fixed, and the noise is independent and normal with one sigma."""
        return type(self.sigma) is float and self.covariance_root is None and not self.calls_users_code

    def draw(self, numbers: range) -> Batch:
        z = self._noise(numbers)
        mu = self._means(numbers)
        losses.add_means(z, mu)
        return Batch(numbers, z, mu)

    def _means(self, numbers: range) -> Array:
        if self.draw_mu is None:
            return self.mu[np.newaxis]
        return self._rows_of(self.draw_mu, "mu", MEANS_BRANCH, numbers)

    def _noise(self, numbers: range) -> Array:
        if self.draw_noise is not None:
            white = self._rows_of(self.draw_noise, "noise", NOISE_BRANCH, numbers, self.mu.shape)
        elif self.covariance_root is None and type(self.sigma) is float:
            return streams.rows_of_normals(self.key, numbers, self.mu.size, self.sigma)
        else:
            white = streams.rows_of_normals(self.key, numbers, self.mu.size)

        if self.covariance_root is not None:
            return blas.product(white, self.covariance_root.T)
        white *= self.sigma
        return white

    def _rows_of(self, function: Callable[..., Any], name: str, branch: int, numbers: range, *arguments: Any) -> Array:
        """What a user's function returns for each replicate's generator."""
        rows = np.empty((len(numbers), self.mu.size))
        for row, number in zip(rows, numbers, strict=True):
            returned = function(streams.side_generator(self.key, branch, number), *arguments)
            values = checks.in_memory(elementwise(returned, name, self.labels), f"the result of {name}")
            if values.shape != row.shape:
                raise ValueError(f"{name} returned shape {values.shape} for replicate {number}, and not {row.shape}")
            row[:] = values
        require_finite_rows(rows, name, numbers)
        return rows


def require_finite_rows(rows: Array, source: str, numbers: range) -> None:
    if found := checks.first_not_finite(rows):
        row, index = found
        raise ValueError(f"{source} returned a NaN or an infinity at index {index} of replicate {numbers[row]}")
