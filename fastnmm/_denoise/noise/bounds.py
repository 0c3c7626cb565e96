"""Views of the data, each of which bounds the variance of its white noise from above and from below.

A signal only adds power, so any level that a view sees is an upper bound. A signal's power also falls with frequency,
so a level that stays the same from coarse to fine is a floor of noise, and that is a lower bound.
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
from fastnmm._denoise.statistics import marchenko_pastur, quantile, ramp
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.tiles import Shape, spread
from fastnmm._types import Array

CONFIDENCE = 2.5  # standard errors, for every bound
TOLERANCE = 1.4  # on a bound from a low quantile: Student's t with 4 degrees of freedom lowers one so much

LONGEST_LINE = 1 << 14  # samples in the excerpt of a signal with one axis
PLANE_SIDE = 64  # other excerpts have as many samples as such a square
LARGELY_DEAD = 0.25  # of an excerpt's samples
KAISER_BETA = 14.0  # its leakage is 10⁻⁵ of a tone's amplitude
BANDS = 4  # of a periodogram, with equal numbers of frequencies
COARSER, FINER = np.triu_indices(BANDS, 1)

EXPONENTIAL_QUARTILE = -math.log(3 / 4)
SQUARE_OCTILE = 0.157311**2  # of a standard normal
WINSORISED_SQUARE = 0.6786  # the mean of such squares, once the greatest fifth are lowered to the rest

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


def floor(coarse: Array, fine: Array, error: Array | float, least_fall: Array | float) -> Array:
    """Return the white noise beneath two powers, given the least ratio that a signal alone would have between them.

    `error` is the relative standard error of their ratio. A fine power above the coarse one is no floor either.
    """
    return np.asarray(fine - (np.abs(coarse - fine) + CONFIDENCE * error * fine) / (least_fall - 1))


def _quantile_error(below: Array | float) -> Array:
    """Return the relative standard error of a low quantile with so many independent values below it."""
    below = np.maximum(below, 0.5)
    return np.asarray(1 / np.sqrt(below) + 1 / below)  # its lower tail is long when they are few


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
    lowest: Array  # those of the lowest frequencies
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
    error = float(_quantile_error(bands.shape[1] / 4 / math.sqrt(smear)))
    lowest = bands[0, : max(bands.shape[1] * 2 // 3 if height == 1 else bands.shape[1] // 4, 1)]
    return _Window(weights, weights**2 / planes, bands, error, lowest, 1 / quantile(frequency[bands], 0.5))


def band_levels(excerpt: Excerpt) -> Array:
    """Return the variance of white noise whose periodogram would have the same lower quartile.

    There is a column for each band, and a last one for the frequencies under about π/6 in a line, or π/4 in a plane.
    """
    window = _window(*excerpt.values.shape[1:])
    centred = excerpt.values - excerpt.values.sum(axis=(2, 3), keepdims=True) / window.weights.size
    transform = np.fft.rfft(centred * window.weights.astype(centred.dtype))
    if transform.shape[2] > 1:
        transform = np.fft.fft(transform, axis=2)
    power = (transform.real**2 + transform.imag**2).reshape(len(centred), -1)
    quartiles = [quantile(power.take(some, axis=1), 1 / 4) for some in (window.bands, window.lowest[None])]
    levels = np.concatenate(quartiles, axis=1, dtype=float) / EXPONENTIAL_QUARTILE
    if excerpt.dead is not None:
        present = excerpt.mean(~excerpt.dead)
        levels /= np.where(present > 1 / 4, present, np.nan)[:, None]
    return levels


def by_frequency(excerpt: Excerpt, levels: Array) -> View:
    """Return the view of the `band_levels`. Tones, gratings and repeats leave most frequencies empty."""
    window = _window(*excerpt.values.shape[1:])
    least = levels[:, :BANDS].min(axis=1)
    upper = least * (TOLERANCE * math.exp(CONFIDENCE * window.error))
    falls = window.flicker[COARSER] / window.flicker[FINER]
    floors = floor(levels[:, COARSER], levels[:, FINER], math.sqrt(2) * window.error, falls)
    lower = least * (floors / levels[:, FINER]).max(axis=1, where=levels[:, FINER] < upper[:, None], initial=0)
    if excerpt.gaps is not None:
        # What fills a gap misses by up to the signal's own swing, and at the gap's edges that lays a false floor.
        edges = excerpt.mean(excerpt.gaps != np.roll(excerpt.gaps, 1, axis=3))
        lower -= edges / (1 - excerpt.mean(excerpt.gaps)) ** 2 * excerpt.values.var(SPACE)
    return View(upper, least, lower)


def by_neighbours(excerpt: Excerpt, broadband: Array) -> View:
    """Return the view of the least differences between neighbours, which spikes and steps leave alone.

    The third differences are blind to a slope. Noise gives them the same level as the first, and a walk 3/5 of it.
    That is a floor only where it lies far below the `broadband` level, as flicker would pass for one too.
    """
    values = excerpt.values if excerpt.dead is None else np.where(excerpt.dead, np.nan, excerpt.values)
    if values.shape[-1] < 4:
        return View(*np.full((3, len(values)), np.nan))
    first = values[..., 1:] - values[..., :-1]
    second = first[..., 1:] - first[..., :-1]
    squares = np.empty((len(values), 2, *first[0, ..., 2:].shape), values.dtype)
    squares[:, 0] = first[..., 1:-1]
    np.subtract(second[..., 1:], second[..., :-1], out=squares[:, 1])
    squares = np.square(squares, out=squares).reshape(len(values), 2, -1)
    is_usable = squares > 0  # ties come from rounding
    counts = np.full(squares.shape[:2], squares.shape[2])
    if not is_usable.all():
        squares[~is_usable] = np.nan
        counts = is_usable.sum(axis=2)
    levels = quantile(squares, 1 / 8) / (SQUARE_OCTILE * np.array([2, 20]))
    errors = 2 * _quantile_error(counts / 8)  # squaring doubles a relative error
    upper = TOLERANCE * np.fmin.reduce(levels * np.exp(CONFIDENCE * errors), axis=1)
    least = levels.min(axis=1)
    lower = floor(levels.max(axis=1), least, np.hypot(*errors.T), 5 / 3)
    return View(upper, least, lower * ramp(broadband / upper, 1, 2))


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
    by_axis = np.array(views)
    best = np.argmin(np.nan_to_num(by_axis[:, 0], nan=np.inf), axis=0)
    return View(*by_axis[best, :, np.arange(best.size)].T)


def _lag_level(lines: list[Array], lag: int) -> Array:
    """Return the variance of noise with the same differences, and their number. A median would jump on integers."""
    parts = [(line[..., lag:] - line[..., :-lag]).reshape(len(line), -1) for line in lines]
    squares = np.concatenate([*parts, np.full((len(lines[0]), 1), np.nan)], axis=1) ** 2
    count = (squares >= 0).sum(axis=1)
    total = np.nansum(np.minimum(squares, quantile(squares, 0.8)[:, None]), axis=1)
    return np.stack([total / count / (2 * WINSORISED_SQUARE), count])


def by_channels(tiles: Sequence[Tile], channels: int) -> View:
    """Return the view of what other channels cannot predict of each, which is its noise unless they share that.

    The channels are dealt into groups that are small beside the number of samples.
    """
    signals = len(tiles[0].values) // channels
    most = min(max(sample_count(tiles) // 4, 2), LARGEST_GROUP)
    group_count = -(-channels // most)
    size = -(-channels // group_count)
    groups = np.arange(group_count * size).reshape(size, group_count).T % channels
    scatter, count = np.zeros((signals, group_count, size, size)), np.zeros((signals, 1, 1))
    for tile in tiles:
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
    level = 1 / (np.einsum("sgii->sgi", np.linalg.inv(scatter)) * freedom)
    # In units of those levels, white noise leaves the middle eigenvalue under 1, and shared noise lifts it.
    weights = 1 / np.sqrt(level * np.maximum(count, 1))
    eigenvalues = np.linalg.eigvalsh(scatter * weights[..., None, :] * weights[..., None])
    is_white = ramp(quantile(eigenvalues, 0.5)[..., None], 1.5, 1.1)
    error = np.sqrt(2 / freedom)
    view = level * np.exp(error) / is_white**2, level, level * is_white * np.exp(-CONFIDENCE * error)
    return View(*(field.swapaxes(1, 2).reshape(signals, -1)[:, :channels].ravel() for field in view))
