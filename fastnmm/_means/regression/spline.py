"""The default design: cubic splines, or cosines of the ranks for a curve that those follow clearly better.

Finding the splines costs the cube of their number, so in linear time there can be only about ∛m of them. The cosines
reach the finest detail of a long series, but to them a gap in x is a jump.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from fastnmm._means.regression import ranks, rules
from fastnmm._means.regression.curves import Expansion, SplineCurve, from_0_to_1, with_bridges
from fastnmm._means.regression.data import SortedData
from fastnmm._means.regression.demmler_reinsch import DEGREE, SplineBasis
from fastnmm._means.regression.noise import NoiseLevel, estimate_noise, with_steps
from fastnmm._types import Floats

# This leaves three quarters of a short series' degrees of freedom to show sigma.
ROWS_PER_KNOT = 4
# Knots for each unit of ∛m. A million rows get 1,000, whose basis takes about as long as the rest of the fit.
KNOTS_PER_CUBE_ROOT = 10
# `n_basis` may raise the number of knots to this. The cosines serve for more.
MOST_KNOTS_ON_REQUEST = 1000

# How much lower the cosines' estimated risk must be, in units of one coefficient's variance. Between two fits of a
# smooth curve that are equally good, the estimates seldom differ by this much.
CLEAR_GAIN = 10
# Nor is it a gain to follow y, which is of size 1, more closely than this.
ROUNDING = 1e-14
# The chance that residuals of plain noise are taken to hold detail of the curve.
FALSE_ROUGHNESS = 0.001


@dataclass(frozen=True, eq=False)
class _Projection:
    """The least-squares fit of the whole basis."""

    data: SortedData
    basis: SplineBasis
    z: Floats
    residuals: Floats  # of each row

    @classmethod
    def of(cls, data: SortedData, knot_count: int) -> Self:
        """Return the projection of y on the splines with so many knots."""
        weights = data.sizes / data.count
        basis = SplineBasis.of(from_0_to_1(data.distinct_x, (data.x[0], data.x[-1])), weights, knot_count)

        mean = data.y.mean()
        z = np.zeros(basis.functions.shape[1])
        residuals = data.y - mean
        for _ in range(2):  # the second round removes what rounding left, which would pass for noise in exact data
            z += basis.functions.T @ (basis.b_splines.T @ (weights * data.group_means(residuals)))
            residuals = data.y - mean - (basis.b_splines @ (basis.functions @ z)).repeat(data.sizes)
        z[0] += mean
        return cls(data, basis, z, residuals)

    def noise_level(self) -> NoiseLevel:
        """Return the noise in the residuals, or in their finest detail if the rest clearly holds some of the curve."""
        freedom = self.data.count - self.z.size
        if not freedom:
            return estimate_noise(self.data, self.data.y - self.data.y.mean())
        squares = float(np.sum(self.residuals**2))

        finest = estimate_noise(self.data, self.residuals)
        if squares and finest.freedom < freedom:
            share = min(finest.freedom * finest.sigma**2 / squares, 1)
            if scipy.special.betainc(finest.freedom / 2, (freedom - finest.freedom) / 2, share) < FALSE_ROUGHNESS:
                return finest
        return NoiseLevel(math.sqrt(squares / freedom), freedom)

    def _unresolved(self, sigma: float) -> float:
        """Return the mean square that the residuals hold beyond noise, if that is more than chance."""
        freedom = self.data.count - self.z.size
        squares = float(np.sum(self.residuals**2))
        if not freedom or squares <= sigma**2 * scipy.special.chdtri(freedom, FALSE_ROUGHNESS):
            return 0.0
        return (squares - freedom * sigma**2) / self.data.count

    def expand(self, sigma: float, rule: str, count: int) -> Expansion:
        """Return the expansion in the `count` smoothest splines."""
        z = self.z[:count]
        variance = sigma**2 / self.data.count
        noisy = rules.Coefficients(z, np.full(count, variance), variance, variance * np.sum(z[1:] ** 2))
        shrunk = rules.shrink(noisy, rule, spare_first=True)

        functions = self.basis.functions[:, :count]
        covariance = (functions * shrunk.errors) @ functions.T
        curve = SplineCurve(
            ends=(self.data.x[0], self.data.x[-1]),
            knots=self.basis.knots,
            coefficients=functions @ shrunk.estimate,
            covariance=scipy.sparse.csr_array(np.triu(np.tril(covariance, DEGREE), -DEGREE)),
            unresolved=self._unresolved(sigma),
        )
        return Expansion("spline", noisy, shrunk, with_bridges(curve, self.data))


def _usual_knot_count(data: SortedData) -> int:
    """Return the number of knots for a fit that was not given `n_basis`."""
    usual = min(data.count // ROWS_PER_KNOT, round(KNOTS_PER_CUBE_ROOT * math.cbrt(data.count)))
    return min(max(usual, 2), data.starts.size)


def _risk(expansion: Expansion, data: SortedData) -> float:
    """Return SURE for the curve at the data, up to a constant. It counts the detail that the basis cannot follow."""
    noisy, shrunk = expansion.noisy, expansion.shrunk
    divergence_term = shrunk.sure - np.sum((noisy.z - shrunk.estimate) ** 2) + np.sum(noisy.variances)
    misfit = data.group_means(data.y) - expansion.curve.values(data.distinct_x)
    return float(np.sum(data.sizes * misfit**2) / data.count + divergence_term)


def expand(
    data: SortedData, known_noise: NoiseLevel | None, rule: str, count: int | None
) -> tuple[Expansion, NoiseLevel] | None:
    """Return the expansion in `count` splines or all, and the noise, or None if cosines of the ranks do better."""
    if data.starts.size < 2 or (count or 0) > min(data.starts.size, MOST_KNOTS_ON_REQUEST):
        return None

    projection = _Projection.of(data, _usual_knot_count(data))
    noise = known_noise or with_steps(projection.noise_level(), data, projection.residuals)
    if count is not None and count > projection.z.size:
        projection = _Projection.of(data, knot_count=count)
        if count > projection.z.size:
            return None

    splines = projection.expand(noise.sigma, rule, count or projection.z.size)
    cosines = ranks.expand(data, noise.sigma, rule, count or data.count)
    gain = _risk(splines, data) - _risk(cosines, data)
    # Where a few rows have most of the noise, SURE varies this many times as much.
    unevenness = 1 if noise.relative is None else np.mean(noise.relative**2) / np.mean(noise.relative) ** 2
    if gain > CLEAR_GAIN * unevenness * noise.sigma**2 / data.count + ROUNDING**2:
        return None
    return splines, noise
