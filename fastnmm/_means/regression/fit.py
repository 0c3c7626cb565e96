"""`basis_regression`, and the fit that it returns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import scipy
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._inputs.public import public
from fastnmm._means.regression import expansions, spline
from fastnmm._means.regression.data import Abscissa, NoiseLevel, SortedData, estimate_noise, read_x, with_steps
from fastnmm._means.regression.expansions import Curve, Expansion
from fastnmm._means.squares import unit_of_largest
from fastnmm._types import Floats

DESIGNS = ("spline", "rank", "uniform")
# A sigma below this share of y changes no digit of the fit, and dividing by its square could overflow.
NEGLIGIBLE_SIGMA = 1e-100


@dataclass(frozen=True, eq=False)
class RegressionFit:
    """A smooth curve through noisy points: what `basis_regression` returns.

    Attributes
    ----------
    design : str
        The basis that was used: "spline", "rank" or "uniform".
    sigma : numpy.float64
        The standard deviation of the noise in y, as given or as estimated. If it varies, its root mean square.
    sure : numpy.float64
        SURE's estimate of the total squared error of the coefficients.
    coefficients : ndarray
        The shrunk coefficients, smoothest first.
    raw_coefficients : ndarray
        The coefficients before shrinkage.

    Examples
    --------
    >>> fit = basis_regression([0, 1, 2, 3, 4, 5], [1.1, 2.9, 5.0, 7.1, 8.9, 11.0], sigma=0.1)
    >>> fit.design, round(float(fit.predict(2.5)), 1)
    ('spline', 6.0)
    >>> np.round(fit.interval(2.5), 1)
    array([5.9, 6.1])
    """

    design: str
    sigma: np.float64
    sure: np.float64
    coefficients: Floats = field(repr=False)
    raw_coefficients: Floats = field(repr=False)
    _curve: Curve = field(repr=False)  # whose x and y are of size 1
    _abscissa: Abscissa = field(repr=False)
    _ends: tuple[float, float] = field(repr=False)
    _y_unit: float = field(repr=False)
    _noise_freedom: float = field(repr=False)
    _variance_factors: tuple[Floats, Floats] = field(repr=False)  # positions, and how uneven noise scales each

    @public("pointwise")
    def predict(self, x: ArrayLike) -> Floats:
        """Evaluate the fitted curve.

        Parameters
        ----------
        x : array_like
            Numbers, dates or durations, as the fit's were. Beyond the data, the curve keeps its value at the end.

        Returns
        -------
        ndarray
            The curve, with the shape and labels of `x`.
        """
        return self._evaluate(self._curve.values, x) * self._y_unit

    @public("pointwise")
    def interval(self, x: ArrayLike, confidence: float = 0.95) -> tuple[Floats, Floats]:
        """Give a confidence interval for the true curve at each `x`.

        Parameters
        ----------
        x : array_like
            As for `predict`. Beyond the data, the interval is that for the curve at the nearest end.
        confidence : float, default 0.95
            The share of the data's x at which the intervals are to cover the curve, on average.

        Returns
        -------
        lower, upper : ndarray
            The ends, with the shape and labels of `x`.

        Notes
        -----
        The interval allows for the bias of smoothing on average over x, so it covers less often at a sharp peak and
        more often where the curve is flat. Unless sigma was given, it is wider where the residuals show more noise.

        References
        ----------
        .. [1] D. Nychka (1988), "Bayesian confidence intervals for smoothing splines", Journal of the American
           Statistical Association 83, 1134-1143.
        """
        confidence = checks.number(confidence, "confidence", signed=True)
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must be between 0 and 1, not {confidence}")

        centre = self._evaluate(self._curve.values, x)
        variances = self._evaluate(lambda at: np.interp(at, *self._variance_factors) * self._curve.variances(at), x)
        half_width = -scipy.special.stdtrit(self._noise_freedom, (1 - confidence) / 2) * np.sqrt(variances)
        return (centre - half_width) * self._y_unit, (centre + half_width) * self._y_unit

    def _evaluate(self, function: Callable[[Floats], Floats], x: ArrayLike) -> Floats:
        """Return a function of sorted positions at the user's x, in its shape."""
        positions = self._abscissa.positions(read_x(x))
        inside = positions.ravel().clip(*self._ends)
        order = np.argsort(inside)

        results = np.empty(inside.size)
        if inside.size:
            results[order] = function(inside[order])
        return results.reshape(positions.shape)[()]


def _variance_factors(data: SortedData, expansion: Expansion, noise: NoiseLevel) -> tuple[Floats, Floats]:
    """Return a table of x, and of the factor by which uneven noise multiplies the curve's variance there.

    The curve is a weighted mean of y, so its variance is the noise's, averaged with the squares of those weights.
    The rest of its expected error is the bias of smoothing, which the noise at one x does not change.
    """
    if noise.relative is None:
        return data.x[:1].copy(), np.ones(1)

    # In the ranks of x, mirrored at both ends, the fit is nearly a filter with the shrinkage factors for its gains.
    variances, errors = expansion.noisy.variances, expansion.shrunk.errors
    gains = np.divide(errors, variances, out=np.zeros(errors.size), where=variances > 0).clip(0, 1)
    weights = np.fft.irfft(gains, 2 * data.count) ** 2
    mirrored = np.append(noise.relative, noise.relative[::-1])
    averaged = np.fft.irfft(np.fft.rfft(mirrored) * np.fft.rfft(weights / weights.sum()))[: data.count]

    from_noise = np.sum(gains**2 * np.minimum(variances, noise.sigma**2 / data.count)) / errors.sum()
    return data.distinct_x, 1 + from_noise * (data.group_means(averaged) - 1)


