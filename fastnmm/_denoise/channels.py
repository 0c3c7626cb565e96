"""Rotating channels, so that what they share gathers in few components. Each signal of a stack has its matrix."""

from collections.abc import Sequence

import numpy as np

from fastnmm._denoise.samples import Samples
from fastnmm._engine.blocks import Array
from fastnmm._kernels.wavelet import filters

_LAG = 2


def mix(matrices: Array, stack: Array, out: Array | None = None) -> Array:
    """The product of each signal's matrix and channels, added to `out` if that is given."""
    out = np.zeros(stack.shape, stack.dtype) if out is None else out
    by_signal = (*matrices.shape[:2], -1)
    filters.mix_channels(matrices.astype(stack.dtype, order="C"), stack.reshape(by_signal), out.reshape(by_signal))
    return out


def rotate(tile: Samples, forward: Array) -> Samples:
    """A sample of a component is dead if it is in any channel that takes part."""

    def in_any(flags: Array | None) -> Array | None:
        if flags is None:
            return None
        used = flags.reshape(*forward.shape[:2], -1) & np.expand_dims(forward.any(axis=1), -1)
        return np.repeat(used.any(axis=1), forward.shape[1], axis=0).reshape(flags.shape)

    return Samples(mix(forward, tile.values), tile.core, in_any(tile.dead), in_any(tile.constant))


def principal_components(tiles: Sequence[Samples], sigma: Array) -> tuple[Array, Array]:
    """Matrices from channels to components in noise units, and back. Channels without noise take no part.

    They come from differences between nearby samples: unrelated channels may share levels by accident, but not edges.
    """
    scale = np.divide(1, sigma, out=np.zeros_like(sigma), where=sigma > 0)
    identity = np.eye(sigma.shape[1])
    scatter = -identity * (sigma == 0)[:, None]  # which keeps such a channel an eigenvector of its own
    for tile in tiles:
        scaled = rotate(tile, identity * scale[:, None])
        values, live = scaled.crop(scaled.values), scaled.live()
        for axis in 1, 2, 3:
            along, both = (np.moveaxis(stack, axis, 1)[:, ::_LAG] for stack in (values, live))
            if along.shape[1] > 1:
                steps = (np.diff(along, axis=1) * both[:, 1:] * both[:, :-1]).reshape(*sigma.shape, -1).astype(float)
                scatter += np.einsum("sin,sjn->sij", steps, steps)
    vectors = np.linalg.eigh(scatter)[1]
    return vectors.swapaxes(1, 2) * scale[:, None], vectors * sigma[..., None]


def unit_mean(variances: Array, count: Array) -> Array:
    """Scale each signal's variances to add up to its `count` of noisy channels."""
    return np.asarray(variances * count[:, None] / np.maximum(variances.sum(axis=1, keepdims=True), 1e-300))


def component_noise(seen: Array, seen_in_channels: Array, sigma: Array) -> Array:
    """The components' sigmas when the channels' were given, from estimates of both.

    They are 1 unless the channels share noise. Texture only inflates an estimate, so a low one shows that they do.
    """
    count = np.count_nonzero(sigma, axis=1)
    real = np.arange(sigma.shape[1])[::-1] < count[:, None]
    usual = (seen_in_channels / np.where(sigma > 0, sigma, np.inf)).sum(axis=1) / np.maximum(count, 1)
    shared = (real & (seen < 0.9 * np.minimum(usual, 1)[:, None])).any(axis=1, keepdims=True)
    return np.where(shared, np.sqrt(unit_mean(seen**2, count)), real)
