"""The default method: in each band of the undecimated transform, a mix of three gates, with weights chosen by SURE.

The estimate is linear in the weights, so SURE is quadratic in them, and its sums add over tiles (Blu and Luisier 2007).
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnmm._denoise import channels, gaps, records
from fastnmm._denoise.channels import Rotation
from fastnmm._denoise.gaps import SPACE, Tile
from fastnmm._denoise.methods.method import Method
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.stabilised import Conditions
from fastnmm._denoise.transforms import undecimated as banks
from fastnmm._denoise.transforms import wavelets
from fastnmm._denoise.transforms.wavelets import Transform, Wavelet
from fastnmm._engine.blocks import Array, aligned
from fastnmm._engine.tiles import Piece, Shape, Tiling, box_corner, even_tile
from fastnmm._kernels.wavelet import gates, quadratic, undecimated
from fastnmm._kernels.wavelet.gates import GATES

# By the number of dimensions.
WAVELETS = {1: ("haar", "sym4"), 2: ("haar",), 3: ("haar",)}
TILE = {1: (1, 1, 1 << 16), 2: (1, 256, 512), 3: (32, 48, 48)}


@dataclass(frozen=True)
class SureLetFit:
    noise: Noise  # of what is transformed: the components if there is a rotation, and otherwise the channels
    mixes: Array  # (signals, channels, wavelets, bands, gates)
    error: Array
    rotation: Rotation | None = None


class _Solution(NamedTuple):
    """By signal and component. The last two are for one sample of what is removed, in noise units."""

    mixes: Array
    squares: Array
    divergence: Array

    def sure(self, scale: Array, variance: Array) -> Array:
        """The error of a sample, if its noise has this variance."""
        return np.asarray(scale**2 * self.squares + variance * (1 - 2 * self.divergence))


class SureLet(Method[SureLetFit]):
    takes_local_variance = True
    needs_whole_signal = False

    def __init__(self, shape: Shape, wavelet: Wavelet | None, levels: int | None) -> None:
        chosen = [wavelet] if wavelet else [wavelets.named(name) for name in WAVELETS[wavelets.dimensions(shape)]]
        if levels is None:
            depth = wavelets.usual_depth(shape, len(chosen[0]))
        else:
            depth = tuple(min(levels, (length - 1).bit_length()) for length in shape)
        self.transforms = tuple(Transform(taps, depth if any(depth) else (0, 0, 1)) for taps in chosen)

    @property
    def reach(self) -> Shape:
        longest = self.transforms[-1]
        return banks.halo(longest.wavelet, longest.depth)

    def tiling(self, shape: Shape, channels: int) -> Tiling:
        usual = TILE[self.transforms[0].ndim]
        tile = even_tile(shape, [max(length, 2 * reach) for length, reach in zip(usual, self.reach, strict=True)])
        return Tiling(tile, tuple(map(sum, zip(self.reach, gaps.margin(shape), strict=True))))

    def _plans(self, shape: Shape, tile: Shape, dtype: np.dtype[Any]) -> list[banks.Plan]:
        return [banks.plan(each.wavelet, each.depth, shape, tile, dtype) for each in self.transforms]

    def _moments(self, shape: Shape, tile: Tile, sigma: Array) -> tuple[Array, Array, Array]:
        """The Gram matrix of the terms over each row's live samples in a tile, their divergences, and that count."""
        live = tile.live()
        plans, size = self._plans(shape, live.shape[1:], live.dtype), live[0].size
        gains = np.concatenate([plan.gains for plan in plans]).repeat(GATES)
        length = undecimated.padded_length(size)
        terms = aligned(np.empty((gains.size + 1) * length, live.dtype))[: gains.size * length].reshape(-1, length)
        terms[:, size : size + undecimated.SLACK] = 0
        products, slopes = np.zeros((len(live), gains.size, gains.size)), np.zeros((len(live), gains.size))
        work, both = banks.workspace(max(plan.room for plan in plans), live.dtype), (plans[0].bank, plans[-1].bank)
        gates.moments(tile.values, box_corner(tile.core), live, sigma, both, work, terms, products, slopes)
        return products, slopes * gains, live.sum(SPACE)

    def _solve(self, survey: Survey, scale: Array) -> _Solution:
        parts = survey.map(lambda tile: self._moments(survey.shape, tile, scale.ravel()))
        products, divergences, counts = (np.sum(field, axis=0, dtype=float) for field in zip(*parts, strict=True))
        mixes, risks = np.empty(divergences.shape), np.zeros((scale.size, 2))
        quadratic.fit_mixes(products, divergences, 1 / len(self.transforms), mixes, risks)
        squares, divergence = (risks.T / np.maximum(counts, 1)).reshape(2, *scale.shape)
        return _Solution(mixes.reshape(*scale.shape, len(self.transforms), -1, GATES), squares, divergence)

    def fit(self, survey: Survey, noise: Noise, model: NoiseModel) -> SureLetFit:
        """Channels are rotated to their principal components where SURE says that is better."""
        solution = self._solve(survey, noise.scale)
        plain = SureLetFit(noise, solution.mixes, solution.sure(np.sign(noise.scale), np.sign(noise.scale)))
        if survey.channels == 1:
            return plain

        rotation = channels.principal_components(survey.tiles, noise.scale)
        turned = dataclasses.replace(survey, tiles=survey.map(lambda tile: channels.rotate(tile, rotation.forward)))
        if survey.sample:
            turned = dataclasses.replace(
                turned, sample=[channels.rotate(tile, rotation.forward) for tile in survey.sample]
            )
        seen = model.fit_components(survey, noise, turned, rotation.forward)
        solution = self._solve(turned, seen.scale)

        # Both are judged as if the channels had unit noise, so that neither gains by its estimate of sigma.
        noisy = np.count_nonzero(noise.scale, axis=1)
        risk = solution.sure(seen.scale, channels.unit_mean(seen.scale**2, noisy))
        better = (noisy > 1) & seen.scale.any(axis=1) & (risk.sum(axis=1) < plain.error.sum(axis=1))
        shares = (rotation.back * rotation.forward.swapaxes(1, 2)).clip(0)
        rotated = SureLetFit(seen, solution.mixes, np.einsum("sck,sk->sc", shares, risk), rotation)
        identity = np.tile(np.eye(survey.channels), (survey.signals, 1, 1))
        return records.chosen(better, rotated, dataclasses.replace(plain, rotation=Rotation(identity, identity)))

    def apply(
        self, fit: SureLetFit, conditions: Conditions, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        tile = conditions.prepare(piece)
        dtype = tile.values.dtype
        plans = self._plans(shape, self.tiling(shape, 1).tile, dtype)
        scale = fit.noise.scale.ravel()
        mixes = np.ascontiguousarray(np.moveaxis(fit.mixes.reshape(scale.size, *fit.mixes.shape[2:]), 1, 0), dtype)
        estimate = tile.crop(tile.values).copy()
        components = channels.mix(fit.rotation.forward, tile.values) if fit.rotation else tile.values
        change = np.zeros_like(estimate) if fit.rotation else estimate
        work = banks.workspace(max(plan.room for plan in plans), dtype)
        for plan, mix in zip(plans, mixes, strict=True):
            gates.subtract_noise(components, box_corner(piece.core), scale, plan.bank, mix, work, change)
        if fit.rotation:
            channels.mix(fit.rotation.back, change, estimate)
        conditions.put_back(estimate, piece, tile.dead, out)
