"""Stein's unbiased risk estimate for any continuous estimator."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks, labels
from fastnmm._inputs.covariance import Covariance
from fastnmm._inputs.estimators import Estimator
from fastnmm._inputs.public import public
from fastnmm._means.squares import unit_near
from fastnmm._types import Array

MOST_COORDINATES = 1000  # each takes two calls of the estimator
PROBES = 32

# A computed estimator jumps: it rounds, a solver stops an iteration sooner, a grid gains a point. On average, a
# difference over h sigmas each way counts jumps of J sigmas rightly. They disturb it by about J/h, and kinks by about
# h, so the best step is √J, up to a length whose bias of about h²/6 is still slight.
LONGEST_STEP = 0.1
# A value's density at a jump is at most 0.4, so counting jumps adds up to 0.8·J²/h to the variance of its term in SURE.
# That is about 2 to begin with, and may be doubled.
LARGEST_JUMP = math.sqrt(2 * LONGEST_STEP / 0.8)
SMALL_JUMP = LONGEST_STEP**2  # a few of these may go uncounted

# The search for jumps. With few values a segment may well miss a large one, so more segments are tried.
VALUES_SEARCHED = 256
FEWEST_SEGMENTS = 2
MOST_SEGMENTS = 32
SEGMENT_REACH = 2  # sigmas each way
BISECTIONS = 44  # which leave 2⁻⁴² of a sigma, and a few bits to spare
ROUNDINGS_OF_DATA = 16  # more than an estimator's float64 arithmetic is likely to lose


class SureEstimate(NamedTuple):
    """What `sure` returns.

    Attributes
    ----------
    sure : float
        The estimate of the total squared error.
    stderr : float
        Its standard error from random probing: 0 without probes, and NaN with only one.

    Examples
    --------
    >>> float(sure(lambda z: z / 2, [2.0, -2.0], sigma=1).stderr)
    0.0
    """

    sure: np.float64
    stderr: np.float64


@dataclass(frozen=True)
class _Neighbourhood:
    """The estimator around the data, on flat arrays. Its traces are tr ΣJ for the Jacobian J, in units of `unit`²."""

    estimate: Callable[[Array], Array]
    z: Array
    noise: Covariance  # in units of `unit`
    unit: float

    def at(self, offset: Array) -> Array:
        """Return the estimate at an offset from the data."""
        return self.estimate(self.z + self.unit * offset)

    def jump_along(self, direction: Array, ignored: float) -> float:
        """Return a jump on the segment z ± direction, in sigmas, or 0 if none above `ignored` is found.

        The segment is bisected toward the larger change, until only a jump can be left of it.
        """
        low, at_low = -1.0, self.at(-direction)
        high, at_high = 1.0, self.at(direction)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            at_middle = self.at(middle * direction)
            if np.linalg.norm((at_middle - at_low) / self.unit) > np.linalg.norm((at_high - at_middle) / self.unit):
                high, at_high = middle, at_middle
            else:
                low, at_low = middle, at_middle
            change = float(np.abs(at_high - at_low).max()) / self.unit / self.noise.greatest_sigma
            if change <= ignored:
                return 0.0
        return change

    def step(self, name: str, largest_jump: float) -> float:
        """Return the step for differences, in sigmas, or raise if a jump above `largest_jump` is found."""
        rounding = np.finfo(float).eps.item() * max(float(np.abs(self.z).max()) / self.unit, 1)
        generator = np.random.default_rng(0)  # so that whether an estimator is refused does not depend on `rng`
        jump = rounding
        for segment in range(min(max(VALUES_SEARCHED // self.z.size, FEWEST_SEGMENTS), MOST_SEGMENTS)):
            direction = SEGMENT_REACH * self.noise.colour(generator.standard_normal(self.z.size))
            # Small jumps matter only if they are many, and then the first segments show them.
            ignored = jump if segment < FEWEST_SEGMENTS else max(jump, SMALL_JUMP)
            jump = max(jump, self.jump_along(direction, ignored))
            if jump > largest_jump + ROUNDINGS_OF_DATA * rounding:
                raise ValueError(
                    f"{name} jumps by {jump:.2g} sigma, and SURE holds only for continuous estimators; use "
                    "simulate_risk, or if the jumps come from rounding or a solver's tolerance, make that finer"
                )
        return min(math.sqrt(jump), LONGEST_STEP)

    def trace_from_jacobian(self, jacobian: ArrayLike | Callable[..., ArrayLike], shape: tuple[int, ...]) -> float:
        """Return the trace for the Jacobian that the user gave."""
        if callable(jacobian):
            jacobian = jacobian(self.z.reshape(shape).copy())
        matrix = checks.finite_floats(jacobian, "jacobian")
        n = self.z.size
        if matrix.shape in (shape, (n,)):
            return float(np.sum(self.noise.sigma**2 * matrix.ravel()))
        if matrix.shape not in ((n, n), shape * 2):
            raise ValueError(f"jacobian has shape {matrix.shape}, but must be {(n, n)}, or {shape} if diagonal")
        return sum(self.noise.covariance_with(j, column) for j, column in enumerate(matrix.reshape(n, n).T))

    def trace_by_coordinates(self, step: float) -> float:
        """Return the trace from a central difference along each coordinate."""
        trace = 0.0
        for j in np.flatnonzero(self.noise.sigma).tolist():
            least_shift = 4 * np.spacing(abs(self.z[j]))  # a shorter one would be rounded away
            shift = max(step * self.noise.sigma[j] * self.unit, least_shift)
            above = self.z.copy()
            above[j] += shift
            below = self.z.copy()
            below[j] -= shift
            column = (self.estimate(above) - self.estimate(below)) / (above[j] - below[j])
            trace += self.noise.covariance_with(j, column)
        return trace

    def trace_by_probe(self, step: float, generator: np.random.Generator) -> float:
        """Return vᵀJv for random signs v given covariance Σ. That is unbiased, and exact for a diagonal J and Σ."""
        probe = self.noise.colour(generator.choice([-1.0, 1.0], self.z.size))
        change = (self.at(step * probe) - self.at(-step * probe)) / self.unit
        return float(probe @ change / (2 * step))


def _assemble(residuals: Array, noise: Covariance, trace: float, trace_unit: float) -> np.float64:
    """Return ‖residuals‖² − tr Σ + 2 tr ΣJ, in a unit in which no term overflows."""
    unit = unit_near(max(noise.greatest_sigma, np.abs(residuals).max()))
    trace *= (trace_unit / unit) ** 2
    total = float(np.sum((residuals / unit) ** 2) - np.sum((noise.sigma / unit) ** 2) + 2 * trace)
    return np.float64(total * unit * unit)


@public("other", data="z", estimator=labels.estimators, cov=labels.pairwise, jacobian=labels.pairwise)
def sure(
    estimator: Callable[..., ArrayLike],
    z: ArrayLike,
    sigma: ArrayLike | None = None,
    *,
    cov: ArrayLike | None = None,
    jacobian: ArrayLike | Callable[..., ArrayLike] | None = None,
    probes: int | None = None,
    rng: Any = None,
) -> SureEstimate:
    """Estimate the total squared error of any continuous estimator, from the data alone.

    Parameters
    ----------
    estimator : callable
        Takes an array like `z`, and returns one. It is also given ``sigma=`` if it has such a parameter: under `cov`,
        the standard deviations.
    z : array_like
        The data.
    sigma : float or array_like, optional
        The standard deviation of independent noise. Give either this or `cov`.
    cov : array_like, optional
        The covariance matrix of the noise in ``z.ravel()``. It may be singular, or rounded.
    jacobian : array_like or callable, optional
        The estimator's Jacobian at `z`: a matrix, a vector for a diagonal one, or a function of `z` that returns
        either. By default it is found by central differences.
    probes : int, optional
        Take the differences along so many random directions. By default they are taken along each coordinate, or
        along 32 probes if there are over 1,000 coordinates.
    rng : int, Generator or None, optional
        Seeds the probes.

    Returns
    -------
    SureEstimate
        `sure` = ‖f(z) − z‖² − tr Σ + 2 tr ΣJ, for the estimator f with Jacobian J under noise of covariance Σ, and the
        standard error `stderr` that probing adds to it.

    Raises
    ------
    ValueError
        If a search near `z` finds that the estimator jumps by over sigma/2, or sigma/100 with a `jacobian`. SURE
        would then be too noisy, or wrong. The search cannot prove that there is no such jump.

    See Also
    --------
    simulate_risk : The risk of any estimator, given the true means.

    References
    ----------
    .. [1] C. Stein, "Estimation of the mean of a multivariate normal distribution", Annals of Statistics 9, 1981.

    Examples
    --------
    >>> round(float(sure(lambda z: z / 2, [2.0, -2.0], sigma=1).sure), 6)
    2.0
    """
    data = checks.finite_floats(z, "z")
    wrapped = Estimator(estimator)
    generator = checks.generator(rng)
    if (sigma is None) == (cov is None):
        raise ValueError("give exactly one of sigma and cov")
    if probes is not None:
        if jacobian is not None:
            raise ValueError("probes cannot be given with a jacobian, which leaves nothing to probe")
        probes = checks.count(probes, "probes", 1)
    if not data.size:
        raise ValueError("z is empty")

    if cov is None:
        sigmas = np.broadcast_to(checks.parameter(sigma, "sigma", data), data.shape)
        noise = Covariance(sigmas.astype(np.float64).ravel())
    else:
        noise = Covariance.checked(cov, data.size)
    sigma_argument = noise.sigma_argument(data.shape)

    def estimate(values: Array) -> Array:
        result = wrapped.estimate(values.reshape(data.shape).copy(), sigma_argument)
        checks.require_finite(result, f"the result of {wrapped.name}")
        return np.array(result, np.float64).ravel()

    flat = data.ravel()
    fitted = estimate(flat)
    if not noise.greatest_sigma:
        return SureEstimate(_assemble(fitted - flat, noise, 0.0, 0.0), np.float64(0))

    unit = unit_near(noise.greatest_sigma)
    near = _Neighbourhood(estimate, flat, noise.in_units_of(unit), unit)
    step = near.step(wrapped.name, LARGEST_JUMP if jacobian is None else SMALL_JUMP)  # a Jacobian counts no jumps

    if jacobian is not None:
        traces = np.array([near.trace_from_jacobian(jacobian, data.shape)])
    elif probes is None and data.size <= MOST_COORDINATES:
        traces = np.array([near.trace_by_coordinates(step)])
    else:
        traces = np.array([near.trace_by_probe(step, generator) for _ in range(probes or PROBES)])
    if traces.size > 1:
        stderr = 2 * float(traces.std(ddof=1)) / math.sqrt(traces.size) * unit * unit
    else:
        stderr = math.nan if probes == 1 else 0.0
    return SureEstimate(_assemble(fitted - flat, noise, float(traces.mean()), unit), np.float64(stderr))
