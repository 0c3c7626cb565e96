"""The floor of white noise beneath a spectrum that is still falling at its top.

A random walk or a rough texture has fine details of its own, and removing them as noise would do harm. So the rings
are fitted by a power law over a floor, and only the floor is noise.
"""

import functools

import numpy as np

from fastnmm._denoise.noise import rings
from fastnmm._denoise.noise.cells import Cells, chi_square_quantile, quantile
from fastnmm._denoise.noise.rings import LOW, MIDDLE, Level
from fastnmm._denoise.transforms.wavelets import dimensions
from fastnmm._engine.blocks import Array
from fastnmm._engine.tiles import Shape

LEAST_SLOPE = 1.15  # coarse power over fine; the faint texture of most scenes gives less
SIGNIFICANT = 3.0  # standard errors

EXPONENTS = np.geomspace(0.5, 8, 25)  # of a signal's spectrum: 1/2 is pink noise, and 1 a random walk
FLOOR_SHARES = np.linspace(0, 1, 21)  # of the top ring
LAW_ERRORS = np.array([0.3, 0.1, 0.02, 0.0])  # how far real spectra stray from a power law, from LOW to TOP
FINENESS = 4  # frequencies for each sample of a cell, over which a law is integrated

WALK = 0.999  # the least exponent of most scenes
UNLIKE_A_SCENE = 6.0  # in χ²: the price of a lesser one
UPPER_DECILE_SCORE = 1.2816
FIELD_SPREAD = 1.35  # times that of white noise, from the lower quartile of the cells' power to the upper decile
SHADING = 200.0  # the variance of the cells' means over what white noise gives; rough terrain has under 100
GENTLE_SLOPE = 2.2  # coarse power over fine; a scene has more, so under this it is noise that is not quite white
STEEP_SLOPE = 3.0  # beyond it a scene has no flat place, as a lawn has none, and there is little to gain
STEEPEST_LAST_STEP = 2.2  # beyond it a signal that is rough along one axis can mimic a floor
FEW_CELLS = 32
DOUBT = 1.0  # in χ²
NO_FLOOR_MISFIT = 2.0  # in χ²: a power law alone must fit worse than this
NO_FLOOR_MISFIT_IF_STEEP = 5.0  # which chance gives once in eighty times
SLACK = 1.6  # removing noise of up to twice the true variance does no harm; this keeps inside that
LEAST_SHARE = 0.4  # of the fine power; a lower floor could gain half a decibel at most
FLOOR_MARGIN = 1.25  # real spectra bend down at the top, so a power law finds too low a floor


def is_sloping(level: Level) -> Array:
    """For each row: whether even the quiet cells have clearly more coarse power than fine."""
    limit = level.variance * LEAST_SLOPE * np.exp(SIGNIFICANT * level.error)
    return np.asarray((level.texture > limit) & (limit > 0))


@functools.lru_cache(64)
def _log_shapes(cell: Shape) -> Array:
    """(floor shares, exponents, rings from LOW): the log power of a floor and a power of the Laplacian's spectrum."""
    basis = rings.polynomials(cell)
    responses = []
    laplacian = np.zeros((1, 1, 1))
    for axis, side in enumerate(cell):
        angles = (np.arange(FINENESS * side) + 0.5) * np.pi / (FINENESS * side) if side > 1 else np.zeros(1)
        waves = np.exp(1j * np.outer(np.arange(side), angles))
        responses.append(np.abs(basis.matrices[axis, :side, :side] @ waves) ** 2)
        laplacian = laplacian + np.expand_dims(np.sin(angles / 2) ** 2, tuple({0, 1, 2} - {axis}))

    spectra = laplacian ** -EXPONENTS[:, None, None, None]
    powers = np.einsum("pabc,ia,jb,kc->pijk", spectra, *responses, optimize=True).reshape(EXPONENTS.size, -1)
    laws = np.array([np.bincount(basis.groups, power) / basis.sizes for power in powers])[:, LOW:]
    shares = FLOOR_SHARES[:, None, None]
    return np.asarray(np.log(shares + (1 - shares) * laws / laws[:, -1:]))


def _mean_rings(measured: Cells, chosen: Array) -> Array:
    """The power of the chosen cells from LOW to TOP, which is never quite 0."""
    totals = np.where(chosen[:, None], measured.power[:, LOW:], 0).sum(axis=2)
    return np.asarray(np.maximum(totals / np.maximum(chosen.sum(axis=1, keepdims=True), 1), 1e-100))


