"""One level of the decimated transform with symmetric edges, or of its inverse, on a box of a stack.

The last `ndim` axes are transformed. Bands are numbered as their names sort in PyWavelets: aa, ad, da, dd. Along each
axis, both directions take *pairs* to pairs through two filters: even and odd samples to low-pass and high-pass
coefficients, or back. So they differ only in their taps, and in how a line is read and written.
"""

from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import helper, inline, kernel
from fastnmm._kernels.cpu.simd.operations import evens, interleave, lanes_in, load, load_some, store, store_some
from fastnmm._kernels.cpu.team import share
from fastnmm._kernels.cpu.wavelet.filters import STRIP, Corner
from fastnmm._kernels.formulas.gates import mirrored
from fastnmm._kernels.formulas.primitives import muladd
from fastnmm._kernels.formulas.thresholds import soft_threshold
from fastnmm._types import Array, Team

TILE = (1, 1, 4064), (1, 64, 249), (64, 32, 57)  # pairs, by the number of dimensions: they stay in the cache


class Level(NamedTuple):
    samples: Array  # (rows, any, depth, height, width), of which [:, 0] is used
    origin: tuple[int, ...]  # where they start in the whole signal
    bands: Array  # (rows, bands, depth, height, width)
    thresholds: Array  # (rows, bands) for the inverse, and otherwise empty
    taps: Array  # (2, length)
    ndim: int


@inline
def _filter(source: Array, starts: Array, taps: Array, out: Array, length: int) -> None:
    """Set out[side·length + i] = Σₜ taps[side, t]·source[starts[t] + i], for a length of whole strips."""
    lanes = lanes_in(source, STRIP)
    for i in range(0, length, lanes):
        x = load(source, starts[0] + i, lanes)
        first, second = x * taps[0, 0], x * taps[1, 0]
        for t in range(np.uint64(1), np.uint64(starts.size)):
            x = load(source, starts[t] + i, lanes)
            first, second = muladd(x, taps[0, t], first), muladd(x, taps[1, t], second)
        store(out, i, first)
        store(out, length + i, second)


