"""The whole fit of a vector's points, or of many short vectors, in one call that does not hold the GIL."""

import math

import numpy as np

from fastnmm._kernels.compiler import helper, kernel
from fastnmm._kernels.cpu import team as threads
from fastnmm._kernels.cpu.bayes import cells
from fastnmm._kernels.cpu.bayes.families import AUTO, RANGE, fit_family
from fastnmm._kernels.cpu.bayes.sceptic import fit_sceptic
from fastnmm._kernels.cpu.bayes.weights import PADDING, Points
from fastnmm._kernels.formulas import bayes_cells as grid
from fastnmm._kernels.formulas.bayes import LAST, QUARTERS, QUARTILES, SCEPTIC, SCEPTIC_SIGMA
from fastnmm._kernels.formulas.bayes_cells import COUNT, INVERSE_DF, SIGMA, SPREAD, ZERO, Z
from fastnmm._kernels.formulas.bayes_mixture import GREATEST, MEAN, RESOLVED_SD, SD, T_NODES, WEIGHT, noise_node
from fastnmm._kernels.formulas.elementary import clip
from fastnmm._types import Array, Team

MOST_COMPONENTS = 3000  # that a fit writes, with the sceptic's
WIDEST_SIGMA = 1e60  # in typical sigmas: beyond it, a prior within RANGE would shrink a real effect away
# The variance of m elements is known to σ²√(2/m). This is about two such errors, as a multiple of σ²/√m.
UNRESOLVED_VARIANCE = 1.7**2

_BISECTIONS = 40  # which fix the log of a sigma to 10⁻⁹, from the whole range of floats


@helper
def _typical_sigma(given: Array) -> float:
    """Return a smooth form of the sigmas' lower tercile, which is sigma itself if they are all equal.

    The precise elements decide how fine a prior can be fitted, and a few wild sigmas must not move the unit. Unlike a
    quantile, this one is all but the same for the points as for the data, so that binning does not shift the grids.
    """
    sigmas, shares = given[:, SIGMA].copy(), given[:, COUNT] / given[:, COUNT].sum()
    low, high = sigmas.min(), sigmas.max()
    for _ in range(_BISECTIONS if low < high else 0):
        middle = math.sqrt(low) * math.sqrt(high)
        precise_share = (shares / (1 + 2 * (sigmas / middle) ** 2)).sum()
        low, high = (low, middle) if precise_share > 1 / 3 else (middle, high)
    return float(low)


