"""The variance of white noise, from all that the cells and the patches of a signal show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import bounds, rings
from fastnmm._denoise.noise.cells import Cells
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

SCATTERED_GAPS = 0.02  # from this share of gaps on, the errors of what fills them can pass for white noise


class Evidence(NamedTuple):
    """For each row."""

    variance: Array  # the most that is safe to remove as white noise
    cells: Cells
    level: rings.Level  # of the quiet cells, which fine structure inflates
    patches: bounds.Patches
    periodograms: Array


def examine(tiles: Sequence[Tile], shape: Shape) -> Evidence:
    cells = rings.measure_cells(tiles, shape)
    usable = rings.unclipped(cells, cells.clear)
    level = rings.quiet_level(cells, usable)

    patches = bounds.cut_patches(tiles, shape)
    power = bounds.periodograms(patches)
    spectral = bounds.by_frequency(patches, power)
    variance = bounds.lowered(level.variance, patches, spectral)

    sloping = np.flatnonzero(rings.is_sloping(level) & (level.variance > 0))
    if sloping.size:
        sloping = sloping[~bounds.shows_floor(patches, power[sloping], spectral.variance[sloping])]
        floor = rings.under_slope(cells.rows(sloping), usable[sloping], level.rows(sloping))
        variance[sloping] = np.minimum(variance[sloping], floor)

    if patches.dead is not None:
        # A bound far below the cells' level has already seen through the fill.
        doubtful = (patches.gap_share > SCATTERED_GAPS) & (variance > level.variance / 4)
        for row in np.flatnonzero(doubtful):
            if bounds.rises_with_lag(patches.values[row], patches.dead[row]):
                variance[row] = 0
    return Evidence(variance, cells, level, patches, power)
