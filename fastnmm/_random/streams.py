"""The random stream that a seed names, and normal draws from any position in it."""

from __future__ import annotations

import functools
import math
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastnmm._engine import generate, gpu, tasks
from fastnmm._engine.blocks import CACHE_LINE, FLOAT32, FLOAT64, aligned
from fastnmm._inputs import checks, foreign
from fastnmm._inputs.checks import Data
from fastnmm._inputs.docstrings import documented
from fastnmm._kernels.cpu.loops import map_kernel
from fastnmm._kernels.cpu.simd.operations import COLUMNS
from fastnmm._kernels.formulas import stream
from fastnmm._types import Array, Floats
from fastnmm._types import Estimate as Draws

Seed = ArrayLike | np.random.SeedSequence | np.random.BitGenerator | np.random.Generator | None
Size = float | tuple[float, ...] | list[int]

CHEBYSHEV_NODES = 0.038060233744356624, 0.3086582838174551, 0.6913417161825449, 0.9619397662556434  # on [0, 1]

# Their raw output is 64 bits wide, so it is what `Generator.integers` would give, in a tenth of the time.
WIDE_GENERATORS = frozenset({np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64})

with_shared_parameters = documented(
    size="""size : int or tuple of int, optional
        The shape of the result. By default there is one maximum.""",
    absolute="""absolute : bool, default False
        Whether to take the maximum of the magnitudes.""",
    rng="""rng : int, Generator or None, optional
        Names the stream, as in `normal`.""",
    client="""client : distributed.Client, optional
        A Dask cluster to do the work.""",
)


@functools.cache
def quantile_table() -> Floats:
    """Return the table of cubics from which kernels compute the normal quantile. Each meets it at four nodes."""
    size = stream.ROWS * COLUMNS
    table = aligned(np.zeros(size + CACHE_LINE))[:size].reshape(-1, COLUMNS)
    pieces = stream.FIRST_PIECE + np.arange(stream.ROWS - (stream.OCTAVES << stream.PIECE_BITS), stream.ROWS + 1)
    edges = (pieces << stream.BITS_IN_PIECE).view(np.float64)
    nodes = edges[:-1] + np.outer(CHEBYSHEV_NODES, np.diff(edges))

    cubics = np.empty_like(nodes)
    map_kernel(stream.lower_quantile)(nodes, (), (), cubics, tasks.team(1))
    for order in range(1, COLUMNS):  # Newton's divided differences
        cubics[order:] = np.diff(cubics[order - 1 :], axis=0) / (nodes[order:] - nodes[:-order])
    for order in reversed(range(COLUMNS - 1)):  # multiplied out, to powers of p
        cubics[order:-1] -= nodes[order] * cubics[order + 1 :]
    table[-cubics.shape[1] :] = cubics.T
    return table


def new_key(rng: Seed, draws: int = 0) -> Array:
    """Return the key of the stream that `rng` names, of which the first `draws` are wanted."""
    if draws > stream.END:
        raise ValueError(f"the stream ends after {stream.END:.3g} draws, and start, size and n reach past that")
    generator = checks.generator(rng)
    if type(generator.bit_generator) in WIDE_GENERATORS:
        return generator.bit_generator.random_raw(stream.KEY_WORDS)
    return generator.integers(1 << 64, size=stream.KEY_WORDS, dtype=np.uint64)


