"""Noise with a level for each band, which may also vary with brightness: that of cameras, of resampling, of a room.

Without a sample its spectrum comes from the flattest cells, and the danger is to take texture for it. What tells them
apart is that noise levels off at low frequencies and falls at high ones, while a scene does the opposite.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise import records
from fastnmm._denoise.noise import bounds, flat, gaussian, lines, rings, sample, slopes, spectra
from fastnmm._denoise.noise.curves import KNOTS, Curves
from fastnmm._denoise.noise.flat import Flat
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.noise.white import Evidence
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

NAME = "correlated"

# What "auto" asks for. A rise is the flat cells' lowest ring over their middle one; a fall, the middle over the top.
FEWEST_CELLS = 24  # side by side: fewer say too little of the low frequencies
SHORTEST_SIGNAL = 2048  # the same in one dimension
MANY_CELLS = 200  # with fewer, a power law may look like plain noise by chance
LEAST_LAST_STEP = 1.15  # between the last two rings of the small cells, which is the quick test
LEAST_FALL = 2.5  # white noise under texture has less, and demosaicing leaves 3 to 6
MILD_FALL = 1.5  # that of neighbours correlated by about 0.15
MILD_KURTOSIS = 4.0  # with a little of the scene in the flat cells
FALL_OVER_RISE = 1.3  # a scene under white noise rises more than it falls
STEEP_FALL = 8.0  # which no white noise allows, whatever the rise
LEAST_RISE = 0.6  # a spectrum with a hole at low frequencies is a tone's or a chirp's
LEAST_KURTOSIS = 2.6  # normal noise has 3, and a steady tone 1.5 to 2.25
MOST_PEAKS = 2.5  # JPEG's blocks give under 2 of `Flat.peaks`; more is a pattern that fills even the flat cells
LEAST_EDGES = 3.0  # a frame that is all one texture has 1 to 1.5 of `Flat.edges`
LEAST_SHADING = 4.0  # and 1 to 3 of `Flat.shading`
STRONG_SHADING = 50.0  # even pink noise has less
BARELY_WHITE = 0.7  # of the fine power, that passed for white noise
LEAST_CONFIDENCE = 0.16  # under it the flat cells are mostly texture

# Flat cells are plainly noise if they are as normal, and level off as soon, as blurred white noise.
NORMAL_KURTOSIS = 3.25
MOST_EXCESS = 1.6  # of the lowest ring over a Gaussian curve through the next two; a power law has 1.7 or more
STEEP_RISE = 10.0  # beyond it, a field that is smooth and free of noise has little more excess than that
MOST_EXCESS_IF_STEEP = 1.35

# How much is removed, as a factor on the flat cells' power.
SURE_STRENGTH = 1.15  # the measurement errs low wherever it doubts, and SURE suffers more from too low than too high
GATE_STRENGTH = 0.75  # this puts the fixed gate's knee at 6: true levels would want 4, but flat places understate them
CONFIDENCE_IF_TOLD = 0.4  # at least, where the user has named this model
USUAL_RISE = 4.5  # a steeper one has texture in it, and the strength falls with its square
# Flat cells that are far from normal have texture in them too. That matters unless the scene's edges tower over them.
USUAL_KURTOSIS = 3.75
EDGES_FOR_KURTOSIS = 20.0

# The steepest fall that an image is treated as having.
GATE_FALL = 1.5  # cameras and JPEG wipe fine noise from flat places, but leave it beside edges
SURE_FALL = 4.0  # with less fine noise assumed, SURE sharpens its rare peaks into specks


class Treatment(NamedTuple):
    """The same for all of a signal's channels, and for its components."""

    trusted: bool
    strength: float


def from_sample(survey: Survey, measured: sample.Sample) -> Noise:
    noise = gaussian.with_sigma(survey, np.tile(measured.sigma, survey.signals))
    return dataclasses.replace(
        noise,
        model=np.full(survey.signals, NAME),
        spectrum=np.broadcast_to(measured.spectrum, (survey.signals, *measured.spectrum.shape)),
        correlation=np.tile(spectra.neighbour_correlation(measured.spectrum), (survey.signals, 1)),
    )


def _find_flat(survey: Survey, guide: int | None = None) -> list[Flat | None]:
    """For each channel of one signal. A cell's brightness is its own mean, or that of the channel `guide`."""
    cells = flat.measure(survey.tiles, survey.shape)
    may_vary = survey.takes_local_variance and dimensions(survey.shape) > 1
    found: list[Flat | None] = []
    for channel, clear in enumerate(cells.clear):
        brightness = cells.mean[channel if guide is None else guide, clear]
        power = cells.power[channel].compress(clear, axis=1)
        found.append(flat.fit(power, brightness, cells.basis.shape, may_vary) if clear.any() else None)
    return found


