"""The maximum of many normals: drawn, and bounded."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._engine import checks, streams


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
