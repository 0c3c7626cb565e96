"""The classic methods: one soft threshold for each band of the decimated transform, channel by channel."""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._denoise import gaps, records
from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.methods.method import Method
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.preparation import Preparation
from fastnmm._denoise.transforms import decimated, wavelets
from fastnmm._denoise.transforms.wavelets import Transform, Wavelet
from fastnmm._engine.blocks import SHORT, working_dtype
from fastnmm._engine.tiles import Box, Piece, Shape, Tiling
from fastnmm._engine.vectors import Vectors
from fastnmm._inputs import checks
from fastnmm._means.searches.threshold import WITH_ONE_SIGMA
from fastnmm._means.squares import squares_in_noise_units
from fastnmm._means.threshold import soft_sure, universal_threshold
from fastnmm._types import Array, Floats

WAVELET = "sym8"
LARGEST_PYRAMID = 1 << 23  # coefficients, of all the rows that are transformed together


@dataclass(frozen=True)
class ClassicFit:
    """Bands are in the pyramid's order. Until `fit_whole` has been called, `apply` finds the thresholds."""

    sigma: Floats  # (signals, channels, levels, detail bands)
    thresholds: Floats | None = None  # (signals, channels, levels, bands), with 0 for the low-pass band
    error: Floats | None = None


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
    def thresholds(self, bands: Vectors, sigma: Floats, live_share: Floats) -> Floats:
        """Return those of one level's detail bands. Each array has the axes (rows, bands, coefficients)."""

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
        sigma = fit.sigma.reshape(-1, *fit.sigma.shape[2:])
        thresholds, error = [], []
        for rows, own in self._row_groups(preparation, stack):
            pyramid, live_share = self._decompose(own, stack.rows(rows), None, workers)
            thresholds.append(self._all_thresholds(pyramid, sigma[rows], live_share, workers))
            error.append(_error(pyramid, sigma[rows], live_share, thresholds[-1], workers))
            pyramid.clear()  # before the next is made
        scale = preparation.noise.scale
        return ClassicFit(
            sigma=fit.sigma,
            thresholds=np.concatenate(thresholds).reshape(*fit.sigma.shape[:3], -1),
            error=np.concatenate(error).reshape(scale.shape) / np.where(scale > 0, scale, np.inf) ** 2,
        )

    def apply(
        self, fit: ClassicFit, preparation: Preparation, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        by_row = len(out), self.transform.levels, -1
        for rows, own in self._row_groups(preparation, piece):
            stack = piece.rows(rows)
            pyramid, live_share = self._decompose(own, stack, out[rows], workers)
            if fit.thresholds is None:
                thresholds = self._all_thresholds(pyramid, fit.sigma.reshape(by_row)[rows], live_share, workers)
            else:
                thresholds = fit.thresholds.reshape(by_row)[rows]
            write = functools.partial(_write, own, stack, live_share.min() < 1, out[rows])
            decimated.rebuild(pyramid, thresholds, shape, self.transform, write, workers)

    def _row_groups(self, preparation: Preparation, piece: Piece) -> list[tuple[slice, Preparation]]:
        """Return the rows that are transformed together. Large pyramids are made one at a time, which saves memory."""
        signals, channels = preparation.noise.scale.shape
        size = signals * channels * sum(map(math.prod, decimated.level_shapes(piece.shape, self.transform)))
        if signals * channels == 1 or (math.prod(piece.shape) < SHORT and size <= LARGEST_PYRAMID):
            return [(slice(None), preparation)]
        rows = enumerate(np.ndindex(signals, channels))
        return [(slice(row, row + 1), records.of_channel(preparation, *place)) for row, place in rows]

    def _decompose(
        self, preparation: Preparation, stack: Piece, out: Array | None, workers: int | None
    ) -> tuple[list[Array], Floats]:
        """Return the pyramid, and the live share of each row. `out` lends its memory, being idle until the end."""
        halo = [margin + len(self.transform.wavelet) for margin in gaps.margin(stack.shape)]
        dead_counts = [np.zeros(len(stack.values))]

        def read(box: Box) -> tuple[Array, Shape]:
            piece = stack.part(box, halo)
            tile = preparation.prepare(piece)
            if tile.dead is not None:
                dead_counts.append(tile.crop(tile.dead).sum(SPACE))
            return tile.values, piece.origin

        dtype = working_dtype(stack.values.dtype)
        idle = out.reshape(-1) if out is not None and out.dtype == dtype and out.flags.carray else np.empty(0, dtype)
        pyramid = decimated.decompose(read, stack.values.shape, self.transform, idle, workers)
        # The extra sample keeps the share above 0.
        return pyramid, 1 - np.sum(dead_counts, axis=0) / (math.prod(stack.shape) + 1)

    def _all_thresholds(self, pyramid: list[Array], sigma: Floats, live_share: Floats, workers: int | None) -> Floats:
        thresholds = np.zeros((len(sigma), len(pyramid), pyramid[0].shape[1], 1))
        for level, bands in enumerate(pyramid):
            details = checks.vectors(_details(bands), 2, workers)
            thresholds[:, level, 1:] = self.thresholds(details, sigma[:, level, :, None], live_share[:, None, None])
        return thresholds[..., 0]


class SureShrink(Classic):
    """The threshold that minimises SURE in each band (Donoho and Johnstone 1995)."""

    def thresholds(self, bands: Vectors, sigma: Floats, live_share: Floats) -> Floats:
        return np.asarray(bands.search(WITH_ONE_SIGMA, sigma, math.inf)[0])


class VisuShrink(Classic):
    """The threshold σ√(2 log n), which noise alone seldom passes (Donoho and Johnstone 1994)."""

    def thresholds(self, bands: Vectors, sigma: Floats, live_share: Floats) -> Floats:
        return np.asarray(universal_threshold(self.size, sigma))


class BayesShrink(Classic):
    """The noise's variance over the signal's deviation, in each band (Chang, Yu and Vetterli 2000)."""

    def thresholds(self, bands: Vectors, sigma: Floats, live_share: Floats) -> Floats:
        squares = np.reshape(squares_in_noise_units(bands, 0.0, sigma), sigma.shape)
        signal_over_noise = np.sqrt(np.maximum(squares / (live_share * bands.length) - 1, 0))
        everything = np.full(sigma.shape, np.inf)
        return np.asarray(np.divide(sigma, signal_over_noise, out=everything, where=signal_over_noise > 0))


def _details(level: Array) -> Array:
    return level.reshape(*level.shape[:2], -1)[:, 1:]


def _write(preparation: Preparation, stack: Piece, has_dead: bool, out: Array, box: Box, estimate: Array) -> None:
    piece = stack.part(box, gaps.margin(stack.shape))
    preparation.put_back(estimate, piece, preparation.prepare(piece).dead if has_dead else None, out[:, *box])


def _error(pyramid: list[Array], sigma: Floats, live_share: Floats, thresholds: Floats, workers: int | None) -> Floats:
    """Return SURE for one sample of each row.

    Edges make extra coefficients, so each band counts by its share of the samples. A dead coefficient's SURE is −σ².
    """
    bands = thresholds.shape[2]
    error: Floats = sigma[:, -1].mean(axis=1) ** 2 / bands ** len(pyramid)
    for level, values in enumerate(map(_details, pyramid)):
        sure = soft_sure(values, thresholds[:, level, 1:, None], sigma[:, level, :, None], axis=2, workers=workers)
        of_live = sure.sum(axis=1) / values.shape[2] + (1 - live_share) * (sigma[:, level] ** 2).sum(axis=1)
        error += of_live / live_share / bands ** (level + 1)
    return error
