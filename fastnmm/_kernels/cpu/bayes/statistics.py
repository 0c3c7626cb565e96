"""The CPU's map of a posterior statistic: from a polynomial where an element's cell has one, and else directly."""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import allocating, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.bayes.cells import BATCH, number_of
from fastnmm._kernels.cpu.loops import tuned_map
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, Operands, doubles, numbers_at, operand
from fastnmm._kernels.cpu.simd.operations import (
    convert,
    evens,
    load,
    odds,
    prefetch,
    splat,
    store,
    store_some,
    total,
)
from fastnmm._kernels.formulas.bayes import (
    Element,
    Interpolant,
    Request,
    element_of,
    is_probability,
    posterior_statistic,
    statistic_of,
)
from fastnmm._kernels.formulas.bayes_cells import EMPTY, ROWS, Index, find, key_of, locate, place_up
from fastnmm._kernels.formulas.elementary import exp
from fastnmm._kernels.formulas.primitives import minimum, muladd
from fastnmm._types import Array

TERMS = 4  # of a cubic
_ALL_TERMS = TERMS * LANES
_SIGMA, _VECTOR, _UNIT = 0, 3, 4  # places among the operands
_MOST_QUEUES = 512
_FIELDS = len(Element._fields) + 1  # with x


class Batch(NamedTuple):
    """What is known so far of the elements in hand."""

    keys: Array
    across: Array
    up: Array
    terms: Array
    results: Array


class Queues(NamedTuple):
    """Elements that wait to be evaluated directly, until there are enough with one prior to fill the lanes."""

    vectors: Array  # by queue
    counts: Array
    places: Array  # by queue and lane: the flat index
    fields: Array  # by queue, field and lane


@kernel
def fill_index(positions: Array, index: Index) -> None:
    """Number the cells that have these rows and columns."""
    for cell in range(len(positions)):
        number_of(index, key_of(positions[cell, 0], positions[cell, 1]), cell)


@leaf_helper
def _locate(
    z: Array, sigma: Array, unit: Array, vector: Array, batch: Batch, row: int, first: int, length: int
) -> None:
    for at in range(0, length, LANES):
        i = first + at
        count = length - at
        prefetch(z, i + AHEAD)
        rows, columns, across, sigmas = locate(
            doubles(z, i, count), operand(sigma, row, i, count), operand(unit, row, i, count)
        )
        rows = rows + convert(operand(vector, row, i, count), np.int64) * ROWS
        store(batch.keys, at, key_of(rows, convert(columns, np.int64)))
        store(batch.across, at, across)
        store(batch.up, at, place_up(sigmas))


@leaf
def _first_coefficient(table: Interpolant, key: int, cubics: int) -> int:
    return int((table.cells.numbers[find(table.cells, key)] - EMPTY) * cubics * TERMS)


@leaf_helper
def _look_up(table: Interpolant, batch: Batch, length: int, is_logarithm: bool) -> bool:
    """Set each element's result, which is NaN if its cell has no polynomial. Returns whether every one has."""
    # First the terms of each element's cubic across its cell, and then all the cubics at once.
    coefficients = table.coefficients
    if coefficients.shape[1] == 1:
        for at in range(length):
            first = _first_coefficient(table, batch.keys[at], 1)
            store(batch.terms, at * TERMS, load(coefficients, first, TERMS))
    else:
        for at in range(length):
            first = _first_coefficient(table, batch.keys[at], TERMS)
            terms = load(coefficients, first + 3 * TERMS, TERMS)
            for power in (2, 1, 0):
                terms = muladd(terms, batch.up[at], load(coefficients, first + power * TERMS, TERMS))
            store(batch.terms, at * TERMS, terms)

    checks = splat(0.0, LANES)
    for at in range(0, length, LANES):
        terms = load(batch.terms, at * TERMS, _ALL_TERMS)
        even_powers = evens(terms)
        odd_powers = odds(terms)
        across = load(batch.across, at, LANES)
        higher = muladd(odds(odd_powers), across, odds(even_powers))
        result = muladd(muladd(higher, across, evens(odd_powers)), across, evens(even_powers))
        store(batch.results, at, exp(minimum(0.0, result)) if is_logarithm else result)
        checks = checks + result
    return not math.isnan(total(checks))


