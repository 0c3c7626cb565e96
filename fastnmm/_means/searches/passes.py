"""The passes that the searches of a long vector are made of. Each runs on the processor that holds its blocks."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine import gpu, tasks
from fastnmm._engine.vectors import Block, Blocks, Reduction, single_row
from fastnmm._kernels.cpu.means import sure
from fastnmm._kernels.cpu.means.passes import merge_sifted
from fastnmm._kernels.cpu.means.windows import wanted_bins
from fastnmm._kernels.formulas.searches import GREATEST, INSIDE, LEAST, SIFTED_COLUMNS, Bins, Pairs
from fastnmm._types import Array, Floats, Integers, Team

FEW = 40_000  # values that the host finishes in less time than another pass would take
NO_SIGMAS = single_row(np.empty(0))


def search_rows(operation: str, block: Block, results: Array, workers: int | None) -> None:
    """Search short vectors by an operation of `Kernels.searches`."""
    getattr(block.kernels.searches, operation)(*block, results, tasks.team_for(block.values.size, workers))


def _pairs(blocks: Blocks) -> Pairs:
    for values, operands in blocks:
        sigmas = operands[0] if operands else NO_SIGMAS
        if operands and np.shape(sigmas) != values.shape:  # a chunk may lie across the axis of the sigmas
            sigmas = single_row(np.full(values.shape, sigmas))
        yield values[0], sigmas[0]


@dataclass
class CountEvenly:
    """The bins that cover [low, high), and the counts in them of `size` magnitudes, none of which lies below."""

    low: float
    high: float
    size: int

    shares_out = True

    def summarise(self, blocks: Blocks) -> tuple[Bins, Integers]:
        searches = blocks.kernels.searches
        wanted = min(wanted_bins(self.size, False), searches.MOST_COUNTED_BINS)
        bins = origin, width, count = sure.lay_window(self.low, self.high, wanted)
        return bins, searches.count(_pairs(blocks), "evenly", (origin, 1 / width, count), count, blocks.team)

    def merge(self, first: tuple[Bins, Integers], second: tuple[Bins, Integers]) -> tuple[Bins, Integers]:
        return first[0], first[1] + second[1]


@dataclass
class Count:
    """The counts of magnitudes in some bins, by one of the rules of `Kernels.searches.count`."""

    rule: str
    constants: tuple[Any, ...]
    bins: int

    shares_out = True

    def summarise(self, blocks: Blocks) -> Any:
        return blocks.kernels.searches.count(_pairs(blocks), self.rule, self.constants, self.bins, blocks.team)

    def merge(self, first: Integers, second: Integers) -> Integers:
        return first + second


class Weighed(NamedTuple):
    bins: Bins
    table: Floats  # the sums in each bin, and last of what lies below them
    rounding: float  # by which those may misstate the excess; NaN unless all values are finite


@dataclass
class Weigh:
    """The count, the sum of squares and the sum of variances in each of about `wanted` bins of [low, high)."""

    low: float
    high: float
    wanted: int
    unit: float

    shares_out = True

    def summarise(self, blocks: Blocks) -> Weighed:
        searches = blocks.kernels.searches
        bins = sure.lay_window(self.low, self.high, min(self.wanted, searches.MOST_WEIGHED_BINS))
        sums = searches.weigh(_pairs(blocks), blocks.size, (self.low, self.high, self.unit), bins, blocks.team)
        return Weighed(bins, *sums)

    def merge(self, first: Weighed, second: Weighed) -> Weighed:
        return Weighed(first.bins, first.table + second.table, first.rounding + second.rounding)


class Sifted(NamedTuple):
    """The sums below and within a window, and the magnitudes within it, in any order and where the data lies."""

    sums: Floats  # with the SIFTED_COLUMNS
    pieces: list[Array]  # each with a row of magnitudes, and one of their sigmas if there are any
    team: Team

    @property
    def size(self) -> int:
        return int(self.sums[INSIDE])

    @property
    def extent(self) -> tuple[float, float]:
        return float(self.sums[LEAST]), float(self.sums[GREATEST])

    @property
    def is_remote(self) -> bool:
        return gpu.is_on_gpu(self.pieces[0])

    def kept(self) -> Array:
        if len(self.pieces) > 1:
            self.pieces[:] = [np.concatenate(self.pieces, axis=1)]
        return self.pieces[0]

    def on_host(self) -> Floats:
        return np.require(gpu.to_host(self.kept()), float, ["C", "W"])

    def blocks(self) -> Blocks:
        """Return what was kept, to be passed over as a vector is."""
        values, *sigmas = (single_row(row) for row in self.kept())
        return Blocks([Block(values, tuple(sigmas))], values.size, gpu.kernels_for(values), self.team)


def _merged(table: Floats) -> Floats:
    sums = np.empty(SIFTED_COLUMNS)
    merge_sifted(table, sums)
    return sums


@dataclass
class Sift:
    """The sums about the window [low, high), and what lies within it, for which there is `room` or else none at all."""

    low: float
    high: float
    room: int
    unit: float = 0.0
    has_sigmas: bool = False

    shares_out = True

    def summarise(self, blocks: Blocks) -> Sifted:
        room = 1 + self.has_sigmas, min(self.room, blocks.size)
        table, kept = blocks.kernels.searches.sift(_pairs(blocks), (self.low, self.high, self.unit), room, blocks.team)
        sums = _merged(table)
        found = int(sums[INSIDE])
        return Sifted(sums, [kept[:, :found].copy() if found < kept.shape[1] else kept], blocks.team)

    def merge(self, first: Sifted, second: Sifted) -> Sifted:
        return Sifted(_merged(np.stack([first.sums, second.sums])), first.pieces + second.pieces, first.team)


@dataclass
class Together:
    """Several passes in one reading of the vector."""

    passes: list[Reduction]

    def summarise(self, blocks: Blocks) -> list[Any]:
        one_by_one = (Blocks([block], block.values.size, blocks.kernels) for block in blocks)
        return functools.reduce(self.merge, ([each.summarise(one) for each in self.passes] for one in one_by_one))

    def merge(self, first: list[Any], second: list[Any]) -> list[Any]:
        return [each.merge(*pair) for each, *pair in zip(self.passes, first, second, strict=True)]
