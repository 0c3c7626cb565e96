"""Giving back the boxes that are clearly not noise, a block at a time. `formulas/boxes.py` has the rule."""

import numpy as np

from fastnmm._kernels.compiler import helper, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operations import bits, lanes_in, load, load_some, scan, splat, store, store_some
from fastnmm._kernels.cpu.team import Team, share
from fastnmm._kernels.cpu.wavelet.filters import LINE
from fastnmm._kernels.formulas import boxes as rule
from fastnmm._kernels.formulas.boxes import SEED, CheckedBlocks, Estimate, clarity, covered, doublings
from fastnmm._kernels.formulas.gates import TINY
from fastnmm._kernels.formulas.primitives import maximum, muladd
from fastnmm._kernels.formulas.programs import Corner
from fastnmm._types import Array

# What `clarity` takes before its box, and three rows of scratch: the running sums along one line of boxes, those of
# their g, and the square of the sum, for each unit of g, beyond which each seed there is clear.
Tables = tuple[Array, Array, float, Array, Array]


@leaf_helper
def _add_up(values: Array, corner: Array, size: Array, table: Array) -> None:
    """Fill a table with the running sums of a block. Its first plane, line and column hold zeros already."""
    lanes = lanes_in(table, LINE)
    line = table.shape[2]
    plane = table.shape[1] * line
    for i in range(size[0]):
        for j in range(size[1]):
            source = ((corner[0] + i) * values.shape[1] + corner[1] + j) * values.shape[2] + corner[2]
            start = (i + 1) * plane + (j + 1) * line + 1
            along = load_some(table, 0, lanes, 0)
            for k in range(0, size[2], lanes):
                along = scan(load_some(values, source + k, lanes, size[2] - k), along)
                before = load(table, start + k - line, lanes)
                if i:
                    before = before + (
                        load(table, start + k - plane, lanes) - load(table, start + k - plane - line, lanes)
                    )
                store(table, start + k, along + before)


@leaf_helper
def _take_from_sums(table: Array, size: Array, box: Array, mean: float, ramp: Array) -> None:
    """Bring the running sums up to date, after a mean has been taken from each sample of a box. `ramp` is scratch."""
    lanes = lanes_in(table, LINE)
    for k in range(len(ramp)):
        ramp[k] = covered(box, 2, k) * (k <= size[2])
    for i in range(box[0] + 1, size[0] + 1):
        for j in range(box[2] + 1, size[1] + 1):
            factor = -mean * covered(box, 0, i) * covered(box, 1, j)
            start = (i * table.shape[1] + j) * table.shape[2]
            for k in range(box[4], size[2] + 1, lanes):
                store(table, start + k, muladd(load(ramp, k, lanes), factor, load(table, start + k, lanes)))


@leaf
def _sum_across(table: Array, box: Array, length: int, out: Array) -> None:
    """Write the running sums along a line of boxes that have this one's depth and height. They end level."""
    lanes = lanes_in(table, LINE)
    line = table.shape[2]
    plane = table.shape[1] * line
    front, back, top, bottom = box[0] * plane, box[1] * plane, box[2] * line, box[3] * line
    for k in range(0, length + 1, lanes):
        sums = load(table, back + bottom + k, lanes) - load(table, back + top + k, lanes)
        if front:
            sums = sums - (load(table, front + bottom + k, lanes) - load(table, front + top + k, lanes))
        store(out, k, sums)
    store(out, length, splat(out[length], lanes))


@leaf
def _search_line(tables: Tables, seeds: Array, length: int, box: Array, out: Array) -> None:
    """Slide some seeds along the line of `box`, and write the clearest one's clarity, left side and width.

    The seeds share their depth and height. Few lines hold a clear one, so a quick pass first looks for any.
    """
    sums, variances, least, levels, scratch = tables
    along, weights, limits = scratch[0], scratch[1], scratch[2]
    lanes = lanes_in(sums, LINE)
    _sum_across(sums, box, length, along)
    if least:
        _sum_across(variances, box, length, weights)
    out[0] = SEED**2
    for seed in range(len(seeds)):
        width = min(seeds[seed, 2], length)
        count, limit = length - width + 1, limits[seed]
        excess = load_some(along, 0, lanes, 0)
        for k in range(0, count, lanes):
            total = load(along, k + width, lanes) - load(along, k, lanes)
            if least:
                weight = maximum(load(weights, k + width, lanes) - load(weights, k, lanes), least)
                excess = maximum(total * total - weight * limit, excess)
            else:
                excess = maximum(muladd(total, total, -limit), excess)
        for k in range(count if bits(excess > 0.0) else 0):
            if (along[k + width] - along[k]) ** 2 > limit * (weights[k + width] - weights[k] if least else 1):
                box[4], box[5] = k, k + width
                own = clarity(sums, variances, least, levels, box)
                if own > out[0]:
                    out[0], out[1], out[2] = own, k, width