@leaf_helper
def _evaluate(fields: Array, at: int, vector: int, request: Request) -> None:
    """Write the statistic of a queue's elements over their first field."""
    element = Element(
        load(fields, at, LANES),
        load(fields, at + LANES, LANES),
        load(fields, at + 2 * LANES, LANES),
        load(fields, at + 3 * LANES, LANES),
        load(fields, at + 4 * LANES, LANES),
        load(fields, at + 5 * LANES, LANES),
    )
    store(fields, at, statistic_of(element, load(fields, at + 6 * LANES, LANES), vector, request))


@leaf_helper
def _empty_queue(queues: Queues, queue: int, request: Request, out: Array, row: int) -> None:
    count = queues.counts[queue]
    for field in range(_FIELDS):
        for lane in range(count, LANES):
            queues.fields[queue, field, lane] = queues.fields[queue, field, 0]
    _evaluate(queues.fields, queue * _FIELDS * LANES, queues.vectors[queue], request)
    for lane in range(count):
        out[row, queues.places[queue, lane] - row * out.shape[1]] = queues.fields[queue, 0, lane]
    queues.counts[queue] = 0


@leaf
def _enqueue(queues: Queues, z: float, operands: Operands, request: Request, out: Array, row: int, i: int) -> None:
    sigma, df, x, number, _, shift, log_stretch, variance = numbers_at(operands, row, i)
    vector = int(number)
    queue = vector % _MOST_QUEUES if len(queues.counts) > 1 else 0
    if queues.counts[queue] == LANES or (queues.counts[queue] and queues.vectors[queue] != vector):
        _empty_queue(queues, queue, request, out, row)

    lane = queues.counts[queue]
    element = element_of(z, sigma, df, vector, shift, log_stretch, variance, request)
    for field in range(_FIELDS - 1):
        queues.fields[queue, field, lane] = element[field]
    queues.fields[queue, _FIELDS - 1, lane] = x
    queues.places[queue, lane] = i
    queues.vectors[queue] = vector
    queues.counts[queue] += 1


@tuned_map(posterior_statistic)
@allocating
def _posterior_statistics(
    z: Array, operands: Operands, constants: tuple[Request], out: Array, row: int, start: int, stop: int
) -> None:
    (request,) = constants
    has_table = len(request.table.coefficients) > 1
    batch = Batch(
        keys=np.empty(BATCH, np.int64),
        across=np.empty(BATCH),
        up=np.empty(BATCH),
        terms=np.zeros(BATCH * TERMS),
        results=np.empty(BATCH),
    )
    count = min(len(request.vectors), _MOST_QUEUES) if operands[_VECTOR].shape[1] > 1 else 1
    queues = Queues(
        vectors=np.empty(count, np.int64),
        counts=np.zeros(count, np.int64),
        places=np.empty((count, LANES), np.int64),
        fields=np.empty((count, _FIELDS, LANES)),
    )

    for first in range(start, stop, BATCH):
        length = min(BATCH, stop - first)
        if has_table:
            _locate(z, operands[_SIGMA], operands[_UNIT], operands[_VECTOR], batch, row, first, length)
        is_complete = has_table and _look_up(request.table, batch, length, is_probability(request.statistic))
        for at in range(0, length if is_complete else 0, LANES):
            store_some(out, first + at, load(batch.results, at, LANES), length - at)
        for at in range(0 if is_complete else length):
            column = first + at - row * z.shape[1]
            if has_table and not math.isnan(batch.results[at]):
                out[row, column] = batch.results[at]
            else:
                _enqueue(queues, np.float64(z[row, column]), operands, request, out, row, first + at)

    for queue in range(count):
        if queues.counts[queue]:
            _empty_queue(queues, queue, request, out, row)
