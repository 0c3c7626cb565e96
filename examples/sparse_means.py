"""Total squared error on 1,000 sparse means, in the settings of Johnstone and Silverman (2004), Table 1."""

import itertools

import numpy as np

import fastnmm as nm


def universal(z, sigma, axis):
    return nm.soft_threshold(z, nm.universal_threshold(z.shape[axis], sigma))


def fdr(z, sigma, axis):
    return nm.hard_threshold(z, nm.fdr_threshold(z, sigma, q=0.1, axis=axis, keepdims=True))


rules = {"SURE": nm.sure_shrink, "universal": universal, "FDR 0.1": fdr}
print("non-zero  value", *(f"{name:>10}" for name in rules))
for count, value in itertools.product((5, 50, 500), (3, 4, 5, 7)):
    mu = np.where(np.arange(1000) < count, value, 0)
    result = nm.simulate_risk(rules, mu, 1, rng=0, workers=-1)
    print(f"{count:8} {value:6}", *(f"{risk:10.0f}" for risk in result.risk.values()))
