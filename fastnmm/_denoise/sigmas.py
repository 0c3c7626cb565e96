"""What a user can say of the noise: sigmas, a map of them, or a sample. And whether that fits the data."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise import gaps, sampling
from fastnmm._denoise.arguments import Data
from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.layout import Layout
from fastnmm._denoise.noise import white
from fastnmm._denoise.noise.model import FEWEST_SAMPLES, Noise, Survey
from fastnmm._denoise.noise.table import MODELS
from fastnmm._denoise.statistics import quantile
from fastnmm._engine.tiles import Piece, Read, Shape, Sliceable, grid, kernels_of, region
from fastnmm._engine.tiles.packing import COMPLEX, Packing
from fastnmm._inputs import checks
from fastnmm._types import Array, Floats, Integers, Mask

READ_AT_ONCE = 1 << 20  # entries of a map
PROBES = 1024  # of those, for their median

# The sigma that is seen, over the one that was given. Texture inflates what is seen, so there is more room above.
LEAST_RATIO = 0.97
GREATEST_RATIO = 1.12
CHANCE = 8  # over √samples: three standard errors of a median, on the quarter of them that are quiet


class GivenSigma(NamedTuple):
    typical: Floats | None = None  # (signals, channels)
    map: Sliceable | None = None  # with the data's number of axes, if sigma varies within a signal


def given_sigma(sigma: Any, layout: Layout, workers: int | None) -> GivenSigma:
    """Return the user's `sigma` argument, checked."""
    if sigma is None:
        return GivenSigma()
    if isinstance(sigma, float | int) or not np.ndim(sigma):
        return GivenSigma(np.full((layout.signal_count, layout.channels), checks.number(sigma, "sigma")))

    values, mask, *_ = Data.of(kernels_of(sigma).on_host(sigma), "sigma")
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
    """Return the shape, with the data's number of axes, that an array of sigmas with fewer stands for."""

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


def _by_signal(figures: Array, layout: Layout) -> Floats:
    """Return a row for each signal, from an array that has length 1 along the transformed axes."""
    one_each = tuple(1 if axis in layout.axes else length for axis, length in enumerate(layout.shape))
    return np.array(layout.signals(np.broadcast_to(figures, one_each)), float).reshape(-1, layout.channels)


def _read_map(values: Sliceable, layout: Layout, workers: int | None) -> GivenSigma:
    own = dataclasses.replace(layout, shape=values.shape)
    boxes = grid(own.signal_shape, region(own.signal_shape, (1, 1, 1), READ_AT_ONCE // own.channels))
    reads = [Read(group, [box]) for group in own.groups() for box in boxes]
    parts = Data(values).tiles(own, workers).read(_summarise_map, reads, (0, 0, 0))
    by_box = np.stack([np.concatenate(parts[at :: len(boxes)], axis=1) for at in range(len(boxes))], axis=2)
    least, greatest, typical = by_box[0].min(axis=1), by_box[1].max(axis=1), quantile(by_box[2], 0.5)

    one_each = [1 if axis in own.axes else length for axis, length in enumerate(own.shape)]
    typical = _by_signal(np.reshape(own.per_channel(np.nan_to_num(typical)), one_each), layout)
    return GivenSigma(typical, None if np.array_equal(least, greatest) else values)


def _summarise_map(numbers: Integers, pieces: list[Piece]) -> Floats:
    """Return each row's least and greatest entries, which may be NaN, and a typical one that is finite and above 0."""
    values = gaps.load(pieces[0])
    if (values < 0).any():
        raise ValueError(f"sigma must be at least 0, not {np.nanmin(values)}")
    least = values.min(SPACE)
    greatest = values.max(SPACE)

    usable = np.where((values > 0) & (values < np.inf), values, np.nan).reshape(len(values), -1)
    typical = quantile(usable[:, :: usable.shape[1] // PROBES | 1], 0.5)
    return np.array([least, greatest, np.where(np.isnan(typical), np.fmax.reduce(usable, axis=1), typical)], float)


def sample_pieces(noise_sample: Any, layout: Layout, packing: Packing, workers: int | None) -> list[Piece] | None:
    """Return a spread of the tiles of a noise sample, in memory, if there is one."""
    if noise_sample is None:
        return None
    data = Data.of(noise_sample, "noise_sample", complex_ok=packing == COMPLEX)
    if packing == COMPLEX and not data.is_complex:
        raise TypeError("noise_sample must be complex, as x is")
    own = layout.of_sample(data.values.shape)
    tiles = data.tiles(own, workers).unpacked(packing)
    if math.prod(tiles.axes.signal_shape) < FEWEST_SAMPLES:
        raise ValueError(f"noise_sample has shape {own.shape}, but needs {FEWEST_SAMPLES} samples in each channel")

    plan = sampling.plan(tiles.axes.signal_shape, tiles.axes.channels, (0, 0, 0))
    (pieces,) = tiles.read(lambda _, pieces: pieces, [Read(range(1), plan.boxes)], plan.halo)
    if not np.any([np.isfinite(gaps.load(piece)).any(SPACE) for piece in pieces], axis=0).all():
        raise ValueError("noise_sample has a channel with nothing but gaps")
    return pieces


def sigma_fits(survey: Survey, noise: Noise) -> Mask:
    """Return for each signal whether the given sigma fits its data well enough for SURE's value to mean something.

    A channel that is left as it is fits, unless that is because it is too short to judge.
    """
    if math.prod(survey.shape) < FEWEST_SAMPLES:
        return np.zeros(survey.signals, bool)

    if survey.tiles[0].local_variance is None:
        seen = MODELS["gaussian"].fit(dataclasses.replace(survey, given=None)).sigma
    else:
        measured = white.measure_cells(survey.tiles, survey.shape)
        maps = [Tile(np.asarray(tile.local_variance), tile.core) for tile in survey.tiles]
        variance = white.measure_cells(maps, survey.shape).mean[:, None]
        np.divide(measured.power, variance, out=measured.power, where=variance > 0)
        seen = np.sqrt(white.fine_levels(measured)).reshape(noise.scale.shape)

    live = np.sum([tile.live().sum(SPACE) for tile in survey.tiles], axis=0).reshape(seen.shape)
    chance = CHANCE / np.sqrt(np.maximum(live, 1))
    fits = (seen >= (LEAST_RATIO - chance) * noise.scale) & (seen <= (GREATEST_RATIO + chance) * noise.scale)
    return np.asarray((fits | (noise.scale == 0)).all(axis=1))
