"""The default prior: several fits, averaged with Akaike weights."""

import math
from collections.abc import Sequence

import numpy as np

from fastnmm._kernels.cpu.bayes import profiles
from fastnmm._kernels.cpu.bayes.points import Points
from fastnmm._means.bayes import families, grids
from fastnmm._means.bayes.families import Fit, Mixture

_SMOOTHNESS = 0.0, 0.5, 1.0  # the sds of the components in the three free-form fits, in typical sigmas
_MOST_COMPONENTS = 200  # in each of them
_LEAST_SHARE = 1e-4  # a fit with less is left out, since every component costs time in each posterior

# The default is as if a few more means had been seen. A small sample may have none of the zeros that its source has,
# and false sign rates would then be far too low. It may also look narrower than its source, and intervals would miss.
_NULL_ELEMENTS = 3
_BROAD_ELEMENTS = 4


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
    return Fit(Mixture(np.ones(1), np.array([mean]), np.array([widened])), log_likelihood, parameters=2)


def _fit_free_form(points: Points, sd: float) -> Fit:
    components = grids.with_atom_at_zero(grids.shifted_normals(points, sd, _MOST_COMPONENTS))
    fit = families.fit_mixture(points, components, blur=True)
    return fit._replace(parameters=fit.parameters + (sd > 0))


def _mixed(priors: Sequence[Mixture], shares: Sequence[float]) -> Mixture:
    weights = np.concatenate([share * prior.weights for share, prior in zip(shares, priors, strict=True)])
    means = np.concatenate([prior.means for prior in priors])
    sds = np.concatenate([prior.sds for prior in priors])

    # Priors share components, the atom at 0 above all. A complex number sorts the pair that identifies one.
    used = weights > 0
    distinct, index = np.unique(sds[used] + 1j * means[used], return_inverse=True)
    return Mixture(np.bincount(index, weights[used]), distinct.imag, distinct.real)


def average_prior(points: Points) -> Mixture:
    normal = _fit_cautious_normal(points)
    fits = [normal, families.fit_point_normal(points), families.fit_scale_mixture(points)]
    fits += [_fit_free_form(points, sd) for sd in _SMOOTHNESS]

    scores = np.array([fit.log_likelihood - fit.parameters for fit in fits])
    shares = np.exp(scores - scores.max())
    shares[shares < _LEAST_SHARE] = 0
    shares /= shares.sum()

    n = points.weight.sum()
    null = Mixture(np.ones(1), np.zeros(1), np.zeros(1))
    broad = normal.prior._replace(sds=np.hypot(normal.prior.sds, 1))
    null_share = _NULL_ELEMENTS / (n + _NULL_ELEMENTS)
    broad_share = (1 - null_share) * _BROAD_ELEMENTS / (n + _BROAD_ELEMENTS)
    shares *= 1 - null_share - broad_share
    return _mixed([null, broad, *(fit.prior for fit in fits)], [null_share, broad_share, *shares])
