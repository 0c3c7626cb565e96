"""Thresholds and their searches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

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
