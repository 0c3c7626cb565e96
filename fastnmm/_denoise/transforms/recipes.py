"""Recipes for undecimated transforms on a CPU: which arrays are computed from which, for tiles of any shape.

`place` lays a recipe out in a workspace for one shape of tile, as the tables that the kernels run.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine.tiles import Corner, Shape
from fastnmm._kernels.formulas import programs
from fastnmm._kernels.formulas.programs import Placement, Program
from fastnmm._types import Array, Floats, Integers

HERE = 0, 0, 0

VECTOR = 16  # float32 in a cache line; lines are padded to a multiple
SLACK = 2 * VECTOR  # spare elements after each slot, for loops that overshoot
FEW_SQUARES = 1024  # that a gate adds up at a time, unless a line has more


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
    column: int = 0
    apart: int = 0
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


class _Tables(NamedTuple):
    """What does not depend on the tile. An address is a slot and a place along three axes, which strides make flat."""

    steps: Array
    slots: int
    packed: list[int]  # the numbers of the steps whose results lie side by side after the slots
    margins: Integers  # how much larger than the tile each step's box is
    spacings: Integers
    taps: Integers  # addresses
    weights: list[float]
    variances: Integers  # addresses
    middles: Integers  # places


def _share_slots(recipe: Recipe, packed: list[Step]) -> tuple[dict[Step, int], int]:
    """Return each step's slot, and how many there are. A step gets the one freed last, which is still in the cache.

    A step may overwrite what it reads, since the kernels work forward and no tap lies behind the place that is written.
    """
    last_reader = {tap.source: step for step in recipe.steps for tap in step.reads()}
    free: dict[int, list[int]] = {step.parts: [] for step in recipe.steps}
    slots: dict[Step, int] = {}
    count = 0
    for step in recipe.steps:
        for source in dict.fromkeys(tap.source for tap in reversed(step.reads())):
            if last_reader[source] is step:
                free[source.parts].append(slots[source])
        if step in packed:
            slots[step] = 0
        elif free[step.parts]:
            slots[step] = free[step.parts].pop()
        else:
            slots[step] = count
            count += step.parts
    return slots, count


def _padded_taps(step: Step) -> Sum:
    """Return a step's taps, with zeros to make up the least number that the kernels' filters take."""
    if step.kind not in (programs.FILTER, programs.FILTER_VARIANCE):
        return step.taps
    return step.taps + (step.taps[0]._replace(weight=0.0),) * (programs.FEW_TAPS - len(step.taps))


@functools.lru_cache(64)
def _tabulate(recipe: Recipe) -> _Tables:
    packed = recipe.results if len(recipe.results) > 1 else []
    slots, count = _share_slots(recipe, packed)
    taps = {step: _padded_taps(step) for step in recipe.steps}

    def address(step: Step, tap: Tap) -> list[int]:
        return [slots[tap.source] + tap.part, *map(operator.sub, shifted(step.low, tap.shift), tap.source.low)]

    table = np.zeros(len(recipe.steps), programs.STEP)
    for name in "kind", "band", "column", "apart":
        table[name] = [getattr(step, name) for step in recipe.steps]
    table["target"] = [slots[step] for step in recipe.steps]
    table["taps"] = [len(taps[step]) for step in recipe.steps]
    table["first_tap"] = np.cumsum(table["taps"]) - table["taps"]
    return _Tables(
        steps=table,
        slots=count,
        packed=[recipe.steps.index(step) for step in packed],
        margins=np.array([np.subtract(step.high, step.low) for step in recipe.steps]),
        spacings=np.array([step.spacing for step in recipe.steps]),
        taps=np.array([address(step, tap) for step in recipe.steps for tap in taps[step]]),
        weights=[tap.weight for step in recipe.steps for tap in taps[step]],
        variances=np.array([address(step, Tap(step.variance or step)) for step in recipe.steps]),
        middles=np.array([shifted(step.low, step.middle) for step in recipe.steps]) - recipe.samples.low,
    )


@functools.lru_cache(64)
def place(recipe: Recipe, tile: Shape, dtype: np.dtype[Any]) -> Placement:
    """Return the layout for one shape of tile. Several results are packed, with no room around them."""
    tables = _tabulate(recipe)
    boxes = tables.margins + tile
    depth, height, width = boxes.max(axis=0).tolist()
    line = _odd_lines(width + VECTOR)  # so that no vector, or strip of two, reaches the next line
    plane = height * line
    slot = _odd_lines(depth * plane + SLACK)
    strides = np.array([slot, plane, line, 1])

    table = tables.steps.copy()
    table["planes"], table["lines"], table["length"] = boxes.T
    table["lines"] = -(-table["lines"] // tables.spacings)
    table["source_line"] = line * tables.spacings
    table["target"] *= slot
    table["target_plane"] = plane
    table["target_line"] = table["source_line"]
    table["variance"] = tables.variances @ strides
    table["live"] = tables.middles @ strides[1:]

    result_shape = tile[0], math.ceil(tile[1] / recipe.results[0].spacing), tile[2]
    packed_shape = *result_shape[:2], math.ceil(tile[2] / VECTOR) * VECTOR
    packed_stride = _odd_lines(math.prod(packed_shape) + SLACK)
    table["target"][tables.packed] = tables.slots * slot + packed_stride * np.arange(len(tables.packed))
    table["target_plane"][tables.packed] = packed_shape[1] * packed_shape[2]
    table["target_line"][tables.packed] = packed_shape[2]

    squares = tables.slots * slot + len(tables.packed) * packed_stride
    program = Program(
        steps=table,
        offsets=tables.taps @ strides,
        weights=np.array(tables.weights, dtype),
        tile=_corner(tile),
        lead=_corner(np.negative(recipe.samples.low)),
        plane=plane,
        line=line,
        slot=slot,
        squares=squares,
        few_lines=math.ceil(FEW_SQUARES / line),
        result=int(table["target"][recipe.steps.index(recipe.results[0])]),
    )
    room = squares + program.few_lines * line + SLACK
    return Placement(program, room, (depth, height, line), result_shape, packed_shape, packed_stride)


def _corner(lengths: Shape | Integers) -> Corner:
    depth, height, width = map(int, lengths)
    return depth, height, width


def _odd_lines(size: int) -> int:
    """Return a size rounded up to an odd number of cache lines, so that successive rows do not share cache sets."""
    return (math.ceil(size / VECTOR) | 1) * VECTOR
