"""An expansion in a basis, and the rules that shrink its coefficients, each by minimising SURE within a family."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import scipy

from fastnmm._kernels.formulas.shrinkage import james_stein_factor
from fastnmm._means.threshold import soft_threshold, sure_threshold
from fastnmm._types import Floats

# Stands in for the weight of a coefficient of 0, relative to its variance, since isotonic regression needs one above 0.
LEAST_WEIGHT = 1e-30


class Coefficients(NamedTuple):
    """Noisy coefficients in order of roughness, and what the rules need of their covariance Σ."""

    z: Floats
    variances: Floats
    largest_eigenvalue: float  # of Σ, or a bound on it
    quadratic_form: float  # zᵀΣz


class Shrunk(NamedTuple):
    """The coefficients after shrinkage."""

    estimate: Floats
    sure: float
    errors: Floats  # the expected squared error of each coefficient, given the data


class Curve(Protocol):
    """A fitted curve. Both methods take a sorted vector of positions within the data's range."""

    def values(self, x: Floats) -> Floats:
        """Return the curve."""

    def variances(self, x: Floats) -> Floats:
        """Return the expected squared error of the curve."""


class Expansion(NamedTuple):
    """The coefficients in one basis, before and after shrinkage, and the curve that they give."""

    design: str
    noisy: Coefficients
    shrunk: Shrunk
    curve: Curve


def _by_factors(noisy: Coefficients, factors: Floats) -> Shrunk:
    """Multiply each coefficient by a factor. As under a normal prior, its error is the factor times its variance."""
    sure = np.sum(((1 - factors) * noisy.z) ** 2 + (2 * factors - 1) * noisy.variances)
    return Shrunk(factors * noisy.z, sure, factors * noisy.variances)


def _monotone(noisy: Coefficients) -> Shrunk:
    """Multiply by the best factors that never rise, which is a weighted isotonic regression on 1 − variance/z²."""
    unit = noisy.largest_eigenvalue
    weights = np.maximum(noisy.z**2, LEAST_WEIGHT * unit) / unit
    unconstrained = 1 - noisy.variances / unit / weights
    factors = scipy.optimize.isotonic_regression(unconstrained, weights=weights, increasing=False).x
    return _by_factors(noisy, factors.clip(0, 1))


def _truncate(noisy: Coefficients) -> Shrunk:
    """Keep the best number of leading coefficients, and drop the rest."""
    costs_of_dropping = noisy.z**2 - 2 * noisy.variances
    costs_of_dropping_the_rest = np.cumsum(np.append(0, costs_of_dropping[::-1]))[::-1]
    kept = np.arange(noisy.z.size) < np.argmin(costs_of_dropping_the_rest)
    return _by_factors(noisy, kept.astype(np.float64))


def _soft(noisy: Coefficients) -> Shrunk:
    """Apply the best soft threshold."""
    threshold, sure = sure_threshold(noisy.z, np.sqrt(noisy.variances))
    estimate = np.asarray(soft_threshold(noisy.z, threshold))
    errors = np.where(estimate != 0, noisy.variances + threshold**2, 0)
    return Shrunk(estimate, float(sure), errors)


def _james_stein(noisy: Coefficients) -> Shrunk:
    """Apply James–Stein with tr Σ − 2λ(Σ) for (n − 2)σ², which still gains when the variances are unequal."""
    pull = max(noisy.variances.sum() - 2 * noisy.largest_eigenvalue, 0.0)
    distance = np.sum(noisy.z**2)
    factor = float(james_stein_factor(distance, pull, True))
    shrunk = _by_factors(noisy, np.full(noisy.z.size, factor))
    if not pull or not factor:
        return shrunk

    # The factor moves with z, which adds to the divergence.
    return shrunk._replace(sure=shrunk.sure + 4 * (pull / distance) * (noisy.quadratic_form / distance))


RULES: dict[str, Callable[[Coefficients], Shrunk]] = {
    "monotone": _monotone,
    "truncate": _truncate,
    "soft": _soft,
    "james_stein": _james_stein,
}


def shrink(noisy: Coefficients, rule: str, *, spare_first: bool) -> Shrunk:
    """Shrink the coefficients. If the first is spared, `noisy`'s eigenvalue and quadratic form must leave it out."""
    spared = int(spare_first)
    if noisy.z.size <= spared or not noisy.largest_eigenvalue:
        return Shrunk(noisy.z.copy(), noisy.variances.sum(), noisy.variances)

    rest = RULES[rule](noisy._replace(z=noisy.z[spared:], variances=noisy.variances[spared:]))
    errors = np.append(noisy.variances[:spared], rest.errors)
    return Shrunk(
        estimate=np.append(noisy.z[:spared], rest.estimate),
        sure=noisy.variances[:spared].sum() + rest.sure,
        errors=np.maximum(errors, _errors_of_a_smoother(errors, noisy.variances)),
    )


def _errors_of_a_smoother(errors: Floats, variances: Floats) -> Floats:
    """Return the posterior variances of a cubic smoothing spline that keeps about as many terms.

    A rule that sets a coefficient to 0 has not shown that it is 0. Without these, intervals would ignore that bias.
    """
    terms = max(np.sum(errors) / np.mean(variances), 1)
    return variances / (1 + (np.arange(variances.size) / terms) ** 4)
