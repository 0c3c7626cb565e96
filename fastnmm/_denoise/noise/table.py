"""The models of noise. Each is white noise, mixed with a share of a line through brightness or of a spectrum.

`"auto"` takes the share from the data. The other models fix it.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from fastnmm._denoise import records
from fastnmm._denoise.channels import unit_mean
from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.noise import cells, flat, plateau, spectra, white
from fastnmm._denoise.noise.brightness import Counts, Curves, whole_counts
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.statistics import marchenko_pastur, quantile, ramp
from fastnmm._kernels.cpu.wavelet.photons import Lines, fit_lines
from fastnmm._kernels.cpu.wavelet.views import HIGH, White
from fastnmm._kernels.formulas.gates import ORIGIN, SLOPE
from fastnmm._types import Array

NOISE_FREE = 0.05  # data is clean if no more than this share of its live samples are clear of constant patches
SPARSE = 0.5  # photons in a dark sample, under which runs of equal values are ordinary
NAMING_SHARE = 0.25  # from which on a part of the mix gives the model its name
ROUNDING = 1e-4  # of the channels' variance: all that is left in a component when channels are copies of each other
# The log of the quiet cells' coarse power over the white noise, from none of the share to all, by the number of axes.
# The quiet cells of a picture always have some texture.
EXCESS = {1: (0.1, 0.3), 2: (0.25, 0.5), 3: (0.25, 0.5)}
LEAST_SHARE = 0.05  # less counts as none, so that plain white noise is just that

# How hard a spectrum from flat cells is removed. Both were chosen on the corpus that the scores are fitted on.
STRENGTH = 1.25  # on its power: the flattest cells understate it
STEEPEST_FALL = 4.0  # from an image's middle ring: cameras wipe fine noise from flat places, but leave it by edges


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
    sigma = noise.sigma * ((clear > NOISE_FREE * live) | any(tile.dead is None for tile in survey.tiles))
    return dataclasses.replace(noise, sigma=sigma, scale=sigma, keeps_patches=(3 * zeros > live - clear).any(axis=1))


def _fit_lines(survey: Survey, evidence: White, sought: Array) -> Lines:
    """Return the lines of the signals in which they are `sought`, and zeros for the others."""
    lines = Lines(*np.zeros((len(Lines._fields), survey.unit.size)))
    score = white.blank_score("line", survey.ndim, survey.unit.size)
    fit_lines(evidence, np.flatnonzero(sought.repeat(survey.channels)), score, lines)
    return lines


def _with_lines(survey: Survey, noise: Noise, lines: Lines, weight: Array | float = 1, is_raw: bool = False) -> Noise:
    """Return the noise with each row's share of its line: as g, or as Anscombe's transform if the method takes no g."""
    gain, brightness, typical, darkest, share, _ = (field.reshape(survey.unit.shape) for field in lines)
    share = share * np.reshape(weight, (-1, 1))
    is_named = share.max(axis=1) >= NAMING_SHARE
    is_sparse = is_named & ((darkest < SPARSE * gain**2) & (share > 0)).any(axis=1)
    gain = share * gain
    typical = share * typical + (1 - share) * noise.sigma**2
    constant = typical - gain * brightness
    # The transform cannot be taken in part, so it is for the signals that take their name from it.
    photon = gain * is_named[:, None] * (not survey.takes_local_variance)
    curves = Curves.straight(brightness, np.where(gain > 0, gain / typical, 0))
    counts = Counts(photon, np.where(photon > 0, -constant / photon, 0), np.full(gain.shape, is_raw))
    return dataclasses.replace(
        noise,
        model=np.where(is_named, "poisson-gaussian", noise.model),
        sigma=np.sqrt(typical),
        scale=np.where(photon > 0, 1, np.sqrt(typical)),
        keeps_patches=noise.keeps_patches | is_sparse,
        stabiliser=counts if is_raw or photon.any() else None,
        local=curves if survey.takes_local_variance else None,
        gain=gain,
        constant=constant,
    )


def _coloured(survey: Survey, variance: Array, spectrum: Array, share: Array) -> Noise:
    """Return white noise mixed with each signal's share of a spectrum. The other two are by row."""
    weight = share.repeat(survey.channels).reshape(-1, 1, 1, 1)
    mixed = weight * spectrum + (1 - weight) * variance.reshape(weight.shape)
    noise = _steady(survey, mixed.mean(SPACE))
    if not share.any():
        return noise
    squares = noise.scale.reshape(weight.shape) ** 2
    relative = np.where((weight > 0) & (squares > 0), mixed / squares, 0)
    return dataclasses.replace(
        noise,
        model=np.where(share >= NAMING_SHARE, "correlated", noise.model),
        spectrum=relative.reshape(*survey.unit.shape, *relative.shape[1:]),
        correlation=spectra.neighbour_correlation(relative).reshape(survey.unit.shape),
    )


