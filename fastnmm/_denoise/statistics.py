"""The few statistics that all the estimates of noise share."""

import numpy as np

from fastnmm._kernels.cpu.wavelet.noise import ramp as ramp
from fastnmm._types import Array


def quantile(values: Array, share: float) -> Array:
    """Return a quantile along the last axis, leaving out NaN and +∞. Where nothing else is left, it is one of them."""
    ordered = np.sort(values)
    if ordered[..., -1].max(initial=0) < np.inf:
        return ordered[..., int(share * ordered.shape[-1])]
    count = (ordered < np.inf).sum(axis=-1)
    starts = np.arange(0, ordered.size, ordered.shape[-1]).reshape(count.shape)
    return np.asarray(ordered.ravel()[starts + (share * count).astype(np.intp)])


def marchenko_pastur(size: float, samples: Array | float) -> tuple[Array, Array]:
    """Return the least and the greatest eigenvalue that chance gives the sample covariance of unit white noise."""
    spread = np.sqrt(size / np.maximum(samples, 1))
    return np.maximum(1 - spread, 0) ** 2, (1 + spread) ** 2
