"""The steps of a call: fitting every signal of an array, and applying the fits."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._denoise import gaps, records, sigmas, units
from fastnmm._denoise.arguments import Data, Options
from fastnmm._denoise.fitting import Fitted, Fitter
from fastnmm._denoise.layout import Layout
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.noise import report
from fastnmm._denoise.stabilised import Conditions
from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._engine.tiles import Piece, Reading, Shape, Sliceable, Study, Tiles, grid, region
from fastnmm._inputs import checks

CHECKED_AT_ONCE = 1 << 20  # samples


@dataclass(frozen=True)
class Pipeline:
    layout: Layout
    method: AnyMethod
    dtype: np.dtype[Any]
    fitted: Fitted | None = None  # for an empty array there is no fit
    sigma_map: Sliceable | None = None

    @classmethod
    def fit(cls, data: Data, options: Options, *, to_keep: bool, out: Any = None) -> "Pipeline":
        """A fit that is `to_keep` must serve other data too, and know its error. A wrong `out` is refused early."""
        model = options.noise_model()
        layout = Layout.of(data.values.shape, options.axes, options.channel_axis)
        method = options.method_for(layout)
        if not all(layout.shape):
            if options.sigma is not None:
                checks.values(np.nan_to_num(options.sigma), "sigma")
            return cls(layout, method, data.values.dtype)

        given = sample = sigma_map = None
        if options.sigma is not None:
            given, sigma_map = sigmas.given_sigma(options.sigma, layout, options.workers)
        if sigma_map is not None and not method.takes_local_variance:
            raise ValueError(
                f"method={options.method!r} needs one sigma for each signal and channel; 'surelet' takes a map of them"
            )
        if options.noise_sample is not None:
            sample = sigmas.sample_pieces(options.noise_sample, layout, options.workers)

        tiles = data.tiles(layout, options.workers, options.progress, sigma_map)
        tiles.check_out(out)
        _refuse_too_large(method, tiles)
        fitter = Fitter(
            method=method,
            model=model,
            shape=layout.signal_shape,
            channels=layout.channels,
            given=given,
            sample=sample,
            to_keep=to_keep,
            workers=options.workers,
        )
        stacks = tiles.study(fitter.study, whole=method.needs_whole_signal)
        return cls(layout, method, data.values.dtype, _in_order(stacks), sigma_map)

    def apply(self, x: Any, data: Data, out: Any, workers: int | None, progress: bool) -> Array:
        """Denoise `x`, which `data` holds."""
        layout = self.layout.like(data.values.shape)
        tiles = data.tiles(layout, workers, progress, self._map_for(layout))
        tiles.check_out(out)
        if not all(layout.shape):
            empty: Array = np.empty(layout.shape, working_dtype(data.values.dtype)) if out is None else out
            return empty
        if self.fitted is None:
            raise ValueError("this denoiser was fitted on an empty array")
        _refuse_too_large(self.method, tiles)
        if data.values.dtype != self.dtype:
            units.refuse_unfit(self.fitted.conditions.noise.unit, data.values.dtype)

        conditions = self.fitted.conditions
        if out is not None and conditions.noise.can_refuse:  # a call that refuses its input has written nothing
            tiles.study(functools.partial(_check_values, conditions))

        shape = layout.signal_shape
        denoise_piece = functools.partial(_denoise_piece, self.method, self.fitted, shape, workers)
        result: Array = tiles.map(denoise_piece, self.method.tiling(shape, layout.channels), out)
        return result if out is not None else data.masked_like(x, result)

    def _map_for(self, layout: Layout) -> Sliceable | None:
        """The map of sigmas, for data that may have gained a batch axis."""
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

    def sigma(self) -> Any:
        if self.fitted is None:
            return np.empty(0)
        noise = self.fitted.conditions.noise
        return self.layout.per_channel(noise.sigma * noise.unit)

    def noise(self) -> report.FittedNoise:
        return report.describe(None if self.fitted is None else self.fitted.conditions.noise, self.layout)

    def mse(self) -> Any:
        if self.fitted is None or self.fitted.method.error is None:
            return None
        noise = self.fitted.conditions.noise
        error = self.fitted.method.error
        if not noise.exact.all() or not (error.sum(axis=1) >= 0).all():
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            mse = np.mean(error * (noise.scale * noise.unit) ** 2, axis=1)
        return mse.reshape(self.layout.batch_shape)[()] if (mse >= 0).all() else None


def _refuse_too_large(method: AnyMethod, tiles: Tiles) -> None:
    size = tiles.axes.signal_size
    if method.needs_whole_signal and size > tiles.largest_whole_signal:
        raise ValueError(
            f"the classic methods transform a signal whole, and one of {size:,} samples is too large for a task, whose "
            f"limit is {tiles.largest_whole_signal:,}; use method='surelet', which works tile by tile, or load x"
        )


def _in_order(stacks: list[tuple[Array, Fitted]]) -> Fitted:
    """One record for all the signals, from the numbers and the record of each stack."""
    if len(stacks) == 1:
        return stacks[0][1]
    numbers = [numbers for numbers, _ in stacks]
    fits = [fitted for _, fitted in stacks]
    return records.picked(records.joined(fits, list(map(len, numbers))), np.argsort(np.concatenate(numbers)))


def _of_signals(record: records.Record, count: int, numbers: Array) -> records.Record:
    """The fit of a single signal serves every number."""
    return record if count == len(numbers) == 1 else records.picked(record, numbers % count)


def _denoise_piece(
    method: AnyMethod, fitted: Fitted, shape: Shape, workers: int | None, numbers: Array, piece: Piece, out: Array
) -> None:
    own = _of_signals(fitted, len(fitted.conditions.noise.sigma), numbers)
    method.apply(own.method, own.conditions, shape, piece, out, workers)


def _check_values(conditions: Conditions, numbers: Array, stack: Piece) -> Study[None]:
    own = _of_signals(conditions, len(conditions.noise.sigma), numbers)
    boxes = grid(stack.shape, region(stack.shape, (1, 1, 1), math.ceil(CHECKED_AT_ONCE / len(stack.values))))

    def check(pieces: list[Piece]) -> None:
        own.prepare(pieces[0])

    yield [Reading(check, [stack.part(box, gaps.margin(stack.shape))]) for box in boxes]
