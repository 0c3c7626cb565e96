"""Count the draws beyond 4, 5 and 6 sigma among 10¹¹, on each side, against the exact binomial law."""

import numpy as np
from scipy import stats

import fastnmm as nm
from fastnmm._engine import tasks

DRAWS = 10**11
BATCH = 500_000
LIMITS = 4, 5, 6


def far_draws(start):
    z = nm.normal(BATCH, rng=0, start=start)
    return z[np.abs(z) > min(LIMITS)]


if __name__ == "__main__":
    far = np.concatenate(tasks.collect(far_draws, range(0, DRAWS, BATCH), None))
    for limit in LIMITS:
        chance = stats.norm.sf(limit)
        counts = [int(np.sum(sign * far > limit)) for sign in (-1, 1)]
        found = ", ".join(f"{count:,} (p = {stats.binomtest(count, DRAWS, chance).pvalue:.2f})" for count in counts)
        print(f"{limit} sigma: expected {DRAWS * chance:,.1f} on each side; below and above {found}")
    print(f"extremes {far.min():.3f} and {far.max():.3f}")
