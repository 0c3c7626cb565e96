"""Planning the steps that the undecimated kernels run.

A `Recipe` says what is computed from what, for tiles of any shape. Finishing it works out how much of each intermediate
array is needed around the tile, and which arrays can share a slot.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Corner, Shape
from fastnmm._kernels.cpu.wavelet import steps
from fastnmm._kernels.cpu.wavelet.steps import FEW_TAPS, Program

HERE = 0, 0, 0
VECTOR = 16  # float32 in a cache line; lines are padded to a multiple
SLACK = 2 * VECTOR  # spare elements after each slot, for loops that overshoot


class Tap(NamedTuple):
    """An array, read `shift` samples ahead, times a weight."""

    source: "Step"
    shift: Shape = HERE
    weight: float = 1.0
    part: int = 0  # which of the step's arrays


Sum = tuple[Tap, ...]  # a filter that has not been run yet


@dataclass(eq=False)
class Step:
    kind: int
    taps: Sum = ()
    parts: int = 1  # arrays that it makes, in adjacent slots
    band: int = 0  # the rest is for a gate, whose first tap is its own coefficient
    neighbours: int = 0
    variance: "Step | None" = None
    middle: Shape = HERE  # from a coefficient to the sample that it is centred on

    # These are set when the recipe is finished. The box runs from `low` to the tile's shape plus `high`.
    low: Shape = field(init=False)
    high: Shape = field(init=False)
    spacing: int = field(init=False)  # of the lines in it that are needed
    slot: int = field(init=False)

    def reads(self) -> Sum:
        return self.taps if self.variance is None else (*self.taps, Tap(self.variance))


class _Need(NamedTuple):
    low: Shape
    high: Shape
    spacing: int


class Recipe:
    """Steps, in the order in which they run."""

    def __init__(self) -> None:
        self.samples = Step(steps.READ_SAMPLES)
        self.variance = Step(steps.READ_VARIANCE)
        self.steps = [self.samples, self.variance]
        self._filters: dict[Sum, Step] = {}

    def add(self, step: Step) -> Step:
        self.steps.append(step)
        return step

    def run(self, taps: Sum) -> Step:
        """The step that adds up some taps. A filter that is asked for twice is run once."""
        if taps not in self._filters:
            of_variance = taps[0].source.kind in (steps.READ_VARIANCE, steps.FILTER_VARIANCE)
            padding = (taps[0]._replace(weight=0.0),) * (FEW_TAPS - len(taps))
            self._filters[taps] = self.add(Step(steps.FILTER_VARIANCE if of_variance else steps.FILTER, taps + padding))
        return self._filters[taps]

    def stored(self, taps: Sum) -> Sum:
        """The same sum as a single tap."""
        return taps if len(taps) == 1 else (Tap(self.run(taps)),)

    def filtered(self, taps: Sum, weights: Array, axis: int, spacing: int) -> Sum:
        """A sum after one more filter. Short filters are merged, since a pass over memory costs more than a tap."""
        if len(taps) * len(weights) > FEW_TAPS:
            taps = self.stored(taps)
        return tuple(
            tap._replace(shift=_moved(tap.shift, axis, number * spacing), weight=tap.weight * weight)
            for tap in taps
            for number, weight in enumerate(weights.tolist())
        )

    def finish(self, results: Sequence[Step], packed: bool, spacing: int = 1) -> "Plan":
        """`packed` results lie side by side after the slots, with no room around them or between their lines."""
        self._find_boxes(results, spacing)
        return Plan(self, list(results) if packed else [], results[0], self._share_slots(results, packed))

    def _find_boxes(self, results: Sequence[Step], spacing: int) -> None:
        """From the last step back: each covers what its readers need."""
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
                need = _Need(
                    _sum(step.low, tap.shift), _sum(step.high, tap.shift), math.gcd(step.spacing, tap.shift[1])
                )
                needs[tap.source].append(need)

    def _share_slots(self, results: Sequence[Step], packed: bool) -> int:
        """Give each step the slot that was freed last, which is still in the cache. Returns how many there are.

        A step may overwrite what it reads, since it works forward and no tap lies behind the place that it writes.
        """
        last_reader = {tap.source: step for step in self.steps for tap in step.reads()}
        free: dict[int, list[int]] = {step.parts: [] for step in self.steps}
        count = 0
        for step in self.steps:
            for source in dict.fromkeys(tap.source for tap in reversed(step.reads())):
                if last_reader[source] is step:
                    free[source.parts].append(source.slot)
            if packed and step in results:
                step.slot = 0
            elif free[step.parts]:
                step.slot = free[step.parts].pop()
            else:
                step.slot = count
                count += step.parts
        return count


def _sum(first: Shape, second: Shape) -> Shape:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2]


def _moved(shift: Shape, axis: int, distance: int) -> Shape:
    return (*shift[:axis], shift[axis] + distance, *shift[axis + 1 :])


def _corner(lengths: Any) -> Corner:
    depth, height, width = map(int, lengths)
    return depth, height, width


def _odd_lines(size: int) -> int:
    """Rounded up to an odd number of cache lines, so that successive rows do not share cache sets."""
    return (math.ceil(size / VECTOR) | 1) * VECTOR


class Placed(NamedTuple):
    """A plan for tiles of one shape."""

    program: Program
    room: int  # elements of workspace
    frame: Shape  # of a slot, which has the tile at `program.lead`
    result_shape: Shape
    packed_shape: Shape  # the same, with lines of whole vectors
    packed_stride: int

    @property
    def packed_size(self) -> int:
        return math.prod(self.packed_shape)


class Plan:
    """A finished recipe, as tables. Each address is a slot and a place along three axes, which strides make flat."""

    def __init__(self, recipe: Recipe, packed: list[Step], result: Step, slots: int) -> None:
        self.slots = slots
        self.lead = _corner(np.negative(recipe.samples.low))
        self._result_slot = result.slot
        self._packed = [recipe.steps.index(step) for step in packed]

        def address(step: Step, tap: Tap) -> list[int]:
            return [tap.source.slot + tap.part, *map(operator.sub, _sum(step.low, tap.shift), tap.source.low)]

        self._extras = np.array([step.high for step in recipe.steps]) - [step.low for step in recipe.steps]
        self._spacings = np.array([step.spacing for step in recipe.steps])
        self._result_spacing = result.spacing
        self._taps = np.array([address(step, tap) for step in recipe.steps for tap in step.taps])
        self._weights = np.array([tap.weight for step in recipe.steps for tap in step.taps])
        self._variances = np.array([address(step, Tap(step.variance or step)) for step in recipe.steps])
        self._middles = np.array([_sum(step.low, step.middle) for step in recipe.steps]) + self.lead

        self._table = np.zeros(len(recipe.steps), steps.STEP)
        self._table["kind"] = [step.kind for step in recipe.steps]
        self._table["neighbours"] = [step.neighbours for step in recipe.steps]
        self._table["band"] = [step.band for step in recipe.steps]
        self._table["target"] = [step.slot for step in recipe.steps]
        self._table["taps"] = [len(step.taps) for step in recipe.steps]
        self._table["first_tap"] = np.cumsum(self._table["taps"]) - self._table["taps"]

    def place(self, tile: Shape, dtype: np.dtype[Any]) -> Placed:
        boxes = self._extras + tile
        depth, height, width = boxes.max(axis=0).tolist()
        line = _odd_lines(width + VECTOR)  # so that no vector, or strip of two, reaches the next line
        plane = height * line
        slot = _odd_lines(depth * plane + SLACK)
        strides = np.array([slot, plane, line, 1])
        offsets = self._taps @ strides

        table = self._table.copy()
        table["planes"], table["lines"], table["length"] = boxes.T
        table["lines"] = -(-table["lines"] // self._spacings)
        table["source_line"] = line * self._spacings
        table["target"] *= slot
        table["target_plane"] = plane
        table["target_line"] = table["source_line"]
        table["variance"] = self._variances @ strides
        table["live"] = self._middles @ strides[1:]

        result_shape = tile[0], math.ceil(tile[1] / self._result_spacing), tile[2]
        packed_shape = *result_shape[:2], math.ceil(tile[2] / VECTOR) * VECTOR
        packed_stride = _odd_lines(math.prod(packed_shape) + SLACK)
        table["target"][self._packed] = self.slots * slot + packed_stride * np.arange(len(self._packed))
        table["target_plane"][self._packed] = packed_shape[1] * packed_shape[2]
        table["target_line"][self._packed] = packed_shape[2]

        program = Program(
            steps=table,
            offsets=offsets,
            weights=self._weights.astype(dtype),
            tile=_corner(tile),
            lead=self.lead,
            plane=plane,
            line=line,
            slot=slot,
            result=(self.slots if self._packed else self._result_slot) * slot,
        )
        room = self.slots * slot + len(self._packed) * packed_stride + SLACK
        return Placed(program, room, (depth, height, line), result_shape, packed_shape, packed_stride)


placed = functools.lru_cache(64)(Plan.place)