def _is_field(measured: Cells, usable: Array) -> Array:
    """For each row: whether its cells are all alike, as those of a normal random field are and a scene's are not.

    Any long signal of one dimension counts as a field, since a walk whose steps vary in size is as common as a scene.
    """
    if dimensions(measured.basis.shape) == 1 and measured.independent * usable.shape[1] >= FEW_CELLS:
        return np.ones(len(usable), bool)
    middle = measured.power[:, MIDDLE]
    spread = quantile(middle, usable, 0.9) / np.maximum(quantile(middle, usable, 0.25), 1e-100)
    freedom = measured.basis.sizes[MIDDLE]
    normal = chi_square_quantile(freedom, UPPER_DECILE_SCORE) / chi_square_quantile(freedom, rings.LOWER_QUARTILE_SCORE)
    return np.asarray(spread < FIELD_SPREAD * normal)


def _is_shaded(measured: Cells, usable: Array, level: Level) -> Array:
    """For each row: whether the cells' means vary far more than those of any rough field would, as an image's do."""
    if dimensions(measured.basis.shape) == 1:
        return np.zeros(len(usable), bool)
    spread = (quantile(measured.mean, usable, 0.9) - quantile(measured.mean, usable, 0.1)) / (2 * UPPER_DECILE_SCORE)
    return np.asarray(spread**2 * measured.basis.groups.size > SHADING * level.texture)


def _fit_laws(measured: Cells, usable: Array, level: Level) -> tuple[Array, Array]:
    """Each row's power from LOW to TOP, and its χ² for each share of floor and exponent, at the best overall factor."""
    sizes = measured.basis.sizes
    limit = level.texture * chi_square_quantile(sizes[LOW] + sizes[MIDDLE], rings.OUTLIER_SCORE)
    ordinary = usable & (rings.texture_power(measured) <= limit[:, None])

    # The choice of quiet cells lowers their coarse rings, but not the last step, where a floor shows best in them.
    power = _mean_rings(measured, ordinary)
    quiet_power = _mean_rings(measured, level.quiet)
    power *= quiet_power[:, -2:-1] / power[:, -2:-1]
    power[:, -1] = quiet_power[:, -1]
    counts = np.maximum([ordinary.sum(axis=1)] * 2 + [level.quiet.sum(axis=1)] * 2, 1).T
    weights = 1 / (2 / (sizes[LOW:] * measured.independent * counts) + LAW_ERRORS**2)[:, None, None]

    residuals = np.log(power)[:, None, None] - _log_shapes(measured.basis.shape)
    residuals -= (residuals * weights).sum(axis=3, keepdims=True) / weights.sum(axis=3, keepdims=True)
    return power, (weights * residuals**2).sum(axis=3)


def _safe_floor(floors: Array, misfit: Array, is_field: Array, is_steep: Array, fine: Array) -> Array:
    """From each row's χ² for each floor. A field must show its floor, and a scene gets the benefit of the doubt."""
    misfit = misfit - misfit.min(axis=1, keepdims=True)
    needs_floor = misfit[:, 0] > np.where(is_steep, NO_FLOOR_MISFIT_IF_STEEP, NO_FLOOR_MISFIT)
    shown = np.where(needs_floor, np.where(misfit == 0, floors, 0).max(axis=1), 0)
    found = np.where(is_field, shown, np.where(misfit <= DOUBT, floors, 0).max(axis=1))

    # The less of the fine power the floor is, the less there is to gain, and the less it is trusted.
    least = np.where(misfit <= np.where(is_field, SIGNIFICANT**2, DOUBT)[:, None], floors, np.inf).min(axis=1)
    share = np.minimum(SLACK * least / fine, 1)
    cautious = np.where(share > LEAST_SHARE, share**2 * fine, 0)
    return np.asarray(np.where(SLACK * found >= fine, FLOOR_MARGIN * found, cautious))


def floor_beneath(measured: Cells, usable: Array, level: Level) -> Array:
    """For each row, the variance that is safe to remove."""
    power, misfits = _fit_laws(measured, usable, level)
    low, middle, high, top = power.T
    is_shaded = _is_shaded(measured, usable, level)
    is_steep = level.texture > STEEP_SLOPE * level.variance
    is_field = is_steep | (_is_field(measured, usable) & ~is_shaded)
    price = np.where(is_shaded, np.inf, UNLIKE_A_SCENE * ~is_field)
    misfit = (misfits + np.where(EXPONENTS < WALK, price[:, None, None], 0)).min(axis=2)

    safe = _safe_floor(FLOOR_SHARES * top[:, None], misfit, is_field, is_steep, level.variance)
    is_bump = low < middle  # and so no slope
    is_gentle = is_shaded & (level.texture < GENTLE_SLOPE * level.variance)
    safe = np.where(is_bump | is_gentle, np.maximum(safe, top), safe)
    return np.asarray(np.where(high > STEEPEST_LAST_STEP * top, 0, safe))
