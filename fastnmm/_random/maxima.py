"""The maximum of many independent normals: drawn, bounded, and in law."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import scipy
from numpy.typing import ArrayLike

from fastnmm._engine import gpu, tasks
from fastnmm._engine.blocks import task_length
from fastnmm._inputs import checks
from fastnmm._means.squares import unit_near
from fastnmm._random import streams
from fastnmm._random.streams import Seed, Size, with_shared_parameters
from fastnmm._types import Floats

Values = np.float64 | Floats

# A task makes its highest block twice, which costs little only if the task is long. So a long run is cut into just
# enough pieces to share out, until they take so long (about 15 ms) that Ctrl-C and the progress bar would suffer.
PIECES_OF_A_RUN = 64
LONGEST_PIECE = 1 << 26

# Below these, 1 − (1 − p)ⁿ is np, and log(1 − p) is −p, to every digit.
LOG_NEGLIGIBLE = -500
NEGLIGIBLE = 1e-20
SMALLEST_NORMAL = float(np.finfo(np.float64).smallest_normal)

# −log(−log cdf) is a Gumbel variable for every n, over which the trapezoid rule converges geometrically. Steps of 1/16
# give every digit, and less than 10⁻²¹ of the probability lies outside this range.
GUMBEL_NODES = np.linspace(-5, 50, 881)

_quietly = np.errstate(all="ignore")  # the ends of the support are infinities, and both sides of a `where` are computed


# fmt: off
@overload
def gaussian_max(
    n: float, sigma: float = ..., *, size: None = None, absolute: bool = ..., rng: Seed = ..., client: Any = ...,
    workers: int | None = ..., device: str | None = ..., progress: bool = ...,
) -> np.float64: ...
@overload
def gaussian_max(
    n: float, sigma: float = ..., *, size: Size, absolute: bool = ..., rng: Seed = ..., client: Any = ...,
    workers: int | None = ..., device: str | None = ..., progress: bool = ...,
) -> Floats: ...
# fmt: on
@with_shared_parameters
def gaussian_max(
    n: float,
    sigma: float = 1.0,
    *,
    size: Size | None = None,
    absolute: bool = False,
    rng: Seed = None,
    client: Any = None,
    workers: int | None = None,
    progress: bool = False,
    device: str | None = None,
) -> np.float64 | Floats:
    """Draw the maximum of n independent normals, in constant memory.

    Each takes the next n draws of the stream, and equals the maximum of `normal` bit for bit.

    Parameters
    ----------
    n : int
        How many normals. A whole float, such as 1e9, will do.
    sigma : float, default 1.0
        Their standard deviation. Their mean is 0.
    {size, absolute, rng, client, workers, progress}
    device : str, optional
        "cpu", "cuda", or a numbered GPU such as "cuda:1". The maxima are the same on each. By default, the CPU.

    Returns
    -------
    float or ndarray
        The maxima.

    See Also
    --------
    max_distribution : Their exact law, which can be sampled at no cost in n.
    correlated_max : The same for dependent normals.

    Examples
    --------
    >>> from fastnmm import normal
    >>> np.array_equal(gaussian_max(1000, size=3, rng=1), normal((3, 1000), rng=1).max(axis=1))
    True
    """
    n = checks.count(n, "n", 1)
    sigma = checks.number(sigma, "sigma")
    shape = checks.shape(size)
    runs = math.prod(shape)
    place = gpu.chosen(device)
    key = streams.new_key(rng, runs * n)

    # A task is some whole runs of n draws, or a piece of one.
    stream = gpu.kernels_on(place).stream
    length = max(task_length(runs * n), min(n // PIECES_OF_A_RUN, LONGEST_PIECE), stream.FEWEST_DRAWS)
    pieces_in_run = -(-n // length)
    runs_in_task = min(max(length // n, 1), stream.MOST_MAXIMA)
    task_count = -(-runs // runs_in_task) * pieces_in_run  # they may be too many to list
    result = np.full(runs, -math.inf)

    def draw(task: int) -> tuple[int, int, Floats]:
        """Return the task's first run, how many draws it takes from each of its runs, and their maxima."""
        group, pieces_before = divmod(task, pieces_in_run)
        first = group * runs_in_task
        skipped = pieces_before * length
        taken = min(length, n - skipped)
        peaks = np.empty(min(runs_in_task, runs - first))
        stream.maxima(key, first * n + skipped, taken, bool(absolute), streams.quantile_table(), peaks)
        return first, taken, peaks

    def merge(_: int, drawn: tuple[int, int, Floats]) -> None:
        first, taken, peaks = drawn
        so_far = result[first : first + peaks.size]
        np.maximum(so_far, peaks, out=so_far)
        advance(peaks.size * taken)

    with tasks.progress_bar(runs * n, "draws", progress) as advance:
        tasks.share_out(draw, range(task_count), merge, workers, client, place)
    result *= sigma
    return result.reshape(shape)[()]


