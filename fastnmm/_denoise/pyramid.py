"""The decimated transform of a stack, with symmetric edges. A level has shape (rows, bands, depth, height, width)."""

import math
from collections.abc import Callable

import numpy as np

from fastnmm._denoise import banks
from fastnmm._engine import pool
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Box, Corner, Shape, box_corner, box_shape, even_tile, grid
from fastnmm._kernels.wavelet import decimated

ORIGIN = 0, 0, 0
_BOX = {1: (1, 1, 1 << 17), 2: (1, 64, 2048), 3: (24, 48, 64)}  # coefficients of each band that one task makes


def _boxes(shape: Shape, ndim: int, scale: int) -> list[Box]:
    return grid(
        shape, [scale * length for length in even_tile(tuple(-(-length // scale) for length in shape), _BOX[ndim])]
    )


def _corner_and_size(box: Box) -> tuple[Corner, Corner]:
    depth, height, width = box_shape(box)
    return box_corner(box), (depth, height, width)


def decompose(
    read: Callable[[Box], tuple[Array, Corner]],
    shape: Shape,
    wavelet: banks.Wavelet,
    ndim: int,
    levels: int,
    idle: Array,
    workers: int | None,
) -> list[Array]:
    """Every level of a stack of `shape`, finest first.

    `read` gives the samples that a box of the first level needs, and where they start. The later levels are put in the
    flat array `idle` for as long as it has room.
    """
    taps = banks.filter_pair(wavelet).astype(idle.dtype)
    pyramid: list[Array] = []

    def task(box: Box) -> None:
        values, origin = (pyramid[-2], ORIGIN) if len(pyramid) > 1 else read(box)
        values = values.reshape(shape[0], -1, *values.shape[-3:])
        decimated.analyse(values, origin, taps, ndim, *_corner_and_size(box), pyramid[-1])

    for _ in range(levels):
        halved = ((length + len(wavelet) - 1) // 2 for length in shape[-ndim:])
        shape = (shape[0], 1 << ndim, *(1,) * (3 - ndim), *halved)
        if pyramid and math.prod(shape) <= idle.size:
            room, idle = np.split(idle, [math.prod(shape)])
            pyramid.append(room.reshape(shape))
        else:
            pyramid.append(np.empty(shape, idle.dtype))
        pool.run(task, _boxes(shape[2:], ndim, 1), workers)
    return pyramid


def rebuild(
    pyramid: list[Array],
    cuts: Array,
    shape: Shape,
    wavelet: banks.Wavelet,
    write: Callable[[Box, Array], None],
    workers: int | None,
) -> None:
    """Use up a pyramid, soft-thresholded at cuts[row, level, band], and `write` the result box by box."""
    ndim, dtype = pyramid[0].shape[1].bit_length() - 1, pyramid[0].dtype
    taps = np.array([banks.filter_pair(wavelet)[:, parity::2][:, ::-1].ravel() for parity in (0, 1)], dtype)
    by_level = np.ascontiguousarray(cuts.swapaxes(0, 1), dtype)

    def climb(box: Box) -> None:
        decimated.synthesise(
            pyramid[-1], by_level[len(pyramid) - 1], taps, ndim, *_corner_and_size(box), pyramid[-2], ORIGIN
        )

    def finish(box: Box) -> None:
        estimate = np.empty((len(cuts), 1, *box_shape(box)), dtype)
        decimated.synthesise(pyramid[0], by_level[0], taps, ndim, *_corner_and_size(box), estimate, box_corner(box))
        write(box, estimate[:, 0])

    while len(pyramid) > 1:
        pool.run(climb, _boxes(pyramid[-2].shape[2:], ndim, 2), workers)
        pyramid.pop()
    pool.run(finish, _boxes(shape, ndim, 2), workers)
