"""Choosing for each signal the simplest model that its data does not clearly reject.

White noise is measured first. Quick tests on the same cells then say whether another model is worth fitting.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastnmm._denoise import records
from fastnmm._denoise.noise import correlated, gaussian, poisson_gaussian, sample, white
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.noise.white import Evidence
from fastnmm._engine.blocks import Array


class Rival(NamedTuple):
    """A model that may take the place of white noise."""

    model: NoiseModel
    is_suspected: Callable[[Survey, Evidence], Array]  # the quick test, for each row
    fit_if_clear: Callable[[Survey, Evidence], Noise | None]  # for one signal


# The first that is clear wins. Correlated noise comes first, since it may grow with brightness too.
RIVALS = {
    module.NAME: Rival(module.MODEL, module.is_suspected, module.fit_if_clear)
    for module in (correlated, poisson_gaussian)
}


def fit(survey: Survey) -> Noise:
    if survey.given is not None:
        return gaussian.fit(survey)
    measured = sample.measure(survey.sample, survey.shape) if survey.sample else None
    if measured and not measured.is_white():
        return correlated.from_sample(survey, measured)

    # A white sample is not the last word: a dark frame has none of the noise of the photons.
    evidence = white.examine(survey.tiles, survey.shape)
    sigma = np.tile(measured.sigma, survey.signals) if measured else np.sqrt(evidence.variance)
    found: dict[int, Noise] = {}
    for rival in RIVALS.values():
        suspects = rival.is_suspected(survey, evidence).reshape(survey.unit.shape).any(axis=1)
        for signal in set(np.flatnonzero(suspects).tolist()) - set(found):
            alone = np.array([signal])
            noise = rival.fit_if_clear(survey.of_signals(alone), evidence.rows(survey.rows_of(alone)))
            if noise is not None:
                found[signal] = noise

    if not found:
        return gaussian.with_sigma(survey, sigma)
    order = np.arange(survey.signals)
    order[list(found)] = survey.signals + np.arange(len(found))
    return _picked([gaussian.with_sigma(survey, sigma), *found.values()], order)


def fit_components(channels: Survey, noise: Noise, components: Survey, forward: Array) -> Noise:
    """The signals of each model are fitted together."""
    parts = []
    numbers = []
    for name in np.unique(noise.model):
        signals = np.flatnonzero(noise.model == name)
        model = RIVALS[name].model if name in RIVALS else gaussian.MODEL
        own = records.picked(noise, signals)
        parts.append(
            model.fit_components(channels.of_signals(signals), own, components.of_signals(signals), forward[signals])
        )
        numbers.append(signals)
    return parts[0] if len(parts) == 1 else _picked(parts, np.argsort(np.concatenate(numbers)))


def _picked(parts: list[Noise], signals: Array) -> Noise:
    """The signals are numbered through all the parts."""
    return records.picked(records.joined(parts, [len(part.model) for part in parts]), signals)


MODEL = NoiseModel(fit, fit_components, takes_sigma=True, takes_sample=True)
