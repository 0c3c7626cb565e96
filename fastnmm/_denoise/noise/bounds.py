"""The views of white noise that are made with NumPy, and the excerpt that the compiled ones see.

`_kernels/cpu/wavelet/views.py` says what a view is.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise.cells import sample_count
from fastnmm._denoise.statistics import marchenko_pastur, quantile
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import Shape, spread
from fastnmm._kernels.cpu.wavelet.views import CONFIDENCE, TOLERANCE, floor, quantile_error, ramp, weigh_views
from fastnmm._types import Array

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


class View(NamedTuple):
    """Variances, for each row."""

    upper: Array
    level: Array  # what the view would take for the noise
    lower: Array  # the part of that level which is surely a floor


class Excerpt(NamedTuple):
    """A line or some planes of each row, from the middle of a tile. A slice of white noise is white."""

    values: Array  # (rows, planes, height, width)
    dead: Array | None
    gaps: Array | None

    @classmethod
    def of(cls, tiles: Sequence[Tile], shape: Shape) -> "Excerpt":
        """Return the excerpt of the middle tile, or for a row that is largely dead there, that of a better one."""
        best = cls._of_tile(tiles[len(tiles) // 2], shape)
        for tile in tiles:
            if best.dead is None or best.gaps is None or (best.mean(best.dead) <= LARGELY_DEAD).all():
                break
            other = cls._of_tile(tile, shape)
            if other.values.shape == best.values.shape:
                dead, gaps = (np.zeros_like(best.dead) if own is None else own for own in (other.dead, other.gaps))
                is_better = (best.mean(dead) + LARGELY_DEAD < best.mean(best.dead)).reshape(-1, 1, 1, 1)
                pairs = (other.values, best.values), (dead, best.dead), (gaps, best.gaps)
                best = cls(*(np.where(is_better, new, old) for new, old in pairs))
        return best

    @classmethod
    def _of_tile(cls, tile: Tile, shape: Shape) -> "Excerpt":
        axes = [1 + axis for axis in sorted(range(3), key=shape.__getitem__)]
        room = [tile.values.shape[axis] for axis in axes]
        height = min(room[1], PLANE_SIDE)
        width = min(room[2], LONGEST_LINE if height == 1 else PLANE_SIDE**2 // height)
        sides = min(room[0], max(PLANE_SIDE**2 // (height * width), 1)), height, width
        box = [slice((length - side) // 2, (length + side) // 2) for length, side in zip(room, sides, strict=True)]

        def cut(stack: Array) -> Array:
            return stack.transpose(0, *axes)[:, *box]

        if tile.dead is None:
            return cls(cut(tile.values), None, None)
        gaps = cut(tile.dead) if tile.constant is None else cut(tile.dead) & ~cut(tile.constant)
        return cls(cut(tile.values), cut(tile.dead), gaps)

    def mean(self, values: Array) -> Array:
        """Return each row's mean of values like the excerpt's, with the weights that the periodogram gives them."""
        return np.asarray(np.einsum("rpij,ij->r", values, _window(*values.shape[1:]).squares))


class _Window(NamedTuple):
    weights: Array  # of unit norm
    squares: Array  # over the number of planes
    bands: Array  # (BANDS, n): flat indices of the periodograms, from coarse to fine
    error: float  # of a band's quartile
    lowest: Array  # those of the frequencies under about π/6 in a line, or π/4 in a plane
    flicker: Array  # the power of a 1/f spectrum in each band


@functools.lru_cache(64)
def _window(planes: int, height: int, width: int) -> _Window:
    # In a short window, a steeper one would smear a tone over more than a third of the frequencies.
    weights = np.outer(*(np.kaiser(side, min(side / 4, KAISER_BETA)) for side in (height, width)))
    weights /= math.sqrt(np.sum(weights**2))
    smear = weights.size * np.sum(weights**4)
    frequency = np.hypot(*np.ix_(np.sin(np.pi * np.fft.fftfreq(height)), np.sin(np.pi * np.fft.rfftfreq(width))))
    frequency = np.tile(frequency.ravel(), planes)
    bands = np.argsort(frequency, kind="stable")[frequency.size % BANDS :].reshape(BANDS, -1)
    error = quantile_error(bands.shape[1] / 4 / math.sqrt(smear))
    lowest = bands[0, : max(bands.shape[1] * 2 // 3 if height == 1 else bands.shape[1] // 4, 1)]
    return _Window(weights, weights**2 / planes, bands, error, lowest, 1 / quantile(frequency[bands], 0.5))


def weigh(excerpt: Excerpt, others: Sequence[View], found: Array) -> Array:
    """Add what the excerpt and all the views together show to what the cells have `found`. Return the views by row."""
    rows, *shape = excerpt.values.shape
    window = _window(*shape)
    lines = np.array(excerpt.values, order="C")
    centred = lines - lines.sum(axis=(2, 3), keepdims=True) / window.weights.size
    transform = np.fft.rfft(np.multiply(centred, window.weights, out=centred, dtype=centred.dtype))
    if transform.shape[2] > 1:
        np.fft.fft(transform, axis=2, out=transform)

    flaws = np.full((rows, 2), (1.0, 0.0))
    if excerpt.dead is not None and excerpt.gaps is not None:
        present = excerpt.mean(~excerpt.dead)
        flaws[:, 0] = np.where(present > 1 / 4, present, np.nan)
        # What fills a gap misses by up to the signal's own swing, and at the gap's edges that lays a false floor.
        edges = excerpt.mean(excerpt.gaps != np.roll(excerpt.gaps, 1, axis=3))
        flaws[:, 1] = edges / (1 - excerpt.mean(excerpt.gaps)) ** 2 * lines.var(SPACE)
        lines[excerpt.dead] = np.nan
    views = np.empty((rows, 2 + len(others), 3))
    for number, view in enumerate(others, 2):
        views[:, number] = np.transpose(view)
    tables = window.bands, window.lowest, window.flicker, window.error
    weigh_views(lines.reshape(rows, -1, shape[2]), transform.reshape(rows, -1), *tables, flaws, views, found)
    return views


def by_prediction(tile: Tile, shape: Shape) -> View:
    """Return the view of the least variance of any symmetric mix of the samples in a window.

    Some mix cancels a few tones. That serves data too small for a periodogram to part them.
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
    least = (eigenvalues[:, 0] + 1e-14 * eigenvalues[:, -1]) / (count * marchenko_pastur(half, count)[0])
    return View(TOLERANCE * least * np.exp(np.sqrt(2 / count)), least, np.zeros(len(stack)))


