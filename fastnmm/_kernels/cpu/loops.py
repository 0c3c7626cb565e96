"""The loops around a map or a sum. Each turns serial code for a stretch of one row into a kernel for a whole block.

A stretch is the flat indices start:stop of a block, all in one `row`. A team shares them out. Code for a stretch
that needs a work array must be marked `allocating`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fastnmm._kernels.compiler import Array, Kernel, inline, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operands import Operands
from fastnmm._kernels.cpu.team import Team, share

Constants = tuple[Any, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

# Sums restart this often, which bounds their rounding error. Blocks start at multiples of it, so it also makes the
# result independent of how a row is cut into blocks.
RUN = 2048

# A block is shared out in about so many parts: enough that many threads finish together. Claiming one takes about as
# long as five hundred elements.
PARTS = 512
SHORTEST_PART = 8 * RUN


def _named(original: Callable[..., Any], suffix: str = "") -> Callable[[Function], Function]:
    """Compiled code is linked and cached by name, so each closure needs one of its own."""

    def rename(function: Function) -> Function:
        function.__module__ = original.__module__
        function.__name__ = function.__qualname__ = original.__name__ + suffix
        function.__doc__ = original.__doc__
        return function

    return rename


@leaf
def _runs_in_row(z: Array) -> int:
    return int(-(-z.shape[1] // RUN))


@leaf
def _runs_in_part(z: Array) -> int:
    """Runs are counted through the whole block. The last of each row may be short."""
    return int(max(z.size // PARTS, SHORTEST_PART) // min(max(z.shape[1], 1), RUN))


@leaf
def _parts(z: Array) -> int:
    return -(-len(z) * _runs_in_row(z) // _runs_in_part(z))


@leaf
def _part(z: Array, index: int) -> tuple[int, int, int]:
    """The row of a part's first run, that run's number within the row, and how many runs the part has."""
    first = index * _runs_in_part(z)
    row, run = divmod(first, _runs_in_row(z))
    return row, run, min(_runs_in_part(z), len(z) * _runs_in_row(z) - first)


def mapping(stretch: Callable[[Array, Operands, Any, Array, int, int, int], None]) -> Kernel:
    """From `stretch(z, operands, constants, out, row, start, stop)`, which writes that stretch of `out`."""
    inline(stretch)

    @leaf_helper
    @_named(stretch, "_part")
    def map_part(arguments: tuple[Array, Operands, Constants, Array], index: int) -> None:
        z, operands, constants, out = arguments
        width = z.shape[1]
        row, run, runs = _part(z, index)
        while runs > 0:
            stop = min((run + runs) * RUN, width)
            stretch(z, operands, constants, out, row, row * width + run * RUN, row * width + stop)
            runs -= _runs_in_row(z) - run
            row, run = row + 1, 0

    @kernel
    @_named(stretch)
    def map_block(z: Array, operands: Operands, constants: Constants, out: Array, team: Team) -> None:
        share(team, _parts(z), map_part, (z, operands, constants, out))

    return map_block


@leaf_helper
def _add_in_order(sums: Array, runs: int, piece: int, totals: Array) -> None:
    """Add the `runs` sums of each row to its total, `piece` of them at a time."""
    for row in range(sums.size // max(runs, 1)):
        for first in range(0, runs, piece):
            partial = 0.0
            for run in range(first, min(first + piece, runs)):
                partial += sums[row * runs + run]
            totals[row] += partial


def summing(stretch: Callable[[Array, Operands, Any, int, int, int], float]) -> Kernel:
    """From `stretch(z, operands, constants, row, start, stop)`, which returns the sum over that stretch.

    The kernel adds each row's sum to `totals`, in pieces of `piece` elements, so that the order of the additions is the
    engine's to fix. The sum must not be finite if an element is not.
    """
    inline(stretch)

    @leaf_helper
    @_named(stretch, "_part")
    def sum_part(arguments: tuple[Array, Operands, Constants, Array], index: int) -> None:
        z, operands, constants, sums = arguments
        width = z.shape[1]
        row, run, runs = _part(z, index)
        first = index * _runs_in_part(z)
        for place in range(first, first + runs):
            stop = min((run + 1) * RUN, width)
            sums[place] = stretch(z, operands, constants, row, row * width + run * RUN, row * width + stop)
            run += 1
            if stop == width:
                row, run = row + 1, 0

    @kernel
    @_named(stretch)
    def sum_block(z: Array, operands: Operands, constants: Constants, totals: Array, piece: int, team: Team) -> None:
        sums = np.empty(len(z) * _runs_in_row(z))
        share(team, _parts(z), sum_part, (z, operands, constants, sums))
        _add_in_order(sums, _runs_in_row(z), piece // RUN, totals)

    return sum_block
