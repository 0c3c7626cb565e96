"""Running the gates of the undecimated wavelet transform on tiles, to remove noise and for the sums of a fit.

A fit takes every second or fourth line of its tiles, which costs 0.03 to 0.08 dB. The lines that it takes must be like
the rest, as they are not where a pattern keeps step with them, or where a few bright points hold much of the noise.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnmm._denoise.gaps import SPACE
from fastnmm._denoise.methods.mixes import Moments
from fastnmm._denoise.noise.model import Noise, Survey
from fastnmm._denoise.transforms import undecimated
from fastnmm._denoise.transforms.recipes import place
from fastnmm._denoise.transforms.undecimated import Transforms
from fastnmm._denoise.transforms.wavelets import Transform, filter_pair
from fastnmm._engine import tasks
from fastnmm._engine.tiles import Shape, box_corner, box_shape, kernels_of, pieces_needed
from fastnmm._kernels.cpu.team import Team
from fastnmm._kernels.cpu.wavelet import filters, for_gates, gates, rows_that_vary, workspaces
from fastnmm._kernels.formulas.gates import GATES
from fastnmm._kernels.formulas.programs import GatedLevel, GatedTransform, GateInput, Placement
from fastnmm._types import Array, Floats, Mask

LEAST_VARIANCE = 1e-12  # of a band, over the scale²: the gates divide by it
SHORTEST_HALVED = 128  # samples along each side

SPACINGS = 4, 2  # powers of two, which spares the coarse filters the other lines
FEWEST_LINES = 8
FEWEST_SAMPLES = 1 << 13  # some 250 for each weight
SHARE = 1 / 256  # of a signal's samples, if that is more: the more there is to denoise, the more a fit may spend
DEEP = 5  # levels
UNLIKE = 4.0  # standard errors of the roughness of noise


def covariances(transforms: Transforms, noise: Noise) -> Floats:
    """Return the covariances of coefficients by row, band and lag. The first lag is 0."""
    parts = []
    for transform in transforms:
        found = noise.covariances(transform)
        if found is None:
            parts.append(undecimated.white_covariance(transform)[None].repeat(noise.scale.size, axis=0))
        else:
            found[..., 0] = np.maximum(found[..., 0], LEAST_VARIANCE)
            parts.append(found)
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def removed(
    transforms: Transforms, rows: GateInput, band_variance: Floats, mixes: Floats, tile: Shape, team: Team
) -> Array:
    """Return what mixes[row, band] remove from the core of some rows."""
    if len(transforms) > 1:  # SURE may have chosen one alone
        by_wavelet = mixes.reshape(len(mixes), len(transforms), -1, GATES)
        (used,) = np.nonzero(by_wavelet[rows.scale > 0].any(axis=(0, 2, 3)))
        if len(used) == 1:
            transforms = (transforms[used[0]],)
            mixes = by_wavelet[:, used[0]]
            band_variance = band_variance.reshape(by_wavelet.shape[:3])[:, used[0]]
        rows = rows._replace(scale=rows.scale * mixes.any(axis=(1, 2)))  # or the cosines alone

    found: Array = kernels_of(rows.values).find_removed(rows, _gated(transforms), band_variance, mixes, tile, team)
    return found


@functools.lru_cache(64)
def _gated(transforms: Transforms) -> GatedTransform:
    def level_of(transform: Transform, level: int) -> GatedLevel:
        filters = tuple(map(tuple, filter_pair(transform.wavelet)))
        return GatedLevel(filters, tuple(transform.split_axes(level)), transform.neighbourhood(level))

    levels = tuple(tuple(level_of(own, level) for level in range(own.levels)) for own in transforms)
    return GatedTransform(levels, transforms[-1].reach, functools.partial(place, undecimated.removal(transforms)))


def workspace_bytes(transforms: Transforms, tile: Shape, dtype: np.dtype[Any]) -> int:
    """Return the memory that `removed` takes on each thread."""
    return _gated(transforms).place(tile, dtype).room * dtype.itemsize


def moments(
    transforms: Transforms,
    shape: Shape,
    covariance: Floats,
    spacing: int,
    levels: int,
    workers: int | None,
    rows: GateInput,
) -> Moments:
    """Return the sums of a fit, over the live samples in every `spacing`-th line of a tile of a signal of `shape`.

    The terms beyond so many `levels` get zeros, so that their mixes are the prior's.
    """
    dtype, count = rows.values.dtype, len(rows.values)
    parts, placement, terms = _fit_plan(transforms, shape, box_shape(rows.core), spacing, levels, dtype)
    live = None if rows.dead is None else ~rows.crop(rows.dead)[:, :, ::spacing]
    if live is not None:
        in_slot, in_term = _masks(placement, live, spacing, dtype)
        terms = terms._replace(live=in_slot, kept=in_term)

    size = GATES * (int(terms.groups[-1]) + 1)
    products, divergences = np.zeros((parts, count, size, size)), np.zeros((parts, count, size))
    stack, team = for_gates(rows, covariance[..., 0]), tasks.team(workers)
    work = workspaces(min(1 + team[1], count * parts), placement.room, dtype)
    gates.add_moments(stack, placement.program, terms, covariance.astype(dtype, "C"), work, products, divergences, team)
    sums = functools.reduce(np.add, products), functools.reduce(np.add, divergences)

    fitted = np.sign(rows.scale)
    samples = fitted * (rows.crop(rows.values)[0, :, ::spacing].size if live is None else live.sum(SPACE))
    if rows.local_variance is None:
        return Moments(*sums, samples, samples)
    variance = rows.crop(rows.local_variance)[:, :, ::spacing].sum(SPACE, float, where=live is None or live)
    return Moments(*sums, samples, fitted * variance)


@functools.lru_cache(16)
def _fit_plan(
    transforms: Transforms, shape: Shape, core: Shape, spacing: int, levels: int, dtype: np.dtype[Any]
) -> tuple[int, Placement, gates.Terms]:
    """Return into how many parts a core is cut, their program, and its terms if every sample is live."""
    # An image that is fitted as one tile is halved, for two threads. That must not depend on whether there are two.
    parts = 2 if core == shape and core[0] == 1 and min(core[1:]) >= SHORTEST_HALVED else 1
    height = core[1] if parts == 1 else spacing * pieces_needed(core[1], parts * spacing)
    recipe = undecimated.expansion(transforms, spacing, levels)
    placement = place(recipe, (core[0], height, core[2]), dtype)
    groups, shares = undecimated.groups(transforms).of_bands, undecimated.divergences(transforms, shape)
    live, kept = _masks(placement, np.ones((1, *core), bool)[:, :, ::spacing], spacing, dtype)
    count, size = len(recipe.results), kept.shape[1]
    kept = kept[:0] if kept.all() else kept
    return parts, placement, gates.Terms(count, size, placement.packed_stride, live, kept, groups, shares)


def _masks(placement: Placement, live: Mask, spacing: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return the samples that count, as they lie in a slot and as they lie in a term."""
    lines = placement.result_shape[1]
    live = np.pad(live, [(0, 0), (0, 0), (0, -live.shape[2] % lines), (0, 0)]).reshape(-1, *placement.result_shape)
    program = placement.program
    depth, height, width = (slice(lead, lead + length) for lead, length in zip(program.lead, program.tile, strict=True))
    in_slot = np.zeros((len(live), program.slot), dtype)
    boxes = in_slot[:, : math.prod(placement.slot_shape)].reshape(-1, *placement.slot_shape)
    boxes[:, depth, height, width][:, :, ::spacing] = live

    in_term = np.zeros((len(live), *placement.packed_shape), dtype)
    in_term[..., : live.shape[3]] = live
    return in_slot, in_term.reshape(len(live), -1)


