"""One pass over a vector: what to make of some of its blocks, and how to merge two such summaries.

A search is a generator that yields passes and is sent their summaries. So it does not know whether its vector lies in
memory, on disk or across a cluster.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fastnmm._engine.blocks import Array
from fastnmm._kernels.means import ranks, sure, windows
from fastnmm._kernels.simd.operands import LANES


class Pass(Protocol):
    def summarise(self, blocks: Iterable[Array]) -> Any: ...

    def merge(self, first: Any, second: Any) -> Any:
        """May reuse the first summary."""


Search = Generator[Pass, Any, Any]


class _Count:
    def merge(self, first: Array, second: Array) -> Array:
        first += second
        return first


@dataclass
class CountEvenly(_Count):
    """Counts of magnitudes in bins from 0. The last entry is not zero if a value is not finite."""

    width: float
    bins: int

    def summarise(self, blocks: Iterable[Array]) -> Array:
        counts = np.zeros(self.bins + LANES + 1, np.uint32)
        for block in blocks:
            sure.count_block(block, self.width, self.bins, counts)
        return counts.astype(np.int64)


@dataclass
class CountByBits(_Count):
    """Counts of magnitudes by their bits above `shift`."""

    shift: int

    def summarise(self, blocks: Iterable[Array]) -> Array:
        counts = np.zeros(1 << (63 - self.shift), np.uint32)
        for block in blocks:
            ranks.count_block(block, self.shift, counts)
        return counts.astype(np.int64)


@dataclass
class Tally:
    """The count, sum of squares and extent of the magnitudes in the bin below each edge, and those of the bins to keep.

    The summary is the table, and a list of arrays of kept magnitudes.
    """

    edges: Array
    keep: Array
    unit: float = 0.0

    @classmethod
    def keeping_none(cls, edges: Array, unit: float = 0.0) -> "Tally":
        return cls(edges, np.zeros(edges.size, bool), unit)

    def summarise(self, blocks: Iterable[Array]) -> tuple[Array, list[Array]]:
        table, kept, room = np.zeros((self.edges.size, 5)), [], np.empty(1 << 17)
        table[:, windows.LEAST] = np.inf
        for block in blocks:
            while block.size:
                read, size = windows.tally(block, self.edges, self.keep, self.unit, table, room)
                kept.append(room[:size].copy())
                block = block[read:]
        return table, kept

    def merge(self, first: tuple[Array, list[Array]], second: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        windows.merge_tallies(first[0], second[0])
        first[1].extend(second[1])
        return first
