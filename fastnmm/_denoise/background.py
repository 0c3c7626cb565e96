"""The still background of a stack of like frames.

Wavelets average over a few frames only. So where the frames share a scene, their mean is denoised as an image, and the
gates see only how each frame differs from it. What moves or flashes is in that difference. A change in the
brightness of a whole frame is part of the background, since it can be clear though it is faint in every tile.
"""

import functools
import math

import numpy as np

from fastnmm._denoise import fitting, gaps, records, sampling, sigmas
from fastnmm._denoise.arguments import Data, Options
from fastnmm._denoise.fitting import Setup
from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.layout import Layout
from fastnmm._denoise.noise.model import Survey
from fastnmm._denoise.preparation import Background, Preparation
from fastnmm._denoise.sampling import Sample
from fastnmm._denoise.statistics import quantile, ramp
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Piece, Read, Shape, Tiles, box_shape, even_tile, grid, region, spread, whole_box
from fastnmm._engine.tiles.packing import PLAIN
from fastnmm._means.threshold import NORMAL_QUARTILE
from fastnmm._types import Floats, Integers, Mask

FEWEST_FRAMES = 16  # the wavelets reach over half as many
LAG = 4  # samples, over which a scene has changed more than its noise
STILL = 0.5  # of the change across a frame: the most that may happen between frames
DETAIL = 3.0  # standard errors, beyond which a difference passes the gates
SIMPLER = 0.75  # of the detail: where a drifting scene begins to gain from its background
CHANCE = 0.05  # of the detail of noise alone
FLICKER = 4.0, 5.0  # standard errors, between which a frame comes to count as brighter or darker than the rest
PROBED_TILES = 4
BOX = 32, 64  # the least that is read at once: frames, and samples along the other axes
READ_AT_ONCE = 1 << 20  # samples, by one task
READ_IN_A_PASS = 1 << 26  # samples, whose sums are held together
COPIES = 8  # of a piece, that a task holds


def frame_axis(setup: Setup, samples: list[Sample]) -> int | None:
    """Return which of the three axes indexes frames of one scene in most of the sampled signals, if any does."""
    if not setup.method.takes_background or min(setup.plan.shape) <= LAG:
        return None
    votes = [_still_axes(fitting.survey_of(setup, sample._replace(pieces=_probed(sample)))) for sample in samples]
    shares = np.concatenate(votes).mean(axis=0)
    return int(shares.argmax()) if shares.max() > 0.5 else None


def _probed(sample: Sample) -> list[Piece]:
    return [sample.pieces[at] for at in spread(len(sample.pieces), PROBED_TILES)]


def _still_axes(survey: Survey) -> Mask:
    """Return for each signal and axis whether it seems to index frames of one scene. At most one axis does."""
    signals = len(survey.unit)
    cores = [tile.crop(tile.values) for tile in survey.tiles]
    if min(min(core.shape[1:]) for core in cores) <= LAG:
        return np.zeros((signals, 3), bool)

    def mean_square(axis: int, lag: int) -> Floats:
        along = [core.swapaxes(1, axis) for core in cores]
        squares = [np.square(core[:, lag::LAG] - core[:, :-lag:LAG]).reshape(signals, -1) for core in along]
        return np.asarray(np.concatenate(squares, axis=1).mean(axis=1, dtype=float))

    near, far = (np.stack([mean_square(axis, lag) for axis in SPACE], axis=1) for lag in (1, LAG))
    # Along the frames, the difference between neighbours is the noise, and anything more is the scene's change.
    least, second, _ = np.sort(far).T[..., None]
    is_long = np.array(survey.shape) >= FEWEST_FRAMES
    return np.asarray((far == least) & (far - near < STILL * (second - near)) & is_long)


def noise_of_frames(setup: Setup, sample: Sample) -> Preparation:
    return Preparation(fitting.measure_noise(setup, fitting.survey_of(setup, sample)), None)


def denoised_mean(tiles: Tiles, preparation: Preparation, axis: int) -> tuple[Background, Floats]:
    """Return the background, and its squared error in each signal and channel over the noise's scale²."""
    (total, variance, count), of_lines = _add_frames(tiles, preparation, axis)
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
    gaps.fill(rows, np.isnan(rows))
    error = np.maximum(left, 0) / np.where(scale > 0, scale, np.inf) ** 2
    return Background(scene, _flicker(of_lines, axis)), error


