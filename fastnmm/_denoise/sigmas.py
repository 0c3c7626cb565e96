"""What a user can say of the noise: sigmas, a map of them, or a sample."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise import gaps, sampling, units
from fastnmm._denoise.arguments import Data
from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.layout import Layout
from fastnmm._denoise.noise.model import FEWEST_SAMPLES, HALO
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Piece, Reading, Shape, Sliceable, Study, grid, region
from fastnmm._inputs import checks

READ_AT_ONCE = 1 << 20  # entries of a map
PROBES = 1024  # of those, for their median


class GivenSigma(NamedTuple):
    typical: Array  # (signals, channels)
    map: Sliceable | None = None  # with the data's number of axes, if sigma varies within a signal


def given_sigma(sigma: Any, layout: Layout, workers: int | None) -> GivenSigma:
    if isinstance(sigma, float | int) or not np.ndim(sigma):
        return GivenSigma(np.full((layout.signal_count, layout.channels), checks.number(sigma, "sigma")))

    values, mask = Data.of(sigma, "sigma")
    if mask is not None:
        values = np.where(mask, np.nan, values)
    if values.ndim != len(layout.shape):
        values = np.reshape(np.asarray(values), _only_reading(values.shape, layout))
    if any(length not in (1, wanted) for length, wanted in zip(values.shape, layout.shape, strict=True)):
        raise ValueError(f"sigma has shape {values.shape}, which does not broadcast to the data's {layout.shape}")

    if all(values.shape[axis] == 1 for axis in layout.axes):
        return GivenSigma(_by_signal(checks.values(np.asarray(values), "sigma"), layout))
    return _read_map(values, layout, workers)


def _only_reading(shape: Shape, layout: Layout) -> Shape:
    """The shape, with the data's number of axes, that an array of sigmas with fewer stands for."""

    def lengths(axes: tuple[int, ...]) -> Shape:
        return tuple(layout.shape[axis] for axis in sorted(axes))

    each = layout.batch + layout.channel
    if shape == lengths(each):  # as in `Denoiser.sigma`
        fitting = {each}
    else:
        # A plain sequence is never a map: it could not be told from a sigma for each signal.
        maps = [layout.axes, layout.axes + layout.channel] if len(shape) > 1 else []
        fitting = {axes for axes in (layout.channel, layout.batch, *maps) if shape == lengths(axes)}

    if math.prod(shape) == 1:
        fitting = {()}
    if len(fitting) != 1:
        trouble = "can be read in more than one way" if fitting else "is not one for each channel or signal, nor a map"
        raise ValueError(
            f"sigma has shape {shape}, which {trouble} for data of shape {layout.shape}: "
            "give it as many dimensions as the data, of length 1 where it does not vary"
        )
    (axes,) = fitting
    return tuple(length if axis in axes else 1 for axis, length in enumerate(layout.shape))


def _by_signal(figures: Array, layout: Layout) -> Array:
    """A row for each signal, from an array that has length 1 along the transformed axes."""
    one_each = tuple(1 if axis in layout.axes else length for axis, length in enumerate(layout.shape))
    return np.array(layout.signals(np.broadcast_to(figures, one_each)), float).reshape(-1, layout.channels)


class _Summary(NamedTuple):
    """Of each row of a map."""

    least: Array  # NaN if there is one
    greatest: Array
    typical: Array  # of the entries that are finite and above 0; NaN if there are none


def _read_map(values: Sliceable, layout: Layout, workers: int | None) -> GivenSigma:
    own = dataclasses.replace(layout, shape=values.shape)
    summary = np.empty((len(_Summary._fields), own.signal_count, own.channels))
    for numbers, found in Data(values, None).tiles(own, workers).study(_study_map):
        summary[:, numbers] = np.reshape(found, (len(found), -1, own.channels))
    least, greatest, typical = summary

    one_each = [1 if axis in own.axes else length for axis, length in enumerate(own.shape)]
    typical = _by_signal(np.reshape(own.per_channel(np.nan_to_num(typical)), one_each), layout)
    return GivenSigma(typical, None if np.array_equal(least, greatest) else values)


def _study_map(numbers: Array, stack: Piece) -> Study[_Summary]:
    boxes = grid(stack.shape, region(stack.shape, (1, 1, 1), READ_AT_ONCE // len(stack.values)))
    parts = yield [Reading(_summarise_map, [stack.part(box, (0, 0, 0))]) for box in boxes]
    least, greatest, typical = np.moveaxis(np.array(parts), 0, -1)
    return _Summary(least.min(axis=1), greatest.max(axis=1), units.median_of_finite(typical))


def _summarise_map(pieces: list[Piece]) -> _Summary:
    values = gaps.load(pieces[0])
    if (values < 0).any():
        raise ValueError(f"sigma must be at least 0, not {np.nanmin(values)}")
    least = values.min(SPACE)
    greatest = values.max(SPACE)

    usable = np.where((values > 0) & (values < np.inf), values, np.nan).reshape(len(values), -1)
    typical = units.median_of_finite(usable[:, :: usable.shape[1] // PROBES | 1])
    return _Summary(least, greatest, np.where(np.isnan(typical), np.fmax.reduce(usable, axis=1), typical))


def sample_pieces(noise_sample: Any, layout: Layout, workers: int | None) -> list[Piece]:
    """A spread of the tiles of a noise sample, in memory."""
    data = Data.of(noise_sample, "noise_sample")
    own = layout.of_sample(data.values.shape)
    if math.prod(own.signal_shape) < FEWEST_SAMPLES:
        raise ValueError(f"noise_sample has shape {own.shape}, but needs {FEWEST_SAMPLES} samples in each channel")

    ((_, pieces),) = data.tiles(own, workers).study(functools.partial(_study_sample, own))
    if not np.any([np.isfinite(gaps.load(piece)).any(SPACE) for piece in pieces], axis=0).all():
        raise ValueError("noise_sample has a channel with nothing but gaps")
    return pieces


def _study_sample(layout: Layout, numbers: Array, stack: Piece) -> Study[list[Piece]]:
    plan = sampling.plan(layout.signal_shape, layout.channels)
    halo = [HALO + margin for margin in gaps.margin(layout.signal_shape)]
    (pieces,) = yield [Reading(list, [stack.part(plan.box(tile), halo) for tile in plan.spread()])]
    return list(pieces)
