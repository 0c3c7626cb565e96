"""Fitting a stack of signals from a spread of their tiles."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise import gaps, misfit, records, sampling, units
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.noise import model as noise_model
from fastnmm._denoise.noise.model import FEWEST_SAMPLES, Noise, NoiseModel, Survey
from fastnmm._denoise.stabilised import Conditions
from fastnmm._engine import tasks
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Piece, Reading, Shape, Study

PROBES = 8  # along each axis of a tile, for its baseline


@dataclass(frozen=True)
class Fitted:
    """All that is known of some signals."""

    conditions: Conditions
    method: Any  # the method's own record


class _Trial(NamedTuple):
    fitted: Fitted
    starved: Array  # for each signal, whether the tiles had too few usable samples in some channel


@dataclass(frozen=True)
class Fitter:
    """Fits the stacks of one array."""

    method: AnyMethod
    model: NoiseModel
    shape: Shape  # of a signal
    channels: int
    given: Array | None  # (signals, channels): the user's sigmas
    sample: list[Piece] | None  # of the user's noise sample
    to_keep: bool  # whether the fit must serve other data too, and know its error
    workers: int | None

    def study(self, numbers: Array, stack: Piece) -> Study[Fitted]:
        """A signal whose first spread of tiles is mostly dead is searched for better ones: three readings at most."""
        plan = sampling.plan(self.shape, self.channels)
        (first,) = yield [self._trial(numbers, stack, plan, plan.spread())]
        fitted: Fitted = first.fitted

        if plan.wanted < plan.tile_count and first.starved.any():
            fitted = yield from self._try_again(numbers, stack, plan, first)

        if self.to_keep and self.method.needs_whole_signal:
            (fitted,) = yield [Reading(functools.partial(self._settle, fitted), [stack])]
        return fitted

    def _try_again(self, numbers: Array, stack: Piece, plan: sampling.Plan, first: _Trial) -> Study[Fitted]:
        starved = np.flatnonzero(first.starved)
        signals = [stack.rows(slice(signal * self.channels, (signal + 1) * self.channels)) for signal in starved]
        keep_patches = first.fitted.conditions.noise.keeps_patches[starved].tolist()
        richest = yield from sampling.find_richest(plan, signals, keep_patches)
        again = yield [
            self._trial(numbers[[signal]], piece, plan, tiles)
            for signal, piece, tiles in zip(starved, signals, richest, strict=True)
        ]

        fits = [trial.fitted for trial in (first, *again)]
        everything = records.joined(fits, [len(numbers)] + [1] * len(again))
        best = np.arange(len(numbers))
        best[starved] = len(numbers) + np.arange(len(starved))
        return records.picked(everything, best)

    def _trial(self, numbers: Array, stack: Piece, plan: sampling.Plan, tiles: list[int]) -> Reading:
        halo = [
            max(reach, noise_model.HALO) + margin
            for reach, margin in zip(self.method.reach, gaps.margin(self.shape), strict=True)
        ]
        fitter = self if self.given is None else dataclasses.replace(self, given=self.given[numbers])
        return Reading(fitter._fit_pieces, [stack.part(plan.box(tile), halo) for tile in tiles])

    def _fit_pieces(self, pieces: list[Piece]) -> _Trial:
        signals = len(pieces[0].values) // self.channels
        if self.sample and self.channels > 1 and signals > 1:
            return self._fit_one_by_one(pieces)

        survey = self._survey(pieces)
        noise = self._fit_noise(survey)
        has_dead = any(tile.dead is not None for tile in survey.tiles)
        if has_dead or noise.stabilises or pieces[0].operand is not None:
            stabilised = tasks.collect(Conditions(noise, None).prepare, pieces, self.workers)
            survey = dataclasses.replace(survey, tiles=stabilised)

        if self.to_keep and self.given is not None:
            noise = dataclasses.replace(noise, exact=noise.exact & misfit.sigma_fits(survey, noise))

        conditions = Conditions(noise, _baseline(survey.tiles).reshape(signals, self.channels))
        is_starved = sampling.is_starved(survey.tiles, self.channels)
        return _Trial(Fitted(conditions, self.method.fit(survey, noise, self.model)), is_starved)

    def _fit_one_by_one(self, pieces: list[Piece]) -> _Trial:
        """Each signal rotates the noise sample in its own way, and the sample may be far larger than the signal."""
        starts = range(0, len(pieces[0].values), self.channels)
        trials = [self._fit_pieces([piece.rows(slice(at, at + self.channels)) for piece in pieces]) for at in starts]
        fitted = records.joined([trial.fitted for trial in trials], [1] * len(trials))
        return _Trial(fitted, np.concatenate([trial.starved for trial in trials]))

    def _survey(self, pieces: list[Piece]) -> Survey:
        step = units.typical_step(pieces).reshape(-1, self.channels)
        if self.given is not None:
            step = np.maximum(step, self.given)
        if self.sample:  # its tiles serve every signal, so all take their unit from it
            step = np.broadcast_to(units.typical_step(self.sample), step.shape)
        unit = units.unit_for(step, pieces[0].values.dtype)

        def tile_of(piece: Piece) -> Tile:
            return gaps.mend(gaps.load(piece, unit.ravel()[: len(piece.values)]), piece.core)

        return Survey(
            tiles=tasks.collect(tile_of, pieces, self.workers),
            shape=self.shape,
            unit=unit,
            given=None if self.given is None else self.given / unit,
            sample=[tile_of(piece) for piece in self.sample] if self.sample else None,
            takes_local_variance=self.method.takes_local_variance,
            workers=self.workers,
        )

    def _fit_noise(self, survey: Survey) -> Noise:
        if math.prod(self.shape) < FEWEST_SAMPLES:
            return Noise.white(survey, "gaussian", np.zeros(survey.unit.shape))
        return self.model.fit(survey)

    def _settle(self, fitted: Fitted, pieces: list[Piece]) -> Fitted:
        return Fitted(fitted.conditions, self.method.settle(fitted.method, fitted.conditions, pieces[0], self.workers))


def _baseline(tiles: Sequence[Tile]) -> Array:
    """The median of some of each row's live samples, or any value if there are none."""
    probes = []
    for tile in tiles:
        lattice = [slice(side.start, side.stop, 1 + (side.stop - side.start) // PROBES) for side in tile.core]
        some = (slice(None), *lattice)
        values = tile.values[some] if tile.dead is None else np.where(tile.dead[some], np.nan, tile.values[some])
        probes.append(values.reshape(len(values), -1))
    middle = units.median_of_finite(np.concatenate(probes, axis=1, dtype=float))
    return np.where(np.isnan(middle), tiles[0].values[:, 0, 0, 0], middle)
