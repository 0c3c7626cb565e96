"""What a method of denoising must do."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.preparation import Preparation
from fastnmm._denoise.transforms.wavelets import Wavelet
from fastnmm._engine.tiles import Piece, Shape, Tiling
from fastnmm._types import Array, Floats


class HasError(Protocol):
    @property
    def error(self) -> Floats | None:
        """By signal and channel, SURE's estimate of the squared error of a sample, over the noise's scale²."""


Fit = TypeVar("Fit", bound=HasError)


class Method(ABC, Generic[Fit]):
    """A method, with the choices that follow from the shape of the signals that it is fitted on.

    Its `Fit` is a record, as `records.py` means that.
    """

    takes_local_variance: ClassVar[bool]
    takes_background: ClassVar[bool] = False
    needs_whole_signal: ClassVar[bool]
    most_channels: ClassVar[float] = math.inf

    @abstractmethod
    def __init__(self, shape: Shape, channels: int, wavelet: Wavelet | None, levels: int | None) -> None: ...

    @property
    @abstractmethod
    def reach(self) -> Shape:
        """How far around its sample tiles `fit` looks."""

    @abstractmethod
    def tiling(self, shape: Shape, dtype: np.dtype[Any]) -> Tiling:
        """Return how `apply` needs a signal of this shape cut."""

    @abstractmethod
    def fit(self, survey: Survey, noise: Noise, model: NoiseModel) -> Fit:
        """Return the fit on stabilised sample tiles."""

    def fit_whole(self, fit: Fit, preparation: Preparation, stack: Piece, workers: int | None) -> Fit:
        """Return the fit, with what a method that needs whole signals would otherwise find anew in each `apply`."""
        return fit

    @abstractmethod
    def apply(
        self, fit: Fit, preparation: Preparation, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        """Denoise the core of a piece, which is cut as `tiling` says from signals of `shape`, into `out`."""


AnyMethod = Method[Any]
