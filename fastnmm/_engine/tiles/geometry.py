"""Cutting signals, images and volumes into tiles.

They are handled in *stacks* of shape (rows, depth, height, width). The rows are the channels of one signal, or of
several small ones, so that small signals share the cost of Python.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastnmm._types import Mask

Shape = tuple[int, ...]
Corner = tuple[int, int, int]
Box = tuple[slice, ...]
Sliceable = Any  # a NumPy, CuPy, Dask or Zarr array

GOLDEN_RATIO = 0.6180339887  # its multiples' fractional parts are as evenly spread as any


def box_shape(box: Box) -> Shape:
    return tuple([side.stop - side.start for side in box])


def box_corner(box: Box) -> Corner:
    return box[0].start, box[1].start, box[2].start


def box_size(box: Box) -> Corner:
    """Return the shape of a box of a stack, as kernels take it."""
    depth, height, width = box_shape(box)
    return depth, height, width


def whole_box(shape: Shape) -> Box:
    return tuple([slice(0, length) for length in shape])


def pieces_needed(length: int, step: int) -> int:
    return -(-length // step)


def grid(shape: Shape, tile: Sequence[int]) -> list[Box]:
    """Return the boxes that cover a shape, in C order. The last along each axis may be short."""
    cuts = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, tile, strict=True)
    ]
    return list(itertools.product(*cuts))


def region(shape: Shape, tile: Sequence[int], samples: int) -> Shape:
    """Return a shape of whole tiles with about so many samples. Its lines grow fastest, as long ones read quickly."""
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
    """Return a tile that covers the shape with little to spare. It exceeds `usual` only if the shape is thinner."""
    largest = region(shape, list(map(min, shape, usual)), math.prod(usual))
    counts = map(pieces_needed, shape, largest)
    return tuple(map(pieces_needed, shape, counts))


def size_with_halo(shape: Shape, tile: Sequence[int], halo: Sequence[int]) -> int:
    """Return the most samples that a tile and its halo have, in a signal of this shape."""
    return math.prod(min(side + 2 * reach, length) for side, reach, length in zip(tile, halo, shape, strict=True))


def shrunk_tile(shape: Shape, usual: Shape, halo: Shape, samples: int) -> Shape:
    """Return an even tile that has at most so many samples with its halo, but is no shorter than that halo."""
    tile = list(even_tile(shape, [max(length, 2 * reach) for length, reach in zip(usual, halo, strict=True)]))
    while size_with_halo(shape, tile, halo) > samples:
        long_axes = [axis for axis, reach in enumerate(halo) if tile[axis] > max(reach, 1)]
        if not long_axes:
            break
        longest = max(long_axes, key=tile.__getitem__)
        tile[longest] = max(pieces_needed(tile[longest], 2), halo[longest])
    return even_tile(shape, tile)


def spread(count: int, wanted: int) -> list[int]:
    """Return one number from each `wanted`-th part of range(count), such that tiles so numbered do not line up."""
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
    mask: Mask | None = None
    operand: Sliceable | None = None  # a second array, with an entry for each of the values
    origin: Shape = 0, 0, 0  # where the values start in the whole signal

    @property
    def shape(self) -> Shape:
        return box_shape(self.core)

    def part(self, box: Box, halo: Sequence[int]) -> "Piece":
        """Return a box of the core and its halo, as views."""
        outer = [slice(None)]
        core = []
        for mine, wanted, margin, length in zip(self.core, box, halo, self.values.shape[1:], strict=True):
            start = mine.start + wanted.start
            stop = mine.start + wanted.stop
            first = max(start - margin, 0)
            outer.append(slice(first, min(stop + margin, length)))
            core.append(slice(start - first, stop - first))
        origin = tuple([start + side.start for start, side in zip(self.origin, outer[1:], strict=True)])
        return self._sliced(tuple(outer), tuple(core), origin)

    def rows(self, rows: slice) -> "Piece":
        return self._sliced((rows,), self.core, self.origin)

    def converted(self, convert: Callable[[Sliceable], Sliceable]) -> "Piece":
        """Return the piece with a function applied to each of its arrays."""
        values, mask, operand = (
            None if array is None else convert(array) for array in (self.values, self.mask, self.operand)
        )
        return self._replace(values=values, mask=mask, operand=operand)

    def _sliced(self, index: Box, core: Box, origin: Shape) -> "Piece":
        mask = None if self.mask is None else self.mask[index]
        operand = None if self.operand is None else self.operand[index]
        return Piece(self.values[index], core, mask, operand, origin)
