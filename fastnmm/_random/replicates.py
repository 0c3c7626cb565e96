"""The data of a simulation. Replicate r depends on the key and on r alone."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from fastnmm._engine import blas, gpu
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Parameter
from fastnmm._inputs.covariance import Covariance
from fastnmm._inputs.foreign import is_labelled
from fastnmm._inputs.labels import elementwise, labels_of, pairwise
from fastnmm._kernels.cpu.random import losses
from fastnmm._random import streams
from fastnmm._types import Array, Floats

# Each function gets generators of its own, so that a study can change one and keep the draws of the others.
BRANCHES = {"mu": 0, "noise": 1, "sigma": 2}


class DrawnBatch(NamedTuple):
    """Consecutive replicates, one in each row. An array of means or sigmas that all of them share has just one row."""

    numbers: range
    z: Floats
    mu: Floats
    sigma: Parameter  # a float if it is one number for all, and one column if it is a number for each

    def part(self, numbers: range) -> Self:
        """Return a view of some of the replicates."""
        rows = slice(numbers.start - self.numbers.start, numbers.stop - self.numbers.start)
        mu, sigma = (each if type(each) is float or len(each) == 1 else each[rows] for each in (self.mu, self.sigma))
        return type(self)(numbers, self.z[rows], mu, sigma)

    def with_own_data(self) -> Self:
        """Return the same replicates with a copy of `z`, for an estimator that may overwrite it."""
        return self._replace(z=self.z.copy())

    def sigmas(self) -> list[Parameter]:
        """Return each replicate's sigma, as a float or a vector."""
        if type(self.sigma) is float:
            return [self.sigma] * len(self.z)
        rows = self.sigma[:, 0].tolist() if self.sigma.shape[1] == 1 else list(self.sigma)
        return rows * (len(self.z) if len(rows) == 1 else 1)


