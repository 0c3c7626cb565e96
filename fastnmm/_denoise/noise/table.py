"""The models of noise. Each is white noise, mixed with a share of a line through brightness and of a spectrum.

`"auto"` takes both shares from the data. The other models fix them.
"""

import dataclasses
import functools

import numpy as np

from fastnmm._denoise import records
from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.channels import unit_mean
from fastnmm._denoise.noise import cells, colour, flat, photons, plateau, sample, spectra, white
from fastnmm._denoise.noise.bounds import FEWEST_CHANNELS
from fastnmm._denoise.noise.cells import Cells
from fastnmm._denoise.noise.counts import Counts
from fastnmm._denoise.noise.curves import Curves
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.noise.photons import Lines
from fastnmm._denoise.statistics import marchenko_pastur, quantile
from fastnmm._kernels.cpu.wavelet import views
from fastnmm._kernels.cpu.wavelet.views import ramp
from fastnmm._types import Array

NOISE_FREE = 0.05  # data is clean if no more than this share of its live samples are clear of constant patches
SPARSE = 0.5  # photons in a dark sample, under which runs of equal values are ordinary
NAMING_SHARE = 0.25  # from which on a part of the mix gives the model its name
ROUNDING = 1e-4  # of the channels' variance: all that is left in a component when channels are copies of each other

# How hard a spectrum from flat cells is removed. Both were chosen on the corpus that the scores are fitted on.
STRENGTH = 1.25  # on its power: the flattest cells understate it
STEEPEST_FALL = 4.0  # from an image's middle ring: cameras wipe fine noise from flat places, but leave it by edges

# A row with nothing to measure gets NaN from the statistics, which then counts as no evidence.
_without_warnings = np.errstate(divide="ignore", invalid="ignore", over="ignore")


def _steady(survey: Survey, variance: Array) -> Noise:
    """Return white noise, and say what the constant patches are.

    A clean picture is patches and their edges, and has no noise whatever was found. Patches are data if many samples
    near them have the least value too: they are then runs of zeros between rare events, and not padding.
    """
    noise = Noise.white(survey, "gaussian", np.sqrt(variance))
    if all(tile.dead is None for tile in survey.tiles):
        return noise
    least = np.min([tile.values.min(SPACE, keepdims=True) for tile in survey.tiles], axis=0)
    sums = np.zeros((3, survey.unit.size))
    for tile in survey.tiles:
        live, clear = tile.live(), tile.clear()
        sums += [part.sum(SPACE) for part in (live, clear, (live - clear) * (tile.crop(tile.values) == least))]
    live, clear, zeros = sums.reshape(3, *survey.unit.shape)
    sigma = (
        noise.sigma * (clear > NOISE_FREE * live)
        if all(tile.dead is not None for tile in survey.tiles)
        else noise.sigma
    )
    return dataclasses.replace(noise, sigma=sigma, scale=sigma, keeps_patches=(3 * zeros > live - clear).any(axis=1))


def _with_lines(survey: Survey, noise: Noise, lines: Lines, share: Array, is_raw: bool = False) -> Noise:
    """Return the noise with each row's share of its line: as g, or as Anscombe's transform if the method takes no g."""
    gain, brightness, typical, darkest, share = (field.reshape(survey.unit.shape) for field in (*lines, share))
    is_named = share.max(axis=1) >= NAMING_SHARE
    is_sparse = is_named & ((darkest < SPARSE * gain**2) & (share > 0)).any(axis=1)
    gain = share * gain
    typical = share * typical + (1 - share) * noise.sigma**2
    constant = typical - gain * brightness
    noise = dataclasses.replace(
        noise,
        model=np.where(is_named, "poisson-gaussian", noise.model),
        sigma=np.sqrt(typical),
        scale=np.sqrt(typical),
        keeps_patches=noise.keeps_patches | is_sparse,
        gain=gain,
        constant=constant,
    )
    zeros, raw = np.zeros_like(gain), np.full(gain.shape, is_raw)
    if survey.takes_local_variance:
        curves = Curves(origin=brightness, rise=zeros, slope=np.where(gain > 0, gain / typical, 0))
        return dataclasses.replace(noise, local=curves, stabiliser=Counts(photon=zeros, zero=zeros, is_raw=raw))
    # The transform cannot be mixed with a spectrum, so it is for the signals that take their name from it.
    gain = gain * is_named[:, None]
    counts = Counts(photon=gain, zero=np.where(gain > 0, -constant / gain, 0), is_raw=raw)
    return dataclasses.replace(noise, stabiliser=counts, scale=np.where(gain > 0, 1.0, noise.scale))


