"""The tables that the undecimated kernels run on."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise.transforms import wavelets
from fastnmm._denoise.transforms.wavelets import Wavelet, filter_pair
from fastnmm._engine.blocks import Array, aligned
from fastnmm._engine.tiles import Shape
from fastnmm._kernels.wavelet import undecimated


def neighbourhood(ndim: int, level: int) -> range:
    """Along each axis, the coefficients whose mean square drives the gates. Levels count from 0.

    A signal's coarse bands are smooth, so five spaced coefficients say as much as the whole stretch between them.
    """
    if ndim > 1 or level == 0:
        return range(-1, 2)
    return range(-(1 << level), (1 << level) + 1, 1 << (level - 1))


def cascade(wavelet: Wavelet, levels: int) -> list[Array]:
    return [wavelets.cascade(wavelet, level + 1) for level in range(levels)]


class Plan(NamedTuple):
    bank: undecimated.Bank
    room: int  # elements of workspace
    gains: Array  # for each detail band, the divergence for one sample of keeping it whole


def workspace(size: int, dtype: np.dtype[Any]) -> Array:
    """Zeros that start on a cache line, with spare room before them too."""
    return aligned(np.zeros(size + 2 * undecimated.SLACK, dtype)[undecimated.SLACK :])[:size]


def halo(wavelet: Wavelet, depth: Shape) -> Shape:
    ndim = sum(map(bool, depth))
    return tuple(
        (len(wavelet) - 1) * (2**levels - 1) + neighbourhood(ndim, levels - 1)[-1] if levels else 0 for levels in depth
    )


def _tables(
    wavelet: Wavelet, depth: Shape, tile: Shape, around: list[range], margin: Shape, dtype: np.dtype[Any]
) -> undecimated.Bank:
    dims = undecimated.tile_dims(np.array(tile), np.array(margin))
    strides, levels, filters = np.array([dims[1] * dims[2], dims[2], 1]), max(depth), cascade(wavelet, max(depth))
    ndim = sum(map(bool, depth))
    most = max(map(len, around)) ** ndim
    steps, offsets = np.zeros((levels, 3), np.int64), np.zeros((levels, most), np.int64)
    correlation, counts = np.zeros((levels, 1 << ndim, most), dtype), np.zeros((2, levels), np.int64)
    for level in range(levels):
        axes = [axis for axis in range(3) if depth[axis] > level]
        lags = np.array(list(itertools.product(around[level], repeat=len(axes))))
        counts[:, level] = len(axes), len(lags)
        steps[level, : len(axes)], offsets[level, : len(lags)] = strides[axes] << level, lags @ strides[axes]
        along = [
            {lag: np.sum(taps[abs(lag) :] * taps[: max(taps.size - abs(lag), 0)]) for lag in around[level]}
            for taps in filters[level]
        ]
        for band in range(1 << len(axes)):
            correlation[level, band, : len(lags)] = [
                math.prod(along[band >> k & 1][m] for k, m in enumerate(lag)) for lag in lags
            ]
    lengths = (len(wavelet) - 1) * (2 ** np.minimum(np.arange(1, levels + 1)[:, None], depth) - 1)
    taps = filter_pair(wavelet).astype(dtype)
    return undecimated.Bank(
        taps,
        taps.ravel() / 2,
        np.array(tile),
        np.array(margin),
        counts[0],
        steps,
        lengths @ strides,
        lengths // 2 @ strides,
        counts[1],
        offsets,
        correlation,
    )


@functools.lru_cache(64)
def finest_plan(wavelet: Wavelet, depth: Shape, tile: Shape, dtype: np.dtype[Any]) -> Plan:
    """For one level, with neighbours two apart: only those are independent of the centre's other bands."""
    margin = tuple(len(wavelet) // 2 + 2 if levels else 0 for levels in depth)
    bank = _tables(wavelet, depth, tile, [range(-2, 3, 2)], margin, dtype)
    return Plan(bank, undecimated.slot_geometry(bank.tile, bank.halo)[0] * (2 ** sum(depth) + 1), np.empty(0))
