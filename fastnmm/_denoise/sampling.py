"""Choosing the tiles that a signal is fitted on."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise import gaps
from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Box, Piece, Reading, Shape, Study, even_tile, grid, pieces_needed, region, spread

TILE = {1: (1, 1, 1 << 14), 2: (1, 128, 128), 3: (16, 32, 64)}  # by the number of dimensions
MOST_TILES = 16
FEWEST_TILES = 2
JOINED_TILES = 4  # at least, for the threads to share
MOST_ROWS = 128  # tiles × channels, which bounds the memory and time of a fit
STARVED = 1 / 4  # the share of clear samples under which better tiles are looked for
SEARCHED_AT_ONCE = 1 << 20  # samples


class Plan(NamedTuple):
    shape: Shape
    tile: Shape
    wanted: int

    @property
    def grid_shape(self) -> Shape:
        return tuple(map(pieces_needed, self.shape, self.tile))

    @property
    def tile_count(self) -> int:
        return math.prod(self.grid_shape)

    def box(self, number: int) -> Box:
        """The tiles are numbered in C order."""
        sides = []
        for length, step in zip(self.shape[::-1], self.tile[::-1], strict=True):
            number, place = divmod(number, pieces_needed(length, step))
            sides.append(slice(place * step, min((place + 1) * step, length)))
        return tuple(sides[::-1])

    def spread(self) -> list[int]:
        return spread(self.tile_count, self.wanted)


@functools.lru_cache(16)
def plan(shape: Shape, channels: int) -> Plan:
    """If all the tiles of an image are wanted, they are joined into a few, with less halo and less Python."""
    wanted = min(max(MOST_ROWS // channels, FEWEST_TILES), MOST_TILES)
    small = Plan(shape, even_tile(shape, TILE[dimensions(shape)]), wanted)
    if small.tile_count > wanted or dimensions(shape) != 2:
        return small
    joined = region(shape, small.tile, math.prod(small.tile) * small.tile_count // JOINED_TILES)
    return Plan(shape, even_tile(shape, joined), wanted)


def is_starved(tiles: Sequence[Tile], channels: int) -> Array:
    """For each signal, whether some channel has too few samples here that can show the noise."""
    if all(tile.dead is None for tile in tiles):
        return np.zeros(len(tiles[0].values) // channels, bool)
    clear = [tile.clear() for tile in tiles]
    shares = np.sum([flags.sum(SPACE) for flags in clear], axis=0) / sum(flags[0].size for flags in clear)
    return np.asarray(shares.reshape(-1, channels).min(axis=1) < STARVED)


def find_richest(plan: Plan, signals: list[Piece], keep_patches: list[bool]) -> Study[list[list[int]]]:
    """For each signal, the numbers of tiles that are rich in clear samples. It reads the signals whole."""
    channels = len(signals[0].values)
    regions = grid(plan.shape, region(plan.shape, plan.tile, SEARCHED_AT_ONCE // channels))
    halo = gaps.margin(plan.shape)
    parts = yield [
        Reading(functools.partial(_count_clear, keeps, plan.tile), [signal.part(box, halo)])
        for signal, keeps in zip(signals, keep_patches, strict=True)
        for box in regions
    ]

    counts = np.empty((len(signals), channels, *plan.grid_shape))
    for number, part in enumerate(parts):
        signal, place = divmod(number, len(regions))
        tiles = [
            slice(side.start // step, pieces_needed(side.stop, step))
            for side, step in zip(regions[place], plan.tile, strict=True)
        ]
        counts[signal][:, *tiles] = part
    return [_richest(own, plan.wanted) for own in counts]


def _count_clear(keeps_patches: bool, tile: Shape, pieces: list[Piece]) -> Array:
    """The clear samples in each row of each tile of one piece."""
    values = gaps.load(pieces[0])
    flaws = gaps.find(values, np.full(len(values), keeps_patches), in_units=False)
    dead = [flags for flags in flaws if flags is not None]
    clear = Tile(values, pieces[0].core, np.any(dead, axis=0) if dead else None, flaws.constant).clear()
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
