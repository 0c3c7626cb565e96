"""Stein's unbiased risk estimate for any continuous estimator."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.blocks import Array
from fastnmm._inputs import checks
from fastnmm._inputs.covariance import Noise
from fastnmm._random.estimators import Estimator

MOST_COORDINATES = 1000
PROBES = 32
Function = Callable[[Array], Array]


class SureEstimate(NamedTuple):
    sure: np.float64
    stderr: np.float64


def _jumps(f: Function, z: Array, noise: Noise, rounding: float) -> bool:
    """Bisect segments of noise length toward the larger change. A continuous function's change then vanishes."""
    generator, negligible = np.random.default_rng(0), 1e-4 * noise.scale + 16 * rounding * math.sqrt(z.size)
    for _ in range(max(2, min(32, 256 // z.size))):  # with few values, a segment may well miss the jump
        step = 2 * noise.shape_like(generator.standard_normal(z.size))
        low, high = -1.0, 1.0
        at_low, at_high = f(z - step), f(z + step)
        for _ in range(44):
            middle = (low + high) / 2
            at_middle = f(z + middle * step)
            first, second = np.linalg.norm(at_middle - at_low), np.linalg.norm(at_high - at_middle)
            if max(first, second) <= negligible:
                break
            low, at_low, high, at_high = (
                (low, at_low, middle, at_middle) if first > second else (middle, at_middle, high, at_high)
            )
        else:
            return True
    return False


def _trace_from_jacobian(jacobian: Any, z: Array, noise: Noise) -> float:
    matrix = checks.finite_floats(jacobian(z.copy()) if callable(jacobian) else jacobian, "jacobian")
    if matrix.shape in (z.shape, (z.size,)):
        return float(np.sum(noise.sigma**2 * matrix.ravel()))
    if matrix.shape not in ((z.size, z.size), z.shape * 2):
        raise ValueError(f"jacobian has shape {matrix.shape}, but must be {(z.size, z.size)}, or {z.shape} if diagonal")
    return sum(noise.covariance_with(j, column) for j, column in enumerate(matrix.reshape(z.size, z.size).T))


def _trace_by_coordinates(f: Function, z: Array, noise: Noise, step: float) -> float:
    trace = 0.0
    for j in np.flatnonzero(noise.sigma).tolist():
        up, down, h = z.copy(), z.copy(), max(step * noise.sigma[j], 4 * np.spacing(abs(z[j])))
        up[j], down[j] = z[j] + h, z[j] - h
        trace += noise.covariance_with(j, (f(up) - f(down)) / (up[j] - down[j]))
    return trace


def _traces_by_probes(
    f: Function, z: Array, noise: Noise, step: float, probes: int, generator: np.random.Generator
) -> Array:
    """vᵀJv has expectation tr ΣJ if v has covariance Σ. Random signs make it exact for a diagonal J and Σ."""
    directions = (noise.shape_like(generator.choice([-1.0, 1.0], z.size)) for _ in range(probes))
    return np.array([v @ (f(z + step * v) - f(z - step * v)) / (2 * step) for v in directions])


def sure(
    estimator: Callable[..., Any],
    z: ArrayLike,
    sigma: ArrayLike | None = None,
    *,
    cov: ArrayLike | None = None,
    jacobian: Any = None,
    probes: int | None = None,
    rng: Any = None,
) -> SureEstimate:
    """SURE for `estimator(z)`, under independent noise of standard deviation `sigma` or noise of covariance `cov`.

    The estimator is also given `sigma=` if it has such a parameter: under `cov`, the roots of its diagonal. It must be
    continuous, and is refused if a search near `z` finds a jump.

    `jacobian` is the estimator's: a matrix, a vector for a diagonal one, or a function of z that returns either.
    Without it, differences are taken along each coordinate, or along random probes if `probes` is given or there are
    over 1,000 coordinates. The standard error is that of the probing, and otherwise 0.

    >>> round(float(sure(lambda z: z / 2, [2.0, -2.0], sigma=1).sure), 6)
    2.0
    """
    data, wrapped, generator = checks.finite_floats(z, "z"), Estimator(estimator), checks.generator(rng)
    if (sigma is None) == (cov is None):
        raise ValueError("give exactly one of sigma and cov")
    if jacobian is not None and probes is not None:
        raise ValueError("probes cannot be given with a jacobian, which leaves nothing to probe")
    if not data.size:
        raise ValueError("z is empty")
    noise = (
        Noise.independent(checks.parameter(sigma, "sigma", data), data.shape)
        if cov is None
        else Noise.correlated(cov, data.size)
    )
    told = float(noise.scale) if (noise.sigma == noise.scale).all() else noise.sigma.reshape(data.shape)

    def estimate(flat: Array) -> Array:
        result = wrapped(flat.reshape(data.shape).copy(), told)
        checks.require_finite(result, f"the result of {wrapped.name}")
        return result.flatten()

    def f(flat: Array) -> Array:
        return estimate(flat).astype(float, copy=False)

    flat = data.ravel()
    fitted, traces = estimate(flat), np.zeros(1)
    if noise.scale:
        epsilon = np.finfo(fitted.dtype if fitted.dtype.kind == "f" else float).eps
        rounding = float(epsilon) * max(float(np.abs(flat).max()), noise.scale)
        step = min(30 * math.sqrt(rounding / noise.scale), 0.1)  # in sigmas: far above rounding, far below the noise
        if _jumps(f, flat, noise, rounding):
            raise ValueError(f"{wrapped.name} jumps, and SURE holds only for continuous estimators; use simulate_risk")
        if jacobian is not None:
            traces[0] = _trace_from_jacobian(jacobian, data, noise)
        elif probes is None and flat.size <= MOST_COORDINATES:
            traces[0] = _trace_by_coordinates(f, flat, noise, step)
        else:
            traces = _traces_by_probes(
                f, flat, noise, step, checks.count(PROBES if probes is None else probes, "probes", 1), generator
            )
    stderr = 2 * traces.std(ddof=1) / math.sqrt(traces.size) if traces.size > 1 else math.nan if probes == 1 else 0.0
    return SureEstimate(np.sum((fitted - flat) ** 2) - np.sum(noise.sigma**2) + 2 * traces.mean(), np.float64(stderr))
