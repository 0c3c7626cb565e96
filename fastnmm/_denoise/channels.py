"""Rotating channels, so that what they share gathers in few components. Each signal of a stack has its matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.statistics import marchenko_pastur
from fastnmm._engine.tiles import box_shape, kernels_of
from fastnmm._types import Array, Floats, Mask

LAG = 2  # between the samples that are compared: further than demosaicing spreads the noise
SAMPLES_PER_CHANNEL = 4096  # enough for a covariance, so that other lines are skipped
RELATED = 0.2  # a correlation of two channels' differences. Unrelated pictures have under 0.05.
SIGMA_ERROR = 1.1  # how far an estimate of the noise's variance may be too low


@dataclass(frozen=True)
class Rotation:
    """Each field has shape (signals, channels, channels)."""

    forward: Floats  # from channels to components, in units of the noise
    back: Floats


class Components(NamedTuple):
    rotation: Rotation
    empty: Mask  # (signals, components): whether one shows nothing but noise
    related: Mask  # (signals,): whether each noisy channel clearly shares its edges with another


def mix(matrices: Floats, stack: Array) -> Array:
    """Return the product of each signal's matrix and channels."""
    mixed: Array = kernels_of(stack).mix(matrices, stack)
    return mixed


def rotate(tile: Tile, forward: Floats, scale: Floats | None = None) -> Tile:
    """Return the tile of the components. A sample of one is dead if it is in any channel that takes part.

    With the `scale` of the channels' noise, a tile's local variances are mixed too.
    """
    local_variance = None
    if tile.local_variance is not None and scale is not None:
        shares = (forward * scale[:, None]) ** 2
        totals = shares.sum(axis=2, keepdims=True)
        local_variance = mix(shares / np.where(totals > 0, totals, 1), tile.local_variance)

    takes_part = np.asarray(forward.any(axis=1))
    dead, constant = (None if flags is None else _in_any(flags, takes_part) for flags in (tile.dead, tile.constant))
    background = None if tile.background is None else mix(forward, tile.background)
    return Tile(mix(forward, tile.values), tile.core, dead, constant, local_variance, background)


def _in_any(flags: Mask, takes_part: Mask) -> Mask:
    """Return for each row the samples that are flagged in any channel of its signal that takes part."""
    by_channel = flags.reshape(*takes_part.shape, -1) & kernels_of(flags).table(takes_part)[..., None]
    in_any: Mask = by_channel.any(axis=1).repeat(takes_part.shape[1], axis=0)
    return in_any.reshape(flags.shape)


def principal_components(tiles: Sequence[Tile], sigma: Floats) -> Components:
    """Return the components, with the strongest last. Channels without noise take no part, and come first.

    The empty ones are those in which the values vary no more than noise would. Any basis of them would do, and the one
    nearest to the channels keeps whole a feature that only one channel has. The others come from differences between
    nearby samples: unrelated channels may share levels by accident, but not edges.
    """
    count = sigma.shape[1]
    is_noisy = sigma > 0
    weight = np.divide(1, sigma, out=np.zeros_like(sigma), where=is_noisy)
    of_values, of_steps, samples = _scatter(tiles, weight)

    squares = np.diagonal(of_steps, axis1=1, axis2=2)
    is_clear = of_steps**2 > RELATED**2 * squares[:, None] * squares[..., None]
    related = np.asarray(((is_clear.sum(axis=2) > 1) | ~is_noisy).all(axis=1))

    variances, vectors = np.linalg.eigh(of_values)
    is_empty = variances < (SIGMA_ERROR * samples * marchenko_pastur(count, samples)[1])[:, None]
    vectors *= is_empty[:, None]
    onto_empty = vectors @ vectors.swapaxes(1, 2)
    onto_rest = np.subtract(np.eye(count), onto_empty, out=of_values)

    # One matrix has both kinds as its eigenvectors: the empty ones with negative eigenvalues.
    own_places = np.arange(1, count + 1) + count * ~is_noisy
    of_steps /= np.maximum(np.trace(of_steps, axis1=1, axis2=2), np.finfo(float).tiny)[:, None, None]
    vectors = np.linalg.eigh(onto_rest @ of_steps @ onto_rest - (onto_empty * own_places[:, None]) @ onto_empty)[1]
    takes_part = np.arange(count) >= np.count_nonzero(~is_noisy, axis=1, keepdims=True)
    vectors *= takes_part[:, None]

    rotation = Rotation(forward=vectors.swapaxes(1, 2) * weight[:, None], back=vectors * sigma[..., None])
    return Components(rotation, takes_part & is_empty, related)


def _scatter(tiles: Sequence[Tile], weight: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the scatter matrices of the weighted channels and of their differences, and the samples in the first."""
    signals, count = weight.shape
    every = 1 + sum(math.prod(box_shape(tile.core)) for tile in tiles) // (SAMPLES_PER_CHANNEL * count) // 2 * 2
    origin = tiles[0].crop(tiles[0].values)[:, :1, :1, :1]  # so that an offset costs no digits

    def add(scatter: Floats, ahead: Array, behind: Array) -> tuple[Floats, Mask]:
        columns = (ahead[:, :, ::every] - behind[:, :, ::every]).reshape(signals, count, -1) * weight[..., None]
        is_dead = np.isnan(columns[:, :1])
        if is_dead.any():
            np.copyto(columns, 0, where=is_dead)
        scatter += columns @ columns.swapaxes(1, 2)
        return columns, is_dead

    of_values, of_steps = np.zeros((2, signals, count, count))
    total, samples = np.zeros(weight.shape), np.zeros(signals)
    for tile in tiles:
        values = tile.crop(tile.values)
        if tile.dead is not None:
            values = np.where(_in_any(tile.crop(tile.dead), weight > 0), np.nan, values)
        columns, is_dead = add(of_values, values, origin)
        total += columns.sum(axis=2)
        samples += (~is_dead).sum(axis=(1, 2))
        for axis in SPACE:
            if values.shape[axis] > LAG:
                others = (slice(None),) * axis
                add(of_steps, values[*others, LAG:], values[*others, :-LAG])
    samples = np.maximum(samples, 1)
    return of_values - total[..., None] * total[:, None] / samples[:, None, None], of_steps, samples


def unit_mean(variances: Floats, count: Array) -> Floats:
    """Return each signal's variances, scaled to add up to its `count` of noisy channels."""
    totals = np.maximum(variances.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return np.asarray(variances * count[:, None] / totals)
