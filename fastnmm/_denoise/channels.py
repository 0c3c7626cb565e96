"""Rotating channels, so that what they share gathers in few components. Each signal of a stack has its matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnmm._denoise.boxes import SPACE
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.statistics import marchenko_pastur
from fastnmm._engine.tiles import box_shape, kernels_of
from fastnmm._types import Array, Floats, Integers, Mask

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

    def in_any(flags: Mask | None) -> Mask | None:
        return None if flags is None else _in_any_channel(flags, takes_part).repeat(forward.shape[1], axis=0)

    return Tile(
        values=mix(forward, tile.values),
        core=tile.core,
        dead=in_any(tile.dead),
        constant=in_any(tile.constant),
        local_variance=local_variance,
        background=None if tile.background is None else mix(forward, tile.background),
    )


def _in_any_channel(flags: Mask, takes_part: Mask) -> Mask:
    """Return a row for each signal, with the samples that are flagged in any channel that takes part."""
    by_channel = flags.reshape(*takes_part.shape, *flags.shape[1:])
    return (by_channel & kernels_of(flags).table(takes_part)[..., None, None, None]).any(axis=1)  # type: ignore[no-any-return]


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

    related = _are_related(of_steps, is_noisy)
    onto_empty, empty_count = _onto_noise(of_values, samples)
    onto_rest = np.subtract(np.eye(count), onto_empty, out=of_values)

    # One matrix has both kinds as its eigenvectors: the empty ones with negative eigenvalues.
    own_places = np.arange(1, count + 1) + count * ~is_noisy
    of_steps /= np.maximum(np.trace(of_steps, axis1=1, axis2=2), np.finfo(float).tiny)[:, None, None]
    vectors = np.linalg.eigh(onto_rest @ of_steps @ onto_rest - (onto_empty * own_places[:, None]) @ onto_empty)[1]
    takes_part = np.arange(count) >= np.count_nonzero(~is_noisy, axis=1, keepdims=True)
    vectors *= takes_part[:, None]

    rotation = Rotation(forward=vectors.swapaxes(1, 2) * weight[:, None], back=vectors * sigma[..., None])
    empty = takes_part & (np.arange(count) < empty_count[:, None])
    return Components(rotation, empty, related)


def _onto_noise(scatter: Floats, samples: Floats) -> tuple[Floats, Integers]:
    """Return the projection onto the directions that vary no more than unit noise would, and their number."""
    variances, vectors = np.linalg.eigh(scatter)
    is_noise = variances < (SIGMA_ERROR * samples * marchenko_pastur(scatter.shape[1], samples)[1])[:, None]
    vectors *= is_noise[:, None]
    return vectors @ vectors.swapaxes(1, 2), np.count_nonzero(is_noise, axis=1)


def _scatter(tiles: Sequence[Tile], weight: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the scatter matrices of the weighted channels and of their differences, and the samples in the first."""
    signals, count = weight.shape
    every = 1 + sum(math.prod(box_shape(tile.core)) for tile in tiles) // (SAMPLES_PER_CHANNEL * count) // 2 * 2
    origin = tiles[0].crop(tiles[0].values)[:, :1, :1, :1]  # so that an offset costs no digits

    def live_part(values: Array, dead: Mask | None) -> tuple[Floats, Array]:
        columns = values.reshape(signals, count, -1) * weight[..., None]
        if dead is None:
            return columns, np.full(signals, columns.shape[2])
        live = ~_in_any_channel(dead, weight > 0).reshape(signals, 1, -1)
        return columns * live, live.sum(axis=(1, 2))

    of_values, of_steps = np.zeros((2, signals, count, count))
    total = np.zeros((signals, count, 1))
    samples = np.zeros(signals)
    for tile in tiles:
        values = tile.crop(tile.values)
        dead = None if tile.dead is None else tile.crop(tile.dead)
        columns, live = live_part(values[:, :, ::every] - origin, None if dead is None else dead[:, :, ::every])
        of_values += columns @ columns.swapaxes(1, 2)
        total += columns.sum(axis=2, keepdims=True)
        samples += live
        for axis in SPACE:
            if values.shape[axis] > LAG:
                ahead, behind = (_lines(axis, side, every) for side in (slice(LAG, None), slice(-LAG)))
                steps, _ = live_part(
                    values[ahead] - values[behind], None if dead is None else dead[ahead] | dead[behind]
                )
                of_steps += steps @ steps.swapaxes(1, 2)
    samples = np.maximum(samples, 1)
    return of_values - total * total.swapaxes(1, 2) / samples[:, None, None], of_steps, samples


def _lines(axis: int, side: slice, every: int) -> tuple[slice, ...]:
    """Return the index of one side of a stack along an axis, in every so many lines."""
    index = [side if other == axis else slice(None) for other in range(4)]
    index[2] = slice(index[2].start, index[2].stop, every)
    return tuple(index)


def _are_related(scatter: Floats, is_noisy: Mask) -> Mask:
    squares = np.diagonal(scatter, axis1=1, axis2=2)
    is_clear = scatter**2 > RELATED**2 * squares[:, None] * squares[..., None]
    return np.asarray(((is_clear.sum(axis=2) > 1) | ~is_noisy).all(axis=1))


def unit_mean(variances: Floats, count: Array) -> Floats:
    """Return each signal's variances, scaled to add up to its `count` of noisy channels."""
    totals = np.maximum(variances.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return np.asarray(variances * count[:, None] / totals)