def _with_spectrum(survey: Survey, noise: Noise, spectrum: Array, share: Array) -> Noise:
    """Return the noise with each signal's share of a spectrum, which is (signals, channels, *cell)."""
    weight = share.reshape(-1, 1, 1, 1, 1)
    mixed = weight * spectrum + (1 - weight) * noise.scale[..., None, None, None] ** 2
    by_row = mixed.reshape(-1, *mixed.shape[2:])
    scale = _steady(survey, by_row.mean(SPACE)).scale
    is_mixed = share[:, None] > 0
    return dataclasses.replace(
        noise,
        model=np.where(share >= NAMING_SHARE, "correlated", noise.model),
        sigma=np.where(is_mixed, scale, noise.sigma),
        scale=np.where(is_mixed, scale, noise.scale),
        spectrum=np.where(
            (weight > 0) & (scale > 0)[..., None, None, None], mixed / scale[..., None, None, None] ** 2, 0
        ),
        correlation=is_mixed * spectra.neighbour_correlation(by_row).reshape(scale.shape),
    )


def _with_flat_cells(survey: Survey, noise: Noise, share: Array, forward: Array | None = None) -> Noise:
    """Return the noise with each signal's share of what its flat cells show.

    The noise of components follows the brightness of the strongest, which the last row of `forward` makes.
    """
    (signals,) = np.nonzero(share)
    if not signals.size:
        return noise
    some = survey.of_signals(signals)
    guides = None if forward is None else np.arange(some.unit.size) // some.channels * some.channels + some.channels - 1
    found = flat.fit(some.tiles, some.shape, some.takes_local_variance, guides)
    spectrum, brightness, levels, middle = (_for_all(survey, signals, figures) for figures in found)
    mixed = _with_spectrum(survey, noise, spectrum, share)
    assert mixed.spectrum is not None
    # Each part brings its own g, in proportion to its variance.
    variance = np.where(mixed.scale > 0, mixed.scale**2, np.inf)
    part = np.where(share[:, None] > 0, 1 - (1 - share[:, None]) * noise.scale**2 / variance, 0)
    strength = 1 - share * (1 - STRENGTH)
    least = (survey.ndim == 2) * share[:, None] * middle / (STEEPEST_FALL * variance)
    guide = None if forward is None else forward[:, -1:] * (part > 0)[..., None]
    curves = Curves.through(brightness, 1 + part[..., None] * (levels - 1), guide)
    return dataclasses.replace(
        mixed,
        local=curves.beside(noise.local, 1 - part) if isinstance(noise.local, Curves) else curves,
        share=share,
        spectrum=np.maximum(mixed.spectrum, least[..., None, None, None]) * strength.reshape(-1, 1, 1, 1, 1),
    )


def _of_plateau(survey: Survey, white: Array, spectrum: Array, share: Array) -> Noise:
    """Return `white` variances plus a share of what the spectra have beyond them. All are by signal and channel."""
    white, share = white[..., None, None, None], share[..., None, None, None]
    spectrum = white + share * np.maximum(spectrum - white, 0)
    variance = spectrum.mean((2, 3, 4))
    colour = ramp(spectrum.max((2, 3, 4)) / variance, 1.05, 1.2).max(axis=1)  # a level plateau is white noise
    return _with_spectrum(survey, _steady(survey, variance), spectrum, colour)


def _unless_plateau(survey: Survey, noise: Noise, white: Array, most_white: Array, sought: Array) -> Noise:
    """Return the noise, or a plateau's for the signals in which that is louder. It is `sought` from 0 to 1 in each."""
    (signals,) = np.nonzero(sought)
    if not signals.size:
        return noise
    found = plateau.find(survey.of_signals(signals), most_white.reshape(survey.unit.shape)[signals].ravel())
    spectrum, trust = (_for_all(survey, signals, figures) for figures in found)
    if not trust.any():
        return noise
    own = _of_plateau(survey, white.reshape(trust.shape), spectrum, trust * sought[:, None])
    return records.chosen(np.asarray(((own.sigma > noise.sigma) & (trust > 0)).any(axis=1)), own, noise)


def _for_all(survey: Survey, signals: Array, figures: Array) -> Array:
    """Return the figures of some signals' rows by signal and channel, with zeros for the other signals."""
    spread = np.zeros((survey.signals, survey.channels, *figures.shape[1:]))
    spread[signals] = figures.reshape(signals.size, *spread.shape[1:])
    return spread


def _from_sample(survey: Survey, measured: sample.Sample, share: float) -> Noise:
    noise = _steady(survey, np.tile(measured.variance, survey.signals))
    return _with_spectrum(survey, noise, measured.spectrum[None], np.full(survey.signals, share)) if share else noise


@_without_warnings
def _fit_gaussian(survey: Survey) -> Noise:
    if survey.given is not None:
        return _steady(survey, survey.given**2)
    if survey.sample:
        return _from_sample(survey, sample.measure(survey.sample, survey.shape), 0)
    return _steady(survey, white.examine(survey.tiles, survey.shape, survey.channels).variance)