@overload
def max_bound(n: float, sigma: float = ..., *, absolute: bool = ..., t: float | None = None) -> np.float64: ...
@overload
def max_bound(n: float, sigma: float = ..., *, absolute: bool = ..., t: ArrayLike) -> Floats: ...
def max_bound(
    n: float, sigma: float = 1.0, *, absolute: bool = False, t: ArrayLike | None = None
) -> np.float64 | Floats:
    """Bound the expected maximum of n sub-Gaussian variables, dependent or not.

    Parameters
    ----------
    n : int
        How many variables.
    sigma : float, default 1.0
        Their sub-Gaussian parameter: for normals, the greatest standard deviation.
    absolute : bool, default False
        Whether to bound the maximum of the magnitudes, for which n counts twice.
    t : float or array_like, optional
        Where to take the moment generating function, above 0. By default, where the bound is least.

    Returns
    -------
    float or ndarray
        The bound, with the shape of `t`.

    See Also
    --------
    max_distribution : The exact law for independent normals.

    Notes
    -----
    By Jensen's inequality, the expected maximum is at most (log n)/t + tσ²/2. The least of these is σ√(2 log n).

    Examples
    --------
    >>> round(float(max_bound(1e9)), 4)
    6.4379
    """
    n = checks.count(n, "n", 1)
    sigma = checks.number(sigma, "sigma")
    log_n = math.log(2 * n if absolute else n)
    if t is None:
        return np.float64(sigma * math.sqrt(2 * log_n))

    t = checks.values(t, "t").astype(np.float64)
    if not t.all():
        raise ValueError("t must be above 0")
    bounds: Floats = log_n / t + t * sigma * sigma / 2
    return bounds


def _floats(values: ArrayLike, name: str) -> Floats:
    return checks.in_memory(values, name).astype(np.float64)


