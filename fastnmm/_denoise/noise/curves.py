"""How the variance of the noise depends on brightness."""

from dataclasses import dataclass

import numpy as np

from fastnmm._denoise import channels
from fastnmm._engine.blocks import Array
from fastnmm._kernels.cpu.wavelet import filters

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

        def by_row(figures: Array | None) -> Array:
            rows = np.empty((len(values), 0)) if figures is None else figures.reshape(len(values), -1)
            return rows.astype(values.dtype, "C")

        if self.guide is not None and self.guide.any():
            unguided = ~self.guide.any(axis=(1, 2), keepdims=True)
            values = channels.mix(self.guide + unguided * np.eye(self.guide.shape[1]), values)
        lines = np.stack([self.origin, self.slope, 1 + self.rise], axis=-1)
        brightness = values.reshape(len(values), -1)
        variance = np.empty_like(brightness)
        filters.broken_lines(brightness, by_row(lines), by_row(self.knots), by_row(self.bends), variance)
        return variance.reshape(values.shape)
