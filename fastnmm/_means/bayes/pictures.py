"""The numbers behind the plots of a posterior, from a sample of its data where that is large."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastnmm._engine.vectors import vectors_of
from fastnmm._kernels.formulas.bayes import LOG_DENSITY
from fastnmm._means.bayes.model import FittedModel
from fastnmm._means.bayes.posterior import Posterior
from fastnmm._types import Array

_MOST_READ = 1 << 21  # elements, evenly spaced through the data
_MOST_DRAWN = 2000
_MOST_AVERAGED = 400  # elements, whose marginal densities are averaged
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


def _sample(posterior: Posterior) -> tuple[Array, Array, FittedModel]:
    """Return the z, the sigma and the model of some elements that enter the fit, in order of z."""
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be what empirical_bayes returns, not {type(posterior).__name__}")
    vectors = posterior._model.observed.z
    if vectors.count != 1:
        raise ValueError(f"posterior has {vectors.count} vectors; to draw one, call empirical_bayes on it alone")

    step = max(math.ceil(vectors.length / _MOST_READ), 1)
    model = posterior._model.rearranged(lambda values: np.asarray(values.reshape(-1)[::step], float))
    z, sigma, df = np.broadcast_arrays(model.observed.z.array, model.observed.sigma, model.observed.df)
    (usable,) = np.nonzero(np.isfinite(z) & ((sigma > 0) | (df < np.inf)) & (sigma < np.inf) & ~np.isnan(df))
    if not usable.size:
        raise ValueError("there is nothing to draw: no element has a finite z and a positive, finite sigma")
    order = usable[np.argsort(z[usable])]
    return z[order], sigma[order], model.rearranged(lambda values: values[order])


def shrinkage(posterior: Posterior) -> Shrinkage:
    z, sigma, model = _sample(posterior)
    drawn = np.arange(z.size)
    if drawn.size > _MOST_DRAWN:
        # Half go by rank and half by value, so that neither the bulk nor the tails are left bare.
        by_value = np.searchsorted(z, np.linspace(z[0], z[-1], _MOST_DRAWN // 2))
        by_rank = np.linspace(0, z.size - 1, _MOST_DRAWN // 2).round().astype(int)
        drawn = np.union1d(by_rank, by_value)
    part = Posterior(model.rearranged(lambda values: values[drawn]))
    lower, upper = part.interval()
    bulk = np.quantile(np.abs(z), _BULK_SHARE, method="lower") + np.median(sigma)
    return Shrinkage(z[drawn], part.mean(), lower, upper, float(bulk))


def _mixture_density(x: Array, weights: Array, means: Array, sds: Array) -> Array:
    with np.errstate(over="ignore"):  # far from a narrow component, whose density there is 0
        bells = np.exp(-0.5 * ((x[:, None] - means) / sds) ** 2)
    density: Array = (bells * (weights / sds)).sum(axis=1) / math.sqrt(2 * math.pi)
    return density


def _edges(z: Array, sigma: float) -> Array:
    first_quartile, third_quartile = np.quantile(z, [0.25, 0.75])
    spread = max(third_quartile - first_quartile, sigma)
    shown = z[(z >= first_quartile - _FAR * spread) & (z <= third_quartile + _FAR * spread)]
    low = shown[0] - sigma
    high = shown[-1] + sigma
    bin_width = 2 * spread / z.size ** (1 / 3)  # Freedman and Diaconis's
    return np.linspace(low, high, 1 + min(max(math.ceil((high - low) / bin_width), 1), _MOST_BINS))


def densities(posterior: Posterior) -> Densities:
    z, sigma, model = _sample(posterior)
    (prior,) = model.priors()
    edges = _edges(z, float(np.median(sigma)))
    histogram = np.histogram(z, edges)[0] / z.size / np.diff(edges)
    x, spacing = np.linspace(edges[0], edges[-1], _CURVE_POINTS, retstep=True)

    # The elements in the middles of equal shares, in order of sigma, each with every x in place of its z.
    count = min(z.size, _MOST_AVERAGED)
    chosen = np.argsort(sigma, kind="stable")[((np.arange(count) + 0.5) * (z.size / count)).astype(int)]
    model = model.rearranged(lambda values: values[chosen, None])
    observed = model.observed._replace(z=vectors_of(np.tile(x, (count, 1)), None, None))
    marginal = np.exp(replace(model, observed=observed).statistic(LOG_DENSITY)).mean(axis=0)

    is_wide = prior.sds > spacing
    smooth_part = _mixture_density(x, prior.weights[is_wide], prior.means[is_wide], prior.sds[is_wide])
    atoms, index = np.unique(prior.means[~is_wide], return_inverse=True)
    atom_weights = np.bincount(index, prior.weights[~is_wide])
    visible = (atom_weights >= _LEAST_ATOM) & (edges[0] <= atoms) & (atoms <= edges[-1])
    return Densities(edges, histogram, x, marginal, smooth_part, atoms[visible], atom_weights[visible])
