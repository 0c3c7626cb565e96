"""Fitting and denoising every signal of an array in memory, a stack at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnmm._denoise import classic, samples, surelet
from fastnmm._denoise.fits import Fits, Recipe
from fastnmm._denoise.fitting import fit_stacks
from fastnmm._denoise.layout import Layout
from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._engine.tiles import Box, each_stack, grid, region

Advance = Callable[[int], Any]


def _ignore(samples: int) -> None:
    pass


def fit(
    recipe: Recipe,
    layout: Layout,
    x: Array,
    mask: Array | None,
    given: Array,
    settle: bool,
    workers: int | None,
    advance: Advance = _ignore,
) -> Fits:
    def task(group: range) -> Fits:
        stack = layout.stack(x, mask, group)
        fits = fit_stacks(recipe, [stack], [given[group.start : group.stop]], settle, workers)
        advance(stack.values.size)
        return fits

    return Fits.joined(each_stack(task, layout.groups(), math.prod(layout.signal_shape), workers))


def apply(
    recipe: Recipe,
    layout: Layout,
    fits: Fits,
    x: Array,
    mask: Array | None,
    out: Array,
    workers: int | None,
    advance: Advance = _ignore,
    within: tuple[tuple[int, ...], Box] | None = None,
) -> None:
    """`x` may be only a block `within` larger signals. That gives their shape, and the part of the block to denoise."""
    method = surelet if recipe.method == "surelet" else classic
    results = layout.signals(out)

    def task(group: range) -> None:
        stack, index = layout.stack(x, mask, group), layout.index(group)
        shape, stack = (within[0], stack._replace(core=within[1])) if within else (stack.shape, stack)
        room = (
            results[index] if len(group) == 1 else np.empty((len(stack.values), *stack.shape), working_dtype(x.dtype))
        )
        method.apply(recipe, shape, fits.of(group), stack, room, workers, advance)
        if len(group) > 1:
            results[index] = room.reshape(len(group), -1, *stack.shape)

    each_stack(task, layout.groups(), math.prod(layout.signal_shape), workers)


def refuse_negative_counts(layout: Layout, x: Array, mask: Array | None) -> None:
    """What `apply` would find only after it had begun to write."""
    for stack in (layout.stack(x, mask, group) for group in layout.groups()):
        for box in grid(stack.shape, region(stack.shape, (1, 1, 1), (1 << 20) // len(stack.values))):
            samples.prepare(stack.part(box, (0, 0, 0)), poisson=True)
