"""Fitting stacks of signals from a spread of their tiles."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from fastnmm._denoise import banks, classic, noise, samples, surelet
from fastnmm._denoise.fits import Fits, Recipe
from fastnmm._denoise.samples import SPACE, Samples
from fastnmm._engine import pool
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Piece, Shape, evaluate, even_tile, grid, region, spread
from fastnmm._kernels.wavelet.counts import FLOOR

TILE = {1: (1, 1, 1 << 14), 2: (1, 128, 128), 3: (32, 32, 32)}
TILES = 16
FEWEST_SAMPLES = 16
NOISE_FREE = 0.05  # data is clean if no more than this share of its live samples are clear of constant patches


def make_recipe(method: str, wavelet: banks.Wavelet | None, levels: int | None, poisson: bool, shape: Shape) -> Recipe:
    own = ("sym8",) if method != "surelet" else ("haar", "sym4") if samples.dimensions(shape) == 1 else ("haar",)
    wavelets = (wavelet,) if wavelet else tuple(map(banks.named, own))
    depth = banks.depths(shape, levels, len(wavelets[0]) if method == "surelet" else 2)
    if method != "surelet":
        depth = tuple((levels or max(depth)) if length > 1 else 0 for length in shape)
    return Recipe(method, wavelets, depth if any(depth) else (0, 0, 1), poisson)


def _count(tiles: Sequence[Samples], clear: bool) -> Array:
    """Each row's live samples, or only those that are `clear`."""
    return np.asarray(sum((tile.clear() if clear else tile.live()).sum(SPACE) for tile in tiles))


def _sigma(recipe: Recipe, shape: Shape, tiles: Sequence[Samples], given: Array, workers: int | None) -> Array:
    """Each row's sigma, or 0 if it is to be left as it is."""
    if math.prod(shape) < FEWEST_SAMPLES:
        return np.zeros(given.size)
    if recipe.poisson:  # a constant channel is not counts, unless none was seen
        low = np.min([tile.values.min(SPACE) for tile in tiles], axis=0)
        high = np.max([tile.values.max(SPACE) for tile in tiles], axis=0)
        return np.where((high > low) | (high < 1.01 * FLOOR), 1.0, 0.0)
    sigma = noise.estimate(tiles, shape, workers) if np.isnan(given).any() else given
    if all(tile.dead is not None for tile in tiles):
        return np.where(_count(tiles, clear=True) > NOISE_FREE * _count(tiles, clear=False), sigma, 0.0)
    return sigma


