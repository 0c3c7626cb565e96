"""The undecimated transform of one tile.

A tile and its halo lie flat in a slot of a workspace, and filters run straight across the ends of its rows: what they
spoil there never reaches the core. Filters look forward, and their adjoints back.
"""

from typing import NamedTuple

from fastnmm._kernels.compiler import Array, helper, inline
from fastnmm._kernels.simd.operations import lanes_in, load, load_some, maximum, minimum, store, store_some
from fastnmm._kernels.wavelet.filters import STRIP, Corner, merge, mirrored, split

SLACK = 64  # spare elements around each slot, for loops that overshoot
ALIGNMENT = 16


class Bank(NamedTuple):
    """One wavelet's transform on tiles of one shape. Band b is high-pass along its k-th axis if bit k is set."""

    taps: Array  # (2, taps): low-pass and high-pass, of unit norm
    halves: Array  # the same, flat and halved, for the way back
    tile: Array  # (3,): the shape of the core
    halo: Array  # (3,)
    axes: Array  # (levels,): how many axes a level splits
    steps: Array  # (levels, 3): the flat distance between taps along each of them
    reach: Array  # (levels,): the flat length of the filters down to a level
    middles: Array  # (levels,): from a coefficient to the sample that its filter is centred on
    neighbours: Array  # (levels,): how many coefficients are in a neighbourhood
    offsets: Array  # (levels, neighbours): where they are
    correlation: Array  # (levels, bands, neighbours): of their noise with the centre's


@inline
def line_start(index: int) -> int:
    """Rounded down to a cache line. Loops start there, since loads and stores that straddle two are much slower."""
    return index & -ALIGNMENT


@inline
def tile_dims(tile: Array, halo: Array) -> tuple[int, int, int]:
    return tile[0] + 2 * halo[0], tile[1] + 2 * halo[1], line_start(tile[2] + 2 * halo[2] + ALIGNMENT - 1)


@inline
def padded_length(size: int) -> int:
    """At least SLACK more, and an odd number of cache lines, so that successive rows do not share cache sets."""
    return line_start(size + SLACK + ALIGNMENT) | ALIGNMENT


@inline
def slot_geometry(tile: Array, halo: Array) -> tuple[int, int, int, int]:
    """The length of a slot, the size of what it holds, and the flat range of the core."""
    n0, n1, n2 = tile_dims(tile, halo)
    size, first = n0 * n1 * n2, (halo[0] * n1 + halo[1]) * n2 + halo[2]
    return padded_length(size), size, first, size - first


@inline
def core_line(tile: Array, halo: Array, i: int, j: int) -> int:
    """Where a line of the core starts."""
    _, n1, n2 = tile_dims(tile, halo)
    return int(((halo[0] + i) * n1 + halo[1] + j) * n2 + halo[2])


@helper
def gather(values: Array, corner: Corner, bank: Bank, centre: float, scale: float, limit: float, work: Array) -> None:
    """Fill slot 0 with (values − centre)·scale, clipped to ±limit, for the tile whose core starts at `corner`."""
    lanes, length, halo = lanes_in(values, STRIP), values.shape[2], bank.halo
    n0, n1, n2 = tile_dims(bank.tile, halo)
    left = corner[2] - halo[2]
    first, stop = max(-left, 0), min(length - left, n2)
    for i in range(n0):
        plane = mirrored(corner[0] - halo[0] + i, values.shape[0]) * values.shape[1]
        for j in range(n1):
            source = (plane + mirrored(corner[1] - halo[1] + j, values.shape[1])) * length + left
            at = (i * n1 + j) * n2
            for k in range(first, stop, lanes):
                z = (load_some(values, source + k, lanes, length - left - k) - centre) * scale
                store(work, at + k, maximum(minimum(z, limit), -limit))
            for k in range(first):
                work[at + k] = work[at + mirrored(left + k, length) - left]
            for k in range(stop, n2):
                work[at + k] = work[at + max(mirrored(left + k, length) - left, first)]


@helper
def analyse(work: Array, bank: Bank, level: int, starts: Array) -> None:
    """Split slot 0 along each axis of a level, leaving band b in slot b."""
    slot, size, _, _ = slot_geometry(bank.tile, bank.halo)
    taps, wanted = bank.taps.shape[1], size - (bank.reach[level - 1] if level else 0)
    for axis in range(bank.axes[level]):
        step = bank.steps[level, axis]
        wanted -= (taps - 1) * step
        for band in range(1 << axis):
            for t in range(taps):
                starts[t] = band * slot + t * step
            split(work, starts, bank.taps, work, band * slot, (band + (1 << axis)) * slot, wanted)


@helper
def synthesise(work: Array, bank: Bank, step: int, low: int, high: int, out: int, first: int, starts: Array) -> int:
    """Undo a split of two slots that are valid from `first` on, and return where the result is valid from.

    `low` or `high` is −1 if that band is zero.
    """
    slot, _, _, stop = slot_geometry(bank.tile, bank.halo)
    taps, count = bank.taps.shape[1], 0
    first += (taps - 1) * step
    start = line_start(first)
    for band in low, high:
        for t in range(taps if band >= 0 else 0):
            starts[count] = band * slot + start - t * step
            count += 1
    merge(work, starts, bank.halves[taps if low < 0 else 0 :], count, work, out * slot + start, stop - start)
    return int(first)


@helper
def crop(work: Array, start: int, bank: Bank, weights: Array, out: Array, at: int) -> None:
    """Copy the core of the tile at work[start:], times `weights` of its shape, to out[at:]."""
    lanes, (m0, m1, m2) = lanes_in(work, STRIP), weights.shape
    for i in range(m0):
        for j in range(m1):
            line, done = start + core_line(bank.tile, bank.halo, i, j), (i * m1 + j) * m2
            for k in range(0, m2, lanes):
                weight = load_some(weights, done + k, lanes, m2 - k)
                store_some(out, at + done + k, load(work, line + k, lanes) * weight, m2 - k)
