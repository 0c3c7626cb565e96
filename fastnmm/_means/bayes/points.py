"""From a summary to the weighted points that a prior is fitted to, in units of a typical sigma."""

import math

import numpy as np

from fastnmm._kernels.compiler import Array
from fastnmm._kernels.cpu.bayes.grid import RESOLUTION
from fastnmm._kernels.cpu.bayes.points import PADDING, Points, split_cells
from fastnmm._means.bayes.summary import Summary, thinned

# The most cells that a fit is given. Its time, and the size of its likelihood matrix, grow in step with them.
_CELLS_FOR_ONE_SIGMA = 1536
_CELLS_FOR_MANY = 6144

_RANGE = 1e70  # in units, and its reciprocal: the square of the ratio of any two such numbers is still a float
_WIDEST_SIGMA = 1e60  # in units: beyond it, a prior within that range would shrink a real effect away
_PRECISE_SHARE = 1 / 3  # see typical_sigma
_LOG_TOLERANCE = 1e-10


def typical_sigma(sigma: Array, weight: Array) -> float:
    """A smooth form of the sigmas' lower tercile. It is sigma itself if they are all equal.

    The precise elements decide how fine a prior can be fitted, and a few wild sigmas must not move the unit. Unlike a
    quantile, this one is all but the same for the points as for the data, so that binning does not shift the grids.
    """
    from scipy.optimize import brentq

    logs = np.log(sigma)
    if logs.max() - logs.min() < _LOG_TOLERANCE:
        return float(sigma[0])

    shares = weight / weight.sum()
    offset = 0.5 * math.log(1 / _PRECISE_SHARE - 1)

    def excess(log_unit: float) -> float:
        is_precise = 0.5 + 0.5 * np.tanh(log_unit - logs - offset)
        return float((shares * is_precise).sum()) - _PRECISE_SHARE

    return math.exp(brentq(excess, logs.min(), logs.max(), xtol=_LOG_TOLERANCE))


def _refuse_too_wide(z: Array, sigma: Array, unit: float) -> None:
    """A huge sigma does no harm if it only stands for infinity, or for the rounding of a huge z."""
    is_real = (np.abs(z) > sigma / 10) & (sigma > 2 * RESOLUTION * np.abs(z))
    is_too_wide = is_real & (sigma / _WIDEST_SIGMA > unit)
    if is_too_wide.any():
        raise ValueError(
            f"sigma ranges from about {unit:.3g} to {sigma[is_too_wide].max():.3g}, and one prior can span a factor of "
            f"{_WIDEST_SIGMA:g}: fit the groups apart"
        )


def in_units(z: Array, sigma: Array, weight: Array, spread: Array) -> tuple[Points, float]:
    """Points as the kernels take them, and their unit. `spread` comes in units of each point's own σ²."""
    unit = typical_sigma(sigma, weight)
    _refuse_too_wide(z, sigma, unit)

    # A point out of range is drawn in, keeping z/σ. Its place is no longer exact, which a spread tells the fit.
    divisor = np.maximum(np.maximum(np.abs(z), sigma) / _RANGE, unit)
    variance = np.maximum(sigma / divisor, 1 / _RANGE) ** 2
    spread = np.maximum(spread, divisor > unit) * variance
    z = z / divisor

    order = np.argsort(z, kind="stable")
    padded = np.concatenate([order, np.full(-len(order) % PADDING, order[-1])])
    points = Points(z[padded], variance[padded], weight[padded], spread[padded])
    points.weight[len(order) :] = 0
    return points, unit


def points_of(summary: Summary, sigma_varies: bool) -> tuple[Points, float]:
    cells = thinned(summary, _CELLS_FOR_MANY if sigma_varies else _CELLS_FOR_ONE_SIGMA).cells
    return in_units(*split_cells(cells).T)
