"""Draws, maxima and simulation."""

import functools
import timeit

import numpy as np

from bench.peers.thresholds import sure_shrink as sure_shrink

CHUNK = 1 << 16  # draws that stay in the cache
MKL_GENERATORS = "SFMT19937", "MT19937", "MT2203", "R250", "MCG31", "MCG59", "ARS5", "PHILOX4X32X10"


def james_stein(z, sigma):
    return z * np.maximum(1 - (z.shape[1] - 2) * sigma**2 / np.einsum("ij,ij->i", z, z), 0)[:, None]


def simulate_risk(estimator, mu, replicates):
    rng = np.random.default_rng(0)
    rows = max(CHUNK // mu.size, 1)
    losses = []
    for done in range(0, replicates, rows):
        z = rng.standard_normal((min(rows, replicates - done), mu.size))
        z += mu
        error = estimator(z, 1.0)
        error -= mu
        losses.append(np.einsum("ij,ij->i", error, error))
    return np.concatenate(losses).mean()


def bayes_risk(draw_means, replicates):
    rng = np.random.default_rng(0)
    mu = draw_means(rng, replicates)
    error = james_stein(mu + rng.standard_normal(mu.shape), 1.0) - mu
    return np.einsum("ij,ij->i", error, error).mean()


def bayes_risk_in_a_loop(draw_means, replicates):
    losses = np.empty(replicates)
    for replicate in range(replicates):
        rng = np.random.default_rng([0, replicate])
        mu = draw_means(rng)
        z = mu + rng.standard_normal(mu.size)
        error = z * max(1 - (z.size - 2) / (z @ z), 0) - mu
        losses[replicate] = error @ error
    return losses.mean()


def numpy_max(n):
    rng = np.random.default_rng(0)
    chunk = np.empty(CHUNK)
    return max(rng.standard_normal(out=chunk[: n - done]).max() for done in range(0, n, CHUNK))


@functools.cache
def mkl_normal():
    """A function that draws from whichever generator is fastest on this machine. ICDF is the fastest method."""
    import mkl_random

    states = [mkl_random.MKLRandomState(0, brng=name) for name in MKL_GENERATORS]
    candidates = [functools.partial(state.standard_normal, method="ICDF") for state in states]
    return min(candidates, key=lambda draw: min(timeit.repeat(functools.partial(draw, CHUNK), number=1, repeat=50)))


def chunked_max(draw, n):
    return max(draw(min(CHUNK, n - done)).max() for done in range(0, n, CHUNK))


def circulant_maxima(autocov, draws):
    """Two series from each complex FFT. `autocov` has lags 0 to n, so the period is 2n, which the FFT is quick at."""
    rng = np.random.default_rng(0)
    n = autocov.size - 1
    spectrum = np.fft.fft(np.concatenate([autocov, autocov[-2:0:-1]])).real
    amplitudes = np.sqrt(np.maximum(spectrum, 0) / (2 * n))
    peaks = []
    for _ in range(draws // 2):
        white = rng.standard_normal(4 * n).view(complex)
        white *= amplitudes
        series = np.fft.fft(white, out=white)[:n]
        peaks += [series.real.max(), series.imag.max()]
    return np.array(peaks)
