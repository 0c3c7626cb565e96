"""Posterior statistics of a block: from a polynomial where the element's cell has one, and directly elsewhere."""

from typing import NamedTuple

import numpy as np

from fastnmm._kernels.bayes.grid import BATCH, EMPTY, LEAST_SIGMA, ROWS, Index, empty_index, find, key_of, locate, place_up
from fastnmm._kernels.bayes.posterior import PRIOR_FIELDS, WORK_FIELDS, Layout, evaluate, log_density
from fastnmm._kernels.compiler import Array, inline, kernel, leaf, leaf_helper
from fastnmm._kernels.loops import mapping, summing
from fastnmm._kernels.simd.elementary import exp
from fastnmm._kernels.simd.operands import AHEAD, LANES, Operands, doubles, element_operand, operand
from fastnmm._kernels.simd.operations import Vector, convert, evens, load, muladd, prefetch, store, store_some, where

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

    index: Index  # in its keys, a cell's row has ROWS times its vector's number added
    coefficients: Array  # by cell, power of the place up (only the first, for one sigma), and power of the place across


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
    cells: Array  # in the table, or EMPTY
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
        cells=np.empty(BATCH, np.int32),
        terms=np.zeros((BATCH + 1) * TERMS),
        results=np.zeros(BATCH),
    )


@leaf
def _term(terms: Array, first: int, power: int) -> Vector:
    """One of the terms of each of a vector's elements, which lie side by side."""
    return evens(evens(load(terms, first * TERMS + power, _ALL_TERMS)))


@leaf_helper
def _look_up(table: Table, batch: Batch, length: int) -> int:
    """Set the cell of each element, and its result where it has one. Returns how many have none."""
    missed = 0
    for at in range(length):
        cell = table.index.numbers[find(table.index, batch.keys[at])]
        batch.cells[at] = cell
        missed += cell == EMPTY
    if missed == length:
        return missed

    # The terms of each element's cubic across its cell. One with no cell borrows the first, and is put right later.
    coefficients = table.coefficients
    for at in range(length):
        first = max(batch.cells[at], 0) * coefficients.shape[1] * TERMS
        if coefficients.shape[1] == 1:
            terms = load(coefficients, first, TERMS)
        else:
            terms = load(coefficients, first + 3 * TERMS, TERMS)
            for power in (2, 1, 0):
                terms = muladd(terms, batch.up[at], load(coefficients, first + power * TERMS, TERMS))
        store(batch.terms, at * TERMS, terms)

    for at in range(0, length, LANES):
        across = load(batch.across, at, LANES)
        result = _term(batch.terms, at, 3)
        for power in (2, 1, 0):
            result = muladd(result, across, _term(batch.terms, at, power))
        store(batch.results, at, result)
    return missed


@mapping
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

        missed = _look_up(request.table, batch, length)
        at = 0
        while missed:
            if batch.cells[at] == EMPTY:
                i = first + at
                vector = int(element_operand(vectors, row, i))
                if vector != loaded:
                    layout = _load_prior(request.priors, vector, work)
                    loaded = vector
                value = np.float64(z[row, i - row * z.shape[1]])
                batch.results[at] = evaluate(
                    work, layout, request.statistic, value, element_operand(sigma, row, i), element_operand(q, row, i)
                )
                missed -= 1
            at += 1

        for at in range(0, length, LANES):
            result = load(batch.results, at, LANES)
            if request.exponentiate:
                result = where(result > 0.0, 1.0, exp(result))
            store_some(out, first + at, result, length - at)


@summing
def log_likelihood(z: Array, operands: Operands, constants: tuple[Priors], row: int, start: int, stop: int) -> float:
    """Of the elements that enter the fit. The operands are sigma and the vector's number."""
    sigma, vectors = operands
    (priors,) = constants
    work = np.empty((WORK_FIELDS, priors.widest))
    layout = _load_prior(priors, int(element_operand(vectors, row, start)), work)
    total = 0.0
    for i in range(start, stop):
        value = np.float64(z[row, i - row * z.shape[1]])
        own_sigma = element_operand(sigma, row, i)
        if LEAST_SIGMA <= own_sigma < np.inf and abs(value) < np.inf:
            total += log_density(work, layout.width, value, own_sigma)
    return total
