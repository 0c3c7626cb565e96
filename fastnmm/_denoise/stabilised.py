"""From a piece of the data to the tile that a method works on, and back."""

from dataclasses import dataclass

import numpy as np

from fastnmm._denoise import gaps
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise.model import Noise
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Piece


@dataclass(frozen=True)
class Conditions:
    """What a fit has found out about the data, whatever the method."""

    noise: Noise
    baseline: Array | None  # (signals, channels): a typical stabilised value, for the gaps that are far from any data

    def prepare(self, piece: Piece) -> Tile:
        """The stabilised tile of a piece."""
        values = gaps.load(piece)
        self.noise.stabilise(values)
        keeps_patches = self.noise.keeps_patches.repeat(self.noise.sigma.shape[1])
        return gaps.mend(values, piece.core, None if self.baseline is None else self.baseline.ravel(), keeps_patches)

    def put_back(self, estimate: Array, piece: Piece, dead: Array | None, out: Array) -> None:
        """Write the estimate of a piece's core in the data's units, with dead samples and clean rows as they came."""
        core = (slice(None), *piece.core)
        self.noise.restore(estimate)
        if dead is not None:
            np.copyto(estimate, piece.values[core], where=dead[core])
        for row in np.flatnonzero(self.noise.sigma == 0):
            estimate[row] = piece.values[core][row]
        out[...] = estimate
