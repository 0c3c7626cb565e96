"""What we are measured against, each written as its best user would write it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

CHUNK = 1 << 16  # draws that stay in the cache
_two = ThreadPoolExecutor(2)


def copy_on_two_threads(z, out):
    list(_two.map(np.copyto, np.array_split(out, 2), np.array_split(z, 2)))


def max_on_two_threads(z):
    return max(_two.map(np.max, np.array_split(z, 2)))


def soft_sure(z, threshold, sigma):
    a = np.abs(z)
    inside = np.count_nonzero(a <= threshold)
    np.minimum(a, threshold, out=a)
    return sigma**2 * (z.size - 2 * inside) + np.square(a, out=a).sum()


def sure_curve(z, sigma):
    a = np.abs(z)
    a.sort(axis=-1)
    n, squares = a.shape[-1], a * a
    sure = np.cumsum(squares, axis=-1)
    above = np.arange(n - 1, -1, -1.0)
    squares *= above
    sure += squares
    above *= 2 * sigma**2
    sure += above
    sure -= n * sigma**2
    return a, sure


def sure_threshold(z, sigma):
    a, sure = sure_curve(z, sigma)
    if z.ndim == 1:
        best = sure.argmin()
        return a[best] if sure[best] < z.size * sigma**2 else 0.0
    rows, best = np.arange(len(z)), sure.argmin(axis=1)
    return np.where(sure[rows, best] < z.shape[1] * sigma**2, a[rows, best], 0.0)


def sure_shrink(z, sigma):
    threshold = sure_threshold(z, sigma)[:, None]
    return z - np.clip(z, -threshold, threshold)


def james_stein(z, sigma):
    return z * np.maximum(1 - (z.shape[1] - 2) * sigma**2 / np.einsum("ij,ij->i", z, z), 0)[:, None]


def simulate_risk(estimator, mu, replicates):
    rng, rows, losses = np.random.default_rng(0), max(CHUNK // mu.size, 1), []
    for done in range(0, replicates, rows):
        z = rng.standard_normal((min(rows, replicates - done), mu.size))
        z += mu
        error = estimator(z, 1.0)
        error -= mu
        losses.append(np.einsum("ij,ij->i", error, error))
    return np.concatenate(losses).mean()


def numpy_max(n):
    rng, chunk = np.random.default_rng(0), np.empty(CHUNK)
    return max(rng.standard_normal(out=chunk[: n - done]).max() for done in range(0, n, CHUNK))


def mkl_normal():
    """A function that draws from the generator that was fastest here."""
    import mkl_random

    state = mkl_random.MKLRandomState(0, brng="SFMT19937")
    return lambda n: state.standard_normal(n, method="ICDF")


def chunked_max(draw, n):
    return max(draw(min(CHUNK, n - done)).max() for done in range(0, n, CHUNK))


def new_process(script, cache):
    """With Python's own cache on, as it is for any installed package."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.run([sys.executable, script], env=environment, check=True, capture_output=True).stdout)
