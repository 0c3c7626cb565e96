"""Running the gates of the undecimated transform, in two kernels a level: one splits and gates, and one rebuilds.

Every array is a *slot* of one workspace, which holds all the rows with their mirrored margins, end to end. So a filter
along any axes is a list of flat offsets with weights, and a thread fills one place. What a thread reads across the edge
of a line or a slot spoils only places in the margins, which the core never depends on.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._kernels.compiler import Kernel
from fastnmm._kernels.cuda import runtime
from fastnmm._kernels.cuda.runtime import cuda, launch
from fastnmm._kernels.formulas.elementary import clip
from fastnmm._kernels.formulas.gates import GATES, LOUDEST, TINY, mirrored, removed_share
from fastnmm._kernels.formulas.programs import GatedLevel, GatedTransform, GateInput, Shape
from fastnmm._types import Array, Floats, Integers

MOST_BANDS = 8  # that one split makes
ALIGNMENT = 32  # elements, so that a warp's loads start on a cache line


class Bank(NamedTuple):
    """Filters that share their taps, and a slot for each. Short tuples unroll, and stay in the launch's constants."""

    slots: Shape
    offsets: Shape
    weights: tuple[tuple[Any, ...], ...]  # by slot and tap, in the precision of the workspace


class Gating(NamedTuple):
    """How the bands of a split are gated."""

    numbers: Shape  # of each among the gated bands; −1 for the low-pass band
    reach: Shape  # how many neighbours on either side, along each axis, count towards a coefficient's energy
    spacing: Shape  # the offset from one to the next
    variance: int  # the slot of g, or −1


