"""One level of the decimated transform with symmetric edges, on a box of 3-D arrays.

Axes are taken in turn, plane by plane and line by line, so nothing large is held between them. The last `ndim` axes are
transformed. Bands are numbered as their names sort in PyWavelets: aa, ad, da, dd. A *side* is 0 for the low-pass half
of a split and 1 for the high-pass half.
"""

from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import helper, inline, kernel
from fastnmm._kernels.cpu.simd.operations import evens, interleave, lanes_in, load, load_some, store, store_some
from fastnmm._kernels.cpu.wavelet.filters import STRIP, Corner
from fastnmm._kernels.formulas.gates import mirrored
from fastnmm._kernels.formulas.primitives import muladd
from fastnmm._kernels.formulas.thresholds import soft_threshold
from fastnmm._types import Array

SLACK = 128  # spare elements after each line, for loops that overshoot


class Halves(NamedTuple):
    """Where the low-pass and the high-pass coefficients of a split start in a flat array, and how many each has."""

    low: int
    high: int
    length: int


@inline
def _copy(source: Array, start: int, out: Array, at: int, length: int) -> None:
    lanes = lanes_in(source, STRIP)
    for i in range(0, length, lanes):
        store_some(out, at + i, load_some(source, start + i, lanes, length - i), length - i)


@helper
def _split(source: Array, starts: Array, taps: Array, out: Array, halves: Halves) -> None:
    """Set out[low + i] = Σₜ taps[0, t]·source[starts[t] + i], and out[high + i] likewise with taps[1]."""
    lanes = lanes_in(source, STRIP)
    rest = halves.length % lanes
    whole = halves.length - rest
    for i in range(0, whole, lanes):
        x = load(source, starts[0] + i, lanes)
        smooth, detail = x * taps[0, 0], x * taps[1, 0]
        for t in range(1, taps.shape[1]):
            x = load(source, starts[t] + i, lanes)
            smooth, detail = muladd(x, taps[0, t], smooth), muladd(x, taps[1, t], detail)
        store(out, halves.high + i, detail)
        store(out, halves.low + i, smooth)
    if rest:
        x = load_some(source, starts[0] + whole, lanes, rest)
        smooth, detail = x * taps[0, 0], x * taps[1, 0]
        for t in range(1, taps.shape[1]):
            x = load_some(source, starts[t] + whole, lanes, rest)
            smooth, detail = muladd(x, taps[0, t], smooth), muladd(x, taps[1, t], detail)
        store_some(out, halves.high + whole, detail, rest)
        store_some(out, halves.low + whole, smooth, rest)


@inline
def _set_starts_across(base: int, stride: int, count: int, first: int, starts: Array) -> None:
    """Set the `starts` of a filter across `count` lines or planes that lie `stride` apart, from number `first` on."""
    for t in range(starts.size):
        starts[t] = base + mirrored(first + t, count) * stride


