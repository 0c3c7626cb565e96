"""SURE-LET on tiles of the undecimated transform: applying fitted weights, and the sums that fit them.

Everything works on what is *removed* from a coefficient w, which is w times a mix of gates t⁴/(t⁴ + E⁴), where E is
the mean square of its neighbourhood. That is bounded, so strong features pass untouched and lose no precision.
"""

import numpy as np

from fastnmm._kernels.compiler import Array, helper, inline, kernel
from fastnmm._kernels.simd.operations import (
    Vector,
    lanes_in,
    load,
    load_some,
    maximum,
    minimum,
    muladd,
    store,
    store_some,
    total,
    where,
)
from fastnmm._kernels.wavelet.filters import STRIP, Corner
from fastnmm._kernels.wavelet.quadratic import gram
from fastnmm._kernels.wavelet.undecimated import (
    Bank,
    analyse,
    core_line,
    crop,
    gather,
    line_start,
    slot_geometry,
    synthesise,
)

KNEES = 64.0, 8.0, 3.0  # each gate's t, at which it is half shut
GATES = len(KNEES)
_FOURTHS = tuple(knee**4 for knee in KNEES)
LOUDEST = 1e15  # in noise units; squares of anything louder could overflow
RUN = 2048  # coefficients whose column sums stay in the first-level cache


