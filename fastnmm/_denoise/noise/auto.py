"""Choosing for each signal the simplest model that its data does not clearly reject.

White noise is measured first. Two quick tests on the same cells then say whether another model is worth fitting.
"""

import math

import numpy as np

from fastnmm._denoise import records
from fastnmm._denoise.noise import bounds, correlated, flat, gaussian, poisson_gaussian, rings, sample, spectra, white
from fastnmm._denoise.noise.flat import Flat
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array

RICHER_MODELS = {poisson_gaussian.NAME: poisson_gaussian.MODEL, correlated.NAME: correlated.MODEL}

FEWEST_CELLS = 24  # side by side, to tell correlated noise from a scene
LEAST_FALL = 2.5  # of the spectrum from its middle to its top; white noise under texture has less
LEAST_LAST_FALL = 1.15  # the same for the last two rings of the small cells, which is the quick test
LEAST_KURTOSIS = 2.6  # normal noise has 3, and a steady tone 1.5 to 2.25
LEAST_EDGES = 3.0  # a frame that is all one texture has 1 to 1.5
LEAST_SHADING = 4.0  # and for this, 1 to 3
LEAST_CONFIDENCE = 0.15
SIGNIFICANT = 4.0  # standard errors


def _may_be_correlated(survey: Survey, evidence: white.Evidence) -> Array:
    """For each row: whether the power of the quiet cells is still falling at the top.

    In one dimension such noise cannot be told from a signal, and a noise sample that is white has settled the matter.
    """
    has_room = math.prod(survey.shape) >= FEWEST_CELLS * math.prod(flat.cell_shape(survey.shape))
    if survey.sample or dimensions(survey.shape) == 1 or not has_room:
        return np.zeros(survey.unit.size, bool)
    totals = np.einsum("rkn,rn->kr", evidence.cells.power[:, rings.HIGH :], evidence.level.quiet)
    return np.asarray(totals[0] > LEAST_LAST_FALL * totals[1])


def _may_grow(evidence: white.Evidence) -> Array:
    """For each row: whether the fine power of the cells that look white goes up with their mean."""
    cells = evidence.cells
    fine = rings.fine_power(cells)
    looks_white = cells.live & (rings.texture_power(cells) < 1.5 * fine)
    count = np.maximum(looks_white.sum(axis=1, keepdims=True), 1)
    logs = np.log(fine, out=np.zeros_like(fine), where=looks_white)
    logs -= logs.sum(axis=1, keepdims=True) / count
    logs *= looks_white
    means = cells.mean * looks_white
    means -= means.sum(axis=1, keepdims=True) / count
    means *= looks_white

    product = np.einsum("rn,rn->r", logs, means)
    spread = np.einsum("rn,rn->r", means, means)
    scatter = np.einsum("rn,rn->r", logs, logs)
    is_significant = product * np.sqrt(cells.independent * count[:, 0]) > SIGNIFICANT * np.sqrt(spread * scatter)
    return np.asarray(is_significant & (product * np.ptp(means, axis=1) > math.log(1.25) * spread))


def _is_correlated(found: Flat) -> bool:
    """Noise levels off at low frequencies and falls at high ones; a scene under white noise does the opposite."""
    lowest, low, middle, _, top = found.rings
    fall = middle / top
    if fall < LEAST_FALL or fall < 1.3 * lowest / middle:
        return False
    if min(lowest, low) < 0.6 * middle or found.kurtosis < LEAST_KURTOSIS:  # a tone or a grating
        return False
    # With no scene beyond it, what fills the frame may as well be a texture that is wanted.
    return found.edges > LEAST_EDGES or (correlated.is_plainly_noise(found) and found.shading > LEAST_SHADING)


