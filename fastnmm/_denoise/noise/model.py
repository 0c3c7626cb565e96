"""What a model of noise sees, and what it must say.

After `Noise.stabilise`, the noise of a wavelet coefficient has the variance scale² × V(band) × g(position).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import anscombe
from fastnmm._denoise.transforms.wavelets import Transform
from fastnmm._engine import pool
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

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
    counts: Array  # (signals,): whether the values are counts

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
        return bool(self.counts.any())

    @property
    def can_refuse(self) -> bool:
        """Whether `check` can raise."""
        return bool(self.counts.any())

    def check(self, values: Array) -> None:
        """Refuse values that the model cannot have made. Gaps are NaN or infinite."""
        if self.can_refuse and ((values < 0) & np.isfinite(values)).any():
            raise ValueError("x has negative values, but noise='poisson' takes counts")

    def stabilise(self, values: Array) -> None:
        """Transform a contiguous stack, in place, so that its noise depends less on its mean. Gaps stay gaps."""
        if self.stabilises:
            anscombe.stabilise(values, self.unit.ravel())

    def restore(self, estimate: Array) -> None:
        """Undo `stabilise`, in place, for a contiguous estimate of the mean."""
        if self.stabilises:
            anscombe.restore(estimate, self.unit.ravel())

    def covariances(self, transform: Transform) -> BandNoise | None:
        """None if the noise of every row is white."""
        return None

    def local_variance(self, values: Array) -> Array | None:
        """g for each sample of a stabilised stack of channels, or None if it is 1 everywhere.

        The gates average it over each coefficient's support, and only then hold it above 0.
        """
        return None


class NoiseModel(NamedTuple):
    """`fit_components(channels, noise, components, forward)` gives the noise of the channels' principal components.

    Both of its surveys are stabilised. The components are `forward` times the channels, in units of their `scale`.
    """

    fit: Callable[[Survey], Noise]
    fit_components: Callable[[Survey, Noise, Survey, Array], Noise]
    takes_sigma: bool = False
    takes_sample: bool = False
