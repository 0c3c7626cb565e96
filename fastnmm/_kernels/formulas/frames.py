"""The steps around the Fourier transforms of a signal's overlapping frames, for one place at a time.

A *cell* is a run of one hop of samples, and a frame is two cells under the window. There are two frames more than are
gated, since a coefficient's energy is the mean square of it and of the same frequency in the frames on either side.
"""

from typing import NamedTuple

import numpy as np

from fastnmm._kernels.compiler import scalar_formula
from fastnmm._kernels.formulas.elementary import clip
from fastnmm._kernels.formulas.gates import LOUDEST, TINY, mirrored, removed_share
from fastnmm._types import Array

NEIGHBOURS = 3


class Spectra(NamedTuple):
    """Coefficients in units of the noise's scale, and the variance of their noise, which is V × g."""

    coefficients: Array  # (rows, frames + 2, frequencies)
    variance: Array  # (rows, frequencies): V
    local_variance: Array  # (rows, frames + 2): g


@scalar_formula
def cut(row: int, cell: int, k: int, values: Array, first: int, units: Array, window: Array, frames: Array) -> None:
    """Put a sample into its two frames, as (value − offset)·factor. The cells start at `first`, and edges mirror."""
    hop = window.size // 2
    value = values[row, mirrored(first + cell * hop + k, values.shape[1])]
    sample = clip((value - units[row, 0]) * units[row, 1], LOUDEST)
    if cell < frames.shape[1]:
        frames[row, cell, k] = sample * window[k]
    if cell > 0:
        frames[row, cell - 1, hop + k] = sample * window[hop + k]


@scalar_formula
def _square(coefficient: complex) -> float:
    real, imaginary = np.float64(coefficient.real), np.float64(coefficient.imag)  # float32 could overflow
    return float(real * real + imaginary * imaginary)


@scalar_formula
def gate(row: int, frame: int, k: int, spectra: Spectra, mixes: Array, out: Array) -> None:
    """Write what mixes[row, :, frequency] remove from a coefficient."""
    coefficients, variance, local_variance = spectra
    own = coefficients[row, frame + 1, k]
    squares = _square(coefficients[row, frame, k]) + _square(own) + _square(coefficients[row, frame + 2, k])
    per_square = 1 / (NEIGHBOURS * variance[row, k] * max(local_variance[row, frame + 1], TINY))
    share = removed_share(squares, per_square, mixes[row, 0, k], mixes[row, 1, k], mixes[row, 2, k])
    out[row, frame, k] = complex(own.real * share, own.imag * share)


@scalar_formula
def overlap(row: int, cell: int, k: int, frames: Array, window: Array, scale: Array, first: int, out: Array) -> None:
    """Add a sample of two frames to `out`, in the units of its row. The cells start at `first`."""
    hop = window.size // 2
    place = first + cell * hop + k
    if 0 <= place < out.shape[1]:
        sample = frames[row, cell, hop + k] * window[hop + k] + frames[row, cell + 1, k] * window[k]
        out[row, place] += sample * scale[row]
