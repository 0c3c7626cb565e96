"""The undecimated transform with gated bands, as recipes.

Analysis filters look forward, and their adjoints back. The bands of several transforms are numbered in one run.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.transforms.recipes import Recipe, Step, Sum, Tap
from fastnmm._denoise.transforms.wavelets import Band, Transform, filter_pair
from fastnmm._engine.tiles import Shape
from fastnmm._kernels.formulas import programs
from fastnmm._kernels.formulas.gates import GATES
from fastnmm._types import Floats, Integers

Transforms = tuple[Transform, ...]

FIRST_SHARED = 3  # from this level on, the bands of a level share their mixes
# Along one axis, a new group of levels starts at each of these. On the benchmark's signals and recordings, that gains
# a little more than finer groups do, and halves the time of their sums.
STARTS_IN_ONE_AXIS = 1, 2, 4, 7


class _Cascade:
    """Adds the steps of one transform to a recipe."""

    def __init__(self, recipe: Recipe, transform: Transform, first_band: int) -> None:
        self.recipe = recipe
        self.transform = transform
        self.first_band = first_band
        self.pair = filter_pair(transform.wavelet)

    def coefficients(self, band: Band) -> Step:
        taps = self._down(self.recipe.samples, band.level, self.pair[0])
        for axis in self.transform.split_axes(band.level):
            taps = self.recipe.filtered(taps, self.pair[int(band.high[axis])], axis, 1 << band.level)
        return self.recipe.step_for(taps)

    def variance(self, level: int) -> Step:
        """Return the mean of g over the support of a level's coefficients, which for Haar's is their variance."""
        (tap,) = self._down(self.recipe.variance, level + 1, np.mean(self.pair**2, axis=0))
        return tap.source

    def gate(self, band: Band, parts: int = 1) -> Step:
        """Return what a mix of the gates removes from a band, or with a part for each gate, what each removes."""
        coefficients = self.coefficients(band)
        lags = self.transform.lags(band.level)
        # Neighbours along a line share the sums over their columns. Without any, one sum stands for all three.
        has_columns = lags[:, 2].any() and lags[:, :2].any()
        apart = int(lags[-1, 2]) if has_columns else 0
        column = lags[lags[:, 2] == -apart] if has_columns else lags
        others = lags[1:] if parts > 1 else lags[-1:]  # a fit's derivative needs them all, and the box the furthest
        step = Step(
            programs.GATE,
            _shifted(coefficients, np.vstack([lags[:1], column, others])),
            parts,
            band=self.first_band + self.transform.bands.index(band),
            column=len(column),
            apart=apart,
            variance=self.variance(band.level),
            middle=tuple((len(weights) - 1) // 2 for weights in self.transform.filters(band)),
        )
        return self.recipe.add(step)

    def removed(self) -> Sum:
        """Return what the mixes of the gates remove from all the bands, as samples."""
        return self._rebuilt(0, self.transform.levels - 1, lambda band: (Tap(self.gate(band)),))

    def terms(self, bands: tuple[Band, ...], spacing: int) -> list[Step]:
        """Return what each gate alone removes from a group of bands, as samples.

        Filters commute. Coarse ones first would shrink the box soonest, but those that reach between the lines which
        are kept go before them, since all that come after can skip the other lines.
        """
        level = bands[0].level
        gates = {band: self.gate(band, GATES) for band in bands}
        between_lines = spacing.bit_length() - 1
        order = sorted(range(level + 1), key=lambda own: own if own < between_lines else between_lines + level - own)

        results = []
        for gate in range(GATES):
            if len(bands) == 1:
                taps: Sum = (Tap(gates[bands[0]], part=gate),)
            else:
                taps = self._rebuilt(level, bands[-1].level, functools.partial(_part, gates, gate))
            for own in order:
                if own < level or len(bands) == 1:
                    for axis in self.transform.split_axes(own):
                        taps = self._up(taps, int(own == level and bands[0].high[axis]), axis, own)
            results.append(self.recipe.step_for(taps))
        return results

    def _rebuilt(self, level: int, last: int, detail: Callable[[Band], Sum]) -> Sum:
        """Return the low-pass band above `level`, rebuilt from the `detail` in each band from there to `last`."""
        if level > last:
            return ()
        return self._merged(
            level, lambda band: detail(band) if any(band.high) else self._rebuilt(level + 1, last, detail)
        )

    def _merged(self, level: int, content: Callable[[Band], Sum], high: tuple[bool, ...] = ()) -> Sum:
        """Undo the splits of a level, for the bands whose flags start with `high`. The low-pass band is one of them."""
        axis = len(high)
        if axis == 3:
            return content(Band(level, high))
        if axis not in self.transform.split_axes(level):
            return self._merged(level, content, (*high, False))
        halves = [self._merged(level, content, (*high, side)) for side in (False, True)]
        return self.recipe.stored(self._up(halves[0], 0, axis, level) + self._up(halves[1], 1, axis, level))

    def _down(self, source: Step, levels: int, weights: Floats) -> Sum:
        taps: Sum = (Tap(source),)
        for level in range(levels):
            for axis in self.transform.split_axes(level):
                taps = self.recipe.filtered(taps, weights, axis, 1 << level)
            taps = self.recipe.stored(taps)
        return taps

    def _up(self, taps: Sum, side: int, axis: int, level: int) -> Sum:
        """Return a sum after a synthesis filter, halved since without decimation each sample is rebuilt twice."""
        return self.recipe.filtered(taps, self.pair[side] / 2, axis, -(1 << level))


def _part(gates: dict[Band, Step], part: int, band: Band) -> Sum:
    return (Tap(gates[band], part=part),) if band in gates else ()


def _shifted(source: Step, lags: Integers) -> Sum:
    return tuple(Tap(source, tuple(lag)) for lag in lags.tolist())


def _groups(transform: Transform) -> list[tuple[Band, ...]]:
    """Return the runs of bands that share their mixes, because alone they have too few coefficients to differ."""

    def group_of(band: Band) -> Band | int:
        if transform.ndim == 1:
            return bisect.bisect(STARTS_IN_ONE_AXIS, band.level)
        return band if band.level < FIRST_SHARED else band.level

    return [tuple(bands) for _, bands in itertools.groupby(transform.bands, group_of)]


class Groups(NamedTuple):
    """The runs of successive bands that share their mixes."""

    of_bands: Integers
    last_bands: Integers


@functools.lru_cache(64)
def groups(transforms: Transforms) -> Groups:
    sizes = [len(group) for transform in transforms for group in _groups(transform)]
    return Groups(np.arange(len(sizes)).repeat(sizes), np.cumsum(sizes) - 1)


def _cascades(recipe: Recipe, transforms: Transforms) -> list[_Cascade]:
    first_bands = np.cumsum([0, *(len(transform.bands) for transform in transforms)]).tolist()
    return [_Cascade(recipe, transform, first) for transform, first in zip(transforms, first_bands, strict=False)]


@functools.lru_cache(64)
def removal(transforms: Transforms) -> Recipe:
    """Return the recipe for what the fitted mixes remove from a tile."""
    recipe = Recipe()
    (result,) = recipe.stored(sum((cascade.removed() for cascade in _cascades(recipe, transforms)), ()))
    return recipe.finish([result.source])


@functools.lru_cache(64)
def expansion(transforms: Transforms, spacing: int, levels: int) -> Recipe:
    """Return the recipe for a fit's terms: what each gate removes from each group of so many levels, in some lines."""
    recipe = Recipe()
    terms = []
    for cascade in _cascades(recipe, transforms):
        for bands in _groups(cascade.transform):
            terms += cascade.terms(bands, spacing) if bands[0].level < levels else []
    return recipe.finish(terms, spacing)


