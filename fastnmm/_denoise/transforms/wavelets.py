"""Wavelets, and the bands that they split a signal into."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine.tiles import Shape
from fastnmm._types import Floats, Integers

Wavelet = tuple[float, ...]  # the low-pass analysis filter, as PyWavelets lists it

ORTHOGONAL_WITHIN = 1e-9  # PyWavelets' tables of orthogonal wavelets are good to 1e-10, and dmey only to 1e-3

# By the number of dimensions.
_WIDEST_HALO = {1: math.inf, 2: 128, 3: 48}  # beyond which a tile would be mostly halo
_UNSPLIT_OCTAVES = {1: 4, 2: 2, 3: 1}  # of each axis, so that the coarsest band has enough coefficients to fit on
_HALVINGS = {1: 10, 2: 9, 3: 9}  # of all axes together: what is not split then holds 0.2% of white noise at most


def dimensions(shape: Shape) -> int:
    """Return how many axes are longer than 1, or 1 if none is."""
    return max(len(shape) - shape.count(1), 1)


def wavelet_taps(wavelet: Any) -> Wavelet:
    """Return the filter of a user's `wavelet` argument."""
    import pywt

    if not isinstance(wavelet, str | pywt.Wavelet):
        raise TypeError(f"wavelet must be a name or a pywt.Wavelet, not {wavelet!r}")
    try:
        wavelet = pywt.Wavelet(wavelet) if isinstance(wavelet, str) else wavelet
    except (ValueError, TypeError):
        raise ValueError(f"wavelet {wavelet!r} is not among pywt.wavelist(kind='discrete')") from None
    if not _is_orthogonal(*np.array(wavelet.filter_bank)):
        raise ValueError(f"wavelet {wavelet.name!r} is not exactly orthogonal; use haar, or a db, sym or coif wavelet")
    return tuple(map(float, wavelet.dec_lo))


def _is_orthogonal(low: Floats, high: Floats, low_back: Floats, high_back: Floats) -> bool:
    """Return whether all four filters are an orthogonal wavelet's. The first of rbio1.3 is, but not the others."""
    if low.size % 2:
        return False
    overlaps = np.correlate(low, low, "full")[low.size - 1 :: 2]
    mirror = low[::-1] * (-1.0) ** np.arange(low.size)
    errors = [
        np.abs(overlaps - (np.arange(overlaps.size) == 0)).max(),
        min(np.abs(high - mirror).max(), np.abs(high + mirror).max()),
        np.abs(low_back - low[::-1]).max(),
        np.abs(high_back - high[::-1]).max(),
    ]
    return bool(np.max(errors) <= ORTHOGONAL_WITHIN)


named = functools.cache(wavelet_taps)


def filter_pair(wavelet: Wavelet) -> Floats:
    """Return the low-pass and high-pass filters, in the order in which they meet the samples."""
    return np.array([wavelet[::-1], np.multiply(wavelet, (-1.0) ** np.arange(len(wavelet)))])


@functools.lru_cache(64)
def cascade(wavelet: Wavelet, levels: int) -> Floats:
    """Return the low-pass and high-pass filters from the samples straight to the last of so many levels."""
    if not levels:
        return np.ones((2, 1))
    low = cascade(wavelet, levels - 1)[0]
    step = 1 << (levels - 1)
    both = np.zeros((2, low.size + (len(wavelet) - 1) * step))
    for tap, weights in enumerate(filter_pair(wavelet).T):
        both[:, tap * step : tap * step + low.size] += weights[:, None] * low
    return both


def usual_depth(shape: Shape, taps: int) -> Shape:
    """Return how many levels split each axis. A short axis drops out early, and the others then go deeper."""
    ndim = dimensions(shape)
    most = [max(length.bit_length() - 1 - _UNSPLIT_OCTAVES[ndim], 1) if length > 1 else 0 for length in shape]
    levels = 1
    while sum(min(levels, limit) for limit in most) < _HALVINGS[ndim] and levels < max(most):
        if (taps - 1) * (2 ** (levels + 1) - 1) > _WIDEST_HALO[ndim]:
            break
        levels += 1
    return tuple(min(levels, limit) for limit in most)


class Band(NamedTuple):
    level: int  # 0 is the finest
    high: tuple[bool, ...]  # whether it is high-pass along depth, height and width


@dataclass(frozen=True)
class Transform:
    """A wavelet, and how many levels split depth, height and width."""

    wavelet: Wavelet
    depth: Shape

    @functools.cached_property
    def ndim(self) -> int:
        return sum(levels > 0 for levels in self.depth)

    @functools.cached_property
    def levels(self) -> int:
        return max(self.depth)

    @functools.cached_property
    def reach(self) -> Shape:
        """How far along each axis a sample's estimate looks, in the undecimated transform."""
        return tuple(
            (len(self.wavelet) - 1) * (2**levels - 1) + self.neighbourhood(levels - 1)[-1] if levels else 0
            for levels in self.depth
        )

    @functools.cached_property
    def smooth_variance(self) -> float:
        """The variance of the unit white noise that is left when every detail band is removed."""
        lows = [cascade(self.wavelet, levels)[0] for levels in self.depth]
        squares = math.prod(float(np.sum(np.convolve(low, low[::-1]) ** 2)) for low in lows)
        return math.ldexp(squares, -2 * sum(self.depth))

    def split_axes(self, level: int) -> list[int]:
        return [axis for axis, levels in enumerate(self.depth) if levels > level]

    @functools.cached_property
    def bands(self) -> tuple[Band, ...]:
        """The detail bands, finest first. A level's band number b is high-pass along its k-th axis if bit k is set."""
        bands = []
        for level in range(self.levels):
            axes = self.split_axes(level)
            for number in range(1, 1 << len(axes)):
                high = [axis for bit, axis in enumerate(axes) if number >> bit & 1]
                bands.append(Band(level, tuple(axis in high for axis in range(3))))
        return tuple(bands)

    def filters(self, band: Band) -> list[Floats]:
        """Return a band's filter along each axis. Each has unit norm."""
        return [
            cascade(self.wavelet, min(levels, band.level + 1))[int(high)]
            for levels, high in zip(self.depth, band.high, strict=True)
        ]

    def neighbourhood(self, level: int) -> range:
        """Return the offsets, along each split axis, of the coefficients whose mean square drives the gates.

        Coarse bands are smooth, so coefficients half a level's step apart say more than adjacent ones. With only one
        axis there are five, since three would be too few.
        """
        spacing = 1 << max(level - 1, 0)
        reach = 2 * spacing if self.ndim == 1 and level else spacing
        return range(-reach, reach + 1, spacing)

    def lags(self, level: int) -> Integers:
        """Return the whole neighbourhood, with a row of three offsets for each coefficient, and its centre first."""
        along = [self.neighbourhood(level) if levels > level else [0] for levels in self.depth]
        return np.array(sorted(itertools.product(*along), key=any))
