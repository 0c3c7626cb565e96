"""Channels that are packed into one: the two parts of complex data, and the four colours of a Bayer mosaic.

Each piece is taken apart as it is read, so a function of tiles sees only real channels.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.tiles.geometry import Box, Piece, ReadFunction, Result, Shape, TileFunction, pieces_needed
from fastnmm._types import Array, Integers


class Packing(NamedTuple):
    """How many channels each of the array's own channels holds, and the block of samples that has one value of each."""

    parts: int
    cell: Shape

    def scaled(self, lengths: Sequence[int]) -> Shape:
        """Return lengths in samples, from lengths in cells."""
        return tuple(map(operator.mul, lengths, self.cell))

    def in_samples(self, box: Box) -> Box:
        return tuple(slice(side.start * step, side.stop * step) for side, step in zip(box, self.cell, strict=True))

    def read(self, function: ReadFunction[Result], numbers: Integers, pieces: list[Piece]) -> Result:
        return function(numbers, list(map(self._unpacked, pieces)))

    def map(self, function: TileFunction, numbers: Integers, piece: Piece, out: Array) -> None:
        """Apply a function to the parts, and write its results back where those came from."""
        piece = self._unpacked(piece)
        rows = gpu.kernels_for(out).wavelet.empty((len(piece.values), *piece.shape), working_dtype(piece.values.dtype))
        function(numbers, piece, rows)
        for part, target in enumerate((out.real, out.imag) if self == COMPLEX else _colours(out)):
            target[...] = rows[part :: self.parts, :, : target.shape[2], : target.shape[3]]

    def _unpacked(self, piece: Piece) -> Piece:
        """Return a piece with a row for each part. It must start at the corner of a cell."""
        if self == COMPLEX:  # a gap in either part is one in both
            gaps = ~np.isfinite(piece.values) if piece.mask is None else ~np.isfinite(piece.values) | piece.mask
            return piece._replace(
                values=_as_rows([piece.values.real, piece.values.imag]),
                mask=gaps.repeat(2, axis=0) if gaps.any() else None,
                operand=None if piece.operand is None else piece.operand.repeat(2, axis=0),
            )
        sides = zip(piece.core, self.cell, strict=True)
        core = tuple(slice(side.start // step, pieces_needed(side.stop, step)) for side, step in sides)
        return piece.converted(_colour_rows, core, tuple(map(operator.floordiv, piece.origin, self.cell)))


PLAIN = Packing(1, (1, 1, 1))
COMPLEX = Packing(2, (1, 1, 1))
MOSAIC = Packing(4, (1, 2, 2))


def _as_rows(parts: list[Array]) -> Array:
    return np.stack(parts, axis=1).reshape(-1, *parts[0].shape[1:])


def _colours(mosaic: Array) -> list[Array]:
    return [mosaic[..., down::2, across::2] for down in (0, 1) for across in (0, 1)]


def _colour_rows(mosaic: Array) -> Array:
    """Return four rows for each. An odd edge is completed from the nearest samples of the colours that it lacks."""
    height, width = mosaic.shape[2:]
    if height % 2 or width % 2:
        mosaic = np.pad(mosaic, [(0, 0), (0, 0), (0, height % 2), (0, width % 2)], "reflect")
    return _as_rows(_colours(mosaic))