@helper
def _set_starts_along(
    lines: Array, start: int, length: int, first: int, count: int, phases: Array, starts: Array
) -> None:
    """Set the `starts` of a filter for `count` coefficients along a line, from sample `first` on.

    The line's even and odd samples are parted into the two halves of `phases`, which makes every load whole.
    """
    lanes = lanes_in(lines, STRIP)
    pairs = count + starts.size // 2 - 1
    odd = phases.size // 2
    inside = min(max(-first // 2 + 1, 0), pairs)
    outside = max(min((length - first) // 2, pairs), inside)
    for i in range(inside, outside, lanes // 2):
        at = start + first + 2 * i
        rest = length - first - 2 * i
        store(phases, i, evens(load_some(lines, at, lanes, rest)))
        store(phases, odd + i, evens(load_some(lines, at + 1, lanes, rest - 1)))
    for begin, end in (0, inside), (outside, pairs):
        for i in range(begin, end):
            phases[i] = lines[start + mirrored(first + 2 * i, length)]
            phases[odd + i] = lines[start + mirrored(first + 2 * i + 1, length)]
    for t in range(starts.size):
        starts[t] = t % 2 * odd + t // 2


@helper
def _analyse(values: Array, origin: Corner, taps: Array, ndim: int, corner: Corner, box: Corner, bands: Array) -> None:
    depth, height, width = values.shape
    _, band_depth, band_height, band_width = bands.shape
    plane_size = height * width
    band_size = band_depth * band_height * band_width
    lead = taps.shape[1] - 2  # samples before its own pair that a coefficient looks at
    first = 2 * corner[0] - lead - origin[0], 2 * corner[1] - lead - origin[1], 2 * corner[2] - lead - origin[2]

    source = values.reshape(-1)
    starts = np.empty(taps.shape[1], np.int64)
    planes = np.empty(2 * plane_size, values.dtype) if ndim == 3 else source
    lines = np.empty(2 * width, values.dtype) if ndim >= 2 else source
    phases = np.empty(2 * (box[2] + taps.shape[1] + SLACK), values.dtype)

    for i in range(box[0]):
        if ndim == 3:
            _set_starts_across(0, plane_size, depth, first[0] + 2 * i, starts)
            _split(source, starts, taps, planes, Halves(0, plane_size, plane_size))
        for plane_side in range(1 + (ndim == 3)):
            for j in range(box[1]):
                if ndim >= 2:
                    _set_starts_across(plane_side * plane_size, width, height, first[1] + 2 * j, starts)
                    _split(planes, starts, taps, lines, Halves(0, width, width))
                place = ((corner[0] + i) * band_height + corner[1] + j) * band_width + corner[2]
                for line_side in range(1 + (ndim >= 2)):
                    low = (4 * plane_side + 2 * line_side) * band_size + place
                    _set_starts_along(lines, line_side * width, width, first[2], box[2], phases, starts)
                    _split(phases, starts, taps, bands, Halves(low, low + band_size, box[2]))


@helper
def _merge(source: Array, starts: Array, taps: Array, out: Array, at: int, length: int) -> None:
    """Set out[at + i] = Σₜ taps[t]·source[starts[t] + i]. It reads and writes up to a strip further."""
    lanes = lanes_in(source, STRIP)
    for i in range(0, length, lanes):
        value = load(source, starts[0] + i, lanes) * taps[0]
        for t in range(1, starts.size):
            value = muladd(load(source, starts[t] + i, lanes), taps[t], value)
        store(out, at + i, value)


@helper
def _merge_along(
    bands: Array, halves: Halves, thresholds: Array, taps: Array, starts: Array, scratch: Array, out: Array, at: int
) -> None:
    """Soft-threshold two lines of coefficients, and make as many pairs of samples as their `length`.

    The quarters of `scratch` hold the two lines, and then the even and the odd samples.
    """
    lanes = lanes_in(bands, STRIP)
    span = taps.shape[1] // 2  # coefficients of each side that a sample is made from
    quarter = scratch.size // 4
    needed = halves.length + span - 1
    for side, start in enumerate((halves.low, halves.high)):
        for i in range(0, needed, lanes):
            w = load_some(bands, start + i, lanes, needed - i)
            store(scratch, side * quarter + i, soft_threshold(w, thresholds[side]))
        for t in range(span):
            starts[side * span + t] = side * quarter + t

    for parity in range(2):
        _merge(scratch, starts, taps[parity], scratch, (2 + parity) * quarter, halves.length)
    for i in range(0, halves.length, lanes):
        even = load(scratch, 2 * quarter + i, lanes)
        odd = load(scratch, 3 * quarter + i, lanes)
        store(out, at + 2 * i, interleave(even, odd))


@inline
def _set_starts_in_rings(stride: int, number: int, starts: Array) -> None:
    """Set the `starts` that make a numbered line or plane from two rings, which hold the latest of each side."""
    span = starts.size // 2
    for t in range(starts.size):
        starts[t] = (t // span * span + (number // 2 + t % span) % span) * stride


@helper
def _synthesise(
    bands: Array, thresholds: Array, taps: Array, ndim: int, corner: Corner, box: Corner, out: Array, origin: Corner
) -> None:
    _, band_depth, band_height, band_width = bands.shape
    _, height, width = out.shape
    band_size = band_depth * band_height * band_width
    span = taps.shape[1] // 2
    line_size = box[2] + SLACK
    plane_size = box[1] * line_size
    first = corner[0] // 2, corner[1] // 2, corner[2] // 2
    target = ((corner[0] - origin[0]) * height + corner[1] - origin[1]) * width + corner[2] - origin[2]

    starts = np.empty(2 * span, np.int64)
    scratch = np.zeros(4 * (line_size // 2 + span + SLACK), bands.dtype)
    finished = np.empty(plane_size if ndim == 3 else line_size, bands.dtype)
    lines = np.zeros(2 * span * line_size if ndim >= 2 else 0, bands.dtype)
    planes = np.zeros(2 * span * plane_size if ndim == 3 else 0, bands.dtype)

    for i in range((box[0] + 1) // 2 + span - 1 if ndim == 3 else 1):
        for plane_side in range(1 + (ndim == 3)):
            for j in range((box[1] + 1) // 2 + span - 1 if ndim >= 2 else 1):
                place = ((first[0] + i) * band_height + first[1] + j) * band_width + first[2]
                for line_side in range(1 + (ndim >= 2)):
                    band = 4 * plane_side + 2 * line_side
                    halves = Halves(band * band_size + place, (band + 1) * band_size + place, (box[2] + 1) // 2)
                    ring, at = (lines, (line_side * span + j % span) * line_size) if ndim >= 2 else (finished, 0)
                    _merge_along(bands, halves, thresholds[band:], taps, starts, scratch, ring, at)
                if ndim == 1:
                    _copy(finished, 0, out, target, box[2])
                    return

                # Each line of coefficients completes two lines of samples, once the ring is full.
                for line in range(max(2 * (j + 1 - span), 0), min(2 * (j + 2 - span), box[1])):
                    in_planes = (plane_side * span + i % span) * plane_size + line * line_size
                    ring, at = (planes, in_planes) if ndim == 3 else (finished, 0)
                    _set_starts_in_rings(line_size, line, starts)
                    _merge(lines, starts, taps[line % 2], ring, at, box[2])
                    if ndim == 2:
                        _copy(finished, 0, out, target + line * width, box[2])

        for plane in range(max(2 * (i + 1 - span), 0), min(2 * (i + 2 - span), box[0]) if ndim == 3 else 0):
            _set_starts_in_rings(plane_size, plane, starts)
            _merge(planes, starts, taps[plane % 2], finished, 0, plane_size - SLACK)
            for line in range(box[1]):
                _copy(finished, line * line_size, out, target + (plane * height + line) * width, box[2])


@kernel
def analyse(values: Array, origin: Corner, taps: Array, ndim: int, corner: Corner, box: Corner, bands: Array) -> None:
    """Write a box of each band of each row, from values[row, 0], which starts at `origin` of the whole."""
    for row in range(len(bands)):
        _analyse(values[row, 0], origin, taps, ndim, corner, box, bands[row])


@kernel
def synthesise(
    bands: Array, thresholds: Array, taps: Array, ndim: int, corner: Corner, box: Corner, out: Array, origin: Corner
) -> None:
    """Write a box with an even corner to out[row, 0], from soft-thresholded bands.

    `out` starts at `origin` of the whole. taps[p] makes the samples of parity p, from the low-pass coefficients and
    then the high-pass ones.
    """
    for row in range(len(bands)):
        _synthesise(bands[row], thresholds[row], taps, ndim, corner, box, out[row, 0], origin)