def divided(number: int, divisor: int) -> tuple[int, int]:
    """Return `divmod` of two counts. A GPU divides 32 bits far faster than 64, and a region has fewer samples."""
    quotient = int(np.int64(np.uint32(number) // np.uint32(divisor)))
    return quotient, number - quotient * divisor


def own_index(shape: Shape) -> tuple[int, int, int, int]:
    """Return the index of this thread's sample in a stack."""
    line, k = divided(cuda.grid(1), shape[3])
    plane, j = divided(line, shape[2])
    row, i = divided(plane, shape[1])
    return row, i, j, k


def _filtered(work: Array, at: int, bank: Bank) -> float:
    """Return the sum of the filters of all the slots."""
    total: float = np.float32(0)  # type: ignore[assignment]
    for band in range(len(bank.slots)):
        start, weights = at + bank.slots[band], bank.weights[band]
        for tap in range(len(bank.offsets)):
            total += weights[tap] * work[np.uint64(start + bank.offsets[tap])]
    return total


def _split(work: Array, at: int, bank: Bank, coefficients: Array) -> None:
    """Write each filter of the same samples."""
    bands = len(bank.slots)
    if len(bank.offsets) == bands:  # Haar's are sums and differences, along one axis after another
        for tap in range(bands):
            coefficients[tap] = bank.weights[0][0] * work[np.uint64(at + bank.offsets[tap])]
        for axis in range(3):
            for low in range(bands):
                high = low | 1 << axis
                if low < high < bands:
                    first, second = coefficients[low], coefficients[high]
                    coefficients[low], coefficients[high] = first + second, first - second
        return
    coefficients[0] = coefficients[1] = 0
    for tap in range(len(bank.offsets)):
        sample = work[np.uint64(at + bank.offsets[tap])]
        coefficients[0] += bank.weights[0][tap] * sample
        coefficients[1] += bank.weights[1][tap] * sample


def read(work: Array, shape: Shape, target: int, values: Array, first: Shape, units: Array) -> None:
    """Fill a slot with each row's (values − offset)·factor, from the sample `first` on, with mirrored edges."""
    row, i, j, k = own_index(shape)
    if row < shape[0]:
        _, depth, height, width = values.shape
        i, j, k = mirrored(first[0] + i, depth), mirrored(first[1] + j, height), mirrored(first[2] + k, width)
        work[target + cuda.grid(1)] = clip((values[row, i, j, k] - units[row, 0]) * units[row, 1], LOUDEST)


def add_taps(work: Array, count: int, bank: Bank, target: int) -> None:
    at = cuda.grid(1)
    if at < count:
        work[target + at] = _filtered(work, at, bank)


def split_and_gate(work: Array, count: int, source: int, bank: Bank, gating: Gating, gates: Array) -> None:
    """Write the next low-pass band, and what the gates remove from each other band.

    gates[row, band] holds the three mixes, and the factor that turns a sum of squares into an energy.
    A thread works out its neighbours' coefficients too, since that costs less than a second pass over memory.
    """
    at = cuda.grid(1)
    if at >= count:
        return
    coefficients = cuda.local.array(MOST_BANDS, work.dtype)
    squares = cuda.local.array(MOST_BANDS, work.dtype)
    for band in range(len(bank.slots)):
        squares[band] = 0
    numbers, reach, spacing, variance = gating
    for i in range(-reach[0], reach[0] + 1):
        for j in range(-reach[1], reach[1] + 1):
            for k in range(-reach[2], reach[2] + 1):
                _split(work, source + at + i * spacing[0] + j * spacing[1] + k * spacing[2], bank, coefficients)
                for band in range(len(bank.slots)):
                    squares[band] += coefficients[band] * coefficients[band]

    _split(work, source + at, bank, coefficients)
    row, _ = divided(at, divided(count, gates.shape[0])[0])
    per_variance = 1.0 if variance < 0 else 1 / max(work[variance + at], TINY)
    for band in range(len(bank.slots)):
        share = 1.0
        if numbers[band] >= 0:
            own = gates[row, numbers[band]]
            share = removed_share(squares[band] * per_variance, own[GATES], own[0], own[1], own[2])
        work[np.uint64(bank.slots[band] + at)] = coefficients[band] * share


def write(work: Array, shape: Shape, corner: int, bank: Bank, scales: Array, out: Array) -> None:
    """Fill `out` with the last filter of the core, in the units of each row."""
    row, i, j, k = own_index(out.shape)
    if row < shape[0]:
        at = ((row * shape[1] + i) * shape[2] + j) * shape[3] + k
        out[row, i, j, k] = _filtered(work, at + corner, bank) * scales[row]


class _Plan:
    """The launches that lie between reading a stack and writing what is removed from its core."""

    def __init__(self, transform: GatedTransform, core: Shape, dtype: np.dtype[Any], varies: bool) -> None:
        self.dtype = dtype
        self.shape = core[0], *(length + 2 * reach for length, reach in zip(core[1:], transform.reach, strict=True))
        self.count = math.prod(self.shape)
        self.strides = np.array([self.shape[2] * self.shape[3], self.shape[3], 1])
        self.corner = int(self.strides @ transform.reach)  # of the core, in a slot
        self.launches: list[tuple[Kernel, tuple[Any, ...]]] = []
        self.neighbours: list[int] = []  # of a coefficient in each gated band, with itself

        self.size = self.corner  # no tap reaches further than that, so as much lies before and after the slots
        self.samples = self._new_slot()
        self.variance = self._new_slot() if varies else -1
        self.result, *others = (self._removed(levels, 1, self.samples, self.variance) for levels in transform.levels)
        if others:
            slots = list(map(self._stored, [self.result, *others]))
            self.result = self._bank(slots, np.zeros(1, int), np.ones((len(slots), 1)))
        self.size += self.corner

    def _new_slot(self) -> int:
        start = self.size + -self.size % ALIGNMENT
        self.size = start + self.count
        return start

    def _bank(self, slots: list[int], offsets: Integers, weights: Floats) -> Bank:
        return Bank(tuple(slots), tuple(offsets.tolist()), tuple(map(tuple, weights.astype(self.dtype))))

    def _stored(self, bank: Bank, target: int | None = None) -> int:
        target = self._new_slot() if target is None else target
        self.launches.append((add_taps, (bank, target)))
        return target

    def _passes(self, level: GatedLevel, step: int) -> list[tuple[Integers, Floats]]:
        """Return the offsets of each pass of a level, and its weights by band. Haar's filters need only one pass."""
        pair = np.array(level.filters)
        passes = []
        for axes in [level.axes] if pair.shape[1] == 2 else [(axis,) for axis in level.axes]:
            offsets, weights = np.zeros(1, int), np.ones((1, 1))
            for axis in axes:
                offsets = np.add.outer(np.arange(pair.shape[1]) * step * self.strides[axis], offsets).ravel()
                weights = np.kron(pair, weights)
            passes.append((offsets, weights))
        return passes

    def _removed(self, levels: tuple[GatedLevel, ...], step: int, low: int, variance: int) -> Bank:
        """Add the launches for some levels. Return the filters that give what they remove from the band above them."""
        passes = self._passes(levels[0], step)
        for offsets, weights in passes if variance >= 0 else ():
            variance = self._stored(self._bank([variance], offsets, np.mean(weights**2, axis=0, keepdims=True)))
        parts = [low]
        for offsets, weights in passes[:-1]:
            parts = [self._stored(self._bank([part], offsets, own[None])) for own in weights for part in parts]
        slots = self._gated(parts, *passes[-1], levels[0], variance)
        if len(levels) > 1:  # what is removed from the low-pass band takes its place
            self._stored(self._removed(levels[1:], 2 * step, slots[0], variance), slots[0])

        banks: list[Bank] = []
        for offsets, weights in reversed(passes):
            slots = list(map(self._stored, banks)) or slots
            count = len(slots) // len(weights)
            # Without decimation, a sample is rebuilt once for each band.
            joined = [self._bank(slots[part::count], -offsets, weights / len(weights)) for part in range(count)]
            if len(levels) == 1 and not banks:  # nothing is removed from the last low-pass band
                joined[0] = joined[0]._replace(slots=joined[0].slots[1:], weights=joined[0].weights[1:])
            banks = joined
        return banks[0]

    def _gated(
        self, parts: list[int], offsets: Integers, weights: Floats, level: GatedLevel, variance: int
    ) -> list[int]:
        """Add the last pass of a level over each part, and return the slots of its bands, with the low-pass first."""
        slots = [self._new_slot() for _ in range(len(parts) * len(weights))]
        numbers = -1, *range(len(self.neighbours), len(self.neighbours) + len(slots) - 1)
        self.neighbours += [len(level.neighbourhood) ** len(level.axes)] * (len(slots) - 1)
        reach = tuple(len(level.neighbourhood) // 2 * (axis in level.axes) for axis in range(3))
        spacing = tuple((level.neighbourhood.step * self.strides).tolist())
        for first, part in enumerate(parts):
            own = slice(first, None, len(parts))
            gating = Gating(numbers[own], reach, spacing, variance)
            self.launches.append((split_and_gate, (part, self._bank(slots[own], offsets, weights), gating)))
        return slots


_plan = functools.lru_cache(64)(_Plan)


def find_removed(
    rows: GateInput, transform: GatedTransform, band_variance: Floats, mixes: Floats, out: Array, most_bytes: int
) -> None:
    """Fill `out` with what mixes[row, band] remove from the core, which is halved until its workspace is so small."""
    plan = _plan(transform, out.shape, out.dtype, rows.local_variance is not None)
    axis = 0 if len(out) > 1 else int(np.argmax(out.shape))
    if plan.size * out.itemsize > most_bytes and out.shape[axis] > (1, *transform.reach)[axis]:
        for start, stop in itertools.pairwise([0, out.shape[axis] // 2, out.shape[axis]]):
            sides = [slice(None), *rows.core]
            first = sides[axis].start or 0
            sides[axis] = slice(first + start, first + stop)
            half = rows.rows(sides[0])._replace(core=tuple(sides[1:]))
            target = out[(slice(None),) * axis + (slice(start, stop),)]
            find_removed(half, transform, band_variance[sides[0]], mixes[sides[0]], target, most_bytes)
        return

    work = runtime.cupy().empty(plan.size, out.dtype)
    corner = tuple(side.start - reach for side, reach in zip(rows.core, transform.reach, strict=True))
    units = rows.units(rows.offset).astype(out.dtype)
    launch(read, plan.count, work, plan.shape, plan.samples, rows.values, corner, units)
    if rows.local_variance is not None:
        units = np.tile(np.array([0, 1], out.dtype), (len(out), 1))
        launch(read, plan.count, work, plan.shape, plan.variance, rows.local_variance, corner, units)

    gates = runtime.cupy().asarray(np.dstack([mixes, 1 / np.maximum(band_variance * plan.neighbours, TINY)]))
    for kernel, arguments in plan.launches:
        launch(kernel, plan.count, work, plan.count, *arguments, *([gates] if kernel is split_and_gate else []))
    launch(write, out.size, work, plan.shape, plan.corner, plan.result, rows.scale.astype(out.dtype), out)
