"""The maximum of many independent normals: drawn, bounded, and in law."""

from __future__ import annotations

import math
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine import gpu, tasks
from fastnmm._engine.blocks import task_length
from fastnmm._inputs import checks
from fastnmm._random import streams
from fastnmm._random.max_law import MaxDistribution
from fastnmm._random.streams import Seed, Size
from fastnmm._types import Array, Floats

# A task makes its highest block twice, which costs little only if the task is long. So a long run is cut into just
# enough pieces to share out, until they take so long (about 15 ms) that Ctrl-C and the progress bar would suffer.
PIECES_OF_A_RUN = 64
LONGEST_PIECE = 1 << 26


def _standard_maxima(
    key: Array, runs: int, n: int, absolute: bool, progress: bool, workers: int | None, client: Any, device: gpu.Device
) -> Floats:
    """Return the maximum of each run of n standard normals. A task is some whole runs, or a piece of one."""
    kernels = gpu.kernels_on(device)
    length = max(task_length(runs * n), min(n // PIECES_OF_A_RUN, LONGEST_PIECE), kernels.stream.FEWEST_DRAWS)
    pieces_in_run = -(-n // length)
    runs_in_task = min(max(length // n, 1), kernels.stream.MOST_MAXIMA)
    task_count = -(-runs // runs_in_task) * pieces_in_run  # they may be too many to list
    result = np.full(runs, -math.inf)

    def draw(task: int) -> tuple[int, int, Floats]:
        """Return the task's first run, how many draws it takes from each of its runs, and their maxima."""
        group, pieces_before = divmod(task, pieces_in_run)
        first = group * runs_in_task
        skipped = pieces_before * length
        taken = min(length, n - skipped)
        peaks = np.empty(min(runs_in_task, runs - first))
        kernels.stream.maxima(key, first * n + skipped, taken, absolute, streams.quantile_table(), peaks)
        return first, taken, peaks

    def merge(_: int, drawn: tuple[int, int, Floats]) -> None:
        first, taken, peaks = drawn
        so_far = result[first : first + peaks.size]
        np.maximum(so_far, peaks, out=so_far)
        advance(peaks.size * taken)

    with tasks.progress_bar(runs * n, "draws", progress) as advance:
        tasks.share_out(draw, range(task_count), merge, workers, client, device)
    return result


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

    Parameters
    ----------
    n : int
        How many normals. A whole float, such as 1e9, will do.
    sigma : float, default 1.0
        Their standard deviation. Their mean is 0.
    size : int or tuple of int, optional
        The shape of the result. Each maximum takes the next n draws of the stream. By default there is one.
    absolute : bool, default False
        Whether to take the maximum of the magnitudes.
    rng : int, Generator or None, optional
        Names the stream, as in `normal`.
    client : distributed.Client, optional
        A Dask cluster to do the work.
    workers : int, optional
        The number of threads. By default, every core that the process may use.
    progress : bool, default False
        Whether to show a progress bar.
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

    Notes
    -----
    Every draw is made, and the result is the maximum of `normal` bit for bit. It is quicker because only the random
    words that may win are turned into normals.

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
    result = _standard_maxima(key, runs, n, bool(absolute), progress, workers, client, place)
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


def max_distribution(n: float, sigma: float = 1.0, *, absolute: bool = False) -> MaxDistribution:
    """Give the exact law of the maximum of n independent normals, at no cost in n.

    Parameters
    ----------
    n : float
        How many normals: any real number from 1 up, such as an effective number of tests.
    sigma : float, default 1.0
        Their standard deviation. Their mean is 0.
    absolute : bool, default False
        Whether to take the maximum of the magnitudes.

    Returns
    -------
    MaxDistribution
        The law, with the methods of a frozen `scipy.stats` distribution.

    See Also
    --------
    gaussian_max : Draws the normals, and takes their maximum.

    Notes
    -----
    The distribution function is Φ(x/σ)ⁿ, or (2Φ(x/σ) − 1)ⁿ for magnitudes. The law is accurate to 10⁻¹⁰, relatively,
    for n up to 10¹⁸ and probabilities down to 10⁻³⁰⁰.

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
