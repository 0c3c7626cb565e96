"""The steps of the undecimated transform and its gates, and the loops over a whole tile that come before them.

A step fills one slot of each row's workspace from others, with a thread for each place. It runs on through the padding
between the lines of its box, whose values are never used.
"""

from typing import NamedTuple

import numpy as np

from fastnmm._kernels.cuda import runtime
from fastnmm._kernels.cuda.runtime import cuda, launch
from fastnmm._kernels.formulas.elementary import clip
from fastnmm._kernels.formulas.gates import LOUDEST, TINY, mirrored, removed_share
from fastnmm._types import Array

Corner = tuple[int, int, int]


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
