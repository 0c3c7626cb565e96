"""What a method of denoising must do."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.stabilised import Conditions
from fastnmm._denoise.transforms.wavelets import Wavelet
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Piece, Shape, Tiling


class HasError(Protocol):
    @property
    def error(self) -> Array | None:
        """By signal and channel, SURE's estimate of the squared error of a sample, over the noise's scale²."""


Fit = TypeVar("Fit", bound=HasError)


class Method(ABC, Generic[Fit]):
    """A method, with the choices that follow from the shape of the signals that it is fitted on.

    Its `Fit` is a record, as `records.py` means that.
    """

    takes_local_variance: ClassVar[bool]
    needs_whole_signal: ClassVar[bool]
    most_channels: ClassVar[float] = math.inf

    @abstractmethod
    def __init__(self, shape: Shape, wavelet: Wavelet | None, levels: int | None) -> None: ...

    @property
    @abstractmethod
    def reach(self) -> Shape:
        """How far around its sample tiles `fit` looks."""

    @abstractmethod
    def tiling(self, shape: Shape, channels: int) -> Tiling:
        """How `apply` needs a signal of this shape cut."""

    @abstractmethod
    def fit(self, survey: Survey, noise: Noise, model: NoiseModel) -> Fit:
        """Fit on stabilised sample tiles."""

    def settle(self, fit: Fit, conditions: Conditions, stack: Piece, workers: int | None) -> Fit:
        """For a method that needs whole signals: fix what `apply` would otherwise take from the data it is given."""
        return fit

    @abstractmethod
    def apply(
        self, fit: Fit, conditions: Conditions, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        """Denoise the core of a piece, which is cut as `tiling` says from signals of `shape`, into `out`."""


AnyMethod = Method[Any]
