"""Views of the data, each of which bounds the variance of its white noise from above and from below.

A signal only adds power, so any level that a view sees is an upper bound. A signal's power also falls with frequency,
so a level that stays the same from coarse to fine is a floor of noise, and that is a lower bound. A view is three
variances: its upper bound, what it would take for the noise, and the part of that which is surely a floor.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._kernels.compiler import helper, kernel
from fastnmm._kernels.cpu.wavelet import noise
from fastnmm._kernels.cpu.wavelet.noise import Cells, Score, average, clip, covariance, only, quantile, ramp
from fastnmm._types import Array

CONFIDENCE = 2.5  # standard errors, for every bound
TOLERANCE = 1.4  # on a bound from a low quantile: Student's t with 4 degrees of freedom lowers one so much
SLACK = 1.6  # shrinking does no harm until it assumes twice the true variance, and this keeps inside that
FEW_CELLS = 16  # with so few, those with twice the texture of noise are needed too
OUTLIER_SCORE = 4.0  # noise passes it so seldom that leaving such cells out needs no correction
LOWER_QUARTILE_SCORE = -0.6745
EXPONENTIAL_QUARTILE = -math.log(3 / 4)
SQUARE_OCTILE = 0.157311**2  # of a standard normal

TREND, LOW, MIDDLE, HIGH, TOP = range(5)  # the rings of a cell's coefficients


class Excerpt(NamedTuple):
    """A line or some planes of each row, from the middle of a tile. A slice of white noise is white."""

    filled: Array  # (rows, planes, height, width)
    live: Array  # the same, with NaN at dead samples
    present: Array  # for each row, the share that is live
    false_floor: Array  # and the power that its gaps add


class Window(NamedTuple):
    """What the periodogram of an excerpt takes."""

    weights: Array  # of a plane's samples. Their squares add up to 1 over all the planes.
    turns: Array  # those of each stage of the transform start at a power of two
    bands: Array  # (4, n): places in the periodogram, from coarse to fine
    lowest: Array  # those of the frequencies under about π/6 in a line, or π/4 in a plane
    flicker: Array  # the power of a 1/f spectrum in each band
    error: float  # of a band's quartile


class White(NamedTuple):
    """What the views show of each row."""

    cells: Cells
    variance: Array
    most: Array  # the least upper bound
    broadband: Array  # the least of those that hold even if the noise varies from place to place
    brightness: Array  # of the excerpt, where that was measured
    coarse: Array  # the periodogram's level at its lowest frequencies
    texture: Array  # the quiet cells' coarse power, less what chance allows
    cliff: Array  # from 0 to 1: how clearly their two finest rings differ
    trend: Array  # from 0 to 1: how clearly the fine power rises with brightness


@helper
def floor(coarse: Any, fine: Any, error: Any, least_fall: float) -> Any:
    """Return the white noise beneath two powers, given the least ratio that a signal alone would have between them.

    `error` is the relative standard error of their ratio. A fine power above the coarse one is no floor either.
    """
    return fine - (np.abs(coarse - fine) + CONFIDENCE * error * fine) / (least_fall - 1)


@helper
def quantile_error(below: float) -> float:
    """Return the relative standard error of a low quantile with so many independent values below it."""
    below = max(below, 0.5)
    return 1 / math.sqrt(below) + 1 / below  # its lower tail is long when they are few


@helper
def _chi_square_quantile(freedom: float, score: float) -> float:
    """Return the quantile of χ²/freedom at a normal score, by Wilson and Hilferty's cube."""
    spread = 2 / (9 * np.float64(freedom))
    return float(1 - spread + score * math.sqrt(spread)) ** 3


@helper
def pooled(power: Array, sizes: Array, ring: int) -> Array:
    """Return each cell's power in a ring and the next together."""
    share = sizes[ring] / (sizes[ring] + sizes[ring + 1])
    return share * power[ring] + (1 - share) * power[ring + 1]  # type: ignore[no-any-return]


