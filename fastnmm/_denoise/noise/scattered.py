"""White noise among scattered gaps, where every cell holds the errors of what fills them.

So only live samples count here. The differences of white noise have one size at every lag. Those of a walk or a curve
grow with the lag, and those of a tone rise and fall. Noise must show itself in that way, or nothing is removed.
"""

import math
from collections.abc import Sequence

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape, spread

LEAST_EDGES = 0.01  # the share of live samples that are next to a gap, from which on gaps count as scattered
TILES = 4
LAGS = {1: 16, 2: 8, 3: 6}  # by the number of dimensions
NEAR_LAGS = slice(1, 4)  # the lags 2 to 4
FEWEST_DIFFERENCES = 40

SMOOTH_SHARE = 0.8  # of the differences; the larger ones are edges
SMOOTH_MEAN = 0.4377  # of that share of the squares of standard normals
STEEPEST_RISE = 1.8  # from lag 1 to the near lags; a walk has 3, and noise is then the greater part at lag 1
LEAST_DROP = 1.2  # from one lag to a longer one
SIGNIFICANT = 3.5  # standard errors, on top of that; there are many pairs of lags
ABOVE_NEIGHBOURS = 1.1  # the most that a variance may exceed theirs


def are_gaps_scattered(tiles: Sequence[Tile], row: int) -> bool:
    edges = live = 0
    for tile in tiles:
        is_gap = np.isnan(_live(tile, row)).ravel()
        edges += int(np.count_nonzero(is_gap[1:] & ~is_gap[:-1]))
        live += int(np.count_nonzero(~is_gap))
    return edges > LEAST_EDGES * live


def _live(tile: Tile, row: int) -> Array:
    values: Array = tile.crop(tile.values)[row].astype(float)
    if tile.dead is not None:
        values[tile.crop(tile.dead)[row]] = np.nan
    return values


def _level(blocks: list[Array], order: int, lag: int) -> tuple[float, int]:
    """The variance of noise with the same differences along the last axis, and how many of them there are."""
    for _ in range(order):
        blocks = [block[..., lag:] - block[..., :-lag] for block in blocks]
    squares = np.concatenate([block[~np.isnan(block)] for block in blocks]) ** 2
    if squares.size < FEWEST_DIFFERENCES:
        return math.nan, squares.size
    smooth = int(SMOOTH_SHARE * squares.size)  # a median would jump about on whole numbers
    level = np.partition(squares, smooth)[:smooth].mean() / SMOOTH_MEAN / math.comb(2 * order, order)
    return float(level), squares.size


def _flat_level(blocks: list[Array], order: int, lags: int) -> float:
    """That of neighbours along the last axis if it is mostly noise, and otherwise 0."""
    levels, counts = np.array([_level(blocks, order, lag) for lag in range(1, lags + 1)]).T
    levels = levels[counts > 0]  # a regular pattern of gaps leaves only some lags
    errors = 2 / np.sqrt(counts[counts > 0])
    if levels.size < NEAR_LAGS.stop or not levels[NEAR_LAGS].mean() * math.exp(errors[0]) < STEEPEST_RISE * levels[0]:
        return 0.0
    drops = np.fmax.accumulate(levels) > levels * LEAST_DROP * np.exp(SIGNIFICANT * errors)
    return 0.0 if drops.any() else float(levels[0])


def most_noise(tiles: Sequence[Tile], shape: Shape, row: int) -> float:
    """The greatest variance that every long axis allows; 0 if one shows no noise."""
    blocks = [_live(tiles[at], row) for at in spread(len(tiles), TILES)]
    lags = LAGS[dimensions(shape)]
    most = math.inf
    for axis in np.flatnonzero(np.array(shape) >= min(2 * lags, max(shape))):
        along = [np.moveaxis(block, axis, -1) for block in blocks]
        # The second difference is blind to a slope, but fits between fewer gaps.
        level = _flat_level(along, 1, lags) or _flat_level(along, 2, lags)
        most = min(most, ABOVE_NEIGHBOURS * level)
    return most
