"""SURE-LET on one tile of the undecimated transform.

A tile and its halo lie flat in a slot of a workspace, and filters run straight across the ends of its rows: what they
spoil there never reaches the core. Filters look forward, and their adjoints back.

Everything works on what is *removed* from a coefficient w, which is w times a mix of gates t⁴/(t⁴ + E⁴), where E is
the mean square around it. That is bounded, so strong features pass untouched and lose no precision.
"""

from typing import NamedTuple

import numpy as np

from .compiler import Array, helper, inline, kernel
from .filters import STRIP, Corner, merge, mirrored, split
from .quadratic import gram
from .simd import Vector, lanes_in, load, load_some, magnitude, maximum, minimum, muladd, store, store_some, total

GATES = 3
SLACK = 64  # spare elements around each slot, for loops that overshoot
ALIGNMENT = 16
LOUDEST = 1e15  # in noise units; squares of anything louder could overflow


class Bank(NamedTuple):
    """One wavelet's transform on tiles of one shape. Band b of a level is high-pass along its k-th axis if bit k is set."""

    taps: Array  # (2, taps): low-pass and high-pass, of unit norm
    halves: Array  # the same, flat and halved, for the way back
    tile: Array  # (3,): the shape of the core
    halo: Array  # (3,)
    axes: Array  # (levels,): how many axes a level splits
    steps: Array  # (levels, 3): the flat distance between taps along each of them
    reach: Array  # (levels,): the flat length of the filters down to a level
    middles: Array  # (levels,): from a coefficient to the sample that its filter is centred on
    neighbours: Array  # (levels,): how many coefficients make up E
    offsets: Array  # (levels, neighbours): where they are
    correlation: Array  # (levels, bands, neighbours): of their noise with the centre's
    knees: Array  # (GATES,): t⁴


@inline
def _aligned(index: int) -> int:
    """Rounded down to a cache line. Loops start there, since loads and stores that straddle two are much slower."""
    return index & -ALIGNMENT


@inline
def tile_dims(tile: Array, halo: Array) -> tuple[int, int, int]:
    return tile[0] + 2 * halo[0], tile[1] + 2 * halo[1], _aligned(tile[2] + 2 * halo[2] + ALIGNMENT - 1)


@inline
def padded_length(size: int) -> int:
    """At least SLACK more, and an odd number of cache lines, so that successive rows do not share cache sets."""
    return _aligned(size + SLACK + ALIGNMENT) | ALIGNMENT


@inline
def slot_geometry(tile: Array, halo: Array) -> tuple[int, int, int, int]:
    """The length of a slot, the size of what it holds, and the flat range of the core."""
    n0, n1, n2 = tile_dims(tile, halo)
    size, first = n0 * n1 * n2, (halo[0] * n1 + halo[1]) * n2 + halo[2]
    return padded_length(size), size, first, size - first


@inline
def _line(tile: Array, halo: Array, i: int, j: int) -> int:
    """Where a line of the core starts."""
    _, n1, n2 = tile_dims(tile, halo)
    return int(((halo[0] + i) * n1 + halo[1] + j) * n2 + halo[2])


@helper
def _typical(values: Array, corner: Corner) -> float:
    """The median of three samples: near the tile's level, and deaf to a wild one."""
    a = values[corner[0], corner[1], corner[2]]
    b = values[corner[0], mirrored(corner[1] + 5, values.shape[1]), mirrored(corner[2] + 3, values.shape[2])]
    c = values[corner[0], mirrored(corner[1] + 2, values.shape[1]), mirrored(corner[2] + 7, values.shape[2])]
    return max(min(a, b), min(max(a, b), c))  # type: ignore[no-any-return]


@helper
def _gather(
    values: Array, corner: Corner, tile: Array, halo: Array, centre: float, scale: float, limit: float, work: Array
) -> None:
    """Fill slot 0 with (values − centre)·scale, clipped to ±limit, for the tile whose core starts at `corner`."""
    lanes, length = lanes_in(values, STRIP), values.shape[2]
    n0, n1, n2 = tile_dims(tile, halo)
    left, factor = corner[2] - halo[2], values.dtype.type(scale)
    first, stop = max(-left, 0), min(length - left, n2)
    for i in range(n0):
        plane = mirrored(corner[0] - halo[0] + i, values.shape[0]) * values.shape[1]
        for j in range(n1):
            source, at = (plane + mirrored(corner[1] - halo[1] + j, values.shape[1])) * length + left, (i * n1 + j) * n2
            for k in range(first, stop, lanes):
                z = (load_some(values, source + k, lanes, length - left - k) - centre) * factor
                store(work, at + k, 0.0 - minimum(0.0 - minimum(z, limit), limit))
            for k in range(first):
                work[at + k] = work[at + mirrored(left + k, length) - left]
            for k in range(stop, n2):
                work[at + k] = work[at + max(mirrored(left + k, length) - left, first)]


