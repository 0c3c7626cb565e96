"""Cutting signals, images and volumes into tiles.

They are handled in *stacks* of shape (rows, depth, height, width). The rows are the channels of one signal, or of
several small ones, so that small signals share the cost of Python.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastnmm._engine.blocks import Array

Shape = tuple[int, ...]
Corner = tuple[int, int, int]
Box = tuple[slice, ...]
Sliceable = Any  # a NumPy or a Dask array

GOLDEN_RATIO = 0.6180339887  # its multiples' fractional parts are as evenly spread as any


def box_shape(box: Box) -> Shape:
    return tuple([side.stop - side.start for side in box])


def box_corner(box: Box) -> Corner:
    return box[0].start, box[1].start, box[2].start


def box_size(box: Box) -> Corner:
    """The shape of a box of a stack, as kernels take it."""
    depth, height, width = box_shape(box)
    return depth, height, width


def whole_box(shape: Shape) -> Box:
    return tuple([slice(0, length) for length in shape])


def pieces_needed(length: int, step: int) -> int:
    return -(-length // step)


def grid(shape: Shape, tile: Sequence[int]) -> list[Box]:
    """The boxes that cover a shape, in C order. The last along each axis may be short."""
    cuts = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, tile, strict=True)
    ]
    return list(itertools.product(*cuts))


def region(shape: Shape, tile: Sequence[int], samples: int) -> Shape:
    """Whole tiles that make up about so many samples. The last axis grows fastest, as long lines read quickly."""
    lengths = list(tile)
    grown = True
    while grown:
        grown = False
        for axis in 2, 2, 1, 0:
            if lengths[axis] < shape[axis] and 2 * math.prod(lengths) <= samples:
                lengths[axis] *= 2
                grown = True
    return tuple(lengths)


def even_tile(shape: Shape, usual: Sequence[int]) -> Shape:
    """A tile that covers the shape with little to spare. It is longer than `usual` only if the shape is thinner."""
    largest = region(shape, list(map(min, shape, usual)), math.prod(usual))
    counts = map(pieces_needed, shape, largest)
    return tuple(map(pieces_needed, shape, counts))


def spread(count: int, wanted: int) -> list[int]:
    """One number from each `wanted`-th part of range(count), placed so that tiles with those numbers do not line up."""
    if count <= wanted:
        return list(range(count))
    ends = [count * part // wanted for part in range(wanted + 1)]
    return [
        start + int((part * GOLDEN_RATIO + 0.5) % 1 * (stop - start))
        for part, (start, stop) in enumerate(itertools.pairwise(ends))
    ]


class Piece(NamedTuple):
    """A box of a stack, with as much around it as was asked for and the stack has."""

    values: Sliceable
    core: Box
    mask: Array | None = None
    operand: Sliceable | None = None  # a second array, with an entry for each of the values

    @property
    def shape(self) -> Shape:
        return box_shape(self.core)

    def part(self, box: Box, halo: Sequence[int]) -> "Piece":
        """A box of the core, as views."""
        outer = [slice(None)]
        core = []
        for mine, wanted, margin, length in zip(self.core, box, halo, self.values.shape[1:], strict=True):
            start = mine.start + wanted.start
            stop = mine.start + wanted.stop
            first = max(start - margin, 0)
            outer.append(slice(first, min(stop + margin, length)))
            core.append(slice(start - first, stop - first))
        return self._sliced(tuple(outer), tuple(core))

    def rows(self, rows: slice) -> "Piece":
        return self._sliced((rows,), self.core)

    def _sliced(self, index: Box, core: Box) -> "Piece":
        mask = None if self.mask is None else self.mask[index]
        operand = None if self.operand is None else self.operand[index]
        return Piece(self.values[index], core, mask, operand)
