"""What is known before a fit, and what a fit finds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise.banks import Wavelet
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape


class Recipe(NamedTuple):
    """A method, with the choices that follow from the shape of the signals that it was fitted on."""

    method: str
    wavelets: tuple[Wavelet, ...]
    depth: Shape  # how many levels split each axis
    poisson: bool

    @property
    def ndim(self) -> int:
        return max(sum(map(bool, self.depth)), 1)


class Fits(NamedTuple):
    """The first axis of each field is the signal, and the second the channel or component. Some may be unused."""

    sigma: Array
    level: Array  # for the gaps that are far from any data
    mse: Array
    weights: Array  # the default method's mixes (wavelets, bands, gates), or the classic thresholds (levels, bands)
    component_sigma: Array
    forward: Array  # from channels to components
    back: Array

    @classmethod
    def begun(cls, sigma: Array, level: Array) -> "Fits":
        unused = np.empty((*sigma.shape, 0))
        return cls(sigma, level, np.zeros(sigma.shape), unused, sigma, unused, unused)

    @classmethod
    def joined(cls, parts: Sequence["Fits"]) -> "Fits":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def of(self, signals: Any) -> "Fits":
        """The fits of some numbered signals. A single fit serves every number."""
        numbers = np.ravel(signals) % len(self.sigma)
        return Fits(*(field[numbers] for field in self))
