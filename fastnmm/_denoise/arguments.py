"""Checking the data and the options of a call."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise.layout import Layout
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.methods.table import METHODS
from fastnmm._denoise.noise.model import NoiseModel
from fastnmm._denoise.noise.table import MODELS
from fastnmm._denoise.transforms import wavelets
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape, Sliceable, Tiles, source, tiles_of
from fastnmm._inputs import checks

MOST_SAMPLES = 1 << 42  # Dask's graph for them has a million tasks
MOST_BROADCAST = 1 << 32  # such a view takes no memory, so nothing else bounds the time of a call


class Data(NamedTuple):
    """An array that may have gaps."""

    values: Sliceable
    mask: Array | None

    @classmethod
    def of(cls, given: Any, name: str) -> "Data":
        values, mask = source(given, name, checks.split_mask)
        checks.numeric_dtype(values.dtype, name)
        if math.prod(values.shape) > MOST_SAMPLES:
            raise ValueError(f"{name} has {math.prod(values.shape):,} samples, and the limit is {MOST_SAMPLES:,}")
        if 0 in getattr(values, "strides", ()) and values.size > MOST_BROADCAST:
            raise ValueError(f"{name} is broadcast to {values.size:,} samples, and the limit is {MOST_BROADCAST:,}")
        return cls(values, mask)

    def tiles(
        self, layout: Layout, workers: int | None, progress: bool = False, operand: Sliceable | None = None
    ) -> Tiles:
        return tiles_of(layout, self.values, mask=self.mask, operand=operand, workers=workers, progress=progress)

    def masked_like(self, given: Any, result: Array) -> Array:
        """A masked array comes back as one."""
        if self.mask is not None:
            return np.ma.masked_array(result, self.mask.copy())
        return np.ma.masked_array(result, False) if isinstance(given, np.ma.MaskedArray) else result


class Options(NamedTuple):
    """The arguments that `denoise` and `fit_denoiser` share, as they were given."""

    sigma: Any
    axes: Any
    channel_axis: Any
    method: str
    wavelet: Any
    levels: Any
    noise: str
    noise_sample: Any
    workers: int | None
    progress: bool

    def noise_model(self) -> NoiseModel:
        checks.choice(self.noise, "noise", MODELS)
        model = MODELS[self.noise]
        if self.sigma is not None and self.noise_sample is not None:
            raise ValueError("sigma and noise_sample cannot both be given: the sample sets the noise")
        if self.sigma is not None and not model.takes_sigma:
            raise ValueError(f"sigma cannot be given with noise={self.noise!r}, where the data sets the noise")
        if self.noise_sample is not None and not model.takes_sample:
            raise ValueError(f"noise_sample cannot be given with noise={self.noise!r}, where the data sets the noise")
        return model

    def method_for(self, layout: Layout) -> AnyMethod:
        checks.choice(self.method, "method", METHODS)
        method = METHODS[self.method]
        if layout.channels > method.most_channels:
            raise ValueError(
                f"x has {layout.channels:,} channels, and the limit of method={self.method!r} is "
                f"{method.most_channels:,}: to take them one by one, pass axes={layout.axes} and no channel_axis"
            )

        taps = None if self.wavelet is None else wavelets.wavelet_taps(self.wavelet)
        levels = None if self.levels is None else checks.count(self.levels, "levels", 1)
        most = max(max(layout.signal_shape) - 1, 1).bit_length()
        if levels and levels > most and all(layout.shape):
            raise ValueError(f"levels is {levels}, but x has room for {most} at most")
        return _method(method, layout.signal_shape, taps, levels and min(levels, most))


@functools.lru_cache(64)
def _method(kind: type[AnyMethod], shape: Shape, wavelet: wavelets.Wavelet | None, levels: int | None) -> AnyMethod:
    """A method holds no data, so calls can share it, and the tables that it has worked out."""
    return kind(shape, wavelet, levels)