@inline
def _read_samples(line: Array, first: int, out: Array, at: int, half: int) -> None:
    """Part the even and the odd samples from `first` on into two halves, which makes every later load whole."""
    lanes = lanes_in(line, STRIP)
    inside = min(max(-first // 2 + 1, 0), half)
    outside = max(min((line.size - first) // 2, half), inside)
    for side in range(2):
        for i in range(inside, outside, lanes // 2):
            place = first + 2 * i + side
            store_some(out, at + side * half + i, evens(load_some(line, place, lanes, line.size - place)), half - i)
        for begin, end in (0, inside), (outside, half):
            for i in range(begin, end):
                out[at + side * half + i] = line[mirrored(first + 2 * i + side, line.size)]


@inline
def _read_line(level: Level, row: int, plane: int, line: int, first: int, out: Array, at: int, half: int) -> None:
    """Write the two halves of a line from pair `first` on. Planes and lines are numbered with two to a pair."""
    samples, origin, bands, thresholds, taps, _ = level
    if not thresholds.size:
        lead = taps.shape[1] - 2  # samples before its own pair that a coefficient looks at
        plane = mirrored(plane - lead - origin[0], samples.shape[2])
        line = mirrored(line - lead - origin[1], samples.shape[3])
        _read_samples(samples[row, 0, plane, line], 2 * first - lead - origin[2], out, at, half)
        return
    lanes = lanes_in(bands, STRIP)
    for side in range(2):
        band = 4 * (plane % 2) + 2 * (line % 2) + side
        source = bands[row, band, plane // 2, line // 2]
        for i in range(0, half, lanes):
            coefficients = load_some(source, first + i, lanes, source.size - first - i)
            store(out, at + side * half + i, soft_threshold(coefficients, thresholds[row, band]))


@inline
def _write_line(level: Level, row: int, plane: int, line: int, first: int, count: int, pairs: Array) -> None:
    """Write the first `count` of the pairs, whose two sides fill half of that array each."""
    samples, origin, bands, thresholds, _, _ = level
    lanes = lanes_in(pairs, STRIP)
    half = pairs.size // 2
    if not thresholds.size:
        for side in range(2):
            target = bands[row, 4 * (plane % 2) + 2 * (line % 2) + side, plane // 2, line // 2]
            for i in range(0, count, lanes):
                store_some(target, first + i, load(pairs, side * half + i, lanes), count - i)
    elif plane - origin[0] < samples.shape[2] and line - origin[1] < samples.shape[3]:
        target = samples[row, 0, plane - origin[0], line - origin[1]]
        start = 2 * first - origin[2]
        for i in range(0, count, lanes):
            both = interleave(load(pairs, i, lanes), load(pairs, half + i, lanes))
            store_some(target, start + 2 * i, both, min(2 * count, target.size - start) - 2 * i)


@helper
def _transform_tile(job: tuple[Level, Array], number: int) -> None:
    """Filter across the planes of a tile, which pass through a ring; then across the lines of each; then along them."""
    level, tiles = job
    row, (plane0, line0, first, depth, height, width) = number // len(tiles), tiles[number % len(tiles)]
    taps, dtype = level.taps, level.taps.dtype
    lanes = lanes_in(taps, STRIP)
    length = taps.shape[1]
    half = -(-(width + length // 2 - 1) // lanes) * lanes
    line_count = 2 * height + length - 2 if level.ndim >= 2 else 1
    ring_count = length if level.ndim == 3 else 1
    plane_size = line_count * 2 * half

    starts = np.empty(length, np.int64)
    ring = np.empty(ring_count * plane_size + length, dtype)
    planes = np.empty(2 * plane_size, dtype) if level.ndim == 3 else ring
    lines = np.zeros(4 * half + length, dtype) if level.ndim >= 2 else ring
    pairs = np.empty(2 * half, dtype)
    for i in range(depth):
        for plane in range(2 * i + length - 2 if i else 0, 2 * i + ring_count):
            for line in range(line_count):
                at = plane % ring_count * plane_size + line * 2 * half
                _read_line(level, row, 2 * plane0 + plane, 2 * line0 + line, first, ring, at, half)
        if level.ndim == 3:
            for t in range(length):
                starts[t] = (2 * i + t) % length * plane_size
            _filter(ring, starts, taps, planes, plane_size)

        for plane in range(1 + (level.ndim == 3)):
            for j in range(height):
                if level.ndim >= 2:
                    for t in range(length):
                        starts[t] = plane * plane_size + (2 * j + t) * 2 * half
                    _filter(planes, starts, taps, lines, 2 * half)
                for line in range(1 + (level.ndim >= 2)):
                    for t in range(length):
                        starts[t] = (2 * line + t % 2) * half + t // 2
                    _filter(lines, starts, taps, pairs, half)
                    _write_line(level, row, 2 * (plane0 + i) + plane, 2 * (line0 + j) + line, first, width, pairs)


@kernel
def transform(level: Level, corner: Corner, size: Corner, team: Team) -> None:
    """Make the coefficients of a box of samples with an even corner; or make that box, if there are thresholds.

    The coefficients of a box need a filter's length of samples around it.
    """
    extra = 0 if level.thresholds.size else level.taps.shape[1] // 2 - 1  # pairs that the edges add
    tile = TILE[level.ndim - 1]
    cuts = []
    for axis in range(3):
        start = corner[axis] // 2 + extra if corner[axis] else 0
        stop = min((corner[axis] + size[axis] + 1) // 2 + extra, level.bands.shape[2 + axis])
        cuts.append([(at, min(tile[axis], stop - at)) for at in range(start, stop, tile[axis])])
    tiles = np.array([(z, y, x, d, h, w) for z, d in cuts[0] for y, h in cuts[1] for x, w in cuts[2]])
    share(team, len(level.bands) * len(tiles), _transform_tile, (level, tiles))
