"""Noise that shows as a plateau in the spectrum along an axis: white noise, perhaps behind a low-pass filter.

A signal only adds power. So a plateau is an octave or more of the quiet frames' spectrum that is nearly level, and
that ends at a cliff or at the highest frequency. The constants were chosen on the corpus that the scores are fitted on.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.noise import cells, flat
from fastnmm._denoise.noise.model import Survey
from fastnmm._denoise.statistics import quantile, ramp
from fastnmm._kernels.cpu.wavelet import texture
from fastnmm._kernels.cpu.wavelet.noise import Basis
from fastnmm._types import Array

FRAMES = 48  # side by side in a signal of one axis, so that some fall between its features
MOST_FREQUENCIES = 128  # of its frames. A picture's have as few as its flat cells.
QUIET = 0.2  # the quantile of each frequency's power over the frames
ENDS = 0.93 ** np.arange(23)  # of the bands that are tried, as shares of the highest frequency
WIDTHS = 2, 3, 5, 8, 16  # of those bands, as ratios of frequency
NARROWEST = 6  # frequencies, which one tone cannot fill
# From none to a clear one: the fall of the log of the power. A signal hides part of it; zero-filling leaves nothing.
CLIFF = (0.6, 1.2), (1.0, 1.6)
STEEPEST = 1.7  # fall of log power with log frequency: a walk has 2, and noise with a correlation of a half 1.3


class Bands(NamedTuple):
    """The bands that may be a plateau. Each matrix is (frequencies, bands), and weighs the logs of the power."""

    mean: Array
    slope: Array  # of the line that is fitted to the band
    start: Array  # that line at the band's lowest frequency
    level: Array  # and where it gives the level of the noise
    drop: Array  # how far the power has fallen under that line just beyond the band
    at_top: Array  # (bands,): whether it ends at the highest frequency


@functools.lru_cache(16)
def _bands(count: int) -> Bands:
    frequency = np.arange(count)[:, None]

    def mean_over(first: Array, stop: Array) -> Array:
        is_inside = (frequency >= first) & (frequency < stop)
        return np.asarray(is_inside / is_inside.sum(axis=0))

    ends = {(round(end * count / width), round(end * count)) for end, width in itertools.product(ENDS, WIDTHS)}
    first, stop = np.array([(first, stop) for first, stop in sorted(ends) if 2 <= first <= stop - NARROWEST]).T
    mean = mean_over(first, stop)
    # A sampled signal's spectrum levels off towards the highest frequency, as this sine does.
    logs = -np.log(np.sin(np.pi / 2 * np.maximum(frequency, 1) / count))
    offsets = logs - np.sum(mean * logs, axis=0)
    slope = mean * offsets / np.sum(mean * offsets**2, axis=0)
    start, shoulder = (mean + slope * offsets[at, np.arange(at.size)] for at in (first, stop * 17 // 20))
    # The tilt of a narrow band may be a walk's, so its level is read nearer its middle.
    level = np.where(stop == count, start + (mean - start) * 2 * first / stop, shoulder)
    beyond = np.minimum(stop * 21 // 20 + 2, count - 1 - count // 16)
    drop = mean_over(stop * 7 // 8, stop) - mean_over(beyond, beyond + 1 + stop // 16)
    return Bands(mean, slope, start, level, drop - slope * np.sum(drop * logs, axis=0), stop == count)


@functools.lru_cache(16)
def _waves(count: int, axis: int) -> Basis:
    """Return two waves for each frequency of a frame, a quarter of a cycle apart, under a Hann window."""
    angles = np.pi * (np.arange(2 * count) + 0.5) / (2 * count)
    frequency, turn = np.divmod(np.arange(2 * count), 2)
    waves = np.cos(2 * np.outer(frequency, angles) + np.pi * (turn[:, None] + 0.5) / 2) * np.sin(angles) ** 2
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    return cells.basis_of([waves if other == axis else np.ones((1, 1)) for other in range(3)], frequency, count)


class Spectrum(NamedTuple):
    """What the quiet frames along an axis show of each row. The figures that are single numbers are columns."""

    logs: Array  # of the power at each frequency, without narrow peaks
    error: Array  # their standard error
    evenness: Array  # from 0 to 1 for each band: how well it agrees with noise, whatever its slope
    variance: Array  # of the whole signal
    bursts: Array  # the variance of a loud frame over that of a quiet one

    def under(self, levels: Array) -> Array:
        """Return (rows, bands, frequencies): the power, held under each band's log level."""
        return np.asarray(np.exp(np.minimum(self.logs[:, None], levels[..., None])))

    def margin(self, weights: Array) -> Array:
        """Return two standard errors of a weighted sum of the logs."""
        return np.asarray(2 * self.error * np.linalg.norm(weights, axis=0))


