"""Upper bounds on the variance of white noise, which hold where fine structure fills every cell.

A signal only adds power, so each way of looking at the data bounds the noise. A tone, a chirp or a grating leaves most
frequencies empty. Spikes and steps leave many neighbours alike. Smooth signals and tones can be predicted between gaps.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Box, Shape, spread

PLANE_SIDE = 64
NARROWEST_PLANE = 16
LINE_LENGTHS = 64, 1024  # short, so that a chirp stays narrow, or long, to part many tones
MOST_SAMPLES = 1 << 13
STEEPEST_WINDOW = 20.0  # Kaiser's β, whose leakage is 10⁻⁸ of a tone's amplitude

SMALLEST_PATCH = 32  # that has a spectrum worth reading
FEWEST_SQUARES = 8  # independent ones, for a bound
LOW_BANDS = 0.02, 0.1, 0.2, 0.3  # their ends, as shares of the highest frequency
RUN_LENGTHS = 12, 8, 5, 3  # a long run predicts more tones, and a short one fits between more gaps
MIDDLE_BANDS = 0.12, 0.3, 0.5
FAR_LESS = 8.0  # more than brightness or direction explains
LEAST_RISE = 1.2  # a random walk has 2, and a photograph under noise of 10 about 1.1

SIGNIFICANT = 3.5  # standard errors
TOLERANCE = 1.5  # real noise is not quite normal, so a bound counts only when the variance is this far above it


class Patches(NamedTuple):
    """A few lines or planes of each row. Planes serve for volumes too, since a slice of a wave is a wave."""

    values: Array  # (rows, patches, height, width)
    dead: Array | None
    gap_share: Array  # (rows,): of the samples
    axes: list[int]  # of the signal: the one that is dropped, and those of the height and width
    independent: float  # patches that overlap count for less than 1 each

    def rows(self, rows: Array | slice) -> "Patches":
        dead = None if self.dead is None else self.dead[rows]
        return self._replace(values=self.values[rows], dead=dead, gap_share=self.gap_share[rows])


class Bound(NamedTuple):
    variance: Array
    error: Array | float  # relative

    def refutes(self, variance: Array) -> Array:
        return np.asarray(variance > self.variance * TOLERANCE * np.exp(SIGNIFICANT * self.error))


def _patch_sides(room: list[int], longest: int) -> Shape:
    """From the room along each axis, in order of their length."""
    if room[1] >= NARROWEST_PLANE:
        return 1, min(room[1], PLANE_SIDE), min(room[2], PLANE_SIDE)
    shortest_line, longest_line = LINE_LENGTHS
    return 1, 1, min(max(longest // 8, shortest_line), longest_line, room[2])


def cut_patches(tiles: Sequence[Tile], shape: Shape) -> Patches:
    axes = sorted(range(3), key=shape.__getitem__)
    sides = _patch_sides([min(tile.values.shape[1 + axis] for tile in tiles) for axis in axes], max(shape))
    size = math.prod(sides)
    # Lines overlap by half, as their window wastes the ends. One plane has enough samples for a small image.
    samples = 2 * math.prod(shape) - size if sides[1] == 1 else math.prod(shape) // 4
    wanted = max(min(samples, MOST_SAMPLES) // size, 1)
    chosen = [tiles[at] for at in spread(len(tiles), wanted)]
    each = -(-wanted // len(chosen))

    places = []
    for tile, patch in itertools.product(chosen, range(each)):
        box = [slice(None)] * 4
        for axis, side in zip(axes, sides, strict=True):
            start = round((patch + 0.5) / each * (tile.values.shape[1 + axis] - side))
            box[1 + axis] = slice(start, start + side)
        places.append((tile, tuple(box)))

    def stacked(parts: Sequence[Array], dtype: type) -> Array:
        return np.array(parts, dtype).transpose(1, 0, *(2 + axis for axis in axes))[:, :, 0]

    def part_of(flags: Array | None, tile: Tile, box: Box) -> Array:
        return np.zeros(tile.values[box].shape, bool) if flags is None else flags[box]

    values = stacked([tile.values[box] for tile, box in places], float)
    independent = min(math.prod(shape) / (len(places) * size), 1.0)
    if all(tile.dead is None for tile in chosen):
        return Patches(values, None, np.zeros(len(values)), axes, independent)
    dead = stacked([part_of(tile.dead, tile, box) for tile, box in places], bool)
    constant = stacked([part_of(tile.constant, tile, box) for tile, box in places], bool)
    return Patches(values, dead, (dead & ~constant).mean(axis=(1, 2, 3)), axes, independent)


@functools.cache
def _window(height: int, width: int) -> tuple[Array, float]:
    """A window of unit norm, and the number of frequencies over which it smears each."""
    window = np.outer(*(np.kaiser(side, min(side / 4, STEEPEST_WINDOW)) for side in (height, width)))
    window /= math.sqrt(np.sum(window**2))
    return window, float(window.size * np.sum(window**4))


def _lowest_level(squares: Array, share: float, at_share: float, independent: float) -> Bound:
    """The variance of the noise whose quantile at `share`, which is `at_share` variances, the squares have.

    Squares that are exactly 0 or NaN say nothing of the noise, and are left out.
    """
    ordered = np.where(squares > 0, squares, np.inf).reshape(len(squares), math.prod(squares.shape[1:]))
    ordered.sort(axis=1)
    if ordered.shape[1] * independent < FEWEST_SQUARES:
        return Bound(np.full(len(squares), np.inf), 0.0)
    rows = np.arange(len(ordered))
    count = (ordered < np.inf).sum(axis=1)
    variance = ordered[rows, (share * count).astype(np.intp)] / at_share
    below = np.maximum(share * independent * count, 0.5)
    error = 1 / np.sqrt(below) + 1 / below  # the lower tail of a quantile is long when few lie below it
    # Squares that are far too large for that noise are the signal's, and had pushed the quantile up.
    count = (ordered < 10 * variance[:, None]).sum(axis=1)
    return Bound(ordered[rows, (share * count).astype(np.intp)] / at_share, error)


def periodograms(patches: Patches) -> Array:
    window, _ = _window(*patches.values.shape[2:])
    centred = patches.values - patches.values.mean(axis=(2, 3), keepdims=True)
    transform = np.fft.rfft(centred * window)
    if window.shape[0] > 1:
        transform = np.fft.fft(transform, axis=2)
    power = transform.real**2 + transform.imag**2
    if patches.dead is not None:
        present = np.where(patches.dead, 0, window**2).sum(axis=(2, 3), keepdims=True)
        power /= np.where(present > 0.25, present, np.nan)
    return np.asarray(power)


def brightness(patches: Patches) -> Array:
    """The mean of each patch, weighted as its noise is in the periodogram."""
    window, _ = _window(*patches.values.shape[2:])
    return np.asarray(np.einsum("rpij,ij->rp", patches.values, window**2))


def by_frequency(patches: Patches, power: Array) -> Bound:
    """The lower quartile of the periodogram, which for noise is exponential."""
    _, smear = _window(*patches.values.shape[2:])
    if patches.values[0, 0].size < SMALLEST_PATCH:
        return Bound(np.full(len(power), np.inf), 0.0)
    return _lowest_level(power, 0.25, -math.log(0.75), min(1 / smear, patches.independent))


def frequencies(patches: Patches) -> Array:
    """The length of each frequency of a periodogram, as a share of the highest along an axis."""
    height, width = patches.values.shape[2:]
    return np.asarray(2 * np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)))


def shows_floor(patches: Patches, power: Array, floor: Array) -> Array:
    """Whether some band of low frequencies is as empty as the bound. Then the signal is no slope, but lines."""
    radius = frequencies(patches)
    _, smear = _window(*patches.values.shape[2:])
    levels = []
    for low, high in itertools.pairwise(LOW_BANDS):
        band = power[:, :, (low < radius) & (radius <= high)]
        level = _lowest_level(band, 0.5, math.log(2), 1 / smear)
        levels.append(level.variance * np.exp(level.error))
    return np.asarray(np.min(levels, axis=0) < TOLERANCE * floor)


def rises_with_lag(values: Array, dead: Array) -> bool:
    """For one row's patches: whether samples two apart differ clearly more than neighbours, as white noise's do not."""
    live = np.where(dead, np.nan, values)
    levels = []
    errors = []
    for lag in 1, 2:
        differences = live
        for _ in range(3):
            differences = differences[..., lag:] - differences[..., :-lag]
        squares = np.sort(differences[np.isfinite(differences)] ** 2)
        if squares.size < FEWEST_SQUARES:
            return False
        # The largest are edges. A median would do as well, but jumps about on whole numbers.
        levels.append(squares[: squares.size * 4 // 5].mean())
        errors.append(2 / math.sqrt(squares.size))
    return bool(levels[1] > levels[0] * LEAST_RISE * math.exp(SIGNIFICANT * math.hypot(*errors)))


def lacks(patches: Patches, power: Array, spectrum: Array) -> bool:
    """Whether even the loudest of one row's patches has far less power than noise of this spectrum would give it.

    Then what the spectrum was measured on is made of lines, which a plain cosine transform smears.
    """
    plane = spectrum.transpose(patches.axes).mean(axis=0)
    if patches.values.shape[2] == 1:
        plane = plane.mean(axis=0, keepdims=True)
    plane_radius = np.hypot(*np.meshgrid(*(np.arange(side) / side for side in plane.shape), indexing="ij"))
    radius = frequencies(patches)
    for low, high in itertools.pairwise(MIDDLE_BANDS):
        seen = power[:, (low < radius) & (radius <= high)]
        expected = plane[(low < plane_radius) & (plane_radius <= high)]
        if seen.size and expected.size:
            quartiles = np.sort(seen)[:, seen.shape[1] // 4] / -math.log(0.75)
            if np.fmax.reduce(quartiles) < np.median(expected) / FAR_LESS:
                return True
    return False


def by_neighbours(patches: Patches) -> list[Bound]:
    """The least eighth of the first differences, and of the third, which a slope does not reach."""
    at_eighth = 0.157311**2  # of a squared standard normal
    values = patches.values if patches.dead is None else np.where(patches.dead, np.nan, patches.values)
    first = values[..., 1:] - values[..., :-1]
    third = first[..., 2:] - 2 * first[..., 1:-1] + first[..., :-2]
    found = (
        _lowest_level(differences**2 / gain, 1 / 8, at_eighth, patches.independent)
        for differences, gain in ((first, 2), (third, 20))
    )
    return [Bound(bound.variance, 2 * bound.error) for bound in found]  # squaring doubles a relative error


def by_prediction(values: Array, dead: Array) -> Bound:
    """For one row's patches: the least variance of any mix of a few successive samples, where none is a gap."""
    for length in RUN_LENGTHS if dead.any() else ():
        if length > values.shape[-1]:
            continue
        runs = np.lib.stride_tricks.sliding_window_view(np.where(dead, np.nan, values), length, axis=-1)
        found = []
        for patch in runs:
            complete = patch[~np.isnan(patch).any(axis=-1)]
            if len(complete) >= 6 * length:
                least = np.linalg.svd(complete - complete.mean(), compute_uv=False)[-1]
                # Marchenko and Pastur's lower edge says how far below the variance chance takes the least.
                found.append((least / (math.sqrt(len(complete)) - math.sqrt(length))) ** 2)
        if 2 * len(found) > len(runs):
            return Bound(np.median(found), 0.3 / math.sqrt(len(found)))
    return Bound(np.array(np.inf), 0.0)


def lowered(variance: Array, patches: Patches, spectral: Bound) -> Array:
    """Each row's variance, or the least of the bounds that refute it."""
    found = [spectral, *by_neighbours(patches)]
    if patches.dead is not None:
        predicted = [by_prediction(values, dead) for values, dead in zip(patches.values, patches.dead, strict=True)]
        found.append(Bound(*np.array(predicted, float).T))
    least = variance
    for bound in found:
        least = np.where(bound.refutes(variance), np.minimum(least, bound.variance), least)
    return least