class Model:
    """How replicates are drawn: mu + sigma·noise, or mu + root·noise. A random `mu` or `sigma` is replicate 0's."""

    def __init__(self, key: Array, mu: Any, sigma: Any, cov: Any, noise: Any) -> None:
        if (sigma is None) == (cov is None):
            raise ValueError("give exactly one of sigma and cov")
        if noise is not None and not callable(noise):
            raise TypeError(f"noise must be a function of (rng, shape), not {noise!r}")
        self.key = key
        given = {"mu": mu, "sigma": sigma, "noise": noise}
        self.functions: dict[str, Callable[..., Any]] = {name: f for name, f in given.items() if callable(f)}

        if "mu" in self.functions:
            mu = self._call("mu", 0)
        self.labels = labels_of(mu) if is_labelled(mu) else None
        self.mu = checks.finite_floats(elementwise(mu, "mu", None), "mu", ndim=1).copy()
        if not self.mu.size:
            raise ValueError("mu is empty")

        self.covariance_root: Floats | None = None
        if cov is None:
            self.sigma = self._checked_sigma(self._call("sigma", 0) if "sigma" in self.functions else sigma, "sigma")
        else:
            correlated = Covariance.checked(pairwise(cov, "cov", self.labels), self.mu.size)
            self.sigma = correlated.sigma_argument(self.mu.shape)
            self.covariance_root = correlated.root

    @property
    def is_plain(self) -> bool:
        """Return whether the means are fixed, and the noise is independent and normal with one fixed sigma."""
        return type(self.sigma) is float and self.covariance_root is None and not self.functions

    def for_kernels(self, first: int) -> losses.Replicates:
        """Return what a kernel needs to draw the replicates of a plain model, from the one numbered `first` on."""
        return losses.Replicates(self.key, streams.quantile_table(), self.mu, self.sigma, first)

    def empty(self, numbers: range) -> DrawnBatch:
        """Return room for these replicates, with whatever is not random already in place."""
        z = np.empty((len(numbers), self.mu.size))
        mu = np.empty_like(z) if "mu" in self.functions else self.mu[np.newaxis]
        if "sigma" in self.functions:
            return DrawnBatch(numbers, z, mu, np.empty((len(z), np.size(self.sigma))))
        return DrawnBatch(numbers, z, mu, self.sigma if type(self.sigma) is float else self.sigma[np.newaxis])

    def draw(self, numbers: range, room: DrawnBatch | None = None) -> DrawnBatch:
        """Return these replicates, in their part of `room` if that is given."""
        batch = self.empty(numbers) if room is None else room.part(numbers)
        if "sigma" in self.functions:
            batch.sigma[:] = list(self._sigmas(numbers))
        if "mu" in self.functions:
            self._fill_from("mu", numbers, batch.mu)
        self._fill_with_noise(batch)
        losses.add_means(batch.z, batch.mu)
        return batch

    def draw_on_gpu(self, numbers: range) -> DrawnBatch:
        """Return these replicates on the current GPU. A user's functions run on the host, and so do their draws."""
        cupy = gpu.cupy()
        if self.functions:
            _, z, mu, sigma = self.draw(numbers)
            z = cupy.asarray(z)
            return DrawnBatch(numbers, z, cupy.asarray(mu), gpu.beside(z, sigma))
        z = cupy.empty((len(numbers), self.mu.size))
        sigma = self.sigma if type(self.sigma) is float else cupy.asarray(self.sigma[np.newaxis])
        batch = DrawnBatch(numbers, z, cupy.asarray(self.mu[np.newaxis]), sigma)
        self._fill_with_noise(batch)
        z += batch.mu
        return batch

    def _fill_with_noise(self, batch: DrawnBatch) -> None:
        numbers, z, _, sigma = batch
        start = numbers.start * self.mu.size
        if "noise" in self.functions:
            self._fill_from("noise", numbers, z, self.mu.shape)
        elif self.covariance_root is None and type(sigma) is float:
            streams.write_normals(self.key, start, sigma, 0, z.reshape(-1))
            return
        else:
            streams.write_normals(self.key, start, 1.0, 0, z.reshape(-1))

        if self.covariance_root is None:
            z *= sigma
        else:
            z[:] = blas.product(z, self.covariance_root.T)

    def _call(self, name: str, number: int, *arguments: Any) -> Any:
        """Return what a user's function gives for one replicate's generator, which is independent of the stream."""
        seed = np.random.SeedSequence(self.key.view(np.uint32), spawn_key=(BRANCHES[name], number))
        return self.functions[name](np.random.default_rng(seed), *arguments)

    def _checked_sigma(self, sigma: Any, name: str) -> Parameter:
        return checks.parameter(gpu.to_host(elementwise(sigma, name, self.labels)), name, self.mu)

    def _sigmas(self, numbers: range) -> Iterator[Floats]:
        for number in numbers:
            sigma = self._checked_sigma(self._call("sigma", number), f"the sigma of replicate {number}")
            _require_shape(np.shape(sigma), np.shape(self.sigma), "sigma", number)
            yield np.atleast_1d(sigma)

    def _fill_from(self, name: str, numbers: range, rows: Floats, *arguments: Any) -> None:
        for row, number in zip(rows, numbers, strict=True):
            returned = elementwise(self._call(name, number, *arguments), name, self.labels)
            values = checks.in_memory(returned, f"the result of {name}")
            _require_shape(values.shape, row.shape, name, number)
            row[:] = values
        require_finite_rows(rows, name, numbers)


def _require_shape(shape: tuple[int, ...], wanted: tuple[int, ...], source: str, number: int) -> None:
    if shape != wanted:
        raise ValueError(f"{source} returned shape {shape} for replicate {number}, and not {wanted}")


def require_finite_rows(rows: Array, source: str, numbers: range) -> None:
    if found := checks.first_not_finite(rows):
        row, index = found
        raise ValueError(f"{source} returned a NaN or an infinity at index {index} of replicate {numbers[row]}")
