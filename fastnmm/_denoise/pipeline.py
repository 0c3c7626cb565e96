"""The steps of a call: fitting every signal of an array, and applying the fits."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._denoise import background, filling, gaps, records, sampling, sigmas, units
from fastnmm._denoise.arguments import Data, Options
from fastnmm._denoise.fitting import Fitted, Fitter
from fastnmm._denoise.layout import Layout
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.noise import report
from fastnmm._denoise.packing import COMPLEX, MOSAIC, PLAIN, Packing
from fastnmm._denoise.preparation import Preparation
from fastnmm._engine import gpu
from fastnmm._engine.tiles import Piece, Read, Scan, Shape, Sliceable, Tiles, grid, region
from fastnmm._inputs import checks
from fastnmm._types import Array, Floats, Integers, Mask, PerVector

CHECKED_AT_ONCE = 1 << 20  # samples


@dataclass(frozen=True)
class Pipeline:
    """A fit, with all that is needed to apply it."""

    layout: Layout
    packing: Packing
    method: AnyMethod
    dtype: np.dtype[Any]
    fitted: Fitted | None = None  # for an empty array there is no fit
    sigma_map: Sliceable | None = None
    frame_axis: int | None = None  # of the three in a stack: the one along which there is a still background
    background: Array | None = None  # of the data that was fitted, if no other will be denoised

    @classmethod
    def fit(cls, data: Data, options: Options, *, to_keep: bool, out: Any = None) -> "Pipeline":
        """Return the fit. One that is `to_keep` serves other data too. A wrong `out` is refused before the work."""
        model = options.noise_model()
        layout = Layout.of(data.values.shape, options.axes, options.channel_axis)
        packing = COMPLEX if data.is_complex else PLAIN
        if not all(layout.shape):
            if options.sigma is not None:
                checks.values(np.nan_to_num(options.sigma), "sigma")
            return cls(layout, packing, options.method_for(layout, layout), data.values.dtype)

        given, sigma_map = sigmas.given_sigma(options.sigma, layout, options.workers)
        packed = data.tiles(layout, options.workers, options.progress, sigma_map)
        packed.check_out(out)

        def fitter_for(packing: Packing) -> tuple[Tiles, Fitter]:
            tiles = packing.tiles(packed)
            method = options.method_for(layout, tiles.axes, has_map=sigma_map is not None)
            _refuse_too_large(method, tiles)
            plan = sampling.plan(tiles.axes.signal_shape, tiles.axes.channels, method.reach)
            tiles = tiles.within_memory(*plan.memory(tiles))
            sample = sigmas.sample_pieces(options.noise_sample, layout, packing, options.workers)
            by_part = None if given is None else given.repeat(packing.parts, axis=1)
            return tiles, Fitter(method, model, plan, by_part, sample, to_keep, tiles.workers)

        tiles, fitter = fitter_for(packing)
        fitted = fitter.fit(tiles)
        if _is_usual(fitted.is_mosaic):
            packing = MOSAIC
            tiles, fitter = fitter_for(packing)
            fitted = fitter.fit(tiles)

        pipeline = cls(layout, packing, fitter.method, data.values.dtype, fitted, sigma_map)
        for axis in range(3):
            if _is_usual(fitted.still_axes[:, axis]):
                return pipeline._with_background(tiles, fitter, axis)
        return pipeline

    def _with_background(self, tiles: Tiles, fitter: Fitter, axis: int) -> "Pipeline":
        """Return a fit on how the frames along an axis differ from their background, unless SURE says it is worse."""
        assert self.fitted is not None
        scene, error = _denoised_background(tiles, self.fitted.preparation, axis)
        fitted = dataclasses.replace(fitter, background=scene).fit(tiles)
        # SURE took the background to be fixed. Its divergence is about its error, and counts twice.
        fitted = dataclasses.replace(
            fitted, method=dataclasses.replace(fitted.method, error=fitted.method.error + 2 * error)
        )
        if fitted.method.error.sum() >= self.fitted.method.error.sum():
            return self
        return dataclasses.replace(self, fitted=fitted, frame_axis=axis, background=None if fitter.to_keep else scene)

    def apply(self, data: Data, out: Any, workers: int | None, progress: bool) -> Array:
        """Return the estimate, which is `out` if that is given."""
        layout = self.layout.like(data.values.shape)
        packed = data.tiles(layout, workers, progress, self._map_for(layout))
        packed.check_out(out)
        if not all(layout.shape):
            empty: Array = gpu.library_of(data.values).empty(layout.shape, packed.dtype) if out is None else out
            return empty

        tiles = self.packing.tiles(packed)
        fitted = self._fit_for(data, tiles)
        if out is not None and fitted.preparation.noise.can_refuse:  # a call that refuses its input has written nothing
            tiles.scan(functools.partial(_check_values, fitted.preparation, tiles.axes.signal_shape))

        scene = self.background
        if self.frame_axis is not None and scene is None:
            scene, _ = _denoised_background(tiles, fitted.preparation, self.frame_axis)

        shape = tiles.axes.signal_shape
        denoise_piece = functools.partial(_denoise_piece, self.method, fitted, scene, shape, workers)
        result: Array = tiles.map(denoise_piece, self.method.tiling(shape, tiles.dtype), out)
        return result if out is not None else data.masked_like(result)

    def _fit_for(self, data: Data, tiles: Tiles) -> Fitted:
        """Return the fit, or refuse data that it cannot serve."""
        if self.fitted is None:
            raise ValueError("this denoiser was fitted on an empty array")
        if data.is_complex != (self.packing == COMPLEX):
            raise TypeError(f"x has dtype {data.values.dtype}, but the denoiser was fitted on {self.dtype}")
        _refuse_too_large(self.method, tiles)
        if data.values.dtype != self.dtype:
            units.refuse_unfit(self.fitted.preparation.noise.unit, data.values.dtype)
        return self.fitted

    def _map_for(self, layout: Layout) -> Sliceable | None:
        """Return the map of sigmas, for data that may have gained a batch axis."""
        if self.sigma_map is None or layout is self.layout:
            return self.sigma_map
        shape = [1] * len(layout.shape)
        for mine, theirs in zip(self.layout.roles, layout.roles[-len(self.layout.roles) :], strict=True):
            shape[theirs] = self.sigma_map.shape[mine]
            if shape[theirs] not in (1, layout.shape[theirs]):
                raise ValueError(
                    f"x has shape {layout.shape}, but the denoiser's map of sigmas has {self.sigma_map.shape}"
                )
        return np.reshape(self.sigma_map, shape)

    def removes_nothing(self) -> bool:
        return self.fitted is not None and not self.fitted.preparation.noise.sigma.any()

    def noise(self) -> report.FittedNoise:
        return report.describe(None if self.fitted is None else self.fitted.preparation.noise, self.layout)

    def mse(self) -> PerVector | None:
        """Return SURE's estimate of a sample's squared error in each signal, or None if it cannot be trusted."""
        if self.fitted is None or self.fitted.method.error is None:
            return None
        noise = self.fitted.preparation.noise
        error = self.fitted.method.error
        if not noise.exact.all() or not (error.sum(axis=1) >= 0).all():
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            mse: Floats = np.mean(error * (noise.scale * noise.unit) ** 2, axis=1) * (1 + (self.packing == COMPLEX))
        return mse.reshape(self.layout.batch_shape)[()] if (mse >= 0).all() else None


def _is_usual(by_signal: Mask) -> bool:
    """Return whether something holds for most signals. An array is cut in one way, so they must share some choices."""
    return bool(2 * np.count_nonzero(by_signal) > len(by_signal))


def _refuse_too_large(method: AnyMethod, tiles: Tiles) -> None:
    size = tiles.axes.signal_size
    if method.needs_whole_signal and size > tiles.largest_whole_signal:
        raise ValueError(
            f"the classic methods transform a signal whole, and one of {size:,} samples is too large for a task, whose "
            f"limit is {tiles.largest_whole_signal:,}; use method='surelet', which works tile by tile, or load x"
        )


def _denoised_background(tiles: Tiles, preparation: Preparation, axis: int) -> tuple[Array, Floats]:
    """Return the denoised mean frame, and its squared error in each signal and channel over the noise's scale²."""
    mean, sigma = background.mean_frame(tiles, preparation, axis)
    data = Data(mean.astype(tiles.dtype))
    options = Options(
        sigma, axes=[2 + other for other in range(3) if other != axis], channel_axis=1, workers=tiles.workers
    )
    scene = Pipeline.fit(data, options, to_keep=False).apply(data, None, tiles.workers, progress=False)

    # What is not removed of the noise's variance stays as error.
    left = np.nan_to_num(sigma**2 - (mean - scene) ** 2).mean(axis=(2, 3, 4))
    scale = preparation.noise.scale
    rows = scene.reshape(-1, *scene.shape[2:])
    filling.fill(rows, np.isnan(rows), None, None)
    return scene, np.maximum(left, 0) / np.where(scale > 0, scale, np.inf) ** 2


def _denoise_piece(
    method: AnyMethod,
    fitted: Fitted,
    scene: Array | None,
    shape: Shape,
    workers: int | None,
    numbers: Integers,
    piece: Piece,
    out: Array,
) -> None:
    own = records.of_signals(fitted, len(fitted.is_mosaic), numbers)
    preparation = own.preparation
    if scene is not None:
        preparation = dataclasses.replace(preparation, background=records.of_signals(scene, len(scene), numbers))
    method.apply(own.method, preparation, shape, piece, out, workers)


def _check_values(preparation: Preparation, shape: Shape, numbers: Integers) -> Scan[None]:
    own = records.of_signals(preparation, len(preparation.noise.sigma), numbers)
    boxes = grid(shape, region(shape, (1, 1, 1), math.ceil(CHECKED_AT_ONCE / own.noise.sigma.size)))

    def check(pieces: list[Piece]) -> None:
        own.prepare(pieces[0])

    yield [Read(check, [box], gaps.margin(shape)) for box in boxes]
