"""One level of the decimated transform with symmetric edges, on a box of 3-D arrays.

Axes are taken in turn, plane by plane and line by line, so nothing large is held between them. The last `ndim` axes are
transformed. Bands are numbered as their names sort in PyWavelets: aa, ad, da, dd.
"""

import numpy as np

from fastnmm._kernels.compiler import Array, helper, inline, kernel
from fastnmm._kernels.simd.operations import (
    copysign,
    evens,
    interleave,
    lanes_in,
    load,
    load_some,
    magnitude,
    maximum,
    store,
    store_some,
)
from fastnmm._kernels.wavelet.filters import STRIP, Corner, merge, mirrored, split

SLACK = 128  # spare elements after each line, for loops that overshoot


@inline
def _copy(source: Array, start: int, out: Array, at: int, length: int) -> None:
    lanes = lanes_in(source, STRIP)
    for i in range(0, length, lanes):
        store_some(out, at + i, load_some(source, start + i, lanes, length - i), length - i)


@helper
def _split_across(
    source: Array,
    base: int,
    stride: int,
    count: int,
    first: int,
    taps: Array,
    starts: Array,
    out: Array,
    low: int,
    high: int,
    length: int,
) -> None:
    """Filter across `count` lines or planes that lie `stride` apart, from number `first` on."""
    for t in range(taps.shape[1]):
        starts[t] = base + mirrored(first + t, count) * stride
    split(source, starts, taps, out, low, high, length)


