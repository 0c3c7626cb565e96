"""The components that a fit may choose from. Everything is in units of a typical sigma."""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array
from fastnmm._kernels.cpu.bayes.points import Points

_NARROWEST = 0.1  # of the least sigma: a narrower normal cannot be told from an atom
_SCALE_REACH = 16  # a scale further than this factor from every point's distance cannot be the best for any
_MOST_SCALES = 100

_FINEST_STEP = 0.2  # between the means of neighbouring components
_NARROWEST_CATCH_ALL = 2.0  # of the wide normals that take the points which the grid leaves out
_CENTRE_STEP = 0.25  # of those points' interquartile range


class Components(NamedTuple):
    """In an order in which neighbours are alike."""

    means: Array
    sds: Array


def scales(points: Points, centre: float, ratio: float) -> Array:
    """Standard deviations in a geometric series, from well below any sigma to beyond the farthest point."""
    least_sigma = math.sqrt(points.variance.min())
    low = _NARROWEST * 2.0 ** round(math.log2(least_sigma))
    high = 2 * max(abs(points.z[0] - centre), abs(points.z[-1] - centre), least_sigma)
    return low * ratio ** np.arange(math.ceil(math.log(high / low, ratio)) + 1)


def useful_scales(points: Points, centre: float, ratio: float) -> Array:
    """The `scales`, without those in the gap between the bulk of the data and a wild outlier."""
    sds = scales(points, centre, ratio)
    if len(sds) > _MOST_SCALES // 2:
        distances = np.sort(np.hypot(points.z - centre, np.sqrt(points.variance)))
        sds = sds[np.searchsorted(distances, sds / _SCALE_REACH) < np.searchsorted(distances, sds * _SCALE_REACH)]
    return sds[:: math.ceil(len(sds) / _MOST_SCALES)]


def _places(points: Points, sd: float) -> tuple[Array, Array]:
    """The places on a grid where a point may want a component of this sd, and the weight of the points near each."""
    exact = (points.spread == 0) & (points.weight > 0)
    step = max(_FINEST_STEP, sd / 2)
    reach = math.ceil(math.hypot(1, sd) / step)  # the likelihood has no peak further than one sd from every point

    # An atom must be near a precise point in that point's own sigmas, so the step is halved as often as they need.
    steps = step if sd else step * np.minimum(2.0 ** np.ceil(0.5 * np.log2(points.variance[exact])), 1)

    # Points that round to one place on one grid have the same neighbours. A complex number sorts such a pair.
    rounded, index = np.unique(np.round(points.z[exact] / steps) + 1j * steps, return_inverse=True)
    weights = np.bincount(index, points.weight[exact])
    nearby = (rounded.real[:, None] + np.arange(-reach, reach + 1)) * rounded.imag[:, None]
    places, index = np.unique(nearby.ravel(), return_inverse=True)
    return places, np.bincount(index, np.repeat(weights, nearby.shape[1]))


def _centre_of_the_rest(points: Points, means: Array) -> float:
    """Midway between the quartiles of the points far from these means, rounded so that binning cannot move it."""
    bounds = np.concatenate([[-np.inf], means, [np.inf]])
    above = np.searchsorted(bounds, points.z)
    is_far = np.minimum(bounds[above] - points.z, points.z - bounds[above - 1]) > 1
    information = points.weight / np.maximum(points.variance, 1)
    shares = np.cumsum(information * is_far if information[is_far].any() else information)
    low, high = points.z[np.searchsorted(shares, [0.25 * shares[-1], 0.75 * shares[-1]])]
    step = 2.0 ** math.floor(math.log2(max((high - low) * _CENTRE_STEP, 1)))
    return float(step * round((low + high) / 2 / step))


def shifted_normals(points: Points, sd: float, most: int) -> Components:
    """Normals of one sd at the places that have most data, and wide ones for any data that this leaves out."""
    places, weights = _places(points, sd)
    by_weight = np.argsort(-weights.round(), kind="stable")  # whole numbers, so that binning does not decide ties
    means = places[np.sort(by_weight[:most])]
    sds = np.full(len(means), sd)
    if len(places) <= most and not points.spread.any():
        return Components(means, sds)

    centre = _centre_of_the_rest(points, means)
    wide = useful_scales(points, centre, ratio=2.0)
    wide = wide[wide >= min(_NARROWEST_CATCH_ALL, wide[-1])]
    return Components(np.append(means, np.full(len(wide), centre)), np.append(sds, wide))


def with_atom_at_zero(components: Components) -> Components:
    if np.any((components.means == 0) & (components.sds == 0)):
        return components
    return Components(np.append(components.means, 0.0), np.append(components.sds, 0.0))
