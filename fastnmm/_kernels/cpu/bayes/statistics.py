"""The CPU's map of a posterior statistic: from a polynomial where an element's cell has one, and else directly."""

import numpy as np

from fastnmm._kernels.compiler import allocating, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.bayes.cells import BATCH, number_of
from fastnmm._kernels.cpu.loops import tuned_map
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, Operands, doubles, element_operand, numbers_at, operand
from fastnmm._kernels.cpu.simd.operations import bits, convert, load, load_columns, prefetch, splat, store, store_some
from fastnmm._kernels.formulas import bayes as formulas
from fastnmm._kernels.formulas.bayes import Request
from fastnmm._kernels.formulas.bayes_cells import EMPTY, ROWS, Index, find, key_of, locate, place_up
from fastnmm._kernels.formulas.bayes_mixture import Element
from fastnmm._kernels.formulas.elementary import exp
from fastnmm._kernels.formulas.primitives import minimum, muladd, where
from fastnmm._types import Array

TERMS = 4  # of a cubic
_VECTOR = 3  # its place among the operands
_X = len(Element._fields)  # its place after an element's fields
_ALL_LANES = (1 << LANES) - 1


@kernel
def fill_index(positions: Array, index: Index) -> None:
    """Number the cells that have these rows and columns."""
    for cell in range(len(positions)):
        number_of(index, key_of(positions[cell, 0], positions[cell, 1]), cell)


@allocating
def _look_up(z: Array, operands: Operands, request: Request, out: Array, row: int, start: int, found: Array) -> bool:
    """Write the statistics that the table has, set their bits in `found`, and say whether it had them all."""
    sigma, _, _, vector, unit, _, _, _ = operands
    index, coefficients = request.table
    cubics = coefficients.shape[1]
    rows = np.empty(BATCH, np.int64)
    columns = np.empty(BATCH)
    across = np.empty(BATCH)
    up = np.empty(BATCH)
    starts = np.zeros(BATCH, np.int64)

    always_found = _ALL_LANES
    for first in range(start, start + len(found), BATCH):
        length = min(BATCH, start + len(found) - first)
        for at in range(0, length, LANES):
            i, count = first + at, length - at
            prefetch(z, i + AHEAD)
            own_rows, own_columns, places, sigmas = locate(
                doubles(z, i, count), operand(sigma, row, i, count), operand(unit, row, i, count)
            )
            numbers = convert(operand(vector, row, i, count), np.int32)  # AVX2 cannot convert straight to 64 bits
            store(rows, at, own_rows + convert(numbers, np.int64) * ROWS)
            store(columns, at, own_columns)
            store(across, at, places)
            store(up, at, place_up(sigmas))

        for at in range(length):
            starts[at] = (index.numbers[find(index, key_of(rows[at], int(columns[at])))] - EMPTY) * cubics * TERMS

        for at in range(0, length, LANES):
            place = load(across, at, LANES)
            value = splat(0.0, LANES)
            for power in range(cubics - 1, -1, -1):
                constant, linear, square, cube = load_columns(coefficients[0, power], starts, at)
                cubic = muladd(muladd(muladd(cube, place, square), place, linear), place, constant)
                value = muladd(value, load(up, at, LANES), cubic)
            is_found = value == value
            value = exp(minimum(0.0, value)) if formulas.is_probability(request.statistic) else value
            # The others keep their z, which `out` may be.
            store_some(out, first + at, where(is_found, value, doubles(z, first + at, length - at)), length - at)
            found[first + at - start] = bits(is_found)
            always_found &= bits(is_found)
    return always_found == _ALL_LANES


@leaf_helper
def _evaluate(fields: Array, places: Array, vector: int, request: Request, out: Array) -> None:
    """Write the statistics of the elements in the first lanes of `fields` to their places. Other lanes are stale."""
    element = Element(
        load(fields, 0, LANES),
        load(fields, LANES, LANES),
        load(fields, 2 * LANES, LANES),
        load(fields, 3 * LANES, LANES),
        load(fields, 4 * LANES, LANES),
        load(fields, 5 * LANES, LANES),
    )
    store(fields[-1], 0, formulas.of_uncertain(element, load(fields[_X], 0, LANES), vector, request))
    for lane, place in enumerate(places):
        out[place] = fields[-1, lane]


@leaf
def _period(vectors: Array, row: int, start: int, stop: int) -> int:
    """Return how far apart the elements of one vector lie."""
    following = start + 1
    while following < stop and element_operand(vectors, row, following) != element_operand(vectors, row, start):
        following += 1
    return following - start


@tuned_map(formulas.posterior_statistic)
@allocating
def _posterior_statistics(
    z: Array, operands: Operands, constants: tuple[Request], out: Array, row: int, start: int, stop: int
) -> None:
    (request,) = constants
    found = np.zeros(stop - start, np.uint8)  # every eighth entry has a bit for each of eight elements
    if len(request.table.coefficients) > 1 and _look_up(z, operands, request, out, row, start, found):
        return

    # The rest are taken a vector at a time, and wait until enough with one prior fill the lanes.
    fields = np.ones((_X + 2, LANES))
    places = np.empty(LANES, np.int64)
    count = vector = 0
    period = _period(operands[_VECTOR], row, start, stop)
    for first in range(period):
        for at in range(first, stop - start, period):
            if found[at - at % LANES] >> at % LANES & 1:
                continue
            place = start + at - row * z.shape[1]
            sigma, df, x, number, _, shift, log_stretch, variance = numbers_at(operands, row, start + at)
            value = np.float64(z[row, place])
            element = formulas.element_of(value, sigma, df, int(number), shift, log_stretch, variance, request)
            if not formulas.is_uncertain(element):
                out[row, place] = formulas.of_known_or_missing(element, x, request.statistic)
                continue
            if count == LANES or (count and number != vector):
                _evaluate(fields, places[:count], vector, request, out[row])
                count = 0
            for field in range(_X):
                fields[field, count] = element[field]
            fields[_X, count] = x
            places[count] = place
            vector = int(number)
            count += 1
    if count:
        _evaluate(fields, places[:count], vector, request, out[row])
