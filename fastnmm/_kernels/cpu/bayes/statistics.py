"""Posterior statistics of a block: from a polynomial where the element's cell has one, and directly elsewhere."""

import math
from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array, allocating, inline, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.bayes.grid import (
    BATCH,
    EMPTY,
    LEAST_SIGMA,
    ROWS,
    Index,
    empty_index,
    find,
    key_of,
    locate,
    place_up,
)
from fastnmm._kernels.cpu.bayes.posterior import PRIOR_FIELDS, WORK_FIELDS, Layout, evaluate, log_density
from fastnmm._kernels.cpu.loops import mapping, summing
from fastnmm._kernels.cpu.simd.elementary import exp, odds
from fastnmm._kernels.cpu.simd.operands import AHEAD, LANES, Operands, doubles, element_operand, operand
from fastnmm._kernels.cpu.simd.operations import (
    convert,
    evens,
    load,
    muladd,
    prefetch,
    splat,
    store,
    store_some,
    total,
    where,
)

TERMS = 4  # of a cubic
_ALL_TERMS = TERMS * LANES
_SPARSENESS = 2  # busy cells fill only part of each row, so rows need more slots if they are not to overlap


class Priors(NamedTuple):
    """The prior of every vector, packed end to end."""

    components: Array  # the first rows of a work array
    starts: Array  # each prior's first column, and then the end of the last
    atoms: Array
    vague: Array
    widest: int


class Table(NamedTuple):
    """A polynomial in an element's place within its cell, for some cells of the grid."""

    cells: Index  # in its keys, a cell's row has ROWS times its vector's number added
    # By cell, power of the place up (only the first, for one sigma) and power of the place across. Before the first
    # cell is one of NaNs, which stands for all that are left out.
    coefficients: Array


class Request(NamedTuple):
    statistic: int
    exponentiate: bool  # the false sign rate is tabulated as its log, so that small ones keep their digits
    priors: Priors
    table: Table


class Batch(NamedTuple):
    """What is known so far of the elements in hand."""

    keys: Array
    across: Array
    up: Array
    terms: Array
    results: Array


@kernel
def index_of(positions: Array) -> Index:
    """Of the cells with these rows and columns."""
    index = empty_index(_SPARSENESS * len(positions))
    for cell in range(len(positions)):
        key = key_of(positions[cell, 0], positions[cell, 1])
        slot = find(index, key)
        index.keys[slot] = key
        index.numbers[slot] = cell
    return index


@leaf
def _load_prior(priors: Priors, vector: int, work: Array) -> Layout:
    start = priors.starts[vector]
    width = priors.starts[vector + 1] - start
    for field in range(PRIOR_FIELDS):
        for k in range(0, width, LANES):
            components = load(priors.components, field * priors.components.shape[1] + start + k, LANES)
            store(work, field * priors.widest + k, components)
    return Layout(width, priors.atoms[vector], priors.vague[vector])


@inline
def _new_batch() -> Batch:
    return Batch(
        keys=np.empty(BATCH, np.int64),
        across=np.empty(BATCH),
        up=np.empty(BATCH),
        terms=np.zeros(BATCH * TERMS),
        results=np.empty(BATCH),
    )


@leaf
def _first_coefficient(index: Index, key: int, cubics: int) -> int:
    return int((index.numbers[find(index, key)] - EMPTY) * cubics * TERMS)


@leaf_helper
def _look_up(table: Table, batch: Batch, length: int) -> bool:
    """Set each element's result, which is NaN if its cell has no polynomial. Says whether every one has."""
    # First the terms of each element's cubic across its cell, and then all the cubics at once.
    coefficients = table.coefficients
    if coefficients.shape[1] == 1:
        for at in range(length):
            first = _first_coefficient(table.cells, batch.keys[at], 1)
            store(batch.terms, at * TERMS, load(coefficients, first, TERMS))
    else:
        for at in range(length):
            first = _first_coefficient(table.cells, batch.keys[at], TERMS)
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
        store(batch.results, at, result)
        checks = checks + result
    return not math.isnan(total(checks))


@mapping
@allocating
def posterior_statistic(
    z: Array, operands: Operands, constants: tuple[Request], out: Array, row: int, start: int, stop: int
) -> None:
    """The operands are sigma, the vector's number, and a quantile's probability."""
    sigma, vectors, q = operands
    (request,) = constants
    sigma_varies = request.table.coefficients.shape[1] > 1
    batch = _new_batch()
    work = np.empty((WORK_FIELDS, request.priors.widest))
    loaded = -1  # the vector whose prior is in the work array
    layout = Layout(0, 0, 0.0)

    for first in range(start, stop, BATCH):
        length = min(BATCH, stop - first)
        for at in range(0, length, LANES):
            prefetch(z, first + at + AHEAD)
            values = doubles(z, first + at, length - at)
            rows, columns, across, sigmas = locate(values, operand(sigma, row, first + at, length - at), sigma_varies)
            rows = rows + convert(operand(vectors, row, first + at, length - at), np.int64) * ROWS
            store(batch.keys, at, key_of(rows, columns))
            store(batch.across, at, across)
            if sigma_varies:
                store(batch.up, at, place_up(sigmas))

        complete = _look_up(request.table, batch, length)
        for at in range(0 if complete else length):
            if math.isnan(batch.results[at]):
                i = first + at
                vector = int(element_operand(vectors, row, i))
                if vector != loaded:
                    layout = _load_prior(request.priors, vector, work)
                    loaded = vector
                value = np.float64(z[row, i - row * z.shape[1]])
                batch.results[at] = evaluate(
                    work, layout, request.statistic, value, element_operand(sigma, row, i), element_operand(q, row, i)
                )

        for at in range(0, length, LANES):
            result = load(batch.results, at, LANES)
            if request.exponentiate:
                result = where(result > 0.0, 1.0, exp(result))
            store_some(out, first + at, result, length - at)


@summing
@allocating
def log_likelihood(z: Array, operands: Operands, constants: tuple[Priors], row: int, start: int, stop: int) -> float:
    """Of the elements that enter the fit. The operands are sigma and the vector's number."""
    sigma, vectors = operands
    (priors,) = constants
    work = np.empty((WORK_FIELDS, priors.widest))
    layout = _load_prior(priors, int(element_operand(vectors, row, start)), work)
    terms = 0.0
    for i in range(start, stop):
        value = np.float64(z[row, i - row * z.shape[1]])
        own_sigma = element_operand(sigma, row, i)
        if LEAST_SIGMA <= own_sigma < np.inf and abs(value) < np.inf:
            terms += log_density(work, layout.width, value, own_sigma)
    return terms
