"""Finding a box of samples whose mean is clearly not noise, within one block of what a denoiser has removed.

A table of *running sums* holds at [i, j, k] the sum of the block's [:i, :j, :k], so it gives the sum of any box from
eight entries. A box is an array of six integers: its start and its stop along each axis in turn.

The search starts from the clearest of a lattice of boxes, the *seeds*, and moves each face of that to where the box is
clearest. Its mean is given back, and the block is searched again, until the clearest box could be noise.

Blocks overlap, so that an event on the border of several is not judged in fragments, and each gives back only what lies
in its *own* box. The gates had spread the sum of an event over its surroundings. So that it does not count twice, that
whole box pays for what is given back, each sample in proportion to its variance.
"""

from typing import NamedTuple

from fastnmm._kernels.compiler import scalar_formula
from fastnmm._kernels.formulas.primitives import sqrt
from fastnmm._types import Array

# In standard errors. A seed fits an event only roughly, so a fainter one is followed up.
SEED = 4.25
DOUBTFUL = 5.0  # none of such a mean is given back
CLEAR = 6.0  # all of it is

MOST_PAID = 3.0  # standard errors of the block's own mean, so that what it pays is never seen
MOST_BOXES = 64  # in a block; the fit has seen anything that is more common
ROUNDS = 8  # in each of which a box may grow to three times its length
ROUNDING = 2.0**-20  # of a block's whole variance: what its running sums may have lost


class CheckedBlocks(NamedTuple):
    """How what was removed is searched. The first three have a row for each block."""

    corners: Array
    sizes: Array
    own: Array  # a box of each; together they make up the estimate
    lead: tuple[int, int, int]  # how far before the estimate what was removed starts
    largest: tuple[int, int, int]  # of the sizes
    seeds: Array  # their sides


class Estimate(NamedTuple):
    """Some values, less what was removed and plus what is given back, go to `out` times each row's unit."""

    values: Array
    corner: tuple[int, int, int]  # where what was removed starts in them
    unit: Array
    out: Array  # contiguous, as the values are, which it may be


@scalar_formula
def box_sum(table: Array, box: Array) -> float:
    front, back, top, bottom, left, right = box[0], box[1], box[2], box[3], box[4], box[5]
    far = table[back, bottom, right] - table[back, bottom, left] - (table[back, top, right] - table[back, top, left])
    near = table[front, bottom, right] - table[front, bottom, left]
    return float(far - (near - (table[front, top, right] - table[front, top, left])))


@scalar_formula
def box_samples(box: Array) -> int:
    return int((box[1] - box[0]) * (box[3] - box[2]) * (box[5] - box[4]))


@scalar_formula
def covered(box: Array, axis: int, place: int) -> int:
    """Return how much of a box's side lies before a place."""
    return int(min(max(place, box[2 * axis]), box[2 * axis + 1]) - box[2 * axis])


@scalar_formula
def face_within(box: Array, outer: Array, face: int) -> int:
    """Return a face of what a box shares with another, which may be nothing."""
    return int(outer[face // 2 * 2] + covered(outer, face // 2, box[face]))


@scalar_formula
def box_weight(variances: Array, least: float, box: Array) -> float:
    """Return the sum of a box's g from its running sums, but no less than `least`. If that is 0, g is 1."""
    return max(box_sum(variances, box), least) if least else float(box_samples(box))


@scalar_formula
def doublings(side: int) -> int:
    """Return the exponent of the least power of two that is no shorter than a side."""
    count = 0
    while 1 << count < side:
        count += 1
    return count


@scalar_formula
def clarity(sums: Array, variances: Array, least: float, levels: Array, box: Array) -> float:
    """Return the square of a box's mean, in standard errors.

    The variance of its sum is its entry in `levels`, by the doublings of its sides, times the sum of its g.
    """
    level = levels[doublings(box[1] - box[0]), doublings(box[3] - box[2]), doublings(box[5] - box[4])]
    total = box_sum(sums, box)
    return float(total * total / (level * box_weight(variances, least, box)))


@scalar_formula
def mean_to_give_back(sums: Array, variances: Array, least: float, levels: Array, size: Array, box: Array) -> float:
    """Fit a seed to the event under it, within a block of this `size`, and return what each of its samples gets."""
    best = clarity(sums, variances, least, levels, box)
    for _ in range(ROUNDS):
        before = best
        for face in range(6):
            start, stop = box[face // 2 * 2], box[face // 2 * 2 + 1]
            first = start + 1 if face % 2 else max(2 * start - stop, 0)
            last = min(2 * stop - start, size[face // 2]) if face % 2 else stop - 1
            chosen = box[face]
            for place in range(first, last + 1):
                box[face] = place
                own = clarity(sums, variances, least, levels, box)
                if own > best:
                    best = own
                    chosen = place
            box[face] = chosen
        if best == before:
            break
    share = min(max((best - DOUBTFUL**2) / (CLEAR**2 - DOUBTFUL**2), 0.0), 1.0)
    return share * box_sum(sums, box) / box_samples(box)


@scalar_formula
def price(given: float, weight: float, level: float) -> float:
    """Return what each unit of g pays for the sum that was `given` back in a block, whose g adds up to `weight`."""
    most = MOST_PAID * sqrt(level * weight)
    return min(max(given, -most), most) / weight
