"""Fields whose correlation is still strong at the last lags, so that no short circulant embedding is valid.

Only the sharp features of a spectrum reach far: the peak at 0 of a smooth or long-range covariance, or the peak of an
oscillation. They take up few frequencies, so that part of the field has low rank, and follows from its values at a few
nodes. What is left has a smooth spectrum. It dies out within the given lags, and so can be embedded.

The usual functions of distance (Matérn, exponential, Cauchy) are also mixtures of Gaussian kernels, by Schoenberg's
theorem. Such a kernel is a product over the axes, and so is easy to sample at any range. Taking out the wide ones again
leaves a covariance that dies out.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnmm._random.stationary import circulant, roots
from fastnmm._random.stationary.circulant import Circulant, corner, covariance_of, fast_half, resized, spectrum_of
from fastnmm._random.stationary.roots import EXACT, Attempt, Matrix, Product, Root, SumOfFields, outer_product, profile
from fastnmm._types import Floats, Integers

STEEPNESS = 8.5  # of the taper, which is then within 10⁻⁹ of 1 at lag 0, and of 0 at the last lag
FAINT = 1e-10  # the variance at one frequency that is not worth sampling at the nodes
MARGIN = 6  # frequencies that the sharp ones are widened by, so that blurring their edge does not uncover them
BLUR = 1.8  # of that edge, in frequencies: enough to let what is left die out by the last lag
UNEXPLAINED = EXACT / 200  # the variance that the nodes may miss: interpolation across axes magnifies it
POINTS_CHECKED = 256

# Mixtures of Gaussian kernels.
LAGS_FITTED = 2000  # in all, on a grid that is denser near 0
KERNELS = 100  # whose rates are then about 1.3 apart, which reproduces a smooth mixture to ten digits
FLATTEST = 1e-5  # the fall of the widest kernel across the grid, but for a constant one
DEAD = 21  # an exponent: e⁻²¹ is 10⁻⁹
MOST_STEPS = 12  # in refining the scales of the axes
MOST_CORRECTION = 3  # to the logarithm of a scale
ROUNDING = 1e-15  # a gradient that is no more than that
MOST_NODES = 64  # twice what a kernel needs that is not yet dead at the last lag


class Limits(NamedTuple):
    nodes: int  # in all; their covariance is a dense matrix
    along_axis: int  # each node keeps a vector as long as its axis


def _taper(shape: tuple[int, ...]) -> Floats:
    from scipy.special import erfc

    return outer_product([erfc(STEEPNESS * np.linspace(-0.5, 0.5, length)) / 2 for length in shape])


def _smooth_part(autocorrelation: Floats) -> Floats:
    """Return half the spectrum of the part that dies out."""
    from scipy.ndimage import gaussian_filter, maximum_filter

    shape = [fast_half(length) for length in autocorrelation.shape]
    taper = _taper(autocorrelation.shape)
    tapered = autocorrelation * taper

    far_spectrum = spectrum_of(resized(tapered * (1 - taper), shape))
    is_sharp = np.abs(far_spectrum) > FAINT * far_spectrum.size
    is_sharp = maximum_filter(is_sharp, 2 * MARGIN + 1, mode="mirror")
    share = gaussian_filter(1.0 - is_sharp, BLUR, mode="mirror", truncate=8)
    return np.asarray(np.maximum(spectrum_of(resized(tapered, shape)), 0) * share)


class Cholesky(NamedTuple):
    nodes: Integers  # the positions along an axis that explain the others
    rows: Floats  # of the Cholesky factor, one for each node
    error: float  # the greatest in a variance


def pivoted_cholesky(autocovariance: Floats, most_nodes: int) -> Cholesky | None:
    """Return the pivoted Cholesky factor of a series' covariance, or None if it needs too many nodes."""
    n = autocovariance.size
    both_ways = np.concatenate([autocovariance[:0:-1], autocovariance])
    unexplained = np.full(n, autocovariance[0])
    nodes: list[int] = []
    rows = np.empty((0, n))
    if autocovariance[0] <= 0:
        return None

    # A negative variance shows the error in the input, which further nodes would only magnify.
    while not nodes or unexplained.max() > max(UNEXPLAINED, -unexplained.min()):
        if len(nodes) == most_nodes:
            return None
        node = int(unexplained.argmax())
        row = (both_ways[n - 1 - node :][:n] - rows[:, node] @ rows) / math.sqrt(unexplained[node])
        unexplained -= row * row
        nodes.append(node)
        rows.resize((len(nodes), n), refcheck=False)  # in place, so that memory holds only the rows in use
        rows[-1] = row
    return Cholesky(np.array(nodes), rows, float(np.abs(unexplained).max()))


