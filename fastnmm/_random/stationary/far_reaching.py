"""Fields whose correlation is still strong at the last lags, so that no short circulant embedding is valid.

Only the sharp features of a spectrum reach far: the peak at 0 of a smooth or long-range covariance, or the peak of an
oscillation. They take up few frequencies, so that part of the field has low rank, and follows from its values at a few
nodes. What is left has a smooth spectrum. It dies out within the given lags, and so can be embedded.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnmm._random.stationary.circulant import Circulant, corner, covariance_of, fast_half, resized, spectrum_of
from fastnmm._random.stationary.roots import (
    EXACT,
    Attempt,
    Matrix,
    Product,
    SumOfFields,
    matrix_between,
    outer_product,
    profile,
)
from fastnmm._types import Floats, Integers

STEEPNESS = 8.5  # of the taper, which is then within 10⁻⁹ of 1 at lag 0, and of 0 at the last lag
FAINT = 1e-10  # the variance at one frequency that is not worth sampling at the nodes
MARGIN = 6  # frequencies that the sharp ones are widened by, so that blurring their edge does not uncover them
BLUR = 1.8  # of that edge, in frequencies: enough to let what is left die out by the last lag
UNEXPLAINED = EXACT / 200  # the variance that the nodes may miss: interpolation across axes magnifies it
POINTS_CHECKED = 256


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

    triangle, order, rank, _ = dpstrf(matrix_between(covariance, nodes).T, tol=UNEXPLAINED, overwrite_a=True)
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
