"""The decimated transform of a stack, with symmetric edges.

A *pyramid* is a list of levels, finest first. Each has shape (rows, bands, depth, height, width), with the bands in the
order of PyWavelets' names: aa, ad, da, dd.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from fastnmm._denoise.transforms.wavelets import Transform, dimensions, filter_pair
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Box, Shape, box_corner, box_shape, even_tile, grid, pieces_needed, region
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._kernels.cpu.wavelet.decimated import Level, transform
from fastnmm._types import Array

ORIGIN = 0, 0, 0
# The pairs of samples along each axis that one task takes, by the number of dimensions: a few megabytes.
_TASK = {1: (1, 1, 1 << 17), 2: (1, 64, 2048), 3: (24, 48, 64)}
LARGEST_TASK = 1 << 21  # a huge signal gets larger tasks, and so spends less time with the GIL
FEWEST_TASKS = 16


@functools.lru_cache(16)
def _boxes(shape: Shape) -> list[Box]:
    """Return boxes with even corners, for tasks."""
    pairs = tuple(pieces_needed(length, 2) for length in shape)
    usual = region(pairs, _TASK[dimensions(shape)], min(math.prod(pairs) // FEWEST_TASKS, LARGEST_TASK))
    return grid(shape, [2 * length for length in even_tile(pairs, usual)])


@functools.lru_cache(16)
def level_shapes(shape: Shape, own: Transform) -> list[Shape]:
    """Return the shape of each level of one row's pyramid."""
    shapes = []
    for _ in range(own.levels):
        shape = (1,) * (3 - own.ndim) + tuple((length + len(own.wavelet) - 1) // 2 for length in shape[-own.ndim :])
        shapes.append((1 << own.ndim, *shape))
    return shapes


def decompose(
    read: Callable[[Box], tuple[Array, Shape]], shape: Shape, own: Transform, idle: Array, workers: int | None
) -> list[Array]:
    """Return the pyramid of a stack of `shape`.

    `read` gives the samples of a box with a filter's length around it, and where they start. The later levels are put
    in the flat array `idle` for as long as it has room.
    """
    pyramid: list[Array] = []
    for level_shape in level_shapes(shape[1:], own):
        size = shape[0] * math.prod(level_shape)
        if pyramid and size <= idle.size:
            level, idle = idle[:size], idle[size:]
        else:
            level = np.empty(size, idle.dtype)
        pyramid.append(level.reshape(-1, *level_shape))
    forward = np.empty((0, 0), idle.dtype), filter_pair(own.wavelet).astype(idle.dtype), own.ndim

    def start(box: Box) -> None:
        samples, origin = read(box)
        transform(Level(samples[:, None], origin, pyramid[0], *forward), box_corner(box), box_shape(box), ALONE)

    tasks.run(start, _boxes(shape[1:]), workers)
    team = tasks.team(workers)
    for finer, coarser in itertools.pairwise(pyramid):
        transform(Level(finer, ORIGIN, coarser, *forward), ORIGIN, finer.shape[2:], team)
    return pyramid


def rebuild(
    pyramid: list[Array],
    thresholds: Array,
    shape: Shape,
    own: Transform,
    write: Callable[[Box, Array], None],
    workers: int | None,
) -> None:
    """Use up a pyramid, soft-thresholded at thresholds[row, level, band], and `write` the result box by box."""
    dtype = pyramid[0].dtype
    by_level = np.array(thresholds.swapaxes(0, 1), dtype, order="C")
    # Each parity of sample meets its own taps of both filters, last first.
    taps = filter_pair(own.wavelet).reshape(2, -1, 2)[:, ::-1].T.reshape(2, -1).astype(dtype, "C")
    team = tasks.team(workers)
    while len(pyramid) > 1:
        level = Level(pyramid[-2], ORIGIN, pyramid.pop(), by_level[len(pyramid)], taps, own.ndim)
        transform(level, ORIGIN, level.samples.shape[2:], team)

    def finish(box: Box) -> None:
        corner, size = box_corner(box), box_shape(box)
        estimate = np.empty((len(thresholds), 1, *size), dtype)
        transform(Level(estimate, corner, pyramid[0], by_level[0], taps, own.ndim), corner, size, ALONE)
        write(box, estimate[:, 0])

    tasks.run(finish, _boxes(shape), workers)
    pyramid.clear()