def _where(share: Array, step: Callable[..., Noise], survey: Survey, noise: Noise, *figures: Array) -> Noise:
    """Return `step(survey, noise, share, *figures)` for the signals that have a share, and the noise for the others."""
    (signals,) = np.nonzero(share)
    if not signals.size:
        return noise
    some = (by_signal.reshape(survey.signals, -1, *by_signal.shape[2:])[signals] for by_signal in figures)
    own = step(survey.of_signals(signals), records.picked(noise, signals), share[signals], *some)
    places = np.where(share > 0, survey.signals + np.cumsum(share > 0) - 1, np.arange(survey.signals))
    return records.picked(records.joined([noise, own], [survey.signals, signals.size]), places)


def _with_flat_cells(survey: Survey, noise: Noise, share: Array, forward: Array | None = None) -> Noise:
    """Return white noise with each signal's share of what its flat cells show.

    The noise of components follows the brightness of the strongest, which the last row of `forward` makes.
    """
    found = flat.fit(survey, are_components=forward is not None)
    mixed = _coloured(survey, noise.scale**2, found.spectrum, share)
    assert mixed.spectrum is not None
    variance, by_signal = np.where(mixed.scale > 0, mixed.scale**2, np.inf), (*survey.unit.shape, -1)
    part = 1 - (1 - share[:, None]) * noise.scale**2 / variance  # the white part has the same g everywhere
    levels = 1 + part[..., None] * (found.levels.reshape(by_signal) - 1)
    guide = None if forward is None else forward[:, -1:].repeat(survey.channels, axis=1)
    least = (survey.ndim == 2) * share[:, None] * found.middle.reshape(variance.shape) / (STEEPEST_FALL * variance)
    strength = 1 - share.reshape(-1, 1, 1, 1, 1) * (1 - STRENGTH)
    return dataclasses.replace(
        mixed,
        local=Curves.through(found.brightness.reshape(by_signal), levels, guide),
        share=share,
        spectrum=np.maximum(mixed.spectrum, least[..., None, None, None]) * strength,
    )


def _of_plateau(survey: Survey, variance: Array, spectrum: Array, share: Array) -> Noise:
    """Return white noise plus each row's share of what its spectrum has beyond that."""
    floor = variance.reshape(-1, 1, 1, 1)
    spectrum = floor + share.reshape(floor.shape) * np.maximum(spectrum - floor, 0)
    colour = ramp(spectrum.max(SPACE) / spectrum.mean(SPACE), 1.05, 1.2)  # a level plateau is white noise
    return _coloured(survey, spectrum.mean(SPACE), spectrum, survey.greatest(colour))


def _unless_plateau(survey: Survey, noise: Noise, sought: Array, variance: Array, most_white: Array) -> Noise:
    """Return the noise, or a plateau's for the signals in which that is louder. It is `sought` from 0 to 1 in each."""
    spectrum, trust = plateau.find(survey, most_white.ravel())
    if not trust.any():
        return noise
    own = _of_plateau(survey, variance, spectrum, trust * sought.repeat(survey.channels))
    return records.chosen(survey.greatest((own.sigma > noise.sigma).ravel() & (trust > 0)), own, noise)


def _from_sample(survey: Survey, sample: Array, share: float) -> Noise:
    spectrum = np.tile(sample, (survey.signals, 1, 1, 1))
    return _coloured(survey, spectrum.mean(SPACE), spectrum, np.full(survey.signals, share))