@public("other")
def basis_regression(
    x: ArrayLike,
    y: ArrayLike,
    *,
    sigma: float | None = None,
    shrink: str = "monotone",
    design: str = "spline",
    basis: expansions.BasisFunctions | None = None,
    n_basis: int | None = None,
) -> RegressionFit:
    """Fit a smooth curve to noisy points, with the smoothing chosen by SURE.

    Parameters
    ----------
    x : array_like, shape (m,)
        Numbers, dates or durations, in any order, with ties or gaps.
    y : array_like, shape (m,)
        The measurements. If both are labelled, they are matched with `x` by label. If rows with the same x always
        agree exactly, they are taken for copies and count once. Otherwise every row counts as a measurement.
    sigma : float, optional
        The standard deviation of the noise in `y`. By default it is estimated, and may vary with `x`.
    shrink : {"monotone", "truncate", "soft", "james_stein"}, default "monotone"
        The rule for the coefficients. "monotone" multiplies them by factors that never rise with roughness.
    design : {"spline", "rank", "uniform"}, default "spline"
        "spline" expands in cubic splines that are orthonormal on the data, and hands over to "rank" for a curve that
        it fits clearly better, such as one too rough for the knots. "rank" expands in cosines of the ranks of `x`.
        "uniform" is for `x` uniform on [0, 1], and refuses others.
    basis : callable, optional
        For "uniform": ``basis(j, x)``, orthonormal on [0, 1], with j from 0. The default is cosines.
    n_basis : int, optional
        How many functions to use. The default is about min(m/4, 10∛m) splines, m cosines of the ranks, or ⌈√m⌉
        functions for "uniform".

    Returns
    -------
    RegressionFit
        The fit, with ``predict(x)`` and ``interval(x)``.

    References
    ----------
    .. [1] A. Demmler and C. Reinsch (1975), "Oscillation matrices with spline smoothing", Numerische Mathematik 24,
       375-382.
    .. [2] R. Beran (2000), "REACT scatterplot smoothers: superefficiency through basis economy", Journal of the
       American Statistical Association 95, 155-171.

    Examples
    --------
    >>> x = np.linspace(0, 3, 2000) ** 2
    >>> y = np.sin(x) + np.random.default_rng(0).normal(0, 0.2, 2000)
    >>> round(float(basis_regression(x, y).predict(np.pi / 2)), 1)
    1.0
    """
    given_x = read_x(x)
    given_y = checks.finite_floats(y, "y", ndim=1)
    if given_x.ndim != 1:
        raise ValueError(f"x must be 1-D, not of shape {given_x.shape}")
    if given_x.size != given_y.size or not given_x.size:
        raise ValueError(f"x and y must have one length, above 0, not {given_x.size} and {given_y.size}")

    checks.choice(shrink, "shrink", expansions.RULES)
    checks.choice(design, "design", DESIGNS)
    if basis is not None and design != "uniform":
        raise ValueError(f"basis needs design='uniform'; design={design!r} has its own")
    count = None if n_basis is None else checks.count(n_basis, "n_basis", 1)
    given_sigma = None if sigma is None else checks.number(sigma, "sigma")

    abscissa = Abscissa(np.zeros(()), 1.0) if design == "uniform" else Abscissa.of(given_x)
    y_unit = unit_of_largest(np.append(given_y, given_sigma or 0)).item()
    data = SortedData(abscissa.positions(given_x), given_y / y_unit).without_copies()
    if count is not None and count > data.count:
        raise ValueError(f"n_basis is {count}, but there are only {data.count} points")

    known_noise = None
    if given_sigma is not None:
        is_negligible = given_sigma / y_unit <= NEGLIGIBLE_SIGMA
        known_noise = NoiseLevel(0.0 if is_negligible else given_sigma / y_unit, math.inf)

    if design == "spline" and (in_splines := spline.expand(data, known_noise, shrink, count)):
        expansion, noise = in_splines
    else:
        noise = known_noise or with_steps(estimate_noise(data, data.y - data.y.mean()), data, data.y)
        if design == "uniform":
            count = count or math.ceil(math.sqrt(data.count))
            expansion = expansions.expand_uniform(data, basis or expansions.cosine, shrink, count)
        else:
            expansion = expansions.expand_in_ranks(data, noise.sigma, shrink, count or data.count)

    return RegressionFit(
        design=expansion.design,
        sigma=np.float64(noise.sigma * y_unit if given_sigma is None else given_sigma),
        sure=np.float64(float(expansion.shrunk.sure) * y_unit * y_unit),
        coefficients=expansion.shrunk.estimate * y_unit,
        raw_coefficients=expansion.noisy.z * y_unit,
        _curve=expansion.curve,
        _abscissa=abscissa,
        _ends=(data.x[0], data.x[-1]),
        _y_unit=y_unit,
        _noise_freedom=noise.freedom,
        _variance_factors=_variance_factors(data, expansion, noise),
    )
