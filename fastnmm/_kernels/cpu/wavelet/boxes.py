"""Giving back the boxes that are clearly not noise, a block at a time. `formulas/boxes.py` has the rule."""

import numpy as np

from fastnmm._kernels.compiler import helper, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operations import bits, lanes_in, load, lowest_bit, store
from fastnmm._kernels.cpu.team import Team, share
from fastnmm._kernels.cpu.wavelet.steps import LINE
from fastnmm._kernels.formulas import boxes as rule
from fastnmm._kernels.formulas.boxes import SEED, Blocks, clarity, covered, doublings
from fastnmm._kernels.formulas.gates import TINY
from fastnmm._kernels.formulas.primitives import maximum, muladd
from fastnmm._types import Array

# What `clarity` takes before its box, and room for the running sums of one line of boxes and of their g.
Tables = tuple[Array, Array, float, Array, Array]


@leaf_helper
def _add_up(values: Array, corner: Array, size: Array, table: Array) -> None:
    """Fill a table with the running sums of a block. Its first plane, line and column hold zeros already."""
    lanes = lanes_in(table, LINE)
    line = table.shape[2]
    plane = table.shape[1] * line
    one, two, left, width = np.uint64(1), np.uint64(2), np.uint64(corner[2]), np.uint64(size[2])
    for i in range(size[0]):
        for j in range(size[1]):
            source, target = values[corner[0] + i, corner[1] + j], table[i + 1, j + 1]
            running = target[0]
            for k in range(np.uint64(0), width - one, two):  # in pairs, which halves the chain of additions
                target[k + one] = running + source[left + k]
                running += source[left + k] + source[left + k + one]
                target[k + two] = running
            if width % two:
                target[width] = running + source[left + width - one]
        for j in range(size[1]):
            start = (i + 1) * plane + (j + 1) * line
            for at in range(start, start + size[2] + 1, lanes):
                behind = load(table, at - plane, lanes) - load(table, at - plane - line, lanes)
                store(table, at, load(table, at, lanes) + load(table, at - line, lanes) + behind)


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
def _sum_across(table: Array, box: Array, length: int, out: Array, start: int) -> None:
    """Write the running sums along a line of boxes that have this one's depth and height, from `start` in `out`."""
    lanes = lanes_in(table, LINE)
    line = table.shape[2]
    plane = table.shape[1] * line
    front, back, top, bottom = box[0] * plane, box[1] * plane, box[2] * line, box[3] * line
    for k in range(0, length + 1, lanes):
        far = load(table, back + bottom + k, lanes) - load(table, back + top + k, lanes)
        near = load(table, front + bottom + k, lanes) - load(table, front + top + k, lanes)
        store(out, start + k, far - near)


@leaf
def _search_line(tables: Tables, seeds: Array, length: int, box: Array, out: Array) -> None:
    """Slide some seeds along the line of `box`, and write the clearest one's clarity, left side and width.

    The seeds share their depth and height, and so their running sums along the line.
    """
    sums, variances, least, levels, along = tables
    lanes = lanes_in(sums, LINE)
    second = along.shape[1]
    _sum_across(sums, box, length, along, 0)
    if least:
        _sum_across(variances, box, length, along, second)
    out[0] = SEED**2
    depth, height = box[1] - box[0], box[3] - box[2]
    by_width = levels[doublings(depth), doublings(height)]
    for seed in range(len(seeds)):
        width = min(seeds[seed, 2], length)
        limit = SEED**2 * by_width[doublings(width)]
        for k in range(0, length - width + 1, lanes):
            total = load(along, k + width, lanes) - load(along, k, lanes)
            if least:
                weight = maximum(load(along, second + k + width, lanes) - load(along, second + k, lanes), least)
                found = bits(total * total > weight * limit)
            else:
                found = bits(total * total > depth * height * width * limit)
            while found and k + lowest_bit(found) + width <= length:
                box[4] = k + lowest_bit(found)
                box[5] = box[4] + width
                found &= found - 1
                own = clarity(sums, variances, least, levels, box)
                if own > out[0]:
                    out[0], out[1], out[2] = own, box[4], width


