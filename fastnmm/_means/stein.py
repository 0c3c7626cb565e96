"""Stein's unbiased risk estimate for any continuous estimator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.blocks import Array
from fastnmm._inputs import checks, labels
from fastnmm._inputs.covariance import Noise
from fastnmm._inputs.estimators import Estimator
from fastnmm._inputs.units import unit_near

MOST_COORDINATES = 1000  # each takes two calls of the estimator
PROBES = 32

# The step of a difference, in sigmas, is this many times the root of the rounding error: far above that error, and far
# below the noise.
STEP_OVER_ROOT_OF_ROUNDING = 30
LONGEST_STEP = 0.1

# The search for jumps. With few values a segment may well miss a jump, so more segments are tried.
VALUES_SEARCHED = 256
FEWEST_SEGMENTS = 2
MOST_SEGMENTS = 32
SEGMENT_REACH = 2  # sigmas each way
BISECTIONS = 44  # which leave 2⁻⁴² of a sigma, and a few bits to spare
LEAST_JUMP = 1e-4  # sigmas
ROUNDINGS_IN_JUMP = 16  # more than an estimator's own arithmetic is likely to lose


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
    noise: Noise  # in units of `unit`
    unit: float
    rounding: float  # the error of one value of an estimate, in units of `unit`

    def at(self, offset: Array) -> Array:
        return self.estimate(self.z + self.unit * offset)

    @property
    def step(self) -> float:
        return min(STEP_OVER_ROOT_OF_ROUNDING * math.sqrt(self.rounding / self.noise.greatest_sigma), LONGEST_STEP)

    def jumps_along(self, direction: Array) -> bool:
        """Bisect the segment z ± direction toward the larger change. A continuous function's change then vanishes."""
        negligible = LEAST_JUMP * self.noise.greatest_sigma + ROUNDINGS_IN_JUMP * self.rounding * math.sqrt(self.z.size)
        low, at_low = -1.0, self.at(-direction)
        high, at_high = 1.0, self.at(direction)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            at_middle = self.at(middle * direction)
            lower_change = np.linalg.norm((at_middle - at_low) / self.unit)
            upper_change = np.linalg.norm((at_high - at_middle) / self.unit)
            if max(lower_change, upper_change) <= negligible:
                return False
            if lower_change > upper_change:
                high, at_high = middle, at_middle
            else:
                low, at_low = middle, at_middle
        return True

    def jumps(self) -> bool:
        generator = np.random.default_rng(0)  # so that whether an estimator is refused does not depend on `rng`
        segments = min(max(VALUES_SEARCHED // self.z.size, FEWEST_SEGMENTS), MOST_SEGMENTS)
        return any(
            self.jumps_along(SEGMENT_REACH * self.noise.colour(generator.standard_normal(self.z.size)))
            for _ in range(segments)
        )

    def trace_from_jacobian(self, jacobian: Any, shape: tuple[int, ...]) -> float:
        if callable(jacobian):
            jacobian = jacobian(self.z.reshape(shape).copy())
        matrix = checks.finite_floats(jacobian, "jacobian")
        n = self.z.size
        if matrix.shape in (shape, (n,)):
            return float(np.sum(self.noise.sigma**2 * matrix.ravel()))
        if matrix.shape not in ((n, n), shape * 2):
            raise ValueError(f"jacobian has shape {matrix.shape}, but must be {(n, n)}, or {shape} if diagonal")
        return sum(self.noise.covariance_with(j, column) for j, column in enumerate(matrix.reshape(n, n).T))

    def trace_by_coordinates(self) -> float:
        trace = 0.0
        for j in np.flatnonzero(self.noise.sigma).tolist():
            least_step = 4 * np.spacing(abs(self.z[j]))  # a shorter one would be rounded away
            step = max(self.step * self.noise.sigma[j] * self.unit, least_step)
            above = self.z.copy()
            above[j] += step
            below = self.z.copy()
            below[j] -= step
            column = (self.estimate(above) - self.estimate(below)) / (above[j] - below[j])
            trace += self.noise.covariance_with(j, column)
        return trace

    def trace_by_probe(self, generator: np.random.Generator) -> float:
        """vᵀJv has expectation tr ΣJ if v has covariance Σ. Random signs make it exact for a diagonal J and Σ."""
        probe = self.noise.colour(generator.choice([-1.0, 1.0], self.z.size))
        change = (self.at(self.step * probe) - self.at(-self.step * probe)) / self.unit
        return float(probe @ change / (2 * self.step))

    def traces(self, probes: int | None, generator: np.random.Generator) -> Array:
        """One exact trace, or one for each probe."""
        if probes is None and self.z.size <= MOST_COORDINATES:
            return np.array([self.trace_by_coordinates()])
        return np.array([self.trace_by_probe(generator) for _ in range(probes or PROBES)])


def _assemble(residuals: Array, noise: Noise, trace: float, trace_unit: float) -> np.float64:
    """‖residuals‖² − tr Σ + 2 tr ΣJ, in a unit in which no term overflows."""
    unit = unit_near(max(noise.greatest_sigma, np.abs(residuals).max()))
    trace *= (trace_unit / unit) ** 2
    total = float(np.sum((residuals / unit) ** 2) - np.sum((noise.sigma / unit) ** 2) + 2 * trace)
    return np.float64(total * unit * unit)


@labels.labelled("other", data="z", estimator=labels.estimators, cov=labels.pairwise, jacobian=labels.pairwise)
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
        The estimate `sure`, and the standard error `stderr` that probing adds to it.

    Raises
    ------
    ValueError
        If a search near `z` finds that the estimator jumps, since SURE is then badly wrong. The search cannot prove
        that there is no jump.

    See Also
    --------
    simulate_risk : The risk of any estimator, given the true means.

    Notes
    -----
    For an estimator f with Jacobian J, under noise of covariance Σ, SURE is ‖f(z) − z‖² − tr Σ + 2 tr ΣJ.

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
        noise = Noise.independent(checks.parameter(sigma, "sigma", data), data.shape)
    else:
        noise = Noise.correlated(cov, data.size)
    sigma_argument = noise.sigma_argument(data.shape)

    def estimate(values: Array, dtype: type | None = np.float64) -> Array:
        result = wrapped.estimate(values.reshape(data.shape).copy(), sigma_argument)
        checks.require_finite(result, f"the result of {wrapped.name}")
        return np.array(result, dtype).ravel()

    flat = data.ravel()
    fitted = estimate(flat, dtype=None)
    if not noise.greatest_sigma:
        return SureEstimate(_assemble(fitted - flat, noise, 0.0, 0.0), np.float64(0))

    unit = unit_near(noise.greatest_sigma)
    precision = float(np.finfo(fitted.dtype if fitted.dtype.kind == "f" else np.float64).eps)
    rounding = precision * (max(float(np.abs(flat).max()), noise.greatest_sigma) / unit)
    near = _Neighbourhood(estimate, flat, noise.in_units_of(unit), unit, rounding)
    if near.jumps():
        raise ValueError(f"{wrapped.name} jumps, and SURE holds only for continuous estimators; use simulate_risk")

    if jacobian is None:
        traces = near.traces(probes, generator)
    else:
        traces = np.array([near.trace_from_jacobian(jacobian, data.shape)])
    if traces.size > 1:
        stderr = 2 * float(traces.std(ddof=1)) / math.sqrt(traces.size) * unit * unit
    else:
        stderr = math.nan if probes == 1 else 0.0
    return SureEstimate(_assemble(fitted - flat, noise, float(traces.mean()), unit), np.float64(stderr))
