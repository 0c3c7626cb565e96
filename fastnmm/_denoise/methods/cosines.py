"""Gating a signal of one axis in local cosines, whose narrow bands part a hum or a voice from its neighbours.

A frame is the signal under a sine window, and frames overlap by half. Each cosine is paired with the sine of its
frequency, as a complex coefficient, so that what is removed does not depend on the phase of a tone. A coefficient's
energy is the mean square of it and of the same frequency in the frames on either side.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.methods.gating import LEAST_VARIANCE
from fastnmm._denoise.methods.mixes import Moments
from fastnmm._denoise.noise.curves import Curves
from fastnmm._denoise.noise.model import Noise
from fastnmm._engine.tiles import box_shape, kernels_of
from fastnmm._kernels.formulas.gates import GATES, TINY, each_gate, gate_divergence, removed_share
from fastnmm._kernels.formulas.programs import GateInput
from fastnmm._types import Array, Floats, Integers

HOPS = 128, 512, 2048  # half of each window: at 44 kHz, for consonants, for vowels and for a hum
FEWEST_FRAMES = 32
NEIGHBOURS = 3
REACH = 3  # hops around a sample that its estimate looks at
BANDS = 16  # of frequency, each with its own mixes
SUMMING = 2  # the lowest frequencies, which make up all but a sixtieth of the sum of a frame
AT_ONCE = 1 << 16  # samples
COPIES = 24  # of those, at most
LOUDEST = 1e9  # in units of the noise; the energy of anything louder could overflow float32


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


def frame_noise(noise: Noise, hop: int) -> FrameNoise:
    """Return what the noise's spectrum gives each coefficient, with what the window lets in from other frequencies."""
    size = 4 * hop
    power = noise.power(size)
    if power is None:
        by_lag = np.eye(1, size)
    else:
        half_step = np.exp(-0.5j * np.pi / size * np.arange(size))
        by_lag = (np.fft.rfft(power, 2 * size)[:, :size] * half_step).real / size

    lags = np.fft.ifftshift(np.arange(-2 * hop, 2 * hop))
    overlap = np.fft.irfft(np.abs(np.fft.rfft(_window(hop), size)) ** 2) / (2 * hop)
    own, following = (np.fft.rfft(overlap * by_lag[:, np.abs(lags + shift)])[:, ::2] for shift in (0, hop))
    shape = noise.scale.size, hop + 1
    variance = np.maximum(own.real, np.full(shape, LEAST_VARIANCE))
    if isinstance(noise.local, Curves):  # photons are skewed, so gating the sum of each frame would lose some of them
        variance[noise.local.slope.ravel() != 0, :SUMMING] = LEAST_VARIANCE
    return FrameNoise(variance, np.broadcast_to(following, shape))