@leaf_helper
def _find_seed(tables: Tables, seeds: Array, size: Array, lines: Array, boxes: Array) -> bool:
    """Put the clearest seed in boxes[0], and return whether it is worth following up. boxes[1] is scratch.

    `lines` remembers the clearest of each line of seeds. Only those that meet the box in boxes[0] are searched again.
    """
    _, _, least, levels, scratch = tables
    front, back, top, bottom = boxes[0, 0], boxes[0, 1], boxes[0, 2], boxes[0, 3]
    best = SEED**2
    number = first = 0
    for last in range(len(seeds)):
        depth, height, width = min(seeds[last, 0], size[0]), min(seeds[last, 1], size[1]), min(seeds[last, 2], size[2])
        level = levels[doublings(depth), doublings(height), doublings(width)]
        scratch[2, last - first] = SEED**2 * level * (1 if least else depth * height * width)
        if last + 1 < len(seeds) and seeds[last + 1, 0] == seeds[last, 0] and seeds[last + 1, 1] == seeds[last, 1]:
            continue
        for i in range(0, size[0] - depth + 1, max(depth // 2, 1)):
            for j in range(0, size[1] - height + 1, max(height // 2, 1)):
                if i < back and front < i + depth and j < bottom and top < j + height:
                    _set(boxes[1], i, depth, j, height, 0, 0)
                    _search_line(tables, seeds[first : last + 1], size[2], boxes[1], lines[number])
                if lines[number, 0] > best:
                    best = lines[number, 0]
                    _set(boxes[0], i, depth, j, height, int(lines[number, 1]), int(lines[number, 2]))
                number += 1
        first = last + 1
    return best > SEED**2


@leaf
def _set(box: Array, front: int, depth: int, top: int, height: int, left: int, width: int) -> None:
    box[0], box[1], box[2], box[3], box[4], box[5] = front, front + depth, top, top + height, left, left + width


@leaf_helper
def _subtract(removed: Array, row: int, corner: Array, own: Array, lead: Corner, estimate: Estimate) -> None:
    """Write the estimate in the own box of the block at `corner`, before anything is given back."""
    lanes = lanes_in(removed, LINE)
    at, unit, end = estimate.corner, estimate.unit[row], corner[2] + own[5]
    for i in range(corner[0] + own[0], corner[0] + own[1]):
        for j in range(corner[1] + own[2], corner[1] + own[3]):
            values, out = estimate.values[row, at[0] + i, at[1] + j], estimate.out[row, i - lead[0], j - lead[1]]
            for k in range(corner[2] + own[4], end, lanes):
                kept = load_some(values, at[2] + k, lanes, end - k) - load_some(removed[row, i, j], k, lanes, end - k)
                store_some(out, k - lead[2], kept * unit, end - k)


@helper
def _give_back_in_blocks(arguments: tuple[Array, Array, Array, CheckedBlocks, Estimate, int], thread: int) -> None:
    """Do one thread's share of the blocks."""
    removed, variance, levels, blocks, estimate, threads = arguments
    depth, height, width = blocks.largest
    lanes = lanes_in(removed, LINE)
    shape = depth + 1, height + 1, (width // lanes + 2) * lanes  # vectors run past the end of a line
    sums = np.zeros(shape, removed.dtype)
    variances = np.zeros(shape, removed.dtype) if variance.size else sums
    scratch = np.zeros((3, shape[2] + len(blocks.seeds)), removed.dtype)
    lines = np.empty((len(blocks.seeds) * shape[0] * shape[1], 3))
    boxes = np.empty((2, 6), np.int64)
    box = boxes[0]
    for job in range(thread, len(removed) * len(blocks.own), threads):
        row, block = divmod(job, len(blocks.own))
        corner, size, own = blocks.corners[block], blocks.sizes[block], blocks.own[block]
        _subtract(removed, row, corner, own, blocks.lead, estimate)
        if not levels[row, 0, 0, 0]:
            continue
        least = given = 0.0
        out, unit = estimate.out[row], estimate.unit[row]
        if variance.size:
            _add_up(variance[row], corner, size, variances)
            least = rule.ROUNDING * (variances[size[0], size[1], size[2]] + TINY)
        _add_up(removed[row], corner, size, sums)
        _set(box, 0, size[0], 0, size[1], 0, size[2])
        front, top, left = corner[0] - blocks.lead[0], corner[1] - blocks.lead[1], corner[2] - blocks.lead[2]
        for _ in range(rule.MOST_BOXES):
            if not _find_seed((sums, variances, least, levels[row], scratch), blocks.seeds, size, lines, boxes):
                break
            mean = rule.mean_to_give_back(sums, variances, least, levels[row], size, box)
            if not mean:
                break
            _take_from_sums(sums, size, box, mean, scratch[0, : shape[2]])
            part = boxes[1]
            for face in range(6):
                part[face] = rule.face_within(box, own, face)
            given += mean * rule.box_samples(part)
            for i, j, k in np.ndindex(part[1] - part[0], part[3] - part[2], part[5] - part[4]):
                out[front + part[0] + i, top + part[2] + j, left + part[4] + k] += mean * unit
        if given:
            each = rule.price(given, rule.box_weight(variances, least, own), levels[row, 0, 0, 0])
            for i in range(own[0], own[1]):
                for j in range(own[2], own[3]):
                    for k in range(own[4], own[5]):
                        weight = variance[row, corner[0] + i, corner[1] + j, corner[2] + k] if least else 1.0
                        out[front + i, top + j, left + k] -= each * weight * unit


@kernel
def give_back(
    removed: Array, variance: Array, levels: Array, blocks: CheckedBlocks, estimate: Estimate, team: Team
) -> None:
    """Write the estimate, with the clear boxes of `removed` in it. `variance` may be empty."""
    threads = min(1 + team[1], len(removed) * len(blocks.own))
    share(team, threads, _give_back_in_blocks, (removed, variance, levels, blocks, estimate, threads))
