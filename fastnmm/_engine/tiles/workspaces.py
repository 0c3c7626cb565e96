"""Scratch memory for the kernels that work on tiles."""

import threading
from typing import Any

import numpy as np

from fastnmm._engine.blocks import Array, aligned

CACHE_LINE = 64  # bytes
LARGEST_KEPT = 1 << 24  # bytes that a thread holds on to between calls


class _Kept(threading.local):
    def __init__(self) -> None:
        self.workspaces: dict[np.dtype[Any], Array] = {}


_kept = _Kept()


def workspace(size: int, dtype: np.dtype[Any]) -> Array:
    """Scratch memory for one call of a kernel. It starts on a cache line, and holds zeros or what kernels left there.

    Each thread keeps its own, since fresh pages cost as much as the work on a small tile.
    """
    held = _kept.workspaces.get(dtype)
    if held is None or held.size < size:
        held = aligned(np.zeros(size + CACHE_LINE, dtype))
        if held.nbytes <= LARGEST_KEPT:
            _kept.workspaces[dtype] = held
    return held
