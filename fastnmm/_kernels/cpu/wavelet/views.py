"""Views of the data, each of which bounds the variance of its white noise from above and from below.

A signal only adds power, so any level that a view sees is an upper bound. A signal's power also falls with frequency,
so a level that stays the same from coarse to fine is a floor of noise, and that is a lower bound. A view is three
variances: its upper bound, what it would take for the noise, and the part of that which is surely a floor.

What cannot be measured is NaN, which then counts as no evidence.
"""

import math
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import helper, kernel, leaf_helper
from fastnmm._types import Array

View = tuple[float, float, float]

CONFIDENCE = 2.5  # standard errors, for every bound
TOLERANCE = 1.4  # on a bound from a low quantile: Student's t with 4 degrees of freedom lowers one so much
SLACK = 1.6  # shrinking does no harm until it assumes twice the true variance, and this keeps inside that
FEW_CELLS = 16  # with so few, those with twice the texture of noise are needed too
OUTLIER_SCORE = 4.0  # noise passes it so seldom that leaving such cells out needs no correction
LOWER_QUARTILE_SCORE = -0.6745
EXPONENTIAL_QUARTILE = -math.log(3 / 4)
SQUARE_OCTILE = 0.157311**2  # of a standard normal
INFINITE_BITS = 0x7F800000  # of a float32

TREND, LOW, MIDDLE, HIGH, TOP = range(5)  # the rings of a cell's coefficients
# The columns of what is found for each row. The features of the floor's score follow them.
VARIANCE, ERROR, TEXTURE, RISE, FALSE_FLOOR, UPPER, SHOWN, BROADBAND, COARSE, FEATURES = range(10)


@helper
def ramp(values: Any, zero: float, one: float) -> Any:
    """Return 0 at `zero` and 1 at `one`, straight between them and level beyond. NaN gives 0.

    It stands wherever a test would, so that no small change in the data makes a large one in the result.
    """
    return np.fmin(np.fmax((values - zero) / (one - zero), 0.0), 1.0)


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
def _clip(value: float, least: float, greatest: float) -> float:
    return least if value < least else greatest if value > greatest else value


@leaf_helper
def _count_under(keys: Array, limit: int) -> int:
    count = np.int32(0)
    for i in range(keys.size):
        count = np.int32(count + (keys[i] < np.uint32(limit)))
    return int(count)


@helper
def _quantile(powers: Array, share: float) -> float:
    """Return a quantile of the finite float32 powers. It is built a bit at a time, since counting runs on vectors."""
    keys = powers.view(np.uint32)
    count = _count_under(keys, INFINITE_BITS)
    found = 0
    for bit in range(30, -1, -1):
        if _count_under(keys, found | 1 << bit) <= int(share * count):
            found |= 1 << bit
    return float(np.uint32(found).view(np.float32)) if count else np.nan


@helper
def _pool(power: Array, sizes: Array, ring: int, usable: Array) -> Array:
    """Return each cell's power in a ring and the next together, or NaN if it is not usable."""
    share = sizes[ring] / (sizes[ring] + sizes[ring + 1])
    pooled = np.empty(usable.size, np.float32)
    for i in range(usable.size):
        pooled[i] = share * power[ring, i] + (1 - share) * power[ring + 1, i] if usable[i] else np.nan
    return pooled


@helper
def _quiet_level(power: Array, sizes: Array, usable: Array, count: float, weights: Array, found: Array) -> None:
    """Write the quiet cells' fine power, its relative error, their coarser power, and the weights that average them.

    Cells are chosen by their coarse coefficients and measured by their fine ones, so the choice adds no bias. `count`
    of the usable ones are independent.
    """
    freedom = sizes[HIGH] + sizes[TOP]
    fine, texture = _pool(power, sizes, HIGH, usable), _pool(power, sizes, LOW, usable)
    quartile = _quantile(texture, 0.25)
    quietest = fine.copy()
    for i in range(fine.size):
        quietest[i] = fine[i] if texture[i] <= quartile else np.nan
    # Any cell whose texture could be the noise itself is quiet too. Where cells are few, more of them are needed.
    most = _quantile(quietest, 0.5) / _chi_square_quantile(freedom, 0.0) * (1 + math.sqrt(FEW_CELLS / count))
    most_fine = most * _chi_square_quantile(freedom, OUTLIER_SCORE)

    total = chosen = 0.0
    for i in range(fine.size):
        weights[i] = texture[i] <= max(quartile, most) and fine[i] <= most_fine
        total += fine[i] if weights[i] else 0.0
        chosen += weights[i]
    weights /= chosen
    found[VARIANCE] = total / chosen
    found[ERROR] = math.sqrt(2 / np.float64(freedom) * usable.sum() / (chosen * count))
    found[TEXTURE] = quartile / _chi_square_quantile(sizes[LOW] + sizes[MIDDLE], LOWER_QUARTILE_SCORE)


