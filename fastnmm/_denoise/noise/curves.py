"""How the variance of the noise depends on brightness."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from fastnmm._denoise import channels, records
from fastnmm._engine.tiles import kernels_of
from fastnmm._types import Array

KNOTS = 6


@dataclass(frozen=True)
class Curves:
    """For each signal and channel, g = 1 + rise + slope·b + Σ bend·max(b − knot, 0), with b the brightness less origin.

    So zeros stand for noise that is the same everywhere.
    """

    origin: Array  # a typical brightness, so that an offset costs no digits
    rise: Array
    slope: Array
    knots: Array | None = None  # (signals, channels, KNOTS)
    bends: Array | None = None
    guide: Array | None = None  # (signals, channels, channels): the brightness is this mix; zeros for a channel's own

    @classmethod
    def through(cls, brightness: Array, levels: Array, guide: Array | None) -> "Curves":
        """Return curves that are straight between KNOTS points for each signal and channel, and flat beyond them."""
        origin = brightness[..., KNOTS // 2]
        widths = np.diff(brightness)
        slopes = np.divide(np.diff(levels), widths, out=np.zeros_like(widths), where=widths > 0)
        bends = np.diff(slopes, prepend=0, append=0)
        return cls(origin, levels[..., 0] - 1, np.zeros_like(origin), brightness - origin[..., None], bends, guide)

    def beside(self, lines: "Curves", weight: Array) -> "Curves":
        """Return these curves plus a weight of some straight ones. With two guides, the heavier stands alone."""
        assert self.knots is not None
        if lines.guide is not None and self.guide is not None:
            is_line = (weight.mean(axis=1) > 0.5) & lines.slope.any(axis=1)
            return records.chosen(is_line, dataclasses.replace(lines, slope=weight * lines.slope), self)
        knots = self.knots + (self.origin - lines.origin)[..., None]
        return Curves(lines.origin, self.rise, weight * lines.slope, knots, self.bends)

    def at(self, values: Array) -> Array | None:
        """Return g for each sample of a stack of channels."""
        if not (self.slope.any() or (self.bends is not None and self.bends.any())):
            return None

        def by_row(figures: Array | None) -> Array:
            rows = np.empty((len(values), 0)) if figures is None else figures.reshape(len(values), -1)
            return rows.astype(values.dtype, "C")

        if self.guide is not None and self.guide.any():
            unguided = ~self.guide.any(axis=(1, 2), keepdims=True)
            values = channels.mix(self.guide + unguided * np.eye(self.guide.shape[1]), values)
        lines = np.stack([self.origin, self.slope, 1 + self.rise], axis=-1)
        variance: Array = kernels_of(values).broken_lines(values, by_row(lines), by_row(self.knots), by_row(self.bends))
        return variance
