"""For what share of a large call the GIL is held, found by sampling its owner from a thread that never takes it.

The first argument is the size, such as 1e9, and any others pick calls by a word in their names. It needs Python 3.11,
the last in which the owner is a global. The call runs on one worker, which leaves a core for the sampler; its tasks,
and so its Python, are the same on any number.
"""

import ctypes
import functools
import sys
import threading

import numba
import numpy as np

import fastnmm as nm

owner = ctypes.CFUNCTYPE(ctypes.c_ssize_t)(("_PyThreadState_UncheckedGet", ctypes.pythonapi))


@numba.njit(nogil=True)
def sample(running, counts):
    while running[0]:
        counts[int(owner() != 0)] += 1
        x = 1.0
        for _ in range(100):  # a pause, so that sampling does not slow the owner down
            x = np.sqrt(x + counts[2])
        counts[2] = x


def share(call):
    running, counts = np.ones(1), np.zeros(3)
    sampler = threading.Thread(target=sample, args=(running, counts))
    sampler.start()
    call()
    before = counts.copy()
    _result = call()  # kept, since freeing it is no part of the call
    free, held, _ = counts - before
    running[0] = 0
    sampler.join()
    return held / (free + held)


def calls(n):
    """Named calls on about n float32 values, or draws."""
    z = nm.normal(n, rng=0, dtype=np.float32)
    z[::10] += 3
    image = z[: n // 6 // 4096 * 4096].reshape(-1, 4096)
    half = z[: n // 2]
    sigmas = functools.cache(lambda: np.resize(np.random.default_rng(0).uniform(0.5, 2, 10**6), half.size))
    autocov = 0.9 ** np.arange(10**6)
    one = {"workers": 1}
    return {
        "soft_threshold": lambda: nm.soft_threshold(z, 1, **one),
        "soft_sure": lambda: nm.soft_sure(z, 1, 1, **one),
        "sure_threshold": lambda: nm.sure_threshold(z, 1, **one),
        "sure_threshold, rows": lambda: nm.sure_threshold(z.reshape(-1, 1000), 1, axis=1, **one),
        "sure_threshold, n/2, unequal": lambda: nm.sure_threshold(half, sigmas(), **one),
        "posterior_mean": lambda: nm.posterior_mean(z, 1, **one),
        "estimate_sigma": lambda: nm.estimate_sigma(z, **one),
        "normal": lambda: nm.normal(n, rng=0, dtype=np.float32, **one),
        "gaussian_max, 10n": lambda: nm.gaussian_max(10 * n, rng=0, **one),
        "correlated_max, n/10": lambda: nm.correlated_max(autocov=autocov, size=n // 10**7, rng=0, **one),
        "simulate_risk, n/10": lambda: nm.simulate_risk(nm.james_stein, z[:1000], 1, replicates=n / 1e4, rng=0, **one),
        "denoise, n/6": lambda: nm.denoise(image, **one),
        "denoise, n/6, sure": lambda: nm.denoise(image, method="sure", **one),
    }


if __name__ == "__main__":
    for name, call in calls(int(float(sys.argv[1]))).items():
        if any(word in name for word in sys.argv[2:] or [""]):
            print(f"{name:36} {share(call):.2%}", flush=True)
