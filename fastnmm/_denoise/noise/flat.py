"""The spectrum of correlated noise, from the flattest cells of the data itself."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.noise import cells, spectra
from fastnmm._denoise.noise.cells import Cells
from fastnmm._denoise.noise.curves import KNOTS
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

SIDE = 16  # longer than the reach of demosaicing and JPEG, and short enough to fit between a scene's edges
LONGEST_LINE = 256  # of a cell in one dimension, where noise may be correlated much further
FEWEST_LINES = 32  # side by side in a signal, so that some fall between its features
MOST_SAMPLES = 1 << 18
OVERLAP = 2.1  # cells that overlap by an odd amount also fall at every offset from JPEG's grid

FLAT_SHARE = 0.2  # of the cells of each brightness
CELLS_IN_BIN = 20  # at least, for each brightness to have a level of its own
WIDEST_RANGE = 4.0  # of a level over that of the quieter brightnesses; more than that is texture
OUTLIER = 4.0  # times the median roughness: the half that chose this cell has missed an edge
SHELL_RATIO = 1.25  # frequencies that differ less in length have much the same noise
PEAK = 3.0  # times the median of those; more is a slope or a grating

FEWEST_FRAMES = 3  # which have a middle frequency and a top one
LEAST_FALL = 0.2  # in the log power from the one to the other, within a frame; chance gives less
FALL_RATIO = 3.0  # of that over the fall across the frames, to which the scene adds a little

# Frequencies, in steps of a cell's lowest.
SLOPES = 1.2  # up to here they hold the slope of any shading
LEVEL_EDGE = 2.0, 3.3  # below this range they are the scene's, and noise is taken to have the power that it has here


class Rings(NamedTuple):
    """A figure for each ring of frequencies."""

    lowest: float
    low: float
    middle: float
    high: float
    top: float


RING_ENDS = Rings(lowest=2.5, low=4.6, middle=8, high=13, top=math.inf)  # in steps of π/16
ROUGHNESS = np.array(Rings(lowest=0.3, low=0.7, middle=0, high=0, top=0))  # the weights that tell flat cells
LOUDNESS = np.array(Rings(lowest=0, low=0, middle=0.5, high=0.5, top=0))  # a scene has little there, and noise much
NORMALITY = np.array(Rings(lowest=0, low=0.5, middle=0.5, high=0, top=0))  # where texture would show in the kurtosis


class Flat(NamedTuple):
    """What the flat cells of one row show."""

    spectrum: Array  # where g is 1, which is its mean over the cells
    brightness: Array  # (KNOTS,)
    levels: Array  # g there
    rings: Rings  # of the spectrum, before its lowest frequencies were levelled off
    kurtosis: float  # of their coefficients; 3 for steady normal noise
    edges: float  # the mean power of all cells in the lowest ring, over that of the flat ones
    shading: float  # the variance of the cells' means, over what the noise would give them
    peaks: float  # the power of a fine ring with its stripes and gratings, over that without; the greatest such

    @property
    def rise(self) -> float:
        return self.rings.lowest / self.rings.middle

    @property
    def fall(self) -> float:
        return self.rings.middle / self.rings.top


class _Frequencies(NamedTuple):
    """Of each coefficient of a cell."""

    radius: Array  # in steps of the lowest
    rings: Array  # (rings, coefficients): the weights that average each ring
    ring_numbers: Array
    halves: Array  # (2, coefficients): those with an even and with an odd sum of indices
    shells: list[Array]  # the coefficients in each narrow range of radius


@functools.lru_cache(64)
def cell_shape(shape: Shape) -> Shape:
    side = SIDE if dimensions(shape) > 1 else min(max(max(shape) // FEWEST_LINES, SIDE), LONGEST_LINE)
    return tuple(min(side, length) for length in shape)


def measure(tiles: Sequence[Tile], shape: Shape) -> Cells:
    return cells.measure(tiles, spectra.cosines(cell_shape(shape)), MOST_SAMPLES, OVERLAP)


def _stacking_axis(power: Array, cell: Shape) -> int | None:
    """The axis of a volume along which the noise alone is white, as it is from one frame of a camera to the next."""
    if min(cell) < FEWEST_FRAMES:
        return None
    typical = np.log(power).mean(axis=1).reshape(cell)
    falls = []
    for axis, side in enumerate(cell):
        profile = np.moveaxis(typical, axis, 0).mean(axis=(1, 2))
        middle, top = np.array_split(profile[math.ceil(side / 4) :], 2)
        falls.append(middle.mean() - top.mean())
    levellest = int(np.argmin(falls))
    within_frames = min(np.delete(falls, levellest))
    stands_out = within_frames > max(LEAST_FALL, FALL_RATIO * falls[levellest])
    return levellest if stands_out and min(np.delete(cell, levellest)) == SIDE else None


@functools.lru_cache(16)
def _frequencies(cell: Shape, stacking_axis: int | None) -> _Frequencies:
    """In a stack of frames, only the frequency within a frame counts."""
    indices = np.indices(cell).reshape(3, -1)
    step = [0 if axis == stacking_axis else max(cell) / side for axis, side in enumerate(cell)]
    radius = np.linalg.norm(indices.T * step, axis=1)
    steps = radius * SIDE / max(cell)
    rings = np.array([(low < steps) & (steps <= high) for low, high in itertools.pairwise([0, *RING_ENDS])], float)
    rings[:, radius < SLOPES] = 0
    for ring in np.flatnonzero(~rings.any(axis=1)):  # a tiny cell's nearest coefficient stands in
        rings[ring, 1 + np.argmin(np.abs(steps[1:] - min(RING_ENDS[ring], SIDE)))] = 1

    shell = np.floor(np.log(np.maximum(radius, 1)) / math.log(SHELL_RATIO))
    return _Frequencies(
        radius=radius,
        rings=rings / rings.sum(axis=1, keepdims=True),
        ring_numbers=np.searchsorted(RING_ENDS, steps),
        halves=indices.sum(axis=0) % 2 == np.arange(2)[:, None],
        shells=[np.flatnonzero(shell == number) for number in np.unique(shell)],
    )


def _median(values: Array, share: float = 0.5) -> Array:
    """Along the last axis, or another quantile. On so few values `np.median` takes ten times as long."""
    ordered = np.sort(values)
    place = share * (values.shape[-1] - 1)
    below = ordered[..., math.floor(place)]
    return np.asarray(below + place % 1 * (ordered[..., math.ceil(place)] - below))


def _flattest(roughness: Array, bins: list[Array]) -> list[Array]:
    return [some[np.argsort(roughness[some], kind="stable")[: math.ceil(FLAT_SHARE * some.size)]] for some in bins]


def _factor(typical: Array) -> tuple[Array, Array]:
    """From the power of each ring and bin: a level for each bin, and the share of each ring that is noise."""
    levels = np.exp(LOUDNESS @ np.log(typical / _median(typical)[:, None]))
    # Texture only adds, so a ring's true power is near its least over the bins.
    shapes = typical / levels
    return levels, _median(shapes, 0.3) / _median(shapes)


def _cross_measure(power: Array, levels: Array, bins: list[Array], frequencies: _Frequencies) -> tuple[Array, float]:
    """The spectrum and the kurtosis of the flat cells, given each cell's level.

    Cells are chosen by half of their coefficients and measured by the others, so that the choice adds no bias.
    """
    weights = ROUGHNESS @ frequencies.rings
    spectrum = np.empty(len(power))
    kurtosis = np.empty(len(power))
    for half in frequencies.halves:
        others = ~half & (weights > 0)
        chosen = np.concatenate(_flattest(np.einsum("k,kn->n", weights[others], power[others]), bins))
        scaled = power.take(chosen, axis=1)[half] / levels[chosen]
        roughness = np.einsum("k,kn->n", weights[half], scaled)
        scaled = scaled.compress(roughness <= OUTLIER * _median(roughness), axis=1)
        count = scaled.shape[1]
        spectrum[half] = scaled.mean(axis=1)
        kurtosis[half] = (scaled**2).mean(axis=1) / spectrum[half] ** 2 * (count + 2) / count
    return spectrum, float(NORMALITY @ frequencies.rings @ kurtosis)


def _cut_peaks(spectrum: Array, cell: Shape, frequencies: _Frequencies) -> None:
    """In place. Slopes and straight edges stand out along the axes, and gratings anywhere; noise does not."""
    for axis in np.flatnonzero(np.array(cell) > 1) if dimensions(cell) > 1 else ():
        planes = np.moveaxis(spectrum.reshape(cell), axis, 0)
        np.minimum(planes[0], PEAK * planes[1], out=planes[0])
    for shell in frequencies.shells:
        spectrum[shell] = np.minimum(spectrum[shell], PEAK * _median(spectrum[shell]))


def fit(power: Array, brightness: Array, cell: Shape, may_vary: bool) -> Flat:
    """`power` has a column for each usable cell of one row, and is overwritten."""
    power += 1e-12 * power[1:].mean()  # so that every ratio exists
    stacking_axis = _stacking_axis(power, cell)
    frequencies = _frequencies(cell, stacking_axis)
    rings = np.einsum("rk,kn->rn", frequencies.rings, power)

    bin_count = KNOTS if may_vary and brightness.size >= KNOTS * CELLS_IN_BIN else 1
    bins = np.array_split(np.argsort(brightness, kind="stable"), bin_count)
    flattest = _flattest(np.einsum("r,rn->n", ROUGHNESS, rings), bins)
    knots = np.array([_median(brightness[some]) for some in flattest])
    levels, noise_shares = _factor(np.array([_median(rings[:, some]) for some in flattest]).T)
    spectrum, kurtosis = _cross_measure(power, np.interp(brightness, knots, levels), bins, frequencies)

    levels = np.minimum(levels, WIDEST_RANGE * _median(levels, 0.25))
    mean_level = np.interp(brightness, knots, levels).mean()
    spectrum *= mean_level * noise_shares[frequencies.ring_numbers]
    edges = rings[0].mean() / (frequencies.rings[0] @ spectrum)

    with_peaks = frequencies.rings @ spectrum
    _cut_peaks(spectrum, cell, frequencies)
    ring_powers = Rings(*(frequencies.rings @ spectrum).tolist())
    peaks = Rings(*(with_peaks / ring_powers).tolist())

    inner, outer = LEVEL_EDGE
    radius = frequencies.radius
    spectrum[radius < inner] = spectrum[(radius >= min(inner, radius.max())) & (radius < outer)].mean()
    # A cell that is cut short has too few low frequencies to say what its mean should be.
    is_whole = all(side == 1 or side >= SIDE or axis == stacking_axis for axis, side in enumerate(cell))
    shading = brightness.var() * spectrum.size / ring_powers.lowest if is_whole else 0.0
    return Flat(
        spectrum=spectrum.reshape(cell),
        brightness=np.resize(knots, KNOTS),
        levels=np.resize(levels / mean_level, KNOTS),
        rings=ring_powers,
        kurtosis=kurtosis,
        edges=float(edges),
        shading=float(shading),
        peaks=max(peaks.middle, peaks.high, peaks.top),
    )
