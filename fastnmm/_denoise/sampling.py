"""Choosing the tiles that a signal is fitted on."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from fastnmm._denoise import gaps, records, units
from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.noise.model import HALO
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Box, Piece, Read, Shape, Tiles
from fastnmm._engine.tiles.geometry import (
    even_tile,
    grid,
    pieces_needed,
    region,
    shrunk_tile,
    size_with_halo,
    spread,
    whole_box,
)
from fastnmm._types import Array, Floats, Integers, Mask

Result = TypeVar("Result")

TILE = {1: (1, 1, 1 << 14), 2: (1, 128, 128), 3: (16, 32, 64)}  # by the number of dimensions
MOST_TILES = 16
FEWEST_TILES = 2
JOINED_TILES = 4  # at most, for the threads to share
SMALLEST_JOINED = 1 << 16  # samples: a smaller tile is not worth a thread
MOST_SAMPLES = 2_500_000  # in all the tiles and channels, with their halos: it bounds the memory and time of a fit
COPIES = 5  # of the tiles, that a fit holds
WORKSPACE = 48  # arrays that the kernels of a fit take, each about one row of a tile and half its halo
MOSTLY_DEAD = 1 / 4  # the share of varying samples under which better tiles are looked for
PROBES = 256  # samples of each tile, for that share
SEARCHED_AT_ONCE = 1 << 20  # samples
SAMPLED_STACKS = 3  # whose tiles decide the layout of a batch


class Sample(NamedTuple):
    """The sample tiles of a stack, as they were read."""

    numbers: Integers  # of its signals
    pieces: list[Piece]
    whole: Piece | None

    def each_signal(self) -> list["Sample"]:
        channels = len(self.pieces[0].values) // len(self.numbers)
        rows = [slice(signal * channels, (signal + 1) * channels) for signal in range(len(self.numbers))]
        return [
            Sample(number, [piece.rows(own) for piece in self.pieces], self.whole and self.whole.rows(own))
            for number, own in zip(self.numbers[:, None], rows, strict=True)
        ]


class TilePlan(NamedTuple):
    """How a signal is cut into sample tiles, and how many of them are read."""

    shape: Shape
    channels: int
    tile: Shape
    halo: Shape
    wanted: int
    reads_whole: bool = False  # whether the whole stack is read with them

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

    def boxes(self, tiles: list[int] | None = None) -> list[Box]:
        """Return the boxes to read for some numbered tiles, or for a spread of them."""
        boxes = list(map(self.box, tiles or spread(self.tile_count, self.wanted)))
        return boxes + [whole_box(self.shape)] * self.reads_whole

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


def sample_tiles(tiles: Tiles, plan: TilePlan) -> list[Sample]:
    """Return the samples of a few stacks, or of all if they are few."""
    groups = tiles.axes.groups()
    return _read(lambda sample: sample, tiles, plan, [groups[at] for at in spread(len(groups), SAMPLED_STACKS)])


def each_stack(step: Callable[[Sample], Result], tiles: Tiles, plan: TilePlan, in_hand: list[Sample]) -> Result:
    """Return one record of what a step makes of the sample of every stack. Those `in_hand` may be all of them."""
    groups = tiles.axes.groups()
    if len(in_hand) < len(groups):
        found = _read(step, tiles, plan, groups)
    elif tiles.axes.shares_stacks(len(groups), tiles.workers):
        found = tasks.collect(step, in_hand, tiles.workers)
    else:
        found = list(map(step, in_hand))
    return records.joined(found, list(map(len, groups)))


def _read(step: Callable[[Sample], Result], tiles: Tiles, plan: TilePlan, groups: list[range]) -> list[Result]:
    """Return what a step makes of each stack's sample. One that is mostly gaps or padding is replaced by a better."""
    on_usual = functools.partial(_on_sample, step, plan, plan.wanted < plan.tile_count)
    usual = plan.boxes()
    found = dict(zip(groups, tiles.read(on_usual, [Read(group, usual) for group in groups], plan.halo), strict=True))
    dead = [group for group in groups if found[group] is None]
    if dead:
        reads = list(map(Read, dead, map(plan.boxes, _find_live_tiles(tiles, plan, dead))))
        found.update(
            zip(dead, tiles.read(functools.partial(_on_sample, step, plan, False), reads, plan.halo), strict=True)
        )
    return [result for result in found.values() if result is not None]


def _on_sample(
    step: Callable[[Sample], Result], plan: TilePlan, may_search: bool, numbers: Integers, pieces: list[Piece]
) -> Result | None:
    """Return what a step makes of some pieces, or None if better ones should be looked for."""
    sample = Sample(numbers, pieces[:-1], pieces[-1]) if plan.reads_whole else Sample(numbers, pieces, None)
    if may_search and len(numbers) == 1 and _is_mostly_dead(sample.pieces):
        return None
    return step(sample)


def _is_mostly_dead(pieces: list[Piece]) -> bool:
    """Return whether few samples vary in some channel, judging by a lattice of them."""
    values, masks = [], []
    for piece in pieces:
        lattice = units.lattice(piece.values.shape[1:], PROBES)
        values.append(piece.values[lattice].reshape(len(piece.values), 1, 1, -1))
        masks.append(
            np.zeros(values[-1].shape, bool) if piece.mask is None else piece.mask[lattice].reshape(values[-1].shape)
        )
    probes = Piece(np.concatenate(values, axis=3), (), np.concatenate(masks, axis=3))
    return bool(_varies(probes).mean(SPACE).min() < MOSTLY_DEAD)


def _varies(piece: Piece) -> Mask:
    """Return which samples are no gap and differ from the next, as those of saturation and padding do not."""
    values = gaps.load(piece)
    return np.asarray(np.isfinite(values) & (values != np.roll(values, -1, SPACE[-1])))


def _find_live_tiles(tiles: Tiles, plan: TilePlan, signals: list[range]) -> list[list[int]]:
    """Return for each signal the numbers of tiles in which many samples vary. It is read whole."""
    regions = grid(plan.shape, region(plan.shape, plan.tile, SEARCHED_AT_ONCE // plan.channels))
    reads = [Read(signal, [box]) for signal in signals for box in regions]
    parts = iter(tiles.read(functools.partial(_count_varying, plan.tile), reads, (0, 0, 0)))

    counts = np.empty((len(signals), plan.channels, *plan.grid_shape))
    for own in counts:
        for box in regions:
            sides = zip(box, plan.tile, strict=True)
            own[:, *(slice(side.start // step, pieces_needed(side.stop, step)) for side, step in sides)] = next(parts)
    return [_liveliest(own, plan.wanted) for own in counts]


def _count_varying(tile: Shape, numbers: Integers, pieces: list[Piece]) -> Array:
    counts = _varies(pieces[0])
    for axis, step in enumerate(tile, 1):
        counts = np.add.reduceat(counts, np.arange(0, counts.shape[axis], step), axis, np.int32)
    return counts


def _liveliest(counts: Floats, wanted: int) -> list[int]:
    """Return a spread, for each channel, of the tiles that have over half as many varying samples as its best."""
    chosen: set[int] = set()
    for channel in counts.reshape(len(counts), -1):
        good = np.flatnonzero(channel > channel.max() / 2)
        if len(chosen.intersection(good.tolist())) < min(wanted // 2, good.size):
            chosen.update(good[spread(good.size, wanted)].tolist())
    return sorted(chosen)
