"""The still background of a stack of like frames.

Wavelets average over a few frames only. So where the frames share a scene, their mean is denoised as an image, and the
gates see only how each frame differs from it. What moves or flashes is in that difference.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fastnmm._denoise import filling, fitting, gaps, records, sampling, sigmas
from fastnmm._denoise.arguments import Data, Options
from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.fitting import Setup
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.layout import Layout
from fastnmm._denoise.packing import PLAIN
from fastnmm._denoise.preparation import Preparation
from fastnmm._denoise.sampling import Sample
from fastnmm._engine.tiles import Piece, Read, Shape, Tiles, box_shape, even_tile, grid, region, whole_box
from fastnmm._types import Array, Floats, Integers, Mask

FEWEST_FRAMES = 16  # the wavelets reach over half as many
LAG = 4  # samples, over which a scene has changed more than its noise
STILL = 0.5  # of the change across a frame: the most that may happen between frames
DETAIL = 3.0  # standard errors, beyond which a difference passes the gates
SIMPLER = 0.75  # of the detail: where a drifting scene begins to gain from its background
CHANCE = 0.05  # of the detail of noise alone
PROBED_TILES = 4
BOX = 32, 64  # the least that is read at once: frames, and samples along the other axes
READ_AT_ONCE = 1 << 19  # samples, by one task
READ_IN_A_PASS = 1 << 26  # samples, whose sums are held together
COPIES = 8  # of a piece, that a task holds


def frame_axis(setup: Setup, samples: list[Sample]) -> int | None:
    """Return which of the three axes indexes frames of one scene in most of the sampled signals, if any does."""
    if not setup.method.takes_background or min(setup.plan.shape) <= LAG:
        return None
    votes = []
    for sample in samples:
        survey = fitting.survey_of(setup, sample._replace(pieces=sample.pieces[:PROBED_TILES]))
        votes.append(_still_axes(survey.tiles, survey.shape, survey.channels))
    shares = np.concatenate(votes).mean(axis=0)
    return int(shares.argmax()) if shares.max() > 0.5 else None


def _still_axes(tiles: Sequence[Tile], shape: Shape, channels: int) -> Mask:
    """Return for each signal and axis whether it seems to index frames of one scene. At most one axis does."""
    signals = len(tiles[0].values) // channels
    cores = [tile.crop(tile.values) for tile in tiles]
    if min(min(core.shape[1:]) for core in cores) <= LAG:
        return np.zeros((signals, 3), bool)

    def mean_square(axis: int, lag: int) -> Floats:
        along = [core.swapaxes(1, axis) for core in cores]
        squares = [np.square(core[:, lag::LAG] - core[:, :-lag:LAG]).reshape(signals, -1) for core in along]
        return np.asarray(np.concatenate(squares, axis=1).mean(axis=1, dtype=float))

    near, far = (np.stack([mean_square(axis, lag) for axis in SPACE], axis=1) for lag in (1, LAG))
    # Along the frames, the difference between neighbours is the noise, and anything more is the scene's change.
    least, second, _ = np.sort(far).T[..., None]
    return np.asarray((far == least) & (far - near < STILL * (second - near)) & (np.array(shape) >= FEWEST_FRAMES))


def noise_of_frames(setup: Setup, sample: Sample) -> Preparation:
    return Preparation(fitting.measure_noise(setup, fitting.survey_of(setup, sample)), None)


def denoised_mean(tiles: Tiles, preparation: Preparation, axis: int) -> tuple[Array, Floats]:
    """Return the background, and its squared error in each signal and channel over the noise's scale².

    It is in working units, with shape (signals, channels, depth, height, width) and length 1 along the frames.
    """
    total, variance, count = _add_frames(tiles, preparation, axis)
    count[count == 0] = np.nan
    mean, sigma = total / count, np.sqrt(np.maximum(variance, 0)) / count

    options = Options(sigma, [2 + other for other in range(3) if other != axis], 1, workers=tiles.workers)
    layout = Layout.of(mean.shape, options.axes, options.channel_axis)
    given = sigmas.given_sigma(sigma, layout, tiles.workers)
    image = Data(mean.astype(tiles.dtype)).tiles(layout, tiles.workers, operand=given.map)
    limited, setup = fitting.set_up(image, layout, PLAIN, options, given, to_keep=False)
    samples = sampling.sample_tiles(limited, setup.plan)
    fitted = sampling.each_stack(functools.partial(fitting.fit_stack, setup), limited, setup.plan, samples)
    scene = fitting.apply_fit(image, setup.method, fitted)

    # What is not removed of the noise's variance stays as error.
    left = np.nan_to_num(sigma**2 - (mean - scene) ** 2).mean(axis=(2, 3, 4))
    scale = preparation.noise.scale
    rows = scene.reshape(-1, *scene.shape[2:])
    filling.fill(rows, np.isnan(rows), None, None)
    return scene, np.maximum(left, 0) / np.where(scale > 0, scale, np.inf) ** 2


def simplifies(preparation: Preparation, axis: int, samples: list[Sample]) -> bool:
    """Return whether the sampled frames have clearly less detail without their background, as drifting ones do not.

    Detail is about what the gates leave as error: the squared differences within a sum of a few frames, up to a limit.
    """
    detail = np.zeros(3)
    for sample in samples:
        own = records.of_signals(preparation, len(preparation.noise.sigma), sample.numbers)
        most = 2 * LAG * (DETAIL * own.noise.scale.reshape(-1, 1, 1, 1)) ** 2
        for piece in sample.pieces[:PROBED_TILES]:
            tile = own.prepare(piece.part(whole_box(piece.shape), (0, 0, 0)))
            assert tile.background is not None
            frames, scene = (np.moveaxis(stack, 1 + axis, 1) for stack in (tile.values, tile.background))
            count = frames.shape[1] // LAG
            runs = frames[:, : count * LAG].reshape(len(frames), count, LAG // 2, 2, *frames.shape[2:])
            even, odd = np.moveaxis(runs.sum(axis=2), 2, 0)
            for kind, sums in enumerate((even + odd, even + odd - LAG * scene, even - odd)):
                for steps in sums[:, :, 2:] - sums[:, :, :-2], sums[..., 2:] - sums[..., :-2]:
                    detail[kind] += np.minimum(steps * steps, most).sum()
    before, after, of_noise = detail
    return bool(after - of_noise <= SIMPLER * (before - of_noise) + CHANCE * of_noise)


def _add_frames(tiles: Tiles, preparation: Preparation, axis: int) -> Floats:
    """Return the sums of the values, of their variances and of ones, over the live samples along an axis."""
    shape, channels = tiles.axes.signal_shape, tiles.axes.channels
    smallest = even_tile(shape, [BOX[other != axis] for other in range(3)])
    boxes = grid(shape, region(shape, smallest, READ_AT_ONCE // channels))
    boxes.sort(key=lambda box: box[axis].start)  # a pass then needs few chunks, if those are frames
    reads = [Read(group, [box]) for group in tiles.axes.groups() for box in boxes]
    at_once = max(READ_IN_A_PASS // (tiles.axes.stack_length * channels * math.prod(box_shape(boxes[0]))), 1)

    frame = [1 if other == axis else length for other, length in enumerate(shape)]
    sums = np.zeros((3, tiles.axes.signal_count, channels, *frame))
    tiles = tiles.within_memory(COPIES * READ_AT_ONCE * tiles.dtype.itemsize)
    for start in range(0, len(reads), at_once):
        some = reads[start : start + at_once]
        parts = tiles.read(functools.partial(_sums, preparation, axis), some, gaps.margin(shape))
        for (group, (box,)), part in zip(some, parts, strict=True):
            place = [slice(None) if other == axis else side for other, side in enumerate(box)]
            sums[:, group.start : group.stop, :, *place] += part.reshape(3, len(group), channels, *part.shape[2:])
    return sums


def _sums(preparation: Preparation, axis: int, numbers: Integers, pieces: list[Piece]) -> Floats:
    preparation = records.of_signals(preparation, len(preparation.noise.sigma), numbers)
    tile = preparation.prepare(pieces[0])
    live = tile.live()
    local_variance = (
        preparation.noise.local_variance(tile.values) if tile.local_variance is None else tile.local_variance
    )
    terms = live * tile.crop(tile.values), live if local_variance is None else live * tile.crop(local_variance), live
    sums = np.stack([term.sum(1 + axis, float, keepdims=True) for term in terms])
    sums[1] *= preparation.noise.scale.reshape(-1, 1, 1, 1) ** 2
    return sums
