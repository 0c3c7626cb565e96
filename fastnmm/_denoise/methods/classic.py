"""The classic methods: one soft threshold for each band of the decimated transform, channel by channel.

A *pyramid* is a list of levels, finest first. Each has shape (rows, bands, depth, height, width), with the bands in the
order of PyWavelets' names: aa, ad, da, dd.
"""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise import gaps, records
from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.methods.method import Method
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.preparation import Preparation
from fastnmm._denoise.transforms import wavelets
from fastnmm._denoise.transforms.wavelets import Transform, Wavelet
from fastnmm._engine import tasks
from fastnmm._engine.blocks import SHORT, working_dtype
from fastnmm._engine.tiles import Box, Piece, Shape, Tiling, box_corner, box_shape, even_tile, grid, region
from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._kernels.cpu.wavelet.decimated import Level, transform
from fastnmm._means.searches.threshold import WITH_ONE_SIGMA
from fastnmm._means.squares import squares_in_noise_units
from fastnmm._means.threshold import soft_sure, universal_threshold
from fastnmm._types import Array, Floats

WAVELET = "sym8"
LARGEST_PYRAMID = 1 << 23  # coefficients, of all the rows that are transformed together

# In pairs of samples along each axis. A task takes a few megabytes, by the number of dimensions.
TASK = {1: (1, 1, 1 << 17), 2: (1, 64, 2048), 3: (24, 48, 64)}
LARGEST_TASK = 1 << 21  # a huge signal gets larger tasks, and so spends less time with the GIL
FEWEST_TASKS = 16

ORIGIN = 0, 0, 0
Writer = Callable[[Box, Array], None]  # takes the estimate of a box


@dataclass(frozen=True)
class ClassicFit:
    """Bands are in the pyramid's order. Until `fit_whole` has been called, `apply` finds the thresholds."""

    sigma: Floats  # (signals, channels, levels, detail bands)
    thresholds: Floats | None = None  # likewise
    error: Floats | None = None


class Details(NamedTuple):
    """The detail bands of one level. Each field has the axes (rows, bands, coefficients)."""

    bands: Vectors
    sigma: Floats
    live_share: Floats


