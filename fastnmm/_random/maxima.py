"""The maximum of many normals: drawn, bounded, and in law."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._inputs import checks
from fastnmm._inputs.covariance import Noise
from fastnmm._random import streams
from fastnmm._random.max_law import MaxDistribution


def gaussian_max(
    n: float,
    sigma: float = 1.0,
    *,
    size: Any = None,
    absolute: bool = False,
    rng: Any = None,
    client: Any = None,
    workers: int | None = None,
    progress: bool = False,
) -> Any:
    """The maximum of n independent N(0, σ²) draws, or of their magnitudes. Every draw is made, in constant memory.

    `size` repeats that on the draws that follow. With `client`, a `distributed.Client`, its cluster does the work.

    >>> from fastnmm import normal
    >>> bool((gaussian_max(1000, size=3, rng=1) == normal((3, 1000), rng=1).max(axis=1)).all())
    True
    """
    draws, noise, shape = checks.count(n, "n", 1), checks.number(sigma, "sigma"), checks.shape(size)
    rows = math.prod(shape)
    peaks = streams.maxima(streams.new_key(rng, rows * draws), rows, draws, bool(absolute), workers, client, progress)
    peaks *= noise
    return peaks.reshape(shape)[()]


def max_bound(n: float, sigma: float = 1.0, *, absolute: bool = False, t: ArrayLike | None = None) -> Any:
    """σ√(2 log n), which bounds the expected maximum of n sub-Gaussian variables, dependent or not.

    Given `t`, it is the bound (log n)/t + tσ²/2, of which that is the minimum. For magnitudes n counts twice.

    >>> round(float(max_bound(1e9)), 4)
    6.4379
    """
    log_n, noise = math.log(checks.count(n, "n", 1) * (2 if absolute else 1)), checks.number(sigma, "sigma")
    if t is None:
        return np.float64(noise * math.sqrt(2 * log_n))
    rate = checks.values(t, "t").astype(np.float64)
    if not rate.all():
        raise ValueError("t must be above 0")
    return log_n / rate + rate * noise * noise / 2


def correlated_max(
    cov: ArrayLike, *, size: Any = None, absolute: bool = False, rng: Any = None, workers: int | None = None
) -> Any:
    """The maximum of a normal vector with mean 0 and covariance `cov`, which may be singular, or of its magnitudes.

    >>> peaks = correlated_max(0.9 + 0.1 * np.eye(50), size=1000, rng=0)
    >>> bool(0 < peaks.mean() < max_bound(50))
    True
    """
    noise, shape = Noise.correlated(cov), checks.shape(size)

    def peaks(white: Any) -> Any:
        draws = noise.shape_like(white)
        return (np.abs(draws) if absolute else draws).max(axis=1)

    rows, n = math.prod(shape), noise.sigma.size
    return streams.reduce_rows(peaks, streams.new_key(rng, rows * n), rows, n, workers).reshape(shape)[()]


def max_distribution(n: float, sigma: float = 1.0, *, absolute: bool = False) -> MaxDistribution:
    """The exact law of `gaussian_max`, at no cost in n, with the methods of a frozen `scipy.stats` distribution.

    >>> law = max_distribution(1e9)
    >>> round(float(law.mean()), 4), round(float(law.isf(0.05)), 4)
    (6.0877, 6.4631)
    """
    return MaxDistribution(float(checks.count(n, "n", 1)), checks.number(sigma, "sigma"), bool(absolute))
