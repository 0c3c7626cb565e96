"""The default method: in each band of the undecimated transform, a mix of three gates, with weights chosen by SURE.

The estimate is linear in the weights, so SURE is quadratic in them, and its sums add over tiles (Blu and Luisier 2007).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise import banks, channels, noise, samples
from fastnmm._denoise.fits import Fits, Recipe
from fastnmm._denoise.samples import SPACE, Samples
from fastnmm._engine import pool
from fastnmm._engine.blocks import Array, aligned, working_dtype
from fastnmm._engine.tiles import Box, Piece, Shape, box_corner, box_shape, even_tile, grid, region
from fastnmm._kernels.wavelet import gates, quadratic, undecimated
from fastnmm._kernels.wavelet.gates import GATES

TILE = {1: (1, 1, 1 << 16), 2: (1, 256, 512), 3: (32, 48, 48)}


def reach(recipe: Recipe) -> Shape:
    return banks.halo(max(recipe.wavelets, key=len), recipe.depth)


def halo(recipe: Recipe, shape: Shape) -> Shape:
    """How far around a box one must read to denoise it."""
    return tuple(map(sum, zip(reach(recipe), samples.margin(shape), strict=True)))


def tile_shape(recipe: Recipe, shape: Shape) -> Shape:
    return even_tile(
        shape, [max(usual, 2 * margin) for usual, margin in zip(TILE[recipe.ndim], reach(recipe), strict=True)]
    )


def _plans(recipe: Recipe, shape: Shape, tile: Shape, dtype: np.dtype[Any]) -> list[banks.Plan]:
    return [banks.plan(wavelet, recipe.depth, shape, tile, dtype) for wavelet in recipe.wavelets]


def moments(recipe: Recipe, shape: Shape, tile: Samples, sigma: Array) -> tuple[Array, Array, Array]:
    """The Gram matrix of the terms over each row's live samples in a tile, their divergences, and that count."""
    live = tile.live()
    plans, size = _plans(recipe, shape, live.shape[1:], live.dtype), live[0].size
    gains = np.concatenate([plan.gains for plan in plans]).repeat(GATES)
    length = undecimated.padded_length(size)
    terms = aligned(np.empty((gains.size + 1) * length, live.dtype))[: gains.size * length].reshape(-1, length)
    terms[:, size : size + undecimated.SLACK] = 0
    products, slopes = np.zeros((len(live), gains.size, gains.size)), np.zeros((len(live), gains.size))
    work, both = banks.workspace(max(plan.room for plan in plans), live.dtype), (plans[0].bank, plans[-1].bank)
    gates.moments(tile.values, box_corner(tile.core), live, sigma, both, work, terms, products, slopes)
    return products, slopes * gains, live.sum(SPACE)


class _Solution(NamedTuple):
    """By signal and component. The last two are for one sample of what is removed, in noise units."""

    sigma: Array
    mixes: Array
    squares: Array
    divergence: Array

    def sure(self, variance: Array) -> Array:
        """The error of a sample, if its noise has this variance."""
        return np.asarray(self.sigma**2 * self.squares + variance * (1 - 2 * self.divergence))


def _solve(recipe: Recipe, shape: Shape, tiles: Sequence[Samples], sigma: Array, workers: int | None) -> _Solution:
    parts = pool.collect(lambda tile: moments(recipe, shape, tile, sigma.ravel()), tiles, workers)
    products, divergences, counts = (np.sum(field, axis=0, dtype=float) for field in zip(*parts, strict=True))
    mixes, risks = np.empty(divergences.shape), np.zeros((sigma.size, 2))
    quadratic.fit_mixes(products, divergences, 1 / len(recipe.wavelets), mixes, risks)
    squares, divergence = (risks.T / np.maximum(counts, 1)).reshape(2, *sigma.shape)
    return _Solution(sigma, mixes.reshape(*sigma.shape, len(recipe.wavelets), -1, GATES), squares, divergence)


def fit(
    recipe: Recipe, shape: Shape, tiles: Sequence[Samples], begun: Fits, estimated: bool, workers: int | None
) -> Fits:
    """Channels are rotated to their principal components where SURE says that is better."""
    sigma, noisy = begun.sigma, np.count_nonzero(begun.sigma, axis=1)
    plain = _solve(recipe, shape, tiles, sigma, workers)
    plain_risk = plain._replace(sigma=np.sign(sigma)).sure(np.sign(sigma))
    with np.errstate(over="ignore"):
        fits = begun._replace(weights=plain.mixes, mse=plain_risk * sigma**2)
    if sigma.shape[1] == 1:
        return fits

    forward, back = channels.principal_components(tiles, sigma)
    turned = pool.collect(lambda tile: channels.rotate(tile, forward), tiles, workers)
    seen = noise.estimate(turned, shape, workers).reshape(sigma.shape)
    if not estimated:
        seen = channels.component_noise(seen, noise.estimate(tiles, shape, workers).reshape(sigma.shape), sigma)
    seen[seen < 1e-2] = 0  # what is left of channels that are copies of each other is rounding
    rotated = _solve(recipe, shape, turned, seen, workers)

    # Both are judged as if the channels had unit noise, so that neither gains by its estimate of sigma.
    risk = rotated.sure(channels.unit_mean(seen**2, noisy))
    better = (noisy > 1) & seen.any(axis=1) & (risk.sum(axis=1) < plain_risk.sum(axis=1))
    identity = np.tile(np.eye(sigma.shape[1]), (len(sigma), 1, 1))
    fits = fits._replace(component_sigma=sigma.copy(), forward=identity, back=identity.copy())
    with np.errstate(over="ignore", invalid="ignore"):
        mse = np.einsum("sck,sk->sc", back**2, risk)
    for kept, instead in zip(fits[2:], (mse, rotated.mixes, seen, forward, back), strict=True):
        kept[better] = instead[better]
    return fits


def apply(
    recipe: Recipe,
    shape: Shape,
    fits: Fits,
    piece: Piece,
    out: Array,
    workers: int | None,
    advance: Callable[[int], Any],
) -> None:
    """Denoise a piece, which is cut along the tiles of a signal of `shape`, into `out`."""
    tile, margin, dtype = tile_shape(recipe, shape), halo(recipe, shape), working_dtype(piece.values.dtype)
    plans, sigma, rotated = _plans(recipe, shape, tile, dtype), fits.component_sigma.ravel(), fits.forward.size > 0
    mixes = np.ascontiguousarray(np.moveaxis(fits.weights.reshape(sigma.size, *fits.weights.shape[2:]), 1, 0), dtype)
    spare: list[Array] = []

    def task(box: Box) -> None:
        part = piece.part(box, margin)
        ready = samples.prepare(part, recipe.poisson, fits.level.ravel())
        estimate = ready.crop(ready.values).copy()
        components = channels.mix(fits.forward, ready.values) if rotated else ready.values
        change = np.zeros_like(estimate) if rotated else estimate
        with pool.borrowed(spare, lambda: banks.workspace(max(plan.room for plan in plans), dtype)) as work:
            for plan, mix in zip(plans, mixes, strict=True):
                gates.subtract_noise(components, box_corner(part.core), sigma, plan.bank, mix, work, change)
        if rotated:
            channels.mix(fits.back, change, estimate)
        samples.put_back(estimate, part, ready.dead, fits.sigma.ravel(), recipe.poisson, out[(slice(None), *box)])

    boxes = grid(piece.shape, region(shape, tile, min(math.prod(shape) // 16, (1 << 20) // len(out))))
    pool.run(task, boxes, workers, lambda box, _: advance(len(out) * math.prod(box_shape(box))))