@helper
def quiet_cells(cells: Cells, row: int, usable: Array, count: float) -> tuple[Array, float, float, float]:
    """Return which cells are quiet, their fine power, its relative error, and their coarser power.

    Cells are chosen by their coarse coefficients and measured by their fine ones, so the choice adds no bias. `count`
    of the usable ones are independent.
    """
    power, sizes = cells.power[row], cells.sizes
    freedom = sizes[HIGH] + sizes[TOP]
    fine, texture = only(pooled(power, sizes, HIGH), usable), only(pooled(power, sizes, LOW), usable)
    quartile = quantile(texture, 0.25)
    # Any cell whose texture could be the noise itself is quiet too. Where cells are few, more of them are needed.
    most = quantile(only(fine, texture <= quartile), 0.5) / _chi_square_quantile(freedom, 0.0)
    most *= 1 + math.sqrt(FEW_CELLS / count)
    quiet = (texture <= max(quartile, most)) & (fine <= most * _chi_square_quantile(freedom, OUTLIER_SCORE))
    error = math.sqrt(2 / np.float64(freedom) * usable.sum() / (quiet.sum() * count))
    coarser = quartile / _chi_square_quantile(sizes[LOW] + sizes[MIDDLE], LOWER_QUARTILE_SCORE)
    return quiet, average(fine, quiet), error, coarser


@helper
def _usable(cells: Cells, row: int) -> Array:
    """Return the sound cells less those that touch the ends of the range, unless few remain. Clipping looks quiet."""
    sound: Array = cells.complete[row] & cells.clear[row]
    least, greatest = cells.least[row], cells.greatest[row]
    inside = (
        sound & (least > np.where(sound, least, np.inf).min()) & (greatest < np.where(sound, greatest, -np.inf).max())
    )
    return inside if inside.sum() >= max(sound.sum() / 4, 2 * FEW_CELLS) else sound


@kernel
def fine_levels(cells: Cells, out: Array) -> None:
    """Write the fine power of each row's quiet cells."""
    for row in range(out.size):
        usable = _usable(cells, row)
        out[row] = quiet_cells(cells, row, usable, usable.sum() * cells.independent)[1]


@helper
def _rise_with_brightness(cells: Cells, row: int) -> float:
    """Return the correlation of fine power and mean among the cells that look white, in standard errors."""
    fine, texture = pooled(cells.power[row], cells.sizes, HIGH), pooled(cells.power[row], cells.sizes, LOW)
    looks_white = cells.complete[row] & (texture < 1.5 * fine)
    mean, logs = cells.mean[row], np.log(fine)
    variances = covariance(mean, mean, looks_white) * covariance(logs, logs, looks_white)
    return covariance(mean, logs, looks_white) * math.sqrt(looks_white.sum() * cells.independent / variances)


