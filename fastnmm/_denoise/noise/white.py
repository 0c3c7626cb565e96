"""The variance of white noise, from all that the cells and the patches of a signal show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import bounds, lines, patches, rings, scattered, slopes, small
from fastnmm._denoise.noise.cells import Cells
from fastnmm._denoise.noise.patches import Patches
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

LEFT_BY_CLIPPING = 0.4  # of the variance, where about half of the samples are cut off
ABOVE_PREDICTION = 1.3  # a variance so many times the least that prediction leaves is seldom noise alone
MOSTLY_SIGNAL = 0.5  # of the variance in the cells: if less is left, they cannot show how noise varies either


class Evidence(NamedTuple):
    """For each row."""

    variance: Array  # the most that is safe to remove as white noise
    is_hidden: Array  # whether the cells show a pattern, or scattered gaps, in place of any noise that there is
    cells: Cells
    level: rings.Level  # of the quiet cells, which fine structure inflates
    patches: Patches
    periodograms: Array

    def rows(self, rows: Array | slice) -> "Evidence":
        return Evidence(
            variance=self.variance[rows],
            is_hidden=self.is_hidden[rows],
            cells=self.cells.rows(rows),
            level=self.level.rows(rows),
            patches=self.patches.rows(rows),
            periodograms=self.periodograms[rows],
        )


def examine(tiles: Sequence[Tile], shape: Shape) -> Evidence:
    cells = rings.measure_cells(tiles, shape)
    usable = rings.unclipped(cells, cells.clear)
    level = rings.quiet_level(cells, usable)

    some = patches.cut(tiles, shape)
    periodograms = some.periodograms()
    limits = [bounds.by_frequency(some, periodograms, level.variance), *bounds.by_neighbours(some, level.variance)]
    if some.gap_share.any():
        limits.append(bounds.by_prediction(some, np.flatnonzero(some.gap_share)))
    variance = level.variance.copy()
    for limit in limits:
        if limit.refutes(level.variance).any():
            expected = level.variance * np.where(some.are_clipped(), LEFT_BY_CLIPPING, 1)
            np.minimum(variance, limit.variance, out=variance, where=limit.refutes(expected))

    sloping = np.flatnonzero(slopes.is_sloping(level))
    if sloping.size:
        # What fills gaps lays a floor of its own under a spectrum.
        sloping = sloping[~lines.show_floor(some, periodograms[sloping]) | (some.gap_share[sloping] > 0)]
        floor = slopes.floor_beneath(cells.rows(sloping), usable[sloping], level.rows(sloping))
        variance[sloping] = np.minimum(variance[sloping], floor)

    is_hidden = np.zeros(len(variance), bool)
    if small.applies(shape):
        allowed = small.most_noise(tiles[0])
        variance = np.where(variance > ABOVE_PREDICTION * allowed, allowed, variance)
        is_hidden = allowed < MOSTLY_SIGNAL * level.variance

    for row in np.flatnonzero(cells.has_gaps).tolist():
        if scattered.are_gaps_scattered(tiles, row):
            most = scattered.most_noise(tiles, shape, row)
            variance[row] = min(variance[row], most)
            is_hidden[row] |= most == 0
    return Evidence(variance, is_hidden, cells, level, some, periodograms)
