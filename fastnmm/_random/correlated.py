"""The maximum of dependent normals."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, overload

import numpy as np
import scipy
from numpy.typing import ArrayLike

from fastnmm._engine import blas, gpu, tasks
from fastnmm._inputs import checks, labels
from fastnmm._inputs.covariance import Covariance
from fastnmm._inputs.public import public
from fastnmm._random import streams
from fastnmm._random.roots import Circulant
from fastnmm._random.stationary import root_of
from fastnmm._random.streams import Seed, Size, in_pieces, with_shared_parameters
from fastnmm._types import Array, Floats

# Long draws are still made several at a time, as far as MOST_VALUES allows.
DENSE_BATCH = 32  # a dense factor is read once for each batch, so with fewer, memory would set the pace
FFT_BATCH = 8  # which share the FFT's set-up and the lanes of its vectors
MOST_VALUES = 1 << 21
EMBEDDED_BATCH = 12  # which share the Python too. Only an embedding's bits let its batch follow the limit of memory.
# Half of that limit, which leaves the other half for the transforms.
FIELDS_A_THREAD = 10
SHARED_VALUES = 3 << 20


class _Sampler(NamedTuple):
    """A way to turn each row of white noise into a draw of the vector."""

    normals: int  # in a row
    batch: int  # rows at a time
    pieces: Callable[[Array], Iterable[Array]]  # which have a row for each draw, and between them all of its elements
    scale: float = 1.0  # by which the draws are still to be multiplied
    uses_blas: bool = True


def _rows_at_once(device: gpu.Device, *widths: int) -> int:
    return int(max(gpu.kernels_on(device).stream.DRAWN_AT_ONCE // max(widths), 1))


def _on_device(part: Any, device: gpu.Device) -> Any:
    """Move the arrays of a root, or of a part of one, to a device."""
    if isinstance(part, list):
        return [_on_device(each, device) for each in part]
    if hasattr(part, "colour"):
        vars(part).update({name: _on_device(value, device) for name, value in vars(part).items()})
    return gpu.to_device(part, device) if isinstance(part, np.ndarray) else part


def _from_autocov(autocov: ArrayLike, device: gpu.Device, threads: int) -> _Sampler:
    root, sigma = root_of(autocov)
    root = _on_device(root, device)
    points = math.prod(root.shape)
    width = max(root.normals, points)
    uses_blas = type(root) is not Circulant
    within_limit = (FIELDS_A_THREAD * points + SHARED_VALUES // threads) // width
    rows = FFT_BATCH if uses_blas else min(EMBEDDED_BATCH, within_limit)
    batch = max(_rows_at_once(device, width), min(rows, MOST_VALUES // width))
    return _Sampler(root.normals, batch, lambda white: [root.colour(white)], sigma, uses_blas=uses_blas)


def _dense_pieces(factor: Array, white: Array, device: gpu.Device) -> Iterator[Array]:
    step = _rows_at_once(device, *white.shape) if factor.dtype != white.dtype else _rows_at_once(device, len(white))
    for start in range(0, len(factor), step):
        yield blas.product(white, gpu.widened(factor[start : start + step]).T)


def _operator_pieces(factor: Any, white: Array) -> list[Array]:
    """Apply the operator to one vector at a time: `matmat` would pass columns to a `matvec` written for 1-D arrays."""
    draws = np.empty((len(white), factor.shape[0]))
    for row, normals in enumerate(white):
        draws[row] = checks.finite_floats(factor.matvec(normals), "the result of factor")
    return [draws]


def _from_factor(factor: Any, device: gpu.Device) -> _Sampler:
    is_operator = isinstance(factor, scipy.sparse.linalg.LinearOperator)
    if is_operator or scipy.sparse.issparse(factor):
        gpu.require_cpu(device, "on a GPU, factor must be a dense array", TypeError)
    else:
        factor = checks.in_memory(factor, "factor")
    if len(factor.shape) != 2 or not all(factor.shape):
        raise ValueError(f"factor must be an n × k matrix that is not empty, not of shape {factor.shape}")
    n, k = factor.shape
    batch = _rows_at_once(device, n, k)

    if is_operator:
        return _Sampler(k, batch, lambda white: _operator_pieces(factor, white))
    if scipy.sparse.issparse(factor):
        checks.numeric_dtype(factor.dtype, "factor")
        if factor.format not in ("csr", "csc", "coo"):
            factor = factor.tocsr()
        if checks.first_not_finite(factor.data):
            raise ValueError("factor has a NaN or an infinity")
        factor = factor.astype(np.float64, copy=False)
        return _Sampler(k, batch, lambda white: [(factor @ white.T).T])

    checks.require_finite(factor, "factor")
    factor = gpu.to_device(factor, device)
    batch = max(batch, min(DENSE_BATCH, MOST_VALUES // k))
    return _Sampler(k, batch, lambda white: _dense_pieces(factor, white, device))


def _batches(sampler: _Sampler, count: int, threads: int) -> list[range]:
    """Cut the draws into batches. A product's bits depend on the cuts, but an FFT's can be shared out evenly."""
    if sampler.uses_blas or not 2 < sampler.batch < count:
        return [range(first, min(first + sampler.batch, count)) for first in range(0, count, sampler.batch)]
    pairs = in_pieces(range(0, count, 2), sampler.batch // 2, threads)  # the FFT transforms two rows at once
    return [range(each.start, min(each.stop, count)) for each in pairs]


# fmt: off
@overload
def correlated_max(
    cov: ArrayLike | None = ..., *, factor: Any = ..., autocov: ArrayLike | None = ..., size: None = None,
    absolute: bool = ..., rng: Seed = ..., client: Any = ..., workers: int | None = ...,
    device: str | None = ..., progress: bool = ...,
) -> np.float64: ...
@overload
def correlated_max(
    cov: ArrayLike | None = ..., *, factor: Any = ..., autocov: ArrayLike | None = ..., size: Size,
    absolute: bool = ..., rng: Seed = ..., client: Any = ..., workers: int | None = ...,
    device: str | None = ..., progress: bool = ...,
) -> Floats: ...
# fmt: on
@public("other", cov=labels.pairwise, factor=labels.unmatched, autocov=labels.in_order)
@with_shared_parameters
def correlated_max(
    cov: ArrayLike | None = None,
    *,
    factor: Any = None,
    autocov: ArrayLike | None = None,
    size: Size | None = None,
    absolute: bool = False,
    rng: Seed = None,
    client: Any = None,
    workers: int | None = None,
    progress: bool = False,
    device: str | None = None,
) -> np.float64 | Floats:
    """Draw the maximum of a normal vector or field with mean 0 and any covariance.

    Give exactly one of `cov`, `factor` and `autocov`. The last two serve millions of variables.

    Parameters
    ----------
    cov : array_like, optional
        The n × n covariance matrix. It may be singular, or rounded.
    factor : array_like, sparse matrix or LinearOperator, optional
        An n × k matrix A, for the covariance AAᵀ.
    autocov : array_like, optional
        The covariance of a stationary series at lags 0 to n − 1. In two or three dimensions, ``autocov[i, j]`` is a
        field's at the lags (±i, ±j). The series or field has the shape of `autocov`.
    {size, absolute, rng, client}
    workers : int, optional
        The number of threads, or -1 for all. By default every core is used, except that a `LinearOperator`, being your
        code, stays on the calling thread.
    {progress}
    device : str, optional
        "cpu", "cuda", or a numbered GPU such as "cuda:1". By default it is that of the covariance. A sparse
        `factor` or a `LinearOperator` needs the CPU.

    Returns
    -------
    float or ndarray
        The maxima.

    See Also
    --------
    gaussian_max : The same for independent normals.
    max_bound : A bound on the mean under any covariance.

    Notes
    -----
    `autocov` is embedded in a circulant covariance, which the FFT samples. A part that reaches the far lags may be
    sampled separately. The correlations are reproduced to 10⁻⁴ or better, unless they were rounded.

    References
    ----------
    .. [1] A. Wood and G. Chan, "Simulation of stationary Gaussian processes in [0, 1]ᵈ", Journal of Computational and
       Graphical Statistics 3, 1994.

    Examples
    --------
    The 5% critical value for the greatest of 1,000 z-scores whose neighbours have a correlation of 0.99:

    >>> peaks = correlated_max(autocov=0.99 ** np.arange(1000), absolute=True, size=5000, rng=0)
    >>> round(float(np.quantile(peaks, 0.95)), 1)
    3.5
    """
    if sum(given is not None for given in (cov, factor, autocov)) != 1:
        raise ValueError("give exactly one of cov, factor and autocov")
    shape = checks.shape(size)
    place = gpu.chosen(device, cov, factor, autocov)
    if workers is None and factor is not None and isinstance(factor, scipy.sparse.linalg.LinearOperator):
        workers = 1
    threads = tasks.thread_count_on(place, workers)
    with gpu.using(place):
        if autocov is not None:
            sampler = _from_autocov(autocov, place, threads)
        else:
            sampler = _from_factor(factor if cov is None else Covariance.checked(cov).root, place)

    count = math.prod(shape)
    key = streams.new_key(rng, count * sampler.normals)
    kernels = gpu.kernels_on(place)
    maxima = np.empty(count)
    rooms: dict[int, Array] = {}  # for each thread's batches, since freeing a large array holds the GIL

    def draw(piece: range) -> Array:
        if (thread := threading.get_ident()) not in rooms:
            rooms[thread] = gpu.empty((min(sampler.batch, count), sampler.normals), np.float64, place)
        white = rooms[thread][: len(piece)]
        kernels.stream.normals(key, piece.start * sampler.normals, 1.0, streams.quantile_table(), white.reshape(-1))
        extremes: list[Array] = []
        for part in sampler.pieces(white):
            axes = tuple(range(1, part.ndim))
            extremes += [part.max(axes), abs(part.min(axes))] if absolute else [part.max(axes)]
        return functools.reduce(np.maximum, extremes)

    def record(piece: range, peaks: Array) -> None:
        maxima[piece.start : piece.stop] = gpu.to_host(peaks)
        advance(peaks.size)

    limit = blas.one_thread() if sampler.uses_blas else contextlib.nullcontext()
    with tasks.progress_bar(count, "maxima", progress) as advance, limit:
        tasks.share_out(draw, _batches(sampler, count, threads), record, workers, client, place)
    maxima *= sampler.scale
    return maxima.reshape(shape)[()]