def _flicker(sums: Floats, axis: int) -> Floats:
    """Return how much brighter than usual each frame clearly is, from the sums of values and ones over its lines.

    A median over the lines leaves out what happens in one place. Lines with more gaps than usual take no part.
    """
    shape = [length if other in (0, 1, 2 + axis) else 1 for other, length in enumerate(sums.shape[1:])]
    total, count = np.moveaxis(sums, 3 + axis, 3).reshape(2, shape[0] * shape[1], shape[2 + axis], -1)
    is_usual = (count > 0) & (count == count.max(1, keepdims=True))
    means = total / np.maximum(count, 1)
    means -= (means * is_usual).sum(1, keepdims=True) / np.maximum(is_usual.sum(1, keepdims=True), 1)
    lines = np.where(is_usual, means, np.nan)
    middle = quantile(lines, 0.5)
    scatter = quantile(np.abs(lines - middle[..., None]).reshape(len(lines), 1, -1), 0.5) / NORMAL_QUARTILE
    with np.errstate(divide="ignore", invalid="ignore"):
        clarity = np.abs(middle) * np.sqrt(2 / np.pi * is_usual.sum(axis=2)) / scatter
    return np.reshape(np.nan_to_num(middle) * ramp(clarity, *FLICKER), shape)


def simplifies(preparation: Preparation, axis: int, samples: list[Sample], workers: int | None) -> bool:
    """Return whether the sampled frames have clearly less detail without their background, as drifting ones do not.

    Detail is about what the gates leave as error: the squared differences within a sum of a few frames, up to a limit.
    """

    def detail_of(probe: tuple[Integers, Piece]) -> Floats:
        numbers, piece = probe
        own = records.of_signals(preparation, len(preparation.noise.sigma), numbers)
        most = (2 * LAG * (DETAIL * own.noise.scale.reshape(-1, 1, 1, 1)) ** 2).astype(np.float32)
        tile = own.prepare(piece.part(whole_box(piece.shape), (0, 0, 0)))
        both = np.moveaxis(np.stack([tile.values, tile.values - tile.background]), 2 + axis, 2)
        runs = both.shape[2] // LAG
        frames, rest = both[:, :, : runs * LAG].reshape(2, len(most), runs, LAG, *both.shape[3:])
        sums = np.stack([frames.sum(2), rest.sum(2), frames[:, :, ::2].sum(2) - frames[:, :, 1::2].sum(2)])
        steps = sums[..., 2:, :] - sums[..., :-2, :], sums[..., 2:] - sums[..., :-2]
        return np.asarray(sum(np.minimum(step * step, most).sum((1, 2, 3, 4), float) for step in steps))

    probes = [(sample.numbers, piece) for sample in samples for piece in _probed(sample)]
    before, after, of_noise = np.sum(tasks.collect(detail_of, probes, workers), axis=0)
    return bool(after - of_noise <= SIMPLER * (before - of_noise) + CHANCE * of_noise)


def _add_frames(tiles: Tiles, preparation: Preparation, axis: int) -> tuple[Floats, Floats]:
    """Return sums of live samples: of values, variances and ones along an axis, and of values and ones along lines."""
    shape, channels = tiles.axes.signal_shape, tiles.axes.channels
    smallest = even_tile(shape, [BOX[other != axis] for other in range(3)])
    boxes = grid(shape, region(shape, smallest, READ_AT_ONCE // channels))
    boxes.sort(key=lambda box: box[axis].start)  # a pass then needs few chunks, if those are frames
    reads = [Read(group, [box]) for group in tiles.axes.groups() for box in boxes]
    at_once = max(READ_IN_A_PASS // (tiles.axes.stack_length * channels * math.prod(box_shape(boxes[0]))), 1)

    summed = axis, (1 if axis == 2 else 2)
    sums = [
        np.zeros((terms, tiles.axes.signal_count, channels, *shape[:along], 1, *shape[along + 1 :]))
        for terms, along in zip((3, 2), summed, strict=True)
    ]
    tiles = tiles.within_memory(COPIES * READ_AT_ONCE * tiles.dtype.itemsize)
    for start in range(0, len(reads), at_once):
        some = reads[start : start + at_once]
        found = tiles.read(functools.partial(_sums, preparation, summed), some, gaps.margin(shape))
        for (group, (box,)), parts in zip(some, found, strict=True):
            for total, along, part in zip(sums, summed, parts, strict=True):
                place = total[:, group.start : group.stop, :, *box[:along], :, *box[along + 1 :]]
                place += part.reshape(place.shape)
    return sums[0], sums[1]


def _sums(preparation: Preparation, summed: Shape, numbers: Integers, pieces: list[Piece]) -> tuple[Floats, Floats]:
    preparation = records.of_signals(preparation, len(preparation.noise.sigma), numbers)
    tile = preparation.prepare(pieces[0])
    noise, live = preparation.noise, tile.live()
    local_variance = noise.local_variance(tile.values) if tile.local_variance is None else tile.local_variance
    values = tile.crop(tile.values) * live
    variance = live if local_variance is None else live * tile.crop(local_variance)
    of_frames = np.stack([term.sum(1 + summed[0], float) for term in (values, variance, live)])
    of_frames[1] *= noise.scale.reshape(-1, 1, 1) ** 2
    return of_frames, np.stack([term.sum(1 + summed[1], float) for term in (values, live)])