def _measure(survey: Survey, axis: int, count: int) -> Spectrum:
    from scipy import ndimage

    frames = cells.measure(survey.tiles, _waves(count, axis), flat.MOST_SAMPLES // survey.ndim, most_overlap=3)
    usable = texture.usable(frames)
    power = np.where(usable[:, None], frames.power, np.nan)
    raw, low, high = (np.log(quantile(power, share) / -np.log(1 - share)) for share in (QUIET, 0.15, 0.5))
    raw[:, :2] = raw[:, 2:3]  # these hold the frame's mean and slope
    logs = ndimage.median_filter(np.nan_to_num(raw), (1, max(count // 8, 3) | 1), mode="nearest").astype(float)
    error = 1.6 / np.sqrt(usable.sum(axis=1, keepdims=True) * frames.independent)
    loudness = np.where(usable, frames.variance, np.nan)
    false_floor = quantile(2 * frames.missing * loudness, QUIET)[:, None]  # what fills a gap misses by up to the swing

    mean = _bands(count).mean
    evenness = (
        ramp((logs - np.minimum.accumulate(logs, axis=1)) @ mean - error, 0.2, 0.1)  # nothing lies beneath noise
        * ramp(np.maximum(logs - raw, 0) @ mean, 0.25, 0.12)  # it has no dips, as there are between tones
        * ramp((high - low) @ mean, 0.35, 0.15)  # it is alike from frame to frame
        * ramp(error, 0.4, 0.33)  # a few frames may look so by chance
        * ramp(false_floor / np.exp(logs @ mean), 0.5, 0.25)
    )
    weights = usable / usable.sum(axis=1, keepdims=True)
    offsets = frames.mean - np.vecdot(frames.mean, weights)[:, None]
    variance = np.vecdot(offsets**2 + frames.variance, weights)
    bursts = quantile(loudness, 0.8) / quantile(loudness, QUIET)
    return Spectrum(logs, error, evenness, variance[:, None], bursts[:, None])


def _plateau(spectrum: Spectrum, most_white: Array, ndim: int) -> tuple[Array, Array, Array]:
    """Return each row's most powerful plateau, a bolder reading of it, and the trust in it from 0 to 1."""
    bands = _bands(spectrum.logs.shape[1])
    slope = np.abs(spectrum.logs @ bands.slope)
    from_start = spectrum.under(spectrum.logs @ bands.start)
    contrast = spectrum.variance / from_start.mean(axis=2)

    # A plateau at the top may slope more under a louder signal. It is white there, so the bounds on white noise hold.
    steepest = np.minimum(0.6 + 0.33 * np.log(contrast), STEEPEST)
    doubt = np.where(bands.at_top, slope + spectrum.margin(bands.slope), np.inf)
    at_top = ramp(doubt - steepest, 0, -0.3) * (doubt == doubt.min(axis=1, keepdims=True))
    at_top *= ramp(from_start.min(axis=2) / most_white[:, None], 2, 1.3)
    # A cliff is evidence in itself. Signal may tilt the band before it, so its level is read near the edge.
    at_cliff = ramp(spectrum.logs @ bands.drop - spectrum.margin(bands.drop), *CLIFF[ndim > 1])
    # Fine texture in a picture is often nearly level too, unless the picture is far louder.
    steepest = np.minimum(0.5 + 0.7 * np.log(contrast), 2.4) if ndim > 1 else 2.4
    at_cliff *= ramp(slope + spectrum.margin(bands.slope) / 2 - steepest, 0, -0.6)
    # With nothing above it, a plateau may as well be a steady signal.
    trust = np.where(bands.at_top, at_top * (ndim == 1), at_cliff) * spectrum.evenness * ramp(contrast, 1.5, 2)

    spectra = spectrum.under(spectrum.logs @ bands.level)
    best = np.arange(len(trust)), np.argmax(trust**4 * spectra.mean(axis=2), axis=1)
    return spectra[best], from_start[best], trust[best]


def _frequencies(survey: Survey) -> int:
    return min(max(max(survey.shape) // (2 * FRAMES), flat.SIDE), MOST_FREQUENCIES) if survey.ndim == 1 else flat.SIDE


def find(survey: Survey, most_white: Array) -> tuple[Array, Array]:
    """Return each row's spectrum of noise at the frequencies of a cell, and the trust in it from 0 to 1.

    In a picture or a volume only a cliff counts. Along an axis that shows none the noise is taken to be white, so
    the least power there bounds it.
    """
    count, rows = _frequencies(survey), survey.unit.size
    room = np.min([tile.values.shape[1:] for tile in survey.tiles], axis=0)
    shape = np.ones((rows, *np.minimum(survey.shape, count)))
    variance, trust = np.full(rows, np.inf), np.zeros(rows)
    for axis in np.flatnonzero(room >= 2 * count).tolist():
        measured = _measure(survey, axis, count)
        spectrum, _, own = _plateau(measured, most_white, survey.ndim)
        own *= ramp(own, 0.1, 0.3)  # even a little of a loud signal is too much to remove
        spectrum = np.where(own[:, None] > 0, spectrum, spectrum.min(axis=1, keepdims=True))
        shape *= np.moveaxis((spectrum / spectrum.mean(axis=1, keepdims=True))[:, None, None], 3, 1 + axis)
        np.minimum(variance, spectrum.mean(axis=1), out=variance, where=np.isfinite(measured.error[:, 0]))
        trust = np.maximum(trust, own)
    return shape * np.where(trust > 0, variance, 0).reshape(-1, 1, 1, 1), trust


def if_told(survey: Survey, most_white: Array) -> Array:
    """Return the spectrum of each row of one axis that is known to have correlated noise.

    It is all that the pauses hold. Without pauses, it is the plateau, or failing that the most level band.
    """
    count = _frequencies(survey)
    if survey.shape[2] < 2 * count:
        return np.zeros((survey.unit.size, 1, 1, count))
    spectrum, bands = _measure(survey, 2, count), _bands(count)
    slope = np.abs(spectrum.logs @ bands.slope)
    best = np.arange(len(slope)), np.argmin(slope + spectrum.margin(bands.slope), axis=1)
    steady = spectrum.under(spectrum.logs @ bands.start)[best] * ramp(slope[best], 2, STEEPEST)[:, None]
    _, found, trust = _plateau(spectrum, most_white, 1)
    steady += ramp(trust, 0, 0.3)[:, None] * (found - steady)
    pauses = ramp(spectrum.bursts, 3, 6)
    return np.asarray((steady + pauses * (np.exp(spectrum.logs) - steady)) * np.isfinite(spectrum.error))[:, None, None]
