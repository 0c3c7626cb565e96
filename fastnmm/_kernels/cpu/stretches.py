"""The inner loops of maps and sums: a formula over a stretch, which is the flat indices start:stop of one row.

Each function here takes a formula, and returns the code for a stretch that `loops` builds a kernel around.
"""

from collections.abc import Callable

import numpy as np

from fastnmm._kernels.compiler import FORMULAS, Constants, Formula
from fastnmm._kernels.cpu.simd.operands import (
    AHEAD,
    LANES,
    Operands,
    doubles,
    in_double_precision,
    numbers_at,
    padded,
    vectors_at,
)
from fastnmm._kernels.cpu.simd.operations import fence, prefetch, splat, store, store_past_cache, store_some, total
from fastnmm._types import Array

MapStretch = Callable[[Array, Operands, Constants, Array, int, int, int], None]
SumStretch = Callable[[Array, Operands, Constants, int, int, int], float]

PAST_CACHE = 1 << 25  # bytes of output that would not stay in the cache anyway


def mapped(formula: Formula) -> MapStretch:
    """Return code that writes the formula of each element to `out`."""

    def in_vectors(
        z: Array, operands: Operands, constants: Constants, out: Array, row: int, start: int, stop: int
    ) -> None:
        # An output that is the input has just been read into the cache.
        past_cache = out.size * out.itemsize > PAST_CACHE and out.ctypes.data != z.ctypes.data
        unaligned = int(-(np.int64(out.ctypes.data) // out.itemsize + start) % LANES)
        first = min(start + unaligned, stop)
        last = stop - (stop - first) % LANES

        for i in range(first, last, LANES):
            prefetch(z, i + AHEAD)
            value = formula(doubles(z, i, LANES), *vectors_at(operands, row, i, LANES), *constants)
            if past_cache:
                store_past_cache(out, i, value)
            else:
                store(out, i, value)
        if past_cache:
            fence()

        for i, count in (start, first - start), (last, stop - last):
            if count:
                value = formula(doubles(z, i, count), *vectors_at(operands, row, i, count), *constants)
                store_some(out, i, value, count)

    def one_by_one(
        z: Array, operands: Operands, constants: Constants, out: Array, row: int, start: int, stop: int
    ) -> None:
        for i in range(start, stop):
            column = i - row * z.shape[1]
            out[row, column] = formula(in_double_precision(z[row, column]), *numbers_at(operands, row, i), *constants)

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
