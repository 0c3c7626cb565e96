"""Working units, in which neighbouring samples differ by about 1.

A unit is a power of two, so the change is exact, and nothing after it need fear an overflow at any scale of the data.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fastnmm._denoise.statistics import quantile
from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.tiles import Piece, Shape, kernels_of
from fastnmm._types import Array, Floats

PROBES = 512  # pairs of neighbours in each row, over all the pieces


def multiply(stack: Array, factors: Floats, out: Array) -> None:
    """Write each row times its factor, in the stack's working precision. What overflows is then a gap."""
    kernels_of(stack).multiply(stack, factors.astype(working_dtype(stack.dtype)).ravel(), out)


@functools.lru_cache(64)
def lattice(piece_shape: Shape, count: int) -> tuple[slice, ...]:
    """Return the index of about so many samples from each row of a stack, in runs along the last axis."""
    depth, height, width = piece_shape
    run = min(width, max(count // (depth * height), math.isqrt(count), 2))
    sparseness = depth * height * run / count
    step = math.ceil(math.sqrt(sparseness) if depth > 1 else sparseness)
    start = (width - run) // 2
    return slice(None), slice(None, None, step), slice(None, None, step), slice(start, start + run)


def typical_step(pieces: Sequence[Piece]) -> Floats:
    """Return for each row half the median of the differences between neighbours that are not 0; or 0 if none is."""
    count = max(PROBES // len(pieces), 16)
    steps = _median_step([_with_gaps(piece, lattice(piece.values.shape[1:], count)) for piece in pieces])
    if np.isfinite(steps).all():
        return steps
    # The data is sparse, with nothing at the probes.
    steps = np.where(np.isfinite(steps), steps, _median_step([_with_gaps(piece, ()) for piece in pieces]))
    return np.where(np.isfinite(steps), steps, 0)


def _with_gaps(piece: Piece, index: tuple[slice, ...]) -> Floats:
    """Return some of each row's values, halved so that no difference overflows, with NaN where they are masked."""
    values = np.multiply(piece.values[index], 0.5, dtype=float)
    if piece.mask is not None:
        values[piece.mask[index]] = np.nan
    return np.reshape(values, (len(values), -1))


def _median_step(parts: list[Floats]) -> Floats:
    values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    with np.errstate(invalid="ignore"):
        steps = np.abs(values[:, 1:] - values[:, :-1])
    steps[steps == 0] = np.inf
    return quantile(steps, 0.5) if steps.size else np.full(len(steps), np.inf)


def unit_for(step: Floats, dtype: np.dtype[np.generic]) -> Floats:
    """Return the power of two above each step, or 1 for 0, such that the working precision holds it and its inverse."""
    limit = -np.finfo(working_dtype(dtype)).minexp
    return np.ldexp(1.0, np.minimum(np.maximum(np.frexp(step)[1], -limit), limit))


def refuse_unfit(unit: Floats, dtype: np.dtype[np.generic]) -> None:
    """Refuse float32 data for a fit on float64 whose scale it cannot hold."""
    least = float(np.finfo(working_dtype(dtype)).tiny)
    if unit.min() < least or unit.max() > 1 / least:
        raise ValueError(
            f"x has dtype {dtype}, which cannot hold the scale of the data that the denoiser was fitted on"
        )