@helper
def _by_cells(found: White, row: int, features: Array) -> tuple[float, float, float]:
    """Return the quiet cells' level, its error and the trust in it. Write what tells a floor from a texture's tail."""
    cells = found.cells
    power, sizes, clear, missing = cells.power[row], cells.sizes, cells.clear[row], cells.missing[row]
    usable = _usable(cells, row)
    quiet, level, error, texture = quiet_cells(cells, row, usable, usable.sum() * cells.independent)
    # The choice of quiet cells lowers their coarse rings, so each of those is read from its own lower quartile.
    low = quantile(only(power[LOW], usable), 0.25) / _chi_square_quantile(sizes[LOW], LOWER_QUARTILE_SCORE)
    middle = quantile(only(power[MIDDLE], usable), 0.25) / _chi_square_quantile(sizes[MIDDLE], LOWER_QUARTILE_SCORE)

    # A floor is level from ring to ring.
    features[0] = clip(math.log(quantile(only(power[TREND], usable), 0.25) / level), -1.0, 4.0)
    features[1] = clip(abs(math.log(low / level)), 0.0, 4.0)
    features[2] = clip(features[1], 0.0, 1.0)
    features[3] = clip(abs(math.log(middle / level)), 0.0, 1.0)
    features[4] = last_step = clip(abs(math.log(average(power[HIGH], quiet) / average(power[TOP], quiet))), 0.0, 3.0)
    # It lies under a scene, whose edges skew other cells and leave the quiet ones normal.
    features[5] = clip(math.log(covariance(cells.mean[row], cells.mean[row], clear) * sizes.sum() / low), 0.0, 6.0)
    features[6] = clip(average(cells.skewness[row], clear), 0.0, 0.6)
    features[7] = clip(average(cells.skewness[row], quiet), 0.0, 1.5)
    # Few cells may look level by chance.
    features[8] = clip(error, 0.0, 1.0)
    features[9] = features[8] * features[5]
    features[-1] = noise.gappiness(missing)

    found.texture[row] = texture * math.exp(-CONFIDENCE * error)
    found.cliff[row] = ramp(last_step, 0.3, 0.5)
    found.trend[row] = ramp(_rise_with_brightness(cells, row), 3.0, 4.0)
    if not missing.sum():
        return level, error, 1.0
    false_floor = 2 * average(missing * cells.variance[row], quiet)  # what fills a gap misses by up to the cell's swing
    return level, error, ramp(cells.complete[row].sum(), FEW_CELLS / 2, FEW_CELLS) * ramp(false_floor / level, 1.0, 0.5)


