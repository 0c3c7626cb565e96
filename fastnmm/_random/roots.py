"""Square roots of stationary covariances: circulant embeddings, matrices, and their products and sums.

In an embedding, the field is a corner of a periodic one, whose Fourier coefficients are independent. A covariance on
such a torus is even along each axis, and so is its spectrum. Both are held by their *halves*: the lags, or the
frequencies, from 0 to half the period. The discrete cosine transform of type 1 turns one into the other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from fastnmm._engine import blas, gpu
from fastnmm._types import Array, Floats, Integers

# The error in a correlation that counts as exact. Were it all white noise, it would move a maximum by a few
# thousandths of a sigma at most.
EXACT = 1e-6
NEGLIGIBLE = 1e-14  # a correlation: 10⁸ such lags would not add up to EXACT
SLAB = 1 << 21  # values transformed at a time, so that the FFT's result is never large

# Padding.
LARGEST_TORUS = 1 << 26  # values, which take 512 MB
ROUNDS = 1000  # for each period
MOST_WORK = 1 << 28  # values times rounds, for each period: some ten seconds
ROUNDS_TO_HALVE = 150  # the error, or else this period is given up


class Attempt(NamedTuple):
    """A root, and how nearly it reproduces the correlations."""

    root: Root
    error: float  # the greatest in a correlation


def outer_product(vectors: Sequence[Floats]) -> Floats:
    return functools.reduce(np.multiply.outer, vectors)


def profiles(autocorrelation: Floats) -> list[Floats]:
    """Return the correlations at the lags along each axis."""
    axes = range(autocorrelation.ndim)
    return [autocorrelation[tuple(slice(None) if each == axis else 0 for each in axes)] for axis in axes]


def matrix_between(autocorrelation: Floats, nodes: Sequence[Integers]) -> Floats:
    """Return the correlations between the points of a grid, which has these positions along each axis."""
    pairs = np.ix_(*nodes, *nodes)
    lags = tuple(np.abs(pairs[axis] - pairs[axis + len(nodes)]) for axis in range(len(nodes)))
    return np.reshape(autocorrelation[lags], (math.prod(map(len, nodes)), -1))


class Matrix:
    """A field as a weighted sum of the rows of `basis`, which is indexed by normal, and then like the field."""

    def __init__(self, basis: Floats) -> None:
        self.basis = basis
        self.normals: int = len(basis)
        self.shape = basis.shape[1:]

    def colour(self, white: Floats) -> Floats:
        return blas.product(white, self.basis)


class Product:
    """A field whose covariance is the product of one for each axis. Its noise may first be mixed by a matrix."""

    def __init__(self, factors: Sequence[Root], sigma: float = 1.0, mixing: Matrix | None = None) -> None:
        self.factors = factors
        self.sigma = sigma
        self.mixing = mixing
        self.normals: int = mixing.normals if mixing else math.prod(factor.normals for factor in factors)
        self.shape: tuple[int, ...] = tuple(factor.shape[0] for factor in factors)

    def colour(self, white: Floats) -> Floats:
        values = self.mixing.colour(white) if self.mixing else white
        values = values.reshape(len(white), *(factor.normals for factor in self.factors))
        values *= self.sigma
        for factor in reversed(self.factors):  # each axis is coloured when it is last, and then moves to the front
            coloured_shape = values.shape[:-1] + factor.shape
            values = values.reshape(-1, factor.normals)  # a copy, after which the original is freed
            values = np.moveaxis(factor.colour(values).reshape(coloured_shape), -1, 1)
        return values


class SumOfFields:
    """The sum of independent fields."""

    def __init__(self, parts: Sequence[Root]) -> None:
        self.parts = parts
        self.normals: int = sum(part.normals for part in parts)
        self.shape: tuple[int, ...] = parts[0].shape

    def colour(self, white: Floats) -> Floats:
        fields: Floats = gpu.library_of(white).zeros((len(white), *self.shape))
        for part in self.parts:
            fields += part.colour(white[:, : part.normals])
            white = white[:, part.normals :]
        return fields


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(length) for length in shape)


def spectrum_of(half: Floats) -> Floats:
    return np.asarray(scipy.fft.dctn(half, type=1))


def covariance_of(spectrum: Floats) -> Floats:
    return np.asarray(scipy.fft.idctn(spectrum, type=1))


def fast_half(least_lag: float) -> int:
    """Return the length of a half that reaches this lag, and whose period the FFT is quick at."""
    return int(scipy.fft.next_fast_len(math.ceil(least_lag), real=True)) + 1


def resized(values: Floats, shape: Sequence[int], hold: bool = False) -> Floats:
    """Return the values cut or extended to this shape. They are extended with zeros, or the last values if `hold`."""
    kept = values[corner(shape)]
    widths = [(0, wanted - length) for wanted, length in zip(shape, kept.shape, strict=True)]
    return np.pad(kept, widths, mode="edge" if hold else "constant")


def _hartley(lines: Array, wanted: int) -> None:
    """Replace the start of each line by that of its Hartley transform.

    With amplitudes that are even, this real transform gives the covariance that the Fourier transform does.
    """
    period = lines.shape[-1]
    fourier = blas.real_fft(lines)
    real, imag = fourier.real, fourier.imag
    direct = min(wanted, fourier.shape[-1])
    mirrored = ..., slice(period - direct, period - wanted, -1)
    np.subtract(real[..., :direct], imag[..., :direct], out=lines[..., :direct])
    np.add(real[mirrored], imag[mirrored], out=lines[..., direct:wanted])


def _slabs(lines: Array) -> list[Array]:
    if lines.size <= SLAB:
        return [lines]
    longest = int(np.argmax(lines.shape[:-1]))
    return np.array_split(lines, min(-(-lines.size // SLAB), lines.shape[longest]), longest)


class Circulant:
    """An embedding, from the half of its spectrum."""

    def __init__(self, spectrum: Floats, shape: tuple[int, ...]) -> None:
        self.spectrum = spectrum
        self.normals: int = math.prod(2 * (length - 1) for length in spectrum.shape)
        self.shape = shape

    @functools.cached_property
    def amplitudes(self) -> Floats:
        """Return the amplitudes over the whole torus, which are too many to make until the embedding is chosen."""
        mirror = [(0, length - 2) for length in self.spectrum.shape]
        return np.pad(np.sqrt(self.spectrum / self.normals), mirror, mode="reflect")

    def colour(self, white: Floats) -> Floats:
        values = white.reshape(len(white), *self.amplitudes.shape)
        values *= self.amplitudes
        for axis in range(len(self.shape), 0, -1):
            lines = values.swapaxes(axis, -1)
            wanted = self.shape[axis - 1]
            for slab in _slabs(lines):
                _hartley(slab, wanted)
            values = lines[..., :wanted].swapaxes(axis, -1)
        return values


# A linear map from white noise to a field of some `shape`. Its `colour` returns a field for each row of so many
# `normals`, which it may overwrite.
Root = Matrix | Product | SumOfFields | Circulant


def clipped(half: Floats, autocorrelation: Floats) -> Attempt:
    """Return the embedding with this half, less the negative part of its spectrum."""
    spectrum, achieved = spectrum_of(half), half
    if spectrum.min() < 0:
        spectrum = np.maximum(spectrum, 0)
        achieved = covariance_of(spectrum)
    mirror = [(0, max(wanted - length, 0)) for wanted, length in zip(autocorrelation.shape, half.shape, strict=True)]
    achieved = np.pad(achieved, mirror, mode="reflect")[corner(autocorrelation.shape)]
    return Attempt(Circulant(spectrum, autocorrelation.shape), float(np.abs(achieved - autocorrelation).max()))


def _reaches(autocorrelation: Floats, negligible: float) -> list[int]:
    """Return the last lag along each axis at which a correlation matters."""
    matters = np.abs(autocorrelation) > negligible
    axes = range(matters.ndim)
    return [int(np.flatnonzero(matters.any(tuple(set(axes) - {axis})))[-1]) for axis in axes]


def direct(autocorrelation: Floats) -> Iterator[Attempt]:
    """Yield the embeddings that need no search."""
    # The shortest half that keeps the ends of the field uncorrelated the other way round the torus.
    reaches = _reaches(autocorrelation, NEGLIGIBLE)
    shape = [fast_half(min((n + reach) / 2, n - 1)) for n, reach in zip(autocorrelation.shape, reaches, strict=True)]
    yield clipped(resized(autocorrelation, shape, hold=True), autocorrelation)  # valid for a convex series
    yield clipped(autocorrelation, autocorrelation)  # the classical one, whatever the FFT makes of its period
    beyond = [fast_half(n) for n in autocorrelation.shape]
    yield clipped(resized(autocorrelation, beyond), autocorrelation)  # valid for a sample's autocovariance


def _filled_in(autocorrelation: Floats, shape: Sequence[int]) -> Floats:
    """Return a half of this shape whose added lags make it as nearly valid as can be found.

    It is projected in turn on the valid covariances and on those with the given lags, with Nesterov's momentum.
    """
    given = corner(autocorrelation.shape)
    best = previous = guess = resized(autocorrelation, shape, hold=True)
    errors = [math.inf]  # the least so far, after each round
    for round_number in range(min(ROUNDS, MOST_WORK // guess.size)):
        half = covariance_of(np.maximum(spectrum_of(guess), 0))
        error = float(np.abs(half[given] - autocorrelation).max())
        if error < errors[-1]:
            best = guess
        errors.append(min(error, errors[-1]))
        if error <= EXACT or (round_number >= ROUNDS_TO_HALVE and errors[-1] > errors[-ROUNDS_TO_HALVE] / 2):
            break

        half[given] = autocorrelation
        guess = half + round_number / (round_number + 3) * (half - previous)
        previous = half
    return best


def padded(autocorrelation: Floats, growths: Sequence[float]) -> Iterator[Attempt]:
    """Yield ever longer embeddings. Only the axes along which the correlation has not died out grow."""
    reaches = _reaches(autocorrelation, EXACT)
    for growth in growths:
        shape = [
            fast_half(growth * reach if reach == n - 1 else n - 1)
            for n, reach in zip(autocorrelation.shape, reaches, strict=True)
        ]
        if math.prod(2 * length for length in shape) > LARGEST_TORUS:
            return
        yield clipped(_filled_in(autocorrelation, shape), autocorrelation)
