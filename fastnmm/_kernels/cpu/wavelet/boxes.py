"""Giving back the boxes that are clearly not noise, a block at a time. `formulas/boxes.py` has the rule."""

from typing import Any

import numpy as np

from fastnmm._kernels.compiler import helper, kernel, leaf, leaf_helper
from fastnmm._kernels.cpu.simd.operations import bits, lanes_in, load, lowest_bit
from fastnmm._kernels.cpu.team import Team, share
from fastnmm._kernels.cpu.wavelet.steps import LINE
from fastnmm._kernels.formulas.boxes import (
    MOST_BOXES,
    ROUNDING,
    SEED,
    box_samples,
    clarity,
    doublings,
    mean_to_give_back,
    price,
)
from fastnmm._kernels.formulas.gates import TINY
from fastnmm._kernels.formulas.primitives import maximum
from fastnmm._kernels.formulas.programs import Corner
from fastnmm._types import Array


@leaf_helper
def _add_up(values: Array, corner: Array, size: Array, table: Array) -> None:
    """Fill a table with the running sums of a block. Its first plane, line and column hold zeros already."""
    one = np.uint64(1)
    left = np.uint64(corner[2])
    for i in range(size[0]):
        for j in range(size[1]):
            source = values[corner[0] + i, corner[1] + j]
            line, above, behind, both = table[i + 1, j + 1], table[i + 1, j], table[i, j + 1], table[i, j]
            running = line[0]
            for k in range(np.uint64(size[2])):
                running += source[left + k]
                line[k + one] = running
            for k in range(np.uint64(size[2] + 1) if i or j else np.uint64(0)):
                line[k] += above[k] + (behind[k] - both[k])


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


@leaf_helper
def _find_seed(
    sums: Array, variances: Array, least: float, levels: Array, seeds: Array, size: Array, boxes: Array
) -> bool:
    """Put the clearest seed in boxes[0], and return whether it is worth following up. boxes[1] is scratch."""
    lanes = lanes_in(sums, LINE)
    line = sums.shape[2]
    plane = sums.shape[1] * line
    best = SEED**2
    for seed in range(len(seeds)):
        depth, height, width = min(seeds[seed, 0], size[0]), min(seeds[seed, 1], size[1]), min(seeds[seed, 2], size[2])
        level = levels[doublings(depth), doublings(height), doublings(width)]
        strides = depth * plane, height * line, width
        count = size[2] - width + 1
        for i in range(0, size[0] - depth + 1, max(depth // 2, 1)):
            for j in range(0, size[1] - height + 1, max(height // 2, 1)):
                for k in range(0, count, lanes):
                    total = _box_sums(sums, i * plane + j * line + k, strides, i == 0)
                    if least:
                        weight = maximum(_box_sums(variances, i * plane + j * line + k, strides, i == 0), least)
                        found = bits(total * total > weight * (best * level))
                    else:
                        found = bits(total * total > depth * height * width * best * level)
                    while found and k + lowest_bit(found) < count:
                        left = k + lowest_bit(found)
                        found &= found - 1
                        box = boxes[1]
                        box[0], box[1], box[2], box[3], box[4], box[5] = i, i + depth, j, j + height, left, left + width
                        own = clarity(sums, variances, least, levels, box)
                        if own > best:
                            best = own
                            for face in range(6):
                                boxes[0, face] = box[face]
    return best > SEED**2


@helper
def _give_back_in_blocks(arguments: tuple[Array, Array, Array, Array, Array, int], thread: int) -> None:
    """Do one thread's share of the blocks."""
    removed, variance, levels, seeds, blocks, threads = arguments
    # The first block is the largest. Vectors run past the end of a line.
    shape = blocks[0, 1, 0] + 1, blocks[0, 1, 1] + 1, blocks[0, 1, 2] + 1 + lanes_in(removed, LINE)
    sums = np.zeros(shape, removed.dtype)
    variances = np.zeros(shape, removed.dtype) if variance.size else sums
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
            least = ROUNDING * weight
        for _ in range(MOST_BOXES):
            _add_up(removed[row], corner, size, sums)
            if not _find_seed(sums, variances, least, levels[row], seeds, size, boxes):
                break
            mean = mean_to_give_back(sums, variances, least, levels[row], size, box)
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


@kernel
def give_back(removed: Array, variance: Array, levels: Array, seeds: Array, blocks: Array, team: Team) -> None:
    """Take the clear boxes out of `removed`. Each of the `blocks` is a corner and a size. `variance` may be empty."""
    threads = min(1 + team[1], len(removed) * len(blocks))
    share(team, threads, _give_back_in_blocks, (removed, variance, levels, seeds, blocks, threads))
