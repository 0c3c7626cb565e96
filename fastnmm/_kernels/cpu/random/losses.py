"""Replicates of mu + noise, and the total squared error of estimates of mu.

Our own estimators are simulated whole: a few replicates are drawn, estimated and scored while they are in the
first-level cache, and no estimate is stored. Sums run in the order of the public functions', which gives their bits.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Array, helper, inline, kernel, leaf
from fastnmm._kernels.cpu.loops import RUN
from fastnmm._kernels.cpu.means import maps, sure
from fastnmm._kernels.cpu.means.james_stein import james_stein_factor
from fastnmm._kernels.cpu.random.normals import aligned_empty, continue_normals, new_workspace
from fastnmm._kernels.cpu.random.words import seek
from fastnmm._kernels.cpu.simd.operands import LANES, doubles, padded
from fastnmm._kernels.cpu.simd.operations import Vector, read_only, splat, store, store_some, total
from fastnmm._kernels.cpu.team import Team, share

BATCH = 1 << 10  # values drawn at a time
PART = 1 << 17  # values that a thread claims: enough that seeking the first costs a fiftieth of the time


class Study(NamedTuple):
    key: Array
    table: Array  # of the normal quantile
    mu: Array
    sigma: float
    first: int  # the number of the first replicate


Arguments = tuple[Study, Any, Array]  # with the estimator's options, and room for the losses


@leaf
def _add_means(z: Array, start: int, mu: Array, mu_start: int, n: int) -> None:
    whole = n - n % LANES
    for i in range(0, whole, LANES):
        store(z, start + i, doubles(z, start + i, LANES) + doubles(mu, mu_start + i, LANES))
    rest = n - whole
    if rest:
        store_some(z, start + whole, doubles(z, start + whole, rest) + doubles(mu, mu_start + whole, rest), rest)


@leaf
def _squared_error(
    rule: Callable[..., Vector], operands: Any, constants: Any, z: Array, row: int, mu: Array, mu_start: int
) -> float:
    """Of the estimate that a rule of `maps` makes of a row."""
    n = z.shape[1]
    whole = n - n % LANES
    squares = splat(0.0, LANES)
    for i in range(0, whole, LANES):
        estimate = rule(doubles(z, row * n + i, LANES), operands, constants, row, 0, LANES)
        error = estimate - doubles(mu, mu_start + i, LANES)
        squares = squares + error * error
    rest = n - whole
    if rest:
        estimate = rule(doubles(z, row * n + whole, rest), operands, constants, row, 0, rest)
        error = padded(estimate - doubles(mu, mu_start + whole, rest), rest, 0.0)
        squares = squares + error * error
    return float(total(squares))


@leaf
def _unchanged(z: Vector, operands: Any, constants: Any, row: int, index: int, count: int) -> Vector:
    return z


@leaf
def _start_of_means(mu: Array, row: int) -> int:
    return int(min(row, len(mu) - 1) * mu.shape[1])


@kernel
def add_means(z: Array, mu: Array) -> None:
    """Add to each row of `z` its row of `mu`, which may have just one."""
    rows, n = z.shape
    for row in range(rows):
        _add_means(z, row * n, mu, _start_of_means(mu, row), n)


@kernel
def squared_errors(estimates: Array, mu: Array, losses: Array) -> None:
    """The squared distance of each row of `estimates` from its row of `mu`, which may have just one."""
    for row in range(len(estimates)):
        losses[row] = _squared_error(_unchanged, (), (), estimates, row, mu, _start_of_means(mu, row))


@inline
def _replicates_in(values: int, study: Study) -> int:
    return max(values // study.mu.size, 1)


@inline
def _parts(study: Study, losses: Array) -> int:
    return -(-losses.size // _replicates_in(PART, study))


@inline
def _simulate_part(score: Callable[[Array, Study, Any, Array], None], arguments: Arguments, part: int) -> None:
    """`score(z, study, options, losses)` writes the loss on each row of `z`."""
    study, options, losses = arguments
    n = study.mu.size
    batch = _replicates_in(BATCH, study)
    start = part * _replicates_in(PART, study)
    stop = min(start + _replicates_in(PART, study), losses.size)

    room = aligned_empty(batch * n, np.float64)
    workspace = new_workspace()
    state = seek(study.key, (study.first + start) * n)
    for first in range(start, stop, batch):
        rows = min(batch, stop - first)
        z = room[: rows * n]
        state = continue_normals(state, study.key, (study.first + first) * n, study.sigma, study.table, workspace, z)
        for row in range(rows):
            _add_means(z, row * n, study.mu, 0, n)
        score(z.reshape(rows, n), study, options, losses[first:])


@leaf
def _sum_of_powers(z: Array, row: int, centre: float, weight: float, squared: bool) -> float:
    """Of (z − centre)·weight over a row, or of its square."""
    n = z.shape[1]
    result = 0.0
    for start in range(0, n, RUN):
        terms = splat(0.0, LANES)
        for i in range(start, min(start + RUN, n), LANES):
            deviation = (doubles(z, row * n + i, n - i) - centre) * weight
            terms = terms + padded(deviation * deviation if squared else deviation, n - i, 0.0)
        result += total(terms)
    return result


@inline
def _score_james_stein(z: Array, study: Study, options: tuple[float, bool, bool], losses: Array) -> None:
    target, toward_mean, positive = options
    rows, n = z.shape
    pull = n - 2.0 - toward_mean
    for row in range(rows):
        centre = _sum_of_powers(z, row, 0.0, 1.0, False) / n if toward_mean else target
        distance = _sum_of_powers(z, row, centre, 1 / study.sigma, True)
        factor = james_stein_factor(pull, distance, positive) if distance else 1.0
        losses[row] = _squared_error(maps.blended, (factor, centre), (), z, row, study.mu, 0)


@inline
def _score_threshold(z: Array, study: Study, options: tuple[float, float], losses: Array) -> None:
    threshold, kind = options
    for row in range(len(z)):
        losses[row] = _squared_error(maps.thresholded, (threshold,), (kind,), z, row, study.mu, 0)


@inline
def _score_sure_shrink(z: Array, study: Study, options: tuple[()], losses: Array) -> None:
    thresholds_and_sures = np.empty((len(z), 2))
    sure.search_rows(read_only(z), (study.sigma, math.inf), thresholds_and_sures)
    for row in range(len(z)):
        threshold = thresholds_and_sures[row, 0]
        losses[row] = _squared_error(maps.thresholded, (threshold,), (maps.SOFT,), z, row, study.mu, 0)


@helper
def _james_stein_part(arguments: Arguments, part: int) -> None:
    _simulate_part(_score_james_stein, arguments, part)


@helper
def _threshold_part(arguments: Arguments, part: int) -> None:
    _simulate_part(_score_threshold, arguments, part)


@helper
def _sure_shrink_part(arguments: Arguments, part: int) -> None:
    _simulate_part(_score_sure_shrink, arguments, part)


@kernel
def simulate_james_stein(study: Study, options: tuple[float, bool, bool], losses: Array, team: Team) -> None:
    """The options are the target, whether each replicate's mean replaces it, and whether to take the positive part."""
    share(team, _parts(study, losses), _james_stein_part, (study, options, losses))


@kernel
def simulate_threshold(study: Study, options: tuple[float, float], losses: Array, team: Team) -> None:
    """The options are the threshold, and `maps.SOFT` or `maps.HARD`."""
    share(team, _parts(study, losses), _threshold_part, (study, options, losses))


@kernel
def simulate_sure_shrink(study: Study, options: tuple[()], losses: Array, team: Team) -> None:
    share(team, _parts(study, losses), _sure_shrink_part, (study, options, losses))
