"""The default design: cubic splines, or cosines of the ranks for a curve that those follow clearly better.

Finding the splines costs the cube of their number, so in linear time there can be only about ∛m of them. The cosines
reach the finest detail of a long series, but to them a gap in x is a jump.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from fastnmm._means.regression import ranks, rules
from fastnmm._means.regression.data import SortedData
from fastnmm._means.regression.demmler_reinsch import DEGREE, SplineBasis, design_matrix
from fastnmm._means.regression.noise import NoiseLevel, estimate_noise, with_steps
from fastnmm._types import Floats, Mask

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

# No data supports a swing of this share of y's range between two neighbouring x.
LARGEST_SWING = 0.5
# A cubic cannot swing within a gap that is less than this share of the way from one knot to the next.
NARROW_GAP = 0.1
# The data hardly sees the splines that span a gap of this many typical knot spacings, so they say nothing of it.
VAST_GAP = 1000


def _from_0_to_1(x: Floats, ends: tuple[float, float]) -> Floats:
    """Return x rescaled so that the ends are 0 and 1."""
    first, last = ends
    return (x - first) / (last - first)


@dataclass(frozen=True, eq=False)
class SplineCurve:
    """A cubic spline."""

    ends: tuple[float, float]
    knots: Floats  # from 0 to 1
    coefficients: Floats  # of the B-splines
    covariance: scipy.sparse.csr_array  # of the B-splines that overlap
    unresolved: float  # the mean square of detail that is too fine for the knots

    def values(self, x: Floats) -> Floats:
        return np.asarray(design_matrix(_from_0_to_1(x, self.ends), self.knots) @ self.coefficients)

    def variances(self, x: Floats) -> Floats:
        b_splines = design_matrix(_from_0_to_1(x, self.ends), self.knots)
        variances = (b_splines @ self.covariance).multiply(b_splines).sum(axis=1)
        return np.asarray(variances.clip(0) + self.unresolved)


@dataclass(frozen=True, eq=False)
class BridgedCurve:
    """A spline, with straight lines over some gaps in x."""

    spline: SplineCurve
    line: ranks.BrokenLine  # through the spline's values at the data
    edges: Floats  # of the gaps that the line bridges, left and right in turn

    def values(self, x: Floats) -> Floats:
        return np.where(self._on_a_bridge(x), self.line.values(x), self.spline.values(x))

    def variances(self, x: Floats) -> Floats:
        return np.where(self._on_a_bridge(x), self.line.variances(x), self.spline.variances(x))

    def _on_a_bridge(self, x: Floats) -> Mask:
        return np.asarray(np.searchsorted(self.edges, x) % 2 == 1)


def _with_bridges(spline: SplineCurve, data: SortedData) -> rules.Curve:
    """Return the spline, with a straight line over each gap in which it or its error grows beyond reason."""
    x = data.distinct_x
    scaled = _from_0_to_1(x, spline.ends)
    next_knots = np.searchsorted(spline.knots, scaled[:-1], side="right").clip(max=spline.knots.size - 1)
    knot_spacings = spline.knots[next_knots] - spline.knots[next_knots - 1]
    is_wide = np.diff(scaled) > NARROW_GAP * knot_spacings
    left = x[:-1][is_wide]
    right = x[1:][is_wide]
    if not left.size:
        return spline

    at_left = spline.values(left)
    at_right = spline.values(right)
    variance_at_ends = np.maximum(spline.variances(left), spline.variances(right))

    needs_bridge = np.diff(scaled)[is_wide] > VAST_GAP * np.median(np.diff(np.unique(spline.knots)))
    for part in (1 / 3, 2 / 3):  # a cubic that is near the line at both is near it throughout
        inside = left + part * (right - left)
        swing = spline.values(inside) - (at_left + part * (at_right - at_left))
        added_variance = spline.variances(inside) - variance_at_ends
        needs_bridge |= np.maximum(swing**2, added_variance) > (LARGEST_SWING * np.ptp(data.y)) ** 2
    if not needs_bridge.any():
        return spline

    edges = np.column_stack([left[needs_bridge], right[needs_bridge]]).ravel()
    return BridgedCurve(spline, ranks.BrokenLine(x, spline.values(x), spline.variances(x)), edges)


@dataclass(frozen=True, eq=False)
class _Projection:
    """The least-squares fit of the whole basis."""

    data: SortedData
    basis: SplineBasis
    z: Floats
    residuals: Floats  # of each row
    squares: float  # their sum of squares
    freedom: int  # and its degrees of freedom

    @classmethod
    def of(cls, data: SortedData, knot_count: int) -> Self:
        """Return the projection of y on the splines with so many knots."""
        weights = data.sizes / data.count
        basis = SplineBasis.of(_from_0_to_1(data.distinct_x, (data.x[0], data.x[-1])), weights, knot_count)

        mean = data.y.mean()
        z = np.zeros(basis.functions.shape[1])
        residuals = data.y - mean
        for _ in range(2):  # the second round removes what rounding left, which would pass for noise in exact data
            z += basis.functions.T @ (basis.b_splines.T @ (weights * data.group_means(residuals)))
            residuals = data.y - mean - (basis.b_splines @ (basis.functions @ z)).repeat(data.sizes)
        z[0] += mean
        return cls(data, basis, z, residuals, float(np.sum(residuals**2)), data.count - z.size)

    def noise_level(self) -> NoiseLevel:
        """Estimate sigma from the residuals, or from their highest frequencies if the rest holds some of the curve."""
        if not self.freedom:
            return estimate_noise(self.data, self.data.y - self.data.y.mean())

        finest = estimate_noise(self.data, self.residuals)
        if self.squares and finest.freedom < self.freedom:
            share = min(finest.freedom * finest.sigma**2 / self.squares, 1)
            if scipy.special.betainc(finest.freedom / 2, (self.freedom - finest.freedom) / 2, share) < FALSE_ROUGHNESS:
                return finest
        return NoiseLevel(math.sqrt(self.squares / self.freedom), self.freedom)

    def _unresolved(self, sigma: float) -> float:
        """Return the mean square that the residuals hold beyond noise, if that is more than chance."""
        if not self.freedom or self.squares <= sigma**2 * scipy.special.chdtri(self.freedom, FALSE_ROUGHNESS):
            return 0.0
        return (self.squares - self.freedom * sigma**2) / self.data.count

    def expand(self, sigma: float, rule: str, count: int) -> rules.Expansion:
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
        return rules.Expansion("spline", noisy, shrunk, _with_bridges(curve, self.data))


def _risk(expansion: rules.Expansion, data: SortedData) -> float:
    """Return SURE for the curve at the data, up to a constant. It counts the detail that the basis cannot follow."""
    noisy, shrunk = expansion.noisy, expansion.shrunk
    divergence_term = shrunk.sure - np.sum((noisy.z - shrunk.estimate) ** 2) + np.sum(noisy.variances)
    misfit = data.group_means(data.y) - expansion.curve.values(data.distinct_x)
    return float(np.sum(data.sizes * misfit**2) / data.count + divergence_term)


def expand(
    data: SortedData, known_noise: NoiseLevel | None, rule: str, count: int | None
) -> tuple[rules.Expansion, NoiseLevel] | None:
    """Return the expansion in `count` splines or all, and the noise, or None if cosines of the ranks do better."""
    if data.starts.size < 2 or (count or 0) > min(data.starts.size, MOST_KNOTS_ON_REQUEST):
        return None

    usual_knots = min(data.count // ROWS_PER_KNOT, round(KNOTS_PER_CUBE_ROOT * math.cbrt(data.count)))
    projection = _Projection.of(data, min(max(usual_knots, 2), data.starts.size))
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
