"""Measuring the noise: the median magnitude of the finest details, taken where there is least texture."""

import numpy as np

from fastnmm._kernels.compiler import Array, kernel
from fastnmm._kernels.means.ranks import middle, new_counts
from fastnmm._kernels.simd.operations import lanes_in, load, load_some, magnitude, store
from fastnmm._kernels.wavelet.filters import STRIP, Corner
from fastnmm._kernels.wavelet.undecimated import Bank, analyse, crop, gather, line_start, slot_geometry

FEWEST_QUIET = 256
PROBES = 8192  # places from which the quartile of the texture is taken


@kernel
def finest_bands(values: Array, corner: Corner, weights: Array, bank: Bank, work: Array, out: Array, at: int) -> None:
    """Write three figures for each sample of a stack of tiles, times its weight, to out[row, :, at:].

    They are the finest diagonal detail, the texture around it in the other details, and the low-pass band.
    """
    slot, _, first, stop = slot_geometry(bank.tile, bank.halo)
    lanes, bands, shift = lanes_in(values, STRIP), 1 << bank.axes[0], bank.middles[0]
    starts = np.empty(bank.taps.size, np.int64)
    for row in range(len(values)):
        gather(values[row], corner, bank, 0.0, 1.0, np.inf, work)
        analyse(work, bank, 0, starts)
        for i in range(line_start(first - shift), stop - shift, lanes):
            texture = load_some(work, i, lanes, 0)
            for band in range(1, bands - 1):
                for m in range(bank.neighbours[0]):
                    texture = texture + magnitude(load(work, band * slot + i + bank.offsets[0, m], lanes))
            store(work, bands * slot + i, texture)
        for figure, band in enumerate((bands - 1, bands, 0)):
            crop(work, band * slot - shift, bank, weights[row], out, (3 * row + figure) * out.shape[2] + at)


@kernel
def quiet_medians(bands: Array, limits: Array, out: Array) -> None:
    """For each of a stack of (detail, texture, level) rows. A NaN detail is to be left out.

    Clipping also makes a place look quiet, so the level must lie well within the data's `limits`. Choosing quiet places
    lowers the plain median by a quarter at most.
    """
    size = bands.shape[2]
    chosen, counts = np.empty(size + 1), new_counts()
    for row in range(len(bands)):
        detail, texture, level = bands[row, 0], bands[row, 1], bands[row, 2]
        n = 0
        for i in range(np.uint64(size)):
            chosen[np.uint64(n)] = detail[i]
            n += np.isfinite(detail[i])
        out[row] = plain = middle(chosen[:n], (n - 1) // 2, n // 2, chosen, counts) if n else 0.0

        low, high, n = limits[row, 0] + limits[row, 2] * plain, limits[row, 1] - limits[row, 2] * plain, 0
        for i in range(0, size, 1 + size // PROBES // 2 * 2):
            chosen[n] = texture[i]
            n += np.isfinite(texture[i]) and texture[i] > 0 and low < level[i] < high
        if n < 4 * FEWEST_QUIET:
            continue
        quartile, n = middle(chosen[:n], n // 4, n // 4, chosen, counts), 0
        for i in range(np.uint64(size)):
            chosen[np.uint64(n)] = detail[i]
            n += (texture[i] <= quartile) & (low < level[i]) & (level[i] < high)
        out[row] = min(plain, max(0.75 * plain, middle(chosen[:n], (n - 1) // 2, n // 2, chosen, counts)))