def by_line_spacing(survey: Survey, inputs: Sequence[GateInput]) -> list[tuple[int, Sequence[GateInput]]]:
    """Return each spacing of the lines to fit on, and the inputs with a scale of 0 for the rows that take another.

    Noise that was given gets every line, since SURE's value is then reported.
    """
    _, height, _ = box_shape(inputs[0].core)
    sampled = _sampled(inputs)
    wanted = max(FEWEST_SAMPLES, SHARE * math.prod(survey.shape))
    enough = (spacing for spacing in SPACINGS if sampled >= spacing * wanted and height >= spacing * FEWEST_LINES)
    spacing = next(enough, 1)
    if spacing == 1 or survey.given is not None or survey.sample:
        return [(1, inputs)]

    varies = functools.reduce(np.logical_or, map(rows_that_vary, inputs))
    roughness = np.zeros((survey.unit.size, 2, spacing))
    for rows in inputs:
        filters.add_roughness(rows.values, box_corner(rows.core), box_shape(rows.core), rows.scale.copy(), roughness)
    by_phase = roughness[:, 0] / np.maximum(roughness[:, 1], 1)
    usual = by_phase.sum(axis=1) / spacing
    is_unlike = np.abs(by_phase[:, 0] - usual) > UNLIKE * math.sqrt(2 * spacing / sampled) * usual
    needs_all = is_unlike | varies
    if not np.count_nonzero(needs_all):
        return [(spacing, inputs)]
    choices = [(1, needs_all), (spacing, ~needs_all)]
    return [(own, [rows._replace(scale=rows.scale * some) for rows in inputs]) for own, some in choices if some.any()]


def fitted_levels(transform: Transform, inputs: Sequence[GateInput], spacing: int) -> int:
    """Return how many levels a fit takes on. A thin one leaves the last to the prior, or two if samples are few.

    Those have the widest halos, and the fewest coefficients to learn from.
    """
    if spacing == 1 or transform.levels < DEEP:
        return transform.levels
    return transform.levels - (2 if _sampled(inputs) < 2 * FEWEST_SAMPLES * spacing else 1)


def _sampled(inputs: Sequence[GateInput]) -> int:
    return sum(math.prod(box_shape(rows.core)) for rows in inputs)
