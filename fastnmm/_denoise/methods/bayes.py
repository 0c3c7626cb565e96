"""BayesShrink (Chang, Yu and Vetterli 2000): the noise's variance over the signal's deviation, in each band."""

import numpy as np

from fastnmm._denoise.methods.classic import Classic, Details
from fastnmm._engine.blocks import Array
from fastnmm._inputs import checks
from fastnmm._means.squares import squares_in_noise_units


class BayesShrink(Classic):
    def thresholds(self, details: Details, workers: int | None) -> Array:
        bands = checks.vectors(details.values, 2, workers)
        squares = np.reshape(squares_in_noise_units(bands, 0.0, details.sigma[..., None]), details.sigma.shape)
        live_count = details.live_share[:, None] * details.values.shape[2]
        signal_over_noise = np.sqrt(np.maximum(squares / live_count - 1, 0))
        everything = np.full(signal_over_noise.shape, np.inf)
        return np.asarray(np.divide(details.sigma, signal_over_noise, out=everything, where=signal_over_noise > 0))