@helper
def _in_units(given: Array, unit: float) -> Points:
    # A point out of range is drawn in, keeping z/σ. Its place is no longer exact, which a spread tells the fit.
    divisors = np.array([max(max(abs(point[Z]), abs(point[ZERO]), point[SIGMA]) / RANGE, unit) for point in given])
    places = given[:, Z] / divisors
    nodes = T_NODES if given[:, INVERSE_DF].any() else 0

    order = np.argsort(places)
    size = (len(given) // PADDING + 1) * PADDING
    z, raw, weight, spread, variance = [np.empty(size) for _ in range(5)]
    noise_variances, noise_weights = np.empty((nodes, size)), np.empty((nodes, size))
    for i in range(size):
        at = order[min(i, len(given) - 1)]
        z[i] = places[at]
        raw[i] = places[at] - given[at, ZERO] / divisors[at]
        weight[i] = given[at, COUNT] if i < len(given) else 0.0
        variance[i] = max(given[at, SIGMA] / divisors[at], 1 / RANGE) ** 2
        spread[i] = given[at, SPREAD] * variance[i] if divisors[at] == unit else places[at] ** 2 / 100
        whole = 0.0
        for node in range(nodes):
            noise_variances[node, i], log_weight = noise_node(1 / given[at, INVERSE_DF], node)
            noise_weights[node, i] = math.exp(log_weight)
            whole += noise_weights[node, i]
        for node in range(nodes):
            noise_weights[node, i] /= whole
    return Points(z, raw, weight, spread, variance, noise_variances, noise_weights)


@helper
def _widen_to_resolution(points: Points, mixture: Array) -> None:
    """Widen each component but the atom by the variance that the elements within a sigma of it could not show.

    Nor can any amount of data tell close atoms from a smooth bump, so each is widened to half its neighbours' distance.
    """
    n = (points.weight / np.maximum(points.variance, 1.0) ** 2).sum()
    first = 0 if points.raw[0] == points.z[0] else 1  # under a trend, the atom lies beside no component in particular
    for k in range(1, len(mixture)):
        share = squares = 0.0
        for other in range(first, len(mixture)):
            distance = mixture[other, MEAN] - mixture[k, MEAN]
            width = math.sqrt(2) * max(mixture[other, SD], 1 / RANGE)
            near = mixture[other, WEIGHT] * (math.erf((distance + 1) / width) - math.erf((distance - 1) / width)) / 2
            share += near
            squares += near * min(distance * distance, 1.0) if other else 0.0
        unresolved = UNRESOLVED_VARIANCE / math.sqrt(max(n * share, 1.0))
        mixture[k, RESOLVED_SD] = math.sqrt(max(mixture[k, SD] ** 2, squares / max(share, 1 / n) / 4) + unresolved)


@kernel
def fit_prior(
    given: Array, family: int, for_signs: bool, out: Array, figures: Array, team: Team
) -> tuple[float, float]:
    """Write a family's fit to the given points, and after it the sceptic's if the default is fitted `for_signs`.

    `figures` is the vector's row of `Request.vectors`, and is told where each of the two stops in `out`. Returns the
    log-likelihood less the number of parameters, and the typical sigma.
    """
    unit = _typical_sigma(given)
    points = _in_units(given, unit)
    count, score = fit_family(points, family, out, team)
    stop = count
    if family == AUTO and for_signs:
        stop += fit_sceptic(points, (given[:, COUNT] * given[:, INVERSE_DF]).sum(), out[count:], figures)
        _widen_to_resolution(points, out[:count])

    # A component reaches beyond the data, which may be near the greatest float.
    for k in range(stop):
        for column in MEAN, SD, RESOLVED_SD:
            out[k, column] = clip(out[k, column] * unit, GREATEST)
    for quarter in range(QUARTERS - 1):
        figures[QUARTILES + quarter] *= unit
    figures[SCEPTIC_SIGMA] *= unit
    figures[SCEPTIC] = count
    figures[LAST] = stop
    return score - points.weight.sum() * math.log(unit), unit


@helper
def _fit_row(arguments: tuple[Array, Array, int, bool, int, Array, Array], row: int) -> None:
    z, sigmas, family, for_signs, most_cells, out, figures = arguments
    sigma = sigmas[min(row, len(sigmas) - 1) :][:1]
    zero: int = np.int64(0)  # type: ignore[assignment]  # numba would compile the kernels again for a literal
    unit = cells.unit_of(cells.least_sigma(sigma))
    found = np.empty((z.shape[1], grid.CELL_FIELDS))
    count, _, is_valid = cells.tally(z[row : row + 1], sigma, sigma.size > 1, -np.inf, unit, zero, found)
    if not is_valid or not 0 < count <= most_cells:
        return

    points = np.empty((4 * count, grid.POINT_FIELDS))
    fitted = np.empty((MOST_COMPONENTS, out.shape[2]))
    points = points[: cells.split(found[:count], points)]
    _, typical = fit_prior(points, family, for_signs, fitted, figures[row], (zero, zero))
    if points[:, SIGMA].max() / WIDEST_SIGMA > typical or figures[row, LAST] > out.shape[1]:
        figures[row, LAST] = 0
    for k in range(int(figures[row, LAST])):
        for column in range(out.shape[2]):
            out[row, k, column] = fitted[k, column]


@kernel
def fit_rows(
    z: Array, sigma: Array, family: int, for_signs: bool, most_cells: int, out: Array, figures: Array, team: Team
) -> None:
    """Write the fit of each row to `out`.

    A row keeps 0 as its `LAST` if it has no cells, too many cells or components, or what may have to be refused.
    """
    threads.share(team, len(z), _fit_row, (z, sigma, family, for_signs, most_cells, out, figures))
