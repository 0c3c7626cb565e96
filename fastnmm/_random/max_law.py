"""The law of the maximum of n normals, F(x/σ)ⁿ, through logarithms, so that any n and both tails keep their digits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._means.squares import unit_near
from fastnmm._random.streams import Seed, Size
from fastnmm._types import Floats

Values = np.float64 | Floats

# Below these, 1 − (1 − p)ⁿ is np, and log(1 − p) is −p, to every digit.
LOG_NEGLIGIBLE = -500
NEGLIGIBLE = 1e-20
SMALLEST_NORMAL = float(np.finfo(np.float64).smallest_normal)

# −log(−log cdf) is a Gumbel variable for every n, over which the trapezoid rule converges geometrically. Steps of 1/16
# give every digit, and less than 10⁻²¹ of the probability lies outside this range.
GUMBEL_NODES = np.linspace(-5, 50, 881)

_quietly = np.errstate(all="ignore")  # the ends of the support are infinities, and both sides of a `where` are computed


def _floats(values: ArrayLike, name: str) -> Floats:
    return checks.in_memory(values, name).astype(np.float64)


def _result(values: ArrayLike) -> Values:
    return np.asarray(values)[()]


@dataclass(frozen=True)
class MaxDistribution:
    """The law of the maximum of n independent normals, as `max_distribution` returns it.

    It works like a frozen `scipy.stats` distribution, so an argument that is out of range gives NaN.

    Parameters
    ----------
    n : float
        How many normals.
    sigma : float, default 1.0
        Their standard deviation.
    absolute : bool, default False
        Whether the maximum is of their magnitudes.

    Examples
    --------
    >>> from fastnmm import max_distribution
    >>> law = max_distribution(100)
    >>> law
    MaxDistribution(n=100.0, sigma=1.0, absolute=False)
    >>> np.round([law.mean(), law.std(), law.sf(2.5), law.isf(0.05)], 4)
    array([2.5076, 0.4294, 0.4636, 3.2834])
    """

    n: float
    sigma: float = 1.0
    absolute: bool = False

    @property
    def _tails(self) -> int:
        return 2 if self.absolute else 1

    def _standardised(self, x: ArrayLike) -> Floats:
        values = _floats(x, "x")
        return np.where((values == 0) & (self.sigma == 0), math.inf, values / self.sigma)

    def _log_tail(self, u: Floats) -> Floats:
        """Return the log probability that one standard normal, or its magnitude, exceeds u."""
        from scipy.special import log_ndtr

        return np.asarray(log_ndtr(-u) + math.log(self._tails))

    def _log_cdf(self, u: Floats, n: float) -> Floats:
        from scipy.special import erf, log_ndtr

        log_cdf_of_one = np.log(erf(np.maximum(u, 0) / math.sqrt(2))) if self.absolute else log_ndtr(u)
        log_tail = self._log_tail(u)
        upper = np.where(log_tail < LOG_NEGLIGIBLE, -np.exp(log_tail + math.log(n)), n * np.log1p(-np.exp(log_tail)))
        return np.where(u < 1, n * log_cdf_of_one, upper)

    def _log_standard_pdf(self, x: ArrayLike) -> Floats:
        if not self.sigma:
            raise ValueError("with sigma=0 the maximum is always 0, and has no density")
        u = self._standardised(x)
        others_are_lower = self._log_cdf(u, self.n - 1) if self.n > 1 else 0
        log_pdf = others_are_lower - u * u / 2 + math.log(self.n / math.sqrt(2 * math.pi) * self._tails)
        return np.where(self.absolute & (u < 0), -math.inf, log_pdf)

    def _quantile(self, log_cdf: Floats) -> Floats:
        from scipy.special import erfinv, ndtri_exp

        log_cdf_of_one = log_cdf / self.n
        lower = math.sqrt(2) * erfinv(np.exp(log_cdf_of_one)) if self.absolute else ndtri_exp(log_cdf_of_one)
        log_tail = np.where(
            log_cdf_of_one > -NEGLIGIBLE, np.log(-log_cdf) - math.log(self.n), np.log(-np.expm1(log_cdf_of_one))
        )
        upper = -ndtri_exp(log_tail - math.log(self._tails))
        u = np.where(log_cdf_of_one < -1, lower, upper)
        return self.sigma * u if self.sigma else np.where(np.isnan(u), u, 0)

    @_quietly
    def _moments(self) -> tuple[float, float, float]:
        """Return the mean and the variance, in a unit near sigma, and that unit."""
        unit = unit_near(self.sigma)
        law = MaxDistribution(self.n, self.sigma / unit, self.absolute)
        x = law._quantile(-np.exp(-GUMBEL_NODES))
        weights = np.exp(-GUMBEL_NODES - np.exp(-GUMBEL_NODES))
        mean = float(np.average(x, weights=weights))
        return mean, float(np.average((x - mean) ** 2, weights=weights)), unit

    @_quietly
    def pdf(self, x: ArrayLike) -> Values:
        """Return the density at each value `x` of the maximum."""
        log_standard_pdf = self._log_standard_pdf(x)
        standard_pdf = np.exp(log_standard_pdf)
        rescued = np.exp(log_standard_pdf - math.log(self.sigma))  # a tiny sigma can make up for an underflow
        return _result(np.where(standard_pdf < SMALLEST_NORMAL, rescued, standard_pdf / self.sigma))

    @_quietly
    def logpdf(self, x: ArrayLike) -> Values:
        """Return the logarithm of `pdf`."""
        return _result(self._log_standard_pdf(x) - math.log(self.sigma))

    @_quietly
    def cdf(self, x: ArrayLike) -> Values:
        """Return the probability that the maximum is at most `x`."""
        return _result(np.exp(self.logcdf(x)))

    @_quietly
    def logcdf(self, x: ArrayLike) -> Values:
        """Return the logarithm of `cdf`."""
        return _result(self._log_cdf(self._standardised(x), self.n))

    @_quietly
    def sf(self, x: ArrayLike) -> Values:
        """Return the probability that the maximum exceeds `x`."""
        return _result(-np.expm1(self.logcdf(x)))

    @_quietly
    def logsf(self, x: ArrayLike) -> Values:
        """Return the logarithm of `sf`."""
        u = self._standardised(x)
        log_cdf = self._log_cdf(u, self.n)
        log_sf = np.where(log_cdf < -1, np.log1p(-np.exp(log_cdf)), np.log(-np.expm1(log_cdf)))
        log_union_bound = self._log_tail(u) + math.log(self.n)
        return _result(np.where(log_union_bound < LOG_NEGLIGIBLE, log_union_bound, log_sf))

    @_quietly
    def ppf(self, q: ArrayLike) -> Values:
        """Return the value that the maximum stays below with probability `q`."""
        return _result(self._quantile(np.log(_floats(q, "q"))))

    @_quietly
    def isf(self, q: ArrayLike) -> Values:
        """Return the value that the maximum exceeds with probability `q`, such as a critical value."""
        return _result(self._quantile(np.log1p(-_floats(q, "q"))))

    def interval(self, confidence: ArrayLike = 0.95) -> tuple[Values, Values]:
        """Return the ends of the interval that holds this probability, and leaves the same on each side."""
        inside = _floats(confidence, "confidence")
        if ((inside < 0) | (inside > 1)).any():  # as in SciPy, this one is an error: 95 is an easy slip for 0.95
            raise ValueError(f"confidence must be from 0 to 1, not {confidence!r}")
        return self.ppf((1 - inside) / 2), self.isf((1 - inside) / 2)

    @_quietly
    def rvs(self, size: Size | None = None, random_state: Seed = None, *, rng: Seed = None) -> Values:
        """Return draws of the shape `size`, at no cost in n. `random_state` is SciPy's older name for `rng`."""
        generator = checks.generator(random_state if rng is None else rng)
        return _result(self._quantile(-generator.standard_exponential(checks.shape(size))))

    def median(self) -> np.float64:
        """Return the value that the maximum exceeds half the time."""
        return np.float64(self.ppf(0.5))

    def mean(self) -> np.float64:
        """Return the expected maximum."""
        mean, _, unit = self._moments()
        return np.float64(mean * unit)

    def var(self) -> np.float64:
        """Return the variance of the maximum."""
        _, variance, unit = self._moments()
        return np.float64(variance * unit * unit)

    def std(self) -> np.float64:
        """Return the standard deviation of the maximum."""
        _, variance, unit = self._moments()
        return np.float64(math.sqrt(variance) * unit)
