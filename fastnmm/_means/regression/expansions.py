"""An expansion in a basis: the rules that shrink its coefficients, each by minimising SURE, and two designs in cosines.

Those are cosines of x's ranks, however x is spread, and of x itself, if that is uniform on [0, 1]. A discrete cosine
transform gives all m coefficients of the first. Each of the second is a mean of y times a function, of any basis.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._kernels.formulas.shrinkage import james_stein_factor
from fastnmm._means.regression.data import SortedData
from fastnmm._means.threshold import soft_threshold, sure_threshold
from fastnmm._types import Floats

BasisFunctions = Callable[[int, Floats], ArrayLike]

# Stands in for the weight of a coefficient of 0, relative to its variance, since isotonic regression needs one above 0.
LEAST_WEIGHT = 1e-30
# How far the curve bends is measured at this many of the data's x, over this many widths. It is needed only roughly.
PROBES = 500
WIDTHS = 24
# The chance that either test refuses x that is truly uniform: too small to stop a long simulation.
FALSE_REFUSALS = 1e-7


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


class Curve(NamedTuple):
    """A fitted curve, as functions of sorted positions within the data's range. They must pickle."""

    values: Callable[[Floats], Floats]
    variances: Callable[[Floats], Floats]  # its expected squared error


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

    # A rule that sets a coefficient to 0 has not shown that it is 0. So that intervals allow for that bias, the errors
    # are at least the posterior variances of a cubic smoothing spline that keeps about as many terms.
    terms = max(np.sum(errors) / np.mean(noisy.variances), 1)
    errors = np.maximum(errors, noisy.variances / (1 + (np.arange(errors.size) / terms) ** 4))
    return Shrunk(np.append(noisy.z[:spared], rest.estimate), noisy.variances[:spared].sum() + rest.sure, errors)


def broken_line(x: Floats, fitted: Floats, errors: Floats) -> Curve:
    """Return straight lines between the values fitted at sorted, distinct x, which have these squared errors."""
    values: Callable[..., Any] = partial(np.interp, xp=x, fp=fitted)
    return Curve(values, partial(_line_variances, x, fitted, errors))


