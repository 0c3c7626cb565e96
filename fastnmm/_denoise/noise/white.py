"""The variance of white noise: the finest details of the quietest cells, held within the bounds of every view.

`_kernels/cpu/wavelet/views.py` says what a view is. Most data takes two compiled calls, of which one measures the cells
and the other weighs the views. Small data, volumes, gaps and many channels have further views, which are made here.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.noise import cells
from fastnmm._denoise.noise.model import Survey
from fastnmm._denoise.noise.weights import WEIGHTS
from fastnmm._denoise.statistics import marchenko_pastur, quantile, ramp
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import Shape, spread, whole_box
from fastnmm._kernels.cpu.wavelet import views
from fastnmm._kernels.cpu.wavelet.noise import Basis, Cells, Score
from fastnmm._kernels.cpu.wavelet.views import CONFIDENCE, Excerpt, White, Window
from fastnmm._types import Array

CELL_SAMPLES = 64  # 8×8 or 4×4×4: small enough to fit between edges
LONGEST_SIDE = 16
MOST_SAMPLES = 1 << 16  # these give sigma to about half a percent
SMALL = 1 << 10  # samples: the cells of less data overlap, and a shorter excerpt has no fine spectrum
SMALLEST = 31, 99  # samples along an axis, or in all: no view tells so few from a chord
LONGEST_LINE = 1 << 14  # samples in the excerpt of a signal with one axis
PLANE_SIDE = 64  # other excerpts have as many samples as such a square
LARGELY_DEAD = 0.25  # of an excerpt's samples
KAISER_BETA = 14.0  # its leakage is 10⁻⁵ of a tone's amplitude
BANDS = 4  # of a periodogram, with equal numbers of frequencies
WINSORISED_SQUARE = 0.6786  # the mean of squares of a standard normal, once the greatest fifth are lowered to the rest
WINDOW_SIDE = {1: 24, 2: 5, 3: 3}  # by the number of dimensions: room to cancel some six tones
PREDICTED = 256  # samples along an axis, at most, that the window slides over
LAGS = {1: 16, 2: 8, 3: 4}
FLICKER_RISE = 1.4  # of the squared differences of a 1/f spectrum, from the lag 1 to the lag 2
LARGEST_GROUP = 128  # of channels that predict each other
FEWEST_CHANNELS = 8  # fewer are colours or a microphone's, which may share their noise

# A cell's coefficients fall into rings by their degree. The ends are the degrees 2, 4, 7 and 10 of an 8×8 cell.
RING_ENDS = 6 / 64, 15 / 64, 36 / 64, 54 / 64


def blank_score(name: str, ndim: int, rows: int) -> Score:
    weights = np.array([by_axes[ndim - 4] for by_axes in WEIGHTS[name].values()])
    return Score(weights, np.zeros((rows, weights.size - 1)))


@functools.lru_cache(64)
def _polynomials(shape: Shape) -> Basis:
    """Return the basis of a signal's cells.

    They are orthogonal polynomials, whose fine coefficients are blind to any smooth signal, however steep.
    """
    cell = [1, 1, 1]
    while math.prod(cell) < CELL_SAMPLES:  # double the shortest side that has room
        growing = [axis for axis in (2, 1, 0) if cell[axis] < min(shape[axis], LONGEST_SIDE)]
        if not growing:
            break
        axis = min(growing, key=cell.__getitem__)
        cell[axis] = min(2 * cell[axis], shape[axis])

    matrices = [np.linalg.qr(np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, n), n - 1))[0].T for n in cell]
    degrees = sum(degree / side for degree, side in zip(np.indices(cell), cell, strict=True))
    ranks = np.argsort(np.argsort(np.ravel(degrees), kind="stable"))
    return cells.basis_of(matrices, np.digitize(ranks, np.round(np.multiply(RING_ENDS, ranks.size))), views.TOP + 1)


def measure_cells(tiles: Sequence[Tile], shape: Shape) -> Cells:
    overlap = min(max(2 * SMALL / math.prod(shape), 1), 2)
    return cells.measure(tiles, _polynomials(shape), MOST_SAMPLES, overlap)


def fine_levels(measured: Cells) -> Array:
    """Return the fine power of each row's quiet cells."""
    levels = np.empty(len(measured.power))
    views.fine_levels(measured, levels)
    return levels