def _fit_gaussian(survey: Survey) -> Noise:
    if survey.given is not None:
        return _steady(survey, survey.given**2)
    if survey.sample:
        return _from_sample(survey, spectra.of_sample(survey.sample, survey.shape)[0], 0)
    return _steady(survey, white.examine(survey).variance)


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
    lines = Lines(gain, zero + light, gain * light, 0 * light, *np.ones((2, gain.size)))
    none = Noise.white(survey, "poisson", 0 * light)
    noise = _with_lines(survey, none, lines, is_raw=is_raw)
    return dataclasses.replace(noise, model=none.model, keeps_patches=np.ones(survey.signals, bool))


def _unless_counts(survey: Survey, noise: Noise) -> Noise:
    """Return the noise, or that of counts for the signals that show them. They may be too sparse for any other view."""
    if all(tile.constant is None for tile in survey.tiles):
        return noise
    photon, zero = whole_counts(survey.tiles, survey.unit)
    return records.chosen((photon > 0) & noise.keeps_patches, _of_counts(survey, photon, zero, is_raw=False), noise)


def _fit_poisson(survey: Survey) -> Noise:
    return _of_counts(survey, np.ones(survey.signals), np.zeros(survey.signals), is_raw=True)


def _fit_poisson_gaussian(survey: Survey) -> Noise:
    evidence = white.examine(survey)
    lines = _fit_lines(survey, evidence, np.ones(survey.signals))
    noise = _with_lines(survey, _steady(survey, evidence.variance), lines)
    return dataclasses.replace(_unless_counts(survey, noise), model=np.full(survey.signals, "poisson-gaussian"))


def _fit_correlated(survey: Survey) -> Noise:
    if survey.sample:
        return _from_sample(survey, spectra.of_sample(survey.sample, survey.shape)[0], 1)
    if survey.ndim == 1:
        evidence = white.examine(survey)
        spectrum = plateau.if_told(survey, evidence.most)
        noise = _of_plateau(survey, evidence.variance, spectrum, np.ones(survey.unit.size))
        return dataclasses.replace(noise, model=np.full(survey.signals, "correlated"))
    return _with_flat_cells(survey, _steady(survey, np.zeros(survey.unit.size)), np.ones(survey.signals))


def _beyond_white(survey: Survey, noise: Noise, evidence: White, excess: Array) -> Noise:
    """Return the noise with a line, a spectrum or a plateau, given how much of each signal it leaves unexplained."""
    share = np.zeros(survey.signals)
    (signals,) = np.nonzero(excess)
    if survey.ndim > 1 and signals.size:
        found = flat.share(survey.of_signals(signals), evidence.coarse.reshape(survey.unit.shape)[signals])
        share[signals] = ramp(excess[signals] * found, LEAST_SHARE, 1)
        excess = excess * survey.greatest(evidence.cliff)
    if evidence.trend.any():
        lines = _fit_lines(survey, evidence, survey.greatest(evidence.trend))
        of_line = survey.greatest(evidence.trend * lines.unasked)  # one clear channel is enough: they share a detector
        of_line *= of_line >= share
        if of_line.any():
            share, excess = share * (of_line == 0), excess * (of_line < NAMING_SHARE)
            noise = _with_lines(survey, noise, lines, of_line)
    noise = _where(share, _with_flat_cells, survey, noise)
    return _where(excess, _unless_plateau, survey, noise, evidence.variance, evidence.most)


def _fit_auto(survey: Survey) -> Noise:
    if survey.given is not None:
        return _fit_gaussian(survey)
    sample, colour = spectra.of_sample(survey.sample, survey.shape) if survey.sample else (None, 0)
    if sample is not None and colour:
        return _from_sample(survey, sample, colour)

    # A white sample is not the last word: a dark frame has none of the noise of the photons.
    evidence = white.examine(survey)
    noise = _steady(survey, evidence.variance) if sample is None else _from_sample(survey, sample, 0)
    excess = ramp(np.log(evidence.texture / evidence.variance), *EXCESS[survey.ndim]) * (sample is None)
    if excess.any() or evidence.trend.any():
        noise = _beyond_white(survey, noise, evidence, survey.greatest(excess))
    return _unless_counts(survey, noise)


