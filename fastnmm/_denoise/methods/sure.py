"""SureShrink (Donoho and Johnstone 1995): the threshold that minimises SURE in each band."""

import numpy as np

from fastnmm._denoise.methods.classic import Classic, Details
from fastnmm._engine.blocks import Array
from fastnmm._means.threshold import sure_threshold


class SureShrink(Classic):
    def thresholds(self, details: Details, workers: int | None) -> Array:
        return np.asarray(sure_threshold(details.values, details.sigma[..., None], axis=2, workers=workers).threshold)