def _root_at_nodes(covariance: Floats, nodes: list[Integers]) -> Floats:
    """Return a matrix B, with as few rows as will do, for which BᵀB is the covariance between the nodes."""
    from scipy.linalg.lapack import dpstrf

    triangle, order, rank, _ = dpstrf(roots.matrix_between(covariance, nodes).T, tol=UNEXPLAINED, overwrite_a=True)
    root: Floats = np.triu(triangle[:rank])[:, np.argsort(order)]
    return root


@dataclass(frozen=True)
class LowRank:
    """A field that is drawn as weights, and spread along each axis by that axis's rows."""

    weights: Matrix
    spread: Product

    @property
    def normals(self) -> int:
        return self.weights.normals

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spread.shape

    def colour(self, white: Floats) -> Floats:
        return self.spread.colour(self.weights.colour(white))


def _error_from_corner(root: LowRank, bases: list[Cholesky], covariance: Floats) -> float:
    """Return the greatest error in the covariances of the first point, which reach every lag."""
    loadings = root.weights.basis
    for basis in reversed(bases):
        loadings = loadings @ basis.rows[:, 0]
    return float(np.abs(root.colour(loadings[np.newaxis])[0] - covariance).max())


def _error_in_variances(root: LowRank, bases: list[Cholesky], variance: float) -> float:
    """Return the greatest error in the variances at scattered points, where whatever the root misses shows."""
    from scipy.linalg import khatri_rao

    generator = np.random.default_rng(0)
    columns = [basis.rows[:, generator.integers(basis.rows.shape[1], size=POINTS_CHECKED)] for basis in bases]
    loadings = root.weights.basis.reshape(root.normals, -1) @ functools.reduce(khatri_rao, columns)
    return float(np.abs(np.sum(loadings**2, axis=0) - variance).max())


def _low_rank(covariance: Floats, limits: Limits) -> Attempt | None:
    from scipy.linalg import solve_triangular

    bases: list[Cholesky] = []
    for axis in range(covariance.ndim):
        nodes_so_far = math.prod(basis.nodes.size for basis in bases)
        basis = pivoted_cholesky(profile(covariance, axis), min(limits.along_axis, limits.nodes // nodes_so_far))
        if basis is None:
            return None
        bases.append(basis)

    # The weights are those that give the values at the nodes.
    at_nodes = _root_at_nodes(covariance, [basis.nodes for basis in bases])
    inverses = [Matrix(solve_triangular(basis.rows[:, basis.nodes], np.eye(basis.nodes.size))) for basis in bases]
    weights = Matrix(Product(inverses).colour(at_nodes))

    root = LowRank(weights, Product([Matrix(basis.rows) for basis in bases]))
    error = max(
        sum(basis.error for basis in bases),
        _error_from_corner(root, bases, covariance),
        _error_in_variances(root, bases, covariance.flat[0]),
    )
    return Attempt(root, error)


def split(autocorrelation: Floats, limits: Limits) -> Iterator[Attempt]:
    """Yield an embedding plus a field of low rank, and then low rank alone, if those ranks are within the limits."""
    spectrum = _smooth_part(autocorrelation)
    near = covariance_of(spectrum)[corner(autocorrelation.shape)]
    if near.flat[0] > UNEXPLAINED:
        far = _low_rank(autocorrelation - near, limits)
        if far is None:
            return  # the whole has a higher rank still
        yield Attempt(SumOfFields([Circulant(spectrum, autocorrelation.shape), far.root]), far.error)

    whole = _low_rank(autocorrelation, limits)
    if whole is not None:
        yield whole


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


def _fit_mixture(autocorrelation: Floats) -> _Mixture:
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
    basis = pivoted_cholesky(correlations, MOST_NODES) if exponents[-1] < DEAD else None
    return next(circulant.direct(correlations)).root if basis is None else Matrix(basis.rows)


def without_wide_kernels(autocorrelation: Floats) -> Iterator[Attempt]:
    """Yield an embedding, plus a product for each wide kernel. The error is small only if the mixture fits."""
    mixture = _fit_mixture(autocorrelation)
    rest = autocorrelation.copy()
    parts: list[Root] = []
    for rate, weight in zip(mixture.rates, mixture.weights, strict=True):
        exponents = [
            rate * (stretch * np.arange(n)) ** 2 for stretch, n in zip(mixture.stretches, rest.shape, strict=True)
        ]
        if weight and min(each[-1] for each in exponents) < DEAD:
            rest -= weight * outer_product([np.exp(-each) for each in exponents])
            parts.append(Product([_gaussian_root(each) for each in exponents], math.sqrt(weight)))

    half = resized(rest, [fast_half(n - 1) for n in rest.shape])
    embedding = circulant.clipped(half, rest)
    yield Attempt(SumOfFields([embedding.root, *parts]), embedding.error)
