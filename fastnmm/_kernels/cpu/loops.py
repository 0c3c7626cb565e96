"""The kernels for maps and sums: a team of threads shares out the stretches of a block.

A stretch is the flat indices start:stop of one row. `mapped` and `summed` give the inner loop of a formula over one.
`map_kernel` and `sum_kernel` build a kernel around it. Where a formula has a much quicker form that works on many
elements at once, `tuned_map` gives its own code for a stretch, marked `allocating` if it needs a work array.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba import types

from fastnmm._kernels import compiler
from fastnmm._kernels.compiler import FORMULAS, Constants, Formula, Kernel, inline, kernel, leaf, leaf_helper, named
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, Operands, doubles, numbers_at, padded, vectors_at
from fastnmm._kernels.cpu.simd.operations import greatest, least, prefetch, splat, store, store_some, total
from fastnmm._kernels.cpu.team import Team, share
from fastnmm._kernels.formulas.primitives import maximum, minimum, where
from fastnmm._types import Array

MapStretch = Callable[[Array, Operands, Constants, Array, int, int, int], None]
SumStretch = Callable[[Array, Operands, Constants, int, int, int], float]
Function = TypeVar("Function", bound=Callable[..., Any])

# Sums restart this often, which bounds their rounding error. Blocks start at multiples of it, so it also makes the
# result independent of how a row is cut into blocks.
RUN = 2048

# A block is shared out in about so many parts: enough that many threads finish together. Claiming one takes about as
# long as five hundred elements.
PARTS = 512
SHORTEST_PART = 8 * RUN

_TUNED_MAPS: dict[Formula, MapStretch] = {}


@compiler.compiled_only
def _in_doubles(value: Any) -> Any:
    """Return a real or complex number as a float64 or a complex128."""
    wide = np.complex128 if isinstance(value, types.Complex) else np.float64
    return lambda value: wide(value)


def mapped(formula: Formula) -> MapStretch:
    """Return code that writes the formula of each element to `out`."""

    def in_vectors(
        z: Array, operands: Operands, constants: Constants, out: Array, row: int, start: int, stop: int
    ) -> None:
        unaligned = int(-(np.int64(out.ctypes.data) // out.itemsize + start) % LANES)
        first = min(start + unaligned, stop)
        last = stop - (stop - first) % LANES
        for i in range(first, last, LANES):
            prefetch(z, i + AHEAD)
            store(out, i, formula(doubles(z, i, LANES), *vectors_at(operands, row, i, LANES), *constants))

        for i, count in (start, first - start), (last, stop - last):
            if count:
                value = formula(doubles(z, i, count), *vectors_at(operands, row, i, count), *constants)
                store_some(out, i, value, count)

    def one_by_one(
        z: Array, operands: Operands, constants: Constants, out: Array, row: int, start: int, stop: int
    ) -> None:
        for i in range(start, stop):
            column = i - row * z.shape[1]
            out[row, column] = formula(_in_doubles(z[row, column]), *numbers_at(operands, row, i), *constants)

    return in_vectors if FORMULAS[formula] else one_by_one


def summed(formula: Formula) -> SumStretch:
    """Return code that adds up the formula of each element."""

    def in_vectors(z: Array, operands: Operands, constants: Constants, row: int, start: int, stop: int) -> float:
        terms = splat(0.0, LANES)
        rest = (stop - start) % LANES
        last = stop - rest
        for i in range(start, last, LANES):
            prefetch(z, i + AHEAD)
            terms = terms + formula(doubles(z, i, LANES), *vectors_at(operands, row, i, LANES), *constants)
        if rest:
            term = formula(doubles(z, last, rest), *vectors_at(operands, row, last, rest), *constants)
            terms = terms + padded(term, rest, 0.0)
        return float(total(terms))

    def one_by_one(z: Array, operands: Operands, constants: Constants, row: int, start: int, stop: int) -> float:
        terms = 0.0
        for i in range(start, stop):
            terms += formula(np.float64(z[row, i - row * z.shape[1]]), *numbers_at(operands, row, i), *constants)
        return terms

    return in_vectors if FORMULAS[formula] else one_by_one


def tuned_map(formula: Formula) -> Callable[[Function], Function]:
    """Make the decorated `stretch(z, operands, constants, out, row, start, stop)` the CPU's map of a formula."""
    return functools.partial(_TUNED_MAPS.setdefault, formula)  # type: ignore[return-value]


@leaf
def _runs_in_row(z: Array) -> int:
    return int(-(-z.shape[1] // RUN))


@leaf
def _runs_in_part(z: Array) -> int:
    """Return how many runs a part has. They are counted through the whole block, and a row's last may be short."""
    return int(max(z.size // PARTS, SHORTEST_PART) // min(max(z.shape[1], 1), RUN))


@leaf
def _parts(z: Array) -> int:
    return -(-len(z) * _runs_in_row(z) // _runs_in_part(z))


@leaf
def _part(z: Array, index: int) -> tuple[int, int, int]:
    """Return the row of a part's first run, that run's number within the row, and how many runs the part has."""
    first = index * _runs_in_part(z)
    row, run = divmod(first, _runs_in_row(z))
    return row, run, min(_runs_in_part(z), len(z) * _runs_in_row(z) - first)


@functools.cache
def map_kernel(formula: Formula) -> Kernel:
    """Return the kernel that writes the formula of each element of a block to `out`."""
    stretch = inline(_TUNED_MAPS.get(formula) or named(formula, "_mapped")(mapped(formula)))

    @leaf_helper
    @named(formula, "_map_part")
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
    @named(formula, "_map")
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


@functools.cache
def sum_kernel(formula: Formula) -> Kernel:
    """Return the kernel that adds each row's sum of the formula to `totals`.

    It adds in pieces of `piece` elements, so that the order of the additions is the engine's to fix. The formula must
    not be finite where an element is not.
    """
    stretch = inline(named(formula, "_summed")(summed(formula)))

    @leaf_helper
    @named(formula, "_sum_part")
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
    @named(formula, "_sum")
    def sum_block(z: Array, operands: Operands, constants: Constants, totals: Array, piece: int, team: Team) -> None:
        sums = np.empty(len(z) * _runs_in_row(z))
        share(team, _parts(z), sum_part, (z, operands, constants, sums))
        _add_in_order(sums, _runs_in_row(z), piece // RUN, totals)

    return sum_block


@leaf_helper
def _extremes_of_part(arguments: tuple[Array, Array], index: int) -> None:
    values, found = arguments
    start, stop = values.size * index // len(found), values.size * (index + 1) // len(found)
    low, high, nans = splat(np.inf, LANES), splat(-np.inf, LANES), splat(0.0, LANES)
    for i in range(start, stop, LANES):
        prefetch(values, i + AHEAD)
        value = doubles(values, min(i, stop - LANES), LANES)
        low, high, nans = minimum(value, low), maximum(value, high), where(value == value, nans, value)
    found[index, 0] = least(low) + total(nans)
    found[index, 1] = greatest(high)


@kernel
def extremes(values: Array, found: Array, team: Team) -> None:
    """Write a part's least value, or NaN if it has one, and its greatest to each row. Parts must fill a vector."""
    share(team, len(found), _extremes_of_part, (values, found))
