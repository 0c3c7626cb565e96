"""The default method: in each band of the undecimated transform, a mix of three gates, with weights chosen by SURE."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np

from fastnmm._denoise import channels, gaps, records
from fastnmm._denoise.channels import Rotation
from fastnmm._denoise.gaps import Tile
from fastnmm._denoise.methods import gating, mixes, thinning
from fastnmm._denoise.methods.method import Method
from fastnmm._denoise.methods.mixes import Moments, Solution
from fastnmm._denoise.noise import model as noise_model
from fastnmm._denoise.noise.model import Noise, NoiseModel, Survey
from fastnmm._denoise.stabilised import Conditions
from fastnmm._denoise.transforms import undecimated, wavelets
from fastnmm._denoise.transforms.wavelets import Transform, Wavelet
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Piece, Shape, Tiling
from fastnmm._kernels.cpu.wavelet.gates import GATES

# By the number of dimensions.
WAVELETS = {1: ("haar", "sym4"), 2: ("haar",), 3: ("haar",)}  # the longest last
TILE = {1: (1, 1, 1 << 16), 2: (1, 128, 512), 3: (24, 32, 96)}  # a few slots fit in the second-level cache

WIDEST_TILE = 1 << 22  # samples with the halo: the workspace then takes some hundreds of megabytes for each thread
LARGEST_TILE = 1 << 21  # samples in all its channels, without the halo


@dataclass(frozen=True)
class SureLetFit:
    noise: Noise  # of what is transformed: the components if there is a rotation, and otherwise the channels
    band_variance: Array  # (signals, channels, bands)
    mixes: Array  # (signals, channels, bands, gates)
    error: Array  # NaN where SURE cannot be trusted
    rotation: Rotation | None = None


class SureLet(Method[SureLetFit]):
    takes_local_variance = True
    needs_whole_signal = False
    most_channels = 1024  # rotating a sample costs their number squared

    def __init__(self, shape: Shape, wavelet: Wavelet | None, levels: int | None) -> None:
        chosen = [wavelet] if wavelet else [wavelets.named(name) for name in WAVELETS[wavelets.dimensions(shape)]]
        if levels is None:
            depth = wavelets.usual_depth(shape, len(chosen[0]))
        else:
            depth = tuple(min(levels, (length - 1).bit_length()) for length in shape)
        self.transforms = tuple(Transform(taps, depth if any(depth) else (0, 0, 1)) for taps in chosen)

        widest = math.prod(length + 2 * reach for length, reach in zip(self._tile(shape, 1), self.reach, strict=True))
        if widest > WIDEST_TILE:
            raise ValueError(
                f"with {max(depth)} levels of this wavelet, a tile and its halo would hold {widest:,} samples, and the "
                f"limit is {WIDEST_TILE:,}: use fewer levels, a shorter wavelet or method='sure'"
            )

    @functools.cached_property
    def reach(self) -> Shape:
        return tuple(reach and reach + noise_model.REACH for reach in self.transforms[-1].reach)

    def tiling(self, shape: Shape, channels: int) -> Tiling:
        halo = tuple(reach + margin for reach, margin in zip(self.reach, gaps.margin(shape), strict=True))
        return Tiling(self._tile(shape, channels), halo)

    def _tile(self, shape: Shape, channels: int) -> Shape:
        longest = self.transforms[-1]
        return gating.tile_shape(shape, TILE[longest.ndim], longest.reach, LARGEST_TILE // channels)

    def fit(self, survey: Survey, noise: Noise, model: NoiseModel) -> SureLetFit:
        """Channels are rotated to their principal components where SURE says that is better, or cannot say."""
        plain, _ = self._fit_mixes(survey, survey, noise)
        if not noise.scale.any() or not 1 < survey.channels <= math.prod(survey.shape):
            return plain

        rotation = channels.principal_components(survey.tiles, noise.scale)
        components = dataclasses.replace(
            survey,
            tiles=survey.map(lambda tile: channels.rotate(tile, rotation.forward, noise.scale)),
            sample=survey.sample and [channels.rotate(tile, rotation.forward) for tile in survey.sample],
        )
        component_noise = model.fit_components(survey, noise, components, rotation.forward)
        rotated, solution = self._fit_mixes(survey, components, component_noise)

        # Both are judged as if the channels had unit noise, so that neither gains by its estimate of sigma.
        noisy = np.count_nonzero(noise.scale, axis=1)
        variance = component_noise.scale**2
        risk = _sure(solution, component_noise, variance, channels.unit_mean(variance, noisy))
        is_worse = risk.sum(axis=1) >= plain.error.sum(axis=1)  # and not if either is NaN
        is_better = (noisy > 1) & component_noise.scale.any(axis=1) & ~is_worse

        shares = rotation.back * rotation.forward.swapaxes(1, 2)
        rotated = dataclasses.replace(rotated, error=np.einsum("sck,sk->sc", shares, risk), rotation=rotation)
        if is_better.any():
            identity = np.tile(np.eye(survey.channels), (survey.signals, 1, 1))
            plain = dataclasses.replace(plain, rotation=Rotation(identity, identity))
        return records.chosen(is_better, rotated, plain)

    def _fit_mixes(self, unrotated: Survey, survey: Survey, noise: Noise) -> tuple[SureLetFit, Solution]:
        covariance = gating.covariances(self.transforms, noise)
        band_variance = covariance[..., 0]
        sizes = undecimated.group_sizes(self.transforms)
        trusted = np.asarray(noise.trusted, float).repeat(survey.channels)
        if trusted.any():
            moments = self._moments(unrotated, survey, noise, covariance)
            solution = mixes.solve(moments, band_variance[:, sizes.cumsum() - 1], len(self.transforms))
        else:
            solution = Solution(np.zeros((len(trusted), len(sizes), GATES)), *np.zeros((3, len(trusted))))
        weight = trusted[:, None, None]
        solution.mixes[...] = weight * solution.mixes + (1 - weight) * np.divide(mixes.FIXED, len(self.transforms))

        by_channel = (*noise.scale.shape, -1)
        noisy = np.sign(noise.scale)
        fit = SureLetFit(
            noise=noise,
            band_variance=band_variance.reshape(by_channel),
            mixes=solution.mixes.repeat(sizes, axis=1).reshape(*by_channel, GATES),
            error=_sure(solution, noise, noisy, noisy),
        )
        return fit, solution

    def _moments(self, unrotated: Survey, survey: Survey, noise: Noise, covariance: Array) -> Moments:
        scale = (noise.scale * (noise.trusted[:, None] > 0)).ravel()  # the kernel skips a row whose scale is 0
        tiles = [
            tile._replace(local_variance=_local_variance(noise, own.values, tile))
            for own, tile in zip(unrotated.tiles, survey.tiles, strict=True)
        ]
        varies = functools.reduce(np.logical_or, [gating.varies(tile.values, tile.local_variance) for tile in tiles])
        spacings = thinning.line_spacing(survey, noise, varies)
        terms = GATES * len(undecimated.group_sizes(self.transforms))

        def sums_at(spacing: int) -> Moments:
            transforms = thinning.fitted_transforms(self.transforms, survey, spacing)
            own = covariance[:, : sum(len(transform.bands) for transform in transforms)]
            own_scale = scale * (spacings == spacing)

            def sums(tile: Tile) -> Moments:
                rows = gating.Rows(tile.values, own_scale, own[..., 0], tile.local_variance)
                return gating.moments(transforms, survey.shape, tile, rows, own, spacing)

            return Moments.total(survey.map(sums, tiles)).padded(terms)

        return Moments.total([sums_at(spacing) for spacing in set(spacings.tolist())])

    def apply(
        self, fit: SureLetFit, conditions: Conditions, shape: Shape, piece: Piece, out: Array, workers: int | None
    ) -> None:
        tile = conditions.prepare(piece)
        estimate = tile.crop(tile.values).copy()
        tile_shape = self._tile(shape, fit.mixes.shape[1])
        if fit.rotation is None:
            self._subtract_noise(fit, tile_shape, tile, tile, estimate)
        else:
            unflagged = tile._replace(dead=None, constant=None)  # which saves rotating the flags
            components = channels.rotate(unflagged, fit.rotation.forward, conditions.noise.scale)
            change = np.zeros_like(estimate)
            self._subtract_noise(fit, tile_shape, tile, components, change)
            channels.mix(fit.rotation.back, change, estimate)
        conditions.put_back(estimate, piece, tile.dead, out, tile_shape)

    def _subtract_noise(self, fit: SureLetFit, tile_shape: Shape, unrotated: Tile, tile: Tile, out: Array) -> None:
        rows = gating.Rows(
            values=tile.values,
            scale=fit.noise.scale.ravel(),
            band_variance=fit.band_variance.reshape(len(out), -1),
            local_variance=_local_variance(fit.noise, unrotated.values, tile),
        )
        by_row = fit.mixes.reshape(len(out), -1, GATES)
        gating.subtract_noise(self.transforms, tile_shape, tile.core, rows, by_row, out)


def _local_variance(noise: Noise, unrotated: Array, tile: Tile) -> Array | None:
    """g, from the user's map or from the model."""
    return noise.local_variance(unrotated) if tile.local_variance is None else tile.local_variance


def _sure(solution: Solution, noise: Noise, assumed: Array, actual: Array) -> Array:
    """The error of a sample, if the gates took its noise to have one variance and it has another."""
    squares, divergence, mean_g = (figure.reshape(assumed.shape) for figure in solution[1:])
    return np.where(noise.trusted[:, None] == 1, assumed * squares + actual * (mean_g - 2 * divergence), np.nan)
