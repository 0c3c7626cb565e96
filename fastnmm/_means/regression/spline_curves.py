"""A fitted spline, and straight bridges over the gaps where it would swing wildly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastnmm._means.regression.broken_line import BrokenLine
from fastnmm._means.regression.curves import Curve
from fastnmm._means.regression.demmler_reinsch import design_matrix
from fastnmm._means.regression.rows import Rows

Floats = NDArray[np.float64]

# No data supports a swing of this share of y's range between two neighbouring x.
WILD_SWING = 0.5
# A cubic cannot swing within a gap that is less than this share of the way from one knot to the next.
NARROW_GAP = 0.1
# The data hardly sees the splines that span a gap of this many typical knot spacings, so they say nothing of it.
VAST_GAP = 1000


def from_0_to_1(x: Floats, ends: tuple[float, float]) -> Floats:
    first, last = ends
    return (x - first) / (last - first)


@dataclass(frozen=True, eq=False)
class SplineCurve:
    ends: tuple[float, float]
    knots: Floats  # from 0 to 1
    coefficients: Floats  # of the B-splines
    covariance: Any  # of those that overlap: sparse and banded
    unreached: float  # the mean square of detail that is too fine for the knots

    def values(self, x: Floats) -> Floats:
        return np.asarray(self._b_splines(x) @ self.coefficients)

    def variances(self, x: Floats) -> Floats:
        b_splines = self._b_splines(x)
        variances = (b_splines @ self.covariance).multiply(b_splines).sum(axis=1)
        return np.asarray(variances.clip(0) + self.unreached)

    def _b_splines(self, x: Floats) -> Any:
        return design_matrix(from_0_to_1(x, self.ends), self.knots)


@dataclass(frozen=True, eq=False)
class BridgedCurve:
    spline: SplineCurve
    line: BrokenLine  # through the spline's values at the data
    edges: Floats  # of the gaps that the line bridges, left and right in turn

    def values(self, x: Floats) -> Floats:
        return np.where(self._on_a_bridge(x), self.line.values(x), self.spline.values(x))

    def variances(self, x: Floats) -> Floats:
        return np.where(self._on_a_bridge(x), self.line.variances(x), self.spline.variances(x))

    def _on_a_bridge(self, x: Floats) -> NDArray[np.bool_]:
        return np.asarray(np.searchsorted(self.edges, x) % 2 == 1)


def with_bridges(spline: SplineCurve, rows: Rows) -> Curve:
    """Across a gap far wider than the detail on either side, a cubic or its error can grow without bound."""
    x = rows.distinct_x
    scaled = from_0_to_1(x, spline.ends)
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

    is_wild = np.diff(scaled)[is_wide] > VAST_GAP * np.median(np.diff(np.unique(spline.knots)))
    for part in (1 / 3, 2 / 3):  # a cubic that is near the line at both is near it throughout
        inside = left + part * (right - left)
        swing = spline.values(inside) - (at_left + part * (at_right - at_left))
        added_variance = spline.variances(inside) - variance_at_ends
        is_wild |= np.maximum(swing**2, added_variance) > (WILD_SWING * np.ptp(rows.y)) ** 2
    if not is_wild.any():
        return spline

    edges = np.column_stack([left[is_wild], right[is_wild]]).ravel()
    return BridgedCurve(spline, BrokenLine(x, spline.values(x), spline.variances(x)), edges)