@kernel
def quiet_levels(power: Array, sizes: Array, counts: Array, weights: Array, found: Array) -> None:
    """Write the level of each group of cells in power[group, ring, cell]."""
    usable = np.ones(power.shape[2], np.bool_)
    for group in range(len(power)):
        _quiet_level(power[group], sizes, usable, counts[group], weights[group], found[group])


@helper
def _unclipped(least: Array, greatest: Array, usable: Array) -> Array:
    """Return the usable cells less those that touch the ends of the range, unless few remain. Clipping looks quiet."""
    bottom, top = np.inf, -np.inf
    for i in range(usable.size):
        if usable[i]:
            bottom, top = min(bottom, least[i]), max(top, greatest[i])
    inside = usable.copy()
    for i in range(usable.size):
        inside[i] = usable[i] and least[i] > bottom and greatest[i] < top
    return inside if inside.sum() >= max(usable.sum() / 4, 2 * FEW_CELLS) else usable


@helper
def _mean(values: Array, weights: Array) -> float:
    total = weight = 0.0
    for i in range(values.size):
        total += values[i] * weights[i] if weights[i] else 0.0
        weight += weights[i]
    return total / weight


@helper
def _rise_with_brightness(power: Array, sizes: Array, mean: Array, complete: Array, independent: float) -> float:
    """Return the correlation of fine power and mean among the cells that look white, in standard errors."""
    fine, texture = _pool(power, sizes, HIGH, complete), _pool(power, sizes, LOW, complete)
    looks_white = texture < np.float32(1.5) * fine
    logs = np.log(fine)
    mean_mean, mean_log = _mean(mean, looks_white), _mean(logs, looks_white)
    products = of_means = of_logs = 0.0
    for i in range(mean.size):
        if looks_white[i]:
            products += (mean[i] - mean_mean) * (logs[i] - mean_log)
            of_means += (mean[i] - mean_mean) ** 2
            of_logs += (logs[i] - mean_log) ** 2
    return products * math.sqrt(looks_white.sum() * independent / (of_means * of_logs))


@helper
def _lower_quartile(power: Array, usable: Array) -> float:
    kept = np.empty(usable.size, np.float32)
    for i in range(usable.size):
        kept[i] = power[i] if usable[i] else np.nan
    return _quantile(kept, 0.25)


@kernel
def view_cells(
    figures: Array, sizes: Array, complete: Array, clear: Array, false_floor: Array, independent: float, out: Array
) -> None:
    """Write the level of each row's quiet cells, and what tells a floor of noise from the tail of a texture.

    `figures` are those of `cell_powers`. Most features are logs of ratios, cut off where more would say nothing new.
    """
    weights = np.empty(figures.shape[2])
    squares, skewness = np.empty_like(weights), np.empty_like(weights)
    for row in range(len(figures)):
        power, found = figures[row], out[row]
        mean, least, greatest, second, third = power[-5], power[-4], power[-3], power[-2], power[-1]
        usable = _unclipped(least, greatest, complete[row] & clear[row])
        _quiet_level(power, sizes, usable, usable.sum() * independent, weights, found)
        variance, error = found[VARIANCE], _clip(found[ERROR], 0.0, 1.0)
        found[RISE] = _rise_with_brightness(power, sizes, mean, complete[row], independent)
        found[FALSE_FLOOR] = _mean(false_floor[row], weights)

        # The choice of quiet cells lowers their coarse rings, so each of those is read from its own lower quartile.
        low = _lower_quartile(power[LOW], usable) / _chi_square_quantile(sizes[LOW], LOWER_QUARTILE_SCORE)
        middle = _lower_quartile(power[MIDDLE], usable) / _chi_square_quantile(sizes[MIDDLE], LOWER_QUARTILE_SCORE)
        brightness = _mean(mean, clear[row])
        for i in range(weights.size):
            squares[i] = (mean[i] - brightness) ** 2
            skewness[i] = np.fmax(abs(third[i]) / (second[i] * math.sqrt(second[i])), 0.0)
        shading = _clip(math.log(_mean(squares, clear[row]) * sizes.sum() / low), 0.0, 6.0)

        features = found[FEATURES:]
        # A floor is level from ring to ring.
        features[0] = _clip(math.log(_lower_quartile(power[TREND], usable) / variance), -1.0, 4.0)
        features[1] = _clip(abs(math.log(low / variance)), 0.0, 4.0)
        features[2] = _clip(features[1], 0.0, 1.0)
        features[3] = _clip(abs(math.log(middle / variance)), 0.0, 1.0)
        features[4] = _clip(abs(math.log(_mean(power[HIGH], weights) / _mean(power[TOP], weights))), 0.0, 3.0)
        # It lies under a scene, whose edges skew other cells and leave the quiet ones normal.
        features[5] = shading
        features[6] = _clip(_mean(skewness, clear[row]), 0.0, 0.6)
        features[7] = _clip(_mean(skewness, weights), 0.0, 1.5)
        # Few cells may look level by chance.
        features[8] = error
        features[9] = error * shading


