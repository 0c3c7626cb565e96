"""The passes that the searches with one sigma are made of: counts and tallies of magnitudes."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.vectors import Block
from fastnmm._kernels.cpu.loops import RUN
from fastnmm._kernels.cpu.means import ranks, sure, windows
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cuda import searches as cuda
from fastnmm._types import Array

KEPT_SHARE = 16  # a kernel is given room to keep one value in so many, which is usually enough for a whole block
LARGEST_ROOM = 1 << 20


def room_to_keep(size: int) -> int:
    """Return the room for what a kernel keeps. It comes back for more when less than a run's worth is left."""
    return min(size // KEPT_SHARE, LARGEST_ROOM) + 2 * RUN


class _Count:
    def merge(self, first: Array, second: Array) -> Array:
        first += second
        return first


@dataclass
class CountEvenly(_Count):
    """Counts of magnitudes in bins from 0. The last entry is not zero if a value is not finite."""

    width: float
    bins: int

    def summarise(self, blocks: Iterable[Block]) -> Array:
        counts = np.zeros(self.bins + LANES + 1, np.uint32)
        for block in blocks:
            sure.count_block(block.values[0], self.width, self.bins, counts)
        return counts.astype(np.int64)

    def summarise_on_gpu(self, blocks: Iterable[Block]) -> Array:
        length = self.bins + LANES + 1
        return functools.reduce(
            self.merge, (cuda.count_evenly(block.values[0], self.width, self.bins, length) for block in blocks)
        )


@dataclass
class CountByBits(_Count):
    """Counts of magnitudes by their bits above `shift`."""

    shift: int

    def summarise(self, blocks: Iterable[Block]) -> Array:
        counts = np.zeros(1 << (63 - self.shift), np.uint32)
        for block in blocks:
            ranks.count_block(block.values[0], self.shift, counts)
        return counts.astype(np.int64)

    def summarise_on_gpu(self, blocks: Iterable[Block]) -> Array:
        return functools.reduce(self.merge, (cuda.count_by_bits(block.values[0], self.shift) for block in blocks))


class Tallied(NamedTuple):
    table: Array  # a row for each edge, with the columns named in `windows`
    kept: list[Array]


@dataclass
class Tally:
    """The count, sum of squares and extent of the magnitudes in the bin below each edge, and the values to keep."""

    edges: Array
    keep: Array
    unit: float = 0.0

    @classmethod
    def keeping_none(cls, edges: Array, unit: float = 0.0) -> "Tally":
        return cls(edges, np.zeros(edges.size, bool), unit)

    def summarise(self, blocks: Iterable[Block]) -> Tallied:
        table = np.zeros((self.edges.size, windows.COLUMNS))
        table[:, windows.LEAST] = np.inf
        kept = []
        for block in blocks:
            unread = block.values[0]
            while unread.size:
                room = np.empty(room_to_keep(block.values.size))
                read, size = windows.tally(unread, self.edges, self.keep, self.unit, table, room)
                room.resize(size, refcheck=False)
                kept.append(room)
                unread = unread[read:]
        return Tallied(table, kept)

    def summarise_on_gpu(self, blocks: Iterable[Block]) -> Tallied:
        """Add up what lies below the first edge on the GPU, and tally the few values between the edges on the host."""
        below = []

        def between_edges() -> Iterator[Block]:
            for block in blocks:
                for sifted in cuda.sift(block.values[0], self.edges[0], self.edges[-1], self.unit):
                    below.append((sifted.below, sifted.squares))
                    values = gpu.to_host(block.values[0][sifted.inside])[None]
                    values.setflags(write=False)
                    yield Block(values, ())

        tallied = self.summarise(between_edges())
        tallied.table[0, [windows.COUNT, windows.SQUARES]] = np.sum(below, axis=0)
        return tallied

    def merge(self, first: Tallied, second: Tallied) -> Tallied:
        windows.merge_tallies(first.table, second.table)
        first.kept.extend(second.kept)
        return first
