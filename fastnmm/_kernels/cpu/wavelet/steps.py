"""The steps that every undecimated transform here is made of.

A tile lies flat in a *slot* of a workspace, so a filter along any axis is a sum of shifted copies. A step fills a box
of one slot from others. Python plans the steps (`_denoise/transforms/placement.py`), which leaves little to compile.
Loops run past the end of a line by up to a strip: what they write there is never used.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastnmm._kernels.compiler import leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operations import lanes_in, load, load_some, store
from fastnmm._kernels.cpu.wavelet.filters import STRIP, Corner
from fastnmm._kernels.formulas.gates import LOUDEST, mirrored
from fastnmm._kernels.formulas.primitives import maximum, minimum, muladd
from fastnmm._types import Array

Item = TypeVar("Item")
Four = tuple[Item, Item, Item, Item]

LINE = 64  # bytes in a cache line, and in the vectors of most steps
FEW_TAPS = 4  # a filter with so many keeps its weights in registers; shorter ones are padded to it
PROBES = 8  # along each axis of a tile, to find its offset

# The kinds of step. The variance of the noise is carried down the levels only for tiles in which it varies.
READ_SAMPLES, READ_VARIANCE, FILTER, FILTER_VARIANCE, SQUARES, GATE = range(6)

STEP = np.dtype(
    [
        ("kind", np.int64),
        ("planes", np.int64),  # the box to fill
        ("lines", np.int64),
        ("length", np.int64),
        ("source_line", np.int64),  # from one of its lines to the next, in what it reads
        ("target", np.int64),  # where it starts in the workspace
        ("target_plane", np.int64),  # its strides
        ("target_line", np.int64),
        ("first_tap", np.int64),  # in `Program.offsets` and `Program.weights`
        ("taps", np.int64),
        ("band", np.int64),  # the rest is for a gate, whose first tap is its own coefficient
        ("neighbours", np.int64),  # whose squares it adds up
        ("variance", np.int64),  # where the g of its coefficients starts
        ("live", np.int64),  # where the samples that they are centred on start, within a slot
    ]
)


class Program(NamedTuple):
    """Steps for tiles of one shape."""

    steps: Array
    offsets: Array  # for each tap, where it starts in the workspace
    weights: Array
    tile: Corner
    lead: Corner  # how far before a tile the box that is read starts
    plane: int  # the strides of a slot
    line: int
    slot: int
    result: int  # where what the steps have made starts


@leaf_helper
def shared_offset(values: Array, corner: Corner, tile: Corner) -> float:
    """Return an offset that a lattice of a tile's samples shares. Taking it away gains digits, and can lose none."""
    low = high = values[corner]
    for i in range(corner[0], min(corner[0] + tile[0], values.shape[0]), 1 + tile[0] // PROBES):
        for j in range(corner[1], min(corner[1] + tile[1], values.shape[1]), 1 + tile[1] // PROBES):
            for k in range(corner[2], min(corner[2] + tile[2], values.shape[2]), 1 + tile[2] // PROBES):
                low = values[i, j, k] if values[i, j, k] < low else low
                high = values[i, j, k] if values[i, j, k] > high else high
    return float(low if low > 0 else high if high < 0 else 0.0)


@leaf_helper
def read(values: Array, first: Corner, offset: float, scale: float, step: Array, work: Array) -> None:
    """Fill a box with (values − offset)·scale, from the sample `first` on, with mirrored edges."""
    lanes = lanes_in(work, LINE)
    depth, height, width = values.shape
    left = first[2]
    inside = max(-left, 0)
    length = int(step["length"])
    outside = min(width - left, length)
    # A last tile may reach so far beyond the edge that it holds nothing to mirror there. That part is never used.
    beyond = length - outside if left <= 0 else min(length - outside, outside)
    stride = step["target_line"]
    for i in range(step["planes"]):
        plane = mirrored(first[0] + i, depth) * height
        start = step["target"] + i * step["target_plane"]
        for j in range(step["lines"]):
            source = (plane + mirrored(first[1] + j, height)) * width + left
            for k in range(inside, outside, lanes):
                scaled = (load_some(values, source + k, lanes, width - left - k) - offset) * scale
                store(work, start + j * stride + k, maximum(minimum(scaled, LOUDEST), -LOUDEST))
        for j in range(step["lines"]):
            line = start + j * stride
            _mirror(work, line + inside - 1, -1, inside, width)
            _mirror(work, line + outside, 1, beyond, width)


@leaf
def _mirror(work: Array, first: int, direction: int, count: int, width: int) -> None:
    """Fill `count` places from `first` on with the mirror image of the `width` before them, again and again."""
    while count > 0:
        for k in range(min(count, width)):
            work[np.uint64(first + direction * k)] = work[np.uint64(first - direction * (k + 1))]
        first += direction * width
        count -= width


@leaf
def _four_taps(work: Array, at: int, offsets: Four[int], weights: Four[float]) -> Any:
    lanes = lanes_in(work, LINE)
    value = muladd(load(work, at + offsets[1], lanes), weights[1], load(work, at + offsets[0], lanes) * weights[0])
    value = muladd(load(work, at + offsets[2], lanes), weights[2], value)
    return muladd(load(work, at + offsets[3], lanes), weights[3], value)


@leaf
def _four(array: Array, first: int) -> Four[Any]:
    return array[first], array[first + 1], array[first + 2], array[first + 3]


@leaf_helper
def add_taps(step: Array, offsets: Array, weights: Array, plane: int, work: Array) -> None:
    """Fill a box with a weighted sum of shifted copies. Filters of four and of eight taps keep them in registers."""
    first, taps, length = int(step["first_tap"]), int(step["taps"]), step["length"]
    second = first + FEW_TAPS * (taps == 2 * FEW_TAPS)
    offsets0, weights0 = _four(offsets, first), _four(weights, first)
    offsets1, weights1 = _four(offsets, second), _four(weights, second)
    lanes = lanes_in(work, LINE)
    strip = lanes_in(work, STRIP)
    for i in range(step["planes"]):
        for j in range(step["lines"]):
            source = i * plane + j * step["source_line"]
            target = step["target"] + i * step["target_plane"] + j * step["target_line"]
            k = 0
            while k < length and taps == FEW_TAPS:
                store(work, target + k, _four_taps(work, source + k, offsets0, weights0))
                k += lanes
            while k < length and taps == 2 * FEW_TAPS:
                early = _four_taps(work, source + k, offsets0, weights0)
                store(work, target + k, early + _four_taps(work, source + k, offsets1, weights1))
                k += lanes
            while k < length:
                total = load(work, source + k + offsets[first], strip) * weights[first]
                for tap in range(np.uint64(first + 1), np.uint64(first + taps)):
                    total = muladd(load(work, source + k + offsets[tap], strip), weights[tap], total)
                store(work, target + k, total)
                k += strip


@leaf_helper
def add_squares(step: Array, offsets: Array, plane: int, work: Array) -> None:
    """Fill a box with the sum of the squares of an odd number of shifted copies, at least three."""
    lanes = lanes_in(work, LINE)
    first = step["first_tap"]
    stop = first + step["taps"]
    o0, o1, o2 = offsets[first], offsets[first + 1], offsets[first + 2]
    target = step["target"]
    for i in range(step["planes"]):
        for j in range(step["lines"]):
            at = i * plane + j * step["source_line"]
            end = at + step["length"]
            while at < end:
                a, b, c = load(work, at + o0, lanes), load(work, at + o1, lanes), load(work, at + o2, lanes)
                squares = muladd(a, a, muladd(b, b, c * c))
                tap = first + 3
                while tap < stop:
                    a = load(work, at + offsets[np.uint64(tap)], lanes)
                    b = load(work, at + offsets[np.uint64(tap + 1)], lanes)
                    squares = muladd(a, a, muladd(b, b, squares))
                    tap += 2
                store(work, target + at, squares)
                at += lanes
