"""The components that a fit may choose from, as mixtures with no weights yet. Neighbouring rows are alike.

Everything is in units of a typical sigma.
"""

import math

import numpy as np

from fastnmm._kernels.compiler import helper, leaf
from fastnmm._kernels.cpu.bayes.weights import Points
from fastnmm._kernels.formulas.bayes_mixture import MEAN, SD, WEIGHT
from fastnmm._types import Array

_MOST_LEAVES = 160  # of an uneven grid

_SCALE_REACH = 4  # octaves: a scale further than this from every point's distance cannot be the best for any
_MOST_SCALES = 100
_OCTAVES = 256  # on either side of 1, which hold every point

_FINEST_STEP = 0.2  # between the means of neighbouring components
_MOST_HALVINGS = 60  # of that step
_LEAST_SPLIT = 8.0  # elements; with fewer, the parts of a leaf would be fitted to noise
_OVERLAP = 0.6  # the sd of a component that stands for a stretch, over its width: a row of them is then flat to 0.2%
_CLUSTER_GAP = 4.0

_LOPSIDED_SD = 0.5  # over its mean: such a normal has 2% of its mass on the other side of 0


@helper
def _beside_atom(means: Array, sds: Array) -> Array:
    """Return the mixture of the atom at 0 and some normals."""
    mixture = np.zeros((1 + len(means), 3))
    for k in range(len(means)):
        mixture[1 + k, MEAN], mixture[1 + k, SD] = means[k], sds[k]
    return mixture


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

    sds = narrowest * ratio ** np.arange(float(count))
    for k in range(count if count > _MOST_SCALES // 2 else 0):
        octave = _OCTAVES + math.frexp(sds[k])[1]
        if not is_near[octave - _SCALE_REACH : octave + _SCALE_REACH + 1].any():
            sds[k] = 0.0
    sds = sds[sds > 0]
    return sds[:: math.ceil(len(sds) / _MOST_SCALES)].copy()


@helper
def peaked_at_zero(points: Points, narrowest: float, is_lopsided: bool) -> Array:
    """Return normals about 0, and lopsided ones too wide beside their distance from 0 to pass for the atom."""
    sds = scales(points, 0.0, narrowest, math.sqrt(2))
    narrower = _LOPSIDED_SD * sds
    mixture = _beside_atom(np.concatenate((0.0 * sds, sds, -sds)), np.concatenate((sds, narrower, narrower)))
    return mixture if is_lopsided else mixture[: 1 + len(sds)]


@leaf
def _grid_step(sd: float) -> float:
    return max(_FINEST_STEP, sd / 2)


@helper
def _leaves(places: Array, worth: Array) -> tuple[Array, float]:
    """Halve the axis until each part has one place or little information, which is its points' `worth`.

    Returns where each part's points stop, and the most information that needed no cut. Cutting at round numbers makes
    the parts all but independent of how the points were binned.
    """
    running = np.append(0.0, np.cumsum(worth))
    held = np.zeros(len(places) + 1)  # by the part whose halving would cut before each point
    for i in range(1, len(places)):
        if places[i - 1] < 0 <= places[i]:
            held[i] = running[-1]
        elif places[i - 1] < places[i]:
            width = 2.0
            while np.floor(places[i] / width) * width > places[i - 1]:
                width *= 2
            low = np.floor(places[i] / width) * width
            held[i] = running[np.searchsorted(places, low + width)] - running[np.searchsorted(places, low)]
    held[-1] = np.inf

    most_information = _LEAST_SPLIT
    while np.sum(held > most_information) > _MOST_LEAVES:
        most_information *= math.sqrt(2)
    return np.flatnonzero(held > most_information), most_information


@helper
def _clusters(points: Points, worth: Array, sd: float, least_information: float) -> list[tuple[float, float]]:
    """Return a normal for each run of points between wide gaps.

    It has the run's moments, with the variance raised by its standard error so that a short run is not held too
    tightly.
    """
    normals = []
    start = 0
    information = first = second = 0.0
    for i in range(len(points.z)):
        distance = points.z[i] - points.z[start]
        information += worth[i]
        first += worth[i] * distance
        second += worth[i] * (distance * distance + points.spread[i] - points.variance[i])
        following = min(i + 1, len(points.z) - 1)
        widest_gap = _CLUSTER_GAP * (1 + sd + math.sqrt(points.spread[i] + points.spread[following]))
        if following == i or points.z[following] - points.z[i] > widest_gap:
            if information >= least_information:
                mean = first / information
                variance = max(second / information - mean**2, 0.0)
                variance += (1 + variance) * math.sqrt(2 / information)
                normals.append((points.z[start] + mean, max(math.sqrt(variance), sd)))
            start = following
            information = first = second = 0.0
    return normals


@helper
def _uneven_grid(points: Points, sd: float) -> Array:
    """Return normals that widen where the data is thin, so that few of them cover all of it and leave no edge.

    Their places do not depend on the sd, so that fits of different smoothness are compared on equal terms.
    """
    step = _FINEST_STEP
    places = np.rint(points.z / step)
    worth = points.weight / np.maximum(points.variance, 1.0)  # in elements that have the typical sigma or less
    stops, most_information = _leaves(places, worth)
    normals = []
    start = 0
    for stop in stops:
        extent = (places[stop - 1] - places[start]) * step + math.sqrt(12 * points.spread[start:stop].max())
        is_exact = extent < step / 2 and points.variance[start:stop].min() > step * step  # so one place will do
        own_sd = sd if is_exact else math.hypot(sd, _OVERLAP * (extent + step))
        normals.append(((places[start] + places[stop - 1]) / 2 * step, own_sd))
        start = stop
    both = np.array(normals + _clusters(points, worth, sd, most_information / 2))[: 2 * _MOST_LEAVES]
    return _beside_atom(both[:, 0], both[:, 1])


@helper
def shifted_normals(points: Points, sd: float, refined: bool, most: int) -> Array:
    """Return normals of one sd on an even grid if so many cover the data, and otherwise an uneven grid.

    On a `refined` grid the step is halved near a precise point, until it is as fine in that point's own sigmas.
    """
    step = _grid_step(sd)
    reach = math.ceil(math.hypot(1, sd) / step)  # the likelihood has no peak further than one sd from every point
    latest = np.full(_MOST_HALVINGS + 1, -np.inf)
    places = np.empty(most + 2 * reach + 1)
    count = 0
    for i in range(len(points.z)):
        halvings = min(max(-math.ceil(0.5 * math.log2(points.variance[i])), 0), _MOST_HALVINGS) if refined else 0
        own_step = step / (1 << halvings)
        nearest = np.rint(points.z[i] / own_step)
        for offset in range(-reach, reach + 1 if (nearest + reach) * own_step > latest[halvings] else -reach):
            if (nearest + offset) * own_step > latest[halvings]:
                latest[halvings] = places[count] = (nearest + offset) * own_step
                count += 1
        if count > most or points.spread[i] > step * step:
            return _uneven_grid(points, sd)

    places = np.sort(places[:count])
    places = places[places > np.append(-np.inf, places[:-1])]
    if sd == 0 and points.raw[0] == points.z[0]:
        places = places[places != 0]  # the atom is there already
    return _beside_atom(places, np.full(len(places), sd))


@leaf
def count_parameters(mixture: Array) -> float:
    """Count a weight and a place for each run of neighbours in use, which stands for one component between them."""
    parameters = 0.0 if mixture[0, WEIGHT] > 0 else -1.0
    for k in range(1, len(mixture)):
        gap = abs(mixture[k, MEAN] - mixture[k - 1, MEAN])
        is_on_grid = mixture[k, SD] == mixture[k - 1, SD] and gap < 2.5 * _grid_step(mixture[k, SD])
        is_scaled = mixture[k, MEAN] * mixture[k - 1, SD] == mixture[k - 1, MEAN] * mixture[k, SD] != 0
        is_in_run = k > 1 and mixture[k - 1, WEIGHT] > 0 and (is_on_grid or gap == 0 or is_scaled)
        if mixture[k, WEIGHT] > 0 and not is_in_run:
            parameters += 2
    return parameters