@functools.lru_cache(64)
def _window(planes: int, height: int, width: int) -> Window:
    # In a short window, a steeper one would smear a tone over more than a third of the frequencies.
    weights = np.outer(*(np.kaiser(side, min(side / 4, KAISER_BETA)) for side in (height, width))).ravel()
    weights /= math.sqrt(planes * np.sum(weights**2))
    smear = weights.size * np.sum(weights**4) * planes**2
    error = views.quantile_error(planes * height * (width // 2 + 1) // BANDS / 4 / math.sqrt(smear))

    # Each stage of the transform splits an angle into its two halves. The last angles are the frequencies.
    angles, turns = np.array([np.pi / 2]), [np.ones(1, complex)]
    while 2 * angles.size < max(planes * weights.size, 2 * BANDS):
        turns.append(np.exp(0.5j * angles))
        angles = np.add.outer(angles / 2, [0, np.pi]).ravel()
    # Lines that are laid end to end make one step down a plane `width` steps along them.
    frequency = np.hypot(np.sin(angles / 2), np.sin(width * angles / 2) * (height > 1))
    bands = np.argsort(frequency, kind="stable").reshape(BANDS, -1)
    lowest = bands[0, : max(bands.shape[1] * 2 // 3 if height == 1 else bands.shape[1] // 4, 1)]
    return Window(weights, np.concatenate(turns), bands, lowest, 1 / quantile(frequency[bands], 0.5), error)


def _middle(stack: Array, shape: Shape) -> Array:
    """Return the part of a tile's stack that is its excerpt. The signal's longest axis comes last."""
    stack = stack.transpose(0, *(1 + axis for axis in sorted(range(3), key=shape.__getitem__)))
    room = stack.shape[1:]
    height = min(room[1], PLANE_SIDE)
    width = min(room[2], LONGEST_LINE if height == 1 else PLANE_SIDE**2 // height)
    sides = min(room[0], max(PLANE_SIDE**2 // (height * width), 1)), height, width
    return stack[:, *(slice((own - side) // 2, (own + side) // 2) for own, side in zip(room, sides, strict=True))]


def _excerpt(tiles: Sequence[Tile], shape: Shape) -> Excerpt:
    """Return the excerpt of the middle tile, or for a row that is largely dead there, that of a better one."""
    usual = tiles[len(tiles) // 2]
    filled = np.ascontiguousarray(_middle(usual.values, shape))
    if usual.dead is None:
        return Excerpt(filled, filled, np.ones(len(filled)), np.zeros(len(filled)))

    def of_each(part: Callable[[Tile], Array]) -> Array:
        excerpts = (_middle(part(tile), shape) for tile in (usual, *tiles))
        return np.array([own for own in excerpts if own.shape == filled.shape], order="C")

    def weighted(flags: Array) -> Array:
        squares = _window(*filled.shape[1:]).weights.reshape(filled.shape[2:]) ** 2
        return np.asarray(np.einsum("...pij,ij->...", flags, squares))

    gaps = of_each(Tile.gaps)
    dead = gaps | of_each(cells.patches)
    best = (
        np.argmin(weighted(dead) + LARGELY_DEAD * (np.arange(len(dead)) > 0)[:, None], axis=0),
        np.arange(len(filled)),
    )
    filled, dead, gaps = of_each(lambda tile: tile.values)[best], dead[best], gaps[best]
    present = weighted(~dead)
    # What fills a gap misses by up to the signal's own swing, and at the gap's edges that lays a false floor.
    false_floor = weighted(gaps != np.roll(gaps, 1, axis=3)) / (1 - weighted(gaps)) ** 2 * filled.var(SPACE)
    return Excerpt(filled, np.where(dead, np.nan, filled), np.where(present > 1 / 4, present, np.nan), false_floor)


def _by_prediction(tile: Tile, shape: Shape) -> Array:
    """Return the view of the least variance of any symmetric mix of the samples in a window.

    Some mix cancels a few tones. That serves data too small for a periodogram to part them. The level is a mean square,
    so its bound needs no tolerance for heavy tails.
    """
    stack = tile.values[:, :PREDICTED, :PREDICTED, :PREDICTED].astype(float)
    stack -= stack.mean(SPACE, keepdims=True)
    if tile.dead is not None:
        stack[tile.dead[tuple(map(slice, stack.shape))]] = np.nan
    window = tuple(min(WINDOW_SIDE[dimensions(shape)], (length + 1) // 2) for length in stack.shape[1:])
    size = math.prod(window)
    runs = sliding_window_view(stack, window, SPACE).reshape(len(stack), -1, size)
    half = -(-size // 2)
    mixes = (runs + runs[..., ::-1])[..., :half] / np.sqrt(np.where(2 * np.arange(half) + 1 == size, 4, 2))
    has_gap = np.isnan(mixes.sum(axis=2))
    mixes[has_gap] = 0
    count = (~has_gap).sum(axis=1)
    eigenvalues = np.linalg.eigvalsh(mixes.swapaxes(1, 2) @ mixes)
    freedom = count * marchenko_pastur(half, count)[0]
    least = (eigenvalues[:, 0] + 1e-14 * eigenvalues[:, -1]) / freedom
    return np.column_stack([least * np.exp(np.sqrt(2 / freedom)), least, 0 * least])


def _bends(x: Array) -> list[Array]:
    """Return three features of the differences between all the samples, which are 0 for white noise alone.

    A walk raises the first two, and jumps the third.
    """
    near, far = (np.abs(x[..., 2 * lag :] - 2 * x[..., lag:-lag] + x[..., : -2 * lag]) for lag in (1, 2))
    parts = near, far, np.abs(np.diff(x)), near**2
    bend, far_bend, step, square = (np.nansum(own, SPACE, float) / np.isfinite(own).sum(SPACE) for own in parts)
    like_walk = ramp(np.abs(np.log(bend / step / math.sqrt(2))), 0.2, 0.05)  # noise has √3, and a slope far less
    return [np.log(far_bend / bend), like_walk, np.log(2 / np.pi * square / bend**2)]


def _by_lags(tiles: Sequence[Tile], shape: Shape, most_tiles: int) -> Array:
    """Return the view of differences between live samples, along the axis where they are least.

    Those of white noise have one size at every lag. A walk's grow with the lag, and a tone's rise and fall.
    They need no run without gaps, and they see through a texture that all the frames of a stack share.
    """
    some = [tiles[at] for at in spread(len(tiles), most_tiles)]
    blocks = [
        tile.crop(tile.values if tile.dead is None else np.where(tile.dead, np.nan, tile.values)) for tile in some
    ]
    lags = np.arange(1, LAGS[dimensions(shape)] + 1)
    found = []
    for axis in np.flatnonzero(np.array(shape) >= min(lags.size + 1, max(shape))).tolist():
        levels, counts = np.stack([_lag_level(blocks, 1 + axis, lag) for lag in lags.tolist()], axis=2)
        errors = 2 / np.sqrt(counts)
        uppers = levels * np.exp(CONFIDENCE * errors)
        # A regular pattern of gaps leaves only some lags.
        first, second = np.argsort(counts == 0, kind="stable").T[:2]
        rows = np.arange(len(levels))
        near, far = levels[rows, first], levels[rows, second]
        lower = views.floor(far, near, math.sqrt(2) * errors[rows, first], FLICKER_RISE)
        nugget = near * np.minimum(near / far, 1)  # the level continued to the lag 0, where the signal adds nothing
        fall = np.fmax.reduce(np.fmax.accumulate(levels, axis=1) / uppers, axis=1)
        found.append([np.fmin.reduce(uppers, axis=1), nugget, lower * ramp(fall, 1.2, 1)])
    by_axis: Array = np.array(found)
    best = np.argmin(np.nan_to_num(by_axis[:, 0], nan=np.inf), axis=0)
    return by_axis[best, :, np.arange(best.size)]


def _lag_level(stacks: list[Array], axis: int, lag: int) -> Array:
    """Return the variance of noise with the same differences, and their number. A median would jump on integers."""
    others = (slice(None),) * axis
    parts = [(stack[*others, lag:] - stack[*others, :-lag]).reshape(len(stack), -1) for stack in stacks]
    found = np.empty((2, len(stacks[0])))
    views.winsorised_means(np.square(np.concatenate(parts, axis=1), dtype=np.float32, order="C"), found)
    found[0] /= 2 * WINSORISED_SQUARE
    return found


def _by_channels(tiles: Sequence[Tile], channels: int, fine_power: Array) -> tuple[Array, Array]:
    """Return the view of what other channels cannot predict of each, which is its noise unless they share that.

    Also return what is left of one tile, or zeros unless most channels follow closely from the others.
    The channels are dealt into groups that are small beside the number of samples.
    """
    signals = len(tiles[0].values) // channels
    most = min(max(cells.sample_count(tiles) // 4, 2), LARGEST_GROUP)
    group_count = -(-channels // most)
    size = -(-channels // group_count)
    groups = np.arange(group_count * size).reshape(size, group_count).T % channels
    scatter, count = np.zeros((signals, group_count, size, size)), np.zeros((signals, 1, 1))
    for tile in sorted(tiles, key=lambda tile: tile.live().sum()):  # the last is kept
        values = tile.crop(tile.values).reshape(signals, channels, -1).astype(float)
        live = tile.live().reshape(values.shape) > 0
        has_data = live.any(axis=2, keepdims=True)
        complete = (live | ~has_data).all(axis=1, keepdims=True)
        samples = np.maximum(complete.sum(axis=2, keepdims=True), 1)
        values -= values.sum(axis=2, keepdims=True, where=complete) / samples
        values = (values * (complete & has_data))[:, groups]
        scatter += values @ values.swapaxes(2, 3)
        count += samples - 1

    diagonal = np.einsum("sgii->sgi", scatter)
    diagonal += 1e-12 * diagonal + (diagonal == 0)  # which lets copies and empty channels be inverted
    freedom = np.maximum(count - size + 1, 1)
    inverse = np.linalg.inv(scatter)
    precision = np.einsum("sgii->sgi", inverse)
    level = 1 / (precision * freedom)
    # In units of those levels, white noise leaves the middle eigenvalue under 1, and shared noise lifts it.
    weights = 1 / np.sqrt(level * np.maximum(count, 1))
    eigenvalues = np.linalg.eigvalsh(scatter * weights[..., None, :] * weights[..., None])
    is_white = ramp(quantile(eigenvalues, 0.5)[..., None], 1.5, 1.1)
    error = np.sqrt(2 / freedom)

    is_redundant = ramp(quantile(level * count / diagonal, 0.5)[..., None], 0.2, 0.1)

    def in_order(by_group: Array) -> Array:
        return by_group.swapaxes(1, 2).reshape(signals, -1, *by_group.shape[3:])[:, :channels]

    left = in_order(np.sqrt(is_redundant[..., None]) * (inverse @ values) / precision[..., None])
    upper = in_order(level * np.exp(error) / is_white**2)
    lower = in_order(level * is_white * np.exp(-CONFIDENCE * error))
    level = in_order(level)
    # A channel that is a sum of others shares their noise. It stands out among channels whose fine power is their own.
    own_part = level / fine_power.reshape(level.shape)
    upper = upper / (1 - ramp(own_part, 0.1, 0.03) * ramp(quantile(own_part, 0.75), 0.3, 0.6)[:, None])
    return np.dstack([upper, level, lower]).reshape(-1, 3), left.reshape(tile.crop(tile.values).shape)


def _streaks(stack: Array) -> Array:
    """Return each row's variance if it is white along one axis and smooth along another, as a scanner's noise is."""
    stack = np.where(stack == 0, np.nan, stack)[:, :PREDICTED, :PREDICTED, :PREDICTED]  # zeros stand for gaps
    axes = [axis for axis in SPACE if stack.shape[axis] > LAGS[2]]
    if len(axes) < 2:
        return np.zeros(len(stack))
    near, far = (np.array([_lag_level([stack], axis, lag)[0] for axis in axes]) for lag in (1, LAGS[2]))
    return np.asarray((near * ramp(near / far, 0.6, 0.85) * ramp(near / near.min(axis=0), 1.3, 2)).max(axis=0))


def examine(survey: Survey) -> White:
    """Estimate each row's variance of white noise, and say what else its noise may be."""
    tiles, shape, rows = survey.tiles, survey.shape, survey.unit.size
    measured, excerpt = measure_cells(tiles, shape), _excerpt(tiles, shape)
    score = blank_score("floor", survey.ndim, rows)

    others, left = [], None
    is_small = math.prod(excerpt.live.shape[2:]) < SMALL
    if is_small:  # its few cells leave the other features much to chance
        others.append(_by_prediction(tiles[0], shape))
        predictable = np.log(fine_levels(measured) / others[0][:, 1])
        score.features[:, -5:-1] = np.nan_to_num([*_bends(excerpt.live), predictable]).T.clip(0, (0.5, 1, 1, 1.5))
    if survey.ndim == 3:
        others.append(_by_lags(tiles, shape, 1))
    elif measured.missing.any():  # where gaps leave the cells no trust, the lags serve
        others.append(np.where(measured.missing.any(axis=1, keepdims=True), _by_lags(tiles, shape, 4), np.nan))
    if survey.channels >= FEWEST_CHANNELS:
        view, left = _by_channels(tiles, survey.channels, fine_levels(measured))
        others.append(view)
    for_size = ramp(max(max(shape) / SMALLEST[0], math.prod(shape) / SMALLEST[1]), 1, 1.2)
    every_view = np.array([*np.empty((2, rows, 3)), *others], order="C")
    found = White(measured, *np.empty((len(White._fields) - 1, rows)))
    views.weigh(excerpt, _window(*excerpt.live.shape[1:]), every_view, score, for_size, found)

    if is_small:
        np.fmin(found.broadband, others[0][:, 0], out=found.broadband)
    if left is not None and left.any():  # its fine power and its streaks are noise, floor or not
        fine = fine_levels(measure_cells([Tile(left, whole_box(left.shape[1:]))], left.shape[1:]))
        unpredicted = np.fmax(np.fmin(fine, found.most), _streaks(left))
        np.fmax(found.variance, unpredicted * for_size, out=found.variance)
    return found