@helper
def _periodogram(planes: Array, window: Window) -> tuple[Array, float]:
    """Return the periodogram of windowed planes that are laid end to end, and their mean under the window.

    The samples past the middle go in as imaginary parts. That gives one of each pair of opposite frequencies.
    The Fourier transform has Pease's form, whose stages differ only in their turns.
    """
    size, squares = window.turns.size, window.weights * window.weights
    source, target = np.zeros(size, np.complex128), np.empty(size, np.complex128)
    parts, brightness = source.view(np.float64), 0.0
    for plane in range(len(planes)):
        mean = average(planes[plane], squares)
        brightness += mean / len(planes)
        for i in range(squares.size):
            at = plane * squares.size + i
            parts[2 * at if at < size else 2 * (at - size) + 1] = (planes[plane, i] - mean) * window.weights[i]
    count, half = 1, np.uint64(size // 2)
    while count < size:
        for i in range(half):
            turned = window.turns[np.uint64(count) + (i & np.uint64(count - 1))] * source[half + i]
            target[i + i] = source[i] + turned
            target[i + i + np.uint64(1)] = source[i] - turned
        source, target, count = target, source, 2 * count
    return (source.real**2 + source.imag**2).astype(np.float32), brightness


@helper
def _by_frequency(levels: Array, flicker: Array, error: float) -> tuple[float, float, float]:
    """Return the view of the periodogram's bands. Tones, gratings and repeats leave most frequencies empty."""
    least = levels.min()
    upper = least * TOLERANCE * math.exp(CONFIDENCE * error)
    share = 0.0
    for fine in range(levels.size):
        for coarse in range(fine if levels[fine] < upper else 0):
            found = floor(levels[coarse], levels[fine], math.sqrt(2) * error, flicker[coarse] / flicker[fine])
            share = np.fmax(share, found / levels[fine])
    return upper, least, least * share


@helper
def _by_neighbours(lines: Array, broadband: float) -> tuple[float, float, float]:
    """Return the view of the least differences between neighbours, which spikes and steps leave alone.

    The third differences are blind to a slope. Noise gives them the same level as the first, and a walk 3/5 of it.
    That is a floor only where it lies far below the `broadband` level, as flicker would pass for one too.
    """
    length = max(lines.shape[1] - 3, 0)
    firsts, thirds = np.empty(len(lines) * length, np.float32), np.empty(len(lines) * length, np.float32)
    for line in range(len(lines)):
        x, own_firsts, own_thirds = lines[line], firsts[line * length :], thirds[line * length :]
        for i in range(length):
            first = x[i + 2] - x[i + 1]
            third = (x[i + 3] - x[i + 2] - first) - (first - (x[i + 1] - x[i]))
            own_firsts[i] = first * first if first else np.nan  # ties come from rounding
            own_thirds[i] = third * third if third else np.nan
    first, third = quantile(firsts, 1 / 8) / (2 * SQUARE_OCTILE), quantile(thirds, 1 / 8) / (20 * SQUARE_OCTILE)
    # Squaring doubles a relative error.
    first_error = 2 * quantile_error(noise.count_under(firsts.view(np.uint32), noise.INFINITE_BITS) / 8)
    third_error = 2 * quantile_error(noise.count_under(thirds.view(np.uint32), noise.INFINITE_BITS) / 8)
    upper = TOLERANCE * np.fmin(first * math.exp(CONFIDENCE * first_error), third * math.exp(CONFIDENCE * third_error))
    least = np.minimum(first, third)
    lower = floor(np.maximum(first, third), least, math.hypot(first_error, third_error), 5 / 3)
    return upper, least, lower * ramp(broadband / upper, 1.0, 2.0)


@kernel
def winsorised_means(squares: Array, out: Array) -> None:
    """Write the mean of each row's finite squares, with the greatest fifth lowered to the rest, and their number."""
    for row in range(len(squares)):
        most = quantile(squares[row], 0.8)
        total = count = 0.0
        for square in squares[row]:
            total += min(square, most) if square >= 0 else 0.0
            count += square >= 0
        out[0, row], out[1, row] = total / count, count


@kernel
def weigh(excerpt: Excerpt, window: Window, views: Array, score: Score, for_size: float, found: White) -> None:
    """Estimate each row's variance of white noise: the highest floor that a view shows, capped by every upper bound.

    The first two of views[:, row] are written here, and any others are given. So are features 12 to 15 of the score.
    """
    rows, planes, height, _ = excerpt.filled.shape
    levels = np.empty(len(window.bands))
    for row in range(rows):
        own, features = views[:, row], score.features[row]
        fine, error, trust = _by_cells(found, row, features)

        power, found.brightness[row] = _periodogram(excerpt.filled[row].reshape(planes, -1), window)
        of_unit_noise = EXPONENTIAL_QUARTILE * excerpt.present[row]  # the lower quartile that it would give
        for band in range(levels.size):
            levels[band] = quantile(power[window.bands[band]], 0.25) / of_unit_noise
        found.coarse[row] = quantile(power[window.lowest], 0.25) / of_unit_noise
        own[0, 0], own[0, 1], own[0, 2] = _by_frequency(levels, window.flicker, window.error)
        own[0, 2] -= excerpt.false_floor[row]
        own[1, 0], own[1, 1], own[1, 2] = _by_neighbours(excerpt.live[row].reshape(planes * height, -1), own[0, 1])
        found.broadband[row] = own[0, 0]
        # A floor is level in the upper part of the periodogram too, and spikes leave most neighbours alike.
        features[10] = 2 * ramp(abs(math.log(levels[1] / levels[3])), 0.0, 2.0)
        features[11] = 3 * ramp(math.log(fine / own[1, 1]), 0.0, 3.0)

        least_upper = fine * math.exp(CONFIDENCE * error)
        for view in own:
            least_upper = np.fmin(least_upper, view[0])
        shown = np.fmax(noise.share_of(score, row) * trust * ramp(fine / least_upper, 2.0, 1.0) * fine, 0.0)
        for view in own:
            upper, level, lower = view[0], view[1], view[2]
            # A view whose level another refutes has seen signal. So may one whose floor is a small part of its level.
            credit = ramp(level / least_upper, 2.0, 1.0) * ramp(lower / level, 0.2, 0.5)
            shown = np.fmax(shown, credit * np.minimum(SLACK * lower, math.sqrt(level * upper)))
        found.most[row] = np.fmin(fine, least_upper)
        found.variance[row] = np.fmin(found.most[row], shown * for_size)