def _line_variances(x: Floats, fitted: Floats, errors: Floats, at: Floats) -> Floats:
    """Within a gap, the curve is taken to stray from the line as far as it does from chords that long elsewhere."""
    at_ends = np.interp(at, x, errors)
    if x.size < 2:
        return at_ends

    gaps = np.diff(x)
    widths = np.geomspace(np.median(gaps), gaps.max(), WIDTHS)
    probes = x[:: -(-x.size // PROBES)]
    reach = widths[:, None] / 2
    chords = (np.interp(probes - reach, x, fitted) + np.interp(probes + reach, x, fitted)) / 2
    squares = np.mean((chords - np.interp(probes, x, fitted)) ** 2, axis=1)
    # A curve that repeats meets its chords at some widths, which says nothing of the rest of a gap.
    rising = np.maximum.accumulate(squares)

    gap = np.searchsorted(x, at).clip(1, gaps.size) - 1
    across = (at - x[gap]) / gaps[gap]
    at_middle = np.interp(gaps[gap], np.append(0, widths), np.append(0, rising))
    return np.asarray(at_ends + 4 * across * (1 - across) * at_middle)


def expand_in_ranks(data: SortedData, sigma: float, rule: str, count: int) -> Expansion:
    """Return the expansion in the first `count` cosines."""
    mean = data.y.mean()
    averaged = data.group_means(data.y - mean).repeat(data.sizes)
    z = scipy.fft.dct(averaged, norm="ortho")[:count] / math.sqrt(data.count)
    z[0] += mean

    variance = sigma**2 / data.count
    quadratic_form = variance * np.sum(data.sizes * _without_constant(data, z) ** 2) / data.count
    noisy = Coefficients(z, variance * _noise_shares(data)[:count], variance, quadratic_form)
    shrunk = shrink(noisy, rule, spare_first=True)

    fitted = shrunk.estimate[0] + _without_constant(data, shrunk.estimate)
    # The curve's error is Σ errorⱼφⱼ². At rank i, φⱼ² is 1 + cos(πj(2i + 1)/m), but for φ₀², which is 1.
    waves = np.fft.fft(np.append(0, shrunk.errors[1:]), 2 * data.count).real[1::2]
    errors = data.group_means(shrunk.errors.sum() + waves).clip(0)
    return Expansion("rank", noisy, shrunk, broken_line(data.distinct_x, fitted, errors))


def _without_constant(data: SortedData, coefficients: Floats) -> Floats:
    """Return the sum of all terms but the first, at each distinct x."""
    at_each_rank = scipy.fft.idct(np.append(0, coefficients[1:]), n=data.count, norm="ortho") * math.sqrt(data.count)
    return data.group_means(at_each_rank)


def _noise_shares(data: SortedData) -> Floats:
    """Return how much of each cosine's variance survives the averaging of ties.

    That is φᵀPφ, for the matrix P that averages. A product of cosines is a sum of two, in i − j and in i + j + 1,
    so it is the Fourier transform of P's sums along diagonals and antidiagonals.
    """
    m = data.count
    if not data.tie_freedom:
        return np.ones(m)

    # Each row stands for the diagonal of its group's block that is as far from the main one as the row is from the top.
    starts = data.starts.repeat(data.sizes)
    sizes = data.sizes.repeat(data.sizes)
    lags = np.arange(m) - starts
    weights = (1 - lags / sizes) / np.where(lags, 1, 2)
    main_antidiagonals = 2 * starts + sizes

    sums = np.bincount(lags, 2 * weights, 2 * m)
    sums += np.bincount(main_antidiagonals - lags, weights, 2 * m)
    sums += np.bincount(main_antidiagonals + lags, weights, 2 * m)
    return np.append(1, np.fft.rfft(sums).real[1:m].clip(0) / m)


def cosine(index: int, x: Floats) -> Floats:
    """Return a function of the default basis."""
    return np.asarray(math.sqrt(2 if index else 1) * np.cos(math.pi * index * x))


def _evaluate(basis: BasisFunctions, index: int, x: Floats) -> Floats:
    """Return a basis function at each x, with the user's result checked."""
    values = checks.finite_floats(basis(index, x.copy()), f"basis({index}, x)")
    if values.shape not in ((), x.shape):
        raise ValueError(f"basis({index}, x) has shape {values.shape}, but x has {x.shape}")
    return np.broadcast_to(values, x.shape)


def _series(basis: BasisFunctions, weights: Floats, power: int, x: Floats) -> Floats:
    """Return a weighted sum of a power of the basis functions."""
    return np.asarray(sum(weight * _evaluate(basis, index, x) ** power for index, weight in enumerate(weights)))


def expand_uniform(data: SortedData, basis: BasisFunctions, rule: str, count: int) -> Expansion:
    """Return the expansion in the first `count` functions."""
    _require_uniform(data)

    # The other functions are orthogonal to a constant one, so centring y changes only their variance, for the better.
    first = _evaluate(basis, 0, data.x)
    first_is_constant = bool(np.allclose(first, 1) or np.allclose(first, -1))
    centred = data.y - data.y.mean() if first_is_constant else data.y

    z = np.empty(count)
    variances = np.empty(count)
    for index in range(count):
        products = (centred if index else data.y) * _evaluate(basis, index, data.x)
        z[index] = products.mean()
        variances[index] = products.var(ddof=1) / data.count

    free = slice(int(first_is_constant), None)
    noisy = Coefficients(z, variances, variances[free].max(initial=0), np.sum(variances[free] * z[free] ** 2))
    shrunk = shrink(noisy, rule, spare_first=first_is_constant)
    curve = Curve(partial(_series, basis, shrunk.estimate, 1), partial(_series, basis, shrunk.errors, 2))
    return Expansion("uniform", noisy, shrunk, curve)


def _require_uniform(data: SortedData) -> None:
    """Raise unless x could be uniform, on a grid or rounded: the means estimate the curve times x's density."""
    x = data.distinct_x
    if x[0] < 0 or x[-1] > 1 or data.count < 2:
        raise ValueError("design='uniform' needs two or more x, all within [0, 1]; the default design takes any")
    refusal = "design='uniform' needs x spread uniformly over [0, 1], but {}; the default design takes any"

    # How far each x is from the ranks of its group, against the Dvoretzky–Kiefer–Wolfowitz bound.
    share_below = data.starts / data.count
    share_up_to = (data.starts + data.sizes) / data.count
    distances = np.maximum(share_below - x, x - share_up_to)
    if distances.max() > math.sqrt(math.log(2 / FALSE_REFUSALS) / (2 * data.count)):
        worst = np.argmax(distances)
        raise ValueError(refusal.format(f"{share_below[worst]:.1%} of x is below {x[worst]:.3g}"))

    # That test is slow to see a hole. Each of the n + 1 spacings of n uniforms is above g with chance (1 − g)ⁿ.
    edges = np.concatenate([[0], x, [1]])
    widest = np.argmax(np.diff(edges))
    left, right = edges[widest : widest + 2]
    if (x.size + 1) * (1 - (right - left)) ** x.size < FALSE_REFUSALS:
        raise ValueError(refusal.format(f"there is none between {left:.3g} and {right:.3g}"))
