"""Count the draws beyond 4, 5 and 6 sigma among 10¹¹, on each side, against the exact binomial law."""

import numpy as np
from scipy import stats

import fastnmm as nm
from fastnmm._engine import pool

DRAWS, BATCH, LEVELS = 10**11, 500_000, (4, 5, 6)


def far_draws(start):
    z = nm.normal(BATCH, rng=0, start=start)
    return z[(z > LEVELS[0]) | (z < -LEVELS[0])]


if __name__ == "__main__":
    far = np.concatenate(pool.collect(far_draws, range(0, DRAWS, BATCH), None))
    for level in LEVELS:
        chance, counts = stats.norm.sf(level), [int(np.sum(sign * far > level)) for sign in (-1, 1)]
        found = ", ".join(f"{count:,} (p = {stats.binomtest(count, DRAWS, chance).pvalue:.2f})" for count in counts)
        print(f"{level} sigma: expected {DRAWS * chance:,.1f} on each side; below and above {found}")
    print(f"extremes {far.min():.3f} and {far.max():.3f}")
