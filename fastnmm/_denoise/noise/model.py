"""What a model of noise sees, and what it must say.

After `Noise.stabilise`, the noise of a wavelet coefficient has the variance scale² × V(band) × g(position).
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import spectra
from fastnmm._denoise.noise.brightness import Counts, Curves
from fastnmm._denoise.transforms.wavelets import Transform, dimensions
from fastnmm._engine.tiles import Shape
from fastnmm._types import Array

HALO = 10  # a survey's tiles have at least so much around them, where the signal does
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
    def ndim(self) -> int:
        return dimensions(self.shape)

    @property
    def channels(self) -> int:
        return int(self.unit.shape[1])

    def greatest(self, by_row: Array) -> Array:
        """Return each signal's greatest figure over its channels."""
        return np.asarray(by_row.reshape(self.unit.shape).max(axis=1))

    def of_signals(self, signals: Array) -> "Survey":
        """Return the survey of some numbered signals."""
        if len(signals) == self.signals:
            return self
        rows = np.ravel(signals[:, None] * self.channels + np.arange(self.channels))
        tiles = [
            Tile(tile.values[rows], tile.core, *(flags if flags is None else flags[rows] for flags in tile[2:]))
            for tile in self.tiles
        ]
        given = None if self.given is None else self.given[signals]
        return dataclasses.replace(self, tiles=tiles, unit=self.unit[signals], given=given)


@dataclass(frozen=True)
class Noise:
    """The noise of a stack of signals, under any model. It is a record, as `records.py` means that.

    A model starts from `white`, and adds the parts that it needs.
    """

    model: Array  # (signals,): its name
    unit: Array  # (signals, channels): that of the survey
    sigma: Array  # (signals, channels): the typical standard deviation of a sample; 0 leaves a channel as it is
    scale: Array  # (signals, channels): the same after `stabilise`
    exact: Array  # (signals,): whether the levels are so well known that SURE's own value can be reported
    keeps_patches: Array  # (signals,): whether constant patches are data, as runs of zeros are among counts

    stabiliser: Counts | None = None
    local: Curves | None = None
    spectrum: Array | None = None  # (signals, channels, ...): what the methods assume; zeros for white noise
    share: Array | None = None  # (signals,): of the flat cells' spectrum in that

    # (signals, channels): what was measured, only to be reported, as in `FittedNoise`.
    gain: Array | None = None
    constant: Array | None = None
    correlation: Array | None = None

    @classmethod
    def white(cls, survey: Survey, model: str, sigma: Array) -> "Noise":
        """Return noise with V = g = 1."""
        sigma = sigma.reshape(survey.unit.shape).astype(float)
        return cls(
            model=np.full(survey.signals, model),
            unit=survey.unit,
            sigma=sigma,
            scale=sigma,
            exact=np.full(survey.signals, survey.given is not None),
            keeps_patches=np.zeros(survey.signals, bool),
        )

    @property
    def stabilises(self) -> bool:
        """Whether `stabilise` changes anything."""
        return self.stabiliser is not None and bool(self.stabiliser.photon.any())

    @property
    def can_refuse(self) -> bool:
        """Whether `check` can raise."""
        return self.stabiliser is not None and bool(np.count_nonzero(self.stabiliser.is_raw))

    def check(self, values: Array) -> None:
        """Refuse values that the model cannot have made. Gaps are NaN or infinite."""
        if self.can_refuse and ((values < 0) & np.isfinite(values)).any():
            raise ValueError("x has negative values, but noise='poisson' takes counts")

    def stabilise(self, values: Array) -> None:
        """Check a contiguous stack, and transform it in place so that its noise is even. Gaps stay gaps."""
        if self.stabiliser:
            self.check(values)
            self.stabiliser.stabilise(values)

    def restore(self, estimate: Array, tile: Shape | None = None) -> None:
        """Undo `stabilise`, in place, for a contiguous estimate of the mean that is made of whole tiles."""
        if self.stabiliser:
            self.stabiliser.restore(estimate, tile or estimate.shape[1:])

    def covariances(self, transform: Transform) -> Array | None:
        """Return (rows, bands, lags): V, the covariance at each later `Transform.lags`, and zeros. None is white."""
        if self.spectrum is None or not self.spectrum.any():
            return None
        return spectra.of_bands(self.spectrum.reshape(-1, *self.spectrum.shape[2:]), transform)

    def variance_of_means(self, boxes: tuple[Shape, ...]) -> Array | None:
        """Return (rows, boxes): the variance of a box's mean over that for white noise, or None if all are white."""
        if self.spectrum is None or not self.spectrum.any():
            return None
        return spectra.of_boxes(self.spectrum.reshape(-1, *self.spectrum.shape[2:]), boxes)

    def power(self, count: int) -> Array | None:
        """Return V for each row of 1-D signals in `count` equal bands of frequency, or None if all are white."""
        if self.spectrum is None or not self.spectrum.any():
            return None
        return spectra.in_equal_bands(self.spectrum.reshape(self.scale.size, -1), count)

    def local_variance(self, values: Array) -> Array | None:
        """Return g for each sample of a stabilised stack of channels, or None if it is 1 everywhere.

        The gates average it over each coefficient's support, and only then hold it above 0.
        """
        return None if self.local is None else self.local.at(values)


class NoiseModel(NamedTuple):
    """`fit_components(channels, noise, components, forward)` gives the noise of the channels' principal components.

    Both of its surveys are stabilised. The components are `forward` times the channels, in units of their `scale`.
    """

    fit: Callable[[Survey], Noise]
    fit_components: Callable[[Survey, Noise, Survey, Array], Noise]
    takes_sigma: bool = False
    takes_sample: bool = False