def in_pieces(numbers: range, longest: int, fewest: int = 1) -> list[range]:
    """Cut a range into even pieces of at most some length. Their number is a multiple of `fewest`, if it can be."""
    count = min(fewest * math.ceil(len(numbers) / fewest / longest), len(numbers))
    return [numbers[len(numbers) * piece // count : len(numbers) * (piece + 1) // count] for piece in range(count)]


def write_normals(key: Array, start: int, sigma: float, offset: int, out: Array) -> None:
    """Fill a flat array, wherever it lies, with sigma times the draws from `start + offset` on."""
    gpu.kernels_for(out).stream.normals(key, start + offset, sigma, quantile_table(), out)


def _dtype_of_draws(dtype: object, out: object = None) -> np.dtype[Any]:
    if dtype in (np.float64, float, "float64", "f8"):
        return FLOAT32 if out is not None and getattr(out, "dtype", None) == FLOAT32 else FLOAT64
    if dtype in (np.float32, "float32", "f4"):
        return FLOAT32
    raise TypeError(f"dtype must be float32 or float64, not {dtype!r}")


# fmt: off
@overload
def normal(
    size: None = None, *, sigma: float = ..., rng: Seed = ..., start: float = ..., dtype: DTypeLike = ...,
    out: None = None, chunks: None = None, workers: int | None = ..., device: str | None = ...,
) -> np.floating[Any]: ...
@overload
def normal(
    size: Size | None = ..., *, sigma: float = ..., rng: Seed = ..., start: float = ..., dtype: DTypeLike = ...,
    out: Draws | None = ..., chunks: None = None, workers: int | None = ..., device: str | None = ...,
) -> Draws: ...
@overload
def normal(
    size: Size | None = ..., *, sigma: float = ..., rng: Seed = ..., start: float = ..., dtype: DTypeLike = ...,
    out: None = None, chunks: object, workers: int | None = ..., device: str | None = ...,
) -> Data: ...
# fmt: on
@documented()
def normal(
    size: Size | None = None,
    *,
    sigma: float = 1.0,
    rng: Seed = None,
    start: float = 0,
    dtype: DTypeLike = np.float64,
    out: Draws | None = None,
    chunks: object = None,
    workers: int | None = None,
    device: str | None = None,
) -> np.floating[Any] | Draws | Data:
    """Draw normals from a stream that can be entered at any position.

    A draw depends only on the seed and its position: not on the processor, the threads or the chunks.

    Parameters
    ----------
    size : int or tuple of int, optional
        The shape of the result, which is filled in C order. By default it is that of `out`, or else one number.
    sigma : float, default 1.0
        The standard deviation.
    rng : int, Generator or None, optional
        Names the stream: anything that `numpy.random.default_rng` takes. A Generator names a new one at each call.
    start : int, default 0
        The position of the first draw.
    dtype : {float64, float32}, default float64
        The result's dtype. float32 draws are the float64 ones, rounded.
    out : ndarray, optional
        An array or a memory map to fill.
    chunks : int, tuple or str, optional
        Makes the result a lazy Dask array with these chunks.
    {workers}
    device : str, optional
        "cpu", "cuda", or a numbered GPU such as "cuda:1". A GPU gives a CuPy array. By default it is that of `out`,
        or else the CPU.

    Returns
    -------
    float, ndarray or dask.array.Array
        The draws, with mean 0.

    See Also
    --------
    gaussian_max : The maximum of the same draws, in constant memory.
    jit.normal : The same draws inside numba code.

    Examples
    --------
    >>> normal(3, rng=0).round(4)
    array([-1.6551,  0.6606, -0.638 ])
    >>> np.array_equal(normal(3, rng=7, start=1e6), normal(1e6 + 3, rng=7)[-3:])
    True
    """
    shape = tuple(np.shape(out)) if size is None and out is not None else checks.shape(size)
    sigma = checks.number(sigma, "sigma")
    start = checks.count(start, "start")
    tasks.check_workers(workers)
    write = functools.partial(write_normals, new_key(rng, start + math.prod(shape)), start, sigma)
    if out is None:
        dtype = _dtype_of_draws(dtype)
        place = gpu.chosen(device)
        if chunks is not None:
            gpu.require_cpu(place, "a GPU cannot be used with chunks, since the result is lazy")
            return generate.lazy(write, shape, dtype, chunks)
        draws = generate.new(write, shape, dtype, workers, place)
        return draws[()] if size is None else draws

    if chunks is not None:
        raise ValueError("out cannot be used with chunks, since the result is lazy")
    with foreign.writing_to(out) as view:
        if gpu.chosen(device, view) != gpu.device_of(view):
            raise ValueError(f"out lies on the CPU, but device is {device!r}")
        dtype = _dtype_of_draws(dtype, view)
        generate.fill(write, checks.output(view, shape, dtype), dtype, workers)
    return out
