"""Fitting the noise and the method of each signal, on a spread of its tiles."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._denoise import background, gaps, packing, records, sampling, sigmas, units
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.noise.model import FEWEST_SAMPLES, Noise, NoiseModel, Survey
from fastnmm._denoise.preparation import Preparation
from fastnmm._denoise.statistics import quantile
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Piece, Read, Scan, Tiles, whole_box
from fastnmm._types import Array, Floats, Integers, Mask

PROBES = 8  # along each axis of a tile, for its baseline
LEAST_SIGMA = 1e-30  # in working units: far under the rounding of the data, and float32 holds its inverse


@dataclass(frozen=True)
class Fitted:
    """All that is known of some signals. It is a record."""

    preparation: Preparation
    method: Any  # the method's own record
    is_mostly_dead: Mask  # whether the tiles had too few usable samples in some channel
    is_mosaic: Mask
    still_axes: Mask  # (signals, 3)


@dataclass(frozen=True)
class Fitter:
    """Fits the stacks of one array."""

    method: AnyMethod
    model: NoiseModel
    plan: sampling.TilePlan
    given: Floats | None  # (signals, channels): the user's sigmas
    sample: list[Piece] | None  # of the user's noise sample
    to_keep: bool  # whether the fit must serve other data too, and know its error
    workers: int | None
    background: Array | None = None

    def fit(self, tiles: Tiles) -> Fitted:
        """Return one record for all the signals."""
        stacks = tiles.scan(self._scan, whole=self.method.needs_whole_signal)
        if len(stacks) == 1:
            return stacks[0][1]
        numbers = [numbers for numbers, _ in stacks]
        fitted = records.joined([fitted for _, fitted in stacks], list(map(len, numbers)))
        return records.picked(fitted, np.argsort(np.concatenate(numbers)))

    def _scan(self, numbers: Integers) -> Scan[Fitted]:
        """Return the fit of a stack. A signal whose first tiles are mostly dead is searched for better ones."""
        fitted: Fitted
        (fitted,) = yield [self._read(numbers, self.plan.spread())]
        if self.plan.wanted < self.plan.tile_count and fitted.is_mostly_dead.any():
            fitted = yield from self._fit_on_better_tiles(numbers, fitted)
        if self.to_keep and self.method.needs_whole_signal:
            (fitted,) = yield [
                Read(functools.partial(self._fit_whole, fitted), [whole_box(self.plan.shape)], (0, 0, 0))
            ]
        return fitted

    def _fit_on_better_tiles(self, numbers: Integers, first: Fitted) -> Scan[Fitted]:
        signals = np.flatnonzero(first.is_mostly_dead)
        rows = [self._rows_of(signal) for signal in signals.tolist()]
        keep_patches = first.preparation.noise.keeps_patches[signals].tolist()
        best_tiles = yield from sampling.find_clear_tiles(self.plan, rows, keep_patches)
        again = yield [
            self._read(numbers[[signal]], tiles)._replace(rows=own)
            for signal, own, tiles in zip(signals, rows, best_tiles, strict=True)
        ]

        everything = records.joined([first, *again], [len(numbers)] + [1] * len(again))
        best = np.arange(len(numbers))
        best[signals] = len(numbers) + np.arange(len(signals))
        return records.picked(everything, best)

    def _rows_of(self, signal: int) -> slice:
        return slice(signal * self.plan.channels, (signal + 1) * self.plan.channels)

    def _read(self, numbers: Integers, tiles: list[int]) -> Read:
        """Return the read that fits some numbered signals on some numbered tiles."""
        return Read(functools.partial(self._fit_pieces, numbers), list(map(self.plan.box, tiles)), self.plan.halo)

    def _fit_pieces(self, numbers: Integers, pieces: list[Piece]) -> Fitted:
        channels = self.plan.channels
        if self.sample and channels > 1 and len(numbers) > 1:
            # Each signal rotates the noise sample in its own way, and the sample may be far larger than the signal.
            each = [
                self._fit_pieces(numbers[[signal]], [piece.rows(self._rows_of(signal)) for piece in pieces])
                for signal in range(len(numbers))
            ]
            return records.joined(each, [1] * len(each))

        survey = self._sample_tiles(numbers, pieces)
        noise = self._fit_noise(survey)
        scene = None if self.background is None else records.of_signals(self.background, len(self.background), numbers)
        has_dead = any(tile.dead is not None for tile in survey.tiles)
        if has_dead or noise.stabilises or pieces[0].operand is not None or scene is not None:
            survey = dataclasses.replace(survey, tiles=[])  # frees them before the next are made
            prepared = tasks.collect(Preparation(noise, None, scene).prepare, pieces, self.workers)
            survey = dataclasses.replace(survey, tiles=prepared)
        if self.to_keep and self.given is not None:
            noise = dataclasses.replace(noise, exact=noise.exact & sigmas.sigma_fits(survey, noise))

        may_be_still = self.method.takes_background and scene is None and bool(noise.scale.any())
        return Fitted(
            preparation=Preparation(noise, _baseline(survey.tiles).reshape(-1, channels)),
            method=self.method.fit(survey, noise, self.model),
            is_mostly_dead=sampling.is_mostly_dead(survey.tiles, channels),
            is_mosaic=packing.looks_like_mosaic(survey.tiles) if channels == 1 else np.zeros(len(numbers), bool),
            still_axes=background.still_axes(survey.tiles, survey.shape, channels) & may_be_still,
        )

    def _sample_tiles(self, numbers: Integers, pieces: list[Piece]) -> Survey:
        """Return the pieces in working units, with their gaps filled."""
        given = None if self.given is None else self.given[numbers]
        step = units.typical_step(pieces).reshape(len(numbers), -1)
        if given is not None:
            step = np.maximum(step, given)
        if self.sample:  # its tiles serve every signal, so all take their unit from it
            step = np.broadcast_to(units.typical_step(self.sample), step.shape)
        unit = units.unit_for(step, pieces[0].values.dtype)

        def tile_of(piece: Piece) -> Tile:
            values = gaps.load(piece, unit.ravel()[: len(piece.values)])
            return gaps.filled_tile(values, piece.core, gaps.find(values))

        return Survey(
            tiles=tasks.collect(tile_of, pieces, self.workers),
            shape=self.plan.shape,
            unit=unit,
            given=None if given is None else np.maximum(given / unit, LEAST_SIGMA * np.sign(given)),
            sample=[tile_of(piece) for piece in self.sample] if self.sample else None,
            takes_local_variance=self.method.takes_local_variance,
            workers=self.workers,
        )

    def _fit_noise(self, survey: Survey) -> Noise:
        if math.prod(survey.shape) < FEWEST_SAMPLES:
            return Noise.white(survey, "gaussian", np.zeros(survey.unit.shape))
        return self.model.fit(survey)

    def _fit_whole(self, fitted: Fitted, pieces: list[Piece]) -> Fitted:
        completed = self.method.fit_whole(fitted.method, fitted.preparation, pieces[0], self.workers)
        return dataclasses.replace(fitted, method=completed)


def _baseline(tiles: Sequence[Tile]) -> Floats:
    """Return the median of some of each row's live samples, or any value if there are none."""
    probes = []
    for tile in tiles:
        lattice = [slice(side.start, side.stop, 1 + (side.stop - side.start) // PROBES) for side in tile.core]
        some = (slice(None), *lattice)
        values = tile.values[some] if tile.dead is None else np.where(tile.dead[some], np.nan, tile.values[some])
        probes.append(values.reshape(len(values), -1))
    middle = quantile(np.concatenate(probes, axis=1, dtype=float), 0.5)
    return np.where(np.isnan(middle), tiles[0].values[:, 0, 0, 0], middle)
