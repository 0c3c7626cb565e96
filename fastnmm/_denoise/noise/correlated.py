"""Noise with a level for each band, which may also vary with brightness: that of cameras, of resampling, of a room."""

import dataclasses

import numpy as np

from fastnmm._denoise import records
from fastnmm._denoise.noise import flat, gaussian, sample, spectra
from fastnmm._denoise.noise.curves import KNOTS, Curves
from fastnmm._denoise.noise.flat import Flat
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array

NAME = "correlated"
PLAUSIBLE_RISE = 4.5  # of a camera's spectrum from the middle ring to the lowest
NORMAL_KURTOSIS = 3.25


def from_sample(survey: Survey, measured: sample.Sample) -> Noise:
    noise = gaussian.with_sigma(survey, np.tile(measured.sigma, survey.signals))
    spectrum = np.broadcast_to(measured.spectrum, (survey.signals, *measured.spectrum.shape))
    return dataclasses.replace(noise, model=np.full(survey.signals, NAME), spectrum=spectrum)


def find_flat(survey: Survey, brightness: Array | None = None) -> list[Flat | None]:
    """For each channel of one signal. The brightness of each cell is the channel's own, unless it is given."""
    cells = flat.measure(survey.tiles, survey.shape)
    varies = survey.takes_local_variance and dimensions(survey.shape) > 1
    found: list[Flat | None] = []
    for power, mean, clear in zip(cells.power, cells.mean, cells.clear, strict=True):
        guide = mean if brightness is None else np.einsum("c,cn->n", brightness, cells.mean)
        found.append(flat.fit(power[:, clear], guide[clear], cells.basis.shape, varies) if clear.any() else None)
    return found


def is_plainly_noise(found: Flat) -> bool:
    """Whether the flat cells are normal, and their spectrum levels off as that of blurred white noise does."""
    lowest, low, middle = found.rings[:3]
    return bool(found.kurtosis < NORMAL_KURTOSIS and lowest < 1.5 * low * (low / middle) ** (1 / 3))


def confidence(found: Flat) -> float:
    """The share of the flat cells' power to treat as noise. A scene's spectrum keeps rising toward low frequencies."""
    if is_plainly_noise(found):
        return 1.0
    return float(min(PLAUSIBLE_RISE * found.rings[2] / found.rings[0], 1) ** 2)


def from_flat(survey: Survey, found: list[Flat | None], share: float, guide: Array | None = None) -> Noise:
    """For one signal."""
    nothing = Flat(np.zeros(flat.cell_shape(survey.shape)), np.zeros(KNOTS), np.ones(KNOTS), np.zeros(0), 0, 0, 0)
    rows = [nothing if row is None else row for row in found]
    spectrum = np.array([row.spectrum for row in rows])
    variance = spectra.variance(spectrum)
    spectrum /= np.where(variance > 0, variance, 1)[:, None, None, None]
    noise = gaussian.with_sigma(survey, np.sqrt(variance))
    curves = Curves.through(
        np.array([[row.brightness for row in rows]]), np.array([[row.levels for row in rows]]), guide
    )
    return dataclasses.replace(
        noise,
        model=np.array([NAME]),
        scale=noise.sigma * share**0.5,
        trusted=np.array([False]),
        spectrum=spectrum[None],
        curves=curves,
    )


def _fit_signal(survey: Survey) -> Noise:
    found = find_flat(survey)
    return from_flat(survey, found, float(np.median([confidence(row) for row in found if row] or 1)))


def fit(survey: Survey) -> Noise:
    if survey.sample:
        return from_sample(survey, sample.measure(survey.sample, survey.shape))
    each = [_fit_signal(survey.of_signals(signal)) for signal in np.arange(survey.signals)[:, None]]
    return records.joined(each, [1] * survey.signals)


def _components_of_signal(noise: Noise, components: Survey, forward: Array) -> Noise:
    """Every component's noise follows the brightness of the strongest, which is the last."""
    found = find_flat(components, brightness=np.eye(components.channels)[-1])
    found = [row if row and row.spectrum.mean() > gaussian.ROUNDING**2 else None for row in found]
    share = (noise.scale.max() / noise.sigma.max()) ** 2 if noise.sigma.any() else 1
    return from_flat(components, found, share, guide=np.broadcast_to(forward[:, -1:], forward.shape))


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
