"""Fields whose correlation is a function of distance, with any scale along each axis.

The usual ones (Matérn, exponential, Cauchy) are mixtures of Gaussian kernels, by Schoenberg's theorem. A Gaussian
kernel is a product over the axes, and so is easy to sample at any range. Taking out the wide ones leaves a covariance
that dies out, and can be embedded.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastnmm._random.stationary import circulant, far_reaching
from fastnmm._random.stationary.roots import Attempt, Matrix, Product, Root, SumOfFields, outer_product, profile
from fastnmm._types import Floats

LAGS_FITTED = 2000  # in all, on a grid that is denser near 0
KERNELS = 100  # whose rates are then about 1.3 apart, which reproduces a smooth mixture to ten digits
FLATTEST = 1e-5  # the fall of the widest kernel across the grid, but for a constant one
DEAD = 21  # an exponent: e⁻²¹ is 10⁻⁹

# Refining the scales of the axes.
MOST_STEPS = 12
MOST_CORRECTION = 3  # to the logarithm of a scale
ROUNDING = 1e-15  # a gradient that is no more than that

MOST_NODES = 64  # twice what a kernel needs that is not yet dead at the last lag


class _Mixture(NamedTuple):
    """Σ weight·exp(−rate·Σ (stretch·lag)²)."""

    stretches: Floats  # for each axis
    rates: Floats  # for each kernel
    weights: Floats


def _rough_stretches(autocorrelation: Floats) -> Floats:
    """Return a rough scale for each axis, from the lag at which its correlation falls to a value that all reach."""
    profiles = [profile(autocorrelation, axis) for axis in range(autocorrelation.ndim)]
    common = max(max(each[-1] for each in profiles), min(each[1] for each in profiles) / 2)
    lags = [np.interp(-common, -np.minimum.accumulate(each), np.arange(each.size) ** 2) for each in profiles]
    return np.asarray(1 / np.sqrt(np.maximum(lags, FLATTEST)))


def _fit(autocorrelation: Floats) -> _Mixture:
    from scipy.optimize import least_squares, nnls

    on_axis = round(LAGS_FITTED ** (1 / autocorrelation.ndim))
    lags = [np.unique((np.linspace(0, 1, on_axis) ** 2 * (n - 1)).round().astype(int)) for n in autocorrelation.shape]
    lags = [np.union1d(each, [1]) for each in lags]
    targets = autocorrelation[np.ix_(*lags)].ravel()
    squared_lags = np.stack(np.meshgrid(*lags, indexing="ij"), axis=-1).reshape(targets.size, -1) ** 2

    rough = _rough_stretches(autocorrelation)
    farthest = squared_lags[-1] @ rough**2
    rates = np.append(0, np.geomspace(FLATTEST / farthest, DEAD / rough.min() ** 2, KERNELS))

    def fit_weights(corrections: Floats) -> tuple[_Mixture, Floats]:
        stretches = rough * np.exp(np.append(0, corrections))
        kernels = np.exp(-np.outer(squared_lags @ stretches**2, rates))
        weights, _ = nnls(kernels, targets, maxiter=KERNELS**2)
        return _Mixture(stretches, rates, weights), kernels @ weights - targets

    def misfit(corrections: Floats) -> Floats:
        return fit_weights(corrections)[1]

    limits = -MOST_CORRECTION, MOST_CORRECTION
    refined = least_squares(misfit, np.zeros(rough.size - 1), bounds=limits, gtol=ROUNDING, max_nfev=MOST_STEPS)
    mixture, _ = fit_weights(refined.x)
    return mixture


def _gaussian_root(exponents: Floats) -> Root:
    """Return a root of the series whose correlations are exp(−exponents)."""
    correlations = np.exp(-exponents)
    basis = far_reaching.pivoted_cholesky(correlations, MOST_NODES) if exponents[-1] < DEAD else None
    return next(circulant.direct(correlations)).root if basis is None else Matrix(basis.rows)


def without_wide_kernels(autocorrelation: Floats) -> Iterator[Attempt]:
    """Yield an embedding, plus a product for each wide kernel. The error is small only if the mixture fits."""
    mixture = _fit(autocorrelation)
    rest = autocorrelation.copy()
    parts: list[Root] = []
    for rate, weight in zip(mixture.rates, mixture.weights, strict=True):
        exponents = [
            rate * (stretch * np.arange(n)) ** 2 for stretch, n in zip(mixture.stretches, rest.shape, strict=True)
        ]
        if weight and min(each[-1] for each in exponents) < DEAD:
            rest -= weight * outer_product([np.exp(-each) for each in exponents])
            parts.append(Product([_gaussian_root(each) for each in exponents], math.sqrt(weight)))

    half = circulant.resized(rest, [circulant.fast_half(n - 1) for n in rest.shape])
    embedding = circulant.clipped(half, rest)
    yield Attempt(SumOfFields([embedding.root, *parts]), embedding.error)
