"""Maximum likelihood fits of the named families of priors. Everything is in units of a typical sigma."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array
from fastnmm._kernels.cpu.bayes import mixtures, profiles
from fastnmm._kernels.cpu.bayes.points import Points
from fastnmm._means.bayes import grids
from fastnmm._means.bayes.grids import Components
from fastnmm._means.bayes.weights import best_weights

_SCALE_TOLERANCE = 1e-6  # relative
_MOST_ATOMS = 1000
_MOST_LIKELIHOODS = 1 << 23  # entries of the matrix, which are float32
_LEAST_OTHERS = 0.1  # see _variances_of_means


class Mixture(NamedTuple):
    weights: Array
    means: Array
    sds: Array


class Fit(NamedTuple):
    prior: Mixture
    log_likelihood: float  # up to a constant of the data
    parameters: float


def best_scale(profile: Callable[[float], float], grid: Array) -> float:
    """A profile may have several peaks, so scan it, and then polish the best."""
    from scipy.optimize import minimize_scalar

    best = int(np.argmax([profile(sd) for sd in grid.tolist()]))
    bounds = grid[best - 1] if best else 0.0, grid[min(best + 1, len(grid) - 1)]
    options = {"xatol": _SCALE_TOLERANCE * grid[best]}
    return float(minimize_scalar(lambda sd: -profile(sd), bounds=bounds, options=options).x)


def scales_about_mean(points: Points) -> Array:
    return grids.scales(points, float(np.average(points.z, weights=points.weight)), ratio=2.0)


def fit_normal(points: Points) -> Fit:
    def profile(sd: float) -> float:
        return profiles.normal_profile(points, sd)[0]

    sd = max(0.0, best_scale(profile, scales_about_mean(points)), key=profile)
    log_likelihood, mean, _ = profiles.normal_profile(points, sd)
    return Fit(Mixture(np.ones(1), np.array([mean]), np.array([sd])), log_likelihood, parameters=2)


def fit_point_normal(points: Points) -> Fit:
    sd = best_scale(lambda sd: profiles.point_normal_profile(points, sd)[0], grids.scales(points, 0.0, ratio=2.0))
    log_likelihood, share = profiles.point_normal_profile(points, sd)
    prior = Mixture(np.array([1 - share, share]), np.zeros(2), np.array([0.0, sd]))
    return Fit(prior, log_likelihood, parameters=2)


def _count_parameters(in_use: Array, components: Components) -> int:
    """A run of neighbours stands for one component between them, which costs a weight and a place."""
    is_null = (components.means == 0) & (components.sds == 0)
    free = in_use[~is_null]
    runs = int(free[:1].sum()) + np.count_nonzero(free[1:] & ~free[:-1])
    return int(2 * runs + in_use[is_null].sum() - 1)


def _variances_of_means(members: Array, information: Array) -> Array:
    """With one member left out, since an element must not vouch for the component that it alone put there."""
    variances: Array = members / information / np.maximum(members - 1, _LEAST_OTHERS)
    return variances


def fit_mixture(points: Points, components: Components, blur: bool = False) -> Fit:
    """`blur` widens each component that is off zero by the standard error of its mean, after the fit."""
    table = mixtures.likelihoods(points, *components)
    weights, log_likelihood = best_weights(table, points)
    in_use = weights > 0
    means = components.means[in_use]
    sds = components.sds[in_use]
    if blur:
        members, information = mixtures.memberships(table, points, weights, components.sds)
        sds = np.sqrt(sds**2 + (means != 0) * _variances_of_means(members[in_use], information[in_use]))
    return Fit(Mixture(weights[in_use], means, sds), log_likelihood, _count_parameters(in_use, components))


def fit_scale_mixture(points: Points) -> Fit:
    sds = np.append(0.0, grids.useful_scales(points, 0.0, ratio=math.sqrt(2)))
    return fit_mixture(points, Components(np.zeros(len(sds)), sds))


def fit_npmle(points: Points) -> Fit:
    most = min(_MOST_ATOMS, _MOST_LIKELIHOODS // len(points.z))
    return fit_mixture(points, grids.shifted_normals(points, 0.0, most))
