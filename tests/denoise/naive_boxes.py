"""Giving back clear boxes, in plain NumPy: every sum is taken afresh from a slice."""

import itertools

import numpy as np

from fastnmm._kernels.formulas.boxes import CLEAR, DOUBTFUL, MOST_BOXES, MOST_PAID, ROUNDS, SEED


def given_back(removed, variance, seeds, own):
    """Return what the `own` box of a block gets back. The noise is white, with this variance for each sample."""
    before, removed = removed, removed.copy()

    def clarity(box):
        return removed[box].sum() ** 2 / variance[box].sum()

    def lattice(sides):
        steps = max(sides[0] // 2, 1), max(sides[1] // 2, 1), 1
        starts = [
            range(0, length - side + 1, step) for length, side, step in zip(removed.shape, sides, steps, strict=True)
        ]
        return [tuple(map(slice, start, np.add(start, sides))) for start in itertools.product(*starts)]

    def with_face_moved(box, axis, is_stop):
        start, stop = box[axis].start, box[axis].stop
        if is_stop:
            sides = [slice(start, at) for at in range(start + 1, min(2 * stop - start, removed.shape[axis]) + 1)]
        else:
            sides = [slice(at, stop) for at in range(max(2 * start - stop, 0), stop)]
        return [(*box[:axis], side, *box[axis + 1 :]) for side in sides]

    boxes = [box for sides in seeds for box in lattice(np.minimum(sides, removed.shape))]
    for _ in range(MOST_BOXES):
        box = max(boxes, key=clarity)
        if clarity(box) <= SEED**2:
            break
        for _, axis, is_stop in itertools.product(range(ROUNDS), range(3), (False, True)):
            box = max(with_face_moved(box, axis, is_stop), key=clarity)
        share = np.interp(clarity(box), [DOUBTFUL**2, CLEAR**2], [0, 1])
        if not share:
            break
        removed[box] -= share * removed[box].mean()
    given, variance = (before - removed)[own], variance[own]
    most = MOST_PAID * np.sqrt(variance.sum())
    return given - np.clip(given.sum(), -most, most) * variance / variance.sum()