@functools.lru_cache(64)
def white_covariance(transform: Transform) -> Floats:
    """Return the covariance of each band's coefficients at each of its lags, under unit white noise."""
    covariance = np.zeros((len(transform.bands), max(len(transform.lags(level)) for level in range(transform.levels))))
    for number, band in enumerate(transform.bands):
        lags = np.abs(transform.lags(band.level))
        along = [
            [np.sum(taps[lag:] * taps[: max(taps.size - lag, 0)]) for lag in distances]
            for taps, distances in zip(transform.filters(band), lags.T, strict=True)
        ]
        covariance[number, : len(lags)] = np.prod(along, axis=0)
    return covariance


def divergences(transforms: Transforms, shape: Shape) -> Floats:
    """Return the divergence, for one sample, of keeping each band whole in a signal of this shape."""
    return np.array(
        [
            math.prod(map(functools.partial(_share, band.level), shape, transform.depth, band.high))
            for transform in transforms
            for band in transform.bands
        ]
    )


def _share(level: int, length: int, levels: int, high: bool) -> float:
    """Return a filter H's share along one axis. Mirrored edges move it by (|H(0)|² − |H(π)|²)/2n."""
    if not levels:
        return 1.0
    halvings = min(levels, level + 1)
    at_zero = 0 if high else 2**halvings
    at_pi = 2 if high and level == 0 else 0
    return float(0.5**halvings * (1 + (at_zero - at_pi) / (2 * length)))