def _of_counts(survey: Survey, photon: Array, zero: Array, is_raw: bool) -> Noise:
    """Return the noise of counts, given each signal's value of one photon and of none.

    A constant channel is not counts, unless none was seen.
    """
    photon, zero = (np.ravel(figure[:, None] / survey.unit) for figure in (photon, zero))
    low = np.min([tile.values.min(SPACE) for tile in survey.tiles], axis=0)
    high = np.max([tile.values.max(SPACE) for tile in survey.tiles], axis=0)
    samples = cells.sample_count(survey.tiles)
    total = sum(tile.crop(tile.values).sum(SPACE, float) for tile in survey.tiles)
    light = np.maximum(total - zero * samples, photon) / samples
    gain = photon * ((high > low) | (high == zero))
    none = Noise.white(survey, "poisson", 0 * light)
    noise = _with_lines(survey, none, Lines(gain, zero + light, gain * light, 0 * light), np.ones(light.size), is_raw)
    return dataclasses.replace(noise, model=none.model, keeps_patches=np.ones(survey.signals, bool))


def _unless_counts(survey: Survey, noise: Noise) -> Noise:
    """Return the noise, or that of counts for the signals that show them. They may be too sparse for any other view."""
    if all(tile.constant is None for tile in survey.tiles):
        return noise
    photon, zero = photons.whole_counts(survey)
    is_counts = (photon > 0) & noise.keeps_patches
    return records.chosen(is_counts, _of_counts(survey, photon, zero, is_raw=False), noise)


@_without_warnings
def _fit_poisson(survey: Survey) -> Noise:
    return _of_counts(survey, np.ones(survey.signals), np.zeros(survey.signals), is_raw=True)


@_without_warnings
def _fit_poisson_gaussian(survey: Survey) -> Noise:
    evidence = white.examine(survey.tiles, survey.shape, survey.channels)
    found = photons.fit(evidence, survey.ndim)
    noise = _with_lines(survey, _steady(survey, evidence.variance), found.lines, found.if_told)
    return dataclasses.replace(_unless_counts(survey, noise), model=np.full(survey.signals, "poisson-gaussian"))


@_without_warnings
def _fit_correlated(survey: Survey) -> Noise:
    if survey.sample:
        return _from_sample(survey, sample.measure(survey.sample, survey.shape), 1)
    if survey.ndim == 1:
        evidence = white.examine(survey.tiles, survey.shape, survey.channels)
        spectrum = _for_all(survey, np.arange(survey.signals), plateau.if_told(survey, evidence.most))
        noise = _of_plateau(survey, evidence.variance.reshape(survey.unit.shape), spectrum, np.ones(survey.unit.shape))
        return dataclasses.replace(noise, model=np.full(survey.signals, "correlated"))
    return _with_flat_cells(survey, _steady(survey, np.zeros(survey.unit.size)), np.ones(survey.signals))


@_without_warnings
def _fit_auto(survey: Survey) -> Noise:
    if survey.given is not None:
        return _fit_gaussian(survey)
    measured = sample.measure(survey.sample, survey.shape) if survey.sample else None
    if measured and measured.colour:
        return _from_sample(survey, measured, measured.colour)

    # A white sample is not the last word: a dark frame has none of the noise of the photons.
    evidence = white.examine(survey.tiles, survey.shape, survey.channels)
    noise = _from_sample(survey, measured, 0) if measured else _steady(survey, evidence.variance)
    excess = np.zeros(survey.signals) if measured else colour.excess(survey, evidence)
    share = colour.share(survey, evidence, excess) if survey.ndim > 1 else 0 * excess
    trend = ramp(evidence.rise, 3, 4)  # where it is 0, no line need be fitted
    if trend.any():
        found = photons.fit(evidence, survey.ndim)
        # One clear channel is enough, since they share a detector.
        clearest = (trend * found.unasked).reshape(survey.unit.shape).max(axis=1)
        if not survey.takes_local_variance:  # Anscombe's transform cannot be mixed with a spectrum
            clearest *= share < NAMING_SHARE
            share *= clearest < NAMING_SHARE
        excess *= clearest < NAMING_SHARE
        share *= 1 - clearest  # photons are clear only where every brightness looks white
        if clearest.any():
            noise = _with_lines(survey, noise, found.lines, found.if_told * clearest.repeat(survey.channels))
    if survey.ndim > 1:  # a cliff would show in the finest rings of the cells
        excess *= ramp(evidence.last_step, 0.3, 0.5).reshape(survey.unit.shape).max(axis=1)
    noise = _unless_plateau(survey, _with_flat_cells(survey, noise, share), evidence.variance, evidence.most, excess)
    return _unless_counts(survey, noise)