@helper
def _split_along(
    lines: Array,
    start: int,
    length: int,
    first: int,
    taps: Array,
    starts: Array,
    phases: Array,
    out: Array,
    low: int,
    high: int,
    count: int,
) -> None:
    """Filter a line from sample `first` on. Its even and odd samples are parted first, which makes every load whole."""
    lanes, pairs, odd = lanes_in(lines, STRIP), count + taps.shape[1] // 2 - 1, phases.size // 2
    inner = min(max(-first // 2 + 1, 0), pairs)
    outer = max(min((length - first) // 2, pairs), inner)
    for i in range(inner, outer, lanes // 2):
        at, rest = start + first + 2 * i, length - first - 2 * i
        store(phases, i, evens(load_some(lines, at, lanes, rest)))
        store(phases, odd + i, evens(load_some(lines, at + 1, lanes, rest - 1)))
    for begin, end in (0, inner), (outer, pairs):
        for i in range(begin, end):
            phases[i] = lines[start + mirrored(first + 2 * i, length)]
            phases[odd + i] = lines[start + mirrored(first + 2 * i + 1, length)]
    for t in range(taps.shape[1]):
        starts[t] = t % 2 * odd + t // 2
    split(phases, starts, taps, out, low, high, count)


@helper
def _analyse(values: Array, origin: Corner, taps: Array, ndim: int, corner: Corner, box: Corner, bands: Array) -> None:
    (n0, n1, n2), (_, m0, m1, m2) = values.shape, bands.shape
    lead, band_size = taps.shape[1] - 2, m0 * m1 * m2
    first = 2 * corner[0] - lead - origin[0], 2 * corner[1] - lead - origin[1], 2 * corner[2] - lead - origin[2]
    starts, source = np.empty(taps.shape[1], np.int64), values.reshape(-1)
    planes = np.empty(2 * n1 * n2, values.dtype) if ndim == 3 else source
    lines = np.empty(2 * n2, values.dtype) if ndim >= 2 else source
    phases = np.empty(2 * (box[2] + taps.shape[1] + SLACK), values.dtype)
    for i in range(box[0]):
        if ndim == 3:
            _split_across(source, 0, n1 * n2, n0, first[0] + 2 * i, taps, starts, planes, 0, n1 * n2, n1 * n2)
        for plane in range(1 + (ndim == 3)):
            for j in range(box[1]):
                if ndim >= 2:
                    _split_across(planes, plane * n1 * n2, n2, n1, first[1] + 2 * j, taps, starts, lines, 0, n2, n2)
                for line in range(1 + (ndim >= 2)):
                    low = (4 * plane + 2 * line) * band_size + ((corner[0] + i) * m1 + corner[1] + j) * m2 + corner[2]
                    _split_along(
                        lines, line * n2, n2, first[2], taps, starts, phases, bands, low, low + band_size, box[2]
                    )


@helper
def _merge_along(
    bands: Array,
    low: int,
    high: int,
    cuts: Array,
    taps: Array,
    starts: Array,
    scratch: Array,
    out: Array,
    at: int,
    length: int,
) -> None:
    """Soft-threshold two lines of coefficients at `cuts`, and make `length` samples from them."""
    lanes, half, part = lanes_in(bands, STRIP), taps.shape[1] // 2, scratch.size // 4
    pairs = (length + 1) // 2
    for side, start in enumerate((low, high)):
        for i in range(0, pairs + half - 1, lanes):
            w = load_some(bands, start + i, lanes, pairs + half - 1 - i)
            store(scratch, side * part + i, copysign(maximum(magnitude(w) - cuts[side], 0.0), w))
        for t in range(half):
            starts[side * half + t] = side * part + t
    for phase in range(2):
        merge(scratch, starts, taps[phase], 2 * half, scratch, (2 + phase) * part, pairs)
    for i in range(0, pairs, lanes):
        store(out, at + 2 * i, interleave(load(scratch, 2 * part + i, lanes), load(scratch, 3 * part + i, lanes)))


@helper
def _merge_across(
    source: Array,
    side_stride: int,
    stride: int,
    index: int,
    taps: Array,
    starts: Array,
    out: Array,
    at: int,
    length: int,
) -> None:
    """Make line or plane number `index` from rings that hold the latest of the low-pass and of the high-pass ones."""
    half = taps.shape[1] // 2
    for t in range(2 * half):
        starts[t] = t // half * side_stride + (index // 2 + t % half) % half * stride
    merge(source, starts, taps[index % 2], 2 * half, out, at, length)


@helper
def _synthesise(
    bands: Array, cuts: Array, taps: Array, ndim: int, corner: Corner, box: Corner, out: Array, origin: Corner
) -> None:
    (_, m0, m1, m2), (_, n1, n2), half = bands.shape, out.shape, taps.shape[1] // 2
    band_size, width = m0 * m1 * m2, box[2] + SLACK
    plane_size, starts = box[1] * width, np.empty(2 * half, np.int64)
    scratch = np.zeros(4 * (width // 2 + half + SLACK), bands.dtype)
    line = np.empty(plane_size if ndim == 3 else width, bands.dtype)
    lines = np.zeros(2 * half * width if ndim >= 2 else 0, bands.dtype)
    planes = np.zeros(2 * half * plane_size if ndim == 3 else 0, bands.dtype)
    first = corner[0] // 2, corner[1] // 2, corner[2] // 2
    target = ((corner[0] - origin[0]) * n1 + corner[1] - origin[1]) * n2 + corner[2] - origin[2]
    for i in range((box[0] + 1) // 2 + half - 1 if ndim == 3 else 1):
        for plane in range(1 + (ndim == 3)):
            for j in range((box[1] + 1) // 2 + half - 1 if ndim >= 2 else 1):
                for side in range(1 + (ndim >= 2)):
                    band = 4 * plane + 2 * side
                    low = band * band_size + ((first[0] + i) * m1 + first[1] + j) * m2 + first[2]
                    ring, at = (lines, (side * half + j % half) * width) if ndim >= 2 else (line, 0)
                    _merge_along(bands, low, low + band_size, cuts[band:], taps, starts, scratch, ring, at, box[2])
                if ndim == 1:
                    _copy(line, 0, out, target, box[2])
                    return
                for row in range(max(2 * (j + 1 - half), 0), min(2 * (j + 2 - half), box[1])):
                    in_planes = (plane * half + i % half) * plane_size + row * width
                    ring, at = (planes, in_planes) if ndim == 3 else (line, 0)
                    _merge_across(lines, half * width, width, row, taps, starts, ring, at, box[2])
                    if ndim == 2:
                        _copy(line, 0, out, target + row * n2, box[2])
        for sheet in range(max(2 * (i + 1 - half), 0), min(2 * (i + 2 - half), box[0]) if ndim == 3 else 0):
            _merge_across(planes, half * plane_size, plane_size, sheet, taps, starts, line, 0, plane_size - SLACK)
            for row in range(box[1]):
                _copy(line, row * width, out, target + (sheet * n1 + row) * n2, box[2])


@kernel
def analyse(values: Array, origin: Corner, taps: Array, ndim: int, corner: Corner, box: Corner, bands: Array) -> None:
    """For each of a stack, write a box of each band from values[row, 0], which starts at `origin` of the whole."""
    for row in range(len(bands)):
        _analyse(values[row, 0], origin, taps, ndim, corner, box, bands[row])


@kernel
def synthesise(
    bands: Array, cuts: Array, taps: Array, ndim: int, corner: Corner, box: Corner, out: Array, origin: Corner
) -> None:
    """For each of a stack, write a box with an even corner to out[row, 0], from bands soft-thresholded at `cuts`.

    `out` starts at `origin` of the whole. taps[p] makes the samples of parity p, from the low-pass coefficients and
    then the high-pass ones.
    """
    for row in range(len(bands)):
        _synthesise(bands[row], cuts[row], taps, ndim, corner, box, out[row, 0], origin)
