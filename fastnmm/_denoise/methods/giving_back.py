"""Checking what was removed. It should look like noise, and a box whose mean clearly does not is given back.

SURE chooses the gates for the average sample of a few tiles, so they can erase a rare event that the fit never saw.
Boxes lie within the overlapping blocks of a fixed grid, so the check is the same however a signal is cut.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile, around
from fastnmm._denoise.noise.model import Noise
from fastnmm._engine.tiles import Box, Shape, box_corner, kernels_of
from fastnmm._kernels.cpu.team import Team
from fastnmm._kernels.formulas.boxes import CheckedBlocks, Estimate, doublings
from fastnmm._kernels.formulas.programs import Corner, corners
from fastnmm._types import Array, Floats, Integers, Mask


class BlockGrid(NamedTuple):
    block: Shape
    overlap: int  # how far a block looks beyond its own box


# By the number of dimensions. The overlaps are small, since the gates must cover them too, yet each block at a corner
# sees about a quarter of a centred box of 16³, and so half of its standard errors.
GRIDS = {1: BlockGrid((1, 1, 4096), 128), 2: BlockGrid((1, 64, 128), 4), 3: BlockGrid((24, 32, 96), 2)}


def widened(tile: Tile, overlap: int) -> Tile:
    """Return the tile with as wide a core as the check looks at."""
    sides = zip(tile.core, tile.values.shape[1:], strict=True)
    core = [slice(max(side.start - overlap, 0), min(side.stop + overlap, length)) for side, length in sides]
    return tile._replace(core=tuple(core))


def write_estimate(
    removed: Array, wide: Tile, core: Box, noise: Noise, grid: BlockGrid, unit: Floats, out: Array, team: Team
) -> None:
    """Write a core's values less what was removed from the `widened` tile, with the clear boxes of that given back."""
    if wide.dead is not None:
        removed[wide.crop(wide.dead)] = 0
    lead = tuple([side.start - outer.start for side, outer in zip(core, wide.core, strict=True)])
    blocks = _blocks(removed.shape[1:], lead, out.shape[1:], grid)
    levels = _levels(noise, blocks.largest) * np.square(noise.scale).reshape(-1, 1, 1, 1)
    estimate = Estimate(wide.values, box_corner(wide.core), unit.flatten(), out)
    kernels_of(removed).give_back(removed, _local_variance(removed, wide, noise), levels, blocks, estimate, team)


def check_across_channels(estimate: Array, tile: Tile, noise: Noise, block: Shape, chosen: Mask, team: Team) -> None:
    """Give back the clear boxes that span neighbouring channels, in the `chosen` signals.

    The channels become the depth of one row, and each channel's level a part of its g.
    """
    kernels = kernels_of(estimate)
    values = tile.crop(tile.values).copy()
    removed = values - estimate
    variance = _local_variance(removed, tile, noise)
    squares = kernels.table((noise.scale.reshape(-1, 1, 1, 1) ** 2).astype(removed.dtype))
    weights = squares * (np.ones_like(removed) if variance is None else variance)

    signals, count = noise.scale.shape
    by_row = _levels(noise, block)[:, :1] * chosen.repeat(count).reshape(-1, 1, 1, 1)
    levels = by_row.reshape(signals, count, *by_row.shape[2:]).max(axis=1, keepdims=True)
    shape = count, removed.shape[1] * removed.shape[2], removed.shape[3]
    blocks = _blocks(shape, (0, 0, 0), shape, BlockGrid((count, block[1] if block[0] == 1 else 1, block[2]), 0))
    removed, weights, checked = (stack.reshape(signals, *shape) for stack in (removed, weights, values))
    in_place = Estimate(checked, (0, 0, 0), np.ones(signals), checked)
    kernels.give_back(removed, weights, levels.repeat(doublings(count) + 1, axis=1), blocks, in_place, team)
    np.copyto(estimate, values, where=kernels.table(chosen.repeat(count).reshape(-1, 1, 1, 1)))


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
def _blocks(outer: Shape, lead: Corner, shape: Shape, grid: BlockGrid) -> CheckedBlocks:
    """Return the blocks that cover a shape, which starts at `lead` within the shape of what was removed."""
    block, overlap = grid
    starts = corners(shape, block) + lead
    stops = np.minimum(starts + block, np.add(lead, shape))
    firsts = np.maximum(starts - overlap, 0)
    sizes = np.minimum(stops + overlap, outer) - firsts
    own = np.dstack([starts - firsts, stops - firsts]).reshape(-1, 6)
    return CheckedBlocks(firsts, sizes, own, lead, tuple(sizes.max(axis=0).tolist()), _seeds(block))


def _seeds(block: Shape) -> Integers:
    """Return the sides of the boxes that a search starts from: even powers of two, or odd ones, along every axis."""
    even, odd = (
        itertools.product(*(1 << np.arange(first, max(doublings(side), 1) + 1, 2) for side in block))
        for first in (0, 1)
    )
    return np.unique(np.minimum([*even, *odd], block), axis=0)
