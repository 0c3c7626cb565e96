"""Checking an autocovariance, and finding the cheapest root that reproduces it.

A short circulant embedding serves unless the correlation is still strong at the last lags. Then there are two ways.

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
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from fastnmm._engine import blas
from fastnmm._engine.blocks import working_dtype
from fastnmm._inputs import checks
from fastnmm._inputs.covariance import COARSEST_ROUNDING, WORST_EIGENVALUE, Covariance, evident_rounding
from fastnmm._random import roots
from fastnmm._random.roots import EXACT, Attempt, Matrix, Product, Root, SumOfFields, fast_half, outer_product, resized
from fastnmm._types import Floats, Integers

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

# Splitting off a part of low rank.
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


def _smooth_part(autocorrelation: Floats) -> Floats:
    """Return half the spectrum of the part that dies out."""
    shape = [fast_half(length) for length in autocorrelation.shape]
    slopes = [scipy.special.erfc(STEEPNESS * np.linspace(-0.5, 0.5, length)) / 2 for length in autocorrelation.shape]
    taper = outer_product(slopes)
    tapered = autocorrelation * taper

    far_spectrum = roots.spectrum_of(resized(tapered * (1 - taper), shape))
    is_sharp = np.abs(far_spectrum) > FAINT * far_spectrum.size
    is_sharp = scipy.ndimage.maximum_filter(is_sharp, 2 * MARGIN + 1, mode="mirror")
    share = scipy.ndimage.gaussian_filter(1.0 - is_sharp, BLUR, mode="mirror", truncate=8)
    return np.asarray(np.maximum(roots.spectrum_of(resized(tapered, shape)), 0) * share)


class Cholesky(NamedTuple):
    nodes: Integers  # the positions along an axis that explain the others
    rows: Floats  # of the Cholesky factor, one for each node
    error: float  # the greatest in a variance


def _pivoted_cholesky(autocovariance: Floats, most_nodes: int) -> Cholesky | None:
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


def _low_rank(covariance: Floats, most_nodes: int, most_along_axis: int) -> Attempt | None:
    """Return a field that is drawn at a grid of nodes, and interpolated along each axis.

    The nodes' covariance is a dense matrix, and each node of an axis keeps a vector as long as that axis.
    """
    bases: list[Cholesky] = []
    for profile in roots.profiles(covariance):
        nodes_so_far = math.prod(basis.nodes.size for basis in bases)
        basis = _pivoted_cholesky(profile, min(most_along_axis, most_nodes // nodes_so_far))
        if basis is None:
            return None
        bases.append(basis)

    # A root of the covariance between the nodes, with as few rows as will do.
    between_nodes = roots.matrix_between(covariance, [basis.nodes for basis in bases])
    triangle, order, rank, _ = scipy.linalg.lapack.dpstrf(between_nodes.T, tol=UNEXPLAINED, overwrite_a=True)
    at_nodes = np.triu(triangle[:rank])[:, np.argsort(order)]
    del between_nodes, triangle  # which may be large

    # The weights of the axes' rows are those that give the values at the nodes.
    inverses = [
        Matrix(scipy.linalg.solve_triangular(each.rows[:, each.nodes], np.eye(each.nodes.size))) for each in bases
    ]
    weights = Product(inverses).colour(at_nodes)
    root = Product([Matrix(basis.rows) for basis in bases], mixing=Matrix(weights))

    # The covariances of the first point reach every lag, and whatever the root misses shows in scattered variances.
    of_first_point = functools.reduce(np.matmul, [basis.rows[:, 0] for basis in reversed(bases)], weights)
    error_from_corner = np.abs(root.colour(of_first_point[np.newaxis])[0] - covariance).max()
    generator = np.random.default_rng(0)
    columns = [basis.rows[:, generator.integers(basis.rows.shape[1], size=POINTS_CHECKED)] for basis in bases]
    of_scattered = weights.reshape(root.normals, -1) @ functools.reduce(scipy.linalg.khatri_rao, columns)
    error_in_variances = np.abs(np.sum(of_scattered**2, axis=0) - covariance.flat[0]).max()
    return Attempt(root, max(sum(basis.error for basis in bases), error_from_corner, error_in_variances))


def _split(autocorrelation: Floats, most_nodes: int, most_along_axis: int) -> Iterator[Attempt]:
    """Yield an embedding plus a field of low rank, and then low rank alone, if those ranks are within the limits."""
    spectrum = _smooth_part(autocorrelation)
    near = roots.covariance_of(spectrum)[roots.corner(autocorrelation.shape)]
    if near.flat[0] > UNEXPLAINED:
        far = _low_rank(autocorrelation - near, most_nodes, most_along_axis)
        if far is None:
            return  # the whole has a higher rank still
        yield Attempt(SumOfFields([roots.Circulant(spectrum, autocorrelation.shape), far.root]), far.error)

    if whole := _low_rank(autocorrelation, most_nodes, most_along_axis):
        yield whole


def _rough_stretches(autocorrelation: Floats) -> Floats:
    """Return a rough scale for each axis, from the lag at which its correlation falls to a value that all reach."""
    profiles = roots.profiles(autocorrelation)
    common = max(max(each[-1] for each in profiles), min(each[1] for each in profiles) / 2)
    lags = [np.interp(-common, -np.minimum.accumulate(each), np.arange(each.size) ** 2) for each in profiles]
    return np.asarray(1 / np.sqrt(np.maximum(lags, FLATTEST)))


def _fit_mixture(autocorrelation: Floats) -> tuple[Floats, Floats, Floats]:
    """Fit Σ weight·exp(−rate·Σ (stretch·lag)²). Return each axis's stretch, and each kernel's rate and weight."""
    on_axis = round(LAGS_FITTED ** (1 / autocorrelation.ndim))
    lags = [np.unique((np.linspace(0, 1, on_axis) ** 2 * (n - 1)).round().astype(int)) for n in autocorrelation.shape]
    lags = [np.union1d(each, [1]) for each in lags]
    targets = autocorrelation[np.ix_(*lags)].ravel()
    squared_lags = np.stack(np.meshgrid(*lags, indexing="ij"), axis=-1).reshape(targets.size, -1) ** 2

    rough = _rough_stretches(autocorrelation)
    farthest = squared_lags[-1] @ rough**2
    rates = np.append(0, np.geomspace(FLATTEST / farthest, DEAD / rough.min() ** 2, KERNELS))

    def fit_weights(corrections: Floats) -> tuple[Floats, Floats, Floats]:
        stretches = rough * np.exp(np.append(0, corrections))
        kernels = np.exp(-np.outer(squared_lags @ stretches**2, rates))
        weights, _ = scipy.optimize.nnls(kernels, targets, maxiter=KERNELS**2)
        return kernels @ weights - targets, stretches, weights

    limits = {"bounds": (-MOST_CORRECTION, MOST_CORRECTION), "gtol": ROUNDING, "max_nfev": MOST_STEPS}
    refined = scipy.optimize.least_squares(
        lambda corrections: fit_weights(corrections)[0], np.zeros(rough.size - 1), **limits
    )
    _, stretches, weights = fit_weights(refined.x)
    return stretches, rates, weights


def _gaussian_root(exponents: Floats) -> Root:
    """Return a root of the series whose correlations are exp(−exponents)."""
    correlations = np.exp(-exponents)
    basis = _pivoted_cholesky(correlations, MOST_NODES) if exponents[-1] < DEAD else None
    return next(roots.direct(correlations)).root if basis is None else Matrix(basis.rows)


def without_wide_kernels(autocorrelation: Floats) -> Iterator[Attempt]:
    """Yield an embedding, plus a product for each wide kernel. The error is small only if the mixture fits."""
    stretches, rates, weights = _fit_mixture(autocorrelation)
    rest = autocorrelation.copy()
    parts: list[Root] = []
    for rate, weight in zip(rates, weights, strict=True):
        exponents = [rate * (stretch * np.arange(n)) ** 2 for stretch, n in zip(stretches, rest.shape, strict=True)]
        if weight and min(each[-1] for each in exponents) < DEAD:
            rest -= weight * outer_product([np.exp(-each) for each in exponents])
            parts.append(Product([_gaussian_root(each) for each in exponents], math.sqrt(weight)))

    half = resized(rest, [fast_half(n - 1) for n in rest.shape])
    embedding = roots.clipped(half, rest)
    yield Attempt(SumOfFields([embedding.root, *parts]), embedding.error)


def _require_no_negative_wave(autocorrelation: Floats, rounding: float) -> None:
    """Refuse what gives a negative variance to some tapered wave, which almost all that is no covariance does."""
    overlaps = []  # of half a sine wave with itself, at each lag
    for n in autocorrelation.shape:
        angle = np.pi / (n + 1)
        lags = np.arange(n)
        overlaps.append(((n + 1 - lags) * np.cos(angle * lags) + np.sin(angle * lags) / np.tan(angle)) / (n + 1))
    weighted = autocorrelation * outer_product(overlaps)

    shape = [fast_half(n) for n in weighted.shape]
    least = roots.spectrum_of(resized(weighted, shape)).min()
    excused = -rounding * 2**weighted.ndim * (np.count_nonzero(autocorrelation) - 1)
    if least < max(excused, WORST_EIGENVALUE) - EXACT:
        raise ValueError(
            f"autocov is no covariance: it is not positive semi-definite, and as correlations has an eigenvalue of "
            f"{least:.3g} or less. Cutting a covariance off before it has died out can do that"
        )


def _searches(autocorrelation: Floats, tolerance: float) -> Iterator[Attempt]:
    """Yield the roots that need a search, in order of the memory that they may take."""
    if autocorrelation.ndim > 1:
        profiles = roots.profiles(autocorrelation)
        error = float(np.abs(outer_product(profiles) - autocorrelation).max())
        if error <= tolerance:
            yield Attempt(Product([root_of(each)[0] for each in profiles]), error)
        yield from without_wide_kernels(autocorrelation)

    longest = max(autocorrelation.shape)
    along_axis = max(VALUES_IN_SMALL_BASIS // longest, NODES_FOR_ONE_PEAK)
    yield from _split(autocorrelation, FEW_NODES, along_axis)
    yield from roots.padded(autocorrelation, SMALL_GROWTHS)
    along_axis = min(VALUES_IN_LARGE_BASIS // longest, math.isqrt(MOST_WORK // longest))
    yield from _split(autocorrelation, MANY_NODES, along_axis)


def _improved(best: Attempt, attempts: Iterator[Attempt], tolerance: float) -> Attempt:
    """Return the best attempt so far, once one is within the tolerance or there are no more."""
    while best.error > tolerance and (attempt := next(attempts, None)):
        if attempt.error < best.error:
            best = attempt
    return best


def root_of(autocov: ArrayLike) -> tuple[Root, float]:
    """Return a root of the correlations, and the standard deviation. Axes of length 1 are dropped."""
    autocovariance = checks.finite_floats(autocov, "autocov")
    if not 1 <= autocovariance.ndim <= MOST_DIMENSIONS or not autocovariance.size:
        raise ValueError(f"autocov must have 1 to 3 dimensions and not be empty, but has shape {autocovariance.shape}")

    variance = float(autocovariance.flat[0])
    if variance < 0:
        raise ValueError(f"autocov is no covariance: its variance, at lag 0, is {variance:.6g}")
    sizes = np.abs(autocovariance)
    if sizes.max() - variance > EXACT * variance:
        lag = ", ".join(map(str, np.unravel_index(sizes.argmax(), sizes.shape)))
        raise ValueError(f"autocov is no covariance: it must start with lag 0, the largest, but is larger at [{lag}]")

    autocovariance = np.atleast_1d(autocovariance.squeeze())
    sigma = math.sqrt(variance)
    if autocovariance.size == 1 or not variance:
        return Matrix(np.ones((1, 1))), sigma
    autocorrelation = autocovariance / variance

    embeddings = roots.direct(autocorrelation)
    best = _improved(next(embeddings), embeddings, EXACT)
    if best.error <= EXACT:
        return best.root, sigma
    precision = float(np.finfo(working_dtype(np.asarray(autocov).dtype)).eps)
    return _searched_root(autocovariance, autocorrelation, precision, best), sigma


@blas.one_thread()
def _searched_root(autocovariance: Floats, autocorrelation: Floats, precision: float, best: Attempt) -> Root:
    """Return a root for what no direct embedding reproduces. `best` is the nearest of those."""
    if autocorrelation.size <= FEW_POINTS:  # the whole matrix is checked as `cov` would be
        matrix = roots.matrix_between(autocovariance, [np.arange(n) for n in autocovariance.shape])
        noise = Covariance.checked(matrix, name="autocov")
        return Matrix(noise.colour(np.eye(len(matrix))).reshape(-1, *autocovariance.shape) / noise.greatest_sigma)

    # How far rounding may have moved each correlation.
    before_scaling = evident_rounding(autocovariance) / float(autocovariance.flat[0])
    rounding = min(max(evident_rounding(autocorrelation), before_scaling, precision), COARSEST_ROUNDING)
    _require_no_negative_wave(autocorrelation, rounding)

    # Rounding adds a random error to the spectrum, whose size is the root of the sum of its squares.
    from_rounding = rounding * math.sqrt(np.count_nonzero(np.abs(autocorrelation) >= rounding))
    tolerance = max(EXACT, min(from_rounding, MOST_ERROR_FROM_ROUNDING))
    best = _improved(best, _searches(autocorrelation, tolerance), tolerance)

    tolerance = max(tolerance, NEARLY_EXACT)
    best = _improved(best, roots.padded(autocorrelation, LARGE_GROWTHS), tolerance)
    if best.error > tolerance:
        raise ValueError(
            "autocov is no covariance, or reaches too far for a grid of this size: the nearest that was found is off "
            f"by {best.error:.2g} in a correlation. If it is valid, use a coarser grid, or give its matrix as cov"
        )
    return best.root
