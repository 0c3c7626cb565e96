"""The table of cubics for the normal quantile, and draws from it, a vector at a time."""

import numpy as np

from fastnmm._kernels.compiler import kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operands import LANES
from fastnmm._kernels.cpu.simd.operations import (
    COLUMNS,
    bits,
    least,
    load,
    load_columns,
    lowest_bit,
    splat,
    store,
)
from fastnmm._kernels.formulas.primitives import minimum, reinterpret
from fastnmm._kernels.formulas.quantile import (
    BITS_IN_PIECE,
    FIRST_PIECE,
    LEAST_IN_TABLE,
    OCTAVES,
    PIECE_BITS,
    ROWS,
    cubic,
    lower_quantile,
    quantile,
    table_row,
    tail_probability,
    with_sign_of,
)
from fastnmm._types import Array

CHEBYSHEV_NODES = 0.038060233744356624, 0.3086582838174551, 0.6913417161825449, 0.9619397662556434  # on [0, 1]


@kernel
def build_table(table: Array) -> None:
    """Give each row the coefficients, in powers of p, of the cubic that meets the lower quantile at four nodes."""
    nodes = np.empty(COLUMNS)
    for row in range(ROWS - (OCTAVES << PIECE_BITS), ROWS):
        low = reinterpret((FIRST_PIECE + row) << BITS_IN_PIECE, np.float64)
        high = reinterpret((FIRST_PIECE + row + 1) << BITS_IN_PIECE, np.float64)
        for k in range(COLUMNS):
            nodes[k] = low + (high - low) * CHEBYSHEV_NODES[k]
            table[row, k] = lower_quantile(nodes[k])

        for order in range(1, COLUMNS):  # Newton's divided differences
            for k in range(COLUMNS - 1, order - 1, -1):
                table[row, k] = (table[row, k] - table[row, k - 1]) / (nodes[k] - nodes[k - order])
        for order in range(COLUMNS - 2, -1, -1):  # multiplied out
            for k in range(order, COLUMNS - 1):
                table[row, k] -= nodes[order] * table[row, k + 1]


@leaf_helper
def draw(word: np.uint64, table: Array) -> float:
    """Return the draw for one word. It is not inlined, which keeps the loops that seldom call it small."""
    return quantile(word, table)


@leaf
def table_indices(words: np.uint64) -> np.uint64:
    """Return the flat index of each word's row."""
    return table_row(tail_probability(words)) * COLUMNS


@leaf
def quantiles(words: Array, indices: Array, count: int, sigma: float, table: Array, out: Array, first: int) -> None:
    """Write sigma times the draws for `count` words to out[first:], in whole vectors, given their `table_indices`."""
    least_p = splat(1.0, LANES)
    for i in range(0, count, LANES):
        vector = load(words, i, LANES)
        p = tail_probability(vector)
        least_p = minimum(p, least_p)
        constant, linear, square, cube = load_columns(table, indices, i)
        store(out, first + i, with_sign_of(vector, cubic(constant, linear, square, cube, p) * sigma))
    if least(least_p) >= LEAST_IN_TABLE:
        return

    for i in range(0, count, LANES):
        far_lanes = bits(tail_probability(load(words, i, LANES)) < LEAST_IN_TABLE)
        while far_lanes:
            far = i + lowest_bit(far_lanes)
            out[first + far] = sigma * draw(words[far], table)
            far_lanes &= far_lanes - 1