def bends(excerpt: Excerpt) -> list[Array]:
    """Return three features of the differences between all the samples, which are 0 for white noise alone.

    A walk raises the first two, and jumps the third.
    """
    x = excerpt.values if excerpt.gaps is None else np.where(excerpt.gaps, np.nan, excerpt.values)
    near, far = (np.abs(x[..., 2 * lag :] - 2 * x[..., lag:-lag] + x[..., : -2 * lag]) for lag in (1, 2))
    parts = near, far, np.abs(np.diff(x)), near**2
    bend, far_bend, step, square = (np.nansum(own, SPACE, float) / np.isfinite(own).sum(SPACE) for own in parts)
    like_walk = ramp(np.abs(np.log(bend / step / math.sqrt(2))), 0.2, 0.05)  # noise has √3, and a slope far less
    return [np.log(far_bend / bend), like_walk, np.log(2 / np.pi * square / bend**2)]


def by_lags(tiles: Sequence[Tile], shape: Shape, most_tiles: int) -> View:
    """Return the view of differences between live samples, along the axis where they are least.

    Those of white noise have one size at every lag. A walk's grow with the lag, and a tone's rise and fall.
    They need no run without gaps, and they see through a texture that all the frames of a stack share.
    """
    some = [tiles[at] for at in spread(len(tiles), most_tiles)]
    blocks = [
        tile.crop(tile.values if tile.dead is None else np.where(tile.dead, np.nan, tile.values)) for tile in some
    ]
    lags = np.arange(1, LAGS[dimensions(shape)] + 1)
    views = []
    for axis in np.flatnonzero(np.array(shape) >= min(lags.size + 1, max(shape))):
        lines = [np.moveaxis(block, 1 + axis, -1) for block in blocks]
        levels, counts = np.stack([_lag_level(lines, lag) for lag in lags.tolist()], axis=2)
        errors = 2 / np.sqrt(counts)
        uppers = levels * np.exp(CONFIDENCE * errors)
        # A regular pattern of gaps leaves only some lags.
        first, second = np.argsort(counts == 0, kind="stable").T[:2]
        rows = np.arange(len(levels))
        near, far = levels[rows, first], levels[rows, second]
        lower = floor(far, near, math.sqrt(2) * errors[rows, first], FLICKER_RISE)
        nugget = near * np.minimum(near / far, 1)  # the level continued to the lag 0, where the signal adds nothing
        fall = np.fmax.reduce(np.fmax.accumulate(levels, axis=1) / uppers, axis=1)
        views.append([np.fmin.reduce(uppers, axis=1), nugget, lower * ramp(fall, 1.2, 1)])
    by_axis: Array = np.array(views)
    best = np.argmin(np.nan_to_num(by_axis[:, 0], nan=np.inf), axis=0)
    return View(*by_axis[best, :, np.arange(best.size)].T)


