"""Checks on the white noise of short lines, whose few cells cannot tell it from a chord or from a random walk.

These use every sample of the line at once.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import bounds
from fastnmm._denoise.noise.rings import Level
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape
from fastnmm._kernels.wavelet.noise import run_products

LENGTHS = range(32, 2048)  # a shorter line says too little even so, and a longer one has cells enough

LONGEST_RUN = 24  # samples, which can predict eleven tones
ROUNDING = 1e-14  # of the greatest eigenvalue, in the least
ABOVE_PREDICTION = 1.3  # a variance so many times the least that prediction leaves is seldom noise alone

LONGEST_WALK = 512
MOST_DEAD = 0.1  # of the samples; their steps count as 0
WALK_TEXTURE = 1.6  # the coarse power over the fine, at least
WALK_SPREAD = 3.0  # the same for the whole line's variance
WALK_STEPS = 10.0  # a typical step's square over the fine power, at most: a walk has about 3, and a steep curve more
JUMP = 9.0  # times that square
WITHIN_ONE_SIGMA = 0.68  # of normal steps
LEAST_SHARE = 0.5  # of the fine power, that the steps must show to be noise
UNRELATED = 0.22  # a correlation of steps that is nearer to a walk's 0 than to the −1/2 of noise


def applies(shape: Shape) -> bool:
    return dimensions(shape) == 1 and max(shape) in LENGTHS


def _by_prediction(lines: Array) -> Array:
    """The least variance of any mix of the samples in a run. Tones, and whatever repeats, leave only noise there."""
    length = min(lines.shape[1] // bounds.RUNS_FOR_A_SAMPLE, LONGEST_RUN)
    runs = lines.shape[1] - length + 1
    products = np.zeros((len(lines), length, length))
    run_products(lines - lines.mean(axis=1, keepdims=True), products)
    eigenvalues = np.linalg.eigvalsh(products)
    least = eigenvalues[:, 0] + ROUNDING * eigenvalues[:, -1]
    # Marchenko and Pastur's lower edge says how far below the variance chance takes the least.
    return np.asarray(least / (math.sqrt(runs) - math.sqrt(length)) ** 2)


def _by_prediction_between_gaps(line: Array) -> float:
    for length in LONGEST_RUN, *bounds.RUN_LENGTHS:
        least = bounds.least_variance(sliding_window_view(line, length))
        if least is not None:
            return least
    return math.inf


def _is_walk(lines: Array, dead: Array, level: Level) -> Array:
    """White noise makes each step undo the last, with a covariance of −σ². The steps of a walk are independent."""
    steps = np.diff(lines)
    steps -= np.median(steps, axis=1, keepdims=True)
    steps[dead[:, 1:] | dead[:, :-1]] = 0
    typical = np.quantile(steps**2, WITHIN_ONE_SIGMA, axis=1)
    steps[steps**2 > JUMP * typical[:, None]] = 0
    square = np.mean(steps**2, axis=1)
    next_to = np.mean(steps[:, 1:] * steps[:, :-1], axis=1)
    two_apart = np.mean(steps[:, 2:] * steps[:, :-2], axis=1)

    shows_little_noise = two_apart - next_to < LEAST_SHARE * level.variance  # a smooth signal adds alike to the two
    are_independent = (next_to > -UNRELATED * square) & (two_apart < UNRELATED * square)
    is_rough = (level.texture > WALK_TEXTURE * level.variance) & (typical < WALK_STEPS * level.variance)
    wanders = lines.var(axis=1) > WALK_SPREAD * level.variance
    return np.asarray(is_rough & wanders & (shows_little_noise | are_independent))


def safe_variance(tile: Tile, level: Level, variance: Array) -> Array:
    """For each row of a tile that holds whole lines: the `variance`, or less."""
    lines = tile.values.reshape(len(tile.values), -1).astype(float)
    dead = np.zeros(lines.shape, bool) if tile.dead is None else tile.dead.reshape(lines.shape)
    predicted = _by_prediction(lines)
    for row in np.flatnonzero(dead.any(axis=1)):
        predicted[row] = _by_prediction_between_gaps(np.where(dead[row], np.nan, lines[row]))

    safe = np.where(variance > ABOVE_PREDICTION * predicted, predicted, variance)
    if lines.shape[1] <= LONGEST_WALK:
        safe[_is_walk(lines, dead, level) & (dead.mean(axis=1) < MOST_DEAD)] = 0
    return safe
