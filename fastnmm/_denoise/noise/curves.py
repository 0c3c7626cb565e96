"""How the variance of the noise depends on brightness."""

from dataclasses import dataclass

import numpy as np

from fastnmm._denoise import channels
from fastnmm._engine.blocks import Array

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
        """Straight between KNOTS points for each signal and channel, and flat beyond them."""
        origin = brightness[..., KNOTS // 2]
        widths = np.diff(brightness)
        slopes = np.divide(np.diff(levels), widths, out=np.zeros_like(widths), where=widths > 0)
        bends = np.diff(slopes, prepend=0, append=0)
        return cls(origin, levels[..., 0] - 1, np.zeros_like(origin), brightness - origin[..., None], bends, guide)

    def at(self, values: Array) -> Array | None:
        """g for each sample of a stack of channels."""
        if not (self.slope.any() or (self.bends is not None and self.bends.any())):
            return None

        def by_row(figures: Array) -> Array:
            return figures.reshape(-1, 1, 1, 1).astype(values.dtype)

        if self.guide is not None and self.guide.any():
            unguided = ~self.guide.any(axis=(1, 2), keepdims=True)
            values = channels.mix(self.guide + unguided * np.eye(self.guide.shape[1]), values)
        brightness = values - by_row(self.origin)
        variance: Array = brightness * by_row(self.slope)
        variance += by_row(1 + self.rise)
        if self.knots is None or self.bends is None:
            return variance

        # The bends cancel beyond the last knot, but their rounding errors would not.
        np.minimum(brightness, by_row(self.knots[..., -1]), out=brightness)
        beyond = np.empty_like(brightness)
        for knot in range(KNOTS - 1):
            np.maximum(brightness, by_row(self.knots[..., knot]), out=beyond)
            beyond -= by_row(self.knots[..., knot])
            beyond *= by_row(self.bends[..., knot])
            variance += beyond
        return variance
