"""A bound on the white noise of a small signal: the least variance of any mix of the samples in a window.

Some mix cancels a few tones, or whatever repeats, and leaves only the noise.
"""

import functools
import math

import numpy as np

from fastnmm._denoise.boxes import SPACE, slide
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape, pieces_needed
from fastnmm._kernels.cpu.wavelet.noise import window_products

# By the number of dimensions. A wide window cancels more tones, and a narrow one fits between more gaps.
SIDES = {1: (24, 12, 8, 5, 3), 2: (5, 3, 2), 3: (3, 2)}
SIDES_IN_AN_AXIS = 3  # so that a window has room to move
PLACES_FOR_A_SAMPLE = 2  # at least, for each sample of a window
ROUNDING = 1e-14  # of the greatest eigenvalue, in the least


def products(stack: Array, live: Array, window: Shape) -> tuple[Array, Array]:
    """For each row, the products of a window's samples, added over the places where all are live; and their count."""
    complete = live
    for axis, side in zip(SPACE, window, strict=True):
        complete = slide(complete, axis, side, np.logical_and)
    starts = np.zeros(stack.shape)
    starts[tuple(map(slice, complete.shape))] = complete

    rows = len(stack)
    offsets = np.ravel_multi_index(tuple(np.indices(window)), stack.shape[1:]).ravel()
    sums = np.empty((rows, offsets.size, offsets.size))
    window_products(stack.reshape(rows, -1), starts.reshape(rows, -1), offsets, sums)
    return sums, complete.sum(SPACE)


@functools.lru_cache(16)
def _even_and_odd(size: int) -> list[Array]:
    """Orthonormal mixes that read the same backwards, but for their sign. They cancel tones with half the weights."""
    identity = np.eye(size)
    even = (identity + identity[::-1])[: pieces_needed(size, 2)]
    odd = (identity - identity[::-1])[: size // 2]
    return [mixes / np.linalg.norm(mixes, axis=1, keepdims=True) for mixes in (even, odd)]


def _least_in(window: Shape, stack: Array, live: Array) -> Array:
    """It is infinite for a row in which the window has too few places."""
    size = math.prod(window)
    sums, places = products(stack, live, window)
    eigenvalues = np.hstack([np.linalg.eigvalsh(mixes @ sums @ mixes.T) for mixes in _even_and_odd(size)])
    least = eigenvalues.min(axis=1) + ROUNDING * eigenvalues.max(axis=1)

    # Marchenko and Pastur's lower edge says how far below the variance chance takes the least.
    edge = (np.sqrt(places) - math.sqrt(size / 2)) ** 2
    has_room = places >= PLACES_FOR_A_SAMPLE * size
    return np.asarray(np.divide(least, edge, out=np.full(len(least), np.inf), where=has_room))


def least_variance(stack: Array, live: Array) -> Array:
    """For each row of a contiguous float64 stack, from the widest window that fits between its gaps."""
    shape = stack.shape[1:]
    centred = stack - stack.mean(SPACE, keepdims=True)
    least = np.full(len(stack), np.inf)
    for side in SIDES[dimensions(shape)]:
        rows = np.flatnonzero(least == np.inf)
        if not rows.size:
            break
        window = tuple(min(side, pieces_needed(length, SIDES_IN_AN_AXIS)) for length in shape)
        least[rows] = _least_in(window, centred[rows], live[rows])
    return least
