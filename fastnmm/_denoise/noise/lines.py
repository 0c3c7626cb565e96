"""Telling a spectrum of lines, such as a tone's or a grating's, from the broad one that small cells smear it into."""

import numpy as np

from fastnmm._denoise.noise import bounds
from fastnmm._denoise.noise.bounds import PERIODOGRAM_MEDIAN, PERIODOGRAM_QUARTILE
from fastnmm._denoise.noise.patches import Patches
from fastnmm._engine.blocks import Array

# The ends of bands, as shares of the highest frequency.
LOW_BANDS = (0.02, 0.1), (0.1, 0.2), (0.2, 0.3), (0.02, 0.35)
MIDDLE_BANDS = (0.12, 0.3), (0.3, 0.5)

FAR_LESS = 8.0  # than expected: more than brightness or direction explains


def _band(radius: Array, ends: tuple[float, float]) -> Array:
    return (ends[0] < radius) & (radius <= ends[1])


def show_floor(patches: Patches, periodograms: Array) -> Array:
    """For each row: whether some band of low frequencies is as empty as any, which no slope would leave it."""
    radius = patches.frequencies()
    floor = bounds.at_quantile(periodograms, PERIODOGRAM_QUARTILE, 1 / patches.window.smear).variance
    levels = []
    for ends in LOW_BANDS:
        level = bounds.at_quantile(
            periodograms[:, :, _band(radius, ends)], PERIODOGRAM_MEDIAN, 1 / patches.window.smear
        )
        levels.append(level.variance * np.exp(level.error / 2))
    return np.asarray(np.min(levels, axis=0) < bounds.TOLERANCE * floor)


def explain(patches: Patches, periodograms: Array, spectrum: Array) -> bool:
    """Whether even the loudest of one row's patches has far less power than noise of this spectrum would give it."""
    plane = spectrum.transpose(patches.axes).mean(axis=0)
    if patches.values.shape[2] == 1:
        plane = plane.mean(axis=0, keepdims=True)
    plane_radius = np.hypot(*np.meshgrid(*(np.arange(side) / side for side in plane.shape), indexing="ij"))
    radius = patches.frequencies()
    for ends in MIDDLE_BANDS:
        seen = bounds.at_quantile(periodograms[:, _band(radius, ends)], PERIODOGRAM_QUARTILE, 1.0).variance
        expected = plane[_band(plane_radius, ends)]
        if expected.size and np.isfinite(seen).any() and seen[np.isfinite(seen)].max() < np.median(expected) / FAR_LESS:
            return True
    return False
