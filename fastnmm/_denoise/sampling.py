"""Choosing the tiles that a signal is fitted on."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise import gaps
from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise.model import HALO
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import (
    Box,
    Piece,
    Read,
    Scan,
    Shape,
    Tiles,
    even_tile,
    grid,
    pieces_needed,
    region,
    shrunk_tile,
    size_with_halo,
    spread,
)
from fastnmm._types import Array, Floats, Mask

TILE = {1: (1, 1, 1 << 14), 2: (1, 128, 128), 3: (16, 32, 64)}  # by the number of dimensions
MOST_TILES = 16
FEWEST_TILES = 2
JOINED_TILES = 4  # at most, for the threads to share
SMALLEST_JOINED = 1 << 16  # samples: a smaller tile is not worth a thread
MOST_SAMPLES = 2_500_000  # in all the tiles and channels, with their halos: it bounds the memory and time of a fit
COPIES = 5  # of the tiles, that a fit holds
WORKSPACE = 48  # arrays that the kernels of a fit take, each about one row of a tile and half its halo
MOSTLY_DEAD = 1 / 4  # the share of clear samples under which better tiles are looked for
SEARCHED_AT_ONCE = 1 << 20  # samples


class TilePlan(NamedTuple):
    """How a signal is cut into sample tiles, and how many of them are read."""

    shape: Shape
    channels: int
    tile: Shape
    halo: Shape
    wanted: int

    @property
    def grid_shape(self) -> Shape:
        return tuple(map(pieces_needed, self.shape, self.tile))

    @property
    def tile_count(self) -> int:
        return math.prod(self.grid_shape)

    def box(self, number: int) -> Box:
        """Return the box of a tile. They are numbered in C order."""
        sides = []
        for length, step in zip(self.shape[::-1], self.tile[::-1], strict=True):
            number, place = divmod(number, pieces_needed(length, step))
            sides.append(slice(place * step, min((place + 1) * step, length)))
        return tuple(sides[::-1])

    def spread(self) -> list[int]:
        return spread(self.tile_count, self.wanted)

    def memory(self, tiles: Tiles) -> tuple[int, int]:
        """Return the bytes that each thread of a fit takes, and those that the threads share."""
        itemsize = tiles.dtype.itemsize
        workspace = (
            WORKSPACE * itemsize * math.prod(side + halo for side, halo in zip(self.tile, self.halo, strict=True))
        )
        samples = size_with_halo(self.shape, self.tile, self.halo) * min(self.wanted, self.tile_count)
        stack = COPIES * itemsize * samples * self.channels * tiles.axes.stack_length
        if tiles.axes.stack_length == tiles.axes.signal_count:
            return workspace, stack
        return workspace + stack, 0


@functools.lru_cache(16)
def plan(shape: Shape, channels: int, reach: Shape) -> TilePlan:
    """Return the plan for a method that looks so far around a tile.

    If all the tiles of an image are wanted, they are joined into a few, with less halo and less Python.
    """
    halo = tuple(
        max(own, HALO) + margin if margin else 0 for own, margin in zip(reach, gaps.margin(shape), strict=True)
    )
    usual = TILE[dimensions(shape)]
    tile = even_tile(shape, usual)
    wanted = min(MOST_SAMPLES // (channels * size_with_halo(shape, tile, halo)), MOST_TILES)
    if wanted < min(FEWEST_TILES, math.prod(map(pieces_needed, shape, tile))):
        tile = shrunk_tile(shape, usual, halo, MOST_SAMPLES // (channels * FEWEST_TILES))
    small = TilePlan(shape, channels, tile, halo, max(wanted, FEWEST_TILES))
    if small.tile_count > small.wanted or dimensions(shape) != 2:
        return small
    joined = region(shape, tile, max(math.prod(tile) * small.tile_count // JOINED_TILES, SMALLEST_JOINED))
    return small._replace(tile=even_tile(shape, joined))


def is_mostly_dead(tiles: Sequence[Tile], channels: int) -> Mask:
    """Return for each signal whether some channel has too few samples here that can show the noise."""
    if all(tile.dead is None for tile in tiles):
        return np.zeros(len(tiles[0].values) // channels, bool)
    clear = [tile.clear() for tile in tiles]
    shares = np.sum([flags.sum(SPACE) for flags in clear], axis=0) / sum(flags[0].size for flags in clear)
    return np.asarray(shares.reshape(-1, channels).min(axis=1) < MOSTLY_DEAD)


def find_clear_tiles(plan: TilePlan, signals: list[slice], keep_patches: list[bool]) -> Scan[list[list[int]]]:
    """Return the numbers of tiles with many clear samples, for the signal in each slice of rows. It is read whole."""
    channels = plan.channels
    regions = grid(plan.shape, region(plan.shape, plan.tile, SEARCHED_AT_ONCE // channels))
    parts = yield [
        Read(functools.partial(_count_clear, keeps, plan.tile), [box], gaps.margin(plan.shape), rows)
        for rows, keeps in zip(signals, keep_patches, strict=True)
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
    return [_clearest(own, plan.wanted) for own in counts]


def _count_clear(keeps_patches: bool, tile: Shape, pieces: list[Piece]) -> Array:
    """Return the number of clear samples in each row of each tile of one piece."""
    values = gaps.load(pieces[0])
    flaws = gaps.find(values, np.full(len(values), keeps_patches), in_units=False)
    dead = [flags for flags in flaws if flags is not None]
    clear = Tile(values, pieces[0].core, np.any(dead, axis=0) if dead else None, flaws.constant).clear()
    for axis, step in enumerate(tile, 1):
        clear = np.add.reduceat(clear, np.arange(0, clear.shape[axis], step), axis)
    return clear


def _clearest(counts: Floats, wanted: int) -> list[int]:
    """Return a spread, for each channel, of the tiles that have over half as many clear samples as its best."""
    chosen: set[int] = set()
    for channel in counts.reshape(len(counts), -1):
        good = np.flatnonzero(channel > channel.max() / 2)
        if len(chosen.intersection(good.tolist())) < min(wanted // 2, good.size):
            chosen.update(good[spread(good.size, wanted)].tolist())
    return sorted(chosen) or [0]
