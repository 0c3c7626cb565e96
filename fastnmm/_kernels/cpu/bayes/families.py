"""The whole fit of a prior to weighted points, in one call that does not hold the GIL.

The default averages fits of several families. Beside it goes the sceptic's prior, which only sign rates read.
"""

import math
import sys
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import helper, kernel, leaf
from fastnmm._kernels.cpu import team as threads
from fastnmm._kernels.cpu.bayes import cells, components
from fastnmm._kernels.cpu.bayes.cells import COUNT, INVERSE_DF, SIGMA, SPREAD, ZERO, Z
from fastnmm._kernels.cpu.bayes.weights import (
    MEAN,
    PADDING,
    SD,
    WEIGHT,
    Likelihoods,
    Points,
    densities,
    dot,
    fit_weights,
    likelihoods,
    log_density,
    normalise,
)
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import load, splat, store, total
from fastnmm._kernels.formulas import bayes as formulas
from fastnmm._kernels.formulas.bayes import LAST, QUARTERS, QUARTILES, T_NODES, noise_node
from fastnmm._kernels.formulas.bayes_cells import RESOLUTION
from fastnmm._kernels.formulas.elementary import clip, exp, log
from fastnmm._kernels.formulas.primitives import magnitude, maximum, minimum, where
from fastnmm._types import Array, Team

AUTO, NORMAL, POINT_NORMAL, SCALE_MIXTURE, NPMLE = range(5)
_CAUTIOUS_NORMAL = 5  # a part of AUTO
RESOLVED_SD = 3  # a last column of the mixtures that a fit writes: the sd to use for spreads, intervals and tails
MOST_COMPONENTS = 3000  # that a fit writes, with the sceptic's
WIDEST_SIGMA = 1e60  # in typical sigmas: beyond it, a prior within _RANGE would shrink a real effect away

_RANGE = 1e70  # in typical sigmas, and its reciprocal: the square of the ratio of any two such numbers is still a float
_GREATEST = sys.float_info.max
_LOG_TOLERANCE = 1e-9

_NARROWEST = 0.1  # of a sigma: a narrower normal cannot be told from an atom
_NARROWEST_SCEPTIC = 0.5  # a narrower one takes so much data to tell from the atom that it could stand in for it
_GOLDEN = (3 - math.sqrt(5)) / 2
_SCALE_TOLERANCE = 5e-4  # relative, before a last parabola that about squares it
_LEAST_LOG_RATIO = -200.0  # of two densities: small enough to mean nothing, and large enough to square
_SHARE_TOLERANCE = 1e-9  # of a Newton step, relative; the error after that step is about its square
_MOST_STEPS = 100
_REWEIGHTINGS = 6  # of a mean, under t noise

_MOST_ATOMS = 1000
_MOST_LIKELIHOODS = 1 << 23  # entries of the matrix, which are float32
_FIRST_FREE, _ALWAYS_FITTED = 3, 6  # of the default's fits, the first free-form one and the first that may be spared
_MOST_NORMALS = 200  # on the even grid of each of the default's free-form fits
_SMOOTHEST = 8.0  # the sd of the last of them; a smoother prior hardly shrinks at all
_CLEARLY_WORSE = 5.0  # of a score
_LEAST_OTHERS = 0.1  # see _fit_mixture
_LEAST_SHARE = 1e-4  # a fit with less is left out, since every component costs time in each posterior

# The default is as if a few more means had been seen. A small sample may have none of the zeros that its source has,
# and false sign rates would then be far too low. It may also look narrower than its source, and intervals would miss.
_NULL_ELEMENTS = 3
_BROAD_ELEMENTS = 4

_SCEPTIC_ZEROS = 9.0  # means that the sceptic takes to be 0 before seeing any data, as in Stephens (2017)
# Elements that share a few replicates share their accidents too. These widen the null for all of them at once, and no
# number of elements averages that out. So the sceptic sees one more zero for each effect with this many degrees of
# freedom. It was chosen on splits of like yeast cultures, to be misled no more often than a moderated t test.
_SCEPTIC_DF = 4.0

