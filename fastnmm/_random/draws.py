"""Normal draws from a stream that can be entered anywhere."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastnmm._engine import pool
from fastnmm._inputs import checks
from fastnmm._random import streams


def normal(
    size: Any = None,
    *,
    sigma: float = 1.0,
    rng: Any = None,
    start: float = 0,
    dtype: DTypeLike = np.float64,
    out: Any = None,
    chunks: Any = None,
    workers: int | None = None,
) -> Any:
    """Draws `start`, `start` + 1, … of the stream of N(0, σ²) values that `rng` names, in C order.

    A draw depends only on the seed and its position, on every CPU. float32 draws are the float64 ones, rounded, whether
    `dtype` or `out` asks for them. With `chunks` the result is a lazy Dask array.

    >>> bool((normal(3, rng=7, start=1e6) == normal(1e6 + 3, rng=7)[-3:]).all())
    True
    """
    shape = np.shape(out) if size is None and out is not None else checks.shape(size)
    noise, first = checks.number(sigma, "sigma"), checks.count(start, "start")
    pool.check_workers(workers)
    if dtype not in (np.float32, np.float64, float, "float32", "float64", "f4", "f8"):
        raise TypeError(f"dtype must be float32 or float64, not {dtype!r}")
    kind = np.dtype(np.float32 if getattr(out, "dtype", None) == np.float32 else dtype)
    if out is not None and chunks is not None:
        raise ValueError("out cannot be used with chunks, since the result is lazy")
    target = None if out is None else checks.output(out, shape, kind)
    key = streams.new_key(rng, first + math.prod(shape))
    if chunks is not None:
        from fastnmm._random.lazy import lazy_normal

        return lazy_normal(shape, chunks, key, first, noise, kind)
    draws = streams.fill(np.empty(shape, kind) if target is None else target, key, first, noise, kind, workers)
    return out if out is not None else draws[()] if size is None else draws