def _levels_off(found: Flat) -> bool:
    # The log of a Gaussian curve falls with the frequency squared, so a third as far from the lowest ring to the next.
    extrapolated = found.rings.low * (found.rings.low / found.rings.middle) ** (1 / 3)
    most = MOST_EXCESS_IF_STEEP if found.rise > STEEP_RISE else MOST_EXCESS
    return bool(found.rings.lowest < most * extrapolated)


def _is_plainly_noise(found: Flat) -> bool:
    return found.kurtosis < NORMAL_KURTOSIS and _levels_off(found)


def _is_pattern(found: Flat) -> bool:
    """A tone, a chirp, a grating or stripes."""
    has_hole = min(found.rise, found.rings.low / found.rings.middle) < LEAST_RISE
    return has_hole or found.kurtosis < LEAST_KURTOSIS or found.peaks > MOST_PEAKS


def _looks_like_a_cameras(found: Flat, shape: Shape) -> bool:
    is_plain = _is_plainly_noise(found) and _cell_count(shape) >= MANY_CELLS
    is_concave = found.fall > max(LEAST_FALL, min(FALL_OVER_RISE * found.rise, STEEP_FALL))
    # With no scene beyond it, what fills the frame may as well be a texture that is wanted.
    is_shaded = found.shading > LEAST_SHADING * (1 if is_plain else max(found.rise, 1))
    # Rough terrain is shaded too. Blurred noise falls by about the cube of its rise, and terrain by under the square.
    has_scene = found.edges > LEAST_EDGES or (is_shaded and found.fall > found.rise**2)
    is_mostly_noise = is_plain or _confidence(found) > LEAST_CONFIDENCE
    return dimensions(shape) > 1 and is_concave and is_mostly_noise and has_scene


def _looks_mildly_filtered(found: Flat) -> bool:
    """As a scanner's or a converter's noise does. Its spectrum need not fall far, so the scene must be unmistakable."""
    is_mild = found.fall > MILD_FALL and found.rise < USUAL_RISE and found.kurtosis < MILD_KURTOSIS
    return is_mild and _levels_off(found) and found.shading > STRONG_SHADING


def _cell_count(shape: Shape) -> float:
    return math.prod(shape) / math.prod(flat.cell_shape(shape))


def _confidence(found: Flat) -> float:
    """From 0 to 1: how little of the flat cells' power seems to be texture."""
    by_rise = USUAL_RISE / found.rise
    by_edges = found.edges / max(EDGES_FOR_KURTOSIS * (found.kurtosis - USUAL_KURTOSIS), 1e-9)
    return min(by_rise, by_edges, 1) ** 2


def _treatment(found: Sequence[Flat | None], shape: Shape, least_confidence: float = 0) -> Treatment:
    """SURE needs normal noise of a well known spectrum. The colour differences of a camera never have that."""
    measured = [channel for channel in found if channel]
    if dimensions(shape) == 1:  # where flat cells are pauses, and noise may rise as steeply as it likes
        is_normal = all(channel.kurtosis < USUAL_KURTOSIS for channel in measured)
        return Treatment(trusted=is_normal, strength=SURE_STRENGTH if is_normal else GATE_STRENGTH)
    if len(found) == 1 and all(map(_is_plainly_noise, measured)):
        return Treatment(trusted=True, strength=SURE_STRENGTH)
    confidences = [1.0 if _is_plainly_noise(channel) else _confidence(channel) for channel in measured]
    return Treatment(trusted=False, strength=GATE_STRENGTH * max(float(np.median(confidences or 1)), least_confidence))


def _from_flat(survey: Survey, found: Sequence[Flat | None], treatment: Treatment, guide: Array | None = None) -> Noise:
    """For one signal. A channel with no flat cells is left as it is."""
    measured = np.zeros((survey.channels, *flat.cell_shape(survey.shape)))
    assumed = np.zeros_like(measured)
    brightness = np.zeros((1, survey.channels, KNOTS))
    levels = np.ones_like(brightness)
    fall = SURE_FALL if treatment.trusted else GATE_FALL
    if dimensions(survey.shape) != 2:
        fall = math.inf
    for number, channel in enumerate(found):
        if channel:
            measured[number] = channel.spectrum
            assumed[number] = np.maximum(channel.spectrum, channel.rings.middle / fall)
            brightness[0, number] = channel.brightness
            levels[0, number] = channel.levels

    variance = spectra.variance(measured)
    noise = gaussian.with_sigma(survey, np.sqrt(variance))
    return dataclasses.replace(
        noise,
        model=np.array([NAME]),
        scale=noise.sigma * math.sqrt(treatment.strength),
        trusted=np.array([treatment.trusted]),
        spectrum=assumed[None] / np.where(variance > 0, variance, 1)[:, None, None, None],
        local=Curves.through(brightness, levels, guide),
        correlation=spectra.neighbour_correlation(measured)[None],
    )


