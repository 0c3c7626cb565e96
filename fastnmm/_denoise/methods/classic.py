"""What the classic methods share: one soft threshold for each band of the decimated transform, channel by channel."""

import dataclasses
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnmm._denoise import gaps, records
from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.methods.method import Method
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.stabilised import Conditions
from fastnmm._denoise.transforms import decimated, wavelets
from fastnmm._denoise.transforms.wavelets import Transform, Wavelet
from fastnmm._engine.blocks import SHORT, Array, working_dtype
from fastnmm._engine.tiles import Box, Corner, Piece, Shape, Tiling
from fastnmm._means.threshold import soft_sure

WAVELET = "sym8"
LARGEST_PYRAMID = 1 << 23  # coefficients, of all the rows that are transformed together


@dataclass(frozen=True)
class ClassicFit:
    """Bands are in the pyramid's order. Unless the fit is settled, `apply` finds the thresholds."""

    sigma: Array  # (signals, channels, levels, detail bands)
    thresholds: Array | None = None  # (signals, channels, levels, bands), with 0 for the low-pass band
    error: Array | None = None


class Details(NamedTuple):
    """The detail bands of one level."""

    values: Array  # (rows, bands, coefficients)
    sigma: Array  # (rows, bands)
    live_share: Array  # (rows,)
    signal_size: int


