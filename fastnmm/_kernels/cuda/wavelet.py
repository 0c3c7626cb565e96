"""The denoiser's operations on tiles, on a GPU. `cpu/wavelet/__init__.py` has the same, and says what each does.

A step fills one slot of each row's workspace from others, with a thread for each place. It runs on through the padding
between the lines of its box, whose values are never used.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._kernels.cuda import loops, runtime
from fastnmm._kernels.cuda.runtime import cuda, launch
from fastnmm._kernels.formulas import programs
from fastnmm._kernels.formulas.boxes import MOST_BOXES, ROUNDING, SEED, box_samples, clarity, mean_to_give_back, price
from fastnmm._kernels.formulas.elementary import clip
from fastnmm._kernels.formulas.gates import LOUDEST, TINY, broken_line, mirrored, removed_share
from fastnmm._kernels.formulas.programs import Corner, GatedTransform, GateInput, Placement, Shape
from fastnmm._types import Array, Floats, Integers

LARGEST_WORKSPACE = 1 << 27  # bytes, unless one row needs more


class Launch(NamedTuple):
    """Where a step writes, and what it reads. Places count from the start of a row's workspace."""

    target: int
    span: int  # from the first place of its box to just past the last
    first_tap: int
    taps: int


def _row_and_place(step: Launch) -> tuple[int, int]:
    row = cuda.grid(1) // step.span
    return row, cuda.grid(1) - row * step.span


