"""White noise whose variance is gain × mean + a constant: amplified photons, and the noise of reading them."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.noise import bounds, gaussian, rings, white
from fastnmm._denoise.noise.cells import Cells, quantile
from fastnmm._denoise.noise.counts import Counts
from fastnmm._denoise.noise.curves import Curves
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._engine.blocks import Array
from fastnmm._kernels.cpu.wavelet.noise import log_trend

NAME = "poisson-gaussian"

# The share of the cells that are darker than each bin's end. The bright end is rare, but holds most of the noise.
BIN_ENDS = np.array([0.1, 0.2, 0.35, 0.5, 0.65, 0.78, 0.87, 0.93, 0.965, 0.985])
FEWEST_CELLS = 4  # in a bin
FEWEST_BINS = 3
MOST_TEXTURE = 3.0  # a bin's coarse power over its fine, beyond which the fine is not all noise either
USUAL_TEXTURE = 1.7  # and beyond which, in most bins, the data is a rough signal rather than white noise
LEAK = 0.25  # of the coarse texture, into the fine power
LINE_ERROR = 0.05  # how far real detectors stray from a line
SIGNIFICANT = 5.0  # standard errors
LEAST_SWING = 1.5  # of the variance from dark to bright; a smaller one changes the result little
FEWEST_PHOTONS = 0.5  # in a bright sample; with fewer, a photon cannot be told from a spike of the signal
MANY_PHOTONS = 4.0  # the same where no scene shows, since evenly scattered spikes also make bright cells rough
LEAST_SHADING = 8.0  # for a scene to show; such spikes give 1, and up to 5 under correlated noise
SPARSE = 0.5  # photons in a dark sample, under which runs of equal values are ordinary
TELLING = 0.05  # photons in a sample, under which chance decides what a patch's spectrum is
LEAST_FITTED_SWING = 1.05  # a line that is flatter, or falls, is taken as level

# The quick test.
LOOKS_WHITE = 1.5  # a cell's coarse power over its fine, at most
SUSPICIOUS_SWING = 1.25
SUSPICIOUS = 4.0  # standard errors


class Lines(NamedTuple):
    """For each row: variance = typical + gain × (mean − brightness)."""

    gain: Array
    brightness: Array  # the mean of the data
    typical: Array


class Line(NamedTuple):
    """The same for one row, with what is needed to judge it."""

    gain: float
    brightness: float
    typical: float
    gain_error: float
    darkest: float  # the variances at the ends of the range that it was fitted on
    brightest: float
    shading: float  # the variance of the cells' means, over what their texture would give them

    def is_clear(self) -> bool:
        """Whether the data rejects a constant variance in its favour."""
        return (
            self.gain > SIGNIFICANT * self.gain_error
            and self.brightest > LEAST_SWING * self.darkest
            and self.brightest > (FEWEST_PHOTONS if self.shading > LEAST_SHADING else MANY_PHOTONS) * self.gain**2
        )


def _bins(cells: Cells) -> Array:
    """(bins, cells): which of one row's cells have each range of brightness."""
    usable = cells.live[0] & (cells.greatest[0] < cells.greatest[0, cells.live[0]].max())  # those may be clipped
    order = np.flatnonzero(usable)[np.argsort(cells.mean[0, usable], kind="stable")]
    members = np.zeros((BIN_ENDS.size + 1, usable.size), bool)
    start = 0
    for number, end in enumerate([*np.round(BIN_ENDS * order.size).astype(int), order.size]):
        if end - start >= FEWEST_CELLS and not 0 < order.size - end < FEWEST_CELLS:
            members[number, order[start:end]] = True
            start = end
    return members[members.any(axis=1)]


def _regress(cells: Cells) -> Line | None:
    """Regress the level of the quiet cells on their mean, over bins of brightness. None if too few bins are white."""
    if not cells.live.any():
        return None
    members = _bins(cells)
    level = rings.quiet_level(cells, members)
    is_white = (level.variance > 0) & (level.texture < MOST_TEXTURE * level.variance)
    if is_white.sum() < FEWEST_BINS or np.median(level.texture[is_white] / level.variance[is_white]) > USUAL_TEXTURE:
        return None
    level = level.rows(is_white)
    means = (level.quiet * cells.mean).sum(axis=1) / level.quiet.sum(axis=1)
    brightness = float(cells.mean[cells.live].mean())
    offsets = means - brightness

    # Texture leaks into the fine power, so a bin counts for less the more it has.
    leak = LEAK * np.maximum(level.texture / level.variance - 1, 0)
    relative_errors = np.sqrt(level.error**2 + LINE_ERROR**2 + leak**2)
    weights = 1 / (relative_errors * level.variance) ** 2
    centre = np.average(offsets, weights=weights)
    leverage = np.sum(weights * (offsets - centre) ** 2)
    if not leverage > 0:
        return None
    gain = np.sum(weights * (offsets - centre) * level.variance) / leverage
    typical = np.average(level.variance, weights=weights) - gain * centre

    fitted = typical + gain * offsets
    misfit = np.sum(weights * (fitted - level.variance) ** 2) / (offsets.size - 2)
    gain_error = np.sqrt(max(misfit, 1) / leverage)
    return Line(gain, brightness, typical, gain_error, max(fitted[0], 0), fitted[-1], _shading(cells))


def _shading(cells: Cells) -> float:
    texture = cells.power[0, rings.LOW, cells.live[0]].mean()
    return float(cells.mean[cells.live].var() * cells.basis.groups.size / max(texture, 1e-100))


