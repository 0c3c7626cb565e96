"""What a method of denoising must do."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.preparation import Preparation
from fastnmm._denoise.transforms.wavelets import Wavelet
from fastnmm._engine.tiles import Piece, Shape, Tiles, Tiling
from fastnmm._types import Array, Floats


class HasError(Protocol):
    @property
    def error(self) -> Floats | None:
        """By signal and channel, SURE's estimate of the squared error of a sample, over the noise's scale²."""


MethodFit = TypeVar("MethodFit", bound=HasError)


class Method(ABC, Generic[MethodFit]):
    """A method, with the choices that follow from the shape of the signals that it is fitted on.

    Its `MethodFit` is a record, as `records.py` means that.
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

    def check_size(self, tiles: Tiles) -> None:
        size = tiles.axes.signal_size
        if self.needs_whole_signal and size > tiles.largest_whole_signal:
            raise ValueError(
                f"the classic methods transform a signal whole, and one of {size:,} samples is too large for a task, "
                f"whose limit is {tiles.largest_whole_signal:,}; use method='surelet', which works tile by tile, or "
                "load x"
            )

    @abstractmethod
    def tiling(self, shape: Shape, dtype: np.dtype[Any]) -> Tiling:
        """Return how `apply` needs a signal of this shape cut."""

    @abstractmethod
    def fit(self, survey: Survey, noise: Noise, model: NoiseModel) -> MethodFit:
        """Return the fit on stabilised sample tiles."""

    def fit_whole(self, fit: MethodFit, preparation: Preparation, stack: Piece, workers: int | None) -> MethodFit:
        """Return the fit, with what a method that needs whole signals would otherwise find anew in each `apply`."""
        return fit

    @abstractmethod
    def apply(
        self, fit: MethodFit, preparation: Preparation, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        """Denoise the core of a piece, which is cut as `tiling` says from signals of `shape`, into `out`."""


AnyMethod = Method[Any]
