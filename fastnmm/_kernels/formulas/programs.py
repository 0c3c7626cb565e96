"""What the denoiser hands to the kernels of any processor: rows of samples, and the steps of their transform."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnmm._types import Array, Floats, Integers, Mask

Corner = tuple[int, int, int]
Shape = tuple[int, ...]

FEW_TAPS = 4  # a filter with so many keeps its weights in registers; shorter ones are padded to it

# The kinds of step. The variance of the noise is carried down the levels only for tiles in which it varies.
READ_SAMPLES, READ_VARIANCE, FILTER, FILTER_VARIANCE, GATE = range(5)

STEP = np.dtype(
    [
        ("kind", np.int64),
        ("planes", np.int64),  # the box to fill
        ("lines", np.int64),
        ("length", np.int64),
        ("source_line", np.int64),  # from one of its lines to the next, in what it reads
        ("target", np.int64),  # where it starts in the workspace
        ("target_plane", np.int64),  # its strides
        ("target_line", np.int64),
        ("first_tap", np.int64),  # in `Program.offsets` and `Program.weights`
        ("taps", np.int64),
        ("band", np.int64),  # the rest is for a gate, whose first tap is its own coefficient
        ("column", np.int64),  # how many taps follow that one: the first of the three columns of its neighbourhood
        ("apart", np.int64),  # from one column to the next
        ("variance", np.int64),  # where the g of its coefficients starts
        ("live", np.int64),  # where the samples that they are centred on start, within a slot
    ]
)


class Program(NamedTuple):
    """Steps for tiles of one shape."""

    steps: Array
    offsets: Array  # for each tap, where it starts in the workspace
    weights: Array
    tile: Corner
    lead: Corner  # how far before a tile the box that is read starts
    plane: int  # the strides of a slot
    line: int
    slot: int
    squares: int  # where a gate adds up squares
    few_lines: int  # that it takes at a time, so that those stay in the first cache
    result: int  # where what the steps have made starts


class Placement(NamedTuple):
    """A program, with the workspace that it needs."""

    program: Program
    room: int  # elements of workspace
    slot_shape: Shape  # it has the tile at `program.lead`
    result_shape: Shape
    packed_shape: Shape  # the same, with lines of whole vectors
    packed_stride: int


class GatedLevel(NamedTuple):
    """One level of an undecimated transform. Its band number b is high-pass along its k-th axis if bit k is set."""

    filters: tuple[tuple[float, ...], ...]  # low-pass and high-pass, in the order in which they meet the samples
    axes: Shape  # that it splits
    neighbourhood: range  # the offsets, along each of those, of the coefficients whose mean square drives a gate


class GatedTransform(NamedTuple):
    """An undecimated transform with gated bands, as `find_removed` takes it."""

    levels: tuple[tuple[GatedLevel, ...], ...]  # of each wavelet, finest first; all their bands are numbered in a run
    reach: Shape
    place: Callable[[Shape, np.dtype[Any]], Placement]  # the same as a CPU's steps, for a tile and a dtype


class GateInput(NamedTuple):
    """The rows that the gates see, and their noise. The figures for each row are in the host's memory."""

    values: Array  # (rows, depth, height, width), contiguous
    core: tuple[slice, ...]
    scale: Floats  # (rows,): nothing is removed from a row with 0
    offset: Floats  # (rows,): taken from the values before the transform, so that it costs no digits
    local_variance: Array | None = None  # g
    dead: Mask | None = None
    origin: int = 0  # where the core starts along the last axis of the whole signal

    def crop(self, stack: Array) -> Array:
        return stack[(slice(None), *self.core)]

    def units(self, offset: Floats) -> Floats:
        """Return each row's offset, and the factor that then takes it to units of its noise."""
        return np.array([offset, 1 / np.where(self.scale > 0, self.scale, np.inf)]).T.copy()

    def rows(self, some: slice) -> "GateInput":
        local_variance, dead = (None if array is None else array[some] for array in (self.local_variance, self.dead))
        return GateInput(self.values[some], self.core, self.scale[some], self.offset[some], local_variance, dead)

    def live(self) -> Array:
        """Return 1 at the live samples of the core, and 0 at the dead."""
        core = self.crop(self.values)
        return np.ones_like(core) if self.dead is None else (~self.crop(self.dead)).astype(core.dtype)


@functools.lru_cache(64)
def corners(shape: Shape, tile: Shape) -> Integers:
    """Return the corner of each tile of a grid that covers a shape."""
    return np.array(list(itertools.product(*map(range, (0, 0, 0), shape, tile))))
