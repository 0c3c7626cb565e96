"""Fitting each family of priors to points, in units of a typical sigma. The default averages several of the fits."""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import helper, leaf
from fastnmm._kernels.cpu import team as threads
from fastnmm._kernels.cpu.bayes import components
from fastnmm._kernels.cpu.bayes.weights import Points, fit_weights, likelihoods, log_density
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import load, splat, total
from fastnmm._kernels.formulas.bayes_mixture import LEAST, MEAN, RESOLVED_SD, SD, WEIGHT
from fastnmm._kernels.formulas.elementary import clip
from fastnmm._types import Array, Team

FAMILIES = "auto", "normal", "point_normal", "scale_mixture", "npmle"
AUTO, NORMAL, POINT_NORMAL, SCALE_MIXTURE, NPMLE = range(len(FAMILIES))
_CAUTIOUS_NORMAL = 5  # a part of AUTO

RANGE = 1e70  # of the points, and its reciprocal: the square of the ratio of any two such numbers is still a float
LEAST_MEMBERS = 0.1  # elements that a component is taken to have, however few it shows

_NARROWEST = 0.1  # of a sigma: a narrower normal cannot be told from an atom
_FINEST_SCAN = 1 / 16  # of that, where the scan of a single scale starts
_NUDGE = 0.02  # of a log sd: differences over it stand clear of the rounding of float32 likelihoods
_NUDGES = np.array([-2.0, -1.0, 1.0, 2.0])
_NEWTON_STEPS = 6
_REWEIGHTINGS = 6  # of a mean, under t noise

_MOST_ATOMS = 1000
_MOST_LIKELIHOODS = 1 << 23  # entries of the matrix, which are float32
_FIRST_FREE, _ALWAYS_FITTED = 2, 5  # of the default's fits, the first free-form one and the first that may be spared
_MOST_NORMALS = 200  # on the even grid of each of the default's free-form fits
_SMOOTHEST = 8.0  # the sd of the last of them; a smoother prior hardly shrinks at all
_CLEARLY_WORSE = 5.0  # of a score
_LEAST_SHARE = 1e-4  # a fit with less is left out, since every component costs time in each posterior

# The default is as if a few more means had been seen. A small sample may have none of the zeros that its source has,
# and false sign rates would then be far too low. It may also look narrower than its source, and intervals would miss.
_NULL_ELEMENTS = 3
_BROAD_ELEMENTS = 4


class Fit(NamedTuple):
    mixture: Array
    score: float  # the log-likelihood less the number of parameters


@helper
def _normal_profile(points: Points, sd: float) -> tuple[float, float, float]:
    """Return the log-likelihood of the prior N(mean, sd²) with the best mean, that mean, and its precision."""
    mean = 0.0
    for _ in range(1 + (_REWEIGHTINGS if len(points.noise_weights) else 1)):
        precisions = weighted = terms = splat(0.0, LANES)
        for i in range(0, len(points.z), LANES):
            term, precision = log_density(points, i, load(points.z, i, LANES) - mean, sd)
            terms = terms + load(points.weight, i, LANES) * term
            precisions = precisions + load(points.weight, i, LANES) * precision
            weighted = weighted + load(points.weight, i, LANES) * precision * load(points.z, i, LANES)
        mean = total(weighted) / total(precisions)
    return total(terms), mean, total(precisions)


@helper
def _fit_at_scale(points: Points, family: int, sd: float) -> tuple[float, Fit]:
    """Return what a family with one scale maximises, and its best fit with this sd.

    For the cautious normal it is the restricted likelihood, times the sd so that this is never 0. After Morris and Tang
    (2011), "Estimating random effects via adjustment for density maximization".
    """
    mixture = np.zeros((2, 3))
    mixture[1, WEIGHT] = 1.0
    mixture[1, SD] = sd
    adjustment = 0.0
    if family == POINT_NORMAL:
        log_likelihood, _ = fit_weights(likelihoods(points, mixture), points.weight, mixture)
    else:
        log_likelihood, mixture[1, MEAN], precision = _normal_profile(points, sd)
        if family == _CAUTIOUS_NORMAL:
            adjustment = math.log(sd) - 0.5 * math.log(precision)
            mixture[1, SD] = math.sqrt(sd * sd + 1 / precision)  # widened by the error of its mean
    return log_likelihood + adjustment, Fit(mixture, log_likelihood - 2)


@helper
def _fit_one_scale(points: Points, family: int, narrowest: float) -> Fit:
    """Return the fit at the highest peak over the sds: by a scan, and then by Newton's steps of shrinking reach."""
    centre = 0.0 if family == POINT_NORMAL else _normal_profile(points, RANGE)[1]
    sds = components.scales(points, centre, _FINEST_SCAN * narrowest, 2.0)
    sd = sds[np.array([_fit_at_scale(points, family, each)[0] for each in sds]).argmax()]
    for step in range(_NEWTON_STEPS):
        values = np.array([_fit_at_scale(points, family, each)[0] for each in sd * np.exp(_NUDGE * _NUDGES)])
        slope = (8 * (values[2] - values[1]) - (values[3] - values[0])) / 12
        bend = max((values[1] + values[2] - values[0] - values[3]) / 3, LEAST)
        sd *= math.exp(clip(_NUDGE * slope / bend, 0.5 ** (1 + step)))
    if family == NORMAL and _normal_profile(points, 0.0)[0] >= _normal_profile(points, sd)[0]:
        sd = 0.0
    return _fit_at_scale(points, family, sd)[1]


