"""Checking the data and the options of a call."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise.layout import Layout
from fastnmm._denoise.methods.classic import BayesShrink, SureShrink, VisuShrink
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.methods.surelet import SureLet
from fastnmm._denoise.noise.model import NoiseModel
from fastnmm._denoise.noise.table import MODELS
from fastnmm._denoise.transforms import wavelets
from fastnmm._engine import gpu
from fastnmm._engine.tiles import Shape, SignalAxes, Sliceable, Tiles, back_end_for, source
from fastnmm._inputs import checks
from fastnmm._types import Array, Mask

# The values of the `method` argument. The first is the default.
METHODS: dict[str, type[AnyMethod]] = {
    "surelet": SureLet,
    "sure": SureShrink,
    "universal": VisuShrink,
    "bayes": BayesShrink,
}

MOST_SAMPLES = 1 << 42  # Dask's graph for them has a million tasks
MOST_BROADCAST = 1 << 32  # such a view takes no memory, so nothing else bounds the time of a call


class Data(NamedTuple):
    """An array that may have gaps."""

    values: Sliceable
    mask: Mask | None = None
    is_masked_array: bool = False
    device: gpu.Device = None  # that denoises it

    @classmethod
    def of(cls, given: Any, name: str, complex_ok: bool = False, device: gpu.Device = None) -> "Data":
        values, mask = source(given, name, checks.split_mask)
        checks.numeric_dtype(values.dtype, name, complex_ok)
        size = math.prod(values.shape)
        if size > MOST_SAMPLES:
            raise ValueError(f"{name} has {size:,} samples, and the limit is {MOST_SAMPLES:,}")
        if size > MOST_BROADCAST and 0 in getattr(values, "strides", ()):
            raise ValueError(f"{name} is broadcast to {size:,} samples, and the limit is {MOST_BROADCAST:,}")
        return cls(values, mask, isinstance(given, np.ma.MaskedArray), device)

    @property
    def is_complex(self) -> bool:
        return bool(self.values.dtype.kind == "c")

    def tiles(
        self, layout: Layout, workers: int | None, progress: bool = False, operand: Sliceable | None = None
    ) -> Tiles:
        return back_end_for(self.values)(layout, self.values, self.mask, operand, workers, progress, self.device)

    def masked_like(self, result: Array) -> Array:
        """Return the result as a masked array if the data came as one."""
        if self.mask is not None:
            return np.ma.masked_array(result, self.mask.copy())
        return np.ma.masked_array(result, False) if self.is_masked_array else result


class Options(NamedTuple):
    """The arguments that `denoise` and `fit_denoiser` share, as they were given."""

    sigma: Any
    axes: Any
    channel_axis: Any
    method: str = "surelet"
    wavelet: Any = None
    levels: Any = None
    noise: str = "auto"
    noise_sample: Any = None
    workers: int | None = None
    progress: bool = False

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

    def method_for(self, layout: Layout, unpacked: SignalAxes, has_map: bool = False) -> AnyMethod:
        """Return the method for an array's signals, which it will see with their channels `unpacked`."""
        checks.choice(self.method, "method", METHODS)
        method = METHODS[self.method]
        if unpacked.channels > method.most_channels:
            raise ValueError(
                f"x has {unpacked.channels:,} real channels, and the limit of method={self.method!r} is "
                f"{method.most_channels:,}: to take them one by one, pass axes={layout.axes} and no channel_axis"
            )
        if has_map and not method.takes_local_variance:
            raise ValueError(
                f"method={self.method!r} needs one sigma for each signal and channel; 'surelet' takes a map of them"
            )

        taps = None if self.wavelet is None else wavelets.wavelet_taps(self.wavelet)
        levels = None if self.levels is None else checks.count(self.levels, "levels", 1)
        most = max(max(layout.signal_shape) - 1, 1).bit_length()
        if levels and levels > most and all(layout.shape):
            raise ValueError(f"levels is {levels}, but x has room for {most} at most")
        return _method(method, unpacked.signal_shape, unpacked.channels, taps, levels and min(levels, most))


@functools.lru_cache(64)
def _method(
    kind: type[AnyMethod], shape: Shape, channels: int, wavelet: wavelets.Wavelet | None, levels: int | None
) -> AnyMethod:
    """Return a method. It holds no data, so calls can share it, and the tables that it has worked out."""
    return kind(tuple(max(length, 1) for length in shape), max(channels, 1), wavelet, levels)
