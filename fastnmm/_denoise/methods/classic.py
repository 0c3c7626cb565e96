"""The classic methods: one soft threshold for each band of the decimated transform, channel by channel."""

import functools
import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise import gaps, records
from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.methods.method import Method
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.preparation import Preparation
from fastnmm._denoise.transforms import wavelets
from fastnmm._denoise.transforms.wavelets import Transform, Wavelet
from fastnmm._engine import tasks
from fastnmm._engine.blocks import SHORT, working_dtype
from fastnmm._engine.tiles import Box, Piece, Shape, Tiling, box_corner, even_tile, grid, region
from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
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


class Pyramid:
    """The transform of a stack, with symmetric edges.

    Each of the `levels`, finest first, has shape (rows, bands, depth, height, width), with the bands in the order of
    PyWavelets' names: aa, ad, da, dd. The result's `out` is idle until the end, and holds the later ones if it can.
    """

    def __init__(self, own: Transform, preparation: Preparation, stack: Piece, out: Array | None, workers: int | None):
        self.transform, self.preparation, self.stack, self.workers = own, preparation, stack, workers
        dtype = working_dtype(stack.values.dtype)
        idle = out.reshape(-1) if out is not None and out.dtype == dtype and out.flags.carray else np.empty(0, dtype)
        self.levels: list[Array] = []
        for shape in _level_shapes(stack.shape, own):
            size = len(stack.values) * math.prod(shape)
            if self.levels and size <= idle.size:
                level, idle = idle[:size], idle[size:]
            else:
                level = np.empty(size, dtype)
            self.levels.append(level.reshape(-1, *shape))
        forward = np.empty((0, 0), dtype), wavelets.filter_pair(own.wavelet).astype(dtype), own.ndim
        halo = [margin + len(own.wavelet) for margin in gaps.margin(stack.shape)]

        def start(box: Box) -> Any:
            piece = stack.part(box, halo)
            tile = preparation.prepare(piece)
            first = Level(tile.values[:, None], piece.origin, self.levels[0], *forward)
            transform(first, box_corner(box), piece.shape, tasks.team(workers))
            return 0 if tile.dead is None else tile.crop(tile.dead).sum(SPACE)

        self.dead = sum(tasks.collect(start, _boxes(stack.shape), workers), np.zeros(len(stack.values)))  # by row
        for finer, coarser in itertools.pairwise(self.levels):
            transform(Level(finer, ORIGIN, coarser, *forward), ORIGIN, finer.shape[2:], tasks.team(workers))

    def details(self, sigma: Floats) -> list[Details]:
        # The extra sample keeps the share above 0.
        live_share = 1 - self.dead[:, None, None] / (math.prod(self.stack.shape) + 1)
        bands = [checks.vectors(level.reshape(*level.shape[:2], -1)[:, 1:], 2, self.workers) for level in self.levels]
        return [Details(own, sigma[:, level, :, None], live_share) for level, own in enumerate(bands)]

    def rebuild(self, thresholds: Floats, out: Array) -> None:
        """Use up the levels, soft-thresholded at thresholds[row, level, detail band], and write the estimate."""
        levels, stack, ndim = self.levels, self.stack, self.transform.ndim
        by_level = np.zeros((len(levels), *levels[0].shape[:2]), levels[0].dtype)
        by_level[..., 1:] = thresholds.swapaxes(0, 1)
        # Each parity of sample meets its own taps of both filters, last first.
        pairs = wavelets.filter_pair(self.transform.wavelet).reshape(2, -1, 2)
        taps = pairs[:, ::-1].T.reshape(2, -1).astype(by_level.dtype, "C")
        while len(levels) > 1:
            level = Level(levels[-2], ORIGIN, levels.pop(), by_level[len(levels)], taps, ndim)
            transform(level, ORIGIN, level.samples.shape[2:], tasks.team(self.workers))
        bands, margin, has_dead = levels.pop(), gaps.margin(stack.shape), self.dead.any()

        def finish(box: Box) -> None:
            piece, corner = stack.part(box, margin), box_corner(box)
            estimate = np.empty((len(bands), 1, *piece.shape), bands.dtype)
            last = Level(estimate, corner, bands, by_level[0], taps, ndim)
            transform(last, corner, piece.shape, tasks.team(self.workers))
            dead = self.preparation.prepare(piece).dead if has_dead else None
            self.preparation.put_back(estimate[:, 0], piece, dead, out[:, *box])

        tasks.run(finish, _boxes(stack.shape), self.workers)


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
            variance = band_noise[:, [bands.index(band) for band in sorted(bands)], 0]
        spread = np.sqrt(variance).reshape(*noise.scale.shape, self.transform.levels, -1)
        return ClassicFit(sigma=noise.scale[..., None, None] * spread)

    def fit_whole(self, fit: ClassicFit, preparation: Preparation, stack: Piece, workers: int | None) -> ClassicFit:
        thresholds, errors = [], []
        for rows, own in self._row_groups(preparation, stack):
            levels = Pyramid(self.transform, own, stack.rows(rows), None, workers).details(_by_row(fit.sigma)[rows])
            thresholds.append(np.stack(list(map(self.thresholds, levels)), axis=1))
            errors.append(_error(levels, thresholds[-1], own.noise.scale.ravel(), workers))
            del levels  # before the next are made
        error = np.concatenate(errors).reshape(fit.sigma.shape[:2])
        return ClassicFit(fit.sigma, np.concatenate(thresholds).reshape(fit.sigma.shape), error)

    def apply(
        self, fit: ClassicFit, preparation: Preparation, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        for rows, own in self._row_groups(preparation, piece):
            pyramid = Pyramid(self.transform, own, piece.rows(rows), out[rows], workers)
            if fit.thresholds is None:
                thresholds = np.stack(list(map(self.thresholds, pyramid.details(_by_row(fit.sigma)[rows]))), 1)[..., 0]
            else:
                thresholds = _by_row(fit.thresholds)[rows]
            pyramid.rebuild(thresholds, out[rows])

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
