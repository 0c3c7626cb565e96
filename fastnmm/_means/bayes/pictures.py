"""The numbers behind the plots of a posterior, from a sample of its data where that is large."""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array
from fastnmm._means.bayes.fitting import empirical_bayes
from fastnmm._means.bayes.posterior import Posterior
from fastnmm._means.bayes.prior import Prior

_MOST_READ = 1 << 21  # elements, evenly spaced through the data
_MOST_DRAWN = 2000
_MOST_SIGMAS = 200  # that the marginal density is averaged over
_MOST_BINS = 100
_CURVE_POINTS = 600
_FAR = 6  # interquartile ranges beyond a quartile, which is 9 standard deviations from the middle of normal data
_BULK_SHARE = 0.9
_LEAST_ATOM = 0.005  # a weight that would be labelled 0%


class Shrinkage(NamedTuple):
    z: Array
    mean: Array
    lower: Array
    upper: Array
    bulk: float  # a magnitude that most of the data stays within


class Densities(NamedTuple):
    edges: Array
    histogram: Array
    x: Array
    marginal: Array
    prior: Array  # without the atoms
    atoms: Array
    atom_weights: Array


class _Sample(NamedTuple):
    z: Array  # sorted
    sigma: Array
    prior: Prior


def _sample(posterior: Posterior) -> _Sample:
    """Elements that enter the fit."""
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be what empirical_bayes returns, not {type(posterior).__name__}")
    vectors = posterior._model.z
    if vectors.count != 1:
        raise ValueError(f"posterior has {vectors.count} vectors; to draw one, call empirical_bayes on it alone")

    step = max(math.ceil(vectors.length / _MOST_READ), 1)
    arrays = vectors.array, np.broadcast_to(posterior._model.sigma, vectors.array.shape)
    z, sigma = (np.asarray(array.reshape(-1)[::step], float) for array in arrays)
    (usable,) = np.nonzero(np.isfinite(z) & (sigma > 0) & (sigma < np.inf))
    if not usable.size:
        raise ValueError("there is nothing to draw: no element has a finite z and a positive, finite sigma")
    order = usable[np.argsort(z[usable])]
    return _Sample(z[order], sigma[order], posterior._priors[0])


def _evenly_spaced(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def shrinkage(posterior: Posterior) -> Shrinkage:
    sample = _sample(posterior)
    drawn = np.arange(sample.z.size)
    if drawn.size > _MOST_DRAWN:
        # Half go by rank and half by value, so that neither the bulk nor the tails are left bare.
        by_value = np.searchsorted(sample.z, np.linspace(sample.z[0], sample.z[-1], _MOST_DRAWN // 2))
        drawn = np.union1d(_evenly_spaced(drawn.size, _MOST_DRAWN // 2), by_value)
    part = empirical_bayes(sample.z[drawn], sample.sigma[drawn], prior=sample.prior)
    lower, upper = part.interval()
    bulk = np.quantile(np.abs(sample.z), _BULK_SHARE, method="lower") + np.median(sample.sigma)
    return Shrinkage(sample.z[drawn], part.mean(), lower, upper, float(bulk))


def _mixture_density(x: Array, weights: Array, means: Array, sds: Array) -> Array:
    with np.errstate(over="ignore"):  # far from a narrow component, whose density there is 0
        bells = np.exp(-0.5 * ((x[:, None] - means) / sds) ** 2)
    density: Array = (bells * (weights / sds)).sum(axis=1) / math.sqrt(2 * math.pi)
    return density


def _edges(sample: _Sample) -> Array:
    first_quartile, third_quartile = np.quantile(sample.z, [0.25, 0.75])
    sigma = float(np.median(sample.sigma))
    spread = max(third_quartile - first_quartile, sigma)
    shown = sample.z[(sample.z >= first_quartile - _FAR * spread) & (sample.z <= third_quartile + _FAR * spread)]
    low = shown[0] - sigma
    high = shown[-1] + sigma
    bin_width = 2 * spread / sample.z.size ** (1 / 3)  # Freedman and Diaconis's
    return np.linspace(low, high, 1 + min(max(math.ceil((high - low) / bin_width), 1), _MOST_BINS))


def densities(posterior: Posterior) -> Densities:
    sample = _sample(posterior)
    prior = sample.prior
    edges = _edges(sample)
    histogram = np.histogram(sample.z, edges)[0] / sample.z.size / np.diff(edges)
    x, spacing = np.linspace(edges[0], edges[-1], _CURVE_POINTS, retstep=True)

    # The middles of equal shares of the sorted sigmas.
    count = min(sample.sigma.size, _MOST_SIGMAS)
    sigmas = np.quantile(sample.sigma, (np.arange(count) + 0.5) / count, method="inverted_cdf")
    marginals = [_mixture_density(x, prior.weights, prior.means, np.hypot(prior.sds, sigma)) for sigma in sigmas]

    is_wide = prior.sds > spacing
    smooth_part = _mixture_density(x, prior.weights[is_wide], prior.means[is_wide], prior.sds[is_wide])
    atoms, index = np.unique(prior.means[~is_wide], return_inverse=True)
    atom_weights = np.bincount(index, prior.weights[~is_wide])
    visible = (atom_weights >= _LEAST_ATOM) & (edges[0] <= atoms) & (atoms <= edges[-1])
    return Densities(
        edges, histogram, x, np.mean(marginals, axis=0), smooth_part, atoms[visible], atom_weights[visible]
    )
