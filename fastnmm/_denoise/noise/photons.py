"""White noise whose variance is gain × mean + a constant: amplified photons, and the noise of reading them."""

from typing import NamedTuple

import numpy as np

from fastnmm._denoise.noise import cells, score
from fastnmm._denoise.noise.model import Survey
from fastnmm._denoise.noise.white import White
from fastnmm._denoise.statistics import quantile
from fastnmm._kernels.cpu.wavelet import views
from fastnmm._kernels.cpu.wavelet.views import CONFIDENCE, ramp
from fastnmm._types import Array

# The share of the cells that are darker than each bin's end. The bright end is rare, but holds most of the noise.
BIN_ENDS = np.array([0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.78, 0.87, 0.93, 0.965, 0.985, 1])
LEAK = 0.25  # of a bin's coarse texture, into its fine power
LINE_ERROR = 0.05  # how far real detectors stray from a line
ONE_PHOTON = 0.05  # photons in a sample, under which chance decides how many a few cells hold
FEWEST_PAIRS = 2  # of photons in one sample, and of photons in neighbouring ones, that can show counts


class Lines(NamedTuple):
    """For each row: variance = typical + gain × (mean − brightness)."""

    gain: Array
    brightness: Array  # the mean of the data
    typical: Array
    darkest: Array  # the variance of the darkest bin


def whole_counts(survey: Survey) -> tuple[Array, Array]:
    """Return the value of one photon and of none, for each signal that is plain counts. Other signals get zeros.

    Counts are whole multiples of one step. And whatever the scene, two photons on a pair of neighbours are as often
    together as apart. In a clean mask they are always apart, and among spikes of any height seldom.
    """
    cores = [tile.crop(np.where(tile.gaps(), np.nan, tile.values)) for tile in survey.tiles]
    values = np.concatenate([core.reshape(*survey.unit.shape, -1) for core in cores], axis=2) * survey.unit[..., None]
    values = values.reshape(survey.signals, -1)
    zero = np.fmin.reduce(values, axis=1, keepdims=True)
    photon = values.min(axis=1, keepdims=True, where=values > zero, initial=np.inf) - zero
    counts = (values - zero) / photon
    is_whole = ~(np.abs(counts - np.round(counts)) > 0.01).any(axis=1)
    counts = np.round(counts)
    is_pair = counts[:, 1:] + counts[:, :-1] == 2
    apart = np.sum(is_pair & (counts[:, 1:] == 1), axis=1)
    together = is_pair.sum(axis=1) - apart
    chance = CONFIDENCE * np.sqrt(2 * together + apart)  # a sample is in two pairs
    is_even = np.abs(together - apart) < (together + apart) / 5 + chance
    is_counts = is_whole & is_even & (np.minimum(together, apart) >= FEWEST_PAIRS)
    return np.where(is_counts, photon[:, 0], 0), np.where(is_counts, zero[:, 0], 0)


class FittedLines(NamedTuple):
    """Each row's line, and the share of it to take."""

    lines: Lines
    if_told: Array  # that there are photons
    unasked: Array


def fit(evidence: White, ndim: int) -> FittedLines:
    """Return the regression of the level of the quiet cells on their mean, over bins of brightness."""
    measured = evidence.cells
    sizes = measured.basis.sizes
    clipped = measured.greatest.max(axis=1, keepdims=True)
    usable = measured.complete & (measured.greatest < clipped)
    count = usable.sum(axis=1)
    members = cells.by_brightness(measured.mean, usable, BIN_ENDS, -(-usable.shape[1] // 8))
    rows = np.arange(len(members))[:, None, None]
    power = np.ascontiguousarray(measured.power[rows, :, members].swapaxes(2, 3), float).reshape(
        -1, sizes.size, members.shape[2]
    )
    counts = count[:, None] * measured.independent * np.diff(BIN_ENDS)
    weights, found = np.empty(members.shape), np.empty((*counts.shape, 3))
    views.quiet_levels(power, sizes, counts.ravel(), weights.reshape(counts.size, -1), found.reshape(-1, 3))
    variance, error, texture = np.moveaxis(found, 2, 0)
    brightness = measured.mean.sum(axis=1, where=usable) / count
    offsets = (weights * measured.mean[rows, members]).sum(axis=2) - brightness[:, None]

    # Texture leaks into the fine power, so a bin counts for less the more it has.
    roughness = texture / variance
    usual_roughness = quantile(roughness, 0.5)
    errors = error**2 + LINE_ERROR**2 + (LEAK * np.maximum(roughness - 1, 0)) ** 2
    gain, typical, gain_error = _regress(offsets, variance, errors)
    darkest, brightest = np.maximum(typical + gain * offsets[:, [0, -1]].T, 0)

    # A swelling tone grows with brightness too, but leaves the spectrum emptier than such noise would.
    expected = typical + gain * (evidence.excerpt.mean(evidence.excerpt.values) - brightness)
    allowed = 1 - ramp((expected - ONE_PHOTON * gain**2) / evidence.broadband, 1, 2)
    allowed *= (typical > 0) * ramp(brightest / darkest, 1.05, 1.1)

    low = measured.power[:, views.LOW].sum(axis=1, where=usable) / measured.basis.groups.size
    shading = ((measured.mean - brightness[:, None]) ** 2).sum(axis=1, where=usable) / low
    features = {
        "roughness": np.log(usual_roughness).clip(0, 1.5),  # a texture may grow with brightness too, but is not white
        "significance": np.log(np.maximum(gain / gain_error, 1)).clip(0, 3),
        "range": np.log(brightest / darkest).clip(0, 0.7),
        "error": np.minimum(quantile(error, 0.5), 1),
        # Scattered spikes make bright cells rough too. Photons are many, or else show a scene.
        "photons": np.log(brightest / gain**2).clip(-1, 3),
        "shading": np.log(shading).clip(0, 3),
        "shading, in errors": (np.log(shading) * np.sqrt(count * measured.independent / 2) / 8).clip(0, 1),
    }
    clear = score.share("line", ndim, score.table("line", features))
    lines = Lines(*np.nan_to_num([gain, brightness, typical, darkest]))
    return FittedLines(lines, allowed * np.maximum(clear, ramp(usual_roughness, 2, 1.5)), allowed * clear)


def _regress(offsets: Array, variance: Array, errors: Array) -> tuple[Array, Array, Array]:
    """Return each row's slope, intercept and the slope's standard error, given squared relative errors."""
    # A bin with no photons has a tiny variance, but its mean is no better known for that.
    weights = 1 / (errors * (variance + variance.mean(axis=1, keepdims=True) / 10) ** 2)
    total = weights.sum(axis=1)
    centre = (weights * offsets).sum(axis=1) / total
    centred = offsets - centre[:, None]
    leverage = (weights * centred**2).sum(axis=1)
    slope = (weights * centred * variance).sum(axis=1) / leverage
    intercept = (weights * variance).sum(axis=1) / total - slope * centre
    residuals = intercept[:, None] + slope[:, None] * offsets - variance
    misfit = (weights * residuals**2).sum(axis=1) / (offsets.shape[1] - 2)
    return slope, intercept, np.sqrt(np.maximum(misfit, 1) / leverage)
