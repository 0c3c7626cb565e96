"""Channels that are packed into one: the two parts of complex data, and the four colours of a Bayer mosaic.

`UnpackedTiles` takes each piece apart as it is read, so the rest of the denoiser sees only real channels.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastnmm._denoise.sampling import Sample
from fastnmm._engine.tiles import (
    Piece,
    Read,
    ReadFunction,
    Shape,
    SignalAxes,
    Sliceable,
    TileFunction,
    Tiles,
    Tiling,
    kernels_of,
)
from fastnmm._engine.tiles.geometry import box_shape, pieces_needed
from fastnmm._types import Array, Integers, Mask

Result = TypeVar("Result")

PROBED_LINES = 32  # along each of the two axes, in the test for a mosaic
LAGS = 3, 4, 5, 6  # at which the second differences of white noise are independent
LEAST_ALTERNATION = 0.08  # where four channels begin to do better than one: a colour of about a third of sigma
CHANCE = 4.0  # standard errors


class Packing(NamedTuple):
    """How many channels each of the array's own channels holds, and the block of samples that has one value of each."""

    parts: int
    cell: Shape

    def unpack(self, piece: Piece) -> Piece:
        """Return a piece with a row for each part. It must start at the corner of a cell."""
        core = tuple(
            slice(side.start // step, pieces_needed(side.stop, step))
            for side, step in zip(piece.core, self.cell, strict=True)
        )
        origin = tuple(map(operator.floordiv, piece.origin, self.cell))
        if self == COMPLEX:
            values, mask, operand = _complex_parts(piece.values, piece.mask, piece.operand)
        else:
            values = _colours(piece.values)
            mask, operand = (None if array is None else _colours(array) for array in (piece.mask, piece.operand))
        return Piece(values, core, mask, operand, origin)

    def pack(self, rows: Array, out: Array) -> None:
        """Write the parts back where they came from."""
        if self == COMPLEX:
            out.real[...] = rows[0::2]
            out.imag[...] = rows[1::2]
            return
        for part in range(self.parts):
            target = out[..., part // 2 :: 2, part % 2 :: 2]
            target[...] = rows[part :: self.parts, :, : target.shape[2], : target.shape[3]]

    def tiles(self, packed: Tiles) -> Tiles:
        """Return an array's tiles as real channels."""
        return packed if self == PLAIN else UnpackedTiles(packed, self)

    def scaled(self, lengths: Sequence[int]) -> Shape:
        """Return lengths in samples, from lengths in cells."""
        return tuple(map(operator.mul, lengths, self.cell))


PLAIN = Packing(1, (1, 1, 1))
COMPLEX = Packing(2, (1, 1, 1))
MOSAIC = Packing(4, (1, 2, 2))


def _complex_parts(values: Array, mask: Mask | None, operand: Array | None) -> tuple[Array, Mask | None, Array | None]:
    """Return the three arrays with two rows for each. A gap in either part is one in both."""
    parts = np.stack([values.real, values.imag], axis=1).reshape(-1, *values.shape[1:])
    gaps = ~np.isfinite(values) if mask is None else ~np.isfinite(values) | mask
    return parts, gaps.repeat(2, axis=0) if gaps.any() else None, None if operand is None else operand.repeat(2, axis=0)


def _colours(mosaic: Array) -> Array:
    """Return four rows for each. An odd edge is completed from the nearest samples of the colours that it lacks."""
    rows, depth, height, width = mosaic.shape
    if height % 2 or width % 2:
        mosaic = np.pad(mosaic, [(0, 0), (0, 0), (0, height % 2), (0, width % 2)], "reflect")
    colours = np.stack([mosaic[..., down::2, across::2] for down in (0, 1) for across in (0, 1)], axis=1)
    return colours.reshape(4 * rows, depth, *colours.shape[3:])


def is_mosaic(samples: Sequence[Sample]) -> bool:
    """Return whether most of the sampled signals alternate between two levels, both across and down."""
    votes = []
    for sample in samples:
        cores = [piece.values[(slice(None), *piece.core)] for piece in sample.pieces]
        found = _alternates(cores)
        votes.append(found & _alternates([core.swapaxes(2, 3) for core in cores]) if found.any() else found)
    return 2 * sum(map(np.count_nonzero, votes)) > sum(map(len, votes))


def _alternates(stacks: list[Array]) -> Mask:
    """Return for each row whether second differences along the last axis agree at even lags, and differ at odd ones.

    Only their signs count, so that a few strong edges do not hide a faint colour.
    """
    rows, _, height, width = stacks[0].shape
    if min(height, width) <= 2 * max(LAGS):
        return np.zeros(rows, bool)
    step = height * len(stacks) // PROBED_LINES | 1  # odd, to see both kinds of line
    lines = np.concatenate([stack[:, 0, ::step].reshape(rows, -1) for stack in stacks], axis=1, dtype=float)
    with np.errstate(all="ignore"):
        steps = lines[:, 1:] - lines[:, :-1]
    signs = np.subtract(steps[:, 1:] > steps[:, :-1], steps[:, 1:] < steps[:, :-1], dtype=np.float32)  # 0 beside a gap
    count = signs.shape[1]
    least = count * max(LEAST_ALTERNATION, CHANCE / math.sqrt(count))
    found = np.ones(rows, bool)
    for lag in LAGS:
        found &= np.vecdot(signs[:, lag:], signs[:, :-lag]) * (-1) ** lag > least
        if not found.any():
            break
    return found


@dataclass
class UnpackedTiles(Tiles):
    """The tiles of an array, with its packed channels taken apart."""

    packed: Tiles
    packing: Packing

    def __post_init__(self) -> None:
        own = self.packed.axes
        lengths = map(pieces_needed, own.signal_shape, self.packing.cell)
        self.axes = SignalAxes((own.signal_count, own.channels * self.packing.parts, *lengths), (2, 3, 4), (1,))
        self.workers = self.packed.workers
        self.largest_whole_signal = self.packed.largest_whole_signal

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.finfo(self.packed.dtype).dtype

    def within_memory(self, each: int, shared: int = 0) -> Tiles:
        return dataclasses.replace(self, packed=self.packed.within_memory(each, shared))

    def check_out(self, out: Any) -> None:
        self.packed.check_out(out)

    def read(self, function: ReadFunction[Result], reads: Sequence[Read], halo: Shape) -> list[Result]:
        def packed_side(side: slice, step: int, length: int) -> slice:
            return slice(side.start * step, min(side.stop * step, length))

        sizes = self.packing.cell, self.packed.axes.signal_shape
        reads = [Read(group, [tuple(map(packed_side, box, *sizes)) for box in boxes]) for group, boxes in reads]
        return self.packed.read(functools.partial(_on_parts, self.packing, function), reads, self.packing.scaled(halo))

    def map(self, function: TileFunction, tiling: Tiling, out: Any = None) -> Sliceable:
        tile, halo = self.packing.scaled(tiling.tile), self.packing.scaled(tiling.halo)
        on_packed = functools.partial(_map_piece, self.packing, self.dtype, function)
        return self.packed.map(on_packed, tiling._replace(tile=tile, halo=halo, copies=tiling.copies + 2), out)


def _on_parts(packing: Packing, function: ReadFunction[Result], numbers: Integers, pieces: list[Piece]) -> Result:
    return function(numbers, list(map(packing.unpack, pieces)))


def _map_piece(
    packing: Packing, dtype: np.dtype[Any], function: TileFunction, numbers: Integers, piece: Piece, out: Array
) -> None:
    unpacked = packing.unpack(piece)
    rows = kernels_of(out).empty((len(unpacked.values), *box_shape(unpacked.core)), dtype)
    function(numbers, unpacked, rows)
    packing.pack(rows, out)
