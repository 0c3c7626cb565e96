"""For what share of a large call the GIL is held, found by sampling its owner from a thread that never takes it.

It needs Python 3.11, the last in which the owner is a global. The call runs on one worker, which leaves a core for the
sampler; its tasks, and so its Python, are the same on any number.
"""

import ctypes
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
    call()
    running, counts = np.ones(1), np.zeros(3)
    sampler = threading.Thread(target=sample, args=(running, counts))
    sampler.start()
    call()
    before = counts.copy()
    for _ in range(3):
        call()
    free, held, _ = counts - before
    running[0] = 0
    sampler.join()
    return held / (free + held)


if __name__ == "__main__":
    z = nm.normal(1e8, rng=0)
    z[::10] += 3
    image, one = np.float32(z[: 4096**2].reshape(4096, -1)), {"workers": 1}
    for name, call in {
        "soft_threshold": lambda: nm.soft_threshold(z, 1, **one),
        "soft_sure": lambda: nm.soft_sure(z, 1, 1, **one),
        "sure_threshold": lambda: nm.sure_threshold(z, 1, **one),
        "sure_threshold, rows": lambda: nm.sure_threshold(z.reshape(-1, 1000), 1, axis=1, **one),
        "sure_curve": lambda: nm.sure_curve(z, 1, **one),
        "estimate_sigma": lambda: nm.estimate_sigma(z, **one),
        "normal": lambda: nm.normal(1e8, rng=0, **one),
        "gaussian_max": lambda: nm.gaussian_max(1e9, rng=0, **one),
        "simulate_risk": lambda: nm.simulate_risk(nm.james_stein, z[:1000], 1, replicates=1e5, rng=0, **one),
        "denoise": lambda: nm.denoise(image, **one),
        "denoise, sure": lambda: nm.denoise(image, method="sure", **one),
    }.items():
        print(f"{name:22} {share(call):.2%}")
