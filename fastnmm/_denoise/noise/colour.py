"""How much of the flat cells' spectrum is noise, and not the scene's texture."""

import functools

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells, flat, score
from fastnmm._denoise.noise.cells import Basis
from fastnmm._denoise.noise.flat import HIGH, LOW, LOWEST, TOP
from fastnmm._denoise.noise.model import Survey
from fastnmm._denoise.noise.white import White
from fastnmm._denoise.statistics import quantile
from fastnmm._engine.tiles import Shape
from fastnmm._kernels.cpu.wavelet.views import ramp
from fastnmm._types import Array

MOST_SAMPLES = 1 << 17  # half as many as the spectrum takes, since a feature pools a whole ring
# The log of the quiet cells' coarse power over the white noise, from none of the share to all, by the number of axes.
# The quiet cells of a picture always have some texture.
EXCESS = {1: (0.1, 0.3), 2: (0.25, 0.5), 3: (0.25, 0.5)}
REFUTED = 1.5, 0.5  # the same, for the log of the spectrum's peak over the periodogram's lowest frequencies
SLICING = 0.5  # added to that for each axis: a slice, and a quartile over more directions, both lower a peak
LEAST_SHARE = 0.05  # less counts as none, so that plain white noise is just that
TINY = 1e-12  # a power, in working units, so that every log exists


def excess(survey: Survey, evidence: White) -> Array:
    """Return from 0 to 1 how much of each signal's quiet cells white noise leaves unexplained."""
    excess = ramp(evidence.excess, *EXCESS[survey.ndim])
    return np.asarray(excess.reshape(survey.unit.shape).max(axis=1))


def share(survey: Survey, evidence: White, excess: Array) -> Array:
    """Return each picture's or volume's share, which is at most its `excess`."""
    excess = excess.copy()
    (signals,) = np.nonzero(excess)
    if signals.size:
        coarse = evidence.coarse.reshape(survey.unit.shape)[signals]
        features, peak = _features(survey.of_signals(signals), coarse)
        # Noise has its greatest power at the lowest frequencies, so the periodogram there bounds its spectrum.
        excess[signals] *= ramp(peak - SLICING * survey.ndim, *REFUTED)
        if excess.any():
            excess[signals] *= score.share("spectrum", survey.ndim, score.table("spectrum", features))
    return np.asarray(ramp(excess, LEAST_SHARE, 1))


@functools.lru_cache(16)
def _sectors(cell: Shape) -> tuple[Basis, Array]:
    """Return the rings, each split by the axis that its frequencies lie nearest, and (rings, 3): the sectors' sizes."""
    rings = flat.rings(cell)
    indices = np.indices(cell).reshape(3, -1).T
    by_turns = np.where(indices.sum(axis=1, keepdims=True) % 2, 1e-6, -1e-6) * np.arange(3)  # which breaks ties
    groups = 3 * rings.groups + np.argmax(indices / cell + by_turns, axis=1)
    sizes = np.bincount(groups, minlength=3 * (TOP + 1))
    return rings._replace(groups=groups, sizes=np.maximum(sizes, 1)), sizes.reshape(-1, 3)


def _brightness_and_colour(survey: Survey) -> tuple[list[Tile], Array]:
    """Return tiles with two rows for each signal, a mean of its channels and a contrast, and the channels' weights."""
    signals, channels = survey.unit.shape
    contrast = np.cos(np.pi * np.arange(channels))
    mixes = np.array([np.ones(channels), contrast - contrast.mean()])
    weights = survey.unit / survey.unit.max(axis=1, keepdims=True)
    mixes = mixes / np.linalg.norm(mixes, axis=1, keepdims=True) * weights[:, None]

    def mixed(tile: Tile) -> Tile:
        by_signal = signals, channels, *tile.values.shape[1:]
        values = np.einsum(
            "skc,sc...->sk...", mixes.astype(tile.values.dtype), tile.values.reshape(by_signal), order="C"
        )
        flags = (
            f if f is None else f.reshape(by_signal).all(axis=1).repeat(2, axis=0) for f in (tile.dead, tile.constant)
        )
        return Tile(values.reshape(-1, *by_signal[2:]), tile.core, *flags)

    return list(map(mixed, survey.tiles)), weights


