"""Checks on the white noise of small signals, whose few cells cannot tell it from a chord or from a random walk.

These use every sample at once.
"""

import math

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import prediction, walks
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

SHORTEST_LINE = 32  # in a shorter one, even a few clean tones look like noise
SMALLEST_BLOCK = 100  # the same, for the samples of an image or a volume with no such line
LARGE = 1 << 11  # samples: such a signal has cells enough, and patches with a fine spectrum
THIN = 32  # unless only one of its sides is as long as this
LARGE_IF_THIN = 1 << 14

LEAST_LIVE = 0.9  # of the samples, in a line whose steps are tested


def applies(shape: Shape) -> bool:
    is_thin = 1 < sorted(shape)[1] < THIN
    return math.prod(shape) < (LARGE_IF_THIN if is_thin else LARGE)


def most_noise(tile: Tile) -> Array:
    """The variance that each row allows, from a signal's first tile, which is all or most of it."""
    stack = tile.values.astype(float)
    shape = stack.shape[1:]
    if max(shape) < SHORTEST_LINE and math.prod(shape) < SMALLEST_BLOCK:
        return np.zeros(len(stack))

    live = np.ones(stack.shape, bool) if tile.dead is None else ~tile.dead
    most = prediction.least_variance(stack, live)
    if dimensions(shape) == 1:
        lines = stack.reshape(len(stack), -1)
        live = live.reshape(lines.shape)
        most[walks.could_be_walks(lines, live) & (live.mean(axis=1) > LEAST_LIVE)] = 0
    return most
