"""Choosing the tiles that a signal is fitted on."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from fastnmm._denoise import gaps, records, units
from fastnmm._denoise.noise.model import HALO
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Box, Piece, Read, Shape, Tiles, grid, pieces_needed, region, spread, whole_box
from fastnmm._engine.tiles.geometry import Result, even_tile, shrunk_tile, size_with_halo
from fastnmm._kernels.cpu.wavelet import probes
from fastnmm._types import Array, Floats, Integers, Mask

TILE = {1: (1, 1, 1 << 14), 2: (1, 128, 128), 3: (16, 32, 64)}  # by the number of dimensions
MOST_TILES = 16
FEWEST_TILES = 2
JOINED_TILES = 4  # at most, for the threads to share
SMALLEST_JOINED = {1: 1 << 15, 2: 1 << 16}  # samples: a smaller tile is not worth a thread
MOST_SAMPLES = 2_500_000  # in all the tiles and channels, with their halos: it bounds the memory and time of a fit
COPIES = 5  # of the tiles, that a fit holds
WORKSPACE = 48  # arrays that the kernels of a fit take, each about one row of a tile and half its halo
MOSTLY_DEAD = 1 / 4  # the share of varying samples under which better tiles are looked for
SEARCHED_AT_ONCE = 1 << 20  # samples
SAMPLED_STACKS = 3  # whose tiles decide the layout of a batch
PROBED_LINES = 32  # along each of the two axes, in the test for a mosaic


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
    """How a signal is cut into sample tiles, and which of them are read unless they prove to be dead."""

    shape: Shape
    channels: int
    tile: Shape
    halo: Shape
    boxes: list[Box]
    has_all: bool  # whether there are no other tiles
    reads_whole: bool = False  # whether the whole stack is read with them

    def memory(self, tiles: Tiles) -> tuple[int, int]:
        """Return the bytes that each thread of a fit takes, and those that the threads share."""
        workspace = WORKSPACE * math.prod(map(operator.add, self.tile, self.halo)) * tiles.dtype.itemsize
        samples = size_with_halo(self.shape, self.tile, self.halo) * len(self.boxes)
        stack = COPIES * samples * self.channels * tiles.axes.stack_length * tiles.dtype.itemsize
        return (workspace, stack) if tiles.axes.stack_length == tiles.axes.signal_count else (workspace + stack, 0)


@functools.lru_cache(16)
def plan(shape: Shape, channels: int, reach: Shape) -> TilePlan:
    """Return the plan for a method that looks so far around a tile.

    If all the tiles of a recording or an image are wanted, they are joined into a few, with less halo and less Python.
    """
    halo = tuple(
        max(own, HALO) + margin if margin else 0 for own, margin in zip(reach, gaps.margin(shape), strict=True)
    )
    usual = TILE[dimensions(shape)]
    tile = even_tile(shape, usual)
    wanted = min(MOST_SAMPLES // (channels * size_with_halo(shape, tile, halo)), MOST_TILES)
    if wanted < min(FEWEST_TILES, _tile_count(shape, tile)):
        tile = shrunk_tile(shape, usual, halo, MOST_SAMPLES // (channels * FEWEST_TILES))
    wanted, count = max(wanted, FEWEST_TILES), _tile_count(shape, tile)
    if count <= wanted and dimensions(shape) < 3:
        samples = max(math.prod(tile) * count // JOINED_TILES, SMALLEST_JOINED[dimensions(shape)])
        tile = even_tile(shape, region(shape, tile, samples))
    boxes = _boxes(shape, tile, spread(_tile_count(shape, tile), wanted))
    return TilePlan(shape, channels, tile, halo, boxes, count <= wanted)


def _tile_count(shape: Shape, tile: Shape) -> int:
    return math.prod(map(pieces_needed, shape, tile))


def _boxes(shape: Shape, tile: Shape, numbers: list[int]) -> list[Box]:
    """Return the boxes of some tiles, which are numbered in C order."""
    corners = np.transpose(np.unravel_index(numbers, tuple(map(pieces_needed, shape, tile)))) * tile
    return [tuple(map(slice, corner.tolist(), np.minimum(corner + tile, shape).tolist())) for corner in corners]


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

    def on_sample(may_search: bool, numbers: Integers, pieces: list[Piece]) -> Result | None:
        sample = Sample(numbers, pieces[:-1], pieces[-1]) if plan.reads_whole else Sample(numbers, pieces, None)
        if may_search and len(numbers) == 1 and _varies(units.probe(sample.pieces)).mean(axis=1).min() < MOSTLY_DEAD:
            return None
        return step(sample)

    whole = [whole_box(plan.shape)] if plan.reads_whole else []
    reads = [Read(group, plan.boxes + whole) for group in groups]
    found = tiles.read(functools.partial(on_sample, not plan.has_all), reads, plan.halo)
    dead = [group for group, result in zip(groups, found, strict=True) if result is None]
    if dead:
        reads = [Read(group, boxes + whole) for group, boxes in _find_live_tiles(tiles, plan, dead)]
        better = iter(tiles.read(functools.partial(on_sample, False), reads, plan.halo))
        found = [next(better) if result is None else result for result in found]
    return cast(list[Result], found)


def _varies(values: Array) -> Mask:
    """Return which samples are no gap and differ from the next, as those of saturation and padding do not."""
    return np.asarray(np.isfinite(values) & (values != np.roll(values, -1, -1)))


def _find_live_tiles(tiles: Tiles, plan: TilePlan, signals: list[range]) -> list[Read]:
    """Return for each signal the tiles in which many samples vary. It is read whole."""
    regions = grid(plan.shape, region(plan.shape, plan.tile, SEARCHED_AT_ONCE // plan.channels))
    reads = [Read(signal, [box]) for signal in signals for box in regions]
    parts = iter(tiles.read(functools.partial(_count_varying, plan.tile), reads, (0, 0, 0)))

    counts = np.empty((len(signals), plan.channels, *map(pieces_needed, plan.shape, plan.tile)))
    for own in counts:
        for box in regions:
            sides = zip(box, plan.tile, strict=True)
            own[:, *(slice(side.start // step, pieces_needed(side.stop, step)) for side, step in sides)] = next(parts)
    return [Read(signal, _liveliest(own, plan)) for signal, own in zip(signals, counts, strict=True)]


def _count_varying(tile: Shape, numbers: Integers, pieces: list[Piece]) -> Array:
    counts = _varies(gaps.load(pieces[0]))
    for axis, step in enumerate(tile, 1):
        counts = np.add.reduceat(counts, np.arange(0, counts.shape[axis], step), axis, np.int32)
    return counts


def _liveliest(counts: Floats, plan: TilePlan) -> list[Box]:
    """Return a spread, for each channel, of the tiles that have over half as many varying samples as its best."""
    wanted = len(plan.boxes)
    chosen: set[int] = set()
    for channel in counts.reshape(len(counts), -1):
        good = np.flatnonzero(channel > channel.max() / 2)
        if len(chosen.intersection(good.tolist())) < min(wanted // 2, good.size):
            chosen.update(good[spread(good.size, wanted)].tolist())
    return _boxes(plan.shape, plan.tile, sorted(chosen)) if chosen else plan.boxes


def is_mosaic(samples: Sequence[Sample]) -> bool:
    """Return whether most of the sampled signals alternate between two levels, both across and down."""
    votes = 0
    for sample in samples:
        planes = [piece.values[:, piece.core[0].start, *piece.core[1:]] for piece in sample.pieces]
        found = np.ones(len(planes[0]), bool)
        if min(planes[0].shape[1:]) > 2 * max(probes.LAGS) and _alternating(planes, found):
            votes += _alternating([plane.swapaxes(1, 2) for plane in planes], found)
    return 2 * votes > sum([len(sample.numbers) for sample in samples])


def _alternating(planes: list[Array], found: Mask) -> int:
    step = planes[0].shape[1] * len(planes) // PROBED_LINES | 1  # odd, to see both kinds of line
    lines = np.concatenate([plane[:, ::step].reshape(len(found), -1) for plane in planes], axis=1, dtype=float)
    return probes.keep_alternating(np.ascontiguousarray(lines), found)