def _features(survey: Survey, coarse: Array) -> tuple[dict[str, Array], Array]:
    """Return what tells noise from texture in the flattest cells of each signal's brightness, and their peak.

    The peak is over `coarse`, the level of each channel's periodogram at the lowest frequencies.
    Most features are logs of ratios of power, cut off where more would say nothing new.
    """
    is_colour = survey.channels > 1
    tiles, weights = _brightness_and_colour(survey) if is_colour else (survey.tiles, np.ones((1, 1)))
    basis, sizes = _sectors(flat.cell_shape(survey.shape))
    measured = cells.measure(tiles, basis, MOST_SAMPLES, flat.OVERLAP)
    own = slice(None, None, 1 + is_colour)
    sectors = measured.power.reshape(-1, *sizes.shape, measured.mean.shape[1])
    power = np.einsum("rgan,ga->rgn", sectors, sizes / np.maximum(sizes.sum(axis=1, keepdims=True), 1))
    logs = np.log(power + TINY)

    usable = flat.usable(measured)[own]
    roughness = np.where(usable, logs[own, LOWEST:HIGH].sum(axis=1), np.inf)
    is_flat = usable & (roughness <= quantile(roughness, flat.FLAT_SHARE)[:, None])
    over_flat = is_flat / is_flat.sum(axis=1, keepdims=True)
    rings = slopes, lowest, low, middle, _, top = np.log(np.einsum("rgn,rn->gr", power[own], over_flat) + TINY)
    peak = rings[LOWEST:].max(axis=0)
    contrast = np.einsum("rn,rn->r", logs[1::2, LOWEST] - logs[1::2, HIGH], over_flat) if is_colour else 0 * top
    by_axis = np.einsum("rgan,rn->ar", np.log(sectors[own, LOW:HIGH][:, :, sizes[LOW] > 0] + TINY), over_flat) / 2
    shading = np.log(measured.mean[own].var(axis=1) * basis.groups.size + TINY) - peak
    skewness = measured.skewness()[own]
    variance = measured.moments[own, 0]
    swing = np.log(variance.mean(axis=1) / np.einsum("rn,rn->r", variance, over_flat)).clip(0, 4)
    error = 1 / np.sqrt(usable.sum(axis=1) * measured.independent)
    seen = np.log(coarse * weights**2 * survey.channels + TINY).mean(axis=1)

    def spread(ring: int, lower: float, upper: float) -> Array:
        values = np.where(usable, logs[own, ring], np.inf)
        return np.asarray(quantile(values, upper) - quantile(values, lower))

    features = {
        # Noise levels off at low frequencies and falls at high ones, and a scene does the opposite.
        "slopes": (slopes - lowest).clip(-2, 3),
        "first rise": (lowest - low).clip(-0.5, 3),
        "second rise": (low - middle).clip(0, 4),
        "fall": (middle - top).clip(-1, 4),
        # Noise is normal, has no direction, and is alike from cell to cell.
        "skewness": np.einsum("rn,rn->r", skewness, over_flat).clip(0, 1.5),
        "direction": (by_axis.max(axis=0, initial=-np.inf) - by_axis.min(axis=0, initial=np.inf)).clip(0, 3),
        "spread": spread(HIGH, 0.05, 0.5).clip(0, 3),
        # With no scene beyond it, what fills the frame may as well be a texture that is wanted.
        # A picture shows one by its shading, and a sound by stretches that are louder than its pauses.
        "shading": shading.clip(-2, 9),
        "shading, if near": shading.clip(0, 4),
        "swing": np.log1p(swing / error).clip(0, 4),
        "shading or bursts": np.maximum(shading / 4, spread(LOWEST, 0.5, 0.9) / 1.5).clip(0, 1),
        "colour": (survey.ndim == 2) * (contrast - 2).clip(0, 3),  # demosaicing and JPEG blur its noise
        "error": error,
        "gaps": measured.gappiness()[own],
    }
    return features, peak - seen
