"""The default design: cubic splines, or cosines of the ranks for a curve that those follow clearly better.

The splines are orthonormal on the data, and orthogonal in their roughness ∫f″² too. In order of roughness they are the
constant, the straight line, and then waves with one more zero each: see Demmler and Reinsch (1975).

Finding the splines costs the cube of their number, so in linear time there can be only about ∛m of them. The cosines
reach the finest detail of a long series, but to them a gap in x is a jump.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy

from fastnmm._means.regression import expansions
from fastnmm._means.regression.data import NoiseLevel, SortedData, estimate_noise, with_steps
from fastnmm._means.regression.expansions import Curve, Expansion
from fastnmm._types import Floats

DEGREE = 3
LINES = 2  # the dimension of the functions that have no roughness

# Knots closer than this share of the range are one. Roughness goes as the spacing to the power −3.
CLOSEST_KNOTS = 1e-9
# A spline with this share of the largest eigenvalue of the Gram matrix is too small on the data to be told from 0.
INVISIBLE = 1e-10
# Such a spline may be added to one of norm 1 with coefficients up to this size.
LARGEST_ADDITION = 100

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


def _from_0_to_1(x: Floats, knots: Floats) -> Floats:
    return np.asarray((x - knots[0]) / np.ptp(knots))


def _b_splines(x: Floats, knots: Floats) -> scipy.sparse.csr_array:
    """Return each B-spline (column) at each x. Sort x, since SciPy looks for each interval from the last."""
    # Nothing is extrapolated, but allowing it skips a slow check of the range.
    design_matrix = partial(scipy.interpolate.BSpline.design_matrix, k=DEGREE, extrapolate=True)
    return design_matrix(_from_0_to_1(x, knots), _from_0_to_1(knots, knots))


def _knots_at_quantiles(x: Floats, count: int) -> Floats:
    """Return up to `count` distinct knots at quantiles of sorted x, with each end repeated, as B-splines need."""
    inner = x[np.linspace(0, x.size - 1, count).round().astype(np.intp)]
    is_apart = np.minimum(np.diff(inner, prepend=x[0]), x[-1] - inner) > CLOSEST_KNOTS * np.ptp(x)
    return np.concatenate([np.full(DEGREE + 1, x[0]), inner[is_apart], np.full(DEGREE + 1, x[-1])])


def _in_order_of_roughness(gram: Floats, knots: Floats) -> Floats:
    """Return the eigenfunctions of roughness against the Gram matrix, as columns of B-spline coefficients.

    The eigenvalues span more orders of magnitude than float64 has digits, and the smallest matter most. So this works
    with the inverse root of roughness, whose largest singular vectors they become. And it works in coordinates where
    the data's inner product is the plain one, so that the result is orthonormal even where rounding blurs its order.
    """
    eigenvalues, vectors = scipy.linalg.eigh(gram, driver="evd")
    visible = eigenvalues > INVISIBLE * eigenvalues[-1]
    norms = np.sqrt(eigenvalues[visible])
    to_coordinates = (vectors[:, visible] * norms).T
    from_coordinates = vectors[:, visible] / norms

    knot_averages = np.convolve(knots[1:-1], np.ones(DEGREE) / DEGREE, "valid")
    one_and_x = np.column_stack([np.ones(knot_averages.size), knot_averages])  # as B-spline coefficients
    rotation, triangle = scipy.linalg.qr(to_coordinates @ one_and_x)
    lines = one_and_x @ scipy.linalg.inv(triangle[:LINES])
    lines[:, 0] = 1  # exactly, since it carries y's offset
    others = rotation[:, LINES:]

    # f″ is a broken line. If its values at the knots are v, then ∫f″² is ‖root @ v‖².
    widths = np.diff(knots[DEGREE:-DEGREE])
    diagonal = (np.append(widths, 0) + np.append(0, widths)) / 3
    root = scipy.linalg.cholesky(np.diag(diagonal) + np.diag(widths / 6, 1))
    curvatures = scipy.interpolate.BSpline(knots[2:-2], scipy.linalg.solve_triangular(root, np.eye(len(root))), 1)
    unit_roughness = curvatures.antiderivative(2).c[: len(gram)]
    smoothest_first = np.linalg.svd(others.T @ to_coordinates @ unit_roughness, full_matrices=False).U
    waves = from_coordinates @ others @ smoothest_first

    if waves.size and not visible.all():
        waves = _least_rough(waves, vectors[:, ~visible], root, knots)

    functions = np.hstack([lines, waves])
    functions[:, functions[-1] < 0] *= -1  # each is positive at the right end
    return functions


def _least_rough(waves: Floats, invisible: Floats, root: Floats, knots: Floats) -> Floats:
    """Return each wave plus the mix of splines that vanish on the data which leaves it least rough."""
    curvatures = scipy.interpolate.BSpline(knots, np.eye(len(waves)), DEGREE).derivative(2).c[: len(root)]
    roughness = root @ curvatures
    additions = invisible @ scipy.linalg.lstsq(roughness @ invisible, roughness @ waves)[0]

    # They only nearly vanish, so a huge multiple would show.
    is_moderate = np.abs(additions).max(axis=0) < LARGEST_ADDITION
    return np.asarray(waves - additions * is_moderate)


def _variances(knots: Floats, covariance: scipy.sparse.csr_array, unresolved: float, x: Floats) -> Floats:
    """Return a spline's expected squared error, from the covariance of the B-splines that overlap."""
    b_splines = _b_splines(x, knots)
    return np.asarray((b_splines @ covariance).multiply(b_splines).sum(axis=1).clip(0) + unresolved)