def _as_correlated(survey: Survey, evidence: white.Evidence, rows: Array) -> Noise | None:
    """Most channels must agree."""
    found = correlated.find_flat(survey)
    measured = [channel for channel in found if channel]
    agreeing = sum(
        _is_correlated(channel) and not bounds.lacks(evidence.patches, evidence.periodograms[row], channel.spectrum)
        for row, channel in zip(rows, found, strict=True)
        if channel
    )
    if 2 * agreeing <= len(measured):
        return None
    share = float(np.median([correlated.confidence(row) for row in measured]))
    return correlated.from_flat(survey, found, share) if share >= LEAST_CONFIDENCE else None


def _as_poisson_gaussian(survey: Survey, evidence: white.Evidence, rows: Array, plain: Array) -> Noise | None:
    lines = [poisson_gaussian.find_line(evidence, row) for row in rows]
    is_clear = any(line.is_clear() for line in lines if line)
    return poisson_gaussian.from_lines(survey, lines, plain**2) if is_clear else None


def _sample_is_white(measured: sample.Sample) -> bool:
    """Whether no two neighbours are correlated, nor the low frequencies stronger than the rest, beyond chance."""
    error = 1 / math.sqrt(measured.size)
    deviations = measured.spectrum[measured.sigma > 0] - 1
    chance = 2 * math.prod(measured.spectrum.shape[1:]) * error**2
    excess = np.mean(deviations**2, axis=(1, 2, 3)) / chance - 1
    is_level = excess < 0.002 / chance + SIGNIFICANT * 2 / math.sqrt(math.prod(measured.spectrum.shape[1:]))
    return bool(
        is_level.all() and (np.abs(spectra.neighbour_correlation(measured.spectrum)) < 0.02 + SIGNIFICANT * error).all()
    )


def fit(survey: Survey) -> Noise:
    if survey.given is not None:
        return gaussian.fit(survey)
    if survey.sample:
        measured = sample.measure(survey.sample, survey.shape)
        if not _sample_is_white(measured):
            return correlated.from_sample(survey, measured)

    evidence = white.examine(survey.tiles, survey.shape)
    noise = gaussian.fit(survey) if survey.sample else gaussian.with_sigma(survey, np.sqrt(evidence.variance))
    may_grow = _in_any_channel(survey, _may_grow(evidence))
    may_be_correlated = _in_any_channel(survey, _may_be_correlated(survey, evidence))

    richer = {}
    for signal in np.flatnonzero(may_grow | may_be_correlated).tolist():
        alone = survey.of_signals(np.array([signal]))
        rows = survey.rows_of(np.array([signal]))
        found = _as_correlated(alone, evidence, rows) if may_be_correlated[signal] else None
        if found is None and may_grow[signal]:
            found = _as_poisson_gaussian(alone, evidence, rows, noise.sigma[signal])
        if found is not None:
            richer[signal] = found
    return _replaced(noise, np.array(list(richer), int), list(richer.values()))


def _in_any_channel(survey: Survey, by_row: Array) -> Array:
    return np.asarray(by_row.reshape(survey.unit.shape).any(axis=1))


def _replaced(noise: Noise, signals: Array, parts: list[Noise]) -> Noise:
    """The parts, one after another, take the place of those signals."""
    if not parts:
        return noise
    order = np.arange(len(noise.model))
    order[signals] = order.size + np.arange(signals.size)
    everything = [noise, *parts]
    return records.picked(records.joined(everything, [len(part.model) for part in everything]), order)


def fit_components(channels: Survey, noise: Noise, components: Survey, forward: Array) -> Noise:
    parts, numbers = [], []
    for name in np.unique(noise.model):
        signals = np.flatnonzero(noise.model == name)
        model = RICHER_MODELS.get(name, gaussian.MODEL)
        own = records.picked(noise, signals)
        parts.append(
            model.fit_components(channels.of_signals(signals), own, components.of_signals(signals), forward[signals])
        )
        numbers.append(signals)
    if len(parts) == 1:
        return parts[0]
    return records.picked(records.joined(parts, list(map(len, numbers))), np.argsort(np.concatenate(numbers)))


MODEL = NoiseModel(fit, fit_components, takes_sigma=True, takes_sample=True)
