"""Running the gates of the undecimated wavelet transform on tiles."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.methods import gating_on_gpu
from fastnmm._denoise.methods.mixes import Moments
from fastnmm._denoise.noise.model import Noise
from fastnmm._denoise.transforms import undecimated
from fastnmm._denoise.transforms.placement import Placement, place
from fastnmm._denoise.transforms.undecimated import Transforms
from fastnmm._engine import gpu
from fastnmm._engine.blocks import CACHE_LINE, aligned
from fastnmm._engine.tiles import Box, Shape, box_corner, box_shape
from fastnmm._kernels.cpu.wavelet import gates
from fastnmm._kernels.formulas.gates import GATES
from fastnmm._types import Array, Floats, Mask

LEAST_VARIANCE = 1e-12  # of a band, over the scale²: the gates divide by it
LARGEST_KEPT = 1 << 24  # bytes of a workspace that outlives its call, since fresh pages cost as much as a small tile

_spare_workspaces: dict[np.dtype[Any], list[Array]] = {np.dtype(np.float32): [], np.dtype(np.float64): []}


class GateInput(NamedTuple):
    """The rows that the gates see, and their noise."""

    values: Array
    core: Box
    scale: Floats  # (rows,): nothing is removed from a row with 0
    local_variance: Array | None = None  # g
    dead: Mask | None = None

    def crop(self, stack: Array) -> Array:
        return stack[(slice(None), *self.core)]

    def rows(self, some: slice) -> "GateInput":
        local_variance, dead = (None if array is None else array[some] for array in (self.local_variance, self.dead))
        return GateInput(self.values[some], self.core, self.scale[some], local_variance, dead)

    def live(self) -> Array:
        """Return 1 at the live samples of the core, and 0 at the dead."""
        core = self.crop(self.values)
        return np.ones_like(core) if self.dead is None else (~self.crop(self.dead)).astype(core.dtype)

    def varies(self) -> Mask:
        """Return for each row whether g is other than 1 anywhere."""
        if self.local_variance is None:
            return np.zeros(len(self.values), bool)
        return np.asarray((self.local_variance != 1).any(SPACE))


def covariances(transforms: Transforms, noise: Noise) -> Floats:
    """Return the covariances of coefficients by row, band and lag, in the kernels' order of lags. The first is 0."""
    parts = []
    for transform in transforms:
        found = noise.covariances(transform)
        if found is None:
            parts.append(undecimated.white_covariance(transform)[None].repeat(noise.scale.size, axis=0))
        else:
            part = np.take_along_axis(found.covariance, undecimated.lag_order(transform)[None], axis=2).astype(float)
            part[..., 0] = np.maximum(found.variance, LEAST_VARIANCE)
            parts.append(part)
    return np.concatenate(parts, axis=1)


def removed(transforms: Transforms, tile: Shape, rows: GateInput, band_variance: Floats, mixes: Floats) -> Array:
    """Return what mixes[row, band] remove from the core of some rows. It is found a `tile` at a time."""
    dtype = rows.values.dtype
    if len(transforms) > 1:  # SURE may have chosen one alone
        by_wavelet = mixes.reshape(len(mixes), len(transforms), -1, GATES)
        (used,) = np.nonzero(by_wavelet[rows.scale > 0].any(axis=(0, 2, 3)))
        if len(used) == 1:
            transforms = (transforms[used[0]],)
            mixes = by_wavelet[:, used[0]]
            band_variance = band_variance.reshape(by_wavelet.shape[:3])[:, used[0]]

    rows = rows._replace(scale=rows.scale * mixes.any(axis=(1, 2)))
    if gpu.is_on_gpu(rows.values):
        recipe = undecimated.removal(transforms)
        return gating_on_gpu.removed(
            recipe, rows.values, rows.core, rows.scale, rows.local_variance, band_variance, mixes
        )

    out = np.empty((len(rows.values), *box_shape(rows.core)), dtype)
    out[rows.scale == 0] = 0
    placement = place(undecimated.removal(transforms), tile, dtype)
    with _workspace(placement.room, dtype) as work:
        gates.find_removed(_for_kernels(rows, band_variance), placement.program, mixes.copy(), work, out)
    return out


