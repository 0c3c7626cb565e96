"""Reducing a vector of any length to a bounded number of cells."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastnmm._engine.vectors import Block
from fastnmm._kernels.compiler import Array
from fastnmm._kernels.cpu.bayes import cells as kernels
from fastnmm._kernels.cpu.bayes.cells import COUNT, FIELDS, ROW, Z

MOST_CELLS = 1 << 14  # during the pass; their sums then fit a core's own cache

_HEAVY_SHARE = 1 / 3  # of the cells allowed: so many keep their place on the grid when the rest are widened
_COARSEST = 8  # rows are then 16 octaves high, and their cells so wide that few can be in use
_CENTRE_SAMPLE = 255  # elements, evenly spaced through the cells, whose median is taken as that of all


class Summary(NamedTuple):
    cells: Array
    coarseness: int = 0  # that of the last widening
    valid: bool = True  # no sigma was negative, and no z infinite but for those with no finite sigma


def _centre(cells: Array) -> float:
    counts = np.cumsum(cells[:, COUNT])
    picked = np.searchsorted(counts, (np.arange(_CENTRE_SAMPLE) + 0.5) * (counts[-1] / _CENTRE_SAMPLE))
    return float(np.sort(cells[picked, Z])[_CENTRE_SAMPLE // 2])


def thinned(summary: Summary, most: int) -> Summary:
    """The summary in at most so many cells.

    The heaviest cells stay as they are, wherever they lie. The rest are merged into cells that widen with their
    distance from the centre: where there is so little data, a fit has only wide components, so it is smooth.
    """
    cells = summary.cells
    if len(cells) <= most:
        return summary

    counts = np.where(cells[:, ROW] > 0, cells[:, COUNT], 0)
    rank = len(cells) - int(_HEAVY_SHARE * most)
    light = float(np.partition(counts, rank)[rank])
    centre = _centre(cells)
    cells = cells.copy()
    for coarseness in range(summary.coarseness, _COARSEST + 1):
        kernels.widen(cells, light, centre, coarseness)
        cells = kernels.combine(cells, True)
        if len(cells) <= most:
            break
    return Summary(cells, coarseness, summary.valid)


def merged(first: Summary, second: Summary) -> Summary:
    cells = np.concatenate([first.cells, second.cells])
    if len(first.cells) and len(second.cells):
        cells = kernels.combine(cells, False)
    together = Summary(cells, max(first.coarseness, second.coarseness), first.valid and second.valid)
    return thinned(together, MOST_CELLS)


def summarised(blocks: Iterable[Block], sigma_varies: bool) -> Summary:
    summary = Summary(np.empty((0, FIELDS)))
    for block in blocks:
        start = 0
        while start < block.values.size:
            cells, start, valid = kernels.tally(block.values, block.operands, sigma_varies, start, MOST_CELLS)
            summary = merged(summary, Summary(cells, valid=valid))
    return summary
