"""The plain NumPy form of each fast routine."""

from fractions import Fraction

import numpy as np
from scipy import special


def soft_threshold(z, threshold):
    z = np.asarray(z, float)
    return np.sign(z) * np.maximum(np.abs(z) - threshold, 0)


def hard_threshold(z, threshold):
    return np.where(np.abs(np.asarray(z, float)) > threshold, z, 0.0)


def soft_sure(z, threshold, sigma, axis=None):
    a, variance = np.abs(np.asarray(z, float)), np.square(sigma)
    return np.sum(variance - 2 * variance * (a <= threshold) + np.minimum(a, threshold) ** 2, axis=axis)


def brute_force(z, sigma, max_threshold=np.inf):
    """Try every candidate, in exact arithmetic."""
    a = np.abs(np.asarray(z, float))
    pairs = [(Fraction(x), Fraction(s) ** 2) for x, s in zip(a, np.broadcast_to(sigma, a.shape).tolist(), strict=True)]
    candidates = {Fraction(0), *(x for x, _ in pairs if x <= max_threshold)}
    return {t: sum(v - 2 * v * (x <= t) + min(x, t) ** 2 for x, v in pairs) for t in candidates}


def sure_curve(z, sigma):
    magnitudes = np.abs(np.asarray(z, float))
    order = np.argsort(magnitudes, axis=None)
    ordered = magnitudes.ravel()[order]
    sigmas = np.broadcast_to(sigma, magnitudes.shape).ravel()[order]

    thresholds = np.unique(np.append(0.0, ordered))
    below = np.searchsorted(ordered, thresholds, "right")
    squares, variances = (np.append(0, np.cumsum(terms.astype(np.longdouble) ** 2)) for terms in (ordered, sigmas))
    sure = variances[-1] - 2 * variances[below] + squares[below] + (ordered.size - below) * thresholds**2
    return thresholds, sure.astype(float)


def sure_threshold(z, sigma, max_threshold=np.inf):
    thresholds, sure = sure_curve(z, sigma)
    best = np.argmin(sure[thresholds <= max_threshold])
    return thresholds[best], sure[best]


def hybrid_threshold(z, sigma):
    n = len(z)
    universal = sigma * np.sqrt(2 * np.log(n))
    if np.mean(z**2) / sigma**2 - 1 <= np.log2(n) ** 1.5 / np.sqrt(n):
        return universal
    return sure_threshold(z, sigma, universal)[0]


def estimate_sigma(z, axis=None):
    return np.median(np.abs(np.asarray(z, float)), axis=axis) / special.ndtri(0.75)


def fdr_threshold(z, sigma, q):
    levels = sigma * -special.ndtri(q * np.arange(1, len(z) + 1) / (2 * len(z)))
    (reached,) = np.nonzero(np.sort(np.abs(z))[::-1] >= levels)
    return levels[reached[-1] if reached.size else 0]


def james_stein(z, sigma, target=0.0, positive=True):
    centre, free = (z.mean(), len(z) - 3) if isinstance(target, str) else (target, len(z) - 2)
    factor = 1 - free * sigma**2 / np.sum((z - centre) ** 2)
    return centre + (max(factor, 0) if positive else factor) * (z - centre)
