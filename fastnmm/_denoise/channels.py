"""Rotating channels, so that what they share gathers in few components. Each signal of a stack has its matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._engine.blocks import Array
from fastnmm._kernels.cpu.wavelet import filters

LAG = 2  # between the samples that are compared: further than demosaicing spreads the noise


@dataclass(frozen=True)
class Rotation:
    """Each field has shape (signals, channels, channels)."""

    forward: Array  # from channels to components, in units of the noise
    back: Array


def mix(matrices: Array, stack: Array, out: Array | None = None) -> Array:
    """The product of each signal's matrix and channels, added to `out` if that is given."""
    out = np.zeros(stack.shape, stack.dtype) if out is None else out
    by_signal = (*matrices.shape[:2], -1)
    filters.mix_channels(matrices.astype(stack.dtype, order="C"), stack.reshape(by_signal), out.reshape(by_signal))
    return out


def rotate(tile: Tile, forward: Array, scale: Array | None = None) -> Tile:
    """A sample of a component is dead if it is in any channel that takes part.

    With the `scale` of the channels' noise, a tile's local variances are mixed too.
    """
    signals, channels = forward.shape[:2]

    def in_any(flags: Array | None) -> Array | None:
        if flags is None:
            return None
        taking_part = flags.reshape(signals, channels, -1) & np.expand_dims(forward.any(axis=1), -1)
        return np.repeat(taking_part.any(axis=1), channels, axis=0).reshape(flags.shape)

    local_variance = None
    if tile.local_variance is not None and scale is not None:
        shares = (forward * scale[:, None]) ** 2
        totals = shares.sum(axis=2, keepdims=True)
        local_variance = mix(shares / np.where(totals > 0, totals, 1), tile.local_variance)
    return Tile(mix(forward, tile.values), tile.core, in_any(tile.dead), in_any(tile.constant), local_variance)


def principal_components(tiles: Sequence[Tile], sigma: Array) -> Rotation:
    """The strongest component comes last. Channels without noise take no part.

    They come from differences between nearby samples: unrelated channels may share levels by accident, but not edges.
    """
    weight = np.divide(1, sigma, out=np.zeros_like(sigma), where=sigma > 0)
    identity = np.eye(sigma.shape[1])
    scatter = -identity * (sigma == 0)[:, None]  # which keeps such a channel an eigenvector of its own

    for tile in tiles:
        scaled = rotate(tile, identity * weight[:, None])
        for axis in SPACE:
            values = np.moveaxis(scaled.crop(scaled.values), axis, 1)[:, ::LAG]
            if values.shape[1] > 1:
                live = np.moveaxis(scaled.live(), axis, 1)[:, ::LAG]
                steps = np.diff(values, axis=1) * live[:, 1:] * live[:, :-1]
                steps = steps.reshape(*sigma.shape, -1).astype(float)
                scatter += np.einsum("sin,sjn->sij", steps, steps)

    vectors = np.linalg.eigh(scatter)[1]
    return Rotation(forward=vectors.swapaxes(1, 2) * weight[:, None], back=vectors * sigma[..., None])


def unit_mean(variances: Array, count: Array) -> Array:
    """Scale each signal's variances to add up to its `count` of noisy channels."""
    totals = np.maximum(variances.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return np.asarray(variances * count[:, None] / totals)
