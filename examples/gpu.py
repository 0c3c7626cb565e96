"""The same calls on the CPU and on a GPU. It needs the cuda12 or the cuda13 extra."""

import sys

import numpy as np

import fastnmm as nm

n = int(float(sys.argv[1])) if len(sys.argv) > 1 else 10**8

print("device  maximum  threshold  error")
for device in "cpu", "cuda":
    z = nm.normal(n, rng=0, device=device)
    z[::10] += 3
    errors = nm.sure_shrink(z, 1)
    errors[::10] -= 3
    peak = nm.gaussian_max(10 * n, rng=0, device=device)
    print(f"{device:6} {peak:8.4f} {nm.sure_threshold(z, 1).threshold:10.6f} {float(np.square(errors).mean()):6.4f}")