def _fit_components(channels: Survey, noise: Noise, components: Survey, forward: Array) -> Noise:
    """Return the noise of the principal components. It is 1 unless the channels share noise.

    Texture only inflates a level, so sharing shows in the components that have too little. Others may have the rest.
    """
    if components.sample and noise.gain is None:
        sample, _ = spectra.of_sample(components.sample, components.shape)
        sample[sample.mean(SPACE) <= ROUNDING] = 0
        return _from_sample(components, sample, noise.spectrum is not None)

    weights = (forward * noise.scale[:, None]) ** 2  # (signals, components, channels), each adding up to 1 or 0
    is_real = weights.any(axis=2)
    share = np.zeros(channels.signals) if noise.share is None else noise.share
    has_line = np.zeros(channels.signals, bool) if noise.gain is None else noise.gain.any(axis=1)
    has_plateau = (share == 0) & (noise.spectrum is not None and noise.spectrum.any(axis=(1, 2, 3, 4)))
    found = white.measure_cells(components.tiles, components.shape)
    seen = white.fine_levels(found).reshape(is_real.shape)
    if channels.channels >= white.FEWEST_CHANNELS:  # streaks have less fine power than their variance
        fine = white.fine_levels(white.measure_cells(channels.tiles, channels.shape)).reshape(is_real.shape)
        seen /= np.einsum("skc,sc->sk", weights, np.fmin(fine / noise.scale**2, 1))
    if has_line.any() or has_plateau.any():  # the fine power is then compared with the channels', cell by cell
        plain = white.measure_cells(channels.tiles, channels.shape)
        fine, parts = (found.sizes[HIGH:] @ own.power[:, HIGH:] for own in (found, plain))
        expected = np.einsum("skc,scn->skn", forward**2, parts.reshape(*is_real.shape, -1))
        ratios = np.where(found.complete, fine, np.nan).reshape(expected.shape) / expected
        seen = np.where((has_line | has_plateau)[:, None], quantile(ratios, 0.5), seen)
    seen = np.where(np.isfinite(seen), seen, 1) * is_real * found.clear.any(axis=1).reshape(is_real.shape)
    if channels.given is not None:
        seen /= np.minimum(seen.sum(axis=1) / is_real.sum(axis=1), 1)[:, None]
    chance = marchenko_pastur(components.channels, found.complete.shape[1] * found.sizes.sum() / 4)[0]
    shared = ramp(seen.min(axis=1, where=is_real, initial=1, keepdims=True) / chance, 0.95, 0.8)
    lacking = np.sum(np.maximum(chance - seen, 0) / chance, axis=1, where=is_real, keepdims=True)
    variance = np.nan_to_num(shared * np.minimum(seen, 1 + lacking) + (1 - shared) * is_real)
    if channels.given is not None:
        variance = unit_mean(variance, is_real.sum(axis=1))
    own = Noise.white(components, "gaussian", np.sqrt(np.where(variance > ROUNDING, variance, 0)))

    if noise.local is not None and noise.gain is not None:
        guide = weights * noise.local.line[:, None, :, SLOPE]
        origin = np.einsum("skc,sc->sk", guide, noise.local.line[..., ORIGIN])
        own = dataclasses.replace(own, local=Curves.straight(origin, guide.any(axis=2), guide))
    if noise.spectrum is not None and has_plateau.any():
        # A plateau's noise may be missing from the fine power, so only copies of channels show that it is shared.
        copies = np.sum(is_real & (own.sigma == 0), axis=1, keepdims=True)
        spectrum = np.einsum("skc,sk,sc...->sk...", weights, np.minimum(own.sigma**2, 1 + copies), noise.spectrum)
        coloured = _coloured(components, own.sigma**2, np.concatenate(spectrum), 1.0 * has_plateau)
        own = records.chosen(has_plateau, coloured, own)
    return _where(share, _with_flat_cells, components, own, forward)


def _model(fit: Callable[[Survey], Noise], **takes: bool) -> NoiseModel:
    # A row with nothing to measure gets NaN from the statistics, which then counts as no evidence.
    without_warnings = np.errstate(divide="ignore", invalid="ignore", over="ignore")
    return NoiseModel(without_warnings(fit), without_warnings(_fit_components), **takes)


# The values of the `noise` argument. The first is the default.
MODELS = {
    "auto": _model(_fit_auto, takes_sigma=True, takes_sample=True),
    "gaussian": _model(_fit_gaussian, takes_sigma=True, takes_sample=True),
    "poisson": _model(_fit_poisson),
    "poisson-gaussian": _model(_fit_poisson_gaussian),
    "correlated": _model(_fit_correlated, takes_sample=True),
}
