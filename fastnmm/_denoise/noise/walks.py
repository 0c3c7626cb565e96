"""Whether a line could be a random walk with no noise at all, so that removing anything might do harm.

The steps of a walk are independent. Two likelihood ratios test that, and each rejects one walk in a thousand.
"""

import functools

import numpy as np

from fastnmm._denoise.noise import prediction
from fastnmm._engine.blocks import Array

# Twice the log of each ratio, at that rate.
SHOWS_NOISE = 9.5  # half of χ² with one degree of freedom, since a variance cannot be negative
SHOWS_PATTERN = 18.5  # χ² with ORDER degrees

ORDER = 4  # earlier steps from which one is predicted
NOISE_RATIOS = np.geomspace(0.05, 1000, 16)  # the variance of the noise over that of the walk's steps
WITHIN_ONE_SIGMA = 0.68  # of normal steps
JUMP = 9.0  # times the square of such a step
ROUNDING = 1e-12  # of the steps' sum of squares: it keeps a matrix positive definite
TINY = 1e-100  # the same, where there are no steps


def could_be_walks(lines: Array, live: Array) -> Array:
    """For each row. The steps are tested as they are, which shows spikes, and without jumps, which could hide noise."""
    steps = np.diff(lines)
    counts = live[:, 1:] & live[:, :-1]
    squares = np.where(counts, steps - np.median(steps, axis=1, keepdims=True), 0) ** 2
    is_jump = squares > JUMP * np.quantile(squares, WITHIN_ONE_SIGMA, axis=1, keepdims=True)
    return np.asarray(_seem_independent(steps, counts) & _seem_independent(steps, counts & ~is_jump))


def _seem_independent(steps: Array, counts: Array) -> Array:
    drift = np.sum(steps * counts, axis=1, keepdims=True) / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    centred = (steps - drift) * counts
    return np.asarray((_evidence_of_noise(centred) < SHOWS_NOISE) & (_evidence_of_pattern(centred) < SHOWS_PATTERN))


@functools.lru_cache(16)
def _spectra(length: int) -> Array:
    """For each of the NOISE_RATIOS, the variances of the sine coefficients of the steps, with a geometric mean of 1."""
    angles = np.pi * np.arange(1, length + 1) / (length + 1)
    spectra = 1 + NOISE_RATIOS[:, None] * (2 - 2 * np.cos(angles))
    return np.asarray(spectra / np.exp(np.log(spectra).mean(axis=1, keepdims=True)))


def _evidence_of_noise(steps: Array) -> Array:
    """White noise makes each step undo the last. With or without it, the steps' sine coefficients are independent."""
    length = steps.shape[1]
    from_zero = np.pad(steps, [(0, 0), (1, 0)])
    power = np.fft.rfft(from_zero, 2 * (length + 1)).imag[:, 1:-1] ** 2 + TINY
    with_noise = np.einsum("rk,sk->rs", power, 1 / _spectra(length)).min(axis=1)
    return np.asarray(length * np.log(power.sum(axis=1) / with_noise))


def _evidence_of_pattern(steps: Array) -> Array:
    """In a smooth or a periodic signal, a step can be predicted from those before it."""
    stack = steps[:, None, None]
    products, places = prediction.products(stack, np.ones(stack.shape, bool), (1, 1, ORDER + 1))
    products += np.eye(ORDER + 1) * (ROUNDING * products.max(axis=(1, 2), keepdims=True) + TINY)
    unexplained = np.linalg.cholesky(products)[:, -1, -1] ** 2
    return np.asarray(places * np.log(products[:, -1, -1] / unexplained))
