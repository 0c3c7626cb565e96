"""Checking an autocovariance, and finding the cheapest root that reproduces it."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine import blas
from fastnmm._engine.blocks import working_dtype
from fastnmm._inputs import checks
from fastnmm._inputs.covariance import COARSEST_ROUNDING, WORST_EIGENVALUE, Covariance, evident_rounding
from fastnmm._random.stationary import circulant, far_reaching, roots
from fastnmm._random.stationary.roots import EXACT, Attempt, Matrix, Product, Root, outer_product, profile
from fastnmm._types import Floats

MOST_DIMENSIONS = 3
FEW_POINTS = 512  # whose dense matrix takes 2 MB, and less time than any search
NEARLY_EXACT = 1e-4  # the error in a correlation that is accepted as a last resort: that of four decimals
MOST_ERROR_FROM_ROUNDING = 0.01

# Of an embedding's period. A longer one admits more covariances, and costs its growth at every draw.
SMALL_GROWTHS = 1.5, 2
LARGE_GROWTHS = 3, 4

# Low rank is tried first within the usual memory, and later in up to 2 GB.
FEW_NODES = 1200
VALUES_IN_SMALL_BASIS = 1 << 22
NODES_FOR_ONE_PEAK = 64  # of the spectrum, whatever the length of the axis
MANY_NODES = 5000
VALUES_IN_LARGE_BASIS = 1 << 28
MOST_WORK = 1 << 35  # an axis's length times the square of its nodes: some ten seconds


def _checked(autocov: ArrayLike) -> Floats:
    autocovariance = checks.finite_floats(autocov, "autocov")
    if not 1 <= autocovariance.ndim <= MOST_DIMENSIONS or not autocovariance.size:
        raise ValueError(f"autocov must have 1 to 3 dimensions and not be empty, but has shape {autocovariance.shape}")

    variance = autocovariance.flat[0]
    if variance < 0:
        raise ValueError(f"autocov is no covariance: its variance, at lag 0, is {variance:.6g}")
    sizes = np.abs(autocovariance)
    if sizes.max() - variance > EXACT * variance:
        lag = ", ".join(map(str, np.unravel_index(sizes.argmax(), sizes.shape)))
        raise ValueError(f"autocov is no covariance: it must start with lag 0, the largest, but is larger at [{lag}]")
    return autocovariance


def _rounding(autocorrelation: Floats, autocovariance: Floats, precision: float) -> float:
    """Return how far rounding may have moved each correlation."""
    before_scaling = evident_rounding(autocovariance) / float(autocovariance.flat[0])
    return min(max(evident_rounding(autocorrelation), before_scaling, precision), COARSEST_ROUNDING)


def _require_no_negative_wave(autocorrelation: Floats, rounding: float) -> None:
    """Refuse what gives a negative variance to some tapered wave, which almost all that is no covariance does."""
    weighted = autocorrelation.copy()
    for axis, n in enumerate(autocorrelation.shape):
        angle = np.pi / (n + 1)
        remaining = n + 1 - np.arange(n)
        overlap = (remaining * np.cos(angle * np.arange(n)) + np.sin(angle * np.arange(n)) / np.tan(angle)) / (n + 1)
        weighted *= roots.along_axis(overlap, axis, weighted.ndim)  # of half a sine wave with itself, at each lag

    shape = [circulant.fast_half(n) for n in weighted.shape]
    least = circulant.spectrum_of(circulant.resized(weighted, shape)).min()
    excused = -rounding * 2**weighted.ndim * (np.count_nonzero(autocorrelation) - 1)
    if least < max(excused, WORST_EIGENVALUE) - EXACT:
        raise ValueError(
            f"autocov is no covariance: it is not positive semi-definite, and as correlations has an eigenvalue of "
            f"{least:.3g} or less. Cutting a covariance off before it has died out can do that"
        )


def _dense(autocovariance: Floats) -> Root:
    """Return the root of the whole matrix, which is checked as `cov` would be."""
    matrix = roots.matrix_between(autocovariance, [np.arange(n) for n in autocovariance.shape])
    noise = Covariance.checked(matrix, name="autocov")
    return Matrix(noise.colour(np.eye(len(matrix))).reshape(-1, *autocovariance.shape) / noise.greatest_sigma)


def _separable(autocorrelation: Floats, tolerance: float) -> Iterator[Attempt]:
    """Yield the product of a root for each axis, if the correlation is such a product."""
    profiles = [profile(autocorrelation, axis) for axis in range(autocorrelation.ndim)]
    error = float(np.abs(outer_product(profiles) - autocorrelation).max())
    if error <= tolerance:
        yield Attempt(Product([root_of(each)[0] for each in profiles]), error)


def _searches(autocorrelation: Floats, tolerance: float) -> Iterator[Attempt]:
    """Yield the roots that need a search, in order of the memory that they may take."""
    if autocorrelation.ndim > 1:
        yield from _separable(autocorrelation, tolerance)
        yield from far_reaching.without_wide_kernels(autocorrelation)

    longest = max(autocorrelation.shape)
    small = far_reaching.Limits(FEW_NODES, max(VALUES_IN_SMALL_BASIS // longest, NODES_FOR_ONE_PEAK))
    yield from far_reaching.split(autocorrelation, small)
    yield from circulant.padded(autocorrelation, SMALL_GROWTHS)
    large = far_reaching.Limits(MANY_NODES, min(VALUES_IN_LARGE_BASIS // longest, math.isqrt(MOST_WORK // longest)))
    yield from far_reaching.split(autocorrelation, large)


def _improved(best: Attempt, attempts: Iterator[Attempt], tolerance: float) -> Attempt:
    """Return the best attempt so far, once one is within the tolerance or there are no more."""
    while best.error > tolerance and (attempt := next(attempts, None)):
        if attempt.error < best.error:
            best = attempt
    return best


def root_of(autocov: ArrayLike) -> tuple[Root, float]:
    """Return a root of the correlations, and the standard deviation. Axes of length 1 are dropped."""
    autocovariance = np.atleast_1d(_checked(autocov).squeeze())
    variance = float(autocovariance.flat[0])
    sigma = math.sqrt(variance)
    if autocovariance.size == 1 or not variance:
        return Matrix(np.ones((1, 1))), sigma
    autocorrelation = autocovariance / variance

    embeddings = circulant.direct(autocorrelation)
    best = _improved(next(embeddings), embeddings, EXACT)
    if best.error <= EXACT:
        return best.root, sigma
    precision = float(np.finfo(working_dtype(np.asarray(autocov).dtype)).eps)
    return _searched_root(autocovariance, autocorrelation, precision, best), sigma


@blas.one_thread()
def _searched_root(autocovariance: Floats, autocorrelation: Floats, precision: float, best: Attempt) -> Root:
    """Return a root for what no direct embedding reproduces. `best` is the nearest of those."""
    if autocorrelation.size <= FEW_POINTS:
        return _dense(autocovariance)
    rounding = _rounding(autocorrelation, autocovariance, precision)
    _require_no_negative_wave(autocorrelation, rounding)

    # Rounding adds a random error to the spectrum, whose size is the root of the sum of its squares.
    from_rounding = rounding * math.sqrt(np.count_nonzero(np.abs(autocorrelation) >= rounding))
    tolerance = max(EXACT, min(from_rounding, MOST_ERROR_FROM_ROUNDING))
    best = _improved(best, _searches(autocorrelation, tolerance), tolerance)

    tolerance = max(tolerance, NEARLY_EXACT)
    best = _improved(best, circulant.padded(autocorrelation, LARGE_GROWTHS), tolerance)
    if best.error > tolerance:
        raise ValueError(
            "autocov is no covariance, or reaches too far for a grid of this size: the nearest that was found is off "
            f"by {best.error:.2g} in a correlation. If it is valid, use a coarser grid, or give its matrix as cov"
        )
    return best.root