@dataclass(frozen=True)
class MaxDistribution:
    """The law of the maximum of n independent normals, as `max_distribution` returns it.

    It works like a frozen `scipy.stats` distribution, so an argument that is out of range gives NaN. Its attributes
    `n`, `sigma` and `absolute` are that function's arguments. It uses logarithms, so that both tails keep their digits.

    Examples
    --------
    >>> from fastnmm import max_distribution
    >>> law = max_distribution(100)
    >>> law
    MaxDistribution(n=100.0, sigma=1.0, absolute=False)
    >>> np.round([law.mean(), law.std(), law.sf(2.5), law.isf(0.05)], 4)
    array([2.5076, 0.4294, 0.4636, 3.2834])
    """

    n: float
    sigma: float = 1.0
    absolute: bool = False

    def _standardised(self, x: ArrayLike) -> Floats:
        values = _floats(x, "x")
        return np.where((values == 0) & (self.sigma == 0), math.inf, values / self.sigma)

    def _log_tail(self, u: Floats) -> Floats:
        """Return the log probability that one standard normal, or its magnitude, exceeds u."""
        return np.asarray(scipy.special.log_ndtr(-u) + math.log(1 + self.absolute))

    def _log_cdf(self, u: Floats, n: float) -> Floats:
        special = scipy.special
        log_cdf_of_one = np.log(special.erf(np.maximum(u, 0) / math.sqrt(2))) if self.absolute else special.log_ndtr(u)
        log_tail = self._log_tail(u)
        upper = np.where(log_tail < LOG_NEGLIGIBLE, -np.exp(log_tail + math.log(n)), n * np.log1p(-np.exp(log_tail)))
        return np.where(u < 1, n * log_cdf_of_one, upper)

    def _log_standard_pdf(self, x: ArrayLike) -> Floats:
        if not self.sigma:
            raise ValueError("with sigma=0 the maximum is always 0, and has no density")
        u = self._standardised(x)
        others_are_lower = self._log_cdf(u, self.n - 1) if self.n > 1 else 0
        log_pdf = others_are_lower - u * u / 2 + math.log(self.n / math.sqrt(2 * math.pi) * (1 + self.absolute))
        return np.where(self.absolute & (u < 0), -math.inf, log_pdf)

    def _quantile(self, log_cdf: Floats) -> Floats:
        log_cdf_of_one = log_cdf / self.n
        if self.absolute:
            lower = math.sqrt(2) * scipy.special.erfinv(np.exp(log_cdf_of_one))
        else:
            lower = scipy.special.ndtri_exp(log_cdf_of_one)
        log_tail = np.where(
            log_cdf_of_one > -NEGLIGIBLE, np.log(-log_cdf) - math.log(self.n), np.log(-np.expm1(log_cdf_of_one))
        )
        upper = -scipy.special.ndtri_exp(log_tail - math.log(1 + self.absolute))
        u = np.where(log_cdf_of_one < -1, lower, upper)
        return self.sigma * u if self.sigma else np.where(np.isnan(u), u, 0)

    @_quietly
    def _moments(self) -> Floats:
        """Return the mean, the variance and the standard deviation. They are summed in a unit near sigma."""
        unit = unit_near(self.sigma)
        law = MaxDistribution(self.n, self.sigma / unit, self.absolute)
        x = law._quantile(-np.exp(-GUMBEL_NODES))
        weights = np.exp(-GUMBEL_NODES - np.exp(-GUMBEL_NODES))
        mean = float(np.average(x, weights=weights))
        variance = float(np.average((x - mean) ** 2, weights=weights))
        return np.array([mean * unit, variance * unit * unit, math.sqrt(variance) * unit])

    @_quietly
    def pdf(self, x: ArrayLike) -> Values:
        """Return the density at each value `x` of the maximum."""
        log_standard_pdf = self._log_standard_pdf(x)
        standard_pdf = np.exp(log_standard_pdf)
        rescued = np.exp(log_standard_pdf - math.log(self.sigma))  # a tiny sigma can make up for an underflow
        return np.where(standard_pdf < SMALLEST_NORMAL, rescued, standard_pdf / self.sigma)[()]

    @_quietly
    def logpdf(self, x: ArrayLike) -> Values:
        """Return the logarithm of `pdf`."""
        return self._log_standard_pdf(x) - math.log(self.sigma)

    @_quietly
    def cdf(self, x: ArrayLike) -> Values:
        """Return the probability that the maximum is at most `x`."""
        return np.exp(self.logcdf(x))

    @_quietly
    def logcdf(self, x: ArrayLike) -> Values:
        """Return the logarithm of `cdf`."""
        return self._log_cdf(self._standardised(x), self.n)[()]

    @_quietly
    def sf(self, x: ArrayLike) -> Values:
        """Return the probability that the maximum exceeds `x`."""
        return -np.expm1(self.logcdf(x))

    @_quietly
    def logsf(self, x: ArrayLike) -> Values:
        """Return the logarithm of `sf`."""
        u = self._standardised(x)
        log_cdf = self._log_cdf(u, self.n)
        log_sf = np.where(log_cdf < -1, np.log1p(-np.exp(log_cdf)), np.log(-np.expm1(log_cdf)))
        log_union_bound = self._log_tail(u) + math.log(self.n)
        return np.where(log_union_bound < LOG_NEGLIGIBLE, log_union_bound, log_sf)[()]

    @_quietly
    def ppf(self, q: ArrayLike) -> Values:
        """Return the value that the maximum stays below with probability `q`."""
        return self._quantile(np.log(_floats(q, "q")))[()]

    @_quietly
    def isf(self, q: ArrayLike) -> Values:
        """Return the value that the maximum exceeds with probability `q`, such as a critical value."""
        return self._quantile(np.log1p(-_floats(q, "q")))[()]

    def interval(self, confidence: ArrayLike = 0.95) -> tuple[Values, Values]:
        """Return the ends of the interval that holds this probability, and leaves the same on each side."""
        inside = _floats(confidence, "confidence")
        if ((inside < 0) | (inside > 1)).any():  # as in SciPy, this one is an error: 95 is an easy slip for 0.95
            raise ValueError(f"confidence must be from 0 to 1, not {confidence!r}")
        return self.ppf((1 - inside) / 2), self.isf((1 - inside) / 2)

    @_quietly
    def rvs(self, size: Size | None = None, random_state: Seed = None, *, rng: Seed = None) -> Values:
        """Return draws of the shape `size`, at no cost in n. `random_state` is SciPy's older name for `rng`."""
        generator = checks.generator(random_state if rng is None else rng)
        return self._quantile(-generator.standard_exponential(checks.shape(size)))[()]

    def median(self) -> np.float64:
        """Return the value that the maximum exceeds half the time."""
        return np.float64(self.ppf(0.5))

    def mean(self) -> np.float64:
        """Return the expected maximum."""
        return np.float64(self._moments()[0])

    def var(self) -> np.float64:
        """Return the variance of the maximum."""
        return np.float64(self._moments()[1])

    def std(self) -> np.float64:
        """Return the standard deviation of the maximum."""
        return np.float64(self._moments()[2])


@with_shared_parameters
def max_distribution(n: float, sigma: float = 1.0, *, absolute: bool = False) -> MaxDistribution:
    """Give the exact law of the maximum of n independent normals, at no cost in n.

    Parameters
    ----------
    n : float
        How many normals: any real number from 1 up, such as an effective number of tests.
    sigma : float, default 1.0
        Their standard deviation. Their mean is 0.
    {absolute}

    Returns
    -------
    MaxDistribution
        The law Φ(x/σ)ⁿ, or (2Φ(x/σ) − 1)ⁿ for magnitudes, with the methods of a frozen `scipy.stats` distribution.

    See Also
    --------
    gaussian_max : Draws the normals, and takes their maximum.

    Examples
    --------
    >>> law = max_distribution(1e9)
    >>> round(float(law.mean()), 4), round(float(law.isf(0.05)), 4)
    (6.0877, 6.4631)
    """
    count = checks.number(n, "n", signed=True)
    if count < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    return MaxDistribution(count, checks.number(sigma, "sigma"), bool(absolute))