def _fine_over_channels(channels: Survey, measured: Cells, forward: Array) -> Array:
    """Return the median ratio of each component's fine power to the sum of its channels', cell by cell."""
    sizes = measured.basis.sizes[views.HIGH :]
    parts, fine = (
        sizes @ own.power[:, views.HIGH :] for own in (white.measure_cells(channels.tiles, channels.shape), measured)
    )
    expected = np.einsum("skc,scn->skn", forward**2, parts.reshape(*channels.unit.shape, -1))
    fine = np.where(measured.complete, fine, np.nan)
    return quantile(fine.reshape(expected.shape) / expected, 0.5)


@_without_warnings
def _fit_components(channels: Survey, noise: Noise, components: Survey, forward: Array) -> Noise:
    """Return the noise of the principal components. It is 1 unless the channels share noise.

    Texture only inflates a level, so sharing shows in the components that have too little. Others may have the rest.
    """
    if components.sample and noise.gain is None:
        measured = sample.measure(components.sample, components.shape)
        measured = measured._replace(variance=np.where(measured.variance > ROUNDING, measured.variance, 0))
        measured.spectrum[measured.variance == 0] = 0
        return _from_sample(components, measured, noise.spectrum is not None)

    weights = (forward * noise.scale[:, None]) ** 2  # (signals, components, channels), each adding up to 1 or 0
    is_real = weights.any(axis=2)
    found = white.measure_cells(components.tiles, components.shape)
    seen = white.view_cells(found)[:, views.VARIANCE].reshape(is_real.shape)
    if channels.channels >= FEWEST_CHANNELS:  # streaks have less fine power than their variance
        fine = white.view_cells(white.measure_cells(channels.tiles, channels.shape))[:, views.VARIANCE]
        seen /= np.einsum("skc,sc->sk", weights, np.fmin(fine.reshape(is_real.shape) / noise.scale**2, 1))
    has_line: Array = np.zeros(channels.signals, bool)
    has_plateau = has_line
    if noise.gain is not None:
        has_line = np.asarray(noise.gain.any(axis=1))
    if noise.spectrum is not None:
        has_plateau = np.asarray(noise.spectrum.any(axis=(1, 2, 3, 4)) & (noise.share is None or noise.share == 0))
    if has_line.any() or has_plateau.any():
        seen = np.where((has_line | has_plateau)[:, None], _fine_over_channels(channels, found, forward), seen)
    seen = np.where(np.isfinite(seen), seen, 1) * is_real * found.clear.any(axis=1).reshape(is_real.shape)
    if channels.given is not None:
        seen /= np.minimum(seen.sum(axis=1) / is_real.sum(axis=1), 1)[:, None]
    chance = marchenko_pastur(components.channels, found.complete.shape[1] * found.basis.groups.size / 4)[0]
    shared = ramp(seen.min(axis=1, where=is_real, initial=1, keepdims=True) / chance, 0.95, 0.8)
    lacking = np.sum(np.maximum(chance - seen, 0) / chance, axis=1, where=is_real, keepdims=True)
    variance = np.nan_to_num(shared * np.minimum(seen, 1 + lacking) + (1 - shared) * is_real)
    if channels.given is not None:
        variance = unit_mean(variance, is_real.sum(axis=1))
    own = Noise.white(components, "gaussian", np.sqrt(np.where(variance > ROUNDING, variance, 0)))

    if isinstance(noise.local, Curves) and noise.gain is not None:
        guide = weights * noise.local.slope[:, None]
        origin = np.einsum("skc,sc->sk", guide, noise.local.origin)
        slope = guide.any(axis=2).astype(float)
        own = dataclasses.replace(own, local=Curves(origin, np.zeros_like(origin), slope, guide=guide))
    if noise.spectrum is not None and has_plateau.any():
        # A plateau's noise may be missing from the fine power, so only copies of channels show that it is shared.
        copies = np.sum(is_real & (own.sigma == 0), axis=1, keepdims=True)
        level = np.minimum(own.sigma**2, 1 + copies)
        spectrum = np.einsum("skc,sk,sc...->sk...", weights, level, noise.spectrum)
        own = _with_spectrum(components, own, spectrum, 1.0 * has_plateau)
    if noise.share is None:
        return own
    return records.chosen(has_plateau, own, _with_flat_cells(components, own, noise.share, forward))


_model = functools.partial(NoiseModel, fit_components=_fit_components)

# The values of the `noise` argument. The first is the default.
MODELS = {
    "auto": _model(_fit_auto, takes_sigma=True, takes_sample=True),
    "gaussian": _model(_fit_gaussian, takes_sigma=True, takes_sample=True),
    "poisson": _model(_fit_poisson),
    "poisson-gaussian": _model(_fit_poisson_gaussian),
    "correlated": _model(_fit_correlated, takes_sample=True),
}
