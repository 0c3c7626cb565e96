"""Gating a signal of one axis in local cosines, whose narrow bands part a hum or a voice from its neighbours.

A frame is the signal under a sine window, and frames overlap by half. Each cosine is paired with the sine of its
frequency, as a complex coefficient, so that what is removed does not depend on the phase of a tone.
"""

import functools
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.methods.gating import LEAST_VARIANCE
from fastnmm._denoise.methods.mixes import Moments
from fastnmm._denoise.noise.brightness import Curves
from fastnmm._denoise.noise.model import Noise
from fastnmm._engine.tiles import kernels_of, pieces_needed
from fastnmm._kernels.cpu.wavelet import tones
from fastnmm._kernels.formulas import frames
from fastnmm._kernels.formulas.gates import GATES, SLOPE
from fastnmm._kernels.formulas.programs import GateInput
from fastnmm._types import Array, Floats, Integers

HOPS = 128, 512, 2048  # half of each window: at 44 kHz, for consonants, for vowels and for a hum
FEWEST_FRAMES = 32
REACH = 3  # hops around a sample that its estimate looks at
BANDS = 16  # of frequency, each with its own mixes
SUMMING = 2  # the lowest frequencies, which make up all but a sixtieth of the sum of a frame


class FrameNoise(NamedTuple):
    """For each row and frequency."""

    variance: Floats
    covariance: Array  # with the coefficient in the next frame


def hops_for(length: int) -> tuple[int, ...]:
    return tuple(hop for hop in HOPS if hop * FEWEST_FRAMES <= length)


@functools.cache
def _window(hop: int) -> Floats:
    return np.sin(np.pi / (2 * hop) * (np.arange(2 * hop) + 0.5))


@functools.cache
def _band_ends(hop: int) -> Integers:
    """Return where the bands start and stop. They widen with the frequency, as a voice's and a room's spectra do."""
    return np.ceil((hop + 1) * np.linspace(0, 1, BANDS + 1) ** 2).astype(np.int64)


def _through_window(by_lag: Floats, hop: int) -> list[Array]:
    """Return what noise with some autocovariances gives each coefficient, with itself and with the next frame's."""
    lags = np.fft.ifftshift(np.arange(-2 * hop, 2 * hop))
    overlap = np.fft.irfft(np.abs(np.fft.rfft(_window(hop), 4 * hop)) ** 2) / (2 * hop)
    return [np.fft.rfft(overlap * by_lag[:, np.abs(lags + shift)])[:, ::2] for shift in (0, hop)]


@functools.cache
def _of_white_noise(hop: int) -> list[Array]:
    return _through_window(np.eye(1, 4 * hop), hop)


def frame_noise(noise: Noise, hop: int) -> FrameNoise:
    """Return what the noise's spectrum gives each coefficient, with what the window lets in from other frequencies."""
    size = 4 * hop
    power = noise.power(size)
    if power is None:
        own, following = _of_white_noise(hop)
    else:
        half_step = np.exp(-0.5j * np.pi / size * np.arange(size))
        own, following = _through_window((np.fft.rfft(power, 2 * size)[:, :size] * half_step).real / size, hop)
    shape = noise.scale.size, hop + 1
    variance = np.maximum(own.real, np.full(shape, LEAST_VARIANCE))
    if isinstance(noise.local, Curves):  # photons are skewed, so gating the sum of each frame would lose some of them
        variance[noise.local.line[..., SLOPE].ravel() != 0, :SUMMING] = LEAST_VARIANCE
    return FrameNoise(variance, following * np.ones(shape))


