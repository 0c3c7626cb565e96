"""Cutting signals, images and volumes into tiles.

They are handled in stacks of shape (rows, depth, height, width). The rows are the channels of one signal, or of several
small ones, so that small signals share the cost of Python.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from fastnmm._engine import pool
from fastnmm._engine.blocks import SHORT, Array
from fastnmm._inputs.checks import Data
from fastnmm._kernels.wavelet.filters import Corner as Corner

Shape = tuple[int, ...]
Box = tuple[slice, ...]
Item = TypeVar("Item")
Result = TypeVar("Result")


def box_shape(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def box_corner(box: Box) -> Corner:
    return box[0].start, box[1].start, box[2].start


def even_tile(shape: Shape, usual: Sequence[int]) -> Shape:
    """A tile that covers the shape with little to spare. It is longer than `usual` only if the shape is thinner."""
    most = region(shape, list(map(min, shape, usual)), math.prod(usual))
    return tuple(-(-length // -(-length // limit)) for length, limit in zip(shape, most, strict=True))


def grid(shape: Shape, tile: Sequence[int]) -> list[Box]:
    cuts = (
        [slice(at, min(at + step, length)) for at in range(0, length, step)]
        for length, step in zip(shape, tile, strict=True)
    )
    return list(itertools.product(*cuts))


def region(shape: Shape, tile: Sequence[int], samples: int) -> Shape:
    """Whole tiles that make up about so many samples, in long rows."""
    lengths = list(tile)
    for axis in itertools.islice(itertools.cycle((2, 2, 1, 0)), 64):
        if lengths[axis] < shape[axis] and 2 * math.prod(lengths) <= samples:
            lengths[axis] *= 2
    return tuple(lengths)


def spread(count: int, wanted: int) -> list[int]:
    """One of each `wanted`-th part of range(count), placed by the golden ratio so that they do not line up."""
    if count <= wanted:
        return list(range(count))
    ends = [count * part // wanted for part in range(wanted + 1)]
    return [
        start + int((part * 0.6180339887 + 0.5) % 1 * (stop - start))
        for part, (start, stop) in enumerate(itertools.pairwise(ends))
    ]


class Piece(NamedTuple):
    """A box of a stack, with as much around it as was asked for and the stack has."""

    values: Data
    mask: Array | None
    core: Box

    @classmethod
    def whole(cls, values: Data, mask: Array | None = None) -> "Piece":
        return cls(values, mask, tuple(slice(0, length) for length in values.shape[1:]))

    @property
    def shape(self) -> Shape:
        return box_shape(self.core)

    def part(self, box: Box, halo: Sequence[int]) -> "Piece":
        """A box of the core, as views."""
        outer, core = [slice(None)], []
        for mine, wanted, margin, length in zip(self.core, box, halo, self.values.shape[1:], strict=True):
            start, stop = mine.start + wanted.start, mine.start + wanted.stop
            first = max(start - margin, 0)
            outer.append(slice(first, min(stop + margin, length)))
            core.append(slice(start - first, stop - first))
        return Piece(self.values[tuple(outer)], None if self.mask is None else self.mask[tuple(outer)], tuple(core))

    def rows(self, rows: slice) -> "Piece":
        return Piece(self.values[rows], None if self.mask is None else self.mask[rows], self.core)


def each_stack(
    task: Callable[[Item], Result], stacks: Sequence[Item], samples: int, workers: int | None
) -> list[Result]:
    """Share out the stacks if they are many, or their signals small. Otherwise each in turn shares out its tiles."""
    if samples < SHORT or len(stacks) >= 4 * pool.thread_count(workers):
        return pool.collect(task, stacks, workers)
    return [task(stack) for stack in stacks]


def evaluate(
    task: Callable[..., Result], jobs: Sequence[tuple[Any, ...]], samples: int, lazy: bool, workers: int | None
) -> list[Result]:
    """`task(*job, workers)` for each job. `lazy` jobs hold pieces of a Dask array, and share one reading of it."""
    if not lazy:
        return each_stack(lambda job: task(*job, workers), jobs, samples, workers)
    from fastnmm._engine import chunked

    return chunked.evaluate(task, jobs, workers)
