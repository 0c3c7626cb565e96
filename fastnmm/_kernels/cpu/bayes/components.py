"""The components that a fit may choose from, as mixtures with no weights yet. Neighbouring rows are alike.

Everything is in units of a typical sigma.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import helper, leaf
from fastnmm._kernels.cpu.bayes.weights import MEAN, SD, Points
from fastnmm._types import Array

MOST_LEAVES = 160  # of an uneven grid

_SCALE_REACH = 4  # octaves: a scale further than this from every point's distance cannot be the best for any
_MOST_SCALES = 100
_OCTAVES = 256  # on either side of 1, which hold every point

_FINEST_STEP = 0.2  # between the means of neighbouring components
_MOST_HALVINGS = 60  # of that step
_LEAST_SPLIT = 8.0  # elements; with fewer, the parts of a leaf would be fitted to noise
_OVERLAP = 0.6  # the sd of a component that stands for a stretch, over its width: a row of them is then flat to 0.2%
_CLUSTER_GAP = 4.0

_LOPSIDED_SD = 0.5  # over its mean: such a normal has 2% of its mass on the other side of 0


@leaf
def _set(mixture: Array, k: int, mean: float, sd: float) -> None:
    mixture[k, MEAN] = mean
    mixture[k, SD] = sd


@helper
def scales(points: Points, centre: float, narrowest: float, ratio: float) -> Array:
    """Return sds in a geometric series to beyond the farthest point, without those in a gap below a wild outlier."""
    is_near = np.zeros(2 * _OCTAVES, np.bool_)
    farthest = narrowest
    for i in range(len(points.z)):
        distance = abs(points.z[i] - centre)
        farthest = max(farthest, distance)
        is_near[_OCTAVES + math.frexp(distance + math.sqrt(points.variance[i]))[1]] = True
    count = math.ceil(math.log(2 * max(farthest, 1.0) / narrowest) / math.log(ratio)) + 1

    sds = np.empty(count)
    used = 0
    for power in range(count):
        sds[used] = narrowest * ratio ** float(power)
        octave = _OCTAVES + math.frexp(sds[used])[1]
        is_useful = count <= _MOST_SCALES // 2
        for other in range(octave - _SCALE_REACH, octave + _SCALE_REACH + 1):
            is_useful |= is_near[other]
        used += is_useful
    return sds[: used : math.ceil(used / _MOST_SCALES)].copy()


@helper
def centred_normals(points: Points, narrowest: float) -> Array:
    sds = scales(points, 0.0, narrowest, math.sqrt(2))
    mixture = np.zeros((1 + len(sds), 3))
    for k in range(len(sds)):
        mixture[1 + k, SD] = sds[k]
    return mixture


@helper
def peaked_at_zero(points: Points, narrowest: float) -> Array:
    """Return normals that are never narrow beside their distance from 0, so that none can pass for the atom."""
    sds = scales(points, 0.0, narrowest, math.sqrt(2))
    count = len(sds)
    mixture = np.zeros((1 + 3 * count, 3))
    for k in range(count):
        _set(mixture, 1 + k, 0.0, sds[k])
        _set(mixture, 1 + count + k, sds[k], _LOPSIDED_SD * sds[k])
        _set(mixture, 1 + 2 * count + k, -sds[k], _LOPSIDED_SD * sds[k])
    return mixture


@leaf
def grid_step(sd: float) -> float:
    return max(_FINEST_STEP, sd / 2)


@helper
def _even_places(points: Points, sd: float, refined: bool, places: Array) -> int:
    """Write the places on a grid where a point may want a component, and return their number, or 0 if they do not fit.

    On a `refined` grid the step is halved near a precise point, until it is as fine in that point's own sigmas.
    """
    step = grid_step(sd)
    reach = math.ceil(math.hypot(1, sd) / step)  # the likelihood has no peak further than one sd from every point
    latest = np.full(_MOST_HALVINGS + 1, -np.inf)
    count = 0
    for i in range(len(points.z)):
        if points.spread[i] > step * step:
            return 0
        halvings = min(max(-math.ceil(0.5 * math.log2(points.variance[i])), 0), _MOST_HALVINGS) if refined else 0
        own_step = step / (1 << halvings)
        nearest = np.rint(points.z[i] / own_step)
        for offset in range(-reach, reach + 1 if (nearest + reach) * own_step > latest[halvings] else -reach):
            if (nearest + offset) * own_step > latest[halvings]:
                if count == len(places):
                    return 0
                latest[halvings] = places[count] = (nearest + offset) * own_step
                count += 1
    return count


@helper
def _leaves(places: Array, information: Array, most_information: float, stops: Array) -> int:
    """Halve the axis until each part has one place or little information, which is given as a running sum.

    Writes where each part's points stop, and returns the number of parts, or 0 if they do not fit.
    """
    waiting = np.empty(len(stops), np.int64)  # the stops of the parts that are still to be looked at
    waiting[0] = len(places)
    depth = 1
    start = count = 0
    while depth:
        stop = waiting[depth - 1]
        low = places[start]
        high = places[stop - 1]
        # Written so that a NaN makes a leaf, and cannot keep the caller's search going for ever.
        if not (low < high and information[stop] - information[start] > most_information):
            stops[count] = start = stop
            count += 1
            depth -= 1
        elif count + depth == len(stops):
            return 0
        else:
            # Cutting at round numbers makes the parts all but independent of how the points were binned.
            width = math.ldexp(1.0, math.frexp(high - low)[1])
            if np.floor(high / width) * width <= low:
                width /= 2
            waiting[depth] = np.searchsorted(places, np.floor(high / width) * width)
            depth += 1
    return count


@leaf
def _information(points: Points, i: int) -> float:
    """Return what a point is worth, in elements that have the typical sigma or less."""
    return float(points.weight[i] / max(points.variance[i], 1.0))


@helper
def _add_clusters(points: Points, sd: float, least_information: float, mixture: Array, count: int) -> int:
    """Add a normal for each run of points between wide gaps, and return the new count of components.

    It has the run's moments, with the variance raised by its standard error so that a short run is not held too
    tightly.
    """
    start = 0
    information = first = second = 0.0
    for i in range(len(points.z)):
        distance = points.z[i] - points.z[start]
        information += _information(points, i)
        first += _information(points, i) * distance
        second += _information(points, i) * (distance * distance + points.spread[i] - points.variance[i])
        following = min(i + 1, len(points.z) - 1)
        widest_gap = _CLUSTER_GAP * (1 + sd + math.sqrt(points.spread[i] + points.spread[following]))
        if following == i or points.z[following] - points.z[i] > widest_gap:
            if information >= least_information and count < len(mixture):
                mean = first / information
                variance = max(second / information - mean**2, 0.0)
                variance += (1 + variance) * math.sqrt(2 / information)
                _set(mixture, count, points.z[start] + mean, max(math.sqrt(variance), sd))
                count += 1
            start = following
            information = first = second = 0.0
    return count


@helper
def _uneven_grid(points: Points, sd: float) -> Array:
    """Return normals that widen where the data is thin, so that few of them cover all of it and leave no edge.

    Their places do not depend on the sd, so that fits of different smoothness are compared on equal terms.
    """
    step = _FINEST_STEP
    places = np.empty(len(points.z))
    information = np.zeros(len(points.z) + 1)
    for i in range(len(points.z)):
        places[i] = np.rint(points.z[i] / step)
        information[i + 1] = information[i] + _information(points, i)

    stops = np.empty(MOST_LEAVES, np.int64)
    most_information = _LEAST_SPLIT
    count = _leaves(places, information, most_information, stops)
    while not count:
        most_information *= math.sqrt(2)
        count = _leaves(places, information, most_information, stops)

    mixture = np.zeros((1 + 2 * MOST_LEAVES, 3))
    for k in range(count):
        start = stops[k - 1] if k else 0
        extent = (places[stops[k] - 1] - places[start]) * step
        spread = 0.0
        is_exact = True  # whether one place on the grid will do
        for i in range(start, stops[k]):
            spread = max(spread, points.spread[i])
            is_exact &= points.variance[i] > step * step
        extent += math.sqrt(12 * spread)
        own_sd = sd if is_exact and extent < step / 2 else math.hypot(sd, _OVERLAP * (extent + step))
        _set(mixture, 1 + k, (places[start] + places[stops[k] - 1]) / 2 * step, own_sd)
    return mixture[: _add_clusters(points, sd, most_information / 2, mixture, 1 + count)]


@helper
def shifted_normals(points: Points, sd: float, refined: bool, most: int) -> Array:
    """Return normals of one sd on an even grid if so many cover the data, and otherwise an uneven grid."""
    places = np.empty(most)
    places = places[: _even_places(points, sd, refined, places)]
    if not len(places):
        return _uneven_grid(points, sd)

    mixture = np.zeros((1 + len(places), 3))
    count = 1
    previous = -np.inf
    for at in np.argsort(places):
        is_the_atom = places[at] == 0 and sd == 0 and points.raw[0] == points.z[0]
        if places[at] > previous and not is_the_atom:
            _set(mixture, count, places[at], sd)
            count += 1
        previous = places[at]
    return mixture[:count]
