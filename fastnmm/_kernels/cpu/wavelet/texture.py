"""How much of the flat cells' spectrum is noise, and not the scene's texture."""

import math
from typing import Any

import numpy as np

from fastnmm._kernels.compiler import helper, kernel
from fastnmm._kernels.cpu.wavelet import noise
from fastnmm._kernels.cpu.wavelet.noise import Cells, Score, average, clip, only, quantile, ramp
from fastnmm._types import Array

FLAT_SHARE = 0.2  # of the cells
REFUTED = 1.5, 0.5  # the log of the spectrum's peak over the periodogram's lowest frequencies, from no share to all
SLICING = 0.5  # added to that for each axis: a slice, and a quartile over more directions, both lower a peak
TINY = 1e-12  # a power, in working units, so that every log exists

SLOPES, LOWEST, LOW, MIDDLE, HIGH, TOP = range(6)  # rings of frequencies. The first holds a cell's mean and its slope.


@helper
def usable(cells: Cells) -> Any:
    """Return which large cells are clear of patches and have few gaps. Few so large have none."""
    return cells.clear & (cells.missing < 0.2)


@helper
def _ring(cells: Cells, row: int, ring: int) -> Any:
    """Return each cell's power in a ring. Its three groups hold the frequencies that lie nearest each axis."""
    power, sizes = cells.power[row, 3 * ring :], cells.sizes[3 * ring :]
    return (sizes[0] * power[0] + sizes[1] * power[1] + sizes[2] * power[2]) / max(sizes[:3].sum(), 1) + TINY


@helper
def _direction(cells: Cells, row: int, is_flat: Array) -> float:
    """Return the log of the ratio of the greatest and the least power along an axis, at moderate frequencies."""
    least, greatest = np.inf, -np.inf
    for axis in range(3):
        if cells.sizes[3 * LOW + axis]:
            low, middle = cells.power[row, 3 * LOW + axis], cells.power[row, 3 * MIDDLE + axis]
            level = average(np.log((low + TINY) * (middle + TINY)), is_flat) / 2
            least, greatest = min(least, level), max(greatest, level)
    return greatest - least


@helper
def _spread(power: Array, lower: float, upper: float) -> float:
    return math.log(quantile(power, upper) / quantile(power, lower))


@kernel
def score_spectra(cells: Cells, coarse: Array, ndim: int, score: Score, out: Array) -> None:
    """Write the share of each signal. Its rows are its brightness and, if it has channels, a contrast of them.

    `coarse` is the log of the level of its periodogram at the lowest frequencies.
    """
    each, all_usable, levels = len(cells.power) // out.size, usable(cells), np.empty(TOP + 1)
    for signal in range(out.size):
        row, features = each * signal, score.features[signal]
        sound = all_usable[row]
        coarser = _ring(cells, row, LOWEST) * _ring(cells, row, LOW) * _ring(cells, row, MIDDLE)
        roughness = only(coarser ** (1 / 3), sound)
        is_flat = roughness <= quantile(roughness, FLAT_SHARE)
        for ring in range(TOP + 1):
            levels[ring] = math.log(average(_ring(cells, row, ring), is_flat))
        peak = levels[LOWEST:].max()
        shading = math.log(cells.mean[row].var() * cells.sizes.sum() + TINY) - peak
        swing = clip(math.log(cells.variance[row].mean() / average(cells.variance[row], is_flat)), 0.0, 4.0)
        is_bright = (cells.mean[row] > average(cells.mean[row], sound)) & (ndim == 2)  # a camera's noise grows there
        high, lowest = only(_ring(cells, row, HIGH), sound), only(_ring(cells, row, LOWEST), sound)
        error = 1 / math.sqrt(sound.sum() * cells.independent)

        # Noise levels off at low frequencies and falls at high ones, and a scene does the opposite.
        features[0] = clip(levels[SLOPES] - levels[LOWEST], -2.0, 3.0)
        features[1] = clip(levels[LOWEST] - levels[LOW], -0.5, 3.0)
        features[2] = clip(levels[LOW] - levels[MIDDLE], 0.0, 4.0)
        features[3] = clip(levels[MIDDLE] - levels[TOP], -1.0, 4.0)
        # Noise is normal, has no direction, and is alike from cell to cell, above all at like brightness.
        features[4] = clip(average(cells.skewness[row], is_flat), 0.0, 1.5)
        features[5] = clip(_direction(cells, row, is_flat), 0.0, 3.0)
        within = np.fmax(_spread(only(high, is_bright), 0.05, 0.5), _spread(only(high, ~is_bright), 0.05, 0.5))
        features[6] = clip((_spread(high, 0.05, 0.5) + within) / 2, 0.0, 3.0)
        # With no scene beyond it, what fills the frame may as well be a texture that is wanted.
        # A scene shows by its shading, or by places that are louder than the flat ones.
        features[7] = clip(shading, -2.0, 9.0)
        features[8] = clip(shading, 0.0, 4.0)
        features[9] = clip(math.log1p(swing / error), 0.0, 4.0)
        features[10] = clip(max(shading / 4, _spread(lowest, 0.5, 0.9) / 1.5), 0.0, 1.0)
        if each > 1 and ndim == 2:  # demosaicing and JPEG blur the noise of colour
            contrast = average(np.log(_ring(cells, row + 1, LOWEST) / _ring(cells, row + 1, HIGH)), is_flat)
            features[11] = clip(contrast - 2, 0.0, 3.0)
        features[12] = error
        features[13] = noise.gappiness(cells.missing[row])
        # Noise has its greatest power at the lowest frequencies, so the periodogram there bounds its spectrum.
        out[signal] = ramp(peak - coarse[signal] - SLICING * ndim, *REFUTED) * noise.share_of(score, signal)
