"""The denoiser's operations on tiles, on a CPU. `cuda/wavelet` has the same for a GPU.

A *stack* has shape (rows, depth, height, width), is contiguous, and lies on the processor. Fitted figures come as
NumPy arrays. Each operation is one compiled call, and a result does not depend on how the stack was cut.
"""

import functools
import math
import threading
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import Formula, Kernel, kernel, named
from fastnmm._kernels.cpu.team import Team
from fastnmm._kernels.cpu.wavelet import boxes, filters, gates
from fastnmm._kernels.cpu.wavelet.filters import LINE
from fastnmm._kernels.formulas.boxes import CheckedBlocks, Estimate
from fastnmm._kernels.formulas.programs import GatedTransform, GateInput, Shape, corners
from fastnmm._types import Array, Floats, Mask

LARGEST_KEPT = 1 << 24  # bytes of a workspace that outlives its call, since fresh pages cost as much as a small tile
SMALLEST_SHARE = 1 << 13  # samples: a smaller tile would be mostly halo

_kept = threading.local()  # each thread's workspace

empty = np.empty
table = np.asarray  # returns fitted figures where the stacks lie


def on_host(array: Any) -> Any:
    """Return an array that lies on this processor as one that the host can read."""
    return array


def at_once(on_a_cpu: int) -> int:
    """Return how many samples a step that holds many copies should take, from the number that suits a CPU."""
    return on_a_cpu


def at_each_place(formula: Formula, shape: Shape, arguments: tuple[Any, ...]) -> None:
    """Call `formula(i, j, k, *arguments)` for each index of a shape. A CPU goes in order, and a GPU in any."""
    _places_kernel(formula)(shape, arguments)


@functools.cache
def _places_kernel(formula: Formula) -> Kernel:
    @kernel
    @named(formula, "_at_each_place")
    def loop(shape: Shape, arguments: tuple[Any, ...]) -> None:
        for i in range(shape[0]):
            for j in range(shape[1]):
                for k in range(shape[2]):
                    formula(i, j, k, *arguments)

    return loop


def multiply(stack: Array, factors: Array, out: Array) -> None:
    """Write each row of a stack times its factor, which has the same dtype, to an `out` in any layout."""
    with np.errstate(over="ignore"):
        np.multiply(stack, factors.reshape(-1, 1, 1, 1), out=out)


def screen(stack: Array, unit: Array, patch: Array, largest: float, jump: float, out: Array) -> tuple[bool, bool, bool]:
    """Write each row of a stack in any layout and dtype over its unit, a power of two, and return three flags.

    They say whether any value is then NaN or above `largest`, any is a `jump` from the next, and any may start a patch,
    by being equal to all those at the flat offsets in `patch`.
    """
    if stack.dtype != out.dtype or not (stack.flags.c_contiguous and stack.flags.aligned):
        out[...] = stack
        stack = out
    source = stack.view(np.ndarray)
    source.setflags(write=False)  # so that one kernel serves all
    return filters.screen(source, unit, patch, largest, jump, out)


def mix(matrices: Floats, stack: Array) -> Array:
    """Return the product of each signal's matrix and channels."""
    by_signal = (*matrices.shape[:2], -1)
    out = np.empty(stack.shape, stack.dtype)
    filters.mix_channels(matrices.astype(stack.dtype, order="C"), stack.reshape(by_signal), out.reshape(by_signal))
    return out


def broken_lines(stack: Array, lines: Array, knots: Array, bends: Array) -> Array:
    """Return each row through its own `broken_line`."""
    out = np.empty(stack.shape, stack.dtype)
    filters.broken_lines(stack.reshape(len(stack), -1), lines, knots, bends, out.reshape(len(stack), -1))
    return out


def find_removed(
    rows: GateInput, transform: GatedTransform, band_variance: Floats, mixes: Floats, tile: Shape, team: Team
) -> Array:
    """Return what mixes[row, band] remove from the core of some rows. A `tile` is as much as suits the cache."""
    dtype = rows.values.dtype
    out = np.empty(rows.crop(rows.values).shape, dtype)
    tile = _even_shares(out.shape[1:], tile, -(-(1 + team[1]) // len(out)))
    places = corners(out.shape[1:], tile)
    placement = transform.place(tile, dtype)
    work = workspaces(min(1 + team[1], len(out) * len(places)), placement.room, dtype)
    gates.find_removed(for_gates(rows, band_variance), placement.program, mixes.copy(), places, work, out, team)
    return out


def give_back(
    removed: Array, variance: Array | None, levels: Floats, blocks: CheckedBlocks, estimate: Estimate, team: Team
) -> None:
    """Write an estimate, with the boxes of what was `removed` that are clearly not noise given back.

    `formulas/boxes.py` has the rule. `variance` is g, like `removed`. A row whose `levels` are 0 gets nothing back.
    """
    variance = np.empty((0, 0, 0, 0), removed.dtype) if variance is None else np.ascontiguousarray(variance)
    boxes.give_back(np.ascontiguousarray(removed), variance, levels, blocks, estimate, team)


def for_gates(rows: GateInput, band_variance: Floats) -> gates.Stack:
    return gates.Stack(
        values=rows.values,
        corner=(rows.core[0].start, rows.core[1].start, rows.core[2].start),
        # A fit that has come from another process is read-only, and would need kernels of its own.
        scale=rows.scale.copy(),
        offset=rows.offset.copy(),
        varies=rows_that_vary(rows),
        local_variance=rows.values if rows.local_variance is None else rows.local_variance,
        band_variance=band_variance.copy(),
    )


def rows_that_vary(rows: GateInput) -> Mask:
    """Return for each row whether g is other than 1 anywhere."""
    varies = np.zeros(len(rows.values), bool)
    if rows.local_variance is not None:
        filters.flag_other_than_one(rows.local_variance.reshape(len(varies), -1), varies)
    return varies


def workspaces(count: int, size: int, dtype: np.dtype[Any]) -> Array:
    """Return rows of scratch memory for one call. They start on cache lines, and hold whatever was left there."""
    work: Array | None = getattr(_kept, dtype.char, None)
    if work is None or work.size < count * size:
        work = np.zeros(count * size + LINE, dtype)
        work = work[-work.ctypes.data % LINE // work.itemsize :]
        if work.nbytes <= LARGEST_KEPT:
            setattr(_kept, dtype.char, work)
    return work[: count * size].reshape(count, size)


@functools.lru_cache(64)
def _even_shares(shape: Shape, tile: Shape, threads: int) -> Shape:
    """Return a tile that covers the shape with little to spare. A small shape is cut further, for the threads."""
    counts = [max(round(length / side), 1) for length, side in zip(shape, tile, strict=True)]
    wanted = min(threads, math.prod(shape) // SMALLEST_SHARE)
    while math.prod(counts) < wanted:
        counts[max(range(3), key=lambda axis: shape[axis] / counts[axis])] += 1
    return tuple(-(-length // count) for length, count in zip(shape, counts, strict=True))
