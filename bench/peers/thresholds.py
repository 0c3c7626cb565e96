"""Thresholds and their searches."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

_two = ThreadPoolExecutor(2)


def copy_on_two_threads(z, out):
    list(_two.map(np.copyto, np.array_split(out, 2), np.array_split(z, 2)))


def max_on_two_threads(z):
    return max(_two.map(np.max, np.array_split(z, 2)))


@numba.njit(parallel=True, fastmath=True)
def _soft_threshold_loop(z, threshold, out):
    for i in numba.prange(z.size):
        out[i] = z[i] - min(max(z[i], -threshold), threshold)
    return out


def soft_threshold_in_prange(z, threshold):
    """NumPy allocates the result: unlike numba, it asks for huge pages, which makes large ones much quicker."""
    return _soft_threshold_loop(z, threshold, np.empty_like(z))


@numba.njit(parallel=True, fastmath=True)
def soft_sure_in_prange(z, threshold, sigma):
    total = 0.0
    for i in numba.prange(z.size):
        total += z[i] ** 2 - sigma**2 if abs(z[i]) <= threshold else threshold**2 + sigma**2
    return total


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


def unequal_sure_threshold(z, sigma):
    magnitudes = np.abs(z)
    order = np.argsort(magnitudes)
    ordered = magnitudes[order]
    squares = ordered * ordered
    excess = np.cumsum(squares - 2 * sigma[order] ** 2)
    squares *= np.arange(z.size - 1, -1, -1.0)
    excess += squares
    best = excess.argmin()
    return ordered[best] if excess[best] < 0 else 0.0


def sure_shrink(z, sigma):
    threshold = sure_threshold(z, sigma)[:, None]
    return z - np.clip(z, -threshold, threshold)
