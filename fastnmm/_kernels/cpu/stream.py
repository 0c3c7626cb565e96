"""Draws and their maxima, as `Kernels.stream` offers them on a CPU."""

from fastnmm._kernels.cpu.random.maxima import maxima
from fastnmm._kernels.cpu.random.normals import normals

__all__ = ["DRAWN_AT_ONCE", "FEWEST_DRAWS", "MOST_MAXIMA", "maxima", "normals"]

# What one call of `maxima` should be given.
FEWEST_DRAWS = 1 << 18
MOST_MAXIMA = 1 << 18

DRAWN_AT_ONCE = 1 << 18  # values in a batch that Python then works on: few enough for the cache
