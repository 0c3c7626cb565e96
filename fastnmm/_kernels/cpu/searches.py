"""The operations that the exact searches are made of, as `Kernels.searches` offers them on a CPU.

A pass goes through `pairs`: some flat blocks of one vector, each with its sigmas or with None. A team shares out each.
Counts end with one more entry, which is not zero if a value is not finite.
"""

import math

import numpy as np

from fastnmm._kernels.cpu.means import passes, windows
from fastnmm._kernels.cpu.means.ranks import median_rows as medians
from fastnmm._kernels.cpu.means.ranks import step_up_rows as step_ups
from fastnmm._kernels.cpu.means.sure import search_rows as best_thresholds
from fastnmm._kernels.cpu.means.weighted import SPARE
from fastnmm._kernels.cpu.means.weighted import search_rows as best_weighted_thresholds
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.formulas.searches import COUNT, SIFTED_COLUMNS, SQUARES, SUMS, Bins, Pairs
from fastnmm._types import Array, Floats, Integers, Team

__all__ = ["best_thresholds", "best_weighted_thresholds", "medians", "step_ups"]

# Up to twice as many are laid, and they stay in the second-level cache.
MOST_COUNTED_BINS = 1 << 16
MOST_WEIGHED_BINS = 1 << 13

SHORTEST_PART = 1 << 14  # elements that are worth a thread
SIFTED_PARTS = 256  # at most: enough that many threads finish together
# Rounding in a table of weights depends on how a block is cut, so that depends on its size alone.
WEIGHED_PARTS = 32
VALUES_A_WEIGHED_BIN = 32  # in each part, at least, since each has a table to clear and to merge

_NO_SIGMAS = np.empty(0)
_NO_SIGMAS.setflags(write=False)


def _counters(bins: int, team: Team) -> Array:
    """Return a row for each thread: its bins, LANES spare counters, and one for parts that are not all finite."""
    _, others = team
    return np.zeros((others + 1, bins + LANES + 1), np.uint32)


def _parts(size: int, most: int) -> int:
    return min(-(-size // SHORTEST_PART), most)


def _added_up(counters: Array, bins: int) -> Integers:
    counts = counters.sum(axis=0, dtype=np.uint32).astype(np.int64)
    counts[bins] = counts[-1]
    return np.asarray(counts[: bins + 1])


def count_evenly(pairs: Pairs, bins: Bins, team: Team) -> Integers:
    """Return the count of magnitudes in each bin. None may lie below the first."""
    origin, width, count = bins
    counters = _counters(count, team)
    for z, _ in pairs:
        passes.count_evenly(z, origin, width, count, counters[: _parts(z.size, len(counters))], team)
    return _added_up(counters, count)


def count_by_bits(pairs: Pairs, origin: int, shift: int, bins: int, team: Team) -> Integers:
    """Return the count of magnitudes in each bin, whose edges have the bits origin + j·2^shift.

    A processor may count a value that is not finite in a bin, if one reaches so far.
    """
    counters = _counters(bins, team)
    for z, _ in pairs:
        passes.count_by_bits(z, origin, shift, bins, counters[: _parts(z.size, len(counters))], team)
    return _added_up(counters, bins)


def sum_below_edges(pairs: Pairs, edges: Floats, unit: float) -> Floats:
    """Return the count and the sum of squares of the magnitudes below each edge, and not below the one before.

    The first sum is NaN unless all values are finite.
    """
    table = np.zeros((edges.size, 3))  # the last column is what rounding has lost from the squares
    for z, _ in pairs:
        windows.tally(z, edges, unit, table)
    table[:, SQUARES] += np.nan_to_num(table[:, -1])
    return table[:, :-1]


def count_below_edges(pairs: Pairs, edges: Floats) -> Integers:
    """Return the counts that `sum_below_edges` does."""
    table = sum_below_edges(pairs, edges, 0.0)
    return np.append(table[:, COUNT], math.isnan(table[0, SQUARES])).astype(np.int64)


def sift(pairs: Pairs, low: float, high: float, unit: float, kept: Array, team: Team) -> Floats:
    """Return rows of SIFTED_COLUMNS, for parts of the finite values, about the window [low, high).

    The magnitudes within it fill `kept` in any order, as far as it reaches. Any sigmas go in its second row.
    """
    taken = np.zeros(1, np.int64)
    tables = []
    for z, sigmas in pairs:
        tables.append(np.zeros((_parts(z.size, SIFTED_PARTS), SIFTED_COLUMNS)))
        passes.sift(z, _NO_SIGMAS if sigmas is None else sigmas, low, high, unit, tables[-1], kept, taken, team)
    return np.concatenate(tables)


def weigh(
    pairs: Pairs, size: int, low: float, high: float, bins: Bins, unit: float, team: Team
) -> tuple[Floats, float]:
    """Return the SUMS of `size` values in each bin of [low, high), and last of those below it.

    With them comes the most that rounding, beyond a float's own, can have moved the excess. That is NaN unless all
    values are finite.
    """
    count = bins[2]
    parts = min(max(size // (VALUES_A_WEIGHED_BIN * count), 1), WEIGHED_PARTS)
    tables = np.zeros((parts, count + SPARE, SUMS))
    for z, sigmas in pairs:
        own = tables[: _parts(z.size, parts)]
        passes.weigh(z, _NO_SIGMAS if sigmas is None else sigmas, low, high, bins, unit, own, team)

    table = tables[:, : count + LANES].sum(axis=0)
    table[count] = table[count:].sum(axis=0)
    return table[: count + 1], float(tables[:, -1, -1].sum())
