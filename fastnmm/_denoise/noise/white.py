"""The variance of white noise, from all that the cells and the patches of a signal show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import bounds, lines, patches, rings, short, slopes
from fastnmm._denoise.noise.cells import Cells
from fastnmm._denoise.noise.patches import Patches
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

SCATTERED_GAPS = 0.02  # from this share of gaps on, the errors of what fills them can pass for white noise
LEFT_BY_CLIPPING = 0.4  # of the variance, where about half of the samples are cut off
SEEN_THROUGH = 1 / 4  # of the cells' level: a bound below it has seen through those errors


class Evidence(NamedTuple):
    """For each row."""

    variance: Array  # the most that is safe to remove as white noise
    cells: Cells
    level: rings.Level  # of the quiet cells, which fine structure inflates
    patches: Patches
    periodograms: Array

    def rows(self, rows: Array | slice) -> "Evidence":
        return Evidence(
            variance=self.variance[rows],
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
        sloping = sloping[~lines.show_floor(some, periodograms[sloping])]
        floor = slopes.floor_beneath(cells.rows(sloping), usable[sloping], level.rows(sloping))
        variance[sloping] = np.minimum(variance[sloping], floor)

    if short.applies(shape):
        variance = short.safe_variance(tiles[0], level, variance)

    for row in np.flatnonzero(some.gap_share > SCATTERED_GAPS).tolist():
        if variance[row] > SEEN_THROUGH * level.variance[row] and bounds.rises_with_lag(some, row):
            variance[row] = 0
    return Evidence(variance, cells, level, some, periodograms)
