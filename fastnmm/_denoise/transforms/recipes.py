"""Recipes for undecimated transforms: which arrays are computed from which, for tiles of any shape.

A recipe says nothing of where the arrays lie in memory. That is up to `placement.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fastnmm._engine.tiles import Shape
from fastnmm._kernels.formulas import programs
from fastnmm._types import Floats

HERE = 0, 0, 0


class Tap(NamedTuple):
    """An array, read `shift` samples ahead, times a weight."""

    source: "Step"
    shift: Shape = HERE
    weight: float = 1.0
    part: int = 0  # which of the step's arrays


Sum = tuple[Tap, ...]  # a filter that has not been run yet


@dataclass(eq=False)
class Step:
    """An operation that fills a box of one new array, or of several."""

    kind: int
    taps: Sum = ()
    parts: int = 1  # how many arrays it makes
    band: int = 0  # the rest is for a gate, whose first tap is its own coefficient
    neighbours: int = 0
    variance: "Step | None" = None
    middle: Shape = HERE  # from a coefficient to the sample that it is centred on

    # These are set when the recipe is finished. The box runs from `low` to the tile's shape plus `high`.
    low: Shape = field(init=False)
    high: Shape = field(init=False)
    spacing: int = field(init=False)  # of the lines in it that are needed

    def reads(self) -> Sum:
        return self.taps if self.variance is None else (*self.taps, Tap(self.variance))


class _Need(NamedTuple):
    low: Shape
    high: Shape
    spacing: int


class Recipe:
    """Steps, in the order in which they run."""

    def __init__(self) -> None:
        self.samples = Step(programs.READ_SAMPLES)
        self.variance = Step(programs.READ_VARIANCE)
        self.steps = [self.samples, self.variance]
        self.results: list[Step] = []
        self._filters: dict[Sum, Step] = {}

    def add(self, step: Step) -> Step:
        self.steps.append(step)
        return step

    def step_for(self, taps: Sum) -> Step:
        """Return the step that adds up some taps. A filter that is asked for twice is run once."""
        if taps not in self._filters:
            of_variance = taps[0].source.kind in (programs.READ_VARIANCE, programs.FILTER_VARIANCE)
            self._filters[taps] = self.add(Step(programs.FILTER_VARIANCE if of_variance else programs.FILTER, taps))
        return self._filters[taps]

    def stored(self, taps: Sum) -> Sum:
        """Return the same sum as a single tap."""
        return taps if len(taps) == 1 else (Tap(self.step_for(taps)),)

    def filtered(self, taps: Sum, weights: Floats, axis: int, spacing: int) -> Sum:
        """Return a sum after one more filter. Short filters are merged, as a pass over memory costs more than a tap."""
        if len(taps) * len(weights) > programs.FEW_TAPS:
            taps = self.stored(taps)
        return tuple(
            tap._replace(shift=_moved(tap.shift, axis, number * spacing), weight=tap.weight * weight)
            for tap in taps
            for number, weight in enumerate(weights.tolist())
        )

    def finish(self, results: Sequence[Step], spacing: int = 1) -> "Recipe":
        """Work out the box that each step must fill for every `spacing`-th line of the results, and return the recipe.

        It goes from the last step back, and each covers what its readers need.
        """
        self.results = list(results)
        needs: dict[Step, list[_Need]] = {step: [] for step in self.steps}
        for step in results:
            needs[step].append(_Need(HERE, HERE, spacing))
        needs[self.samples] = needs[self.variance]  # the two are read from one corner

        for step in reversed(self.steps):
            lows, highs, spacings = zip(*needs[step], strict=True)
            step.low = tuple(map(min, zip(*lows, strict=True)))
            step.high = tuple(map(max, zip(*highs, strict=True)))
            step.spacing = math.gcd(*spacings)
            for tap in step.reads():
                low, high = shifted(step.low, tap.shift), shifted(step.high, tap.shift)
                needs[tap.source].append(_Need(low, high, math.gcd(step.spacing, tap.shift[1])))
        return self


def shifted(place: Shape, shift: Shape) -> Shape:
    return place[0] + shift[0], place[1] + shift[1], place[2] + shift[2]


def _moved(shift: Shape, axis: int, distance: int) -> Shape:
    return (*shift[:axis], shift[axis] + distance, *shift[axis + 1 :])
