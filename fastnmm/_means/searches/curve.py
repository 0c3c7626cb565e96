"""SURE at every magnitude, which needs them all in order, and SURE on a grid of thresholds, which need not."""

import math

import numpy as np

from fastnmm._engine.operands import Operand
from fastnmm._engine.vectors import Vectors
from fastnmm._kernels.cpu.means.weighted import sweep_curve
from fastnmm._kernels.formulas.searches import SQUARES, excess_at
from fastnmm._means.searches.passes import Tally
from fastnmm._means.squares import in_data_units, safe_unit
from fastnmm._types import Floats


def _in_data_units(sure: Floats, unit: float) -> Floats:
    """Return SURE in the data's units. A compensated sum that has overflowed is NaN, and should be infinite."""
    return np.asarray(in_data_units(np.where(np.isnan(sure), math.inf, sure), unit))


def _swept(vector: Vectors, sigma: Operand) -> tuple[Floats, Floats, float]:
    """Return 0 and the sorted magnitudes, SURE at each, and the unit that it is in."""
    if isinstance(sigma, float):
        z = vector.whole("the whole SURE curve", "pass a grid of thresholds")
        ordered = np.sort(np.abs(z, dtype=float), axis=None)
        sigmas = np.full(z.size, sigma)
    else:
        z = vector.whole("a SURE curve with a sigma for each element", "call soft_sure for each threshold")
        magnitudes = np.abs(z, dtype=float).ravel()
        order = np.argsort(magnitudes)
        ordered = magnitudes[order]
        sigmas = np.broadcast_to(vector.computed(sigma), z.shape).astype(float).ravel()[order]
    if not math.isfinite(ordered[-1]):
        vector.require_finite()

    unit = float(safe_unit(sigmas.max()))
    sure = np.empty(z.size + 1)
    sweep_curve(ordered, sigmas, unit, sure)
    return np.append(0.0, ordered), sure, unit


def whole_curve(vector: Vectors, sigma: Operand) -> tuple[Floats, Floats]:
    """Return 0 and each distinct magnitude, and SURE at each."""
    ordered, sure, unit = _swept(vector, sigma)
    last_of_run = ordered != np.append(ordered[1:], math.inf)
    return ordered[last_of_run], _in_data_units(sure[last_of_run], unit)


@np.errstate(over="ignore", invalid="ignore")
def curve_on_grid(vector: Vectors, sigma: Operand, grid: Floats) -> Floats:
    """Return SURE at the given thresholds. With one sigma, that takes one pass."""
    n = vector.length
    if not isinstance(sigma, float):
        ordered, sure, unit = _swept(vector, sigma)
        below = np.searchsorted(ordered[1:], grid, "right")
        rise = (np.minimum(grid, ordered[-1]) * unit) ** 2 - (ordered[below] * unit) ** 2
        return _in_data_units(excess_at(sure[below], n - below, rise), unit)

    unit = float(safe_unit(sigma))
    thresholds, places = np.unique(grid.ravel(), return_inverse=True)
    (table,) = vector.reduce(Tally("sum_below_edges", (np.append(0.0, np.nextafter(thresholds, math.inf)), unit)))
    if math.isnan(table[0, SQUARES]):
        vector.require_finite()
    below, squares = np.cumsum(table[1:], axis=0).T
    height = squares + (sigma * unit) ** 2 * (n - 2 * below)
    sure = excess_at(height, n - below, np.where(below < n, thresholds * unit, 0) ** 2)
    return _in_data_units(sure, unit)[places].reshape(grid.shape)