class Classic(Method[ClassicFit]):
    takes_local_variance = False
    needs_whole_signal = True

    def __init__(self, shape: Shape, wavelet: Wavelet | None, levels: int | None) -> None:
        levels = levels or max(wavelets.usual_depth(shape, taps=2))
        depth = tuple(levels if length > 1 else 0 for length in shape)
        self.transform = Transform(wavelet or wavelets.named(WAVELET), depth if any(depth) else (0, 0, 1))

    @abstractmethod
    def thresholds(self, details: Details, workers: int | None) -> Array:
        """One for each row and band."""

    @property
    def reach(self) -> Shape:
        return 0, 0, 0

    def tiling(self, shape: Shape, channels: int) -> Tiling:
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

    def settle(self, fit: ClassicFit, conditions: Conditions, stack: Piece, workers: int | None) -> ClassicFit:
        thresholds = []
        errors = []
        for group in _row_groups(fit, conditions, stack, self.transform):
            levels = self._details(group, *self._decompose(group, None, workers))
            thresholds.append(self._all_thresholds(levels, workers))
            errors.append(_error(levels, thresholds[-1], group.conditions.noise.scale.ravel(), workers))
            del levels  # before the next is made
        by_channel = fit.sigma.shape[:2]
        return dataclasses.replace(
            fit,
            thresholds=np.concatenate(thresholds).reshape(*by_channel, self.transform.levels, -1),
            error=np.concatenate(errors).reshape(by_channel),
        )

    def apply(
        self, fit: ClassicFit, conditions: Conditions, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        for group in _row_groups(fit, conditions, piece, self.transform):
            self._apply_to_group(group, out[group.rows], workers)

    def _apply_to_group(self, group: "_RowGroup", out: Array, workers: int | None) -> None:
        pyramid, live_share = self._decompose(group, out, workers)
        thresholds = group.thresholds
        if thresholds is None:
            thresholds = self._all_thresholds(self._details(group, pyramid, live_share), workers)

        def write(box: Box, estimate: Array) -> None:
            part = group.piece.part(box, gaps.margin(group.piece.shape))
            dead = group.conditions.prepare(part).dead if live_share.min() < 1 else None
            group.conditions.put_back(estimate, part, dead, out[(slice(None), *box)])

        decimated.rebuild(pyramid, thresholds, group.piece.shape, self.transform, write, workers)

    def _decompose(self, group: "_RowGroup", out: Array | None, workers: int | None) -> tuple[list[Array], Array]:
        """The pyramid, and the share of each row that is live. `out` lends its memory, being idle until the end."""
        piece = group.piece
        halo = [margin + 2 * len(self.transform.wavelet) for margin in gaps.margin(piece.shape)]
        dead_counts = [np.zeros(len(piece.values))]

        def read(box: Box) -> tuple[Array, Corner]:
            covered = tuple(
                slice(min(2 * side.start, length), min(2 * side.stop, length))
                for side, length in zip(box, piece.shape, strict=True)
            )
            tile = group.conditions.prepare(piece.part(covered, halo))
            if tile.dead is not None:
                dead_counts.append(tile.crop(tile.dead).sum(SPACE))
            depth, height, width = (side.start - core.start for side, core in zip(covered, tile.core, strict=True))
            return tile.values, (depth, height, width)

        dtype = working_dtype(piece.values.dtype)
        idle = out.reshape(-1) if out is not None and out.dtype == dtype and out.flags.carray else np.empty(0, dtype)
        pyramid = decimated.decompose(read, piece.values.shape, self.transform, idle, workers)
        # The extra sample keeps the share above 0.
        return pyramid, 1 - np.sum(dead_counts, axis=0) / (math.prod(piece.shape) + 1)

    def _details(self, group: "_RowGroup", pyramid: list[Array], live_share: Array) -> list[Details]:
        size = math.prod(group.piece.shape)
        return [
            Details(bands.reshape(*bands.shape[:2], -1)[:, 1:], group.sigma[:, level], live_share, size)
            for level, bands in enumerate(pyramid)
        ]

    def _all_thresholds(self, levels: list[Details], workers: int | None) -> Array:
        rows, detail_bands = levels[0].sigma.shape
        thresholds = np.zeros((rows, len(levels), 1 + detail_bands))
        for level, details in enumerate(levels):
            thresholds[:, level, 1:] = self.thresholds(details, workers)
        return thresholds


class _RowGroup(NamedTuple):
    """Rows that are transformed together, with their parts of a fit."""

    rows: slice
    piece: Piece
    conditions: Conditions
    sigma: Array
    thresholds: Array | None


def _row_groups(fit: ClassicFit, conditions: Conditions, piece: Piece, transform: Transform) -> list[_RowGroup]:
    """Rows with large pyramids are taken one at a time, which saves memory."""
    count = len(piece.values)
    sigma = fit.sigma.reshape(count, *fit.sigma.shape[2:])
    thresholds = None if fit.thresholds is None else fit.thresholds.reshape(count, *fit.thresholds.shape[2:])
    is_large = math.prod(piece.shape) >= SHORT or count * _pyramid_size(piece.shape, transform) > LARGEST_PYRAMID
    if count == 1 or not is_large:
        return [_RowGroup(slice(None), piece, conditions, sigma, thresholds)]

    groups = []
    for row in range(count):
        rows = slice(row, row + 1)
        own = records.of_channel(conditions, *divmod(row, fit.sigma.shape[1]))
        own_thresholds = None if thresholds is None else thresholds[rows]
        groups.append(_RowGroup(rows, piece.rows(rows), own, sigma[rows], own_thresholds))
    return groups


def _pyramid_size(shape: Shape, transform: Transform) -> int:
    """A bound on its coefficients. Edges add a filter's length to each axis, at every level."""
    size = 0
    for level in range(transform.levels):
        size += math.prod((length >> level) + 2 * len(transform.wavelet) for length in shape if length > 1)
    return size


def _error(levels: list[Details], thresholds: Array, scale: Array, workers: int | None) -> Array:
    """Edges make extra coefficients, so each band counts by its share of the samples. A dead one's SURE is −σ²."""
    bands = thresholds.shape[2]
    error = levels[-1].sigma.mean(axis=1) ** 2 / bands ** len(levels)
    for level, (values, sigma, live_share, _) in enumerate(levels):
        sure = soft_sure(values, thresholds[:, level, 1:, None], sigma[..., None], axis=2, workers=workers)
        of_live = sure.sum(axis=1) / values.shape[2] + (1 - live_share) * (sigma**2).sum(axis=1)
        error += of_live / live_share / bands ** (level + 1)
    return np.asarray(error / np.where(scale > 0, scale, np.inf) ** 2)
