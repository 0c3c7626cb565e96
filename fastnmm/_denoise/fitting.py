"""The steps that fit one stack of signals on its sample tiles, and the one that applies the fit to all their tiles."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise import gaps, records, sampling, sigmas, units
from fastnmm._denoise.arguments import Options
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.layout import Layout
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.noise.model import FEWEST_SAMPLES, Noise, NoiseModel, Survey
from fastnmm._denoise.preparation import Background, Preparation
from fastnmm._denoise.sampling import Sample
from fastnmm._denoise.sigmas import GivenSigma
from fastnmm._denoise.statistics import quantile
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Piece, Tiles
from fastnmm._engine.tiles.packing import Packing
from fastnmm._types import Array, Floats, Integers

PROBES = 8  # along each axis of a tile, for its baseline
LEAST_SIGMA = 1e-30  # in working units: far under the rounding of the data, and float32 holds its inverse


@dataclass(frozen=True)
class Fitted:
    """All that is known of some signals. It is a record."""

    preparation: Preparation
    method: Any  # the method's own record


class Setup(NamedTuple):
    """What is settled for a whole array before any of its stacks is fitted."""

    method: AnyMethod
    model: NoiseModel
    plan: sampling.TilePlan
    given: Floats | None  # (signals, channels): the user's sigmas
    noise_sample: list[Piece] | None
    to_keep: bool  # whether the fit must serve other data too, and know its error
    workers: int | None
    measured: Preparation | None = None  # the noise and the background of like frames, which come before their gates


def set_up(
    packed: Tiles, layout: Layout, packing: Packing, options: Options, given: GivenSigma, to_keep: bool
) -> tuple[Tiles, Setup]:
    """Return an array's tiles as real channels, and how they are to be fitted."""
    tiles = packed.unpacked(packing)
    method = options.method_for(layout, tiles.axes, has_map=given.map is not None)
    method.check_size(tiles)
    plan = sampling.plan(tiles.axes.signal_shape, tiles.axes.channels, method.reach)
    plan = plan._replace(reads_whole=to_keep and method.needs_whole_signal)
    tiles = tiles.within_memory(*plan.memory(tiles))
    noise_sample = sigmas.sample_pieces(options.noise_sample, layout, packing, options.workers)
    by_part = None if given.typical is None else given.typical.repeat(packing.parts, axis=1)
    return tiles, Setup(method, options.noise_model(), plan, by_part, noise_sample, to_keep, tiles.workers)


def fit_stack(setup: Setup, sample: Sample) -> Fitted:
    """Measure the noise of a stack, and fit the method to it."""
    # Each signal rotates a noise sample in its own way, and that sample may be far larger than the signal.
    parts = sample.each_signal() if setup.noise_sample and setup.plan.channels > 1 else [sample]
    fits = []
    for part in parts:
        survey = survey_of(setup, part)
        if setup.measured is None:
            preparation = Preparation(measure_noise(setup, survey), None)
        else:
            preparation = records.of_signals(setup.measured, len(setup.measured.noise.sigma), part.numbers)
        if preparation.changes(part.pieces[0]) or any(tile.dead is not None for tile in survey.tiles):
            survey = dataclasses.replace(survey, tiles=[])  # frees them before the next are made
            survey = dataclasses.replace(survey, tiles=tasks.collect(preparation.prepare, part.pieces, setup.workers))
        fits.append(fit_method(setup, survey, preparation.noise, part.whole))
    return records.joined(fits, [len(part.numbers) for part in parts])


def survey_of(setup: Setup, sample: Sample) -> Survey:
    """Return the sample's pieces in working units, with their gaps filled."""
    given = None if setup.given is None else setup.given[sample.numbers]
    step = units.typical_step(sample.pieces).reshape(len(sample.numbers), -1)
    if given is not None:
        step = np.maximum(step, given)
    if setup.noise_sample:  # its tiles serve every signal, so all take their unit from it
        step = np.broadcast_to(units.typical_step(setup.noise_sample), step.shape)
    unit = units.unit_for(step, sample.pieces[0].values.dtype)

    def tile_of(piece: Piece) -> Tile:
        return gaps.filled(gaps.examine(piece, unit.ravel()[: len(piece.values)]))

    return Survey(
        tiles=tasks.collect(tile_of, sample.pieces, setup.workers),
        shape=setup.plan.shape,
        unit=unit,
        given=None if given is None else np.maximum(given / unit, LEAST_SIGMA * np.sign(given)),
        sample=list(map(tile_of, setup.noise_sample)) if setup.noise_sample else None,
        takes_local_variance=setup.method.takes_local_variance,
        workers=setup.workers,
    )


def measure_noise(setup: Setup, survey: Survey) -> Noise:
    if math.prod(survey.shape) < FEWEST_SAMPLES:
        return Noise.white(survey, "gaussian", np.zeros(survey.unit.shape))
    return setup.model.fit(survey)


def fit_method(setup: Setup, survey: Survey, noise: Noise, whole: Piece | None) -> Fitted:
    """Return the gates or the thresholds for stabilised tiles. A classic method may be given the `whole` stack too."""
    if setup.to_keep and setup.given is not None:
        noise = dataclasses.replace(noise, exact=noise.exact & sigmas.sigma_fits(survey, noise))
    preparation = Preparation(noise, _baseline(survey.tiles).reshape(survey.unit.shape))
    fit = setup.method.fit(survey, noise, setup.model)
    return Fitted(preparation, fit if whole is None else setup.method.fit_whole(fit, preparation, whole, setup.workers))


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


def apply_fit(
    tiles: Tiles, method: AnyMethod, fitted: Fitted, background: Background | None = None, out: Any = None
) -> Array:
    """Return the estimate of every signal, which is `out` if that is given."""
    shape, workers, count = tiles.axes.signal_shape, tiles.workers, len(fitted.preparation.noise.sigma)

    def denoise_piece(numbers: Integers, piece: Piece, target: Array) -> None:
        own = records.of_signals(fitted, count, numbers)
        preparation = own.preparation
        if background is not None:
            under = records.of_signals(background, len(background.scene), numbers)
            preparation = Preparation(preparation.noise, preparation.baseline, under)
        method.apply(own.method, preparation, shape, piece, target, workers)

    result: Array = tiles.map(denoise_piece, method.tiling(shape, tiles.dtype), out)
    return result