class _Frames:
    """The frames that cover the core of some rows, in units of their noise, with one more frame at either end."""

    def __init__(self, rows: GateInput, centre: Floats, hop: int) -> None:
        self.rows = rows
        self.hop = hop
        self.dtype = rows.values.dtype
        self.kernels = kernels_of(rows.values)
        self.window = self._table(_window(hop))

        per_scale = np.divide(1, rows.scale, out=np.zeros_like(rows.scale), where=rows.scale > 0)
        samples = (self._around_core(rows.values) - self._table(centre)[:, None]) * self._table(per_scale)[:, None]
        spectra = np.fft.rfft(self._cut(np.clip(samples, -LOUDEST, LOUDEST)) * self.window, norm="ortho")
        self.coefficients = spectra[:, 1:-1]
        self.before, self.after = spectra[:, :-2], spectra[:, 2:]
        squares = spectra.real**2 + spectra.imag**2
        self.own_squares = squares[:, 1:-1]
        self.squares = squares[:, :-2] + self.own_squares + squares[:, 2:]

        self.local_variance = np.ones((1, 1, 1), self.dtype)
        if rows.local_variance is not None:
            self.local_variance = np.maximum(self._frame_means(self._around_core(rows.local_variance)), TINY)

    def _table(self, figures: Floats) -> Array:
        """Return fitted figures in the precision of the values, and where those lie."""
        return self.kernels.table(figures.astype(self.dtype))  # type: ignore[no-any-return]

    def _around_core(self, stack: Array) -> Array:
        """Return the samples under the frames, with mirrored edges."""
        core = self.rows.core[2]
        first = core.start - 2 * self.hop
        stop = core.stop + (core.start - core.stop) % self.hop + 2 * self.hop
        beyond = max(-first, 0), max(stop - stack.shape[3], 0)
        inside = stack[:, 0, 0, max(first, 0) : stop]
        return np.pad(inside, [(0, 0), beyond], "symmetric") if any(beyond) else inside

    def _cut(self, samples: Array) -> Array:
        halves = samples.reshape(len(samples), -1, self.hop)
        return np.concatenate([halves[:, :-1], halves[:, 1:]], axis=2)

    def _frame_means(self, samples: Array) -> Array:
        means: Array = (self._cut(samples)[:, 1:-1] * self.window**2).sum(axis=2, keepdims=True) / self.hop
        return means

    def _energy(self, variance: Floats) -> Array:
        with np.errstate(over="ignore"):
            energy: Array = self.squares * self._table(1 / (NEIGHBOURS * variance))[:, None]
            return energy if self.rows.local_variance is None else energy / self.local_variance

    def removed(self, variance: Floats, mixes: Floats) -> Array:
        """Return what mixes[row, band] remove from the core, in the units of the values."""
        by_frequency = self._table(mixes.repeat(np.diff(_band_ends(self.hop)), axis=1))
        share = removed_share(self._energy(variance), *by_frequency.transpose(2, 0, 1)[:, :, None])  # type: ignore[arg-type]
        frames = np.fft.irfft(self.coefficients * share, norm="ortho") * self.window
        samples = (frames[:, :-1, self.hop :] + frames[:, 1:, : self.hop]).reshape(len(frames), -1)
        removed: Array = samples[:, : box_shape(self.rows.core)[2]] * self._table(self.rows.scale)[:, None]
        return removed

    def moments(self, variance: Floats, covariance: Array) -> Moments:
        """Return the sums of a fit. The squares are the coefficients', which exceed the rebuilt samples' a little."""
        live = self.rows.live()[:, 0, 0]
        weights = self._frame_means(np.pad(live, [(0, 0), (2 * self.hop, -live.shape[1] % self.hop + 2 * self.hop)]))
        energy = self._energy(variance)
        variance = variance.astype(self.dtype)[:, None]
        covariance = covariance.astype(self.coefficients.dtype)[:, None]
        along_neighbours = (self.coefficients.conj() * (self.after * covariance.conj() + self.before * covariance)).real
        response = (self.own_squares * variance + along_neighbours) / np.maximum(self.squares, TINY)

        gates: Array = np.stack(each_gate(energy))  # type: ignore[arg-type]
        slopes = gate_divergence(gates, variance, response) * (weights * self.local_variance)  # type: ignore[arg-type]
        products = np.einsum("irfk,jrfk->rkij", gates * (self.own_squares * weights), gates)

        def by_band(sums: Array) -> Floats:
            doubled = 2.0 * sums.astype(float)  # for the negative frequencies, which the two ends lack
            doubled[:, [0, -1]] /= 2
            return np.add.reduceat(doubled, _band_ends(self.hop)[:-1], axis=1).reshape(-1, *sums.shape[2:])

        samples = live.sum(axis=1, dtype=float)
        total_variance = self.hop * (weights * self.local_variance).sum(axis=(1, 2), dtype=float)
        divergences = np.einsum("irfk->rki", slopes).reshape(len(live), -1, GATES)
        return Moments(by_band(products), by_band(divergences), samples.repeat(BANDS), total_variance.repeat(BANDS))


def _in_frames(rows: GateInput, centre: Floats, hop: int) -> Iterator[tuple[slice, _Frames]]:
    """Yield the frames of a few rows at a time, since the work on them takes many copies."""
    count = max(kernels_of(rows.values).at_once(AT_ONCE) // box_shape(rows.core)[2], 1)
    for start in range(0, len(centre), count):
        some = slice(start, start + count)
        yield some, _Frames(rows.rows(some), centre[some], hop)


def removed(rows: GateInput, centre: Floats, hop: int, variance: Floats, mixes: Floats, tile_width: int) -> Array:
    """Return what mixes[row, band] remove from the core of some rows. A CPU finds it a tile at a time."""
    core = rows.core[2]
    tile_width *= max(kernels_of(rows.values).at_once(AT_ONCE) // AT_ONCE, 1)
    out = np.empty_like(rows.crop(rows.values))
    for start in range(core.start, core.stop, tile_width):
        tile = rows._replace(core=(*rows.core[:2], slice(start, min(start + tile_width, core.stop))))
        for some, frames in _in_frames(tile, centre, hop):
            out[some, 0, 0, start - core.start :][:, :tile_width] = frames.removed(
                variance[some, : hop + 1], mixes[some]
            )
    return out


def moments(centre: Floats, hop: int, noise: FrameNoise, rows: GateInput) -> Moments:
    """Return the sums of a fit on one tile, with a row for each band of each row."""
    parts = [
        frames.moments(noise.variance[some], noise.covariance[some]) for some, frames in _in_frames(rows, centre, hop)
    ]
    return Moments(*map(np.concatenate, zip(*parts, strict=True)))


def band_variance(noise: FrameNoise) -> Floats:
    """Return the mean variance of a coefficient, with a row for each band of each row."""
    ends = _band_ends(noise.variance.shape[1] - 1)
    return np.reshape(np.add.reduceat(noise.variance, ends[:-1], axis=1) / np.diff(ends), (-1, 1))