@helper
def _analyse(work: Array, taps: Array, steps: Array, axes: int, slot: int, length: int, starts: Array) -> None:
    """Split slot 0 along each axis, leaving band b in slot b. The first `length` elements of each are wanted."""
    for axis in range(axes):
        wanted = length + (taps.shape[1] - 1) * steps[axis + 1 : axes].sum()
        for band in range(1 << axis):
            for t in range(taps.shape[1]):
                starts[t] = band * slot + t * steps[axis]
            split(work, starts, taps, work, band * slot, (band + (1 << axis)) * slot, wanted)


@helper
def _synthesise(
    work: Array, halves: Array, step: int, low: int, high: int, out: int, first: int, stop: int, starts: Array
) -> None:
    """Undo a split over the range [first, stop). `low` or `high` is −1 if that band is zero."""
    taps, count, first = halves.size // 2, 0, _aligned(first)
    for band in low, high:
        for t in range(taps if band >= 0 else 0):
            starts[count] = band + first - t * step
            count += 1
    merge(work, starts, halves[taps if low < 0 else 0 :], count, work, out + first, stop - first)


@inline
def _energy(work: Array, at: int, offsets: Array, neighbours: int, scale: float) -> Vector:
    """E·scale, held within the range over which the gates move, so that its powers neither underflow nor overflow."""
    lanes = lanes_in(work, STRIP)
    w = load(work, at + offsets[0], lanes)
    squares = w * w
    for m in range(1, neighbours):
        w = load(work, at + offsets[m], lanes)
        squares = muladd(w, w, squares)
    return maximum(minimum(squares * (scale / neighbours), 1e6 * scale), 1e-3 * scale)


@helper
def _shrink(
    work: Array, band: int, out: int, first: int, stop: int, offsets: Array, neighbours: int, knees: Array, mix: Array
) -> None:
    lanes = lanes_in(work, STRIP)
    # The gates go over one denominator, since division is slow. The scale keeps that within the range of float32.
    t0, t1, t2 = knees[0] * 2.0**-40, knees[1] * 2.0**-40, knees[2] * 2.0**-40
    b0, b1, b2 = mix[0] * t0, mix[1] * t1, mix[2] * t2
    n2, n1, n0 = (
        b0 + b1 + b2,
        b0 * (t1 + t2) + b1 * (t0 + t2) + b2 * (t0 + t1),
        b0 * t1 * t2 + b1 * t0 * t2 + b2 * t0 * t1,
    )
    d2, d1, d0 = t0 + t1 + t2, t0 * t1 + t0 * t2 + t1 * t2, t0 * t1 * t2
    for i in range(_aligned(first), stop, lanes):
        energy = _energy(work, band + i, offsets, neighbours, 2.0**-10)
        square = energy * energy
        q = square * square
        share = muladd(muladd(q, n2, n1), q, n0) / muladd(muladd(q + d2, q, d1), q, d0)
        store(work, out + i, load(work, band + i, lanes) * share)


@inline
def _kept_slot(bands: int, axes: Array, level: int, band: int) -> int:
    """Where a level's shrunk band goes. Those with one high-pass axis wait for the way back up; others take a spent slot."""
    return band - 1 if band & (band - 1) else int(bands + axes[:level].sum() + (band >> 1))