def _is_barely_white(evidence: Evidence) -> Array:
    """For each row: whether the spectrum slopes so much that the white model would leave much of the fine power."""
    return np.asarray(slopes.is_sloping(evidence.level) & (evidence.variance < BARELY_WHITE * evidence.level.variance))


def is_suspected(survey: Survey, evidence: Evidence) -> Array:
    """For each row: whether the power of the quiet cells falls. A noise sample that is white has settled the matter."""
    if survey.sample or _cell_count(survey.shape) < FEWEST_CELLS:
        return np.zeros(survey.unit.size, bool)
    if dimensions(survey.shape) == 1:
        return _is_barely_white(evidence) & (max(survey.shape) >= SHORTEST_SIGNAL)
    high, top = np.einsum("rkn,rn->kr", evidence.cells.power[:, rings.HIGH :], evidence.level.quiet)
    is_steep = evidence.level.texture > LEAST_FALL * evidence.level.variance
    return np.asarray((high > LEAST_LAST_STEP * top) | is_steep | _is_barely_white(evidence))


def _is_steps(found: Flat, evidence: Evidence) -> bool:
    """Whether many neighbours in one row differ far less than this noise would have them, even where it is faintest."""
    spectrum = found.spectrum[None]
    unshared = spectra.variance(spectrum) * (1 - spectra.neighbour_correlation(spectrum))
    least = unshared * found.levels.min() / lines.FAR_LESS
    return bool(bounds.by_neighbours(evidence.patches, least)[0].refutes(least)[0])


def _is_clear(found: Flat, evidence: Evidence, shape: Shape) -> bool:
    """For one row."""
    if not (_looks_like_a_cameras(found, shape) or (_is_barely_white(evidence)[0] and _looks_mildly_filtered(found))):
        return False
    is_lines = lines.explain(evidence.patches, evidence.periodograms[0], found.spectrum)
    return not (_is_pattern(found) or is_lines or _is_steps(found, evidence))


def fit_if_clear(survey: Survey, evidence: Evidence) -> Noise | None:
    """Most of the signal's channels must agree."""
    found = _find_flat(survey)
    votes = [
        _is_clear(channel, evidence.rows(slice(row, row + 1)), survey.shape)
        for row, channel in enumerate(found)
        if channel
    ]
    return _from_flat(survey, found, _treatment(found, survey.shape)) if 2 * sum(votes) > len(votes) else None


def fit(survey: Survey) -> Noise:
    if survey.sample:
        return from_sample(survey, sample.measure(survey.sample, survey.shape))
    each = []
    for signal in np.arange(survey.signals)[:, None]:
        alone = survey.of_signals(signal)
        found = _find_flat(alone)
        each.append(_from_flat(alone, found, _treatment(found, survey.shape, CONFIDENCE_IF_TOLD)))
    return records.joined(each, [1] * survey.signals)


def _components_of_signal(noise: Noise, components: Survey, forward: Array) -> Noise:
    """Every component's noise follows the brightness of the strongest, which is the last."""
    found = _find_flat(components, guide=-1)
    found = [each if each and each.spectrum.mean() > gaussian.ROUNDING**2 else None for each in found]
    strength = (noise.scale.max() / noise.sigma.max()) ** 2 if noise.sigma.any() else 1
    treatment = Treatment(bool(noise.trusted[0]), strength)
    return _from_flat(components, found, treatment, guide=np.broadcast_to(forward[:, -1:], forward.shape))


def fit_components(channels: Survey, noise: Noise, components: Survey, forward: Array) -> Noise:
    if components.sample:
        found = fit(components)
        sigma = np.where(found.sigma < gaussian.ROUNDING, 0, found.sigma)
        return dataclasses.replace(found, sigma=sigma, scale=sigma)
    each = [
        _components_of_signal(records.picked(noise, signal), components.of_signals(signal), forward[signal])
        for signal in np.arange(components.signals)[:, None]
    ]
    return records.joined(each, [1] * components.signals)


MODEL = NoiseModel(fit, fit_components, takes_sample=True)
