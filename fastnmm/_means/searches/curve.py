"""SURE at many thresholds, from sorted magnitudes. It is a sum, so a vector can be sorted a piece at a time."""

import math
from dataclasses import dataclass

import numpy as np

from fastnmm._engine.blocks import CONVERTED
from fastnmm._engine.operands import Operand
from fastnmm._engine.vectors import Blocks, Vectors
from fastnmm._kernels.formulas.searches import excess_at
from fastnmm._means.squares import in_data_units, largest_in_each, safe_unit
from fastnmm._types import Array, Floats


@np.errstate(over="ignore", invalid="ignore")
def _sure_at(thresholds: Floats, z: Array, sigma: Operand, unit: float) -> Floats:
    """Return SURE of flat values in `unit`s, which is NaN unless all are finite."""
    magnitudes = np.abs(z, dtype=float)
    if isinstance(sigma, float):
        magnitudes.sort()
    else:
        order = magnitudes.argsort()
        magnitudes, sigma = magnitudes[order], sigma[order].astype(float)
    variances = np.broadcast_to((sigma * unit) ** 2, z.shape)
    terms = np.append(variances.sum(), (magnitudes * unit) ** 2 - 2 * variances)
    heights = np.cumsum(terms)
    heights[1:] += np.cumsum(terms[1:] - np.diff(heights))  # what rounding has lost

    below = np.searchsorted(magnitudes, thresholds, "right")
    sure = excess_at(heights[below], z.size - below, (np.minimum(thresholds, magnitudes[-1]) * unit) ** 2)
    overflowed = np.isnan(sure)
    return np.where(overflowed, math.inf, sure) + 0 * magnitudes[-1]  # type: ignore[no-any-return]


@dataclass
class _OnGrid:
    """The pass that adds up SURE at some thresholds. Its operand is sigma."""

    thresholds: Floats
    unit: float

    needs_host = True

    def summarise(self, blocks: Blocks) -> Floats:
        sure = np.zeros(self.thresholds.shape)
        length = max(CONVERTED, sure.size)
        for (z,), (sigmas,) in blocks:
            for start in range(0, z.size, length):
                piece = slice(start, start + length)
                sigma = sigmas.flat[piece] if np.size(sigmas) > 1 else float(np.ravel(sigmas)[0])
                sure = self.merge(sure, _sure_at(self.thresholds, z[piece], sigma, self.unit))
        return sure

    @np.errstate(over="ignore")
    def merge(self, first: Floats, second: Floats) -> Floats:
        return first + second


def sure_curve(vector: Vectors, sigma: Operand, grid: Floats | None) -> tuple[Floats, Floats]:
    """Return the grid, or else 0 and each distinct magnitude, and SURE at each."""
    unit = float(safe_unit(largest_in_each(vector, sigma)))
    if grid is None:
        z = vector.whole("the whole SURE curve", "pass a grid of thresholds")
        grid = np.union1d(0.0, np.abs(z, dtype=float))
        if not isinstance(sigma, float):
            sigma = np.broadcast_to(vector.computed(sigma), z.shape).ravel()
        sure = _sure_at(grid, z.ravel(), sigma, unit)
    else:
        (sure,) = vector.reduce(_OnGrid(grid, unit), sigma)
    if np.isnan(sure).any():
        vector.require_finite()
    return grid, np.asarray(in_data_units(sure, unit))
