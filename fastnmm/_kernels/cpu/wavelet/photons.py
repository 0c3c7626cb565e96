"""Photons: the line that their variance follows through brightness, and their way back from unit noise."""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import helper, kernel
from fastnmm._kernels.cpu.wavelet.noise import Cells, Score, average, clip, covariance, only, quantile, ramp, share_of
from fastnmm._kernels.cpu.wavelet.views import LOW, White, quiet_cells
from fastnmm._types import Array

# The share of the cells that are darker than each bin's end. The bright end is rare, but holds most of the noise.
BIN_ENDS = np.array([0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.78, 0.87, 0.93, 0.965, 0.985, 1])
LEAK = 0.25  # of a bin's coarse texture, into its fine power
LINE_ERROR = 0.05  # how far real detectors stray from a line
ONE_PHOTON = 0.05  # photons in a sample, under which chance decides how many a few cells hold
FLOOR = 2 * (3 / 8) ** 0.5  # where Anscombe's transform takes a count of 0


class Lines(NamedTuple):
    """For each row: variance = typical + gain × (mean − brightness)."""

    gain: Array
    brightness: Array  # the mean of the data
    typical: Array
    darkest: Array  # the variance of the darkest bin
    if_told: Array  # the share of the line to take, if there are known to be photons
    unasked: Array


@helper
def _bins(cells: Cells, row: int, usable: Array) -> Array:
    """Return for each bin of brightness its quiet cells' mean, fine power, its relative error, and their roughness."""
    mean = cells.mean[row]
    light = only(mean - mean.min(), usable)
    bins = np.empty((4, BIN_ENDS.size - 1))
    for at in range(BIN_ENDS.size - 1):
        start, stop = BIN_ENDS[at], BIN_ENDS[at + 1]
        members = (light >= quantile(light, start)) & (light <= quantile(light, stop - 1e-9))
        count = usable.sum() * cells.independent * (stop - start)
        quiet, level, error, texture = quiet_cells(cells, row, members, count)
        bins[0, at], bins[1, at], bins[2, at], bins[3, at] = average(mean, quiet), level, error, texture / level
    return bins


@helper
def _regress(offsets: Array, variance: Array, errors: Array) -> tuple[float, float, float]:
    """Return the slope, the intercept and the slope's standard error, given squared relative errors."""
    # A bin with no photons has a tiny variance, but its mean is no better known for that.
    weights = 1 / (errors * (variance + variance.mean() / 10) ** 2)
    leverage = covariance(offsets, offsets, weights)
    slope = covariance(offsets, variance, weights) / leverage
    intercept = average(variance, weights) - slope * average(offsets, weights)
    misfit = average((intercept + slope * offsets - variance) ** 2, weights) / (offsets.size - 2)
    return slope, intercept, math.sqrt(max(misfit, 1 / weights.sum()) / leverage)


@kernel
def fit_lines(white: White, rows: Array, score: Score, lines: Lines) -> None:
    """Regress the level of the quiet cells on their mean, in some numbered rows. One that shows no line is left."""
    cells = white.cells
    for row in rows:
        usable = cells.complete[row] & (cells.greatest[row] < cells.greatest[row].max())  # the others may be clipped
        brightness = average(cells.mean[row], usable)
        bins = _bins(cells, row, usable)
        offsets, variance, error, roughness = bins[0] - brightness, bins[1], bins[2], bins[3]
        # Texture leaks into the fine power, so a bin counts for less the more it has.
        errors = error**2 + LINE_ERROR**2 + (LEAK * np.maximum(roughness - 1, 0)) ** 2
        gain, typical, gain_error = _regress(offsets, variance, errors)
        darkest, brightest = max(typical + gain * offsets[0], 0.0), max(typical + gain * offsets[-1], 0.0)

        usual_roughness = quantile(roughness.astype(np.float32), 0.5)
        low = average(cells.power[row, LOW], usable) / cells.sizes.sum()
        shading = math.log(covariance(cells.mean[row], cells.mean[row], usable) / low)
        features = score.features[row]
        features[0] = clip(math.log(usual_roughness), 0.0, 1.5)  # a texture may grow with brightness too
        features[1] = clip(math.log(max(gain / gain_error, 1.0)), 0.0, 3.0)
        features[2] = clip(math.log(brightest / darkest), 0.0, 0.7)
        features[3] = clip(quantile(error.astype(np.float32), 0.5), 0.0, 1.0)
        # Scattered spikes make bright cells rough too. Photons are many, or else show a scene.
        features[4] = clip(math.log(brightest / gain**2), -1.0, 3.0)
        features[5] = clip(shading, 0.0, 3.0)
        features[6] = clip(shading * math.sqrt(usable.sum() * cells.independent / 2) / 8, 0.0, 1.0)

        # A swelling tone grows with brightness too, but leaves the spectrum emptier than such noise would.
        expected = typical + gain * (white.brightness[row] - brightness)
        allowed = 1 - ramp((expected - ONE_PHOTON * gain**2) / white.broadband[row], 1.0, 2.0)
        allowed *= (typical > 0) * ramp(brightest / darkest, 1.05, 1.1)
        if allowed:
            lines.gain[row], lines.brightness[row] = gain, brightness
            lines.typical[row], lines.darkest[row] = typical, darkest
            share = share_of(score, row)
            lines.if_told[row] = allowed * max(share, ramp(usual_roughness, 2.0, 1.5))
            lines.unasked[row] = allowed * share * ramp(usual_roughness, 1.85, 1.65)  # the noise of photons is white


@kernel
def restore(values: Array, step: float, corrections: Array) -> None:
    """Replace each v by the mean count whose transform it is: v²/4, corrected from a table that starts at FLOOR."""
    for i in range(values.size):
        value = max(np.float64(values[i]), FLOOR)
        position = min(corrections.size - 1.001, (value - FLOOR) / step)
        k = int(position)
        values[i] = max(value * value / 4 + corrections[k] + (position - k) * (corrections[k + 1] - corrections[k]), 0)
