"""Straight lines between fitted points, with an error that grows in the gaps."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# How far the curve bends is measured at this many of the data's x, over this many widths. It is needed only roughly.
PROBES = 500
WIDTHS = 24


@dataclass(frozen=True, eq=False)
class BrokenLine:
    x: Floats  # sorted and distinct
    fitted: Floats
    errors: Floats  # the expected squared error of each fitted value

    def values(self, x: Floats) -> Floats:
        return np.interp(x, self.x, self.fitted)

    def variances(self, x: Floats) -> Floats:
        """Within a gap, the curve is taken to stray from the line as far as it does from chords that long elsewhere."""
        at_ends = np.interp(x, self.x, self.errors)
        if self.x.size < 2:
            return at_ends

        right = np.searchsorted(self.x, x).clip(1, self.x.size - 1)
        width = self.x[right] - self.x[right - 1]
        across = (x - self.x[right - 1]) / width
        return np.asarray(at_ends + 4 * across * (1 - across) * self._straying(width))

    def _straying(self, widths: Floats) -> Floats:
        """The mean squared distance from the curve to the middle of a chord of each width."""
        gaps = np.diff(self.x)
        grid = np.geomspace(np.median(gaps), gaps.max(), WIDTHS)
        probes = self.x[:: -(-self.x.size // PROBES)]

        reach = grid[:, None] / 2
        chords = (self.values(probes - reach) + self.values(probes + reach)) / 2
        squares = np.mean((chords - self.values(probes)) ** 2, axis=1)

        # A curve that repeats meets its chords at some widths, which says nothing of the rest of a gap.
        rising = np.maximum.accumulate(squares)
        return np.asarray(np.interp(widths, np.append(0, grid), np.append(0, rising)))
