"""The steps that every undecimated transform here is made of.

A tile lies flat in a *slot* of a workspace, so a filter along any axis is a sum of shifted copies. A step fills a box
of one slot from others. Python plans the steps (`_denoise/transforms/recipes.py`), which leaves little to compile.
Loops run past the end of a line by up to a strip: what they write there is never used.
"""

from typing import Any, TypeVar

import numpy as np

from fastnmm._kernels.compiler import leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operations import lanes_in, load, load_some, store
from fastnmm._kernels.cpu.wavelet.filters import LINE, STRIP
from fastnmm._kernels.formulas.gates import LOUDEST, mirrored
from fastnmm._kernels.formulas.primitives import maximum, minimum, muladd
from fastnmm._kernels.formulas.programs import FEW_TAPS, Corner, Program
from fastnmm._types import Array

Item = TypeVar("Item")
Four = tuple[Item, Item, Item, Item]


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
def add_squares(step: Array, program: Program, start: int, lines: int, work: Array) -> None:
    """Sum the squares in each column of a gate's neighbourhoods, for some lines. A column has 3, 5 or 9 taps."""
    lanes = lanes_in(work, LINE)
    offsets, first = program.offsets, step["first_tap"] + 1
    stop, length = first + step["column"], step["length"] + 2 * step["apart"]
    o0, o1, o2 = start + offsets[first], start + offsets[first + 1], start + offsets[first + 2]
    for j in range(lines):
        at = j * program.line
        end = at + length
        while at < end:
            a, b, c = load(work, at + o0, lanes), load(work, at + o1, lanes), load(work, at + o2, lanes)
            squares = muladd(a, a, muladd(b, b, c * c))
            tap = first + 3
            while tap < stop:
                a = load(work, start + at + offsets[np.uint64(tap)], lanes)
                b = load(work, start + at + offsets[np.uint64(tap + 1)], lanes)
                squares = muladd(a, a, muladd(b, b, squares))
                tap += 2
            store(work, program.squares + at, squares)
            at += lanes
