"""Giving back the boxes that are clearly not noise, a block at a time. `formulas/boxes.py` has the rule."""

from typing import Any

import numpy as np

from fastnmm._kernels.compiler import helper, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operations import bits, lanes_in, load, lowest_bit, store
from fastnmm._kernels.cpu.team import Team, share
from fastnmm._kernels.cpu.wavelet.steps import LINE
from fastnmm._kernels.formulas import boxes as rule
from fastnmm._kernels.formulas.boxes import SEED, clarity, doublings
from fastnmm._kernels.formulas.gates import TINY
from fastnmm._kernels.formulas.primitives import maximum, muladd
from fastnmm._kernels.formulas.programs import Corner
from fastnmm._types import Array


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
        ramp[k] = min(max(k - box[4], 0), box[5] - box[4]) * (k <= size[2])
    for i in range(box[0] + 1, size[0] + 1):
        for j in range(box[2] + 1, size[1] + 1):
            factor = -mean * (min(i, box[1]) - box[0]) * (min(j, box[3]) - box[2])
            start = (i * table.shape[1] + j) * table.shape[2]
            for k in range(box[4], size[2] + 1, lanes):
                store(table, start + k, muladd(load(ramp, k, lanes), factor, load(table, start + k, lanes)))


@leaf
def _plane_sums(table: Array, at: int, down: int, across: int) -> Any:
    lanes = lanes_in(table, LINE)
    below = load(table, at + down + across, lanes) - load(table, at + down, lanes)
    return below - (load(table, at + across, lanes) - load(table, at, lanes))


@leaf
def _box_sums(table: Array, at: int, strides: Corner, is_first_plane: bool) -> Any:
    """Return the sums of the boxes that start at successive places, and whose sides span these flat `strides`."""
    far = _plane_sums(table, at + strides[0], strides[1], strides[2])
    return far if is_first_plane else far - _plane_sums(table, at, strides[1], strides[2])


@leaf
def _clearest_in_line(
    sums: Array, variances: Array, least: float, levels: Array, count: int, box: Array
) -> tuple[float, int]:
    """Return the clarity and the start of the clearest of `count` boxes that slide along from `box`, or SEED²."""
    lanes = lanes_in(sums, LINE)
    depth, height, width = box[1] - box[0], box[3] - box[2], box[5]
    line = sums.shape[2]
    start = (box[0] * sums.shape[1] + box[2]) * line
    strides = depth * sums.shape[1] * line, height * line, width
    level = levels[doublings(depth), doublings(height), doublings(width)]
    best, chosen, is_first_plane = SEED**2, 0, box[0] == 0
    for k in range(0, count, lanes):
        total = _box_sums(sums, start + k, strides, is_first_plane)
        if least:
            weight = maximum(_box_sums(variances, start + k, strides, is_first_plane), least)
            found = bits(total * total > weight * (SEED**2 * level))
        else:
            found = bits(total * total > depth * height * width * SEED**2 * level)
        while found and k + lowest_bit(found) < count:
            box[4] = k + lowest_bit(found)
            box[5] = box[4] + width
            found &= found - 1
            own = clarity(sums, variances, least, levels, box)
            if own > best:
                best, chosen = own, box[4]
    return best, chosen


@leaf_helper
def _find_seed(
    sums: Array, variances: Array, least: float, levels: Array, seeds: Array, size: Array, lines: Array, boxes: Array
) -> bool:
    """Put the clearest seed in boxes[0], and return whether it is worth following up. boxes[1] is scratch.

    `lines` remembers the clearest of each line of seeds. Only those that meet the box in boxes[0] are searched again.
    """
    front, back, top, bottom = boxes[0, 0], boxes[0, 1], boxes[0, 2], boxes[0, 3]
    best = SEED**2
    number = 0
    for seed in range(len(seeds)):
        depth, height, width = min(seeds[seed, 0], size[0]), min(seeds[seed, 1], size[1]), min(seeds[seed, 2], size[2])
        for i in range(0, size[0] - depth + 1, max(depth // 2, 1)):
            for j in range(0, size[1] - height + 1, max(height // 2, 1)):
                if i < back and front < i + depth and j < bottom and top < j + height:
                    _set(boxes[1], i, depth, j, height, 0, width)
                    found = _clearest_in_line(sums, variances, least, levels, size[2] - width + 1, boxes[1])
                    lines[number, 0], lines[number, 1] = found
                if lines[number, 0] > best:
                    best = lines[number, 0]
                    _set(boxes[0], i, depth, j, height, int(lines[number, 1]), width)
                number += 1
    return best > SEED**2


@leaf
def _set(box: Array, front: int, depth: int, top: int, height: int, left: int, width: int) -> None:
    box[0], box[1], box[2], box[3], box[4], box[5] = front, front + depth, top, top + height, left, left + width


@helper
def _give_back_in_blocks(arguments: tuple[Array, Array, Array, Array, Array, int], thread: int) -> None:
    """Do one thread's share of the blocks."""
    removed, variance, levels, seeds, blocks, threads = arguments
    # The first block is the largest. Vectors run past the end of a line.
    shape = blocks[0, 1, 0] + 1, blocks[0, 1, 1] + 1, blocks[0, 1, 2] + 1 + lanes_in(removed, LINE)
    sums = np.zeros(shape, removed.dtype)
    variances = np.zeros(shape, removed.dtype) if variance.size else sums
    ramp = np.empty(shape[2], removed.dtype)
    lines = np.empty((len(seeds) * shape[0] * shape[1], 2))
    boxes = np.empty((2, 6), np.int64)
    box = boxes[0]
    for job in range(thread, len(removed) * len(blocks), threads):
        row, block = divmod(job, len(blocks))
        corner, size = blocks[block, 0], blocks[block, 1]
        if not levels[row, 0, 0, 0]:
            continue
        weight = float(size[0] * size[1] * size[2])
        least = given = 0.0
        if variance.size:
            _add_up(variance[row], corner, size, variances)
            weight = variances[size[0], size[1], size[2]] + TINY
            least = rule.ROUNDING * weight
        _add_up(removed[row], corner, size, sums)
        _set(box, 0, size[0], 0, size[1], 0, size[2])
        for _ in range(rule.MOST_BOXES):
            if not _find_seed(sums, variances, least, levels[row], seeds, size, lines, boxes):
                break
            mean = rule.mean_to_give_back(sums, variances, least, levels[row], size, box)
            if not mean:
                break
            _take_from_sums(sums, size, box, mean, ramp)
            given += mean * rule.box_samples(box)
            for i in range(corner[0] + box[0], corner[0] + box[1]):
                for j in range(corner[1] + box[2], corner[1] + box[3]):
                    for k in range(corner[2] + box[4], corner[2] + box[5]):
                        removed[row, i, j, k] -= mean
        if given:
            each = rule.price(given, weight, levels[row, 0, 0, 0])
            for i in range(corner[0], corner[0] + size[0]):
                for j in range(corner[1], corner[1] + size[1]):
                    for k in range(corner[2], corner[2] + size[2]):
                        removed[row, i, j, k] += each * variance[row, i, j, k] if least else each


@kernel
def give_back(removed: Array, variance: Array, levels: Array, seeds: Array, blocks: Array, team: Team) -> None:
    """Take the clear boxes out of `removed`. Each of the `blocks` is a corner and a size. `variance` may be empty."""
    threads = min(1 + team[1], len(removed) * len(blocks))
    share(team, threads, _give_back_in_blocks, (removed, variance, levels, seeds, blocks, threads))