def _level(tiles: Sequence[Samples]) -> Array:
    """The median of some of each row's live samples."""
    probes = []
    for tile in tiles:
        some = (slice(None), *(slice(part.start, part.stop, 1 + (part.stop - part.start) // 8) for part in tile.core))
        values = tile.values[some] if tile.dead is None else np.where(tile.dead[some], np.nan, tile.values[some])
        probes.append(values.reshape(len(values), -1))
    ordered = np.sort(np.concatenate(probes, axis=1, dtype=float))
    middle = ordered[np.arange(len(ordered)), np.isfinite(ordered).sum(axis=1) // 2]
    return np.where(np.isnan(middle), tiles[0].values[:, 0, 0, 0], middle)


def _fit_pieces(
    recipe: Recipe, shape: Shape, pieces: list[Piece], given: Array, insist: bool, workers: int | None
) -> tuple[Fits, Array]:
    """The fits, and which signals have a channel with too few usable samples here, unless we `insist`."""
    tiles = pool.collect(lambda piece: samples.prepare(piece, recipe.poisson), pieces, workers)
    starved = np.zeros(len(given), bool)
    if not insist and any(tile.dead is not None for tile in tiles):
        wanted = sum(math.prod(piece.shape) for piece in pieces) / 4
        starved |= (_count(tiles, clear=True) < wanted).reshape(given.shape).any(axis=1)
    sigma = _sigma(recipe, shape, tiles, given.ravel(), workers).astype(float)
    fits = Fits.begun(sigma.reshape(given.shape), _level(tiles).reshape(given.shape))
    if recipe.method == "surelet":
        fits = surelet.fit(recipe, shape, tiles, fits, bool(np.isnan(given).any()) and not recipe.poisson, workers)
    return fits, starved


def _count_clear(recipe: Recipe, tile: Shape, piece: Piece, workers: int | None) -> Array:
    """The clear samples in each row of each tile of a piece."""
    clear = samples.prepare(piece, recipe.poisson).clear()
    for axis, step in enumerate(tile, 1):
        clear = np.add.reduceat(clear, np.arange(0, clear.shape[axis], step), axis)
    return clear


def _richest(counts: Array, wanted: int) -> list[int]:
    """For each channel, a spread of the tiles that have over half as many clear samples as its best."""
    chosen: set[int] = set()
    for channel in counts.reshape(len(counts), -1):
        rich = np.flatnonzero(channel > channel.max() / 2)
        if len(chosen.intersection(rich.tolist())) < min(wanted // 2, rich.size):
            chosen.update(rich[spread(rich.size, wanted)].tolist())
    return sorted(chosen) or [0]


def _survey(recipe: Recipe, signals: list[Piece], tile: Shape, lazy: bool, workers: int | None) -> Array:
    """The clear samples in every tile, by signal and channel."""
    shape, channels = signals[0].shape, len(signals[0].values)
    regions = grid(shape, region(shape, tile, (1 << (22 if lazy else 19)) // channels))
    places = list(itertools.product(range(len(signals)), regions))
    jobs = [(recipe, tile, signals[at].part(box, samples.margin(shape))) for at, box in places]
    counts = np.empty((len(signals), channels, *(-(-length // step) for length, step in zip(shape, tile, strict=True))))
    for (at, box), part in zip(places, evaluate(_count_clear, jobs, 0, lazy, workers), strict=True):
        tiles = tuple(slice(side.start // step, -(-side.stop // step)) for side, step in zip(box, tile, strict=True))
        counts[at][:, *tiles] = part
    return counts


def fit_stacks(recipe: Recipe, stacks: list[Piece], given: list[Array], settle: bool, workers: int | None) -> Fits:
    """`given` has the sigmas of each stack's signals and channels, NaN if they are to be estimated.

    A signal whose first spread of tiles is mostly dead is surveyed for better ones. So it is read three times at most.
    """
    shape, channels, lazy = stacks[0].shape, given[0].shape[1], not isinstance(stacks[0].values, np.ndarray)
    tile, size = even_tile(shape, TILE[recipe.ndim]), math.prod(shape)
    reach = surelet.reach(recipe) if recipe.method == "surelet" else (0, 0, 0)
    halo = [max(own, noise.REACH) + extra for own, extra in zip(reach, samples.margin(shape), strict=True)]
    boxes, wanted = grid(shape, tile), min(max(8 * TILES // channels, 2), TILES)

    def fit_on(choices: Iterable[tuple[Piece, Array, list[int]]], insist: bool) -> list[tuple[Fits, Array]]:
        jobs = [
            (recipe, shape, [stack.part(boxes[at], halo) for at in tiles], sigma, insist)
            for stack, sigma, tiles in choices
        ]
        return evaluate(_fit_pieces, jobs, size, lazy, workers)

    first = fit_on(zip(stacks, given, itertools.repeat(spread(len(boxes), wanted))), insist=len(boxes) <= wanted)
    fits = Fits.joined([part for part, _ in first])
    starved = [(at, int(signal)) for at, (_, flags) in enumerate(first) for signal in np.flatnonzero(flags)]
    starts = [0, *itertools.accumulate(map(len, given))]
    if starved:
        signals = [stacks[at].rows(slice(signal * channels, (signal + 1) * channels)) for at, signal in starved]
        richest = [_richest(counts, wanted) for counts in _survey(recipe, signals, tile, lazy, workers)]
        again = fit_on(zip(signals, (given[at][[signal]] for at, signal in starved), richest, strict=True), insist=True)
        for field, better in zip(fits, Fits.joined([part for part, _ in again]), strict=True):
            field[[starts[at] + signal for at, signal in starved]] = better
    if settle and recipe.method != "surelet":
        jobs = [(recipe, fits.of(range(*starts[at : at + 2])), stack) for at, stack in enumerate(stacks)]
        return Fits.joined(evaluate(classic.settle, jobs, size, lazy, workers))
    return fits
