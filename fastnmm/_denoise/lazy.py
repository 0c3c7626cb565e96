"""Denoising Dask and Zarr arrays. Chunks are cut along the tiles, so the result has the bits of the in-memory one."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from fastnmm._denoise import batches, surelet
from fastnmm._denoise.fits import Fits, Recipe
from fastnmm._denoise.fitting import fit_stacks
from fastnmm._denoise.layout import Layout
from fastnmm._engine import chunked, chunked_tiles, pool
from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._engine.tiles import Box, Shape, box_shape, region
from fastnmm._inputs import checks
from fastnmm._inputs.checks import Data

BLOCK = 1 << 22  # samples that a task denoises
WHOLE_SIGNAL = 1 << 25  # samples of the largest signal that a task transforms whole


def _chunks(layout: Layout, signal: Shape) -> tuple[int, ...]:
    """Chunks that hold a box of this shape from every channel, and from as many signals as make up a block."""
    chunks = dict(zip(layout.axes[::-1], signal[::-1], strict=False)) | dict.fromkeys(layout.channel, layout.channels)
    for axis in layout.batch[::-1]:
        chunks[axis] = min(max(BLOCK // math.prod(chunks.values()), 1), layout.shape[axis])
    return tuple(chunks.get(axis, 1) for axis in range(len(layout.shape)))


def _refuse_large(layout: Layout) -> None:
    if (size := layout.channels * math.prod(layout.signal_shape)) > WHOLE_SIGNAL:
        raise ValueError(
            f"the classic methods transform a signal whole, and one of {size:,} samples is too large for a task; "
            "use method='surelet', which works tile by tile, or load x if it fits"
        )


def _numbers(layout: Layout, box: Box) -> Array:
    """The numbers of the signals that a block has parts of."""
    ranges = np.ix_(*(np.arange(box[axis].start, box[axis].stop) for axis in layout.batch))
    return np.ravel(np.ravel_multi_index(ranges, layout.batch_shape) if layout.batch else 0)


def _fit_block(recipe: Recipe, layout: Layout, settle: bool, given: Array, block: Array, workers: int) -> Fits:
    return batches.fit(
        recipe, dataclasses.replace(layout, shape=block.shape), *checks.split_mask(block, "x"), given, settle, workers
    )


def fit(recipe: Recipe, layout: Layout, x: Data, given: Array, settle: bool, workers: int | None) -> Fits:
    if recipe.method != "surelet":
        _refuse_large(layout)
    elif layout.channels * math.prod(layout.signal_shape) > BLOCK:
        stacks = [layout.stack(x, None, group) for group in layout.groups()]
        return fit_stacks(recipe, stacks, np.split(given, len(given)), settle, workers)
    boxes, blocks = zip(*chunked.boxes_and_chunks(x.rechunk(_chunks(layout, layout.signal_shape))), strict=True)
    numbers = [_numbers(layout, box) for box in boxes]
    jobs = [(given[mine], block) for mine, block in zip(numbers, blocks, strict=True)]
    parts = chunked.evaluate(functools.partial(_fit_block, recipe, layout, settle), jobs, workers)
    return Fits.joined(parts).of(np.argsort(np.concatenate(numbers)))


def _apply_block(recipe: Recipe, layout: Layout, fits: Fits, block: Array, box: Box, core: Box) -> Array:
    result = np.empty(box_shape(box), working_dtype(block.dtype))
    within = layout.signal_shape, (slice(0, 1),) * (3 - len(layout.axes)) + tuple(core[axis] for axis in layout.axes)
    values, mask = checks.split_mask(block, "x")
    own_layout, own_fits = dataclasses.replace(layout, shape=block.shape), fits.of(_numbers(layout, box))
    with pool.serial():
        batches.apply(recipe, own_layout, own_fits, values, mask, result, 1, within=within)
    return result if mask is None else np.ma.masked_array(result, mask[core])


def apply(recipe: Recipe, layout: Layout, fits: Fits, x: Any) -> Data:
    shape = layout.signal_shape
    if recipe.method == "surelet":
        signal = region(shape, surelet.tile_shape(recipe, shape), BLOCK // layout.channels)
        halo = surelet.halo(recipe, shape)
    else:
        _refuse_large(layout)
        signal, halo = shape, (0, 0, 0)
    depth = dict(zip(layout.axes[::-1], halo[::-1], strict=False))
    task = functools.partial(_apply_block, recipe, layout, fits)
    return chunked_tiles.map_with_halo(task, x, _chunks(layout, signal), [depth.get(axis, 0) for axis in range(x.ndim)])
