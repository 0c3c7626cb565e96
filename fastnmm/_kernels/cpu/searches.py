"""The operations that the exact searches are made of, as `Kernels.searches` offers them on a CPU.

A pass goes through `pairs`: some flat blocks of one vector, each with its sigmas, which may be empty. A team shares
out each. Counts end with one more entry, which is not zero if a value is not finite.
"""

import math
from collections.abc import Callable

import numpy as np

from fastnmm._kernels.compiler import named
from fastnmm._kernels.cpu.means import passes, ranks, sure, weighted, windows
from fastnmm._kernels.cpu.simd.operands import LANES, Operands
from fastnmm._kernels.formulas.searches import COUNT, SIFTED_COLUMNS, SQUARES, SUMS, Bins, Pairs
from fastnmm._types import Array, Floats, Integers, Team

# Up to twice as many are laid, and they stay in the second-level cache.
MOST_COUNTED_BINS = 1 << 16
MOST_WEIGHED_BINS = 1 << 13

SHORTEST_PART = 1 << 14  # elements that are worth a thread
SIFTED_PARTS = 256  # at most: enough that many threads finish together
# Rounding in a table of weights depends on how a block is cut, so that depends on its size alone.
WEIGHED_PARTS = 32
VALUES_A_WEIGHED_BIN = 32  # in each part, at least, since each has a table to clear and to merge


def _of_rows(search_rows: Callable[[Array, Operands, Array, int], None]) -> Callable[..., None]:
    """Return the search of short vectors, one in each row of `z`, in which a team shares out groups of rows."""

    @passes.shared
    @named(search_rows, "_group")
    def search_group(index: int, rows: int, z: Array, operands: Operands, results: Array) -> None:
        first = index * rows
        search_rows(z[first : first + rows], operands, results[first : first + rows], first)

    def search(z: Array, operands: Operands, results: Array, team: Team) -> None:
        rows = SHORTEST_PART // z.shape[1] + 1
        search_group(team, -(-len(z) // rows), rows, z, operands, results)

    return search


best_thresholds = _of_rows(sure.search_rows)
best_weighted_thresholds = _of_rows(weighted.search_rows)
medians = _of_rows(ranks.median_rows)
step_ups = _of_rows(ranks.step_up_rows)


def _parts(size: int, most: int) -> int:
    return min(-(-size // SHORTEST_PART), most)


def _count(kernel: Callable[..., None], pairs: Pairs, origin: float, step: float, bins: int, team: Team) -> Integers:
    """Each thread has its own bins, LANES spare counters, and one for parts that are not all finite."""
    _, others = team
    counters = np.zeros((others + 1, bins + LANES + 1), np.uint32)
    for z, _ in pairs:
        parts = _parts(z.size, len(counters))
        kernel(team, parts, z, origin, step, bins, counters[:parts])
    counts = counters.sum(axis=0, dtype=np.uint32).astype(np.int64)
    counts[bins] = counts[-1]
    return np.asarray(counts[: bins + 1])


def count_evenly(pairs: Pairs, bins: Bins, team: Team) -> Integers:
    """Return the count of magnitudes in each bin. None may lie below the first."""
    return _count(passes.count_evenly, pairs, *bins, team)


def count_by_bits(pairs: Pairs, origin: int, shift: int, bins: int, team: Team) -> Integers:
    """Return the count of magnitudes in each bin, whose edges have the bits origin + j·2^shift.

    A processor may count a value that is not finite in a bin, if one reaches so far.
    """
    return _count(passes.count_by_bits, pairs, origin, shift, bins, team)


def sum_below_edges(pairs: Pairs, edges: Floats, unit: float, team: Team) -> Floats:
    """Return the count and the sum of squares of the magnitudes below each edge, and not below the one before.

    The first sum is NaN unless all values are finite.
    """
    table = np.zeros((edges.size, 3))  # the last column is what rounding has lost from the squares
    for z, _ in pairs:
        windows.tally(z, edges, unit, table)
    table[:, SQUARES] += np.nan_to_num(table[:, -1])
    return table[:, :-1]


def count_below_edges(pairs: Pairs, edges: Floats, team: Team) -> Integers:
    """Return the counts that `sum_below_edges` does."""
    table = sum_below_edges(pairs, edges, 0.0, team)
    return np.append(table[:, COUNT], math.isnan(table[0, SQUARES])).astype(np.int64)


def sift(pairs: Pairs, low: float, high: float, unit: float, room: tuple[int, int], team: Team) -> tuple[Floats, Array]:
    """Return rows of SIFTED_COLUMNS, for parts of the finite values, about the window [low, high), and what is kept.

    The magnitudes within it fill an array of the shape `room` in any order, as far as it reaches. Any sigmas go in its
    second row.
    """
    kept = np.empty(room)
    taken = np.zeros(1, np.int64)
    tables = []
    for z, sigmas in pairs:
        table = np.zeros((_parts(z.size, SIFTED_PARTS), SIFTED_COLUMNS))
        passes.sift_parts(team, len(table), z, sigmas, (low, high, unit), table, kept, taken)
        tables.append(table)
    return np.concatenate(tables), kept


def weigh(
    pairs: Pairs, size: int, low: float, high: float, bins: Bins, unit: float, team: Team
) -> tuple[Floats, float]:
    """Return the SUMS of `size` values in each bin of [low, high), and last of those below it.

    With them comes the most that rounding, beyond a float's own, can have moved the excess. That is NaN unless all
    values are finite.
    """
    count = bins[2]
    parts = min(max(size // (VALUES_A_WEIGHED_BIN * count), 1), WEIGHED_PARTS)
    tables = np.zeros((parts, count + passes.SPARE, SUMS))
    for z, sigmas in pairs:
        own = tables[: _parts(z.size, parts)]
        passes.weigh_parts(team, len(own), z, sigmas, (low, high, unit), bins, own)

    table = tables[:, : count + LANES].sum(axis=0)
    table[count] = table[count:].sum(axis=0)
    return table[: count + 1], float(tables[:, -1, -1].sum())
