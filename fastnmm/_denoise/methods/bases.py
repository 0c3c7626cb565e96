"""The bases in which the default method gates its rows: wavelets, and for one long axis, local cosines.

Each basis is fitted alone, and SURE then gives each its share of the estimate.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnmm._denoise import records, units
from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.methods import cosines, gating, mixes
from fastnmm._denoise.methods.mixes import Moments, Risk
from fastnmm._denoise.noise.model import Noise, Survey
from fastnmm._denoise.transforms import undecimated
from fastnmm._denoise.transforms.undecimated import Transforms
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Shape, box_shape, kernels_of
from fastnmm._kernels.cpu.team import Team
from fastnmm._kernels.formulas.gates import GATES, TINY, removed_share
from fastnmm._kernels.formulas.programs import GateInput
from fastnmm._types import Array, Floats, Mask

PROBES = 64  # of each row of a tile, for its offset


@dataclass(frozen=True)
class Gates:
    """The fitted gates. It is a record, whose fields start with the axes (signals, channels)."""

    band_variance: Floats  # (bands,)
    mixes: Floats  # (bands, gates), times the share of the wavelets
    offset: Floats
    centre: Floats  # the mean of a row, if what follows needs it
    smooth_variance: Floats | None = None  # of the noise that the wavelets leave in a row that is mostly empty, or 0
    cosine_variance: Floats | None = None  # (hops, frequencies)
    cosine_mixes: Floats | None = None  # (hops, bands, gates), times the share of each hop


class Bases(NamedTuple):
    transforms: Transforms
    hops: tuple[int, ...]  # of the cosines, which reach no further than the last transform

    def removed(self, gates: Gates, rows: GateInput, tile: Shape, team: Team) -> Array:
        """Return what the gates remove from the core of some rows, which is made of whole tiles."""
        gates = records.mapped(gates, lambda field: field.reshape(-1, *field.shape[2:]))
        rows = rows._replace(offset=gates.offset)
        removed = gating.removed(self.transforms, rows, gates.band_variance, gates.mixes, tile, team)
        if gates.cosine_variance is not None and gates.cosine_mixes is not None:
            for number in np.flatnonzero(gates.cosine_mixes.any(axis=(0, 2, 3))):
                own = gates.cosine_variance[:, number], gates.cosine_mixes[:, number]
                cosines.add_removed(rows, gates.centre, self.hops[number], *own, removed)
        if gates.smooth_variance is not None:
            removed += _smooth_noise(rows, gates.centre, gates.smooth_variance, removed)
        return removed

    def fit(self, survey: Survey, inputs: Sequence[GateInput], noise: Noise, empty: Mask | None) -> tuple[Gates, Risk]:
        """Return the gates for some sample tiles, and the risk of each row.

        The rows of a signal that are `empty` share one fit. They, and rows with a background, may hold only rare
        features. The least noise that is kept would be much of their error, so all of it goes if SURE sees nothing.
        """
        offset = _shared_offset(inputs)
        inputs = [rows._replace(offset=offset) for rows in inputs]
        covariance = gating.covariances(self.transforms, noise)
        band_variance = covariance[..., 0]
        groups = undecimated.groups(self.transforms)
        wavelets = len(self.transforms)

        moments = self._moments(survey, inputs, covariance)
        if empty is not None:
            moments = moments.pooled(empty)
        own = mixes.solve(moments, band_variance.take(groups.last_bands, axis=1), wavelets)

        smooth_variance = None
        has_background = survey.tiles[0].background is not None
        if empty is not None or has_background:
            empty = np.zeros(noise.scale.shape, bool) if empty is None else empty
            pooled = np.where(empty, empty.sum(axis=1, keepdims=True), 1).ravel()
            is_sparse = (empty.ravel() | has_background) & mixes.shows_nothing(own, moments, pooled, wavelets)
            own[is_sparse] = np.divide(mixes.WIDEST_GATE, wavelets)
            smooth_variance = np.where(is_sparse, self.transforms[0].smooth_variance, 0) if is_sparse.any() else None

        centre = _mean(inputs) if self.hops or smooth_variance is not None else offset
        gates = Gates(band_variance, own.take(groups.of_bands, axis=1), offset, centre, smooth_variance)
        risk = moments.risk(own)
        if self.hops:
            gates, risk = self._with_cosines(gates, risk, inputs, noise, survey.workers)
        return records.mapped(gates, lambda field: field.reshape(noise.scale.shape + field.shape[1:])), risk

    def _moments(self, survey: Survey, inputs: Sequence[GateInput], covariance: Floats) -> Moments:
        """Return the sums for the wavelets, over the lines that each row is fitted on."""
        parts = []
        for spacing, chosen in gating.by_line_spacing(survey, inputs):
            levels = gating.fitted_levels(self.transforms[0], inputs, spacing)
            sums = functools.partial(gating.moments, self.transforms, survey.shape, covariance, spacing, levels)
            parts += tasks.collect(functools.partial(sums, survey.workers), chosen, survey.workers)
        return Moments.total(parts)

    def _with_cosines(
        self, gates: Gates, risk: Risk, inputs: Sequence[GateInput], noise: Noise, workers: int | None
    ) -> tuple[Gates, Risk]:
        """Return the wavelets' gates with those of the cosines, each times its share, and the risk of them all."""
        count = len(gates.mixes)
        variance = np.ones((count, len(self.hops), max(self.hops) + 1))
        own_mixes = np.empty((count, len(self.hops), cosines.BANDS, GATES))
        divergences = [risk.divergence]
        noises = [cosines.frame_noise(noise, hop) for hop in self.hops]
        sums = tasks.collect(lambda rows: [cosines.moments(gates.centre, own, rows) for own in noises], inputs, workers)
        for number, (hop, frame_noise) in enumerate(zip(self.hops, noises, strict=True)):
            moments = Moments.total([of_tile[number] for of_tile in sums])
            by_band = mixes.solve(moments, cosines.band_variance(frame_noise), 1)
            variance[:, number, : hop + 1] = frame_noise.variance
            own_mixes[:, number] = by_band.reshape(count, -1, GATES)
            divergences.append(moments.risk(by_band).divergence.reshape(count, -1).sum(axis=1))

        def products_of_removals(rows: GateInput) -> Floats:
            tile = box_shape(rows.core)
            each = np.zeros((1 + len(self.hops), count, *tile), rows.values.dtype)
            each[0] = gating.removed(self.transforms, rows, gates.band_variance, gates.mixes, tile, tasks.team(workers))
            for number, hop in enumerate(self.hops):
                own = variance[:, number], own_mixes[:, number]
                cosines.add_removed(rows, gates.centre, hop, *own, each[1 + number])
            removed = (each if rows.dead is None else each * rows.live())[:, :, 0, 0].astype(float)
            return np.asarray(np.einsum("irn,jrn->rij", removed, removed, order="C"))

        scale = inputs[0].scale
        samples = np.maximum(sum(rows.live().sum(SPACE, float) for rows in inputs) * scale**2, TINY)
        products = sum(tasks.collect(products_of_removals, inputs, workers)) / samples[:, None, None]
        of_bases = Moments(products, np.stack(divergences, axis=1), np.ones(count), risk.variance)
        shares = mixes.shares_of_bases(of_bases, scale > 0)

        gates = dataclasses.replace(gates, mixes=gates.mixes * shares[:, :1, None])
        if shares[:, 1:].any():
            own_mixes *= shares[:, 1:, None, None]
            gates = dataclasses.replace(gates, cosine_variance=variance, cosine_mixes=own_mixes)
        return gates, of_bases.risk(shares)


