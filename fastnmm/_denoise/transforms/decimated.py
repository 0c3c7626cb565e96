"""The decimated transform of a stack, with symmetric edges.

A *pyramid* is a list of levels, finest first. Each has shape (rows, bands, depth, height, width), with the bands in the
order of PyWavelets' names: aa, ad, da, dd.
"""

import math
from collections.abc import Callable

import numpy as np

from fastnmm._denoise.transforms.wavelets import Transform, filter_pair
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Box, Corner, Shape
from fastnmm._engine.tiles.geometry import box_corner, box_shape, box_size, even_tile, grid, pieces_needed, region
from fastnmm._kernels.cpu.wavelet import decimated
from fastnmm._types import Array

ORIGIN = 0, 0, 0
# The coefficients of each band that one task makes, by the number of dimensions: about half a megabyte.
_TASK = {1: (1, 1, 1 << 17), 2: (1, 64, 2048), 3: (24, 48, 64)}
LARGEST_TASK = 1 << 21  # a huge level gets larger tasks, and so spends less time with the GIL
FEWEST_TASKS = 16


def _boxes(shape: Shape, ndim: int, multiple: int) -> list[Box]:
    """Return boxes for tasks, whose corners lie on a multiple."""
    coarse = tuple(pieces_needed(length, multiple) for length in shape)
    usual = region(coarse, _TASK[ndim], min(math.prod(coarse) // FEWEST_TASKS, LARGEST_TASK))
    return grid(shape, [multiple * length for length in even_tile(coarse, usual)])


def decompose(
    read: Callable[[Box], tuple[Array, Corner]], shape: Shape, transform: Transform, idle: Array, workers: int | None
) -> list[Array]:
    """Return the pyramid of a stack of `shape`.

    `read` gives the samples that a box of the first level needs, and where they start. The later levels are put in the
    flat array `idle` for as long as it has room.
    """
    ndim = transform.ndim
    rows = shape[0]
    taps = filter_pair(transform.wavelet).astype(idle.dtype)
    pyramid: list[Array] = []

    def analyse(box: Box) -> None:
        values, origin = (pyramid[-2], ORIGIN) if len(pyramid) > 1 else read(box)
        values = values.reshape(rows, -1, *values.shape[-3:])
        decimated.analyse(values, origin, taps, ndim, box_corner(box), box_size(box), pyramid[-1])

    for _ in range(transform.levels):
        halved = [(length + len(transform.wavelet) - 1) // 2 for length in shape[-ndim:]]
        shape = (rows, 1 << ndim, *(1,) * (3 - ndim), *halved)
        if pyramid and math.prod(shape) <= idle.size:
            level, idle = np.split(idle, [math.prod(shape)])
            pyramid.append(level.reshape(shape))
        else:
            pyramid.append(np.empty(shape, idle.dtype))
        tasks.run(analyse, _boxes(shape[2:], ndim, 1), workers)
    return pyramid


def rebuild(
    pyramid: list[Array],
    thresholds: Array,
    shape: Shape,
    transform: Transform,
    write: Callable[[Box, Array], None],
    workers: int | None,
) -> None:
    """Use up a pyramid, soft-thresholded at thresholds[row, level, band], and `write` the result box by box."""
    ndim = transform.ndim
    dtype = pyramid[0].dtype
    pair = filter_pair(transform.wavelet)
    taps = np.array([pair[:, parity::2][:, ::-1].ravel() for parity in (0, 1)], dtype)
    by_level = np.array(thresholds.swapaxes(0, 1), dtype, order="C")

    def synthesise(box: Box, out: Array, origin: Corner) -> None:
        level = len(pyramid) - 1
        decimated.synthesise(pyramid[level], by_level[level], taps, ndim, box_corner(box), box_size(box), out, origin)

    def finish(box: Box) -> None:
        estimate = np.empty((len(thresholds), 1, *box_shape(box)), dtype)
        synthesise(box, estimate, box_corner(box))
        write(box, estimate[:, 0])

    while len(pyramid) > 1:
        tasks.run(lambda box: synthesise(box, pyramid[-2], ORIGIN), _boxes(pyramid[-2].shape[2:], ndim, 2), workers)
        pyramid.pop()
    tasks.run(finish, _boxes(shape, ndim, 2), workers)