@leaf_helper
def _find_seed(tables: Tables, seeds: Array, size: Array, lines: Array, boxes: Array) -> bool:
    """Put the clearest seed in boxes[0], and return whether it is worth following up. boxes[1] is scratch.

    `lines` remembers the clearest of each line of seeds. Only those that meet the box in boxes[0] are searched again.
    """
    front, back, top, bottom = boxes[0, 0], boxes[0, 1], boxes[0, 2], boxes[0, 3]
    best = SEED**2
    number = first = 0
    for stop in range(1, len(seeds) + 1):
        if stop < len(seeds) and seeds[stop, 0] == seeds[first, 0] and seeds[stop, 1] == seeds[first, 1]:
            continue
        depth, height = min(seeds[first, 0], size[0]), min(seeds[first, 1], size[1])
        for i in range(0, size[0] - depth + 1, max(depth // 2, 1)):
            for j in range(0, size[1] - height + 1, max(height // 2, 1)):
                if i < back and front < i + depth and j < bottom and top < j + height:
                    _set(boxes[1], i, depth, j, height, 0, 0)
                    _search_line(tables, seeds[first:stop], size[2], boxes[1], lines[number])
                if lines[number, 0] > best:
                    best = lines[number, 0]
                    _set(boxes[0], i, depth, j, height, int(lines[number, 1]), int(lines[number, 2]))
                number += 1
        first = stop
    return best > SEED**2


@leaf
def _set(box: Array, front: int, depth: int, top: int, height: int, left: int, width: int) -> None:
    box[0], box[1], box[2], box[3], box[4], box[5] = front, front + depth, top, top + height, left, left + width


@helper
def _give_back_in_blocks(arguments: tuple[Array, Array, Array, Blocks, Array, int], thread: int) -> None:
    """Do one thread's share of the blocks."""
    removed, variance, levels, blocks, estimate, threads = arguments
    depth, height, width = blocks.largest
    shape = depth + 1, height + 1, width + 1 + lanes_in(removed, LINE)  # vectors run past the end of a line
    sums = np.zeros(shape, removed.dtype)
    variances = np.zeros(shape, removed.dtype) if variance.size else sums
    along = np.zeros((2, shape[2] + lanes_in(removed, LINE)), removed.dtype)
    lines = np.empty((len(blocks.seeds) * shape[0] * shape[1], 3))
    boxes = np.empty((2, 6), np.int64)
    box = boxes[0]
    for job in range(thread, len(removed) * len(blocks.own), threads):
        row, block = divmod(job, len(blocks.own))
        corner, size, own = blocks.corners[block], blocks.sizes[block], blocks.own[block]
        if not levels[row, 0, 0, 0]:
            continue
        least = given = 0.0
        if variance.size:
            _add_up(variance[row], corner, size, variances)
            least = rule.ROUNDING * (variances[size[0], size[1], size[2]] + TINY)
        _add_up(removed[row], corner, size, sums)
        _set(box, 0, size[0], 0, size[1], 0, size[2])
        front, top, left = corner[0] - blocks.lead[0], corner[1] - blocks.lead[1], corner[2] - blocks.lead[2]
        for _ in range(rule.MOST_BOXES):
            if not _find_seed((sums, variances, least, levels[row], along), blocks.seeds, size, lines, boxes):
                break
            mean = rule.mean_to_give_back(sums, variances, least, levels[row], size, box)
            if not mean:
                break
            _take_from_sums(sums, size, box, mean, along[0])
            part = boxes[1]
            for face in range(6):
                part[face] = rule.face_within(box, own, face)
            given += mean * rule.box_samples(part)
            for i, j, k in np.ndindex(part[1] - part[0], part[3] - part[2], part[5] - part[4]):
                estimate[row, front + part[0] + i, top + part[2] + j, left + part[4] + k] += mean
        if given:
            each = rule.price(given, rule.box_weight(variances, least, own), levels[row, 0, 0, 0])
            for i in range(own[0], own[1]):
                for j in range(own[2], own[3]):
                    for k in range(own[4], own[5]):
                        weight = variance[row, corner[0] + i, corner[1] + j, corner[2] + k] if least else 1.0
                        estimate[row, front + i, top + j, left + k] -= each * weight


@kernel
def give_back(removed: Array, variance: Array, levels: Array, blocks: Blocks, estimate: Array, team: Team) -> None:
    """Add the clear boxes of `removed` to the estimate. `variance` may be empty."""
    threads = min(1 + team[1], len(removed) * len(blocks.own))
    share(team, threads, _give_back_in_blocks, (removed, variance, levels, blocks, estimate, threads))