def _shared_offset(inputs: Sequence[GateInput]) -> Floats:
    """Return an offset that a lattice of each row's samples shares. Taking it away gains digits, and can lose none."""
    probes = [rows.values[units.lattice(rows.values.shape[1:], PROBES)] for rows in inputs]
    values = np.concatenate([some.reshape(len(some), -1) for some in probes], axis=1, dtype=float)
    return np.asarray(np.minimum(np.maximum(values.min(axis=1), 0), values.max(axis=1)))


def _mean(inputs: Sequence[GateInput]) -> Floats:
    """Return the mean of each row's live samples."""
    total = sum((rows.crop(rows.values) * rows.live()).sum(SPACE, float) for rows in inputs)
    return np.asarray(total / np.maximum(sum(rows.live().sum(SPACE, float) for rows in inputs), 1))


def _smooth_noise(rows: GateInput, centre: Floats, smooth_variance: Floats, removed: Array) -> Array:
    """Return what the widest gate removes from the low-pass band of the rows that are mostly empty.

    The wavelets leave that band alone. Over hundreds of such rows or frames, its noise would be most of the error.
    """
    dtype = removed.dtype
    table = kernels_of(removed).table
    variance = table((smooth_variance * rows.scale**2).astype(dtype).reshape(-1, 1, 1, 1))
    left = rows.crop(rows.values) - removed - table(centre.astype(dtype).reshape(-1, 1, 1, 1))
    # The g of one sample is noisy. Where it fell to 0, between sparse photons, the noise would stay and add to them.
    local = variance if rows.local_variance is None else variance * np.maximum(rows.crop(rows.local_variance), 1)
    with np.errstate(over="ignore"):
        energy = left * left / np.maximum(local, TINY)
    noise: Array = left * removed_share(energy, 1.0, *mixes.WIDEST_GATE) * (variance > 0)
    return noise
