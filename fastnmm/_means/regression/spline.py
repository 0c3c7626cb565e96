"""The default design: cubic splines, or cosines of the ranks for a curve that those follow clearly better.

Finding the splines costs the cube of their number, so in linear time there can be only about ∛m of them. The cosines
reach the finest detail of a long series, but to them a gap in x is a jump.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fastnmm._means.regression import ranks, rules
from fastnmm._means.regression.curves import Expansion, Noise
from fastnmm._means.regression.demmler_reinsch import DEGREE, SplineBasis
from fastnmm._means.regression.rows import Rows
from fastnmm._means.regression.spline_curves import SplineCurve, from_0_to_1, with_bridges

Floats = NDArray[np.float64]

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

    rows: Rows
    basis: SplineBasis
    z: Floats
    residuals: Floats  # of each row

    @classmethod
    def of(cls, rows: Rows, knot_count: int) -> Self:
        weights = rows.sizes / rows.count
        basis = SplineBasis.of(from_0_to_1(rows.distinct_x, (rows.x[0], rows.x[-1])), weights, knot_count)

        mean = rows.y.mean()
        z = np.zeros(basis.functions.shape[1])
        residuals = rows.y - mean
        for _ in range(2):  # the second round removes what rounding left, which would pass for noise in exact data
            z += basis.functions.T @ (basis.b_splines.T @ (weights * rows.group_means(residuals)))
            residuals = rows.y - mean - (basis.b_splines @ (basis.functions @ z)).repeat(rows.sizes)
        z[0] += mean
        return cls(rows, basis, z, residuals)

    def estimate_noise(self) -> Noise:
        """From all the residuals, unless their highest frequencies show that the rest hold detail of the curve."""
        from scipy.special import betainc

        freedom = self.rows.count - self.z.size
        if not freedom:
            return ranks.estimate_noise(self.rows, self.rows.y - self.rows.y.mean())
        squares = float(np.sum(self.residuals**2))

        finest = ranks.estimate_noise(self.rows, self.residuals)
        if squares and finest.freedom < freedom:
            share = min(finest.freedom * finest.sigma**2 / squares, 1)
            if betainc(finest.freedom / 2, (freedom - finest.freedom) / 2, share) < FALSE_ROUGHNESS:
                return finest
        return Noise(math.sqrt(squares / freedom), freedom)

    def _unreached(self, sigma: float) -> float:
        """What the residuals hold beyond noise, if that is more than chance."""
        from scipy.special import chdtri

        freedom = self.rows.count - self.z.size
        squares = float(np.sum(self.residuals**2))
        if not freedom or squares <= sigma**2 * chdtri(freedom, FALSE_ROUGHNESS):
            return 0.0
        return (squares - freedom * sigma**2) / self.rows.count

    def expand(self, sigma: float, rule: str, count: int) -> Expansion:
        from scipy import sparse

        z = self.z[:count]
        variance = sigma**2 / self.rows.count
        noisy = rules.Coefficients(z, np.full(count, variance), variance, variance * np.sum(z[1:] ** 2))
        shrunk = rules.shrink(noisy, rule, spare_first=True)

        functions = self.basis.functions[:, :count]
        covariance = (functions * shrunk.errors) @ functions.T
        curve = SplineCurve(
            ends=(self.rows.x[0], self.rows.x[-1]),
            knots=self.basis.knots,
            coefficients=functions @ shrunk.estimate,
            covariance=sparse.csr_array(np.triu(np.tril(covariance, DEGREE), -DEGREE)),
            unreached=self._unreached(sigma),
        )
        return Expansion("spline", noisy, shrunk, with_bridges(curve, self.rows))


def _usual_knot_count(rows: Rows) -> int:
    usual = min(rows.count // ROWS_PER_KNOT, round(KNOTS_PER_CUBE_ROOT * math.cbrt(rows.count)))
    return min(max(usual, 2), rows.starts.size)


def _risk(expansion: Expansion, rows: Rows) -> float:
    """SURE for the curve at the data, up to a constant. The coefficients' own omits what the basis cannot reach."""
    noisy, shrunk = expansion.noisy, expansion.shrunk
    divergence_term = shrunk.sure - np.sum((noisy.z - shrunk.estimate) ** 2) + np.sum(noisy.variances)
    misfit = rows.group_means(rows.y) - expansion.curve.values(rows.distinct_x)
    return float(np.sum(rows.sizes * misfit**2) / rows.count + divergence_term)


def expand(rows: Rows, known_noise: Noise | None, rule: str, count: int | None) -> tuple[Expansion, Noise] | None:
    """The expansion in `count` splines or all, and the noise. None says that the cosines of the ranks do better."""
    if rows.starts.size < 2 or (count or 0) > min(rows.starts.size, MOST_KNOTS_ON_REQUEST):
        return None

    projection = _Projection.of(rows, _usual_knot_count(rows))
    noise = known_noise or projection.estimate_noise()
    if count is not None and count > projection.z.size:
        projection = _Projection.of(rows, knot_count=count)
        if count > projection.z.size:
            return None

    splines = projection.expand(noise.sigma, rule, count or projection.z.size)
    cosines = ranks.expand(rows, noise.sigma, rule, count or rows.count)
    gain = _risk(splines, rows) - _risk(cosines, rows)
    if gain > CLEAR_GAIN * noise.sigma**2 / rows.count + ROUNDING**2:
        return None
    return splines, noise