def _spectra(rows: GateInput, centre: Floats, hop: int, variance: Floats) -> tuple[frames.Spectra, int]:
    """Return the spectra of the frames that cover the core, and where their cells start, from its first sample.

    The cells lie on one grid over the whole signal, however that is cut.
    """
    kernels = kernels_of(rows.values)
    count, dtype, core = len(centre), rows.values.dtype, rows.core[2]
    first = -(rows.origin % hop)
    cells = pieces_needed(core.stop - core.start - first, hop) + 4

    def cut(stack: Array, units: Floats, window: Floats) -> Array:
        out: Array = kernels.empty((count, cells - 1, 2 * hop), dtype)
        arguments = stack.reshape(count, -1), core.start + first - 2 * hop, units, window, out
        kernels.at_each_place(frames.cut, (count, cells, hop), arguments)
        return out

    local_variance = np.ones((count, cells - 1))
    if rows.local_variance is not None:
        as_they_are = np.tile([0.0, 1.0], (count, 1))
        local_variance = cut(rows.local_variance, as_they_are, _window(hop) ** 2 / hop).sum(axis=2, dtype=float)
    coefficients = np.fft.rfft(cut(rows.values, rows.units(centre), _window(hop)), norm="ortho")
    return frames.Spectra(coefficients, variance[:, : hop + 1].copy(), local_variance), first


def add_removed(rows: GateInput, centre: Floats, hop: int, variance: Floats, mixes: Floats, out: Array) -> None:
    """Add what mixes[row, band] remove from the core of some rows to a contiguous `out`."""
    kernels = kernels_of(out)
    spectra, first = _spectra(rows, centre, hop, variance)
    count, cells = len(out), spectra.coefficients.shape[1] - 3
    gated = kernels.empty((count, cells + 1, hop + 1), spectra.coefficients.dtype)
    by_frequency = mixes.swapaxes(1, 2).repeat(np.diff(_band_ends(hop)), axis=2)
    kernels.at_each_place(frames.gate, gated.shape, (spectra, by_frequency, gated))
    del spectra  # before the next copy is made
    arguments = np.fft.irfft(gated, norm="ortho"), _window(hop), rows.scale.copy(), first, out.reshape(count, -1)
    kernels.at_each_place(frames.overlap, (count, cells, hop), arguments)


def moments(centre: Floats, noise: FrameNoise, rows: GateInput) -> Moments:
    """Return the sums of a fit on one tile, with a row for each band of each row.

    The squares are the coefficients', which exceed the rebuilt samples' a little.
    """
    hop = noise.variance.shape[1] - 1
    spectra, _ = _spectra(rows, centre, hop, noise.variance)
    live = rows.live()[:, 0, 0]
    in_cells = np.add.reduceat(live, np.arange(0, live.shape[1], hop), axis=1, dtype=float)
    weights = np.zeros((len(live), in_cells.shape[1] + 1))  # the share of each frame that is live
    weights[:, :-1] += in_cells / (2 * hop)
    weights[:, 1:] += in_cells / (2 * hop)

    coefficients, dtype = spectra.coefficients, rows.values.dtype
    correlation = (noise.covariance / noise.variance).astype(coefficients.dtype, "C").view(dtype)
    sums = np.zeros((len(live), GATES + 1, GATES, hop + 1), dtype)
    variance = noise.variance.astype(dtype, "C")
    tones.add_moments(coefficients.view(dtype), variance, correlation, spectra.local_variance, weights, sums)
    sums[..., 1:-1] *= 2  # for the negative frequencies, which the two ends lack
    by_band = np.add.reduceat(sums, _band_ends(hop)[:-1], 3, float).transpose(0, 3, 1, 2).reshape(-1, GATES + 1, GATES)
    samples = in_cells.sum(axis=1)
    total_variance = hop * (weights * spectra.local_variance[:, 1:-1]).sum(axis=1)
    products, divergences = by_band[:, :GATES].copy(), by_band[:, GATES].copy()
    return Moments(products, divergences, samples.repeat(BANDS), total_variance.repeat(BANDS))


def band_variance(noise: FrameNoise) -> Floats:
    """Return the mean variance of a coefficient, with a row for each band of each row."""
    ends = _band_ends(noise.variance.shape[1] - 1)
    return np.reshape(np.add.reduceat(noise.variance, ends[:-1], axis=1) / np.diff(ends), (-1, 1))