@helper
def _remove(work: Array, bank: Bank, mixes: Array, starts: Array) -> None:
    """Replace the tile in slot 0 by what is to be removed from it."""
    slot, size, first, stop = slot_geometry(bank.tile, bank.halo)
    levels, bands, span, row = len(bank.axes), 1 << bank.axes[0], bank.taps.shape[1] - 1, 0
    for level in range(levels):
        axes, steps, needed = bank.axes[level], bank.steps[level], first - bank.reach[level]
        _analyse(work, bank.taps, steps, axes, slot, size - bank.reach[level], starts)
        for band in range(1, 1 << axes):
            out = _kept_slot(bands, bank.axes, level, band) * slot
            _shrink(
                work,
                band * slot,
                out,
                needed,
                stop,
                bank.offsets[level],
                bank.neighbours[level],
                bank.knees,
                mixes[row],
            )
            row += 1
        for axis in range(axes - 1, 0, -1):
            needed += span * steps[axis]
            for band in range(1, 1 << axis):
                low, high = (
                    _kept_slot(bands, bank.axes, level, band),
                    _kept_slot(bands, bank.axes, level, band + (1 << axis)),
                )
                _synthesise(work, bank.halves, steps[axis], low * slot, high * slot, low * slot, needed, stop, starts)
    low, needed = -1, first - bank.reach[-1]
    for level in range(levels - 1, -1, -1):
        for axis in range(bank.axes[level] - 1, -1, -1):
            needed += span * bank.steps[level, axis]
            high = _kept_slot(bands, bank.axes, level, 1 << axis) * slot
            _synthesise(work, bank.halves, bank.steps[level, axis], low, high, 0, needed, stop, starts)
            low = 0


@helper
def _subtract_noise(
    values: Array, corner: Corner, sigma: float, bank: Bank, mixes: Array, work: Array, out: Array
) -> None:
    lanes, starts = lanes_in(values, STRIP), np.empty(bank.taps.size, np.int64)
    tile, (m0, m1, m2) = bank.tile, out.shape
    for i0 in range(0, m0, tile[0]):
        for j0 in range(0, m1, tile[1]):
            for k0 in range(0, m2, tile[2]):
                here = corner[0] + i0, corner[1] + j0, corner[2] + k0
                _gather(values, here, tile, bank.halo, _typical(values, here), 1 / sigma, LOUDEST, work)
                _remove(work, bank, mixes, starts)
                length = min(tile[2], m2 - k0)
                for i in range(min(tile[0], m0 - i0)):
                    for j in range(min(tile[1], m1 - j0)):
                        line, at = _line(tile, bank.halo, i, j), ((i0 + i) * m1 + j0 + j) * m2 + k0
                        for k in range(0, length, lanes):
                            estimate = load_some(out, at + k, lanes, length - k) - load(work, line + k, lanes) * sigma
                            store_some(out, at + k, estimate, length - k)


@kernel
def subtract_noise(
    values: Array, corner: Corner, sigma: Array, bank: Bank, mixes: Array, work: Array, out: Array
) -> None:
    """For each of a stack, subtract from `out` what its `mixes` remove from the box of that shape at `corner`."""
    for row in range(len(values)):
        if sigma[row]:
            _subtract_noise(values[row], corner, sigma[row], bank, mixes[row], work, out[row])


@helper
def _crop(work: Array, start: int, tile: Array, halo: Array, live: Array, out: Array, at: int) -> None:
    """Copy a core of the shape of `live`, times `live`, to out[at:]."""
    lanes, (m0, m1, m2) = lanes_in(work, STRIP), live.shape
    for i in range(m0):
        for j in range(m1):
            line, done = start + _line(tile, halo, i, j), (i * m1 + j) * m2
            for k in range(0, m2, lanes):
                weight = load_some(live, done + k, lanes, m2 - k)
                store_some(out, at + done + k, load(work, line + k, lanes) * weight, m2 - k)


@helper
def _gate_terms(work: Array, band: int, out: int, slot: int, first: int, stop: int, bank: Bank, level: int) -> None:
    """Put each gate's term in a slot from `out`, and its derivative along the coefficient's own noise in one after."""
    lanes, offsets, neighbours = lanes_in(work, STRIP), bank.offsets[level], bank.neighbours[level]
    correlation = bank.correlation[level, band]
    for i in range(_aligned(first), stop, lanes):
        at = band * slot + i
        w, energy = load(work, at, lanes), _energy(work, at, offsets, neighbours, 1.0)
        slope = load(work, at + offsets[0], lanes) * correlation[0]
        for m in range(1, neighbours):
            slope = muladd(load(work, at + offsets[m], lanes), correlation[m], slope)
        square = energy * energy
        pull = (w * slope) * (8.0 / neighbours) / energy
        for gate in range(GATES):
            shut = bank.knees[gate] / (square * square + bank.knees[gate])
            store(work, out + gate * slot + i, w * shut)
            store(work, out + (GATES + gate) * slot + i, shut - pull * shut * (1.0 - shut))


