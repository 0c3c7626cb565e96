"""The default denoiser in plain NumPy: whole arrays, with a Jacobian written out by the chain rule."""

import itertools

import numpy as np
import pywt
from scipy.optimize import lsq_linear

from fastnmm._kernels.formulas.gates import KNEES


def neighbourhood(ndim, level):
    return [-1, 0, 1] if level == 0 else (np.arange(-1, 2) if ndim > 1 else np.arange(-2, 3)) * 2 ** (level - 1)


def band_filters(name, level):
    """Return the low-pass and high-pass filters from the samples to a level, which counts from 0."""
    wavelet, low = pywt.Wavelet(name), np.ones(1)
    for j in range(level + 1):
        dilated = [
            np.kron(taps[::-1], np.eye(1, 2**j)[0])[: (len(taps) - 1) * 2**j + 1]
            for taps in (wavelet.dec_lo, wavelet.dec_hi)
        ]
        low, high = (np.convolve(low, taps) for taps in dilated)
    return low, high


def correlate(x, filters, sign=1):
    """Return x filtered periodically along each axis. A sign of −1 gives the adjoint."""
    for axis, taps in enumerate(filters):
        x = sum(tap * np.roll(x, -sign * at, axis) for at, tap in enumerate(taps))
    return x


def terms(z, name, levels, variance=1.0):
    """Yield, with periodic edges, what each gate removes, each sample's share of its divergence, and its band."""
    d, axes = z.ndim, tuple(range(z.ndim))
    variance = np.broadcast_to(variance, z.shape)
    spread = np.mean(np.square(band_filters(name, 0)), axis=0)
    for level in range(levels):
        variance = correlate(variance, [np.kron(spread, np.eye(1, 2**level)[0])] * d)
        pair, scale = band_filters(name, level), 2.0 ** (-(level + 1) * d)
        lags = list(itertools.product(neighbourhood(d, level), repeat=d))
        for band in range(1, 2**d):
            filters = [pair[band >> axis & 1] for axis in axes]
            w = correlate(z, filters)
            around = [np.roll(w, np.negative(lag), axes) for lag in lags]
            overlaps = [
                np.prod(
                    [taps[abs(m) :] @ taps[: max(taps.size - abs(m), 0)] for taps, m in zip(filters, lag, strict=True)]
                )
                for lag in lags
            ]
            energy, energy_slope = np.mean(np.square(around), axis=0), 2 * np.tensordot(overlaps, around, 1) / len(lags)
            energy, energy_slope = energy / variance, energy_slope / variance
            for knee in KNEES:
                gate = 1 / (1 + (energy / knee) ** 4)
                slope = gate - w * 4 * energy**3 / knee**4 * gate**2 * energy_slope
                yield (
                    scale * correlate(w * gate, filters, -1),
                    scale * np.roll(variance * slope, (pair[0].size - 1) // 2, axes),
                    (level, band),
                )


def mirrored_share(shape, level, band):
    """Return the trace of a band's linear filter under mirrored edges, over what it is under periodic ones."""
    share = 1
    for axis, n in enumerate(shape):
        taps = band_filters("haar", level)[band >> axis & 1]
        share *= np.mean(np.abs(np.exp(1j * np.pi / n * np.outer(np.arange(n), np.arange(taps.size))) @ taps) ** 2)
    return share


def best_mixes(found, shape, share, variance):
    """Return what is removed, and SURE for one sample."""
    core = tuple(map(slice, shape))
    removed = np.array([term[core].ravel() for term, _, _ in found])
    divergence = np.array([slope[core].sum() * mirrored_share(shape, *band) for _, slope, band in found])
    # From the fourth level on, a level's bands share their mixes.
    names = [(level, band * (level < 3), at % 3) for at, (_, _, (level, band)) in enumerate(found)]
    if len(shape) == 1:  # and so do neighbouring levels along one axis, in each wavelet
        each = 3 * (max(names)[0] + 1)
        names = [
            (at // each, (0, 1, 2, 2, 3, 3, 3, 4)[min(level, 7)], gate) for at, (level, _, gate) in enumerate(names)
        ]
    if len(set(names)) < len(names):
        shared = np.array([[name == kept for name in names] for kept in dict.fromkeys(names)])
        removed, divergence = shared @ removed, shared @ divergence
    bands = len(removed) // 3
    per_weight, at_zero = np.kron(np.eye(bands), [[-1, -1, -1], [0, 1, 0], [0, 0, 1]]), np.tile([share, 0, 0], bands)
    gram, ridge = removed @ removed.T, 4 * variance
    root = np.linalg.cholesky(per_weight.T @ gram @ per_weight + ridge * np.eye(3 * bands))
    linear = per_weight.T @ (divergence - gram @ at_zero) + ridge * share * np.tile([0, 0.5, 0.5], bands)
    mixes = at_zero + per_weight @ lsq_linear(root.T, np.linalg.solve(root, linear), (0, 1), "bvls", tol=1e-14).x
    return (mixes @ removed).reshape(shape), variance + (mixes @ gram @ mixes - 2 * divergence @ mixes) / removed[
        0
    ].size


def denoise(x, sigma, names, levels):
    """Return the estimate, and SURE for one sample. Sigma may be a map."""
    variance = np.broadcast_to(sigma, x.shape) ** 2
    z, mirrored = (np.pad(array, [(0, n) for n in x.shape], "symmetric") for array in (x, variance))
    each = [list(terms(z, name, levels, mirrored)) for name in names]
    choices = [best_mixes(found, x.shape, 1, variance.mean()) for found in each]
    if len(each) > 1:
        choices.append(best_mixes(list(itertools.chain(*each)), x.shape, 1 / len(each), variance.mean()))
    removed, sure = min(choices, key=lambda choice: choice[1])
    return x - removed, sure
