"""The median magnitude of the finest details, taken where there is least texture."""

import numpy as np

from .compiler import Array, kernel
from .ranks import middle, new_counts

FEWEST_QUIET = 256
PROBES = 8192  # places from which the quartile of the texture is taken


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