def _lag_level(lines: list[Array], lag: int) -> Array:
    """Return the variance of noise with the same differences, and their number. A median would jump on integers."""
    parts = [(line[..., lag:] - line[..., :-lag]).reshape(len(line), -1) for line in lines]
    squares = np.concatenate([*parts, np.full((len(lines[0]), 1), np.nan)], axis=1) ** 2
    count = (squares >= 0).sum(axis=1)
    total = np.nansum(np.minimum(squares, quantile(squares, 0.8)[:, None]), axis=1)
    return np.stack([total / count / (2 * WINSORISED_SQUARE), count])


def by_channels(tiles: Sequence[Tile], channels: int, fine_power: Array) -> tuple[View, Array]:
    """Return the view of what other channels cannot predict of each, which is its noise unless they share that.

    Also return what is left of one tile, or zeros unless most channels follow closely from the others.
    The channels are dealt into groups that are small beside the number of samples.
    """
    signals = len(tiles[0].values) // channels
    most = min(max(sample_count(tiles) // 4, 2), LARGEST_GROUP)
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
    upper, lower = (
        in_order(level * np.exp(error) / is_white**2),
        in_order(level * is_white * np.exp(-CONFIDENCE * error)),
    )
    level = in_order(level)
    # A channel that is a sum of others shares their noise. It stands out among channels whose fine power is their own.
    own_part = level / fine_power.reshape(level.shape)
    upper = upper / (1 - ramp(own_part, 0.1, 0.03) * ramp(quantile(own_part, 0.75), 0.3, 0.6)[:, None])
    return View(upper.ravel(), level.ravel(), lower.ravel()), left.reshape(tile.crop(tile.values).shape)


def streaks(stack: Array) -> Array:
    """Return each row's variance if it is white along one axis and smooth along another, as a scanner's noise is."""
    stack = np.where(stack == 0, np.nan, stack)[:, :PREDICTED, :PREDICTED, :PREDICTED]  # zeros stand for gaps
    lines = [np.moveaxis(stack, axis, -1) for axis in SPACE if stack.shape[axis] > LAGS[2]]
    if len(lines) < 2:
        return np.zeros(len(stack))
    near, far = (np.array([_lag_level([own], lag)[0] for own in lines]) for lag in (1, LAGS[2]))
    return np.asarray((near * ramp(near / far, 0.6, 0.85) * ramp(near / near.min(axis=0), 1.3, 2)).max(axis=0))
