"""From a piece of the data to the tile that a method works on, and back."""

from dataclasses import dataclass

import numpy as np

from fastnmm._denoise import gaps
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise.model import Noise
from fastnmm._engine.tiles import Piece, Shape, kernels_of
from fastnmm._types import Array, Floats, Mask

LARGEST_RATIO = 1e6  # of a map's sigma to its typical one, so that squares stay far within float32


@dataclass(frozen=True)
class Background:
    """What like frames share. Each field has the axes (signals, channels, depth, height, width), in working units."""

    scene: Array  # with length 1 along the frames
    flicker: Array  # how much brighter each whole frame is, with length 1 along the other two axes


@dataclass(frozen=True)
class Preparation:
    """What a fit has found out about the data, whatever the method."""

    noise: Noise
    baseline: Floats | None  # (signals, channels): a typical stabilised value, for gaps that are far from any data
    background: Background | None = None

    def changes(self, piece: Piece) -> bool:
        """Return whether `prepare` does more to a piece without dead samples than bring it to working units."""
        return self.noise.stabilises or piece.operand is not None or self.background is not None

    def prepare(self, piece: Piece) -> Tile:
        """Return the stabilised tile of a piece, whose operand is the user's map of sigmas if there is one."""
        noise = self.noise
        tile = gaps.examine(piece, noise.unit, noise.keeps_patches)
        values = tile.values
        noise.stabilise(values)
        tile = gaps.filled(tile, self.baseline, noise.scale)
        if self.background is not None:
            table = kernels_of(values).table
            under = table(_part_under(piece, self.background.scene).astype(values.dtype, "C"))
            if np.count_nonzero(flicker := _part_under(piece, self.background.flicker)):
                under = under + table(flicker.astype(values.dtype))
            tile = tile._replace(background=under)
        return tile if piece.operand is None else self._with_map(tile, piece.operand)

    def _with_map(self, tile: Tile, sigma: Array) -> Tile:
        """Return the tile with its g. A sample without noise is dead, and one that fills a gap has none of its own."""
        typical = kernels_of(sigma).table((self.noise.scale * self.noise.unit).reshape(-1, 1, 1, 1))
        with np.errstate(over="ignore"):
            ratio = np.minimum(sigma / np.where(typical > 0, typical, 1), LARGEST_RATIO).astype(tile.values.dtype)
        noiseless = ~((sigma > 0) & (sigma < np.inf))
        if noiseless.any():
            ratio[noiseless] = 0
            tile = tile._replace(dead=noiseless if tile.dead is None else tile.dead | noiseless)
        return tile._replace(local_variance=(ratio * ratio).astype(ratio.dtype, "C", copy=False))

    def put_back(self, estimate: Array, piece: Piece, dead: Mask | None, out: Array, tile: Shape | None = None) -> None:
        """Write the estimate of a piece's core in the data's units, with dead samples and clean rows as they came.

        If the core may be any number of whole tiles, the result must not depend on that: give the `tile`.
        An estimate that is `out` itself is in those units already.
        """
        core = (slice(None), *piece.core)
        if estimate is not out:
            self.noise.restore(estimate, tile)
            kernels_of(out).multiply(estimate, self.noise.unit.astype(estimate.dtype).ravel(), out)
        if dead is not None:
            np.copyto(out, piece.values[core], where=dead[core])
        if np.count_nonzero(self.noise.sigma) < self.noise.sigma.size:  # several times quicker than `all`
            clean = kernels_of(out).table(self.noise.sigma.ravel() == 0)
            out[clean] = piece.values[core][clean]


def _part_under(piece: Piece, background: Array) -> Array:
    """Return the part of a background that lies under a piece's values, by row."""
    sides = zip(piece.origin, piece.values.shape[1:], background.shape[2:], strict=True)
    part = background[:, :, *[slice(start, start + size) if length > 1 else slice(1) for start, size, length in sides]]
    return part.reshape(-1, *part.shape[2:])
