"""The default prior: several fits, averaged with Akaike weights."""

import math

import numpy as np

from fastnmm._kernels.bayes import profiles
from fastnmm._kernels.bayes.points import Points
from fastnmm._means.bayes import families, grids
from fastnmm._means.bayes.families import Fit

_SMOOTHNESS = 0.0, 0.5, 1.0  # the sds of the components in the three free-form fits, in typical sigmas
_MOST_COMPONENTS = 200  # in each of them
_LEAST_SHARE = 1e-6  # a fit with less is left out, since every component costs time in each posterior
# The default is as if so many more elements had been seen, all exactly 0. A small sample may have none of the zeros
# that its source has, and false sign rates would then be far too low.
_NULL_ELEMENTS = 3


def _fit_cautious_normal(points: Points) -> Fit:
    """The restricted likelihood, times the sd so that it is never 0; then widened by the error of its mean.

    After Morris and Tang (2011), "Estimating random effects via adjustment for density maximization".
    """

    def adjusted(sd: float) -> float:
        log_likelihood, _, precision = profiles.normal_profile(points, sd)
        return log_likelihood + math.log(sd) - 0.5 * math.log(precision)

    sd = families.best_scale(adjusted, families.scales_about_mean(points))
    log_likelihood, mean, precision = profiles.normal_profile(points, sd)
    widened = math.sqrt(sd * sd + 1 / precision)
    return Fit(np.ones(1), np.array([mean]), np.array([widened]), log_likelihood, parameters=2)


def _fit_free_form(points: Points, sd: float) -> Fit:
    components = grids.with_atom_at_zero(grids.shifted_normals(points, sd, _MOST_COMPONENTS))
    fit = families.fit_mixture(points, components, blur=True)
    return fit._replace(parameters=fit.parameters + (sd > 0))


def fit_average(points: Points) -> Fit:
    fits = [_fit_cautious_normal(points), families.fit_point_normal(points), families.fit_scale_mixture(points)]
    fits += [_fit_free_form(points, sd) for sd in _SMOOTHNESS]

    scores = np.array([fit.log_likelihood - fit.parameters for fit in fits])
    shares = np.exp(scores - scores.max())
    shares[shares < _LEAST_SHARE] = 0
    null_share = _NULL_ELEMENTS / (points.weight.sum() + _NULL_ELEMENTS)
    shares *= (1 - null_share) / shares.sum()

    weights = np.concatenate([[null_share], *(share * fit.weights for share, fit in zip(shares, fits, strict=True))])
    means = np.concatenate([[0.0], *(fit.means for fit in fits)])
    sds = np.concatenate([[0.0], *(fit.sds for fit in fits)])

    # Fits share components, the atom at 0 above all. A complex number sorts the pair that identifies one.
    used = weights > 0
    distinct, index = np.unique(sds[used] + 1j * means[used], return_inverse=True)
    return Fit(np.bincount(index, weights[used]), distinct.imag, distinct.real, math.nan, math.nan)