@helper
def _load_tile(values: Array, corner: Corner, sigma: float, bank: Bank, work: Array) -> None:
    """In noise units, less any offset that a lattice of its samples shares: that gains digits, and can lose none."""
    low = high = values[corner]
    for i in range(corner[0], min(corner[0] + bank.tile[0], values.shape[0]), 1 + bank.tile[0] // 8):
        for j in range(corner[1], min(corner[1] + bank.tile[1], values.shape[1]), 1 + bank.tile[1] // 16):
            for k in range(corner[2], min(corner[2] + bank.tile[2], values.shape[2]), 1 + bank.tile[2] // 32):
                low, high = min(low, values[i, j, k]), max(high, values[i, j, k])
    gather(values, corner, bank, max(low, min(0.0, high)), 1 / sigma, LOUDEST, work)


@inline
def _squares(work: Array, at: int, offsets: Array, first: int, stop: int, step: int) -> Vector:
    lanes = lanes_in(work, STRIP)
    w = load(work, at + offsets[first], lanes)
    squares = w * w
    m = first + step
    while m < stop:
        w = load(work, at + offsets[np.uint64(m)], lanes)
        squares = muladd(w, w, squares)
        m += step
    return squares


@inline
def _energy(squares: Vector, neighbours: int, scale: float) -> Vector:
    """E·scale, held within the range over which the gates move, so that its powers neither underflow nor overflow."""
    return maximum(minimum(squares * (scale / neighbours), 1e6 * scale), 1e-3 * scale)


@helper
def _shrink(work: Array, bank: Bank, level: int, band: int, out: int, mix: Array, columns: Array) -> None:
    slot, _, first, stop = slot_geometry(bank.tile, bank.halo)
    lanes, offsets, neighbours = lanes_in(work, STRIP), bank.offsets[level], bank.neighbours[level]
    # The gates go over one denominator, since division is slow. The scale keeps that within the range of float32.
    t0, t1, t2 = _FOURTHS[0] * 2.0**-40, _FOURTHS[1] * 2.0**-40, _FOURTHS[2] * 2.0**-40
    b0, b1, b2 = mix[0] * t0, mix[1] * t1, mix[2] * t2
    n2, n1 = b0 + b1 + b2, b0 * (t1 + t2) + b1 * (t0 + t2) + b2 * (t0 + t1)
    n0 = b0 * t1 * t2 + b1 * t0 * t2 + b2 * t0 * t1
    d2, d1, d0 = t0 + t1 + t2, t0 * t1 + t0 * t2 + t1 * t2, t0 * t1 * t2
    # Where the neighbourhood is a box, three adjacent coefficients share the sum over each of its columns.
    by_columns = neighbours >= 9 and offsets[1] - offsets[0] == 1
    for start in range(line_start(first - bank.reach[level]), stop, RUN):
        at, count = band * slot + start, min(RUN, stop - start)
        for i in range(0, count + 32 if by_columns else 0, lanes):
            store(columns, i, _squares(work, at + i - 16, offsets, 1, neighbours, 3))
        for i in range(0, count, lanes):
            if by_columns:
                squares = load(columns, i + 15, lanes) + load(columns, i + 16, lanes) + load(columns, i + 17, lanes)
            else:
                squares = _squares(work, at + i, offsets, 0, neighbours, 1)
            energy = _energy(squares, neighbours, 2.0**-10)
            q = (energy * energy) * (energy * energy)
            share = muladd(muladd(q, n2, n1), q, n0) / muladd(muladd(q + d2, q, d1), q, d0)
            store(work, out * slot + start + i, load(work, at + i, lanes) * share)


@inline
def _shrunk_slot(band: int, waiting: int) -> int:
    """A band with one high-pass axis waits for the way back up. The others are merged at once, so take a spent slot."""
    return band - 1 if band & (band - 1) else waiting + (band >> 1)


@helper
def _remove(work: Array, bank: Bank, mixes: Array, starts: Array, columns: Array) -> None:
    """Replace the tile in slot 0 by what is to be removed from it."""
    core, levels = slot_geometry(bank.tile, bank.halo)[2], len(bank.axes)
    waiting, row = 1 << bank.axes[0], 0
    for level in range(levels):
        analyse(work, bank, level, starts)
        for band in range(1, 1 << bank.axes[level]):
            _shrink(work, bank, level, band, _shrunk_slot(band, waiting), mixes[row], columns)
            row += 1
        valid = merged = core - bank.reach[level]
        for axis in range(bank.axes[level] - 1, 0, -1):
            for band in range(1, 1 << axis):
                low, high = _shrunk_slot(band, waiting), _shrunk_slot(band + (1 << axis), waiting)
                merged = synthesise(work, bank, bank.steps[level, axis], low, high, low, valid, starts)
            valid = merged
        waiting += bank.axes[level]
    low, valid = -1, core - bank.reach[-1]
    for level in range(levels - 1, -1, -1):
        for axis in range(bank.axes[level] - 1, -1, -1):
            waiting -= 1
            low, valid = 0, synthesise(work, bank, bank.steps[level, axis], low, waiting, 0, valid, starts)


@helper
def _subtract_core(work: Array, bank: Bank, sigma: float, out: Array, corner: Corner) -> None:
    lanes, (m0, m1, m2) = lanes_in(work, STRIP), out.shape
    length = min(bank.tile[2], m2 - corner[2])
    for i in range(min(bank.tile[0], m0 - corner[0])):
        for j in range(min(bank.tile[1], m1 - corner[1])):
            line, at = core_line(bank.tile, bank.halo, i, j), ((corner[0] + i) * m1 + corner[1] + j) * m2 + corner[2]
            for k in range(0, length, lanes):
                estimate = load_some(out, at + k, lanes, length - k) - load(work, line + k, lanes) * sigma
                store_some(out, at + k, estimate, length - k)


@kernel
def subtract_noise(
    values: Array, corner: Corner, sigma: Array, bank: Bank, mixes: Array, work: Array, out: Array
) -> None:
    """For each of a stack, subtract from `out` what its `mixes` remove from the box of that shape at `corner`."""
    starts, columns = np.empty(bank.taps.size, np.int64), np.empty(RUN + 64, work.dtype)
    for row in range(len(values)):
        for i in range(0, out.shape[1] if sigma[row] else 0, bank.tile[0]):
            for j in range(0, out.shape[2], bank.tile[1]):
                for k in range(0, out.shape[3], bank.tile[2]):
                    _load_tile(values[row], (corner[0] + i, corner[1] + j, corner[2] + k), sigma[row], bank, work)
                    _remove(work, bank, mixes[row], starts, columns)
                    _subtract_core(work, bank, sigma[row], out[row], (i, j, k))


@helper
def _gate_terms(work: Array, bank: Bank, level: int, band: int, out: int) -> None:
    """Put each gate's term in a slot from `out` on."""
    slot, _, first, stop = slot_geometry(bank.tile, bank.halo)
    lanes, offsets, neighbours = lanes_in(work, STRIP), bank.offsets[level], bank.neighbours[level]
    for i in range(line_start(first - bank.reach[level]), stop, lanes):
        energy = _energy(_squares(work, band * slot + i, offsets, 0, neighbours, 1), neighbours, 1.0)
        w, q = load(work, band * slot + i, lanes), (energy * energy) * (energy * energy)
        for gate in range(GATES):
            store(work, (out + gate) * slot + i, w * (_FOURTHS[gate] / (q + _FOURTHS[gate])))


@inline
def _gate_slope(q: Vector, pull: Vector, knee: float) -> Vector:
    gate = knee / (q + knee)
    return gate - pull * gate * (1.0 - gate)


@helper
def _sum_slopes(work: Array, bank: Bank, level: int, band: int, live: Array, slopes: Array) -> None:
    """Add up each term's derivative along its own noise, over the coefficients that are centred on live samples."""
    lanes, offsets, neighbours = lanes_in(work, 64), bank.offsets[level], bank.neighbours[level]
    start = band * slot_geometry(bank.tile, bank.halo)[0] - bank.middles[level]
    correlation, (m0, m1, m2) = bank.correlation[level, band], live.shape
    t0, t1, t2 = _FOURTHS
    for i in range(m0):
        for j in range(m1):
            line, done = start + core_line(bank.tile, bank.halo, i, j), (i * m1 + j) * m2
            s0 = s1 = s2 = zero = load_some(work, 0, lanes, 0)
            for k in range(0, m2, lanes):
                squares = leaning = zero
                for m in range(np.uint64(neighbours)):
                    w = load(work, line + k + offsets[m], lanes)
                    squares, leaning = muladd(w, w, squares), muladd(w, correlation[m], leaning)
                energy, weight = _energy(squares, neighbours, 1.0), load_some(live, done + k, lanes, m2 - k)
                pull = (load(work, line + k, lanes) * leaning) * (8.0 / neighbours) / energy
                q, pull = (energy * energy) * (energy * energy), where(weight > 0.0, pull, 0.0)
                s0 = muladd(weight, _gate_slope(q, pull, t0), s0)
                s1 = muladd(weight, _gate_slope(q, pull, t1), s1)
                s2 = muladd(weight, _gate_slope(q, pull, t2), s2)
            slopes[0] += total(s0)
            slopes[1] += total(s1)
            slopes[2] += total(s2)


@helper
def _expand_terms(work: Array, bank: Bank, live: Array, terms: Array, slopes: Array, row: int) -> int:
    """Write what each gate of each band would remove from the live samples of slot 0 to `terms`, from `row` on."""
    slot, _, core, _ = slot_geometry(bank.tile, bank.halo)
    starts, spare = np.empty(bank.taps.size, np.int64), 1 << bank.axes[0]
    for level in range(len(bank.axes)):
        analyse(work, bank, level, starts)
        for band in range(1, 1 << bank.axes[level]):
            _sum_slopes(work, bank, level, band, live, slopes[row:])
            _gate_terms(work, bank, level, band, spare)
            for term in range(spare, spare + GATES):
                valid = core - bank.reach[level]
                for back in range(level, -1, -1):
                    for axis in range(bank.axes[back]):
                        low, high = (-1, term) if back == level and band >> axis & 1 else (term, -1)
                        valid = synthesise(work, bank, bank.steps[back, axis], low, high, term, valid, starts)
                crop(work, term * slot, bank, live, terms, row * terms.shape[1])
                row += 1
    return row


@kernel
def moments(
    values: Array,
    corner: Corner,
    live: Array,
    sigma: Array,
    banks: tuple[Bank, Bank],
    work: Array,
    terms: Array,
    products: Array,
    slopes: Array,
) -> None:
    """For each of a stack of tiles, the terms' Gram matrix and slopes. The second bank is used if `terms` has room."""
    for row in range(len(values)):
        if sigma[row]:
            done = 0
            for bank in banks:
                if done < len(terms):
                    _load_tile(values[row], corner, sigma[row], bank, work)
                    done = _expand_terms(work, bank, live[row], terms, slopes[row], done)
            gram(terms, live[row].size, products[row])
