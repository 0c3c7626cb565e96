"""The law of the maximum of n normals, F(x/σ)ⁿ, through logarithms, so that any n and both tails keep their digits."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.blocks import Array
from fastnmm._inputs import checks

_quietly = np.errstate(all="ignore")  # the ends of the support are infinities, and both sides of a `where` are computed


def _floats(values: ArrayLike, name: str) -> Array:
    return checks.in_memory(values, name).astype(float)


@dataclass(frozen=True)
class MaxDistribution:
    """What `max_distribution` returns. As in `scipy.stats`, an argument that is out of range gives NaN."""

    n: float
    sigma: float
    absolute: bool

    def _standard(self, x: ArrayLike) -> Array:
        values = _floats(x, "x")
        return np.where((values == 0) & (self.sigma == 0), math.inf, values / self.sigma)

    def _log_cdf(self, x: Array, n: float) -> Array:
        from scipy.special import erf, log_ndtr

        log_tail = log_ndtr(-x) + math.log(2) * self.absolute
        lower = np.log(erf(np.maximum(x, 0) / math.sqrt(2))) if self.absolute else log_ndtr(x)
        upper = np.where(log_tail < -500, -np.exp(log_tail + math.log(n)), n * np.log1p(-np.exp(log_tail)))
        return np.asarray(np.where(x < 1, n * lower, upper))

    def _quantile(self, log_cdf: Array) -> Array:
        from scipy.special import erfinv, ndtri_exp

        each = log_cdf / self.n
        log_tail = np.where(each > -1e-20, np.log(-log_cdf) - math.log(self.n), np.log(-np.expm1(each)))
        lower = math.sqrt(2) * erfinv(np.exp(each)) if self.absolute else ndtri_exp(each)
        x = np.where(each < -1, lower, -ndtri_exp(log_tail - math.log(2) * self.absolute))
        return np.asarray(self.sigma * (x if self.sigma else np.where(np.isnan(x), x, 0)))

    @_quietly
    def cdf(self, x: ArrayLike) -> Any:
        return np.exp(self._log_cdf(self._standard(x), self.n))

    @_quietly
    def sf(self, x: ArrayLike) -> Any:
        return -np.expm1(self._log_cdf(self._standard(x), self.n))

    @_quietly
    def pdf(self, x: ArrayLike) -> Any:
        if not self.sigma:
            raise ValueError("with sigma=0 the maximum is always 0, and has no density")
        u = self._standard(x)
        others = self._log_cdf(u, self.n - 1) if self.n > 1 else 0
        density = np.exp(others - u * u / 2 + math.log(self.n * (1 + self.absolute) / math.sqrt(2 * math.pi)))
        return np.where(self.absolute & (u < 0), 0, density / self.sigma)[()]

    @_quietly
    def ppf(self, q: ArrayLike) -> Any:
        return self._quantile(np.log(_floats(q, "q")))[()]

    @_quietly
    def isf(self, q: ArrayLike) -> Any:
        return self._quantile(np.log1p(-_floats(q, "q")))[()]

    @_quietly
    def rvs(self, size: Any = None, random_state: Any = None, *, rng: Any = None) -> Any:
        """Draws from the law. `random_state` and `rng` mean the same."""
        generator = checks.generator(random_state if rng is None else rng)
        return self._quantile(-generator.standard_exponential(checks.shape(size)))[()]

    @_quietly
    def _moments(self) -> tuple[np.float64, np.float64]:
        """−log(−log cdf) is a Gumbel variable for every n. Over it, the trapezoid rule converges geometrically."""
        gumbel = np.linspace(-5, 50, 881)
        x, weights = self._quantile(-np.exp(-gumbel)), np.exp(-gumbel - np.exp(-gumbel))
        mean = np.average(x, weights=weights)
        return mean, np.average((x - mean) ** 2, weights=weights)

    def mean(self) -> np.float64:
        return self._moments()[0]

    def var(self) -> np.float64:
        return self._moments()[1]

    def std(self) -> np.float64:
        return np.float64(math.sqrt(self.var()))
