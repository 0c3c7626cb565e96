"""Rank 2,000 A/B tests of very different sizes. Give a file name to save the two plots there."""

import sys

import numpy as np
import pandas as pd
from matplotlib import pyplot

import fastnmm as nm
from fastnmm import plot

TESTS = 2000
SHIPPED = 50

# One change in five has an effect.
rng = np.random.default_rng(0)
true_lift = rng.normal(0, 2, TESTS) * (rng.random(TESTS) < 0.2)
se = rng.lognormal(0, 0.7, TESTS)
tests = pd.DataFrame({"lift": rng.normal(true_lift, se), "se": se})

posterior = nm.empirical_bayes(tests.lift, tests.se)
table = posterior.to_frame().assign(z_score=tests.lift / tests.se, truth=true_lift)

print(f"The best {SHIPPED} by      promise  deliver")
for name, rank_by, estimate in [
    ("measured lift", "z", "z"),
    ("z-score", "z_score", "z"),
    ("posterior mean", "posterior_mean", "posterior_mean"),
]:
    best = table.nlargest(SHIPPED, rank_by)
    print(f"{name:18} {best[estimate].mean():8.2f} {best.truth.mean():8.2f}")

print()
print(table.nlargest(5, "posterior_mean").drop(columns="z_score").round(2).to_string())

if len(sys.argv) > 1:
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
    plot.prior(posterior, ax=left)
    plot.shrinkage(posterior, ax=right)
    figure.savefig(sys.argv[1])
