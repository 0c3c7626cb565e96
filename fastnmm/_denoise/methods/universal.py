"""VisuShrink (Donoho and Johnstone 1994): the threshold σ√(2 log n), which noise alone seldom passes."""

import numpy as np

from fastnmm._denoise.methods.classic import Classic, Details
from fastnmm._engine.blocks import Array
from fastnmm._means.threshold import universal_threshold


class VisuShrink(Classic):
    def thresholds(self, details: Details, workers: int | None) -> Array:
        return np.asarray(universal_threshold(details.signal_size, details.sigma))
