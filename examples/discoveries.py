"""From three replicates a side to a list of discoveries, for 10,000 simulated genes of which one in ten differs."""

import numpy as np
import pandas as pd

import fastnmm as nm

GENES = 10_000
REPLICATES = 3

rng = np.random.default_rng(0)
genes = pd.Index([f"gene {number}" for number in range(GENES)], name="gene")
true_change = pd.Series(rng.normal(0, 1.5, GENES) * (rng.random(GENES) < 0.1), genes)
scatter = rng.lognormal(-1, 0.4, GENES)
control = pd.DataFrame(rng.normal(0, scatter, (REPLICATES, GENES)), columns=genes)
treated = pd.DataFrame(rng.normal(true_change, scatter, (REPLICATES, GENES)), columns=genes)

# The groups are of one size and one variance, so their degrees of freedom add up.
before = nm.experiment_means(control, pooled=False)
after = nm.experiment_means(treated, pooled=False)
change = after.means - before.means
se = np.hypot(after.sigma, before.sigma)
posterior = nm.empirical_bayes(change, se, df=after.df + before.df)

print("Standard errors   found  expected wrong  wrong")
for name, fitted in ("taken as known", nm.empirical_bayes(change, se)), ("with their df", posterior):
    lfsr = fitted.lfsr()
    found = lfsr < 0.05
    wrong = np.sign(fitted.mean()[found]) != np.sign(true_change[found])
    print(f"{name:16} {found.sum():6} {lfsr[found].sum():15.1f} {wrong.sum():6}")

# The surest discoveries, with the chance that each changes by more than 1 in either direction.
table = posterior.to_frame().assign(beyond_1=posterior.cdf(-1) + posterior.sf(1), truth=true_change)
print()
print(table.nsmallest(5, "lfsr").round(2).to_string())
