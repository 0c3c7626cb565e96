"""Sums and other combinations over a box around each sample of a stack."""

from collections.abc import Callable

import numpy as np

from fastnmm._types import Array

SPACE = 1, 2, 3  # the axes of one row of a stack


def around(stack: Array, radius: int, combine: Callable[[Array, Array], Array]) -> Array:
    """Return the entries within a box around each, combined, with zeros beyond the edges."""
    radii = [0, *(radius if length > 1 else 0 for length in stack.shape[1:])]
    stack = np.pad(stack, [(reach, reach) for reach in radii])
    for axis, reach in enumerate(radii):
        stack = slide(stack, axis, 2 * reach + 1, combine)
    return stack


def slide(array: Array, axis: int, length: int, combine: Callable[[Array, Array], Array]) -> Array:
    """Return every run of `length` entries combined, by doubling. The axis gets shorter by length − 1."""
    array = array.swapaxes(0, axis)
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        array = combine(array[:-step], array[step:])
        covered += step
    return array.swapaxes(0, axis)