class Classic(Method[ClassicFit]):
    takes_local_variance = False
    needs_whole_signal = True
    reach = 0, 0, 0

    def __init__(self, shape: Shape, channels: int, wavelet: Wavelet | None, levels: int | None) -> None:
        self.size = math.prod(shape)
        levels = levels or max(wavelets.usual_depth(shape, taps=2))
        depth = tuple(levels if length > 1 else 0 for length in shape)
        self.transform = Transform(wavelet or wavelets.named(WAVELET), depth if any(depth) else (0, 0, 1))

    @abstractmethod
    def thresholds(self, details: Details) -> Floats:
        """Return one for each row and band, in the shape of their sigma."""

    def tiling(self, shape: Shape, dtype: np.dtype[Any]) -> Tiling:
        return Tiling(tile=shape, halo=(0, 0, 0))

    def fit(self, survey: Survey, noise: Noise, model: NoiseModel) -> ClassicFit:
        bands = self.transform.bands
        band_noise = noise.covariances(self.transform)
        if band_noise is None:
            variance = np.ones((noise.scale.size, len(bands)))
        else:
            variance = band_noise.variance[:, [bands.index(band) for band in sorted(bands)]]
        spread = np.sqrt(variance).reshape(*noise.scale.shape, self.transform.levels, -1)
        return ClassicFit(sigma=noise.scale[..., None, None] * spread)

    def fit_whole(self, fit: ClassicFit, preparation: Preparation, stack: Piece, workers: int | None) -> ClassicFit:
        thresholds, errors = [], []
        for rows, own in self._row_groups(preparation, stack):
            pyramid, live_share = decompose(self.transform, own, stack.rows(rows), None, workers)
            levels = _details(pyramid, _by_row(fit.sigma)[rows], live_share, workers)
            thresholds.append(np.stack(list(map(self.thresholds, levels)), axis=1))
            errors.append(_error(levels, thresholds[-1], own.noise.scale.ravel(), workers))
            del pyramid, levels  # before the next are made
        error = np.concatenate(errors).reshape(fit.sigma.shape[:2])
        return ClassicFit(fit.sigma, np.concatenate(thresholds).reshape(fit.sigma.shape), error)

    def apply(
        self, fit: ClassicFit, preparation: Preparation, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        for rows, own in self._row_groups(preparation, piece):
            pyramid, live_share = decompose(self.transform, own, piece.rows(rows), out[rows], workers)
            thresholds = np.zeros((len(pyramid), *pyramid[0].shape[:2]), pyramid[0].dtype)
            if fit.thresholds is None:
                levels = _details(pyramid, _by_row(fit.sigma)[rows], live_share, workers)
                thresholds[..., 1:, None] = list(map(self.thresholds, levels))
                del levels  # so that `rebuild` frees them
            else:
                thresholds[..., 1:] = _by_row(fit.thresholds)[rows].swapaxes(0, 1)
            write = functools.partial(_write, own, piece.rows(rows), live_share.min() < 1, out[rows])
            rebuild(self.transform, pyramid, thresholds, shape, write, workers)

    def _row_groups(self, preparation: Preparation, piece: Piece) -> list[tuple[slice, Preparation]]:
        """Return the rows that are transformed together. Large pyramids are made one at a time, which saves memory."""
        signals, channels = preparation.noise.scale.shape
        size = signals * channels * sum(map(math.prod, _level_shapes(piece.shape, self.transform)))
        if signals * channels == 1 or (math.prod(piece.shape) < SHORT and size <= LARGEST_PYRAMID):
            return [(slice(None), preparation)]
        rows = enumerate(np.ndindex(signals, channels))
        return [(slice(row, row + 1), records.of_channel(preparation, *place)) for row, place in rows]


class SureShrink(Classic):
    """The threshold that minimises SURE in each band (Donoho and Johnstone 1995)."""

    def thresholds(self, details: Details) -> Floats:
        bands, sigma, _ = details
        if bands.length <= SHORT:
            return np.asarray(bands.search(WITH_ONE_SIGMA, sigma, math.inf)[0])
        found = np.empty(sigma.shape)
        for place in np.ndindex(sigma.shape):  # a long band by itself takes one compiled call
            band = checks.vectors(bands.array[place[:2]], None, bands.workers)
            found[place], _ = band.search(WITH_ONE_SIGMA, float(sigma[place]), math.inf)
        return found


class VisuShrink(Classic):
    """The threshold σ√(2 log n), which noise alone seldom passes (Donoho and Johnstone 1994)."""

    def thresholds(self, details: Details) -> Floats:
        return np.asarray(universal_threshold(self.size, details.sigma))


class BayesShrink(Classic):
    """The noise's variance over the signal's deviation, in each band (Chang, Yu and Vetterli 2000)."""

    def thresholds(self, details: Details) -> Floats:
        bands, sigma, live_share = details
        squares = np.reshape(squares_in_noise_units(bands, 0.0, sigma), sigma.shape)
        signal_over_noise = np.sqrt(np.maximum(squares / (live_share * bands.length) - 1, 0))
        everything = np.full(sigma.shape, np.inf)
        return np.asarray(np.divide(sigma, signal_over_noise, out=everything, where=signal_over_noise > 0))


def _by_row(figures: Floats) -> Floats:
    return figures.reshape(-1, *figures.shape[2:])


def _details(pyramid: list[Array], sigma: Floats, live_share: Floats, workers: int | None) -> list[Details]:
    bands = [checks.vectors(level.reshape(*level.shape[:2], -1)[:, 1:], 2, workers) for level in pyramid]
    return [Details(own, sigma[:, level, :, None], live_share[:, None, None]) for level, own in enumerate(bands)]


def _error(levels: list[Details], thresholds: Floats, scale: Floats, workers: int | None) -> Floats:
    """Return SURE for one sample of each row, over its scale².

    Edges make extra coefficients, so each band counts by its share of the samples. A dead coefficient's SURE is −σ².
    """
    count = 1 + thresholds.shape[2]
    error = levels[-1].sigma.mean(axis=(1, 2)) ** 2 / count ** len(levels)
    for level, (bands, sigma, live_share) in enumerate(levels):
        sure = soft_sure(bands.array, thresholds[:, level], sigma, axis=2, keepdims=True, workers=workers)
        of_live = (sure / bands.length + (1 - live_share) * sigma**2) / live_share
        error += of_live.sum(axis=(1, 2)) / count ** (level + 1)
    return np.asarray(error / np.where(scale > 0, scale, np.inf) ** 2)


@functools.lru_cache(16)
def _boxes(shape: Shape) -> list[Box]:
    """Return boxes with even corners, for tasks."""
    pairs = tuple((length + 1) // 2 for length in shape)
    usual = region(pairs, TASK[wavelets.dimensions(shape)], min(math.prod(pairs) // FEWEST_TASKS, LARGEST_TASK))
    return grid(shape, [2 * length for length in even_tile(pairs, usual)])


@functools.lru_cache(16)
def _level_shapes(shape: Shape, own: Transform) -> list[Shape]:
    """Return the shape of each level of one row's pyramid."""
    shapes = []
    for _ in range(own.levels):
        shape = (1,) * (3 - own.ndim) + tuple((length + len(own.wavelet) - 1) // 2 for length in shape[-own.ndim :])
        shapes.append((1 << own.ndim, *shape))
    return shapes


def decompose(
    own: Transform, preparation: Preparation, stack: Piece, out: Array | None, workers: int | None
) -> tuple[list[Array], Floats]:
    """Return the pyramid, and the live share of each row. `out` is idle until the end, and holds the later levels."""
    dtype = working_dtype(stack.values.dtype)
    idle = out.reshape(-1) if out is not None and out.dtype == dtype and out.flags.carray else np.empty(0, dtype)
    pyramid: list[Array] = []
    for shape in _level_shapes(stack.shape, own):
        size = len(stack.values) * math.prod(shape)
        if pyramid and size <= idle.size:
            level, idle = idle[:size], idle[size:]
        else:
            level = np.empty(size, dtype)
        pyramid.append(level.reshape(-1, *shape))
    forward = np.empty((0, 0), dtype), wavelets.filter_pair(own.wavelet).astype(dtype), own.ndim
    halo = [margin + len(own.wavelet) for margin in gaps.margin(stack.shape)]

    def start(box: Box) -> Any:
        piece = stack.part(box, halo)
        tile = preparation.prepare(piece)
        transform(Level(tile.values[:, None], piece.origin, pyramid[0], *forward), box_corner(box), piece.shape, ALONE)
        return 0 if tile.dead is None else tile.crop(tile.dead).sum(SPACE)

    dead = sum(tasks.collect(start, _boxes(stack.shape), workers), np.zeros(len(stack.values)))
    team = tasks.team(workers)
    for finer, coarser in itertools.pairwise(pyramid):
        transform(Level(finer, ORIGIN, coarser, *forward), ORIGIN, finer.shape[2:], team)
    return pyramid, 1 - dead / (math.prod(stack.shape) + 1)  # the extra sample keeps the share above 0


def rebuild(
    own: Transform, pyramid: list[Array], thresholds: Array, shape: Shape, write: Writer, workers: int | None
) -> None:
    """Use up a pyramid, soft-thresholded at thresholds[level, row, band], and `write` the result box by box."""
    # Each parity of sample meets its own taps of both filters, last first.
    taps = wavelets.filter_pair(own.wavelet).reshape(2, -1, 2)[:, ::-1].T.reshape(2, -1).astype(thresholds.dtype, "C")
    team = tasks.team(workers)
    while len(pyramid) > 1:
        level = Level(pyramid[-2], ORIGIN, pyramid.pop(), thresholds[len(pyramid)], taps, own.ndim)
        transform(level, ORIGIN, level.samples.shape[2:], team)
    bands = pyramid.pop()

    def finish(box: Box) -> None:
        corner, size = box_corner(box), box_shape(box)
        estimate = np.empty((len(bands), 1, *size), bands.dtype)
        transform(Level(estimate, corner, bands, thresholds[0], taps, own.ndim), corner, size, ALONE)
        write(box, estimate[:, 0])

    tasks.run(finish, _boxes(shape), workers)


def _write(preparation: Preparation, stack: Piece, has_dead: bool, out: Array, box: Box, estimate: Array) -> None:
    piece = stack.part(box, gaps.margin(stack.shape))
    preparation.put_back(estimate, piece, preparation.prepare(piece).dead if has_dead else None, out[:, *box])