@helper
def _fit_mixture(points: Points, mixture: Array, blur: bool) -> Fit:
    """Fit the weights. `blur` then widens each component but the atom at 0 by the standard error of its mean.

    That error leaves one member out, since an element must not vouch for the component that it alone put there.
    """
    table = likelihoods(points, mixture)
    log_likelihood, mixed = fit_weights(table, points.weight, mixture)
    score = log_likelihood - components.count_parameters(mixture)
    for k in range(1, len(mixture)):
        if blur and mixture[k, WEIGHT] > 0:
            members = precision = 0.0
            for i in range(table.bands[k, 0], table.bands[k, 1]):
                count = points.weight[i] * mixture[k, WEIGHT] * table.matrix[k, i] / mixed[i]
                members += count
                precision += count / (points.variance[i] + mixture[k, SD] ** 2)
            mixture[k, SD] = math.sqrt(mixture[k, SD] ** 2 + members / precision / max(members - 1, LEAST_MEMBERS))
    return Fit(mixture, score)


@leaf
def _append(mixture: Array, share: float, out: Array, count: int) -> int:
    """Add a share of a mixture to the `count` components in `out`, and return their new count."""
    out[0, WEIGHT] += share * mixture[0, WEIGHT]
    for k in range(1, len(mixture)):
        if share * mixture[k, WEIGHT] > 0:
            out[count, WEIGHT] = share * mixture[k, WEIGHT]
            out[count, MEAN] = mixture[k, MEAN]
            out[count, SD] = out[count, RESOLVED_SD] = mixture[k, SD]
            count += 1
    return count


@helper
def append_average(fits: list[Fit], share: float, out: Array, count: int) -> int:
    """`_append` the average of some fits under their Akaike weights."""
    scores = np.array([fits[at].score for at in range(len(fits))])
    odds = np.exp(scores - scores.max())
    odds = odds * (odds > _LEAST_SHARE)
    for at, fit in enumerate(fits):
        count = _append(fit.mixture, share * odds[at] / odds.sum(), out, count)
    return count


@helper
def _grid_sd(number: int) -> float:
    """Return the sd of the components of one of the default's free-form fits: 0, ½, 1, 2 and so on."""
    return 0.0 if number == _FIRST_FREE else 2.0 ** float(number - _FIRST_FREE - 2)


@helper
def _fit_part(arguments: tuple[Points, int, float, list[Fit]], number: int) -> None:
    """Set the fit of a named family, or one of the fits that the default averages."""
    points, family, narrowest, fits = arguments
    if family == AUTO and number < _FIRST_FREE:
        family = SCALE_MIXTURE if number else _CAUTIOUS_NORMAL
    if family == AUTO:
        fit = _fit_mixture(points, components.shifted_normals(points, _grid_sd(number), False, _MOST_NORMALS), True)
        fits[number] = Fit(fit.mixture, fit.score - (number > _FIRST_FREE))
    elif family == NPMLE:
        most = min(_MOST_ATOMS, _MOST_LIKELIHOODS // len(points.z))
        fits[number] = _fit_mixture(points, components.shifted_normals(points, 0.0, True, most), False)
    elif family == SCALE_MIXTURE:
        fits[number] = _fit_mixture(points, components.peaked_at_zero(points, narrowest, False), False)
    else:
        fits[number] = _fit_one_scale(points, family, narrowest)


@helper
def fit_family(points: Points, family: int, out: Array, team: Team) -> tuple[int, float]:
    """Write a family's fit to `out`. Returns its length, and its score or that of its best part."""
    narrowest = _NARROWEST
    if family != AUTO:
        narrowest *= 2.0 ** np.rint(0.5 * math.log2(min(points.variance.min(), 1.0)))
    fits = [Fit(np.zeros((1, 3)), 0.0)] * (_ALWAYS_FITTED if family == AUTO else 1)
    threads.share(team, len(fits), _fit_part, (points, family, narrowest, fits))
    best = max([fit.score for fit in fits])
    out[0, :] = 0.0
    if family != AUTO:
        return _append(fits[0].mixture, 1.0, out, 1), best

    # Free-form fits with wider components follow, until they clearly fit worse.
    normal = fits[0].mixture
    while _grid_sd(len(fits)) < min(normal[1, SD], 2 * _SMOOTHEST) and fits[-1].score > best - _CLEARLY_WORSE:
        fits.append(fits[-1])
        _fit_part((points, family, narrowest, fits), len(fits) - 1)
        best = max(best, fits[-1].score)

    n = points.weight.sum()
    out[0, WEIGHT] = _NULL_ELEMENTS / (n + _NULL_ELEMENTS)
    broad_share = (1 - out[0, WEIGHT]) * _BROAD_ELEMENTS / (n + _BROAD_ELEMENTS)
    count = _append(normal, broad_share, out, 1)
    out[1, SD] = math.hypot(out[1, SD], 1.0)
    return append_average(fits, 1 - out[0, WEIGHT] - broad_share, out, count), best