def _find_line(evidence: white.Evidence) -> Line | None:
    """For one row. None too if the spectrum is far emptier than such noise would leave it, as under a swelling tone."""
    line = None if evidence.is_hidden[0] else _regress(evidence.cells)
    if line is None or not line.typical > 0 or not line.brightest > LEAST_FITTED_SWING * line.darkest:
        return None
    expected = line.typical + line.gain * (evidence.patches.brightness() - line.brightness)
    relative = evidence.periodograms / np.where(expected > TELLING * line.gain**2, expected, np.nan)[..., None, None]
    return None if bounds.by_frequency(evidence.patches, relative, 1.0).refutes(1.0)[0] else line


def _find_lines(evidence: white.Evidence) -> list[Line | None]:
    return [_find_line(evidence.rows(slice(row, row + 1))) for row in range(len(evidence.variance))]


def _from_lines(survey: Survey, evidence: white.Evidence, found: list[Line | None]) -> Noise:
    """A row with no line has white noise."""
    steady = gaussian.with_sigma(survey, np.sqrt(evidence.variance)).sigma.ravel() ** 2
    lines = Lines(gain=np.zeros(len(found)), brightness=np.zeros(len(found)), typical=steady)
    is_sparse = np.zeros(len(found), bool)
    for row, line in enumerate(found):
        if line:
            lines.gain[row] = line.gain
            lines.brightness[row] = line.brightness
            lines.typical[row] = line.typical
            is_sparse[row] = line.darkest < SPARSE * line.gain**2
    keeps_patches = np.asarray(is_sparse.reshape(survey.unit.shape).any(axis=1))
    return dataclasses.replace(with_lines(survey, lines, is_raw=False), keeps_patches=keeps_patches)


def with_lines(survey: Survey, lines: Lines, is_raw: bool) -> Noise:
    """The lines become g, or for a method that cannot use one, Anscombe's transform."""
    gain, brightness, typical = (field.reshape(survey.unit.shape) for field in lines)
    constant = typical - gain * brightness
    noise = dataclasses.replace(Noise.white(survey, NAME, np.sqrt(typical)), gain=gain, constant=constant)
    zeros = np.zeros_like(gain)
    raw = np.full(gain.shape, is_raw)
    if survey.takes_local_variance:
        slope = np.divide(gain, typical, out=zeros.copy(), where=gain > 0)
        curves = Curves(origin=brightness, rise=zeros, slope=slope)
        return dataclasses.replace(noise, local=curves, stabiliser=Counts(photon=zeros, zero=zeros, is_raw=raw))
    counts = Counts(photon=gain, zero=np.divide(-constant, gain, out=zeros, where=gain > 0), is_raw=raw)
    return dataclasses.replace(noise, stabiliser=counts, scale=np.where(gain > 0, 1.0, noise.scale))


def is_suspected(survey: Survey, evidence: white.Evidence) -> Array:
    """For each row: whether the log of the fine power goes up with the mean, in the cells that look white."""
    cells = evidence.cells
    fine = rings.fine_power(cells)
    looks_white = cells.live & (rings.texture_power(cells) < LOOKS_WHITE * fine)
    suspected = np.empty(len(fine), bool)
    for row, chosen in enumerate(looks_white):
        correlation, rise = log_trend(cells.mean[row], fine[row], chosen)
        score = correlation * math.sqrt(cells.independent * np.count_nonzero(chosen))
        suspected[row] = score > SUSPICIOUS and rise > math.log(SUSPICIOUS_SWING)
    return suspected


def fit_if_clear(survey: Survey, evidence: white.Evidence) -> Noise | None:
    """One clear channel is enough, since they share a detector."""
    found = _find_lines(evidence)
    return _from_lines(survey, evidence, found) if any(line.is_clear() for line in found if line) else None


def fit(survey: Survey) -> Noise:
    evidence = white.examine(survey.tiles, survey.shape)
    return _from_lines(survey, evidence, _find_lines(evidence))


def fit_components(channels: Survey, noise: Noise, components: Survey, forward: Array) -> Noise:
    """A component's variance is the sum of its channels', unless they share noise, as grey saved in colour does."""
    shares = (forward * noise.scale[:, None]) ** 2  # (signals, components, channels), each adding up to 1 or 0
    own = rings.measure_cells(components.tiles, components.shape)
    parts = rings.fine_power(rings.measure_cells(channels.tiles, channels.shape)).reshape(*noise.scale.shape, -1)
    expected = np.einsum("skc,scn->skn", forward**2, parts).reshape(own.live.shape)
    usable = own.live & (expected > 0)
    ratios = np.divide(rings.fine_power(own), expected, out=np.zeros_like(expected), where=usable)
    variance = np.nan_to_num(quantile(ratios, usable, 0.5), posinf=0).reshape(noise.scale.shape)
    is_real = shares.any(axis=2)
    is_shared = (is_real & (variance < gaussian.CLEARLY_LESS**2)).any(axis=1, keepdims=True)
    found = gaussian.of_components(components, np.sqrt(np.where(is_shared, variance, is_real)))
    if not isinstance(noise.local, Curves):
        return found

    guide = shares * noise.local.slope[:, None]
    origin = np.einsum("skc,sc->sk", guide, noise.local.origin)
    curves = Curves(origin=origin, rise=np.zeros_like(origin), slope=guide.any(axis=2).astype(float), guide=guide)
    return dataclasses.replace(found, local=curves)


MODEL = NoiseModel(fit, fit_components)