@helper
def _live_sum(work: Array, start: int, tile: Array, halo: Array, live: Array) -> float:
    lanes, (m0, m1, m2), result = lanes_in(work, STRIP), live.shape, 0.0
    for i in range(m0):
        for j in range(m1):
            line, done = start + _line(tile, halo, i, j), (i * m1 + j) * m2
            terms = load_some(work, line, lanes, m2) * load_some(live, done, lanes, m2)
            for k in range(lanes, m2, lanes):
                terms = muladd(
                    load_some(work, line + k, lanes, m2 - k), load_some(live, done + k, lanes, m2 - k), terms
                )
            result += total(terms)
    return result


@helper
def _expand_terms(
    values: Array,
    corner: Corner,
    live: Array,
    sigma: float,
    bank: Bank,
    work: Array,
    terms: Array,
    slopes: Array,
    row: int,
) -> int:
    """Write what each gate of each band would remove from the live samples of a tile to `terms`, from `row` on.

    `slopes` gets the sum of each one's derivative over the coefficients whose filters are centred on live samples.
    """
    slot, size, first, stop = slot_geometry(bank.tile, bank.halo)
    starts, out, span = np.empty(bank.taps.size, np.int64), (1 << bank.axes[0]) * slot, bank.taps.shape[1] - 1
    _gather(values, corner, bank.tile, bank.halo, _typical(values, corner), 1 / sigma, LOUDEST, work)
    for level in range(len(bank.axes)):
        _analyse(work, bank.taps, bank.steps[level], bank.axes[level], slot, size - bank.reach[level], starts)
        for band in range(1, 1 << bank.axes[level]):
            _gate_terms(work, band, out, slot, first - bank.reach[level], stop, bank, level)
            for gate in range(GATES):
                slopes[row] = _live_sum(
                    work, out + (GATES + gate) * slot - bank.middles[level], bank.tile, bank.halo, live
                )
                term, needed = out + gate * slot, first - bank.reach[level]
                for back in range(level, -1, -1):
                    for axis in range(bank.axes[back]):
                        needed += span * bank.steps[back, axis]
                        low, high = (-1, term) if back == level and band >> axis & 1 else (term, -1)
                        _synthesise(work, bank.halves, bank.steps[back, axis], low, high, term, needed, stop, starts)
                _crop(work, term, bank.tile, bank.halo, live, terms, row * terms.shape[1])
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
    """For each of a stack of tiles, the Gram matrix and the slopes of the terms. The second bank is used if there is room."""
    for row in range(len(values)):
        if sigma[row]:
            done = 0
            for bank in banks:
                if done < len(terms):
                    done = _expand_terms(
                        values[row], corner, live[row], sigma[row], bank, work, terms, slopes[row], done
                    )
            gram(terms, live[row].size, products[row])


@kernel
def finest_bands(values: Array, corner: Corner, weights: Array, bank: Bank, work: Array, out: Array, at: int) -> None:
    """Write three figures for each sample of a stack of tiles, times its weight, to out[row, :, at:].

    They are the finest diagonal detail, the texture around it in the other details, and the low-pass band.
    """
    slot, size, first, stop = slot_geometry(bank.tile, bank.halo)
    lanes, bands, middle, starts = (
        lanes_in(values, STRIP),
        1 << bank.axes[0],
        bank.middles[0],
        np.empty(bank.taps.size, np.int64),
    )
    for row in range(len(values)):
        _gather(values[row], corner, bank.tile, bank.halo, values.dtype.type(0), 1.0, np.inf, work)
        _analyse(work, bank.taps, bank.steps[0], bank.axes[0], slot, size - bank.reach[0], starts)
        for i in range(first - middle, stop - middle, lanes):
            texture = load_some(work, i, lanes, 0)
            for band in range(1, bands - 1):
                for m in range(bank.neighbours[0]):
                    texture = texture + magnitude(load(work, band * slot + i + bank.offsets[0, m], lanes))
            store(work, bands * slot + i, texture)
        for figure, band in enumerate((bands - 1, bands, 0)):
            _crop(
                work,
                band * slot - middle,
                bank.tile,
                bank.halo,
                weights[row],
                out,
                (3 * row + figure) * out.shape[2] + at,
            )
