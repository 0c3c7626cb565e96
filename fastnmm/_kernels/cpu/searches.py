"""The operations that the exact searches are made of, as `Kernels.searches` offers them on a CPU.

A pass goes through `pairs`: some flat blocks of one vector, each with its sigmas, which may be empty. A team shares
out each.
"""

from collections.abc import Callable

import numpy as np

from fastnmm._kernels.compiler import Constants, named
from fastnmm._kernels.cpu.means import passes, ranks, sure, weighted, windows
from fastnmm._kernels.cpu.simd.operands import LANES, Operands
from fastnmm._kernels.formulas.searches import SIFTED_COLUMNS, SUMS, Bins, Pairs, Window
from fastnmm._types import Array, Floats, Integers, Team

MOST_COUNTED_BINS = windows.MOST_COUNTED_BINS
MOST_WEIGHED_BINS = windows.MOST_WEIGHED_BINS


def _of_rows(search_rows: Callable[[Array, Operands, Array, int], None]) -> Callable[..., None]:
    """Return the search of short vectors, one in each row of `z`, in which a team shares out groups of rows."""

    @passes.shared
    @named(search_rows, "_group")
    def search_group(index: int, rows: int, z: Array, operands: Operands, results: Array) -> None:
        first = index * rows
        search_rows(z[first : first + rows], operands, results[first : first + rows], first)

    def search(z: Array, operands: Operands, results: Array, team: Team) -> None:
        rows = passes.SHORTEST_PART // z.shape[1] + 1
        search_group(team, -(-len(z) // rows), (rows, z, operands, results))

    return search


best_thresholds = _of_rows(sure.search_rows)
best_weighted_thresholds = _of_rows(weighted.search_rows)
medians = _of_rows(ranks.median_rows)
step_ups = _of_rows(ranks.step_up_rows)


def count(pairs: Pairs, rule: str, constants: Constants, bins: int, team: Team) -> Integers:
    """Return the count of magnitudes in each bin, and one more, which is not zero if a value is not finite.

    With the rule "evenly", the constants (origin, scale, bins) give edges at (origin + j)/scale, and no value may lie
    below the first. With "by_bits", (origin, shift, bins) give edges with the bits origin + j·2^shift, and a value that
    is not finite may be counted in a bin that reaches so far. With "below_edges", (edges,) gives where each bin ends.
    """
    _, others = team
    counters = np.zeros((others + 1, bins + LANES + 1), np.uint32)  # each thread has LANES spare ones
    for z, _ in pairs:
        parts = min(passes.sifted_parts(z.size), len(counters))
        getattr(passes, f"count_{rule}")(team, parts, (z, constants, counters[:parts]))
    counts = counters.sum(axis=0, dtype=np.uint32)
    return np.append(counts[:bins], counts[-1]).astype(np.int64)


def sift(pairs: Pairs, window: Window, room: tuple[int, int], team: Team) -> tuple[Floats, Array]:
    """Return rows of SIFTED_COLUMNS, for parts of the finite values, about a window, and what is kept.

    The magnitudes within it fill an array of the shape `room` in any order, as far as it reaches. Any sigmas go in its
    second row.
    """
    kept = np.empty(room)
    taken = np.zeros(1, np.int64)
    tables = []
    for z, sigmas in pairs:
        table = np.zeros((passes.sifted_parts(z.size), SIFTED_COLUMNS))
        passes.sift_parts(team, len(table), (z, sigmas, window, table, kept, taken))
        tables.append(table)
    return np.concatenate(tables) if len(tables) > 1 else table, kept


def weigh(pairs: Pairs, size: int, window: Window, bins: Bins, team: Team) -> tuple[Floats, float]:
    """Return the SUMS of `size` values in each bin of a window, and last of those below it.

    With them comes the most that rounding, beyond a float's own, can have moved the excess. That is NaN unless all
    values are finite.
    """
    count = bins[2]
    tables = np.zeros((passes.weighed_parts(size, count), count + passes.SPARE, SUMS))
    for z, sigmas in pairs:
        own = tables[: passes.sifted_parts(z.size)]
        passes.weigh_parts(team, len(own), (z, sigmas, window, bins, own))

    table = tables[:, : count + LANES].sum(axis=0)
    table[count] = table[count:].sum(axis=0)
    return table[: count + 1], float(tables[:, -1, -1].sum())
