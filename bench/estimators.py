"""Estimators as a user would write them, and means to try them on."""

import numba
import numpy as np


def sparse_means(n):
    return 3.0 * (np.arange(n) % 10 == 0)


@numba.njit
def own_james_stein(z, sigma):
    return z * max(1 - (z.size - 2) * sigma**2 / np.sum(z * z), 0)


def own_threshold(z, sigma):
    return np.where(np.abs(z) > 3 * sigma, z, 0)