def workspace_bytes(transforms: Transforms, tile: Shape, dtype: np.dtype[Any]) -> int:
    """Return the memory that `removed` takes on each thread."""
    return place(undecimated.removal(transforms), tile, dtype).room * dtype.itemsize


def moments(transforms: Transforms, shape: Shape, rows: GateInput, covariance: Floats, spacing: int) -> Moments:
    """Return the sums of a fit, over the live samples in every `spacing`-th line of a tile of a signal of `shape`."""
    dtype = rows.values.dtype
    count, bands, _ = covariance.shape
    placement = place(undecimated.expansion(transforms, spacing), box_shape(rows.core), dtype)
    if rows.dead is None:
        live = None
        terms = _terms_when_all_live(transforms, spacing, box_shape(rows.core), dtype)
    else:
        live = ~rows.crop(rows.dead)[:, :, ::spacing]
        terms = _terms(placement, live, spacing, dtype)

    sizes = undecimated.group_sizes(transforms)
    products = np.zeros((count, len(sizes) * GATES, len(sizes) * GATES))
    slopes = np.zeros((count, bands, GATES))
    stack = _for_kernels(rows, covariance[..., 0])
    with _workspace(placement.room, dtype) as work:
        gates.add_moments(stack, placement.program, terms, covariance.astype(dtype, "C"), work, products, slopes)

    by_band = slopes * undecimated.divergences(transforms, shape)[:, None]
    divergences = np.add.reduceat(by_band, sizes.cumsum() - sizes, axis=1).reshape(count, -1)
    fitted = rows.scale > 0
    samples = fitted * (math.prod(placement.result_shape) if live is None else live.sum(SPACE))
    if rows.local_variance is None:
        return Moments(products, divergences, samples, samples)
    variance = rows.crop(rows.local_variance)[:, :, ::spacing].sum(SPACE, float, where=live is None or live)
    return Moments(products, divergences, samples, fitted * variance)


def _for_kernels(rows: GateInput, band_variance: Floats) -> gates.Stack:
    local_variance = np.empty((0, 0, 0, 0)) if rows.local_variance is None else rows.local_variance
    return gates.Stack(
        values=rows.values,
        corner=box_corner(rows.core),
        # A fit that has come from another process is read-only, and would need kernels of its own.
        scale=rows.scale.copy(),
        varies=rows.varies(),
        local_variance=np.ascontiguousarray(local_variance, rows.values.dtype),
        band_variance=band_variance.copy(),
    )


@contextlib.contextmanager
def _workspace(size: int, dtype: np.dtype[Any]) -> Iterator[Array]:
    """Lend scratch memory that starts on a cache line, and holds zeros or what the kernels left there."""
    spare = _spare_workspaces[dtype]
    try:
        work = spare.pop()
    except IndexError:
        work = np.empty(0, dtype)
    if work.size < size:
        work = aligned(np.zeros(size + CACHE_LINE, dtype))
    yield work
    if work.nbytes <= LARGEST_KEPT:
        spare.append(work)


def _terms(placement: Placement, live: Mask, spacing: int, dtype: np.dtype[Any]) -> gates.Terms:
    """Return where the terms lie, with the samples that count as they lie in a slot and as they lie in a term."""
    program = placement.program
    depth, height, width = (slice(lead, lead + length) for lead, length in zip(program.lead, program.tile, strict=True))
    in_slot = np.zeros((len(live), program.slot), dtype)
    boxes = in_slot[:, : math.prod(placement.slot_shape)].reshape(-1, *placement.slot_shape)
    boxes[:, depth, height, width][:, :, ::spacing] = live

    in_term = np.zeros((len(live), *placement.packed_shape), dtype)
    in_term[..., : live.shape[3]] = live
    return gates.Terms(in_term[0].size, placement.packed_stride, in_slot, in_term.reshape(len(live), -1))


@functools.lru_cache(16)
def _terms_when_all_live(transforms: Transforms, spacing: int, tile: Shape, dtype: np.dtype[Any]) -> gates.Terms:
    placement = place(undecimated.expansion(transforms, spacing), tile, dtype)
    terms = _terms(placement, np.ones((1, *placement.result_shape), bool), spacing, dtype)
    return terms._replace(kept=terms.kept[:0]) if terms.kept.all() else terms
