"""Working units, in which neighbouring samples differ by about 1.

A unit is a power of two, so the change is exact, and nothing after it need fear an overflow at any scale of the data.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.tiles import Piece, Shape
from fastnmm._kernels.cpu.wavelet.probes import median_steps
from fastnmm._types import Floats

PROBES = 512  # samples in each row of a piece


@functools.lru_cache(64)
def lattice(piece_shape: Shape, count: int) -> tuple[slice, ...]:
    """Return the index of about so many samples from each row of a stack, in runs along the last axis."""
    depth, height, width = piece_shape
    run = min(width, max(count // (depth * height), math.isqrt(count), 2))
    sparseness = depth * height * run / count
    step = math.ceil(math.sqrt(sparseness) if depth > 1 else sparseness)
    start = (width - run) // 2
    return slice(None), slice(None, None, step), slice(None, None, step), slice(start, start + run)


def probe(pieces: Sequence[Piece], count: int | None = PROBES) -> Floats:
    """Return about so many samples from each row of each piece, or all of them, with NaN where they are masked."""
    parts = []
    for piece in pieces:
        index = lattice(piece.values.shape[1:], count) if count else ()
        values = piece.values[index] if piece.mask is None else np.where(piece.mask[index], np.nan, piece.values[index])
        parts.append(values.reshape(len(values), -1))
    return np.ascontiguousarray(np.concatenate(parts, axis=1, dtype=float))


def typical_step(pieces: Sequence[Piece]) -> Floats:
    """Return for each row about half the median difference between neighbours that differ, or 0 if none do."""
    steps = np.zeros(len(pieces[0].values))
    if median_steps(probe(pieces), steps):  # the data is sparse, with nothing at the probes
        median_steps(probe(pieces, None), steps)
    return steps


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
