"""Square roots of stationary covariances, and ways of combining them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fastnmm._engine import blas, gpu
from fastnmm._types import Array, Floats, Integers

# The error in a correlation that counts as exact. Were it all white noise, it would move a maximum by a few
# thousandths of a sigma at most.
EXACT = 1e-6


class Root(Protocol):
    """A linear map from white noise to a field."""

    @property
    def normals(self) -> int:
        """Return how many normals one field takes."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the field."""

    def colour(self, white: Floats) -> Floats:
        """Return a field for each row of `white`, which may be overwritten."""


class Attempt(NamedTuple):
    """A root, and how nearly it reproduces the correlations."""

    root: Root
    error: float  # the greatest in a correlation


def along_axis(values: Array, axis: int, ndim: int) -> Array:
    """Return a vector reshaped to broadcast along one axis."""
    return values.reshape([-1 if each == axis else 1 for each in range(ndim)])


def outer_product(vectors: Sequence[Floats]) -> Floats:
    return functools.reduce(np.multiply.outer, vectors)


def profile(autocorrelation: Floats, axis: int) -> Floats:
    """Return the correlations at the lags along one axis."""
    return autocorrelation[tuple(slice(None) if each == axis else 0 for each in range(autocorrelation.ndim))]


def matrix_between(autocorrelation: Floats, nodes: Sequence[Integers]) -> Floats:
    """Return the correlations between the points of a grid, which has these positions along each axis."""
    ndim = len(nodes)
    lags = tuple(
        np.abs(along_axis(positions, axis, 2 * ndim) - along_axis(positions, ndim + axis, 2 * ndim))
        for axis, positions in enumerate(nodes)
    )
    points = math.prod(map(len, nodes))
    matrix: Floats = autocorrelation[lags].reshape(points, points)
    return matrix


@dataclass(frozen=True)
class Matrix:
    """A field as a weighted sum of the rows of `basis`."""

    basis: Floats  # indexed by normal, and then like the field

    @property
    def normals(self) -> int:
        return len(self.basis)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.basis.shape[1:]

    def colour(self, white: Floats) -> Floats:
        return blas.product(white, self.basis)


@dataclass(frozen=True)
class Product:
    """A field whose covariance is the product of one for each axis."""

    factors: Sequence[Root]
    sigma: float = 1.0

    @property
    def normals(self) -> int:
        return math.prod(factor.normals for factor in self.factors)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(factor.shape[0] for factor in self.factors)

    def colour(self, white: Floats) -> Floats:
        values = white.reshape(len(white), *(factor.normals for factor in self.factors))
        values *= self.sigma
        for factor in reversed(self.factors):  # each axis is coloured when it is last, and then moves to the front
            coloured_shape = values.shape[:-1] + factor.shape
            values = values.reshape(-1, factor.normals)  # a copy, after which the original is freed
            values = np.moveaxis(factor.colour(values).reshape(coloured_shape), -1, 1)
        return values


@dataclass(frozen=True)
class SumOfFields:
    """The sum of independent fields."""

    parts: Sequence[Root]

    @property
    def normals(self) -> int:
        return sum(part.normals for part in self.parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    def colour(self, white: Floats) -> Floats:
        fields: Floats = gpu.library_of(white).zeros((len(white), *self.shape))
        for part in self.parts:
            fields += part.colour(white[:, : part.normals])
            white = white[:, part.normals :]
        return fields