_TIED_VARIANCES = 1e-6  # relative: no quartile lies between variances that are so close

# The variance of m elements is known to σ²√(2/m). This is about two such errors, as a multiple of σ²/√m.
UNRESOLVED_VARIANCE = 1.7**2


class Fit(NamedTuple):
    mixture: Array
    score: float  # the log-likelihood less the number of parameters


@helper
def _typical_sigma(given: Array) -> float:
    """Return a smooth form of the sigmas' lower tercile, which is sigma itself if they are all equal.

    The precise elements decide how fine a prior can be fitted, and a few wild sigmas must not move the unit. Unlike a
    quantile, this one is all but the same for the points as for the data, so that binning does not shift the grids.
    """
    low = high = given[0, SIGMA]
    for point in given:
        low = min(low, point[SIGMA])
        high = max(high, point[SIGMA])

    # Newton's method on the log, with bisection where it leaves the bracket.
    unit = low
    for _ in range(_MOST_STEPS):
        if not high > low * (1 + _LOG_TOLERANCE):
            break
        if not low < unit < high:
            unit = math.sqrt(low) * math.sqrt(high)
        excess = slope = 0.0
        for i in range(len(given)):
            is_precise = 1 / (1 + 2 * (given[i, SIGMA] / unit) ** 2)
            excess += given[i, COUNT] * (is_precise - 1 / 3)
            slope += given[i, COUNT] * 2 * is_precise * (1 - is_precise)
        if abs(excess) < _LOG_TOLERANCE * slope:
            return float(unit)
        low, high = (low, unit) if excess > 0 else (unit, high)
        unit *= math.exp(-excess / slope)
    return float(low)


@helper
def _widest_real_sigma(given: Array) -> float:
    """Return the greatest sigma that stands neither for infinity nor for the rounding of a huge z."""
    widest = 0.0
    for point in given:
        if 2 * RESOLUTION * abs(point[Z]) < point[SIGMA] and point[SIGMA] / 10 < abs(point[Z]):
            widest = max(widest, point[SIGMA])
    return widest


