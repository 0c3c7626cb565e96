"""The curves that a fit can be, each with its expected squared error."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastnmm._means.regression.data import SortedData
from fastnmm._means.regression.demmler_reinsch import design_matrix
from fastnmm._means.regression.rules import Coefficients, Shrunk
from fastnmm._types import Floats, Mask

# How far the curve bends is measured at this many of the data's x, over this many widths. It is needed only roughly.
PROBES = 500
WIDTHS = 24

# No data supports a swing of this share of y's range between two neighbouring x.
LARGEST_SWING = 0.5
# A cubic cannot swing within a gap that is less than this share of the way from one knot to the next.
NARROW_GAP = 0.1
# The data hardly sees the splines that span a gap of this many typical knot spacings, so they say nothing of it.
VAST_GAP = 1000


class Curve(Protocol):
    """A fitted curve. Both methods take a sorted vector of positions within the data's range."""

    def values(self, x: Floats) -> Floats:
        """Return the curve."""

    def variances(self, x: Floats) -> Floats:
        """Return the expected squared error of the curve."""


class Expansion(NamedTuple):
    """What a design gives: the coefficients before and after shrinkage, and the curve."""

    design: str
    noisy: Coefficients
    shrunk: Shrunk
    curve: Curve


@dataclass(frozen=True, eq=False)
class BrokenLine:
    """Straight lines between fitted points, with an error that grows in the gaps."""

    x: Floats  # sorted and distinct
    fitted: Floats
    errors: Floats  # the expected squared error of each fitted value

    def values(self, x: Floats) -> Floats:
        return np.interp(x, self.x, self.fitted)

    def variances(self, x: Floats) -> Floats:
        # Within a gap, the curve is taken to stray from the line as far as it does from chords that long elsewhere.
        at_ends = np.interp(x, self.x, self.errors)
        if self.x.size < 2:
            return at_ends

        right = np.searchsorted(self.x, x).clip(1, self.x.size - 1)
        width = self.x[right] - self.x[right - 1]
        across = (x - self.x[right - 1]) / width
        return np.asarray(at_ends + 4 * across * (1 - across) * self._chord_errors(width))

    def _chord_errors(self, widths: Floats) -> Floats:
        """Return the mean squared distance from the curve to the middle of a chord of each width."""
        gaps = np.diff(self.x)
        grid = np.geomspace(np.median(gaps), gaps.max(), WIDTHS)
        probes = self.x[:: -(-self.x.size // PROBES)]

        reach = grid[:, None] / 2
        chords = (self.values(probes - reach) + self.values(probes + reach)) / 2
        squares = np.mean((chords - self.values(probes)) ** 2, axis=1)

        # A curve that repeats meets its chords at some widths, which says nothing of the rest of a gap.
        rising = np.maximum.accumulate(squares)
        return np.asarray(np.interp(widths, np.append(0, grid), np.append(0, rising)))


def from_0_to_1(x: Floats, ends: tuple[float, float]) -> Floats:
    """Return x rescaled so that the ends are 0 and 1."""
    first, last = ends
    return (x - first) / (last - first)


@dataclass(frozen=True, eq=False)
class SplineCurve:
    """A cubic spline."""

    ends: tuple[float, float]
    knots: Floats  # from 0 to 1
    coefficients: Floats  # of the B-splines
    covariance: Any  # of those that overlap: sparse and banded
    unresolved: float  # the mean square of detail that is too fine for the knots

    def values(self, x: Floats) -> Floats:
        return np.asarray(self._b_splines(x) @ self.coefficients)

    def variances(self, x: Floats) -> Floats:
        b_splines = self._b_splines(x)
        variances = (b_splines @ self.covariance).multiply(b_splines).sum(axis=1)
        return np.asarray(variances.clip(0) + self.unresolved)

    def _b_splines(self, x: Floats) -> Any:
        return design_matrix(from_0_to_1(x, self.ends), self.knots)


@dataclass(frozen=True, eq=False)
class BridgedCurve:
    """A spline, with straight lines over some gaps in x."""

    spline: SplineCurve
    line: BrokenLine  # through the spline's values at the data
    edges: Floats  # of the gaps that the line bridges, left and right in turn

    def values(self, x: Floats) -> Floats:
        return np.where(self._on_a_bridge(x), self.line.values(x), self.spline.values(x))

    def variances(self, x: Floats) -> Floats:
        return np.where(self._on_a_bridge(x), self.line.variances(x), self.spline.variances(x))

    def _on_a_bridge(self, x: Floats) -> Mask:
        return np.asarray(np.searchsorted(self.edges, x) % 2 == 1)


def with_bridges(spline: SplineCurve, data: SortedData) -> Curve:
    """Return the spline, with a straight line over each gap in which it or its error grows beyond reason."""
    x = data.distinct_x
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

    needs_bridge = np.diff(scaled)[is_wide] > VAST_GAP * np.median(np.diff(np.unique(spline.knots)))
    for part in (1 / 3, 2 / 3):  # a cubic that is near the line at both is near it throughout
        inside = left + part * (right - left)
        swing = spline.values(inside) - (at_left + part * (at_right - at_left))
        added_variance = spline.variances(inside) - variance_at_ends
        needs_bridge |= np.maximum(swing**2, added_variance) > (LARGEST_SWING * np.ptp(data.y)) ** 2
    if not needs_bridge.any():
        return spline

    edges = np.column_stack([left[needs_bridge], right[needs_bridge]]).ravel()
    return BridgedCurve(spline, BrokenLine(x, spline.values(x), spline.variances(x)), edges)
