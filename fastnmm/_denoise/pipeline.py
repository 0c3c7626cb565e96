"""The steps of a call: sample some tiles, choose the layout, measure the noise, choose the gates, and apply them."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._denoise import background, fitting, gaps, records, sampling, sigmas, units
from fastnmm._denoise.arguments import Data, Options
from fastnmm._denoise.fitting import Fitted
from fastnmm._denoise.layout import Layout
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.noise.model import Noise
from fastnmm._denoise.preparation import Background, Preparation
from fastnmm._engine.tiles import Piece, Read, Sliceable, Tiles, grid, kernels_of, region
from fastnmm._engine.tiles.packing import COMPLEX, MOSAIC, PLAIN, Packing
from fastnmm._inputs import checks
from fastnmm._types import Array, Floats, Integers, PerVector

CHECKED_AT_ONCE = 1 << 20  # samples


@dataclass(frozen=True)
class Pipeline:
    """A fit, with all that is needed to apply it."""

    layout: Layout
    packing: Packing
    method: AnyMethod
    dtype: np.dtype[Any]
    fitted: Fitted | None = None  # for an empty array there is no fit
    given: Floats | None = None  # (signals, channels): the user's sigmas
    sigma_map: Sliceable | None = None
    frame_axis: int | None = None  # of the three in a stack: the one along which there is a still background
    background: Background | None = None  # of the data that was fitted, if no other will be denoised

    @property
    def noise(self) -> Noise | None:
        return None if self.fitted is None else self.fitted.preparation.noise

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


def fit(data: Data, options: Options, *, to_keep: bool, out: Any = None) -> Pipeline:
    """Return the fit. One that is `to_keep` serves other data too. A wrong `out` is refused before the work."""
    options.noise_model()
    layout = Layout.of(data.values.shape, options.axes, options.channel_axis)
    packing = COMPLEX if data.is_complex else PLAIN
    if not all(layout.shape):
        if options.sigma is not None:
            checks.values(np.nan_to_num(options.sigma), "sigma")
        return Pipeline(layout, packing, options.method_for(layout, layout), data.values.dtype)
    given = sigmas.given_sigma(options.sigma, layout, options.workers)
    packed = data.tiles(layout, options.workers, options.progress, given.map)
    packed.check_out(out)

    # A few stacks decide the layout for all, since an array is cut in one way.
    tiles, setup = fitting.set_up(packed, layout, packing, options, given, to_keep)
    samples = sampling.sample_tiles(tiles, setup.plan)
    if tiles.axes.channels == 1 and sampling.is_mosaic(samples):
        packing = MOSAIC
        tiles, setup = fitting.set_up(packed, layout, packing, options, given, to_keep)
        samples = sampling.sample_tiles(tiles, setup.plan)
    frame_axis = background.frame_axis(setup, samples)

    # The gates of like frames see how each differs from their mean. That needs the noise, and is denoised first.
    scene = None
    if frame_axis is not None:
        measure = functools.partial(background.noise_of_frames, setup)
        plain = sampling.each_stack(measure, tiles, setup.plan, samples)
        scene, error = background.denoised_mean(tiles, plain, frame_axis)
        if not background.simplifies(Preparation(plain.noise, None, scene), frame_axis, samples, tiles.workers):
            frame_axis = scene = None
        setup = setup._replace(measured=Preparation(plain.noise, None, scene))

    fitted = sampling.each_stack(functools.partial(fitting.fit_stack, setup), tiles, setup.plan, samples)
    if scene is not None:  # SURE took it to be fixed. Its divergence is about its error, and counts twice.
        fitted = Fitted(fitted.preparation, dataclasses.replace(fitted.method, error=fitted.method.error + 2 * error))
    kept = None if to_keep else scene
    return Pipeline(layout, packing, setup.method, data.values.dtype, fitted, *given, frame_axis, kept)


def apply(pipeline: Pipeline, data: Data, out: Any, workers: int | None, progress: bool) -> Array:
    """Return the estimate, which is `out` if that is given."""
    layout = pipeline.layout.like(data.values.shape)
    packed = data.tiles(layout, workers, progress, _map_for(pipeline, layout))
    packed.check_out(out)
    if not all(layout.shape):
        empty: Array = kernels_of(data.values).empty(layout.shape, packed.dtype) if out is None else out
        return empty

    tiles = packed.unpacked(pipeline.packing)
    fitted = _fit_for(pipeline, data, tiles)
    if out is not None and fitted.preparation.noise.can_refuse:  # a call that refuses its input has written nothing
        _check_values(tiles, fitted.preparation.noise)

    scene = pipeline.background
    if pipeline.frame_axis is not None and scene is None:
        scene, _ = background.denoised_mean(tiles, fitted.preparation, pipeline.frame_axis)
    result = fitting.apply_fit(tiles, pipeline.method, fitted, scene, out)
    return result if out is not None else data.masked_like(result)


def _fit_for(pipeline: Pipeline, data: Data, tiles: Tiles) -> Fitted:
    """Return the fit, or refuse data that it cannot serve."""
    if pipeline.fitted is None:
        raise ValueError("this denoiser was fitted on an empty array")
    if data.is_complex != (pipeline.packing == COMPLEX):
        raise TypeError(f"x has dtype {data.values.dtype}, but the denoiser was fitted on {pipeline.dtype}")
    pipeline.method.check_size(tiles)
    if data.values.dtype != pipeline.dtype:
        units.refuse_unfit(pipeline.fitted.preparation.noise.unit, data.values.dtype)
    return pipeline.fitted


def _map_for(pipeline: Pipeline, layout: Layout) -> Sliceable | None:
    """Return the map of sigmas, for data that may have gained a batch axis."""
    sigma_map, roles = pipeline.sigma_map, pipeline.layout.roles
    if sigma_map is None or layout is pipeline.layout:
        return sigma_map
    shape = [1] * len(layout.shape)
    for mine, theirs in zip(roles, layout.roles[-len(roles) :], strict=True):
        shape[theirs] = sigma_map.shape[mine]
        if shape[theirs] not in (1, layout.shape[theirs]):
            raise ValueError(f"x has shape {layout.shape}, but the denoiser's map of sigmas has {sigma_map.shape}")
    return np.reshape(sigma_map, shape)


def _check_values(tiles: Tiles, noise: Noise) -> None:
    def check(numbers: Integers, pieces: list[Piece]) -> None:
        own = records.of_signals(noise, len(noise.sigma), numbers)
        own.check(gaps.examine(pieces[0], own.unit).values)  # a wild value is a gap, and no count

    shape = tiles.axes.signal_shape
    boxes = grid(shape, region(shape, (1, 1, 1), math.ceil(CHECKED_AT_ONCE / tiles.axes.channels)))
    tiles.read(check, [Read(group, [box]) for group in tiles.axes.groups() for box in boxes], gaps.margin(shape))
