"""Giving back the boxes that are clearly not noise. `formulas/boxes.py` has the rule.

A block of threads takes each block of samples. They share its running sums and its seeds, and the thread that finds the
clearest seed follows it up.
"""

import math
from typing import Any

import numpy as np

from fastnmm._kernels.cuda import runtime
from fastnmm._kernels.cuda.collective import WARP, block_max, block_min, block_sum
from fastnmm._kernels.cuda.runtime import THREADS, cuda, launch_blocks
from fastnmm._kernels.cuda.wavelet.gates import divided
from fastnmm._kernels.formulas.boxes import (
    MOST_BOXES,
    ROUNDING,
    SEED,
    CheckedBlocks,
    Estimate,
    box_samples,
    box_sum,
    box_weight,
    clarity,
    covered,
    doublings,
    face_within,
    mean_to_give_back,
    price,
)
from fastnmm._kernels.formulas.gates import TINY
from fastnmm._kernels.formulas.programs import Corner
from fastnmm._types import Array, Floats


def _place(number: int, box: Any) -> Corner:
    """Return the place of a numbered sample of a box."""
    line, k = divided(number, box[5] - box[4])
    i, j = divided(line, box[3] - box[2])
    return box[0] + i, box[2] + j, box[4] + k


def _box(front: int, depth: int, top: int, height: int, left: int, width: int) -> Any:
    """Return a box that cannot be negative, so that numba does not test each index for that."""
    index = np.uint32
    return index(front), index(front + depth), index(top), index(top + height), index(left), index(left + width)


def _add_up(values: Array, corner: Corner, size: Corner, table: Array) -> None:
    """Fill a table with the running sums of a block. Its first plane, line and column hold zeros already."""
    depth, height, width = size
    for line in range(cuda.threadIdx.x, depth * height, THREADS):
        i, j = divided(line, height)
        running = table[0, 0, 0]
        for k in range(width):
            running += values[corner[0] + i, corner[1] + j, corner[2] + k]
            table[i + 1, j + 1, k + 1] = running
    cuda.syncthreads()
    for column in range(cuda.threadIdx.x, depth * width, THREADS):
        i, k = divided(column, width)
        for j in range(1, height):
            table[i + 1, j + 1, k + 1] += table[i + 1, j, k + 1]
    cuda.syncthreads()
    for column in range(cuda.threadIdx.x, height * width, THREADS):
        j, k = divided(column, width)
        for i in range(1, depth):
            table[i + 1, j + 1, k + 1] += table[i, j + 1, k + 1]
    cuda.syncthreads()


def _finds_seed(
    sums: Array, variances: Array, least: float, levels: Array, seeds: Array, size: Corner, found: Array
) -> bool:
    """Return whether this thread has the clearest seed, and that is worth following up. It then writes it."""
    best = SEED**2
    best_box = _box(0, 0, 0, 0, 0, 0)
    order = math.inf
    for seed in range(seeds.shape[0]):
        depth, height, width = min(seeds[seed, 0], size[0]), min(seeds[seed, 1], size[1]), min(seeds[seed, 2], size[2])
        level = levels[doublings(depth), doublings(height), doublings(width)]
        back, down = max(depth // 2, 1), max(height // 2, 1)
        lines = (size[1] - height) // down + 1
        for line in range(cuda.threadIdx.x // WARP, ((size[0] - depth) // back + 1) * lines, THREADS // WARP):
            i, j = divided(line, lines)
            for k in range(cuda.laneid, size[2] - width + 1, WARP):
                box = _box(i * back, depth, j * down, height, k, width)
                weight = box_sum(variances, box) if least else depth * height * width
                if box_sum(sums, box) ** 2 > best * level * weight:
                    own = clarity(sums, variances, least, levels, box)
                    if own > best:
                        best, best_box, order = own, box, float(seed * sums.size + line * size[2] + k)

    first = block_min(order if best == block_max(best) else math.inf)  # a CPU keeps the first of equals too
    if order != first or order == math.inf:
        return False
    for face in range(6):
        found[face] = best_box[face]
    return True


def _give_back(
    removed: Array, variance: Array, levels: Array, blocks: CheckedBlocks, estimate: Estimate, tables: Array
) -> None:
    box = cuda.shared.array(6, np.int64)
    part = cuda.local.array(6, np.int64)
    job = cuda.blockIdx.x
    row, block = divided(job, blocks.own.shape[0])
    corner = blocks.corners[block, 0], blocks.corners[block, 1], blocks.corners[block, 2]
    size = blocks.sizes[block, 0], blocks.sizes[block, 1], blocks.sizes[block, 2]
    own = blocks.own[block]
    front, top, left = corner[0] - blocks.lead[0], corner[1] - blocks.lead[1], corner[2] - blocks.lead[2]
    values, at, out, unit = estimate.values[row], estimate.corner, estimate.out[row], estimate.unit[row]
    for number in range(cuda.threadIdx.x, box_samples(own), THREADS):
        i, j, k = _place(number, own)
        z, y, x = corner[0] + i, corner[1] + j, corner[2] + k
        out[front + i, top + j, left + k] = (values[at[0] + z, at[1] + y, at[2] + x] - removed[row, z, y, x]) * unit
    if not levels[row, 0, 0, 0]:
        return

    varies = tables.shape[0] > 1
    sums, variances = tables[0, job], tables[tables.shape[0] - 1, job]
    least = given = 0.0
    if varies:
        _add_up(variance[row], corner, size, variances)
        least = ROUNDING * (variances[size] + TINY)
    _add_up(removed[row], corner, size, sums)

    for _ in range(MOST_BOXES):
        mean = 0.0
        if _finds_seed(sums, variances, least, levels[row], blocks.seeds, size, box):
            mean = mean_to_give_back(sums, variances, least, levels[row], blocks.sizes[block], box)
        mean = block_sum(mean)
        if not mean:
            break
        for number in range(cuda.threadIdx.x, size[0] * size[1] * size[2], THREADS):
            i, j, k = _place(number, (1, size[0] + 1, 1, size[1] + 1, 1, size[2] + 1))
            sums[i, j, k] -= mean * covered(box, 0, i) * covered(box, 1, j) * covered(box, 2, k)
        for face in range(6):
            part[face] = face_within(box, own, face)
        given += mean * box_samples(part)
        for number in range(cuda.threadIdx.x, box_samples(part), THREADS):
            i, j, k = _place(number, part)
            out[front + i, top + j, left + k] += mean * unit
        cuda.syncthreads()

    if given:
        each = price(given, box_weight(variances, least, own), levels[row, 0, 0, 0])
        for number in range(cuda.threadIdx.x, box_samples(own), THREADS):
            i, j, k = _place(number, own)
            weight = variance[row, corner[0] + i, corner[1] + j, corner[2] + k] if varies else 1.0
            out[front + i, top + j, left + k] -= each * weight * unit


_give_back.blocks_at_once = 4  # type: ignore[attr-defined]


def give_back(
    removed: Array, variance: Array | None, levels: Floats, blocks: CheckedBlocks, estimate: Estimate, team: object
) -> None:
    jobs = len(removed) * len(blocks.own)
    varies = variance is not None
    tables = runtime.cupy().zeros((1 + varies, jobs, *(side + 1 for side in blocks.largest)), removed.dtype)
    arguments = removed, variance if varies else removed, levels, blocks, estimate, tables
    launch_blocks(_give_back, (jobs,), (THREADS,), *arguments)
