"""A few lines or planes of the data, long enough to have a fine spectrum.

Planes serve for volumes too, since a slice of a wave is a wave, and a slice of white noise is white.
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
LINES = 8  # side by side in a signal, within those lengths
MOST_SAMPLES = 1 << 13
SAMPLES_FOR_BETA = 4  # a steeper window would smear a tone over more than a third of the frequencies
STEEPEST_WINDOW = 20.0  # Kaiser's β, whose leakage is 10⁻⁸ of a tone's amplitude
CLIPPED_SHARE = 0.02
LEAST_PRESENT = 0.25  # of a patch, for its spectrum to count


class Window(NamedTuple):
    weights: Array  # of unit norm
    smear: float  # the number of frequencies over which it spreads each


class Patches(NamedTuple):
    values: Array  # (rows, patches, height, width)
    dead: Array | None
    gap_share: Array  # (rows,): of the samples
    axes: list[int]  # of the signal: the one that is dropped, and those of the height and width
    independent: float  # patches that overlap count for less than 1 each

    def rows(self, rows: Array | slice) -> "Patches":
        dead = None if self.dead is None else self.dead[rows]
        return self._replace(values=self.values[rows], dead=dead, gap_share=self.gap_share[rows])

    @property
    def window(self) -> Window:
        return _window(*self.values.shape[2:])

    def frequencies(self) -> Array:
        """The length of each frequency of a periodogram, as a share of the highest along an axis."""
        height, width = self.values.shape[2:]
        return np.asarray(2 * np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)))

    def periodograms(self) -> Array:
        """White noise has its variance as their mean. They are NaN for a patch that is mostly dead."""
        weights = self.window.weights
        centred = self.values - self.values.mean(axis=(2, 3), keepdims=True)
        transform = np.fft.rfft(centred * weights)
        if len(weights) > 1:
            transform = np.fft.fft(transform, axis=2)
        power: Array = transform.real**2 + transform.imag**2
        if self.dead is not None:
            present = np.where(self.dead, 0, weights**2).sum(axis=(2, 3), keepdims=True)
            power /= np.where(present > LEAST_PRESENT, present, np.nan)
        return power

    def are_clipped(self) -> Array:
        """For each row: whether many samples have its least or its greatest value."""
        values = self.values.reshape(len(self.values), -1)
        at_ends = (values == values.min(axis=1, keepdims=True)) | (values == values.max(axis=1, keepdims=True))
        return np.asarray(at_ends.sum(axis=1) > 2 + CLIPPED_SHARE * values.shape[1])

    def brightness(self) -> Array:
        """The mean of each patch, weighted as its noise is in the periodogram."""
        return np.asarray(np.einsum("rpij,ij->rp", self.values, self.window.weights**2))


@functools.lru_cache(64)
def _window(height: int, width: int) -> Window:
    weights = np.outer(*(np.kaiser(side, min(side / SAMPLES_FOR_BETA, STEEPEST_WINDOW)) for side in (height, width)))
    weights /= math.sqrt(np.sum(weights**2))
    return Window(weights, smear=float(weights.size * np.sum(weights**4)))


def _sides(room: list[int], longest: int) -> Shape:
    """From the room along each axis, in order of their length."""
    if room[1] >= NARROWEST_PLANE:
        return 1, min(room[1], PLANE_SIDE), min(room[2], PLANE_SIDE)
    shortest_line, longest_line = LINE_LENGTHS
    return 1, 1, min(max(longest // LINES, shortest_line), longest_line, room[2])


def cut(tiles: Sequence[Tile], shape: Shape) -> Patches:
    axes = sorted(range(3), key=shape.__getitem__)
    sides = _sides([min(tile.values.shape[1 + axis] for tile in tiles) for axis in axes], max(shape))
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