def _bridged(edges: Floats, line: Callable[[Floats], Floats], spline: Callable[[Floats], Floats], x: Floats) -> Floats:
    """Return the line within some gaps, whose left and right edges alternate, and the spline elsewhere."""
    return np.where(np.searchsorted(edges, x) % 2, line(x), spline(x))


def _with_bridges(spline: Curve, knots: Floats, data: SortedData) -> Curve:
    """Return the spline, with a straight line over each gap in which it or its error grows beyond reason."""
    x = data.distinct_x
    knot_spacings = np.diff(knots)[np.searchsorted(knots, x[:-1], side="right") - 1]
    is_wide = np.diff(x) > NARROW_GAP * knot_spacings
    left = x[:-1][is_wide]
    right = x[1:][is_wide]
    if not left.size:
        return spline

    at_left = spline.values(left)
    at_right = spline.values(right)
    variance_at_ends = np.maximum(spline.variances(left), spline.variances(right))

    needs_bridge = right - left > VAST_GAP * np.median(np.diff(np.unique(knots)))
    for part in (1 / 3, 2 / 3):  # a cubic that is near the line at both is near it throughout
        inside = left + part * (right - left)
        swing = spline.values(inside) - (at_left + part * (at_right - at_left))
        added_variance = spline.variances(inside) - variance_at_ends
        needs_bridge |= np.maximum(swing**2, added_variance) > (LARGEST_SWING * np.ptp(data.y)) ** 2
    if not needs_bridge.any():
        return spline

    edges = np.column_stack([left[needs_bridge], right[needs_bridge]]).ravel()
    line = expansions.broken_line(x, spline.values(x), spline.variances(x))
    return Curve(*(partial(_bridged, edges, *pair) for pair in zip(line, spline, strict=True)))


class Projection:
    """The least-squares fit of the splines with up to so many knots, in O(m + knots³)."""

    def __init__(self, data: SortedData, knot_count: int) -> None:
        self.data = data
        self.knots = _knots_at_quantiles(data.distinct_x, knot_count)
        weights = data.sizes / data.count
        b_splines = _b_splines(data.distinct_x, self.knots)
        gram = (b_splines.T @ b_splines.multiply(weights[:, None])).toarray()
        self.functions = _in_order_of_roughness(gram, _from_0_to_1(self.knots, self.knots))

        mean = data.y.mean()
        self.z = np.zeros(self.functions.shape[1])
        self.residuals = data.y - mean
        for _ in range(2):  # the second round removes what rounding left, which would pass for noise in exact data
            self.z += self.functions.T @ (b_splines.T @ (weights * data.group_means(self.residuals)))
            self.residuals = data.y - mean - (b_splines @ (self.functions @ self.z)).repeat(data.sizes)
        self.z[0] += mean
        self.squares = float(np.sum(self.residuals**2))
        self.freedom = data.count - self.z.size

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

    def expand(self, sigma: float, rule: str, count: int) -> Expansion:
        """Return the expansion in the `count` smoothest splines."""
        z = self.z[:count]
        variance = sigma**2 / self.data.count
        noisy = expansions.Coefficients(z, np.full(count, variance), variance, variance * np.sum(z[1:] ** 2))
        shrunk = expansions.shrink(noisy, rule, spare_first=True)

        # Detail that is too fine for the knots adds to the error, if the residuals show more of it than chance would.
        has_detail = self.freedom and self.squares > sigma**2 * scipy.special.chdtri(self.freedom, FALSE_ROUGHNESS)
        unresolved = (self.squares - self.freedom * sigma**2) / self.data.count if has_detail else 0.0
        functions = self.functions[:, :count]
        covariance = (functions * shrunk.errors) @ functions.T
        band = scipy.sparse.csr_array(np.triu(np.tril(covariance, DEGREE), -DEGREE))
        values = scipy.interpolate.BSpline(self.knots, functions @ shrunk.estimate, DEGREE)
        curve = Curve(values, partial(_variances, self.knots, band, unresolved))
        return Expansion("spline", noisy, shrunk, _with_bridges(curve, self.knots, self.data))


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

    usual_knots = min(data.count // ROWS_PER_KNOT, round(KNOTS_PER_CUBE_ROOT * math.cbrt(data.count)))
    projection = Projection(data, min(max(usual_knots, 2), data.starts.size))
    noise = known_noise or with_steps(projection.noise_level(), data, projection.residuals)
    if count is not None and count > projection.z.size:
        projection = Projection(data, knot_count=count)
        if count > projection.z.size:
            return None

    splines = projection.expand(noise.sigma, rule, count or projection.z.size)
    by_ranks = expansions.expand_in_ranks(data, noise.sigma, rule, count or data.count)
    gain = _risk(splines, data) - _risk(by_ranks, data)
    # Where a few rows have most of the noise, SURE varies this many times as much.
    unevenness = 1 if noise.relative is None else np.mean(noise.relative**2) / np.mean(noise.relative) ** 2
    if gain > CLEAR_GAIN * unevenness * noise.sigma**2 / data.count + ROUNDING**2:
        return None
    return splines, noise