@helper
def _in_units(given: Array, unit: float) -> Points:
    # A point out of range is drawn in, keeping z/σ. Its place is no longer exact, which a spread tells the fit.
    divisors = np.empty(len(given))
    places = np.empty(len(given))
    nodes = 0
    for i in range(len(given)):
        divisors[i] = max(max(abs(given[i, Z]), abs(given[i, ZERO]), given[i, SIGMA]) / _RANGE, unit)
        places[i] = given[i, Z] / divisors[i]
        nodes = T_NODES if given[i, INVERSE_DF] else nodes

    order = np.argsort(places)
    size = (len(given) // PADDING + 1) * PADDING
    fields = np.empty((5, size))
    points = Points(
        fields[0], fields[1], fields[2], fields[3], fields[4], np.empty((nodes, size)), np.empty((nodes, size))
    )
    df = np.empty(size)
    for i in range(size):
        at = order[min(i, len(given) - 1)]
        points.z[i] = places[at]
        points.raw[i] = places[at] - given[at, ZERO] / divisors[at]
        points.weight[i] = given[at, COUNT] if i < len(given) else 0.0
        points.variance[i] = max(given[at, SIGMA] / divisors[at], 1 / _RANGE) ** 2
        points.spread[i] = given[at, SPREAD] * points.variance[i] if divisors[at] == unit else places[at] ** 2 / 100
        df[i] = 1 / given[at, INVERSE_DF]

    for i in range(0, size if nodes else 0, LANES):
        whole = splat(0.0, LANES)
        for node in range(nodes):
            whole = whole + exp(noise_node(load(df, i, LANES), node)[1])
        for node in range(nodes):
            variance, log_weight = noise_node(load(df, i, LANES), node)
            store(points.noise_variances, node * size + i, variance * load(points.variance, i, LANES))
            store(points.noise_weights, node * size + i, exp(log_weight) / whole)
    return points


@helper
def _normal_profile(points: Points, sd: float) -> tuple[float, float, float]:
    """Return the log-likelihood of the prior N(mean, sd²) with the best mean, that mean, and its precision."""
    precisions = weighted = terms = splat(0.0, LANES)
    for i in range(0, len(points.z), LANES):
        precision = load(points.weight, i, LANES) / (load(points.variance, i, LANES) + sd * sd)
        precisions = precisions + precision
        weighted = weighted + precision * load(points.z, i, LANES)

    mean = 0.0
    for _ in range(_REWEIGHTINGS if len(points.noise_weights) else 1):
        mean = total(weighted) / total(precisions)
        precisions = weighted = terms = splat(0.0, LANES)
        for i in range(0, len(points.z), LANES):
            term, precision = log_density(points, i, load(points.z, i, LANES) - mean, sd)
            terms = terms + load(points.weight, i, LANES) * term
            precisions = precisions + load(points.weight, i, LANES) * precision
            weighted = weighted + load(points.weight, i, LANES) * precision * load(points.z, i, LANES)
    return total(terms), mean, total(precisions)


@helper
def _slope_and_curvature(weight: Array, null: Array, slab: Array, share: float) -> tuple[float, float]:
    """Return the log-likelihood's first derivative in the slab's share, and minus its second."""
    slope = curvature = splat(0.0, LANES)
    for i in range(0, len(weight), LANES):
        first = load(null, i, LANES)
        second = load(slab, i, LANES)
        score = (second - first) / ((1 - share) * first + share * second)
        slope = slope + load(weight, i, LANES) * score
        curvature = curvature + load(weight, i, LANES) * score * score
    return total(slope), total(curvature)


@helper
def _best_share(weight: Array, null: Array, slab: Array) -> float:
    """Return the slab's share, by Newton's method on share × slope, which has no pole at 0, and by bisection."""
    if _slope_and_curvature(weight, null, slab, 0.0)[0] <= 0:
        return 0.0
    if _slope_and_curvature(weight, null, slab, 1.0)[0] >= 0:
        return 1.0

    low = 0.0
    high = 1.0
    share = 0.5
    for _ in range(_MOST_STEPS):
        slope, curvature = _slope_and_curvature(weight, null, slab, share)
        low, high = (share, high) if slope > 0 else (low, share)
        step = share * slope / (share * curvature - slope)
        if abs(step) <= _SHARE_TOLERANCE * min(share, 1 - share):
            return share + step
        share = share + step if low < share + step < high else (low + high) / 2
    return share


@helper
def _point_normal_profile(points: Points, sd: float) -> tuple[float, float]:
    """Return the log-likelihood of the best mixture of the atom at 0 and the slab N(0, sd²), and the slab's share."""
    # Each point's two densities, over the greater of them.
    null = np.empty(len(points.z))
    slab = np.empty(len(points.z))
    terms = splat(0.0, LANES)
    for i in range(0, len(points.z), LANES):
        log_null, _ = log_density(points, i, load(points.raw, i, LANES), 0.0)
        log_slab, _ = log_density(points, i, load(points.z, i, LANES), sd)
        lesser = exp(0.0 - minimum(magnitude(log_slab - log_null), -_LEAST_LOG_RATIO))
        store(null, i, where(log_null < log_slab, lesser, 1.0))
        store(slab, i, where(log_null < log_slab, 1.0, lesser))
        terms = terms + load(points.weight, i, LANES) * maximum(log_null, log_slab)

    share = _best_share(points.weight, null, slab)
    for i in range(0, len(points.z), LANES):
        mixed = (1 - share) * load(null, i, LANES) + share * load(slab, i, LANES)
        terms = terms + load(points.weight, i, LANES) * log(mixed)
    return total(terms), share


@helper
def _profile(points: Points, family: int, sd: float) -> float:
    """Return what a family with one scale maximises.

    For the cautious normal it is the restricted likelihood, times the sd so that this is never 0. After Morris and Tang
    (2011), "Estimating random effects via adjustment for density maximization".
    """
    if family == POINT_NORMAL:
        return _point_normal_profile(points, sd)[0]
    log_likelihood, _, precision = _normal_profile(points, sd)
    return log_likelihood if family == NORMAL else log_likelihood + math.log(sd) - 0.5 * math.log(precision)


@helper
def _best_scale(points: Points, family: int, sds: Array) -> float:
    """Return the sd at the highest of a profile's peaks: by a scan, by golden sections, and last by a parabola."""
    values = np.empty(len(sds))
    best = 0
    for k in range(len(sds)):
        values[k] = _profile(points, family, sds[k])
        best = k if values[k] > values[best] else best
    following = min(best + 1, len(sds) - 1)
    low, at_low = (sds[best - 1], values[best - 1]) if best else (0.0, -np.inf)
    middle, at_middle = sds[best], values[best]
    high, at_high = sds[following], values[following]

    for _ in range(_MOST_STEPS):
        if not high - low > _SCALE_TOLERANCE * sds[best]:
            break
        sd = middle + _GOLDEN * (high - middle if high - middle > middle - low else low - middle)
        value = _profile(points, family, sd)
        if value > at_middle:
            sd, middle = middle, sd
            value, at_middle = at_middle, value
        if sd < middle:
            low, at_low = sd, value
        else:
            high, at_high = sd, value

    left = (middle - low) * (at_middle - at_high)
    right = (high - middle) * (at_middle - at_low)
    vertex = middle + ((high - middle) * right - (middle - low) * left) / (2 * (left + right))
    return float(vertex if low < vertex < high else middle)


@helper
def _fit_one_scale(points: Points, family: int, narrowest: float) -> Fit:
    mixture = np.zeros((2, 3))
    centre = 0.0 if family == POINT_NORMAL else _normal_profile(points, _RANGE)[1]
    sd = _best_scale(points, family, components.scales(points, centre, narrowest, 2.0))
    if family == POINT_NORMAL:
        log_likelihood, mixture[1, WEIGHT] = _point_normal_profile(points, sd)
    else:
        if family == NORMAL and _profile(points, family, 0.0) >= _profile(points, family, sd):
            sd = 0.0
        log_likelihood, mixture[1, MEAN], precision = _normal_profile(points, sd)
        mixture[1, WEIGHT] = 1.0
        if family == _CAUTIOUS_NORMAL:
            sd = math.sqrt(sd * sd + 1 / precision)  # widened by the error of its mean
    mixture[0, WEIGHT] = 1 - mixture[1, WEIGHT]
    mixture[1, SD] = sd
    return Fit(mixture, log_likelihood - 2)


@leaf
def _count_parameters(mixture: Array) -> float:
    """Count a weight and a place for each run of neighbours in use, which stands for one component between them."""
    parameters = 0.0 if mixture[0, WEIGHT] > 0 else -1.0
    for k in range(1, len(mixture)):
        gap = abs(mixture[k, MEAN] - mixture[k - 1, MEAN])
        is_on_grid = mixture[k, SD] == mixture[k - 1, SD] and gap < 2.5 * components.grid_step(mixture[k, SD])
        is_scaled = mixture[k, MEAN] * mixture[k - 1, SD] == mixture[k - 1, MEAN] * mixture[k, SD] != 0
        is_in_run = k > 1 and mixture[k - 1, WEIGHT] > 0 and (is_on_grid or gap == 0 or is_scaled)
        if mixture[k, WEIGHT] > 0 and not is_in_run:
            parameters += 2
    return parameters


@helper
def _fit_mixture(points: Points, mixture: Array, blur: bool) -> Fit:
    """Fit the weights. `blur` then widens each component but the atom at 0 by the standard error of its mean.

    That error leaves one member out, since an element must not vouch for the component that it alone put there.
    """
    table = likelihoods(points, mixture)
    log_likelihood, mixed = fit_weights(table, points.weight, mixture)
    parameters = _count_parameters(mixture)
    counts = np.empty(len(mixed))
    precisions = np.empty(len(mixed))
    for k in range(1, len(mixture) if blur else 0):
        if mixture[k, WEIGHT] > 0:
            start = table.bands[k, 0]
            stop = table.bands[k, 1]
            for i in range(start, stop, LANES):
                count = mixture[k, WEIGHT] * load(points.weight, i, LANES) / load(mixed, i, LANES)
                store(counts, i, count)
                store(precisions, i, count / (load(points.variance, i, LANES) + mixture[k, SD] ** 2))
            members = dot(table, k, counts, start, stop)
            variance = members / dot(table, k, precisions, start, stop) / max(members - 1, _LEAST_OTHERS)
            mixture[k, SD] = math.sqrt(mixture[k, SD] ** 2 + variance)
    return Fit(mixture, log_likelihood - parameters)


@leaf
def _append(mixture: Array, share: float, out: Array, count: int) -> int:
    """Add a share of a mixture to the `count` components in `out`, and return their new count."""
    out[0, WEIGHT] += share * mixture[0, WEIGHT]
    for k in range(1, len(mixture)):
        if share * mixture[k, WEIGHT] > 0:
            out[count, WEIGHT] = share * mixture[k, WEIGHT]
            out[count, MEAN] = mixture[k, MEAN]
            out[count, SD] = mixture[k, SD]
            count += 1
    return count


@helper
def _best_score(fits: list[Fit]) -> float:
    return max([fit.score for fit in fits])


@helper
def _append_average(fits: list[Fit], share: float, out: Array, count: int) -> int:
    """`_append` the average of some fits under their Akaike weights."""
    best = _best_score(fits)
    shares = np.zeros(len(fits))
    for at in range(len(fits)):
        if fits[at].score - best > math.log(_LEAST_SHARE):
            shares[at] = math.exp(fits[at].score - best)
    normalise(shares)
    for at in range(len(fits)):
        count = _append(fits[at].mixture, share * shares[at], out, count)
    return count


@helper
def _grid_sd(number: int) -> float:
    """Return the sd of the components of one of the default's free-form fits: 0, ½, 1, 2 and so on."""
    return 0.0 if number == _FIRST_FREE else 2.0 ** float(number - _FIRST_FREE - 2)


@helper
def _fit_part(points: Points, number: int) -> Fit:
    """Return one of the fits that the default averages."""
    if number < _FIRST_FREE - 1:
        return _fit_one_scale(points, POINT_NORMAL if number else _CAUTIOUS_NORMAL, _NARROWEST)
    if number < _FIRST_FREE:
        return _fit_mixture(points, components.centred_normals(points, _NARROWEST), False)
    fit = _fit_mixture(points, components.shifted_normals(points, _grid_sd(number), False, _MOST_NORMALS), True)
    return Fit(fit.mixture, fit.score - (number > _FIRST_FREE))


@helper
def _write_part(arguments: tuple[Points, Array, Array], number: int) -> None:
    points, mixtures, scores = arguments
    fit = _fit_part(points, number)
    _append(fit.mixture, 1.0, mixtures[number], 1)
    scores[number] = fit.score


@helper
def _fit_default(points: Points, n: float, out: Array, team: Team) -> tuple[int, float]:
    """Write the average of several fits. Returns its length, and the best fit's score."""
    mixtures = np.zeros((_ALWAYS_FITTED, 1 + 2 * components.MOST_LEAVES, 3))
    scores = np.empty(_ALWAYS_FITTED)
    threads.share(team, _ALWAYS_FITTED, _write_part, (points, mixtures, scores))
    fits = [Fit(mixtures[number], scores[number]) for number in range(_ALWAYS_FITTED)]
    normal = fits[0]

    # Free-form fits with wider components follow, until they clearly fit worse.
    while _grid_sd(len(fits)) <= _SMOOTHEST and _grid_sd(len(fits)) < normal.mixture[1, SD]:
        if fits[-1].score <= _best_score(fits) - _CLEARLY_WORSE:
            break
        fits.append(_fit_part(points, len(fits)))

    out[0, WEIGHT] = _NULL_ELEMENTS / (n + _NULL_ELEMENTS)
    broad_share = (1 - out[0, WEIGHT]) * _BROAD_ELEMENTS / (n + _BROAD_ELEMENTS)
    count = _append(normal.mixture, broad_share, out, 1)
    out[1, SD] = math.hypot(out[1, SD], 1.0)
    count = _append_average(fits, 1 - out[0, WEIGHT] - broad_share, out, count)
    return count, _best_score(fits)


@helper
def _fit_with_more_zeros(points: Points, mixture: Array, doubt: float) -> Fit:
    """Return the weights that would fit best if more zeros had been seen, and the score of the plain fit."""
    table = likelihoods(points, mixture)
    score = fit_weights(table, points.weight, mixture)[0] - _count_parameters(mixture)

    # The last point of the padding becomes the zeros, which only the atom explains.
    counts = points.weight.copy()
    counts[-1] = _SCEPTIC_ZEROS
    for k in range(len(mixture)):
        table.matrix[k, -1] = k == 0
    table.bands[0, 1] = len(counts)
    fit_weights(table, counts, mixture)
    if doubt:
        counts[-1] += doubt * (1 - mixture[0, WEIGHT])
        fit_weights(table, counts, mixture)
    return Fit(mixture, score)


@helper
def _quartiles(points: Points, n: float) -> Array:
    """Return the variance that ends each quarter of the elements. Equal ones stay together, so some may be empty."""
    ends = np.full(QUARTERS, np.inf)
    misses = np.full(QUARTERS, np.inf)
    below = previous = 0.0
    for i in np.argsort(points.variance):
        for quarter in range(QUARTERS - 1 if points.variance[i] > previous * (1 + _TIED_VARIANCES) else 0):
            miss = abs(below / n - (quarter + 1) / QUARTERS)
            if below and miss < misses[quarter] - _SHARE_TOLERANCE:
                misses[quarter] = miss
                ends[quarter] = math.sqrt(previous) * math.sqrt(points.variance[i])
        below += points.weight[i]
        previous = points.variance[i]
    return ends


@helper
def _fit_zeros_by_quarter(points: Points, table: Likelihoods, sceptic: Array, zeros: float, figures: Array) -> None:
    """Fit the weight of the sceptic's atom again in each quarter of the sigmas, and note by how much its odds rise.

    Noisy elements may be null where precise ones are real. The odds never fall, so this is safe even if sigma was
    computed from z. The quarters share the `zeros` that the sceptic has seen beforehand.
    """
    n = points.weight.sum()
    ends = _quartiles(points, n)
    if ends[0] == np.inf:
        return

    weights = sceptic[:, WEIGHT].copy()
    weights[0] = 0.0
    odds = sceptic[0, WEIGHT] / normalise(weights)
    slab = densities(table, weights)
    null = np.empty(len(slab))
    for i in range(len(slab)):
        null[i] = max(table.matrix[0, i], math.exp(_LEAST_LOG_RATIO))
        slab[i] = max(slab[i], math.exp(_LEAST_LOG_RATIO))
    null[-1] = 1.0  # the last point of the padding becomes the zeros
    slab[-1] = math.exp(_LEAST_LOG_RATIO)

    counts = np.empty(len(slab))
    for quarter in range(QUARTERS):
        start = ends[quarter - 1] if quarter else 0.0
        for i in range(len(slab)):
            counts[i] = points.weight[i] if start < points.variance[i] <= ends[quarter] else 0.0
        members = counts.sum()
        counts[-1] = zeros * members / n
        if members:
            share = max(_best_share(counts, null, slab), _LEAST_OTHERS / (members + 1))
            figures[formulas.MORE_ZEROS + quarter] = max((1 - share) / share / odds - 1, 0.0)
        if quarter:
            figures[QUARTILES + quarter - 1] = math.sqrt(start)


@helper
def _in_own_sigmas(given: Points) -> tuple[Points, float]:
    """Return each point in units of its own sigma, and what that adds to a log-likelihood."""
    z = np.empty(len(given.z))
    points = Points(z, z, given.weight, z.copy(), np.ones(len(z)), given.noise_variances.copy(), given.noise_weights)
    added = 0.0
    for i in range(len(z)):
        z[i] = clip(given.z[i] / math.sqrt(given.variance[i]), _RANGE)
        points.spread[i] = min(given.spread[i] / given.variance[i], _RANGE**2)
        for node in range(len(points.noise_variances)):
            points.noise_variances[node, i] /= given.variance[i]
        added += given.weight[i] * math.log(given.variance[i]) / 2
    return points, added


@helper
def _fit_sceptic(given: Points, doubt: float, out: Array, figures: Array) -> int:
    """Write a prior that peaks at 0, fitted as if more zeros had been seen. Returns its length.

    Data cannot tell an atom at 0 from mass just beside it, so a false sign rate must hold under this prior too. It is
    the average of a symmetric fit, which costs fewer discoveries where the data allows it, and a lopsided one.
    `doubt` is how many more zeros to see, if it would otherwise find none.
    """
    points = Points(given.raw, given.raw, *given[2:])
    symmetric = _fit_with_more_zeros(points, components.centred_normals(points, _NARROWEST_SCEPTIC), doubt)
    if doubt:
        # Shared accidents look like effects in proportion to sigma, so the sceptic's may be so too if that fits better.
        scaled, added = _in_own_sigmas(points)
        other = _fit_with_more_zeros(scaled, components.centred_normals(scaled, _NARROWEST_SCEPTIC), doubt)
        if other.score - added > symmetric.score + 1:
            points, symmetric = scaled, other
            figures[formulas.SCEPTIC_SIGMA] = 1.0
    lopsided = _fit_with_more_zeros(points, components.peaked_at_zero(points, _NARROWEST_SCEPTIC), doubt)
    out[0, WEIGHT] = out[0, MEAN] = out[0, SD] = 0.0
    count = _append_average([symmetric, lopsided], 1.0, out, 1)
    if count > 1:
        zeros = _SCEPTIC_ZEROS + doubt * (1 - out[0, WEIGHT])
        _fit_zeros_by_quarter(given, likelihoods(points, out[:count]), out[:count], zeros, figures)
    return count


@helper
def _widen_to_resolution(points: Points, mixture: Array) -> None:
    """Widen each component but the atom by the variance that the elements within a sigma of it could not show.

    Nor can any amount of data tell close atoms from a smooth bump, so each is widened to half its neighbours' distance.
    """
    n = 0.0
    for i in range(len(points.z)):
        n += points.weight[i] / max(points.variance[i], 1.0) ** 2
    first = 0 if points.raw[0] == points.z[0] else 1  # under a trend, the atom lies beside no component in particular
    for k in range(1, len(mixture)):
        share = squares = 0.0
        for other in range(first, len(mixture)):
            distance = mixture[other, MEAN] - mixture[k, MEAN]
            width = math.sqrt(2) * max(mixture[other, SD], 1 / _RANGE)
            near = mixture[other, WEIGHT] * (math.erf((distance + 1) / width) - math.erf((distance - 1) / width)) / 2
            share += near
            squares += near * min(distance * distance, 1.0) if other else 0.0
        unresolved = UNRESOLVED_VARIANCE / math.sqrt(max(n * share, 1.0))
        mixture[k, RESOLVED_SD] = math.sqrt(max(mixture[k, SD] ** 2, squares / max(share, 1 / n) / 4) + unresolved)


@kernel
def fit_prior(
    given: Array, family: int, for_signs: bool, out: Array, figures: Array, team: Team
) -> tuple[float, float, float]:
    """Write a family's fit to the given points, and after it the sceptic's if the default is fitted `for_signs`.

    `figures` is the vector's row of `Request.vectors`, and is told where each of the two stops in `out`. Returns the
    log-likelihood less the number of parameters, the typical sigma and the widest.
    """
    unit = _typical_sigma(given)
    points = _in_units(given, unit)
    n = doubt = 0.0
    least_variance = 1.0
    for i in range(len(given)):
        n += given[i, COUNT]
        doubt += given[i, COUNT] * given[i, INVERSE_DF] * _SCEPTIC_DF
        least_variance = min(least_variance, points.variance[i])
    narrowest = _NARROWEST * 2.0 ** np.rint(0.5 * math.log2(least_variance))

    out[0, WEIGHT] = out[0, MEAN] = out[0, SD] = 0.0
    if family == AUTO:
        count, score = _fit_default(points, n, out, team)
    else:
        if family == SCALE_MIXTURE:
            fit = _fit_mixture(points, components.centred_normals(points, narrowest), False)
        elif family == NPMLE:
            most = min(_MOST_ATOMS, _MOST_LIKELIHOODS // len(points.z))
            fit = _fit_mixture(points, components.shifted_normals(points, 0.0, True, most), False)
        else:
            fit = _fit_one_scale(points, family, narrowest)
        count = _append(fit.mixture, 1.0, out, 1)
        score = fit.score

    is_cautious = family == AUTO and for_signs
    stop = count + (_fit_sceptic(points, doubt, out[count:], figures) if is_cautious else 0)
    for k in range(stop):
        out[k, RESOLVED_SD] = out[k, SD]
    if is_cautious:
        _widen_to_resolution(points, out[:count])

    # A component reaches beyond the data, which may be near the greatest float.
    for k in range(stop):
        for column in MEAN, SD, RESOLVED_SD:
            out[k, column] = clip(out[k, column] * unit, _GREATEST)
    for quarter in range(QUARTERS - 1):
        figures[QUARTILES + quarter] *= unit
    figures[formulas.SCEPTIC_SIGMA] *= unit
    figures[formulas.SCEPTIC] = count
    figures[LAST] = stop
    return score - n * math.log(unit), unit, _widest_real_sigma(given)


@helper
def _fit_row(arguments: tuple[Array, Array, int, bool, int, Array, Array], row: int) -> None:
    z, sigmas, family, for_signs, most_cells, out, figures = arguments
    sigma = sigmas[min(row, len(sigmas) - 1) :][:1]
    zero: int = np.int64(0)  # type: ignore[assignment]  # numba would compile the kernels again for a literal
    unit = cells.unit_of(cells.least_sigma(sigma))
    found = np.empty((z.shape[1], cells.CELL_FIELDS))
    sums = np.empty((len(found) + 1, cells.SUMS))
    count, _, valid = cells.tally(z[row : row + 1], sigma, sigma.size > 1, -np.inf, unit, zero, found, sums)
    if not valid or not 0 < count <= most_cells:
        return

    cells.finish_cells(found[:count], sums, unit)
    points = np.empty((4 * count, cells.POINT_FIELDS))
    fitted = np.empty((MOST_COMPONENTS, out.shape[2]))
    points = points[: cells.split(found[:count], points)]
    _, typical, widest = fit_prior(points, family, for_signs, fitted, figures[row], (zero, zero))
    if widest / WIDEST_SIGMA > typical or figures[row, LAST] > out.shape[1]:
        figures[row, LAST] = 0
    for k in range(int(figures[row, LAST])):
        for column in range(out.shape[2]):
            out[row, k, column] = fitted[k, column]


@kernel
def fit_rows(
    z: Array, sigma: Array, family: int, for_signs: bool, most_cells: int, out: Array, figures: Array, team: Team
) -> int:
    """Write the fit of each row to `out`, then move them all together at its start, and return their total length.

    A row keeps 0 as its `LAST` if it has no cells, too many cells or components, or something that must be refused.
    """
    threads.share(team, len(z), _fit_row, (z, sigma, family, for_signs, most_cells, out, figures))
    flat = out.reshape(-1)
    used = 0
    for row in range(len(z)):
        for at in range(int(figures[row, LAST]) * out.shape[2]):
            flat[used] = flat[row * out[0].size + at]
            used += 1
    return used // out.shape[2]  # type: ignore[no-any-return]