def read(
    work: Array, step: Launch, values: Array, first: Corner, plane: int, line: int, offsets: Array, scales: Array
) -> None:
    """Fill a box with each row's (values − offset)·scale, from the sample `first` on, with mirrored edges."""
    row, at = _row_and_place(step)
    if row < work.shape[0]:
        i = mirrored(first[0] + at // plane, values.shape[1])
        j = mirrored(first[1] + at % plane // line, values.shape[2])
        k = mirrored(first[2] + at % line, values.shape[3])
        work[row, step.target + at] = clip((values[row, i, j, k] - offsets[row]) * scales[row], LOUDEST)


def add_taps(work: Array, step: Launch, offsets: Array, weights: Array) -> None:
    """Fill a box with a weighted sum of shifted copies."""
    row, at = _row_and_place(step)
    if row < work.shape[0]:
        total = weights[step.first_tap] * work[row, offsets[step.first_tap] + at]
        for tap in range(step.first_tap + 1, step.first_tap + step.taps):
            total += weights[tap] * work[row, offsets[tap] + at]
        work[row, step.target + at] = total


def add_squares(work: Array, step: Launch, offsets: Array) -> None:
    """Fill a box with the sum of the squares of shifted copies."""
    row, at = _row_and_place(step)
    if row < work.shape[0]:
        total = 0.0
        for tap in range(step.first_tap, step.first_tap + step.taps):
            value = work[row, offsets[tap] + at]
            total += value * value
        work[row, step.target + at] = total


def gate(
    work: Array, step: Launch, offsets: Array, band: int, neighbours: int, local: int, variances: Array, mixes: Array
) -> None:
    """Fill a box with what a mix of the gates removes from a band. Its g starts at `local`, unless that is −1.

    The first tap is the coefficient, and the other three are sums of squares.
    """
    row, at = _row_and_place(step)
    if row < work.shape[0]:
        squares = 0.0
        for tap in range(step.first_tap + 1, step.first_tap + step.taps):
            squares += work[row, offsets[tap] + at]
        variance = variances[row, band] * (1.0 if local < 0 else max(work[row, local + at], TINY))
        energy = squares / (neighbours * variance)
        share = removed_share(energy, mixes[row, band, 0], mixes[row, band, 1], mixes[row, band, 2])
        work[row, step.target + at] = work[row, offsets[step.first_tap] + at] * share


def _screen(values: Array, patch: Array, largest: float, jump: float, found: Array) -> None:
    i = cuda.grid(1)
    if i >= values.size:
        return
    if not abs(values[i]) <= largest:
        found[0] = 1
    if i + 1 < values.size and abs(values[i + 1] - values[i]) > jump:
        found[1] = 1
    for number in range(patch.size):
        if i + patch[number] >= values.size or values[i + patch[number]] != values[i]:
            return
    found[2] = 1


def screen(values: Array, patch: Array, largest: float, jump: float) -> tuple[bool, bool, bool]:
    """Return whether any value is NaN or above `largest`, any is a `jump` from the next, and any may start a patch."""
    found = runtime.cupy().zeros(3, np.int32)
    launch(_screen, values.size, values, patch if patch.size else np.array([values.size]), largest, jump, found)
    is_wild, has_jumps, may_have_patches = map(bool, found.get())
    return is_wild, has_jumps, may_have_patches


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    return runtime.cupy().empty(shape, dtype)  # type: ignore[no-any-return]


def table(figures: Array) -> Array:
    return runtime.cupy().asarray(figures)  # type: ignore[no-any-return]


def on_host(array: Any) -> Array:
    return array.get()  # type: ignore[no-any-return]


def mix(matrices: Floats, stack: Array) -> Array:
    by_signal = stack.reshape(*matrices.shape[:2], -1)
    return np.matmul(table(matrices.astype(stack.dtype)), by_signal).reshape(stack.shape)  # type: ignore[no-any-return]


def broken_lines(stack: Array, lines: Array, knots: Array, bends: Array) -> Array:
    out = empty((len(stack), stack[0].size), stack.dtype)
    rows = np.arange(len(stack), dtype=float)
    loops.map_block(broken_line, stack.reshape(out.shape), (rows,), (lines, knots, bends), out)
    return out.reshape(stack.shape)


def find_removed(
    rows: GateInput, transform: GatedTransform, band_variance: Floats, mixes: Floats, tile: Shape, team: object
) -> Array:
    """Return what mixes[row, band] remove from the core of some rows, which is taken as one tile."""
    out = empty(rows.crop(rows.values).shape, rows.values.dtype)
    placement = transform.place(out.shape[1:], out.dtype, False)
    count = max(LARGEST_WORKSPACE // (placement.room * out.itemsize), 1)
    for start in range(0, len(out), count):
        some = slice(start, start + count)
        out[some] = _run(placement, rows.rows(some), band_variance[some], mixes[some])
    return out


def _run(
    placement: Placement,
    inputs: GateInput,
    band_variance: Floats,
    mixes: Floats,
) -> Array:
    values, core, scale, centres, local, _ = inputs
    program = placement.program
    rows = len(values)
    room = runtime.cupy().empty((rows, placement.room), values.dtype)
    # These go to every kernel, so they are made ready once.
    work, offsets, weights, variances, mixes = map(
        runtime.cupy().asarray, (room, program.offsets, program.weights, band_variance, mixes)
    )
    strides = program.plane, program.line
    first = tuple(side.start - lead for side, lead in zip(core, program.lead, strict=True))
    per_scale = np.divide(1, scale, out=np.zeros(rows), where=scale > 0)

    for entry in program.steps.tolist():
        own = dict(zip(programs.STEP.names or (), entry, strict=True))
        span = (own["planes"] - 1) * program.plane + (own["lines"] - 1) * program.line + own["length"]
        step = Launch(own["target"], span, own["first_tap"], own["taps"])
        kind = own["kind"]
        if kind == programs.READ_SAMPLES:
            launch(read, rows * span, work, step, values, first, *strides, centres, per_scale)
        elif kind == programs.READ_VARIANCE and local is not None:
            zeros = np.zeros(rows, values.dtype)
            launch(read, rows * span, work, step, local, first, *strides, zeros, np.ones(rows))
        elif kind == programs.FILTER or (kind == programs.FILTER_VARIANCE and local is not None):
            launch(add_taps, rows * span, work, step, offsets, weights)
        elif kind == programs.SQUARES:
            launch(add_squares, rows * span, work, step, offsets)
        elif kind == programs.GATE:
            of_gate = own["band"], own["neighbours"], -1 if local is None else own["variance"]
            launch(gate, rows * span, work, step, offsets, *of_gate, variances, mixes)

    slot = room[:, program.result :][:, : math.prod(placement.slot_shape)].reshape(rows, *placement.slot_shape)
    result = slot[(slice(None), *map(slice, program.tile))]
    return result * table(scale.astype(values.dtype).reshape(-1, 1, 1, 1))  # type: ignore[no-any-return]


def _add_up(values: Array, corner: Array, size: Array, sums: Array) -> None:
    for i in range(size[0]):
        for j in range(size[1]):
            running = 0.0
            for k in range(size[2]):
                running += values[corner[0] + i, corner[1] + j, corner[2] + k]
                sums[i + 1, j + 1, k + 1] = running + sums[i + 1, j, k + 1] + sums[i, j + 1, k + 1] - sums[i, j, k + 1]


def _find_seed(
    sums: Array, weights: Array, least: float, levels: Array, seeds: Array, size: Array, boxes: Array
) -> bool:
    best = SEED**2
    box = boxes[1]
    for seed in range(seeds.shape[0]):
        depth, height, width = min(seeds[seed, 0], size[0]), min(seeds[seed, 1], size[1]), min(seeds[seed, 2], size[2])
        for i in range(0, size[0] - depth + 1, max(depth // 2, 1)):
            for j in range(0, size[1] - height + 1, max(height // 2, 1)):
                for k in range(size[2] - width + 1):
                    box[0], box[1], box[2], box[3], box[4], box[5] = i, i + depth, j, j + height, k, k + width
                    own = clarity(sums, weights, least, levels, box)
                    if own > best:
                        best = own
                        for face in range(6):
                            boxes[0, face] = box[face]
    return best > SEED**2


def _give_back(
    removed: Array,
    variance: Array,
    varies: bool,
    levels: Array,
    seeds: Array,
    blocks: Array,
    tables: Array,
    boxes: Array,
) -> None:
    """Search each block of each row on a thread of its own."""
    job = cuda.grid(1)
    row = job // blocks.shape[0]
    if row >= removed.shape[0] or not levels[row, 0, 0, 0]:
        return
    corner, size = blocks[job % blocks.shape[0], 0], blocks[job % blocks.shape[0], 1]
    sums, weights, box = tables[0, job], tables[tables.shape[0] - 1, job], boxes[job, 0]
    weight = float(size[0] * size[1] * size[2])
    least = given = 0.0
    if varies:
        _add_up(variance[row], corner, size, weights)
        weight = weights[size[0], size[1], size[2]] + TINY
        least = ROUNDING * weight
    for _ in range(MOST_BOXES):
        _add_up(removed[row], corner, size, sums)
        if not _find_seed(sums, weights, least, levels[row], seeds, size, boxes[job]):
            break
        mean = mean_to_give_back(sums, weights, least, levels[row], size, box)
        if not mean:
            break
        given += mean * box_samples(box)
        for i in range(corner[0] + box[0], corner[0] + box[1]):
            for j in range(corner[1] + box[2], corner[1] + box[3]):
                for k in range(corner[2] + box[4], corner[2] + box[5]):
                    removed[row, i, j, k] -= mean
    if given:
        each = price(given, weight, levels[row, 0, 0, 0])
        for i in range(corner[0], corner[0] + size[0]):
            for j in range(corner[1], corner[1] + size[1]):
                for k in range(corner[2], corner[2] + size[2]):
                    removed[row, i, j, k] += each * variance[row, i, j, k] if least else each


def give_back(
    removed: Array, variance: Array | None, levels: Floats, seeds: Integers, block: Shape, team: object
) -> None:
    blocks = programs.blocks(removed.shape[1:], block)
    jobs = len(removed) * len(blocks)
    varies = variance is not None
    tables = runtime.cupy().zeros((1 + varies, jobs, *(blocks[0, 1] + 1).tolist()), removed.dtype)
    boxes = empty((jobs, 2, 6), np.dtype(np.int64))
    launch(_give_back, jobs, removed, variance if varies else removed, varies, levels, seeds, blocks, tables, boxes)
