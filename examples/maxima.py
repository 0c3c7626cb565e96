"""One bound, √(2 log n), covers the expected maximum of independent, correlated and bounded variables."""

import numpy as np

import fastnmm as nm

rng = np.random.default_rng(0)
print("      n   bound   exact mean   drawn   correlated   uniform on [−1, 1]")
for exponent in range(1, 10):
    n = 10**exponent
    size = 1000 if n <= 10**5 else 3
    line = f"{n:7.0e} {nm.max_bound(n):7.3f} {nm.max_distribution(n).mean():12.3f}"
    line += f" {nm.gaussian_max(n, size=size, rng=rng).mean():7.3f}"
    if n <= 10**6:
        line += f" {nm.correlated_max(autocov=0.9 ** np.arange(n), size=size, rng=rng).mean():12.3f}"
    if n <= 1000:
        line += f" {rng.uniform(-1, 1, (size, n)).max(axis=1).mean():20.3f}"  # sub-Gaussian with σ = 1 (Hoeffding)
    print(line)
