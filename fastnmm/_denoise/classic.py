"""The classic methods: one soft threshold for each band of the decimated transform, channel by channel."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._denoise import pyramid, samples
from fastnmm._denoise.fits import Fits, Recipe
from fastnmm._denoise.samples import SPACE
from fastnmm._engine import drivers
from fastnmm._engine.blocks import SHORT, Array, working_dtype
from fastnmm._engine.tiles import Box, Corner, Piece, Shape
from fastnmm._means.threshold import soft_sure, sure_threshold, universal_threshold

METHODS = "sure", "universal", "bayes"


def _decompose(
    recipe: Recipe, piece: Piece, level: Array, out: Array | None, workers: int | None
) -> tuple[list[Array], Array]:
    """The pyramid, and the share of each row that is live. `out` lends its memory, being idle until the last step."""
    dtype, (wavelet,), dead = working_dtype(piece.values.dtype), recipe.wavelets, [np.zeros(level.size)]
    halo = [margin + 2 * len(wavelet) for margin in samples.margin(piece.shape)]

    def read(box: Box) -> tuple[Array, Corner]:
        covered = [
            slice(min(2 * at.start, length), min(2 * at.stop, length))
            for at, length in zip(box, piece.shape, strict=True)
        ]
        ready = samples.prepare(piece.part(tuple(covered), halo), recipe.poisson, level)
        if ready.dead is not None:
            dead.append(ready.crop(ready.dead).sum(SPACE))
        depth, height, width = (mine.start - core.start for mine, core in zip(covered, ready.core, strict=True))
        return ready.values, (depth, height, width)

    idle = out.reshape(-1) if out is not None and out.dtype == dtype and out.flags.carray else np.empty(0, dtype)
    levels = pyramid.decompose(read, piece.values.shape, wavelet, recipe.ndim, max(recipe.depth), idle, workers)
    return levels, 1 - np.sum(dead, axis=0) / (math.prod(piece.shape) + 1)


def _details(bands: Array) -> Array:
    return bands.reshape(*bands.shape[:2], -1)[:, 1:]


def _thresholds(method: str, levels: list[Array], sigma: Array, live: Array, size: int, workers: int | None) -> Array:
    """By row, level and band. The low-pass band's is 0."""
    cuts, sigma = np.zeros((sigma.size, len(levels), levels[0].shape[1])), sigma[:, None]
    for level, details in enumerate(map(_details, levels)):
        if method == "sure":
            cuts[:, level, 1:] = sure_threshold(details, sigma[..., None], axis=2, workers=workers).threshold
        elif method == "universal":
            cuts[:, level, 1:] = universal_threshold(size, sigma)
        else:
            squares = drivers.squares_in_noise_units(details, 0.0, sigma[..., None], 2, workers)[..., 0]
            signal = np.sqrt(np.maximum(squares / (live[:, None] * details.shape[2]) - 1, 0))
            cuts[:, level, 1:] = np.divide(sigma, signal, out=np.full(signal.shape, np.inf), where=signal > 0)
    return cuts


def _mse(levels: list[Array], cuts: Array, sigma: Array, live: Array, workers: int | None) -> Array:
    """Edges make extra coefficients, so each band counts by its share of the samples. A dead one's SURE is −σ²."""
    bands, variance = levels[0].shape[1], sigma**2
    mse = variance / bands ** len(levels)
    for level, details in enumerate(map(_details, levels)):
        sure = soft_sure(details, cuts[:, level, 1:, None], sigma[:, None, None], axis=2, workers=workers)
        mse += (sure.sum(axis=1) / details.shape[2] + (bands - 1) * (1 - live) * variance) / live / bands ** (level + 1)
    return np.asarray(mse)


def _row_groups(piece: Piece) -> list[slice]:
    """Large channels are taken one at a time, which saves memory."""
    rows = len(piece.values)
    return [slice(0, rows)] if math.prod(piece.shape) < SHORT else [slice(row, row + 1) for row in range(rows)]


def settle(recipe: Recipe, begun: Fits, piece: Piece, workers: int | None) -> Fits:
    """Find the thresholds. Without this, `apply` takes them from the data that it is given, which saves a transform."""
    cuts, mse = [], []
    for rows in _row_groups(piece):
        levels, live = _decompose(recipe, piece.rows(rows), begun.level.ravel()[rows], None, workers)
        sigma = begun.sigma.ravel()[rows]
        cuts.append(_thresholds(recipe.method, levels, sigma, live, math.prod(piece.shape), workers))
        mse.append(_mse(levels, cuts[-1], sigma, live, workers))
        del levels
    weights = np.concatenate(cuts).reshape(*begun.sigma.shape, *cuts[0].shape[1:])
    return begun._replace(weights=weights, mse=np.concatenate(mse).reshape(begun.sigma.shape))


def apply(
    recipe: Recipe,
    shape: Shape,
    fits: Fits,
    piece: Piece,
    out: Array,
    workers: int | None,
    advance: Callable[[int], Any],
) -> None:
    def denoise(rows: slice) -> None:
        sigma, stack = fits.sigma.ravel()[rows], piece.rows(rows)
        levels, live = _decompose(recipe, stack, fits.level.ravel()[rows], out[rows], workers)
        if fits.weights.size:
            cuts = fits.weights.reshape(-1, *fits.weights.shape[2:])[rows]
        else:
            cuts = _thresholds(recipe.method, levels, sigma, live, math.prod(shape), workers)

        def write(box: Box, estimate: Array) -> None:
            part = stack.part(box, samples.margin(shape))
            dead = samples.prepare(part, recipe.poisson).dead if live.min() < 1 else None
            samples.put_back(estimate, part, dead, sigma, recipe.poisson, out[(rows, *box)])

        pyramid.rebuild(levels, cuts, shape, recipe.wavelets[0], write, workers)

    for rows in _row_groups(piece):
        denoise(rows)
        advance(out[rows].size)
