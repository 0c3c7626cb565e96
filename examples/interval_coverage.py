"""How often the 90% intervals of empirical Bayes hold the true means, and how much shorter than z ± 1.645σ they are."""

from functools import partial

import numpy as np

import fastnmm as nm

N = 200


def sparse_means(rng):
    return rng.normal(0, 3, N) * (rng.random(N) < 0.2)


def coverage(posterior, mu):
    lower, upper = posterior.interval(0.9)
    return np.mean((lower <= mu) & (mu <= upper))


def width(posterior, mu):
    lower, upper = posterior.interval(0.9)
    return np.mean(upper - lower)


def heavy_tails(rng, shape):
    return rng.standard_t(3, shape) / np.sqrt(3)  # its variance is 1


estimators = {"auto": nm.empirical_bayes, "normal": partial(nm.empirical_bayes, prior="normal")}
losses = {"coverage": coverage, "width": width}

print("noise    prior     coverage         width (3.29 without shrinkage)")
for name, noise in {"normal": None, "t(3)": heavy_tails}.items():
    risk, stderr, _ = nm.simulate_risk(estimators, sparse_means, 1, noise=noise, loss=losses, replicates=100, rng=0)
    for prior in estimators:
        covered = f"{risk[prior, 'coverage']:.3f} ± {stderr[prior, 'coverage']:.3f}"
        print(f"{name:8} {prior:8} {covered} {risk[prior, 'width']:8.2f}")