@helper
def _band_level(transform: Array, band: Array) -> float:
    """Return the variance of white noise whose periodogram would have the same lower quartile."""
    powers = np.empty(band.size, np.float32)
    for i in range(band.size):
        coefficient = transform[np.uint64(band[i])]
        powers[i] = coefficient.real**2 + coefficient.imag**2
    return _quantile(powers, 0.25) / EXPONENTIAL_QUARTILE


@helper
def _by_frequency(levels: Array, flicker: Array, error: float) -> View:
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
def _by_neighbours(lines: Array, broadband: float) -> View:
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
    first, third = _quantile(firsts, 1 / 8) / (2 * SQUARE_OCTILE), _quantile(thirds, 1 / 8) / (20 * SQUARE_OCTILE)
    # Squaring doubles a relative error.
    first_error = 2 * quantile_error(_count_under(firsts.view(np.uint32), INFINITE_BITS) / 8)
    third_error = 2 * quantile_error(_count_under(thirds.view(np.uint32), INFINITE_BITS) / 8)
    upper = TOLERANCE * np.fmin(first * math.exp(CONFIDENCE * first_error), third * math.exp(CONFIDENCE * third_error))
    least = np.minimum(first, third)
    lower = floor(np.maximum(first, third), least, math.hypot(first_error, third_error), 5 / 3)
    return upper, least, lower * ramp(broadband / upper, 1.0, 2.0)


@kernel
def weigh_views(
    lines: Array,
    transform: Array,
    bands: Array,
    lowest: Array,
    flicker: Array,
    error: float,
    flaws: Array,
    views: Array,
    out: Array,
) -> None:
    """Write the first two of views[row] from an excerpt's lines and windowed transform, and then what they all show.

    flaws[row] is the share of the excerpt that is present, and the false floor of its gaps. `out` is from `view_cells`.
    """
    levels = np.empty(len(bands))
    for row in range(len(lines)):
        present, false_floor, own, found = flaws[row, 0], flaws[row, 1], views[row], out[row]
        for band in range(len(bands)):
            levels[band] = _band_level(transform[row], bands[band]) / present
        own[0, 0], own[0, 1], own[0, 2] = _by_frequency(levels, flicker, error)
        own[0, 2] -= false_floor
        own[1, 0], own[1, 1], own[1, 2] = _by_neighbours(lines[row], own[0, 1])
        found[BROADBAND] = own[0, 0]
        found[COARSE] = _band_level(transform[row], lowest) / present
        # A floor is level in the upper part of the periodogram too, and spikes leave most neighbours alike.
        found[FEATURES + 10] = 2 * ramp(abs(math.log(levels[1] / levels[3])), 0.0, 2.0)
        found[FEATURES + 11] = 3 * ramp(math.log(found[VARIANCE] / own[1, 1]), 0.0, 3.0)

        least_upper = found[VARIANCE] * math.exp(CONFIDENCE * found[ERROR])
        for view in own:
            least_upper = np.fmin(least_upper, view[0])
        shown = 0.0
        for view in own:
            upper, level, lower = view[0], view[1], view[2]
            # A view whose level another refutes has seen signal. So may one whose floor is a small part of its level.
            credit = ramp(level / least_upper, 2.0, 1.0) * ramp(lower / level, 0.2, 0.5)
            shown = np.fmax(shown, credit * np.minimum(SLACK * lower, math.sqrt(level * upper)))
        found[UPPER], found[SHOWN] = least_upper, shown
