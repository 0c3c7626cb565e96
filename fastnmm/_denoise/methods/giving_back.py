"""Checking what was removed. It should look like noise, and a box whose mean clearly does not is given back.

SURE chooses the gates for the average sample of a few tiles, so they can erase a rare event that the fit never saw.
Boxes lie within the blocks of a fixed grid, so the check needs no halo, and is the same however a signal is cut.
"""

import functools
import itertools

import numpy as np

from fastnmm._denoise.boxes import around
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise.model import Noise
from fastnmm._engine.tiles import Shape, kernels_of
from fastnmm._kernels.cpu.team import Team
from fastnmm._kernels.formulas.boxes import doublings
from fastnmm._types import Array, Floats, Integers, Mask

BLOCK = {1: (1, 1, 4096), 2: (1, 64, 128), 3: (24, 32, 96)}  # by the number of dimensions


def give_back(removed: Array, tile: Tile, noise: Noise, block: Shape, across: Mask, team: Team) -> None:
    """Take the clear boxes out of what was removed from a tile's channels.

    In the signals that are flagged as `across`, a box may also span neighbouring channels.
    """
    kernels = kernels_of(removed)
    if tile.dead is not None:
        removed[tile.crop(tile.dead)] = 0
    variance = _local_variance(removed, tile, noise)
    levels = _levels(noise, block)
    squares = noise.scale.reshape(-1, 1, 1, 1) ** 2
    kernels.give_back(removed, variance, levels * squares, _seeds(block), block, team)
    if not across.any():
        return

    # The channels become the depth of one row, and each channel's level a part of its g.
    signals, count = noise.scale.shape
    shape = signals, count, -1, removed.shape[3]
    block = count, block[1] if block[0] == 1 else 1, block[2]
    weights = kernels.table(squares.astype(removed.dtype)) * (np.ones_like(removed) if variance is None else variance)
    in_planes = (
        np.broadcast_to(levels[:, 0], (signals * count, *levels.shape[2:]))
        .reshape(signals, count, *levels.shape[2:])
        .max(axis=1, keepdims=True)
    )
    levels = (in_planes * across.reshape(-1, 1, 1, 1)).repeat(doublings(count) + 1, axis=1)
    kernels.give_back(removed.reshape(shape), weights.reshape(shape), levels, _seeds(block), block, team)


def _local_variance(removed: Array, tile: Tile, noise: Noise) -> Array | None:
    """Return g for the core, never so low that an ordinary sample could seem clear."""
    if tile.local_variance is not None:  # the gates move noise from a loud sample to the quiet ones beside it
        neighbours = 3 ** sum(length > 1 for length in tile.values.shape[1:])
        nearby = tile.crop(around(tile.local_variance, 1, np.add)) / neighbours
        return np.maximum(tile.crop(tile.local_variance), nearby)
    if noise.local is None:
        return None
    # A few photons in the dark are judged by their own noise, and a dark sample in the light by that of the light.
    brighter = np.minimum(removed, 0)
    variance = noise.local_variance(np.subtract(tile.crop(tile.values), brighter, out=brighter))
    return None if variance is None else np.maximum(variance, 0, out=variance)


def _levels(noise: Noise, block: Shape) -> Floats:
    """Return how much more than white noise each row's can move the mean of a box, by the doublings of its sides."""
    boxes, white = _powers_of_two(block)
    levels = noise.variance_of_means(boxes)
    if levels is None:
        return white
    levels = levels.reshape(-1, *white.shape[1:])
    for axis in 1, 2, 3:  # an entry serves the shorter boxes too, in which a hum does not cancel
        levels = np.maximum.accumulate(levels, axis)
    return levels


@functools.lru_cache(64)
def _powers_of_two(block: Shape) -> tuple[tuple[Shape, ...], Floats]:
    """Return the boxes whose sides are powers of two, and a row of their levels under white noise."""
    sides = [[1 << k for k in range(doublings(side) + 1)] for side in block]
    return tuple(itertools.product(*sides)), np.ones((1, *map(len, sides)))


@functools.lru_cache(64)
def _seeds(block: Shape) -> Integers:
    """Return the sides of the boxes that a search starts from: any powers of four, and the cubes between them."""
    seeds = set(itertools.product(*([4**k for k in range(doublings(side) // 2 + 1)] for side in block)))
    if sorted(block)[1] > 1:
        seeds |= {(side,) * 3 for side in (2, 8, 32)}
    return np.unique(np.minimum(list(seeds), block), axis=0)
