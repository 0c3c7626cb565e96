"""The random stream in plain Python and NumPy."""

import numpy as np
from scipy import special


def _mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def block_of_words(seed, block, lanes=8, length=2**14):
    """A block of the stream, from NumPy's own SFC64."""
    key = np.random.default_rng(seed).integers(2**64, size=3, dtype=np.uint64).tolist()
    words = np.empty((length // lanes, lanes), np.uint64)
    for lane in range(lanes):
        a = _mix((_mix(((block * lanes + lane) * 0x9E3779B97F4A7C15 + key[0]) % 2**64) + key[1]) % 2**64)
        b = _mix((a + key[2]) % 2**64)
        generator = np.random.SFC64(0)
        state = np.array([a, b, _mix((b + key[0]) % 2**64), 1], np.uint64)
        generator.state = generator.state | {"state": {"state": state}}
        words[:, lane] = generator.random_raw(12 + len(words))[12:]
    return words.ravel()


def quantile(words):
    lower = special.ndtri((np.minimum(words, ~words) + 0.5) / 2.0**64)
    return np.where(words < 2**63, lower, -lower)
