"""The classic methods: one soft threshold for each band of the decimated transform, channel by channel."""

import dataclasses
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise import gaps, records
from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.methods.method import Method
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.preparation import Preparation
from fastnmm._denoise.transforms import decimated, wavelets
from fastnmm._denoise.transforms.wavelets import Transform, Wavelet
from fastnmm._engine.blocks import SHORT, working_dtype
from fastnmm._engine.tiles import Box, Corner, Piece, Shape, Tiling
from fastnmm._inputs import checks
from fastnmm._means.squares import squares_in_noise_units
from fastnmm._means.threshold import soft_sure, sure_threshold, universal_threshold
from fastnmm._types import Array, Floats

WAVELET = "sym8"
LARGEST_PYRAMID = 1 << 23  # coefficients, of all the rows that are transformed together


@dataclass(frozen=True)
class ClassicFit:
    """Bands are in the pyramid's order. Until `fit_whole` has been called, `apply` finds the thresholds."""

    sigma: Floats  # (signals, channels, levels, detail bands)
    thresholds: Floats | None = None  # (signals, channels, levels, bands), with 0 for the low-pass band
    error: Floats | None = None


class Details(NamedTuple):
    """The detail bands of one level."""

    values: Array  # (rows, bands, coefficients)
    sigma: Floats  # (rows, bands)
    live_share: Floats  # (rows,)
    signal_size: int


