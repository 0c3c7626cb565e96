"""Draws, maxima and simulation."""

import numpy as np

from bench.peers.thresholds import sure_shrink as sure_shrink

CHUNK = 1 << 16  # draws that stay in the cache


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
