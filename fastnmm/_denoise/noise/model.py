"""What a model of noise sees, and what it must say.

After `Noise.stabilise`, the noise of a wavelet coefficient has the variance scale² × V(band) × g(position).
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import anscombe, spectra
from fastnmm._denoise.noise.curves import Curves
from fastnmm._denoise.transforms.wavelets import Transform
from fastnmm._engine import pool
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape, grid

Result = TypeVar("Result")

HALO = 10  # a survey's tiles have at least so much around them, where the signal does
REACH = 2  # how far around a sample `Noise.local_variance` may look
FEWEST_SAMPLES = 16  # a shorter signal says too little of its noise, and is left as it is


@dataclass(frozen=True)
class Survey:
    """Sample tiles of a stack of signals. Their values are the data's over `unit`."""

    tiles: Sequence[Tile]
    shape: Shape  # of one whole signal
    unit: Array  # (signals, channels): a power of two
    given: Array | None  # (signals, channels): the user's sigmas, over `unit`
    sample: Sequence[Tile] | None  # of the user's noise sample, with a row for each channel
    takes_local_variance: bool  # whether the method can use a g(position)
    workers: int | None

    @property
    def signals(self) -> int:
        return int(self.unit.shape[0])

    @property
    def channels(self) -> int:
        return int(self.unit.shape[1])

    def map(self, function: Callable[[Tile], Result], tiles: Sequence[Tile] | None = None) -> list[Result]:
        """A function of each tile, in parallel."""
        return pool.collect(function, self.tiles if tiles is None else tiles, self.workers)

    def of_signals(self, signals: Array) -> "Survey":
        """The survey of some numbered signals."""
        if len(signals) == self.signals:
            return self
        rows = self.rows_of(signals)
        tiles = [
            Tile(tile.values[rows], tile.core, *(flags if flags is None else flags[rows] for flags in tile[2:]))
            for tile in self.tiles
        ]
        given = None if self.given is None else self.given[signals]
        return dataclasses.replace(self, tiles=tiles, unit=self.unit[signals], given=given)

    def rows_of(self, signals: Array) -> Array:
        return np.ravel(signals[:, None] * self.channels + np.arange(self.channels))


class BandNoise(NamedTuple):
    """In units of scale², for the bands of one transform."""

    variance: Array  # (rows, bands): V
    covariance: Array  # (rows, bands, lags): with each neighbour of `Transform.lags`, and then zeros


@dataclass(frozen=True)
class Noise:
    """The noise of a stack of signals, under any model. It is a record, as `records.py` means that."""

    model: Array  # (signals,): its name
    unit: Array  # (signals, channels): that of the survey
    sigma: Array  # (signals, channels): the typical standard deviation of a sample; 0 leaves a channel as it is
    scale: Array  # (signals, channels)
    trusted: Array  # (signals,): whether SURE may tune the gates; if not, they are fixed
    exact: Array  # (signals,): whether the levels are so well known that SURE's own value can be reported
    keeps_patches: Array  # (signals,): whether constant patches are data, as runs of zeros are among counts
    counts: Array  # (signals,): whether the values are counts, and so cannot be negative
    gain: Array | None = None  # (signals, channels): the variance is gain × mean + constant, where the gain is not 0
    constant: Array | None = None
    stabilised: Array | None = None  # (signals, channels): whether Anscombe's transform takes the place of g
    curves: Curves | None = None  # which give g
    spectrum: Array | None = None  # (signals, channels, depth, height, width): it gives V; zeros for white noise

    @classmethod
    def white(cls, survey: Survey, model: str, sigma: Array) -> "Noise":
        """V = g = 1."""
        sigma = sigma.reshape(survey.unit.shape).astype(float)
        never = np.zeros(survey.signals, bool)
        return cls(
            model=np.full(survey.signals, model),
            unit=survey.unit,
            sigma=sigma,
            scale=sigma,
            trusted=~never,
            exact=np.full(survey.signals, survey.given is not None),
            keeps_patches=never,
            counts=never,
        )

    @property
    def stabilises(self) -> bool:
        """Whether `stabilise` changes anything."""
        return self.stabilised is not None and bool(self.stabilised.any())

    @property
    def can_refuse(self) -> bool:
        """Whether `check` can raise."""
        return bool(self.counts.any())

    def check(self, values: Array) -> None:
        """Refuse values that the model cannot have made. Gaps are NaN or infinite."""
        if self.can_refuse and ((values < 0) & np.isfinite(values)).any():
            raise ValueError("x has negative values, but noise='poisson' takes counts")

    def stabilise(self, values: Array) -> None:
        """Check a contiguous stack, and transform it in place so that its noise is even. Gaps stay gaps."""
        self.check(values)
        for row, gain, constant in self._stabilised_rows():
            anscombe.stabilise(values[row], gain, constant)

    def restore(self, estimate: Array, tile: Shape | None = None) -> None:
        """Undo `stabilise`, in place, for a contiguous estimate of the mean that is made of whole tiles."""
        for row, gain, constant in self._stabilised_rows():
            anscombe.restore(estimate[row], gain, constant)
        if self.counts.any():
            for box in grid(estimate.shape[1:], tile or estimate.shape[1:]):
                _lift_negatives(estimate[(slice(None), *box)])

    def _stabilised_rows(self) -> list[tuple[int, float, float]]:
        if self.stabilised is None or self.gain is None or self.constant is None:
            return []
        rows = np.flatnonzero(self.stabilised)
        return [(row, float(self.gain.flat[row]), float(self.constant.flat[row])) for row in rows.tolist()]

    def covariances(self, transform: Transform) -> BandNoise | None:
        """None if the noise of every row is white."""
        if self.spectrum is None or not self.spectrum.any():
            return None
        return BandNoise(*spectra.of_bands(self.spectrum.reshape(-1, *self.spectrum.shape[2:]), transform))

    def local_variance(self, values: Array) -> Array | None:
        """g for each sample of a stabilised stack of channels, or None if it is 1 everywhere.

        The gates average it over each coefficient's support, and only then hold it above 0.
        """
        return None if self.curves is None else self.curves.at(values)


def _lift_negatives(stack: Array) -> None:
    """Move each row to the nearest values that are not negative and have the same sum (Michelot's method).

    Merely clipping the ripples around stars would add to their flux.
    """
    for row in stack:
        count = row.size
        while (row < 0).any() and count:
            owed = -row.sum(where=row < 0, dtype=float)
            np.maximum(row, 0, out=row)
            count = np.count_nonzero(row)
            np.subtract(row, owed / max(count, 1), out=row, where=row > 0)


class NoiseModel(NamedTuple):
    """`fit_components(channels, noise, components, forward)` gives the noise of the channels' principal components.

    Both of its surveys are stabilised. The components are `forward` times the channels, in units of their `scale`.
    """

    fit: Callable[[Survey], Noise]
    fit_components: Callable[[Survey, Noise, Survey, Array], Noise]
    takes_sigma: bool = False
    takes_sample: bool = False