class Classic(Method[ClassicFit]):
    takes_local_variance = False
    needs_whole_signal = True

    def __init__(self, shape: Shape, channels: int, wavelet: Wavelet | None, levels: int | None) -> None:
        levels = levels or max(wavelets.usual_depth(shape, taps=2))
        depth = tuple(levels if length > 1 else 0 for length in shape)
        self.transform = Transform(wavelet or wavelets.named(WAVELET), depth if any(depth) else (0, 0, 1))

    @abstractmethod
    def thresholds(self, details: Details, workers: int | None) -> Floats:
        """Return one for each row and band."""

    @property
    def reach(self) -> Shape:
        return 0, 0, 0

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
        thresholds = []
        errors = []
        for group in _row_groups(fit, preparation, stack, self.transform):
            levels = self._details(group, *self._decompose(group, None, workers))
            thresholds.append(self._all_thresholds(levels, workers))
            errors.append(_error(levels, thresholds[-1], group.preparation.noise.scale.ravel(), workers))
            del levels  # before the next is made
        by_channel = fit.sigma.shape[:2]
        return dataclasses.replace(
            fit,
            thresholds=np.concatenate(thresholds).reshape(*by_channel, self.transform.levels, -1),
            error=np.concatenate(errors).reshape(by_channel),
        )

    def apply(
        self, fit: ClassicFit, preparation: Preparation, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        for group in _row_groups(fit, preparation, piece, self.transform):
            self._apply_to_group(group, out[group.rows], workers)

    def _apply_to_group(self, group: "_RowGroup", out: Array, workers: int | None) -> None:
        pyramid, live_share = self._decompose(group, out, workers)
        thresholds = group.thresholds
        if thresholds is None:
            thresholds = self._all_thresholds(self._details(group, pyramid, live_share), workers)

        def write(box: Box, estimate: Array) -> None:
            part = group.piece.part(box, gaps.margin(group.piece.shape))
            dead = group.preparation.prepare(part).dead if live_share.min() < 1 else None
            group.preparation.put_back(estimate, part, dead, out[(slice(None), *box)])

        decimated.rebuild(pyramid, thresholds, group.piece.shape, self.transform, write, workers)

    def _decompose(self, group: "_RowGroup", out: Array | None, workers: int | None) -> tuple[list[Array], Floats]:
        """Return the pyramid, and the live share of each row. `out` lends its memory, being idle until the end."""
        piece = group.piece
        halo = [margin + 2 * len(self.transform.wavelet) for margin in gaps.margin(piece.shape)]
        dead_counts = [np.zeros(len(piece.values))]

        def read(box: Box) -> tuple[Array, Corner]:
            covered = tuple(
                slice(min(2 * side.start, length), min(2 * side.stop, length))
                for side, length in zip(box, piece.shape, strict=True)
            )
            tile = group.preparation.prepare(piece.part(covered, halo))
            if tile.dead is not None:
                dead_counts.append(tile.crop(tile.dead).sum(SPACE))
            depth, height, width = (side.start - core.start for side, core in zip(covered, tile.core, strict=True))
            return tile.values, (depth, height, width)

        dtype = working_dtype(piece.values.dtype)
        idle = out.reshape(-1) if out is not None and out.dtype == dtype and out.flags.carray else np.empty(0, dtype)
        pyramid = decimated.decompose(read, piece.values.shape, self.transform, idle, workers)
        # The extra sample keeps the share above 0.
        return pyramid, 1 - np.sum(dead_counts, axis=0) / (math.prod(piece.shape) + 1)

    def _details(self, group: "_RowGroup", pyramid: list[Array], live_share: Floats) -> list[Details]:
        size = math.prod(group.piece.shape)
        return [
            Details(bands.reshape(*bands.shape[:2], -1)[:, 1:], group.sigma[:, level], live_share, size)
            for level, bands in enumerate(pyramid)
        ]

    def _all_thresholds(self, levels: list[Details], workers: int | None) -> Floats:
        rows, detail_bands = levels[0].sigma.shape
        thresholds = np.zeros((rows, len(levels), 1 + detail_bands))
        for level, details in enumerate(levels):
            thresholds[:, level, 1:] = self.thresholds(details, workers)
        return thresholds


class SureShrink(Classic):
    """The threshold that minimises SURE in each band (Donoho and Johnstone 1995)."""

    def thresholds(self, details: Details, workers: int | None) -> Floats:
        return np.asarray(sure_threshold(details.values, details.sigma[..., None], axis=2, workers=workers).threshold)


class VisuShrink(Classic):
    """The threshold σ√(2 log n), which noise alone seldom passes (Donoho and Johnstone 1994)."""

    def thresholds(self, details: Details, workers: int | None) -> Floats:
        return np.asarray(universal_threshold(details.signal_size, details.sigma))


class BayesShrink(Classic):
    """The noise's variance over the signal's deviation, in each band (Chang, Yu and Vetterli 2000)."""

    def thresholds(self, details: Details, workers: int | None) -> Floats:
        bands = checks.vectors(details.values, 2, workers)
        squares = np.reshape(squares_in_noise_units(bands, 0.0, details.sigma[..., None]), details.sigma.shape)
        live_count = details.live_share[:, None] * details.values.shape[2]
        signal_over_noise = np.sqrt(np.maximum(squares / live_count - 1, 0))
        everything = np.full(signal_over_noise.shape, np.inf)
        return np.asarray(np.divide(details.sigma, signal_over_noise, out=everything, where=signal_over_noise > 0))


class _RowGroup(NamedTuple):
    """Rows that are transformed together, with their parts of a fit."""

    rows: slice
    piece: Piece
    preparation: Preparation
    sigma: Floats
    thresholds: Floats | None


def _row_groups(fit: ClassicFit, preparation: Preparation, piece: Piece, transform: Transform) -> list[_RowGroup]:
    """Return the groups. Rows with large pyramids are taken one at a time, which saves memory."""
    count = len(piece.values)
    sigma = fit.sigma.reshape(count, *fit.sigma.shape[2:])
    thresholds = None if fit.thresholds is None else fit.thresholds.reshape(count, *fit.thresholds.shape[2:])
    is_large = math.prod(piece.shape) >= SHORT or count * _pyramid_size(piece.shape, transform) > LARGEST_PYRAMID
    if count == 1 or not is_large:
        return [_RowGroup(slice(None), piece, preparation, sigma, thresholds)]

    groups = []
    for row in range(count):
        rows = slice(row, row + 1)
        own = records.of_channel(preparation, *divmod(row, fit.sigma.shape[1]))
        own_thresholds = None if thresholds is None else thresholds[rows]
        groups.append(_RowGroup(rows, piece.rows(rows), own, sigma[rows], own_thresholds))
    return groups


def _pyramid_size(shape: Shape, transform: Transform) -> int:
    """Return a bound on its coefficients. Edges add a filter's length to each axis, at every level."""
    size = 0
    for level in range(transform.levels):
        size += math.prod((length >> level) + 2 * len(transform.wavelet) for length in shape if length > 1)
    return size


def _error(levels: list[Details], thresholds: Floats, scale: Floats, workers: int | None) -> Floats:
    """Return SURE for one sample of each row, over its scale².

    Edges make extra coefficients, so each band counts by its share of the samples. A dead coefficient's SURE is −σ².
    """
    bands = thresholds.shape[2]
    error = levels[-1].sigma.mean(axis=1) ** 2 / bands ** len(levels)
    for level, (values, sigma, live_share, _) in enumerate(levels):
        sure = soft_sure(values, thresholds[:, level, 1:, None], sigma[..., None], axis=2, workers=workers)
        of_live = sure.sum(axis=1) / values.shape[2] + (1 - live_share) * (sigma**2).sum(axis=1)
        error += of_live / live_share / bands ** (level + 1)
    return np.asarray(error / np.where(scale > 0, scale, np.inf) ** 2)
