"""The default method: in each band of one basis or several, a mix of three gates, with weights chosen by SURE."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._denoise import channels, gaps, records
from fastnmm._denoise.channels import Rotation
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.methods import cosines, gating, giving_back
from fastnmm._denoise.methods.bases import Bases, Gates
from fastnmm._denoise.methods.giving_back import BlockGrid
from fastnmm._denoise.methods.method import Method
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.preparation import Preparation
from fastnmm._denoise.transforms import wavelets
from fastnmm._denoise.transforms.wavelets import Transform, Wavelet
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Piece, Shape, Tiling, kernels_of, shrunk_tile, size_with_halo
from fastnmm._kernels.formulas.programs import GateInput
from fastnmm._types import Array, Floats, Mask

# By the number of dimensions.
WAVELETS = {1: ("haar", "sym4"), 2: ("haar",), 3: ("haar",)}  # the longest last
TILE = {1: (1, 1, 1 << 16), 2: (1, 128, 512), 3: (24, 32, 96)}  # a few slots fit in the second-level cache

WIDEST_TILE = 1 << 22  # samples with the halo: the workspace then takes some hundreds of megabytes for each thread
LARGEST_TILE = 1_600_000  # samples with the halo, in all its channels
FEWEST_LEVELS = 2  # that many channels may be left with, to keep a tile that small
FEWEST_BANDS = 8  # channels that may be a spectrum, along which an event can spread
OWN_NOISE = 1.2  # the most that a component's noise may be, if the channels do not share theirs
COPIES = 9  # of a piece: its values, its components, their g, what is removed, and what filling its gaps takes


@dataclass(frozen=True)
class SureLetFit:
    noise: Noise  # of what is gated: the components if there is a rotation, and otherwise the channels
    gates: Gates
    error: Floats
    rotation: Rotation | None = None


class SureLet(Method[SureLetFit]):
    takes_local_variance = True
    takes_background = True
    needs_whole_signal = False
    most_channels = 1024  # rotating a sample costs their number squared

    def __init__(self, shape: Shape, channels: int, wavelet: Wavelet | None, levels: int | None) -> None:
        self.channels = channels
        self.bases = _bases(shape, wavelet, levels, math.inf)
        for deepest in range(self.bases.transforms[0].levels - 1, FEWEST_LEVELS - 1, -1) if levels is None else ():
            tile, _ = self._grid(shape)
            if channels * size_with_halo(shape, tile, _halo(self.bases, shape)) <= LARGEST_TILE:
                break
            self.bases = _bases(shape, wavelet, levels, deepest)

        tile, _ = self._grid(shape)
        widest = math.prod(length + 2 * reach for length, reach in zip(tile, self.reach, strict=True))
        if widest > WIDEST_TILE:
            raise ValueError(
                f"with {self.bases.transforms[0].levels} levels of this wavelet, a tile and its halo would hold "
                f"{widest:,} samples, and the limit is {WIDEST_TILE:,}: use fewer levels, a shorter wavelet or "
                "method='sure'"
            )

    @property
    def reach(self) -> Shape:
        return self.bases.transforms[-1].reach

    def tiling(self, shape: Shape, dtype: np.dtype[Any]) -> Tiling:
        tile, _ = self._grid(shape)
        workspace = gating.workspace_bytes(self.bases.transforms, tile, dtype)
        return Tiling(tile, _halo(self.bases, shape), COPIES, workspace, runs_on_gpu=True)

    def _grid(self, shape: Shape) -> tuple[Shape, BlockGrid]:
        return _grid(self.bases, shape, self.channels, TILE[self.bases.transforms[0].ndim])

    def fit(self, survey: Survey, noise: Noise, model: NoiseModel) -> SureLetFit:
        """Return the gates of the channels' principal components, or of the channels where SURE prefers those."""
        if not noise.scale.any() or not 1 < survey.channels <= math.prod(survey.shape):
            return self._fit_channels(survey, noise)

        found = channels.principal_components(survey.tiles, noise.scale)
        rotated = self._fit_components(survey, noise, model, found.rotation, found.empty)
        can_rotate = (np.count_nonzero(noise.scale, axis=1) > 1) & rotated.noise.scale.any(axis=1)
        if (can_rotate & found.related).all():
            return rotated

        plain = self._fit_channels(survey, noise)
        is_better = rotated.error.sum(axis=1) < plain.error.sum(axis=1)
        rotates = can_rotate & (found.related | is_better)
        if rotates.any():
            identity = np.tile(np.eye(survey.channels), (survey.signals, 1, 1))
            plain = dataclasses.replace(plain, rotation=Rotation(identity, identity))
        return records.chosen(rotates, rotated, plain)

    def _fit_channels(self, survey: Survey, noise: Noise) -> SureLetFit:
        inputs = [gate_input(noise, tile, tile) for tile in survey.tiles]
        gates, risk = self.bases.fit(survey, inputs, noise, None)
        error = (risk.excess() + risk.variance).reshape(noise.scale.shape)
        return SureLetFit(noise, gates, error * np.sign(noise.scale))

    def _fit_components(
        self, survey: Survey, noise: Noise, model: NoiseModel, rotation: Rotation, empty: Mask
    ) -> SureLetFit:
        rotate = functools.partial(channels.rotate, forward=rotation.forward, scale=noise.scale)
        components = dataclasses.replace(
            survey,
            tiles=tasks.collect(rotate, survey.tiles, survey.workers),
            sample=survey.sample and [channels.rotate(tile, rotation.forward) for tile in survey.sample],
        )
        own_noise = model.fit_components(survey, noise, components, rotation.forward)
        inputs = list(map(functools.partial(gate_input, own_noise), survey.tiles, components.tiles))
        empty = empty & (own_noise.scale > 0)
        gates, risk = self.bases.fit(components, inputs, own_noise, empty if empty.any() else None)

        # The channels are taken to have unit noise, so that the components do not gain by their own estimate of it.
        assumed = own_noise.scale**2
        actual = channels.unit_mean(assumed, np.count_nonzero(noise.scale, axis=1))
        squares, divergence, mean_g = (figure.reshape(assumed.shape) for figure in risk)
        error = assumed * squares + actual * (mean_g - 2 * divergence)
        shares = rotation.back * rotation.forward.swapaxes(1, 2)
        return SureLetFit(own_noise, gates, np.einsum("sck,sk->sc", shares, error), rotation)

    def apply(
        self, fit: SureLetFit, preparation: Preparation, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        tile_shape, grid = self._grid(shape)
        noise = preparation.noise
        tile = preparation.prepare(piece)
        wide = giving_back.widened(tile, grid.overlap)
        components = channels.rotate(wide, fit.rotation.forward, noise.scale) if fit.rotation else wide
        rows = gate_input(fit.noise, wide, components)._replace(origin=piece.origin[2] + wide.core[2].start)
        removed = self.bases.removed(fit.gates, rows, tile_shape, tasks.team(workers))
        del components, rows  # before more copies are made
        if fit.rotation:
            removed = channels.mix(fit.rotation.back, removed)

        # The estimate goes straight to `out`, in the data's units, unless more is to be done to it.
        bands = fit.rotation if self.channels >= FEWEST_BANDS else None
        is_final = not bands and not noise.stabiliser and out.flags.c_contiguous and out.dtype == removed.dtype
        estimate = out if is_final else kernels_of(out).empty(out.shape, removed.dtype)
        unit = noise.unit if is_final else np.ones(len(out))
        giving_back.write_estimate(removed, wide, tile.core, noise, grid, unit, estimate, tasks.team(workers))
        if bands:
            is_rotated = np.count_nonzero(bands.back, axis=(1, 2)) > self.channels
            is_spectrum = is_rotated & (fit.noise.scale.max(axis=1) < OWN_NOISE)
            giving_back.check_across_channels(estimate, tile, noise, grid.block, is_spectrum, tasks.team(workers))
        preparation.put_back(estimate, piece, tile.dead, out, tile_shape)


def gate_input(noise: Noise, tile: Tile, components: Tile) -> GateInput:
    """Return what the gates see: the components less any background, with g from the user's map or from the model."""
    values = components.values
    if components.background is not None:
        values = values - components.background
        if components.dead is not None:
            gaps.fill(values, components.dead, np.zeros(len(values)))
    local_variance = noise.local_variance(tile.values) if tile.local_variance is None else components.local_variance
    return GateInput(values, tile.core, noise.scale.ravel(), np.zeros(len(values)), local_variance, components.dead)


def _bases(shape: Shape, wavelet: Wavelet | None, levels: int | None, most_levels: float) -> Bases:
    """Return the user's wavelet and levels, or the usual ones. A long signal of one axis then gets cosines too."""
    ndim = wavelets.dimensions(shape)
    chosen = [wavelet] if wavelet else [wavelets.named(name) for name in WAVELETS[ndim]]
    if levels is None:
        depth = tuple(int(min(own, most_levels)) for own in wavelets.usual_depth(shape, len(chosen[0])))
    else:
        depth = tuple(min(levels, (length - 1).bit_length()) for length in shape)
    transforms = tuple(Transform(taps, depth if any(depth) else (0, 0, 1)) for taps in chosen)

    hops = cosines.hops_for(shape[2]) if ndim == 1 and wavelet is None and levels is None else ()
    return Bases(transforms, tuple(hop for hop in hops if cosines.REACH * hop <= transforms[-1].reach[2]))


def _halo(bases: Bases, shape: Shape) -> Shape:
    """Return how far a sample's estimate looks: the check's overlap, the longest wavelet, and what gaps need."""
    longest = bases.transforms[-1]
    overlap = giving_back.GRIDS[longest.ndim].overlap
    return tuple(
        [own + bool(own) * overlap + more for own, more in zip(longest.reach, gaps.margin(shape), strict=True)]
    )


@functools.lru_cache(64)
def _grid(bases: Bases, shape: Shape, channels: int, usual: Shape) -> tuple[Shape, BlockGrid]:
    """Return a tile and the check's grid. The tile holds whole blocks, so that they run on into the next."""
    halo, largest = _halo(bases, shape), LARGEST_TILE // channels
    # The kernels mirror a thin signal out to their reach, so that it leaves no room for a longer tile.
    mirrored = tuple(max(length, 2 * own) for length, own in zip(shape, bases.transforms[-1].reach, strict=True))
    tile = tuple(map(min, shape, shrunk_tile(mirrored, usual, halo, largest)))
    block, overlap = giving_back.GRIDS[bases.transforms[0].ndim]
    has_room = size_with_halo(shape, block, halo) <= largest
    block = tuple(map(min, block, shape if has_room else tile))
    sides = zip(tile, block, shape, strict=True)
    tile = tuple(side if side >= length else step * max(round(side / step), 1) for side, step, length in sides)
    return tile, BlockGrid(block, overlap)
