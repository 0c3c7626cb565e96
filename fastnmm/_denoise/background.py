"""The still background of a stack of like frames.

Wavelets average over a few frames only. So where the frames share a scene, their mean is denoised as an image, and the
gates see only how each frame differs from it. What moves or flashes is in that difference.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise import gaps, records
from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.preparation import Preparation
from fastnmm._engine.tiles import Piece, Read, Scan, Shape, Tiles, even_tile, grid, region
from fastnmm._types import Floats, Integers, Mask

FEWEST_FRAMES = 16  # the wavelets reach over half as many
LAG = 4  # samples, over which a scene has changed more than its noise
STILL = 0.5  # of the change across a frame: the most that may happen between frames
PROBED_TILES = 4
BOX = 32, 64  # the least that is read at once: frames, and samples along the other axes
READ_AT_ONCE = 1 << 19  # samples, by one task
READ_IN_A_PASS = 1 << 26  # samples, whose sums are held together
COPIES = 8  # of a piece, that a task holds


class MeanFrame(NamedTuple):
    """In working units, with shape (signals, channels, depth, height, width) and length 1 along the frames."""

    mean: Floats  # NaN where no frame has a live sample
    sigma: Floats


def still_axes(tiles: Sequence[Tile], shape: Shape, channels: int) -> Mask:
    """Return for each signal and axis whether it seems to index frames of one scene. At most one axis does."""
    signals = len(tiles[0].values) // channels
    cores = [tile.crop(tile.values) for tile in tiles[:PROBED_TILES]]
    if min(shape) <= LAG or min(min(core.shape[1:]) for core in cores) <= LAG:
        return np.zeros((signals, 3), bool)

    def mean_square(axis: int, lag: int) -> Floats:
        along = [core.swapaxes(1, axis) for core in cores]
        squares = [np.square(core[:, lag::LAG] - core[:, :-lag:LAG]).reshape(signals, -1) for core in along]
        return np.asarray(np.concatenate(squares, axis=1).mean(axis=1, dtype=float))

    near, far = (np.stack([mean_square(axis, lag) for axis in SPACE], axis=1) for lag in (1, LAG))
    # Along the frames, the difference between neighbours is the noise, and anything more is the scene's change.
    least, second, _ = np.sort(far).T[..., None]
    return np.asarray((far == least) & (far - near < STILL * (second - near)) & (np.array(shape) >= FEWEST_FRAMES))


def mean_frame(tiles: Tiles, preparation: Preparation, axis: int) -> MeanFrame:
    """Return the mean of each signal's live samples along one of its three axes. It reads the array once."""
    shape = tiles.axes.signal_shape
    scan = functools.partial(_add_frames, preparation, shape, axis)
    stacks = tiles.within_memory(COPIES * READ_AT_ONCE * tiles.dtype.itemsize).scan(scan)
    order = np.argsort(np.concatenate([numbers for numbers, _ in stacks]))
    total, variance, count = np.concatenate([sums for _, sums in stacks], axis=1)[:, order]
    count[count == 0] = np.nan
    return MeanFrame(total / count, np.sqrt(np.maximum(variance, 0)) / count)


def _add_frames(preparation: Preparation, shape: Shape, axis: int, numbers: Integers) -> Scan[Floats]:
    """Return the sums of the values, of their variances and of ones, over the live samples along an axis."""
    own = records.of_signals(preparation, len(preparation.noise.sigma), numbers)
    rows = own.noise.sigma.size
    smallest = even_tile(shape, [BOX[other != axis] for other in range(3)])
    frames = smallest[axis] * max(READ_IN_A_PASS * shape[axis] // (rows * math.prod(shape) * smallest[axis]), 1)
    passes: dict[int, list[Read]] = {}
    for box in grid(shape, region(shape, smallest, READ_AT_ONCE // rows)):
        read = Read(functools.partial(_sums, own, axis), [box], gaps.margin(shape))
        passes.setdefault(box[axis].start // frames, []).append(read)

    sums = np.zeros((3, rows, *(1 if other == axis else length for other, length in enumerate(shape))))
    for reads in passes.values():
        for read, part in zip(reads, (yield reads), strict=True):
            place = [slice(None) if other == axis else side for other, side in enumerate(read.boxes[0])]
            sums[:, :, *place] += part
    return sums.reshape(3, *own.noise.sigma.shape, *sums.shape[2:])


def _sums(preparation: Preparation, axis: int, pieces: list[Piece]) -> Floats:
    tile = preparation.prepare(pieces[0])
    live = tile.live()
    local_variance = (
        preparation.noise.local_variance(tile.values) if tile.local_variance is None else tile.local_variance
    )
    terms = live * tile.crop(tile.values), live if local_variance is None else live * tile.crop(local_variance), live
    sums = np.stack([term.sum(1 + axis, float, keepdims=True) for term in terms])
    sums[1] *= preparation.noise.scale.reshape(-1, 1, 1, 1) ** 2
    return sums
